//! Rewrites from graph to graph. The nodes that they add obey the shape rules.

mod attention;
mod boundary;
mod expand;
mod finite;
mod fusion;
mod halve;
mod integer;
mod merge;
mod narrow;
mod pastless;
mod quantized_moves;
mod recenter;
mod recognize;
mod rewrite;
mod sensitivity;
mod simplify;
mod unflatten;
mod unstable;
mod widen;

pub use boundary::from_inputs;
pub use expand::{expand, expand_nodes};
pub use fusion::{Fusion, fusion_groups, fusion_groups_keeping};
pub use integer::integer_products;
pub use merge::merge_products;
pub use pastless::without_past;
pub use quantized_moves::quantized_moves;
pub use recenter::recenter;
pub use recognize::recognize;
pub use rewrite::{fold_parameters, prune, same_results, subgraph};
pub use sensitivity::{sensitivities, with_sensitivities};
pub use simplify::simplify;
pub use widen::widen;

pub use crate::ir::Sensitivity;

/// The rewrites by which the compiler obeys the options on numbers, and chooses their width. They are not stable.
#[doc(hidden)]
pub mod numerics {
    pub use super::finite::check_finite;
    pub use super::halve::halve_exact_weights;
    pub use super::narrow::{first_wide_integer, narrow_integers};
    pub use super::unstable::{softmax_without_maximum, variance_in_one_pass};
}
