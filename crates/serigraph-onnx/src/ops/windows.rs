//! Windows that slide, and the convolutions.

use serigraph_core::DType;
use serigraph_graph::{BinaryOp, Op, Padding, ReduceOp, Value, Window};

use super::normalization::per_channel;
use super::scatter::scatter;
use super::transposed::conv_transpose;
use super::{Results, Table, one};
use crate::error::{Refusal, refuse};
use crate::file::tensor::sizes;
use crate::limits::{LARGEST_RANK, LARGEST_SETTING};
use crate::node::Node;

pub(super) const TABLE: Table = &[
    ("CausalConvWithState", causal_conv),
    ("Col2Im", columns_to_image),
    ("Conv", conv),
    ("ConvTranspose", conv_transpose),
];

pub(super) fn setting(
    n: &Node<'_, '_>,
    name: &str,
    count: usize,
    least: usize,
) -> Result<Vec<usize>, Refusal> {
    let values = n.ints(name).map_or(Ok(vec![least; count]), sizes)?;
    if values.len() != count || values.iter().any(|v| !(least..=LARGEST_SETTING).contains(v)) {
        refuse!("its `{name}` must be {count} numbers from {least} to {LARGEST_SETTING}");
    }
    Ok(values)
}

pub(super) fn spatial(n: &Node<'_, '_>, x: Value) -> Result<Vec<usize>, Refusal> {
    match &n.shape(x)[..] {
        [_, _, spatial @ ..] => Ok(spatial.to_vec()),
        shape => refuse!("shape {shape:?} lacks a batch axis or a channel axis"),
    }
}

pub(super) fn reach(window: &Window) -> usize {
    window.size.saturating_sub(1).saturating_mul(window.dilation).saturating_add(1)
}

/// One window for each spatial axis of `x`.
pub(super) fn windows(
    n: &Node<'_, '_>,
    x: Value,
    kernel: &[usize],
) -> Result<Vec<Window>, Refusal> {
    let lens = spatial(n, x)?;
    let rank = lens.len();
    if kernel.len() != rank {
        refuse!("its kernel {kernel:?} does not have its input's {rank} spatial axes");
    }
    let (strides, dilations) = (setting(n, "strides", rank, 1)?, setting(n, "dilations", rank, 1)?);
    let pads = setting(n, "pads", 2 * rank, 0)?;
    let mode = auto_pad(n)?;
    let window = |axis: usize| {
        let (len, stride) = (lens[axis], strides[axis]);
        let window = Window { stride, dilation: dilations[axis], ..Window::of_size(kernel[axis]) };
        let last_start = len.saturating_sub(1) / stride * stride;
        let same = last_start.saturating_add(reach(&window)).saturating_sub(len);
        let (before, after) = match mode {
            "NOTSET" => (pads[axis], pads[rank + axis]),
            _ if len == 0 => (0, 0),
            "SAME_UPPER" => (same / 2, same - same / 2),
            "SAME_LOWER" => (same - same / 2, same / 2),
            _ => (0, 0),
        };
        let padded = len.saturating_add(before).saturating_add(after);
        let overhang = if n.flag("ceil_mode", false) { stride - 1 } else { 0 };
        if reach(&window).saturating_sub(overhang).max(1) > padded {
            refuse!("its window {kernel:?} does not fit in {lens:?}; give a larger input");
        }
        Ok(Window { padding: Padding { before, between: 0, after }, ..window })
    };
    (0..rank).map(window).collect()
}

pub(super) fn groups(n: &Node<'_, '_>) -> Result<usize, Refusal> {
    n.count("group", Some(1), 1)
}

pub(super) fn auto_pad(n: &Node<'_, '_>) -> Result<&'static str, Refusal> {
    n.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
}

/// The size of the filters `w` on each spatial axis of `x`.
pub(super) fn kernel_of(n: &Node<'_, '_>, w: Value, x: Value) -> Result<Vec<usize>, Refusal> {
    if n.rank(w) != n.rank(x) {
        refuse!("its filters {:?} and its input {:?} differ in rank", n.shape(w), n.shape(x));
    }
    spatial(n, w)
}

/// The convolution of `x` with the filters `w` that the node's attributes describe.
pub(super) fn convolution(n: &Node<'_, '_>, x: Value, w: Value) -> Result<Op, Refusal> {
    Ok(Op::Conv { windows: windows(n, x, &kernel_of(n, w, x)?)?, groups: groups(n)? })
}

pub(super) fn add_bias(
    n: &mut Node<'_, '_>,
    y: Value,
    bias: Option<Value>,
) -> Result<Value, Refusal> {
    let Some(bias) = bias else { return Ok(y) };
    let bias = per_channel(n, bias, y)?;
    Ok(n.binary(BinaryOp::Add, y, bias)?)
}

fn conv(n: &mut Node<'_, '_>) -> Results {
    let [x, w] = n.inputs()?;
    let op = convolution(n, x, w)?;
    let y = n.push(op, &[x, w])?;
    one(add_bias(n, y, n.optional(2)))
}

/// How many places `window` takes on an axis of `len` elements.
pub(super) fn stops(window: &Window, len: usize) -> usize {
    let padded = len.saturating_add(window.padding.before).saturating_add(window.padding.after);
    padded.saturating_sub(reach(window) - 1).div_ceil(window.stride)
}

/// For each spatial axis, the input position that each tap reads at each stop, which may lie in
/// the padding. They broadcast to the shape `[taps…, stops…]`.
pub(super) fn tap_positions(n: &mut Node<'_, '_>, windows: &[Window], lens: &[usize]) -> Results {
    let rank = windows.len();
    let of_axis = |(axis, window): (usize, &Window)| {
        let tap = n.positions(DType::I64, window.size, axis, 2 * rank)?;
        let stop = n.positions(DType::I64, stops(window, lens[axis]), rank + axis, 2 * rank)?;
        n.formula([tap, stop], |[tap, stop]| {
            tap * window.dilation as i64 + stop * window.stride as i64
                - window.padding.before as i64
        })
    };
    windows.iter().enumerate().map(of_axis).collect()
}

fn causal_conv(n: &mut Node<'_, '_>) -> Results {
    let [x, w] = n.inputs()?;
    let ([rows, channels, len], [_, _, size]) = (n.dims(x)?, n.dims(w)?);
    let window = Window { dilation: n.count("dilation", Some(1), 1)?, ..Window::of_size(size) };
    let history = reach(&window) - 1;
    let joined = match n.optional(3) {
        Some(past) => n.join(&[n.expect("past_state", past, &[rows, channels, history])?, x], 2)?,
        None => n.pad_axis(x, 2, [history, 0], 0.0)?,
    };
    let mut y =
        n.push(Op::Conv { windows: vec![window], groups: channels.max(1) }, &[joined, w])?;
    y = add_bias(n, y, n.optional(2))?;
    if n.choice("activation", &["none", "silu", "swish"])? != "none" {
        y = n.precise([y], |[y]| y * y.sigmoid())?;
    }
    Ok(vec![y, n.part(joined, 2, len, history)?])
}

/// Adds each column's elements into the places of the image that a window would read them from.
fn columns_to_image(n: &mut Node<'_, '_>) -> Results {
    let (columns, lens, kernel) =
        (n.input(0)?, sizes(&n.known_ints(1)?)?, sizes(&n.known_ints(2)?)?);
    let [rows, depth, count] = n.dims(columns)?;
    let taps = kernel.iter().try_fold(1usize, |taps, &len| taps.checked_mul(len));
    let Some(channels) =
        taps.and_then(|taps| depth.checked_div(taps).filter(|c| c * taps == depth))
    else {
        refuse!("its blocks {kernel:?} do not divide its columns of {depth} elements");
    };
    if lens.len() > LARGEST_RANK {
        refuse!("its image has over {LARGEST_RANK} axes");
    }
    let mut image = n.filled(n.dtype(columns), 0.0, &[&[rows, channels], &lens[..]].concat())?;
    let windows = windows(n, image, &kernel)?;
    let mut positions = tap_positions(n, &windows, &lens)?;
    for ((axis, window), position) in (2..).zip(&windows).zip(&mut positions) {
        let Padding { before, after, .. } = window.padding;
        image = n.pad_axis(image, axis, [before, after], 0.0)?;
        *position = n.formula([*position], |[position]| position + before as i64)?;
    }
    let positions = n.broadcast_together(&positions)?;
    let Some(shape) = positions.first().map(|&first| n.shape(first)) else {
        refuse!("its image has no axes");
    };
    if shape[lens.len()..].iter().product::<usize>() != count {
        refuse!("it has {count} columns, but its image has {:?} blocks", &shape[lens.len()..]);
    }
    let updates = n.reshape(columns, &[&[rows, channels], &shape[..]].concat())?;
    let are_dense = windows.iter().all(|it| it.stride == 1 && it.size <= MOST_SHIFTS);
    image = match are_dense && n.dtype(columns).is_float() && count > 0 {
        true => overlap(n, updates, &windows)?,
        false => scatter(n, image, updates, &positions, 2, Some(ReduceOp::Sum))?,
    };
    for ((axis, window), len) in (2..).zip(&windows).zip(lens) {
        image = n.part(image, axis, window.padding.before, len)?;
    }
    Ok(vec![image])
}

const MOST_SHIFTS: usize = 16;

/// Sums `[rows, channels, taps…, blocks…]` over the taps of windows that move by one, each shifted
/// to its place in the padded image.
fn overlap(n: &mut Node<'_, '_>, mut x: Value, windows: &[Window]) -> Result<Value, Refusal> {
    for (done, window) in windows.iter().enumerate() {
        let (mut sum, last) = (None, window.size - 1);
        for tap in 0..=last {
            let own = n.at(x, 2, tap)?;
            let pads = [tap, last - tap].map(|taps| taps * window.dilation);
            let own = n.pad_axis(own, n.rank(own) - windows.len() + done, pads, 0.0)?;
            sum = Some(sum.map_or(Ok(own), |sum| n.binary(BinaryOp::Add, sum, own))?);
        }
        x = sum.unwrap_or(x);
    }
    Ok(x)
}
