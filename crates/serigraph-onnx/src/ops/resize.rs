//! Resizing, one axis at a time.

use serigraph_core::{DType, Scalar, Tensor};
use serigraph_graph::Value;

use super::rearranging::listed_axes;
use super::{Results, Table};
use crate::error::{Refusal, refuse};
use crate::file::tensor::sizes;
use crate::node::Node;

pub(super) const TABLE: Table = &[("Resize", resize), ("Upsample", resize)];

type Built = Result<Value, Refusal>;

/// What becomes of one axis.
#[derive(Clone, Copy)]
struct Stretch {
    axis: usize,
    from: usize,
    to: usize,
    scale: f64,
    /// The part of the axis to read, as fractions of it.
    region: [f64; 2],
}

impl Stretch {
    /// Where output `position` lies on the input's axis.
    ///
    /// Each step is rounded to float32, as in ONNX Runtime. Where the exact place is a pixel's edge,
    /// that rounding chooses the pixel that the model was tested with.
    fn source(self, transformation: &str, position: usize) -> f64 {
        let (x, from, to) = (position as f32, self.from as f32, self.to as f32);
        let (scale, [start, end]) = (self.scale as f32, self.region.map(|edge| edge as f32));
        f64::from(match transformation {
            "half_pixel_symmetric" => {
                let offset = from / 2.0 * (1.0 - to / (scale * from));
                (f64::from(offset) + (f64::from(x) + 0.5) / f64::from(scale) - 0.5) as f32
            }
            "pytorch_half_pixel" | "align_corners" if self.to == 1 => 0.0,
            "align_corners" => x * (from - 1.0) / (to - 1.0),
            "asymmetric" => x / scale,
            "tf_half_pixel_for_nn" => (x + 0.5) / scale,
            "tf_crop_and_resize" if self.to == 1 => (start + end) / 2.0 * (from - 1.0),
            "tf_crop_and_resize" => {
                start * (from - 1.0) + x * (end - start) * (from - 1.0) / (to - 1.0)
            }
            _ => (x + 0.5) / scale - 0.5,
        })
    }

    fn clamp(self, position: f64) -> i64 {
        (position as i64).clamp(0, self.from as i64 - 1)
    }
}

/// The numbers in an input, unless it is left out or empty.
fn numbers(n: &mut Node<'_, '_>, position: usize) -> Result<Option<Vec<f64>>, Refusal> {
    let given = n.optional(position).filter(|&x| n.graph().info(x).elements() > 0);
    given.map(|x| Ok(n.known(x)?.scalars().map(Scalar::to_f64).collect())).transpose()
}

fn stretches(n: &mut Node<'_, '_>, x: Value, crops: bool) -> Result<Vec<Stretch>, Refusal> {
    let scales = match n.attribute("scales") {
        Some(scales) => Some(scales.floats.iter().copied().map(f64::from).collect()),
        None if n.opset() < 7 => {
            Some(vec![1.0, 1.0, n.float("height_scale", 1.0), n.float("width_scale", 1.0)])
        }
        None => numbers(n, if n.opset() < 11 { 1 } else { 2 })?,
    };
    let (factors, by_size) = match (scales, numbers(n, 3)?) {
        (Some(scales), None) => (scales, false),
        (None, Some(sizes)) => (sizes, true),
        _ => refuse!("it needs either scales or sizes"),
    };
    let listed = n.ints("axes").filter(|axes| !axes.is_empty());
    let axes = listed_axes(listed, n.rank(x), factors.len())?;
    let regions = if crops { numbers(n, 1)? } else { None };
    if regions.as_ref().is_some_and(|regions| regions.len() != 2 * axes.len()) {
        refuse!("its `roi` needs a start and an end for each axis");
    }
    let lens = if by_size { sizes(&n.known_ints(3)?)? } else { Vec::new() };
    let mut stretches = Vec::new();
    for (i, (&axis, &factor)) in axes.iter().zip(&factors).enumerate() {
        let from = n.len(x, axis);
        let (to, scale) = match lens.get(i) {
            Some(&to) => (to, factor / from as f64),
            None if factor == 1.0 => (from, factor),
            // Scales are float32, and so is this product: 0.7 of 10 is 7.
            None if factor > 0.0 => ((factor as f32 * from as f32) as usize, factor),
            None => refuse!("its scales must be above zero"),
        };
        let region = regions.as_ref().map_or([0.0, 1.0], |all| [all[i], all[axes.len() + i]]);
        stretches.push(Stretch { axis, from, to, scale, region });
    }
    let policy = n.choice("keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"])?;
    let choose = if policy == "not_larger" { f64::min } else { f64::max };
    let common = stretches.iter().map(|stretch| stretch.scale).reduce(choose);
    if let Some(scale) = common.filter(|_| by_size && policy != "stretch") {
        for stretch in &mut stretches {
            (stretch.scale, stretch.to) =
                (scale, (scale as f32 * stretch.from as f32).round() as usize);
        }
    }
    // ONNX Runtime copies a tensor whose shape the scales are too near 1 to change.
    if !crops && stretches.iter().all(|stretch| stretch.to == stretch.from) {
        stretches.clear();
    }
    stretches
        .retain(|s| s.to != s.from || s.from > 0 && (s.scale != 1.0 || s.region != [0.0, 1.0]));
    Ok(stretches)
}

fn resize(n: &mut Node<'_, '_>) -> Results {
    const TRANSFORMATIONS: &[&str] = &[
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
        "tf_crop_and_resize",
    ];
    let x = n.input(0)?;
    let transformation = match n.opset() {
        ..11 => "asymmetric",
        _ => n.choice("coordinate_transformation_mode", TRANSFORMATIONS)?,
    };
    let crops = transformation == "tf_crop_and_resize";
    let mode = n.choice("mode", &["nearest", "linear", "bilinear", "cubic"])?;
    let mut y = if mode == "nearest" { x } else { n.formula([x], |[x]| x.real())? };
    let (mut outside, mut repeats) = (Vec::new(), vec![1; n.rank(x)]);
    let mut stretches = stretches(n, x, crops)?;
    // Picking on an inner axis is the slower, so it comes where the tensor is smallest.
    stretches.sort_by_key(|it| (it.to > it.from, if it.to > it.from { !it.axis } else { it.axis }));
    for stretch in stretches {
        if stretch.from == 0 {
            refuse!("axis {} has no element to resize", stretch.axis);
        }
        n.spend(stretch.to / 32)?;
        let sources: Vec<_> =
            (0..stretch.to).map(|to| stretch.source(transformation, to)).collect();
        y = match mode {
            "nearest" => {
                let positions = nearest(n, stretch, &sources)?;
                match times_each(stretch, &positions) {
                    Some(times) => {
                        repeats[stretch.axis] = times;
                        y
                    }
                    None => {
                        let index = n.int64s(&[stretch.to], positions)?;
                        n.take(y, stretch.axis, &[index])?
                    }
                }
            }
            _ => interpolate(n, y, stretch, &sources, mode == "cubic")?,
        };
        if crops {
            let inside = 0.0..=(stretch.from - 1) as f64;
            let flags: Vec<_> = sources.iter().map(|source| !inside.contains(source)).collect();
            let flags = n.constant(Tensor::new([stretch.to], flags)?)?;
            outside.push(n.along(flags, stretch.axis, n.rank(y))?);
        }
    }
    y = enlarged(n, y, &repeats)?;
    let fill = n.float("extrapolation_value", 0.0);
    for outside in outside {
        y = n.formula([y, outside], |[y, outside]| y.unless(outside, fill))?;
    }
    if n.dtype(y).is_float() && !n.dtype(x).is_float() {
        // ONNX Runtime truncates plain linear ones. The nudge keeps a whole result whole.
        let truncates = mode != "cubic" && !n.flag("antialias", false);
        y = n.formula([y], |[y]| if truncates { y + y.sign() * 1e-6 } else { y.round() })?;
    }
    Ok(vec![n.cast_like(y, x)?])
}

/// How often `positions` repeats each element of the axis, if that is all it does.
fn times_each(stretch: Stretch, positions: &[i64]) -> Option<usize> {
    let times = (stretch.to / stretch.from).max(1);
    let repeats = (0..stretch.from * times).map(|position| (position / times) as i64);
    repeats.eq(positions.iter().copied()).then_some(times)
}

/// Repeats each element so many times on each axis, in one copy.
fn enlarged(n: &mut Node<'_, '_>, x: Value, repeats: &[usize]) -> Built {
    let (shape, mut own, mut repeated) = (n.shape(x), Vec::new(), Vec::new());
    for (&len, &times) in shape.iter().zip(repeats) {
        own.extend([len].into_iter().chain((times > 1).then_some(1)));
        repeated.extend([len].into_iter().chain((times > 1).then_some(times)));
    }
    let x = n.reshape(x, &own)?;
    let x = n.broadcast(x, &repeated)?;
    Ok(n.reshape(x, &Vec::from_iter(shape.iter().zip(repeats).map(|(len, times)| len * times)))?)
}

fn nearest(n: &Node<'_, '_>, stretch: Stretch, sources: &[f64]) -> Result<Vec<i64>, Refusal> {
    /// A place this near the middle of two pixels is a tie in ONNX Runtime.
    const TIE: f64 = 1e-6;
    let is_blank = n.attribute("nearest_mode").is_some_and(|mode| mode.s.is_empty());
    let rounding = match n.opset() < 11 || is_blank {
        // The model leaves it unsaid; this is what ONNX Runtime does.
        true if stretch.scale < 1.0 => "ceil",
        true => "floor",
        false => {
            n.choice("nearest_mode", &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])?
        }
    };
    let position = |&source: &f64| {
        stretch.clamp(match rounding {
            "floor" => source.floor(),
            "ceil" => source.ceil(),
            "round_prefer_ceil" => (source + 0.5 + TIE).floor(),
            _ => (source - 0.5 - TIE).ceil(),
        })
    };
    Ok(sources.iter().map(position).collect())
}

/// Keys's cubic kernel.
fn cubic_weight(distance: f64, a: f64) -> f64 {
    match distance {
        ..=1.0 => ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0,
        ..2.0 => (((distance - 5.0) * distance + 8.0) * distance - 4.0) * a,
        _ => 0.0,
    }
}

fn interpolate(
    n: &mut Node<'_, '_>,
    x: Value,
    stretch: Stretch,
    sources: &[f64],
    cubic: bool,
) -> Built {
    // Against aliasing, the kernel widens as the axis shrinks.
    let narrowing =
        if n.flag("antialias", false) && stretch.to > 0 { stretch.scale.min(1.0) } else { 1.0 };
    let radius = (if cubic { 2.0 } else { 1.0 } / narrowing).ceil();
    let taps = (2.0 * radius) as usize;
    n.spend(taps.saturating_mul(1 + stretch.to / 16))?;
    let (a, excludes) = (n.float("cubic_coeff_a", -0.75), n.flag("exclude_outside", false));
    let position = |source: f64, tap: usize| source.floor() + 1.0 - radius + tap as f64;
    let weight = |source: f64, tap: usize| {
        let distance = (position(source, tap) - source).abs() * narrowing;
        match cubic {
            _ if excludes && !(0.0..stretch.from as f64).contains(&position(source, tap)) => 0.0,
            true => cubic_weight(distance, a),
            false => (1.0 - distance).max(0.0),
        }
    };
    let total = |&source: &f64| (0..taps).map(|tap| weight(source, tap)).sum();
    let totals: Vec<f64> = sources.iter().map(total).collect();
    let each = || (0..taps).flat_map(|tap| sources.iter().zip(&totals).map(move |own| (tap, own)));
    let positions = each().map(|(tap, (&source, _))| stretch.clamp(position(source, tap)));
    let index = n.int64s(&[taps, stretch.to], positions.collect())?;
    let shares = each().map(
        |(tap, (&source, &total))| if total == 0.0 { 0.0 } else { weight(source, tap) / total },
    );
    let mut shape = vec![1; n.rank(x) + 1];
    shape[stretch.axis..][..2].copy_from_slice(&[taps, stretch.to]);
    let shares = match n.dtype(x) {
        DType::F64 => Tensor::new(shape, Vec::from_iter(shares))?,
        _ => Tensor::new(shape, Vec::from_iter(shares.map(|share| share as f32)))?,
    };
    let (shares, picked) = (n.constant(shares)?, n.take(x, stretch.axis, &[index])?);
    let sums = n.formula([picked], |[picked]| (picked * shares).sum(&[stretch.axis]))?;
    n.remove_axis(sums, stretch.axis)
}
