//! Each choice of a plan, and why it was made.

use serigraph_compiler::RunSchedule;
use serigraph_graph::Graph;
use serigraph_options::{ByteSize, SessionOptions, TensorStorage, VirtualGraphMode};
use serigraph_runtime::Plan;
use serigraph_runtime::config::Config;
use serigraph_runtime::plan::Wording;
use serigraph_runtime::words::{counted, printable};
use serigraph_sharding::BatchSplit;

#[derive(Clone, Debug)]
pub(super) struct Choice {
    /// Its key in JSON.
    pub(super) key: &'static str,
    pub(super) topic: &'static str,
    pub(super) made: String,
    pub(super) reason: String,
}

pub(super) fn explain(
    graph: &Graph,
    plan: &Plan,
    schedule: &RunSchedule,
    config: &Config,
) -> Vec<Choice> {
    let choices = [
        ("micro_batch", "batch", (plan.batch_in_words(), plan.reason_in_words())),
        ("replicas", "replicas", replicas(graph, plan, config)),
        ("stages", "stages", stages(plan, schedule.topology.devices, &config.options)),
        ("weights", "weights", weights(plan, config)),
    ];
    let choice = |(key, topic, (made, reason)): (_, _, (_, String))| Choice {
        key,
        topic,
        made,
        reason: printable(&reason),
    };
    let spills =
        (plan.spilled_bytes > 0).then(|| ("spills", "spills", spills(plan, &config.options)));
    choices.into_iter().chain(spills).map(choice).collect()
}

fn replicas(graph: &Graph, plan: &Plan, config: &Config) -> (String, String) {
    let (options, devices) = (&config.options, config.device.target().device_count());
    let set = ["replicatedGraphCount", "enableReplicatedGraphs"];
    let asked = options.enable_replicated_graphs() && !options.is_set(set[0]);
    let reason = if let Some(key) = set.into_iter().find(|key| options.is_set(key) && !asked) {
        format!("set by {key}")
    } else if devices == 1 {
        "there is one device".into()
    } else if options.placement_mode().is_some_and(|mode| mode != VirtualGraphMode::Off) {
        "the options give the devices to stages".into()
    } else if plan.replicas == devices {
        "one for each device".into()
    } else if let Err(mix) = BatchSplit::prove(graph, plan.rows, |x| options.row_axis(x.as_str())) {
        mix.to_string()
    } else if plan.streamed_bytes > 0 {
        "the fastest arrangement, since every one streams weights".into()
    } else {
        "the most that need not stream their weights".into()
    };
    (plan.replicas.to_string(), reason)
}

fn stages(plan: &Plan, devices: usize, options: &SessionOptions) -> (String, String) {
    let made = match plan.stages.len() {
        1 => "1".into(),
        count => {
            let devices = counted(devices, "device", "devices");
            let pace = if plan.pipelined { "pipelined" } else { "one at a time" };
            format!("{count} on {devices}, {pace}")
        }
    };
    let reason = match options.placement_mode().unwrap_or(VirtualGraphMode::Off) {
        VirtualGraphMode::Manual => "the nodes are placed by hand",
        VirtualGraphMode::ExecutionPhases => "the nodes run in execution phases",
        _ if devices == 1 => "a replica has one device",
        VirtualGraphMode::Off if options.is_set("virtualGraphMode") => "set by virtualGraphMode",
        VirtualGraphMode::Auto if !options.virtual_graph_split_ratios().is_empty() => {
            "cut in proportion to virtualGraphSplitRatios"
        }
        _ if plan.stages.len() < devices => "the model has too few nodes for more",
        _ => "cut so that they fit, and the slowest is as fast as it can be",
    };
    (made, reason.into())
}

fn spills(plan: &Plan, options: &SessionOptions) -> (String, String) {
    let made = format!("{} of activations for each micro-batch", ByteSize::new(plan.spilled_bytes));
    let reason = match options.activation_tensor_location_settings().location().storage() {
        TensorStorage::OffChip => "set by activationTensorLocationSettings.location.storage",
        _ if options.tensor_location_settings_override().is_empty() => {
            "nothing else fits the memory"
        }
        _ => "set by tensorLocationSettingsOverride, or nothing else fits the memory",
    };
    (made, reason.into())
}

fn weights(plan: &Plan, config: &Config) -> (String, String) {
    const STORAGE: &str = "weightTensorLocationSettings.location.storage";
    let size = |bytes: usize| ByteSize::new(bytes as u64);
    let (options, resident) = (&config.options, size(plan.resident_weight_bytes));
    let made = match plan.off_chip_weight_bytes {
        0 => format!("{resident}, all resident"),
        bytes => format!(
            "{resident} resident and {} off chip; each {} streams {}",
            size(bytes),
            plan.unit(),
            ByteSize::new(plan.streamed_bytes)
        ),
    };
    let mut overrides = options.tensor_location_settings_override().values();
    let overridden = overrides.any(|location| location.storage() == TensorStorage::OffChip);
    let reason = match plan.off_chip_weight_bytes {
        _ if options.is_set(STORAGE) => &format!("set by {STORAGE}"),
        0 => "they fit",
        _ if options.virtual_graph_mode() == VirtualGraphMode::ExecutionPhases => {
            "each execution phase brings in its own"
        }
        _ if overridden => "set by tensorLocationSettingsOverride, and the rest stay if they fit",
        _ => "as many stay as fit the memory",
    };
    (made, reason.into())
}
