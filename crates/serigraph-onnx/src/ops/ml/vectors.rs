//! Support vector machines.

use serigraph_core::DType;
use serigraph_graph::Value;

use super::{Built, examples, matrix, optional, project, required, scores};
use crate::error::refuse;
use crate::file::tensor::sizes;
use crate::host::HostOp;
use crate::node::Node;
use crate::ops::{Results, one};

/// No pair's chance is nearer than this to 0 or 1.
const LEAST_CHANCE: f64 = 1e-7;

/// The kernel of each example with each support vector.
fn kernels(n: &mut Node<'_, '_>, x: Value) -> Built {
    let vectors = matrix(n, "support_vectors", x)?;
    let given = n.attribute("kernel_params").map_or(&[][..], |given| &given.floats);
    let [gamma, offset, degree] =
        [0, 1, 2].map(|at| given.get(at).map_or(0.0, |&it| f64::from(it)));
    let kind = n.choice("kernel_type", &["LINEAR", "POLY", "RBF", "SIGMOID"])?;
    if kind == "RBF" {
        // A distance that is expanded into products loses its digits where features are large.
        let (shape, x) = ([n.len(x, 0), n.len(vectors, 0)], n.insert_axis(x, 1)?);
        return n.formula([x], |[x]| {
            let gap = x - vectors;
            ((gap * gap).sum(&[2]).reshape(&shape) * -gamma).exp()
        });
    }
    let products = project(n, x, vectors)?;
    n.formula([products], |[products]| match kind {
        "POLY" => (products * gamma + offset).pow(degree),
        "SIGMOID" => (products * gamma + offset).tanh(),
        _ => products,
    })
}

/// The scores of `x`, or of its kernels, by the `coefficients`.
fn weighted(n: &mut Node<'_, '_>, x: Value) -> Built {
    let (weights, rho) = (matrix(n, "coefficients", x)?, required(n, &["rho"])?);
    let (sums, rho) = (project(n, x, weights)?, n.flatten(rho)?);
    let rho = n.part(rho, 0, 0, 1)?;
    n.formula([sums], |[sums]| sums + rho)
}

pub(super) fn regress(n: &mut Node<'_, '_>) -> Results {
    let x = examples(n, DType::F32)?;
    let x = if n.int("n_supports", 0) > 0 { kernels(n, x)? } else { x };
    let (y, is_test) = (weighted(n, x)?, n.flag("one_class", false));
    one(n.formula([y], |[y]| if is_test { y.gt(0).like(y) * 2 - 1 } else { y }))
}

fn columns(n: &mut Node<'_, '_>, x: Value, positions: impl Iterator<Item = usize>) -> Built {
    let positions = Vec::from_iter(positions.map(|at| at as i64));
    let positions = n.int64s(&[positions.len()], positions)?;
    n.take(x, 1, &[positions])
}

/// Each pair of classes has a margin, which is positive if the first wins.
pub(super) fn classify(n: &mut Node<'_, '_>) -> Results {
    let (x, counts) =
        (examples(n, DType::F32)?, sizes(n.ints("vectors_per_class").unwrap_or_default())?);
    if counts.iter().all(|&count| count == 0) {
        let raw = weighted(n, x)?;
        let class = scores::best(n, raw)?;
        return scores::outputs(n, class, raw);
    }
    let (classes, others) = (counts.len(), counts.len() - 1);
    if others == 0 {
        refuse!("it needs two classes or more");
    }
    n.spend(classes.saturating_mul(classes) / 16)?;
    let kernels = kernels(n, x)?;
    let weights = matrix(n, "coefficients", kernels)?;
    let weights = n.expect("coefficients", weights, &[others, n.len(kernels, 1)])?;
    // What the vectors of each class add to its pair with each other class.
    let parts = crate::ops::indexing::cut(n, kernels, 1, &counts)?
        .into_iter()
        .zip(crate::ops::indexing::cut(n, weights, 1, &counts)?);
    let shares = parts
        .map(|(kernels, weights)| project(n, kernels, weights))
        .collect::<Result<Vec<_>, _>>()?;
    let shares = n.join(&shares, 1)?;
    let pairs = || (0..classes).flat_map(|i| (i + 1..classes).map(move |j| (i, j)));
    let firsts = columns(n, shares, pairs().map(|(i, j)| i * others + j - 1))?;
    let (seconds, rho) =
        (columns(n, shares, pairs().map(|(i, j)| j * others + i))?, required(n, &["rho"])?);
    let margins = n.formula([firsts], |[firsts]| firsts + seconds + rho)?;

    let outcomes = n.formulas([margins], |[x]| [x.gt(0).like(x), (!x.gt(0)).like(x)])?;
    let (outcomes, count) = (n.join(&outcomes, 1)?, classes * others / 2);
    let pair = |i: usize, j: usize| i * (2 * classes - i - 1) / 2 + j - i - 1;
    let games = (0..classes).flat_map(|i| {
        (0..i).map(move |j| count + pair(j, i)).chain((i + 1..classes).map(move |j| pair(i, j)))
    });
    let (wins, rows) = (columns(n, outcomes, games)?, n.len(x, 0));
    let votes = n.formula([wins], |[wins]| {
        wins.reshape(&[rows, classes, others]).sum(&[2]).reshape(&[rows, classes])
    })?;
    let class = scores::best(n, votes)?;

    let all = match (optional(n, &["prob_a"])?, optional(n, &["prob_b"])?) {
        (Some(slope), Some(offset)) => {
            let chances = n.formula([margins], |[x]| {
                (-(x * slope + offset)).sigmoid().clamp(LEAST_CHANCE, 1.0 - LEAST_CHANCE)
            })?;
            let chances = n.expect("prob_a", chances, &[rows, count])?;
            n.on_host(HostOp::Couple { classes }, &[chances], None)?[0]
        }
        _ if classes == 2 => scores::of_two(n, margins, false)?,
        _ => margins,
    };
    scores::outputs(n, class, all)
}
