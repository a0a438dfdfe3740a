//! Transposed convolutions.

use serigraph_graph::{Op, Padding, SliceAxis, Value, Window, index};

use super::windows::{add_bias, auto_pad, groups, kernel_of, reach, setting, spatial};
use super::{Results, one};
use crate::error::{Refusal, refuse};
use crate::node::Node;

/// A convolution over the input spread out by the strides, with the filters reversed and their
/// inputs and outputs swapped.
pub(super) fn conv_transpose(n: &mut Node<'_, '_>) -> Results {
    let [x, w] = n.inputs()?;
    let (lens, kernel, groups) = (spatial(n, x)?, kernel_of(n, w, x)?, groups(n)?);
    let rank = lens.len();
    let (strides, dilations) = (setting(n, "strides", rank, 1)?, setting(n, "dilations", rank, 1)?);
    let (pads, extra) = (setting(n, "pads", 2 * rank, 0)?, setting(n, "output_padding", rank, 0)?);
    // Some exporters put the batch and channel sizes first.
    let asked = n.ints("output_shape").map(|shape| &shape[shape.len().saturating_sub(rank)..]);
    if asked.is_some_and(|asked| asked.len() != rank) || lens.contains(&0) {
        refuse!("its input and its `output_shape` need {rank} spatial axes, none of them empty");
    }
    let mode = auto_pad(n)?;
    let (mut windows, mut kept, mut cuts) = (Vec::new(), Vec::new(), Vec::new());
    for axis in 0..rank {
        let window = Window { dilation: dilations[axis], ..Window::of_size(kernel[axis]) };
        let [len, stride, reach] = [lens[axis], strides[axis], reach(&window)].map(|x| x as i128);
        let full = (len - 1) * stride + reach + extra[axis] as i128;
        let wanted = asked.map(|asked| i128::from(asked[axis]));
        let (cut, size) = match wanted.or(mode.starts_with("SAME").then_some(len * stride)) {
            Some(size) => (((full - size).max(0) + i128::from(mode != "SAME_UPPER")) / 2, size),
            None if mode == "VALID" => (0, full),
            None => (pads[axis] as i128, full - (pads[axis] + pads[rank + axis]) as i128),
        };
        if size < 1 {
            refuse!("its padding leaves no output; give a larger input");
        }
        let (before, after) = (reach - 1 - cut, cut + size - (len - 1) * stride - 1);
        let count = |x: i128| x.clamp(0, usize::MAX as i128) as usize;
        let padding =
            Padding { before: count(before), between: strides[axis] - 1, after: count(after) };
        windows.push(Window { padding, ..window });
        kept.push((count(-before), count(size)));
        cuts.push((count(cut), count(size)));
    }
    let has_phases = strides.iter().any(|&stride| stride > 1)
        && (0..rank).all(|axis| dilations[axis] == 1 && kernel[axis] >= strides[axis]);
    let divides = kernel.iter().zip(&strides).all(|(len, &stride)| len.is_multiple_of(stride));
    let phases = strides.iter().fold(1usize, |phases, &stride| phases.saturating_mul(stride));
    // An image with many channels is better made in place, without the final shuffle.
    let pays = rank == 1 || n.len(w, 1) < FEW_FILTERS || kernel == strides;
    let is_depthwise = groups > 1 && n.shape(w)[..2] == [groups, 1];
    if has_phases && (groups == 1 && divides && pays || is_depthwise && phases <= MOST_APART) {
        return one(Phases { strides: &strides, cuts: &cuts, groups }.convolve(n, x, w));
    }
    let w = n.split_axis(w, 0, groups)?;
    let w = n.move_axis(w, 2, 1)?;
    let mut w = n.merge_axes(w, 0)?;
    for (axis, &len) in (2..).zip(&kernel) {
        w = n.slice_axis(w, axis, SliceAxis { start: len.saturating_sub(1), step: -1, len })?;
    }
    let mut y = n.push(Op::Conv { windows, groups }, &[x, w])?;
    for (axis, (start, len)) in (2..).zip(kept) {
        y = n.part(y, axis, start, len)?;
    }
    one(add_bias(n, y, n.optional(2)))
}

/// With fewer filters, a transposed convolution would leave much of each vector idle.
const FEW_FILTERS: usize = 64;

/// The most phases that get a depthwise convolution each.
const MOST_APART: usize = 16;

/// A transposed convolution without its zeros. Each phase of the strides gets filters of its own in
/// a plain convolution, and the results are interleaved.
#[derive(Clone, Copy)]
struct Phases<'a> {
    strides: &'a [usize],
    /// The start and the size of what is kept on each axis.
    cuts: &'a [(usize, usize)],
    groups: usize,
}

impl Phases<'_> {
    /// The plain convolution with `w`, of which every `step`th tap from `firsts` on is taken.
    fn plain(
        self,
        n: &mut Node<'_, '_>,
        x: Value,
        w: Value,
        firsts: &[usize],
        steps: &[usize],
    ) -> Result<Value, Refusal> {
        let (mut axes, mut windows) = (
            Vec::from_iter(n.shape(w).into_iter().map(|len| SliceAxis::range(0, len))),
            Vec::new(),
        );
        for (axis, taps) in axes[2..].iter_mut().enumerate() {
            let (len, step, (start, size)) =
                ((taps.len - firsts[axis]).div_ceil(steps[axis]), steps[axis], self.cuts[axis]);
            *taps =
                SliceAxis { start: firsts[axis] + (len - 1) * step, step: -(step as isize), len };
            let after = start
                .saturating_add(size)
                .div_ceil(self.strides[axis])
                .saturating_sub(n.len(x, 2 + axis));
            windows.push(Window {
                padding: Padding { before: len - 1, between: 0, after },
                ..Window::of_size(len)
            });
        }
        let w = n.push(Op::Slice(axes), &[w])?;
        Ok(n.push(Op::Conv { windows, groups: self.groups }, &[x, w])?)
    }

    /// The results of one phase after another, along the channels.
    fn stacked(self, n: &mut Node<'_, '_>, x: Value, w: Value) -> Result<Value, Refusal> {
        let (shape, strides, rank) = (n.shape(w), self.strides, self.strides.len());
        let phases = strides.iter().product::<usize>();
        if self.groups > 1 {
            let steps = index::strides(strides);
            let firsts = |phase: usize| {
                Vec::from_iter((0..rank).map(|axis| phase / steps[axis] % strides[axis]))
            };
            let each = (0..phases).map(|phase| self.plain(n, x, w, &firsts(phase), strides));
            let each = each.collect::<Result<Vec<_>, _>>()?;
            return n.join(&each, 1);
        }
        let taps = Vec::from_iter(shape[2..].iter().zip(strides).map(|(len, stride)| len / stride));
        let pairs = taps.iter().zip(strides).flat_map(|(&taps, &stride)| [taps, stride]);
        let w = n.reshape(w, &Vec::from_iter(shape[..2].iter().copied().chain(pairs)))?;
        let [tap_axes, phase_axes] = [2, 3].map(|first| (first..).step_by(2).take(rank));
        let w = n.permute(w, &Vec::from_iter(phase_axes.chain([1, 0]).chain(tap_axes)))?;
        let w = n.reshape(w, &[&[phases * shape[1], shape[0]], &taps[..]].concat())?;
        self.plain(n, x, w, &vec![0; rank], &vec![1; rank])
    }

    fn convolve(self, n: &mut Node<'_, '_>, x: Value, w: Value) -> Result<Value, Refusal> {
        let (strides, rank, filters) =
            (self.strides, self.strides.len(), n.len(w, 1) * self.groups);
        let mut y = self.stacked(n, x, w)?;
        if let Some(bias) = n.optional(2) {
            let bias = n.reshape(bias, &[filters])?;
            let bias = n.join(&vec![bias; strides.iter().product()], 0)?;
            y = add_bias(n, y, Some(bias))?;
        }
        let lens = n.shape(y);
        let y = n.reshape(y, &[&lens[..1], strides, &[filters], &lens[2..]].concat())?;
        let interleaved = (0..rank).flat_map(|axis| [rank + 2 + axis, 1 + axis]);
        let y = n.permute(y, &Vec::from_iter([0, rank + 1].into_iter().chain(interleaved)))?;
        let sizes = lens[2..].iter().zip(strides).map(|(len, stride)| len * stride);
        let mut y = n.reshape(y, &Vec::from_iter([lens[0], filters].into_iter().chain(sizes)))?;
        for (axis, &(start, size)) in (2..).zip(self.cuts) {
            y = n.part(y, axis, start, size)?;
        }
        Ok(y)
    }
}
