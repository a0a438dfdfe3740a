//! Finds where the taps of each window lie, so that tiles can read the input in place.

use std::ops::Range;

use serigraph_graph::Window;

use crate::kernels::matmul::tile::TILE_ROWS;
use crate::kernels::{Sliding, SlidingAxis};

/// The place of a tap in the padding. Places are added with saturation, so it stays there.
pub(super) const OUTSIDE: usize = usize::MAX;

impl SlidingAxis {
    /// The distance from the start of the axis to a tap. Strides are never negative here.
    #[inline]
    pub(super) fn place(&self, output: usize, tap: usize) -> usize {
        let source = self.window.source(output, tap, self.input.len);
        source.map_or(OUTSIDE, |at| at * self.input.stride as usize)
    }

    /// The outputs whose windows are clear of the outer padding.
    pub(super) fn windows_inside(&self) -> Range<usize> {
        let Window { size, stride, dilation, padding } = self.window;
        let starts = (padding.before + self.input.len).saturating_sub((size - 1) * dilation);
        padding.before.div_ceil(stride)..starts.div_ceil(stride)
    }
}

impl Sliding {
    /// Where the rows of the windows of a line start, were they at the start of that line.
    #[inline]
    pub(super) fn line_starts(&self, mut line: usize, starts: &mut [usize]) {
        starts[0] = self.start;
        self.axes.iter().rev().skip(1).fold(1, |len, axis| {
            let output = line % axis.outputs;
            line /= axis.outputs;
            spread(starts, len, axis.window.size, |tap| axis.place(output, tap))
        });
    }

    /// The taps of so many `channels` that follow one another, in a window clear of the padding.
    pub(super) fn joined_taps(&self, channels: usize) -> usize {
        let SlidingAxis { window, input, .. } = self.axes[self.axes.len() - 1];
        let step = window.dilation.saturating_mul(input.stride as usize);
        if step == channels { window.size } else { 1 }
    }

    /// The lines along the last axis that a window has.
    pub(crate) fn window_lines(&self) -> usize {
        self.taps() / self.axes[self.axes.len() - 1].window.size
    }
}

/// Turns the places of the first `len` taps into those of `size` times as many, along a new
/// outermost axis.
#[inline]
fn spread(places: &mut [usize], len: usize, size: usize, place: impl Fn(usize) -> usize) -> usize {
    for tap in (0..size).rev() {
        let distance = place(tap);
        for inner in 0..len {
            places[tap * len + inner] = places[inner].saturating_add(distance);
        }
    }
    len * size
}

/// Cuts a block's rows into tiles. One of one or two rows would wait for its loads, so the tile
/// before it gives up some.
#[inline(always)]
pub(super) fn tiles(rows: usize) -> impl Iterator<Item = Range<usize>> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let (start, left) = (end, rows - end);
        end +=
            if (1..=2).contains(&left.wrapping_sub(TILE_ROWS)) { 4 } else { left.min(TILE_ROWS) };
        (left > 0).then_some(start..end)
    })
}

/// The windows of one tile. A tap of a row is at its corner plus its entry in `places`.
#[derive(Clone, Copy)]
pub(super) struct Windows<'a, const ROWS: usize> {
    corners: [usize; ROWS],
    places: &'a [usize],
    /// The entries from one row to the next: none if the windows are all clear of the padding.
    row_step: usize,
}

impl<const ROWS: usize> Windows<'_, ROWS> {
    #[inline(always)]
    pub(super) fn are_inside(&self) -> bool {
        self.row_step == 0
    }

    /// If they are inside: where each starts in `values`, and the greatest distance from there at
    /// which all have `len` floats.
    #[inline(always)]
    pub(super) fn corners_in(
        &self,
        values: &[f32],
        len: usize,
    ) -> (Option<[*const f32; ROWS]>, usize) {
        let last = self.corners.iter().fold(0, |last, &corner| corner.max(last));
        match values.len().checked_sub(last + len).filter(|_| self.are_inside()) {
            Some(room) => {
                (Some(self.corners.map(|corner| values.as_ptr().wrapping_add(corner))), room)
            }
            None => (None, 0),
        }
    }

    /// From the start of a window that is inside to one of its taps.
    #[inline(always)]
    pub(super) fn distance(&self, tap: usize) -> usize {
        self.places[tap]
    }

    #[inline(always)]
    pub(super) fn place(&self, row: usize, tap: usize) -> usize {
        self.corners[row].wrapping_add(self.places[row * self.row_step + tap])
    }
}

/// The places of the taps of some consecutive windows.
pub(super) struct TapOffsets<'a> {
    /// The distance from a window's first tap to each, where none is in the padding.
    distances: &'a [usize],
    /// The first tap of each window, or [`OUTSIDE`] in the tiles that touch the padding.
    corners: &'a [usize],
    /// Every tap of every window, in the tiles that touch the padding.
    listed: &'a [usize],
    /// In place of those, for evenly spaced windows of one tap: the first, and the step to each next.
    pub(super) even: Option<[usize; 2]>,
}

impl<'a> TapOffsets<'a> {
    /// The scratch that `windows` windows take, in whole cache lines.
    pub(super) fn floats(sliding: &Sliding, windows: usize) -> usize {
        let entries = sliding.taps().saturating_mul(windows + 2).saturating_add(windows);
        entries.div_ceil(8).saturating_mul(16)
    }

    pub(super) fn new(sliding: &Sliding, positions: Range<usize>, scratch: &'a mut [f32]) -> Self {
        let last = sliding.axes.last().expect("the batch is an axis");
        if sliding.axes.len() == 1 && last.window == Window::of_size(1) {
            let step = last.input.stride as usize;
            let even = Some([sliding.start + positions.start * step, step]);
            return Self { distances: &[0], corners: &[], listed: &[], even };
        }
        let (taps, size) = (sliding.taps(), last.window.size);
        let (distances, rest) = bytemuck::cast_slice_mut(scratch).split_at_mut(taps);
        let (starts, rest) = rest.split_at_mut(taps / size);
        let (corners, listed) = rest.split_at_mut(positions.len());

        distances[0] = 0;
        sliding.axes.iter().rev().fold(1, |len, SlidingAxis { window, input, .. }| {
            let step = window.dilation.saturating_mul(input.stride as usize);
            spread(distances, len, window.size, |tap| tap.saturating_mul(step))
        });
        let has_gaps = sliding.axes.iter().any(|axis| axis.window.padding.between > 0);
        let (inside, mut unset) = (last.windows_inside(), &mut *corners);
        for (line, outputs) in sliding.lines(positions.clone()) {
            sliding.line_starts(line, starts);
            let corners =
                unset.split_off_mut(..outputs.len()).expect("the lines make up the block");
            corners.fill(OUTSIDE);
            let inside = inside.start.max(outputs.start)..inside.end.min(outputs.end);
            if has_gaps || inside.is_empty() || starts.contains(&OUTSIDE) {
                continue;
            }
            let mut corner = starts[0] + last.place(inside.start, 0);
            for place in &mut corners[inside.start - outputs.start..][..inside.len()] {
                *place = corner;
                corner = corner
                    .wrapping_add(last.window.stride.wrapping_mul(last.input.stride as usize));
            }
        }

        let mut known_line = None;
        for tile in tiles(corners.len()) {
            let corners = &mut corners[tile.clone()];
            if !corners.contains(&OUTSIDE) {
                continue;
            }
            corners.fill(OUTSIDE);
            let (first, mut at) = (positions.start + tile.start, tile.start * taps);
            for (line, outputs) in sliding.lines(first..first + corners.len()) {
                if known_line.replace(line) != Some(line) {
                    sliding.line_starts(line, starts);
                }
                let own = &mut listed[at..][..outputs.len() * taps];
                at += own.len();
                for (output, places) in outputs.zip(own.chunks_exact_mut(taps)) {
                    for tap in 0..size {
                        let (distance, mut entry) = (last.place(output, tap), tap);
                        for start in &*starts {
                            places[entry] = start.saturating_add(distance);
                            entry += size;
                        }
                    }
                }
            }
        }
        Self { distances, corners, listed, even: None }
    }

    /// The windows from `first` on, which must lie in one of the [`tiles`].
    #[inline(always)]
    pub(super) fn tile<const ROWS: usize>(&self, first: usize) -> Windows<'a, ROWS> {
        let corners: [usize; ROWS] = match self.even {
            Some([start, step]) => std::array::from_fn(|row| start + (first + row) * step),
            None => *self.corners[first..].first_chunk().expect("so many windows"),
        };
        if corners[0] != OUTSIDE {
            return Windows { corners, places: self.distances, row_step: 0 };
        }
        let taps = self.distances.len();
        Windows { corners: [0; ROWS], places: &self.listed[first * taps..], row_step: taps }
    }
}

/// The input from some channel on, and what stands for it in the padding.
#[derive(Clone, Copy)]
pub(super) struct Input<'a> {
    pub(super) values: &'a [f32],
    pub(super) zeros: &'a [f32],
}

impl Input<'_> {
    /// The start of the `len` floats at `place`, or of as many zeros if they are not in the input.
    #[inline(always)]
    pub(super) fn at(&self, place: usize, len: usize) -> *const f32 {
        assert!(len <= self.values.len() && len <= self.zeros.len());
        let inside = place <= self.values.len() - len;
        if inside { self.values.as_ptr().wrapping_add(place) } else { self.zeros.as_ptr() }
    }
}
