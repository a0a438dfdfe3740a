//! One module for each command. Reports go to standard output, and logs to standard error.

mod bench;
mod cache;
mod compile;
mod devices;
mod evaluate;
mod exported;
mod generate;
mod inspect;
mod options;
mod plan;
mod profiling;
mod run;
mod selftest;
mod serve;
mod texts;
mod train;
mod transcribe;

use std::path::PathBuf;
use std::time::Instant;

use serigraph::{Cluster, Dim, Executable, Input, Plan, Session, SessionOptions};
use serigraph_tasks::Loader;

pub(crate) use self::bench::bench;
pub(crate) use self::cache::cache;
pub(crate) use self::compile::compile;
pub(crate) use self::devices::devices;
pub(crate) use self::evaluate::evaluate;
pub(crate) use self::generate::generate;
pub(crate) use self::inspect::inspect;
pub(crate) use self::options::options;
pub(crate) use self::plan::plan;
pub(crate) use self::run::run;
pub(crate) use self::selftest::selftest;
pub(crate) use self::serve::serve;
pub(crate) use self::texts::{classify, embed, rerank};
pub(crate) use self::train::train;
pub(crate) use self::transcribe::transcribe;
use crate::args::{ModelArgs, Settings, TaskArgs, user_cache};
use crate::error::CliError;
use crate::inputs::Supplied;
use crate::{hub, inputs, process, progress};

/// A model, and the inputs that the command line gives it.
struct Opened {
    session: Session,
    inputs: Vec<Supplied>,
    model: PathBuf,
    /// The sizes of named axes that the command line or an executable gave.
    dims: Vec<(String, usize)>,
    options_file: Option<PathBuf>,
    /// The time taken to open the model.
    open_ms: f64,
}

fn timed<T>(work: impl FnOnce() -> Result<T, serigraph::Error>) -> Result<(T, f64), CliError> {
    let start = Instant::now();
    Ok((work()?, start.elapsed().as_secs_f64() * 1e3))
}

/// What opens the folder of a task, within the process's budget.
fn loader(args: &TaskArgs) -> Result<Loader, CliError> {
    loader_of(std::slice::from_ref(&args.folder), &args.settings)
}

fn loader_of(folders: &[PathBuf], settings: &Settings) -> Result<Loader, CliError> {
    process::count(process::TASK_BYTES);
    if folders.iter().any(|folder| hub::reference(folder).is_some()) {
        process::count(process::HUB_BYTES);
    }
    let (loader, bar) =
        (Loader::default().options(settings.resolve()?), progress::bar("downloading"));
    let loader = loader.download_progress(move |done, total| bar(done as usize, total as usize));
    Ok(loader.for_process(process::baseline_bytes(), user_cache()))
}

impl Opened {
    fn new(args: &ModelArgs, cluster: &Cluster) -> Result<Self, CliError> {
        Self::seeded(args, None, cluster)
    }

    fn seeded(args: &ModelArgs, seed: Option<u64>, cluster: &Cluster) -> Result<Self, CliError> {
        let builder =
            Session::builder().cluster(cluster).compile_progress(progress::bar("compiling"));
        let (builder, baseline) = (builder.default_cache(user_cache()), process::baseline_bytes());
        let mut options = args.settings.resolve()?;
        let seeded = |options: &mut SessionOptions| {
            seed.into_iter()
                .for_each(|seed| _ = options.paddle_settings_mut().set_random_seed(seed));
        };
        seeded(&mut options);
        let (model, mut args) = (hub::resolve(&args.model)?, args.clone());
        let (mut session, open_ms) = timed(|| {
            if !Executable::is_at(&model) {
                return builder.options(options).open(&model);
            }
            // The settings go straight onto its own options, so that they can also unset one.
            let mut executable = Executable::open(&model)?;
            args.settings.apply(executable.options_mut())?;
            seeded(executable.options_mut());
            let compiled = executable.inputs().to_vec();
            let session = builder.load(executable)?;
            let axes = session.inputs().iter().zip(&compiled);
            let axes = axes.flat_map(|(spec, (_, info))| {
                spec.dims().unwrap_or_default().iter().zip(info.shape())
            });
            for (dim, &size) in axes {
                if let Dim::Named(name) = dim {
                    args.dims.insert(0, (name.clone(), size));
                }
            }
            Ok(session)
        })?;
        let inputs = inputs::gather(&args, &session)?;
        // A rank reads only its own rows, and checks those as it goes.
        if cluster.ranks() == 1 {
            inputs.iter().try_for_each(Supplied::check_conversion)?;
        }
        let held = inputs.iter().map(Supplied::held_bytes).fold(0, u64::saturating_add);
        tracing::debug!(bytes = held, "inputs held in memory");
        session.count_beside(baseline.saturating_add(held));
        let (dims, options_file) = (args.dims, args.settings.options);
        Ok(Self { session, inputs, model, dims, options_file, open_ms })
    }

    /// The files that no output may replace: the inputs, the options, the model and its external data.
    fn sources(&self) -> Vec<PathBuf> {
        let data = self.session.data_files().map(|file| self.model.with_file_name(file));
        let inputs = self.inputs.iter().filter_map(Supplied::path).map(PathBuf::from);
        data.chain([self.model.clone()]).chain(inputs).chain(self.options_file.clone()).collect()
    }

    fn named(&self) -> impl Iterator<Item = (&String, Input<'_>)> {
        self.inputs.iter().map(|supplied| (&supplied.name, supplied.input()))
    }

    /// The plan, and the milliseconds taken to open the model, compile it and pack its weights.
    fn prepare(&self) -> Result<(Plan, f64), CliError> {
        let (plan, prepare_ms) = timed(|| self.session.prepare(self.named()))?;
        Ok((plan, self.open_ms + prepare_ms))
    }
}
