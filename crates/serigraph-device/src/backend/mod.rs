//! What a backend is: it lowers graphs to steps, packs weights, and runs programs.

mod aligned;
mod config;
mod demands;
mod error;
mod host;
mod lowered;
mod parts;
mod program;
mod spill_file;
mod timing;

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub use aligned::AlignedBytes;
pub use config::BackendConfig;
pub use demands::{Footprint, Granularity};
pub use error::BackendError;
pub use host::HostProgram;
pub use lowered::{
    Activation, Buffer, BufferId, Kernel, Lowered, Packing, Place, Step, WeightSpec,
};
pub use parts::{PackingMemory, Portion, WeightPart};
pub use program::{ALIGNMENT, Program};
use serigraph_engine_options::EngineOptions;
use serigraph_graph::passes::expand;
use serigraph_graph::{Graph, Node, Op, Primitive, SharedBytes, Weights};
use serigraph_options::{Effect, SessionOptions};
pub use timing::{Effort, StepClock};

use crate::Device;
use crate::threads::{Spawning, Team, process_id};

/// What a backend is told of the session that uses it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Context<'a> {
    /// The device that the programs will run on.
    pub device: &'a Device,
    /// The options, already validated.
    pub options: &'a SessionOptions,
    /// The flags that configure the runtime.
    pub engine: &'a EngineOptions,
    /// Which device of the group a program is for, from 0.
    pub member: usize,
    /// The most of its own memory that this member may use. Where the members share the host's,
    /// it is the most for them all, if there is a budget.
    pub memory_limit: Option<u64>,
    /// Whether work on weights alone may be done when they are packed. It may under
    /// `constantWeights`, and in a session, which packs a replaced weight again.
    pub packs_ahead: bool,
    /// What the options and the flags ask of kernels.
    pub config: BackendConfig,
}

impl<'a> Context<'a> {
    /// The context of the group's first device, with all its memory.
    pub fn new(device: &'a Device, options: &'a SessionOptions, engine: &'a EngineOptions) -> Self {
        let memory_limit = device.target().memory_bytes();
        Self {
            device,
            options,
            engine,
            member: 0,
            memory_limit,
            packs_ahead: options.constant_weights(),
            config: BackendConfig::new(options, engine),
        }
    }

    /// The same, for another device of the group.
    #[must_use]
    pub fn on_member(self, member: usize) -> Self {
        Self { member, ..self }
    }

    /// The same, with no more than `bytes` of memory.
    #[must_use]
    pub fn within(self, bytes: u64) -> Self {
        Self { memory_limit: Some(self.memory_limit.unwrap_or(bytes).min(bytes)), ..self }
    }
}

/// Chooses and runs the kernels of one kind of device.
///
/// A graph goes through [`lower`](Self::lower), gets its buffers' offsets from the compiler, and
/// comes back to [`assemble`](Self::assemble), and then to [`load`](Self::load) with the weights that [`pack`](Self::pack) wrote. All that
/// passes between those calls is plain data, so it can be checked, stored and shared.
pub trait Backend: Send + Sync {
    /// A short name, such as `cpu`.
    fn name(&self) -> &str;

    /// Changes whenever a program or a packed weight of an earlier version would be misread.
    fn version(&self) -> &str;

    /// Whether it can lower `primitive`. The [whole forms](serigraph_graph::forms) and loops are
    /// spelled out for a backend that cannot; any other primitive is then refused.
    fn supports(&self, primitive: Primitive) -> bool;

    /// Whether it is given the arithmetic of 16-bit floats as `float32`, with no rounding between
    /// one primitive and the next.
    fn widens_floats(&self) -> bool {
        false
    }

    /// Whether its own softmax, attention and normalisation obey `enableNonStableSoftmax` and
    /// `enableStableNorm`. If not, it is given the forms that they ask for spelled out.
    fn has_unstable_forms(&self) -> bool {
        false
    }

    /// Whether its programs can have [`Kernel::Send`] steps.
    fn sends_outputs(&self) -> bool {
        false
    }

    /// What the option with the dotted key `key` does here, if not what it does on the device type.
    fn option_effect(&self, _key: &str) -> Option<Effect> {
        None
    }

    /// The sizes of work that suit it.
    fn granularity(&self, _context: Context<'_>) -> Granularity {
        Granularity::default()
    }

    /// Turns a graph of supported primitives into steps, without reading any weight. The default
    /// is [`Lowered::plain`].
    fn lower(&self, graph: &Graph, _context: Context<'_>) -> Result<Lowered, BackendError> {
        Lowered::plain(graph)
    }

    /// The device memory that `program` takes. The default is [`Footprint::plain`].
    ///
    /// A program is loaded only if this is within [`Context::memory_limit`]. A backend that is
    /// given several for one device keeps them within that limit together, evicting if it must.
    fn footprint(&self, program: &Program, _context: Context<'_>) -> Footprint {
        Footprint::plain(program)
    }

    /// What profiles and estimates are told of one of `program`'s steps.
    fn effort(&self, _program: &Program, step: &Step) -> Effort {
        Effort::plain(step)
    }

    /// Measures the seconds of the unit in which an [`Effort`] is counted, if it has one.
    fn calibrate(&self) -> Option<f64> {
        None
    }

    /// Compiles the steps to machine code, which is kept as [`Program::code`]. The planner may
    /// lower a graph many times, but calls this only for the programs that it keeps.
    fn assemble(&self, _program: &Program, _context: Context<'_>) -> Result<Vec<u8>, BackendError> {
        Ok(Vec::new())
    }

    /// Writes the weight that `spec` describes into `packed`, which is zeroed, aligned and of the
    /// size that `spec` gives. The default is [`WeightSpec::write_dense`].
    fn pack(
        &self,
        spec: &WeightSpec,
        weights: &Weights,
        packed: &mut [u8],
    ) -> Result<(), BackendError> {
        spec.write_dense(weights, packed)
    }

    /// The parts in which a large weight can be packed, in order. With none it is packed whole.
    fn weight_parts(&self, spec: &WeightSpec) -> Vec<WeightPart> {
        WeightPart::of_dense(spec)
    }

    /// Makes a program ready to run. `weights` holds the bytes of each of its weight specs, which
    /// other programs may share.
    fn load(
        &self,
        program: Arc<Program>,
        weights: Vec<SharedBytes>,
        context: Context<'_>,
    ) -> Result<Box<dyn LoadedProgram>, BackendError>;
}

/// A program on its device. Several workers may run it at once.
pub trait LoadedProgram: Send + Sync {
    /// Reads `inputs` and overwrites `outputs`. Both are dense, in the graph's order, and aligned
    /// to their element sizes.
    fn run(
        &self,
        worker: &mut Worker,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
    ) -> Result<(), BackendError>;

    /// As [`run`](Self::run), calling `send` at each [`Kernel::Send`]. What is sent is not written
    /// to `outputs`.
    fn run_sending(
        &self,
        worker: &mut Worker,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        _send: Sender<'_>,
    ) -> Result<(), BackendError> {
        self.run(worker, inputs, outputs)
    }
}

/// Takes the positions of some outputs, and their bytes.
pub type Sender<'a> = &'a mut dyn FnMut(&[usize], &[&[u8]]) -> Result<(), BackendError>;

/// Runs one program at a time, and keeps what the backend reuses between them: its arena, and
/// its threads or streams.
#[derive(Default)]
pub struct Worker {
    threads: usize,
    cancel: Option<Arc<AtomicBool>>,
    clock: StepClock,
    team: Option<Box<dyn Team>>,
    state: Option<Box<dyn Any + Send>>,
    /// The process that made the state and the team.
    process: u32,
}

impl Worker {
    /// A worker of one thread that holds nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many host threads a run may use, the caller's included.
    pub fn threads(&self) -> usize {
        self.threads.max(1)
    }

    /// Sets how many host threads the next runs may use.
    pub fn set_threads(&mut self, threads: usize) {
        self.threads = threads;
    }

    /// Sets the flag that asks the next runs to stop.
    pub fn set_cancel(&mut self, flag: Option<Arc<AtomicBool>>) {
        self.cancel = flag;
    }

    /// A check that fails once the run is asked to stop, for a backend to make between steps.
    pub fn cancel_check(&self) -> impl Fn() -> Result<(), BackendError> + use<> {
        let flag = self.cancel.clone();
        move || match &flag {
            Some(flag) if flag.load(Ordering::Relaxed) => Err(BackendError::Cancelled),
            _ => Ok(()),
        }
    }

    /// The clock that the next runs tell of their steps. It is off but during a profile.
    pub fn clock(&mut self) -> &mut StepClock {
        &mut self.clock
    }

    /// Gives it the `team` that its runs share their work with, unless it has one.
    pub fn ensure_team(&mut self, team: impl FnOnce() -> Box<dyn Team>) {
        self.abandon_inherited_state();
        self.team.get_or_insert_with(team);
    }

    /// The backend's own state, which starts as `T`'s default.
    pub fn state<T: Any + Send + Default>(&mut self) -> &mut T {
        self.state_and_team().0
    }

    /// That state, and the team. Unless it was given one, that starts threads for each job.
    pub fn state_and_team<T: Any + Send + Default>(&mut self) -> (&mut T, &mut dyn Team) {
        self.abandon_inherited_state();
        self.state.take_if(|state| !state.is::<T>());
        let state = self.state.get_or_insert_with(|| Box::new(T::default()));
        let state = state.downcast_mut().expect("a state of any other type was just dropped");
        (state, &mut **self.team.get_or_insert_with(|| Box::new(Spawning)))
    }

    /// A forked child has none of its parent's threads, and shares its temporary files, so it can
    /// neither use nor drop the state that it inherited.
    fn abandon_inherited_state(&mut self) {
        let process = process_id();
        if std::mem::replace(&mut self.process, process) != process {
            std::mem::forget((self.state.take(), self.team.take()));
        }
    }
}

impl std::fmt::Debug for Worker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Worker").field("threads", &self.threads()).finish_non_exhaustive()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.abandon_inherited_state();
    }
}

/// Spells out what `backend` lacks in `graph`, and lowers it.
pub fn lower_for(
    backend: &dyn Backend,
    graph: &Graph,
    context: Context<'_>,
) -> Result<Lowered, BackendError> {
    let lacks = |node: &&Node| {
        let is_data =
            matches!(node.op(), Op::Input { .. } | Op::Parameter { .. } | Op::Constant(_));
        !is_data && !backend.supports(node.op().primitive())
    };
    let is_whole = |node: &Node| !lacks(&node) && !matches!(node.op(), Op::Loop { .. });
    if graph.is_simplified() && graph.nodes().iter().all(is_whole) {
        return backend.lower(graph, context);
    }
    let graph = expand(graph, &|primitive| backend.supports(primitive))?.simplified()?;
    if let Some(node) = graph.nodes().iter().find(lacks) {
        return Err(BackendError::Unsupported {
            backend: backend.name().into(),
            node: node.origin().name.to_string(),
            what: node.op().label(),
        });
    }
    backend.lower(&graph, context)
}
