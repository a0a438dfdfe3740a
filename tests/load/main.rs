//! Measures an executor under load: its threads, who waits for whom, and many outputs.

use std::error::Error;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use serigraph::onnx::writer::ModelWriter;
use serigraph::{CompileError, DType, Model, Session, SessionOptions, Tensor, TensorInfo};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const WIDTH: usize = 256;

/// A recurrent layer, which takes longer to compile with each step, and then eight products.
fn model() -> Result<Vec<u8>> {
    let weight = |shape: &[usize], seed: usize| {
        let values = (0..shape.iter().product())
            .map(|i: usize| ((i * 7 + seed) % 13) as f32 / 800.0 - 0.0075);
        Tensor::new(shape, values.collect())
    };
    let mut writer = ModelWriter::new(18).input("x", DType::F32, &["rows", "steps", "256"]);
    writer = writer
        .weight("w", &weight(&[1, WIDTH, WIDTH], 1)?)
        .weight("r", &weight(&[1, WIDTH, WIDTH], 2)?);
    writer = writer.nodes("h0 = RNN x w r hidden_size=256 layout=1");
    for n in 0..8 {
        let nodes = format!("p{n} = MatMul h{n} w{n}\nh{} = Tanh p{n}", n + 1);
        writer = writer.weight(&format!("w{n}"), &weight(&[WIDTH, WIDTH], n)?).nodes(&nodes);
    }
    Ok(writer.finish(&["h8"]))
}

fn open(bytes: Vec<u8>, options: &str) -> Result<Session> {
    let options = SessionOptions::from_toml(options)?;
    Ok(Session::builder().options(options).build(Model::from_bytes(bytes)?)?)
}

fn input(rows: usize, steps: usize) -> Result<Tensor> {
    Ok(Tensor::zeros(TensorInfo::new(DType::F32, [rows, steps, WIDTH])?)?)
}

/// The milliseconds of one run.
fn run(session: &Session, x: &Tensor) -> Result<f64> {
    let start = Instant::now();
    session.run([("x", x)])?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

fn fastest(session: &Session, x: &Tensor) -> Result<f64> {
    (0..6).try_fold(f64::INFINITY, |best, _| Ok(run(session, x)?.min(best)))
}

/// The time of `long`, and the worst of the calls of `short` that are made meanwhile.
fn beside(
    long: impl FnOnce() -> Result<f64> + Send,
    mut short: impl FnMut() -> Result<f64>,
) -> Result<String> {
    thread::scope(|scope| {
        let (long, mut worst) = (scope.spawn(long), 0f64);
        while !long.is_finished() {
            thread::sleep(Duration::from_millis(5));
            worst = worst.max(short()?);
        }
        let long = long.join().map_err(|_| "a caller panicked")??;
        Ok(format!("worst {worst:.1} ms, beside {long:.0} ms"))
    })
}

fn threads() -> Result<usize> {
    let (session, x) = (open(model()?, "threads = 16\nmicroBatchSize = 8")?, input(128, 4)?);
    let (most, is_done) = (AtomicUsize::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        let call = || {
            while !is_done.load(Relaxed) {
                run(&session, &x)?;
                most.fetch_max(std::fs::read_dir("/proc/self/task")?.count(), Relaxed);
            }
            Result::Ok(())
        };
        let callers = Vec::from_iter((0..64).map(|_| scope.spawn(call)));
        thread::sleep(Duration::from_secs(2));
        is_done.store(true, Relaxed);
        callers.into_iter().try_for_each(|it| it.join().map_err(|_| "a caller panicked")?)
    })?;
    Ok(most.into_inner())
}

/// A session that has run small inputs.
fn warm(options: &str, small: &Tensor) -> Result<Session> {
    let session = open(model()?, options)?;
    run(&session, small).and(Ok(session))
}

fn outputs(count: usize) -> Result<f64> {
    let nodes = String::from_iter((0..count).map(|n| format!("y{} = Neg y{n}\n", n + 1)));
    let names = Vec::from_iter((1..=count).map(|n| format!("y{n}")));
    let writer = ModelWriter::new(18).input("x", DType::F32, &["4"]).nodes("y0 = Neg x");
    let bytes = writer.nodes(&nodes).finish(&Vec::from_iter(names.iter().map(String::as_str)));
    fastest(&open(bytes, "")?, &Tensor::new([4], vec![1.0f32; 4])?)
}

fn main() -> Result<()> {
    println!("64 callers, 16 threads: {} threads in the process", threads()?);
    let (small, long, large) = (input(1, 2)?, input(1, 2000)?, input(1 << 16, 2)?);
    for options in ["", "memory = '1GiB'"] {
        let session = warm(options, &small)?;
        let times = beside(|| run(&session, &long), || run(&session, &small))?;
        println!("a warm caller and a compilation, with `{options}`: {times}");
    }
    let (session, mut steps) = (warm("", &small)?, (3..20).cycle());
    let times =
        beside(|| run(&session, &long), || run(&session, &input(1, steps.next().unwrap_or(3))?))?;
    println!("short compilations and a long one: {times}");

    let refusal = open(model()?, "memory = 1")?.prepare([("x", &large)]);
    let Err(serigraph::Error::Compile(CompileError::DeviceMemory(short))) = refusal else {
        return Err("one byte was taken as a budget".into());
    };
    let (half, batch) = (short.half_speed.unwrap_or(short.needed), input(4096, 2)?);
    let free = fastest(&open(model()?, "")?, &batch)?;
    for (name, bytes) in [("least", short.needed), ("half-speed", half)] {
        let speed = free / fastest(&open(model()?, &format!("memory = {bytes}"))?, &batch)?;
        println!("the {name} budget, {bytes} bytes: {speed:.2} of the speed");
    }
    let session = warm(&format!("memory = {half}"), &small)?;
    session.prepare([("x", &large)])?;
    let times = beside(|| run(&session, &large), || run(&session, &small))?;
    println!("a small request and a large one that fills the budget: {times}");
    for count in [3000, 24000] {
        println!("{count} outputs: {:.1} ms", outputs(count)?);
    }
    Ok(())
}
