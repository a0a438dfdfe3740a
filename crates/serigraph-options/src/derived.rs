//! Values that follow from several options.

use crate::error::excerpt;
use crate::{RecomputationType, SessionOptions, Violation};

/// Whether, and how, a session is pipelined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pipelining {
    /// `enablePipelining` is off.
    Off,
    /// It is on, without both `useHostCopyOps` and `enableExplicitMainLoops`.
    Implicit,
    /// All three are on.
    Explicit,
}

/// What a stream between the host and a device carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StreamKind {
    /// An input. The host reorders it under `rearrangeStreamsOnHost`.
    Input,
    /// An output. The host reorders it under `rearrangeAnchorsOnHost`.
    Anchor,
    /// A weight. The host always reorders it.
    Weight,
}

impl SessionOptions {
    /// The axis that holds an input's rows, or `None` if every micro-batch gets all of it.
    pub fn row_axis(&self, input: &str) -> Option<usize> {
        self.row_axes().get(input).map_or(Some(0), |&axis| axis.try_into().ok())
    }

    /// Whether a normalisation takes its variance in one pass. That is PopART's default, but here
    /// `enableStableNorm` must be set to false for it.
    pub fn wants_one_pass_variance(&self) -> bool {
        self.enable_stable_norm.chosen() == Some(&false)
    }

    /// Whether training rounds 16-bit weights at random. Here it does unless
    /// `enableStochasticRounding` is set to false, since small updates would else be lost.
    pub fn wants_stochastic_rounding(&self) -> bool {
        self.enable_stochastic_rounding.chosen() != Some(&false)
    }

    /// Whether `dotChecks` asks for a drawing at the stage of compilation called `check`.
    pub fn draws_at(&self, check: &str) -> bool {
        let asks = |own: &String| [check, "All"].iter().any(|it| it.eq_ignore_ascii_case(own));
        self.dot_checks().iter().any(asks)
    }

    /// Whether a weight can be given a new value: any can without `constantWeights`, and else those
    /// of `updatableNamedBuffers`.
    pub fn is_replaceable(&self, weight: &str) -> bool {
        let mut named = self.updatable_named_buffers().iter();
        !self.constant_weights() || named.any(|name| name.as_str() == weight)
    }

    /// The replicas that this process runs: `replicatedGraphCount` if replication is on, else 1.
    pub fn local_replicas(&self) -> usize {
        if self.enable_replicated_graphs() { self.replicated_graph_count() } else { 1 }
    }

    /// The replicas over all processes, as PopART's `getGlobalReplicationFactor` gives them:
    /// `globalReplicationFactor` if they are distributed, else the local ones.
    pub fn effective_replication_factor(&self) -> usize {
        if self.enable_distributed_replicated_graphs() {
            self.global_replication_factor()
        } else {
            self.local_replicas()
        }
    }

    /// The micro-batches in each update, as PopART's `getAccumulationFactor` gives them. A factor
    /// above 1 without its switch is an error.
    pub fn effective_accumulation_factor(&self) -> Result<usize, Violation> {
        match self.accumulation_factor() {
            factor @ 2.. if !self.enable_gradient_accumulation() => Err(Violation::new(
                &format!(
                    "`accumulationFactor` is {factor}, but `enableGradientAccumulation` is off"
                ),
                "turn it on, or leave the factor at 1",
            )),
            factor => Ok(factor),
        }
    }

    /// Whether weight updates are scheduled late. Phases, a split batch and explicit loops or
    /// recomputation each order the updates themselves, and so overrule `delayVarUpdates`.
    pub fn should_delay_var_updates(&self) -> bool {
        self.delay_var_updates()
            && self.execution_phase_settings.phases() < 2
            && self.batch_serialization_settings.factor() < 2
            && !self.explicit_recomputation()
            && !self.enable_explicit_main_loops()
    }

    /// Whether `autoRecomputation` names any policy.
    pub fn auto_recomputation_enabled(&self) -> bool {
        self.auto_recomputation() != RecomputationType::None
    }

    /// Whether, and how, the session is pipelined.
    pub fn pipelining(&self) -> Pipelining {
        match (self.enable_pipelining(), self.has_explicit_loops()) {
            (false, _) => Pipelining::Off,
            (true, false) => Pipelining::Implicit,
            (true, true) => Pipelining::Explicit,
        }
    }

    pub(crate) fn has_explicit_loops(&self) -> bool {
        self.use_host_copy_ops() && self.enable_explicit_main_loops()
    }

    /// Sets `useHostCopyOps`, `enableExplicitMainLoops` and `explicitRecomputation` together.
    pub fn enable_explicit_ir(&mut self, enable: bool) -> &mut Self {
        self.set_use_host_copy_ops(enable)
            .set_enable_explicit_main_loops(enable)
            .set_explicit_recomputation(enable)
    }

    /// The buffers of a tensor's stream. One that the host reorders may share its memory with
    /// others, so it has one buffer, and asking for more in `bufferingDepthMap` is an error.
    pub fn buffering_depth(&self, tensor: &str, kind: StreamKind) -> Result<usize, Violation> {
        let (rearranged, or_else) = match kind {
            StreamKind::Input => {
                (self.rearrange_streams_on_host(), ", or turn `rearrangeStreamsOnHost` off")
            }
            StreamKind::Anchor => {
                (self.rearrange_anchors_on_host(), ", or turn `rearrangeAnchorsOnHost` off")
            }
            StreamKind::Weight => (true, ""),
        };
        match (self.buffering_depth_map().get(tensor), rearranged) {
            (None, false) => Ok(self.default_buffering_depth()),
            (None | Some(1), true) => Ok(1),
            (Some(&depth), false) => Ok(depth),
            (Some(depth), true) => Err(Violation::new(
                &format!(
                    "`bufferingDepthMap` gives \"{}\" {depth} buffers, but the host reorders it",
                    excerpt(tensor)
                ),
                &format!("give it 1{or_else}"),
            )),
        }
    }

    /// Applies the values of `POPART_CACHE_DIR` and `POPXL_CACHE_DIR`, which the caller reads.
    ///
    /// Either one, even empty, turns `enableEngineCaching` on and gives `cachePath`. The second
    /// wins, with a warning if they differ. As in PopART, where they are read first, an option
    /// that the user set wins over both.
    pub fn apply_cache_environment(
        &mut self,
        popart_cache_dir: Option<&str>,
        popxl_cache_dir: Option<&str>,
    ) -> &mut Self {
        if let (Some(popart), Some(popxl)) = (popart_cache_dir, popxl_cache_dir)
            && popart != popxl
        {
            tracing::warn!(
                "POPART_CACHE_DIR ({popart:?}) and POPXL_CACHE_DIR ({popxl:?}) differ; \
                 POPXL_CACHE_DIR wins, so unset one of them"
            );
        }
        if let Some(folder) = popxl_cache_dir.or(popart_cache_dir)
            && self.enable_engine_caching.chosen() != Some(&false)
        {
            self.set_enable_engine_caching(true);
            if self.cache_path.chosen().is_none() {
                self.set_cache_path(folder);
            }
        }
        self
    }
}
