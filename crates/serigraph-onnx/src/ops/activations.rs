//! Activation functions.

use serigraph_graph::UnaryOp;

use super::elementwise::unary;
use super::transcendental::{expm1, log1p};
use super::{Results, Table, apply, map, one};
use crate::error::Refusal;
use crate::node::Node;
use crate::node::formula::Term;

pub(super) const TABLE: Table = &[
    ("Celu", celu),
    ("Elu", |n| activate(n, ELU)),
    ("GeGLU", |n| gelu_form(n).and_then(|gelu| gated(n, |gate| gate.unary(gelu)))),
    ("Gelu", |n| unary(n, gelu_form(n)?)),
    ("HardSigmoid", |n| activate(n, HARD_SIGMOID)),
    ("HardSwish", |n| map(n, |x| x * (x * (1.0 / 6.0) + 0.5).clamp(0, 1))),
    ("LeakyRelu", |n| activate(n, LEAKY_RELU)),
    ("Mish", |n| map(n, |x| x * softplus(x).tanh())),
    ("PRelu", |n| apply(n, |[x, slope]| x.unless(x.lt(0), x * slope))),
    ("Relu", |n| apply(n, |[x]| x.max(0))),
    ("Selu", selu),
    ("Shrink", shrink),
    ("Sigmoid", |n| unary(n, UnaryOp::Sigmoid)),
    ("Softplus", |n| map(n, softplus)),
    ("Softsign", |n| map(n, softsign)),
    ("SwiGLU", |n| gated(n, swish(n.float("alpha", 1.0)))),
    ("Swish", |n| map(n, swish(n.float("alpha", 1.0)))),
    ("ThresholdedRelu", |n| activate(n, THRESHOLDED_RELU)),
];

/// A function that is both an operator and a choice for recurrent layers.
#[derive(Clone, Copy)]
pub(super) struct Activation {
    /// The defaults of as many of `alpha` and `beta` as it takes.
    pub(super) defaults: &'static [f32],
    pub(super) function: for<'s> fn(Term<'s>, &[f64]) -> Term<'s>,
}

const ELU: Activation = Activation { defaults: &[1.0], function: |x, p| elu(x, p[0]) };
const HARD_SIGMOID: Activation =
    Activation { defaults: &[0.2, 0.5], function: |x, p| (x * p[0] + p[1]).clamp(0, 1) };
const LEAKY_RELU: Activation =
    Activation { defaults: &[0.01], function: |x, p| x.unless(x.lt(0), x * p[0]) };
const THRESHOLDED_RELU: Activation =
    Activation { defaults: &[1.0], function: |x, p| x.unless(!x.gt(p[0]), 0) };

pub(super) const OF_RECURRENT_LAYERS: &[(&str, Activation)] = &[
    ("Affine", Activation { defaults: &[1.0, 0.0], function: |x, p| x * p[0] + p[1] }),
    ("Elu", ELU),
    ("HardSigmoid", HARD_SIGMOID),
    ("LeakyRelu", LEAKY_RELU),
    ("Relu", Activation { defaults: &[], function: |x, _| x.max(0) }),
    ("ScaledTanh", Activation { defaults: &[1.0, 1.0], function: |x, p| (x * p[1]).tanh() * p[0] }),
    ("Sigmoid", Activation { defaults: &[], function: |x, _| x.sigmoid() }),
    ("Softplus", Activation { defaults: &[], function: |x, _| softplus(x) }),
    ("Softsign", Activation { defaults: &[], function: |x, _| softsign(x) }),
    ("Tanh", Activation { defaults: &[], function: |x, _| x.tanh() }),
    ("ThresholdedRelu", THRESHOLDED_RELU),
];

fn activate(n: &mut Node<'_, '_>, activation: Activation) -> Results {
    let given = ["alpha", "beta"].iter().zip(activation.defaults);
    let parameters: Vec<_> = given.map(|(name, &default)| n.float(name, default)).collect();
    map(n, |x| (activation.function)(x, &parameters))
}

fn elu(x: Term<'_>, alpha: f64) -> Term<'_> {
    // Below zero this is `eˣ - 1` with all its digits, in fewer steps than `expm1` takes.
    let half = (x.min(0) * 0.5).tanh();
    x.unless(x.lt(0), half / (1.0 - half) * (2.0 * alpha))
}

fn celu(n: &mut Node<'_, '_>) -> Results {
    let alpha = n.float("alpha", 1.0);
    map(n, |x| x.unless(x.lt(0), expm1(x.min(0) / alpha) * alpha))
}

fn selu(n: &mut Node<'_, '_>) -> Results {
    let [alpha, gamma] = if n.opset() < 6 { [1.6732, 1.0507] } else { [1.673_263_2, 1.050_701] };
    let (alpha, gamma) = (n.float("alpha", alpha), n.float("gamma", gamma));
    map(n, |x| elu(x, alpha) * gamma)
}

fn shrink(n: &mut Node<'_, '_>) -> Results {
    let (bias, limit) = (n.float("bias", 0.0), n.float("lambd", 0.5));
    apply(n, |[given]| {
        let x = given.real();
        (x - bias).unless(!x.gt(limit), 0).unless(x.lt(-limit), x + bias).like(given)
    })
}

fn softplus(x: Term<'_>) -> Term<'_> {
    x.max(0) + log1p((-x.abs()).exp())
}

fn softsign(x: Term<'_>) -> Term<'_> {
    x / (x.abs() + 1)
}

fn swish(alpha: f64) -> impl for<'s> FnOnce(Term<'s>) -> Term<'s> {
    move |x| x * (x * alpha).sigmoid()
}

fn gelu_form(n: &Node<'_, '_>) -> Result<UnaryOp, Refusal> {
    let exact = n.choice("approximate", &["none", "tanh"])? == "none";
    Ok(if exact { UnaryOp::Gelu } else { UnaryOp::GeluTanh })
}

fn gated(n: &mut Node<'_, '_>, gate: impl for<'s> FnOnce(Term<'s>) -> Term<'s>) -> Results {
    let [a, b] = n.inputs()?;
    one(n.precise([a, n.expect("B", b, &n.shape(a))?], |[a, b]| gate(a) * b))
}
