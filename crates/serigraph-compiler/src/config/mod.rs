//! The options, as the compiler reads them. Nothing else in this crate looks at an option.

#[cfg(feature = "train")]
mod training;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serigraph_core::TensorId;
use serigraph_options::{
    BatchSerializationMethod, ExecutionPhaseIOSchedule, ExecutionPhaseSchedule, KahnTieBreaker,
    SessionOptions, TensorStorage, VirtualGraphMode,
};

/// The order may not depend on a clock, so the time limit is counted in exchanges of neighbours.
const EXCHANGES_PER_SECOND: f64 = 1e7;

/// What the options ask of a plan. A choice that is `None` is the planner's.
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) rows: RowConfig,
    pub(crate) placement: PlacementConfig,
    pub(crate) storage: StorageConfig,
    pub(crate) order: OrderConfig,
    /// Whether an IPU's 64-bit integers are held in 32 bits.
    pub(crate) narrows_integers: bool,
    pub(crate) checks_floats: bool,
    /// The weights whose values may change, unless all may.
    variable: Option<BTreeSet<TensorId>>,
    #[cfg(feature = "train")]
    pub(crate) training: training::TrainingConfig,
}

/// How a batch is cut.
#[derive(Clone, Debug)]
pub(crate) struct RowConfig {
    /// The batches of a run.
    pub(crate) batches: usize,
    pub(crate) micro_batch: Option<usize>,
    /// The number of micro-batches.
    pub(crate) factor: Option<usize>,
    /// The inputs whose rows are not simply on the first axis.
    pub(crate) axes: BTreeMap<TensorId, Option<usize>>,
    pub(crate) independent: bool,
    /// Whether the graph is one segment of a model. It may then have other rows than the model, or
    /// none, so the options that split them hold only as far as they can.
    pub(crate) is_segment: bool,
    pub(crate) method: BatchSerializationMethod,
    /// Whether the pieces of a batch must be joined where the device, the stage or the phase changes.
    pub(crate) joins_at_device: bool,
    pub(crate) joins_at_stage: bool,
    pub(crate) joins_at_phase: bool,
}

/// Which device runs what.
#[derive(Clone, Debug)]
pub(crate) struct PlacementConfig {
    /// Those of this process.
    pub(crate) replicas: Option<usize>,
    pub(crate) mode: Option<VirtualGraphMode>,
    pub(crate) pipelining: Option<bool>,
    pub(crate) split_ratios: Vec<f32>,
    /// The numbers that patterns of node names get, for devices, stages and phases.
    pub(crate) patterns: [BTreeMap<String, usize>; 3],
    pub(crate) phases: Option<usize>,
    /// The devices of a replica that take turns at those.
    pub(crate) phase_devices: usize,
}

/// Where one kind of tensor is kept.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Location {
    storage: Option<TensorStorage>,
    /// A tensor with fewer elements stays on chip.
    least_elements: usize,
}

/// Where tensors are kept, and how those that are off chip are loaded.
#[derive(Clone, Debug)]
pub(crate) struct StorageConfig {
    pub(crate) weights: Location,
    pub(crate) activations: Location,
    /// Of single tensors, by name.
    pub(crate) overrides: BTreeMap<TensorId, TensorStorage>,
    /// The same, by the source nodes that make those which are no weights.
    pub(crate) nodes: BTreeMap<Arc<str>, TensorStorage>,
    /// Whether a product may read an off-chip weight piece by piece.
    pub(crate) in_pieces: bool,
    /// Whether the user asked for a schedule of loads, and whether it loads ahead.
    pub(crate) is_scheduled: bool,
    pub(crate) preloads: bool,
    /// Whether a phase's loads may lie among its steps.
    pub(crate) interleaves: bool,
}

/// How the steps of a program are ordered.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OrderConfig {
    pub(crate) tie_breaker: KahnTieBreaker,
    pub(crate) moves: u64,
    pub(crate) exchanges: u64,
}

impl Config {
    /// Reads `options`, which must be valid.
    pub fn new(options: &SessionOptions) -> Self {
        let updatable = || options.updatable_named_buffers().iter().cloned().collect();
        Self {
            rows: RowConfig::new(options),
            placement: PlacementConfig::new(options),
            storage: StorageConfig::new(options),
            order: OrderConfig {
                tie_breaker: options.kahn_tie_breaker(),
                moves: options.swap_limit_scheduler(),
                exchanges: (options.time_limit_scheduler() * EXCHANGES_PER_SECOND) as u64,
            },
            narrows_integers: options.enable_supported_data_type_casting(),
            checks_floats: options.enable_floating_point_checks(),
            variable: options.constant_weights().then(updatable),
            #[cfg(feature = "train")]
            training: training::TrainingConfig::new(options),
        }
    }

    /// Says where the results of source nodes are kept.
    pub fn locate_nodes(&mut self, nodes: BTreeMap<Arc<str>, TensorStorage>) {
        self.storage.nodes = nodes;
    }

    /// The same, for one of the segments of a model whose sizes come from data.
    #[must_use]
    pub fn for_segments(mut self) -> Self {
        self.rows.is_segment = true;
        self
    }

    /// Makes all weights constant but these.
    pub fn vary_only(&mut self, weights: impl IntoIterator<Item = TensorId>) {
        self.variable = Some(weights.into_iter().collect());
    }

    /// The axis that holds an input's rows, or `None` if every micro-batch gets all of it.
    pub fn row_axis(&self, input: &str) -> Option<usize> {
        self.rows.axes.get(input).copied().unwrap_or(Some(0))
    }

    pub(crate) fn is_variable(&self, weight: &str) -> bool {
        self.variable.as_ref().is_none_or(|names| names.contains(weight))
    }
}

impl RowConfig {
    fn new(options: &SessionOptions) -> Self {
        let settings = options.batch_serialization_settings();
        let is_set = |key: &str| options.is_set(&format!("batchSerializationSettings.{key}"));
        let axis = |name: &TensorId| (name.clone(), options.row_axis(name.as_str()));
        Self {
            batches: options.batches_per_step(),
            micro_batch: options.micro_batch_size(),
            factor: is_set("factor").then(|| settings.factor().max(1)),
            axes: options.row_axes().keys().map(axis).collect(),
            independent: options.independent_rows(),
            is_segment: false,
            method: settings.method(),
            // Left unset, a join is the planner's choice, which has no use for one.
            joins_at_device: settings.concat_on_virtual_graph_change()
                && is_set("concatOnVirtualGraphChange"),
            joins_at_stage: settings.concat_on_pipeline_stage_change()
                && is_set("concatOnPipelineStageChange"),
            joins_at_phase: settings.concat_on_execution_phase_change()
                && is_set("concatOnExecutionPhaseChange"),
        }
    }

    /// Whether the planner has no choice of micro-batch.
    pub(crate) fn is_fixed(&self) -> bool {
        self.micro_batch.is_some() || self.factor.is_some()
    }
}

impl PlacementConfig {
    fn new(options: &SessionOptions) -> Self {
        let sets_replicas = options.is_set("replicatedGraphCount")
            || options.is_set("enableReplicatedGraphs") && !options.enable_replicated_graphs();
        let phase_devices = match options.execution_phases() {
            None => 1,
            Some(_) if options.is_set("executionPhaseSettings.stages") => {
                options.execution_phase_settings().stages()
            }
            Some(_) => options.device_count().map_or(1, |n| (n / options.local_replicas()).max(1)),
        };
        let patterns = [
            options.node_devices(),
            options.node_pipeline_stages(),
            options.node_execution_phases(),
        ];
        let pipelines = options.enable_pipelining();
        Self {
            replicas: sets_replicas.then(|| options.local_replicas()),
            mode: options.placement_mode(),
            pipelining: (pipelines || options.is_set("enablePipelining")).then_some(pipelines),
            split_ratios: options.virtual_graph_split_ratios().to_vec(),
            patterns: patterns.map(Clone::clone),
            phases: options.execution_phases(),
            phase_devices,
        }
    }

    /// Whether the model or the patterns place the nodes.
    pub(crate) fn is_manual(&self) -> bool {
        matches!(self.mode, Some(VirtualGraphMode::Manual | VirtualGraphMode::ExecutionPhases))
    }

    /// Whether a device's stages are phases, of which one at a time has its working memory.
    pub(crate) fn runs_phases_in_series(&self) -> bool {
        self.phases.is_some() && self.pipelining != Some(true)
    }
}

impl Location {
    /// Where a tensor with this many elements is.
    pub(crate) fn of(self, elements: usize) -> Option<TensorStorage> {
        if elements < self.least_elements { Some(TensorStorage::OnChip) } else { self.storage }
    }
}

impl StorageConfig {
    fn new(options: &SessionOptions) -> Self {
        let (weights, activations) = (
            options.weight_tensor_location_settings(),
            options.activation_tensor_location_settings(),
        );
        let is_placed = options.is_set("activationTensorLocationSettings.location.storage");
        let overrides = options.tensor_location_settings_override().iter();
        let phases = options.execution_phase_settings();
        Self {
            weights: Location {
                storage: options.weight_storage(),
                least_elements: weights.min_elements_for_off_chip().max(1),
            },
            activations: Location {
                storage: is_placed.then(|| activations.location().storage()),
                least_elements: activations.min_elements_for_off_chip(),
            },
            overrides: overrides.map(|(name, at)| (name.clone(), at.storage())).collect(),
            nodes: BTreeMap::new(),
            in_pieces: options.enable_serialized_matmuls(),
            is_scheduled: options.is_set("executionPhaseSettings.weightIOSchedule")
                || options.virtual_graph_mode() == VirtualGraphMode::ExecutionPhases,
            preloads: phases.weight_io_schedule() == ExecutionPhaseIOSchedule::Preload,
            interleaves: phases.schedule() == ExecutionPhaseSchedule::Interleaving,
        }
    }
}
