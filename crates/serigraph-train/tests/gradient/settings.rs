//! What each setting changes in the graph, and that none changes the gradients.

use std::collections::BTreeSet;
use std::sync::Arc;

use serigraph_core::{DType, TensorInfo};
use serigraph_graph::BinaryOp::{Add, Less, Max, Mul};
use serigraph_graph::passes::simplify;
use serigraph_graph::{
    Distribution, Graph, Node, Op, Origin, Placement, Primitive, Real, UnaryOp, Value,
};
use serigraph_options::AutodiffStitchStrategy as Stitch;
use serigraph_options::GradientTensorTrackingMethod as Method;
use serigraph_options::RecomputationType as Recompute;
use serigraph_train::{Backward, TrainError, Watch, differentiate};

use crate::case::{Built, Case, CaseBuilder, SEED, compare, floats};

const TOKENS: usize = 8;
const WIDTH: usize = 4;
const STATE: [usize; 2] = [TOKENS, WIDTH];

fn linear(d: &mut CaseBuilder, x: Value, columns: usize) -> Built {
    let (w, bias) = (d.weight(&[d.b.graph().shape(x)[1], columns]), d.weight(&[columns]));
    let product = d.b.push(Op::MatMul, &[x, w])?;
    d.b.binary(Add, product, bias)
}

fn layer(d: &mut CaseBuilder, x: Value) -> Built {
    let normal = d.b.push(Op::Normalize { axis: 1, epsilon: Real(0.1), centered: true }, &[x])?;
    let gain = d.weight(&[WIDTH]);
    let normal = d.b.binary(Mul, normal, gain)?;
    let operands = [linear(d, normal, WIDTH)?, linear(d, normal, WIDTH)?, normal];
    let mixed = d.b.push(Op::Attention { scale: Real(0.5), guarded: false }, &operands)?;
    let hidden = linear(d, mixed, 3 * WIDTH).and_then(|x| d.b.unary(UnaryOp::Gelu, x))?;
    let change = linear(d, hidden, WIDTH)?;
    d.b.binary(Add, x, change)
}

/// A transformer whose table is also its head. With `stages`, each has as many layers.
fn transformer(layers: u32, stages: Option<u32>) -> Case {
    let mut d = CaseBuilder::new(DType::F64, 5);
    let enter = |d: &mut CaseBuilder, layer: u32| {
        let mut placement = Placement::default();
        placement.stage = stages.map(|stages| layer * stages / layers);
        placement.device = placement.stage;
        d.b.set_origin(Origin::new(format!("layer {layer}"), placement));
    };
    enter(&mut d, 0);
    let table = d.weight(&[5, WIDTH]);
    let ids = d.indices(&[TOKENS], &[0.0, 3.0, 3.0, -1.0, 1.0, 0.0, 4.0, 1.0]);
    let mut x = d.b.push(Op::Gather { axis: 0 }, &[table, ids]).unwrap();
    for number in 0..layers {
        enter(&mut d, number);
        x = layer(&mut d, x).unwrap();
    }
    let head = d.b.transpose_matrices(table).unwrap();
    let logits = d.b.push(Op::MatMul, &[x, head]).unwrap();
    let chances = d.b.push(Op::Softmax { axis: 1, log: true }, &[logits]).unwrap();
    d.weigh(chances)
}

/// The graph as it is lowered.
fn built(case: &Case, settings: Backward<'_>) -> Graph {
    simplify(&case.differentiate(&settings).graph).unwrap()
}

fn is_forward(node: &Node) -> bool {
    node.origin().placement.phase.is_none()
}

fn stored(graph: &Graph, mut value: Value) -> Value {
    while graph.producer(value).op().is_view() {
        value = graph.producer(value).inputs()[0];
    }
    value
}

/// The values that the forward pass computes, and the backward pass reads.
fn kept(graph: &Graph) -> BTreeSet<Value> {
    let backward = graph.nodes().iter().filter(|node| !is_forward(node));
    let read = backward.flat_map(Node::inputs).map(|&value| stored(graph, value));
    let is_computed = |node: &Node| is_forward(node) && !node.inputs().is_empty();
    read.filter(|&value| is_computed(graph.producer(value))).collect()
}

fn kept_bytes(graph: &Graph) -> usize {
    kept(graph).into_iter().map(|value| graph.info(value).bytes()).sum()
}

/// The most bytes of computed values that wait for a reader, with the nodes in their order.
fn peak(graph: &Graph) -> usize {
    let mut ends = Vec::from_iter(0..graph.value_count());
    for (at, node) in graph.nodes().iter().enumerate() {
        node.inputs().iter().for_each(|&input| ends[stored(graph, input).index()] = at);
    }
    let computed = graph.nodes().iter().filter(|n| !n.inputs().is_empty() && !n.op().is_view());
    let live = |at: usize| {
        let values = computed.clone().map(Node::result);
        let waiting = values.filter(|value| (value.index()..=ends[value.index()]).contains(&at));
        waiting.map(|value| graph.info(value).bytes()).sum()
    };
    (0..graph.value_count()).map(live).max().unwrap()
}

fn count(graph: &Graph, primitive: Primitive) -> usize {
    graph.nodes().iter().filter(|node| node.op().primitive() == primitive).count()
}

const RECOMPUTATIONS: [Recompute; 5] = [
    Recompute::None,
    Recompute::NormOnly,
    Recompute::Standard,
    Recompute::Pipeline,
    Recompute::RecomputeAll,
];

const STITCHES: [Stitch; 4] = [
    Stitch::RecomputeMinimal,
    Stitch::RecomputeAllNonInputs,
    Stitch::AddFwdOutputs,
    Stitch::SafeAddFwdOutputs,
];

/// Every combination of the settings that leave the gradients as they are.
pub(crate) fn variants(case: &Case) -> Vec<Backward<'_>> {
    let mut all = Vec::new();
    for (recomputation, stitch) in RECOMPUTATIONS.iter().flat_map(|&r| STITCHES.map(|s| (r, s))) {
        for [decompose_sums, in_parts] in [[false; 2], [false, true], [true, false], [true; 2]] {
            all.push(Backward {
                recomputation,
                stitch,
                decompose_sums,
                in_parts,
                ..case.settings()
            });
        }
    }
    all
}

#[test]
fn all_settings_give_the_same_gradients() {
    let case = transformer(3, Some(3));
    let expected = case.gradients(&case.settings());
    assert_eq!(compare(&expected, &case.differences(), 1e-6), Ok(()));
    for settings in variants(&case) {
        assert_eq!(compare(&case.gradients(&settings), &expected, 1e-12), Ok(()), "{settings:?}");
    }
}

#[test]
fn checkpoints_lie_between_layers_and_cost_one_more_forward_pass() {
    let case = transformer(16, None);
    let [none, standard] = [Recompute::None, Recompute::Standard]
        .map(|recomputation| built(&case, Backward { recomputation, ..case.settings() }));
    assert!(peak(&standard) * 4 < peak(&none), "{} and {}", peak(&standard), peak(&none));
    let extra = standard.flops() - none.flops();
    assert!(case.graph.flops() / 2 < extra && extra < case.graph.flops());
    let is_early = |value: &Value| standard.producer(*value).origin().name.as_ref() != "layer 15";
    let checkpoints = Vec::from_iter(kept(&standard).into_iter().filter(is_early));
    assert!((4..=20).contains(&checkpoints.len()), "{}", checkpoints.len());
    assert!(checkpoints.iter().filter(|&&value| standard.shape(value) != STATE).count() <= 1);
}

#[test]
fn recomputing_all_keeps_nothing_and_still_has_a_low_peak() {
    let case = transformer(8, None);
    let [standard, all] = [Recompute::Standard, Recompute::RecomputeAll]
        .map(|recomputation| built(&case, Backward { recomputation, ..case.settings() }));
    assert_eq!(kept_bytes(&all), 0);
    assert!(peak(&all) <= peak(&standard) * 5 / 4, "{} and {}", peak(&all), peak(&standard));
}

#[test]
fn norm_only_recomputes_normalisations_and_their_gains() {
    let case = transformer(3, None);
    let [none, norms] = [Recompute::None, Recompute::NormOnly]
        .map(|recomputation| built(&case, Backward { recomputation, ..case.settings() }));
    assert_eq!([&none, &norms].map(|graph| count(graph, Primitive::Normalize)), [3, 6]);
    assert_eq!(count(&norms, Primitive::MatMul), count(&none, Primitive::MatMul));
    assert_eq!(kept_bytes(&none) - kept_bytes(&norms), 3 * 2 * TOKENS * WIDTH * 8);
}

/// No node may read from a later stage or phase.
#[track_caller]
pub(crate) fn assert_runs_in_order(graph: &Graph) {
    for node in graph.nodes() {
        for &input in node.inputs() {
            let (from, to) = (graph.producer(input).origin().placement, node.origin().placement);
            assert!(from.stage <= to.stage && from.phase <= to.phase, "{node:?}");
        }
    }
}

#[test]
fn stages_are_mirrored_and_can_keep_only_what_enters_them() {
    let case = transformer(6, Some(3));
    for settings in variants(&case) {
        let graph = built(&case, settings.clone());
        assert_runs_in_order(&graph);
        let places = graph.nodes().iter().map(|node| node.origin().placement);
        let places = BTreeSet::from_iter(places.map(|place| place.stage.zip(place.device)));
        assert!(places.into_iter().flatten().eq([(0, 0), (1, 1), (2, 2), (3, 1), (4, 0)]));

        let stage_of = |node: &Node| node.origin().placement.stage.unwrap();
        let nodes = |stage| graph.nodes().iter().filter(move |node| stage_of(node) == stage);
        let received = |stage| {
            let read = nodes(stage).flat_map(Node::inputs).filter(|&&value| {
                stage_of(graph.producer(value)) != stage && graph.shape(value).contains(&TOKENS)
            });
            BTreeSet::from_iter(read).len()
        };
        // The tokens or a state, and the gradient of a state.
        let lean = matches!(settings.recomputation, Recompute::Pipeline | Recompute::RecomputeAll);
        assert_eq!([3, 4].map(|stage| received(stage) == 2), [lean; 2], "{settings:?}");
        if settings.recomputation == Recompute::Pipeline {
            assert!(nodes(2).all(|node| is_forward(node) || node.op().label() != "Gelu"));
        }
    }
}

#[test]
fn the_stitch_decides_what_is_kept_of_whole_forms() {
    let kept_by = |op: &Op, operands: usize, stitch| {
        let mut d = CaseBuilder::new(DType::F64, 0);
        let (w, x) = (d.weight(&STATE), d.input(&STATE));
        let x = d.b.binary(Add, w, x).unwrap();
        let y = d.b.push(op.clone(), &vec![x; operands]).unwrap();
        let case = d.weigh(y);
        let graph = built(&case, Backward { stitch, ..case.settings() });
        Vec::from_iter(kept(&graph).into_iter().map(|value| graph.producer(value).op().label()))
    };
    let softmax = Op::Softmax { axis: 1, log: false };
    let normalize = Op::Normalize { axis: 1, epsilon: Real(0.1), centered: true };
    let attention = Op::Attention { scale: Real(0.5), guarded: false };
    let with_insides: [&[&str]; 3] =
        [&["Softmax"], &["Div", "Normalize"], &["Add", "Softmax", "MatMul"]];
    let expected: [[&[&str]; 3]; 4] = [
        [&["Softmax"], &["Add", "Normalize"], &["Add", "Attention"]],
        [&["Add"]; 3],
        with_insides,
        with_insides,
    ];
    for (stitch, expected) in STITCHES.into_iter().zip(expected) {
        let forms = [(&softmax, 1), (&normalize, 1), (&attention, 3)];
        assert_eq!(
            forms.map(|(op, operands)| kept_by(op, operands, stitch)),
            expected,
            "{stitch:?}"
        );
    }
}

/// Six layers that share a weight, far larger than their activations.
fn recurrent() -> Case {
    let mut d = CaseBuilder::new(DType::F64, 0);
    let (w, mut x) = (d.weight(&[20, 20]), d.input(&[1, 20]));
    for _ in 0..6 {
        x = d.b.push(Op::MatMul, &[x, w]).and_then(|x| d.b.unary(UnaryOp::Tanh, x)).unwrap();
    }
    d.weigh(x)
}

#[test]
fn decomposed_sums_hold_few_addends() {
    let case = recurrent();
    let held = |decompose_sums, in_parts| {
        let settings = Backward { decompose_sums, in_parts, ..case.settings() };
        (case.differentiate(&settings).parts.len(), peak(&built(&case, settings)) / (20 * 20 * 8))
    };
    assert_eq!([held(false, false), held(false, true)], [(1, 7); 2]);
    assert_eq!([held(true, false), held(true, true)], [(1, 3), (6, 1)]);
}

#[test]
fn a_lookup_gives_only_its_rows_even_through_a_cast() {
    let mut d = CaseBuilder::new(DType::F32, 0);
    let (table, ids) = (d.weight(&[1000, 3]), d.indices(&[2, 2], &[7.0, -1.0, 7.0, 0.0]));
    let wide = d.b.cast(table, DType::F64).unwrap();
    let rows = d.b.push(Op::Gather { axis: 0 }, &[wide, ids]).unwrap();
    let rows = d.b.cast_like(rows, table).unwrap();
    let case = d.weigh(rows);
    let settings = Backward { in_parts: true, ..case.settings() };
    let gradients = case.differentiate(&settings);
    let [part] = gradients.parts[..] else { panic!("{:?}", gradients.parts) };
    assert_eq!(part.rows, Some(part.output - 1));
    assert_eq!(gradients.graph.shape(gradients.graph.outputs()[part.output].value), [4, 3]);
    assert_eq!(count(&gradients.graph, Primitive::Scatter), 0);
    assert_eq!(
        compare(&case.gradients(&settings), &case.gradients(&case.settings()), 1e-6),
        Ok(())
    );
}

#[test]
fn each_weight_s_gradient_comes_before_the_next_product_and_only_those_asked_for() {
    let mut d = CaseBuilder::new(DType::F64, 0);
    let weights = [(); 4].map(|()| d.weight(&[WIDTH, WIDTH]));
    let x = d.input(&STATE);
    let y = weights.into_iter().try_fold(x, |x, w| d.b.push(Op::MatMul, &[x, w])).unwrap();
    let case = d.weigh(y);
    let gradients = case.differentiate(&Backward { weights: &case.names[1..], ..case.settings() });
    assert_eq!(Vec::from_iter(gradients.parts.iter().map(|part| part.weight)), [2, 1, 0]);
    let graph = &gradients.graph;
    let products =
        graph.nodes().iter().filter(|node| *node.op() == Op::MatMul && !is_forward(node));
    let rows = Vec::from_iter(products.map(|node| graph.shape(node.result())[0]));
    assert_eq!(rows, [WIDTH, TOKENS, WIDTH, TOKENS, WIDTH]);
}

#[test]
fn masks_and_converted_weights_are_made_again_and_a_relu_keeps_only_its_result() {
    let mut d = CaseBuilder::new(DType::F32, 0);
    let (first, second, x) = (d.weight(&[WIDTH; 2]), d.weight(&[WIDTH; 2]), d.input(&STATE));
    let (info, offset) = (TensorInfo::new(DType::F32, STATE).unwrap(), d.indices(&[], &[9.0]));
    let build = |d: &mut CaseBuilder| {
        let hidden = d.b.push(Op::MatMul, &[x, first])?;
        let hidden = d.b.with_scalar(Max, hidden, 0.0)?;
        let second = d.b.cast(second, DType::F16).and_then(|w| d.b.cast(w, DType::F32))?;
        let y = d.b.push(Op::MatMul, &[hidden, second])?;
        let (draws, offset) =
            (d.b.random(Distribution::Uniform, &info, 1)?, d.b.cast_like(offset, y)?);
        let keeps = d.b.binary(Less, draws, offset).and_then(|keeps| d.b.cast_like(keeps, y))?;
        d.b.binary(Mul, y, keeps)
    };
    let y = build(&mut d).unwrap();
    let case = d.weigh(y);
    let graph = built(&case, case.settings());
    assert_eq!(
        Vec::from_iter(kept(&graph).iter().map(|&v| graph.producer(v).op())),
        [&Op::Binary(Max)]
    );
}

#[test]
fn a_narrow_stash_holds_only_what_the_weights_feed() {
    let case = transformer(2, None);
    let (exact, wide) = (case.gradients(&case.settings()), built(&case, case.settings()));
    for (dtype, tolerance) in [(DType::F16, 5e-3), (DType::BF16, 5e-2)] {
        let settings = Backward { stash_type: Some(dtype), ..case.settings() };
        let gradients = case.gradients(&settings);
        assert_ne!(gradients, exact);
        assert_eq!(compare(&gradients, &exact, tolerance), Ok(()));
        assert_eq!(kept_bytes(&built(&case, settings)) * 4, kept_bytes(&wide));
    }

    let mut d = CaseBuilder::new(DType::F64, 0);
    let (w, x) = (d.weight(&[2]), d.input_of(DType::F64, &[2], &[1e3, 3e3]));
    let y = d.b.binary(Mul, x, x).and_then(|squares| d.b.binary(Mul, squares, w)).unwrap();
    let case = d.sum(y);
    let gradients = case.gradients(&Backward { stash_type: Some(DType::F16), ..case.settings() });
    assert_eq!(gradients, [[1e6 * SEED, 9e6 * SEED]]);
}

#[test]
fn the_watched_gradients_follow_the_method() {
    // The gradients of `scaled`, `product` and `w0` are [1, 1], [8, 1/2] and [[8, 1/2], [24, 3/2]].
    let mut d = CaseBuilder::new(DType::F64, 0);
    let (w, x) = (d.weight(&[2, 2]), d.input_of(DType::F64, &[1, 2], &[1.0, 3.0]));
    let factors = d.input_of(DType::F64, &[1, 2], &[8.0, 0.5]);
    d.b.set_origin(Origin::new("product", Placement::default()));
    let product = d.b.push(Op::MatMul, &[x, w]).unwrap();
    d.b.set_origin(Origin::new("scaled", Placement::default()));
    let scaled = d.b.binary(Mul, product, factors).unwrap();
    let mut case = d.sum(scaled);
    let watch = |case: &Case, method, edge: f64, names: &[&str]| {
        let names = Vec::from_iter(names.iter().map(|&name| Arc::from(name)));
        let watch = Some(Watch { method, edge: edge * SEED, names: &names });
        let gradients = differentiate(&case.graph, &Backward { watch, ..case.settings() })?;
        let (output, watched) = gradients.watched.unwrap();
        let outputs = case.run(&gradients.graph, &case.weights);
        assert_eq!(outputs[output].info(), &TensorInfo::scalar(DType::F32));
        Ok::<_, TrainError>((floats(&outputs[output])[0], watched))
    };
    let (all, named) =
        (Method::AllNonViewChangingGradientTensors, Method::GradientsOfUserSpecifiedTensors);
    // The seed counts once, however often it is repeated.
    assert_eq!(watch(&case, all, 8.0, &[]).unwrap(), (3.0, 7));
    assert_eq!(watch(&case, Method::ConvAndMatmulGradients, 8.0, &[]).unwrap(), (2.0, 4));
    assert_eq!(watch(&case, named, 8.0, &["product"]).unwrap(), (1.0, 2));
    assert_eq!(watch(&case, named, 9.0, &["product", "w0"]).unwrap(), (1.0, 6));
    let error = watch(&case, named, 1.0, &["w9"]).unwrap_err();
    assert!(matches!(&error, TrainError::NothingToWatch { name } if name == "w9"), "{error}");
    case.inputs[1] = crate::case::tensor(DType::F64, &[1, 2], |_| f64::NAN);
    assert_eq!(watch(&case, named, 8.0, &["product"]).unwrap(), (2.0, 2));
}

#[test]
fn a_loss_that_is_no_scalar_is_refused() {
    let case = recurrent();
    let loss = case.graph.inputs()[0].1;
    let error = differentiate(&case.graph, &Backward { loss, ..case.settings() }).unwrap_err();
    assert!(matches!(error, TrainError::NotAScalar { .. }), "{error}");
}
