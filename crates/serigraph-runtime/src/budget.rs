//! How much of the host's memory a session may hold, and what it holds whatever the plan.

use std::ops::RangeInclusive;
use std::panic::resume_unwind;
use std::thread;

use serigraph_compiler::HostShare;
use serigraph_core::Target;
use serigraph_graph::overhead;
use serigraph_onnx::Model;
use serigraph_onnx::internal::{LARGE_PAGE, ParseMemory};
use serigraph_options::{SessionOptions, TensorStorage, VirtualGraphMode};

/// A budget always has room for the plans of this many sets of shapes, if they are of one size.
pub(crate) const RESERVED_PLANS: usize = 8;

/// A session remembers about this many of its largest plan, within these bytes.
const USUAL_PLANS: u64 = 256;
const REMEMBERED_BYTES: RangeInclusive<u64> = 2 << 20..=32 << 20;

/// What a session may spend on plans, of which the largest takes `largest` bytes.
pub(crate) fn remembered_bytes(largest: u64) -> u64 {
    largest.saturating_mul(USUAL_PLANS).clamp(*REMEMBERED_BYTES.start(), *REMEMBERED_BYTES.end())
}

/// In a container, a model that takes less than this part of the memory simply stays in it,
/// unless the plans that it keeps room for would take as much.
const SMALL_PART: u64 = 8;

pub struct Budget {
    /// For all the devices together, if they have no memory of their own.
    pub limit: Option<u64>,
    in_files: bool,
    /// The nodes of the parsed model.
    pub nodes: usize,
    /// What it holds.
    held: u64,
    /// The size of its files.
    size: u64,
    /// What parsing held beside that.
    reading: u64,
    /// What the rest of the process holds, if that counts.
    pub beside: Option<u64>,
    /// What the session's owner holds within the budget, such as a decoder's cache.
    pub lent: u64,
    /// The plans that are remembered, where that is not for the budget to say.
    pub plans: Option<usize>,
}

fn puts_weights_off_chip(options: &SessionOptions) -> bool {
    let overrides = options.tensor_location_settings_override().values();
    let mut locations = overrides.chain([options.weight_tensor_location_settings().location()]);
    locations.any(|location| location.storage() == TensorStorage::OffChip)
        || options.virtual_graph_mode() == VirtualGraphMode::ExecutionPhases
}

impl Budget {
    /// `asked` is the budget that the user gave. `container` is the memory that is free for the process, if it runs in one that has a limit.
    pub fn new(
        options: &SessionOptions,
        target: &Target,
        model: Option<&Model>,
        asked: Option<u64>,
        container: impl FnOnce() -> Option<u64>,
    ) -> Self {
        let ParseMemory { nodes, held, passing, .. } =
            model.map(Model::parse_memory).unwrap_or_default();
        let weights = model.map_or(0, |model| model.weights().iter().count());
        let held = weights as u64 * overhead::PARSED_WEIGHT + held as u64;
        let files = model.into_iter().flat_map(|model| model.source().files());
        let size: u64 = files.map(|file| file.len() as u64).sum();
        // Parsing may hold the pages on both sides of a boundary.
        let reading = size.min(2 * LARGE_PAGE as u64) + passing as u64;
        if target.memory_bytes().is_some() {
            return Self {
                limit: None,
                in_files: false,
                nodes,
                held,
                size,
                reading,
                beside: None,
                lent: 0,
                plans: None,
            };
        }
        let limit = asked.or_else(container);
        // In memory, old values would stay beside new ones, and go uncounted.
        let varies = !options.constant_weights() || !options.updatable_named_buffers().is_empty();
        let plans = (nodes * RESERVED_PLANS) as u64 * overhead::PLAN_PER_MODEL_NODE;
        let in_files = asked.is_some()
            || limit.is_some_and(|limit| size.max(plans) > limit / SMALL_PART || varies)
            || puts_weights_off_chip(options);
        Self { limit, in_files, nodes, held, size, reading, beside: None, lent: 0, plans: None }
    }

    /// Whether packed weights are in files, so that they can leave memory.
    pub fn keeps_weights_in_files(&self) -> bool {
        self.in_files
    }

    /// Gives back the heap that compiling took, where the planner counts on that.
    pub fn tidy(&self) {
        if self.in_files {
            crate::host::trim_heap();
        }
    }

    /// Does `work`, which compiles. An allocator keeps a heap for each thread, so where memory is
    /// tight it is done on one that ends and hands its heap on, and not on each caller's.
    /// The caller [tidies](Self::tidy) afterwards.
    pub fn compile<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let mut work = Some(work);
        let log = tracing::dispatcher::get_default(Clone::clone);
        let mut run = || tracing::dispatcher::with_default(&log, || work.take().map(|work| work()));
        // A process that counts what it holds beside the session has one caller.
        let elsewhere = (self.is_tight() && self.beside.is_none()).then(|| {
            thread::scope(|scope| {
                let thread = thread::Builder::new().spawn_scoped(scope, &mut run).ok()?;
                thread.join().unwrap_or_else(|panic| resume_unwind(panic))
            })
        });
        elsewhere.flatten().or_else(run).expect("one of the two did the work")
    }

    /// Whether compiling must have the memory to itself.
    pub fn is_tight(&self) -> bool {
        self.in_files && self.limit.is_some()
    }

    /// The plans that room is kept for beside the one that runs. A process that counts what it
    /// holds beside the session runs one set of shapes.
    pub(crate) fn other_plans(&self) -> usize {
        self.plans.unwrap_or(if self.beside.is_some() { 1 } else { RESERVED_PLANS }) - 1
    }

    /// The room that is kept beside one segment for the plans of the others.
    pub(crate) fn segment_plans(&self) -> u64 {
        overhead::SEGMENT_PLANS + self.nodes as u64 * overhead::SEGMENT_PLANS_PER_NODE
    }

    /// That, and their weights if those cannot leave memory.
    pub(crate) fn beside_a_segment(&self) -> u64 {
        let weights = if self.in_files { 0 } else { self.size };
        self.limit.map_or(0, |_| self.segment_plans() + weights)
    }

    /// What is held whatever the plan.
    pub fn reserved(&self) -> u64 {
        self.held.saturating_add(self.beside.unwrap_or(0)).saturating_add(self.lent)
    }

    /// What the planner must know of it for an imported graph of `nodes`, where `more` is held too.
    pub fn share(&self, nodes: usize, more: u64) -> HostShare {
        HostShare {
            reserved: self.reserved().saturating_add(more),
            reading: self.reading,
            imported_nodes: nodes.max(self.nodes),
            other_plans: if self.limit.is_some() { self.other_plans() } else { 0 },
            page: self.in_files.then(crate::host::page_bytes),
        }
    }
}

#[cfg(test)]
mod tests {
    use serigraph_core::{DType, Tensor};
    use serigraph_device::{DeviceRequest, Environment};
    use serigraph_onnx::writer::ModelWriter;

    use super::*;

    #[test]
    fn a_container_limits_the_cpu_where_no_budget_does() {
        let weight = Tensor::new([1000], vec![0.0f32; 1000]).unwrap();
        let writer = ModelWriter::new(18).input("x", DType::F32, &["1000"]).weight("w", &weight);
        let model = Model::from_bytes(writer.nodes("y = Add x w").finish(&["y"])).unwrap();
        let budget = |options: &str, container| {
            let options = SessionOptions::from_toml(options).unwrap();
            let manager = crate::backends::device_manager(Environment::default());
            let target = manager.target(&DeviceRequest::from_options(&options)).unwrap();
            let budget = Budget::new(
                &options,
                &target,
                Some(&model),
                options.memory().map(|it| it.bytes()),
                || container,
            );
            (budget.limit, budget.keeps_weights_in_files())
        };
        assert_eq!(budget("", None), (None, false));
        assert_eq!(budget("", Some(1_000_000)), (Some(1_000_000), false));
        assert_eq!(budget("", Some(20_000)), (Some(20_000), true));
        assert_eq!(budget("", Some(200_000)), (Some(200_000), true));
        for varying in ["constantWeights = false", "updatableNamedBuffers = ['w']"] {
            assert_eq!(budget(varying, None), (None, false));
            assert_eq!(budget(varying, Some(1_000_000)), (Some(1_000_000), true));
        }
        assert_eq!(budget("memory = 5000", Some(20_000)), (Some(5000), true));
        assert_eq!(budget("deviceType = 'ipu-model'", Some(20_000)), (None, false));
    }
}
