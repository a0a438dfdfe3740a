//! Takes options to a device, its backend, its engine flags and its budget.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};

use serigraph_compiler::{Compiler, Topology, placed_devices};
use serigraph_core::{DeviceType, Target};
use serigraph_device::{
    Backend, Context, Device, DeviceManager, DeviceRequest, Discovery, Environment,
};
use serigraph_engine_options::EngineOptions;
use serigraph_graph::{Weights, overhead};
use serigraph_onnx::Model;
use serigraph_options::{
    Facts, SessionOptions, SyntheticDataMode, TensorStorage, VirtualGraphMode, effect_in_training,
};

use crate::Error;
use crate::backends::{backend_for, device_manager};
use crate::budget::Budget;

/// What a user chose for a session or a trainer.
#[derive(Clone, Default)]
pub struct Settings {
    pub options: SessionOptions,
    pub environment: Option<Environment>,
    pub backend: Option<Arc<dyn Backend>>,
    pub discoveries: Vec<Arc<dyn Discovery>>,
}

/// What is to be run or trained.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    Inference(&'a Model),
    Training(&'a Model),
    /// A graph that has no model.
    Graph(&'a Weights),
}

/// The part of the host that a session may use, where it is not alone there.
#[derive(Clone, Copy, Default)]
pub struct HostLimits {
    pub threads: Option<usize>,
    /// What its container has left for it.
    pub room: Option<u64>,
    /// Those of an executor that it shares.
    pub shared: Option<SharedLimits>,
}

#[derive(Clone, Copy)]
pub struct SharedLimits {
    pub threads: usize,
    pub memory: Option<u64>,
}

/// What a session or a trainer runs with. It does not change once the first plan is made.
pub struct Config {
    pub options: SessionOptions,
    pub environment: Environment,
    pub engine: EngineOptions,
    pub device: Device,
    pub backend: Arc<dyn Backend>,
    pub budget: Budget,
    /// The options as the compiler reads them.
    pub planner: Arc<serigraph_compiler::Config>,
    segment_planner: OnceLock<Arc<serigraph_compiler::Config>>,
    /// Whether work on weights alone is done when they are packed. A trainer's change at each step.
    packs_ahead: bool,
    /// Whether it runs a decoder.
    pub(crate) is_decoder: bool,
}

impl Config {
    pub fn new(
        settings: Settings,
        subject: Subject<'_>,
        limits: HostLimits,
    ) -> Result<Self, Error> {
        let Settings { options, environment, backend, discoveries } = settings;
        let (model, weights) = match subject {
            Subject::Inference(model) | Subject::Training(model) => (Some(model), model.weights()),
            Subject::Graph(weights) => (None, weights),
        };
        let trains = matches!(subject, Subject::Training(_));
        let mut planner = serigraph_compiler::Config::new(&options);
        let placed = model.map(|model| placed_devices(&planner, || model.origins())).transpose()?;
        options.validate()?;
        let environment = environment.unwrap_or_else(Environment::from_process);
        let manager = device_manager(environment.clone());
        let manager = discoveries.into_iter().fold(manager, DeviceManager::with_discovery);
        let threads = match (options.threads(), limits.shared) {
            (own, Some(shared)) => Some(own.unwrap_or(shared.threads).min(shared.threads)),
            (own, None) => own.or(limits.threads),
        };
        let request = request(&options, &planner, placed.flatten());
        let acquired = manager.acquire(&threads.into_iter().fold(request, DeviceRequest::threads));
        let device = acquired.map_err(|error| match options.device_type() {
            Some(DeviceType::Cuda) if !cfg!(feature = "cuda") => Error::NotBuilt(DeviceType::Cuda),
            _ => error.into(),
        })?;
        let target = device.target();
        let engine = engine_for(&options, target, &manager)?;
        check_replica_flags(&options, &engine)?;
        let backend = backend.or_else(|| backend_for(target));
        let backend = backend.ok_or(Error::NoBackend(target.device_type()))?;
        let effect =
            |key: &str| effect_in_training(key).filter(|_| trains).or(backend.option_effect(key));
        options.check_effects(target.device_type(), &effect)?;
        let mut facts = Facts::new().training(trains).device_count(target.device_count());
        if target.ipu_version().is_some() {
            facts = facts.tiles_per_ipu(target.tiles());
        }
        let topology = Topology::choices(&planner, target.device_count())[0];
        topology.fill(&options, &planner).check_facts(&facts)?;
        planner.locate_nodes(located_nodes(&options, weights, model)?);
        let mut updatable = options.updatable_named_buffers().iter();
        if let Some(name) = updatable.find(|name| weights.get(name.as_str()).is_none()) {
            return Err(Error::NoSuchWeight { name: name.clone() });
        }
        let unread: Vec<_> = engine.unread_user_flags().map(|flag| flag.key()).collect();
        if !unread.is_empty() {
            tracing::warn!("these engine flags have no effect: {}", unread.join(", "));
        }
        let own = options.memory().map(|memory| memory.bytes());
        if own.is_some() && limits.shared.is_some() && target.memory_bytes().is_none() {
            return Err(Error::SharedBudget);
        }
        let asked = limits.shared.map_or(own, |shared| shared.memory);
        let budget = Budget::new(&options, target, model, asked, || limits.room);
        tracing::debug!(%target, backend = backend.name(), flags = %engine.to_json(), "acquired a device");
        let planner = planner.into();
        Ok(Self {
            options,
            environment,
            engine,
            device,
            backend,
            budget,
            planner,
            segment_planner: OnceLock::new(),
            packs_ahead: !trains,
            is_decoder: false,
        })
    }

    /// Whether its steps wait for weights that never change, and so gain from narrower ones.
    pub(crate) fn halves_weights(&self) -> bool {
        self.is_decoder
            && self.device.target().device_type() == DeviceType::Cpu
            && self.options.constant_weights()
            && self.options.updatable_named_buffers().is_empty()
    }

    /// What the backend is told.
    pub fn context(&self) -> Context<'_> {
        let context = Context::new(&self.device, &self.options, &self.engine);
        let limits = self.options.memory().map(|memory| memory.bytes()).into_iter();
        let mut context = limits.chain(self.budget.limit).fold(context, Context::within);
        context.packs_ahead = self.packs_ahead;
        context
    }

    /// The compiler for an imported graph of `nodes`, where `held` bytes of the host's budget are taken.
    pub fn compiler(&self, nodes: usize, held: u64) -> Compiler<'_> {
        let for_ranks = match self.engine.rank() {
            (_, 1) => 0,
            (_, ranks) => {
                overhead::MPI + overhead::MPI_MESSAGE as u64 + overhead::MPI_RANK * ranks as u64
            }
        };
        Compiler {
            backend: &*self.backend,
            context: self.context(),
            config: self.planner.clone(),
            host: self.budget.share(nodes, held.saturating_add(for_ranks)),
            earlier: &(),
        }
    }

    /// The same for one of a model's segments, whose plans differ too much to be counted as alike.
    pub(crate) fn segment_compiler(&self, nodes: usize, held: u64) -> Compiler<'_> {
        let mut compiler = self.compiler(nodes, held);
        compiler.config = self
            .segment_planner
            .get_or_init(|| (*self.planner).clone().for_segments().into())
            .clone();
        (compiler.host.other_plans, compiler.host.imported_nodes) = (0, nodes);
        compiler
    }

    /// Whether a model may be cut into segments. The other ways to run need all of it as one graph.
    pub fn allows_segments(&self) -> bool {
        let options = &self.options;
        options.batches_per_step() == 1
            && self.engine.rank().1 == 1
            && !options.independent_rows()
            && options.padding_mask().is_empty()
            && options.synthetic_data_mode() == SyntheticDataMode::Off
            && options.virtual_graph_mode() == VirtualGraphMode::Off
            && !options.enable_pipelining()
    }

    /// Whether its devices only plan.
    pub fn is_offline(&self) -> bool {
        self.device.target().device_type() == DeviceType::OfflineIpu
    }
}

/// The devices that `options` ask for. `placed` is how many the model's annotations name.
fn request(
    options: &SessionOptions,
    planner: &serigraph_compiler::Config,
    placed: Option<usize>,
) -> DeviceRequest {
    let count = options.device_count().unwrap_or(Topology::default_device_count(planner, placed));
    DeviceRequest::from_options(options).count(count)
}

/// The nodes whose results the overrides name. Each other override must name a weight.
fn located_nodes(
    options: &SessionOptions,
    weights: &Weights,
    model: Option<&Model>,
) -> Result<BTreeMap<Arc<str>, TensorStorage>, Error> {
    let makers =
        LazyCell::new(|| model.into_iter().flat_map(Model::makers).collect::<HashMap<_, _>>());
    let mut nodes = BTreeMap::new();
    for (name, location) in options.tensor_location_settings_override() {
        if weights.get(name.as_str()).is_none() {
            let node =
                makers.get(name.as_str()).ok_or_else(|| Error::UnknownWeight(name.clone()))?;
            nodes.insert(node.clone(), location.storage());
        }
    }
    Ok(nodes)
}

/// The engine flags for `options` and the environment. It acquires nothing.
pub fn derive_engine_options(
    options: &SessionOptions,
    manager: &DeviceManager,
) -> Result<EngineOptions, Error> {
    engine_for(
        options,
        &manager.target(&request(options, &serigraph_compiler::Config::new(options), None))?,
        manager,
    )
}

fn engine_for(
    options: &SessionOptions,
    target: &Target,
    manager: &DeviceManager,
) -> Result<EngineOptions, Error> {
    let engine = EngineOptions::derive(options, target)?;
    Ok(match manager.environment().poplar_engine_options() {
        Some(json) => engine.with_overrides(json)?,
        None => engine,
    })
}

/// The runtime takes its replicas from the engine flags, which can be set apart from the options
/// that were filled in.
fn check_replica_flags(options: &SessionOptions, engine: &EngineOptions) -> Result<(), Error> {
    let Some(given) = engine.runtime_replicas() else { return Ok(()) };
    let first = match options.enable_distributed_replicated_graphs() {
        true => options.global_replica_offset(),
        false => 0,
    };
    let (given, wanted) =
        (given.start as usize..given.end as usize, first..first + options.local_replicas());
    if given == wanted { Ok(()) } else { Err(crate::ClusterError::Flags { given, wanted }.into()) }
}
