//! Which tensors a session returns, and how often.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use serde::{Deserialize, Serialize};
use serigraph_core::TensorId;

use crate::codec::{Codec, POSITIVE_COUNT};
use crate::{AnchorReturnType, DataFlowError, ExchangeStrategy, SessionOptions, TileSet};

/// How a tensor is returned. Make one from an [`AnchorReturnType`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Anchor {
    return_type: AnchorReturnType,
    tile_set: TileSet,
    exchange_strategy: ExchangeStrategy,
}

impl From<AnchorReturnType> for Anchor {
    fn from(return_type: AnchorReturnType) -> Self {
        Self {
            return_type,
            tile_set: TileSet::Compute,
            exchange_strategy: ExchangeStrategy::JustInTime,
        }
    }
}

impl Default for Anchor {
    fn default() -> Self {
        AnchorReturnType::default().into()
    }
}

impl Anchor {
    /// The same anchor, transferred from other tiles or at another time.
    #[must_use]
    pub fn with_exchange(self, tile_set: TileSet, exchange_strategy: ExchangeStrategy) -> Self {
        Self { tile_set, exchange_strategy, ..self }
    }

    /// Which values are returned.
    pub fn return_type(self) -> AnchorReturnType {
        self.return_type
    }

    /// The tiles from which they are transferred.
    pub fn tile_set(self) -> TileSet {
        self.tile_set
    }

    /// When they are transferred.
    pub fn exchange_strategy(self) -> ExchangeStrategy {
        self.exchange_strategy
    }
}

/// The batches in a step, and its anchors: the tensors that it returns.
///
/// Equal data flows serialise to equal bytes, and unequal ones never do, so a cache key can hash
/// those.
///
/// ```
/// use serigraph_options::{AnchorReturnType, DataFlow, SessionOptions};
///
/// let flow = DataFlow::new(4)?
///     .with_anchor("logits", AnchorReturnType::All)?
///     .with_anchor("loss", AnchorReturnType::EveryN(2))?;
/// let mut options = SessionOptions::default();
/// options.set_enable_replicated_graphs(true).set_replicated_graph_count(2)?;
///
/// assert_eq!(flow.anchor_shape("logits", &[1, 10], &options), Some(vec![4, 2, 1, 10]));
/// assert_eq!(flow.anchor_shape("loss", &[], &options), Some(vec![2, 2]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "UncheckedDataFlow")]
pub struct DataFlow {
    batches_per_step: usize,
    anchors: BTreeMap<TensorId, Anchor>,
}

#[derive(Deserialize)]
struct UncheckedDataFlow {
    batches_per_step: usize,
    anchors: BTreeMap<TensorId, Anchor>,
}

impl TryFrom<UncheckedDataFlow> for DataFlow {
    type Error = DataFlowError;

    fn try_from(unchecked: UncheckedDataFlow) -> Result<Self, DataFlowError> {
        let empty = Self::new(unchecked.batches_per_step)?;
        unchecked.anchors.into_iter().try_fold(empty, |flow, (id, how)| flow.with_anchor(id, how))
    }
}

impl DataFlow {
    /// A step of this many batches that returns nothing yet.
    pub fn new(batches_per_step: usize) -> Result<Self, DataFlowError> {
        if !batches_per_step.within(POSITIVE_COUNT) {
            return Err(DataFlowError::BatchesPerStep { batches_per_step });
        }
        Ok(Self { batches_per_step, anchors: BTreeMap::new() })
    }

    /// Returns one more tensor.
    pub fn with_anchor(
        mut self,
        tensor: impl Into<TensorId>,
        anchor: impl Into<Anchor>,
    ) -> Result<Self, DataFlowError> {
        let (tensor, anchor, batches_per_step) =
            (tensor.into(), anchor.into(), self.batches_per_step);
        if let AnchorReturnType::EveryN(period) = anchor.return_type
            && !batches_per_step.is_multiple_of(period)
        {
            return Err(DataFlowError::Period { tensor, period, batches_per_step });
        }
        match self.anchors.entry(tensor) {
            Entry::Occupied(known) if *known.get() != anchor => {
                return Err(DataFlowError::Conflict { tensor: known.key().clone() });
            }
            entry => entry.or_insert(anchor),
        };
        Ok(self)
    }

    /// The batches in a step.
    pub fn batches_per_step(&self) -> usize {
        self.batches_per_step
    }

    /// How a tensor is returned, if it is.
    pub fn anchor(&self, tensor: &str) -> Option<Anchor> {
        self.anchors.get(tensor).copied()
    }

    /// The anchors, in the order of their names.
    pub fn anchors(&self) -> impl ExactSizeIterator<Item = (&TensorId, Anchor)> {
        self.anchors.iter().map(|(tensor, anchor)| (tensor, *anchor))
    }

    /// The shape of the host's buffer for an input whose micro-batch has `shape`.
    ///
    /// It leads with the batches per step, the accumulation factor and the local replicas,
    /// leaving out any that is 1.
    pub fn input_shape(&self, shape: &[usize], options: &SessionOptions) -> Vec<usize> {
        self.host_shape(AnchorReturnType::All, shape, options)
    }

    /// The shape of the host's buffer for an anchor, or `None` if the tensor is not one.
    ///
    /// It is [that of an input](Self::input_shape), with only the batches that are returned.
    /// `Final` and `Sum` lead with the replicas alone.
    pub fn anchor_shape(
        &self,
        tensor: &str,
        shape: &[usize],
        options: &SessionOptions,
    ) -> Option<Vec<usize>> {
        Some(self.host_shape(self.anchor(tensor)?.return_type, shape, options))
    }

    fn host_shape(
        &self,
        return_type: AnchorReturnType,
        shape: &[usize],
        options: &SessionOptions,
    ) -> Vec<usize> {
        let accumulated = options.effective_accumulation_factor().unwrap_or(1);
        let (batches, micro_batches) = match return_type {
            AnchorReturnType::All => (self.batches_per_step, accumulated),
            AnchorReturnType::EveryN(period) => (self.batches_per_step / period, accumulated),
            AnchorReturnType::Final | AnchorReturnType::Sum => (1, 1),
        };
        let leading = [batches, micro_batches, options.local_replicas()];
        leading.into_iter().filter(|&size| size != 1).chain(shape.iter().copied()).collect()
    }
}

impl SessionOptions {
    /// `batchesPerStep` and `anchors`, as one value.
    pub fn data_flow(&self) -> Result<DataFlow, DataFlowError> {
        let empty = DataFlow::new(self.batches_per_step())?;
        self.anchors().iter().try_fold(empty, |flow, (id, &how)| flow.with_anchor(id.clone(), how))
    }

    /// Sets `batchesPerStep` and `anchors`. An anchor's tile set and exchange strategy have no
    /// effect, and a warning says so.
    pub fn set_data_flow(&mut self, flow: &DataFlow) -> &mut Self {
        for (id, _) in flow.anchors().filter(|&(_, how)| how != how.return_type.into()) {
            tracing::warn!(
                "the tile set and exchange strategy of the anchor \"{id}\" have no effect"
            );
        }
        self.batches_per_step.set(flow.batches_per_step);
        self.anchors.set(flow.anchors().map(|(id, how)| (id.clone(), how.return_type)).collect());
        self
    }
}
