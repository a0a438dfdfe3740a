//! Every spelling of an 8-bit product reaches the integer kernel, and gives the reference's answer
//! on each instruction set.

use serigraph::core::Scalar;
use serigraph::{DType, Tensor, TensorInfo};

use crate::kernels::{checked, count, model_of};
use crate::support::{Inputs, builder, floats, ints, model, scalar};

/// Seeded levels, of which half are the type's extremes.
fn levels(dtype: DType, shape: &[usize], seed: u64) -> Tensor {
    let (mut rng, lowest) = (fastrand::Rng::with_seed(seed), -128 * i128::from(dtype.is_signed()));
    let level = |_| Scalar::Int(lowest + rng.i128(-128..384).clamp(0, 255));
    Tensor::from_fn(TensorInfo::new(dtype, shape).unwrap(), level).unwrap()
}

fn scales(shape: &[usize]) -> Tensor {
    let scale = |at: usize| Scalar::Float((1 + at % 7) as f64 / 4096.0);
    Tensor::from_fn(TensorInfo::new(DType::F32, shape).unwrap(), scale).unwrap()
}

#[track_caller]
fn in_integers(nodes: &str, inputs: &Inputs<'_>, weights: &Inputs<'_>) -> Vec<String> {
    let kinds = checked(nodes, inputs, weights);
    assert_eq!((count(&kinds, "IntegerGemm"), count(&kinds, "Gemm")), (1, 0), "{kinds:?}");
    kinds
}

#[test]
fn integer_products_are_exact_at_the_edges_of_tiles_for_any_signs_and_zero_points() {
    let sizes = [[1, 1, 2], [2, 3, 9], [3, 4, 16], [4, 7, 31], [5, 8, 48], [6, 13, 64], [7, 5, 65]];
    let large = [[2, 257, 130], [1, 3400, 70], [200, 8, 70], [3, 12, 1100]];
    for (seed, [m, k, n]) in (0..).zip(sizes.into_iter().chain(large).chain(sizes)) {
        let [left, right] = [1, 2].map(|bit| if seed & bit == 0 { DType::U8 } else { DType::I8 });
        let (zeros, rows, columns) = match seed % 5 {
            0 => ("", 1, 1),
            1 => ("za", 1, 1),
            2 => ("za zb", 1, 1),
            3 => ("_ zb", 1, n),
            _ => ("za zb", m, n),
        };
        let inputs = [("a", levels(left, &[m, k], seed)), ("za", levels(left, &[rows], seed + 1))];
        let weights =
            [("b", levels(right, &[k, n], seed + 2)), ("zb", levels(right, &[columns], seed + 3))];
        in_integers(&format!("y = MatMulInteger a b {zeros}"), &inputs, &weights);
    }
}

#[test]
fn operands_may_be_batches_vectors_and_views() {
    let product = "y = MatMulInteger a b za zb";
    let turned = "c = Transpose a perm=0,2,1\nd = Transpose b perm=0,2,1\n";
    let turned = format!("{turned}y = MatMulInteger c d za zb");
    let cases: [(&str, [&[usize]; 4]); 7] = [
        (product, [&[2, 3, 300], &[300, 20], &[], &[20]]),
        (product, [&[2, 7, 9], &[2, 9, 20], &[2, 7, 1], &[2, 1, 20]]),
        (product, [&[3, 2, 300], &[1, 300, 5], &[], &[]]),
        (product, [&[2, 9], &[3, 9, 5], &[2], &[]]),
        (product, [&[300], &[300, 5], &[], &[5]]),
        (product, [&[4, 300], &[300], &[], &[]]),
        (&turned, [&[2, 9, 7], &[2, 20, 9], &[], &[20]]),
    ];
    for (nodes, shapes) in cases {
        let tensor = |at: usize| levels([DType::U8, DType::I8][at % 2], shapes[at], at as u64);
        let all = [("a", tensor(0)), ("b", tensor(1)), ("za", tensor(2)), ("zb", tensor(3))];
        for given in [1, 4] {
            in_integers(nodes, &all[..given], &all[given..]);
        }
    }
}

fn layer_weights(depth: usize) -> [(&'static str, Tensor); 12] {
    [
        ("b", levels(DType::I8, &[depth, 70], 1)),
        ("turned", levels(DType::I8, &[70, depth], 2)),
        ("sb", scales(&[70])),
        ("zb", levels(DType::I8, &[70], 3)),
        ("deep_scales", scales(&[depth])),
        ("s", scalar(1.0 / 128.0)),
        ("z", Tensor::new([], vec![131u8]).unwrap()),
        ("sy", scalar(1.0 / 16.0)),
        ("bias", floats(&[70])),
        ("residual", floats(&[2, 7, 70])),
        ("flat", ints(&[2], &[14, -1])),
        ("w", floats(&[depth, 70])),
    ]
}

const STATIC: &str = "q = QuantizeLinear x s z\nd = DequantizeLinear q s z\n";

#[test]
fn each_spelling_of_a_quantised_layer_is_one_integer_step() {
    let dynamic = "q sa za = DynamicQuantizeLinear x\n";
    let spellings = [
        format!(
            "{dynamic}i = MatMulInteger q b za zb\nf = Cast i to=1\nboth = Mul sa sb\n\
             g = Mul f both\nh = Add bias g\nr = Add h residual\ny = Gelu r"
        ),
        format!("{dynamic}y = com.microsoft.MatMulIntegerToFloat q b sa sb za zb bias"),
        "y = com.microsoft.DynamicQuantizeMatMul x b sb zb bias".into(),
        "q = QuantizeLinear x s z\ny = QLinearMatMul q s z b sb zb sy z".into(),
        format!("{STATIC}e = DequantizeLinear b sb zb\np = MatMul d e\ny = Add p bias"),
        format!(
            "{STATIC}e = DequantizeLinear turned sb zb axis=0\nf = Reshape d flat\n\
             y = Gemm f e bias transB=1"
        ),
        format!("{STATIC}v = QuantizeLinear w s z\ne = DequantizeLinear v s z\ny = MatMul d e"),
    ];
    for (nodes, depth) in spellings.iter().flat_map(|nodes| [(nodes, 24), (nodes, 300)]) {
        let kinds = in_integers(nodes, &[("x", floats(&[2, 7, depth]))], &layer_weights(depth));
        assert_eq!(count(&kinds, "Extremes"), usize::from(nodes.contains("Dynamic")), "{kinds:?}");
        assert_eq!(count(&kinds, "PackPanels") + count(&kinds, "TypedMap"), 0, "{kinds:?}");
    }
}

#[test]
fn a_quantised_convolution_adds_its_bias_before_it_scales() {
    // A sum times 0.1 is often a tie, which any other order of operations would move.
    let bias = Tensor::new([32], Vec::from_iter((0..32).map(|at| 37 * at - 500))).unwrap();
    let ones = Tensor::new([32, 1, 1, 1], vec![3i8; 32]).unwrap();
    for scales in [scalar(0.1), Tensor::new([32], vec![0.1f32; 32]).unwrap()] {
        let x = Tensor::new([1, 1, 1, 256], Vec::from_iter(0..=255u8)).unwrap();
        let weights = [
            ("w", ones.clone()),
            ("bias", bias.clone()),
            ("sw", scales),
            ("one", scalar(1.0)),
            ("z", Tensor::new([], vec![60u8]).unwrap()),
            ("zw", Tensor::new([], vec![0i8]).unwrap()),
        ];
        in_integers("y = QLinearConv x one z w sw zw one z bias", &[("x", x)], &weights);
    }
}

#[test]
fn a_bias_that_cancels_a_large_sum_leaves_the_exact_rest() {
    let weights = [
        ("w", Tensor::new([1, 4097, 1, 1], vec![127i8; 4097]).unwrap()),
        ("bias", Tensor::new([1], vec![51 - 4097 * 127 * 255]).unwrap()),
        ("one", scalar(1.0)),
        ("z", Tensor::new([], vec![0u8]).unwrap()),
        ("zw", Tensor::new([], vec![0i8]).unwrap()),
    ];
    let inputs = [("x", Tensor::new([1, 4097, 1, 1], vec![255u8; 4097]).unwrap())];
    let nodes = "y = QLinearConv x one z w one zw one z bias";
    in_integers(nodes, &inputs, &weights);
    let session = builder("").build(model(&model_of(nodes, &inputs, &weights))).unwrap();
    assert_eq!(session.run(inputs).unwrap().get("y").unwrap().bytes(), [51]);
}

#[test]
fn a_depthwise_layer_between_quantised_ones_is_one_step() {
    let weights = [
        ("w", levels(DType::I8, &[32, 5, 1, 1], 1)),
        ("d", levels(DType::I8, &[32, 1, 3, 3], 2)),
        ("sw", scales(&[32])),
        ("s", scalar(0.5)),
        ("z", Tensor::new([], vec![60u8]).unwrap()),
        ("zw", Tensor::new([], vec![0i8]).unwrap()),
    ];
    let nodes = "a = QLinearConv x s z w sw zw s z\ny = QLinearConv a s z d sw zw s z group=32 pads=1,1,1,1";
    let mut kinds = checked(nodes, &[("x", levels(DType::U8, &[2, 5, 6, 7], 3))], &weights);
    kinds.retain(|kind| kind != "Copy");
    kinds.sort();
    assert_eq!(kinds, ["Conv", "IntegerGemm"]);
}

#[test]
fn products_that_integers_cannot_do_stay_in_floats() {
    let near_misses = [
        format!("{STATIC}e = DequantizeLinear b deep_scales axis=0\ny = MatMul d e"),
        "e = DequantizeLinear b sb zb\ny = MatMul x e".into(),
        format!("{STATIC}c = Cast b to=1\ne = Sub c s\ny = MatMul d e"),
        format!("{STATIC}c = Cast b to=1\ne = Sub c bias\ny = MatMul d e"),
    ];
    for nodes in near_misses {
        let kinds = checked(&nodes, &[("x", floats(&[2, 7, 24]))], &layer_weights(24));
        assert_eq!(count(&kinds, "IntegerGemm"), 0, "{nodes}");
    }
    // Its sum is past `int32`.
    let full = |shape| Tensor::new(shape, vec![255u8; 33_100]).unwrap();
    let nodes = "c = Cast a to=1\nd = Cast b to=1\ny = MatMul c d";
    let bytes = model_of(nodes, &[("a", full([1, 33_100]))], &[("b", full([33_100, 1]))]);
    let outputs = builder("").build(model(&bytes)).unwrap().run([("a", full([1, 33_100]))]);
    assert!(outputs.unwrap().get("y").unwrap().as_slice::<f32>().unwrap()[0] > 2.1e9);
}

#[test]
fn quantisation_rounds_and_saturates_as_the_reference_does() {
    let special = [f32::INFINITY, f32::NEG_INFINITY, -0.0, 1e30, -1e30, f32::NAN, -f32::NAN];
    let finite = Vec::from_iter((-20_000..20_001).map(|at| at as f32 / 64.0));
    let weights = [
        ("s", scalar(0.5)),
        ("signed", Tensor::new([], vec![-7i8]).unwrap()),
        ("unsigned", Tensor::new([], vec![200u8]).unwrap()),
    ];
    let x = [("x", Tensor::new([2, 20_004], [&finite[..], &special].concat()).unwrap())];
    for nodes in [
        "y = QuantizeLinear x s signed",
        "t = Transpose x\ny = QuantizeLinear t s unsigned",
        "y = Cast x to=2",
        "y = Cast x to=3",
    ] {
        let kernel = if nodes.contains("Cast") { "TypedMap" } else { "Map" };
        assert_eq!(count(&checked(nodes, &x, &weights), kernel), 1, "{nodes}");
    }
    let ends = "low = ReduceMin x\nhigh = ReduceMax x\ny = Concat low high axis=0";
    for last in special.into_iter().chain([0.0]) {
        let x = [("x", Tensor::new([2, 20_001], [&finite[..], &[last]].concat()).unwrap())];
        assert_eq!(count(&checked(ends, &x, &[]), "Extremes"), 1);
    }
}
