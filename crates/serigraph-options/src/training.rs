//! What the options do in training, where that differs from inference.

use crate::Effect::{self, NoEffect, NotSupported, Obeyed};

const BY_BLOCKS: Effect =
    NoEffect("updates run a block at a time on all threads, so no order saves time or memory");
const ON_DEMAND: Effect = NoEffect("what is off chip is read just before it is used");
const MICRO_BATCHES: Effect = NoEffect("each piece is a micro-batch, with its own backward pass");
const NO_STREAMS: Effect = NoEffect("a step reads its batch where it is");
const UNCACHED: Effect = NoEffect("training packs no weights, and keeps no programs on disk");
const VARIABLE: Effect = NoEffect("the weights that train are never constants");
const ONE_BATCH: Effect = NotSupported("a step takes one batch of real data, and gives its loss");

/// Each key stands for that option, or for all of that group. The first that matches counts.
const EFFECTS: &[(&str, Effect)] = &[
    ("computePrecision", NotSupported("set `paddleSettings.enableFp16` for float16 storage")),
    ("batchesPerStep", ONE_BATCH),
    ("anchors", ONE_BATCH),
    ("syntheticDataMode", ONE_BATCH),
    ("compileEngine", NotSupported("training cannot be exported")),
    ("enableGradientAccumulation", Obeyed),
    ("accumulationFactor", Obeyed),
    ("accumulationAndReplicationReductionType", Obeyed),
    ("meanAccumulationAndReplicationReductionStrategy", Obeyed),
    (
        "createImplicitPipeliningFwdOnlyProgram",
        NoEffect("an evaluation always has programs that only run forward"),
    ),
    ("autoRecomputation", Obeyed),
    ("mergeVarUpdate", Obeyed),
    ("mergeVarUpdateMemThreshold", Obeyed),
    ("looseThresholdAtPeak", NoEffect("merged updates add nothing to the peak of memory")),
    ("delayVarUpdates", Obeyed),
    (
        "scheduleNonWeightUpdateGradientConsumersEarly",
        NoEffect("adding a gradient to its accumulator never waits for, or delays, another use"),
    ),
    ("decomposeGradSum", Obeyed),
    ("rearrangeAnchorsOnHost", NO_STREAMS),
    ("rearrangeStreamsOnHost", NO_STREAMS),
    ("enablePrefetchDatastreams", NO_STREAMS),
    ("defaultBufferingDepth", NO_STREAMS),
    ("bufferingDepthMap", NO_STREAMS),
    ("updatableNamedBuffers", VARIABLE),
    ("constantWeights", VARIABLE),
    ("enableSerializedMatmuls", NoEffect("a product reads all of an off-chip weight")),
    ("enableStochasticRounding", Obeyed),
    ("enableLoadAndOffloadRNGState", NoEffect("a checkpoint always holds the random state")),
    ("ensureFp32LossScaleTensor", Obeyed),
    ("enableEngineCaching", UNCACHED),
    ("cachePath", UNCACHED),
    ("cacheLimit", UNCACHED),
    ("enableVariablesCaching", UNCACHED),
    ("compilationProgressTotal", NoEffect("a trainer does not report on its planning")),
    ("batchSerializationSettings.concatOnVirtualGraphChange", MICRO_BATCHES),
    ("batchSerializationSettings.concatOnExecutionPhaseChange", MICRO_BATCHES),
    ("batchSerializationSettings.concatOnPipelineStageChange", MICRO_BATCHES),
    ("batchSerializationSettings.transformContext", MICRO_BATCHES),
    ("batchSerializationSettings.method", MICRO_BATCHES),
    ("executionPhaseSettings.weightIOSchedule", ON_DEMAND),
    ("executionPhaseSettings.optimizerStateIOSchedule", ON_DEMAND),
    ("executionPhaseSettings.accumulatorIOSchedule", ON_DEMAND),
    ("executionPhaseSettings.schedule", ON_DEMAND),
    ("automaticLossScalingSettings", Obeyed),
    ("accumulateOuterFragmentSettings", BY_BLOCKS),
    ("autodiffSettings", Obeyed),
    (
        "replicatedCollectivesSettings.prepareScheduleForMergingCollectives",
        NoEffect("an update's collectives are next to each other already"),
    ),
    ("replicatedCollectivesSettings", Obeyed),
    ("paddleSettings.isTraining", Obeyed),
    ("paddleSettings.enableFp16", Obeyed),
    ("paddleSettings.useNoBiasOptimizer", Obeyed),
    ("paddleSettings.scaledOptimizerState", Obeyed),
    ("paddleSettings.lossScaling", Obeyed),
    ("paddleSettings.maxWeightNorm", Obeyed),
    ("paddleSettings.lr", NoEffect("the optimizer has the learning rate")),
    ("paddleSettings.accl1Type", Obeyed),
    ("paddleSettings.accl2Type", Obeyed),
    ("paddleSettings.accl3Type", NoEffect("no optimizer has a third state")),
    ("paddleSettings.weightDecayMode", Obeyed),
    ("paddleSettings.runtimeOptions", Obeyed),
];

/// What the option with the dotted key `key` does in training, if not what it does in inference.
/// It suits the `overrides` of [`SessionOptions::check_effects`](crate::SessionOptions::check_effects).
pub fn effect_in_training(key: &str) -> Option<Effect> {
    let is_in = |group: &str| {
        key.strip_prefix(group).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    };
    if is_in("optimizerStateTensorLocationSettings") || is_in("accumulatorTensorLocationSettings") {
        return (!key.ends_with("TileSet")).then_some(Obeyed);
    }
    EFFECTS.iter().find(|(group, _)| is_in(group)).map(|&(_, effect)| effect)
}

#[cfg(test)]
mod tests {
    use serigraph_core::DeviceType;

    use super::*;
    use crate::SessionOptions;
    use crate::effect::INFERENCE_ONLY;

    #[test]
    fn each_key_exists_and_no_option_of_training_is_left_out() {
        let options = SessionOptions::default();
        assert!(EFFECTS.iter().all(|(key, _)| options.get(key).is_some()));
        let listing = options.list(DeviceType::Cpu, &effect_in_training);
        assert_eq!(listing.iter().find(|info| info.effect == NotSupported(INFERENCE_ONLY)), None);
    }
}
