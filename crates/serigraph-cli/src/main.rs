//! The `serigraph` command.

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

use std::io;
use std::process::ExitCode;

use clap::Parser;
use tracing::Level;

use crate::args::{Cli, Command};

fn main() -> ExitCode {
    let cli = Cli::parse();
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
        process::count_hub();
    }
    let out = &mut ranks::reports(cluster);
    let outcome = match cli.command {
        Command::Run(args) => commands::run(&args, cluster, out),
        Command::Train(args) => commands::train(&args, cluster, out),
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
