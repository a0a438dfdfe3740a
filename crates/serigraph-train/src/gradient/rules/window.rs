//! Rules for convolution and pooling.

use serigraph_graph::reference::identity;
use serigraph_graph::{BinaryOp, Builder, Op, Padding, ReduceOp, SliceAxis, Value, Window};

use super::movement::{reversed, unpad, unslice};
use super::{Built, Rule, except, only, shape_of};

/// The window that slides over the `outputs` results of `window` and meets, for each of its `len`
/// inputs, those that read it, last tap first. Padding cannot be negative, so it may make more
/// positions than the slice that comes with it.
fn mirrored(window: Window, len: usize, outputs: usize) -> (Window, SliceAxis) {
    let Window { size, stride, dilation, padding } = window;
    let (reach, spacing) = ((size - 1) * dilation, padding.between + 1);
    let extra = padding.before.saturating_sub(reach).div_ceil(spacing);
    let padding = Padding {
        before: reach + extra * spacing - padding.before,
        between: stride - 1,
        after: (padding.before + (len - 1) * spacing).saturating_sub((outputs - 1) * stride),
    };
    (Window { size, stride: spacing, dilation, padding }, SliceAxis::range(extra, len))
}

fn all_mirrored(windows: &[Window], x: &[usize], y: &[usize]) -> (Vec<Window>, Vec<SliceAxis>) {
    windows.iter().zip(x.iter().zip(y)).map(|(&window, (&x, &y))| mirrored(window, x, y)).unzip()
}

fn whole(shape: &[usize]) -> Vec<SliceAxis> {
    shape.iter().map(|&len| SliceAxis::range(0, len)).collect()
}

/// For each element of `x`, the sum of `results` over the windows that hold it.
pub(super) fn unsum(b: &mut Builder, x: Value, windows: &[Window], results: Value) -> Built {
    let (windows, slices) = all_mirrored(windows, b.graph().shape(x), b.graph().shape(results));
    let sums = b.push(Op::WindowReduce { op: ReduceOp::Sum, windows }, &[results])?;
    b.push(Op::Slice(slices), &[sums])
}

/// Views the two leading axes of `x` as the three of `split`, puts those in `order`, and joins
/// them again as `joined`.
fn regroup(
    b: &mut Builder,
    x: Value,
    split: [usize; 3],
    order: [usize; 3],
    joined: [usize; 2],
) -> Built {
    let spatial = shape_of(b, x).split_off(2);
    let x = b.reshape(x, &[&split[..], &spatial].concat())?;
    let x = b.push(Op::Transpose(order.into_iter().chain(3..3 + spatial.len()).collect()), &[x])?;
    b.reshape(x, &[&joined[..], &spatial].concat())
}

fn swap_leading(b: &mut Builder, x: Value) -> Built {
    let rank = b.graph().info(x).rank();
    b.push(Op::Transpose([1, 0].into_iter().chain(2..rank).collect()), &[x])
}

impl Rule<'_> {
    pub(super) fn conv_input(&self, b: &mut Builder, windows: &[Window], groups: usize) -> Built {
        let [x, w, y] = [self.x[0], self.x[1], self.y].map(|value| shape_of(b, value));
        let each = w[0] / groups;
        let filters = match groups {
            1 => swap_leading(b, self.x[1])?,
            _ => regroup(b, self.x[1], [groups, each, w[1]], [0, 2, 1], [x[1], each])?,
        };
        let flips = w[2..].iter().map(|&len| reversed(len));
        let flips = whole(&[x[1], each]).into_iter().chain(flips).collect();
        let filters = b.push(Op::Slice(flips), &[filters])?;
        let (windows, slices) = all_mirrored(windows, &x[2..], &y[2..]);
        let sums = b.push(Op::Conv { windows, groups }, &[self.dy, filters])?;
        b.push(Op::Slice([whole(&x[..2]), slices].concat()), &[sums])
    }

    /// A convolution of the input with the gradient, in which rows and channels change places.
    pub(super) fn conv_filters(&self, b: &mut Builder, windows: &[Window], groups: usize) -> Built {
        let [x, w, y] = [self.x[0], self.x[1], self.y].map(|value| shape_of(b, value));
        let images = match groups {
            1 => swap_leading(b, self.x[0])?,
            _ => regroup(b, self.x[0], [x[0], groups, w[1]], [2, 1, 0], [w[1], groups * x[0]])?,
        };
        let filters = swap_leading(b, self.dy)?;
        let exchanged = |(axis, window): (usize, &Window)| {
            let Window { size, stride, dilation, mut padding } = *window;
            let (len, outputs) = (x[axis + 2], y[axis + 2]);
            // Padding that no window reached would make more taps than the filters have.
            let last_read = (outputs - 1) * stride + (size - 1) * dilation;
            padding.after =
                last_read.saturating_sub(padding.before + (len - 1) * (padding.between + 1));
            Window { size: outputs, stride: dilation, dilation: stride, padding }
        };
        let windows = windows.iter().enumerate().map(exchanged).collect();
        let sums = b.push(Op::Conv { windows, groups }, &[images, filters])?;
        let sums = swap_leading(b, sums)?;
        b.push(Op::Slice(whole(&w)), &[sums])
    }

    /// Only the first extreme of a window gets its gradient. Pooling one axis at a time, from the
    /// last, finds the same one with far fewer taps.
    pub(super) fn window_extreme(&self, b: &mut Builder, op: ReduceOp, all: &[Window]) -> Built {
        let (mut x, mut pools) = (self.x[0], Vec::new());
        for axis in (0..all.len()).rev().filter(|&axis| all[axis] != Window::of_size(1)) {
            let mut windows = vec![Window::of_size(1); all.len()];
            windows[axis] = all[axis];
            let best = b.push(Op::WindowReduce { op, windows }, &[x])?;
            pools.push((axis, std::mem::replace(&mut x, best), best));
        }
        pools.into_iter().rev().try_fold(self.dy, |dy, (axis, x, best)| {
            first_extreme(b, op, (axis, all[axis]), [x, best, dy])
        })
    }
}

fn first_extreme(
    b: &mut Builder,
    op: ReduceOp,
    (axis, window): (usize, Window),
    [x, best, dy]: [Value; 3],
) -> Built {
    let (info, mut taps) = (b.graph().info(x).clone(), whole(b.graph().shape(best)));
    let mut paddings = vec![Padding::default(); info.rank()];
    paddings[axis] = window.padding;
    let worst = b.scalar(info.dtype(), identity(op, info.dtype()))?;
    let padded = b.push(Op::Pad(paddings.clone()), &[x, worst])?;
    taps[axis].step = window.stride as isize;
    let (mut unclaimed, mut sum) = (dy, None);
    for tap in 0..window.size {
        taps[axis].start = tap * window.dilation;
        let mut claimed = unclaimed;
        if tap + 1 < window.size {
            let read = b.push(Op::Slice(taps.clone()), &[padded])?;
            let wins = b.binary(BinaryOp::Equal, read, best)?;
            (claimed, unclaimed) = (only(b, wins, unclaimed)?, except(b, wins, unclaimed)?);
        }
        let spread = unslice(b, claimed, &taps, &shape_of(b, padded))?;
        sum = Some(sum.map_or(Ok(spread), |sum| b.binary(BinaryOp::Add, sum, spread))?);
    }
    unpad(b, sum.unwrap_or(dy), &paddings, info.shape())
}
