//! What the lowering fuses, which the suite cannot see.

use std::sync::Arc;

use serigraph_core::{DType, DeviceType, Tensor, TensorInfo};
use serigraph_cuda::Simulator;
use serigraph_device::internal::lower_for;
use serigraph_device::suite::{Case, run_program, side_by_side};
use serigraph_device::{
    Backend, Context, DeviceManager, DeviceRequest, Environment, Lowered, Packing, Place, Worker,
};
use serigraph_engine_options::EngineOptions;
use serigraph_graph::{BinaryOp, Builder, Graph, Op, Origin, Real, UnaryOp, Value, Window};
use serigraph_options::SessionOptions;

fn with_context<T>(
    settings: &[(&str, &str)],
    work: impl FnOnce(&Simulator, Context<'_>) -> T,
) -> T {
    let mut options = SessionOptions::default();
    options.set_device_type(DeviceType::Cuda);
    for (key, value) in settings {
        options.set(key, value).unwrap();
    }
    let simulator = Arc::new(Simulator::new((9, 0)));
    let manager = DeviceManager::new(Environment::default()).with_discovery(simulator.clone());
    let device = manager.acquire(&DeviceRequest::from_options(&options)).unwrap();
    let engine = EngineOptions::derive(&options, device.target()).unwrap();
    work(&simulator, Context::new(&device, &options, &engine))
}

fn lower(graph: &Graph, settings: &[(&str, &str)]) -> Lowered {
    with_context(settings, |simulator, context| lower_for(simulator, graph, context).unwrap())
}

#[derive(Default)]
struct Net(Builder);

impl Net {
    fn input(&mut self, name: &str, dtype: DType, shape: &[usize]) -> Value {
        self.0.input(name, TensorInfo::new(dtype, shape).unwrap()).unwrap()
    }

    fn weight(&mut self, shape: &[usize]) -> Value {
        let name = format!("w{}", self.0.graph().value_count()).into();
        self.op(Op::Parameter { name, info: TensorInfo::new(DType::F32, shape).unwrap() }, &[])
    }

    fn op(&mut self, op: Op, operands: &[Value]) -> Value {
        self.0.push(op, operands).unwrap()
    }

    fn with_weight(&mut self, op: BinaryOp, x: Value, shape: &[usize]) -> Value {
        let weight = self.weight(shape);
        self.0.binary(op, x, weight).unwrap()
    }

    fn linear(&mut self, x: Value) -> Value {
        let weight = self.weight(&[32, 32]);
        let product = self.op(Op::MatMul, &[x, weight]);
        self.with_weight(BinaryOp::Add, product, &[32])
    }

    fn conv(&mut self, x: Value, size: usize) -> Value {
        let filters = self.weight(&[8, 8, size, size]);
        let y =
            self.op(Op::Conv { windows: vec![Window::of_size(size); 2], groups: 1 }, &[x, filters]);
        self.with_weight(BinaryOp::Add, y, &[8, 1, 1])
    }

    fn relu(&mut self, x: Value) -> Value {
        self.0.with_scalar(BinaryOp::Max, x, 0.0).unwrap()
    }

    fn finish(mut self, y: Value) -> Graph {
        self.0.output("y", y).unwrap();
        self.0.finish()
    }
}

/// An embedding, and a transformer's layer.
fn encoder(rows: usize, node_name: &str) -> Graph {
    let mut net = Net::default();
    net.0.set_origin(Origin::new(node_name, Default::default()));
    let (ids, table) = (net.input("ids", DType::I64, &[rows, 8]), net.weight(&[1000, 32]));
    let x = net.op(Op::Gather { axis: 0 }, &[table, ids]);
    let heads = [(); 3].map(|()| {
        let projected = net.linear(x);
        let split = net.op(Op::Reshape(vec![rows, 8, 2, 16]), &[projected]);
        net.op(Op::Transpose(vec![0, 2, 1, 3]), &[split])
    });
    let mixed = net.op(Op::Attention { scale: Real(0.25), guarded: false }, &heads);
    let mixed = net.op(Op::Transpose(vec![0, 2, 1, 3]), &[mixed]);
    let mixed = net.op(Op::Reshape(vec![rows, 8, 32]), &[mixed]);
    let y = net.linear(mixed);
    let y = net.0.binary(BinaryOp::Add, y, x).unwrap();
    let y = net.op(Op::Normalize { axis: 2, epsilon: Real(1e-5), centered: true }, &[y]);
    let y = net.with_weight(BinaryOp::Mul, y, &[32]);
    let y = net.op(Op::Unary(UnaryOp::Gelu), &[y]);
    net.finish(y)
}

#[test]
fn an_encoder_is_a_gather_two_products_an_attention_and_a_norm() {
    for precision in ["Float32", "TF32", "Float16"] {
        let lowered = lower(&encoder(3, "n"), &[("computePrecision", precision)]);
        assert_eq!(lowered.steps.len(), 5, "{precision}");
    }
}

#[test]
fn a_pointwise_convolution_takes_in_its_bias_and_residual() {
    let mut net = Net::default();
    let image = net.input("image", DType::F32, &[2, 8, 9, 9]);
    let x = net.conv(image, 3);
    let x = net.relu(x);
    let (y, shortcut) = (net.conv(x, 1), net.conv(x, 1));
    let y = net.0.binary(BinaryOp::Add, y, shortcut).unwrap();
    let y = net.relu(y);
    // The patches, three products and two ReLUs. The last also puts the channels first again.
    assert_eq!(lower(&net.finish(y), &[]).steps.len(), 6);
}

#[test]
fn weights_do_not_depend_on_the_rows_and_a_table_is_read_sparsely() {
    let [one, many] = [1, 5].map(|rows| lower(&encoder(rows, "n"), &[]));
    assert_eq!(one.weights, many.weights);
    assert!(many.weights.iter().all(|spec| spec.packing == Packing::Unaligned));
    let [table] = many.steps[0].sparse_reads[..] else { panic!("{:?}", many.steps[0]) };
    assert_eq!(many.buffers[table.0].bytes, 1000 * 32 * 4);
}

#[test]
fn half_precision_halves_the_products_weights_and_not_the_output() {
    let bytes = |settings: &[(&str, &str)]| {
        let lowered = lower(&encoder(3, "n"), settings);
        let output = lowered.buffers.iter().find(|buffer| buffer.place == Place::Output(0));
        (lowered.weights.iter().map(|spec| spec.bytes).sum::<usize>(), output.unwrap().bytes)
    };
    let (full, half) = (bytes(&[]), bytes(&[("computePrecision", "Float16")]));
    assert_eq!((full.0 - half.0, full.1), (4 * (32 * 32 + 32) * 2, half.1));
    assert_eq!(bytes(&[("paddleSettings.enableFp16", "true")]), half);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn the_kernels_keep_angles_masks_and_outputs_whole_in_half_precision() {
    let mut net = Net::default();
    let mut inputs = Vec::new();
    let mut given = |name: &str, shape: [usize; 2], values: [f32; 2]| {
        inputs.push(Tensor::new(shape, values.to_vec()).unwrap());
        net.input(name, DType::F32, &shape)
    };
    let (rates, positions) =
        (given("rates", [2, 1], [1.0, 0.5]), given("at", [1, 2], [2049.0, 70001.0]));
    let (x, mask) = (given("x", [1, 2], [1.0, 2.0]), given("mask", [1, 2], [-1e9, 0.0]));
    let square = net.0.broadcast(x, &[2, 2]).unwrap();
    let fine = net.0.with_scalar(BinaryOp::Add, x, 1.0 / 4096.0).unwrap();
    let scores = net.op(Op::MatMul, &[fine, square]);
    let outputs = [
        net.op(Op::MatMul, &[rates, positions]),
        net.0.binary(BinaryOp::Add, scores, mask).unwrap(),
        net.op(Op::Reshape(vec![2]), &[fine]),
    ];
    outputs.iter().enumerate().for_each(|(n, &y)| net.0.output(format!("y{n}"), y).unwrap());
    let case =
        Case { name: "half".into(), graph: net.0.finish(), weights: Default::default(), inputs };
    let outputs = with_context(&[("computePrecision", "Float16")], |simulator, context| {
        let program = side_by_side(lower_for(simulator, &case.graph, context).unwrap());
        run_program(simulator, program, &case, context, &mut Worker::new()).unwrap()
    });
    let outputs: Vec<_> = outputs.iter().map(|y| y.as_slice::<f32>().unwrap()).collect();
    assert_eq!(outputs[0], [2049.0, 70001.0, 1024.5, 35000.5]);
    assert_eq!(outputs[1], [-1e9, 6.0]);
    assert_eq!(outputs[2], [1.0 + 1.0 / 4096.0, 2.0 + 1.0 / 4096.0]);
}

#[test]
fn a_node_s_name_does_not_reach_its_kernel() {
    let kernels = |name| {
        let steps = lower(&encoder(2, name), &[]).steps;
        steps.into_iter().map(|step| step.kernel).collect::<Vec<_>>()
    };
    assert_eq!(kernels("plain"), kernels("*/ }\n#error \"text\""));
}

#[test]
fn prefetching_and_buffering_depth_decide_the_runs_in_flight() {
    let runs = |settings: &[(&str, &str)]| {
        with_context(settings, |simulator, context| {
            simulator.granularity(context).runs_in_flight.unwrap()
        })
    };
    let deep = ("defaultBufferingDepth", "3");
    assert_eq!(runs(&[]), 2);
    assert_eq!(runs(&[deep]), 4);
    assert_eq!(runs(&[deep, ("rearrangeStreamsOnHost", "true")]), 2);
    assert_eq!(runs(&[("bufferingDepthMap.ids", "2")]), 3);
    assert_eq!(runs(&[deep, ("enablePrefetchDatastreams", "false")]), 1);
}
