//! `serigraph compile`.

use std::io::Write;

use serigraph::Cluster;
use serigraph::options::ByteSize;

use super::{Opened, timed};
use crate::args::CompileArgs;
use crate::error::CliError;

pub(crate) fn compile(args: &CompileArgs, out: &mut impl Write) -> Result<(), CliError> {
    let opened = Opened::new(&args.model, &Cluster::default().or_imagined())?;
    let (session, path) = (&opened.session, &args.output);
    let ((), export_ms) = timed(|| session.export_file(opened.named(), path))?;
    if session.options().compile_engine() {
        writeln!(out, "{}", session.prepare(opened.named())?)?;
    }
    writeln!(out, "time     {:.1} ms to compile and write", opened.open_ms + export_ms)?;
    let bytes = path.metadata().map_or(0, |file| file.len());
    Ok(writeln!(out, "saved    {}, {}", path.display(), ByteSize::new(bytes))?)
}
