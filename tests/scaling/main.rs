//! Times each phase of planning, on synthetic models of growing size or on ONNX files.
//!
//! ```sh
//! cargo run --release --example scaling
//! cargo run --release --example scaling -- model.onnx --dim batch_size=1
//! ```

mod models;

use std::error::Error;
use std::path::PathBuf;

use clap::Parser;
use cpu_time::ProcessTime;
use serigraph::core::TensorInfo;
use serigraph::device::internal::lower_for;
use serigraph::device::{Context, DeviceManager, DeviceRequest, Environment};
use serigraph::engine_options::EngineOptions;
use serigraph::onnx::{Dim, Given, TensorSpec};
use serigraph::{Model, Session, SessionOptions};
use serigraph_compiler::{Compiler, arena_lower_bound, check, lay_out};
use serigraph_runtime::backends::backend_for;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Prints the milliseconds of processor time that each phase of planning takes. `plan` is the whole
/// search, which includes the four phases before it. `session` is all that a new session does for its
/// first shapes, the packing of weights included.
#[derive(Parser)]
struct Arguments {
    /// ONNX files to plan in place of the synthetic models.
    files: Vec<PathBuf>,
    /// The sizes of the synthetic models.
    #[arg(long, value_delimiter = ',', default_value = "5000,50000")]
    nodes: Vec<usize>,
    /// Plans only the synthetic models whose names contain this.
    #[arg(long, default_value = "")]
    only: String,
    /// The size of a named axis, as NAME=N. Any other has size 1.
    #[arg(long)]
    dim: Vec<String>,
    /// Session options, as TOML.
    #[arg(long, default_value = "")]
    options: String,
}

const COLUMNS: [&str; 12] = [
    "open", "import", "optimise", "lower", "order", "lay out", "check", "plan", "session", "steps",
    "arena", "peak",
];

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    print_row("", COLUMNS.map(String::from).into());
    for file in &arguments.files {
        let name = file.file_stem().unwrap_or_default().to_string_lossy();
        print_row(&name, measure(&arguments, || Ok(Model::open(file)?))?);
    }
    let chosen = |name: &str| arguments.files.is_empty() && name.contains(&arguments.only);
    for (name, write) in models::ALL.into_iter().filter(|(name, _)| chosen(name)) {
        for &nodes in &arguments.nodes {
            let bytes = write(nodes);
            let row = measure(&arguments, || Ok(Model::from_bytes(bytes)?))?;
            print_row(&format!("{name} {nodes}"), row);
        }
    }
    Ok(())
}

fn print_row(name: &str, cells: Vec<String>) {
    println!("{name:<16}{}", String::from_iter(cells.iter().map(|cell| format!("{cell:>10}"))));
}

/// Does `work`, and adds its time to `row`.
fn timed<T>(row: &mut Vec<String>, work: impl FnOnce() -> T) -> T {
    let start = ProcessTime::now();
    let result = work();
    row.push(format!("{:.2}", start.elapsed().as_secs_f64() * 1e3));
    result
}

fn given(input: &TensorSpec, dims: &[String]) -> Result<Given<'static>> {
    let size = |dim: &Dim| match dim {
        Dim::Fixed(size) => Ok(*size),
        Dim::Named(name) => {
            let mut given = dims.iter().filter_map(|dim| dim.split_once('='));
            given.find(|dim| dim.0 == name).map_or(Ok(1), |dim| dim.1.parse())
        }
        _ => Ok(1),
    };
    let shape = input.dims().unwrap_or_default().iter().map(size);
    let shape = shape.collect::<std::result::Result<Vec<usize>, _>>()?;
    Ok(Given::Shape(TensorInfo::new(input.dtype(), shape)?))
}

fn measure(arguments: &Arguments, open: impl FnOnce() -> Result<Model>) -> Result<Vec<String>> {
    let options = SessionOptions::from_toml(&arguments.options)?;
    let device = DeviceManager::new(Environment::default())
        .acquire(&DeviceRequest::from_options(&options))?;
    let engine = EngineOptions::derive(&options, device.target())?;
    let backend = &*backend_for(device.target()).ok_or("the device has no backend")?;
    let context = Context::new(&device, &options, &engine);
    let context = options.memory().map_or(context, |memory| context.within(memory.bytes()));

    let mut row = Vec::new();
    let model = timed(&mut row, open)?;
    let inputs = model.inputs().iter().map(|input| given(input, &arguments.dim));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let graph = timed(&mut row, || model.import(&inputs))?.graph;
    let graph =
        timed(&mut row, || Compiler::new(backend, context).optimize(&graph, model.weights()))?;
    let lowered = timed(&mut row, || lower_for(backend, &graph, context))?;
    let arranged = timed(&mut row, || Compiler::new(backend, context).arrange(lowered))?;
    let program = timed(&mut row, || lay_out(arranged))?;
    timed(&mut row, || check(&program, &graph))?;
    let schedule = timed(&mut row, || Compiler::new(backend, context).plan(&graph))?;
    let names = Vec::from_iter(model.inputs().iter().map(|input| input.name().to_string()));
    let shapes =
        names.iter().map(String::as_str).zip(inputs.iter().map(|input| input.info().clone()));
    timed(&mut row, || Session::builder().options(options.clone()).build(model)?.prepare(shapes))?;
    let first = &schedule.routes[0].programs[0];
    let sizes = [first.steps().len(), first.arena_bytes(), arena_lower_bound(first)];
    row.extend(sizes.map(|size| size.to_string()));
    Ok(row)
}
