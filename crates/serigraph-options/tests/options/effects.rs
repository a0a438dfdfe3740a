use serigraph_core::DeviceType::{self, Cpu, IpuModel, OfflineIpu};
use serigraph_options::{Effect, SessionOptions, Violations};

use crate::{every_option, logged, toml};

fn check(text: &str, device_type: DeviceType) -> (Result<(), Violations>, Vec<String>) {
    logged(|| toml(text).check_effects(device_type, &|_| None))
}

#[test]
fn these_options_are_obeyed() {
    let obeyed = |device_type| {
        let listing = toml("paddleSettings.isTraining = false").list(device_type, &|_| None);
        let obeyed = listing.into_iter().filter(|info| info.effect == Effect::Obeyed);
        obeyed.map(|info| info.key).collect::<Vec<_>>().join(" ")
    };
    let rows = "threads microBatchSize batchesPerStep anchors rowAxes independentRows paddingMask \
                enableWinograd \
                enableReplicatedGraphs replicatedGraphCount enableDistributedReplicatedGraphs \
                globalReplicationFactor globalReplicaOffset \
                virtualGraphMode nodeDevices nodePipelineStages nodeExecutionPhases \
                virtualGraphSplitRatios enablePipelining \
                timeLimitScheduler swapLimitScheduler kahnTieBreaker \
                rearrangeAnchorsOnHost rearrangeStreamsOnHost enablePrefetchDatastreams \
                defaultBufferingDepth bufferingDepthMap syntheticDataMode \
                updatableNamedBuffers constantWeights \
                enableNonStableSoftmax enableStableNorm enableSerializedMatmuls enableFloatingPointChecks \
                enableLoadAndOffloadRNGState";
    let rest = "tensorLocationSettingsOverride compileEngine \
                enableEngineCaching cachePath cacheLimit enableVariablesCaching \
                logDir dotChecks firstDotOp finalDotOp dotOpNames compilationProgressTotal \
                batchSerializationSettings.factor \
                batchSerializationSettings.concatOnVirtualGraphChange \
                batchSerializationSettings.concatOnExecutionPhaseChange \
                batchSerializationSettings.concatOnPipelineStageChange \
                batchSerializationSettings.method \
                executionPhaseSettings.phases executionPhaseSettings.stages \
                executionPhaseSettings.weightIOSchedule executionPhaseSettings.schedule \
                activationTensorLocationSettings.minElementsForOffChip \
                activationTensorLocationSettings.location.storage \
                weightTensorLocationSettings.minElementsForOffChip \
                weightTensorLocationSettings.location.storage paddleSettings.isTraining \
                paddleSettings.enableDistribution paddleSettings.randomSeed";
    assert_eq!(obeyed(Cpu), format!("deviceType deviceCount memory {rows} engineOptions {rest}"));
    for ipu in [IpuModel, OfflineIpu] {
        let expected = format!(
            "deviceType deviceCount memory ipuVersion tilesPerIPU {rows} \
             enableSupportedDataTypeCasting engineOptions {rest}"
        );
        assert_eq!(obeyed(ipu), expected);
    }
}

#[test]
fn no_option_is_silent() {
    for row in every_option() {
        let text = format!("{} = {}", row.key, row.other);
        let listing = toml(&text).list(Cpu, &|_| None);
        let effect = listing.iter().find(|info| info.is_set).unwrap().effect;
        match (effect, check(&text, Cpu)) {
            (Effect::Obeyed, (Ok(()), log)) => assert!(log.is_empty()),
            (Effect::NoEffect(reason), (Ok(()), log)) => {
                assert!(log.len() == 1 && log[0].contains(&format!("{} ({reason})", row.key)));
            }
            (Effect::NotSupported(reason), (Err(refused), _)) => {
                assert_eq!(refused.as_slice()[0].options(), [row.key]);
                assert!(refused.to_string().contains(reason));
            }
            // An override is obeyed for its storage, and the sample also shards its tensor.
            (Effect::Obeyed, (Err(refused), _)) if text.contains("replicatedTensorSharding") => {
                assert!(refused.to_string().contains("keeps its tensors whole"));
            }
            other => panic!("{text}: {other:?}"),
        }
    }
}

#[test]
fn poplars_tuning_options_give_one_warning() {
    let (result, log) = check(
        "enableOutlining = false; outlineThreshold = 1; numIOTiles = 32; threads = 2
         partialsTypeMatMuls = 'half'; convolutionOptions.partialsType = 'half'
         weightTensorLocationSettings.location.loadTileSet = 'IO'",
        IpuModel,
    );
    assert_eq!((result, log.len()), (Ok(()), 1));
    for part in [
        "WARN",
        "no effect on ipu-model: enableOutlining, outlineThreshold (",
        "numIOTiles, weightTensorLocationSettings.location.loadTileSet (",
        "partialsTypeMatMuls",
        "convolutionOptions",
    ] {
        assert!(log[0].contains(part), "{}", log[0]);
    }
    assert!(!log[0].contains("threads"));
}

#[test]
fn unsupported_options_are_refused_together_unless_at_their_default() {
    let (result, _) = check(
        "computePrecision = 'TF32'; accumulationFactor = 2; enableStochasticRounding = false",
        Cpu,
    );
    assert_eq!(
        result.unwrap_err().to_string(),
        "2 problems with the options:\n  \
         - `computePrecision` = \"TF32\" is not supported on cpu: a model runs in the element types of its file; \
         leave it unset\n  \
         - `accumulationFactor` = 2 is not supported on cpu: it is only for training; leave it unset"
    );
    for text in ["deviceCount = 1; enablePipelining = false", "[ipu_strategy]; is_training = false"]
    {
        assert_eq!(check(text, Cpu), (Ok(()), Vec::new()));
    }
    assert_eq!(check("[ipu_strategy]", Cpu), (Ok(()), Vec::new()));
    assert!(check("[ipu_strategy]; is_training = true", Cpu).0.is_err());
}

#[test]
fn paddles_defaults_can_be_undone() {
    let undone = "[ipu_strategy]; accumulation_and_replication_reduction_type = 'Sum'
                  location_optimizer = { on_chip = 1, use_replicated_tensor_sharding = 0 }";
    assert_eq!(check(undone, Cpu), (Ok(()), Vec::new()));
    assert!(check(&undone.replace("Sum", "NoReduction"), Cpu).0.is_err());
}

#[test]
fn a_backend_has_the_last_word() {
    let backend = |key: &str| match key {
        "enableStochasticRounding" => Some(Effect::Obeyed),
        "batchSerializationSettings.factor" => Some(Effect::NotSupported("rows stay together")),
        _ => None,
    };
    let check = |text| toml(text).check_effects(Cpu, &backend);
    assert_eq!(
        check("enableStochasticRounding = true; batchSerializationSettings.factor = 0"),
        Ok(())
    );
    let refused = check("batch_serialization_settings.factor = 2").unwrap_err();
    assert!(refused.to_string().contains("rows stay together"));
    let listing = SessionOptions::default().list(Cpu, &backend);
    let shown = |info: &serigraph_options::OptionInfo| info.effect.to_string();
    assert!(listing.iter().any(|info| shown(info) == "not supported: rows stay together"));
}
