//! Gathers and scatters of any element type, and the slices and updates whose place is data.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serigraph_core::DType;
use serigraph_device::lowering::Walk;
use serigraph_graph::{Fault, ReduceOp, SharedBytes};

use crate::kernels::elementwise::loops::{binary, cast};
use crate::kernels::scheduler::{Shared, share};
use crate::kernels::{Failure, Scheduler, Simd};
use crate::strided::{Strided, by_size, for_each_run};

/// The picks whose places are worked out at a time.
const BLOCK: usize = 512;

/// The positions on one axis of a table, one for each pick.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Index {
    pub(crate) values: Strided,
    pub(crate) dtype: DType,
    /// The axis's size and its stride.
    pub(crate) size: usize,
    pub(crate) stride: isize,
    /// Those that are allowed. A negative one counts from the end.
    pub(crate) allowed: Range<i64>,
}

/// Where runs of adjacent elements lie in a table: one for each pick, in each of its outer places.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Addresses {
    pub(crate) start: usize,
    pub(crate) outer: Walk,
    /// What each pick's own position adds.
    pub(crate) picks: Walk,
    pub(crate) indices: Vec<Index>,
    pub(crate) run: usize,
}

impl Addresses {
    pub(super) fn block(&self) -> usize {
        BLOCK.min(self.picks.len().next_multiple_of(8))
    }

    /// The offsets of a block, and its indices as they are stored and as `int64`.
    pub(crate) fn scratch_floats(&self) -> usize {
        3 * self.block() * size_of::<i64>() / size_of::<f32>()
    }

    /// The distance from an outer place to each of some `picks`, which are a block at most.
    pub(super) fn offsets<'a>(
        &self,
        simd: Simd,
        reads: &[&[u8]],
        picks: Range<usize>,
        scratch: &'a mut [f32],
    ) -> Result<&'a [i64], Fault> {
        let (offsets, rest) =
            bytemuck::cast_slice_mut::<_, i64>(scratch).split_at_mut(self.block());
        let (offsets, (wide, stored)) =
            (&mut offsets[..picks.len()], rest.split_at_mut(picks.len()));
        let mut unset = &mut *offsets;
        for_each_run(&self.picks, 0, picks.clone(), |first, run| {
            let own = unset.split_off_mut(..run.len).expect("the runs make up the block");
            if run.stride == 0 {
                return simd.run_loops(
                    #[inline(always)]
                    || own.fill(first as i64),
                );
            }
            let mut offset = first as i64;
            for place in own {
                (*place, offset) = (offset, offset.wrapping_add(run.stride as i64));
            }
        });
        for &Index { ref values, dtype, size, stride, ref allowed } in &self.indices {
            let stored =
                values.read(reads, dtype.size(), picks.clone(), bytemuck::cast_slice_mut(stored));
            let wide: &[i64] = match bytemuck::try_cast_slice(stored) {
                Ok(stored) if dtype == DType::I64 => stored,
                _ => {
                    cast(simd, dtype, DType::I64, stored, bytemuck::cast_slice_mut(wide));
                    wide
                }
            };
            let (low, high) = (allowed.start, allowed.end);
            let are_allowed = simd.run_loops(
                #[inline(always)]
                || {
                    // Its sign is that of any index's distance from either end.
                    let mut outside = 0;
                    macro_rules! add {
                        ($stride:expr) => {
                            for (offset, &index) in offsets.iter_mut().zip(wide) {
                                outside |= index.wrapping_sub(low) | (high - 1).wrapping_sub(index);
                                let index = index.wrapping_add((index >> 63) & size as i64);
                                *offset = offset.wrapping_add(index.wrapping_mul($stride));
                            }
                        };
                    }
                    // AVX2 has no product of 64 bits.
                    match stride {
                        1 => add!(1),
                        _ => add!(stride as i64),
                    }
                    outside >= 0
                },
            );
            if let Some(&index) =
                wide.iter().take_while(|_| !are_allowed).find(|at| !allowed.contains(at))
            {
                let index =
                    if dtype.is_signed() { index.into() } else { index.cast_unsigned().into() };
                return Err(Fault::IndexOutOfRange { index, size });
            }
        }
        Ok(offsets)
    }

    /// Calls `visit` with each of some outer places: its number, and its position in the table.
    pub(super) fn for_each_place(&self, places: Range<usize>, mut visit: impl FnMut(usize, usize)) {
        let mut number = places.start;
        for_each_run(&self.outer, self.start, places, |first, run| {
            for at in 0..run.len {
                visit(number + at, first.wrapping_add_signed(at as isize * run.stride));
            }
            number += run.len;
        });
    }
}

/// Its table is in slot 0, and needs no alignment. Its result is the runs, one after another.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Gather {
    pub(crate) addresses: Addresses,
    pub(crate) element_size: usize,
}

fn pick<const SIZE: usize>(table: &[u8], place: usize, offsets: &[i64], out: &mut [u8]) {
    let table = table.as_chunks::<SIZE>().0;
    let pick = |(out, &offset): (&mut [u8; SIZE], &i64)| {
        *out = table[place.wrapping_add_signed(offset as isize)];
    };
    // Eight at a time, so that counting them takes less than moving them.
    let ((eights, out), (offsets, rest)) =
        (out.as_chunks_mut().0.as_chunks_mut::<8>(), offsets.as_chunks::<8>());
    eights.iter_mut().zip(offsets).for_each(|(out, own)| out.iter_mut().zip(own).for_each(pick));
    out.iter_mut().zip(rest).for_each(pick);
}

impl Gather {
    /// A table that is `off_chip` is copied from, and never touched.
    pub(crate) fn run(
        &self,
        scheduler: &mut Scheduler<'_>,
        reads: &[&[u8]],
        off_chip: Option<&SharedBytes>,
        result: &mut [u8],
    ) -> Result<(), Failure> {
        let (simd, size, addresses) = (scheduler.simd, self.element_size, &self.addresses);
        let (places, picks, bytes) =
            (addresses.outer.len(), addresses.picks.len(), addresses.run * size);
        let wanted = scheduler.tasks_for(places * picks * (2 + bytes / 8));
        let down = wanted.min(places);
        let (across, result) = ((wanted / down).min(picks), Shared::new(result));
        scheduler.try_run(down * across, |task, scratch| {
            let (own, mut outcome) = (share(picks, across, task % across), Ok(()));
            for first in own.clone().step_by(addresses.block()) {
                let block = first..own.end.min(first + addresses.block());
                let offsets = addresses.offsets(simd, reads, block, scratch)?;
                addresses.for_each_place(share(places, down, task / across), |number, place| {
                    // SAFETY: tasks differ in their places or their picks.
                    let out = unsafe {
                        result.slice((number * picks + first) * bytes, offsets.len() * bytes)
                    };
                    if addresses.run == 1 && off_chip.is_none() {
                        return by_size!(size, pick(reads[0], place, offsets, out));
                    }
                    for (out, &offset) in out.chunks_exact_mut(bytes).zip(offsets) {
                        let from = place.wrapping_add_signed(offset as isize) * size;
                        match off_chip {
                            None => out.copy_from_slice(&reads[0][from..][..bytes]),
                            Some(table) if outcome.is_ok() => outcome = table.read_at(from, out),
                            Some(_) => {}
                        }
                    }
                });
            }
            Ok(outcome?)
        })
    }
}

/// Its result is `data`, with the runs of `updates` written in order.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Scatter {
    pub(crate) data: Strided,
    /// They are adjacent.
    pub(crate) updates: Strided,
    pub(crate) addresses: Addresses,
    pub(crate) dtype: DType,
    pub(crate) combine: Option<ReduceOp>,
}

/// The bytes of a run that are combined at a time, and the fewest that a thread takes of one.
const PART: usize = 256;

impl Scatter {
    pub(crate) fn can_overwrite(&self, slot: usize) -> bool {
        let others =
            self.addresses.indices.iter().map(|index| &index.values).chain([&self.updates]);
        slot == self.data.slot && self.data.is_dense() && others.into_iter().all(|x| x.slot != slot)
    }

    pub(crate) fn run(
        &self,
        scheduler: &mut Scheduler<'_>,
        reads: &[&[u8]],
        result: &mut [u8],
    ) -> Result<(), Failure> {
        let (simd, size, addresses) = (scheduler.simd, self.dtype.size(), &self.addresses);
        if !reads[self.data.slot].is_empty() {
            let elements = result.len() / size;
            scheduler.run_chunks(result, elements, elements / 2, |own, out, _| {
                self.data.copy(reads, size, own.start, out);
            });
        }
        let (places, picks, run) = (addresses.outer.len(), addresses.picks.len(), addresses.run);
        // Picks may meet, so only places and parts of the runs can be kept apart.
        let wanted = scheduler.tasks_for(places * picks * (2 + run / 2)).min(scheduler.threads());
        let down = wanted.min(places);
        let (across, result) = ((wanted / down).min(run * size / PART).max(1), Shared::new(result));
        let updates = &reads[self.updates.slot][self.updates.start * size..];
        scheduler.try_run(down * across, |task, scratch| {
            let own = share(run, across, task % across);
            for first in (0..picks).step_by(addresses.block().max(1)) {
                let block = first..picks.min(first + addresses.block());
                let offsets = addresses.offsets(simd, reads, block, scratch)?;
                if own.is_empty() {
                    continue;
                }
                addresses.for_each_place(share(places, down, task / across), |number, place| {
                    let updates = &updates[((number * picks + first) * run + own.start) * size..];
                    let out = |offset: i64, bytes: usize| {
                        let to = place.wrapping_add_signed(offset as isize) + own.start;
                        // SAFETY: tasks differ in their places or their part of each run.
                        unsafe { result.slice(to * size, bytes) }
                    };
                    match (self.combine, self.dtype, run) {
                        (None, _, 1) => by_size!(size, put(updates, offsets, out)),
                        (Some(ReduceOp::Sum), DType::F32, 1) => {
                            for (&offset, &new) in offsets.iter().zip(updates.as_chunks().0) {
                                let out = &mut out(offset, size_of::<f32>()).as_chunks_mut().0[0];
                                *out = (f32::from_ne_bytes(*out) + f32::from_ne_bytes(new))
                                    .to_ne_bytes();
                            }
                        }
                        _ => {
                            for (&offset, new) in offsets.iter().zip(updates.chunks(run * size)) {
                                self.write(
                                    simd,
                                    &new[..own.len() * size],
                                    out(offset, own.len() * size),
                                );
                            }
                        }
                    }
                });
            }
            Ok(())
        })
    }

    fn write(&self, simd: Simd, new: &[u8], out: &mut [u8]) {
        let Some(op) = self.combine else { return out.copy_from_slice(new) };
        let mut old = [0; PART];
        for (out, new) in out.chunks_mut(PART).zip(new.chunks(PART)) {
            old[..out.len()].copy_from_slice(out);
            // A sum, a product or an extreme never faults.
            drop(binary(simd, op.binary(), self.dtype, &old[..out.len()], new, out));
        }
    }
}

fn put<'a, const SIZE: usize>(
    updates: &[u8],
    offsets: &[i64],
    out: impl Fn(i64, usize) -> &'a mut [u8],
) {
    for (&offset, new) in offsets.iter().zip(updates.as_chunks::<SIZE>().0) {
        out(offset, SIZE).copy_from_slice(new);
    }
}
