//! A small encoder, spelled as PyTorch's opset 11 exporter spells it.

use serigraph::graph::{Op, Primitive, UnaryOp};
use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Tensor};

use crate::support::{Spy, floats, ints, run_checked, scalar, session};

const NODES: &str = "
    mask4 = Unsqueeze mask axes=1,2
    keep = Cast mask4 to=1
    hide = Sub one keep
    bias = Mul hide lowest
    x = Gather embeddings ids
    q = MatMul x wq
    k = MatMul x wk
    v = MatMul x wv
    q4 = Reshape q heads
    k4 = Reshape k heads
    v4 = Reshape v heads
    qt = Transpose q4 perm=0,2,1,3
    kt = Transpose k4 perm=0,2,3,1
    vt = Transpose v4 perm=0,2,1,3
    raw = MatMul qt kt
    scaled = Div raw root_depth
    scores = Add scaled bias
    shares = Softmax scores axis=3
    mixed = MatMul shares vt
    tokens = Transpose mixed perm=0,2,1,3
    merged = Reshape tokens width
    up = MatMul merged w_up
    biased = Add b_up up
    narrow = Div biased root_two
    erf = Erf narrow
    gate = Add erf one
    gated = Mul biased gate
    gelu = Mul gated half
    down = MatMul gelu w_down
    sum = Add down x
    mean = ReduceMean sum axes=-1,
    centered = Sub sum mean
    squares = Pow centered two
    variance = ReduceMean squares axes=-1,
    padded = Add variance epsilon
    deviation = Sqrt padded
    normal = Div centered deviation
    y = Mul normal gain";

pub(crate) fn encoder() -> Vec<u8> {
    let small = |shape: &[usize], by: f32| {
        Tensor::new(
            shape,
            floats(shape).as_slice::<f32>().unwrap().iter().map(|x| x * by).collect(),
        )
        .unwrap()
    };
    let weights = [
        ("embeddings", floats(&[50, 24])),
        ("wq", small(&[24, 24], 0.3)),
        ("wk", small(&[24, 24], -0.2)),
        ("wv", small(&[24, 24], 0.25)),
        ("w_up", small(&[24, 80], 0.2)),
        ("w_down", small(&[80, 24], 0.1)),
        ("b_up", floats(&[80])),
        ("gain", floats(&[24])),
        ("heads", ints(&[4], &[0, 0, 3, 8])),
        ("width", ints(&[3], &[0, 0, 24])),
    ];
    let numbers =
        [("one", 1.0), ("two", 2.0), ("half", 0.5), ("lowest", f32::MIN), ("epsilon", 1e-12)];
    let numbers =
        numbers.into_iter().chain([("root_two", 2f32.sqrt()), ("root_depth", 8f32.sqrt())]);
    let writer = ModelWriter::new(11).input("ids", DType::I64, &["rows", "len"]).input(
        "mask",
        DType::I64,
        &["rows", "len"],
    );
    let all = weights.into_iter().chain(numbers.map(|(name, number)| (name, scalar(number))));
    all.fold(writer, |writer, (name, tensor)| writer.weight(name, &tensor))
        .nodes(NODES)
        .finish(&["y"])
}

/// Tokens, and a mask that pads each row by a different amount.
pub(crate) fn text(rows: usize, len: usize) -> [(&'static str, Tensor); 2] {
    let ids: Vec<_> = (0..rows * len).map(|i| (i * 7 % 50) as i64).collect();
    let mask: Vec<_> = (0..rows * len).map(|i| i64::from(i % len < len - i / len % len)).collect();
    [("ids", ints(&[rows, len], &ids)), ("mask", ints(&[rows, len], &mask))]
}

#[test]
fn it_gives_the_plain_answer_for_any_shape_and_split() {
    let model = encoder();
    for options in ["", "microBatchSize = 2\nthreads = 3", "constantWeights = false"] {
        let session = session(&model, options);
        for (rows, len) in [(1, 1), (1, 19), (3, 3), (5, 8), (4, 1), (2, 70)] {
            run_checked(&session, &model, &text(rows, len));
        }
    }
}

#[test]
fn its_whole_forms_are_recognised_and_its_views_and_chains_cost_no_step() {
    let model = encoder();
    let (session, spy) = Spy::on(&model, "");
    let plan = run_checked(&session, &model, &text(2, 9));
    let graph = &spy.lowered.lock().unwrap()[0];
    let named =
        |name: &str| graph.nodes().iter().rfind(|node| &*node.origin().name == name).unwrap().op();
    assert_eq!(named("mixed").primitive(), Primitive::Attention);
    assert_eq!(named("normal").primitive(), Primitive::Normalize);
    assert_eq!(*named("gelu"), Op::Unary(UnaryOp::Gelu));
    // The mask, the embedding, five products, the attention and the normalisation.
    assert_eq!(plan.steps, 9);
    assert_eq!(plan.in_place_weight_bytes, 50 * 24 * 4);
}

#[test]
fn a_new_shape_packs_no_weight_again() {
    let model = encoder();
    let (session, spy) = Spy::on(&model, "");
    run_checked(&session, &model, &text(2, 9));
    let packed = spy.packed.lock().unwrap().len();
    // More shapes than a session remembers.
    for len in 1..=300 {
        session.prepare(crate::support::named(&text(1, len))).unwrap();
    }
    run_checked(&session, &model, &text(2, 9));
    assert_eq!((spy.programs(), spy.packed.lock().unwrap().len()), (302, packed));
}
