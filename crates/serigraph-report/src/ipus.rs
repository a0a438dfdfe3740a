//! How many IPUs hold a model on chip, and where to cut it.

use std::collections::BTreeMap;

use serigraph_compiler::{CompileError, Compiler, RunSchedule};
use serigraph_core::DeviceType;
use serigraph_device::{Context, DeviceManager, DeviceRequest, Environment, Footprint};
use serigraph_graph::{Graph, Weights};
use serigraph_options::{ByteSize, SessionOptions};
use serigraph_runtime::Error;
use serigraph_runtime::config::Config;
use serigraph_runtime::words::{counted, name};

use super::nodes::entries;

/// The IPUs that are tried, at most.
const MOST_IPUS: usize = 64;

pub(super) const CAVEAT: &str = "This is an estimate without Poplar's code and exchange memory. \
    Set `memory` lower to leave room for them.";

/// Undoes whatever the user's options say of placement.
const UNPLACED: &str = "virtualGraphMode = 'Off'
virtualGraphSplitRatios = []
nodeDevices = {}
nodePipelineStages = {}
nodeExecutionPhases = {}
enableReplicatedGraphs = false
replicatedGraphCount = 1
enablePipelining = false
executionPhaseSettings.phases = 0
tensorLocationSettingsOverride = {}
activationTensorLocationSettings.location.storage = 'OnChip'";

#[derive(Clone, Debug)]
pub(super) struct IpuAdvice {
    /// The memory of each IPU.
    limit: u64,
    /// The fewest IPUs, or else what the fullest of [`MOST_IPUS`] would need.
    pub(super) fewest: Result<Fit, u64>,
}

#[derive(Clone, Debug)]
pub(super) struct Fit {
    /// What each IPU holds.
    pub(super) bytes: Vec<u64>,
    /// The first node on each IPU but the first.
    pub(super) cuts: Vec<String>,
    /// The options that ask for this, as TOML.
    pub(super) options: String,
}

impl IpuAdvice {
    /// `None` for another kind of target, or where the options allow no such plan at all.
    pub(super) fn new(imported: &Graph, weights: &Weights, config: &Config) -> Option<Self> {
        config.device.target().ipu_version()?;
        let limit = config.context().memory_limit?;
        let fewest = Trials { imported, weights, config, limit }.fewest().inspect_err(|error| {
            tracing::warn!("cannot tell how many IPUs the model needs: {error}");
        });
        Some(Self { limit, fewest: fewest.ok()? })
    }

    pub(super) fn verdict(&self) -> String {
        let limit = ByteSize::new(self.limit);
        let fit = match &self.fewest {
            Ok(fit) => fit,
            &Err(needed) => {
                let needed = ByteSize::new(needed);
                return format!(
                    "not even {MOST_IPUS} IPUs of {limit} hold the model on chip: one would need {needed}"
                );
            }
        };
        let (count, fullest) = (fit.bytes.len(), fit.bytes.iter().copied().max().unwrap_or(0));
        let mut verdict = format!(
            "the model fits on chip in {} of {limit}, with at most {} on one",
            counted(count, "IPU", "IPUs"),
            ByteSize::new(fullest)
        );
        if !count.is_power_of_two() {
            verdict += &format!("; cards are acquired {} at a time", count.next_power_of_two());
        }
        verdict
    }

    pub(super) fn cuts_in_words(&self) -> impl Iterator<Item = String> {
        let cuts = self.fewest.iter().flat_map(|fit| &fit.cuts).zip(1..);
        cuts.map(|(node, ipu)| format!("IPU {ipu} starts at `{}`", name(node)))
    }
}

/// The options for `count` IPUs with all the weights on chip, which leave the cuts to the planner.
fn on_chip(count: usize) -> Result<SessionOptions, Error> {
    let mut options = SessionOptions::default();
    options.set("deviceCount", &count.to_string())?;
    options.set("weightTensorLocationSettings.location.storage", "OnChip")?;
    if count > 1 {
        options.set("virtualGraphMode", "Auto")?.set("enablePipelining", "true")?;
    }
    Ok(options)
}

/// Plans for offline IPUs that are like the session's.
struct Trials<'a> {
    imported: &'a Graph,
    weights: &'a Weights,
    config: &'a Config,
    limit: u64,
}

impl Trials<'_> {
    /// The schedule with these options of placement, or else the memory that it would need.
    fn plan(&self, placement: &SessionOptions) -> Result<Result<RunSchedule, u64>, Error> {
        let Config { device, engine, backend, .. } = self.config;
        let mut options = self.config.options.clone();
        options.overlay(&SessionOptions::from_toml(UNPLACED)?)?.overlay(placement)?;
        let request = DeviceRequest::from_options(&options).device_type(DeviceType::OfflineIpu);
        let request = request.ipu_version(device.target().ipu_version().unwrap_or_default());
        let device = DeviceManager::new(Environment::default()).acquire(&request)?;
        let context = Context::new(&device, &options, engine).within(self.limit);
        let compiler = Compiler::new(&**backend, context);
        let graph = compiler.optimize(self.imported, self.weights)?;
        match compiler.plan(&graph) {
            Err(CompileError::DeviceMemory(short)) => Ok(Err(short.needed)),
            other => Ok(Ok(other?)),
        }
    }

    /// Doubles the count until the model fits, and then halves the gap to the last that did not.
    fn fewest(&self) -> Result<Result<Fit, u64>, Error> {
        let (mut too_few, mut enough) = (0, 1);
        let mut best = loop {
            match self.plan(&on_chip(enough)?)? {
                Ok(schedule) => break schedule,
                Err(needed) if enough == MOST_IPUS => return Ok(Err(needed)),
                Err(_) => (too_few, enough) = (enough, enough * 2),
            }
        };
        while too_few + 1 < enough {
            let middle = usize::midpoint(too_few, enough);
            match self.plan(&on_chip(middle)?)? {
                Ok(schedule) => (best, enough) = (schedule, middle),
                Err(_) => too_few = middle,
            }
        }
        self.by_name(best, on_chip(enough)?).map(Ok)
    }

    /// Pins the cuts of `schedule` to the names of nodes. Names can repeat, and a cut can fall
    /// inside a node, so that is tried too; if it does not fit, the options stay as they are.
    fn by_name(
        &self,
        mut schedule: RunSchedule,
        mut options: SessionOptions,
    ) -> Result<Fit, Error> {
        let entries = entries(self.imported, &schedule.routes[0].split);
        let first = |device| entries.iter().find(|entry| entry.1 == device).map(|e| e.0.clone());
        let cuts =
            (1..schedule.footprints.len()).map(|ipu| first(ipu).unwrap_or_default()).collect();
        if !entries.is_empty() {
            let mut named = options.clone();
            named.set("virtualGraphMode", "Manual")?;
            if named.set_node_devices(BTreeMap::from_iter(entries)).is_ok()
                && let Ok(Ok(pinned)) = self.plan(&named)
                && pinned.footprints.len() == schedule.footprints.len()
            {
                (schedule, options) = (pinned, named);
            }
        }
        let bytes = schedule.footprints.iter().map(Footprint::total).collect();
        Ok(Fit { bytes, cuts, options: printable_toml(&options.to_toml()) })
    }
}

/// The same TOML, with escapes for the characters in its strings that could steer a terminal.
fn printable_toml(toml: &str) -> String {
    let shown = |c: char| match c.is_ascii() || c.escape_debug().len() == 1 {
        true => c.to_string(),
        false => format!("\\U{:08x}", u32::from(c)),
    };
    toml.chars().map(shown).collect()
}
