//! The `serigraph` command, for its own program and for the Python package. It is no stable library.

mod args;
mod commands;
mod error;
mod files;
mod hub;
mod inputs;
mod process;
mod progress;
mod ranks;
mod summary;

use std::ffi::OsString;
use std::io;

use clap::Parser;
use tracing::Level;

use crate::args::{Cli, Command};

/// Runs the command that `arguments` spell, after the program's name, and gives its exit status. It
/// must be all that the process does. `held_bytes` is the heap that the process already has, beyond a
/// bare program's.
pub fn main(arguments: impl IntoIterator<Item = OsString>, held_bytes: u64) -> u8 {
    let cli = Cli::parse_from(arguments);
    process::count(held_bytes);
    let cluster = &match ranks::join(&cli.command) {
        Ok(cluster) => cluster,
        Err(failure) => return ranks::finish(Err(failure.0.into()), &failure.1),
    };
    let usual = if cluster.rank() == 0 { Level::INFO } else { Level::ERROR };
    tracing_subscriber::fmt()
        .with_max_level(if cli.verbose { Level::DEBUG } else { usual })
        .with_writer(io::stderr)
        // Its complaint about a closed standard error would panic.
        .log_internal_errors(false)
        .with_target(false)
        .without_time()
        .init();
    if cli.command.model().is_some_and(|args| hub::reference(&args.model).is_some()) {
        process::count(process::HUB_BYTES);
    }
    let out = &mut ranks::reports(cluster);
    let outcome = match cli.command {
        Command::Run(args) => commands::run(&args, cluster, out),
        Command::Embed(args) => commands::embed(&args, out),
        Command::Classify(args) => commands::classify(&args, out),
        Command::Rerank(args) => commands::rerank(&args, out),
        Command::Generate(args) => commands::generate(&args, out),
        Command::Transcribe(args) => commands::transcribe(&args, out),
        Command::Serve(args) => commands::serve(&args, out),
        Command::Train(args) => commands::train(&args, cluster, out),
        Command::Evaluate(args) => commands::evaluate(&args, out),
        Command::Plan(args) => commands::plan(&args, cluster, out),
        Command::Compile(args) => commands::compile(&args, out),
        Command::Bench(args) => commands::bench(&args, cluster, out),
        Command::Inspect(args) => commands::inspect(&args, out),
        Command::Options(args) => commands::options(&args, cluster, out),
        Command::Selftest(settings) => commands::selftest(&settings, out),
        Command::Cache(args) => commands::cache(&args, out),
        Command::Devices(args) => commands::devices(&args, out),
    };
    ranks::finish(outcome, cluster)
}
