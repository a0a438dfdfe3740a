//! The gradient of max pooling.
//!
//! A constant table lists the positions of each window. They are gathered and sorted, and each
//! window's value is scattered back to the one that came first.

use serigraph_core::{DType, Scalar, Tensor};

use super::{Built, zeros};
use crate::index::for_each;
use crate::{BinaryOp, Builder, Op, ReduceOp, SliceAxis, Value, Window};

/// The positions that the windows of an [`Op::MaxPoolGradient`] read.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WindowTable {
    /// The axes before this one have no windows. Positions are row-major over the rest.
    pub first_axis: usize,
    /// How many positions each window lists.
    pub taps: usize,
    /// Those of each window, ascending. Repeats of its first stand for the padding.
    pub positions: Vec<i64>,
    /// For each window, whether it reads anything but padding. If not, it lists position 0.
    pub filled: Vec<bool>,
}

/// The positions that window `output` reads, of an axis of `len`.
fn covered(window: Window, output: usize, len: usize) -> Vec<usize> {
    if window.size <= len {
        return (0..window.size).filter_map(|tap| window.source(output, tap, len)).collect();
    }
    // Its taps in the padding can be very many.
    let is_tapped = |&at: &usize| {
        let padded = window.padding.before + at * (window.padding.between + 1);
        padded.checked_sub(output * window.stride).is_some_and(|reach| {
            reach.is_multiple_of(window.dilation) && reach / window.dilation < window.size
        })
    };
    (0..len).filter(is_tapped).collect()
}

impl WindowTable {
    /// The table for `windows` that pool a tensor of `shape` into one of shape `pooled`.
    pub fn new(shape: &[usize], pooled: &[usize], windows: &[Window]) -> Self {
        let first_axis = windows.iter().take_while(|&&window| window == Window::of_size(1)).count();
        let (lens, windows) = (&shape[first_axis..], &windows[first_axis..]);
        let taps = windows.iter().zip(lens).map(|(window, &len)| window.size.min(len)).product();
        let (mut positions, mut filled) = (Vec::new(), Vec::new());
        for_each(&pooled[first_axis..], |_, at| {
            let mut own = vec![0];
            for ((&window, &output), &len) in windows.iter().zip(at).zip(lens) {
                let line = covered(window, output, len);
                own =
                    own.iter().flat_map(|row| line.iter().map(move |at| row * len + at)).collect();
            }
            filled.push(!own.is_empty());
            own.resize(taps, own.first().copied().unwrap_or(0));
            positions.extend(own.into_iter().map(|at| at as i64));
        });
        Self { first_axis, taps, positions, filled }
    }
}

pub(super) fn gradient(b: &mut Builder, x: Value, dy: Value, windows: &[Window]) -> Built {
    let [shape, pooled] = [x, dy].map(|value| b.graph().shape(value).to_vec());
    if shape.contains(&0) || pooled.contains(&0) {
        return zeros(b, x, &shape);
    }
    let WindowTable { first_axis, taps, positions, filled } =
        WindowTable::new(&shape, &pooled, windows);
    let (&channels, images) = shape[..first_axis].split_last().unwrap_or((&1, &[]));
    let (images, count) = (images.iter().product(), filled.len());
    let zero = b.scalar(b.info(x)?.dtype(), Scalar::Float(0.0))?;
    let mut values = b.reshape(dy, &[images, channels, count, 1])?;
    if filled.contains(&false) {
        let filled = b.constant(Tensor::new([count, 1], filled)?)?;
        values = b.elementwise(Op::Select, &[filled, values, zero])?;
    }

    let flat = [images, channels, shape[first_axis..].iter().product()];
    let table = b.constant(Tensor::new([count, taps], positions)?)?;
    let source = b.reshape(x, &flat)?;
    let gathered = b.push(Op::Gather { axis: 2 }, &[source, table])?;
    let ranking = b.push(Op::Sort { axis: 3, descending: true }, &[gathered])?;
    let winner = b.slice_axis(ranking, 3, SliceAxis::range(0, 1))?;
    let tap = b.iota(DType::I64, &[images, channels, count, taps], 3)?;
    let wins = b.binary(BinaryOp::Equal, winner, tap)?;
    let updates = b.elementwise(Op::Select, &[wins, values, zero])?;
    let start = b.broadcast(zero, &flat)?;
    let scatter = Op::Scatter { axis: 2, combine: Some(ReduceOp::Sum) };
    let sums = b.push(scatter, &[start, updates, table])?;
    b.reshape(sums, &shape)
}
