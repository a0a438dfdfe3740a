//! What the options and the engine flags ask of a backend.

use serigraph_engine_options::{EngineOptions, SyncMethod};
use serigraph_options::{ComputePrecision, SessionOptions, StreamKind};

/// What the options and the engine flags ask of a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackendConfig {
    /// The least precision in which products of `float32` may be computed.
    pub precision: ComputePrecision,
    /// Whether convolutions may use Winograd's method.
    pub winograd: bool,
    /// Whether a softmax leaves out its maximum.
    pub unstable_softmax: bool,
    /// Whether a normalisation takes its variance in one pass.
    pub one_pass_variance: bool,
    /// Whether no choice may depend on timing or on the number of threads.
    pub deterministic: bool,
    /// Whether threads stay awake between the steps of a program.
    pub polls: bool,
    /// How many micro-batches may be on their way to or from a device while it computes another.
    pub prefetch_depth: usize,
    /// The most threads that compiling may use.
    pub compile_threads: usize,
}

impl BackendConfig {
    pub(super) fn new(options: &SessionOptions, engine: &EngineOptions) -> Self {
        let kinds = [StreamKind::Input, StreamKind::Anchor].into_iter();
        let depths = kinds.flat_map(|kind| options.buffering_depth("", kind));
        let deepest = depths.chain(options.buffering_depth_map().values().copied()).max();
        Self {
            precision: match options.paddle_settings().enable_fp16() {
                true => ComputePrecision::Float16,
                false => options.compute_precision(),
            },
            winograd: options.enable_winograd(),
            unstable_softmax: options.enable_non_stable_softmax(),
            one_pass_variance: options.wants_one_pass_variance(),
            deterministic: engine.deterministic_workers(),
            polls: engine.sync_method() == SyncMethod::Polling,
            prefetch_depth: if engine.prefetch() { deepest.unwrap_or(1) } else { 0 },
            compile_threads: engine.max_compilation_threads().unwrap_or(usize::MAX),
        }
    }
}
