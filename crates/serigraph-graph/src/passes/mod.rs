//! Rewrites from graph to graph. Each builds its result afresh, so each result is verified.

mod boundary;
mod expand;
mod finite;
mod fusion;
mod integer;
mod merge;
mod narrow;
mod recenter;
mod recognize;
mod rewrite;
mod sensitivity;
mod simplify;
mod unflatten;
mod unstable;
mod widen;

pub use expand::expand;
#[doc(hidden)]
pub use finite::check_finite;
pub use fusion::{Fusion, fusion_groups};
#[doc(hidden)]
pub use integer::{EXACT_DEPTH, integer_products};
pub use merge::merge_products;
#[doc(hidden)]
pub use narrow::{first_wide_integer, narrow_integers};
pub use recenter::recenter;
pub use recognize::recognize;
pub use rewrite::{fold_parameters, prune, subgraph};
pub use sensitivity::{Sensitivity, sensitivities, with_sensitivities};
pub use simplify::simplify;
#[doc(hidden)]
pub use unstable::{softmax_without_maximum, variance_in_one_pass};
#[doc(hidden)]
pub use widen::widen;
