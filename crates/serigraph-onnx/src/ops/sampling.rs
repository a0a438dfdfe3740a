//! Operators that read images at places that are computed at run time.

use crate::host::{HostOp, Regions};
use serigraph_core::DType;
use serigraph_graph::{Op, ReduceOp, UnaryOp, Value, Window};

use super::rearranging::mirrored;
use super::reduction::shifted;
use super::windows::{add_bias, groups, setting, spatial, stops, tap_positions, windows};
use super::{Results, Table, one};
use crate::error::{Refusal, refuse};
use crate::file::tensor::sizes;
use crate::node::Node;
use crate::node::formula::{Operand, Term};

pub(super) const TABLE: Table = &[
    ("AffineGrid", affine_grid),
    ("DeformConv", deformable_conv),
    ("GridSample", grid_sample),
    ("MaxRoiPool", max_roi_pool),
    ("RoiAlign", roi_align),
];

type Built = Result<Value, Refusal>;

/// A position on one axis, as a whole float, and its weight.
type Tap = [Value; 2];

/// What lies beyond an image's edge.
#[derive(Clone, Copy)]
enum Edge {
    Zeros,
    Repeated,
    /// The mirrors stand on the outer elements' centres if `centered`, else on their far sides.
    Mirrored {
        centered: bool,
    },
}

impl Edge {
    /// The index of `position`. With `Zeros`, the axis has gained a zero at each end.
    fn index(self, position: Term<'_>, len: usize) -> Term<'_> {
        let len = len as f64;
        let index = match self {
            Self::Zeros => position.clamp(-1, len) + 1,
            Self::Repeated => position.clamp(0, len - 1.0),
            Self::Mirrored { centered: true } => mirrored(position, len as i64 - 1),
            Self::Mirrored { centered: false } => mirrored(position + 0.5, len as i64) - 0.5,
        };
        index.cast(DType::I64)
    }
}

fn linear_taps(n: &mut Node<'_, '_>, position: Value) -> Result<Vec<Tap>, Refusal> {
    let taps = n.formulas([position], |[position]| {
        let low = position.floor();
        [low, 1.0 - (position - low), low + 1, position - low]
    })?;
    Ok(taps.as_chunks().0.to_vec())
}

/// Keys's cubic kernel, with the coefficient that `GridSample` fixes.
fn cubic_taps(n: &mut Node<'_, '_>, position: Value) -> Result<Vec<Tap>, Refusal> {
    const A: f64 = -0.75;
    let tap = |offset: i64| {
        n.formulas([position], |[position]| {
            let at = position.floor() + offset;
            let d = (at - position).abs();
            match offset {
                0 | 1 => [at, (d * (A + 2.0) - (A + 3.0)) * d * d + 1],
                _ => [at, (((d - 5) * d + 8) * d - 4) * A],
            }
        })
    };
    (-1..3).map(tap).collect()
}

/// Reads `images: [rows, channels, spatial…]` at `row` and at every choice of one tap for each
/// spatial axis, and combines the weighted reads, also along the first `pooled` axes of the taps. The
/// result has their other axes, then the channels.
fn sample(
    n: &mut Node<'_, '_>,
    images: Value,
    row: Value,
    taps: &[Vec<Tap>],
    edge: Edge,
    (combine, pooled): (ReduceOp, usize),
) -> Built {
    let lens = spatial(n, images)?;
    if lens.contains(&0) {
        refuse!("its images of shape {:?} are empty", n.shape(images));
    }
    let mut images = n.widened(images)?;
    images = n.move_axis(images, 1, lens.len() + 1)?;
    n.spend(taps.iter().fold(1, |corners, taps| taps.len().saturating_mul(corners)))?;
    // The choices for each spatial axis lie on a leading axis of their own.
    let row = n.regroup(row, 0..0, &vec![1; lens.len()])?;
    let (mut indices, mut product) = (vec![row], n.number(images, 1.0)?);
    for (axis, (taps, &len)) in taps.iter().zip(&lens).enumerate() {
        if matches!(edge, Edge::Zeros) {
            images = n.pad_axis(images, axis + 1, [1, 1], 0.0)?;
        }
        let mut choices = vec![1; lens.len()];
        choices[axis] = taps.len();
        let parts = n.broadcast_together(taps.as_flattened())?;
        let mut stacked = |first: usize| {
            let all = n.stack(&Vec::from_iter(parts[first..].iter().step_by(2).copied()), 0)?;
            n.regroup(all, 0..1, &choices)
        };
        let (position, weight) = (stacked(0)?, stacked(1)?);
        indices.push(n.formula([position], |[position]| edge.index(position, len))?);
        product = n.formula([weight], |[weight]| weight.like(images) * product)?;
    }
    let (read, weights) = (n.take(images, 0, &indices)?, n.insert_axis(product, n.rank(product))?);
    let axes = Vec::from_iter(0..lens.len() + pooled);
    let combined = n.formula([read], |[read]| (read * weights).reduce(combine, &axes))?;
    n.regroup(combined, 0..axes.len(), &[])
}

fn grid_sample(n: &mut Node<'_, '_>) -> Results {
    let [x, grid] = n.inputs()?;
    let (lens, shape) = (spatial(n, x)?, n.shape(grid));
    let last = lens.len() + 1;
    if shape.len() != n.rank(x) || shape[0] != n.len(x, 0) || shape[last] != lens.len() {
        refuse!("its grid {shape:?} does not fit its input {:?}", n.shape(x));
    }
    let mode = n.choice("mode", &["linear", "bilinear", "nearest", "cubic", "bicubic"])?;
    let centered = n.flag("align_corners", false);
    let edge = match n.choice("padding_mode", &["zeros", "border", "reflection"])? {
        "zeros" => Edge::Zeros,
        "border" => Edge::Repeated,
        _ => Edge::Mirrored { centered },
    };
    let mut taps = Vec::new();
    for (axis, &len) in lens.iter().enumerate() {
        // The grid lists the innermost axis first.
        let unit = n.at(grid, last, lens.len() - 1 - axis)?;
        let position = n.formula([unit], |[unit]| match centered {
            true => (unit.widened() + 1) * 0.5 * (len as f64 - 1.0),
            false => ((unit.widened() + 1) * len as f64 - 1) * 0.5,
        })?;
        taps.push(match mode {
            "nearest" => vec![n.formulas([position], |[at]| [at.round(), 1.beside(at)])?],
            "cubic" | "bicubic" => cubic_taps(n, position)?,
            _ => linear_taps(n, position)?,
        });
    }
    let images = n.formula([x], |[x]| if mode == "nearest" { x } else { x.real() })?;
    let row = n.iota(DType::I64, &shape[..last], 0)?;
    let y = sample(n, images, row, &taps, edge, (ReduceOp::Sum, 0))?;
    let y = n.move_axis(y, last, 1)?;
    one(n.cast_like(y, x))
}

fn affine_grid(n: &mut Node<'_, '_>) -> Results {
    let (theta, size) = (n.input(0)?, sizes(&n.known_ints(1)?)?);
    let [rows, _, ref lens @ ..] = size[..] else { refuse!("its size {size:?} is not an image's") };
    if !matches!(lens.len(), 2 | 3) {
        refuse!("its images must have 2 or 3 spatial axes");
    }
    let rank = lens.len();
    n.expect("theta", theta, &[rows, rank, rank + 1])?;
    let wide = n.widened(theta)?;
    let matrix = n.regroup(wide, 1..1, &vec![1; rank])?;
    let centered = n.flag("align_corners", false);
    let term = |n: &mut Node<'_, '_>, axis: usize, all: usize, column: Value, grid: Value| {
        let (len, dtype) = (lens[axis], n.dtype(wide));
        let position = n.positions(dtype, len, axis + 1, all)?;
        n.formula([position], |[position]| {
            let unit = match centered {
                true => position * 2 / (len.max(2) - 1) as f64 - 1,
                false => (position * 2 + 1) / len as f64 - 1,
            };
            unit * column + grid
        })
    };
    // A line of points is one axis for the sums that make the grid large, as a point fills no vector.
    let (across, shift) = (n.at(matrix, rank + 2, 0)?, n.at(matrix, rank + 2, rank)?);
    let line = term(n, rank - 1, rank + 2, across, shift)?;
    let (shape, mut grid) = (n.shape(line), n.merge_axes(line, rank)?);
    for axis in 0..rank - 1 {
        let column = n.at(matrix, rank + 2, rank - 1 - axis)?;
        let column = n.broadcast(column, &shape)?;
        let column = n.merge_axes(column, rank)?;
        grid = term(n, axis, rank + 1, column, grid)?;
    }
    let grid = n.reshape(grid, &[&[rows], lens, &[rank]].concat())?;
    one(n.cast_like(grid, theta))
}

fn deformable_conv(n: &mut Node<'_, '_>) -> Results {
    let [x, w, offsets] = n.inputs()?;
    let (lens, kernel) = (spatial(n, x)?, spatial(n, w)?);
    let windows = windows(n, x, &kernel)?;
    let outs: Vec<_> = windows.iter().zip(&lens).map(|(window, &len)| stops(window, len)).collect();
    let (rows, rank, parts) = (n.len(x, 0), lens.len(), n.count("offset_group", Some(1), 1)?);
    let taps_in_all = parts.saturating_mul(kernel.iter().product());
    let per_tap = |count: usize| [&[rows, taps_in_all.saturating_mul(count)], &outs[..]].concat();
    let offsets = n.expect("offset", offsets, &per_tap(rank))?;

    // Each group of channels that shares its offsets becomes an image of its own.
    let images = n.split_axis(x, 1, parts)?;
    let images = n.merge_axes(images, 0)?;
    let leading = [&[n.len(images, 0)], &kernel[..]].concat();
    let (offsets, shape) = (
        n.regroup(offsets, 0..2, &[&leading[..], &[rank]].concat())?,
        [leading, outs.clone()].concat(),
    );
    let mut taps = Vec::new();
    for (axis, regular) in tap_positions(n, &windows, &lens)?.into_iter().enumerate() {
        let offset = n.at(offsets, 1 + rank, axis)?;
        let offset = n.widened(offset)?;
        let position = n.formula([regular], |[regular]| regular.like(offset) + offset)?;
        taps.push(linear_taps(n, position)?);
    }
    let row = n.iota(DType::I64, &shape, 0)?;
    let mut read = sample(n, images, row, &taps, Edge::Zeros, (ReduceOp::Sum, 0))?;
    if let Some(mask) = n.optional(4) {
        let (mask, shape) = (n.expect("mask", mask, &per_tap(1))?, [&shape[..], &[1]].concat());
        read = n.formula([mask], |[mask]| mask.widened().reshape(&shape) * read)?;
    }

    // With the taps as channels, what is left is a convolution of single elements.
    let (read, filters) = (n.move_axis(read, shape.len(), 1)?, n.widened(w)?);
    let depth = |n: &Node<'_, '_>, x| n.shape(x)[1..2 + rank].iter().product::<usize>();
    let columns = n.regroup(read, 0..2 + rank, &[rows, depth(n, read).saturating_mul(parts)])?;
    let filters = n.regroup(filters, 1..2 + rank, &[vec![depth(n, w)], vec![1; rank]].concat())?;
    let op = Op::Conv { windows: vec![Window::of_size(1); rank], groups: groups(n)? };
    let y = n.push(op, &[columns, filters])?;
    let y = add_bias(n, y, n.optional(3))?;
    one(n.cast_like(y, x))
}

/// Columns `first` and `first + 2` of `boxes`, scaled to the image, as `[boxes, 1, 1]`.
fn box_sides(n: &mut Node<'_, '_>, boxes: Value, first: usize) -> Result<[Value; 2], Refusal> {
    let scale = n.float("spatial_scale", 1.0);
    let mut side = |column| {
        let side = n.at(boxes, 1, column)?;
        let side = n.along(side, 0, 3)?;
        n.formula([side], |[side]| side.widened() * scale)
    };
    Ok([side(first)?, side(first + 2)?])
}

fn roi_align(n: &mut Node<'_, '_>) -> Results {
    let [x, boxes, rows] = n.inputs()?;
    let ([_, _, height, width], [count]) = (n.dims(x)?, n.dims(rows)?);
    let (boxes, samples) =
        (n.expect("rois", boxes, &[count, 4])?, n.count("sampling_ratio", Some(0), 0)?);
    let choices = ["half_pixel", "output_half_pixel"];
    let shifted =
        n.opset() >= 16 && n.choice("coordinate_transformation_mode", &choices)? == "half_pixel";
    let bins = [n.count("output_height", Some(1), 1)?, n.count("output_width", Some(1), 1)?];
    let averages = n.choice("mode", &["avg", "max"])? == "avg";
    // A count of boxes that a segment has just found is not worth a program of its own.
    if samples == 0 || n.follows_a_segment() && n.dtype(x) != DType::F64 {
        if height == 0 || width == 0 {
            refuse!("its images of shape {:?} are empty", n.shape(x));
        }
        let scale = n.float("spatial_scale", 1.0) as f32;
        let op = HostOp::Align(Regions { bins, samples, scale, is_shifted: shifted, averages });
        let images = n.move_axis(x, 1, 3)?;
        let operands =
            [n.cast(images, DType::F32)?, n.cast(boxes, DType::F32)?, n.cast(rows, DType::I64)?];
        let pooled = n.on_host(op, &operands, None)?[0];
        let pooled = n.cast_like(pooled, x)?;
        return one(n.move_axis(pooled, 3, 1));
    }
    let mut taps = Vec::new();
    for (axis, len) in [height, width].into_iter().enumerate() {
        let [start, end] = box_sides(n, boxes, 1 - axis)?;
        let steps = bins[axis] * samples;
        // The axes are a bin's samples down and across, the boxes, and their bins down and across.
        let sample = n.positions(n.dtype(start), samples, axis, 5)?;
        let bin = n.positions(n.dtype(start), bins[axis], axis + 3, 5)?;
        let step = n.formula([bin], |[bin]| bin * samples as f64 + sample)?;
        let [position, inside] = n.formulas([start, end, step], |[start, end, step]| {
            let (start, size) =
                if shifted { (start - 0.5, end - start) } else { (start, (end - start).max(1)) };
            let position = start + (step + 0.5) * size / steps as f64;
            [position.clamp(0, len as f64 - 1.0), position.ge(-1) & position.le(len as f64)]
        })?;
        let mut own = linear_taps(n, position)?;
        for [_, weight] in &mut own {
            *weight = n.formula([*weight, inside], |[weight, inside]| weight.unless(!inside, 0))?;
        }
        taps.push(own);
    }
    let (row, combine) =
        (n.along(rows, 2, 5)?, if averages { ReduceOp::Sum } else { ReduceOp::Max });
    let pooled = sample(n, x, row, &taps, Edge::Repeated, (combine, 2))?;
    let divisor = if averages { (samples as f64).powi(2) } else { 1.0 };
    let pooled = n.formula([pooled], |[pooled]| (pooled / divisor).like(x))?;
    one(n.move_axis(pooled, 3, 1))
}

/// Where the bins of each box start and end on one axis of an image, as `[boxes, bins down, bins
/// across]`, of which the other has size 1.
type Bins = [Value; 2];

/// An empty bin gives zero.
fn max_roi_pool(n: &mut Node<'_, '_>) -> Results {
    let [x, boxes] = n.inputs()?;
    let ([rows, _, height, width], [count, _]) = (n.dims(x)?, n.dims(boxes)?);
    n.required("pooled_shape")?;
    let (boxes, bins) = (n.expect("rois", boxes, &[count, 5])?, setting(n, "pooled_shape", 2, 1)?);
    let row = n.at(boxes, 1, 0)?;
    let row = n.cast(row, DType::I64)?;
    let mut edges = |axis: usize, len: usize| {
        let [start, end] = box_sides(n, boxes, 2 - axis)?;
        let bin = n.positions(n.dtype(start), bins[axis], axis + 1, 3)?;
        n.formulas([start, end, bin], |[start, end, bin]| {
            let [start, end] = [start, end].map(|side| (side.abs() + 0.5).floor() * side.sign());
            let size = (end - start + 1).max(1) / bins[axis] as f64;
            [(bin * size).floor(), ((bin + 1) * size).unary(UnaryOp::Ceil)]
                .map(|edge| (edge + start).clamp(0, len as f64))
        })
    };
    let edges = [edges(0, height)?, edges(1, width)?];
    // Each way holds about so many images.
    let levels = height
        .checked_ilog2()
        .zip(width.checked_ilog2())
        .map(|(down, across)| (down + 1) * (across + 1));
    let y = match levels.is_some_and(|levels| {
        rows.saturating_mul(2 * levels as usize) < count.saturating_mul(bins[0])
    }) {
        true => greatest_by_table(n, x, row, edges)?,
        false => greatest_by_masks(n, x, row, edges)?,
    };
    one(n.formula([y], |[y]| y.unless(y.equals(f64::NEG_INFINITY), 0)))
}

/// Each axis in turn is masked to each bin and reduced.
fn greatest_by_masks(n: &mut Node<'_, '_>, x: Value, row: Value, edges: [Bins; 2]) -> Built {
    let mut y = n.take(x, 0, &[row])?;
    for (axis, [low, high]) in (2..).zip(edges) {
        let mut shape = [n.len(y, 0), 1, 1, 1, 1];
        shape[axis] = n.len(low, axis - 1);
        let at = n.positions(n.dtype(low), n.len(y, axis), axis + 1, 5)?;
        let spread = n.insert_axis(y, axis)?;
        y = n.formula([spread, low, high, at], |[spread, low, high, at]| {
            let inside = at.ge(low.reshape(&shape)) & at.lt(high.reshape(&shape));
            spread.unless(!inside, f64::NEG_INFINITY).reduce(ReduceOp::Max, &[axis + 1])
        })?;
        y = n.remove_axis(y, axis + 1)?;
    }
    Ok(y)
}

/// A table holds the greatest of every rectangle whose sides are powers of two, and four of those
/// cover any bin.
fn greatest_by_table(n: &mut Node<'_, '_>, x: Value, row: Value, edges: [Bins; 2]) -> Built {
    let (mut table, mut indices) = (n.move_axis(x, 1, 3)?, vec![n.along(row, 0, 3)?]);
    for (axis, [low, high]) in edges.into_iter().enumerate() {
        let (place, len, mut levels) = (2 * axis + 1, n.len(x, axis + 2), vec![table]);
        for level in 0..len.ilog2() as usize {
            let later = shifted(n, levels[level], place, 1 << level, true, f64::NEG_INFINITY)?;
            levels.push(n.formula([later], |[later]| later.max(levels[level]))?);
        }
        table = n.stack(&levels, place)?;
        let corner = n.positions(n.dtype(low), 2, axis, 5)?;
        indices.extend(n.formulas([low, high], |[low, high]| {
            let fits =
                (1..levels.len()).map(|level| (high - low).ge((1usize << level) as f64).like(low));
            let (level, side) = fits.fold((0.beside(low), 1.beside(low)), |(level, side), fits| {
                (level + fits, side * (fits + 1))
            });
            let first = (low + (high - side - low) * corner).clamp(0, len as f64 - 1.0);
            [level, first].map(|index| index.cast(DType::I64))
        })?);
    }
    let ([[top, bottom], [left, right]], corners) = (edges, n.take(table, 0, &indices)?);
    let is_empty =
        n.formula([bottom, right], |[bottom, right]| !(bottom.gt(top) & right.gt(left)))?;
    let is_empty = n.insert_axis(is_empty, 3)?;
    let y = n.formula([corners, is_empty], |[corners, is_empty]| {
        corners.reduce(ReduceOp::Max, &[0, 1]).unless(is_empty, 0)
    })?;
    let y = n.regroup(y, 0..2, &[])?;
    n.move_axis(y, 3, 1)
}
