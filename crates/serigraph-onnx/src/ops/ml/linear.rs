//! Linear models.

use serigraph_core::DType;

use super::{Built, examples, matrix, optional, project, scores};
use crate::node::Node;
use crate::ops::{Results, one};

fn raw_scores(n: &mut Node<'_, '_>, targets: Option<usize>) -> Built {
    let x = examples(n, DType::F32)?;
    let (weights, intercepts) = (matrix(n, "coefficients", x)?, optional(n, &["intercepts"])?);
    let targets = targets
        .or(intercepts.map(|all| n.graph().info(all).elements()))
        .unwrap_or(n.len(weights, 0));
    let scores = project(n, x, n.expect("coefficients", weights, &[targets, n.len(x, 1)])?)?;
    n.formula([scores], |[scores]| intercepts.map_or(scores, |all| scores + all))
}

pub(super) fn regress(n: &mut Node<'_, '_>) -> Results {
    let raw = raw_scores(n, Some(n.count("targets", Some(1), 1)?))?;
    one(scores::transform(n, raw))
}

pub(super) fn classify(n: &mut Node<'_, '_>) -> Results {
    let raw = raw_scores(n, None)?;
    let (class, all) = match n.len(raw, 1) {
        1 => (scores::over(n, raw, 0.0)?, scores::of_two(n, raw, true)?),
        _ => (scores::best(n, raw)?, raw),
    };
    scores::outputs(n, class, all)
}
