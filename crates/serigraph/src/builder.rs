//! Takes options to a device, its backend and its engine flags.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serigraph_compiler::Topology;
use serigraph_core::{Target, Tensor, TensorView};
use serigraph_device::{
    Backend, Context, Device, DeviceManager, DeviceRequest, Discovery, Environment,
};
use serigraph_engine_options::EngineOptions;
use serigraph_graph::{Graph, Weights};
use serigraph_onnx::Model;
use serigraph_options::{Facts, SessionOptions, TensorStorage, effect_in_training};

use crate::budget::Budget;
use crate::cache::{Cache, cache_folder};
use crate::cluster::{self, Cluster};
use crate::executable::Stock;
use crate::flow::Flow;
use crate::loaded::Loaded;
use crate::outputs::Spares;
use crate::progress::{CompileProgress, Report};
use crate::turns::Turns;
use crate::{Error, Executable, Input, Plan, Session, backend_for, device_manager, dispatch};

/// Sets up a [`Session`].
#[derive(Clone, Default)]
#[must_use]
pub struct SessionBuilder {
    options: SessionOptions,
    environment: Option<Environment>,
    backend: Option<Arc<dyn Backend>>,
    discoveries: Vec<Arc<dyn Discovery>>,
    progress: Option<Report>,
    largest: Vec<(String, usize)>,
    default_cache: Option<PathBuf>,
    cluster: Cluster,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Inference,
    Training,
}

/// What a session runs with.
pub(crate) struct Setup {
    pub(crate) options: SessionOptions,
    pub(crate) engine: EngineOptions,
    pub(crate) device: Device,
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) progress: CompileProgress,
    /// What it can use of the executable that it was loaded from.
    pub(crate) stock: Option<Stock>,
    pub(crate) cache: Option<Cache>,
    pub(crate) budget: Budget,
    pub(crate) turns: Turns,
    pub(crate) spares: Spares,
    pub(crate) cluster: Cluster,
    located_nodes: BTreeMap<Arc<str>, TensorStorage>,
}

impl Setup {
    pub(crate) fn context(&self) -> Context<'_> {
        self.context_for(&Graph::default())
    }

    /// The context in which an imported graph is planned.
    pub(crate) fn context_for(&self, graph: &Graph) -> Context<'_> {
        let mut context = Context::new(&self.device, &self.options, &self.engine);
        context.located_nodes = &self.located_nodes;
        let context =
            self.options.memory().map_or(context, |memory| context.within(memory.bytes()));
        let mut context = self.budget.fill(context, graph.nodes().len());
        let outputs = graph.outputs().iter().map(|output| (&output.name, graph.info(output.value)));
        let totals = Flow(&self.options).total_bytes(outputs);
        let beside = totals.saturating_add(cluster::reserved_bytes(&self.engine));
        context.host.reserved = context.host.reserved.saturating_add(beside);
        context.packs_ahead = true;
        context
    }
}

/// The devices that `options` ask for. `placed` is how many the model's annotations name.
fn request(options: &SessionOptions, placed: Option<usize>) -> DeviceRequest {
    let count = options.device_count().unwrap_or(Topology::default_device_count(options, placed));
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
    engine_for(options, &manager.target(&request(options, None))?, manager)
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

impl SessionBuilder {
    /// Sets the options. They are validated when the session is built.
    pub fn options(self, options: SessionOptions) -> Self {
        Self { options, ..self }
    }

    /// Takes PopART's and Paddle's variables from `environment`, not from the process's own.
    pub fn environment(self, environment: Environment) -> Self {
        Self { environment: Some(environment), ..self }
    }

    /// Runs on `backend`, not on the one that belongs to the device.
    pub fn backend(self, backend: Arc<dyn Backend>) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// Leaves it to `discovery` to find the devices of its type.
    pub fn discovery(mut self, discovery: Arc<dyn Discovery>) -> Self {
        self.discoveries.push(discovery);
        self
    }

    /// Calls `report(done, total)` during each compilation, from one thread at a time. The count
    /// rises from 0 to `compilationProgressTotal`. It must not use the session.
    pub fn compile_progress(self, report: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(report)), ..self }
    }

    /// Declares the most that the axis called `name` will be. If inputs of those sizes would not fit
    /// the memory, the session is refused when it is built. Other open axes count as 1.
    pub fn largest(mut self, name: impl Into<String>, size: usize) -> Self {
        self.largest.push((name.into(), size));
        self
    }

    /// Shares each run among the ranks of `cluster`. Each reads and computes only its own rows, and
    /// rank 0 gets all the outputs; the others get none.
    pub fn cluster(self, cluster: &Cluster) -> Self {
        Self { cluster: cluster.clone(), ..self }
    }

    /// Caches in `folder`, unless the options or the environment say otherwise.
    #[doc(hidden)]
    pub fn default_cache(self, folder: Option<PathBuf>) -> Self {
        Self { default_cache: folder, ..self }
    }

    /// Builds a session for an ONNX file or an executable; see [`Model::open`] and
    /// [`load`](Self::load).
    pub fn open(self, path: impl AsRef<Path>) -> Result<Session, Error> {
        let path = path.as_ref();
        match Executable::is_at(path) {
            true => self.load(Executable::open(path)?),
            false => self.finish(Model::open(path)?, format!("`{}`", path.display()), None),
        }
    }

    /// Builds a session for `executable`, with its options under those that are set here.
    ///
    /// Whatever does not suit the device, the options or a run's inputs is compiled again from the
    /// model that it carries, with a warning.
    pub fn load(self, executable: Executable) -> Result<Session, Error> {
        let (model, mut options) = (executable.model()?, executable.options().clone());
        options.overlay(&self.options)?;
        self.options(options).finish(model, executable.file().into(), Some(executable))
    }

    /// Builds a session for `model`.
    pub fn build(self, model: Model) -> Result<Session, Error> {
        self.finish(model, "a model".into(), None)
    }

    /// `label` names the model in the cache's listing.
    fn finish(
        mut self,
        model: Model,
        label: String,
        executable: Option<Executable>,
    ) -> Result<Session, Error> {
        self.cluster.fill(&mut self.options)?;
        let model = model.anchored(self.options.anchors().keys().cloned().collect())?;
        let largest = std::mem::take(&mut self.largest);
        let placed = serigraph_compiler::placed_devices(&self.options, || model.origins())?;
        let mut setup =
            self.set_up(model.weights(), placed, Some((&model, label)), Purpose::Inference)?;
        setup.cluster.confirm_setup(&model, &setup)?;
        setup.stock = executable.map(|executable| executable.into_stock(&setup));
        let session = Session::new(model, setup)?;
        if !largest.is_empty() {
            session.check_fit(&largest)?;
        }
        Ok(session)
    }

    /// Runs a graph once, as a session runs a model's.
    #[doc(hidden)]
    pub fn run_graph(
        self,
        graph: &Graph,
        weights: &Weights,
        inputs: &[TensorView<'_>],
    ) -> Result<(Vec<Tensor>, Plan), Error> {
        let setup = self.set_up(weights, None, None, Purpose::Inference)?;
        let loaded = Loaded::new(graph, weights, &setup, &[], &mut Default::default())?;
        let inputs: Vec<_> = inputs.iter().cloned().map(Input::from).collect();
        let outputs = dispatch::run(&loaded, (&inputs, &inputs), Default::default(), &setup)?;
        Ok((outputs.into_iter().flatten().collect(), loaded.plan))
    }

    /// It also gives the replicas that the user asked for.
    pub(crate) fn set_up_training(mut self, model: &Model) -> Result<(Setup, usize), Error> {
        let asked = Cluster::asked_replicas(&self.options);
        self.cluster.fill(&mut self.options)?;
        self.cluster = self.cluster.levelled()?;
        let placed = serigraph_compiler::placed_devices(&self.options, || model.origins())?;
        let setup =
            self.set_up(model.weights(), placed, Some((model, String::new())), Purpose::Training)?;
        setup.cluster.confirm_setup(model, &setup)?;
        Ok((setup, asked))
    }

    fn set_up(
        self,
        weights: &Weights,
        placed: Option<usize>,
        model: Option<(&Model, String)>,
        purpose: Purpose,
    ) -> Result<Setup, Error> {
        let Self { options, environment, backend, discoveries, progress, default_cache, .. } = self;
        let cluster = self.cluster;
        options.validate()?;
        let manager = device_manager(environment.unwrap_or_else(Environment::from_process));
        let manager = discoveries.into_iter().fold(manager, DeviceManager::with_discovery);
        let threads = options.threads().or(cluster.threads());
        let request = threads.into_iter().fold(request(&options, placed), DeviceRequest::threads);
        let device = manager.acquire(&request)?;
        let target = device.target();
        let engine = engine_for(&options, target, &manager)?;
        Cluster::check_flags(&options, &engine)?;
        let backend = backend.or_else(|| backend_for(target.device_type()));
        let backend = backend.ok_or(Error::NoBackend(target.device_type()))?;
        let trains = purpose == Purpose::Training;
        let effect =
            |key: &str| effect_in_training(key).filter(|_| trains).or(backend.option_effect(key));
        options.check_effects(target.device_type(), &effect)?;
        let mut facts = Facts::new().training(trains).device_count(target.device_count());
        if target.ipu_version().is_some() {
            facts = facts.tiles_per_ipu(target.tiles());
        }
        Topology::choices(&options, target.device_count())[0].fill(&options).check_facts(&facts)?;
        let located_nodes = located_nodes(&options, weights, model.as_ref().map(|m| m.0))?;
        let mut updatable = options.updatable_named_buffers().iter();
        if let Some(name) = updatable.find(|name| weights.get(name.as_str()).is_none()) {
            return Err(Error::NoSuchWeight { name: name.clone() });
        }
        let unread: Vec<_> = engine.unread_user_flags().map(|flag| flag.key()).collect();
        if !unread.is_empty() {
            tracing::warn!("these engine flags have no effect: {}", unread.join(", "));
        }
        let room = || cluster.container_room();
        let budget = Budget::new(&options, target, model.as_ref().map(|m| m.0), room);
        let cache = cache_folder(&options, manager.environment(), default_cache)
            .zip(model.filter(|_| !trains));
        let cache = cache.map(|(folder, model)| Cache::new(folder, &options, &*backend, model));
        tracing::debug!(%target, backend = backend.name(), flags = %engine.to_json(), "acquired a device");
        let progress = CompileProgress::new(progress, options.compilation_progress_total());
        Ok(Setup {
            options,
            engine,
            device,
            backend,
            progress,
            stock: None,
            cache,
            budget,
            located_nodes,
            turns: Turns::default(),
            spares: Spares::default(),
            cluster,
        })
    }
}

impl fmt::Debug for SessionBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SessionBuilder").field("options", &self.options).finish_non_exhaustive()
    }
}
