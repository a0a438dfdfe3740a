//! ONNX operators as compositions of the primitives. Each is one row of its family's table.

mod activations;
mod attention;
mod bits;
mod blocks;
mod control;
mod einsum;
mod elementwise;
mod flattened;
mod graphcore;
mod indexing;
mod legacy;
mod linear;
mod losses;
mod microsoft;
mod ml;
mod normalization;
mod packed;
mod pooling;
mod quantization;
mod random;
mod rearranging;
mod recurrent;
mod reduction;
mod resize;
mod sampling;
mod scatter;
mod selections;
mod sequences;
mod shapes;
mod signal;
mod transcendental;
mod transposed;
mod windows;

use std::sync::LazyLock;

use foldhash::HashMap;
use serigraph_graph::Value;

pub(crate) use self::legacy::find_early;
pub(crate) use self::random::{OFFSETS, random_inputs};
use crate::error::{Refusal, refuse};
use crate::file::nodes::{ML, is_standard};
use crate::file::proto::NodeProto;
use crate::node::Node;
use crate::node::formula::Term;
use crate::node::item::Items;

type Results = Result<Vec<Value>, Refusal>;
type Import = fn(&mut Node<'_, '_>) -> Results;
type Table = &'static [(&'static str, Import)];

type ImportItems = fn(&mut Node<'_, '_>) -> Items;
type ItemTable = &'static [(&'static str, ImportItems)];

#[derive(Clone, Copy)]
pub(crate) enum Operator {
    Tensors(Import),
    /// It may also take and give sequences and optional values.
    Items(ImportItems),
}

/// Each family's domain, its heading in the manual, and its operators.
const FAMILIES: &[(&str, &str, Table)] = &[
    ("", "Arithmetic and logic", elementwise::TABLE),
    ("", "Transcendental functions", transcendental::TABLE),
    ("", "Activations", activations::TABLE),
    ("", "Bits", bits::TABLE),
    ("", "Quantisation", quantization::TABLE),
    ("", "Quantisation", packed::TABLE),
    ("", "Constants and shapes", shapes::TABLE),
    ("", "Picking, cutting and joining", indexing::TABLE),
    ("", "Selecting by value", selections::TABLE),
    ("", "Scattering", scatter::TABLE),
    ("", "Padding and rearranging", rearranging::TABLE),
    ("", "Linear algebra", linear::TABLE),
    ("", "Reductions and scans", reduction::TABLE),
    ("", "Normalisation", normalization::TABLE),
    ("", "Losses", losses::TABLE),
    ("", "Convolution", windows::TABLE),
    ("", "Pooling", pooling::TABLE),
    ("", "Resizing", resize::TABLE),
    ("", "Sampling images", sampling::TABLE),
    ("", "Signals", signal::TABLE),
    ("", "Recurrent layers", recurrent::TABLE),
    ("", "Attention", attention::TABLE),
    ("", "Random numbers", random::TABLE),
    (ML, "Classical models, in `ai.onnx.ml`", ml::TABLE),
    ("ai.onnx.preview", "`ai.onnx.preview`", attention::PREVIEW),
    ("com.microsoft", "ONNX Runtime's fusions, in `com.microsoft`", microsoft::TABLE),
    ("com.microsoft", "ONNX Runtime's 8-bit operators, in `com.microsoft`", microsoft::QUANTIZED),
    ("", "ONNX Runtime's, in the standard domain", microsoft::UNOFFICIAL),
    ("ai.graphcore", "PopART's, in `ai.graphcore`", graphcore::TABLE),
];

/// These are all of the standard domain.
const ITEM_FAMILIES: &[(&str, ItemTable)] =
    &[("Control flow", control::TABLE), ("Sequences and optional values", sequences::TABLE)];

/// Each operator with its domain and heading.
fn rows() -> impl Iterator<Item = (&'static str, &'static str, &'static str, Operator)> {
    let of_items = ITEM_FAMILIES.iter().flat_map(|&(heading, table)| {
        table.iter().map(move |&(name, import)| ("", heading, name, Operator::Items(import)))
    });
    of_items.chain(FAMILIES.iter().flat_map(|&(domain, heading, table)| {
        table.iter().map(move |&(name, import)| (domain, heading, name, Operator::Tensors(import)))
    }))
}

static OPERATORS: LazyLock<HashMap<(&str, &str), Operator>> =
    LazyLock::new(|| rows().map(|(domain, _, name, op)| ((domain, name), op)).collect());

pub(crate) fn find(node: &NodeProto) -> Option<Operator> {
    let domain = if is_standard(&node.domain) { "" } else { &node.domain };
    OPERATORS.get(&(domain, node.op_type.as_str())).copied()
}

/// Whether the node's operator takes weights of fewer than 8 bits.
pub(crate) fn takes_narrow(node: &NodeProto) -> bool {
    ["DequantizeLinear", "GatherBlockQuantized", "QuantizeLinear"].contains(&&*node.op_type)
}

/// Imports the node as the standard operator `name`, whose inputs and attributes it extends.
fn as_standard(n: &mut Node<'_, '_>, name: &str) -> Results {
    let Some(Operator::Tensors(import)) = OPERATORS.get(&("", name)).copied() else {
        refuse!("Serigraph lacks {name}")
    };
    import(n)
}

/// An operator that is a formula over its first `N` inputs.
fn apply<const N: usize>(
    n: &mut Node<'_, '_>,
    formula: impl for<'s> FnOnce([Term<'s>; N]) -> Term<'s>,
) -> Results {
    one(n.formula(n.inputs()?, formula))
}

/// An operator that is a function of one input, worked in at least float32.
fn map(n: &mut Node<'_, '_>, function: impl for<'s> FnOnce(Term<'s>) -> Term<'s>) -> Results {
    one(n.precise([n.input(0)?], |[x]| function(x)))
}

fn one(result: Result<Value, impl Into<Refusal>>) -> Results {
    Ok(vec![result.map_err(Into::into)?])
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::{OPERATORS, rows};

    #[test]
    fn no_operator_is_in_two_tables() {
        assert_eq!(OPERATORS.len(), rows().count());
    }

    /// `SERIGRAPH_UPDATE_DOCS=1` rewrites the table.
    #[test]
    fn the_manual_lists_every_operator() {
        let mut table = String::from("| Family | Operators |\n|-|-|");
        for family in rows().collect::<Vec<_>>().chunk_by(|a, b| a.1 == b.1) {
            let (heading, mut names) =
                (family[0].1, Vec::from_iter(family.iter().map(|row| row.2)));
            names.sort_unstable();
            table += &format!("\n| {heading} | {} |", names.join(", "));
        }
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference/operators.md");
        let manual = fs::read_to_string(path).unwrap();
        let old = manual.split("\n\n").find(|block| block.starts_with("| Family")).unwrap();
        if std::env::var_os("SERIGRAPH_UPDATE_DOCS").is_some() {
            return fs::write(path, manual.replace(old, &table)).unwrap();
        }
        assert_eq!(old, table, "run this test again with SERIGRAPH_UPDATE_DOCS=1");
    }
}
