//! Turns a model's raw scores into its outputs, as ONNX Runtime does where ONNX leaves it open.

use std::f64::consts::{PI, SQRT_2};

use serigraph_core::DType;
use serigraph_graph::{ReduceOp, Value};

use super::{Built, required};
use crate::error::{Refusal, refuse};
use crate::node::Node;
use crate::node::formula::Term;
use crate::ops::normalization::softmax;
use crate::ops::reduction::position_of;

/// In the order of their numbers in `TreeEnsemble`.
const TRANSFORMS: [&str; 5] = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"];

/// The setting `name`, which is one of `choices` by its name or by its position.
pub(super) fn setting(
    n: &Node<'_, '_>,
    name: &str,
    choices: &[&'static str],
    default: usize,
) -> Result<&'static str, Refusal> {
    match n.attribute(name) {
        Some(given) if n.operator() == "TreeEnsemble" => choices
            .get(given.i as usize)
            .copied()
            .map_or_else(|| refuse!("its `{name}` is out of range"), Ok),
        Some(_) => n.choice(name, choices),
        None => Ok(choices[default]),
    }
}

/// The normal distribution's quantile, by Winitzki's approximation of the inverse error function.
fn probit(chance: Term<'_>) -> Term<'_> {
    const A: f64 = 0.147;
    let x = chance * 2 - 1;
    let log = ((1.0 - x) * (x + 1)).log();
    let middle = log * 0.5 + 2.0 / (PI * A);
    ((middle * middle - log / A).sqrt() - middle).sqrt() * x.sign() * SQRT_2
}

/// Applies the `post_transform` to `[rows, targets]`. A single target takes only the probit.
pub(super) fn transform(n: &mut Node<'_, '_>, scores: Value) -> Built {
    match setting(n, "post_transform", &TRANSFORMS, 0)? {
        "PROBIT" => n.formula([scores], |[x]| probit(x)),
        _ if n.len(scores, 1) == 1 => Ok(scores),
        "SOFTMAX" => softmax(n, scores, 1, false),
        "LOGISTIC" => n.formula([scores], |[x]| x.sigmoid()),
        "SOFTMAX_ZERO" => n.formula([scores], |[x]| {
            let shares = (x - x.reduce(ReduceOp::Max, &[1])).exp().unless(x.abs().le(1e-7), 0);
            shares / shares.sum(&[1])
        }),
        _ => Ok(scores),
    }
}

/// The scores of two classes, from a column with the second's. That `is_chance`, or else a margin.
pub(super) fn of_two(n: &mut Node<'_, '_>, second: Value, is_chance: bool) -> Built {
    let is_chance = is_chance && setting(n, "post_transform", &TRANSFORMS, 0)? != "LOGISTIC";
    let first = n.formula([second], |[x]| if is_chance { 1.0 - x } else { -x })?;
    n.join(&[first, second], 1)
}

pub(super) fn labels(n: &mut Node<'_, '_>) -> Built {
    let labels = required(n, &["classlabels_ints", "classlabels_int64s"])?;
    n.flatten(labels)
}

/// A column with the class that has the highest of `scores`.
pub(super) fn best(n: &mut Node<'_, '_>, scores: Value) -> Built {
    position_of(n, ReduceOp::Max, scores, 1, false)
}

/// A column with the second class where a `score` is over `threshold`, and else the first.
pub(super) fn over(n: &mut Node<'_, '_>, score: Value, threshold: f64) -> Built {
    n.formula([score], |[x]| x.gt(threshold).cast(DType::I64))
}

/// A classifier's outputs.
pub(super) fn outputs(n: &mut Node<'_, '_>, class: Value, scores: Value) -> crate::ops::Results {
    let (labels, class, scores) = (labels(n)?, n.flatten(class)?, transform(n, scores)?);
    Ok(vec![n.take(labels, 0, &[class])?, n.cast(scores, DType::F32)?])
}
