//! What every phase of compiling is given.

use std::sync::Arc;

use serigraph_device::{Backend, Context, Granularity, Program};
use serigraph_graph::Graph;

use crate::config::Config;

/// Compiles for one backend on one group of devices.
#[derive(Clone)]
pub struct Compiler<'a> {
    /// Lowers and assembles.
    pub backend: &'a dyn Backend,
    /// What the backend is told.
    pub context: Context<'a>,
    /// What the options ask of a plan.
    pub config: Arc<Config>,
    /// What else holds the host's memory.
    pub host: HostShare,
    /// What need not be compiled again.
    pub earlier: &'a dyn Earlier,
}

impl<'a> Compiler<'a> {
    /// A compiler for the options of `context`, which has the host to itself and remembers nothing.
    pub fn new(backend: &'a dyn Backend, context: Context<'a>) -> Self {
        let config = Config::new(context.options).into();
        Self { backend, context, config, host: HostShare::default(), earlier: &() }
    }

    /// Whether the devices have no memory of their own. They are then planned as one.
    pub(crate) fn shares_memory(&self) -> bool {
        self.context.device.target().memory_bytes().is_none()
    }

    /// Which of a replica's memories `device` uses.
    pub(crate) fn memory_of(&self, device: usize) -> usize {
        if self.shares_memory() { 0 } else { device }
    }

    /// The size of each memory.
    pub(crate) fn limit(&self) -> u64 {
        self.context.memory_limit.unwrap_or(u64::MAX)
    }

    pub(crate) fn granularity(&self) -> Granularity {
        self.backend.granularity(self.context)
    }
}

/// What was compiled before, with the same backend and context. `()` knows of nothing.
pub trait Earlier {
    /// The programs of a graph that equals `graph`. One that the search arrives at again is shared.
    fn programs(&self, _graph: &Graph) -> Vec<&Arc<Program>> {
        Vec::new()
    }

    /// The machine code for a program that is to be kept, and is none of those.
    fn code(&self, _program: &Program) -> Option<Vec<u8>> {
        None
    }

    /// Waits until the search may take all of the host's budget, and not only what earlier ones took.
    /// If it may not, its outcome will be thrown away.
    fn make_room(&self) -> bool {
        true
    }
}

impl Earlier for () {}

/// How a session uses the host's memory, where its devices have none of their own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HostShare {
    /// What is held whatever the plan.
    pub reserved: u64,
    /// What is held beside that while the model is read.
    pub reading: u64,
    /// The nodes of the model or of its imported graph, whichever has more.
    pub imported_nodes: usize,
    /// The other plans that the session may keep beside this one.
    pub other_plans: usize,
    /// Set where weights stay in files, and are packed in parts. Each that is resident is then
    /// mapped apart, and takes whole pages of this size.
    pub page: Option<u64>,
}

impl HostShare {
    /// The most that a resident weight of this size takes.
    pub fn resident(self, bytes: usize) -> u64 {
        let pages = |page| (bytes as u64).div_ceil(page).saturating_add(1).saturating_mul(page);
        self.page.map_or(bytes as u64, pages)
    }
}
