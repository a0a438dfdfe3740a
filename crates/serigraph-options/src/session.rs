//! The declaration of every top-level option.

use std::collections::{BTreeMap, BTreeSet};

use serigraph_core::{DeviceType, IpuVersion, TensorId};

use crate::codec::{ANY, COUNT, Limits, NOT_NEGATIVE, POSITIVE_COUNT};
use crate::declare::options;
use crate::effect::{
    CODELETS, CROSSING, IO_TILES, OBEYED, OUTLINING, POPART_IR, POPLAR_DUMPS, POPLAR_TUNING,
    PRECISION, Support, TRAINING, no_effect, not_supported,
};
use crate::role::Feature;
use crate::role::Role::{EngineFlags, Ignored, Planned, Program, UnlessOff};
use crate::{
    AccumulateOuterFragmentSettings, AnchorReturnType, AutodiffSettings,
    AutomaticLossScalingSettings, BatchSerializationSettings, ByteSize, ComputePrecision,
    DeveloperSettings, ExecutionPhaseSettings, ExperimentalSettings, Instrumentation,
    KahnTieBreaker, MeanReductionStrategy, MergeVarUpdateType, PaddleSettings, PartialsType,
    RecomputationType, ReductionType, ReplicatedCollectivesSettings, ReplicatedTensorSharding,
    SubgraphCopyingStrategy, SyntheticDataMode, TensorLocation, TensorLocationSettings,
    TensorStorage, VirtualGraphMode,
};

const THREADS: Limits = Limits { min: 1.0, max: 4096.0 };
const DEVICES: Limits = Limits { min: 1.0, max: (1 << 30) as f64 };
const TILES: Limits = Limits { min: 1.0, max: 65536.0 };
const AXIS: Limits = Limits { min: -1.0, max: 63.0 };

const CYCLE_COUNTER: Support = not_supported("no cycles are counted");
const ALIAS_CHECKS: Support = no_effect("it checks PopART's own operators");

options! {
    /// The options of a session: PopART's, Paddle's and Serigraph's own.
    ///
    /// Each has a getter and a setter under its snake_case name, and remembers whether it was set.
    /// Two sets of options are equal when the same options are set, to the same values.
    pub struct SessionOptions with paddle_defaults {
        /// The kind of device to run on. When unset, the environment decides, and otherwise it is
        /// the CPU.
        "deviceType" => optional device_type: Option<DeviceType> = None; Program, OBEYED;
        /// The number of devices, over all replicas. When unset, it is the replicas times their
        /// stages.
        "deviceCount" => optional device_count: Option<usize> = None, in DEVICES;
            Program, OBEYED;
        /// The most memory that a session uses: of each device's own, or on the CPU of the host's. When
        /// unset, all of the device's, or of a container's.
        "memory" => optional memory: Option<ByteSize> = None; Program, OBEYED;
        /// The architecture of a simulated or offline IPU. When unset, it is ipu2.
        "ipuVersion" => optional ipu_version: Option<IpuVersion> = None;
            Program, Support::IpuTargets;
        /// The tiles of a simulated or offline IPU. When unset, it has as many as the real chip.
        "tilesPerIPU" => optional tiles_per_ipu: Option<usize> = None, in TILES;
            Program, Support::IpuTargets;
        /// The host threads that compute. When unset, all that the process may use.
        "threads" => optional threads: Option<usize> = None, in THREADS; Program, OBEYED;
        /// The precision of the matrix products and convolutions of a `float32` model.
        "computePrecision" => value compute_precision: ComputePrecision = ComputePrecision::Float32;
            Program, PRECISION;
        /// The rows in each micro-batch. When unset, the planner chooses.
        "microBatchSize" => optional micro_batch_size: Option<usize> = None, in POSITIVE_COUNT;
            Program, OBEYED;
        /// The batches that one call takes.
        "batchesPerStep" => value batches_per_step: usize = 1, in POSITIVE_COUNT;
            Program, OBEYED;
        /// The tensors that a run gives, and which of their values. When empty, the model's
        /// outputs.
        "anchors" => lent(&BTreeMap<TensorId, AnchorReturnType>)
            anchors: BTreeMap<TensorId, AnchorReturnType> = BTreeMap::new(); Program, OBEYED;
        /// The axis that holds each input's rows, where it is not 0. An input with -1 has no rows,
        /// and every micro-batch gets all of it.
        "rowAxes" => lent(&BTreeMap<TensorId, i32>) row_axes: BTreeMap<TensorId, i32>
            = BTreeMap::new(), in AXIS; Program, OBEYED;
        /// Accept row-by-row results from a model that mixes rows: each row is a batch of its own.
        "independentRows" => value independent_rows: bool = false; Program, OBEYED;
        /// The input whose zeros mark padding. Those positions are skipped, and their outputs are zeros.
        "paddingMask" => lent(&str) padding_mask: String = String::new(); Program, OBEYED;
        /// Let the CPU save multiplications in 3×3 convolutions, for errors of up to 1e-5 of nearby outputs.
        "enableWinograd" => value enable_winograd: bool = true; Program, OBEYED;

        /// Run copies of the model side by side, each on its own rows.
        "enableReplicatedGraphs" => value enable_replicated_graphs: bool = false; Planned, OBEYED;
        /// The replicas in this process.
        "replicatedGraphCount" => value replicated_graph_count: usize = 1, in POSITIVE_COUNT;
            Planned, OBEYED;
        /// Spread replicas over several processes.
        "enableDistributedReplicatedGraphs" => value enable_distributed_replicated_graphs: bool
            = false; Program, OBEYED;
        /// The replicas over all processes, when they are distributed.
        "globalReplicationFactor" => value global_replication_factor: usize = 1, in POSITIVE_COUNT;
            UnlessOff(Feature::Distribution), OBEYED;
        /// The index of this process's first replica, when they are distributed.
        "globalReplicaOffset" => value global_replica_offset: usize = 0, in COUNT;
            UnlessOff(Feature::Distribution), OBEYED;

        /// Add up the gradients of several micro-batches before each update.
        "enableGradientAccumulation" => value enable_gradient_accumulation: bool = false;
            Planned, TRAINING;
        /// The micro-batches in each update.
        "accumulationFactor" => value accumulation_factor: usize = 1, in POSITIVE_COUNT;
            Planned, TRAINING;
        /// How gradients combine over micro-batches and replicas.
        "accumulationAndReplicationReductionType" =>
            value accumulation_and_replication_reduction_type: ReductionType = ReductionType::Sum;
            Program, TRAINING;
        /// Whether a mean of gradients is kept running, or divided last.
        "meanAccumulationAndReplicationReductionStrategy" =>
            value mean_accumulation_and_replication_reduction_strategy: MeanReductionStrategy
            = MeanReductionStrategy::Post; Program, TRAINING;

        /// How operators are given a device.
        "virtualGraphMode" => value virtual_graph_mode: VirtualGraphMode = VirtualGraphMode::Off;
            Planned, OBEYED;
        /// The device of the nodes whose names match each glob. The longest match wins.
        "nodeDevices" => lent(&BTreeMap<String, usize>) node_devices: BTreeMap<String, usize>
            = BTreeMap::new(), in COUNT; Program, OBEYED;
        /// The same for pipeline stages.
        "nodePipelineStages" =>
            lent(&BTreeMap<String, usize>) node_pipeline_stages: BTreeMap<String, usize>
            = BTreeMap::new(), in COUNT; Program, OBEYED;
        /// The same for execution phases.
        "nodeExecutionPhases" =>
            lent(&BTreeMap<String, usize>) node_execution_phases: BTreeMap<String, usize>
            = BTreeMap::new(), in COUNT; Program, OBEYED;
        /// Each device's share of the cost, in mode Auto. When empty, the shares are equal.
        "virtualGraphSplitRatios" => lent(&[f32]) virtual_graph_split_ratios: Vec<f32>
            = Vec::new(), in ANY; UnlessOff(Feature::AutomaticPlacement), OBEYED;
        /// Run the stages on different devices at once, on different micro-batches.
        "enablePipelining" => value enable_pipelining: bool = false; Planned, OBEYED;
        /// Give an implicit training pipeline a second program that only runs forward.
        "createImplicitPipeliningFwdOnlyProgram" =>
            value create_implicit_pipelining_fwd_only_program: bool = false; Program, TRAINING;
        /// Stash every tensor that crosses a stage of an inference pipeline.
        "stashAllTensorsInferencePipeline" => value stash_all_tensors_inference_pipeline: bool
            = false; Program, CROSSING;
        /// Write the step's loops as operators of the graph.
        "enableExplicitMainLoops" => value enable_explicit_main_loops: bool = false;
            Program, POPART_IR;
        /// Write transfers with the host as operators of the graph.
        "useHostCopyOps" => value use_host_copy_ops: bool = false; Program, POPART_IR;
        /// Which activations the backward pass computes again instead of keeping.
        "autoRecomputation" => value auto_recomputation: RecomputationType
            = RecomputationType::None; Planned, TRAINING;
        /// Write recomputation as copies of operators.
        "explicitRecomputation" => value explicit_recomputation: bool = false; Program, POPART_IR;

        /// Compile repeated subgraphs once, and call them.
        "enableOutlining" => value enable_outlining: bool = true; Program, OUTLINING;
        /// Count the copies that a call needs against the gain of outlining it.
        "enableOutliningCopyCostPruning" => value enable_outlining_copy_cost_pruning: bool = true;
            UnlessOff(Feature::Outlining), OUTLINING;
        /// The least gain for which a subgraph is outlined. Below 0, all are.
        "outlineThreshold" => value outline_threshold: f32 = 1.0, in ANY;
            UnlessOff(Feature::Outlining), OUTLINING;
        /// The penalty for an outlined subgraph that cuts a run of related operators.
        "outlineSequenceBreakCost" => value outline_sequence_break_cost: f32 = 10000.0, in ANY;
            UnlessOff(Feature::Outlining), OUTLINING;
        /// When the arguments of a call are copied.
        "subgraphCopyingStrategy" => value subgraph_copying_strategy: SubgraphCopyingStrategy
            = SubgraphCopyingStrategy::OnEnterAndExit; Program, OUTLINING;
        /// Pass the arguments of a call without copying them, where that is safe.
        "aliasZeroCopy" => value alias_zero_copy: bool = false; Program, OUTLINING;

        /// How weight updates are fused.
        "mergeVarUpdate" => value merge_var_update: MergeVarUpdateType = MergeVarUpdateType::None;
            Program, TRAINING;
        /// The most bytes in a fused group of updates, for AutoLoose and AutoTight.
        "mergeVarUpdateMemThreshold" => value merge_var_update_mem_threshold: u64 = 1_000_000;
            UnlessOff(Feature::AutomaticMerging), TRAINING;
        /// The bytes that AutoLoose may add to the peak of live memory.
        "looseThresholdAtPeak" => value loose_threshold_at_peak: u64 = 8000;
            UnlessOff(Feature::AutomaticMerging), TRAINING;
        /// Keep a micro-batch's gradients until its end, and only then add them to their
        /// accumulators. Unset, each is added as soon as it exists.
        "delayVarUpdates" => value delay_var_updates: bool = true; Planned, TRAINING;
        /// Schedule a gradient's other uses before its weight update.
        "scheduleNonWeightUpdateGradientConsumersEarly" =>
            value schedule_non_weight_update_gradient_consumers_early: bool = false;
            Program, TRAINING;
        /// Add up a gradient's parts one by one, so that each can be freed early. Unset, they are.
        "decomposeGradSum" => value decompose_grad_sum: bool = false; Planned, TRAINING;

        /// The most seconds that the scheduler spends, counted in work and not by a clock.
        "timeLimitScheduler" => value time_limit_scheduler: f64 = 1e9, in NOT_NEGATIVE;
            Program, OBEYED;
        /// The most improvements that the scheduler makes.
        "swapLimitScheduler" => value swap_limit_scheduler: u64 = 1_000_000_000; Program, OBEYED;
        /// How the scheduler's first order breaks ties.
        "kahnTieBreaker" => value kahn_tie_breaker: KahnTieBreaker = KahnTieBreaker::Greedy;
            Program, OBEYED;
        /// The most operators for which PopART's scheduler uses a transitive closure.
        "transitiveClosureOptimizationThreshold" =>
            value transitive_closure_optimization_threshold: u64 = 100_000;
            Program, no_effect("it tunes PopART's own scheduler");

        /// Treat outputs as reordered on the host, which leaves each stream of
        /// them one buffer.
        "rearrangeAnchorsOnHost" => value rearrange_anchors_on_host: bool = true; Program, OBEYED;
        /// Treat inputs as reordered on the host, which leaves each stream of them one buffer.
        "rearrangeStreamsOnHost" => value rearrange_streams_on_host: bool = false; Program, OBEYED;
        /// Read a stream's inputs ahead, while the device computes.
        "enablePrefetchDatastreams" => value enable_prefetch_datastreams: bool = true;
            Program, OBEYED;
        /// The buffers of each stream that the host does not reorder. Its deprecated name is
        /// `defaultPrefetchBufferingDepth`.
        "defaultBufferingDepth" => value default_buffering_depth: usize = 1, in POSITIVE_COUNT;
            Program, OBEYED;
        /// The buffers of particular streams. Its deprecated name is `prefetchBufferingDepthMap`.
        "bufferingDepthMap" =>
            lent(&BTreeMap<TensorId, usize>) buffering_depth_map: BTreeMap<TensorId, usize>
            = BTreeMap::new(), in POSITIVE_COUNT; Program, OBEYED;
        /// Take all inputs at the start of a step, and return all outputs at its end.
        "groupHostSync" => value group_host_sync: bool = false; Program, POPLAR_TUNING;
        /// Run on made-up values, using only the shapes of the inputs.
        "syntheticDataMode" => value synthetic_data_mode: SyntheticDataMode
            = SyntheticDataMode::Off; Program, OBEYED;
        /// The tiles of each IPU that are kept for transfers.
        "numIOTiles" => value num_io_tiles: usize = 0, in COUNT; Program, IO_TILES;
        /// Fuse neighbouring transfers with the host and with remote memory.
        "enableMergeExchange" => value enable_merge_exchange: bool = true; Program, POPLAR_TUNING;
        /// Overlap transfers and compute with fewer ordering constraints.
        "enableEfficientOverlapIOTopoCons" => value enable_efficient_overlap_io_topo_cons: bool
            = false; Program, IO_TILES;
        /// Make no host streams for gradient accumulators.
        "disableGradAccumulationTensorStreams" =>
            value disable_grad_accumulation_tensor_streams: bool = false; Program, POPLAR_TUNING;
        /// Make no host streams for the optimizer's state.
        "disableOptimizerStateTensorStreams" => value disable_optimizer_state_tensor_streams: bool
            = false; Program, POPLAR_TUNING;
        /// Weights that a session can replace, even under `constantWeights`.
        "updatableNamedBuffers" => lent(&[TensorId]) updatable_named_buffers: Vec<TensorId>
            = Vec::new(); Program, OBEYED;

        /// Treat weights as constants in inference. When false, a session can replace them.
        "constantWeights" => value constant_weights: bool = true; Program, OBEYED;
        /// Fold constants that several operators read, too.
        "enableConstantFoldingOfMultipleConsumers" =>
            value enable_constant_folding_of_multiple_consumers: bool = true; Program, POPART_IR;
        /// Let a loop choose the tile layout of the constants that it reads.
        "useLoopCandidateCreator" => value use_loop_candidate_creator: bool = false;
            Program, POPLAR_TUNING;
        /// Skip subtracting the maximum in a softmax.
        "enableNonStableSoftmax" => value enable_non_stable_softmax: bool = false;
            Program, OBEYED;
        /// Take the variance of a normalisation in two passes. While unset, it is: only setting
        /// this to false gives one pass.
        "enableStableNorm" => value enable_stable_norm: bool = false;
            Planned, OBEYED;
        /// Group the channels of a group norm by stride, which is not ONNX's grouping.
        "groupNormStridedChannelGrouping" => value group_norm_strided_channel_grouping: bool
            = false; Program, not_supported("channels are grouped as ONNX defines");
        /// Tell Poplar which pass of training each matrix product belongs to.
        "enableFullyConnectedPass" => value enable_fully_connected_pass: bool = true;
            Program, POPLAR_TUNING;
        /// Allow a large matrix product to be run in pieces.
        "enableSerializedMatmuls" => value enable_serialized_matmuls: bool = true;
            Program, Support::HostComputes("only the CPU's kernels read a matrix in pieces");
        /// The type in which Poplar accumulates matrix products.
        "partialsTypeMatMuls" => optional partials_type_matmuls: Option<PartialsType> = None;
            Program, no_effect("products are never accumulated in half precision");
        /// Stop at the first node that makes a NaN or an infinity from finite inputs.
        "enableFloatingPointChecks" => value enable_floating_point_checks: bool = false;
            Program, OBEYED;
        /// Round to half precision at random, in proportion to the distance. Unset, training does.
        "enableStochasticRounding" => value enable_stochastic_rounding: bool = false;
            Planned, not_supported("values are always rounded to nearest");
        /// Switch between random states, so that replicas round shared values alike.
        "_enableRngStateManagement" => value enable_rng_state_management: bool = false;
            Program, POPLAR_TUNING;
        /// Let the host read and write the session's random state.
        "enableLoadAndOffloadRNGState" => value enable_load_and_offload_rng_state: bool = false;
            Ignored, OBEYED;
        /// Keep the loss scale in 32 bits.
        "ensureFp32LossScaleTensor" => value ensure_fp32_loss_scale_tensor: bool = false;
            Program, TRAINING;
        /// Narrow 64-bit integers to 32 bits on an IPU. When false, a model with any is refused.
        "enableSupportedDataTypeCasting" => value enable_supported_data_type_casting: bool = true;
            Program, Support::IpuTargets;
        /// Stop if the scale of an 8-bit float is not from -32 to 31.
        "throwIfLog2ScaleTensorNotInRange" => value throw_if_log2_scale_tensor_not_in_range: bool
            = true; Program, no_effect("there are no scaled 8-bit floats");
        /// Count the device's cycles.
        "instrumentWithHardwareCycleCounter" => value instrument_with_hardware_cycle_counter: bool
            = false; Program, CYCLE_COUNTER;
        /// What the cycle counter times.
        "hardwareInstrumentations" =>
            lent(&BTreeSet<Instrumentation>) hardware_instrumentations: BTreeSet<Instrumentation>
            = [Instrumentation::Outer].into(); UnlessOff(Feature::CycleCounter), CYCLE_COUNTER;

        /// Engine flags, which win over those derived from other options.
        "engineOptions" => lent(&BTreeMap<String, String>) engine_options: BTreeMap<String, String>
            = BTreeMap::new(); EngineFlags, OBEYED;
        /// Options for Poplar's convolutions.
        "convolutionOptions" =>
            lent(&BTreeMap<String, String>) convolution_options: BTreeMap<String, String>
            = BTreeMap::new(); Program, POPLAR_TUNING;
        /// Options for Poplar's LSTMs.
        "lstmOptions" => lent(&BTreeMap<String, String>) lstm_options: BTreeMap<String, String>
            = BTreeMap::new(); Program, POPLAR_TUNING;
        /// Options for Poplar's matrix products.
        "matmulOptions" => lent(&BTreeMap<String, String>) matmul_options: BTreeMap<String, String>
            = BTreeMap::new(); Program, POPLAR_TUNING;
        /// Options for Poplar's collectives.
        "gclOptions" => lent(&BTreeMap<String, String>) gcl_options: BTreeMap<String, String>
            = BTreeMap::new(); Program, POPLAR_TUNING;
        /// Files of extra IPU kernels. Their names are fingerprinted, their contents are not.
        "customCodelets" => lent(&[String]) custom_codelets: Vec<String> = Vec::new();
            Program, CODELETS;
        /// The compiler flags for those files.
        "customCodeletCompileFlags" => lent(&str) custom_codelet_compile_flags: String
            = String::new(); Program, CODELETS;
        /// The locations of particular weights and activations, which win over all other location settings.
        "tensorLocationSettingsOverride" => lent(&BTreeMap<TensorId, TensorLocation>)
            tensor_location_settings_override: BTreeMap<TensorId, TensorLocation>
            = BTreeMap::new(); Program, OBEYED;

        /// Check while running that operators leave their inputs as they were.
        "opxModifyChecking" => value opx_modify_checking: bool = false; Program, ALIAS_CHECKS;
        /// Check while compiling that operators alias only what they declare.
        "opxAliasChecking" => value opx_alias_checking: bool = false; Ignored, ALIAS_CHECKS;
        /// Check while compiling that no result depends on the order of in-place operators.
        "enableInplaceAmbiguityChecking" => value enable_inplace_ambiguity_checking: bool = false;
            Ignored, ALIAS_CHECKS;
        /// Refuse an operator whose exact version is not implemented.
        "strictOpVersions" => value strict_op_versions: bool = true;
            Ignored, no_effect("an operator is always read as its model's opset defines it");
        /// Compile programs. When false, a session can only export its model and options.
        "compileEngine" => value compile_engine: bool = true;
            Ignored, OBEYED;
        /// Keep compiled programs on disk, and reuse them.
        "enableEngineCaching" => value enable_engine_caching: bool = false; Ignored, OBEYED;
        /// The folder of that cache.
        "cachePath" => lent(&str) cache_path: String = "session_cache".into(); Ignored, OBEYED;
        /// The size of that cache. The least recently used entries go first.
        "cacheLimit" => value cache_limit: ByteSize = ByteSize::new(10 << 30); Ignored, OBEYED;
        /// Keep weights in the cache, too.
        "enableVariablesCaching" => value enable_variables_caching: bool = true; Ignored, OBEYED;

        /// The folder for the files of `dotChecks`. When empty, the current one.
        "logDir" => lent(&str) log_dir: String = String::new();
            Ignored, OBEYED;
        /// The folder for dumps of PopART's scheduler.
        "serializedPoprithmsShiftGraphsDir" =>
            lent(&str) serialized_poprithms_shift_graphs_dir: String = String::new();
            Ignored, POPLAR_DUMPS;
        /// The stages of compilation at which the graph is drawn for Graphviz: Fwd0, Fwd1, Bwd0,
        /// PreAlias, Final, or All.
        "dotChecks" => lent(&BTreeSet<String>) dot_checks: BTreeSet<String> = BTreeSet::new();
            Ignored, OBEYED;
        /// The first operator that is drawn.
        "firstDotOp" => value first_dot_op: usize = 0, in COUNT; Ignored, OBEYED;
        /// The first operator that is no longer drawn.
        "finalDotOp" => value final_dot_op: usize = 10000, in COUNT; Ignored, OBEYED;
        /// Draw the names of operators.
        "dotOpNames" => value dot_op_names: bool = false; Ignored, OBEYED;
        /// Draw each called subgraph in a file of its own.
        "separateCallOpPdfs" => value separate_call_op_pdfs: bool = true; Ignored, OUTLINING;
        /// Dump Poplar's computation graph.
        "exportPoplarComputationGraph" => value export_poplar_computation_graph: bool = false;
            Ignored, POPLAR_DUMPS;
        /// Dump Poplar's vertex graph.
        "exportPoplarVertexGraph" => value export_poplar_vertex_graph: bool = false;
            Ignored, POPLAR_DUMPS;
        /// Options for Poplar's profile reports.
        "reportOptions" => lent(&BTreeMap<String, String>) report_options: BTreeMap<String, String>
            = BTreeMap::new(); Ignored, POPLAR_DUMPS;
        /// The count at which compilation's progress is complete.
        "compilationProgressTotal" => value compilation_progress_total: usize = 100,
            in POSITIVE_COUNT; Ignored, OBEYED;
    }
    groups {
        /// Splitting a batch into pieces that run one after another.
        "batchSerializationSettings" => batch_serialization_settings: BatchSerializationSettings;
        /// Running a model a few layers at a time.
        "executionPhaseSettings" => execution_phase_settings: ExecutionPhaseSettings;
        /// Adjusting the loss scale to the gradients.
        "automaticLossScalingSettings" =>
            automatic_loss_scaling_settings: AutomaticLossScalingSettings;
        /// The weight updates that follow accumulation.
        "accumulateOuterFragmentSettings" =>
            accumulate_outer_fragment_settings: AccumulateOuterFragmentSettings;
        /// Building the backward graph.
        "autodiffSettings" => autodiff_settings: AutodiffSettings;
        /// Fusing collectives between replicas.
        "replicatedCollectivesSettings" =>
            replicated_collectives_settings: ReplicatedCollectivesSettings;
        /// Where activations are kept.
        "activationTensorLocationSettings" =>
            activation_tensor_location_settings: TensorLocationSettings;
        /// Where weights are kept.
        "weightTensorLocationSettings" => weight_tensor_location_settings: TensorLocationSettings;
        /// Where the optimizer's state is kept.
        "optimizerStateTensorLocationSettings" =>
            optimizer_state_tensor_location_settings: TensorLocationSettings;
        /// Where gradient accumulators are kept.
        "accumulatorTensorLocationSettings" =>
            accumulator_tensor_location_settings: TensorLocationSettings;
        /// PopART's experimental options.
        "experimentalSettings" => experimental_settings: ExperimentalSettings;
        /// Options for PopART's developers.
        "developerSettings" => developer_settings: DeveloperSettings;
        /// The options of Paddle's `IpuStrategy` that have no counterpart above.
        "paddleSettings" => paddle_settings: PaddleSettings;
    }
}

impl SessionOptions {
    /// Options with the defaults of Paddle's `IpuStrategy`, as an `[ipu_strategy]` table gives:
    /// gradients combine by their mean, and the optimizer's state is off chip and sharded.
    ///
    /// They are defaults, so no option counts as set.
    pub fn with_paddle_defaults() -> Self {
        let mut options = Self::default();
        options.adopt_paddle_defaults();
        options
    }

    pub(crate) fn adopt_paddle_defaults(&mut self) {
        self.paddle_defaults = true;
        self.accumulation_and_replication_reduction_type.default = ReductionType::Mean;
        let location = &mut self.optimizer_state_tensor_location_settings.location;
        location.storage.default = TensorStorage::OffChip;
        location.replicated_tensor_sharding.default = ReplicatedTensorSharding::On;
    }
}
