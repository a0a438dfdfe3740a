//! Operators that pad, repeat, mask or reorder.

use serigraph_core::DType;
use serigraph_graph::{Op, Padding, Value};

use super::shapes::diagonals;
use super::{Results, Table, one};
use crate::error::{Refusal, refuse};
use crate::file::tensor::sizes;
use crate::node::formula::Term;
use crate::node::{Node, distinct_axes};

pub(super) const TABLE: Table = &[
    ("CenterCropPad", center_crop_pad),
    ("DepthToSpace", depth_to_space),
    ("Pad", pad),
    ("ReverseSequence", reverse_sequence),
    ("SpaceToDepth", space_to_depth),
    ("Tile", tile),
    ("Trilu", triangle),
];

/// The axes that `given` lists, or else all of them. There must be `count`.
pub(super) fn listed_axes(
    given: Option<&[i64]>,
    rank: usize,
    count: usize,
) -> Result<Vec<usize>, Refusal> {
    let axes = given.map_or(Ok((0..rank).collect()), |given| distinct_axes(given, rank))?;
    if axes.len() != count {
        refuse!("it has settings for {count} axes, but needs them for {}", axes.len());
    }
    Ok(axes)
}

/// Folds `position` into `0..=last`, as mirrors on the first and the last element would.
pub(super) fn mirrored(position: Term<'_>, last: i64) -> Term<'_> {
    let period = last.saturating_mul(2).max(1);
    let phase = position.abs() % period;
    phase.min(-phase + period)
}

fn pad(n: &mut Node<'_, '_>) -> Results {
    let mut x = n.input(0)?;
    let pads = n.list("pads", 1)?.filter(|pads| pads.len().is_multiple_of(2));
    let Some(pads) = pads else { refuse!("it needs two `pads` for each axis") };
    let axes = listed_axes(n.list("axes", 3)?.as_deref(), n.rank(x), pads.len() / 2)?;
    let mode = n.choice("mode", &["constant", "reflect", "edge", "wrap"])?;
    let mut paddings = vec![Padding::default(); n.rank(x)];
    for (i, &axis) in axes.iter().enumerate() {
        let sides = [pads[i], pads[axes.len() + i]];
        let [front, back] = sides.map(|side| side.min(0).unsigned_abs() as usize);
        let [before, after] = sides.map(|side| side.max(0) as usize);
        // What is cut past the far end comes off the padding there.
        let len = n.len(x, axis).saturating_sub(front.saturating_add(back));
        let excess = front.saturating_add(back).saturating_sub(n.len(x, axis));
        if excess > before + after {
            refuse!("its `pads` cut more than all of axis {axis}");
        }
        let [before, after] = [before, after].map(|side| side.saturating_sub(excess));
        x = n.part(x, axis, front, len)?;
        if mode == "constant" || before + after == 0 {
            paddings[axis] = Padding { before, between: 0, after };
            continue;
        }
        if len == 0 {
            refuse!("axis {axis} has no element to pad with");
        }
        if before.max(after) < len {
            // Each side is a view of the axis.
            let mut side = |count: usize, is_first: bool| match (mode, is_first) {
                ("edge", _) => {
                    let end = n.part(x, axis, if is_first { 0 } else { len - 1 }, 1)?;
                    n.tile_axis(end, axis, count)
                }
                ("reflect", _) => {
                    let inner =
                        n.part(x, axis, if is_first { 1 } else { len - 1 - count }, count)?;
                    n.reverse_if(true, inner, axis)
                }
                _ => n.part(x, axis, if is_first { len - count } else { 0 }, count),
            };
            let parts = [side(before, true)?, x, side(after, false)?];
            x = n.join(&parts, axis)?;
            continue;
        }
        let positions = n.iota(DType::I64, &[len.saturating_add(before + after)], 0)?;
        let sources =
            n.formula([positions], |[position]| match (mode, position - before as i64) {
                ("reflect", position) => mirrored(position, len as i64 - 1),
                ("edge", position) => position.clamp(0, len as i64 - 1),
                (_, position) => position.modulo(len as i64),
            })?;
        x = n.take(x, axis, &[sources])?;
    }
    let fill = match n.optional(2).filter(|&fill| n.graph().info(fill).elements() > 0) {
        Some(fill) => n.reshape(fill, &[])?,
        None => n.number(x, n.float("value", 0.0))?,
    };
    one(n.push(Op::Pad(paddings), &[x, fill]))
}

fn center_crop_pad(n: &mut Node<'_, '_>) -> Results {
    let (mut x, lens) = (n.input(0)?, sizes(&n.known_ints(1)?)?);
    for (axis, len) in listed_axes(n.ints("axes"), n.rank(x), lens.len())?.into_iter().zip(lens) {
        x = match len.checked_sub(n.len(x, axis)) {
            Some(missing) => n.pad_axis(x, axis, [missing / 2, missing.div_ceil(2)], 0.0)?,
            None => n.part(x, axis, (n.len(x, axis) - len) / 2, len)?,
        };
    }
    Ok(vec![x])
}

fn tile(n: &mut Node<'_, '_>) -> Results {
    let (x, repeats) = (n.input(0)?, sizes(&n.known_ints(1)?)?);
    let mut axes = listed_axes(None, n.rank(x), repeats.len())?.into_iter();
    one(axes.try_fold(x, |x, axis| n.tile_axis(x, axis, repeats[axis])))
}

fn triangle(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let [.., rows, columns] = n.shape(x)[..] else { refuse!("it needs matrices") };
    let edge = match n.optional(1) {
        Some(k) => n.reshape(k, &[])?,
        None => n.int64s(&[], vec![0])?,
    };
    let (offsets, upper) = (diagonals(n, [rows, columns])?, n.flag("upper", true));
    one(n.formula([x, offsets], |[x, offsets]| {
        x.unless(if upper { offsets.lt(edge) } else { offsets.gt(edge) }, 0)
    }))
}

/// The side of a block, and whether the channel varies more slowly than the place in the block.
fn blocks(n: &Node<'_, '_>) -> Result<(usize, bool), Refusal> {
    Ok((n.count("blocksize", None, 1)?, n.choice("mode", &["DCR", "CRD"])? == "CRD"))
}

fn depth_to_space(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let ([rows, depth, height, width], (side, channel_first)) = (n.dims(x)?, blocks(n)?);
    let channels = depth / (side * side);
    let (factors, order) = match channel_first {
        true => ([channels, side, side], [0, 1, 4, 2, 5, 3]),
        false => ([side, side, channels], [0, 3, 4, 1, 5, 2]),
    };
    let x = n.regroup(x, 1..2, &factors)?;
    let x = n.permute(x, &order)?;
    one(n.reshape(x, &[rows, channels, height * side, width * side]))
}

fn space_to_depth(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let ([_, channels, height, width], (side, channel_first)) = (n.dims(x)?, blocks(n)?);
    let x = n.regroup(x, 2..4, &[height / side, side, width / side, side])?;
    let x = n.permute(x, if channel_first { &[0, 1, 3, 5, 2, 4] } else { &[0, 3, 5, 1, 2, 4] })?;
    one(n.regroup(x, 1..4, &[channels * side * side]))
}

fn reverse_sequence(n: &mut Node<'_, '_>) -> Results {
    let [x, lens] = n.inputs()?;
    let (batch, time) = match (n.int("batch_axis", 1), n.int("time_axis", 0), n.rank(x)) {
        (0, 1, 2..) => (0, 1),
        (1, 0, 2..) => (1, 0),
        _ => refuse!("its batch and time axes must be its input's first two"),
    };
    let shape = [n.len(x, 0), n.len(x, 1)];
    let lens = n.along(n.expect("sequence_lens", lens, &[shape[batch]])?, batch, 2)?;
    let mut indices: [Value; 2] = [n.iota(DType::I64, &shape, 0)?, n.iota(DType::I64, &shape, 1)?];
    indices[time] = n.formula([indices[time], lens], |[step, lens]| {
        step.unless(step.lt(lens), lens - step - 1)
    })?;
    one(n.take(x, 0, &indices))
}
