//! What a plan can say of a model whose sizes come from data.

use serde_json::{Value, json};

use crate::words::{counted, name, printable};

/// The sizes that are listed for people.
const LISTED: usize = 8;

/// How a model is cut where a size, a condition or a count of trips comes from data.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Segments {
    /// How many were planned.
    pub count: usize,
    /// What only a run can tell, in the order that a run meets it.
    pub unknown_sizes: Vec<UnknownSize>,
    /// Why the rest could not be planned with the sizes that were assumed.
    pub unplanned: Option<String>,
}

/// A count, a size, a condition or a number of trips that comes from data.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnknownSize {
    /// The node that finds it or needs it.
    pub node: String,
    /// What it was taken to be. There is none where planning stopped at it.
    pub assumed: Option<usize>,
    /// Whether that is a bound that the caller declared.
    pub is_declared: bool,
}

/// The same as JSON.
pub fn segments_to_json(segments: &Segments) -> Value {
    let each = |size: &UnknownSize| json!({"node": size.node, "assumed": size.assumed, "declared": size.is_declared});
    json!({
        "count": segments.count,
        "unknown_sizes": Value::from_iter(segments.unknown_sizes.iter().map(each)),
        "unplanned": segments.unplanned,
    })
}

/// The same for people.
pub fn segments_in_words(segments: &Segments) -> Vec<String> {
    let Segments { count, unknown_sizes, unplanned } = segments;
    let mut lines = vec![format!("{count} planned; the lines below are of the largest of those")];
    lines.extend(unknown_sizes.iter().take(LISTED).map(|size| {
        let node = name(&size.node);
        match (size.assumed, size.is_declared) {
            (None, _) => format!("`{node}` depends on data, so the rest is compiled as it runs"),
            (Some(size), true) => {
                format!("`{node}` depends on data: declared to be at most {size}")
            }
            (Some(size), false) => format!("`{node}` depends on data: assumed to be {size}"),
        }
    }));
    let more = unknown_sizes.len().checked_sub(LISTED).filter(|&more| more > 0);
    lines.extend(
        more.map(|more| format!("and {}", counted(more, "other node does", "other nodes do"))),
    );
    lines.extend(
        unplanned
            .iter()
            .map(|why| format!("the rest cannot be planned with those sizes: {}", printable(why))),
    );
    lines
}
