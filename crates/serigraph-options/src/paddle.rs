//! Paddle's `IpuStrategy`: its own options, its defaults, and the `[ipu_strategy]` table.

use std::sync::LazyLock;

use crate::codec::{ANY, COUNT, Codec, Expected, Limits, NOT_NEGATIVE, whole_number};
use crate::declare::{leaves, options};
use crate::effect::{
    INFERENCE_ONLY, OBEYED, POPLAR_TUNING, PRECISION, Support, TRAINING, no_effect, not_supported,
};
use crate::input::Input;
use crate::role::Role::{Ignored, Program};
use crate::{OptimizerStateType, WeightDecayMode};

/// The table that takes Paddle's keys.
pub(crate) const TABLE: &str = "ipu_strategy";

const PROPORTION: Limits = Limits { min: 0.0, max: 1.0 };
const MODEL_RUNTIME: Support = no_effect("it steers Graphcore's model runtime, which is not used");

options! {
    /// The options of Paddle's `IpuStrategy` that have no counterpart in PopART or Serigraph.
    #[derive(PartialEq)]
    pub struct PaddleSettings {
        /// Whether the session is for training. Left unset, it does not hold a session to either.
        "isTraining" => value is_training: bool = true;
            Program, Support::Only { value: "false", reason: INFERENCE_ONLY };
        /// Convert the model to half precision.
        "enableFp16" => value enable_fp16: bool = false;
            Program, PRECISION;
        /// Give each device an equal number of operators.
        "needAvgShard" => value need_avg_shard: bool = false;
            Program, not_supported("stages are cut by their cost, or as the model says");
        /// Leave out the bias correction of Adam and LAMB.
        "useNoBiasOptimizer" => value use_no_bias_optimizer: bool = false; Program, TRAINING;
        /// Spread replicas over the processes that `mpirun` started.
        "enableDistribution" => value enable_distribution: bool = false; Program, OBEYED;
        /// Keep the optimizer's state multiplied by the loss scale.
        "scaledOptimizerState" => value scaled_optimizer_state: bool = false; Program, TRAINING;
        /// The program comes from Paddle's dynamic-graph mode.
        "isDynamic" => value is_dynamic: bool = false;
            Program, no_effect("models come from ONNX files, not from Paddle programs");
        /// Run through Graphcore's model runtime.
        "enableModelRuntimeExecutor" => value enable_model_runtime_executor: bool = false;
            Ignored, MODEL_RUNTIME;
        /// The buffers in each queue of that runtime.
        "numBuffers" => value num_buffers: usize = 10, in COUNT; Ignored, MODEL_RUNTIME;
        /// The milliseconds that that runtime waits for a full batch.
        "timeoutMs" => value timeout_ms: f64 = 0.0, in NOT_NEGATIVE; Ignored, MODEL_RUNTIME;
        /// Makes the random numbers of a whole sequence of runs repeatable.
        "randomSeed" => optional random_seed: Option<u64> = None;
            Ignored, OBEYED;
        /// The share of each tile's memory that a convolution or matrix product may use for
        /// scratch. 0 leaves it to Poplar.
        "availableMemoryProportion" => value available_memory_proportion: f32 = 0.0, in PROPORTION;
            Program, POPLAR_TUNING;
        /// The factor by which the loss is multiplied.
        "lossScaling" => value loss_scaling: f32 = 1.0, in ANY; Program, TRAINING;
        /// The most that LAMB takes a weight's norm to be.
        "maxWeightNorm" => value max_weight_norm: f32 = 65504.0, in NOT_NEGATIVE; Program, TRAINING;
        /// The learning rate, in dynamic-graph mode.
        "lr" => value lr: f32 = 0.0, in NOT_NEGATIVE; Program, TRAINING;
        /// The element type of the optimizer's first state.
        "accl1Type" => value accl1_type: OptimizerStateType = OptimizerStateType::Float;
            Program, TRAINING;
        /// The element type of the optimizer's second state.
        "accl2Type" => value accl2_type: OptimizerStateType = OptimizerStateType::Float;
            Program, TRAINING;
        /// The element type of the optimizer's third state.
        "accl3Type" => value accl3_type: OptimizerStateType = OptimizerStateType::Float;
            Program, TRAINING;
        /// How weight decay is applied. When unset, the optimizer decides.
        "weightDecayMode" => optional weight_decay_mode: Option<WeightDecayMode> = None;
            Program, TRAINING;
        /// Where to save the ONNX model that Paddle made.
        "onnxDumpPath" => lent(&str) onnx_dump_path: String = String::new();
            Ignored, no_effect("the model is an ONNX file already");
    }
    groups {
        /// The options that Paddle lets change between runs.
        "runtimeOptions" => runtime_options: PaddleRuntimeOptions;
    }
}

options! {
    /// The options that Paddle lets change between runs.
    #[derive(PartialEq)]
    pub struct PaddleRuntimeOptions {
        /// Run only the forward pass of a training session.
        "enableEval" => value enable_eval: bool = false; Program, TRAINING;
    }
}

/// What one of Paddle's keys puts into one of ours.
#[derive(Clone, Copy)]
pub(crate) enum Becomes {
    Itself,
    /// A switch, as its names for true and for false.
    Either(&'static str, &'static str),
    Always(&'static str),
    /// Paddle's largest seed stands for none.
    Seed,
}

use Becomes::{Always, Either, Itself, Seed};

type Translation = (&'static str, &'static [(&'static str, Becomes)]);

const PARTIALS: Becomes = Either("half", "float");

const OWN_KEYS: &[Translation] = &[
    ("num_ipus", &[("deviceCount", Itself)]),
    ("random_seed", &[("paddleSettings.randomSeed", Seed)]),
    ("enable_manual_shard", &[("virtualGraphMode", Either("Manual", "Off"))]),
    (
        "enable_half_partial",
        &[("partialsTypeMatMuls", PARTIALS), ("convolutionOptions.partialsType", PARTIALS)],
    ),
];

const LOCATIONS: &[(&str, &str)] = &[
    ("location_activation", "activationTensorLocationSettings"),
    ("location_weight", "weightTensorLocationSettings"),
    ("location_optimizer", "optimizerStateTensorLocationSettings"),
    ("location_accumulator", "accumulatorTensorLocationSettings"),
];

const DOMAIN: &str = "location.shardingDomain.type";
const DOMAIN_SIZE: (&str, Becomes) = ("location.shardingDomain.replicaGroupSize", Itself);

const LOCATION_KEYS: &[Translation] = &[
    ("min_elements_for_off_chip", &[("minElementsForOffChip", Itself)]),
    (
        "min_elements_for_replicated_tensor_sharding",
        &[("minElementsForReplicatedTensorSharding", Itself)],
    ),
    ("on_chip", &[("location.storage", Either("OnChip", "OffChip"))]),
    (
        "use_replicated_tensor_sharding",
        &[("location.replicatedTensorSharding", Either("On", "Off"))],
    ),
    ("use_io_tiles_to_load", &[("location.loadTileSet", Either("IO", "Compute"))]),
    ("use_io_tiles_to_store", &[("location.storageTileSet", Either("IO", "Compute"))]),
    ("sharding_domain_with_all", &[(DOMAIN, Always("All")), DOMAIN_SIZE]),
    ("sharding_domain_with_consecutive", &[(DOMAIN, Always("Consecutive")), DOMAIN_SIZE]),
    ("sharding_domain_with_orthogonal", &[(DOMAIN, Always("Orthogonal")), DOMAIN_SIZE]),
];

/// The options that a key sets.
type Targets = Vec<(String, Becomes)>;

/// Every key that only the table takes.
pub(crate) static PADDLE_KEYS: LazyLock<Vec<(String, Targets)>> = LazyLock::new(paddle_keys);

fn paddle_keys() -> Vec<(String, Targets)> {
    let prefixed = |from: String, to: String, keys: &'static [Translation]| {
        keys.iter().map(move |(key, targets)| {
            let targets = targets.iter().map(|(target, how)| (format!("{to}{target}"), *how));
            (format!("{from}{key}"), targets.collect())
        })
    };
    let mut keys: Vec<_> = prefixed(String::new(), String::new(), OWN_KEYS).collect();
    for (from, to) in LOCATIONS {
        keys.extend(prefixed(format!("{from}."), format!("{to}."), LOCATION_KEYS));
    }
    for leaf in leaves(&PaddleSettings::default()) {
        if keys.iter().all(|(key, _)| *key != leaf.snake_case) {
            keys.push((leaf.snake_case, vec![(format!("paddleSettings.{}", leaf.key), Itself)]));
        }
    }
    keys
}

/// The options that a key of the table sets. Any key that is not Paddle's own is one of ours.
pub(crate) fn translate(key: &str) -> Targets {
    if let Some((_, targets)) = PADDLE_KEYS.iter().find(|(own, _)| own == key) {
        return targets.clone();
    }
    let target = match LOCATIONS.iter().find(|(from, _)| *from == key) {
        Some((_, group)) => group,
        None if key == "runtime_options" => "paddleSettings.runtimeOptions",
        None => key,
    };
    vec![(target.to_owned(), Itself)]
}

impl Becomes {
    pub(crate) fn apply(self, input: &Input) -> Result<Input, Expected> {
        Ok(match self {
            Either(yes, no) => {
                // Paddle's location switches are numbers, and any above 0 is on.
                let number = whole_number(input).filter(|number| *number >= 0);
                let on = number.map_or_else(|| bool::read_within(input, ANY), |n| Ok(n > 0))?;
                Input::Text(if on { yes } else { no }.into())
            }
            Always(name) => Input::Text(name.into()),
            Seed if whole_number(input) == Some(u64::MAX.into()) => Input::Null,
            Itself | Seed => input.clone(),
        })
    }
}
