//! Weights as the kernels and the library want them.

use std::collections::HashSet;

use half::f16;
use serde::{Deserialize, Serialize};
use serigraph_core::DType;
use serigraph_device::lowering::{Dim, Source as Provenance, Walk, dense_dims, pick, row_major};
use serigraph_device::{BufferId, Packing, Place, WeightSpec};
use serigraph_graph::{Op, Value};

use super::{Lowering, Result};
use crate::step::encode;

/// A weight with its axes reordered, its rows padded with zeros, or its elements halved.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Arrangement {
    /// How to read the recipe's result, outermost first.
    dims: Vec<Dim>,
    /// Each run of this many elements takes up `pitch`.
    row: usize,
    pitch: usize,
    from: DType,
    to: DType,
}

impl Arrangement {
    /// Fills `packed` from `dense`. It fails if either is of another size than was planned.
    pub(crate) fn pack(&self, dense: &[u8], packed: &mut [u8]) -> Option<()> {
        let (from, to) = (self.from.size(), self.to.size());
        let dims: Vec<_> = self.dims.iter().copied().filter(|dim| dim.len > 1).collect();
        let (inner, outer) = dims.split_last().unwrap_or((&Dim { len: 1, stride: 1 }, &[]));
        let (outer, stride) = (Walk::new(outer), usize::try_from(inner.stride).ok()?);
        for run in 0..outer.len() {
            let first = run * inner.len;
            let start = first.checked_div(self.row)? * self.pitch + first % self.row;
            let targets = packed.get_mut(start * to..(start + inner.len) * to)?;
            let sources = dense.get(outer.at(0, run) * from..)?.chunks(stride * from);
            for (target, source) in targets.chunks_exact_mut(to).zip(sources) {
                match (target, source) {
                    (target @ [_, _], &[a, b, c, d, ..]) if self.from != self.to => {
                        let value = f16::from_f32(f32::from_le_bytes([a, b, c, d]));
                        target.copy_from_slice(&value.to_le_bytes());
                    }
                    (target @ [_, _, _, _], &[a, b, c, d, ..]) => {
                        target.copy_from_slice(&[a, b, c, d])
                    }
                    (target, source) => target.copy_from_slice(source.get(..to)?),
                }
            }
        }
        Some(())
    }
}

impl Lowering<'_> {
    /// Whether `value` can be arranged ahead of the runs.
    pub(super) fn is_constant_weight(&self, value: Value) -> bool {
        self.constant_weights && self.provenance[value.index()] == Provenance::Weight
    }

    /// It is copied to the GPU from any address, so a parameter stays in its file until then.
    pub(super) fn dense_weight(&mut self, value: Value) -> Result<BufferId> {
        self.weight(value, Packing::Unaligned, self.graph.info(value).bytes())
    }

    /// The weight `value` as `to`, with its axes in `order`, in rows of `row` elements that lie
    /// `pitch` apart.
    pub(super) fn arranged_weight(
        &mut self,
        value: Value,
        order: &[usize],
        row: usize,
        pitch: usize,
        to: DType,
    ) -> Result<BufferId> {
        let (graph, info) = (self.graph, self.graph.info(value));
        // Packing reads across a transpose, which so need not be computed first.
        let (stored, axes) = match (graph.producer(value).op(), graph.producer(value).inputs()) {
            (Op::Transpose(axes), &[stored]) => (stored, axes.clone()),
            _ => (value, row_major(info.rank())),
        };
        let dims = pick(&dense_dims(graph.shape(stored), &row_major(info.rank())), &axes);
        let dims = pick(&dims, order);
        let in_order = Walk::new(&dims).single().is_some_and(|dim| dim.stride == 1);
        if in_order && row == pitch && to == info.dtype() {
            return self.dense_weight(stored);
        }
        let arrangement = Arrangement { dims: dims.into_vec(), row, pitch, from: info.dtype(), to };
        let bytes = info.elements() / row * pitch * to.size();
        self.weight(stored, Packing::Custom(encode(&arrangement)?), bytes)
    }

    fn weight(&mut self, value: Value, packing: Packing, bytes: usize) -> Result<BufferId> {
        let spec = WeightSpec::new(self.graph, value, packing, bytes)?;
        let known = self.weights.entry(spec);
        Ok(*known.or_insert_with_key(|spec| self.lowered.add_weight(spec.clone())))
    }

    /// A weight may have been viewed as it is, and then read only in another arrangement.
    pub(super) fn drop_unread_weights(&mut self) {
        let lowered = &mut self.lowered;
        let read: HashSet<_> = lowered.steps.iter().flat_map(|step| &step.reads).collect();
        let specs = std::mem::take(&mut lowered.weights);
        for (id, buffer) in lowered.buffers.iter_mut().enumerate() {
            match buffer.place {
                Place::Weight(position) if read.contains(&BufferId(id)) => {
                    buffer.place = Place::Weight(lowered.weights.len());
                    lowered.weights.push(specs[position].clone());
                }
                Place::Weight(_) => (buffer.place, buffer.bytes) = (Place::Arena, 0),
                _ => {}
            }
        }
    }
}
