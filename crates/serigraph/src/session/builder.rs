//! Sets up a session.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serigraph_cluster::{Cluster, Ranks};
use serigraph_core::{Tensor, TensorView};
use serigraph_device::{Backend, Discovery, Environment};
use serigraph_graph::{Graph, Weights};
use serigraph_onnx::Model;
use serigraph_options::SessionOptions;
use serigraph_runtime::config::{Settings, Subject};
use serigraph_runtime::plans::Compilations;
use serigraph_runtime::progress::ProgressCallback;
use serigraph_runtime::run::{Run, RunInputs};
use serigraph_runtime::store::{Origin, Stores};
use serigraph_runtime::{Error, Executable, Executor, Input, Plan, executor, flow};

use super::Session;

/// Sets up a [`Session`].
#[derive(Clone, Default)]
#[must_use]
pub struct SessionBuilder {
    settings: Settings,
    executor: Option<Executor>,
    progress: Option<ProgressCallback>,
    largest: Vec<(String, usize)>,
    default_cache: Option<PathBuf>,
    cluster: Cluster,
}

impl SessionBuilder {
    /// Sets the options. They are validated when the session is built.
    pub fn options(mut self, options: SessionOptions) -> Self {
        self.settings.options = options;
        self
    }

    /// Takes PopART's and Paddle's variables from `environment`, not from the process's own.
    pub fn environment(mut self, environment: Environment) -> Self {
        self.settings.environment = Some(environment);
        self
    }

    /// Runs on `backend`, not on the one that belongs to the device.
    pub fn backend(mut self, backend: Arc<dyn Backend>) -> Self {
        self.settings.backend = Some(backend);
        self
    }

    /// Leaves it to `discovery` to find the devices of its type.
    pub fn discovery(mut self, discovery: Arc<dyn Discovery>) -> Self {
        self.settings.discoveries.push(discovery);
        self
    }

    /// Calls `report(done, total)` during each compilation, which then come one at a time. The count
    /// rises from 0 to `compilationProgressTotal`. It must not use the session.
    pub fn compile_progress(self, report: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(report)), ..self }
    }

    /// Declares the most that the axis called `name` will be. If inputs of those sizes would not fit
    /// the memory, the session is refused when it is built. Other open axes count as 1.
    ///
    /// For a size that comes from data, `name` is that of its node or its operator, as a plan lists them.
    pub fn largest(mut self, name: impl Into<String>, size: usize) -> Self {
        self.largest.push((name.into(), size));
        self
    }

    /// Takes its threads and its memory from `executor`, which others may share. The option `threads`
    /// can then only ask for fewer, and `memory` must be unset.
    pub fn executor(self, executor: &Executor) -> Self {
        Self { executor: Some(executor.clone()), ..self }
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
            false => {
                self.finish(Model::open(path)?, Origin::Model(format!("`{}`", path.display())))
            }
        }
    }

    /// Builds a session for `executable`, with its options under those that are set here.
    ///
    /// Whatever does not suit the device, the options or a run's inputs is compiled again from the
    /// model that it carries, with a warning.
    pub fn load(self, executable: Executable) -> Result<Session, Error> {
        let (model, mut options) = (executable.model()?, executable.options().clone());
        options.overlay(&self.settings.options)?;
        self.options(options).finish(model, Origin::Executable(executable.into()))
    }

    /// Builds a session for `model`.
    pub fn build(self, model: Model) -> Result<Session, Error> {
        self.finish(model, Origin::Model("a model".into()))
    }

    fn finish(self, model: Model, origin: Origin) -> Result<Session, Error> {
        let (mut settings, ranks) = (self.settings, Ranks::of(&self.cluster).clone());
        ranks.fill(&mut settings.options)?;
        let model = model.anchored(settings.options.anchors().keys().cloned().collect())?;
        flow::forget_pruned(&model, &mut settings.options)?;
        let (config, executor) =
            executor::join(settings, Subject::Inference(&model), ranks.limits(), self.executor)?;
        ranks.confirm_config(&model, &config)?;
        let stores = Stores::new(&model, origin, self.default_cache, &config);
        let compilations = Compilations::new(stores, self.progress, &config, &executor);
        let mut session = Session::new(model, config, executor, compilations, ranks)?;
        if !self.largest.is_empty() {
            session.check_fit(self.largest)?;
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
        let limits = Ranks::of(&self.cluster).limits();
        let (config, executor) =
            executor::join(self.settings, Subject::Graph(weights), limits, self.executor)?;
        let (compilations, spares) =
            (Compilations::new(Stores::default(), None, &config, &executor), Default::default());
        let run = Run::new(
            compilations.start_graph(graph, weights, &config, &executor)?,
            &config,
            &executor,
            &spares,
        );
        let whole = &Vec::from_iter(inputs.iter().cloned().map(Input::from));
        let outputs = run.execute(RunInputs { whole, of_batch: whole }, Default::default())?;
        Ok((outputs.into_iter().flatten().collect(), run.compiled.plan.clone()))
    }
}

impl fmt::Debug for SessionBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SessionBuilder")
            .field("options", &self.settings.options)
            .finish_non_exhaustive()
    }
}
