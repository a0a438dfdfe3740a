//! The table of overheads, held against what a counting allocator sees.

#![allow(unsafe_code, reason = "wraps the system's allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serigraph::graph::overhead;
use serigraph::onnx::Given;
use serigraph::onnx::writer::ModelWriter;
use serigraph::{
    DType, Loss, Model, Optimizer, Session, SessionOptions, Tensor, TensorInfo, Trainer,
};

static LIVE: AtomicU64 = AtomicU64::new(0);
static PEAK: AtomicU64 = AtomicU64::new(0);

struct Counting;

// SAFETY: each call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let bytes = overhead::allocation(layout.size()) as u64;
        PEAK.fetch_max(LIVE.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE.fetch_sub(overhead::allocation(layout.size()) as u64, Relaxed);
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// What some work left on the heap, and the most that it had there.
struct Used {
    kept: u64,
    peak: u64,
}

fn counted<T>(work: impl FnOnce() -> T) -> (T, Used) {
    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    let done = work();
    (
        done,
        Used { kept: LIVE.load(Relaxed).saturating_sub(before), peak: PEAK.load(Relaxed) - before },
    )
}

/// An allowance must cover what is used, and not be so large that it wastes a budget.
#[track_caller]
fn assert_covers(what: &str, allowed: u64, used: u64) {
    assert!(
        (used..=4 * used).contains(&allowed),
        "{what}: {allowed} bytes are allowed, {used} used"
    );
}

/// Layers with tiny tensors, so that nearly all the memory is overhead.
fn layers(count: usize) -> Vec<u8> {
    let mut writer = ModelWriter::new(18).input("h0", DType::F32, &["rows", "4"]);
    for n in 0..count {
        let weight = Tensor::new([4, 4], (0..16).map(|i| (i + n) as f32 / 1e4).collect()).unwrap();
        let nodes =
            format!("p{n} = MatMul h{n} w{n}\ns{n} = Softmax p{n}\nh{} = Add s{n} h{n}", n + 1);
        writer = writer.weight(&format!("w{n}"), &weight).nodes(&nodes);
    }
    writer.finish(&[&format!("h{count}")])
}

/// One test, since the counters are the whole process's.
#[test]
fn the_overheads_cover_what_is_allocated() {
    let (bytes, info) = (layers(600), TensorInfo::new(DType::F32, [1, 4]).unwrap());
    let (model, parsing) = counted(|| Model::from_bytes(bytes.clone()).unwrap());
    let weights = model.weights().iter().count() as u64;
    assert_covers(
        "a model",
        model.parse_memory().held as u64 + weights * overhead::PARSED_WEIGHT,
        parsing.kept,
    );

    let imported = model.import(&[Given::Shape(info.clone())]).unwrap();
    let nodes = imported.graph.nodes().len() as u64;
    assert_covers("a graph", nodes * overhead::NODE, counted(|| imported.graph.clone()).1.kept);

    let options = SessionOptions::from_toml("memory = '1GiB'\nthreads = 1").unwrap();
    let mut session = Session::builder().options(options.clone()).build(model).unwrap();
    session.count_beside(0);
    let (plan, compiling) = counted(|| session.prepare([("h0", info.clone())]).unwrap());
    assert_covers("a plan and its search", plan.peak_bytes, parsing.kept + compiling.peak);

    let builder = Trainer::builder(Loss::MeanSquaredError, Optimizer::adamw(0.1)).options(options);
    let mut trainer = builder.build(Model::from_bytes(bytes).unwrap()).unwrap();
    let x = Tensor::zeros(info.clone()).unwrap();
    let (_, training) = counted(|| trainer.step([("h0", &x)], Some(x.view())).unwrap());
    let planned = trainer.plan([("h0", &x)], Some(&info)).unwrap().peak_bytes;
    assert_covers("a first search", nodes * overhead::PLANNING_PER_NODE, training.peak);
    // A step's plan also counts the pages of its state, which no allocator sees.
    assert!(planned >= parsing.kept + training.peak);
}
