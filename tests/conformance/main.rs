//! Runs the cases that `generate.py` wrote into a folder.
//!
//! It fails on a wrong answer, and unless the refused cases are exactly those of `refused.txt`.

mod case;
mod mutate;

use std::collections::BTreeSet;
use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use clap::Parser;
use prost::Message;
use serigraph::cuda::Simulator;
use serigraph::device::ReferenceBackend;
use serigraph::onnx::proto::ModelProto;
use serigraph::{Session, SessionBuilder, SessionOptions};

use crate::case::Case;

#[derive(Parser)]
#[command(about = "Runs ONNX's node cases, and our variants of them")]
struct Arguments {
    /// The folder that `generate.py` wrote.
    folder: PathBuf,
    /// The type of device to run on.
    #[arg(long, default_value = "cpu")]
    device: String,
    /// Runs the reference backend, not the device's own.
    #[arg(long)]
    reference: bool,
    /// Runs the CUDA backend's simulator, which needs a C++ compiler.
    #[arg(long, conflicts_with_all = ["reference", "device"])]
    simulator: bool,
    /// Sets a session option.
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Runs only the cases whose names contain this.
    #[arg(long, default_value = "")]
    only: String,
    /// How many damaged copies of each case to import as well.
    #[arg(long, default_value_t = 0)]
    mutants: u64,
    /// Prints every case's verdict.
    #[arg(long)]
    verbose: bool,
}

enum Verdict {
    Passed,
    /// By the importer, whose errors name the operator, node or tensor.
    Refused(String),
    Failed(String),
}

fn run(case: &Case, folder: &Path, builder: &SessionBuilder) -> Result<Verdict, Box<dyn Error>> {
    let [inputs, want] = case.tensors(folder)?;
    let outputs = builder.clone().open(case.model(folder)).and_then(|session| {
        session.run(session.inputs().iter().map(|spec| spec.name()).zip(&inputs))
    });
    Ok(match outputs {
        Ok(outputs) => {
            let got: Vec<_> = outputs.iter().map(|(_, tensor)| tensor).collect();
            case.judge(&inputs, &got, &want).map_or_else(Verdict::Failed, |()| Verdict::Passed)
        }
        Err(serigraph::Error::Model(error)) => Verdict::Refused(error.to_string()),
        Err(error) => Verdict::Failed(error.to_string()),
    })
}

/// The first of `count` damaged copies that makes the importer panic.
fn panicking_mutant(case: &Case, folder: &Path, count: u64) -> Result<Option<u64>, Box<dyn Error>> {
    let model = ModelProto::decode(&fs::read(case.model(folder))?[..])?;
    let [inputs, _] = case.tensors(folder)?;
    let first = case.name.bytes().fold(0u64, |hash, byte| hash.rotate_left(7) ^ u64::from(byte));
    Ok((0..count).find(|mutant| !mutate::survives(model.clone(), &inputs, first ^ mutant)))
}

/// Builders for whole batches, and for one row at a time.
fn session_builders(arguments: &Arguments) -> Result<[SessionBuilder; 2], Box<dyn Error>> {
    let (mut options, mut builder) = (SessionOptions::default(), Session::builder());
    options.set("deviceType", if arguments.simulator { "cuda" } else { &arguments.device })?;
    options.set("paddleSettings.randomSeed", "1")?;
    for setting in &arguments.set {
        let (key, value) = setting.split_once('=').ok_or("write each `--set` as KEY=VALUE")?;
        options.set(key, value)?;
    }
    if arguments.reference {
        builder = builder.backend(Arc::new(ReferenceBackend::new()));
    } else if arguments.simulator {
        let simulator = Arc::new(Simulator::new((9, 0)));
        builder = builder.discovery(simulator.clone()).backend(simulator);
    }
    let whole = builder.clone().options(options.clone());
    options.set("microBatchSize", "1")?;
    Ok([whole, builder.options(options)])
}

/// Lowers a case ahead, so that the simulator compiles all kernels at once. Its run reports errors.
fn prepare(case: &Case, folder: &Path, builder: &SessionBuilder) {
    if let (Ok([inputs, _]), Ok(session)) =
        (case.tensors(folder), builder.clone().open(case.model(folder)))
    {
        let _ = session.prepare(session.inputs().iter().map(|spec| spec.name()).zip(&inputs));
    }
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let arguments = Arguments::parse();
    let [whole, by_row] = session_builders(&arguments)?;
    let folder = &arguments.folder;
    let mut cases: Vec<Case> = serde_json::from_slice(&fs::read(folder.join("cases.json"))?)?;
    cases.retain(|case| case.name.contains(&arguments.only));
    for case in cases.iter().filter(|_| arguments.simulator) {
        [&whole, &by_row][..=usize::from(case.splits)]
            .iter()
            .for_each(|builder| prepare(case, folder, builder));
    }
    let listed: BTreeSet<_> = include_str!("refused.txt").lines().collect();
    let mut all_as_expected = !cases.is_empty();
    for suite in cases.chunk_by(|a, b| a.suite == b.suite) {
        let (mut passed, mut refused, mut failed) = (0, 0, 0);
        for case in suite {
            let verdict = match run(case, folder, &whole)? {
                Verdict::Passed if case.splits => run(case, folder, &by_row)?,
                verdict => verdict,
            };
            let panic = panicking_mutant(case, folder, arguments.mutants)?;
            let verdict = panic.map_or(verdict, |n| Verdict::Failed(format!("mutant {n} panics")));
            let is_listed = listed.contains(case.name.as_str());
            let (count, expected, text) = match verdict {
                Verdict::Passed if is_listed => {
                    (&mut passed, false, "passed; take it off refused.txt".into())
                }
                Verdict::Passed => (&mut passed, true, "passed".into()),
                Verdict::Refused(why) => (&mut refused, is_listed, format!("refused: {why}")),
                Verdict::Failed(why) => (&mut failed, false, format!("FAILED: {why}")),
            };
            *count += 1;
            all_as_expected &= expected;
            if arguments.verbose || !expected {
                println!("{}: {text}", case.name);
            }
        }
        println!("{}: {passed} passed, {refused} refused, {failed} failed", suite[0].suite);
    }
    Ok(if all_as_expected { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
