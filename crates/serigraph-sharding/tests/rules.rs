//! Each primitive's sharding rule, and the batch split that follows from them.

use serigraph_core::{DType, Tensor, TensorInfo};
use serigraph_graph::{
    AttentionOperand, BinaryOp, Builder, Distribution, Op, Padding, Real, ReduceOp, SliceAxis,
    Weights, Window, reference,
};
use serigraph_options::BatchSerializationMethod;
use serigraph_sharding::internal::lift_rows;
use serigraph_sharding::{AxisFlow, AxisSplit, BatchSplit, ShardingMethod, axis_flow};

fn floats(shape: &[usize]) -> TensorInfo {
    TensorInfo::new(DType::F32, shape).unwrap()
}

/// For each operand, where each of its axes goes: an axis of the result, `+` for partial sums,
/// `>` for partial maxima, or `-` for nowhere.
fn flows(op: Op, operands: &[TensorInfo]) -> String {
    let mut b = Builder::new();
    let inputs = operands
        .iter()
        .enumerate()
        .map(|(i, info)| b.input(format!("x{i}"), info.clone()).unwrap());
    let inputs: Vec<_> = inputs.collect();
    let result = b.push(op, &inputs).unwrap();
    let (graph, node) = (b.graph(), b.graph().producer(result));
    let symbol = |operand, axis| match axis_flow(graph, node, operand, axis) {
        AxisFlow::Axis(axis) => axis.to_string(),
        AxisFlow::Partial(ReduceOp::Sum) => "+".into(),
        AxisFlow::Partial(_) => ">".into(),
        _ => "-".into(),
    };
    let of_operand = |(operand, info): (usize, &TensorInfo)| {
        (0..info.rank()).map(|axis| symbol(operand, axis)).collect()
    };
    operands.iter().enumerate().map(of_operand).collect::<Vec<String>>().join(" ")
}

#[test]
fn each_primitive_says_where_a_split_axis_goes() {
    let x = || floats(&[2, 3, 4]);
    let ints = |shape: &[usize]| TensorInfo::new(DType::I64, shape).unwrap();
    let (all, plain, none) =
        (|len| SliceAxis::range(0, len), Window::of_size(1), Padding::default());
    let conv = |groups| Op::Conv { windows: vec![Window::of_size(2)], groups };
    let bytes = |shape: &[usize]| TensorInfo::new(DType::U8, shape).unwrap();
    let gradient = |of| Op::AttentionGradient { scale: Real(1.0), guarded: false, of };
    let attended = || vec![x(), x(), x(), x(), floats(&[2, 3, 1]), floats(&[2, 3, 3])];
    let filters = |groups| Op::FilterGradient { windows: vec![Window::of_size(2)], groups };
    let table = [
        (
            Op::QuantizedMatMul(DType::I32),
            vec![bytes(&[2, 3, 4]), bytes(&[4, 5]), bytes(&[2, 3, 1]), bytes(&[1, 5])],
            "01+ +2 01- -2",
        ),
        (
            Op::QuantizedMatMul(DType::F32),
            vec![bytes(&[2, 3, 4]), bytes(&[2, 4, 5]), bytes(&[2, 3, 1]), bytes(&[2, 1, 5])],
            "01+ 0+2 01- 0-2",
        ),
        (Op::Fourier { len: 3, inverse: false, one_sided: false }, vec![floats(&[2, 3, 2])], "0--"),
        (gradient(AttentionOperand::Queries), attended(), "01- 0-- 0-- 01- 01- 01-"),
        (gradient(AttentionOperand::Keys), attended(), "0+- 0-- 0-- 0+- 0+- 0+-"),
        (filters(1), vec![x(), floats(&[2, 6, 3])], "+1- +0-"),
        (filters(3), vec![x(), floats(&[2, 6, 3])], "+-- +--"),
        (
            Op::MaxPoolGradient { windows: vec![plain, plain, Window::of_size(2)] },
            vec![x(), floats(&[2, 3, 3])],
            "01- 01-",
        ),
        (Op::GeluSlope, vec![x()], "012"),
        (Op::Binary(BinaryOp::Add), vec![x(), x()], "012 012"),
        (Op::Reduce { op: ReduceOp::Max, axes: vec![1] }, vec![x()], "0>2"),
        (Op::Scan { op: ReduceOp::Sum, axis: 1, reverse: false }, vec![x()], "0-2"),
        (Op::Reshape(vec![6, 4]), vec![x()], "0-1"),
        (Op::Reshape(vec![1, 2, 12]), vec![x()], "12-"),
        (Op::Reshape(vec![2, 3, 2, 2]), vec![x()], "01-"),
        (Op::Transpose(vec![2, 0, 1]), vec![x()], "120"),
        (Op::Broadcast(vec![2, 3, 4]), vec![floats(&[2, 1, 4])], "0-2"),
        (
            Op::Slice(vec![all(2), all(2), SliceAxis { start: 3, step: -1, len: 4 }]),
            vec![x()],
            "0--",
        ),
        (Op::Pad(vec![none, Padding { after: 1, ..none }, none]), vec![x(), floats(&[])], "0-2 "),
        (Op::Concat { axis: 2 }, vec![x(), x()], "01- 01-"),
        (Op::Gather { axis: 1 }, vec![x(), ints(&[5, 6])], "0-3 12"),
        (
            Op::Scatter { axis: 1, combine: None },
            vec![x(), floats(&[2, 5, 4]), ints(&[5])],
            "0-2 0-2 -",
        ),
        (Op::MatMul, vec![x(), floats(&[4, 5])], "01+ +2"),
        (Op::MatMul, vec![x(), floats(&[2, 4, 5])], "01+ 0+2"),
        (conv(1), vec![x(), floats(&[5, 3, 2])], "0+- 1+-"),
        (conv(3), vec![x(), floats(&[3, 1, 2])], "0-- ---"),
        (
            Op::WindowReduce { op: ReduceOp::Max, windows: vec![plain, plain, Window::of_size(2)] },
            vec![x()],
            "01-",
        ),
        (Op::Sort { axis: 0, descending: false }, vec![x()], "-12"),
        (Op::DynamicSlice { axis: 1, len: 2 }, vec![x(), ints(&[])], "0-2 "),
        (Op::DynamicUpdate { axis: 1 }, vec![x(), x(), ints(&[])], "0-2 0-2 "),
        (Op::Softmax { axis: 1, log: false }, vec![x()], "0-2"),
        (Op::Normalize { axis: 1, epsilon: Real(1e-5), centered: true }, vec![x()], "0--"),
        (
            Op::Attention { scale: Real(1.0), guarded: false },
            vec![x(), x(), x(), floats(&[2, 3, 3])],
            "01- 0-- 0-2 01-",
        ),
    ];
    let wrong = table.into_iter().filter_map(|(op, operands, expected)| {
        let actual = flows(op.clone(), &operands);
        (actual != expected).then(|| format!("{op:?}: `{actual}`, not `{expected}`"))
    });
    assert_eq!(wrong.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn a_shard_of_a_billion_rows_holds_nothing_of_their_size_and_draws_the_whole_tensors_numbers() {
    let noisy = |rows: usize| {
        let mut b = Builder::new();
        let x = b.input("x", floats(&[rows, 3])).unwrap();
        let noise = b.random(Distribution::Uniform, &floats(&[rows, 3]), 1).unwrap();
        let y = b.binary(BinaryOp::Add, x, noise).and_then(|y| b.reshape(y, &[rows * 3])).unwrap();
        b.output("y", y).unwrap();
        b.finish()
    };
    let (huge, small) = (noisy(1_000_000_001), noisy(6));
    let proof = BatchSplit::prove(&huge, 1_000_000_001, |_| Some(0)).unwrap();
    let shard = proof.shard_graph(2).unwrap();
    assert!(shard.nodes().iter().all(|node| shard.info(node.result()).elements() <= 6));
    assert_eq!(shard, BatchSplit::prove(&small, 6, |_| Some(0)).unwrap().shard_graph(2).unwrap());

    let zeros = |rows| Tensor::zeros(floats(&[rows, 3])).unwrap();
    let first_row = Tensor::new([], vec![4i64]).unwrap();
    let part =
        reference::evaluate(&shard, &Weights::new(), &[zeros(2).view(), first_row.view()]).unwrap();
    let whole = reference::evaluate(&small, &Weights::new(), &[zeros(6).view()]).unwrap();
    assert_eq!(part[0].as_slice::<f32>().unwrap(), &whole[0].as_slice::<f32>().unwrap()[12..]);

    let outputs = proof.output_plan(&AxisSplit::by_size(1_000_000_001, 2).unwrap()).unwrap();
    assert_eq!(
        outputs.info("y").unwrap().shard_range(500_000_000),
        Some(3_000_000_000..3_000_000_003)
    );
    assert_eq!(outputs.method(), ShardingMethod::StaticShard, "the last shard is smaller");
    assert!(proof.input_plan(&AxisSplit::by_size(6, 2).unwrap()).is_err(), "a split of other rows");
}

#[test]
fn a_reduction_over_the_rows_names_its_node_and_what_would_combine_it() {
    let mut b = Builder::new();
    let x = b.input("x", floats(&[4, 3])).unwrap();
    b.set_origin(serigraph_graph::Origin::new("gram", Default::default()));
    let gram = b.transpose_matrices(x).and_then(|xt| b.push(Op::MatMul, &[xt, x])).unwrap();
    b.output("y", gram).unwrap();
    let mix = BatchSplit::prove(b.graph(), 4, |_| Some(0)).unwrap_err();
    assert_eq!(
        (mix.to_string().as_str(), mix.partial),
        ("`gram` (MatMul) reduces over the rows", Some(ReduceOp::Sum))
    );
}

#[test]
fn a_lifted_quantised_product_gives_each_row_its_own_operands() {
    // Each row has one of the four operands to itself, and shares the others.
    let shapes: [&[usize]; 4] = [&[1, 2, 3], &[3, 2], &[1, 2, 1], &[1, 2]];
    let data = |shape: &[usize], first: usize| {
        let numbers = (first..).take(shape.iter().product()).map(|at| (at * 37) as u8);
        Tensor::new(shape, numbers.collect()).unwrap()
    };
    for own in 0..4 {
        let (mut b, mut whole, mut rows) = (Builder::new(), Builder::new(), shapes[own].to_vec());
        let operands = [0, 1, 2, 3].map(|at| match data(shapes[at], at) {
            tensor if at == own => b.input("x", tensor.info().clone()).unwrap(),
            tensor => b.constant(tensor).unwrap(),
        });
        b.push(Op::QuantizedMatMul(DType::I32), &operands).and_then(|y| b.output("y", y)).unwrap();
        rows[0] *= 2;
        whole.input("x", data(&rows, 0).info().clone()).unwrap();
        whole.iota(DType::I32, &[2, 2, 2], 0).and_then(|y| whole.output("y", y)).unwrap();
        let run = |graph, x: Tensor| {
            let y = reference::evaluate(graph, &Weights::new(), &[x.view()]).unwrap();
            y[0].as_slice::<i32>().unwrap().to_vec()
        };
        let lifted = lift_rows(b.graph(), whole.graph(), 2).unwrap();
        let apart =
            [0, shapes[own].iter().product()].map(|first| run(b.graph(), data(shapes[own], first)));
        assert_eq!(run(&lifted, data(&rows, 0)), apart.concat(), "operand {own}");
    }
}

#[test]
fn batch_serialisation_methods_map_in_order() {
    use BatchSerializationMethod::{Loop, UnrollDynamic, UnrollStatic};
    let expected =
        [ShardingMethod::DynamicShard, ShardingMethod::StaticShard, ShardingMethod::Loop];
    assert_eq!([UnrollDynamic, UnrollStatic, Loop].map(ShardingMethod::from), expected);
}
