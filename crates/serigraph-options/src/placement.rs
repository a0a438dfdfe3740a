//! What the options about placement come to, with what each implies of the others.

use crate::violation::rule;
use crate::{SessionOptions, TensorStorage, Violation, VirtualGraphMode};

#[doc(hidden)]
impl SessionOptions {
    /// `virtualGraphMode` as it is set or implied, or `None` if it is the planner's to choose.
    /// Patterns of node names imply Manual, and a pipeline over several devices Auto.
    pub fn placement_mode(&self) -> Option<VirtualGraphMode> {
        let pipelines = self.enable_pipelining() && self.device_count() > Some(1);
        let set = self.virtual_graph_mode.chosen().copied();
        let manual = self.node_pattern_option().map(|_| VirtualGraphMode::Manual);
        set.or(manual).or(pipelines.then_some(VirtualGraphMode::Auto))
    }

    /// The number of phases, if the model runs in them.
    pub fn execution_phases(&self) -> Option<usize> {
        let phased = self.virtual_graph_mode() == VirtualGraphMode::ExecutionPhases;
        Some(self.execution_phase_settings.phases()).filter(|&phases| phased && phases > 1)
    }

    /// Where weights at large are kept, unless that is the planner's to choose. Phases imply off chip.
    pub fn weight_storage(&self) -> Option<TensorStorage> {
        let set = self.is_set("weightTensorLocationSettings.location.storage");
        let set = set.then(|| self.weight_tensor_location_settings.location().storage());
        set.or(self.execution_phases().map(|_| TensorStorage::OffChip))
    }

    fn node_pattern_option(&self) -> Option<&'static str> {
        let options = [
            ("nodeDevices", self.node_devices()),
            ("nodePipelineStages", self.node_pipeline_stages()),
            ("nodeExecutionPhases", self.node_execution_phases()),
        ];
        options.into_iter().find(|(_, patterns)| !patterns.is_empty()).map(|(key, _)| key)
    }

    pub(crate) fn check_node_patterns(&self, found: &mut Vec<Violation>) {
        let (Some(key), Some(mode)) = (self.node_pattern_option(), self.placement_mode()) else {
            return;
        };
        rule!(
            found,
            matches!(mode, VirtualGraphMode::Off | VirtualGraphMode::Auto),
            "`{key}` places nodes, but `virtualGraphMode` is {mode}",
            "set the mode to Manual, or leave it unset",
        );
    }
}
