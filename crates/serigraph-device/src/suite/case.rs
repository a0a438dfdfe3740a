//! A graph with its data, and how its results are judged.

use serigraph_core::{DType, Scalar, Tensor, TensorInfo};
use serigraph_graph::{Builder, Graph, GraphError, Op, Origin, Value, Weights, reference};

/// A graph with its weights and inputs.
#[derive(Clone, Debug)]
pub struct Case {
    /// What a failure calls it.
    pub name: String,
    /// What it computes.
    pub graph: Graph,
    /// The values of the graph's parameters.
    pub weights: Weights,
    /// The inputs, in the graph's order.
    pub inputs: Vec<Tensor>,
}

impl Case {
    /// The reference evaluator's outputs.
    pub fn evaluate(&self) -> Result<Vec<Tensor>, GraphError> {
        let inputs: Vec<_> = self.inputs.iter().map(Tensor::view).collect();
        reference::evaluate(&self.graph, &self.weights, &inputs)
    }
}

/// Integers, booleans, infinities and NaNs must be the same. Other floats may differ by rounding,
/// measured against the element itself and against the typical size of its tensor's elements.
pub fn compare(actual: &[Tensor], expected: &[Tensor]) -> Result<(), String> {
    compare_within(actual, expected, 2e-5)
}

/// `least` is the tolerance for the widest floats.
pub(super) fn compare_within(
    actual: &[Tensor],
    expected: &[Tensor],
    least: f64,
) -> Result<(), String> {
    if !actual.iter().map(Tensor::info).eq(expected.iter().map(Tensor::info)) {
        return Err(format!("the outputs are {actual:?}, not {expected:?}"));
    }
    for (output, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let tolerance = match expected.dtype() {
            DType::BF16 => least.max(2e-2),
            DType::F16 => least.max(2e-3),
            _ => least,
        };
        let mut sizes: Vec<_> =
            expected.scalars().map(|x| x.to_f64().abs()).filter(|x| x.is_finite()).collect();
        sizes.sort_by(f64::total_cmp);
        let typical = sizes.get(sizes.len() / 2).map_or(1.0, |median| median.max(1.0));
        let agree = |pair: &(Scalar, Scalar)| match *pair {
            (Scalar::Float(a), Scalar::Float(e)) if e.is_finite() => {
                (a - e).abs() <= tolerance * (e.abs() + typical)
            }
            (Scalar::Float(a), Scalar::Float(e)) if e.is_nan() => a.is_nan(),
            (a, e) => a == e,
        };
        if let Some((at, (a, e))) =
            actual.scalars().zip(expected.scalars()).enumerate().find(|(_, pair)| !agree(pair))
        {
            return Err(format!(
                "element {at} of output {output}, {}, is {a:?}, not {e:?}",
                expected.info()
            ));
        }
    }
    Ok(())
}

pub(super) type Built = Result<Value, GraphError>;

/// A case under construction.
pub(super) struct CaseBuilder {
    pub(super) b: Builder,
    pub(super) rng: fastrand::Rng,
    weights: Weights,
    inputs: Vec<Tensor>,
}

impl CaseBuilder {
    pub(super) fn new(seed: u64) -> Self {
        let mut b = Builder::new();
        b.set_origin(Origin::new("case", Default::default()));
        Self { b, rng: fastrand::Rng::with_seed(seed), weights: Weights::new(), inputs: Vec::new() }
    }

    /// Small values that every type holds exactly: sixteenths within ±2, or integers within ±4.
    pub(super) fn data(&mut self, dtype: DType, shape: &[usize]) -> Result<Tensor, GraphError> {
        let element = |_| match dtype {
            DType::Bool => self.rng.bool().into(),
            _ if dtype.is_float() => Scalar::Float(f64::from(self.rng.i8(-32..=32)) / 16.0),
            _ => Scalar::Int(self.rng.i128(if dtype.is_signed() { -4 } else { 0 }..=4)),
        };
        Ok(Tensor::from_fn(TensorInfo::new(dtype, shape)?, element)?)
    }

    pub(super) fn given(&mut self, tensor: Tensor) -> Built {
        let value = self.b.input(format!("x{}", self.inputs.len()), tensor.info().clone())?;
        self.inputs.push(tensor);
        Ok(value)
    }

    pub(super) fn stored(&mut self, tensor: Tensor) -> Built {
        let (name, info) = (format!("w{}", self.b.graph().value_count()), tensor.info().clone());
        self.weights.insert(name.as_str(), tensor);
        self.b.push(Op::Parameter { name: name.into(), info }, &[])
    }

    /// A `float32` input.
    pub(super) fn input(&mut self, shape: &[usize]) -> Built {
        self.data(DType::F32, shape).and_then(|tensor| self.given(tensor))
    }

    /// A `float32` weight.
    pub(super) fn weight(&mut self, shape: &[usize]) -> Built {
        self.data(DType::F32, shape).and_then(|tensor| self.stored(tensor))
    }

    pub(super) fn finish(mut self, name: String, outputs: &[Value]) -> Result<Case, GraphError> {
        for (position, &value) in outputs.iter().enumerate() {
            self.b.output(format!("y{position}"), value)?;
        }
        Ok(Case { name, graph: self.b.finish(), weights: self.weights, inputs: self.inputs })
    }
}
