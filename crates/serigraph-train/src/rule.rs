//! An optimizer's arithmetic, as graphs over one flat block of elements.

use serigraph_core::{DType, TensorInfo};
use serigraph_graph::BinaryOp::{Add, Div, Mul};
use serigraph_graph::{Builder, Graph, SliceAxis, UnaryOp, Value};
use serigraph_options::{SessionOptions, WeightDecayMode};

use crate::optimizer::Kind;
use crate::{Optimizer, TrainError};

/// The numbers that a graph is given for each update, in order.
#[derive(Clone, Copy)]
enum Factor {
    Gradient,
    WeightInGradient,
    KeptFirst,
    NewFirst,
    KeptSecond,
    RootOfNewSecond,
    Epsilon,
    Weight,
    Direction,
}

const FACTORS: usize = Factor::Direction as usize + 1;

/// An optimizer, under a session's options.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    optimizer: Optimizer,
    decays_in_gradient: bool,
    corrects_bias: bool,
    max_weight_norm: f64,
}

fn flat(work: DType, len: usize) -> TensorInfo {
    TensorInfo::new(work, [len]).expect("a block is small")
}

impl Rule {
    /// The options choose the kind of decay, the bias correction and the limit on norms.
    pub fn new(optimizer: &Optimizer, options: &SessionOptions) -> Self {
        let paddle = options.paddle_settings();
        let in_gradient = |mode| mode == WeightDecayMode::L2Regularization;
        Self {
            optimizer: *optimizer,
            decays_in_gradient: optimizer.weight_decay != 0.0
                && paddle.weight_decay_mode().map_or(optimizer.kind == Kind::Sgd, in_gradient),
            corrects_bias: !paddle.use_no_bias_optimizer(),
            max_weight_norm: paddle.max_weight_norm().into(),
        }
    }

    /// Whether [`graph`](Self::graph) gives only a direction, along which a weight then
    /// [descends](Self::descent) at a [rate](Self::rate) of its own.
    pub fn descends_apart(&self) -> bool {
        self.optimizer.kind == Kind::Lamb
    }

    /// From a block of a weight, of its gradient and of each state, and then the
    /// [factors](Self::factors), to that block's next weight and next states.
    pub fn graph(&self, work: DType, len: usize) -> Result<Graph, TrainError> {
        let (mut b, names) = (Builder::new(), self.optimizer.state_names());
        let weight = b.input("weight", flat(work, len))?;
        let mut gradient = b.input("gradient", flat(work, len))?;
        let states = names.iter().map(|&name| b.input(name, flat(work, len)));
        let mut states = states.collect::<Result<Vec<_>, _>>()?;
        let factors = b.input("factors", flat(work, FACTORS))?;
        let with = |b: &mut Builder, op, x: Value, factor: Factor| {
            let factor = b.slice_axis(factors, 0, SliceAxis::range(factor as usize, 1))?;
            b.binary(op, x, factor)
        };
        let blend = |b: &mut Builder, x, of_x, y, of_y| {
            let (x, y) = (with(b, Mul, x, of_x)?, with(b, Mul, y, of_y)?);
            b.binary(Add, x, y)
        };

        if self.decays_in_gradient {
            gradient = blend(&mut b, gradient, Factor::Gradient, weight, Factor::WeightInGradient)?;
        }
        let mut direction = match states.first_mut() {
            Some(first) => {
                *first = blend(&mut b, *first, Factor::KeptFirst, gradient, Factor::NewFirst)?;
                *first
            }
            None => with(&mut b, Mul, gradient, Factor::NewFirst)?,
        };
        if let Some(second) = states.get_mut(1) {
            // Scaled first, since the square of a gradient under a loss scale could overflow.
            let root = with(&mut b, Mul, gradient, Factor::RootOfNewSecond)?;
            let new = b.binary(Mul, root, root)?;
            let kept = with(&mut b, Mul, *second, Factor::KeptSecond)?;
            *second = b.binary(Add, kept, new)?;
            let root = b.unary(UnaryOp::Sqrt, *second)?;
            let divisor = with(&mut b, Add, root, Factor::Epsilon)?;
            direction = b.binary(Div, direction, divisor)?;
        }
        let next = blend(&mut b, weight, Factor::Weight, direction, Factor::Direction)?;
        b.output("next weight", next)?;
        for (name, state) in names.iter().zip(states) {
            b.output(format!("next {name}"), state)?;
        }
        Ok(b.finish())
    }

    /// The factors for update `number`, from 1. The gradient is `scale` times what the graph is
    /// given, and then has the norm `norm` over all the weights.
    pub fn factors(&self, number: u64, scale: f64, norm: f64) -> [f64; FACTORS] {
        let Optimizer { kind, learning_rate, weight_decay, clip_norm, .. } = self.optimizer;
        let scale = scale * clip_norm.map_or(1.0, |most| (most / (norm + 1e-6)).min(1.0));
        let (later_scale, decay) =
            if self.decays_in_gradient { (1.0, 0.0) } else { (scale, weight_decay) };
        let (first, second) = self.optimizer.kept();
        let corrects = self.corrects_bias && kind != Kind::Sgd;
        let filled = |kept: f64| if corrects { 1.0 - power(kept, number) } else { 1.0 };
        let correction = filled(second).sqrt() / filled(first);
        let (of_weight, of_direction) = match self.descends_apart() {
            true => (decay, correction),
            false => (1.0 - learning_rate * decay, -learning_rate * correction),
        };
        let new_first = if kind == Kind::Sgd { 1.0 } else { 1.0 - first };
        let mut factors = [0.0; FACTORS];
        for (factor, value) in [
            (Factor::Gradient, scale),
            (Factor::WeightInGradient, weight_decay),
            (Factor::KeptFirst, first),
            (Factor::NewFirst, later_scale * new_first),
            (Factor::KeptSecond, second),
            (Factor::RootOfNewSecond, later_scale * (1.0 - second).sqrt()),
            (Factor::Epsilon, self.optimizer.least_divisor() * filled(second).sqrt()),
            (Factor::Weight, of_weight),
            (Factor::Direction, of_direction),
        ] {
            factors[factor as usize] = value;
        }
        factors
    }

    /// From a block of a weight, of its direction and of its rate, to that block's next weight.
    pub fn descent(work: DType, len: usize) -> Result<Graph, TrainError> {
        let mut b = Builder::new();
        let weight = b.input("weight", flat(work, len))?;
        let direction = b.input("direction", flat(work, len))?;
        let rate = b.input("rate", flat(work, len))?;
        let step = b.binary(Mul, direction, rate)?;
        let next = b.binary(Add, weight, step)?;
        b.output("next weight", next)?;
        Ok(b.finish())
    }

    /// The multiple of its direction that is added to a weight, given the norms of the two.
    pub fn rate(&self, weight_norm: f64, direction_norm: f64) -> f64 {
        let weight_norm = weight_norm.min(self.max_weight_norm);
        let is_defined = weight_norm > 0.0 && direction_norm > 0.0;
        -self.optimizer.learning_rate * if is_defined { weight_norm / direction_norm } else { 1.0 }
    }
}

/// By multiplication alone, so that replicas whose C libraries differ get the same bits.
fn power(base: f64, exponent: u64) -> f64 {
    let bits = (0..u64::BITS - exponent.leading_zeros()).rev();
    bits.fold(1.0, |power, bit| power * power * if exponent >> bit & 1 == 1 { base } else { 1.0 })
}
