//! Attention over a cache that is read where it lies, as far as each row's length.
//!
//! The keys of a head are cut into parts by their count alone, so that a few heads keep many threads
//! busy. One step leaves each part's [running softmax](super::running), and the next merges them.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serigraph_core::DType;
use serigraph_graph::{Attending, Fault};

use super::running::{KEYS, Keys, Query, Running, TAIL};
use crate::kernels::elementwise::loops::cast;
use crate::kernels::scheduler::{Shared, carve, share};
use crate::kernels::{Scheduler, Simd};
use crate::matrix::Matrix;

/// The keys are cut until there are this many pieces of work, into no more parts than the other.
const PIECES: usize = 12;
const MOST_PARTS: usize = 4;

/// The sizes of the queries, and of the partial results: `[rows, groups, panels, parts]` of a
/// panel's queries. A group's queries go by token, and then by head.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Heads {
    pub(crate) rows: usize,
    pub(crate) groups: usize,
    /// The heads of a group.
    pub(crate) each: usize,
    pub(crate) tokens: usize,
    /// The length of a key, and that of a value.
    pub(crate) depth: usize,
    pub(crate) width: usize,
    /// The most queries that go through the keys together.
    pub(crate) panel: usize,
}

impl Heads {
    fn queries(self) -> usize {
        self.each * self.tokens
    }

    fn panel(self) -> usize {
        self.panel.min(self.queries())
    }

    fn panels(self) -> usize {
        self.queries().div_ceil(self.panel)
    }

    fn parts(self) -> usize {
        PIECES.div_ceil(self.rows * self.groups * self.panels()).next_power_of_two().min(MOST_PARTS)
    }

    fn piece_floats(self) -> usize {
        self.panel() * (self.width + TAIL)
    }

    pub(crate) fn partial_floats(self) -> usize {
        self.rows * self.groups * self.panels() * self.parts() * self.piece_floats()
    }
}

/// The slots hold whole buffers. The matrices have adjacent columns, and a row for each token of
/// each head, whose new keys and values are evenly spaced.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct CachedAttention {
    pub(crate) how: Attending,
    pub(crate) heads: Heads,
    pub(crate) queries: Matrix,
    pub(crate) cache: [usize; 2],
    pub(crate) cache_type: DType,
    pub(crate) starts: usize,
    pub(crate) lengths: usize,
    pub(crate) new: Option<[(Matrix, usize); 2]>,
    /// Its slot and its shape.
    pub(crate) bias: Option<(usize, [usize; 2])>,
}

/// Some queries of one head of the cache, against the keys at some positions.
struct Piece {
    head: usize,
    /// The rows of the cache that the head has.
    past: Range<usize>,
    queries: Range<usize>,
    keys: Range<usize>,
}

impl CachedAttention {
    fn scratch_parts(&self, simd: Simd) -> [usize; 3] {
        let Heads { depth, width, .. } = self.heads;
        let widened = if self.cache_type == DType::F32 { 0 } else { KEYS };
        [Running::floats(simd, self.heads.panel(), depth, width), widened * depth, widened * width]
    }

    pub(crate) fn scratch_floats(&self, simd: Simd) -> usize {
        self.scratch_parts(simd).iter().sum()
    }

    /// The rows of the cache that a head of a row has.
    fn past(&self, reads: &[&[u8]], head: usize) -> Result<Range<usize>, Fault> {
        let number = |slot: usize, at: usize| i64::from_ne_bytes(reads[slot].as_chunks().0[at]);
        let (start, len) =
            (number(self.starts, head), number(self.lengths, head / self.heads.groups));
        let within = |index: i64, size: usize| {
            let fault = Fault::IndexOutOfRange { index: index.into(), size };
            usize::try_from(index).ok().filter(|&at| at <= size).ok_or(fault)
        };
        let rows = |slot: usize, len: usize| reads[slot].len() / (len * self.cache_type.size());
        let size = rows(self.cache[0], self.heads.depth).min(rows(self.cache[1], self.heads.width));
        match within(len, self.how.longest)? {
            0 => Ok(0..0),
            _ => Ok(within(start, size)?..within(start.saturating_add(len), size)?),
        }
    }

    /// The positions of the keys that a query sees, after a past of `len`.
    fn seen(&self, len: usize, query: usize) -> Range<usize> {
        let end = len + if self.new.is_some() { query / self.heads.each + 1 } else { 0 };
        end.saturating_sub(self.how.window.unwrap_or(usize::MAX))..end
    }

    fn locate(&self, reads: &[&[u8]], piece: usize) -> Result<Piece, Fault> {
        let heads = self.heads;
        let (part, panel) = (piece % heads.parts(), piece / heads.parts() % heads.panels());
        let head = piece / heads.parts() / heads.panels();
        let past = self.past(reads, head)?;
        let queries = panel * heads.panel..heads.queries().min((panel + 1) * heads.panel);
        let all =
            self.seen(past.len(), queries.start).start..self.seen(past.len(), queries.end - 1).end;
        let own = share(all.len(), heads.parts(), part);
        Ok(Piece { head, past, queries, keys: all.start + own.start..all.start + own.end })
    }

    /// The bytes of the cache's keys for the block of a piece that starts at position `first`.
    fn cached_keys<'a>(&self, reads: &[&'a [u8]], piece: &Piece, first: usize) -> &'a [u8] {
        let end = piece.keys.end.min(piece.past.len()).min(first + KEYS);
        let at =
            |position| (piece.past.start + position) * self.heads.depth * self.cache_type.size();
        &reads[self.cache[0]][at(first.min(end))..at(end)]
    }

    pub(crate) fn run(
        &self,
        scheduler: &mut Scheduler<'_>,
        reads: &[&[u8]],
        result: &mut [u8],
    ) -> Result<(), Fault> {
        let (simd, heads) = (scheduler.simd, self.heads);
        let mut keys = 0;
        for head in 0..heads.rows * heads.groups {
            keys += self.past(reads, head)?.len() + heads.tokens;
        }
        let (len, result) = (heads.piece_floats(), bytemuck::cast_slice_mut::<_, f32>(result));
        let (pieces, work) = (result.len() / len, keys * (heads.depth + heads.width));
        let tasks =
            scheduler.tasks_for(work.saturating_mul(heads.queries().div_ceil(2))).min(pieces);
        let result = Shared::new(result);
        scheduler.try_run(tasks, |task, scratch| {
            share(pieces, tasks, task).try_for_each(|piece| {
                // SAFETY: each piece is in one task's share.
                self.piece(simd, reads, piece, scratch, unsafe { result.slice(piece * len, len) })
            })
        })
    }

    fn piece(
        &self,
        simd: Simd,
        reads: &[&[u8]],
        piece: usize,
        scratch: &mut [f32],
        out: &mut [f32],
    ) -> Result<(), Fault> {
        let heads @ Heads { each, tokens, depth, width, .. } = self.heads;
        let pieces = heads.partial_floats() / heads.piece_floats();
        let later = (piece + 1 < pieces).then(|| self.locate(reads, piece + 1).ok()).flatten();
        let later =
            later.map_or(&[][..], |later| self.cached_keys(reads, &later, later.keys.start));
        let piece = self.locate(reads, piece)?;
        let (head, past) = (piece.head, &piece.past);
        let query = |number: usize| {
            let (own, seen) = (head * each + number % each, self.seen(past.len(), number));
            let bias = self.bias.map_or(&[][..], |(slot, [tables, len])| {
                &bytemuck::cast_slice(reads[slot])[own % tables * len..][len - seen.end..len]
            });
            Query { floats: self.queries.row(reads, own * tokens + number / each), seen, bias }
        };
        let queries = smallvec::SmallVec::<[_; 8]>::from_iter(piece.queries.clone().map(query));
        let (mut next, end) = (piece.keys.start, piece.keys.end);

        let [state, wide_keys, wide_values] = carve(scratch, self.scratch_parts(simd));
        let mut running = Running::new(simd, self.how, &queries, width, state);
        while next < end {
            let stop = (next + KEYS).min(if next < past.len() { end.min(past.len()) } else { end });
            let [keys, values] = match &self.new {
                Some(new) if next >= past.len() => new.each_ref().map(|(matrix, stride)| {
                    let first = matrix.at(head * tokens + next - past.len(), 0);
                    (&bytemuck::cast_slice(reads[matrix.slot])[first..], *stride)
                }),
                _ => [(0, depth, &mut *wide_keys), (1, width, &mut *wide_values)].map(
                    |(at, len, wide)| {
                        let bytes = &reads[self.cache[at]]
                            [(past.start + next) * len * self.cache_type.size()..];
                        if self.cache_type == DType::F32 {
                            return (bytemuck::cast_slice(bytes), len);
                        }
                        let wide = &mut wide[..(stop - next) * len];
                        let bytes = &bytes[..wide.len() * self.cache_type.size()];
                        cast(
                            simd,
                            self.cache_type,
                            DType::F32,
                            bytes,
                            bytemuck::cast_slice_mut(wide),
                        );
                        (&*wide, len)
                    },
                ),
            };
            let upcoming = match self.cached_keys(reads, &piece, stop) {
                [] if next < past.len() => later,
                own => own,
            };
            running.take(Keys { positions: next..stop, keys, values, upcoming });
            next = stop;
        }
        running.store(out);
        Ok(())
    }
}

/// From the partial results in slot 0, it gives `[rows, tokens, heads, width]`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct MergeParts {
    pub(crate) heads: Heads,
    pub(crate) sinks: Option<usize>,
}

impl MergeParts {
    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let (simd, heads @ Heads { groups, each, tokens, width, .. }) =
            (scheduler.simd, self.heads);
        let (partial, count): (&[f32], _) = (bytemuck::cast_slice(reads[0]), heads.parts());
        let (work, result) = (partial.len() / 2, bytemuck::cast_slice_mut::<_, f32>(result));
        scheduler.run_chunks(result, heads.rows * tokens, work, |own, result, _| {
            let places = own.flat_map(|token| (0..groups * each).map(move |head| (token, head)));
            for ((token, head), out) in places.zip(result.chunks_exact_mut(width)) {
                let (group, query) =
                    (token / tokens * groups + head / each, token % tokens * each + head % each);
                let first =
                    (group * heads.panels() + query / heads.panel) * count * heads.piece_floats()
                        + query % heads.panel * (width + TAIL);
                let part =
                    |part: usize| &partial[first + part * heads.piece_floats()..][..width + TAIL];
                let sink = self.sinks.map(|slot| bytemuck::cast_slice::<_, f32>(reads[slot])[head]);
                let most =
                    (0..count).map(|at| part(at)[width]).chain(sink).fold(f32::MIN, f32::max);
                let (mut weights, mut total) =
                    ([0.0; MOST_PARTS], sink.map_or(0.0, |sink| (sink - most).exp()));
                for (at, weight) in weights[..count].iter_mut().enumerate() {
                    *weight = (part(at)[width] - most).exp();
                    total += *weight * part(at)[width + 1];
                }
                let share = if total == 0.0 { 0.0 } else { total.recip() };
                simd.run_loops(
                    #[inline(always)]
                    || {
                        out.fill(0.0);
                        for (at, weight) in weights[..count].iter().enumerate() {
                            out.iter_mut()
                                .zip(part(at))
                                .for_each(|(out, x)| *out += x * (weight * share));
                        }
                    },
                );
            }
        });
    }
}
