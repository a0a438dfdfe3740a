//! Shows what new shapes cost a session of an encoder, whose inputs are `int64` rows of tokens.
//!
//! ```sh
//! cargo run --release --example shapes -- model.onnx --options 'memory = "128MiB"'
//! ```

use std::error::Error;
use std::path::PathBuf;
use std::time::Instant;

use clap::Parser;
use serigraph::{DType, Session, SessionOptions, Tensor, TensorInfo};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[derive(Parser)]
struct Arguments {
    model: PathBuf,
    /// Session options, as TOML.
    #[arg(long, default_value = "")]
    options: String,
    /// How many shapes to watch the memory over.
    #[arg(long, default_value_t = 10_000)]
    shapes: usize,
}

const LENGTHS: usize = 200;

fn tokens(rows: usize, length: usize) -> Result<TensorInfo> {
    Ok(TensorInfo::new(DType::I64, [rows, length])?)
}

fn prepare(session: &Session, info: &TensorInfo) -> Result<()> {
    session.prepare(session.inputs().iter().map(|input| (input.name(), info.clone())))?;
    Ok(())
}

/// The milliseconds that `work` takes for one row of each length, in order.
fn times(work: impl Fn(&TensorInfo) -> Result<()>) -> Result<Vec<f64>> {
    let time = |length| {
        let start = Instant::now();
        work(&tokens(1, length)?).map(|()| start.elapsed().as_secs_f64() * 1e3)
    };
    (3..3 + LENGTHS).map(time).collect()
}

fn median(times: &mut [f64]) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

fn resident() -> Result<String> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    Ok(status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap_or("").trim().into())
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let open = || -> Result<Session> {
        let options = SessionOptions::from_toml(&arguments.options)?;
        let session = Session::builder().options(options).open(&arguments.model)?;
        prepare(&session, &tokens(1, 2)?).and(Ok(session))
    };
    let session = open()?;
    let mut compiling = times(|info| prepare(&session, info))?;
    let quarters = Vec::from_iter(compiling.chunks_mut(LENGTHS / 4).map(median));
    println!("median ms to compile each quarter of {LENGTHS} lengths: {quarters:.2?}");
    for shape in 1..=arguments.shapes {
        prepare(&session, &tokens(2 + shape / LENGTHS, 3 + shape % LENGTHS)?)?;
        if shape.is_multiple_of(arguments.shapes.div_ceil(5)) {
            println!("resident after {shape} more shapes: {}", resident()?);
        }
    }
    drop(session);
    let session = open()?;
    let running = times(|info| {
        let ones = Tensor::new(info.shape(), vec![1i64; info.elements()])?;
        Ok(session.run(session.inputs().iter().map(|input| (input.name(), &ones))).map(drop)?)
    })?;
    println!("mean ms to compile and run: {:.2}", running.iter().sum::<f64>() / LENGTHS as f64);
    Ok(())
}
