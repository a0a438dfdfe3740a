//! Rules for convolution and pooling.

use serigraph_graph::{Builder, Op, Padding, ReduceOp, SliceAxis, UnaryOp, Value, Window};

use super::movement::reversed;
use super::{Built, Rule, shape_of};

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

/// Makes no slice of the whole, which would part a convolution from the work that follows it.
fn crop(b: &mut Builder, x: Value, axes: Vec<SliceAxis>) -> Built {
    if axes == whole(b.graph().shape(x)) { Ok(x) } else { b.push(Op::Slice(axes), &[x]) }
}

/// For each element of `x`, the sum of `results` over the windows that hold it.
pub(super) fn unsum(b: &mut Builder, x: Value, windows: &[Window], results: Value) -> Built {
    let (windows, slices) = all_mirrored(windows, b.graph().shape(x), b.graph().shape(results));
    let sums = b.push(Op::WindowReduce { op: ReduceOp::Sum, windows }, &[results])?;
    crop(b, sums, slices)
}

/// Views the two leading axes of `x` as the three of `split`, and puts those in `order`.
fn regroup(b: &mut Builder, x: Value, split: [usize; 3], order: [usize; 3]) -> Built {
    let spatial = shape_of(b, x).split_off(2);
    let x = b.reshape(x, &[&split[..], &spatial].concat())?;
    b.push(Op::Transpose(order.into_iter().chain(3..3 + spatial.len()).collect()), &[x])
}

fn swap_leading(b: &mut Builder, x: Value) -> Built {
    let rank = b.graph().info(x).rank();
    b.push(Op::Transpose([1, 0].into_iter().chain(2..rank).collect()), &[x])
}

/// The filters that lead back from a convolution's result to its input. Twice gives them back.
fn transposed(b: &mut Builder, filters: Value, groups: usize) -> Built {
    let w = shape_of(b, filters);
    let leading = [groups * w[1], w[0] / groups];
    let filters = match groups {
        1 => swap_leading(b, filters)?,
        _ => regroup(b, filters, [groups, leading[1], w[1]], [0, 2, 1])?,
    };
    let filters = b.reshape(filters, &[&leading, &w[2..]].concat())?;
    let flips = whole(&leading).into_iter().chain(w[2..].iter().map(|&len| reversed(len)));
    b.push(Op::Slice(flips.collect()), &[filters])
}

impl Rule<'_> {
    pub(super) fn conv_input(&self, b: &mut Builder, windows: &[Window], groups: usize) -> Built {
        let [x, y] = [self.x[0], self.y].map(|value| shape_of(b, value));
        let filters = transposed(b, self.x[1], groups)?;
        let (windows, slices) = all_mirrored(windows, &x[2..], &y[2..]);
        let sums = b.push(Op::Conv { windows, groups }, &[self.dy, filters])?;
        crop(b, sums, [whole(&x[..2]), slices].concat())
    }

    pub(super) fn conv_filters(&self, b: &mut Builder, windows: &[Window], groups: usize) -> Built {
        let [x, y] = [self.x[0], self.y].map(|value| shape_of(b, value));
        let (back, slices) = all_mirrored(windows, &x[2..], &y[2..]);
        let has_gaps = |windows: &[Window]| windows.iter().any(|w| w.padding.between > 0);
        // Much padding at either end gives the way back more positions than the input has.
        let fits = |(axis, Window { padding, .. }): (usize, &Window)| {
            let end =
                x[axis + 2].saturating_mul(padding.between + 1).saturating_add(padding.before);
            slices[axis].start == 0 && y[axis + 2] <= end
        };
        if has_gaps(windows) && !has_gaps(&back) && windows.iter().enumerate().all(fits) {
            // The way back through a transposed convolution has the same filters, and no gaps.
            let sums =
                b.push(Op::FilterGradient { windows: back, groups }, &[self.dy, self.x[0]])?;
            return transposed(b, sums, groups);
        }
        b.push(Op::FilterGradient { windows: windows.to_vec(), groups }, &[self.x[0], self.dy])
    }

    /// Only the first extreme of a window gets its gradient.
    pub(super) fn window_extreme(&self, b: &mut Builder, op: ReduceOp, all: &[Window]) -> Built {
        let x = if op == ReduceOp::Min { b.unary(UnaryOp::Neg, self.x[0])? } else { self.x[0] };
        b.push(Op::MaxPoolGradient { windows: all.to_vec() }, &[x, self.dy])
    }
}
