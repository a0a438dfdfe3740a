//! Adds a loss to a model's graph, without yet summing over the rows.

use serigraph_core::{DType, Scalar, TensorId, TensorInfo};
use serigraph_graph::{BinaryOp, Builder, Graph, GraphError, Op, Origin, ReduceOp, UnaryOp, Value};

use crate::classes::{Sigmoid, before_softmax, lines_up};
use crate::{TrainError, class_axis, reached, vocabulary};

/// The input that holds the targets.
pub const TARGET: &str = "serigraph::target";

/// The name of the loss's own nodes.
pub const LOSS: &str = "serigraph::loss";

/// How the names of the outputs start that are no terms of the loss: 1 for each right prediction,
/// or the terms of a divisor.
pub(crate) const COUNT: &str = "serigraph::count";

/// The output that holds the next values of the model's running statistics, one after another.
pub const STATISTICS: &str = "serigraph::statistics";

/// The target that counts for nothing, as in PyTorch.
pub const IGNORED: i128 = -100;

/// Classes are compared as `float32`, which counts exactly up to here.
const MOST_CLASSES: usize = 1 << 24;

/// What training makes smaller. Each is a mean over the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Loss {
    /// The output has a score for each class, on its last axis or in images on its second. The
    /// target has the right classes as integers, of which -100 is ignored, or else a probability for
    /// each class. If the model ends in a softmax, the scores before it are used.
    ///
    /// So they are if it ends in a sigmoid and the target names classes. A target in the shape of
    /// a sigmoid's output gets [`BinaryCrossEntropy`](Self::BinaryCrossEntropy).
    CrossEntropy,
    /// The square of the output's difference from the target.
    MeanSquaredError,
    /// The size of that difference.
    L1,
    /// The output itself, which the model computes from its inputs. There is no target.
    Model,
    /// Each element of the output is a score for a label of its own, or the sigmoid of one. The
    /// target has the output's shape, and holds probabilities, or -100 where it is ignored.
    BinaryCrossEntropy,
    /// The output has `[rows, tokens, vocabulary]` logits, and each token's are scored on the next token.
    /// The target has the tokens where they stand, with -100 for those that are not to be learnt. With
    /// no target, all of `input_ids` are, but for those that an `attention_mask` hides.
    NextToken,
    /// The output has an embedding for each row, and the first half of the rows pairs off with the second.
    /// Each of the first is to be nearer to its own than to any other, by the cross-entropy of 20 times
    /// their cosines. There is no target, and no dropout.
    InBatchNegatives,
}

/// What is asked of a model.
#[derive(Clone, Copy, Debug)]
pub struct Aim<'a> {
    /// What to make smaller.
    pub loss: Loss,
    /// The output that it is on.
    pub output: &'a TensorId,
    /// Whether probabilities are of classes that exclude each other, even behind a sigmoid.
    pub exclusive: bool,
    /// The outputs that make up [`STATISTICS`].
    pub statistics: &'a [TensorId],
}

/// What a target says of classes.
#[derive(Clone, Copy, Debug)]
pub enum Classes {
    /// It names one of this many.
    Named(usize),
    /// It has a probability for each of so many, which lie so far apart.
    Chances(usize, usize),
    /// Each of its elements is the probability of a label of its own.
    Binary,
}

/// A model with its loss.
#[derive(Clone, Debug)]
pub struct Objective {
    /// Its outputs are the terms of the loss, and then any hits or the terms of its divisor, and
    /// any [`STATISTICS`].
    pub graph: Graph,
    /// What the sum of the terms is multiplied by, if no target is ignored.
    pub scale: f64,
    /// Whether the loss is then divided by the same multiple of another sum.
    pub divides: bool,
    /// Set for cross-entropy.
    pub classes: Option<Classes>,
    /// How many losses are averaged, if no target is ignored.
    pub count: usize,
    /// The output's axis of classes, or -1 for its last, if a softmax stands in for its sigmoid.
    pub softmax_axis: Option<i64>,
}

impl Objective {
    /// Puts the loss on its output, and drops the others.
    pub fn new(
        forward: &Graph,
        aim: Aim<'_>,
        target: Option<&TensorInfo>,
    ) -> Result<Self, TrainError> {
        let Aim { loss, output, exclusive, statistics } = aim;
        let found = forward.outputs().iter().find(|known| known.name == *output);
        let found = found.map(|output| output.value).filter(|&value| {
            forward.info(value).dtype().is_float() && forward.info(value).elements() > 0
        });
        let value = found.ok_or_else(|| TrainError::UnfitOutput { output: output.clone() })?;
        let mut builder = Builder::new();
        for node in forward.nodes() {
            builder.set_origin(node.origin().clone());
            builder.push(node.op().clone(), node.inputs())?;
        }
        builder.set_origin(Origin::new(LOSS, forward.producer(value).origin().placement));
        let mut head = Head {
            builder,
            classes: None,
            count: 1,
            scale: None,
            divides: false,
            softmax_axis: None,
        };
        let is_binary = |target: &TensorInfo| {
            !exclusive
                && Sigmoid::behind(forward, value).is_some()
                && lines_up(target.shape(), forward.shape(value))
        };
        match (loss, target) {
            (Loss::Model, None) => head.own(forward, value)?,
            (Loss::Model, Some(_)) => return Err(TrainError::NeedlessTarget),
            (Loss::InBatchNegatives, gradient) => head.linear(value, gradient)?,
            (_, None) => return Err(TrainError::NoTarget),
            (Loss::BinaryCrossEntropy, Some(target)) => head.binary(forward, value, target)?,
            (Loss::CrossEntropy, Some(target)) if is_binary(target) => {
                head.binary(forward, value, target)?
            }
            (Loss::CrossEntropy, Some(target)) => head.cross_entropy(forward, value, target)?,
            (Loss::NextToken, Some(target)) => head.next_token(forward, value, target)?,
            (_, Some(target)) => head.distance(loss, unrounded(forward, value), target)?,
        }
        head.statistics(forward, statistics)?;
        let Head { builder, classes, count, scale, divides, softmax_axis } = head;
        let scale = scale.unwrap_or(1.0 / count as f64);
        Ok(Self {
            graph: builder.finish().simplified()?,
            scale,
            divides,
            classes,
            count,
            softmax_axis,
        })
    }

    /// The terms of the loss.
    pub fn terms(&self) -> Vec<Value> {
        let is_term = |name: &str| !name.starts_with(COUNT) && name != STATISTICS;
        let terms = self.graph.outputs().iter().filter(|output| is_term(output.name.as_str()));
        terms.map(|output| output.value).collect()
    }
}

/// `value` before it was rounded to 16 bits to be an output.
fn unrounded(graph: &Graph, value: Value) -> Value {
    match (graph.producer(value).op(), graph.producer(value).inputs()) {
        (Op::Cast(DType::F16 | DType::BF16), &[wide]) if graph.info(wide).dtype() == DType::F32 => {
            wide
        }
        _ => value,
    }
}

/// The tensors whose sums, each times its factor, add up to the mean of `value`. A model's own mean
/// over the rows is taken apart like this, so that the rows can still be split.
fn addends(graph: &Graph, value: Value) -> Vec<(Value, f64)> {
    /// A value that is used twice at each level would double the list at each.
    const MOST: usize = 64;
    let mut pending = vec![(value, 1.0 / graph.info(value).elements() as f64)];
    let mut found = Vec::new();
    while let Some((value, factor)) = pending.pop() {
        let (node, number) = (graph.producer(value), |x| graph.splat(x).map(Scalar::to_f64));
        let is_small = graph.info(value).elements() == 1 && found.len() + pending.len() < MOST;
        let parts = match (node.op(), node.inputs()) {
            (Op::Reduce { op: ReduceOp::Sum, .. } | Op::Reshape(_), &[x]) => Some(vec![(x, 1.0)]),
            (Op::Cast(_), &[x]) if graph.info(x).dtype().is_float() => Some(vec![(x, 1.0)]),
            (Op::Unary(UnaryOp::Neg), &[x]) => Some(vec![(x, -1.0)]),
            (Op::Binary(BinaryOp::Div), &[x, by]) => number(by).map(|by| vec![(x, 1.0 / by)]),
            (Op::Binary(BinaryOp::Mul), &[a, b]) => {
                number(b).map(|b| vec![(a, b)]).or_else(|| number(a).map(|a| vec![(b, a)]))
            }
            (Op::Binary(BinaryOp::Add), &[a, b]) if is_small => Some(vec![(a, 1.0), (b, 1.0)]),
            (Op::Binary(BinaryOp::Sub), &[a, b]) if is_small => Some(vec![(a, 1.0), (b, -1.0)]),
            _ => None,
        };
        match parts.filter(|parts| parts.iter().all(|(_, own)| (own * factor).is_normal())) {
            Some(parts) => pending.extend(parts.into_iter().map(|(x, own)| (x, own * factor))),
            None => found.push((value, factor)),
        }
    }
    found
}

/// A loss under construction.
struct Head {
    builder: Builder,
    classes: Option<Classes>,
    count: usize,
    scale: Option<f64>,
    divides: bool,
    softmax_axis: Option<i64>,
}

impl Head {
    fn statistics(&mut self, forward: &Graph, names: &[TensorId]) -> Result<(), GraphError> {
        let mut parts = Vec::new();
        for name in names {
            for output in forward.outputs().iter().filter(|output| output.name == *name) {
                let part = self.builder.cast(output.value, DType::F32)?;
                parts.push(self.builder.reshape(part, &[forward.info(output.value).elements()])?);
            }
        }
        if parts.is_empty() {
            return Ok(());
        }
        let all = self.builder.push(Op::Concat { axis: 0 }, &parts)?;
        self.builder.output(STATISTICS, all)
    }

    fn own(&mut self, forward: &Graph, value: Value) -> Result<(), TrainError> {
        let (mut terms, mut divisor) = (addends(forward, value), Vec::new());
        // Ratios of the factors mostly do not depend on the row count, so programs can be shared.
        let mut scale = terms.iter().map(|(_, factor)| factor.abs()).fold(f64::INFINITY, f64::min);
        let mut unit = scale;
        // A mean that leaves some labels out divides by their count, which has no gradient.
        if let [(ratio, factor)] = terms[..]
            && let (Op::Binary(BinaryOp::Div), &[sum, count]) =
                (forward.producer(ratio).op(), forward.producer(ratio).inputs())
            && forward.info(ratio).elements() == 1
            && reached(forward, &[count]).is_empty()
        {
            (terms, divisor) = (addends(forward, sum), addends(forward, count));
            terms.iter_mut().for_each(|term| term.1 *= factor);
            (scale, unit) = (1.0 / forward.info(divisor[0].0).elements().max(1) as f64, 1.0);
        }
        (self.scale, self.divides) = (Some(scale), !divisor.is_empty());
        for (kind, addends) in [("serigraph::term", terms), (COUNT, divisor)] {
            for (number, (term, factor)) in addends.into_iter().enumerate() {
                let term = self.builder.widened(term)?;
                let term = self.builder.with_scalar(BinaryOp::Mul, term, factor / unit)?;
                self.builder.output(format!("{kind}{number}"), term)?;
            }
        }
        Ok(())
    }

    /// The target, in the type of `like` and in `shape`.
    fn target(
        &mut self,
        given: &TensorInfo,
        like: Value,
        shape: &[usize],
    ) -> Result<Value, GraphError> {
        let target = self.builder.input(TARGET, given.clone())?;
        let target = self.builder.cast_like(target, like)?;
        self.builder.reshape(target, shape)
    }

    fn distance(
        &mut self,
        loss: Loss,
        output: Value,
        given: &TensorInfo,
    ) -> Result<(), TrainError> {
        let output = self.builder.widened(output)?;
        let info = self.builder.graph().info(output).clone();
        if !lines_up(given.shape(), info.shape()) {
            return Err(TrainError::TargetShape { given: given.clone(), output: info });
        }
        let target = self.target(given, output, info.shape())?;
        let difference = self.builder.binary(BinaryOp::Sub, output, target)?;
        let term = match loss {
            Loss::L1 => self.builder.unary(UnaryOp::Abs, difference)?,
            _ => self.builder.binary(BinaryOp::Mul, difference, difference)?,
        };
        self.count = info.elements();
        Ok(self.builder.output("serigraph::term", term)?)
    }

    /// A loss that the caller computes from all the rows. Without its `gradient` by `output`, that is
    /// given as the [`STATISTICS`]. With it, the loss has that gradient, over the count of its elements.
    fn linear(&mut self, output: Value, gradient: Option<&TensorInfo>) -> Result<(), TrainError> {
        let output = self.builder.widened(output)?;
        let info = self.builder.graph().info(output).clone();
        if info.rank() != 2 {
            return Err(TrainError::NoEmbeddings { output: info });
        }
        let factors = gradient.map(|given| self.target(given, output, info.shape())).transpose()?;
        let term = self.builder.binary(BinaryOp::Mul, output, factors.unwrap_or(output))?;
        self.count = info.elements();
        self.builder.output("serigraph::term", term)?;
        Ok(gradient.map_or_else(|| self.builder.output(STATISTICS, output), |_| Ok(()))?)
    }

    /// The target has each line's own token, as the trainer has moved it.
    fn next_token(
        &mut self,
        forward: &Graph,
        output: Value,
        given: &TensorInfo,
    ) -> Result<(), TrainError> {
        let info = forward.info(output);
        let &[rows, tokens, count @ 2..=MOST_CLASSES] = info.shape() else {
            return Err(TrainError::NoLogits { output: info.clone() });
        };
        if given.shape() != [rows, tokens] || given.dtype().is_float() {
            return Err(TrainError::ClassTarget { given: given.clone(), output: info.clone() });
        }
        let b = &mut self.builder;
        let (right, origin) = (
            b.input(TARGET, given.clone())?,
            Origin::new(LOSS, forward.producer(output).origin().placement),
        );
        let right =
            b.cast(right, if info.dtype() == DType::F64 { DType::F64 } else { DType::F32 })?;
        let right = b.reshape(right, &[rows, tokens, 1])?;
        let [term, hits] =
            vocabulary::cross_entropy(b, unrounded(forward, output), right, &origin)?;
        (self.classes, self.count) = (Some(Classes::Named(count)), rows * tokens);
        b.output("serigraph::term", term)?;
        Ok(b.output(COUNT, hits)?)
    }

    fn binary(
        &mut self,
        forward: &Graph,
        output: Value,
        given: &TensorInfo,
    ) -> Result<(), TrainError> {
        let info = forward.info(output);
        if !lines_up(given.shape(), info.shape()) {
            return Err(TrainError::TargetShape { given: given.clone(), output: info.clone() });
        }
        if (0..info.rank()).any(|axis| before_softmax(forward, output, axis) != output) {
            return Err(TrainError::BinarySoftmax);
        }
        let scores = match Sigmoid::behind(forward, output) {
            Some(sigmoid) => sigmoid.scores(&mut self.builder)?,
            None => unrounded(forward, output),
        };
        let scores = self.builder.widened(scores)?;
        let target = self.target(given, scores, info.shape())?;
        let b = &mut self.builder;
        let dtype = b.graph().info(scores).dtype();
        let zero = b.scalar(dtype, Scalar::Float(0.0))?;

        // log(1 + e^s) − s·t, with no power that overflows. One comparison picks both of its
        // branches, since a maximum and an absolute value would have the wrong slope at 0.
        let (is_low, negated) =
            (b.binary(BinaryOp::Less, scores, zero)?, b.unary(UnaryOp::Neg, scores)?);
        let exponent = b.elementwise(Op::Select, &[is_low, scores, negated])?;
        let power = b.unary(UnaryOp::Exp, exponent)?;
        let sum = b.with_scalar(BinaryOp::Add, power, 1.0)?;
        let bend = b.unary(UnaryOp::Log, sum)?;
        let lack = b.with_scalar(BinaryOp::Sub, target, 1.0)?;
        let share = b.elementwise(Op::Select, &[is_low, target, lack])?;
        let line = b.binary(BinaryOp::Mul, scores, share)?;
        let term = b.binary(BinaryOp::Sub, bend, line)?;
        let is_ignored = b.with_scalar(BinaryOp::Equal, target, IGNORED as f64)?;
        let term = b.elementwise(Op::Select, &[is_ignored, zero, term])?;
        b.output("serigraph::term", term)?;

        let says_no = b.binary(BinaryOp::LessOrEqual, scores, zero)?;
        let is_no = b.with_scalar(BinaryOp::LessOrEqual, target, 0.5)?;
        let is_wrong = b.binary(BinaryOp::Xor, says_no, is_no)?;
        let is_missed = b.binary(BinaryOp::Or, is_wrong, is_ignored)?;
        let hits = b.unary(UnaryOp::Not, is_missed)?;
        let hits = b.cast(hits, dtype)?;
        (self.classes, self.count) = (Some(Classes::Binary), info.elements());
        Ok(b.output(COUNT, hits)?)
    }

    fn cross_entropy(
        &mut self,
        forward: &Graph,
        output: Value,
        given: &TensorInfo,
    ) -> Result<(), TrainError> {
        let (info, has_labels) = (forward.info(output), !given.dtype().is_float());
        let (shape, labels) = (info.shape(), has_labels.then_some(given.shape()));
        let axis = class_axis(shape, labels).filter(|&axis| shape[axis] <= MOST_CLASSES);
        let axis = axis.ok_or_else(|| TrainError::NoClasses { output: info.clone() })?;
        let (classes, mut each) = (shape[axis], shape.to_vec());
        each[axis] = 1;
        let scores = match Sigmoid::behind(forward, output) {
            Some(sigmoid) => {
                self.softmax_axis = Some(if axis + 1 == shape.len() { -1 } else { axis as i64 });
                sigmoid.scores(&mut self.builder)?
            }
            None => before_softmax(forward, unrounded(forward, output), axis),
        };
        let scores = self.builder.widened(scores)?;
        let scores = self.builder.reshape(scores, shape)?;
        let dtype = self.builder.graph().info(scores).dtype();
        let numbers = self.builder.iota(dtype, shape, axis)?;
        let logs = self.builder.push(Op::Softmax { axis, log: true }, &[scores])?;
        let zero = self.builder.scalar(dtype, Scalar::Float(0.0))?;

        // A class of no weight is left out, since its score may be minus infinity.
        let (picked, right) = if !has_labels && lines_up(given.shape(), shape) {
            self.classes = Some(Classes::Chances(classes, shape[axis + 1..].iter().product()));
            let chances = self.target(given, scores, shape)?;
            let weighted = self.builder.binary(BinaryOp::Mul, chances, logs)?;
            let is_idle = self.builder.binary(BinaryOp::Equal, chances, zero)?;
            let picked = self.builder.elementwise(Op::Select, &[is_idle, zero, weighted])?;
            (picked, self.first_greatest(chances, numbers, axis)?)
        } else if has_labels && lines_up(given.shape(), &each) {
            self.classes = Some(Classes::Named(classes));
            let right = self.target(given, scores, &each)?;
            let is_right = self.builder.binary(BinaryOp::Equal, numbers, right)?;
            (self.builder.elementwise(Op::Select, &[is_right, logs, zero])?, right)
        } else {
            return Err(TrainError::ClassTarget { given: given.clone(), output: info.clone() });
        };
        let likelihood = self.builder.reduce(ReduceOp::Sum, picked, &[axis])?;
        let term = self.builder.unary(UnaryOp::Neg, likelihood)?;
        self.builder.output("serigraph::term", term)?;

        let predicted = self.first_greatest(scores, numbers, axis)?;
        let hits = self.builder.binary(BinaryOp::Equal, predicted, right)?;
        let hits = self.builder.cast(hits, dtype)?;
        self.count = info.elements() / classes;
        Ok(self.builder.output(COUNT, hits)?)
    }

    /// Which of `numbers` stands at the first greatest element of `x` along `axis`.
    fn first_greatest(
        &mut self,
        x: Value,
        numbers: Value,
        axis: usize,
    ) -> Result<Value, GraphError> {
        let info = self.builder.graph().info(x).clone();
        let greatest = self.builder.reduce(ReduceOp::Max, x, &[axis])?;
        let is_greatest = self.builder.binary(BinaryOp::Equal, x, greatest)?;
        let none = self.builder.scalar(info.dtype(), Scalar::Float(f64::INFINITY))?;
        let candidates = self.builder.elementwise(Op::Select, &[is_greatest, numbers, none])?;
        self.builder.reduce(ReduceOp::Min, candidates, &[axis])
    }
}
