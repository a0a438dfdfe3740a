//! Convolutional networks, whose gradients have kernels of their own.

use std::sync::Arc;

use serigraph::core::TensorInfo;
use serigraph::cpu::CpuBackend;
use serigraph::device::{
    Backend, Context, DeviceManager, DeviceRequest, Environment, ReferenceBackend, Step,
};
use serigraph::engine_options::EngineOptions;
use serigraph::graph::{BinaryOp, Builder, GraphError, Op, Padding, ReduceOp, Value, Window};
use serigraph::onnx::writer::ModelWriter;
use serigraph::options::{AutodiffStitchStrategy, RecomputationType};
use serigraph::{DType, Loss, Optimizer, SessionOptions};
use serigraph_compiler::Compiler;
use serigraph_train::{Backward, differentiate, reached};

use super::{Batch, builder, scaled};
use crate::support::ints;

#[test]
fn a_convolutional_network_learns_as_on_the_reference_evaluator() {
    let mut writer = ModelWriter::new(20).input("x", DType::F32, &["rows", "3", "14", "13"]);
    for (name, shape) in [
        ("stem", [8, 3, 3, 3]),
        ("square", [8, 8, 3, 3]),
        ("each", [8, 1, 3, 3]),
        ("skip", [8, 8, 1, 1]),
        ("up", [8, 3, 3, 2]),
        ("halves", [4, 3, 2, 2]),
    ] {
        writer = writer.weight(name, &scaled(&shape, 0.3));
    }
    let nodes = "a = Conv x stem bias pads=1,1,1,1
        b = Relu a
        c = MaxPool b kernel_shape=3,3 strides=2,2 pads=1,1,1,1
        d = Conv c square pads=1,1,1,1
        e = Tanh d
        f = Conv e each group=8 strides=2,2 pads=1,1,1,1
        g = Conv c skip strides=2,2
        h = Add f g
        i = ConvTranspose h up group=2 strides=2,2
        j = AveragePool i kernel_shape=2,2
        k = Conv j halves group=2
        l = GlobalAveragePool k
        logits = Flatten l";
    let bytes = writer.weight("bias", &scaled(&[8], 0.1)).nodes(nodes).finish(&["logits"]);
    let batch = Batch(vec![("x", scaled(&[2, 3, 14, 13], 0.7))], Some(ints(&[2], &[3, 0])));
    let trainer = || builder(Loss::CrossEntropy, Optimizer::sgd(0.1), "");
    let plain = batch.run(trainer().backend(Arc::new(ReferenceBackend::new())), &bytes);
    batch.run(trainer(), &bytes).assert_is(&plain, "on the CPU");
}

type Built<T> = Result<T, GraphError>;

fn window(size: usize, stride: usize) -> Window {
    let padding = Padding { before: size / 2, between: 0, after: size / 2 };
    Window { size, stride, dilation: 1, padding }
}

/// A convolution to 16 channels, a bias and a ReLU.
fn layer(b: &mut Builder, x: Value, window: Window, groups: usize) -> Built<Value> {
    let mut weight = |shape: &[usize]| {
        let name = format!("w{}", b.graph().value_count()).into();
        b.push(Op::Parameter { name, info: TensorInfo::new(DType::F32, shape)? }, &[])
    };
    let filters = weight(&[16, 16 / groups, window.size, window.size])?;
    let bias = weight(&[16, 1, 1])?;
    let y = b.push(Op::Conv { windows: vec![window; 2], groups }, &[x, filters])?;
    b.binary(BinaryOp::Add, y, bias).and_then(|y| b.with_scalar(BinaryOp::Max, y, 0.0))
}

#[test]
fn a_network_s_gradients_need_no_copy_and_no_plain_step() -> Built<()> {
    let (mut b, whole) = (Builder::new(), Window::of_size(1));
    let x = b.input("x", TensorInfo::new(DType::F32, [2, 64, 64, 16])?)?;
    let mut x = b.push(Op::Transpose(vec![0, 3, 1, 2]), &[x])?;
    for (op, groups) in [(ReduceOp::Max, 1), (ReduceOp::Sum, 16)] {
        x = layer(&mut b, x, window(3, 1), groups)?;
        let windows = vec![whole, whole, window(3, 2), window(3, 2)];
        x = b.push(Op::WindowReduce { op, windows }, &[x])?;
    }
    x = layer(&mut b, x, window(3, 2), 1)?;
    x = layer(&mut b, x, window(1, 2), 1)?;
    let loss = b.reduce(ReduceOp::Sum, x, &[0, 1, 2, 3]).and_then(|y| b.reshape(y, &[]))?;
    let seed = b.input("seed", TensorInfo::scalar(DType::F32))?;
    let graph = b.finish();
    let backward = Backward {
        loss,
        seed,
        weights: &Vec::from_iter(reached(&graph, &[loss])),
        recomputation: RecomputationType::None,
        stitch: AutodiffStitchStrategy::RecomputeAllNonInputs,
        decompose_sums: false,
        in_parts: false,
        stash_type: None,
        watch: None,
    };
    let graph = differentiate(&graph, &backward).unwrap().graph;

    let device = DeviceManager::new(Environment::default()).acquire(&DeviceRequest::new()).unwrap();
    let (backend, options) =
        (CpuBackend::new(), SessionOptions::from_toml("constantWeights = false").unwrap());
    let engine = EngineOptions::derive(&options, device.target()).unwrap();
    let program =
        Compiler::new(&backend, Context::new(&device, &options, &engine)).compile(&graph).unwrap();
    let is_large = |step: &&Step| program.buffers()[step.writes[0].0].bytes > 64;
    let steps = program.steps().iter().filter(is_large);
    let kinds = Vec::from_iter(steps.map(|step| backend.effort(&program, step).kind));
    let count = |start| kinds.iter().filter(|kind| kind.starts_with(start)).count();
    assert_eq!(["FilterGradient", "Unpool", "Copy", "plain"].map(count), [4, 1, 0, 0], "{kinds:?}");
    Ok(())
}
