//! Finds softmax, normalisation and GELU in their spelled-out forms.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use serigraph_core::DType;

use super::attention::with_attention;
use super::rewrite::prune;
use super::unflatten::unflatten;
use crate::ir::Operands;
use crate::ir::narrowing::{is_narrow, nearest};
use crate::{BinaryOp, Graph, GraphError, Node, Op, Placement, Real, ReduceOp, UnaryOp, Value};

/// Replaces spelled-out forms by the whole primitives. `graph` should be simplified, as the
/// result is. A form is replaced only where all its nodes have one placement.
pub fn recognize(mut graph: Graph) -> Result<Graph, GraphError> {
    let mut stored = vec![DType::F16, DType::BF16];
    stored.retain(|&dtype| graph.values.iter().any(|(info, _)| info.dtype() == dtype));
    let form = |(position, node): (usize, &Node)| {
        use BinaryOp::{Div, Mul, Sub};
        let forms: &[fn(&_, _) -> _] = match node.op {
            _ if !graph.info(node.result()).dtype().is_float() => return None,
            Op::Binary(Div) => &[Matcher::softmax, Matcher::normalize, Matcher::gelu],
            Op::Binary(Sub) => &[Matcher::log_softmax],
            Op::Binary(Mul) => &[Matcher::normalize, Matcher::gelu],
            _ => return None,
        };
        let matcher = Matcher { stored: &stored, ..Matcher::new(&graph, node) };
        Some((position, forms.iter().find_map(|form| form(&matcher, node.result()))?))
    };
    // Each has the type of the node that it replaces.
    for (position, (op, x)) in Vec::from_iter(graph.nodes.iter().enumerate().filter_map(form)) {
        let node = &mut graph.nodes[position];
        (node.op, node.inputs, graph.is_simplified.0) = (op, Operands::from_slice(&[x]), false);
    }
    // Attention contains a softmax, so it can only be seen now, once the replaced nodes have
    // stopped counting as readers of its scores.
    graph = with_attention(prune(unflatten(prune(graph))?))?;
    if graph.is_simplified() { Ok(graph) } else { graph.simplified() }
}

/// A whole form and its one operand.
type Form = Option<(Op, Value)>;

pub(super) struct Matcher<'a> {
    pub(super) graph: &'a Graph,
    placement: Placement,
    /// How closely a constant of the matched type can be expected to hit an exact number.
    tolerance: f64,
    /// The 16-bit types that the constants of a widened graph may have been stored in.
    stored: &'a [DType],
}

impl<'a> Matcher<'a> {
    pub(super) fn new(graph: &'a Graph, root: &Node) -> Self {
        let tolerance = match graph.info(root.result()).dtype() {
            DType::BF16 => 4e-3,
            DType::F16 => 5e-4,
            DType::F32 => 2e-7,
            _ => 1e-15,
        };
        Self { graph, placement: root.origin.placement, tolerance, stored: &[] }
    }

    pub(super) fn node(&self, value: Value) -> Option<(&'a Op, &'a [Value])> {
        let node = self.graph.producer(value);
        (node.origin.placement == self.placement).then_some((&node.op, &node.inputs))
    }

    pub(super) fn operands<const N: usize>(&self, value: Value, op: Op) -> Option<[Value; N]> {
        self.node(value).filter(|(found, _)| **found == op)?.1.try_into().ok()
    }

    pub(super) fn unary(&self, value: Value, op: UnaryOp) -> Option<Value> {
        match self.node(value)? {
            (Op::Unary(own), &[x]) if *own == op => Some(x),
            _ => None,
        }
    }

    pub(super) fn binary(&self, value: Value, op: BinaryOp) -> Option<[Value; 2]> {
        match self.node(value)? {
            (Op::Binary(own), &[a, b]) if *own == op => Some([a, b]),
            _ => None,
        }
    }

    /// Tries `accept` on the operands of a commutative operation, in both orders.
    fn either<T>(
        &self,
        value: Value,
        op: BinaryOp,
        accept: impl Fn(Value, Value) -> Option<T>,
    ) -> Option<T> {
        let [a, b] = self.binary(value, op)?;
        accept(a, b).or_else(|| accept(b, a))
    }

    pub(super) fn number(&self, value: Value) -> Option<f64> {
        Some(self.graph.splat(value)?.to_f64())
    }

    fn near(&self, number: f64, exact: f64) -> bool {
        (number - exact).abs() <= self.tolerance * exact.abs()
    }

    /// Whether `number` is as near to the irrational `exact` as the model could write it, as a
    /// factor or as a divisor.
    fn stands_for(&self, number: f64, exact: f64) -> bool {
        let is_written = |&dtype: &DType| {
            [nearest(dtype, exact), nearest(dtype, exact.recip()).map(f64::recip)]
                .contains(&Some(number))
        };
        self.near(number, exact) || self.stored.iter().any(is_written)
    }

    pub(super) fn repeated(&self, value: Value) -> Option<Value> {
        self.node(value).filter(|(op, _)| matches!(op, Op::Broadcast(_))).map(|(_, x)| x[0])
    }

    fn reduced(&self, value: Value, wanted: ReduceOp) -> Option<(Value, &'a [usize])> {
        match self.node(value)? {
            (Op::Reduce { op, axes }, &[x]) if *op == wanted => Some((x, axes)),
            _ => None,
        }
    }

    /// `value` as `x · factor`, for a constant factor.
    pub(super) fn scaled(&self, value: Value) -> Option<(Value, f64)> {
        let divided = || {
            let [x, divisor] = self.binary(value, BinaryOp::Div)?;
            Some((x, 1.0 / self.number(divisor)?))
        };
        self.either(value, BinaryOp::Mul, |x, by| Some((x, self.number(by)?))).or_else(divided)
    }

    pub(super) fn mean(&self, value: Value) -> Option<(Value, &'a [usize])> {
        let dtype = self.graph.info(value).dtype();
        if !is_narrow(dtype) {
            return self.plain_mean(value);
        }
        // That of 16-bit floats is usually taken in float32.
        self.plain_mean(value).or_else(|| {
            let [mean] = self.operands(value, Op::Cast(dtype))?;
            let (wide, axes) = self.plain_mean(mean)?;
            let [x] = self.operands(wide, Op::Cast(DType::F32))?;
            (self.graph.info(x).dtype() == dtype).then_some((x, axes))
        })
    }

    fn plain_mean(&self, value: Value) -> Option<(Value, &'a [usize])> {
        let (sum, factor) = self.scaled(value)?;
        let (x, axes) = self.reduced(sum, ReduceOp::Sum)?;
        let count: usize = axes.iter().map(|&axis| self.graph.shape(x)[axis]).product();
        self.near(factor * count as f64, 1.0).then_some((x, axes))
    }

    /// `value` as `x - mean(x)`, taken once or more: that `x`, and the axes of the mean.
    pub(super) fn centered(&self, value: Value) -> Option<(Value, &'a [usize])> {
        let once = |value| {
            let [x, mean] = self.binary(value, BinaryOp::Sub)?;
            self.mean(self.repeated(mean)?).filter(|&(of, _)| of == x)
        };
        let again = |&(x, axes): &(Value, &[usize])| once(x).filter(|inner| inner.1 == axes);
        std::iter::successors(once(value), again).last()
    }

    /// `x - max(x)`, and the axis of the maximum.
    fn shifted(&self, value: Value) -> Option<(Value, usize)> {
        let [x, max] = self.binary(value, BinaryOp::Sub)?;
        match self.reduced(self.repeated(max)?, ReduceOp::Max)? {
            (of, &[axis]) if of == x => Some((x, axis)),
            _ => None,
        }
    }

    fn softmax(&self, value: Value) -> Form {
        let [powers, sum] = self.binary(value, BinaryOp::Div)?;
        let (x, axis) = self.shifted(self.unary(powers, UnaryOp::Exp)?)?;
        let summed = self.reduced(self.repeated(sum)?, ReduceOp::Sum)?;
        (summed == (powers, &[axis])).then_some((Op::Softmax { axis, log: false }, x))
    }

    fn log_softmax(&self, value: Value) -> Form {
        let [shifted, log] = self.binary(value, BinaryOp::Sub)?;
        let (x, axis) = self.shifted(shifted)?;
        let sum = self.unary(self.repeated(log)?, UnaryOp::Log)?;
        let (powers, axes) = self.reduced(sum, ReduceOp::Sum)?;
        let matches = axes == [axis] && self.unary(powers, UnaryOp::Exp)? == shifted;
        matches.then_some((Op::Softmax { axis, log: true }, x))
    }

    fn normalize(&self, value: Value) -> Form {
        let divided = || {
            let [deviation, root] = self.binary(value, BinaryOp::Div)?;
            Some((deviation, self.repeated(root)?))
        };
        let by_reciprocal = |deviation, reciprocal| {
            let [one, root] = self.binary(self.repeated(reciprocal)?, BinaryOp::Div)?;
            (self.number(one)? == 1.0).then_some((deviation, root))
        };
        let (deviation, root) =
            divided().or_else(|| self.either(value, BinaryOp::Mul, by_reciprocal))?;
        let ((squares, axes), epsilon) =
            self.either(self.unary(root, UnaryOp::Sqrt)?, BinaryOp::Add, |variance, epsilon| {
                Some((self.mean(variance)?, self.number(epsilon)?))
            })?;
        let axis = *axes.first()?;
        let trailing = axes.iter().copied().eq(axis..self.graph.info(value).rank());
        if !trailing || self.binary(squares, BinaryOp::Mul)? != [deviation; 2] {
            return None;
        }
        let uncentered =
            self.centered(deviation).filter(|found| found.1 == axes).map(|found| found.0);
        let op = Op::Normalize { axis, epsilon: Real(epsilon), centered: uncentered.is_some() };
        Some((op, uncentered.unwrap_or(deviation)))
    }

    /// `value` as a constant times other factors, looking `depth` products deep and never into
    /// `leaf`.
    fn factors(&self, value: Value, leaf: Option<Value>, depth: u32) -> (f64, Operands) {
        if depth > 0 && Some(value) != leaf {
            if let Some((x, factor)) = self.scaled(value) {
                let (constant, others) = self.factors(x, leaf, depth - 1);
                return (constant * factor, others);
            }
            if let Some(halves) = self.binary(value, BinaryOp::Mul) {
                let [mut a, b] = halves.map(|half| self.factors(half, leaf, depth - 1));
                a.1.extend_from_slice(&b.1);
                return (a.0 * b.0, a.1);
            }
        }
        (1.0, Operands::from_slice(&[value]))
    }

    /// `1 + erf(x/√2)` or its approximation by `tanh`: the kind of GELU that it gates, and `x`.
    fn gate(&self, value: Value) -> Option<(UnaryOp, Value)> {
        let curve = self.either(value, BinaryOp::Add, |curve, one| {
            (self.number(one)? == 1.0).then_some(curve)
        })?;
        if let Some(argument) = self.unary(curve, UnaryOp::Erf) {
            let (x, factor) = self.scaled(argument)?;
            return self.stands_for(factor, FRAC_1_SQRT_2).then_some((UnaryOp::Gelu, x));
        }
        let (sum, factor) = self.scaled(self.unary(curve, UnaryOp::Tanh)?)?;
        let x = self.either(sum, BinaryOp::Add, |x, cube| {
            let (constant, factors) = self.factors(cube, Some(x), 3);
            (self.stands_for(constant, 0.044715) && *factors == [x; 3]).then_some(x)
        })?;
        self.stands_for(factor, FRAC_2_PI.sqrt()).then_some((UnaryOp::GeluTanh, x))
    }

    fn gelu(&self, value: Value) -> Form {
        self.factors(value, None, 2).1.into_iter().find_map(|gate| {
            let (kind, x) = self.gate(gate)?;
            let (constant, factors) = self.factors(value, Some(x), 2);
            let matches = constant == 0.5 && (*factors == [x, gate] || *factors == [gate, x]);
            matches.then_some((Op::Unary(kind), x))
        })
    }
}
