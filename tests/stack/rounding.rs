//! Results that a needless rounding would ruin.

use serigraph::core::{Scalar, TensorInfo};
use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Tensor};

use crate::support::{ints, session};

fn tensor(dtype: DType, shape: &[usize], value: impl Fn(usize) -> f64) -> Tensor {
    Tensor::from_fn(TensorInfo::new(dtype, shape).unwrap(), |at| Scalar::Float(value(at))).unwrap()
}

/// The `y` that `nodes` make of `x`.
fn run(nodes: &str, weights: &[(&str, Tensor)], x: &Tensor) -> Vec<f64> {
    let axes = &["rows", "a", "b", "c"][..x.info().rank()];
    let writer = ModelWriter::new(23).input("x", x.info().dtype(), axes);
    let writer = weights.iter().fold(writer, |writer, (name, w)| writer.weight(name, w));
    let model = writer.nodes(&nodes.replace("; ", "\n")).finish(&["y"]);
    let outputs = session(&model, "").run([("x", x)]).unwrap();
    outputs.get("y").unwrap().scalars().map(Scalar::to_f64).collect()
}

#[test]
fn no_operator_rounds_to_16_bits_but_a_cast() {
    // Neither type holds `s`, which is `x + 1`.
    for (dtype, to) in [(DType::F16, 10), (DType::BF16, 16)] {
        let x = tensor(dtype, &[1, 1, 2, 2], |_| 4096.0);
        let weights = [("one", tensor(dtype, &[], |_| 1.0)), ("last", ints(&[1], &[-1]))];
        for (nodes, want) in [
            ("t = ReduceMean s last", 1.0),
            ("t = GlobalAveragePool s", 1.0),
            ("t = AveragePool s kernel_shape=2,2", 1.0),
            ("t = LeakyRelu s", 1.0),
            ("t = Mean s s", 1.0),
            ("t = Softplus s", 1.0),
            (&format!("w = Cast s to=1; t = Cast w to={to}"), 0.0),
            ("w = Cast s to=1; t = CastLike w x", 0.0),
        ] {
            let y = run(&format!("s = Add x one; {nodes}; y = Sub t x"), &weights, &x);
            assert_eq!(y, [want; 4], "{dtype}: {nodes}");
        }
    }
}

#[test]
fn squares_constants_and_shapes_may_pass_the_range_of_float16() {
    let half = |number| tensor(DType::F16, &[], move |_| number);
    let weights = [("k", half(1000.0)), ("tiny", half(1e-4)), ("last", ints(&[1], &[-1]))];
    let x = tensor(DType::F16, &[1, 2], |at| [1000.0, -1000.0][at]);
    for nodes in [
        "q = Mul x x; m = ReduceMean q last; p = Add m tiny; r = Sqrt p; y = Div x r",
        "q = Mul k k; p = Mul x k; y = Div p q",
        "q = Mul k k; h = Div q k; n = Div h k; i = Cast n to=7; t = Mul i last; \
         f = Reshape x t; y = Div f k",
    ] {
        assert_eq!(run(nodes, &weights, &x), [1.0, -1.0], "{nodes}");
    }
}

#[test]
fn a_flat_line_is_normalised_to_zero() {
    const SPELLED: &str =
        "m = ReduceMean x down; d = Sub x m; q = Mul d d; v = ReduceMean q down; p = Add v epsilon";
    for level in [777.0, 4321.7, -3e20] {
        let filled = |shape: &[usize], number| tensor(DType::F32, shape, move |_| number);
        let weights = [
            ("row", filled(&[7], 1.0)),
            ("ones", filled(&[2], 1.0)),
            ("zeros", filled(&[2], 0.0)),
            ("levels", filled(&[2], level)),
            ("epsilon", filled(&[], 1e-5)),
            ("down", ints(&[1], &[2])),
        ];
        for nodes in [
            "y = LayerNormalization x row axis=2",
            "y = InstanceNormalization x ones zeros",
            "y = GroupNormalization x ones zeros num_groups=1",
            "y = MeanVarianceNormalization x",
            "y = BatchNormalization x ones zeros levels zeros",
            "y = BatchNormalization x ones zeros zeros ones training_mode=1",
            &format!("{SPELLED}; r = Sqrt p; y = Div d r"),
            &format!("{SPELLED}; r = Sqrt p; s = Div x r; t = Div m r; y = Sub s t"),
        ] {
            let y = run(nodes, &weights, &filled(&[1, 2, 201, 7], level));
            assert!(y.iter().all(|&y| y == 0.0), "{level}: {} from {nodes}", y[0]);
        }
    }
}

#[test]
fn a_line_that_varies_in_its_last_bit_is_normalised_about_its_true_mean() {
    let x = tensor(DType::F32, &[1, 200], |at| 8_388_608.0 + (at % 2) as f64);
    let gain = [("gain", tensor(DType::F32, &[200], |_| 1.0))];
    let y = run("y = LayerNormalization x gain epsilon=0.0", &gain, &x);
    assert_eq!(y, [-1.0, 1.0].repeat(100));
}

#[test]
fn curves_through_zero_keep_their_slope_there() {
    let x = tensor(DType::F32, &[3], |at| [-1e-6, -1e-9, -1e-30][at]);
    let erf = std::f64::consts::FRAC_2_SQRT_PI;
    for (operator, slope) in
        [("Erf", erf), ("Elu", 1.0), ("Celu", 1.0), ("Selu", 1.758_099_3), ("Gelu", 0.5)]
    {
        let y = run(&format!("f = {operator} x; y = Div f x"), &[], &x);
        assert!(y.iter().all(|y| (y - slope).abs() < 2e-6), "{operator}: {y:?}");
    }
    let zero = tensor(DType::F32, &[1], |_| 0.0);
    assert_eq!(run("t = Tanh x; y = Reciprocal t", &[], &zero), [f64::INFINITY]);
}
