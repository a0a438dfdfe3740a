//! Why a split, a plan or a placement is refused.

use serigraph_core::{TensorId, TensorInfo};
use serigraph_graph::GraphError;

/// Why a split or a plan is refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum ShardingError {
    #[error("there are no shards; ask for at least one")]
    NoShards,
    #[error("the shard size is 0; use a size of at least 1")]
    ZeroShardSize,
    #[error("an axis of length {len} cannot be cut into {parts} shards; use fewer shards")]
    TooManyShards { len: usize, parts: usize },
    #[error("the split axis is too long to address; use smaller sizes")]
    Overflow,
    #[error("tensor `{id}` is {whole}, which has no axis {axis}; choose an axis below its rank")]
    NoSuchAxis { id: TensorId, whole: TensorInfo, axis: usize },
    #[error(
        "the shards of `{id}` add up to {covered} along axis {axis}, but it is {whole}; \
         make them cover that axis exactly"
    )]
    WrongLength { id: TensorId, whole: TensorInfo, axis: usize, covered: usize },
    #[error(
        "shard `{shard}` is {info}, which is no piece of `{id}`, {whole}; \
         keep the element type and cut all shards along one axis"
    )]
    NotAPiece { id: TensorId, whole: TensorInfo, shard: TensorId, info: TensorInfo },
    #[error("tensor `{id}` holds booleans, to which no offset can be added; cast it to integers")]
    BoolOffset { id: TensorId },
    #[error("the graph has no tensor `{id}`; add it before naming it in a plan")]
    UnknownTensor { id: TensorId },
    #[error("the plan already shards `{id}` in another way; remove that entry first")]
    Conflict { id: TensorId },
    #[error("`{id}` has {count} shards in a plan of {total}; give it {total} shards, or one")]
    CountMismatch { id: TensorId, count: usize, total: usize },
}

/// Why a graph cannot be split into stages.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum StageError {
    #[error(
        "node `{node}` is in pipeline stage {stage}, but reads what a later stage or device makes; \
         give it a later stage"
    )]
    Backwards { node: String, stage: u32 },
    #[error(
        "node `{node}` is in execution phase {phase}, but reads from a later one; raise its phase"
    )]
    EarlyPhase { node: String, phase: u32 },
    #[error(
        "node `{node}` is in execution phase {phase}; raise `executionPhaseSettings.phases` above that"
    )]
    NoSuchPhase { node: String, phase: u32 },
    #[error(transparent)]
    Graph(#[from] GraphError),
}
