//! Each whole form reaches its kernel, and gives what its expansion does.

use serigraph_core::DType::{self, F32, F64, I8, I32, U8};
use serigraph_core::{Capabilities, Scalar, Tensor, TensorInfo};
use serigraph_cpu::CpuBackend;
use serigraph_device::internal::lower_for;
use serigraph_device::suite::{Case, compare, run_program, side_by_side};
use serigraph_device::{Backend, Context, DeviceManager, DeviceRequest, Environment, Worker};
use serigraph_engine_options::EngineOptions;
use serigraph_graph::passes::expand;
use serigraph_graph::{
    AttentionOperand, BinaryOp, Builder, Op, Padding, Real, ReduceOp, Value, Weights, Window,
};
use serigraph_options::SessionOptions;

#[derive(Default)]
struct Test {
    b: Builder,
    weights: Weights,
    inputs: Vec<Tensor>,
}

impl Test {
    /// Eighths within ±2, or 8-bit integers of which half are the type's extremes.
    fn data(&self, dtype: DType, shape: &[usize]) -> Tensor {
        let mut rng = fastrand::Rng::with_seed(self.b.graph().value_count() as u64);
        let element = |_| match dtype {
            I8 => Scalar::Int(rng.i128(-256..256).clamp(-128, 127)),
            U8 => Scalar::Int(rng.i128(-128..384).clamp(0, 255)),
            _ => Scalar::Float(f64::from(rng.i8(-16..=16)) / 8.0),
        };
        Tensor::from_fn(TensorInfo::new(dtype, shape).unwrap(), element).unwrap()
    }

    fn input(&mut self, dtype: DType, shape: &[usize]) -> Value {
        let (name, tensor) = (format!("x{}", self.inputs.len()), self.data(dtype, shape));
        let value = self.b.input(name, tensor.info().clone()).unwrap();
        self.inputs.push(tensor);
        value
    }

    fn weight(&mut self, dtype: DType, shape: &[usize]) -> Value {
        let (name, tensor) =
            (format!("w{}", self.b.graph().value_count()), self.data(dtype, shape));
        let op = Op::Parameter { name: name.as_str().into(), info: tensor.info().clone() };
        self.weights.insert(name, tensor);
        self.b.push(op, &[]).unwrap()
    }

    fn output(&mut self, op: Op, operands: &[Value]) {
        let (value, number) = (self.b.push(op, operands).unwrap(), self.b.graph().outputs().len());
        self.b.output(format!("y{number}"), value).unwrap();
    }

    /// Holds the results to the expansion's, and gives the kinds of the steps that are no copies.
    fn kernels(self) -> Vec<String> {
        let (graph, name) = (self.b.finish(), String::new());
        let case = Case { name, graph, weights: self.weights, inputs: self.inputs };
        let expansion = Case { graph: expand(&case.graph, &|_| false).unwrap(), ..case.clone() };
        let expected = expansion.evaluate().unwrap();
        let device =
            DeviceManager::new(Environment::default()).acquire(&DeviceRequest::new()).unwrap();
        let options = SessionOptions::default();
        let engine = EngineOptions::derive(&options, device.target()).unwrap();
        let (context, mut kinds) = (Context::new(&device, &options, &engine), Vec::new());
        for backend in [Capabilities::empty(), Capabilities::AVX2, Capabilities::all()]
            .map(CpuBackend::limited_to)
        {
            let program = side_by_side(lower_for(&backend, &case.graph, context).unwrap());
            kinds =
                program.steps().iter().map(|step| backend.effort(&program, step).kind).collect();
            let results = run_program(&backend, program, &case, context, &mut Worker::new());
            assert_eq!(compare(&results.unwrap(), &expected), Ok(()), "{kinds:?}");
        }
        kinds.retain(|kind: &String| kind != "Copy" && kind != "Iota");
        kinds
    }
}

fn window(size: usize, stride: usize, padding: usize) -> Window {
    let padding = Padding { before: padding, between: 0, after: padding };
    Window { size, stride, dilation: 1, padding }
}

#[test]
fn a_quantised_product_is_one_integer_step() {
    for (dtype, left, right, depth) in [(I32, U8, I8, 700), (I32, I8, U8, 9), (F32, U8, U8, 30)] {
        let mut t = Test::default();
        let (a, a_zero) = (t.input(left, &[2, 4, depth]), t.input(left, &[2, 4, 1]));
        let (b, b_zero) = (t.weight(right, &[depth, 19]), t.weight(right, &[1, 19]));
        t.output(Op::QuantizedMatMul(dtype), &[a, b, a_zero, b_zero]);
        assert_eq!(t.kernels(), ["IntegerGemm"]);
    }
}

#[test]
fn a_repeated_matrix_keeps_the_zero_points_of_each_batch() {
    let mut t = Test::default();
    let (a, a_zero) = (t.input(U8, &[3, 2, 7]), t.input(U8, &[3, 2, 1]));
    let (b, b_zero) = (t.input(I8, &[7, 70]), t.input(I8, &[3, 1, 70]));
    let b = t.b.broadcast(b, &[3, 7, 70]).unwrap();
    t.output(Op::QuantizedMatMul(I32), &[a, b, a_zero, b_zero]);
    assert_eq!(t.kernels(), ["PackPanels", "IntegerGemm"]);
}

#[test]
fn a_product_of_dequantised_operands_is_recognised() {
    let mut t = Test::default();
    let (a, a_zero) = (t.input(U8, &[4, 9]), t.input(U8, &[]));
    let (b, b_zero) = (t.weight(I8, &[9, 19]), t.weight(I8, &[19]));
    let operands = [[a, a_zero], [b, b_zero]].map(|pair| {
        let [x, zero] = pair.map(|integers| t.b.cast(integers, F32).unwrap());
        let centered = t.b.binary(BinaryOp::Sub, x, zero).unwrap();
        t.b.with_scalar(BinaryOp::Mul, centered, 0.125).unwrap()
    });
    t.output(Op::MatMul, &operands);
    let kernels = t.kernels();
    assert!(kernels.ends_with(&["IntegerGemm".into()]), "{kernels:?}");
}

#[test]
fn the_gradients_of_an_attention_are_one_step() {
    let kernels = |dtype| {
        let mut t = Test::default();
        let shapes = [[2, 5, 4], [2, 9, 4], [2, 9, 3], [2, 5, 3], [2, 5, 1], [2, 5, 9]];
        let operands = shapes.map(|shape| t.input(dtype, &shape));
        for of in AttentionOperand::ALL {
            t.output(Op::AttentionGradient { scale: Real(0.5), guarded: true, of }, &operands);
        }
        t.kernels()
    };
    assert_eq!(kernels(F32), ["AttentionGradient"]);
    assert!(!kernels(F64).contains(&"AttentionGradient".into()));
}

#[test]
fn the_gradient_of_filters_has_its_kernel_unless_the_taps_outnumber_the_windows() {
    for (groups, side, kernel) in
        [(1, 4, "FilterGradient"), (3, 4, "FilterGradient"), (1, 2, "Conv")]
    {
        let mut t = Test::default();
        let x = t.input(F32, &[2, 6, 2 * side, 2 * side]);
        let dy = t.input(F32, &[2, 9, side, side]);
        t.output(Op::FilterGradient { windows: vec![window(3, 2, 1); 2], groups }, &[x, dy]);
        assert_eq!(t.kernels().last().unwrap(), kernel);
    }
}

#[test]
fn the_gradient_of_max_pooling_is_one_step() {
    let whole = Window::of_size(1);
    // Overlapping windows, some that lie wholly in the padding, and an axis of windows first.
    for (windows, pooled) in [
        ([whole, whole, window(3, 2, 1)], [2, 19, 4]),
        ([whole, whole, window(2, 2, 2)], [2, 19, 5]),
        ([window(2, 1, 0), whole, whole], [1, 19, 7]),
    ] {
        let mut t = Test::default();
        let operands = [t.input(F32, &[2, 19, 7]), t.input(F32, &pooled)];
        t.output(Op::MaxPoolGradient { windows: windows.into() }, &operands);
        assert_eq!(t.kernels(), ["Unpool"]);
    }
}

#[test]
fn the_slope_of_gelu_joins_the_product_before_it() {
    let mut t = Test::default();
    let (operands, x) = ([t.input(F32, &[5, 7]), t.weight(F32, &[7, 19])], t.input(F32, &[5, 19]));
    let factors = [t.b.push(Op::MatMul, &operands), t.b.push(Op::GeluSlope, &[x])];
    t.output(Op::Binary(BinaryOp::Mul), &factors.map(Result::unwrap));
    assert_eq!(t.kernels(), ["Gemm"]);
}

#[test]
fn integers_and_float64_have_elementwise_kernels_that_agree_to_their_extremes() {
    use BinaryOp::{
        Add, And, Div, Equal, Less, LessOrEqual, Max, Min, Mul, Or, Pow, Rem, Sub, Xor,
    };
    use serigraph_graph::UnaryOp::{
        Abs, Exp, Floor, Gelu, GeluTanh, Neg, Not, Sigmoid, Sign, Sqrt, Tanh,
    };
    let numbers = [DType::I16, DType::U16, I32, DType::U32, DType::I64, DType::U64, I8, U8, F64];
    for dtype in numbers {
        let mut t = Test::default();
        let [a, b, column] = [(1, [3, 300]), (5, [300, 3]), (2, [3, 1])].map(|(step, shape)| {
            let element = |at: usize| match (at * step % 67, dtype.is_float()) {
                (66, true) => Scalar::Float(f64::NAN),
                (bit, true) => Scalar::Float((-1.9f64).powi(bit as i32 - 5)),
                (bit, false) => Scalar::Int((1 << bit) - at as i128 % 3),
            };
            let tensor = Tensor::from_fn(TensorInfo::new(dtype, shape).unwrap(), element).unwrap();
            let value = t.b.input(format!("x{step}"), tensor.info().clone()).unwrap();
            t.inputs.push(tensor);
            value
        });
        let (b, column) =
            (t.b.transpose_matrices(b).unwrap(), t.b.broadcast(column, &[3, 300]).unwrap());
        let (unary, own) = match dtype {
            F64 => (
                &[Neg, Abs, Sign, Floor, Sqrt, Exp, Tanh, Sigmoid, Gelu, GeluTanh][..],
                &[Div, Rem, Pow][..],
            ),
            _ if dtype.is_signed() => (&[Not, Neg, Abs, Sign][..], &[And, Or, Xor][..]),
            _ => (&[Not, Abs, Sign][..], &[And, Or, Xor][..]),
        };
        unary.iter().for_each(|&op| t.output(Op::Unary(op), &[b]));
        for &op in [Add, Sub, Mul, Max, Min, Equal, Less, LessOrEqual].iter().chain(own) {
            t.output(Op::Binary(op), &[a, b]);
            t.output(Op::Binary(op), &[column, a]);
        }
        if dtype.is_integer() {
            let odd = t.b.with_scalar(Or, b, 1.0).unwrap();
            [Div, Rem].into_iter().for_each(|op| t.output(Op::Binary(op), &[a, odd]));
            t.output(Op::Binary(Pow), &[odd, a]);
            // Positive divisors and powers of two have loops of their own.
            let small = t.b.with_scalar(And, b, 7.0).unwrap();
            let (positive, two) = (
                t.b.with_scalar(Or, small, 1.0).unwrap(),
                t.b.scalar(dtype, Scalar::Int(2)).unwrap(),
            );
            let two = t.b.broadcast(two, &[3, 300]).unwrap();
            t.output(Op::Binary(Div), &[a, positive]);
            t.output(Op::Binary(Pow), &[two, small]);
        }
        let is_less = t.b.binary(Less, a, b).unwrap();
        t.output(Op::Select, &[is_less, column, b]);
        t.output(Op::Cast(dtype), &[is_less]);
        numbers.iter().for_each(|&to| t.output(Op::Cast(to), &[a]));
        assert!(t.kernels().iter().all(|kind| kind == "TypedMap"), "{dtype}");
    }
}

#[test]
fn the_start_of_a_sorted_order_is_found_without_the_rest() {
    let lines = [
        (F32, [3, 5000], 1),
        (F32, [2, 700], 1),
        (I8, [900, 4], 0),
        (F64, [2, 70], 1),
        (U8, [1, 1], 0),
    ];
    for (dtype, shape, axis) in lines {
        let mut t = Test::default();
        let mut x = t.input(dtype, &shape);
        if dtype.is_float() && shape[1] != 700 {
            // Roots of the negative half are NaNs, and the zeros have both signs.
            x = t.b.unary(serigraph_graph::UnaryOp::Neg, x).unwrap();
            x = t.b.unary(serigraph_graph::UnaryOp::Sqrt, x).unwrap();
        }
        for (descending, start, len) in
            [(false, 0, 1), (true, shape[axis] / 50, shape[axis].div_ceil(7))]
        {
            let order = t.b.push(Op::Sort { axis, descending }, &[x]).unwrap();
            let range = serigraph_graph::SliceAxis::range(start, len);
            let first = t.b.slice_axis(order, axis, range).unwrap();
            t.output(Op::Cast(I32), &[first]);
        }
        assert_eq!(t.kernels().iter().filter(|kind| *kind == "Sort").count(), 2, "{dtype}");
    }
}

#[test]
fn integer_and_boolean_work_is_fused() {
    let mut t = Test::default();
    let (a, b) = (t.input(DType::I64, &[9, 70]), t.input(DType::I64, &[70]));
    let product = t.b.binary(BinaryOp::Mul, a, b).unwrap();
    let rest = t.b.with_scalar(BinaryOp::Rem, product, 3.0).unwrap();
    let tests = [BinaryOp::Less, BinaryOp::Equal].map(|op| t.b.binary(op, rest, a).unwrap());
    let either = t.b.binary(BinaryOp::Or, tests[0], tests[1]).unwrap();
    t.output(Op::Cast(F32), &[either]);
    assert_eq!(t.kernels(), ["TypedMap"]);
}

#[test]
fn a_quantised_convolution_is_one_step_from_bytes_to_bytes() {
    for (left, right, channels, size, stride) in
        [(U8, I8, 3, 7, 2), (I8, U8, 40, 3, 1), (U8, I8, 64, 1, 1), (I8, I8, 5, 1, 2)]
    {
        let mut t = Test::default();
        let (x, x_zero) = (t.input(left, &[2, channels, 9, 17]), t.input(left, &[1; 4]));
        let w = t.weight(right, &[37, channels, size, size]);
        let operands = [x, w, x_zero, t.weight(right, &[37, 1, 1, 1])];
        let windows = vec![window(size, stride, size / 2); 2];
        let sums =
            t.b.push(Op::QuantizedConv { windows, groups: 1, dtype: I32 }, &operands).unwrap();
        // Powers of two keep every step exact, so that ties fall alike.
        let (sums, bias) = (t.b.cast(sums, F32).unwrap(), t.weight(F32, &[37, 1, 1]));
        let sums = t.b.binary(BinaryOp::Add, sums, bias).unwrap();
        let scale = t.b.scalar(F32, Scalar::Int(8192)).unwrap();
        let zero = t.b.scalar(left, Scalar::Int(100)).unwrap();
        let operands = t.b.broadcast_together(&[sums, scale, zero]).unwrap();
        t.output(Op::Quantize, &operands);
        assert_eq!(t.kernels(), ["IntegerGemm"]);
    }
}

#[test]
fn a_quantised_layer_adds_its_residual_on_the_way_to_bytes() {
    for (dtype, columns, floor) in [(U8, 112, 0.0), (I8, 96, -37.0), (U8, 21, 90.0)] {
        let mut t = Test::default();
        let (x, zero) = (t.input(U8, &[13, 9]), t.input(U8, &[13, 1]));
        let operands = [x, t.weight(I8, &[9, columns]), zero, t.weight(I8, &[1, columns])];
        let sums = t.b.push(Op::QuantizedMatMul(F32), &operands).unwrap();
        let (factors, residual) = (t.weight(F32, &[columns]), t.input(dtype, &[13, columns]));
        let b = &mut t.b;
        let quantized = |b: &mut Builder, x, scale| {
            let scale = b.scalar(F32, Scalar::Int(scale)).unwrap();
            let zero = b.scalar(dtype, Scalar::Int(33)).unwrap();
            b.elementwise(Op::Quantize, &[x, scale, zero]).unwrap()
        };
        let dequantized = |b: &mut Builder, x, scale| {
            let x = b.cast(x, F32).and_then(|x| b.with_scalar(BinaryOp::Sub, x, 33.0)).unwrap();
            b.with_scalar(BinaryOp::Mul, x, scale).unwrap()
        };
        let own = b.binary(BinaryOp::Mul, sums, factors).map(|x| quantized(b, x, 512)).unwrap();
        let (own, residual) = (dequantized(b, own, 3.0), dequantized(b, residual, 1.5));
        let sum = b.binary(BinaryOp::Add, own, residual).unwrap();
        let y = b.with_scalar(BinaryOp::Max, sum, floor).map(|x| quantized(b, x, 3)).unwrap();
        b.output("y", y).unwrap();
        assert_eq!(t.kernels(), ["IntegerGemm"]);
    }
}

#[test]
fn a_depthwise_convolution_makes_its_own_input_from_bytes() {
    let mut t = Test::default();
    let (x, x_zero) = (t.input(U8, &[1, 2, 75, 75]), t.input(U8, &[1; 4]));
    let operands = [x, t.weight(I8, &[35, 2, 1, 1]), x_zero, t.weight(I8, &[35, 1, 1, 1])];
    let op = Op::QuantizedConv { windows: vec![window(1, 1, 0); 2], groups: 1, dtype: F32 };
    let (sums, filters) = (t.b.push(op, &operands).unwrap(), t.weight(F32, &[35, 1, 3, 3]));
    let wide = t.b.with_scalar(BinaryOp::Mul, sums, 1.0 / 1024.0).unwrap();
    t.output(Op::Conv { windows: vec![window(3, 2, 1); 2], groups: 35 }, &[wide, filters]);
    assert_eq!(t.kernels(), ["Conv"]);
}

#[test]
fn floats_are_quantised_as_by_a_true_division() {
    for (dtype, zero, scale) in
        [(U8, 0, 0.1f32), (U8, 131, 0.023_529_412), (I8, -7, 3.0), (I8, 0, 7e-30)]
    {
        // Each tie with its neighbours, and what is no number.
        let ties = (-300..300).map(|step| (step as f32 + 0.5) * scale);
        let near = ties.flat_map(|tie| [tie.next_down(), tie, tie.next_up()]);
        let x = Vec::from_iter(near.chain([f32::NAN, f32::INFINITY, f32::MIN]));
        for is_fed in [false, true] {
            let mut t = Test::default();
            let mut y = t.input(F32, &[x.len(), 1]);
            t.inputs[0] = Tensor::new([x.len(), 1], x.clone()).unwrap();
            if is_fed {
                let signs = Vec::from_iter((0..117).map(|at| [1.0f32, -1.0][at % 2]));
                let signs = t.b.constant(Tensor::new([1, 117], signs).unwrap()).unwrap();
                y = t.b.push(Op::MatMul, &[y, signs]).unwrap();
            }
            let scale = t.b.scalar(F32, Scalar::Float(scale.into())).unwrap();
            let zero = t.b.scalar(dtype, Scalar::Int(zero)).unwrap();
            let operands = t.b.broadcast_together(&[y, scale, zero]).unwrap();
            t.output(Op::Quantize, &operands);
            assert_eq!(t.kernels(), [if is_fed { "Gemm" } else { "Map" }]);
        }
    }
}

#[test]
fn a_subnormal_tap_counts_where_an_output_shows_it_or_a_root_magnifies_it() {
    for takes_root in [false, true] {
        let mut t = Test::default();
        let (x, w) = (t.input(F32, &[1, 2, 1]), t.weight(F32, &[9, 2, 1]));
        t.inputs[0] = Tensor::new([1, 2, 1], vec![1e38f32, 0.0]).unwrap();
        t.weights.insert("w1", Tensor::new([9, 2, 1], [1e-39f32, 1.0].repeat(9)).unwrap());
        let conv = Op::Conv { windows: vec![window(1, 1, 0)], groups: 1 };
        match takes_root {
            false => t.output(conv, &[x, w]),
            true => {
                let y = t.b.push(conv, &[x, w]).unwrap();
                let y = t.b.unary(serigraph_graph::UnaryOp::Sqrt, y).unwrap();
                t.output(Op::Reduce { op: ReduceOp::Sum, axes: vec![1] }, &[y]);
            }
        }
        assert_eq!(t.kernels()[0], "Conv");
    }
}

#[test]
fn sums_of_integers_round_at_their_ties_as_the_model_spells_it() {
    for (rows, is_scaled) in [(1, true), (64, true), (64, false)] {
        let mut t = Test::default();
        let zeros = [([rows, 1], U8), ([1, 200], I8)].map(|(shape, dtype)| {
            t.b.constant(Tensor::zeros(TensorInfo::new(dtype, shape).unwrap()).unwrap()).unwrap()
        });
        let operands = [t.input(U8, &[rows, 1]), t.weight(I8, &[1, 200]), zeros[0], zeros[1]];
        t.inputs[0] =
            Tensor::new([rows, 1], Vec::from_iter((0..rows as u8).map(|row| row + 7))).unwrap();
        let mut y = t.b.push(Op::QuantizedMatMul(F32), &operands).unwrap();
        if is_scaled {
            let gate = t.input(F32, &[rows, 200]);
            y = t.b.binary(BinaryOp::Mul, y, gate).unwrap();
        }
        let scale = t.b.scalar(F32, Scalar::Int(14)).unwrap();
        let zero = t.b.scalar(U8, Scalar::Int(128)).unwrap();
        let operands = t.b.broadcast_together(&[y, scale, zero]).unwrap();
        t.output(Op::Quantize, &operands);
        assert_eq!(t.kernels(), ["IntegerGemm"]);
    }
}

#[test]
fn bytes_stay_bytes_through_a_join_and_a_max_pool() {
    for dtype in [U8, I8] {
        let mut t = Test::default();
        let parts = [(21, 0.5), (50, 0.3)].map(|(channels, scale)| {
            let x = t.input(dtype, &[2, 7, 9, channels]);
            let x = t.b.cast(x, F32).and_then(|x| t.b.with_scalar(BinaryOp::Sub, x, 33.0)).unwrap();
            t.b.with_scalar(BinaryOp::Mul, x, scale).unwrap()
        });
        let joined = t.b.push(Op::Concat { axis: 3 }, &parts).unwrap();
        let windows = vec![window(1, 1, 0), window(3, 2, 1), window(2, 1, 2), window(1, 1, 0)];
        let pooled = t.b.push(Op::WindowReduce { op: ReduceOp::Max, windows }, &[joined]).unwrap();
        let scale = t.b.scalar(F32, Scalar::Float(0.5)).unwrap();
        let zero = t.b.scalar(dtype, Scalar::Int(33)).unwrap();
        let operands = t.b.broadcast_together(&[pooled, scale, zero]).unwrap();
        t.output(Op::Quantize, &operands);
        assert_eq!(t.kernels(), ["Lookup", "BytePool"]);
    }
}

#[test]
fn shuffled_channels_stay_innermost_and_a_large_image_is_pooled_in_blocks() {
    let mut t = Test::default();
    let (x, w) = (t.input(F32, &[1, 2, 45, 45]), t.weight(F32, &[38, 2, 1, 1]));
    let y = t.b.push(Op::Conv { windows: vec![window(1, 1, 0); 2], groups: 1 }, &[x, w]).unwrap();
    let y = t.b.reshape(y, &[1, 2, 19, 45, 45]).unwrap();
    let y = t.b.push(Op::Transpose(vec![0, 2, 1, 3, 4]), &[y]).unwrap();
    let y = t.b.reshape(y, &[1, 38, 45, 45]).unwrap();
    t.output(Op::Reduce { op: ReduceOp::Sum, axes: vec![2, 3] }, &[y]);
    assert_eq!(t.kernels(), ["Conv", "Pool", "Pool"]);
}

#[test]
fn a_large_mask_is_computed_inside_its_attention() {
    for (is_masked, width) in [(false, 400.0), (true, 40.0)] {
        let mut t = Test::default();
        let [q, k, v] = [(); 3].map(|()| t.input(F32, &[1, 370, 2]));
        let [query, key] = [1, 2].map(|axis| t.b.iota(DType::I64, &[1, 370, 370], axis).unwrap());
        let behind = t.b.binary(BinaryOp::Sub, query, key).unwrap();
        let is_later = t.b.with_scalar(BinaryOp::Less, behind, 0.0).unwrap();
        let is_near = t.b.with_scalar(BinaryOp::Less, behind, width).unwrap();
        let is_far = t.b.unary(serigraph_graph::UnaryOp::Not, is_near).unwrap();
        let hidden = t.b.binary(BinaryOp::Or, is_later, is_far).unwrap();
        let (fill, bias) = (t.b.scalar(F32, Scalar::Float(-1e9)).unwrap(), t.input(F32, &[370]));
        let mask = t.b.elementwise(Op::Select, &[hidden, fill, bias]).unwrap();
        let (scale, guarded) = (Real(0.5), false);
        match is_masked {
            true => t.output(Op::MaskedAttention { scale, guarded }, &[q, k, v, mask, hidden]),
            false => t.output(Op::Attention { scale, guarded }, &[q, k, v, mask]),
        }
        assert_eq!(t.kernels(), ["Attention"]);
    }
}

#[test]
fn a_fourier_transform_of_any_length_needs_no_matrix() {
    // A power of two, small factors, a prime that is a factor, and one that is too large.
    for (len, points) in [(64, 64), (90, 100), (61, 40), (134, 134)] {
        for (inverse, one_sided, parts) in
            [(false, true, 1), (false, false, 2), (true, false, 2), (true, true, 2)]
        {
            let mut t = Test::default();
            let x = t.input(F64, &[if len == 64 { 19 } else { 2 }, points, parts]);
            t.output(Op::Fourier { len, inverse, one_sided }, &[x]);
            assert_eq!(t.kernels(), ["Fourier"]);
        }
    }
}

#[test]
fn an_image_is_normalised_where_its_channels_lie() {
    // By channel, and by groups of channels.
    for (shape, order, centered) in [
        ([2, 70, 19, 1], [0, 2, 3, 1], true),
        ([2, 45, 6, 3], [0, 2, 3, 1], true),
        ([1, 33, 300, 1], [0, 2, 3, 1], false),
    ] {
        let mut t = Test::default();
        let x = t.input(F32, &shape);
        let x = t.b.push(Op::Transpose(order.into()), &[x]).unwrap();
        t.output(Op::Normalize { axis: 2, epsilon: Real(1e-5), centered }, &[x]);
        assert_eq!(t.kernels(), ["Moments", "Map"]);
    }
}

#[test]
fn a_few_filters_take_their_vectors_along_the_channels() {
    let mut t = Test::default();
    let operands = [t.input(F32, &[2, 21, 15, 14]), t.weight(F32, &[1, 21, 3, 3])];
    t.output(Op::Conv { windows: vec![window(3, 1, 1); 2], groups: 1 }, &operands);
    let operands = [t.input(F32, &[2, 200, 70]), t.input(F32, &[70, 1])];
    t.output(Op::MatMul, &operands);
    assert_eq!(t.kernels(), ["InnerProducts"; 2]);
}

#[test]
fn every_type_has_kernels_for_products_folds_and_sorts_past_one_block() {
    use serigraph_graph::ReduceOp::{Max, Min, Sum};
    for dtype in [U8, DType::I16, I32, DType::U64, F64] {
        let mut t = Test::default();
        let operands = [t.input(dtype, &[100, 130]), t.input(dtype, &[130, 99])];
        t.output(Op::MatMul, &operands);
        let operands = [t.input(dtype, &[2, 6, 9, 8]), t.input(dtype, &[4, 3, 3, 2])];
        t.output(
            Op::Conv { windows: vec![window(3, 2, 1), window(2, 1, 0)], groups: 2 },
            &operands,
        );
        let x = t.input(dtype, &[3, 2100]);
        for (op, axis) in [(Sum, 0), (Sum, 1), (Max, 1), (Min, 0)] {
            t.output(Op::Reduce { op, axes: vec![axis] }, &[x]);
            t.output(Op::Scan { op, axis, reverse: op != Sum }, &[x]);
            t.output(
                Op::WindowReduce { op, windows: vec![window(2, 1, 1), window(5, 1 + axis, 3)] },
                &[x],
            );
            t.output(Op::Sort { axis, descending: op == Sum }, &[x]);
        }
        let kernels = t.kernels();
        assert!(
            ["TypedProduct", "Fold", "Sort"]
                .iter()
                .all(|kind| kernels.iter().any(|own| own == kind))
        );
    }
}

#[test]
fn a_weighted_sum_of_picks_is_one_step() {
    // Runs of one element, of a few and of many, in one place and in several.
    for (outer, sums, inner) in [(30, 600, 1), (1, 700, 3), (2, 9, 70), (3, 1, 5000)] {
        let mut t = Test::default();
        let table = t.input(F32, &[outer, 128, inner]);
        let (index, weights) = (t.input(I8, &[2, 3, sums]), t.input(F32, &[1, 2, 3, sums, 1]));
        let picked = t.b.push(Op::Gather { axis: 1 }, &[table, index]).unwrap();
        let terms = t.b.binary(BinaryOp::Mul, picked, weights).unwrap();
        t.output(Op::Reduce { op: ReduceOp::Sum, axes: vec![1, 2] }, &[terms]);
        assert_eq!(t.kernels(), ["WeightedSum"]);
    }
}

#[test]
fn a_long_weighted_sum_takes_the_reduction_that_keeps_its_digits() {
    let mut t = Test::default();
    let (table, index, weights) =
        (t.input(F32, &[128]), t.input(I8, &[5000]), t.input(F32, &[5000]));
    let picked = t.b.push(Op::Gather { axis: 0 }, &[table, index]).unwrap();
    let terms = t.b.binary(BinaryOp::Mul, picked, weights).unwrap();
    t.output(Op::Reduce { op: ReduceOp::Sum, axes: vec![0] }, &[terms]);
    assert_eq!(t.kernels(), ["Gather", "Map", "Lines"]);
}

fn dequantized(t: &mut Test, x: Value, scale: f64) -> Value {
    let x = t.b.cast(x, F32).and_then(|x| t.b.with_scalar(BinaryOp::Sub, x, 33.0)).unwrap();
    t.b.with_scalar(BinaryOp::Mul, x, scale).unwrap()
}

fn output_bytes(t: &mut Test, x: Value, dtype: DType) {
    let scale = t.b.scalar(F32, Scalar::Float(0.375)).unwrap();
    let zero = t.b.scalar(dtype, Scalar::Int(20)).unwrap();
    let operands = t.b.broadcast_together(&[x, scale, zero]).unwrap();
    t.output(Op::Quantize, &operands);
}

#[test]
fn a_function_from_adjacent_bytes_to_bytes_is_a_table() {
    for (from, to, step, kernel) in
        [(U8, U8, 1, "Lookup"), (I8, U8, 1, "Lookup"), (U8, I8, 1, "Lookup"), (I8, I8, 2, "Map")]
    {
        let mut t = Test::default();
        let x = t.input(from, &[9000]);
        let x = t.b.slice_axis(x, 0, serigraph_graph::SliceAxis { start: 7, step, len: 4003 });
        let x = dequantized(&mut t, x.unwrap(), 0.125);
        let floor = t.b.unary(serigraph_graph::UnaryOp::Floor, x).unwrap();
        let y = t.b.binary(BinaryOp::Mul, x, floor).unwrap();
        let y = t.b.with_scalar(BinaryOp::Rem, y, 61.0).unwrap();
        output_bytes(&mut t, y, to);
        assert_eq!(t.kernels(), [kernel]);
    }
}

#[test]
fn two_tensors_of_bytes_are_added_on_the_way_to_bytes() {
    for (left, right, shape) in [(U8, U8, [3, 1001]), (I8, U8, [7, 5]), (U8, I8, [1, 70])] {
        let mut t = Test::default();
        let (a, b) = (t.input(left, &shape), t.input(right, &shape));
        let (a, b) = (dequantized(&mut t, a, 0.1), dequantized(&mut t, b, 0.3));
        let sum = t.b.binary(BinaryOp::Add, a, b).unwrap();
        output_bytes(&mut t, sum, left);
        assert_eq!(t.kernels(), ["Map"]);
    }
}

#[test]
fn dequantised_bytes_are_summed_as_integers() {
    for (dtype, shape, axes) in [
        (U8, [3, 700, 2], vec![1, 2]),
        (I8, [3, 700, 2], vec![1, 2]),
        (U8, [2, 600, 3], vec![1]),
        (I8, [2, 9, 300], vec![1]),
        (U8, [5, 4, 3], vec![0, 2]),
    ] {
        let mut t = Test::default();
        let x = t.input(dtype, &shape);
        let x = dequantized(&mut t, x, 0.25);
        t.output(Op::Reduce { op: ReduceOp::Sum, axes }, &[x]);
        assert_eq!(t.kernels()[0], "ByteSums");
    }
}

#[test]
fn a_short_axis_that_operands_turn_or_repeat_is_mapped_in_one_step() {
    for [rows, parts, columns] in [[70, 2, 32], [9, 3, 37], [8, 4, 5000]] {
        let mut t = Test::default();
        let (x, angles) =
            (t.input(F32, &[2, rows, parts, columns]), t.input(F32, &[rows, 1, columns]));
        let backwards = serigraph_graph::SliceAxis { start: parts - 1, step: -1, len: parts };
        let turned = t.b.slice_axis(x, 2, backwards).unwrap();
        let product = t.b.binary(BinaryOp::Mul, turned, angles).unwrap();
        t.output(Op::Binary(BinaryOp::Add), &[x, product]);
        assert_eq!(t.kernels(), ["Map"]);
    }
}

#[test]
fn a_matrix_that_many_rows_take_is_packed_once() {
    for (rows, kernels) in [(800, &["PackPanels", "Gemm"][..]), (700, &["Gemm"])] {
        let mut t = Test::default();
        let (a, b) = (t.input(F32, &[rows, 101]), t.input(F32, &[250, 101]));
        let b = t.b.transpose_matrices(b).unwrap();
        t.output(Op::MatMul, &[a, b]);
        assert_eq!(t.kernels(), kernels);
    }
}

#[test]
fn weights_of_16_bits_are_widened_for_any_rows_and_columns() {
    for dtype in [DType::F16, DType::BF16] {
        for (rows, columns) in (1..=7).zip([151, 64, 100, 112, 72, 81, 130]) {
            let mut t = Test::default();
            let stored = if rows % 2 == 0 { dtype } else { F32 };
            let (a, b) = (t.input(F32, &[rows, 401]), t.weight(stored, &[401, columns]));
            let b = t.b.cast(b, dtype).and_then(|b| t.b.cast(b, F32)).unwrap();
            t.output(Op::MatMul, &[a, b]);
            assert_eq!(t.kernels(), ["Gemm"]);
        }
    }
}

#[test]
fn what_a_sum_reaches_back_for_is_stored_though_a_chain_also_reads_it() {
    let mut t = Test::default();
    let (x, y) = (t.input(U8, &[3, 40]), t.input(U8, &[3, 40]));
    let wide = t.b.binary(BinaryOp::Add, x, y).and_then(|sum| t.b.cast(sum, I32)).unwrap();
    t.output(Op::Reduce { op: ReduceOp::Sum, axes: vec![1] }, &[wide]);
    t.output(Op::Binary(BinaryOp::Mul), &[wide, wide]);

    let (table, index) = (t.input(F32, &[128]), t.input(I8, &[3, 40]));
    let weights = t.input(F32, &[3, 40]);
    let weights = t.b.binary(BinaryOp::Mul, weights, weights).unwrap();
    let picked = t.b.push(Op::Gather { axis: 0 }, &[table, index]).unwrap();
    let terms = t.b.binary(BinaryOp::Mul, picked, weights).unwrap();
    t.output(Op::Reduce { op: ReduceOp::Sum, axes: vec![0] }, &[terms]);
    t.output(Op::Binary(BinaryOp::Add), &[terms, terms]);
    let kernels = t.kernels();
    assert!(["ByteSums", "WeightedSum"].iter().all(|kind| kernels.iter().any(|own| own == kind)));
}

#[test]
fn joins_that_repeat_a_join_are_not_multiplied_out() {
    let mut t = Test::default();
    let x = t.input(U8, &[1]);
    let x = dequantized(&mut t, x, 0.5);
    let y = (0..3).try_fold(x, |x, _| t.b.push(Op::Concat { axis: 0 }, &[x; 20])).unwrap();
    output_bytes(&mut t, y, U8);
    assert_eq!(t.kernels(), ["Map", "Map"]);
}

#[test]
fn an_activation_between_8_bit_layers_is_a_table() {
    let mut t = Test::default();
    let (x, zero) = (t.input(U8, &[13, 9]), t.input(U8, &[13, 1]));
    let operands = [x, t.weight(I8, &[9, 70]), zero, t.weight(I8, &[1, 70])];
    let sums = t.b.push(Op::QuantizedMatMul(F32), &operands).unwrap();
    let rounded = |t: &mut Test, x: Value, [by, scale]: [f64; 2]| {
        let by = t.b.scalar(F32, Scalar::Float(by)).unwrap();
        let zero = t.b.scalar(U8, Scalar::Int(33)).unwrap();
        let bytes = t.b.elementwise(Op::Quantize, &[x, by, zero]).unwrap();
        dequantized(t, bytes, scale)
    };
    let x = rounded(&mut t, sums, [512.0, 0.0625]);
    let gate = t.b.unary(serigraph_graph::UnaryOp::Sigmoid, x).unwrap();
    let gate = rounded(&mut t, gate, [1.0 / 128.0; 2]);
    let gated = t.b.binary(BinaryOp::Mul, x, gate).unwrap();
    let (gated, residual) = (rounded(&mut t, gated, [0.125; 2]), t.input(U8, &[13, 70]));
    let residual = dequantized(&mut t, residual, 0.25);
    let sum = t.b.binary(BinaryOp::Add, gated, residual).unwrap();
    output_bytes(&mut t, sum, U8);
    assert_eq!(t.kernels(), ["IntegerGemm", "Lookup", "Map"]);
}
