//! The gradient of max pooling: how it is composed of primitives, and how a backend finds it again.
//!
//! A constant table lists the positions of each window. They are gathered and sorted, and each
//! window's value is scattered back to the one that came first.

use serigraph_core::{DType, Scalar, Tensor};

use crate::index::for_each;
use crate::{BinaryOp, Builder, Graph, GraphError, Node, Op, ReduceOp, SliceAxis, Value, Window};

/// What [`Builder::unpool`] reads, with the pooled axes as one.
#[derive(Clone, Copy, Debug)]
pub struct Unpooling {
    /// `[images, channels, positions]`, as is the result.
    pub source: Value,
    /// `[images, channels, windows, taps]`, the same for each tap.
    pub values: Value,
    /// `[windows, taps]`: `int64` positions, all in range.
    pub table: Value,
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

#[doc(hidden)]
impl Builder {
    /// Adds each of `values` where its window has its first maximum in `x`, among zeros.
    pub fn unpool(
        &mut self,
        x: Value,
        values: Value,
        windows: &[Window],
    ) -> Result<Value, GraphError> {
        let (info, pooled) = (self.info(x)?.clone(), self.info(values)?.shape().to_vec());
        let (shape, zero) = (info.shape(), self.scalar(info.dtype(), Scalar::Float(0.0))?);
        if info.elements() == 0 || pooled.contains(&0) {
            return self.broadcast(zero, shape);
        }
        let first = windows.iter().take_while(|&&window| window == Window::of_size(1)).count();
        let (channels, images) = shape[..first].split_last().unwrap_or((&1, &[]));
        let (images, channels) = (images.iter().product(), *channels);
        let (lens, windows, pooled) = (&shape[first..], &windows[first..], &pooled[first..]);
        let taps = windows.iter().zip(lens).map(|(window, &len)| window.size.min(len)).product();

        let (mut table, mut filled) = (Vec::new(), Vec::new());
        for_each(pooled, |_, at| {
            let mut own = vec![0];
            for ((&window, &output), &len) in windows.iter().zip(at).zip(lens) {
                let line = covered(window, output, len);
                own =
                    own.iter().flat_map(|row| line.iter().map(move |at| row * len + at)).collect();
            }
            filled.push(!own.is_empty());
            // A repeat stands for the padding, since it never comes first.
            own.resize(taps, own.first().copied().unwrap_or(0));
            table.extend(own.into_iter().map(|at| at as i64));
        });
        let count = filled.len();
        let mut values = self.reshape(values, &[images, channels, count, 1])?;
        if filled.contains(&false) {
            let filled = self.constant(Tensor::new([count, 1], filled)?)?;
            values = self.elementwise(Op::Select, &[filled, values, zero])?;
        }

        let flat = [images, channels, lens.iter().product()];
        let table = self.constant(Tensor::new([count, taps], table)?)?;
        let source = self.reshape(x, &flat)?;
        let gathered = self.push(Op::Gather { axis: 2 }, &[source, table])?;
        let ranking = self.push(Op::Sort { axis: 3, descending: true }, &[gathered])?;
        let winner = self.slice_axis(ranking, 3, SliceAxis::range(0, 1))?;
        let tap = self.iota(DType::I64, &[images, channels, count, taps], 3)?;
        let wins = self.binary(BinaryOp::Equal, winner, tap)?;
        let updates = self.elementwise(Op::Select, &[wins, values, zero])?;
        let zeros = self.broadcast(zero, &flat)?;
        let scatter = Op::Scatter { axis: 2, combine: Some(ReduceOp::Sum) };
        let sums = self.push(scatter, &[zeros, updates, table])?;
        self.reshape(sums, shape)
    }
}

#[doc(hidden)]
impl Graph {
    /// The operands of `node`, if it is the scatter of a [`Builder::unpool`].
    pub fn unpooling(&self, node: &Node) -> Option<Unpooling> {
        let parts = |value: Value| (self.producer(value).op(), self.producer(value).inputs());
        let (Op::Scatter { axis: 2, combine: Some(ReduceOp::Sum) }, &[zeros, updates, table]) =
            (node.op(), node.inputs())
        else {
            return None;
        };
        let (Op::Select, &[wins, values, otherwise]) = parts(updates) else { return None };
        let (Op::Binary(BinaryOp::Equal), &[winner, tap]) = parts(wins) else { return None };
        let (Op::Broadcast(_), &[winner]) = parts(winner) else { return None };
        let (Op::Slice(taken), &[ranking]) = parts(winner) else { return None };
        let (Op::Sort { axis: 3, descending: true }, &[gathered]) = parts(ranking) else {
            return None;
        };
        let (Op::Gather { axis: 2 }, &[source, listed]) = parts(gathered) else { return None };
        let (Op::Broadcast(_), &[own_values]) = parts(values) else { return None };
        let (Op::Constant(positions), _) = parts(table) else { return None };
        let positions: &[i64] = positions.as_slice().ok()?;
        let (&[images, channels, len], &[count, _]) = (self.shape(source), self.shape(table))
        else {
            return None;
        };
        let is_zero = |value| self.splat(value).is_some_and(|x| x.to_f64().to_bits() == 0);
        let matches = listed == table
            && self.shape(zeros) == self.shape(source)
            && *taken == [images, channels, count, 1].map(|len| SliceAxis::range(0, len))
            && self.shape(own_values)[3] == 1
            && matches!(parts(tap).0, Op::Iota { axis: 3, .. })
            && is_zero(zeros)
            && is_zero(otherwise)
            && positions.iter().all(|&at| usize::try_from(at).is_ok_and(|at| at < len));
        matches.then_some(Unpooling { source, values, table })
    }
}
