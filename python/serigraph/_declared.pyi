# Written by tests/python/declare.py, from the declarations in the crate `serigraph-options`.

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, Literal, TypedDict

class BatchSerializationSettings:
    factor: int
    """The number of pieces. Set to 0 or 1, the batch runs whole; unset, the planner chooses."""
    concat_on_virtual_graph_change: bool
    """Join the pieces where the device changes. Unset, the planner does not."""
    concatOnVirtualGraphChange: bool
    concat_on_execution_phase_change: bool
    """The same, where the execution phase changes."""
    concatOnExecutionPhaseChange: bool
    concat_on_pipeline_stage_change: bool
    """The same, where the pipeline stage changes."""
    concatOnPipelineStageChange: bool
    transform_context: Literal["Fwd", "Bwd"]
    """Whether the batch is split before or after gradients are built."""
    transformContext: Literal["Fwd", "Bwd"]
    method: Literal["UnrollDynamic", "UnrollStatic", "Loop"]
    """How the batch is split."""
    batch_schedule: Literal["Scheduler", "Isomorphic", "OverlapOnIo", "OverlapOnCompute"]
    """How the pieces are ordered."""
    batchSchedule: Literal["Scheduler", "Isomorphic", "OverlapOnIo", "OverlapOnCompute"]

class ExecutionPhaseSettings:
    phases: int
    """The number of phases. They are used from 2."""
    stages: int
    """The devices of a replica that take turns at the phases. Unset, all that it has."""
    weight_io_schedule: Literal["Preload", "OnDemand"]
    """When off-chip weights are loaded: ahead of their use, or just before it."""
    weightIOSchedule: Literal["Preload", "OnDemand"]
    activation_io_schedule: Literal["Preload", "OnDemand"]
    """When activations are loaded."""
    activationIOSchedule: Literal["Preload", "OnDemand"]
    optimizer_state_io_schedule: Literal["Preload", "OnDemand"]
    """When the optimizer's state is loaded."""
    optimizerStateIOSchedule: Literal["Preload", "OnDemand"]
    accumulator_io_schedule: Literal["Preload", "OnDemand"]
    """When gradient accumulators are loaded."""
    accumulatorIOSchedule: Literal["Preload", "OnDemand"]
    schedule: Literal["Interleaving", "Batch", "BatchClusteredIO"]
    """Whether a phase that loads on demand loads weight by weight, or all as it starts."""

class AutomaticLossScalingSettings:
    enabled: bool
    """Adjust the loss scale automatically."""
    bin_edge_location: float
    """The edge between the two bins of the gradients' histogram, as a share of 65504."""
    binEdgeLocation: float
    threshold_upper_count_proportion: float
    """The share of gradients in the upper bin above which the scale is lowered."""
    thresholdUpperCountProportion: float
    to_track_tensors: Sequence[Any] | None
    """The tensors whose gradients are watched, for GradientsOfUserSpecifiedTensors."""
    toTrackTensors: Sequence[Any] | None
    update_period: int
    """The optimizer steps between adjustments."""
    updatePeriod: int
    gradient_tensor_tracking_method: Literal["AllNonViewChangingGradientTensors", "ConvAndMatmulGradients", "GradientsOfUserSpecifiedTensors"]
    """Which gradients are watched."""
    gradientTensorTrackingMethod: Literal["AllNonViewChangingGradientTensors", "ConvAndMatmulGradients", "GradientsOfUserSpecifiedTensors"]

class AccumulateOuterFragmentSettings:
    schedule: Literal["Scheduler", "Serial", "OverlapCycleOptimized", "OverlapMemoryOptimized"]
    """The order of updates across devices."""
    excluded_virtual_graphs: Sequence[Any]
    """Devices whose updates never overlap with others."""
    excludedVirtualGraphs: Sequence[Any]

class AutodiffSettings:
    stitch_strategy: Literal["RecomputeMinimal", "RecomputeAllNonInputs", "AddFwdOutputs", "SafeAddFwdOutputs"]
    """How the gradient of an attention, normalisation or softmax gets the forward values that it needs. Unset, it is RecomputeMinimal."""
    stitchStrategy: Literal["RecomputeMinimal", "RecomputeAllNonInputs", "AddFwdOutputs", "SafeAddFwdOutputs"]

class ReplicatedCollectivesSettings:
    prepare_schedule_for_merging_collectives: bool
    """Schedule collectives next to each other, so that they can be fused."""
    prepareScheduleForMergingCollectives: bool
    merge_all_reduce_collectives: bool
    """Fuse neighbouring all-reduces."""
    mergeAllReduceCollectives: bool
    merge_reduce_scatter_collectives: bool
    """Fuse neighbouring reduce-scatters."""
    mergeReduceScatterCollectives: bool
    merge_all_gather_collectives: bool
    """Fuse neighbouring all-gathers."""
    mergeAllGatherCollectives: bool

class ActivationTensorLocationSettingsLocationShardingDomain:
    type: Literal["All", "Consecutive", "Orthogonal", "None"]
    """How the replicas that share a tensor are grouped."""
    replica_group_size: int
    """The replicas in each group, for Consecutive and Orthogonal."""
    replicaGroupSize: int

class ActivationTensorLocationSettingsLocation:
    storage: Literal["OnChip", "OffChip"]
    """Where the tensor is kept between uses."""
    load_tile_set: Literal["Compute", "IO", "Undefined"]
    """The tiles through which it is loaded."""
    loadTileSet: Literal["Compute", "IO", "Undefined"]
    storage_tile_set: Literal["Compute", "IO", "Undefined"]
    """The tiles on which it is kept."""
    storageTileSet: Literal["Compute", "IO", "Undefined"]
    replicated_tensor_sharding: Literal["Off", "On"]
    """Whether each replica keeps only its share of it."""
    replicatedTensorSharding: Literal["Off", "On"]
    sharding_domain: ActivationTensorLocationSettingsLocationShardingDomain
    shardingDomain: ActivationTensorLocationSettingsLocationShardingDomain

class ActivationTensorLocationSettings:
    min_elements_for_off_chip: int
    """Tensors with fewer elements stay on chip."""
    minElementsForOffChip: int
    min_elements_for_replicated_tensor_sharding: int
    """Tensors with fewer elements are not sharded."""
    minElementsForReplicatedTensorSharding: int
    location: ActivationTensorLocationSettingsLocation

class WeightTensorLocationSettingsLocationShardingDomain:
    type: Literal["All", "Consecutive", "Orthogonal", "None"]
    """How the replicas that share a tensor are grouped."""
    replica_group_size: int
    """The replicas in each group, for Consecutive and Orthogonal."""
    replicaGroupSize: int

class WeightTensorLocationSettingsLocation:
    storage: Literal["OnChip", "OffChip"]
    """Where the tensor is kept between uses."""
    load_tile_set: Literal["Compute", "IO", "Undefined"]
    """The tiles through which it is loaded."""
    loadTileSet: Literal["Compute", "IO", "Undefined"]
    storage_tile_set: Literal["Compute", "IO", "Undefined"]
    """The tiles on which it is kept."""
    storageTileSet: Literal["Compute", "IO", "Undefined"]
    replicated_tensor_sharding: Literal["Off", "On"]
    """Whether each replica keeps only its share of it."""
    replicatedTensorSharding: Literal["Off", "On"]
    sharding_domain: WeightTensorLocationSettingsLocationShardingDomain
    shardingDomain: WeightTensorLocationSettingsLocationShardingDomain

class WeightTensorLocationSettings:
    min_elements_for_off_chip: int
    """Tensors with fewer elements stay on chip."""
    minElementsForOffChip: int
    min_elements_for_replicated_tensor_sharding: int
    """Tensors with fewer elements are not sharded."""
    minElementsForReplicatedTensorSharding: int
    location: WeightTensorLocationSettingsLocation

class OptimizerStateTensorLocationSettingsLocationShardingDomain:
    type: Literal["All", "Consecutive", "Orthogonal", "None"]
    """How the replicas that share a tensor are grouped."""
    replica_group_size: int
    """The replicas in each group, for Consecutive and Orthogonal."""
    replicaGroupSize: int

class OptimizerStateTensorLocationSettingsLocation:
    storage: Literal["OnChip", "OffChip"]
    """Where the tensor is kept between uses."""
    load_tile_set: Literal["Compute", "IO", "Undefined"]
    """The tiles through which it is loaded."""
    loadTileSet: Literal["Compute", "IO", "Undefined"]
    storage_tile_set: Literal["Compute", "IO", "Undefined"]
    """The tiles on which it is kept."""
    storageTileSet: Literal["Compute", "IO", "Undefined"]
    replicated_tensor_sharding: Literal["Off", "On"]
    """Whether each replica keeps only its share of it."""
    replicatedTensorSharding: Literal["Off", "On"]
    sharding_domain: OptimizerStateTensorLocationSettingsLocationShardingDomain
    shardingDomain: OptimizerStateTensorLocationSettingsLocationShardingDomain

class OptimizerStateTensorLocationSettings:
    min_elements_for_off_chip: int
    """Tensors with fewer elements stay on chip."""
    minElementsForOffChip: int
    min_elements_for_replicated_tensor_sharding: int
    """Tensors with fewer elements are not sharded."""
    minElementsForReplicatedTensorSharding: int
    location: OptimizerStateTensorLocationSettingsLocation

class AccumulatorTensorLocationSettingsLocationShardingDomain:
    type: Literal["All", "Consecutive", "Orthogonal", "None"]
    """How the replicas that share a tensor are grouped."""
    replica_group_size: int
    """The replicas in each group, for Consecutive and Orthogonal."""
    replicaGroupSize: int

class AccumulatorTensorLocationSettingsLocation:
    storage: Literal["OnChip", "OffChip"]
    """Where the tensor is kept between uses."""
    load_tile_set: Literal["Compute", "IO", "Undefined"]
    """The tiles through which it is loaded."""
    loadTileSet: Literal["Compute", "IO", "Undefined"]
    storage_tile_set: Literal["Compute", "IO", "Undefined"]
    """The tiles on which it is kept."""
    storageTileSet: Literal["Compute", "IO", "Undefined"]
    replicated_tensor_sharding: Literal["Off", "On"]
    """Whether each replica keeps only its share of it."""
    replicatedTensorSharding: Literal["Off", "On"]
    sharding_domain: AccumulatorTensorLocationSettingsLocationShardingDomain
    shardingDomain: AccumulatorTensorLocationSettingsLocationShardingDomain

class AccumulatorTensorLocationSettings:
    min_elements_for_off_chip: int
    """Tensors with fewer elements stay on chip."""
    minElementsForOffChip: int
    min_elements_for_replicated_tensor_sharding: int
    """Tensors with fewer elements are not sharded."""
    minElementsForReplicatedTensorSharding: int
    location: AccumulatorTensorLocationSettingsLocation

class ExperimentalSettings:
    custom_transform_applier_settings: MutableMapping[str, Any]
    """The user's own transforms to run at each stage of compiling for inference, by name."""
    customTransformApplierSettings: MutableMapping[str, Any]
    create_host_transferable_tensor_with_offset: bool
    """Start each streamed tensor on another tile."""
    createHostTransferableTensorWithOffset: bool

class DeveloperSettings:
    time_partition_logger_threshold_percentage: float
    """The least percentage of compile time that PopART's timing log shows."""
    timePartitionLoggerThresholdPercentage: float

class PaddleSettingsRuntimeOptions:
    enable_eval: bool
    """Run only the forward pass of a training session."""
    enableEval: bool

class PaddleSettings:
    is_training: bool
    """Whether the session is for training. Left unset, it does not hold a session to either."""
    isTraining: bool
    enable_fp16: bool
    """Convert the model to half precision."""
    enableFp16: bool
    need_avg_shard: bool
    """Give each device an equal number of operators."""
    needAvgShard: bool
    use_no_bias_optimizer: bool
    """Leave out the bias correction of Adam and LAMB."""
    useNoBiasOptimizer: bool
    enable_distribution: bool
    """Spread replicas over the processes that `mpirun` started."""
    enableDistribution: bool
    scaled_optimizer_state: bool
    """Keep the optimizer's state multiplied by the loss scale."""
    scaledOptimizerState: bool
    is_dynamic: bool
    """The program comes from Paddle's dynamic-graph mode."""
    isDynamic: bool
    enable_model_runtime_executor: bool
    """Run through Graphcore's model runtime."""
    enableModelRuntimeExecutor: bool
    num_buffers: int
    """The buffers in each queue of that runtime."""
    numBuffers: int
    timeout_ms: float
    """The milliseconds that that runtime waits for a full batch."""
    timeoutMs: float
    random_seed: int | None
    """Makes the random numbers of a whole sequence of runs repeatable."""
    randomSeed: int | None
    available_memory_proportion: float
    """The share of each tile's memory that a convolution or matrix product may use for scratch. 0 leaves it to Poplar."""
    availableMemoryProportion: float
    loss_scaling: float
    """The factor by which the loss is multiplied."""
    lossScaling: float
    max_weight_norm: float
    """The most that LAMB takes a weight's norm to be."""
    maxWeightNorm: float
    lr: float
    """The learning rate, in dynamic-graph mode."""
    accl1_type: Literal["FLOAT", "FLOAT16"]
    """The element type of the optimizer's first state."""
    accl1Type: Literal["FLOAT", "FLOAT16"]
    accl2_type: Literal["FLOAT", "FLOAT16"]
    """The element type of the optimizer's second state."""
    accl2Type: Literal["FLOAT", "FLOAT16"]
    accl3_type: Literal["FLOAT", "FLOAT16"]
    """The element type of the optimizer's third state."""
    accl3Type: Literal["FLOAT", "FLOAT16"]
    weight_decay_mode: Literal["decay", "l2_regularization"] | None
    """How weight decay is applied. When unset, the optimizer decides."""
    weightDecayMode: Literal["decay", "l2_regularization"] | None
    onnx_dump_path: str
    """Where to save the ONNX model that Paddle made."""
    onnxDumpPath: str
    runtime_options: PaddleSettingsRuntimeOptions
    runtimeOptions: PaddleSettingsRuntimeOptions

class Attributes:
    device_type: Literal["ipu-model", "cpu", "ipu", "offline-ipu", "sim", "cuda"] | None
    """The kind of device to run on. When unset, the environment decides, and otherwise it is the CPU."""
    deviceType: Literal["ipu-model", "cpu", "ipu", "offline-ipu", "sim", "cuda"] | None
    device_count: int | None
    """The number of devices, over all replicas. When unset, it is the replicas times their stages."""
    deviceCount: int | None
    memory: int | str | None
    """The most memory that a session uses: of each device's own, or on the CPU of the host's. When unset, all of the device's, or of a container's."""
    ipu_version: Literal["ipu1", "ipu2", "ipu21"] | None
    """The architecture of a simulated or offline IPU. When unset, it is ipu2."""
    ipuVersion: Literal["ipu1", "ipu2", "ipu21"] | None
    tiles_per_ipu: int | None
    """The tiles of a simulated or offline IPU. When unset, it has as many as the real chip."""
    tilesPerIPU: int | None
    threads: int | None
    """The host threads that compute. When unset, all that the process may use."""
    compute_precision: Literal["Float32", "TF32", "Float16"]
    """The precision of the matrix products and convolutions of a `float32` model."""
    computePrecision: Literal["Float32", "TF32", "Float16"]
    micro_batch_size: int | None
    """The rows in each micro-batch. When unset, the planner chooses."""
    microBatchSize: int | None
    batches_per_step: int
    """The batches that one call takes."""
    batchesPerStep: int
    anchors: MutableMapping[str, Any]
    """The tensors that a run gives, and which of their values. When empty, the model's outputs."""
    row_axes: MutableMapping[str, Any]
    """The axis that holds each input's rows, where it is not 0. An input with -1 has no rows, and every micro-batch gets all of it."""
    rowAxes: MutableMapping[str, Any]
    independent_rows: bool
    """Accept row-by-row results from a model that mixes rows: each row is a batch of its own."""
    independentRows: bool
    padding_mask: str
    """The input whose zeros mark padding. Those positions are skipped, and their outputs are zeros."""
    paddingMask: str
    enable_winograd: bool
    """Let the CPU save multiplications in 3×3 convolutions, for errors of up to 1e-5 of nearby outputs."""
    enableWinograd: bool
    enable_replicated_graphs: bool
    """Run copies of the model side by side, each on its own rows."""
    enableReplicatedGraphs: bool
    replicated_graph_count: int
    """The replicas in this process."""
    replicatedGraphCount: int
    enable_distributed_replicated_graphs: bool
    """Spread replicas over several processes."""
    enableDistributedReplicatedGraphs: bool
    global_replication_factor: int
    """The replicas over all processes, when they are distributed."""
    globalReplicationFactor: int
    global_replica_offset: int
    """The index of this process's first replica, when they are distributed."""
    globalReplicaOffset: int
    enable_gradient_accumulation: bool
    """Add up the gradients of several micro-batches before each update."""
    enableGradientAccumulation: bool
    accumulation_factor: int
    """The micro-batches in each update."""
    accumulationFactor: int
    accumulation_and_replication_reduction_type: Literal["Sum", "Mean", "NoReduction"]
    """How gradients combine over micro-batches and replicas."""
    accumulationAndReplicationReductionType: Literal["Sum", "Mean", "NoReduction"]
    mean_accumulation_and_replication_reduction_strategy: Literal["Running", "Post"]
    """Whether a mean of gradients is kept running, or divided last."""
    meanAccumulationAndReplicationReductionStrategy: Literal["Running", "Post"]
    virtual_graph_mode: Literal["Off", "Manual", "Auto", "ExecutionPhases"]
    """How operators are given a device."""
    virtualGraphMode: Literal["Off", "Manual", "Auto", "ExecutionPhases"]
    node_devices: MutableMapping[str, Any]
    """The device of the nodes whose names match each glob. The longest match wins."""
    nodeDevices: MutableMapping[str, Any]
    node_pipeline_stages: MutableMapping[str, Any]
    """The same for pipeline stages."""
    nodePipelineStages: MutableMapping[str, Any]
    node_execution_phases: MutableMapping[str, Any]
    """The same for execution phases."""
    nodeExecutionPhases: MutableMapping[str, Any]
    virtual_graph_split_ratios: Sequence[Any]
    """Each device's share of the cost, in mode Auto. When empty, the shares are equal."""
    virtualGraphSplitRatios: Sequence[Any]
    enable_pipelining: bool
    """Run the stages on different devices at once, on different micro-batches."""
    enablePipelining: bool
    create_implicit_pipelining_fwd_only_program: bool
    """Give an implicit training pipeline a second program that only runs forward."""
    createImplicitPipeliningFwdOnlyProgram: bool
    stash_all_tensors_inference_pipeline: bool
    """Stash every tensor that crosses a stage of an inference pipeline."""
    stashAllTensorsInferencePipeline: bool
    enable_explicit_main_loops: bool
    """Write the step's loops as operators of the graph."""
    enableExplicitMainLoops: bool
    use_host_copy_ops: bool
    """Write transfers with the host as operators of the graph."""
    useHostCopyOps: bool
    auto_recomputation: Literal["None", "Standard", "NormOnly", "Pipeline", "RecomputeAll"]
    """Which activations the backward pass computes again instead of keeping."""
    autoRecomputation: Literal["None", "Standard", "NormOnly", "Pipeline", "RecomputeAll"]
    explicit_recomputation: bool
    """Write recomputation as copies of operators."""
    explicitRecomputation: bool
    enable_outlining: bool
    """Compile repeated subgraphs once, and call them."""
    enableOutlining: bool
    enable_outlining_copy_cost_pruning: bool
    """Count the copies that a call needs against the gain of outlining it."""
    enableOutliningCopyCostPruning: bool
    outline_threshold: float
    """The least gain for which a subgraph is outlined. Below 0, all are."""
    outlineThreshold: float
    outline_sequence_break_cost: float
    """The penalty for an outlined subgraph that cuts a run of related operators."""
    outlineSequenceBreakCost: float
    subgraph_copying_strategy: Literal["OnEnterAndExit", "JustInTime"]
    """When the arguments of a call are copied."""
    subgraphCopyingStrategy: Literal["OnEnterAndExit", "JustInTime"]
    alias_zero_copy: bool
    """Pass the arguments of a call without copying them, where that is safe."""
    aliasZeroCopy: bool
    merge_var_update: Literal["None", "All", "AutoLoose", "AutoTight"]
    """How weight updates are fused."""
    mergeVarUpdate: Literal["None", "All", "AutoLoose", "AutoTight"]
    merge_var_update_mem_threshold: int
    """The most bytes in a fused group of updates, for AutoLoose and AutoTight."""
    mergeVarUpdateMemThreshold: int
    loose_threshold_at_peak: int
    """The bytes that AutoLoose may add to the peak of live memory."""
    looseThresholdAtPeak: int
    delay_var_updates: bool
    """Keep a micro-batch's gradients until its end, and only then add them to their accumulators. Unset, each is added as soon as it exists."""
    delayVarUpdates: bool
    schedule_non_weight_update_gradient_consumers_early: bool
    """Schedule a gradient's other uses before its weight update."""
    scheduleNonWeightUpdateGradientConsumersEarly: bool
    decompose_grad_sum: bool
    """Add up a gradient's parts one by one, so that each can be freed early. Unset, they are."""
    decomposeGradSum: bool
    time_limit_scheduler: float
    """The most seconds that the scheduler spends, counted in work and not by a clock."""
    timeLimitScheduler: float
    swap_limit_scheduler: int
    """The most improvements that the scheduler makes."""
    swapLimitScheduler: int
    kahn_tie_breaker: Literal["fifo", "greedy", "random"]
    """How the scheduler's first order breaks ties."""
    kahnTieBreaker: Literal["fifo", "greedy", "random"]
    transitive_closure_optimization_threshold: int
    """The most operators for which PopART's scheduler uses a transitive closure."""
    transitiveClosureOptimizationThreshold: int
    rearrange_anchors_on_host: bool
    """Treat outputs as reordered on the host, which leaves each stream of them one buffer."""
    rearrangeAnchorsOnHost: bool
    rearrange_streams_on_host: bool
    """Treat inputs as reordered on the host, which leaves each stream of them one buffer."""
    rearrangeStreamsOnHost: bool
    enable_prefetch_datastreams: bool
    """Read a stream's inputs ahead, while the device computes."""
    enablePrefetchDatastreams: bool
    default_buffering_depth: int
    """The buffers of each stream that the host does not reorder. Its deprecated name is `defaultPrefetchBufferingDepth`."""
    defaultBufferingDepth: int
    buffering_depth_map: MutableMapping[str, Any]
    """The buffers of particular streams. Its deprecated name is `prefetchBufferingDepthMap`."""
    bufferingDepthMap: MutableMapping[str, Any]
    group_host_sync: bool
    """Take all inputs at the start of a step, and return all outputs at its end."""
    groupHostSync: bool
    synthetic_data_mode: Literal["Off", "Zeros", "RandomNormal", "RandomUniform"]
    """Run on made-up values, using only the shapes of the inputs."""
    syntheticDataMode: Literal["Off", "Zeros", "RandomNormal", "RandomUniform"]
    num_io_tiles: int
    """The tiles of each IPU that are kept for transfers."""
    numIOTiles: int
    enable_merge_exchange: bool
    """Fuse neighbouring transfers with the host and with remote memory."""
    enableMergeExchange: bool
    enable_efficient_overlap_io_topo_cons: bool
    """Overlap transfers and compute with fewer ordering constraints."""
    enableEfficientOverlapIOTopoCons: bool
    disable_grad_accumulation_tensor_streams: bool
    """Make no host streams for gradient accumulators."""
    disableGradAccumulationTensorStreams: bool
    disable_optimizer_state_tensor_streams: bool
    """Make no host streams for the optimizer's state."""
    disableOptimizerStateTensorStreams: bool
    updatable_named_buffers: Sequence[Any]
    """Weights that a session can replace, even under `constantWeights`."""
    updatableNamedBuffers: Sequence[Any]
    constant_weights: bool
    """Treat weights as constants in inference. When false, a session can replace them."""
    constantWeights: bool
    enable_constant_folding_of_multiple_consumers: bool
    """Fold constants that several operators read, too."""
    enableConstantFoldingOfMultipleConsumers: bool
    use_loop_candidate_creator: bool
    """Let a loop choose the tile layout of the constants that it reads."""
    useLoopCandidateCreator: bool
    enable_non_stable_softmax: bool
    """Skip subtracting the maximum in a softmax."""
    enableNonStableSoftmax: bool
    enable_stable_norm: bool
    """Take the variance of a normalisation in two passes. While unset, it is: only setting this to false gives one pass."""
    enableStableNorm: bool
    group_norm_strided_channel_grouping: bool
    """Group the channels of a group norm by stride, which is not ONNX's grouping."""
    groupNormStridedChannelGrouping: bool
    enable_fully_connected_pass: bool
    """Tell Poplar which pass of training each matrix product belongs to."""
    enableFullyConnectedPass: bool
    enable_serialized_matmuls: bool
    """Allow a large matrix product to be run in pieces."""
    enableSerializedMatmuls: bool
    partialsTypeMatMuls: Literal["float", "half"] | None
    """The type in which Poplar accumulates matrix products."""
    enable_floating_point_checks: bool
    """Stop at the first node that makes a NaN or an infinity from finite inputs."""
    enableFloatingPointChecks: bool
    enable_stochastic_rounding: bool
    """Round to half precision at random, in proportion to the distance. Unset, training does."""
    enableStochasticRounding: bool
    _enableRngStateManagement: bool
    """Switch between random states, so that replicas round shared values alike."""
    enable_load_and_offload_rng_state: bool
    """Let the host read and write the session's random state."""
    enableLoadAndOffloadRNGState: bool
    ensure_fp32_loss_scale_tensor: bool
    """Keep the loss scale in 32 bits."""
    ensureFp32LossScaleTensor: bool
    enable_supported_data_type_casting: bool
    """Narrow 64-bit integers to 32 bits on an IPU. When false, a model with any is refused."""
    enableSupportedDataTypeCasting: bool
    throw_if_log2_scale_tensor_not_in_range: bool
    """Stop if the scale of an 8-bit float is not from -32 to 31."""
    throwIfLog2ScaleTensorNotInRange: bool
    instrument_with_hardware_cycle_counter: bool
    """Count the device's cycles."""
    instrumentWithHardwareCycleCounter: bool
    hardware_instrumentations: Sequence[Any]
    """What the cycle counter times."""
    hardwareInstrumentations: Sequence[Any]
    engine_options: MutableMapping[str, Any]
    """Engine flags, which win over those derived from other options."""
    engineOptions: MutableMapping[str, Any]
    convolution_options: MutableMapping[str, Any]
    """Options for Poplar's convolutions."""
    convolutionOptions: MutableMapping[str, Any]
    lstm_options: MutableMapping[str, Any]
    """Options for Poplar's LSTMs."""
    lstmOptions: MutableMapping[str, Any]
    matmul_options: MutableMapping[str, Any]
    """Options for Poplar's matrix products."""
    matmulOptions: MutableMapping[str, Any]
    gcl_options: MutableMapping[str, Any]
    """Options for Poplar's collectives."""
    gclOptions: MutableMapping[str, Any]
    custom_codelets: Sequence[Any]
    """Files of extra IPU kernels. Their names are fingerprinted, their contents are not."""
    customCodelets: Sequence[Any]
    custom_codelet_compile_flags: str
    """The compiler flags for those files."""
    customCodeletCompileFlags: str
    tensor_location_settings_override: MutableMapping[str, Any]
    """The locations of particular weights and activations, which win over all other location settings."""
    tensorLocationSettingsOverride: MutableMapping[str, Any]
    opx_modify_checking: bool
    """Check while running that operators leave their inputs as they were."""
    opxModifyChecking: bool
    opx_alias_checking: bool
    """Check while compiling that operators alias only what they declare."""
    opxAliasChecking: bool
    enable_inplace_ambiguity_checking: bool
    """Check while compiling that no result depends on the order of in-place operators."""
    enableInplaceAmbiguityChecking: bool
    strict_op_versions: bool
    """Refuse an operator whose exact version is not implemented."""
    strictOpVersions: bool
    compile_engine: bool
    """Compile programs. When false, a session can only export its model and options."""
    compileEngine: bool
    enable_engine_caching: bool
    """Keep compiled programs on disk, and reuse them."""
    enableEngineCaching: bool
    cache_path: str
    """The folder of that cache."""
    cachePath: str
    cache_limit: int | str
    """The size of that cache. The least recently used entries go first."""
    cacheLimit: int | str
    enable_variables_caching: bool
    """Keep weights in the cache, too."""
    enableVariablesCaching: bool
    log_dir: str
    """The folder for the files of `dotChecks`. When empty, the current one."""
    logDir: str
    serialized_poprithms_shift_graphs_dir: str
    """The folder for dumps of PopART's scheduler."""
    serializedPoprithmsShiftGraphsDir: str
    dot_checks: Sequence[Any]
    """The stages of compilation at which the graph is drawn for Graphviz: Fwd0, Fwd1, Bwd0, PreAlias, Final, or All."""
    dotChecks: Sequence[Any]
    first_dot_op: int
    """The first operator that is drawn."""
    firstDotOp: int
    final_dot_op: int
    """The first operator that is no longer drawn."""
    finalDotOp: int
    dot_op_names: bool
    """Draw the names of operators."""
    dotOpNames: bool
    separate_call_op_pdfs: bool
    """Draw each called subgraph in a file of its own."""
    separateCallOpPdfs: bool
    export_poplar_computation_graph: bool
    """Dump Poplar's computation graph."""
    exportPoplarComputationGraph: bool
    export_poplar_vertex_graph: bool
    """Dump Poplar's vertex graph."""
    exportPoplarVertexGraph: bool
    report_options: MutableMapping[str, Any]
    """Options for Poplar's profile reports."""
    reportOptions: MutableMapping[str, Any]
    compilation_progress_total: int
    """The count at which compilation's progress is complete."""
    compilationProgressTotal: int
    batch_serialization_settings: BatchSerializationSettings
    batchSerializationSettings: BatchSerializationSettings
    execution_phase_settings: ExecutionPhaseSettings
    executionPhaseSettings: ExecutionPhaseSettings
    automatic_loss_scaling_settings: AutomaticLossScalingSettings
    automaticLossScalingSettings: AutomaticLossScalingSettings
    accumulate_outer_fragment_settings: AccumulateOuterFragmentSettings
    accumulateOuterFragmentSettings: AccumulateOuterFragmentSettings
    autodiff_settings: AutodiffSettings
    autodiffSettings: AutodiffSettings
    replicated_collectives_settings: ReplicatedCollectivesSettings
    replicatedCollectivesSettings: ReplicatedCollectivesSettings
    activation_tensor_location_settings: ActivationTensorLocationSettings
    activationTensorLocationSettings: ActivationTensorLocationSettings
    weight_tensor_location_settings: WeightTensorLocationSettings
    weightTensorLocationSettings: WeightTensorLocationSettings
    optimizer_state_tensor_location_settings: OptimizerStateTensorLocationSettings
    optimizerStateTensorLocationSettings: OptimizerStateTensorLocationSettings
    accumulator_tensor_location_settings: AccumulatorTensorLocationSettings
    accumulatorTensorLocationSettings: AccumulatorTensorLocationSettings
    experimental_settings: ExperimentalSettings
    experimentalSettings: ExperimentalSettings
    developer_settings: DeveloperSettings
    developerSettings: DeveloperSettings
    paddle_settings: PaddleSettings
    paddleSettings: PaddleSettings

class Keywords(TypedDict, total=False):
    device_type: Literal["ipu-model", "cpu", "ipu", "offline-ipu", "sim", "cuda"] | None
    deviceType: Literal["ipu-model", "cpu", "ipu", "offline-ipu", "sim", "cuda"] | None
    device_count: int | None
    deviceCount: int | None
    memory: int | str | None
    ipu_version: Literal["ipu1", "ipu2", "ipu21"] | None
    ipuVersion: Literal["ipu1", "ipu2", "ipu21"] | None
    tiles_per_ipu: int | None
    tilesPerIPU: int | None
    threads: int | None
    compute_precision: Literal["Float32", "TF32", "Float16"]
    computePrecision: Literal["Float32", "TF32", "Float16"]
    micro_batch_size: int | None
    microBatchSize: int | None
    batches_per_step: int
    batchesPerStep: int
    anchors: Mapping[str, Any]
    row_axes: Mapping[str, Any]
    rowAxes: Mapping[str, Any]
    independent_rows: bool
    independentRows: bool
    padding_mask: str
    paddingMask: str
    enable_winograd: bool
    enableWinograd: bool
    enable_replicated_graphs: bool
    enableReplicatedGraphs: bool
    replicated_graph_count: int
    replicatedGraphCount: int
    enable_distributed_replicated_graphs: bool
    enableDistributedReplicatedGraphs: bool
    global_replication_factor: int
    globalReplicationFactor: int
    global_replica_offset: int
    globalReplicaOffset: int
    enable_gradient_accumulation: bool
    enableGradientAccumulation: bool
    accumulation_factor: int
    accumulationFactor: int
    accumulation_and_replication_reduction_type: Literal["Sum", "Mean", "NoReduction"]
    accumulationAndReplicationReductionType: Literal["Sum", "Mean", "NoReduction"]
    mean_accumulation_and_replication_reduction_strategy: Literal["Running", "Post"]
    meanAccumulationAndReplicationReductionStrategy: Literal["Running", "Post"]
    virtual_graph_mode: Literal["Off", "Manual", "Auto", "ExecutionPhases"]
    virtualGraphMode: Literal["Off", "Manual", "Auto", "ExecutionPhases"]
    node_devices: Mapping[str, Any]
    nodeDevices: Mapping[str, Any]
    node_pipeline_stages: Mapping[str, Any]
    nodePipelineStages: Mapping[str, Any]
    node_execution_phases: Mapping[str, Any]
    nodeExecutionPhases: Mapping[str, Any]
    virtual_graph_split_ratios: Sequence[Any]
    virtualGraphSplitRatios: Sequence[Any]
    enable_pipelining: bool
    enablePipelining: bool
    create_implicit_pipelining_fwd_only_program: bool
    createImplicitPipeliningFwdOnlyProgram: bool
    stash_all_tensors_inference_pipeline: bool
    stashAllTensorsInferencePipeline: bool
    enable_explicit_main_loops: bool
    enableExplicitMainLoops: bool
    use_host_copy_ops: bool
    useHostCopyOps: bool
    auto_recomputation: Literal["None", "Standard", "NormOnly", "Pipeline", "RecomputeAll"]
    autoRecomputation: Literal["None", "Standard", "NormOnly", "Pipeline", "RecomputeAll"]
    explicit_recomputation: bool
    explicitRecomputation: bool
    enable_outlining: bool
    enableOutlining: bool
    enable_outlining_copy_cost_pruning: bool
    enableOutliningCopyCostPruning: bool
    outline_threshold: float
    outlineThreshold: float
    outline_sequence_break_cost: float
    outlineSequenceBreakCost: float
    subgraph_copying_strategy: Literal["OnEnterAndExit", "JustInTime"]
    subgraphCopyingStrategy: Literal["OnEnterAndExit", "JustInTime"]
    alias_zero_copy: bool
    aliasZeroCopy: bool
    merge_var_update: Literal["None", "All", "AutoLoose", "AutoTight"]
    mergeVarUpdate: Literal["None", "All", "AutoLoose", "AutoTight"]
    merge_var_update_mem_threshold: int
    mergeVarUpdateMemThreshold: int
    loose_threshold_at_peak: int
    looseThresholdAtPeak: int
    delay_var_updates: bool
    delayVarUpdates: bool
    schedule_non_weight_update_gradient_consumers_early: bool
    scheduleNonWeightUpdateGradientConsumersEarly: bool
    decompose_grad_sum: bool
    decomposeGradSum: bool
    time_limit_scheduler: float
    timeLimitScheduler: float
    swap_limit_scheduler: int
    swapLimitScheduler: int
    kahn_tie_breaker: Literal["fifo", "greedy", "random"]
    kahnTieBreaker: Literal["fifo", "greedy", "random"]
    transitive_closure_optimization_threshold: int
    transitiveClosureOptimizationThreshold: int
    rearrange_anchors_on_host: bool
    rearrangeAnchorsOnHost: bool
    rearrange_streams_on_host: bool
    rearrangeStreamsOnHost: bool
    enable_prefetch_datastreams: bool
    enablePrefetchDatastreams: bool
    default_buffering_depth: int
    defaultBufferingDepth: int
    buffering_depth_map: Mapping[str, Any]
    bufferingDepthMap: Mapping[str, Any]
    group_host_sync: bool
    groupHostSync: bool
    synthetic_data_mode: Literal["Off", "Zeros", "RandomNormal", "RandomUniform"]
    syntheticDataMode: Literal["Off", "Zeros", "RandomNormal", "RandomUniform"]
    num_io_tiles: int
    numIOTiles: int
    enable_merge_exchange: bool
    enableMergeExchange: bool
    enable_efficient_overlap_io_topo_cons: bool
    enableEfficientOverlapIOTopoCons: bool
    disable_grad_accumulation_tensor_streams: bool
    disableGradAccumulationTensorStreams: bool
    disable_optimizer_state_tensor_streams: bool
    disableOptimizerStateTensorStreams: bool
    updatable_named_buffers: Sequence[Any]
    updatableNamedBuffers: Sequence[Any]
    constant_weights: bool
    constantWeights: bool
    enable_constant_folding_of_multiple_consumers: bool
    enableConstantFoldingOfMultipleConsumers: bool
    use_loop_candidate_creator: bool
    useLoopCandidateCreator: bool
    enable_non_stable_softmax: bool
    enableNonStableSoftmax: bool
    enable_stable_norm: bool
    enableStableNorm: bool
    group_norm_strided_channel_grouping: bool
    groupNormStridedChannelGrouping: bool
    enable_fully_connected_pass: bool
    enableFullyConnectedPass: bool
    enable_serialized_matmuls: bool
    enableSerializedMatmuls: bool
    partialsTypeMatMuls: Literal["float", "half"] | None
    enable_floating_point_checks: bool
    enableFloatingPointChecks: bool
    enable_stochastic_rounding: bool
    enableStochasticRounding: bool
    _enableRngStateManagement: bool
    enable_load_and_offload_rng_state: bool
    enableLoadAndOffloadRNGState: bool
    ensure_fp32_loss_scale_tensor: bool
    ensureFp32LossScaleTensor: bool
    enable_supported_data_type_casting: bool
    enableSupportedDataTypeCasting: bool
    throw_if_log2_scale_tensor_not_in_range: bool
    throwIfLog2ScaleTensorNotInRange: bool
    instrument_with_hardware_cycle_counter: bool
    instrumentWithHardwareCycleCounter: bool
    hardware_instrumentations: Sequence[Any]
    hardwareInstrumentations: Sequence[Any]
    engine_options: Mapping[str, Any]
    engineOptions: Mapping[str, Any]
    convolution_options: Mapping[str, Any]
    convolutionOptions: Mapping[str, Any]
    lstm_options: Mapping[str, Any]
    lstmOptions: Mapping[str, Any]
    matmul_options: Mapping[str, Any]
    matmulOptions: Mapping[str, Any]
    gcl_options: Mapping[str, Any]
    gclOptions: Mapping[str, Any]
    custom_codelets: Sequence[Any]
    customCodelets: Sequence[Any]
    custom_codelet_compile_flags: str
    customCodeletCompileFlags: str
    tensor_location_settings_override: Mapping[str, Any]
    tensorLocationSettingsOverride: Mapping[str, Any]
    opx_modify_checking: bool
    opxModifyChecking: bool
    opx_alias_checking: bool
    opxAliasChecking: bool
    enable_inplace_ambiguity_checking: bool
    enableInplaceAmbiguityChecking: bool
    strict_op_versions: bool
    strictOpVersions: bool
    compile_engine: bool
    compileEngine: bool
    enable_engine_caching: bool
    enableEngineCaching: bool
    cache_path: str
    cachePath: str
    cache_limit: int | str
    cacheLimit: int | str
    enable_variables_caching: bool
    enableVariablesCaching: bool
    log_dir: str
    logDir: str
    serialized_poprithms_shift_graphs_dir: str
    serializedPoprithmsShiftGraphsDir: str
    dot_checks: Sequence[Any]
    dotChecks: Sequence[Any]
    first_dot_op: int
    firstDotOp: int
    final_dot_op: int
    finalDotOp: int
    dot_op_names: bool
    dotOpNames: bool
    separate_call_op_pdfs: bool
    separateCallOpPdfs: bool
    export_poplar_computation_graph: bool
    exportPoplarComputationGraph: bool
    export_poplar_vertex_graph: bool
    exportPoplarVertexGraph: bool
    report_options: Mapping[str, Any]
    reportOptions: Mapping[str, Any]
    compilation_progress_total: int
    compilationProgressTotal: int
    batch_serialization_settings: BatchSerializationSettings | Mapping[str, Any]
    batchSerializationSettings: BatchSerializationSettings | Mapping[str, Any]
    execution_phase_settings: ExecutionPhaseSettings | Mapping[str, Any]
    executionPhaseSettings: ExecutionPhaseSettings | Mapping[str, Any]
    automatic_loss_scaling_settings: AutomaticLossScalingSettings | Mapping[str, Any]
    automaticLossScalingSettings: AutomaticLossScalingSettings | Mapping[str, Any]
    accumulate_outer_fragment_settings: AccumulateOuterFragmentSettings | Mapping[str, Any]
    accumulateOuterFragmentSettings: AccumulateOuterFragmentSettings | Mapping[str, Any]
    autodiff_settings: AutodiffSettings | Mapping[str, Any]
    autodiffSettings: AutodiffSettings | Mapping[str, Any]
    replicated_collectives_settings: ReplicatedCollectivesSettings | Mapping[str, Any]
    replicatedCollectivesSettings: ReplicatedCollectivesSettings | Mapping[str, Any]
    activation_tensor_location_settings: ActivationTensorLocationSettings | Mapping[str, Any]
    activationTensorLocationSettings: ActivationTensorLocationSettings | Mapping[str, Any]
    weight_tensor_location_settings: WeightTensorLocationSettings | Mapping[str, Any]
    weightTensorLocationSettings: WeightTensorLocationSettings | Mapping[str, Any]
    optimizer_state_tensor_location_settings: OptimizerStateTensorLocationSettings | Mapping[str, Any]
    optimizerStateTensorLocationSettings: OptimizerStateTensorLocationSettings | Mapping[str, Any]
    accumulator_tensor_location_settings: AccumulatorTensorLocationSettings | Mapping[str, Any]
    accumulatorTensorLocationSettings: AccumulatorTensorLocationSettings | Mapping[str, Any]
    experimental_settings: ExperimentalSettings | Mapping[str, Any]
    experimentalSettings: ExperimentalSettings | Mapping[str, Any]
    developer_settings: DeveloperSettings | Mapping[str, Any]
    developerSettings: DeveloperSettings | Mapping[str, Any]
    paddle_settings: PaddleSettings | Mapping[str, Any]
    paddleSettings: PaddleSettings | Mapping[str, Any]
