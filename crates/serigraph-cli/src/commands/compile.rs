//! `serigraph compile`.

use std::collections::BTreeSet;
use std::io::Write;

use serigraph::Dim;
use serigraph::options::ByteSize;
use serigraph_cluster::Ranks;

use super::{Opened, timed};
use crate::args::CompileArgs;
use crate::error::CliError;

pub(crate) fn compile(args: &CompileArgs, out: &mut impl Write) -> Result<(), CliError> {
    let mut opened = Opened::new(&args.model, &Ranks::default().or_imagined())?;
    opened.session.declare_bounds(args.bounds.largest.clone())?;
    let (session, path) = (&opened.session, &args.output);
    if args.model.inputs.is_empty() && session.options().compile_engine() {
        check_sizes(&opened)?;
    }
    let ((), export_ms) = timed(|| session.export_file(opened.named(), path))?;
    if session.options().compile_engine() {
        // Preparing stops at a size from data, and exporting goes on with what it assumes.
        match session.prepare(opened.named())? {
            plan if plan.segments.is_none() => writeln!(out, "{plan}")?,
            _ => writeln!(out, "{}", session.explain(opened.named())?.plan())?,
        }
    }
    writeln!(out, "time     {:.1} ms to compile and write", opened.open_ms + export_ms)?;
    let bytes = path.metadata().map_or(0, |file| file.len());
    Ok(writeln!(out, "saved    {}, {}", path.display(), ByteSize::new(bytes))?)
}

/// Refuses to make up the size of an axis, since the programs would suit no real input.
fn check_sizes(opened: &Opened) -> Result<(), CliError> {
    let mut open = BTreeSet::new();
    for input in opened.session.inputs() {
        for dim in input.dims().unwrap_or_default() {
            match dim {
                Dim::Fixed(_) => {}
                Dim::Named(name) if opened.dims.iter().any(|(given, _)| given == name) => {}
                Dim::Named(name) => drop(open.insert(name.clone())),
                _ => return Err(CliError::UnnamedAxis(input.name().clone())),
            }
        }
    }
    if open.is_empty() { Ok(()) } else { Err(CliError::OpenAxes(open)) }
}
