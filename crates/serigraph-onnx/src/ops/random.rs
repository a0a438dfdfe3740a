//! Operators that draw random numbers. Each draw is a function of its node, its position and an
//! offset that a session changes with each batch.

use serigraph_core::{DType, Scalar, TensorInfo};
use serigraph_graph::reference::GOLDEN;
use serigraph_graph::{Distribution, Op, ReduceOp, Value};

use super::normalization::softmax;
use super::{Results, Table, one};
use crate::error::{Refusal, refuse};
use crate::file::proto::NodeProto;
use crate::file::tensor::sizes;
use crate::node::Node;
use crate::{Dropout, TensorSpec};

pub(super) const TABLE: Table = &[
    ("Bernoulli", bernoulli),
    ("Dropout", dropout),
    ("Multinomial", multinomial),
    ("RandomNormal", |n| normal(n, declared(n)?)),
    ("RandomNormalLike", |n| normal(n, like_input(n)?)),
    ("RandomUniform", |n| uniform(n, declared(n)?)),
    ("RandomUniformLike", |n| uniform(n, like_input(n)?)),
];

/// The inputs that say where the draws start: those of nodes without a `seed`, and the others'.
pub(crate) const OFFSETS: [&str; 2] =
    ["serigraph::random_offset", "serigraph::seeded_random_offset"];

/// The inputs that say where the draws of `nodes` start, if any of them can draw.
pub(crate) fn random_inputs(nodes: &[&NodeProto]) -> Vec<TensorSpec> {
    let draws = nodes.iter().any(|node| {
        let never_drops = node.op_type == "Dropout" && node.input.len() < 3;
        TABLE.iter().any(|(operator, _)| node.op_type == *operator) && !never_drops
    });
    let spec = |name| TensorSpec::exactly(name, &TensorInfo::scalar(DType::F64));
    if draws { OFFSETS.map(spec).into() } else { Vec::new() }
}

fn declared(n: &Node<'_, '_>) -> Result<TensorInfo, Refusal> {
    Ok(TensorInfo::new(n.element_type("dtype", DType::F32)?, sizes(&n.required("shape")?.ints)?)?)
}

fn like_input(n: &Node<'_, '_>) -> Result<TensorInfo, Refusal> {
    let x = n.input(0)?;
    Ok(TensorInfo::new(n.element_type("dtype", n.dtype(x))?, n.shape(x))?)
}

fn draw(
    n: &mut Node<'_, '_>,
    distribution: Distribution,
    info: &TensorInfo,
) -> Result<Value, Refusal> {
    n.spend(info.rank().saturating_mul(info.rank()) / 8)?;
    // `Dropout` has an integer for a seed, and the others a float.
    let own_seed = n.attribute("seed").map(|seed| seed.i as u64);
    let seed = n.seed() ^ own_seed.unwrap_or(0).wrapping_mul(GOLDEN);
    let first = match n.offset(own_seed.is_some()) {
        Some(offset) => n.cast(offset, DType::I64)?,
        None => n.scalar(DType::I64, Scalar::Int(0))?,
    };
    Ok(n.random_from(first, distribution, info, seed)?)
}

/// Float32 draws from `[0, 1)`.
fn fractions(n: &mut Node<'_, '_>, shape: &[usize]) -> Result<Value, Refusal> {
    draw(n, Distribution::Uniform, &TensorInfo::new(DType::F32, shape)?)
}

fn normal(n: &mut Node<'_, '_>, info: TensorInfo) -> Results {
    let (mean, scale) = (n.float("mean", 0.0), n.float("scale", 1.0));
    let draws = draw(n, Distribution::Normal, &info)?;
    one(n.precise([draws], |[x]| x * scale + mean))
}

fn uniform(n: &mut Node<'_, '_>, info: TensorInfo) -> Results {
    let (low, high) = (n.float("low", 0.0), n.float("high", 1.0));
    let draws = draw(n, Distribution::Uniform, &info)?;
    one(n.precise([draws], |[x]| x * (high - low) + low))
}

fn bernoulli(n: &mut Node<'_, '_>) -> Results {
    let (chances, info) = (n.input(0)?, like_input(n)?);
    let draws = fractions(n, info.shape())?;
    one(n.formula([draws, chances], |[draws, chances]| {
        let chances = chances.widened();
        draws.like(chances).lt(chances).cast(info.dtype())
    }))
}

fn dropout(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let shape = n.shape(x);
    let mask_type = if n.opset() < 10 { n.dtype(x) } else { DType::Bool };
    let drops = match n.dropout() {
        Dropout::AsExported => n.optional(2).is_some() && n.known_scalar(2)?.is_true(),
        mode => mode == Dropout::On,
    };
    if !drops {
        return Ok(vec![x, n.filled(mask_type, 1.0, &shape)?]);
    }
    let ratio = match n.optional(1) {
        Some(ratio) => n.reshape(ratio, &[])?,
        None => {
            let ratio = n.float("ratio", 0.5);
            n.filled(DType::F32, ratio, &[])?
        }
    };
    let draws = fractions(n, &shape)?;
    let results = n.formulas([x, ratio, draws], |[x, ratio, draws]| {
        let (wide, dropped) = (x.widened(), draws.lt(ratio.like(draws)));
        [(wide / (1.0 - ratio.like(wide))).unless(dropped, 0).like(x), (!dropped).cast(mask_type)]
    })?;
    Ok(results.to_vec())
}

/// A sample is the number of classes whose cumulative chance it has passed.
fn multinomial(n: &mut Node<'_, '_>) -> Results {
    let (logits, samples) = (n.input(0)?, n.count("sample_size", Some(1), 1)?);
    let ([rows, classes], dtype) = (n.dims(logits)?, n.element_type("dtype", DType::I32)?);
    if classes == 0 {
        refuse!("it has no class to draw");
    }
    let logits = n.formula([logits], |[x]| x.cast(DType::F32).reshape(&[rows, 1, classes]))?;
    let chances = softmax(n, logits, 2, false)?;
    let bounds = n.push(Op::Scan { op: ReduceOp::Sum, axis: 2, reverse: false }, &[chances])?;
    let (total, draws) = (n.part(bounds, 2, classes - 1, 1)?, fractions(n, &[rows, samples, 1])?);
    one(n.formula([bounds, draws], |[bounds, draws]| {
        bounds.le(draws * total).cast(dtype).sum(&[2]).reshape(&[rows, samples])
    }))
}
