//! A softmax and its mix of values, brought up to date by one block of keys after another.
//!
//! Neither keys nor values are packed. A few queries each take dot products along a key. Many lie
//! side by side in the lanes, and the keys and values are the left matrices of their tiles.

#![allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use std::ops::Range;

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};
use serigraph_graph::Attending;

use crate::kernels::Simd;
use crate::kernels::elementwise::curves::{exp_of_negative, tanh};
use crate::kernels::elementwise::lines::greatest;
use crate::kernels::matmul::tile::{TILE_ROWS, Tile, Transposed};
use crate::kernels::scheduler::carve;
use crate::kernels::simd::{load_or, prefetch};

/// The most keys of a block.
pub(super) const KEYS: usize = 48;

/// What follows a query's mix of values: its greatest score, and the sum of its powers.
pub(super) const TAIL: usize = 2;

pub(super) struct Query<'a> {
    pub(super) floats: &'a [f32],
    /// The positions of the keys that it sees.
    pub(super) seen: Range<usize>,
    /// For each position up to its last, or empty.
    pub(super) bias: &'a [f32],
}

/// Rows of keys and of values, each with their stride.
pub(super) struct Keys<'a> {
    pub(super) positions: Range<usize>,
    pub(super) keys: (&'a [f32], usize),
    pub(super) values: (&'a [f32], usize),
    /// The bytes of the keys that will be taken next, which are only prefetched.
    pub(super) upcoming: &'a [u8],
}

pub(super) struct Running<'a> {
    simd: Simd,
    cap: f32,
    queries: &'a [Query<'a>],
    width: usize,
    /// The queries in whole vectors, if they lie side by side. Each matrix below then has a column for
    /// each query, and else a row.
    across: Option<usize>,
    scaled: &'a mut [f32],
    scores: &'a mut [f32],
    mixed: &'a mut [f32],
    maxima: &'a mut [f32],
    sums: &'a mut [f32],
}

impl<'a> Running<'a> {
    fn parts(simd: Simd, queries: usize, depth: usize, width: usize) -> [usize; 5] {
        [simd.padded(depth), KEYS, simd.padded(width), 1, 1].map(|len| len * simd.padded(queries))
    }

    pub(super) fn floats(simd: Simd, queries: usize, depth: usize, width: usize) -> usize {
        Self::parts(simd, queries, depth, width).iter().sum()
    }

    /// It takes a tile's columns of `queries` at most.
    pub(super) fn new(
        simd: Simd,
        how: Attending,
        queries: &'a [Query<'a>],
        width: usize,
        scratch: &'a mut [f32],
    ) -> Self {
        let (count, depth) = (queries.len(), queries[0].floats.len());
        let across = (count > simd.lanes() / 2 + 1).then(|| simd.padded(count));
        let [scaled, scores, mixed, maxima, sums] =
            carve(scratch, Self::parts(simd, count, depth, width));
        let held = across.unwrap_or(count);
        let (scaled, mixed) =
            (&mut scaled[..held * simd.padded(depth)], &mut mixed[..held * simd.padded(width)]);
        [&mut *scaled, mixed, sums].into_iter().for_each(|floats| floats.fill(0.0));
        maxima.fill(f32::MIN);
        let scale = how.scale.0 as f32;
        for (number, query) in queries.iter().enumerate() {
            let floats = query.floats.iter().map(|x| x * scale);
            match across {
                Some(across) => scaled[number..]
                    .iter_mut()
                    .step_by(across)
                    .zip(floats)
                    .for_each(|(out, x)| *out = x),
                None => scaled[number * simd.padded(depth)..]
                    .iter_mut()
                    .zip(floats)
                    .for_each(|(out, x)| *out = x),
            }
        }
        Self {
            simd,
            cap: how.cap.0 as f32,
            queries,
            width,
            across,
            scaled,
            scores,
            mixed,
            maxima,
            sums,
        }
    }

    /// Writes each query's mix and its [`TAIL`].
    pub(super) fn store(&self, out: &mut [f32]) {
        let (width, padded) = (self.width, self.simd.padded(self.width));
        for (number, out) in out.chunks_exact_mut(width + TAIL).take(self.queries.len()).enumerate()
        {
            match self.across {
                Some(across) => {
                    (0..width).for_each(|at| out[at] = self.mixed[at * across + number])
                }
                None => out[..width].copy_from_slice(&self.mixed[number * padded..][..width]),
            }
            out[width..].copy_from_slice(&[self.maxima[number], self.sums[number]]);
        }
    }

    pub(super) fn take(&mut self, block: Keys<'_>) {
        let (simd, count) = (self.simd, block.positions.len());
        let Some(columns) = self.across else { return simd.run(Along(self, block)) };
        let ((keys, key_stride), (values, value_stride)) = (block.keys, block.values);
        for first in (0..count).step_by(TILE_ROWS) {
            let later = values.get(first * value_stride..).unwrap_or_default();
            simd.run(Tile {
                rows: TILE_ROWS.min(count - first),
                columns,
                depth: self.queries[0].floats.len(),
                a: &keys[first * key_stride..],
                a_stride: key_stride,
                b: self.scaled,
                c: &mut self.scores[first * columns..],
                c_stride: columns,
                accumulate: false,
                upcoming: &later[..later.len().min(TILE_ROWS * value_stride)],
            });
        }
        simd.run(Across(self, &block.positions, columns));
        for first in (0..self.width).step_by(TILE_ROWS) {
            simd.run(Transposed(Tile {
                rows: TILE_ROWS.min(self.width - first),
                columns,
                depth: count,
                a: &values[first..],
                a_stride: value_stride,
                b: self.scores,
                c: &mut self.mixed[first * columns..],
                c_stride: columns,
                accumulate: true,
                upcoming: &[],
            }));
        }
    }

    /// Caps the first `len` scores, adds the biases, and hides what a query does not see. A score is
    /// `down` from that of the key before, and `along` from that of the query before.
    #[inline(always)]
    fn adjust<I: Isa>(
        &mut self,
        isa: I,
        keys: &Range<usize>,
        len: usize,
        [down, along]: [usize; 2],
    ) {
        let ops = isa.f32();
        if self.cap != 0.0 {
            for vector in self.scores[..len].chunks_exact_mut(ops.len()) {
                let [share] = tanh(isa, [ops.mul(ops.load(vector), ops.splat(self.cap.recip()))]);
                ops.store(ops.mul(share, ops.splat(self.cap)), vector);
            }
        }
        for (number, Query { seen, bias, .. }) in self.queries.iter().enumerate() {
            let [start, end] = [seen.start, seen.end].map(|at| at.clamp(keys.start, keys.end));
            let place = |key: usize| number * along + (key - keys.start) * down;
            for key in (keys.start..start).chain(end..keys.end) {
                self.scores[place(key)] = f32::NEG_INFINITY;
            }
            for (key, bias) in (start..end).zip(bias.get(start..).unwrap_or_default()) {
                self.scores[place(key)] += bias;
            }
        }
    }
}

/// Turns the scores of queries that lie side by side into powers.
struct Across<'r, 'a>(&'r mut Running<'a>, &'r Range<usize>, usize);

impl SimdOp for Across<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let (Self(state, keys, columns), ops) = (self, isa.f32());
        state.adjust(isa, keys, keys.len() * columns, [columns, 1]);
        // They go four at a time, and a block has whole fours.
        let scores = &mut state.scores[..keys.len().next_multiple_of(4) * columns];
        scores[keys.len() * columns..].fill(f32::NEG_INFINITY);
        for at in (0..columns).step_by(ops.len()) {
            let old = ops.load(&state.maxima[at..]);
            let mut most = old;
            for row in scores.chunks_exact(columns) {
                most = ops.max(most, ops.load(&row[at..]));
            }
            let [kept] = exp_of_negative(isa, [ops.sub(old, most)]);
            let mut sum = ops.zero();
            for rows in scores.chunks_exact_mut(4 * columns) {
                let mut shifted = [most; 4];
                for row in 0..4 {
                    shifted[row] = ops.sub(ops.load(&rows[row * columns + at..]), most);
                }
                let powers = exp_of_negative(isa, shifted);
                for row in 0..4 {
                    sum = ops.add(sum, powers[row]);
                    ops.store(powers[row], &mut rows[row * columns + at..]);
                }
            }
            ops.store(most, &mut state.maxima[at..]);
            ops.store(ops.mul_add(ops.load(&state.sums[at..]), kept, sum), &mut state.sums[at..]);
            for row in state.mixed.chunks_exact_mut(columns) {
                ops.store(ops.mul(ops.load(&row[at..]), kept), &mut row[at..]);
            }
        }
    }
}

/// All the work of a block, for a few queries.
struct Along<'r, 'a>(&'r mut Running<'a>, Keys<'r>);

/// The queries that share the loads of a key or a value.
const TOGETHER: usize = 3;

impl SimdOp for Along<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(mut self, isa: I) {
        let (ops, count) = (isa.f32(), self.0.queries.len());
        for first in (0..count).step_by(TOGETHER) {
            match count - first {
                1 => self.score::<I, 1>(isa, first),
                2 => self.score::<I, 2>(isa, first),
                _ => self.score::<I, TOGETHER>(isa, first),
            }
        }
        let (state, keys) = (&mut *self.0, &self.1.positions);
        state.adjust(isa, keys, count * KEYS, [1, KEYS]);
        let mixes = state.mixed.chunks_exact_mut(state.simd.padded(state.width));
        for (query, (scores, mixed)) in state.scores.chunks_exact_mut(KEYS).zip(mixes).enumerate() {
            scores[keys.len()..].fill(f32::NEG_INFINITY);
            let old = ops.splat(state.maxima[query]);
            let mut most = old;
            for vector in scores.chunks_exact(ops.len()) {
                most = ops.max(most, ops.load(vector));
            }
            state.maxima[query] = greatest::<I>(most);
            let (most, mut sum) = (ops.splat(state.maxima[query]), ops.zero());
            for vector in scores.chunks_exact_mut(ops.len()) {
                let [power] = exp_of_negative(isa, [ops.sub(ops.load(vector), most)]);
                sum = ops.add(sum, power);
                ops.store(power, vector);
            }
            let [kept] = exp_of_negative(isa, [ops.sub(old, most)]);
            state.sums[query] = state.sums[query] * greatest::<I>(kept) + ops.sum(sum);
            for vector in mixed.chunks_exact_mut(ops.len()) {
                ops.store(ops.mul(ops.load(vector), kept), vector);
            }
        }
        for first in (0..count).step_by(TOGETHER) {
            match count - first {
                1 => self.mix::<I, 1>(isa, first),
                2 => self.mix::<I, 2>(isa, first),
                _ => self.mix::<I, TOGETHER>(isa, first),
            }
        }
    }
}

/// Fetches `len` floats from `at` on.
#[inline(always)]
fn fetch(floats: &[f32], at: usize, len: usize) {
    for line in (0..len).step_by(16) {
        prefetch(floats.as_ptr().wrapping_add(at + line).cast());
    }
}

impl Along<'_, '_> {
    #[inline(always)]
    fn score<I: Isa, const N: usize>(&mut self, isa: I, first: usize) {
        let count = self.1.positions.len().min(KEYS);
        for number in (0..count - count % 2).step_by(2) {
            self.score_keys::<I, N, 2>(isa, first, number);
        }
        if count % 2 == 1 {
            self.score_keys::<I, N, 1>(isa, first, count - 1);
        }
    }

    #[inline(always)]
    fn score_keys<I: Isa, const N: usize, const K: usize>(
        &mut self,
        isa: I,
        first: usize,
        number: usize,
    ) {
        let (ops, Self(state, Keys { keys: (keys, stride), values, .. })) = (isa.f32(), self);
        let (lanes, depth) = (ops.len(), state.queries[0].floats.len());
        let (whole, padded) = (depth - depth % lanes, depth.next_multiple_of(lanes));
        let scaled = state.scaled[first * padded..][..N * padded].as_ptr();
        let keys = &keys[number * *stride..][..(K - 1) * *stride + depth];
        let (mut sums, mut loaded) = ([[ops.zero(); K]; N], [ops.zero(); K]);
        for key in 0..if first == 0 { K } else { 0 } {
            fetch(values.0, (number + key) * values.1, state.width);
        }
        macro_rules! add {
            ($at:expr) => {
                for query in 0..N {
                    // SAFETY: each of the queries is padded to whole vectors.
                    let own = unsafe { ops.load_ptr(scaled.add(query * padded + $at)) };
                    for key in 0..K {
                        sums[query][key] = ops.mul_add(own, loaded[key], sums[query][key]);
                    }
                }
            };
        }
        for at in (0..whole / lanes).map(|vector| vector * lanes) {
            for key in 0..K {
                // SAFETY: `keys` has `K` rows, and this vector ends within one.
                loaded[key] = unsafe { ops.load_ptr(keys.as_ptr().add(key * *stride + at)) };
            }
            add!(at);
        }
        if whole < depth {
            for key in 0..K {
                loaded[key] = load_or(isa, &keys[key * *stride..][whole..depth], 0.0);
            }
            add!(whole);
        }
        let scores = &mut state.scores[first * KEYS + number..][..(N - 1) * KEYS + K];
        for query in 0..N {
            for key in 0..K {
                scores[query * KEYS + key] = ops.sum(sums[query][key]);
            }
        }
    }

    #[inline(always)]
    fn mix<I: Isa, const N: usize>(&mut self, isa: I, first: usize) {
        let (lanes, width, mut at) = (isa.f32().len(), self.0.width, 0);
        while at + 4 * lanes <= width {
            self.mix_columns::<I, N, 4>(isa, first, at..at + 4 * lanes);
            at += 4 * lanes;
        }
        for at in (at..width).step_by(lanes) {
            self.mix_columns::<I, N, 1>(isa, first, at..width.min(at + lanes));
        }
    }

    #[inline(always)]
    fn mix_columns<I: Isa, const N: usize, const VECTORS: usize>(
        &mut self,
        isa: I,
        first: usize,
        columns: Range<usize>,
    ) {
        let (ops, Self(state, Keys { positions, values: (values, stride), upcoming, .. })) =
            (isa.f32(), self);
        let (lanes, padded) = (ops.len(), state.width.next_multiple_of(ops.len()));
        let powers = &state.scores[first * KEYS..][..N * KEYS];
        let (mixed, mut sums) =
            (&mut state.mixed[first * padded + columns.start..], [[ops.zero(); VECTORS]; N]);
        for query in 0..N {
            sums[query] = ops.load_many(&mixed[query * padded..]);
        }
        // The first queries fetch the next keys, a share with each key and each vector of columns.
        let each = upcoming.len().div_ceil(positions.len() * padded / lanes);
        let mut later =
            &upcoming[upcoming.len().min(columns.start / lanes * positions.len() * each)..];
        later = if first == 0 { later } else { &[] };
        for number in 0..positions.len().min(KEYS) {
            let value = &values[number * *stride..][columns.clone()];
            let value: [_; VECTORS] = match VECTORS {
                1 => [load_or(isa, value, 0.0); VECTORS],
                _ => ops.load_many(value),
            };
            let (own, rest) = later.split_at(later.len().min(VECTORS * each));
            own.iter().step_by(64).for_each(|line| prefetch(line));
            later = rest;
            for query in 0..N {
                let power = ops.splat(powers[query * KEYS + number]);
                for vector in 0..VECTORS {
                    sums[query][vector] = ops.mul_add(power, value[vector], sums[query][vector]);
                }
            }
        }
        for query in 0..N {
            for vector in 0..VECTORS {
                ops.store(sums[query][vector], &mut mixed[query * padded + vector * lanes..]);
            }
        }
    }
}
