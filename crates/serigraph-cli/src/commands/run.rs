//! `serigraph run`.

use std::io::{self, Write};
use std::sync::OnceLock;

use serigraph::{Cluster, DeviceType, Sink};

use super::profiling::Profiling;
use super::{Opened, timed};
use crate::args::RunArgs;
use crate::error::CliError;
use crate::files::{Destination, FileError};
use crate::progress;
use crate::ranks::Peaks;
use crate::summary::Summary;

/// What takes the outputs, once their types are known.
struct Ready {
    summaries: Vec<Summary>,
    destination: Option<Destination>,
}

struct OutputSink<'a> {
    ready: &'a OnceLock<Ready>,
    position: usize,
}

impl Sink for OutputSink<'_> {
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let Ready { summaries, destination } =
            self.ready.get().expect("a run tells its outputs' types first");
        summaries[self.position].add(offset, bytes);
        destination.iter().try_for_each(|to| to.sink(self.position).write_at(offset, bytes))
    }
}

/// A destination's refusal as itself, and not as a callback's.
fn of_destination(error: CliError) -> CliError {
    match error {
        CliError::Session(serigraph::Error::Callback { what, error }) => {
            match error.downcast::<FileError>() {
                Ok(refusal) => (*refusal).into(),
                Err(error) => serigraph::Error::Callback { what, error }.into(),
            }
        }
        other => other,
    }
}

pub(crate) fn run(args: &RunArgs, cluster: &Cluster, out: &mut impl Write) -> Result<(), CliError> {
    let opened = Opened::seeded(&args.model, args.seed, cluster)?;
    let mut profiling = Profiling::new(&args.profile, &opened.sources(), cluster)?;
    let (session, (plan, compile_ms)) = (&opened.session, opened.prepare()?);
    let (names, sources) = (session.outputs(), opened.sources());
    let path = args.output.as_deref().filter(|_| cluster.rank() == 0);
    path.map(|path| Destination::check(path, names, &sources)).transpose()?;
    // The outputs are saved even if nobody reads the report.
    let shown = writeln!(out, "{plan}");
    let (labels, ready) =
        (Vec::from_iter(names.iter().map(|name| session.labels(name.as_str()))), OnceLock::new());
    let sinks =
        Vec::from_iter((0..names.len()).map(|position| OutputSink { ready: &ready, position }));
    let mut request = session
        .request(opened.named())
        .progress(progress::bar("running"))
        .on_output_infos(|infos| {
            let outputs = Vec::from_iter(names.iter().zip(infos));
            let destination =
                path.map(|path| Destination::new(path, &outputs, &labels, &sources)).transpose()?;
            let summaries = infos
                .iter()
                .zip(&labels)
                .map(|(info, &labels)| Summary::new(info, labels))
                .collect();
            ready.get_or_init(|| Ready { summaries, destination });
            Ok(())
        });
    for (name, sink) in names.iter().zip(&sinks) {
        request = request.output_sink(name.as_str(), sink);
    }
    let (_, run_ms) = timed(|| profiling.watch(request).run()).map_err(of_destination)?;
    let Ready { summaries, destination } =
        ready.into_inner().expect("a run tells its outputs' types");
    let saved = destination.map(Destination::finish).transpose()?;
    profiling.save_trace()?;
    let peaks = Peaks::measure(cluster)?;
    shown?;
    writeln!(out, "time     {compile_ms:.1} ms to compile, {run_ms:.2} ms to run")?;
    let options = session.options();
    let budgeted = options.memory().is_some()
        && options.device_type().is_none_or(|own| own == DeviceType::Cpu);
    if budgeted {
        peaks.lines("").try_for_each(|line| writeln!(out, "{line}"))?;
    }
    for (name, summary) in session.outputs().iter().zip(summaries) {
        writeln!(out, "output   {}: {summary}", name.as_str().escape_debug())?;
    }
    for path in saved.iter().flatten() {
        writeln!(out, "saved    {}", path.display())?;
    }
    Ok(profiling.show(out)?)
}
