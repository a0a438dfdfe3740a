//! Ensembles of trees, whose tables were made when the file was opened.

use serigraph_core::DType;
use serigraph_graph::{Op, ReduceOp, Value};

use super::{Built, examples, optional, required, scores};
use crate::error::{Refusal, refuse};
use crate::node::Node;
use crate::ops::{Results, one};

/// The `[rows, targets]` votes of the trees, combined as the node says.
fn votes(n: &mut Node<'_, '_>) -> Built {
    let [branches, thresholds, roots, firsts, votes] =
        ["branches", "thresholds", "roots", "firsts", "votes"].map(|name| required(n, &[name]));
    let (thresholds, votes, roots) = (thresholds?, votes?, roots?);
    let dtype = if n.dtype(n.input(0)?) == DType::F64 { DType::F64 } else { n.dtype(thresholds) };
    let (x, features) = (examples(n, dtype)?, n.int("features", 0));
    if (n.len(x, 1) as i64) < features {
        refuse!("its trees read {features} features, but its input has {}", n.len(x, 1));
    }
    let function = scores::setting(n, "aggregate_function", &["AVERAGE", "SUM", "MIN", "MAX"], 1)?;
    let op = match function {
        "MIN" => ReduceOp::Min,
        "MAX" => ReduceOp::Max,
        _ => ReduceOp::Sum,
    };
    let form = Op::TreeEnsemble {
        op,
        targets: n.count("n_targets", None, 1)?,
        depth: n.count("depth", None, 0)?,
    };
    let operands =
        [x, branches?, n.cast(thresholds, dtype)?, roots, firsts?, n.cast(votes, dtype)?];
    let (totals, trees) = (n.push(form, &operands)?, n.len(roots, 0).max(1));
    n.formula([totals], |[totals]| match function {
        "SUM" => totals,
        "AVERAGE" => totals / trees as f64,
        _ => totals.unless(totals.is_infinite(), 0),
    })
}

fn base(n: &mut Node<'_, '_>) -> Result<Option<Value>, Refusal> {
    optional(n, &["base_values_as_tensor", "base_values"])
}

fn plus_base(n: &mut Node<'_, '_>, votes: Value) -> Built {
    base(n)?.map_or(Ok(votes), |base| {
        n.formula([votes, base], |[votes, base]| votes + base.like(votes))
    })
}

pub(super) fn regress(n: &mut Node<'_, '_>) -> Results {
    let votes = votes(n)?;
    let raw = plus_base(n, votes)?;
    let dtype = if n.operator() == "TreeEnsemble" { n.dtype(n.input(0)?) } else { DType::F32 };
    let y = scores::transform(n, raw)?;
    one(n.cast(y, dtype))
}

/// The trees for two classes often vote in one column, for the second class.
pub(super) fn classify(n: &mut Node<'_, '_>) -> Results {
    let (votes, is_chance) = (votes(n)?, n.flag("votes_are_positive", false));
    let (bases, threshold) =
        (base(n)?.map_or(0, |it| n.graph().info(it).elements()), if is_chance { 0.5 } else { 0.0 });
    let (class, all) = match (n.len(votes, 1), n.int("sole_target", -1)) {
        (2, 0) if bases < 2 => {
            let own = n.part(votes, 1, 0, 1)?;
            let own = plus_base(n, own)?;
            (scores::over(n, own, threshold)?, scores::of_two(n, own, is_chance)?)
        }
        (2, 1) => {
            let all = plus_base(n, votes)?;
            let second = n.part(all, 1, 1, 1)?;
            (scores::over(n, second, threshold)?, all)
        }
        _ => {
            let all = plus_base(n, votes)?;
            (scores::best(n, all)?, all)
        }
    };
    scores::outputs(n, class, all)
}
