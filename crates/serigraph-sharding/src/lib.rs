//! Sharding plans: which tensors are cut into shards, along which axis, and how large each is.
//!
//! A [`ShardingPlan`] works with any graph type that implements [`TensorLookup`].
//!
//! ```
//! use std::collections::HashMap;
//!
//! use serigraph_core::{DType, TensorId, TensorInfo};
//! use serigraph_sharding::{AxisSplit, ShardTensorInfo, ShardingMethod, ShardingPlan};
//!
//! let rows = |count: usize| TensorInfo::new(DType::F32, [count, 8]);
//! let mut plan = ShardingPlan::new(ShardingMethod::StaticShard);
//!
//! // Describe shards that are yet to be made: ten rows of `x`, four at a time.
//! let split = AxisSplit::by_size(10, 4)?;
//! plan.insert_info("x".into(), ShardTensorInfo::split("x".into(), rows(10)?, 0, &split)?)?;
//! assert_eq!(plan.info("x").and_then(|x| x.shard_range(2)), Some(8..10));
//!
//! // Or name shards that a graph already has. Their shapes show the axis.
//! let graph: HashMap<TensorId, TensorInfo> = HashMap::from([
//!     ("y".into(), rows(10)?),
//!     ("y0".into(), rows(4)?),
//!     ("y1".into(), rows(4)?),
//!     ("y2".into(), rows(2)?),
//! ]);
//! plan.insert_ids("y".into(), vec!["y0".into(), "y1".into(), "y2".into()], &graph)?;
//! assert_eq!(plan.info("y").and_then(|y| y.axis()), Some(0));
//!
//! assert_eq!(plan.total_shards(), 3);
//! assert!(!plan.can_loop(), "one loop body cannot take both four rows and two");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! For Serigraph's own graphs, [`axis_flow`] is each primitive's sharding rule, and a
//! [`BatchSplit`] follows the rows through a whole graph by those rules. It gives the plans for
//! the inputs and outputs, and the graph that runs one shard. [`serialize_batch`] rewrites any
//! graph, even one that mixes rows, to take them a piece at a time. [`place_stages`] chooses where
//! to cut a graph between devices, and [`Stages`] gives the graph of each part.

mod axis_split;
mod batch;
mod copy;
mod error;
mod lift;
mod lookup;
mod method;
mod packing;
mod pieces;
mod placing;
mod plan;
mod roots;
mod rules;
mod serialize;
mod settings;
mod shard_graph;
mod shard_info;
mod stage_cut;
mod stages;

pub use axis_split::AxisSplit;
pub use batch::{BatchSplit, RowsMix};
pub use error::{ShardingError, StageError};
pub use lift::LiftError;
pub use lookup::TensorLookup;
pub use method::ShardingMethod;
pub use plan::{ShardIdMap, ShardInfoMap, ShardingPlan};
pub use rules::{AxisFlow, axis_flow};
pub use serialize::{Serialized, serialize_batch};
pub use settings::ShardOpSettings;
pub use shard_info::{ShardTensorInfo, ShardTensorType};
pub use stage_cut::{Balance, place_stages};
pub use stages::{Port, Stage, Stages};

/// What Serigraph's other crates need of this one. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::lift::lift_rows;
    pub use crate::packing::{BinShape, InputRole, PackError, TABLES, pack_rows};
    pub use crate::placing::{complete_placement, replace_placement};
    pub use crate::shard_graph::FIRST_ROW;
    pub use crate::stage_cut::cut_evenly;
}
