//! What bounds the time and memory of an import. Each limit lies far above real models.

use std::ops::RangeInclusive;

/// The versions of the standard domain that are imported.
pub(crate) const OPSETS: RangeInclusive<i64> = 1..=29;

/// NumPy's limit. Some operators take time and memory by the square of the rank.
pub(crate) const LARGEST_RANK: usize = 64;

/// A larger input is data, not a shape: specialising on its values would compile for every run.
pub const LARGEST_SHAPE_INPUT: usize = 64;

/// The elements and arithmetic that all of a model's shapes are computed from.
pub(crate) const LARGEST_FOLD: u64 = 1 << 22;

/// The elements of a constant that a selection is made from at import, and not in each run.
pub(crate) const LARGEST_SELECTION_FOLD: usize = 1 << 12;

/// A loop of a few trips is unrolled, which spares each trip a segment of its own, unless its trips
/// have made this many primitives.
pub(crate) const MOST_UNROLLED_TRIPS: usize = 8;
pub(crate) const MOST_UNROLLED_NODES: usize = 1 << 12;

/// The votes of an ensemble's leaves, where each has as many as the widest.
pub(crate) const MOST_VOTES: usize = 1 << 28;

/// A `Constant` node with more elements than this is a weight, and stays out of the programs.
pub(crate) const LARGEST_INLINE_CONSTANT: usize = 64;

/// How deep subgraphs and function calls may lie within each other.
pub(crate) const DEEPEST_NESTING: usize = 32;

/// The primitives of an imported graph, and the ONNX nodes that are visited to make them, once
/// functions are inlined and loops unrolled. One with many axes, operands or constant bytes
/// counts as several.
pub(crate) const MOST_NODES: usize = 1 << 18;

/// A window's size, stride, dilation or padding, or a count of heads, groups or blocks. Below
/// this, arithmetic on a few of them cannot overflow.
pub(crate) const LARGEST_SETTING: usize = 1 << 24;
