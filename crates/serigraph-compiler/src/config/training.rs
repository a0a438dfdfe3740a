//! The options of training, as the compiler reads them.

use serigraph_options::{
    AutodiffStitchStrategy, GradientTensorTrackingMethod, RecomputationType, ReplicaGrouping,
    ReplicatedTensorSharding, SessionOptions, TensorLocationSettings, TensorStorage,
};

use super::Location;

/// How a training step is made.
#[derive(Clone, Debug)]
pub(crate) struct TrainingConfig {
    pub(crate) accumulation_factor: usize,
    pub(crate) recomputation: Option<RecomputationType>,
    pub(crate) stitch: AutodiffStitchStrategy,
    pub(crate) decomposes_sums: bool,
    /// Whether gradients are held to the end of their program.
    pub(crate) delays_updates: bool,
    /// Under automatic loss scaling, which gradients are watched.
    pub(crate) watch: Option<GradientTensorTrackingMethod>,
    /// The share of the largest `float16` from which one counts as large.
    pub(crate) bin_edge: f32,
    pub(crate) accumulators: StateLocation,
    pub(crate) optimizer_state: StateLocation,
}

/// Where the accumulators, or the optimizer's state, are kept.
#[derive(Clone, Debug)]
pub(crate) struct StateLocation {
    pub(crate) location: Location,
    settings: TensorLocationSettings,
}

impl StateLocation {
    fn new(settings: &TensorLocationSettings, is_placed: bool) -> Self {
        let storage = settings.location().storage();
        let location = Location {
            storage: (is_placed || storage == TensorStorage::OffChip).then_some(storage),
            least_elements: settings.min_elements_for_off_chip(),
        };
        Self { location, settings: settings.clone() }
    }

    /// The groups of all the `replicas` that share a tensor with this many elements.
    pub(crate) fn shared_by(&self, elements: usize, replicas: usize) -> Option<ReplicaGrouping> {
        let location = self.settings.location_for(elements);
        let is_sharded = location.replicated_tensor_sharding() == ReplicatedTensorSharding::On;
        location.sharding_domain().grouping(replicas).filter(|group| is_sharded && group.size > 1)
    }
}

impl TrainingConfig {
    pub(super) fn new(options: &SessionOptions) -> Self {
        let scaling = options.automatic_loss_scaling_settings();
        Self {
            accumulation_factor: options.accumulation_factor(),
            recomputation: options
                .is_set("autoRecomputation")
                .then(|| options.auto_recomputation()),
            stitch: match options.is_set("autodiffSettings.stitchStrategy") {
                true => options.autodiff_settings().stitch_strategy(),
                false => AutodiffStitchStrategy::RecomputeMinimal,
            },
            decomposes_sums: options.decompose_grad_sum() || !options.is_set("decomposeGradSum"),
            delays_updates: options.is_set("delayVarUpdates") && options.should_delay_var_updates(),
            watch: scaling.enabled().then(|| scaling.gradient_tensor_tracking_method()),
            bin_edge: scaling.bin_edge_location(),
            accumulators: StateLocation::new(
                options.accumulator_tensor_location_settings(),
                options.is_set("accumulatorTensorLocationSettings.location.storage"),
            ),
            optimizer_state: StateLocation::new(
                options.optimizer_state_tensor_location_settings(),
                options.is_set("optimizerStateTensorLocationSettings.location.storage"),
            ),
        }
    }
}
