//! Packs a weight a part at a time, so that it is never held whole.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use serigraph_core::{TensorId, TensorInfo};
use serigraph_graph::index::around;
use serigraph_graph::{
    Builder, ByteSource, Graph, GraphError, Op, SharedBytes, SliceAxis, Value, Weight, Weights,
    reference,
};

use super::{AlignedBytes, Backend, BackendError, Packing, WeightSpec};

/// The packed size that a part should have. Smaller ones would take too many reads.
const PART_BYTES: usize = 1 << 20;

/// A range on one axis.
type Cut = (usize, Range<usize>);

/// A part of a weight that can be packed by itself.
#[derive(Clone, Debug)]
pub struct WeightPart {
    /// The axis of the recipe's result that is cut.
    pub axis: usize,
    /// The part's range on it.
    pub range: Range<usize>,
    /// How that slice is arranged, so that the parts in a row are the packed weight.
    pub packing: Packing,
    /// The size once it is.
    pub bytes: usize,
}

impl WeightPart {
    /// Slices of a row-major weight, on its first axis that is longer than 1.
    pub fn of_dense(spec: &WeightSpec) -> Vec<Self> {
        let shape = spec.info().map_or(&[][..], TensorInfo::shape);
        let axis = shape.iter().position(|&len| len > 1);
        let Some(axis) = axis.filter(|_| !matches!(spec.packing, Packing::Custom(_))) else {
            return Vec::new();
        };
        let each = spec.bytes / shape[axis];
        let part = |range: Range<usize>| Self {
            axis,
            bytes: range.len() * each,
            range,
            packing: spec.packing.clone(),
        };
        Self::ranges(shape[axis], 1, each).map(part).collect()
    }

    /// Cuts `0..len` into parts of whole steps, each of which packs to `bytes`.
    pub fn ranges(len: usize, step: usize, bytes: usize) -> impl Iterator<Item = Range<usize>> {
        let size = step * (PART_BYTES / bytes.max(1)).max(1);
        (0..len).step_by(size).map(move |start| start..len.min(start + size))
    }
}

/// A weight, or a part of one, with a recipe over just the elements that it needs.
pub struct Portion {
    spec: WeightSpec,
    /// For each parameter of the recipe.
    reads: Vec<Read>,
}

/// What is read of one of the model's weights.
struct Read {
    name: TensorId,
    info: TensorInfo,
    /// The shape in which its elements are seen.
    shape: Vec<usize>,
    cut: Option<Cut>,
}

/// The memory in which one thread computes portions. None comes from the allocator, which would
/// keep it for that thread.
#[derive(Clone, Default)]
pub struct PackingMemory(Arc<AlignedBytes>);

impl ByteSource for PackingMemory {
    fn bytes(&self) -> &[u8] {
        self.0.all()
    }
}

impl Portion {
    /// The portions that make up the packed `spec`, in order. The first is as large as any.
    pub fn all<'a>(
        spec: &'a WeightSpec,
        backend: &dyn Backend,
    ) -> impl Iterator<Item = Result<Self, BackendError>> + use<'a> {
        let parts = if spec.bytes > PART_BYTES { backend.weight_parts(spec) } else { Vec::new() };
        let whole = parts.is_empty().then(|| (None, spec.packing.clone(), spec.bytes));
        let parts =
            parts.into_iter().map(|part| (Some((part.axis, part.range)), part.packing, part.bytes));
        parts.chain(whole).map(|(cut, packing, bytes)| {
            let mut slicer = Slicer {
                old: &spec.recipe,
                new: Builder::new(),
                made: HashMap::new(),
                reads: Vec::new(),
            };
            slicer.output(cut)?;
            let spec = WeightSpec { recipe: slicer.new.finish().into(), packing, bytes };
            Ok(Self { spec, reads: slicer.reads })
        })
    }

    /// Its packed size.
    pub fn bytes(&self) -> usize {
        self.spec.bytes
    }

    /// What it takes of a [`PackingMemory`].
    pub fn bench_bytes(&self) -> usize {
        let recipe = &self.spec.recipe;
        let sizes = recipe.nodes().iter().map(|node| recipe.info(node.result()).bytes());
        sizes.fold(0, usize::saturating_add)
    }

    /// Reads what it needs of `weights`, and fills `packed` as [`Backend::pack`] does.
    pub fn pack(
        &self,
        backend: &dyn Backend,
        weights: &Weights,
        bench: &mut PackingMemory,
        packed: &mut [u8],
    ) -> Result<(), BackendError> {
        // A backend may have kept what it was last lent.
        if Arc::strong_count(&bench.0) > 1 {
            *bench = PackingMemory::default();
        }
        let memory = Arc::get_mut(&mut bench.0).expect("it was just made unique");
        let range = self.evaluate(weights, memory.get(self.bench_bytes())?)?;
        let (Some(info), Some(bytes)) =
            (self.spec.info(), SharedBytes::new(bench.clone()).slice(range))
        else {
            return Err(BackendError::Mismatch("a weight has no recipe".into()));
        };
        let (mut recipe, mut own) = (Builder::new(), Weights::new());
        let value = recipe.push(Op::Parameter { name: "part".into(), info: info.clone() }, &[])?;
        recipe.output("value", value)?;
        own.insert("part", Weight::new(info.clone(), bytes).map_err(GraphError::from)?);
        let WeightSpec { packing, bytes, .. } = &self.spec;
        let spec =
            WeightSpec { recipe: recipe.finish().into(), packing: packing.clone(), bytes: *bytes };
        backend.pack(&spec, &own, packed)
    }

    /// Computes each node after the one before, and tells where the last one's result is.
    fn evaluate(&self, weights: &Weights, memory: &mut [u8]) -> Result<Range<usize>, BackendError> {
        let (recipe, mut reads) = (&self.spec.recipe, self.reads.iter());
        let mut places: Vec<Range<usize>> = Vec::new();
        for node in recipe.nodes() {
            let start = places.last().map_or(0, |last| last.end);
            let (before, rest) = memory.split_at_mut(start);
            let result = &mut rest[..recipe.info(node.result()).bytes()];
            if let Op::Parameter { .. } = node.op()
                && let Some(read) = reads.next()
            {
                read.fill(weights, result)?;
            } else {
                let operand = |&x: &Value| (recipe.info(x), &before[places[x.index()].clone()]);
                reference::apply(
                    node.op(),
                    &Vec::from_iter(node.inputs().iter().map(operand)),
                    result,
                )
                .map_err(|fault| GraphError::Node { node: String::new(), fault })?;
            }
            places.push(start..start + result.len());
        }
        Ok(places.pop().unwrap_or_default())
    }
}

fn cut_shape(shape: &[usize], cut: Option<&Cut>) -> Vec<usize> {
    let mut shape = shape.to_vec();
    cut.into_iter().for_each(|(axis, range)| shape[*axis] = range.len());
    shape
}

impl Read {
    fn fill(&self, weights: &Weights, part: &mut [u8]) -> Result<(), BackendError> {
        let bytes = weights.parameter(&self.name, &self.info)?.bytes();
        let (stride, run) = self.cut.as_ref().map_or((0, 0..bytes.len()), |(axis, range)| {
            let [_, len, inner] = around(&self.shape, *axis);
            let size = inner * self.info.dtype().size();
            (len * size, range.start * size..range.end * size)
        });
        for (number, into) in part.chunks_mut(run.len().max(1)).enumerate() {
            bytes.read_at(number * stride + run.start, into).map_err(BackendError::Read)?;
        }
        Ok(())
    }
}

/// Moves a slice of a recipe's result back to its parameters, as far as each node allows.
struct Slicer<'a> {
    old: &'a Graph,
    new: Builder,
    made: HashMap<(Value, Option<Cut>), Value>,
    reads: Vec<Read>,
}

/// How to get a cut of a node's result.
struct Way {
    op: Op,
    operands: Vec<(Value, Option<Cut>)>,
    /// What is still to be cut from the result of that.
    rest: Option<Cut>,
}

impl Slicer<'_> {
    fn output(&mut self, cut: Option<Cut>) -> Result<(), GraphError> {
        let Some(output) = self.old.outputs().first() else { return Ok(()) };
        let result = (output.value, cut);
        let mut pending = vec![result.clone()];
        while let Some(wanted) = pending.pop() {
            if self.made.contains_key(&wanted) {
                continue;
            }
            let Way { mut op, operands, rest } = self.way(wanted.0, wanted.1.clone());
            let made: Option<Vec<_>> = operands.iter().map(|x| self.made.get(x).copied()).collect();
            let Some(made) = made else {
                pending.push(wanted);
                pending.extend(operands);
                continue;
            };
            if let Op::Parameter { name, info } = &mut op {
                let (shape, cut) = (self.old.shape(wanted.0).to_vec(), wanted.1.clone());
                let part = TensorInfo::new(info.dtype(), cut_shape(&shape, cut.as_ref()))?;
                // Two parts of one weight may differ in type, and so need names of their own.
                let name = std::mem::replace(name, self.reads.len().to_string().into());
                self.reads.push(Read { name, info: std::mem::replace(info, part), shape, cut });
            }
            let mut value = self.new.push(op, &made)?;
            if let Some((axis, range)) = rest {
                let shape = self.old.shape(wanted.0);
                let mut axes = Vec::from_iter(shape.iter().map(|&len| SliceAxis::range(0, len)));
                axes[axis] = SliceAxis::range(range.start, range.len());
                value = self.new.push(Op::Slice(axes), &[value])?;
            }
            self.made.insert(wanted, value);
        }
        self.new.output("value", self.made[&result])
    }

    fn way(&self, value: Value, cut: Option<Cut>) -> Way {
        let (node, shape) = (self.old.producer(value), self.old.shape(value));
        let each = |op: Op, cut: Option<Cut>, rest| Way {
            op,
            operands: node.inputs().iter().map(|&input| (input, cut.clone())).collect(),
            rest,
        };
        let op = node.op().clone();
        let from = node.inputs().first().map_or(&[][..], |&input| self.old.shape(input));
        // A slice that is wanted whole needs only its own part of its operand.
        let narrowed = || (0..shape.len()).find(|&axis| (1..from[axis]).contains(&shape[axis]));
        let own = || matches!(op, Op::Slice(_)).then(narrowed)?.map(|axis| (axis, 0..shape[axis]));
        let cut = cut.or_else(own);
        let Some((axis, range)) = cut.clone() else { return each(op, None, None) };
        let smaller = cut_shape(shape, cut.as_ref());
        match op {
            Op::Parameter { .. } => each(op, cut, None),
            _ if op.is_elementwise() => each(op, cut, None),
            // A parameter can be read in any shape.
            Op::Reshape(_)
                if matches!(self.old.producer(node.inputs()[0]).op(), Op::Parameter { .. }) =>
            {
                let op = self.old.producer(node.inputs()[0]).op().clone();
                Way { op, operands: Vec::new(), rest: None }
            }
            Op::Slice(mut axes) => {
                let SliceAxis { start, step, .. } = axes[axis];
                let at = |n: usize| start.wrapping_add_signed(n as isize * step);
                let (first, last) = (at(range.start), at(range.end - 1));
                let read = first.min(last)..first.max(last) + 1;
                axes[axis] = SliceAxis { start: first - read.start, step, len: range.len() };
                each(Op::Slice(axes), Some((axis, read)), None)
            }
            Op::Broadcast(_) => each(Op::Broadcast(smaller), cut.filter(|_| from[axis] > 1), None),
            Op::Transpose(ref order) => each(op.clone(), Some((order[axis], range)), None),
            Op::Reshape(_) => match before_reshape(from, shape, axis, range) {
                Some(cut) => each(Op::Reshape(smaller), Some(cut), None),
                None => each(op, None, cut),
            },
            Op::Concat { axis: joined } if joined == axis => {
                let mut start = 0;
                let operands = node.inputs().iter().filter_map(|&input| {
                    let (first, len) = (start, self.old.shape(input)[axis]);
                    start += len;
                    let within = |at: usize| at.saturating_sub(first).min(len);
                    let own = within(range.start)..within(range.end);
                    (!own.is_empty()).then_some((input, Some((axis, own))))
                });
                Way { op, operands: operands.collect(), rest: None }
            }
            Op::Concat { .. } => each(op, cut, None),
            _ => each(op, None, cut),
        }
    }
}

/// The cut of shape `from` that holds the elements of a cut of shape `to`, if there is one.
fn before_reshape(from: &[usize], to: &[usize], axis: usize, range: Range<usize>) -> Option<Cut> {
    let [outer, _, inner] = around(to, axis);
    let axis = (0..from.len()).rfind(|&axis| around(from, axis)[0] == outer)?;
    let (unit, ends) = (around(from, axis)[2], [range.start * inner, range.end * inner]);
    let whole_units = unit > 0 && ends.iter().all(|end| end.is_multiple_of(unit));
    whole_units.then(|| (axis, ends[0] / unit..ends[1] / unit))
}
