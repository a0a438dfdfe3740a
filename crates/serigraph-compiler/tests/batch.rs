//! The planner's own choice of micro-batch.

use serigraph_compiler::{Compiler, RunSchedule, SplitReason};
use serigraph_core::{DType, TensorInfo};
use serigraph_device::{Context, DeviceManager, DeviceRequest, Environment, ReferenceBackend};
use serigraph_engine_options::EngineOptions;
use serigraph_graph::{Builder, Op, UnaryOp, Weights};
use serigraph_options::SessionOptions;
use serigraph_sharding::BatchSplit;

/// The split of `x: [rows, tokens, width]` times a square weight.
fn split(rows: usize, tokens: usize, width: usize, options: &str) -> RunSchedule {
    let floats = |shape: &[usize]| TensorInfo::new(DType::F32, shape).unwrap();
    let mut b = Builder::new();
    let x = b.input("x", floats(&[rows, tokens, width])).unwrap();
    let w = b.push(Op::Parameter { name: "w".into(), info: floats(&[width, width]) }, &[]).unwrap();
    let y = b.push(Op::MatMul, &[x, w]).unwrap();
    b.output("y", y).unwrap();
    in_context(options, |context| Compiler::new(&ReferenceBackend::new(), context).plan(b.graph()))
        .unwrap()
}

fn in_context<T>(options: &str, work: impl FnOnce(Context<'_>) -> T) -> T {
    let options = SessionOptions::from_toml(options).unwrap();
    let request = DeviceRequest::from_options(&options);
    let device = DeviceManager::new(Environment::default()).acquire(&request).unwrap();
    let engine = EngineOptions::derive(&options, device.target()).unwrap();
    work(Context::new(&device, &options, &engine))
}

#[test]
fn a_micro_batch_has_enough_tokens_to_repay_reading_the_weights() {
    for (tokens, size) in [(512, 1), (128, 1), (32, 4), (1, 128)] {
        assert_eq!(
            split(1000, tokens, 1024, "threads = 2").batch.rows.distinct_sizes()[0],
            size,
            "{tokens} tokens"
        );
    }
}

#[test]
fn it_shrinks_to_give_every_thread_one_but_not_to_a_trifle() {
    assert_eq!(split(200, 1, 1024, "threads = 8").batch.rows.distinct_sizes(), [25]);
    assert_eq!(split(200, 1, 16, "threads = 8").batch.reason, SplitReason::Small);
}

#[test]
fn batches_of_any_size_get_the_same_graph_and_one_for_their_remainder() {
    let (some, many) =
        (split(40, 32, 1024, "threads = 2"), split(4_000_000_003, 32, 1024, "threads = 2"));
    assert_eq!((some.routes.len(), &some.routes[0].split), (1, &many.routes[0].split));
    assert_eq!((many.routes[1].rows, many.batch.inputs.total_shards()), (3, 1_000_000_001));
}

#[test]
fn a_factor_that_is_set_below_two_keeps_the_batch_whole() {
    for (factor, pieces) in [(0, 1), (1, 1), (3, 3)] {
        let options = format!("batchSerializationSettings.factor = {factor}");
        assert_eq!(split(1000, 128, 1024, &options).batch.rows.count(), pieces);
    }
}

#[test]
fn rows_are_followed_through_a_loop_that_the_backend_would_unroll() {
    let info = TensorInfo::new(DType::F32, [4, 3]).unwrap();
    let (mut body, mut b) = (Builder::new(), Builder::new());
    body.input("trip", TensorInfo::scalar(DType::I64)).unwrap();
    let next = body.input("x", info.clone()).and_then(|x| body.unary(UnaryOp::Tanh, x)).unwrap();
    body.output("x", next).unwrap();
    let x = b.input("x", info).unwrap();
    let y = b.push(Op::Loop { trips: 3, body: body.finish().into() }, &[x]).unwrap();
    b.output("y", y).unwrap();
    let optimized = in_context("", |context| {
        Compiler::new(&ReferenceBackend::new(), context).optimize(b.graph(), &Weights::new())
    });
    assert!(BatchSplit::prove(b.graph(), 4, |_| Some(0)).is_err());
    assert!(BatchSplit::prove(&optimized.unwrap(), 4, |_| Some(0)).is_ok());
}
