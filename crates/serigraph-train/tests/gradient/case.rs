//! A function of weights and inputs, its gradient, and the differences that it is held against.

use serigraph_core::{DType, Scalar, Tensor, TensorId, TensorInfo};
use serigraph_graph::passes::simplify;
use serigraph_graph::{
    BinaryOp, Builder, Graph, GraphError, Op, ReduceOp, Value, Weights, reference,
};
use serigraph_options::{AutodiffStitchStrategy, RecomputationType};
use serigraph_train::{Backward, Gradients, differentiate};

pub(crate) type Built = Result<Value, GraphError>;

/// The objective is the loss times this.
pub(crate) const SEED: f64 = 0.75;

pub(crate) fn tensor(dtype: DType, shape: &[usize], mut at: impl FnMut(usize) -> f64) -> Tensor {
    Tensor::from_fn(TensorInfo::new(dtype, shape).unwrap(), |i| Scalar::Float(at(i))).unwrap()
}

pub(crate) fn floats(tensor: &Tensor) -> Vec<f64> {
    tensor.scalars().map(Scalar::to_f64).collect()
}

/// A graph that is being written, with values for its weights and inputs.
pub(crate) struct CaseBuilder {
    pub(crate) b: Builder,
    pub(crate) rng: fastrand::Rng,
    pub(crate) dtype: DType,
    weights: Vec<(TensorId, Tensor)>,
    inputs: Vec<Tensor>,
}

impl CaseBuilder {
    pub(crate) fn new(dtype: DType, seed: u64) -> Self {
        let rng = fastrand::Rng::with_seed(seed);
        Self { b: Builder::new(), rng, dtype, weights: Vec::new(), inputs: Vec::new() }
    }

    fn noise(&mut self, shape: &[usize]) -> Tensor {
        tensor(self.dtype, shape, |_| 2.0 * self.rng.f64() - 1.0)
    }

    fn weight_from(&mut self, tensor: Tensor) -> Value {
        let name = TensorId::from(format!("w{}", self.weights.len()));
        self.weights.push((name.clone(), tensor.clone()));
        self.b.push(Op::Parameter { name, info: tensor.info().clone() }, &[]).unwrap()
    }

    /// A weight with elements between -1 and 1.
    pub(crate) fn weight(&mut self, shape: &[usize]) -> Value {
        let noise = self.noise(shape);
        self.weight_from(noise)
    }

    pub(crate) fn weight_of(&mut self, shape: &[usize], elements: &[f64]) -> Value {
        self.weight_from(tensor(self.dtype, shape, |i| elements[i]))
    }

    fn input_from(&mut self, tensor: Tensor) -> Value {
        self.inputs.push(tensor.clone());
        self.b.input(format!("x{}", self.inputs.len()), tensor.info().clone()).unwrap()
    }

    pub(crate) fn input(&mut self, shape: &[usize]) -> Value {
        let noise = self.noise(shape);
        self.input_from(noise)
    }

    pub(crate) fn input_of(&mut self, dtype: DType, shape: &[usize], elements: &[f64]) -> Value {
        self.input_from(tensor(dtype, shape, |i| elements[i]))
    }

    pub(crate) fn indices(&mut self, shape: &[usize], elements: &[f64]) -> Value {
        self.input_of(DType::I32, shape, elements)
    }

    /// Applies `op` to new weights of these shapes.
    pub(crate) fn on(&mut self, op: Op, shapes: &[&[usize]]) -> Built {
        let operands: Vec<_> = shapes.iter().map(|shape| self.weight(shape)).collect();
        self.b.push(op, &operands)
    }

    /// The loss is the sum of `result`, with a random factor on each element.
    pub(crate) fn weigh(mut self, result: Value) -> Case {
        let info = self.b.graph().info(result).clone();
        let factors = self.input(info.shape());
        let weighed = self.b.binary(BinaryOp::Mul, result, factors).unwrap();
        self.sum(weighed)
    }

    pub(crate) fn sum(mut self, result: Value) -> Case {
        let axes = Vec::from_iter(0..self.b.graph().info(result).rank());
        let sum = self.b.reduce(ReduceOp::Sum, result, &axes).unwrap();
        let loss = self.b.reshape(sum, &[]).unwrap();
        let seed = self.input_of(self.dtype, &[], &[SEED]);
        self.b.output("loss", loss).unwrap();
        let (names, weights) = self.weights.into_iter().unzip();
        Case { graph: self.b.finish(), loss, seed, names, weights, inputs: self.inputs }
    }
}

pub(crate) struct Case {
    pub(crate) graph: Graph,
    loss: Value,
    seed: Value,
    pub(crate) names: Vec<TensorId>,
    pub(crate) weights: Vec<Tensor>,
    pub(crate) inputs: Vec<Tensor>,
}

impl Case {
    pub(crate) fn settings(&self) -> Backward<'_> {
        Backward {
            loss: self.loss,
            seed: self.seed,
            weights: &self.names,
            recomputation: RecomputationType::None,
            stitch: AutodiffStitchStrategy::RecomputeMinimal,
            decompose_sums: false,
            in_parts: false,
            stash_type: None,
            watch: None,
        }
    }

    pub(crate) fn differentiate(&self, settings: &Backward<'_>) -> Gradients {
        differentiate(&self.graph, settings).unwrap()
    }

    pub(crate) fn run(&self, graph: &Graph, tensors: &[Tensor]) -> Vec<Tensor> {
        let mut weights = Weights::new();
        for (name, tensor) in self.names.iter().zip(tensors) {
            weights.insert(name.clone(), tensor.clone());
        }
        let views = Vec::from_iter(self.inputs.iter().map(Tensor::view));
        reference::evaluate(graph, &weights, &views).unwrap()
    }

    /// The gradient of each weight: the sum of its parts, after `simplify`, as a session runs it.
    pub(crate) fn gradients(&self, settings: &Backward<'_>) -> Vec<Vec<f64>> {
        let Gradients { graph, parts, .. } = self.differentiate(settings);
        let mut sums: Vec<_> =
            self.weights.iter().map(|w| vec![0.0; w.info().elements()]).collect();
        let outputs = self.run(&simplify(&graph).unwrap(), &self.weights);
        for part in &parts {
            let (weight, addend) = (&self.weights[part.weight], &outputs[part.output]);
            let (sum, mut places) = (&mut sums[part.weight], Vec::new());
            assert_eq!(addend.dtype(), weight.dtype());
            if let Some(rows) = part.rows {
                let (count, width) = (weight.shape()[0], sum.len() / weight.shape()[0]);
                for row in outputs[rows].as_slice::<i64>().unwrap() {
                    let first = row.rem_euclid(count as i64) as usize * width;
                    places.extend(first..first + width);
                }
            } else {
                assert_eq!(addend.shape(), weight.shape());
                places.extend(0..sum.len());
            }
            assert_eq!(places.len(), addend.info().elements());
            places.into_iter().zip(floats(addend)).for_each(|(at, x)| sum[at] += x);
        }
        sums
    }

    pub(crate) fn differences(&self) -> Vec<Vec<f64>> {
        const STEP: f64 = 1e-6;
        let objective = |weight: usize, element: usize, step: f64| {
            let (mut tensors, mut moved) = (self.weights.clone(), floats(&self.weights[weight]));
            moved[element] += step;
            tensors[weight] = tensor(DType::F64, tensors[weight].shape(), |i| moved[i]);
            let outputs = self.run(&self.graph, &tensors);
            SEED * floats(&outputs[0])[0]
        };
        let slopes = |(weight, tensor): (usize, &Tensor)| {
            let rise = |i| objective(weight, i, STEP) - objective(weight, i, -STEP);
            (0..tensor.info().elements()).map(|i| rise(i) / (2.0 * STEP)).collect()
        };
        self.weights.iter().enumerate().map(slopes).collect()
    }
}

pub(crate) fn compare(
    actual: &[Vec<f64>],
    expected: &[Vec<f64>],
    tolerance: f64,
) -> Result<(), String> {
    let scale = expected.iter().flatten().fold(1.0, |most: f64, x| most.max(x.abs()));
    for (weight, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        if !actual.iter().zip(expected).all(|(a, e)| (a - e).abs() <= tolerance * scale) {
            return Err(format!("weight {weight} got {actual:?}, not {expected:?}"));
        }
    }
    Ok(())
}
