//! Computes the values that decide shapes. Nothing else is evaluated at import, so ranges and
//! broadcasts that grow with the rows stay lazy.

use std::collections::BTreeSet;

use foldhash::HashMap;
use serigraph_core::{DType, Scalar, Tensor, TensorId, TensorInfo};
use serigraph_graph::{Graph, GraphError, Node, Op, Value, Weight, Weights, reference};

use crate::Given;
use crate::error::{Refusal, refuse};
use crate::limits::{LARGEST_FOLD, LARGEST_SHAPE_INPUT};

const DATA: &str = "and every shape must be known before a run in training, over several ranks, and with `batchesPerStep`, `independentRows`, `syntheticDataMode` or stages";

pub(crate) struct Folder<'a> {
    weights: &'a Weights,
    given: &'a [Given<'a>],
    /// The position among those of each input of the graph.
    pub(crate) positions: HashMap<Value, usize>,
    /// Whether it is asked only for inputs that are worth a program for each of their values.
    reads_any: bool,
    /// Kept, so that each trip of a loop adds only its own work.
    known: HashMap<Value, Weight>,
    spent: u64,
    /// The positions of the inputs whose values were read.
    pub(crate) inputs_read: BTreeSet<usize>,
    /// The weights whose values were read.
    pub(crate) weights_read: BTreeSet<TensorId>,
}

impl<'a> Folder<'a> {
    pub(crate) fn new(weights: &'a Weights, given: &'a [Given<'a>], reads_any: bool) -> Self {
        let (positions, known, inputs_read, weights_read) = Default::default();
        Self { weights, given, positions, reads_any, known, spent: 0, inputs_read, weights_read }
    }

    pub(crate) fn can_read(&self, input: Value) -> bool {
        self.positions.get(&input).is_some_and(|&at| matches!(self.given[at], Given::Values(_)))
    }

    pub(crate) fn fold(&mut self, graph: &Graph, value: Value) -> Result<Tensor, Refusal> {
        if let Op::Constant(tensor) = graph.producer(value).op() {
            return Ok(Tensor::clone(tensor));
        }
        let (mut needed, mut pending) = (BTreeSet::new(), vec![value]);
        while let Some(next) = pending.pop() {
            if !self.known.contains_key(&next) && needed.insert(next) {
                pending.extend(graph.producer(next).inputs());
            }
        }
        let mut cost = graph.info(value).elements() as u64;
        for &value in &needed {
            let node = graph.producer(value);
            match node.op() {
                Op::Input { .. } => self.read_input(graph, value)?,
                Op::Parameter { .. } => {}
                _ => {
                    let elements = graph.info(value).elements() as u64;
                    cost = cost.saturating_add(graph.node_flops(node).max(elements));
                }
            }
        }
        self.spent = self.spent.saturating_add(cost);
        if self.spent > LARGEST_FOLD {
            refuse!("the model's shapes take over {LARGEST_FOLD} steps to compute");
        }
        for value in needed {
            let node = graph.producer(value);
            let computed = match node.op() {
                Op::Input { .. } => continue,
                Op::Parameter { name, info } => {
                    self.weights_read.insert(name.clone());
                    self.weights.parameter(name, info)?.clone()
                }
                _ => self.compute(graph, node)?,
            };
            self.known.insert(value, computed);
        }
        Ok(cast(&self.known[&value], graph.info(value).dtype())?.to_tensor()?)
    }

    /// As in a run, 16-bit floats are computed and held as `float32` until a cast rounds them.
    fn compute(&self, graph: &Graph, node: &Node) -> Result<Weight, Refusal> {
        if let Op::BitCast(_) = node.op() {
            let exact = cast(&self.known[&node.inputs()[0]], graph.info(node.inputs()[0]).dtype())?;
            return apply(node.op(), &[exact], graph.info(node.result()).clone());
        }
        if let Some(wide) = graph.unconverted(node.result()) {
            return Ok(self.known[&wide].clone());
        }
        let (op, info) = (node.op(), graph.info(node.result()));
        let operands = Vec::from_iter(node.inputs().iter().map(|x| self.known[x].clone()));
        let Some(first) = operands.first().filter(|_| !matches!(op, Op::Cast(_))) else {
            return apply(op, &operands, info.clone());
        };
        // A table is not widened for the few elements that are picked from it.
        if op.is_view() || matches!(op, Op::Gather { .. }) {
            return apply(op, &operands, TensorInfo::new(first.info().dtype(), info.shape())?);
        }
        let wide =
            |dtype| if matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype };
        let operands = operands.iter().map(|x| cast(x, wide(x.info().dtype())));
        let dtype = if matches!(op, Op::Random { .. }) { info.dtype() } else { wide(info.dtype()) };
        apply(op, &operands.collect::<Result<Vec<_>, _>>()?, TensorInfo::new(dtype, info.shape())?)
    }

    /// The one element of `value`, if a few small steps give it without reading an input.
    pub(crate) fn fixed(&mut self, graph: &Graph, value: Value) -> Option<Scalar> {
        const STEPS: usize = 32;
        let mut pending = vec![value];
        for _ in 0..STEPS {
            let Some(next) = pending.pop() else {
                let tensor = self.fold(graph, value).ok()?;
                return tensor.scalars().next().filter(|_| tensor.info().elements() == 1);
            };
            let node = graph.producer(next);
            let large = graph.info(next).elements() > LARGEST_SHAPE_INPUT;
            if large || matches!(node.op(), Op::Input { .. }) {
                return None;
            }
            pending.extend(node.inputs());
        }
        None
    }

    fn read_input(&mut self, graph: &Graph, value: Value) -> Result<(), Refusal> {
        let (Op::Input { name, info }, Some(&position)) =
            (graph.producer(value).op(), self.positions.get(&value))
        else {
            refuse!("its shape depends on the step of a loop");
        };
        if info.elements() > LARGEST_SHAPE_INPUT && !self.reads_any {
            refuse!("its shape depends on the data in input `{name}`, {DATA}");
        }
        let Given::Values(view) = &self.given[position] else {
            refuse!(
                "its shape depends on the values of input `{name}`; give that input, the same in each batch"
            );
        };
        self.inputs_read.insert(position);
        self.known.insert(value, view.to_tensor()?.into());
        Ok(())
    }
}

fn apply(op: &Op, operands: &[Weight], info: TensorInfo) -> Result<Weight, Refusal> {
    let operands: Vec<_> = operands.iter().map(|x| (x.info(), &x.bytes()[..])).collect();
    let mut result = Tensor::zeros(info)?;
    reference::apply(op, &operands, result.bytes_mut())
        .map_err(|fault| GraphError::Node { node: String::new(), fault })?;
    Ok(result.into())
}

fn cast(x: &Weight, dtype: DType) -> Result<Weight, Refusal> {
    if x.info().dtype() == dtype {
        return Ok(x.clone());
    }
    apply(&Op::Cast(dtype), std::slice::from_ref(x), TensorInfo::new(dtype, x.info().shape())?)
}
