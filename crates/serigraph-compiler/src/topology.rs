//! How a session's devices are arranged into replicas and stages.

use serigraph_graph::Graph;
use serigraph_options::{SessionOptions, VirtualGraphMode};
use serigraph_sharding::{Balance, place_stages};

use crate::config::Config;
use crate::error::CompileError;

/// Who gives nodes their devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Placer {
    /// All are on a replica's first device.
    Nobody,
    /// The model, the patterns of node names, or the phases.
    Model,
    /// The planner, as `virtualGraphSplitRatios` says.
    Ratios,
    /// The planner, as it sees fit.
    Planner,
}

/// An arrangement of devices. The group's member `replica * devices + device` is each one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Topology {
    /// The copies of the model.
    pub replicas: usize,
    /// The devices of each.
    pub devices: usize,
    /// Whether a replica's stages work on different micro-batches at once.
    pub pipelined: bool,
    pub(crate) placer: Placer,
}

impl Topology {
    /// The devices that `config` needs if the options give no count: replicas times stages. `placed` is
    /// the number that the model's nodes are placed on.
    pub fn default_device_count(config: &Config, placed: Option<usize>) -> usize {
        let config = &config.placement;
        let each = match config.mode {
            Some(VirtualGraphMode::Manual) => placed.unwrap_or(1),
            Some(VirtualGraphMode::ExecutionPhases) => {
                placed.unwrap_or(1).max(config.phase_devices)
            }
            Some(VirtualGraphMode::Auto) => config.split_ratios.len().max(1),
            _ => 1,
        };
        config.replicas.unwrap_or(1).saturating_mul(each)
    }

    /// The arrangements of `count` devices that `config` leaves open, from the most replicas to
    /// the fewest. There is at least one.
    pub fn choices(config: &Config, count: usize) -> Vec<Self> {
        let (config, mode) = (&config.placement, config.placement.mode);
        let arrange = |replicas: usize| {
            let devices = (count / replicas).max(1);
            let placer = match mode {
                Some(VirtualGraphMode::Manual | VirtualGraphMode::ExecutionPhases) => Placer::Model,
                _ if devices == 1 => Placer::Nobody,
                Some(VirtualGraphMode::Auto) if !config.split_ratios.is_empty() => Placer::Ratios,
                Some(VirtualGraphMode::Auto) | None => Placer::Planner,
                Some(_) => Placer::Nobody,
            };
            let pipelined = devices > 1 && config.pipelining.unwrap_or(mode.is_none());
            Self { replicas, devices, pipelined, placer }
        };
        if let Some(replicas) = config.replicas {
            return vec![arrange(replicas)];
        }
        match mode {
            None => (1..=count).rev().filter(|&n| count.is_multiple_of(n)).map(arrange).collect(),
            Some(VirtualGraphMode::Off) => vec![arrange(count)],
            Some(_) => vec![arrange(1)],
        }
    }

    /// `options` with this arrangement in place of what they leave unset, for the rules about
    /// device counts.
    pub fn fill(self, options: &SessionOptions, config: &Config) -> SessionOptions {
        let mut filled = options.clone();
        if config.placement.replicas.is_none()
            && filled.set_replicated_graph_count(self.replicas).is_ok()
        {
            filled.set_enable_replicated_graphs(true);
        }
        let own_choice = (self.placer == Placer::Planner).then_some(VirtualGraphMode::Auto);
        if let Some(mode) = config.placement.mode.or(own_choice) {
            filled.set_virtual_graph_mode(mode);
        }
        filled
    }

    /// `graph` cut into stages, if that is the planner's to do.
    pub(crate) fn place(
        self,
        graph: &Graph,
        balance: Balance,
        config: &Config,
    ) -> Result<Option<Graph>, CompileError> {
        Ok(match self.placer {
            Placer::Nobody | Placer::Model => None,
            Placer::Ratios => {
                Some(place_stages(graph, &config.placement.split_ratios, Balance::Time)?)
            }
            Placer::Planner => Some(place_stages(graph, &vec![1.0; self.devices], balance)?),
        })
    }

    /// The micro-batches that keep every device at work.
    pub(crate) fn depth(self) -> usize {
        self.replicas * if self.pipelined { 2 * self.devices } else { 1 }
    }
}
