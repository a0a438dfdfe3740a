//! The gradients of ONNX operators, as the CPU computes them.

use std::collections::BTreeSet;

use serigraph::core::{Scalar, TensorId, TensorInfo};
use serigraph::cpu::CpuBackend;
use serigraph::device::suite::compare;
use serigraph::device::{Backend, Context, DeviceManager, DeviceRequest, Environment};
use serigraph::engine_options::EngineOptions;
use serigraph::graph::passes::{recognize, simplify};
use serigraph::graph::{Builder, Graph, Op, ReduceOp, UnaryOp, Weights, reference};
use serigraph::onnx::Given;
use serigraph::onnx::writer::ModelWriter;
use serigraph::options::{AutodiffStitchStrategy, RecomputationType};
use serigraph::{DType, Model, SessionOptions, Tensor};
use serigraph_compiler::Compiler;
use serigraph_train::{Backward, Gradients, differentiate, reached};

use crate::support::{builder, floats, ints, model};
use crate::transformer::{encoder, text};

/// The nodes, whose last makes `y`, and the shapes of the weights `a`, `b` and `c`.
#[rustfmt::skip]
const OPERATORS: &[(&str, &[&[usize]])] = &[
    ("y = Gemm a b c transB=1 alpha=0.5", &[&[3, 4], &[5, 4], &[5]]),
    ("y = Einsum a b equation=bij,bjk->kib", &[&[2, 3, 4], &[2, 4, 5]]),
    ("y = Conv a b c strides=2,1 pads=1,0,1,2 group=2", &[&[2, 4, 5, 5], &[6, 2, 3, 2], &[6]]),
    ("y = ConvTranspose a b strides=2,2 pads=1,1,0,0", &[&[1, 2, 3, 3], &[2, 3, 3, 3]]),
    ("y = MaxPool a kernel_shape=3,3 strides=2,2 pads=1,1,1,1", &[&[2, 2, 5, 6]]),
    ("y = AveragePool a kernel_shape=2,3 pads=1,1,0,1", &[&[1, 2, 4, 4]]),
    ("y = GlobalAveragePool a", &[&[2, 3, 2, 4]]),
    ("y = LayerNormalization a b c", &[&[3, 6], &[6], &[6]]),
    ("y = InstanceNormalization a b c", &[&[2, 3, 5], &[3], &[3]]),
    ("v = Exp c\ny = BatchNormalization a b c b v", &[&[2, 3, 4], &[3], &[3]]),
    ("y = LpNormalization a", &[&[3, 4]]),
    ("y = LRN a size=3", &[&[1, 4, 2, 2]]),
    ("y = LSTM a b c hidden_size=2", &[&[3, 2, 3], &[1, 8, 3], &[1, 8, 2]]),
    ("y = GRU a b c hidden_size=2 direction=bidirectional", &[&[3, 1, 3], &[2, 6, 3], &[2, 6, 2]]),
    ("p q r = Split a axis=1 num_outputs=3\ny = Concat r p axis=0", &[&[2, 6]]),
    ("y = Pad a pads mode=reflect", &[&[3, 4]]),
    ("y = Resize a _ _ sizes mode=linear", &[&[3, 4]]),
    ("y = Tile a two", &[&[2, 3]]),
    ("y i = TopK a k", &[&[3, 5]]),
    ("y = ReduceLogSumExp a", &[&[3, 4]]),
    ("y = ReduceL2 a", &[&[3, 4]]),
    ("y = PRelu a b", &[&[3, 4], &[4]]),
    ("e = Elu a\ns = Selu e\nm = Mish s\ny = Softplus m", &[&[12]]),
    ("h = HardSwish a\ns = Softsign h\nl = LeakyRelu s\ny = Gelu l approximate=tanh", &[&[12]]),
    ("s = Sinh a\nt = Atan s\nu = Asinh t\ny = Tan u", &[&[12]]),
    ("y = LogSoftmax a axis=0", &[&[3, 4]]),
];

fn converted(tensor: &Tensor, dtype: DType, change: impl Fn(usize) -> f64) -> Tensor {
    let values = Vec::from_iter(tensor.scalars().map(Scalar::to_f64));
    let info = TensorInfo::new(dtype, tensor.shape()).unwrap();
    Tensor::from_fn(info, |at| Scalar::Float(values[at] + change(at))).unwrap()
}

fn model_of(nodes: &str, weights: &[Tensor]) -> Model {
    let lists = [("pads", &[1, 2, 0, 1][..]), ("sizes", &[5, 7]), ("two", &[2, 2]), ("k", &[2])];
    let lists = lists.map(|(name, list)| (name, ints(&[list.len()], list)));
    let all = ["a", "b", "c"].into_iter().zip(weights.iter().cloned()).chain(lists);
    let writer = all.fold(ModelWriter::new(20), |writer, (name, x)| writer.weight(name, &x));
    model(&writer.nodes(nodes).finish(&["y"]))
}

/// The sum of the sines of `model`'s output, with the gradients of all that it reaches.
fn gradients(model: &Model, inputs: &[Tensor]) -> (Gradients, Vec<TensorId>) {
    let given = Vec::from_iter(inputs.iter().map(|x| Given::Shape(x.info().clone())));
    let graph = model.import(&given).unwrap().graph;
    let is_number = |_: &TensorId, info: &TensorInfo| info.rank() == 0;
    let graph =
        serigraph::graph::passes::fold_parameters(graph.clone(), model.weights(), is_number);
    let (graph, mut b) = (recognize(simplify(&graph.unwrap()).unwrap()).unwrap(), Builder::new());
    for node in graph.nodes() {
        b.push(node.op().clone(), node.inputs()).unwrap();
    }
    let y = graph.outputs()[0].value;
    let (sines, axes) =
        (b.unary(UnaryOp::Sin, y).unwrap(), Vec::from_iter(0..graph.info(y).rank()));
    let loss = b.reduce(ReduceOp::Sum, sines, &axes).and_then(|sum| b.reshape(sum, &[])).unwrap();
    let seed = b.scalar(graph.info(y).dtype(), Scalar::Float(1.0)).unwrap();
    b.output("loss", loss).unwrap();
    let graph = b.finish();
    let weights = Vec::from_iter(BTreeSet::from_iter(reached(&graph, &[loss])));
    let backward = Backward {
        loss,
        seed,
        weights: &weights,
        recomputation: RecomputationType::None,
        stitch: AutodiffStitchStrategy::RecomputeMinimal,
        decompose_sums: true,
        in_parts: false,
        stash_type: None,
        watch: None,
    };
    let gradients = differentiate(&graph, &backward).unwrap();
    (Gradients { graph: simplify(&gradients.graph).unwrap(), ..gradients }, weights)
}

fn on_the_cpu(graph: &Graph, weights: &Weights, inputs: &[Tensor]) -> Vec<Tensor> {
    let views = Vec::from_iter(inputs.iter().map(Tensor::view));
    builder("constantWeights = false").run_graph(graph, weights, &views).unwrap().0
}

#[test]
fn operators_have_the_slopes_that_differences_show() {
    const STEP: f64 = 1e-6;
    for (nodes, shapes) in OPERATORS {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut noise = |shape: &[usize]| {
            Vec::from_iter((0..shape.iter().product()).map(|_: usize| rng.f64() - 0.5))
        };
        let jittered = |shape: &&[usize]| {
            let jitter = noise(shape);
            converted(&floats(shape), DType::F32, |at| jitter[at])
        };
        let weights = Vec::from_iter(shapes.iter().map(jittered));
        let narrow = model_of(nodes, &weights);
        let (Gradients { graph, parts, .. }, names) = gradients(&narrow, &[]);
        let outputs = on_the_cpu(&graph, narrow.weights(), &[]);
        assert_eq!(names.len(), weights.len(), "{nodes}");
        for part in parts {
            let direction = noise(shapes[part.weight]);
            let loss = |step: f64| {
                let moved = |(number, weight)| {
                    let change =
                        |at| if number == part.weight { step * direction[at] } else { 0.0 };
                    converted(weight, DType::F64, change)
                };
                let wide = model_of(nodes, &Vec::from_iter(weights.iter().enumerate().map(moved)));
                let graph = wide.import(&[]).unwrap().graph;
                let y = reference::evaluate(&graph, wide.weights(), &[]).unwrap().remove(0);
                y.scalars().map(|y| y.to_f64().sin()).sum::<f64>()
            };
            let expected = (loss(STEP) - loss(-STEP)) / (2.0 * STEP);
            let terms = outputs[part.output].scalars().zip(&direction).map(|(g, d)| g.to_f64() * d);
            let (slope, size) = terms.fold((0.0, 0.0), |(sum, size), x| (sum + x, size + x.abs()));
            let name = &names[part.weight];
            assert!((slope - expected).abs() < 1e-4 * size, "{nodes}, {name}: {slope}, {expected}");
        }
    }
}

#[test]
fn an_encoder_s_backward_pass_stores_no_scores() {
    let (model, inputs) = (model(&encoder()), text(2, 70).map(|(_, tensor)| tensor));
    let graph = gradients(&model, &inputs).0.graph;
    let views = Vec::from_iter(inputs.iter().map(Tensor::view));
    let expected = reference::evaluate(&graph, model.weights(), &views).unwrap();
    compare(&on_the_cpu(&graph, model.weights(), &inputs), &expected).unwrap();
    assert!(graph.nodes().iter().any(|node| *node.op() == Op::GeluSlope));

    let options = SessionOptions::from_toml("constantWeights = false").unwrap();
    let device = DeviceManager::new(Environment::default()).acquire(&DeviceRequest::new()).unwrap();
    let engine = EngineOptions::derive(&options, device.target()).unwrap();
    let (cpu, context) = (CpuBackend::new(), Context::new(&device, &options, &engine));
    let program = Compiler::new(&cpu, context).compile(&graph).unwrap();
    let kinds = program.steps().iter().map(|step| cpu.effort(&program, step).kind);
    assert_eq!(kinds.filter(|kind| kind == "AttentionGradient").count(), 1);
    assert!(program.buffers().iter().all(|buffer| buffer.bytes < 2 * 3 * 70 * 70 * 4));
}
