//! Class labels at a model's edge. Within the graph, a string is its position in a list.

use std::sync::Arc;

use foldhash::HashMap;
use serigraph_core::{OnnxDType, Tensor, TensorId};

use crate::OnnxError;
use crate::error::Refusal;
use crate::file::nodes::{ML, attribute, blame, is_standard};
use crate::file::order::{self, reads};
use crate::file::proto::{AttributeProto, GraphProto, NodeProto, TensorProto};

/// What the numbers of an output stand for, where the model declares more than numbers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Labels {
    /// The output is declared as strings. It is `int64`, and each element is a position in this list.
    Strings(Arc<[String]>),
    /// The output is declared as a map for each row. It has a column for each of these keys.
    StringKeys(Arc<[String]>),
    /// The same, with keys that are integers.
    IntegerKeys(Arc<[i64]>),
}

impl Labels {
    /// The strings that the elements of `output` stand for, if that is what they are.
    pub fn strings(&self, output: &Tensor) -> Option<Vec<&str>> {
        let Self::Strings(strings) = self else { return None };
        let string = |&at: &i64| Some(strings.get(usize::try_from(at).ok()?)?.as_str());
        output.as_slice().ok()?.iter().map(string).collect()
    }
}

/// These only pick or arrange the elements of their first input.
const MOVES: [&str; 9] = [
    "ArrayFeatureExtractor",
    "Flatten",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
];

fn texts<'a>(list: impl IntoIterator<Item = &'a Vec<u8>>) -> Arc<[String]> {
    list.into_iter().map(|bytes| String::from_utf8_lossy(bytes).into_owned()).collect()
}

fn positions(name: &str, count: usize) -> AttributeProto {
    AttributeProto { ints: (0..count as i64).collect(), ..AttributeProto::named(name) }
}

/// Makes a tensor of strings count them, and gives them.
fn number(tensor: &mut TensorProto) -> Option<Labels> {
    (tensor.data_type == OnnxDType::String.wire()).then(|| {
        let strings = texts(&std::mem::take(&mut tensor.string_data));
        tensor.data_type = OnnxDType::Int64.wire();
        tensor.int64_data = (0..strings.len() as i64).collect();
        Labels::Strings(strings)
    })
}

/// Makes a node of `ai.onnx.ml` that gives strings give their positions, and gives its labels.
fn of_classifier(node: &mut NodeProto) -> Option<Labels> {
    let strings = |name| attribute(node, name).map(|it| &it.strings).filter(|it| !it.is_empty());
    if node.op_type == "ZipMap" {
        let integers = || Some(attribute(node, "classlabels_int64s")?.ints[..].into());
        let keys = strings("classlabels_strings").map(|keys| Labels::StringKeys(texts(keys)));
        return keys.or_else(|| integers().map(Labels::IntegerKeys));
    }
    if let Some(classes) = strings("classlabels_strings").map(texts) {
        node.attribute.retain(|attribute| !attribute.name.starts_with("classlabels"));
        node.attribute.push(positions("classlabels_ints", classes.len()));
        return Some(Labels::Strings(classes));
    }
    let values =
        ["values_strings", "cats_strings", "classes_strings"].into_iter().find_map(strings);
    let values = values.filter(|_| node.op_type != "OneHotEncoder")?;
    let default = attribute(node, "default_string").map_or(b"_Unused".into(), |it| it.s.clone());
    let (count, all) = (values.len(), texts(values.iter().chain([&default])));
    node.attribute.retain(|it| it.name.starts_with("keys_") || it.name == "cats_int64s");
    if node.attribute.is_empty() {
        node.attribute.push(positions("keys_int64s", count));
    }
    let default = AttributeProto { i: count as i64, ..AttributeProto::named("default_int64") };
    node.attribute.extend([positions("values_int64s", count), default]);
    Some(Labels::Strings(all))
}

/// Replaces the strings of the main graph, and tells what each tensor with labels stands for.
pub(crate) fn replace_strings(
    graph: &mut GraphProto,
) -> Result<Vec<(TensorId, Labels)>, OnnxError> {
    let stored = graph.initializer.iter_mut().filter_map(|it| Some((it.name.clone(), number(it)?)));
    let mut labels = HashMap::from_iter(stored);
    if labels.is_empty() && graph.node.iter().all(|node| node.domain != ML) {
        return Ok(Vec::new());
    }
    order::sort(&mut graph.node)?;
    for node in &mut graph.node {
        let is_ours = node.domain == ML || is_standard(&node.domain);
        let given = node.input.first().and_then(|name| labels.get(name)).cloned();
        let casts_to_strings =
            attribute(node, "to").is_some_and(|to| to.i == OnnxDType::String.wire().into());
        let keeps = match &*node.op_type {
            "Cast" => casts_to_strings,
            "Concat" => node.input.len() == 1,
            "Identity" => true,
            operator => MOVES.contains(&operator) && matches!(given, Some(Labels::Strings(_))),
        };
        let kept = given.filter(|_| keeps && is_ours);
        let read = reads(node).into_iter().skip(kept.is_some().into());
        if let Some(name) = read.into_iter().find(|name| labels.contains_key(*name)) {
            let reason = format!(
                "it computes with `{name}`, but Serigraph has strings and maps only as labels on their way to an output"
            );
            return Err(blame(node, Refusal(reason)));
        }
        let own = match (kept, &*node.op_type) {
            (Some(kept), "Cast") => {
                node.op_type = "Identity".into();
                Some(kept)
            }
            (None, "Constant") => node.attribute.iter_mut().find_map(|it| number(it.t.as_mut()?)),
            (None, _) if node.domain == ML => of_classifier(node),
            (kept, _) => kept,
        };
        labels.extend(node.output.first().cloned().zip(own));
    }
    Ok(labels.into_iter().map(|(name, labels)| (name.into(), labels)).collect())
}
