//! Finds the activations between 8-bit layers that a table does sooner than a chain.

use serigraph_core::DType;
use serigraph_graph::{Graph, Op, Value};

/// A value that is an elementwise function of one tensor of bytes.
#[derive(Clone, Copy)]
struct Function {
    bytes: Value,
    /// Whether it does more than to scale and to clamp.
    is_curved: bool,
}

/// The bytes that go into each such activation, and those that come out. Once both are stored, the
/// work between them is a step of its own.
pub(super) fn table_ends(graph: &Graph) -> Vec<Value> {
    let is_bytes = |value: Value| matches!(graph.info(value).dtype(), DType::U8 | DType::I8);
    let mut functions: Vec<Option<Function>> = vec![None; graph.value_count()];
    for node in graph.nodes() {
        let result = node.result();
        let follow = || {
            let mut varying = node.inputs().iter().filter(|&&x| graph.splat(x).is_none());
            let mut own = functions[varying.next()?.index()]?;
            own.is_curved |= matches!(node.op(), Op::Unary(_));
            varying.try_fold(own, |own, x| {
                functions[x.index()].filter(|other| other.bytes == own.bytes)?;
                Some(Function { is_curved: true, ..own })
            })
        };
        let start = is_bytes(result).then_some(Function { bytes: result, is_curved: false });
        functions[result.index()] = node.op().is_elementwise().then(follow).flatten().or(start);
    }
    // Whether later bytes of the same function come from each value.
    let (mut goes_on, mut ends) = (vec![false; graph.value_count()], Vec::new());
    for node in graph.nodes().iter().rev() {
        let result = node.result();
        let Some(own) = functions[result.index()].filter(|own| own.bytes != result) else {
            continue;
        };
        if is_bytes(result) && own.is_curved && !goes_on[result.index()] {
            ends.extend([own.bytes, result]);
        }
        if is_bytes(result) || goes_on[result.index()] {
            node.inputs().iter().for_each(|x| goes_on[x.index()] = true);
        }
    }
    ends
}
