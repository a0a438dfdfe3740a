//! `serigraph run`.

use std::io::Write;

use serigraph::{Cluster, DeviceType, Sink};

use super::profiling::Profiling;
use super::{Opened, timed};
use crate::args::RunArgs;
use crate::error::CliError;
use crate::files::Destination;
use crate::progress;
use crate::ranks::Peaks;
use crate::summary::Summary;

pub(crate) fn run(args: &RunArgs, cluster: &Cluster, out: &mut impl Write) -> Result<(), CliError> {
    let opened = Opened::seeded(&args.model, args.seed, cluster)?;
    let mut profiling = Profiling::new(&args.profile, &opened.sources(), cluster)?;
    let (session, (plan, compile_ms)) = (&opened.session, opened.prepare()?);
    let infos = session.output_infos(opened.named())?;
    let outputs: Vec<_> = session.outputs().iter().zip(&infos).collect();
    let open = |path| Destination::new(path, &outputs, &opened.sources());
    let destination =
        args.output.as_deref().filter(|_| cluster.rank() == 0).map(open).transpose()?;
    // The outputs are saved even if nobody reads the report.
    let shown = writeln!(out, "{plan}");
    let sink = |position| destination.as_ref().map(|to| to.sink(position) as &dyn Sink);
    let summaries: Vec<_> = infos
        .iter()
        .enumerate()
        .map(|(position, info)| Summary::new(info, sink(position)))
        .collect();
    let mut request = session.request(opened.named()).progress(progress::bar("running"));
    for (name, summary) in session.outputs().iter().zip(&summaries) {
        request = request.output_sink(name.as_str(), summary);
    }
    let (_, run_ms) = timed(|| profiling.watch(request).run())?;
    let summaries: Vec<_> = summaries.iter().map(Summary::to_string).collect();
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
