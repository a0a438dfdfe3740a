//! Opens the models of a task, within one budget.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use serigraph::options::ByteSize;
use serigraph::{Cluster, DeviceType, Executor, Session, SessionBuilder, SessionOptions};
use serigraph_io::hub::Hub;

use crate::TaskError;
use crate::folder::Folder;

/// Opens any of the tasks with other than the default options.
#[derive(Clone, Default)]
#[must_use]
pub struct Loader {
    pub(crate) options: SessionOptions,
    pub(crate) context: Option<usize>,
    pub(crate) beside: Option<u64>,
    default_cache: Option<PathBuf>,
    pub(crate) cluster: Cluster,
    /// Whose threads it shares with other tasks.
    pub(crate) neighbours: Option<Executor>,
    progress: Option<Arc<dyn Fn(u64, u64) + Send + Sync>>,
}

impl Loader {
    /// Sets the options of its sessions. Their `memory` covers all its models, its tokenizer and its cache.
    pub fn options(self, options: SessionOptions) -> Self {
        Self { options, ..self }
    }

    /// Allows a sequence or a text this many `tokens`, up to the model's own limit.
    pub fn context(self, tokens: usize) -> Self {
        Self { context: Some(tokens), ..self }
    }

    /// Shares each step of fine-tuning among the ranks of `cluster`. Only rank 0 writes files.
    pub fn cluster(self, cluster: &Cluster) -> Self {
        Self { cluster: cluster.clone(), ..self }
    }

    /// Tells `report` how many bytes of a download are there, and of how many.
    pub fn download_progress(self, report: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(report)), ..self }
    }

    /// For a program whose budget covers the `bytes` that it holds itself, and that has a `cache`.
    #[doc(hidden)]
    pub fn for_process(self, bytes: u64, cache: Option<PathBuf>) -> Self {
        Self { beside: Some(bytes), default_cache: cache, ..self }
    }

    /// For one of several tasks in a process, which has `memory` to itself and the threads of `executor`.
    #[doc(hidden)]
    pub fn among(mut self, executor: &Executor, memory: Option<u64>) -> Self {
        if self.is_on_host() {
            self.options.set_memory(memory.map(ByteSize::new));
        }
        Self { beside: None, neighbours: Some(executor.clone()), ..self }
    }

    /// Opens an `.onnx` file as it is.
    #[doc(hidden)]
    pub fn session(&self, path: &Path) -> Result<Session, TaskError> {
        let (builder, options) = self.sessions(false);
        Ok(builder.options(options).open(path)?)
    }

    pub(crate) fn folder(&self, path: &Path) -> Result<Folder, TaskError> {
        let progress = self.progress.clone();
        let report = move |done, total| progress.iter().for_each(|report| report(done, total));
        Folder::open(path, || Ok(Hub::from_env()?.progress(report)))
    }

    fn is_on_host(&self) -> bool {
        self.options.device_type().is_none_or(|device| device == DeviceType::Cpu)
    }

    /// The budget of the host's memory.
    #[doc(hidden)]
    pub fn limit(&self) -> Option<u64> {
        self.options.memory().filter(|_| self.is_on_host()).map(|memory| memory.bytes())
    }

    /// The threads that it may use.
    #[doc(hidden)]
    pub fn threads(&self) -> usize {
        let all = || thread::available_parallelism().map_or(1, usize::from);
        self.options.threads().unwrap_or_else(all)
    }

    /// A builder for each of its sessions, and the options for that.
    pub(crate) fn sessions(&self, are_several: bool) -> (SessionBuilder, SessionOptions) {
        let builder = Session::builder().default_cache(self.default_cache.clone());
        let mut options = self.options.clone();
        if !are_several && self.neighbours.is_none() {
            return (builder, options);
        }
        if self.limit().is_some() {
            options.set_memory(None);
        }
        let executor = match &self.neighbours {
            Some(executor) => executor.with_memory(self.limit()),
            None => Executor::new(self.threads(), self.limit()),
        };
        (builder.executor(&executor), options)
    }

    /// Does both at once, unless there is a budget to keep.
    pub(crate) fn both<A: Send, B>(
        &self,
        first: impl Fn() -> A + Sync,
        second: impl FnOnce() -> B,
    ) -> (A, B) {
        let is_free = self.limit().is_none() && self.options.threads() != Some(1);
        thread::scope(|scope| {
            match is_free.then(|| thread::Builder::new().spawn_scoped(scope, &first)) {
                Some(Ok(other)) => {
                    let second = second();
                    (other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), second)
                }
                _ => (first(), second()),
            }
        })
    }
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("options", &self.options).finish_non_exhaustive()
    }
}
