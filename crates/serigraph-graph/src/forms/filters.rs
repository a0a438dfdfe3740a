//! The gradient of a convolution's filters: a convolution of its input by the gradient of its
//! result, in which rows and channels change places.

use super::{Built, zeros};
use crate::{Builder, Op, SliceAxis, Value, Window};

/// The start of each axis of `x`, up to `shape`.
fn crop(b: &mut Builder, x: Value, shape: &[usize]) -> Built {
    if b.graph().shape(x) == shape {
        return Ok(x);
    }
    b.push(Op::Slice(shape.iter().map(|&len| SliceAxis::range(0, len)).collect()), &[x])
}

/// Puts the first axes of `x` in `order`.
fn reorder(b: &mut Builder, x: Value, order: &[usize]) -> Built {
    let rank = b.info(x)?.rank();
    b.push(Op::Transpose(order.iter().copied().chain(order.len()..rank).collect()), &[x])
}

pub(super) fn gradient(
    b: &mut Builder,
    x: Value,
    dy: Value,
    windows: &[Window],
    groups: usize,
) -> Built {
    let [inputs, outputs] = [x, dy].map(|value| b.graph().shape(value).to_vec());
    let mut filters = vec![outputs[1], inputs[1] / groups];
    filters.extend(windows.iter().map(|window| window.size));
    if inputs.contains(&0) || outputs.contains(&0) {
        return zeros(b, x, &filters);
    }
    let (mut read, mut exchanged) = (inputs.clone(), Vec::new());
    for (axis, &Window { size, stride, dilation, mut padding }) in (2..).zip(windows) {
        // What no window reached would make more taps than the filters have.
        let last = (outputs[axis] - 1) * stride + (size - 1) * dilation;
        let (reached, spacing) = (last.saturating_sub(padding.before), padding.between + 1);
        read[axis] = inputs[axis].min(reached / spacing + 1);
        padding.after = reached - (read[axis] - 1) * spacing;
        exchanged.push(Window { size: outputs[axis], stride: dilation, dilation: stride, padding });
    }
    let x = crop(b, x, &read)?;
    let operands = if groups == 1 {
        [reorder(b, x, &[1, 0])?, reorder(b, dy, &[1, 0])?]
    } else {
        // The rows become one more axis of the window, since joining them to the groups is a copy.
        exchanged.insert(0, Window::of_size(inputs[0]));
        let x = b.reshape(x, &[&[inputs[0], groups, filters[1]], &read[2..]].concat())?;
        let dy = b.reshape(dy, &[&outputs[..2], &[1], &outputs[2..]].concat())?;
        [reorder(b, x, &[2, 1, 0])?, reorder(b, dy, &[1, 2, 0])?]
    };
    let sums = b.push(Op::Conv { windows: exchanged, groups }, &operands)?;
    let sums = reorder(b, sums, &[1, 0])?;
    let taps = &b.graph().shape(sums)[if groups == 1 { 2 } else { 3 }..];
    let shape = [&filters[..2], taps].concat();
    let sums = b.reshape(sums, &shape)?;
    crop(b, sums, &filters)
}
