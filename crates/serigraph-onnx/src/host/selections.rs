//! Finds the elements that are not zero, and the rows that differ.

use serigraph_core::{DType, Scalar, Tensor, TensorView};
use serigraph_graph::index::strides;
use serigraph_graph::reference::sort_key;

use super::{Allocator, HostError};

pub(super) fn non_zero(x: &TensorView<'_>, room: &mut Allocator<'_>) -> Result<Tensor, HostError> {
    let (info, bytes) = (x.info(), x.bytes());
    let is_set = |&at: &usize| match info.dtype() {
        DType::Bool => bytes[at] != 0,
        dtype => Scalar::read(dtype, bytes, at).is_true(),
    };
    let chosen = || (0..info.elements()).filter(is_set);
    let (count, strides) = (chosen().count(), strides(info.shape()));
    let mut coordinates = room.list(count.saturating_mul(info.rank()), 0i64)?;
    for (number, mut rest) in chosen().enumerate() {
        for (axis, stride) in strides.iter().enumerate() {
            (coordinates[axis * count + number], rest) = ((rest / stride) as i64, rest % stride);
        }
    }
    Ok(Tensor::new([info.rank(), count], coordinates)?)
}

pub(super) fn unique(
    x: &TensorView<'_>,
    sorted: bool,
    room: &mut Allocator<'_>,
) -> Result<Vec<Tensor>, HostError> {
    let (dtype, rows, width) = (x.info().dtype(), x.info().shape()[0], x.info().shape()[1]);
    let (mut keys, mut order) = (room.list(rows * width, 0)?, room.list(rows, 0)?);
    (0..)
        .zip(&mut keys)
        .for_each(|(at, own)| *own = sort_key(Scalar::read(dtype, x.bytes(), at), dtype));
    (0..).zip(&mut order).for_each(|(row, own)| *own = row);
    let row = |row: usize| &keys[row * width..][..width];
    order.sort_unstable_by_key(|&own| (row(own), own));
    let groups = || order.chunk_by(|&a, &b| row(a) == row(b));
    let mut listed = room.list(groups().count(), &[][..])?;
    listed.iter_mut().zip(groups()).for_each(|(own, group)| *own = group);
    if !sorted {
        listed.sort_unstable_by_key(|group| group[0]);
    }
    let [firsts, which, counts] =
        [listed.len(), rows, listed.len()].map(|len| room.list(len, 0i64));
    let (mut firsts, mut which, mut counts) = (firsts?, which?, counts?);
    for (number, group) in listed.into_iter().enumerate() {
        (firsts[number], counts[number]) = (group[0] as i64, group.len() as i64);
        group.iter().for_each(|&row| which[row] = number as i64);
    }
    [firsts, which, counts].into_iter().map(|list| Ok(Tensor::new([list.len()], list)?)).collect()
}
