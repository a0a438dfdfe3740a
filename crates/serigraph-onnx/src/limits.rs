//! What bounds the time and memory of an import. Each limit lies far above real models.

use std::ops::RangeInclusive;

/// The versions of the standard domain that are imported.
pub(crate) const OPSETS: RangeInclusive<i64> = 7..=29;

/// NumPy's limit. Some operators take time and memory by the square of the rank.
pub(crate) const LARGEST_RANK: usize = 64;

/// A larger input is data, not a shape: specialising on its values would compile for every run.
pub const LARGEST_SHAPE_INPUT: usize = 64;

/// The elements and arithmetic that all of a model's shapes are computed from.
pub(crate) const LARGEST_FOLD: u64 = 1 << 22;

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
