//! The rules that options alone decide.

use crate::error::excerpt;
use crate::violation::rule;
use crate::{
    AccumulateOuterFragmentSchedule, DataFlowError, GradientTensorTrackingMethod, Pipelining,
    RecomputationType, SessionOptions, TensorLocation, Violation, Violations, VirtualGraphMode,
};

impl SessionOptions {
    /// Checks every rule that options alone decide, and logs the [`warnings`](Self::warnings).
    ///
    /// [`check_facts`](Self::check_facts) has the rules that need to know more.
    pub fn validate(&self) -> Result<(), Violations> {
        for warning in self.warnings() {
            tracing::warn!("{warning}");
        }
        let mut found = Vec::from_iter(self.effective_accumulation_factor().err());
        self.check_batches(&mut found);
        self.check_replicas(&mut found);
        self.check_pipelining(&mut found);
        self.check_placement(&mut found);
        self.check_node_patterns(&mut found);
        self.check_loss_scaling(&mut found);
        self.check_drawings(&mut found);
        Violations::refuse(found)
    }

    /// Settings that are allowed, but do not do what they seem to.
    pub fn warnings(&self) -> Vec<Violation> {
        let mut found = Vec::new();
        let phases = self.execution_phase_settings.phases();
        let phased = self.virtual_graph_mode() == VirtualGraphMode::ExecutionPhases;
        rule!(
            found,
            phases == 1 || (phases == 0 && phased),
            "`executionPhaseSettings.phases` is {phases}, so phases are off",
            "give 2 or more to use them",
        );
        rule!(
            found,
            !self.virtual_graph_split_ratios().is_empty()
                && self.placement_mode() != Some(VirtualGraphMode::Auto),
            "`virtualGraphSplitRatios` is not read, since `virtualGraphMode` is not Auto",
            "set that mode to use it",
        );
        for (key, location) in self.sharded_locations() {
            // Paddle's default is sharded, and a default is nothing to warn about.
            let asked = location.replicated_tensor_sharding.chosen().is_some();
            rule!(
                found,
                asked && self.effective_replication_factor() < 2,
                "`{key}` asks for sharding, but there is only one replica, so it is off",
                "set `enableReplicatedGraphs` and a `replicatedGraphCount` of 2 or more",
            );
        }
        found.dedup();
        found
    }

    /// The locations that are sharded, by the key that says so.
    fn sharded_locations(&self) -> Vec<(String, &TensorLocation)> {
        let kinds = [
            ("activation", &self.activation_tensor_location_settings),
            ("weight", &self.weight_tensor_location_settings),
            ("optimizerState", &self.optimizer_state_tensor_location_settings),
            ("accumulator", &self.accumulator_tensor_location_settings),
        ];
        let kinds = kinds.into_iter().map(|(kind, settings)| {
            let key = format!("{kind}TensorLocationSettings.location.replicatedTensorSharding");
            (key, settings.location())
        });
        let overrides = self.tensor_location_settings_override().values();
        let overrides =
            overrides.map(|location| ("tensorLocationSettingsOverride".into(), location));
        let mut sharded: Vec<_> =
            kinds.chain(overrides).filter(|(_, location)| location.is_sharded()).collect();
        sharded.dedup_by(|a, b| a.0 == b.0 && a.1.sharding_domain == b.1.sharding_domain);
        sharded
    }

    fn check_drawings(&self, found: &mut Vec<Violation>) {
        let known = ["Fwd0", "Fwd1", "Bwd0", "PreAlias", "Final", "All"];
        for check in self.dot_checks() {
            let (shown, list) = (crate::error::excerpt(check), known.join(", "));
            rule!(
                found,
                !known.iter().any(|known| known.eq_ignore_ascii_case(check)),
                "`dotChecks` has \"{shown}\", which is no stage of compilation",
                "choose among {list}",
            );
        }
    }

    fn check_batches(&self, found: &mut Vec<Violation>) {
        if let Err(DataFlowError::Period { tensor, period, batches_per_step }) = self.data_flow() {
            let name = excerpt(tensor.as_str());
            let problem = format!("`anchors` returns \"{name}\" every {period} batches");
            let fix = format!("give a period that divides `batchesPerStep`, {batches_per_step}");
            found.push(Violation::new(&problem, &fix));
        }
        rule!(
            found,
            self.micro_batch_size().is_some() && self.batch_serialization_settings.factor() > 0,
            "`microBatchSize` and `batchSerializationSettings.factor` both say how to split the rows",
            "keep one of them",
        );
    }

    fn check_replicas(&self, found: &mut Vec<Violation>) {
        let (count, replicated) = (self.replicated_graph_count(), self.enable_replicated_graphs());
        rule!(
            found,
            count > 1 && !replicated,
            "`replicatedGraphCount` is {count}, but `enableReplicatedGraphs` is off",
            "turn it on, or leave the count at 1",
        );
        rule!(
            found,
            count > 1 && self.opx_modify_checking(),
            "`opxModifyChecking` does not work with a `replicatedGraphCount` above 1",
            "turn it off, or run one replica",
        );
        rule!(
            found,
            self.replicated_collectives_settings.prepare_schedule_for_merging_collectives()
                && self.has_serial_updates(),
            "`replicatedCollectivesSettings.prepareScheduleForMergingCollectives` does not work \
             while `accumulateOuterFragmentSettings.schedule` is Serial",
            "choose another schedule, such as Scheduler",
        );
        let total = self.effective_replication_factor();
        for (key, location) in self.sharded_locations() {
            let domain = location.sharding_domain();
            rule!(
                found,
                total > 1 && domain.grouping(total).is_none(),
                "`{key}` shards over {domain}, which cannot group {total} replicas",
                "give a replicaGroupSize that divides {total}",
            );
        }
        if self.enable_distributed_replicated_graphs() {
            self.check_distribution(found);
        }
    }

    fn check_distribution(&self, found: &mut Vec<Violation>) {
        let (local, total) = (self.local_replicas(), self.global_replication_factor());
        let offset = self.global_replica_offset();
        rule!(
            found,
            self.enable_replicated_graphs() && local == 1,
            "`replicatedGraphCount` is 1, with `enableReplicatedGraphs` and \
             `enableDistributedReplicatedGraphs` both on",
            "for one replica in each process, turn `enableReplicatedGraphs` off",
        );
        rule!(
            found,
            !total.is_multiple_of(local),
            "`globalReplicationFactor` is {total}, which is not a multiple of this process's \
             `replicatedGraphCount` of {local}",
            "make it the local count times the number of processes",
        );
        let last = total.saturating_sub(local);
        rule!(
            found,
            !offset.is_multiple_of(local) || offset > last,
            "`globalReplicaOffset` is {offset}, which does not start a block of {local} within the \
             `globalReplicationFactor` of {total}",
            "give a multiple of {local} from 0 to {last}",
        );
    }

    pub(crate) fn has_serial_updates(&self) -> bool {
        self.accumulate_outer_fragment_settings.schedule()
            == AccumulateOuterFragmentSchedule::Serial
    }

    fn check_pipelining(&self, found: &mut Vec<Violation>) {
        let pipelining = self.pipelining();
        let implicit = pipelining == Pipelining::Implicit;
        rule!(
            found,
            self.enable_pipelining()
                && self.placement_mode().is_none_or(|mode| mode == VirtualGraphMode::Off),
            "`enablePipelining` has no stages to overlap while `virtualGraphMode` is Off",
            "set the mode to Auto or Manual, or unset it and raise `deviceCount`",
        );
        rule!(
            found,
            pipelining == Pipelining::Explicit && !self.explicit_recomputation(),
            "`enablePipelining` with `useHostCopyOps` and `enableExplicitMainLoops` needs \
             `explicitRecomputation`",
            "turn that on too",
        );
        rule!(
            found,
            self.create_implicit_pipelining_fwd_only_program()
                && !(implicit && self.enable_gradient_accumulation()),
            "`createImplicitPipeliningFwdOnlyProgram` needs an implicit pipeline that accumulates",
            "turn `enablePipelining` and `enableGradientAccumulation` on, and \
             `enableExplicitMainLoops` off",
        );
        if self.auto_recomputation() == RecomputationType::Pipeline
            && self.execution_phase_settings.phases() < 2
        {
            rule!(
                found,
                pipelining == Pipelining::Off,
                "`autoRecomputation` is Pipeline, but there is no pipeline",
                "turn `enablePipelining` on, or choose another policy",
            );
            rule!(
                found,
                implicit && self.explicit_recomputation(),
                "`autoRecomputation` Pipeline does not apply to an implicit pipeline with \
                 `explicitRecomputation`",
                "turn that off, or turn `useHostCopyOps` and `enableExplicitMainLoops` on",
            );
        }
        rule!(
            found,
            self.alias_zero_copy() && implicit,
            "`aliasZeroCopy` does not work with `enablePipelining` while the pipeline is implicit",
            "turn it off, or turn `useHostCopyOps` and `enableExplicitMainLoops` on",
        );
        rule!(
            found,
            self.alias_zero_copy() && !self.explicit_recomputation(),
            "`aliasZeroCopy` needs `explicitRecomputation`",
            "turn that on too",
        );
        rule!(
            found,
            self.enable_explicit_main_loops() && !self.use_host_copy_ops(),
            "`enableExplicitMainLoops` needs `useHostCopyOps`",
            "turn that on too",
        );
    }

    fn check_placement(&self, found: &mut Vec<Violation>) {
        let mode = self.placement_mode().unwrap_or(VirtualGraphMode::Off);
        let phases = self.execution_phase_settings.phases();
        rule!(
            found,
            phases > 1 && mode != VirtualGraphMode::ExecutionPhases,
            "`executionPhaseSettings.phases` is {phases}, but `virtualGraphMode` is not \
             ExecutionPhases",
            "set that mode, or leave the phases at 0",
        );
        let tiles = self.num_io_tiles();
        rule!(
            found,
            mode != VirtualGraphMode::Off && tiles > 0 && (tiles < 32 || tiles % 2 == 1),
            "`numIOTiles` is {tiles}",
            "give 0, or an even number of at least 32",
        );
        let ratios = self.virtual_graph_split_ratios();
        if mode == VirtualGraphMode::Auto && !ratios.is_empty() {
            let proper = ratios.iter().all(|&ratio| 0.0 < ratio && ratio < 1.0);
            rule!(
                found,
                !proper,
                "`virtualGraphSplitRatios` has a share that is not between 0 and 1",
                "give each device some of the work, and none all of it",
            );
            // Rounding each share to 32 bits moves their sum by less than one epsilon.
            let sum: f64 = ratios.iter().copied().map(f64::from).sum();
            let shown = sum as f32;
            rule!(
                found,
                proper && (sum - 1.0).abs() > f32::EPSILON.into(),
                "`virtualGraphSplitRatios` adds up to {shown}",
                "make it add up to 1",
            );
        }
    }

    fn check_loss_scaling(&self, found: &mut Vec<Violation>) {
        let settings = &self.automatic_loss_scaling_settings;
        if !settings.enabled() {
            return;
        }
        rule!(
            found,
            self.enable_pipelining() && !self.enable_gradient_accumulation(),
            "`automaticLossScalingSettings.enabled` with `enablePipelining` needs \
             `enableGradientAccumulation`",
            "turn that on too",
        );
        for (member, share) in [
            ("binEdgeLocation", settings.bin_edge_location()),
            ("thresholdUpperCountProportion", settings.threshold_upper_count_proportion()),
        ] {
            rule!(
                found,
                !(0.0..=1.0).contains(&share),
                "`automaticLossScalingSettings.{member}` is {share}",
                "give a share from 0 to 1",
            );
        }
        let by_name = settings.gradient_tensor_tracking_method()
            == GradientTensorTrackingMethod::GradientsOfUserSpecifiedTensors;
        let tracked = settings.to_track_tensors();
        rule!(
            found,
            tracked.is_some_and(<[_]>::is_empty),
            "`automaticLossScalingSettings.toTrackTensors` is empty",
            "name at least one tensor, or leave it unset",
        );
        rule!(
            found,
            tracked.is_some() != by_name,
            "`automaticLossScalingSettings.toTrackTensors` goes with an \
             `automaticLossScalingSettings.gradientTensorTrackingMethod` of \
             GradientsOfUserSpecifiedTensors",
            "set both, or neither",
        );
    }
}
