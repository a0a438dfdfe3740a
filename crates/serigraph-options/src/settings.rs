//! The declaration of PopART's nested settings, other than tensor locations.

use std::collections::BTreeMap;

use serigraph_core::TensorId;

use crate::codec::{ANY, COUNT, NOT_NEGATIVE, POSITIVE_COUNT};
use crate::declare::options;
use crate::effect::{
    COLLECTIVES, OBEYED, POPLAR_DUMPS, POPLAR_TUNING, TRAINING, no_effect, not_supported,
};
use crate::role::Feature;
use crate::role::Role::{Ignored, Planned, Program, UnlessOff};
use crate::{
    AccumulateOuterFragmentSchedule, AutodiffStitchStrategy, BatchSerializationBatchSchedule,
    BatchSerializationMethod, BatchSerializationTransformContext, ExecutionPhaseIOSchedule,
    ExecutionPhaseSchedule, GradientTensorTrackingMethod, TransformStage,
};

options! {
    /// Splitting a batch into pieces that run one after another.
    #[derive(PartialEq)]
    pub struct BatchSerializationSettings {
        /// The number of pieces. Set to 0 or 1, the batch runs whole; unset, the planner chooses.
        "factor" => value factor: usize = 0, in COUNT; Planned, OBEYED;
        /// Join the pieces where the device changes. Unset, the planner does not.
        "concatOnVirtualGraphChange" => value concat_on_virtual_graph_change: bool = true;
            Planned, OBEYED;
        /// The same, where the execution phase changes.
        "concatOnExecutionPhaseChange" => value concat_on_execution_phase_change: bool = true;
            Planned, OBEYED;
        /// The same, where the pipeline stage changes.
        "concatOnPipelineStageChange" => value concat_on_pipeline_stage_change: bool = true;
            Planned, OBEYED;
        /// Whether the batch is split before or after gradients are built.
        "transformContext" => value transform_context: BatchSerializationTransformContext
            = BatchSerializationTransformContext::Fwd;
            UnlessOff(Feature::BatchSerialization), TRAINING;
        /// How the batch is split.
        "method" => value method: BatchSerializationMethod = BatchSerializationMethod::UnrollDynamic;
            UnlessOff(Feature::BatchSerialization), OBEYED;
        /// How the pieces are ordered.
        "batchSchedule" => value batch_schedule: BatchSerializationBatchSchedule
            = BatchSerializationBatchSchedule::Isomorphic;
            UnlessOff(Feature::BatchSerialization),
            no_effect("pieces have no transfers of their own to overlap");
    }
}

options! {
    /// Running a model a few layers at a time, with the rest kept off chip.
    #[derive(PartialEq)]
    pub struct ExecutionPhaseSettings {
        /// The number of phases. They are used from 2.
        "phases" => value phases: usize = 0, in COUNT; Planned, OBEYED;
        /// The devices of a replica that take turns at the phases. Unset, all that it has.
        "stages" => value stages: usize = 2, in POSITIVE_COUNT; Planned, OBEYED;
        /// When off-chip weights are loaded: ahead of their use, or just before it.
        "weightIOSchedule" => value weight_io_schedule: ExecutionPhaseIOSchedule
            = ExecutionPhaseIOSchedule::Preload; Program, OBEYED;
        /// When activations are loaded.
        "activationIOSchedule" => value activation_io_schedule: ExecutionPhaseIOSchedule
            = ExecutionPhaseIOSchedule::Preload; UnlessOff(Feature::Phases),
            no_effect("an activation is reloaded just before its reader");
        /// When the optimizer's state is loaded.
        "optimizerStateIOSchedule" => value optimizer_state_io_schedule: ExecutionPhaseIOSchedule
            = ExecutionPhaseIOSchedule::OnDemand; UnlessOff(Feature::Phases), TRAINING;
        /// When gradient accumulators are loaded.
        "accumulatorIOSchedule" => value accumulator_io_schedule: ExecutionPhaseIOSchedule
            = ExecutionPhaseIOSchedule::Preload; UnlessOff(Feature::Phases), TRAINING;
        /// Whether a phase that loads on demand loads weight by weight, or all as it starts.
        "schedule" => value schedule: ExecutionPhaseSchedule = ExecutionPhaseSchedule::Interleaving;
            Program, OBEYED;
    }
}

options! {
    /// Adjusting the loss scale so that half-precision gradients stay in range.
    #[derive(PartialEq)]
    pub struct AutomaticLossScalingSettings {
        /// Adjust the loss scale automatically.
        "enabled" => value enabled: bool = false; Program, TRAINING;
        /// The edge between the two bins of the gradients' histogram, as a share of 65504.
        "binEdgeLocation" => value bin_edge_location: f32 = 0.125, in ANY;
            UnlessOff(Feature::LossScaling), TRAINING;
        /// The share of gradients in the upper bin above which the scale is lowered.
        "thresholdUpperCountProportion" => value threshold_upper_count_proportion: f32 = 1e-7,
            in ANY; UnlessOff(Feature::LossScaling), TRAINING;
        /// The tensors whose gradients are watched, for GradientsOfUserSpecifiedTensors.
        "toTrackTensors" => lent(Option<&[TensorId]>) to_track_tensors: Option<Vec<TensorId>>
            = None; UnlessOff(Feature::LossScaling), TRAINING;
        /// The optimizer steps between adjustments.
        "updatePeriod" => value update_period: usize = 1, in POSITIVE_COUNT;
            UnlessOff(Feature::LossScaling), TRAINING;
        /// Which gradients are watched.
        "gradientTensorTrackingMethod" =>
            value gradient_tensor_tracking_method: GradientTensorTrackingMethod
            = GradientTensorTrackingMethod::AllNonViewChangingGradientTensors;
            UnlessOff(Feature::LossScaling), TRAINING;
    }
}

options! {
    /// The weight updates that follow gradient accumulation.
    #[derive(PartialEq)]
    pub struct AccumulateOuterFragmentSettings {
        /// The order of updates across devices.
        "schedule" => value schedule: AccumulateOuterFragmentSchedule
            = AccumulateOuterFragmentSchedule::Serial; Program, TRAINING;
        /// Devices whose updates never overlap with others.
        "excludedVirtualGraphs" => lent(&[i32]) excluded_virtual_graphs: Vec<i32> = Vec::new();
            Program, TRAINING;
    }
}

options! {
    /// Building the backward graph.
    #[derive(PartialEq)]
    pub struct AutodiffSettings {
        /// How the gradient of an attention, normalisation or softmax gets the forward values that
        /// it needs. Unset, it is RecomputeMinimal.
        "stitchStrategy" => value stitch_strategy: AutodiffStitchStrategy
            = AutodiffStitchStrategy::RecomputeAllNonInputs; Planned, TRAINING;
    }
}

options! {
    /// Fusing collectives between replicas.
    #[derive(PartialEq)]
    pub struct ReplicatedCollectivesSettings {
        /// Schedule collectives next to each other, so that they can be fused.
        "prepareScheduleForMergingCollectives" =>
            value prepare_schedule_for_merging_collectives: bool = false; Program, COLLECTIVES;
        /// Fuse neighbouring all-reduces.
        "mergeAllReduceCollectives" => value merge_all_reduce_collectives: bool = false;
            Program, COLLECTIVES;
        /// Fuse neighbouring reduce-scatters.
        "mergeReduceScatterCollectives" => value merge_reduce_scatter_collectives: bool = false;
            Program, COLLECTIVES;
        /// Fuse neighbouring all-gathers.
        "mergeAllGatherCollectives" => value merge_all_gather_collectives: bool = false;
            Program, COLLECTIVES;
    }
}

options! {
    /// PopART's experimental options.
    #[derive(PartialEq)]
    pub struct ExperimentalSettings {
        /// The user's own transforms to run at each stage of compiling for inference, by name.
        "customTransformApplierSettings" => lent(&BTreeMap<TransformStage, Vec<String>>)
            custom_transform_applier_settings: BTreeMap<TransformStage, Vec<String>>
            = BTreeMap::new(); Program, not_supported("transforms written for PopART cannot be loaded");
        /// Start each streamed tensor on another tile.
        "createHostTransferableTensorWithOffset" =>
            value create_host_transferable_tensor_with_offset: bool = false; Program, POPLAR_TUNING;
    }
}

options! {
    /// Options for PopART's developers.
    #[derive(PartialEq)]
    pub struct DeveloperSettings {
        /// The least percentage of compile time that PopART's timing log shows.
        "timePartitionLoggerThresholdPercentage" =>
            value time_partition_logger_threshold_percentage: f64 = 1.0, in NOT_NEGATIVE;
            Ignored, POPLAR_DUMPS;
    }
}
