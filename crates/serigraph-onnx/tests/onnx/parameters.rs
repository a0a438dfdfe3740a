//! Which stored tensors are a layer's own, and why the others are left alone.

use serigraph_core::{DType, Scalar, Tensor, TensorInfo};
use serigraph_onnx::Model;
use serigraph_onnx::proto::{AttributeProto, FunctionProto};
use serigraph_onnx::writer::ModelWriter;

use crate::table::{each, same, tensor};
use crate::{model, writer};

fn made(dtype: DType, shape: &[usize], mut value: impl FnMut(usize) -> f64) -> Tensor {
    let info = TensorInfo::new(dtype, shape).unwrap();
    let values = Vec::from_iter((0..info.elements()).map(&mut value));
    Tensor::from_fn(info, |at| Scalar::Float(values[at])).unwrap()
}

fn drawn(shape: &[usize], seed: u64) -> Tensor {
    let mut random = fastrand::Rng::with_seed(seed);
    made(DType::F32, shape, |_| random.f64() - 0.5)
}

/// `nodes` over the input `a`. The matrices `v` and `w`, the vectors `b` and `g`, the table of
/// positions `p` and the scalar `e` are there to be used, and so is `k`, which is `subject`.
fn layers(nodes: &str, subject: &Tensor) -> ModelWriter {
    let shapes: [(&str, &[usize]); 6] =
        [("v", &[8, 8]), ("w", &[8, 8]), ("b", &[8]), ("g", &[8]), ("p", &[1, 6, 8]), ("e", &[])];
    let writer = writer(18, nodes, "[2,6,8]").weight("k", subject).weight("i", &tensor("i64 1"));
    shapes
        .into_iter()
        .zip(1..)
        .fold(writer, |own, ((name, shape), seed)| own.weight(name, &drawn(shape, seed)))
}

fn left_alone(writer: ModelWriter) -> String {
    let all = model(writer).unwrap().candidates().unwrap().into_iter();
    let all = all.filter(|own| own.name.as_str() != "e");
    let left = all.filter_map(|own| Some(format!("{}:{}", own.name, own.left_alone?.key())));
    Vec::from_iter(left).join(" ")
}

#[test]
fn what_the_graph_shows_to_be_a_layers_own_trains() {
    let rows = [
        // Biases.
        "h = MatMul a w; r = Reshape h i; y = Add k r",
        "h = MatMul a w; j = MatMul a v; s = Add h j; y = Add s k",
        "h = MatMul a w; s = MatMul a h; y = Add s k",
        "h = MatMul a w; y = com.microsoft.BiasGelu h k",
        "c = Concat k b axis=0; u = Unsqueeze c i; y = LSTM a w v u",
        "h = MatMul a w; s = Mul h e; y = Add s k",
        // Class tokens, mask tokens, positions and queries.
        "h = MatMul a w; s = Shape a; t = Expand k s; c = Concat t h axis=1; q = Add c p; y = MatMul q v",
        "h = MatMul a w; c = Concat k h axis=1; y = MatMul c v",
        "h = MatMul a w; c = Less a e; m = Where c k h; y = MatMul m v",
        "h = Conv a w b; r = Relu h; s = Slice p i i; z = Resize s _ _ i; q = Add r z; y = MatMul q v",
        "q = Add a p; y = MatMul q v",
        "n = LayerNormalization p g b; q = MatMul n w; h = MatMul a v; y = MatMul q h",
        // Layer scales.
        "h = Gemm a w b; s = Mul h k; t = Transpose s; y = Add t a",
        "h = Conv a w; s = Mul h k; t = Add s b; r = Relu t; y = Conv r v",
        "h = MatMul a w; r = Relu h; s = Mul k r; t = Mul s e; u = Add b t; z = Add r u; y = MatMul z v",
        // Normalisations that are spelled out.
        "m = ReduceMean a; d = Sqrt m; n = Div a d; s = Mul n k; t = Add s b; y = MatMul t w",
        "m = ReduceMean a; d = Sqrt m; r = Div e d; n = Mul a r; c = Cast n to=1; y = Mul k c",
        "m = ReduceMean a; d = Add m e; r = Pow d e; n = Mul a r; o = Add k e; y = Mul n o",
        "d = ReduceL2 a; c = Clip d e; n = Div a c; s = Mul n k; y = Add s b",
        // Weights that are worked on first.
        "d = ReduceL2 w; n = Div w d; u = Mul n k; y = MatMul a u",
        "l = MatMul v p; u = Add w l; y = MatMul a u",
        "q r = Split w; h = MatMul a q; y = MatMul h r",
    ];
    each(&rows, |nodes| same(left_alone(layers(nodes, &drawn(&[8], 0))).as_str(), ""));
}

#[test]
fn what_prepares_the_input_rescales_the_output_or_is_a_statistic_is_left_alone() {
    let rows = [
        ("s = Sub a k; d = Div s g; y = MatMul d w", "k:input g:input"),
        ("c = Cast a to=1; s = Mul c k; d = Add s g; y = Conv d w b", "k:input g:input"),
        ("s = Sub a p; y = MatMul s w", "p:input"),
        ("m = Gather k i; s = Mul a m; y = MatMul s w", "k:input"),
        ("r = Reciprocal k; s = Mul a r; y = MatMul s w", "k:statistic"),
        ("h = Gemm a w b; s = Mul h k; y = Add s g", "k:output g:output"),
        ("h = MatMul a w; t = Add h b; y = Add t k", "k:output"),
        ("h = Gemm a w b; s = Sigmoid h; t = Add s k; y = Mul t p", "k:output p:output"),
        ("h = MatMul a w; c = Sub h k; s = Mul c g; y = MatMul s v", "k:statistic g:statistic"),
        (
            "h = MatMul a w; c = Sub h p; u = Add k e; d = Sqrt u; n = Div c d; s = Mul n g; y = Add s b",
            "k:statistic p:statistic",
        ),
        (
            "h = MatMul a w; d = Sqrt k; s = Div g d; m = Mul p s; o = Sub b m; t = Mul h s; u = Add t o; y = MatMul u v",
            "k:statistic p:statistic",
        ),
        ("c = Cast a to=1; f = MatMul k c; s = Sin f; y = MatMul s w", "k:formula"),
        ("h = MatMul a w; r = Relu h; s = Mul r k; y = MatMul s v", "k:unproven"),
        ("h = MatMul a w; s = Mul h p; y = MatMul s v", "p:unproven"),
        ("h = MatMul a w; s = Max h k; y = MatMul s v", "k:unproven"),
    ];
    each(&rows, |(nodes, want)| same(left_alone(layers(nodes, &drawn(&[8], 0))).as_str(), want));
}

#[test]
fn masks_are_known_by_their_values() {
    let square =
        |value: fn(usize, usize) -> f64| made(DType::F32, &[8, 8], |at| value(at / 8, at % 8));
    let keeps = square(|row, column| f64::from((row + 2 * column) % 3 == 0));
    let causal = square(|row, column| if column > row { -1e4 } else { 0.0 });
    let rows = [
        ("u = Mul w k; y = MatMul a u", keeps.clone(), "k:mask"),
        ("u = Mul k w; t = Transpose u; y = Gemm a t b", square(|_, _| 1.0), "k:mask"),
        ("c = Cast k to=9; u = Where c w e; y = MatMul a u", keeps.clone(), "k:mask"),
        ("h = MatMul a w; s = Mul h k; y = Add s a", tensor("1 0 1 1"), "k:mask"),
        ("h = MatMul a w; y = Add h k", tensor("0 0 0 -10000"), "k:mask"),
        ("y = Gemm a w k", tensor("bf16 0.5 -1 -10000"), "k:mask"),
        ("h = MatMul a w; y = Add h k", tensor("0 -100 0"), "k:mask"),
        ("h = MatMul a w; m = Slice k i i; s = Add h m; y = MatMul s v", causal.clone(), "k:mask"),
        ("h = MatMul a w; m = Gather k a; y = Add h m", causal, "k:mask"),
        ("h = MatMul k a; y = MatMul h w", keeps, "k:mask"),
        // Parameters start with values like these.
        ("h = MatMul a w; y = Add h k", tensor("0 1 0 0"), ""),
        ("h = MatMul a w; y = Add h k", tensor("-4.6 -4.6"), ""),
        ("h = MatMul a w; y = Add h k", tensor("-20000.5 3"), ""),
        ("h = MatMul a w; s = Mul h k; y = Add s a", tensor("1e-5 1e-5"), ""),
        ("h = MatMul a w; s = Add h k; y = MatMul s v", square(|_, _| 0.0), ""),
        ("y = MatMul a k", square(|row, column| f64::from(row == column)), ""),
    ];
    each(&rows, |(nodes, subject, want)| same(left_alone(layers(nodes, subject)).as_str(), want));
}

#[test]
fn tables_that_a_formula_made_are_known_by_their_values() {
    let wave = |position: usize, feature: usize, is_cosine: bool| {
        let angle = position as f64 / 1e4f64.powf(feature as f64 / 8.0);
        if is_cosine { angle.cos() } else { angle.sin() }
    };
    let woven = |at: usize| wave(at / 16, at % 16 / 2, at % 2 == 1);
    let noise = drawn(&[20, 16], 9);
    let noise = Vec::from_iter(noise.scalars().map(Scalar::to_f64));
    let tables = [
        (made(DType::F32, &[1, 20, 16], woven), "k:formula"),
        (made(DType::F16, &[20, 1, 16], woven), "k:formula"),
        (made(DType::BF16, &[20, 16], woven), "k:formula"),
        (made(DType::F32, &[3, 16], woven), "k:formula"),
        (
            made(DType::F32, &[20, 16], |at| 0.1 * wave(at / 16 + 2, at % 8, at % 16 > 7)),
            "k:formula",
        ),
        (made(DType::F32, &[20, 8], |at| wave(at / 8, at % 8, false)), "k:formula"),
        (made(DType::F32, &[20, 16], |at| if at / 16 == 1 { 0.0 } else { woven(at) }), "k:formula"),
        (made(DType::F32, &[1, 16, 20], |at| woven(at % 20 * 16 + at / 20)), "k:formula"),
        // The rows and the columns of a grid of 3 by 3.
        (
            made(DType::F32, &[9, 16], |at| {
                wave(if at % 16 < 8 { at / 48 } else { at / 16 % 3 }, at % 8 / 2, at % 2 == 1)
            }),
            "k:formula",
        ),
        (made(DType::F32, &[20, 16], |at| woven(at) + 0.1 * noise[at]), ""),
        (made(DType::F32, &[20, 16], |at| 1e-4 * noise[at]), ""),
    ];
    for nodes in ["h = MatMul a w; s = Add h k; y = MatMul s v", "t = Gather k a; y = MatMul t v"] {
        each(&tables, |(table, want)| same(left_alone(layers(nodes, table)).as_str(), want));
    }
    let distances = made(DType::F32, &[8, 8], |at| -0.25 * (at / 8).abs_diff(at % 8) as f64);
    let bank =
        made(DType::F32, &[8, 4], |at| (1.0 - (at / 4).abs_diff(at % 4 * 2) as f64 / 1.5).max(0.0));
    let rows =
        [("h = MatMul a w; s = Add h k; y = MatMul s v", distances), ("y = MatMul a k", bank)];
    each(&rows, |(nodes, table)| same(left_alone(layers(nodes, table)).as_str(), "k:formula"));
}

#[test]
fn fixed_filters_and_mean_images_of_any_rank_are_left_alone() {
    let outer = |down: [f64; 3], across: [f64; 3]| {
        made(DType::F32, &[2, 1, 3, 3], move |at| down[at / 3 % 3] * across[at % 3])
    };
    let filters = [
        (outer([0.27, 0.46, 0.27], [0.27, 0.46, 0.27]), "k:formula"),
        (outer([1.0, 2.0, 1.0], [-1.0, 0.0, 1.0]), "k:formula"),
        (drawn(&[2, 1, 3, 3], 7), ""),
    ];
    let nodes = "h = MatMul a w; s = Conv h k; y = MatMul s v";
    each(&filters, |(filter, want)| same(left_alone(layers(nodes, filter)).as_str(), want));
    assert_eq!(left_alone(layers("s = Add a k; y = Conv s w", &drawn(&[3, 6, 8], 7))), "k:input");
}

#[test]
fn a_layer_is_seen_whole_across_functions_and_subgraphs() {
    let function = |operator: &str| FunctionProto {
        name: operator.into(),
        domain: "own".into(),
        input: ["x", "t"].map(Into::into).into(),
        output: vec!["z".into()],
        node: ModelWriter::new(18).nodes(&format!("z = {operator} x t")).graph.node,
        ..FunctionProto::default()
    };
    let nodes = "s = own.Add a k; h = own.MatMul s w; y = own.Add h b";
    let mut calling = layers(nodes, &drawn(&[8], 0));
    calling.functions = ["Add", "MatMul"].map(function).into();
    assert_eq!(left_alone(calling), "k:input");

    let mut branching = layers("y = If a", &drawn(&[8], 0));
    let body = ModelWriter::new(18).nodes("s = Mul a k\nh = MatMul s w\nz = Add h b").graph;
    let g = Some(Box::new(body));
    branching.graph.node[0]
        .attribute
        .push(AttributeProto { g, ..AttributeProto::named("then_branch") });
    assert_eq!(left_alone(branching), "k:input");
}

#[test]
fn a_matrix_that_is_stored_twice_is_tied_until_it_is_untied() {
    let (rows, columns) = (300, 260);
    let table = drawn(&[rows, columns], 0);
    let values = Vec::from_iter(table.scalars().map(Scalar::to_f64));
    let turned = |flaw: usize| {
        made(DType::F32, &[columns, rows], |at| {
            if at == flaw { 0.0 } else { values[at % rows * columns + at / rows] }
        })
    };
    let both = |table: &Tensor, copy: &Tensor| {
        let writer = writer(18, "h = Gather table a; y = MatMul h copy", "i64[2]");
        model(writer.weight("copy", copy).weight("table", table)).unwrap()
    };
    let ties = |model: Model| {
        let ties = model.ties(&model.candidates().unwrap()).unwrap().into_iter();
        Vec::from_iter(ties.map(|tie| format!("{} {} {}", tie.original, tie.copy, tie.transposed)))
    };
    assert_eq!(ties(both(&table, &turned(usize::MAX))), ["table copy true"]);
    assert_eq!(ties(both(&table, &table)), ["table copy false"]);
    assert!(ties(both(&table, &turned(rows * columns - 2))).is_empty());
    assert!(ties(both(&table, &table).untied().unwrap()).is_empty());
    let zeros = made(DType::F32, &[4, 4], |_| 0.0);
    assert!(ties(both(&zeros, &zeros)).is_empty());
}
