//! Operators whose results have sizes that only their data tells.

use serigraph_core::DType;

use super::shapes::as_matrix;
use super::{Results, Table, one};
use crate::host::HostOp;
use crate::node::Node;

pub(super) const TABLE: Table = &[
    ("Compress", compress),
    ("NonMaxSuppression", suppress),
    ("NonZero", non_zero),
    ("Unique", unique),
];

fn non_zero(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    n.on_host(HostOp::NonZero, &[x], Some(n.graph().info(x).elements()))
}

fn compress(n: &mut Node<'_, '_>) -> Results {
    let [x, flags] = n.inputs()?;
    let x = if n.attribute("axis").is_some() { x } else { n.flatten(x)? };
    let (axis, flags) = (n.axis(0, x)?, n.flatten(flags)?);
    let len = n.len(x, axis).min(n.len(flags, 0));
    let flags = n.part(flags, 0, 0, len)?;
    let kept = n.on_host(HostOp::NonZero, &[flags], Some(len))?[0];
    let kept = n.flatten(kept)?;
    one(n.take(x, axis, &[kept]))
}

fn unique(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let x = if n.attribute("axis").is_some() { x } else { n.flatten(x)? };
    let (axis, sorted) = (n.axis(0, x)?, n.flag("sorted", true));
    let rows = n.move_axis(x, axis, 0)?;
    let rows = as_matrix(n, rows, 1)?;
    let found = n.on_host(HostOp::Unique { sorted }, &[rows], Some(n.len(x, axis)))?;
    Ok([vec![n.take(x, axis, &found[..1])?], found].concat())
}

fn suppress(n: &mut Node<'_, '_>) -> Results {
    let [boxes, scores] = n.inputs()?;
    let [images, classes, count] = n.dims(scores)?;
    let boxes = n.expect("boxes", boxes, &[images, count, 4])?;
    let mut operands = vec![n.cast(boxes, DType::F32)?, n.cast(scores, DType::F32)?];
    for (position, dtype) in [(2, DType::I64), (3, DType::F32), (4, DType::F32)] {
        operands.push(match n.optional(position) {
            Some(setting) => n.formula([setting], |[setting]| setting.reshape(&[]).cast(dtype))?,
            None if position == 4 => break,
            None => n.filled(dtype, 0.0, &[])?,
        });
    }
    let most =
        n.fixed(operands[2]).map_or(count, |most| most.to_i128().clamp(0, count as i128) as usize);
    let op = HostOp::Suppress { centered: n.flag("center_point_box", false) };
    n.on_host(op, &operands, Some(images.saturating_mul(classes).saturating_mul(most)))
}
