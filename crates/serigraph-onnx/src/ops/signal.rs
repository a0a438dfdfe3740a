//! Fourier transforms, and the windows and filters that go with them.

use std::f64::consts::TAU;

use serigraph_core::{DType, Tensor};
use serigraph_graph::{Op, Value};

use super::{Results, Table, one};
use crate::error::{Refusal, refuse};
use crate::node::{Node, resolve_axis};

pub(super) const TABLE: Table = &[
    ("BlackmanWindow", |n| cosine_window(n, [0.42, 0.5, 0.08])),
    ("DFT", fourier),
    ("HammingWindow", hamming),
    ("HannWindow", |n| cosine_window(n, [0.5, 0.5, 0.0])),
    ("MelWeightMatrix", mel_weights),
    ("STFT", short_time_fourier),
];

type Built = Result<Value, Refusal>;

fn hamming(n: &mut Node<'_, '_>) -> Results {
    match n.opset() {
        ..29 => cosine_window(n, [25.0 / 46.0, 21.0 / 46.0, 0.0]),
        _ => cosine_window(n, [n.float("alpha", 0.54), n.float("beta", 0.46), 0.0]),
    }
}

fn cosine_window(n: &mut Node<'_, '_>, [a, b, c]: [f64; 3]) -> Results {
    let (len, dtype) = (n.known_size(0)?, n.element_type("output_datatype", DType::F32)?);
    let period = len as f64 - if n.flag("periodic", true) { 0.0 } else { 1.0 };
    let position = n.iota(DType::F64, &[len], 0)?;
    one(n.formula([position], |[position]| {
        let angle = position * (TAU / period);
        (a - angle.cos() * b + (angle * 2).cos() * c).cast(dtype)
    }))
}

/// Transforms `x: […, points, parts]`, whose parts are the real one and perhaps the imaginary.
fn transform(n: &mut Node<'_, '_>, x: Value, len: usize, inverse: bool, one_sided: bool) -> Built {
    if len == 0 || !matches!(n.len(x, n.rank(x) - 1), 1 | 2) {
        refuse!("it needs at least one point, each with a real and perhaps an imaginary part");
    }
    let wide = n.widened(x)?;
    let y = n.push(Op::Fourier { len, inverse, one_sided }, &[wide])?;
    Ok(n.cast_like(y, x)?)
}

fn fourier(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let axis = match n.optional(2) {
        Some(_) => n.known_scalar(2)?.to_i128() as i64,
        None => n.int("axis", if n.opset() < 20 { 1 } else { -2 }),
    };
    let (axis, last) = (resolve_axis(axis, n.rank(x))?, n.rank(x) - 1);
    if axis == last {
        refuse!("its last axis holds real and imaginary parts, and cannot be transformed");
    }
    let (inverse, one_sided) = (n.flag("inverse", false), n.flag("onesided", false));
    let len = match n.optional(1) {
        Some(_) => n.known_size(1)?,
        None if inverse && one_sided => 2 * n.len(x, axis).saturating_sub(1),
        None => n.len(x, axis),
    };
    let x = n.move_axis(x, axis, last - 1)?;
    let y = transform(n, x, len, inverse, one_sided)?;
    one(n.move_axis(y, last - 1, axis))
}

fn short_time_fourier(n: &mut Node<'_, '_>) -> Results {
    let (mut signal, step) = (n.input(0)?, n.known_size(1)?);
    // PyTorch's exporter leaves out the axis of parts.
    if n.rank(signal) == 2 {
        signal = n.insert_axis(signal, 2)?;
    }
    let [_, total, _] = n.dims(signal)?;
    let len = match (n.optional(3), n.optional(2)) {
        (Some(_), _) => n.known_size(3)?,
        (None, Some(window)) => n.dims::<1>(window)?[0],
        (None, None) => total,
    };
    let Some(steps) = total.checked_sub(len).and_then(|rest| rest.checked_div(step)) else {
        refuse!("frames of {len} points, {step} apart, do not fit a signal of {total}");
    };
    let (frame, point) =
        (n.positions(DType::I64, steps + 1, 0, 2)?, n.positions(DType::I64, len, 1, 2)?);
    let index = n.formula([frame], |[frame]| frame * step as i64 + point)?;
    let mut frames = n.take(signal, 1, &[index])?;
    if let Some(window) = n.optional(2) {
        let window = n.along(n.expect("window", window, &[len])?, 0, 2)?;
        frames = n.formula([frames], |[frames]| frames * window)?;
    }
    let one_sided = n.flag("onesided", true);
    one(transform(n, frames, len, false, one_sided))
}

/// Triangles over the bins of a spectrum, whose corners are evenly spaced in mels.
fn mel_weights(n: &mut Node<'_, '_>) -> Results {
    let (bands, len, rate) = (n.known_size(0)?, n.known_size(1)?, n.known_size(2)?);
    let mut pitch =
        |position| Ok::<_, Refusal>((n.known_scalar(position)?.to_f64() / 700.0).ln_1p());
    let (low, high) = (pitch(3)?, pitch(4)?);
    n.spend(bands / 32)?;
    let corner = |i: usize| {
        let hertz = 700.0 * (low + (high - low) * i as f64 / (bands + 2) as f64).exp_m1();
        ((len as f64 + 1.0) * hertz / rate as f64).floor()
    };
    let mut corners = |first: usize| {
        let bins: Vec<_> = (first..first + bands).map(corner).collect();
        Ok::<_, Refusal>(n.constant(Tensor::new([bands], bins)?)?)
    };
    let corners = [corners(0)?, corners(1)?, corners(2)?];
    let bin = n.positions(DType::F64, len / 2 + 1, 0, 2)?;
    let dtype = n.element_type("output_datatype", DType::F32)?;
    one(n.formula(corners, |[left, peak, right]| {
        let (rise, fall) =
            ((-left + bin) / (peak - left).max(1), (right - bin) / (right - peak).max(1));
        rise.unless(peak.lt(bin), fall).max(0).unless(peak.equals(bin), 1).cast(dtype)
    }))
}
