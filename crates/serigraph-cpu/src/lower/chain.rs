//! Lowers groups of elementwise nodes: as chains of `float32`, or as typed maps.

use std::collections::hash_map::Entry;

use foldhash::HashMap;
use serigraph_core::{DType, Scalar};
use serigraph_device::lowering::{Dim, View, row_major};
use serigraph_graph::{Node, Op, Value};

use super::formula::{Formula, Id, Term};
use super::{Group, Lowering, Reads, Result, row_axes};
use crate::kernels::{Chain, FastKernel, Map, TypedMap, TypedStep};

/// A shorter row leaves vectors part empty.
const SHORT_ROW: usize = 32;

/// An operand that is read fewer times does not repay a step that copies it.
const LEAST_REPEATS: usize = 256;

/// The most chains that one map has.
const MOST_BESIDE: usize = 4;

impl Group<'_> {
    fn members(&self) -> impl Iterator<Item = &Node> {
        let anchor = self.anchor.map(Node::result);
        self.nodes.iter().copied().filter(move |node| Some(node.result()) != anchor)
    }
}

/// How a map over some views lays out its result.
struct Layout {
    /// The axes, in the order of the first view that has one.
    order: Vec<usize>,
    /// What is computed. An axis along which every view repeats has size 1, there and in the views.
    shape: Vec<usize>,
}

impl Layout {
    fn new(shape: &[usize], views: &mut [&mut View]) -> Self {
        let (mut order, mut shape) = (row_major(shape.len()), shape.to_vec());
        if let Some(leader) = views.iter().find(|view| !view.repeats()) {
            order = leader.memory_order(order);
        }
        for (axis, len) in shape.iter_mut().enumerate() {
            if !views.is_empty() && views.iter().all(|view| view.dims[axis].stride == 0) {
                *len = 1;
                views.iter_mut().for_each(|view| view.dims[axis].len = 1);
            }
        }
        Self { order, shape }
    }
}

/// Takes the last of a map's axes `down` away from the others, if it is so short, as the halves of
/// a rotation are, that the rows would come a few at a time. Each of its positions then gets a chain.
fn side_by_side<'a>(
    formula: &mut Formula,
    down: &'a [usize],
    shape: &[usize],
) -> (&'a [usize], Option<usize>) {
    let mut long = (0..down.len()).rev().filter(|&at| shape[down[at]] > 1);
    let (Some(last), Some(before)) = (long.next(), long.next()) else { return (down, None) };
    let (inner, outer) = (down[last], down[before]);
    let pays = shape[inner] <= MOST_BESIDE.min(shape[outer] / 2)
        && formula.views().any(|view| view.walk(&[outer, inner]).single().is_none());
    if pays { (&down[..last], Some(inner)) } else { (down, None) }
}

impl Lowering<'_> {
    /// A group whose nodes are each done in their own type.
    pub(super) fn typed(&mut self, group: Group<'_>) -> Result<()> {
        let (graph, mut values) = (self.graph, Vec::new());
        let is_made = |value: Value| group.nodes.iter().any(|node| node.result() == value);
        for &value in group.nodes.iter().flat_map(|node| node.inputs()) {
            if !is_made(value) && !values.contains(&value) {
                values.push(value);
            }
        }
        let mut views = values.iter().map(|&value| self.view(value)).collect::<Result<Vec<_>>>()?;
        let layout = Layout::new(graph.shape(group.result()), &mut Vec::from_iter(&mut views));
        let (mut reads, dtype) = (Reads::default(), |value: Value| graph.info(value).dtype());
        let load = |(view, &value)| (reads.strided(view, &layout.order), dtype(value));
        let loads = views.iter().zip(&values).map(load).collect();
        values.extend(group.nodes.iter().map(|node| node.result()));
        let step = |node: &&Node| {
            let operand = |at: usize| {
                let value = node.inputs()[at.min(node.inputs().len() - 1)];
                values.iter().position(|&known| known == value).expect("it is loaded or made")
            };
            TypedStep {
                op: node.op().clone(),
                operands: [0, 1, 2].map(operand),
                dtype: dtype(node.result()),
            }
        };
        let map = TypedMap { loads, steps: group.nodes.iter().map(step).collect() };
        self.finish_as(group, FastKernel::TypedMap(map), reads, &layout.shape, &layout.order)
    }

    /// The term for a value that a chain does not compute.
    pub(super) fn leaf(&mut self, value: Value) -> Result<Term> {
        if let Some(number) = self.graph.splat(value) {
            return Ok(Term::Number(match number {
                Scalar::Int(number) => number as f32,
                Scalar::Float(number) => number as f32,
            }));
        }
        Ok(match self.graph.producer(value).op() {
            // Positions are counted as they are needed.
            Op::Iota { .. } if self.ranges.is_small(value) => {
                Term::Load(self.iota(value, DType::F32)?, DType::F32)
            }
            _ => Term::Load(self.view(value)?, self.graph.info(value).dtype()),
        })
    }

    /// Adds a group's members to `formula`, in which its anchor is `fed`, and gives its result.
    fn spell(
        &mut self,
        group: Group<'_>,
        formula: &mut Formula,
        fed: Option<Id>,
        mut leaf: impl FnMut(&mut Self, Value) -> Result<Term>,
    ) -> Result<(Id, DType)> {
        let mut terms = HashMap::from_iter(group.anchor.map(Node::result).zip(fed));
        for node in group.members() {
            for &value in node.inputs() {
                if let Entry::Vacant(unknown) = terms.entry(value) {
                    unknown.insert(formula.push(leaf(self, value)?));
                }
            }
            let x = Vec::from_iter(node.inputs().iter().map(|value| terms[value]));
            terms.insert(node.result(), formula.apply(self.graph, node, &x));
        }
        Ok((terms[&group.result()], self.graph.info(group.result()).dtype()))
    }

    /// A group that no kernel feeds. Its anchor, if it has one, is the term `anchor` of `formula`.
    pub(super) fn map(
        &mut self,
        group: Group<'_>,
        mut formula: Formula,
        anchor: Option<Id>,
    ) -> Result<()> {
        let result = self.spell(group, &mut formula, anchor, Self::leaf)?;
        let mut views = Vec::from_iter(formula.views());
        let Layout { order, shape } = Layout::new(self.graph.shape(group.result()), &mut views);
        self.lengthen_rows(group, &mut formula, &order, &shape)?;
        let (down, across) =
            order.split_at(row_axes(Vec::from_iter(formula.views().map(|view| &*view)), &order));
        let (down, beside) = side_by_side(&mut formula, down, &shape);
        let [rows, columns] = [down, across].map(|axes| axes.iter().map(|&i| shape[i]).product());
        let (mut reads, mut chains) = (Reads::default(), Vec::new());
        for _ in 0..beside.map_or(1, |axis| shape[axis]) {
            chains.push(formula.chain(result, &mut reads, [down, across]));
            for (view, axis) in formula.views().zip(beside.into_iter().cycle()) {
                view.start = view.start.wrapping_add_signed(view.dims[axis].stride);
            }
        }
        let lookup = chains[0].as_lookup(self.simd).filter(|_| chains.len() == 1);
        let kernel = match lookup {
            Some(lookup) => FastKernel::Lookup(lookup.into()),
            None => FastKernel::Map(Map { rows, columns, chains }),
        };
        self.finish_as(group, kernel, reads, &shape, &order)
    }

    /// An operand with a number for each small group of channels would keep a map's rows as short as
    /// a group. Where all such operands are small, they are copied with a number for each channel.
    fn lengthen_rows(
        &mut self,
        group: Group<'_>,
        formula: &mut Formula,
        order: &[usize],
        shape: &[usize],
    ) -> Result<()> {
        let mut long = order.iter().rev().filter(|&&axis| shape[axis] > 1);
        let (Some(&inner), Some(&outer)) = (long.next(), long.next()) else { return Ok(()) };
        let once = |view: &View| {
            let len = |(axis, dim): (usize, &Dim)| {
                if dim.stride == 0 && axis != inner && axis != outer { 1 } else { dim.len }
            };
            Vec::from_iter(view.dims.iter().enumerate().map(len))
        };
        let breaks = |view: &View| view.walk(&[outer, inner]).single().is_none();
        let most = shape.iter().product::<usize>() / LEAST_REPEATS;
        let is_large = |view: &View| once(view).iter().product::<usize>() > most;
        if shape[inner] >= SHORT_ROW || formula.views().any(|view| breaks(view) && is_large(view)) {
            return Ok(());
        }
        for (view, dtype) in formula.loads().filter(|(view, _)| breaks(view)) {
            let (lens, mut source) = (once(view), view.clone());
            source.dims.iter_mut().zip(&lens).for_each(|(dim, &len)| dim.len = len);
            let buffer = self.copy(group.nodes[0], &source, order, dtype)?;
            let copy = View::dense(buffer, &lens, order).apply(&Op::Broadcast(shape.to_vec()));
            *view = copy.expect("a broadcast is a view");
        }
        Ok(())
    }

    /// The chain for a matrix whose rows are the first `row_axes` axes of `order`.
    pub(super) fn chain(
        &mut self,
        group: Group<'_>,
        reads: &mut Reads,
        order: &[usize],
        row_axes: usize,
    ) -> Result<Chain> {
        let ((rows, columns), mut formula) = (order.split_at(row_axes), Formula::default());
        let merges = |view: &View| view.walk(columns).single().is_some();
        let fed = formula.push(Term::Fed);
        let result = self.spell(group, &mut formula, Some(fed), |this, value| {
            Ok(match this.leaf(value)? {
                Term::Load(view, _) if !merges(&view) => {
                    Term::Load(this.arranged(value, order, merges)?, this.graph.info(value).dtype())
                }
                term => term,
            })
        })?;
        Ok(formula.chain(result, reads, [rows, columns]))
    }
}
