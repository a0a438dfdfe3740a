//! Keeps a large attention mask inside the kernel, as the formula that makes it.

use foldhash::HashMap;
use serigraph_core::DType;
use serigraph_device::lowering::{Source, row_major};
use serigraph_graph::{Graph, Node, Op, Value};

use super::formula::{Formula, Id, Term};
use super::roles::Ranges;
use super::{Lowering, Reads, Result};
use crate::kernels::Mask;

/// A smaller mask is made once, for all its heads and layers.
const LEAST_ELEMENTS: usize = 1 << 17;

/// Every head computes the formula again, so it has to be short.
const MOST_NODES: usize = 32;

/// Whether `node` is a view that any strides can take.
fn is_strided(graph: &Graph, node: &Node) -> bool {
    let long = |value| graph.shape(value).iter().filter(|&&len| len != 1);
    match node.op() {
        Op::Reshape(_) => long(node.result()).eq(long(node.inputs()[0])),
        op => op.is_view(),
    }
}

/// Decides which values are part of a mask's formula.
#[derive(Clone, Copy)]
pub(super) struct Masks<'a> {
    pub(super) graph: &'a Graph,
    pub(super) ranges: &'a Ranges<'a>,
    pub(super) sources: &'a [Source],
}

impl Masks<'_> {
    /// Whether `value` would be a large tensor, that a chain can make, or a view of one.
    fn is_inlined(self, mut value: Value) -> bool {
        loop {
            let node = self.graph.producer(value);
            if self.sources[value.index()] != Source::Run {
                return false;
            }
            if !is_strided(self.graph, node) {
                return self.graph.info(value).elements() >= LEAST_ELEMENTS
                    && self.ranges.can_chain(node);
            }
            value = node.inputs()[0];
        }
    }

    /// What the formula for `mask` loads, if the kernel computes it.
    fn leaves(self, mask: Value) -> Option<Vec<Value>> {
        let (mut pending, mut leaves, mut room) = (vec![mask], Vec::new(), MOST_NODES);
        while let Some(value) = pending.pop() {
            if self.is_inlined(value) {
                room = room.checked_sub(1)?;
                pending.extend(self.graph.producer(value).inputs());
            } else {
                leaves.push(value);
            }
        }
        (room < MOST_NODES).then_some(leaves)
    }

    /// What the step of `node` reads, if that is an attention.
    pub(super) fn reads(self, node: &Node) -> Option<Vec<Value>> {
        let (Op::Attention { .. } | Op::MaskedAttention { .. }) = node.op() else { return None };
        let (operands, masks) = node.inputs().split_at(3);
        let leaves = masks.iter().flat_map(|&mask| self.leaves(mask).unwrap_or_else(|| vec![mask]));
        Some(operands.iter().copied().chain(leaves).collect())
    }
}

impl<'g> Lowering<'g> {
    fn masks(&self) -> Masks<'_> {
        Masks { graph: self.graph, ranges: &self.ranges, sources: &self.sources }
    }

    /// Adds `value` to `formula`, as seen through `views`, of which the innermost is the last.
    fn inline(
        &mut self,
        value: Value,
        views: &mut Vec<&'g Op>,
        formula: &mut Formula,
        known: &mut HashMap<(Value, Vec<&'g Op>), Id>,
    ) -> Result<Id> {
        let (node, key) = (self.graph.producer(value), (value, views.clone()));
        if let Some(&id) = known.get(&key) {
            return Ok(id);
        }
        let id = if !self.masks().is_inlined(value) {
            let mut term = self.leaf(value)?;
            if let Term::Load(view, _) = &mut term {
                for op in views.iter().rev() {
                    *view = view.apply(op).expect("any strides can take these views");
                }
            }
            formula.push(term)
        } else if node.op().is_view() {
            views.push(node.op());
            let id = self.inline(node.inputs()[0], views, formula, known)?;
            views.pop();
            id
        } else {
            let x = node.inputs().iter().map(|&x| self.inline(x, views, formula, known));
            let x = x.collect::<Result<Vec<_>>>()?;
            formula.apply(self.graph, node, &x)
        };
        Ok(*known.entry(key).or_insert(id))
    }

    /// An attention's mask, or what it hides, as rows of floats.
    pub(super) fn mask(&mut self, value: Value, reads: &mut Reads) -> Result<Mask> {
        let (info, mut formula) = (self.graph.info(value), Formula::default());
        let all = row_major(info.rank());
        let (rows, columns) = all.split_at(all.len() - 1);
        let id = if self.masks().leaves(value).is_some() {
            self.inline(value, &mut Vec::new(), &mut formula, &mut HashMap::default())?
        } else {
            let view = self.view(value)?;
            if info.dtype() == DType::F32 && view.is_adjacent(columns) {
                return Ok(Mask::Stored(reads.matrix(&view, rows, columns)));
            }
            formula.push(Term::Load(view, info.dtype()))
        };
        Ok(Mask::Computed(formula.chain((id, DType::F32), reads, [rows, columns])))
    }
}
