//! The options that change how numbers are computed or checked.

use serigraph::device::BackendError;
use serigraph::device::suite::{Case, compare, random_case};
use serigraph::graph::{Builder, Fault, Graph, GraphError, Origin};
use serigraph::onnx::writer::ModelWriter;
use serigraph::{CompileError, DType, Error, Outputs, Plan, Session, Tensor};

use crate::support::{Spy, builder, floats, ints, named, run_checked, scalar, session};
use crate::transformer::{encoder, text};

const CHECKS: &str = "enableFloatingPointChecks = true\n";
const IPU: &str = "deviceType = 'ipu-model'\n";

/// A model from `x: [rows, n]` to `y`.
fn model(dtype: DType, weights: &[(&str, Tensor)], nodes: &str) -> Vec<u8> {
    let writer = ModelWriter::new(23).input("x", dtype, &["rows", "n"]);
    let writer = weights.iter().fold(writer, |writer, (name, w)| writer.weight(name, w));
    writer.nodes(&nodes.replace("; ", "\n")).finish(&["y"])
}

fn pairs(values: &[f32]) -> Tensor {
    Tensor::new([values.len() / 2, 2], values.to_vec()).unwrap()
}

fn run(model: &[u8], options: &str, x: &Tensor) -> Result<Outputs, Error> {
    session(model, options).run([("x", x)])
}

fn y(outcome: Result<Outputs, Error>) -> Vec<f32> {
    outcome.unwrap().get("y").unwrap().as_slice().unwrap().to_vec()
}

#[track_caller]
fn fault<T: std::fmt::Debug>(outcome: Result<T, Error>) -> (String, Fault) {
    match outcome {
        Err(Error::Backend(BackendError::Graph(GraphError::Node { node, fault }))) => (node, fault),
        other => panic!("{other:?}"),
    }
}

#[test]
fn checks_name_the_first_node_that_leaves_the_finite_numbers() {
    let weights = [("w", pairs(&[1.0, 0.0, 0.0, 1.0])), ("big", scalar(1e30))];
    for (nodes, x, node, nan) in [
        ("m = MatMul x w; r = Sqrt m; e = Exp r; y = Relu e", [1.0, -1.0], "r", true),
        ("m = MatMul x w; r = Sqrt m; e = Exp r; y = Tanh e", [1.0, 1e5], "e", false),
        ("s = Mul x big; t = Transpose s; m = MatMul s t; y = Sigmoid m", [1.0, 1.0], "m", false),
        ("d = Div big x; y = Log d", [0.0, 1.0], "d", false),
        ("h = Cast x to=10; y = Cast h to=1", [1.0, 1e6], "h", false),
        ("h = Cast x to=10; p = Mul h h; y = Transpose p", [1.0, 300.0], "y", false),
    ] {
        let (model, x) = (model(DType::F32, &weights, nodes), pairs(&x));
        assert!(run(&model, "", &x).is_ok(), "{nodes}");
        for device in ["", IPU] {
            let found = fault(run(&model, &format!("{CHECKS}{device}"), &x));
            assert_eq!(found, (node.into(), Fault::NotFinite { nan }), "{nodes}");
        }
    }
}

#[test]
fn checks_pass_masks_and_overflows_that_an_operator_discards() {
    let weights = [("mask", pairs(&[0.0, f32::NEG_INFINITY])), ("low", pairs(&[0.0, f32::MIN]))];
    for nodes in [
        "s = Add x mask; y = Softmax s",
        "s = Add x mask; y = LogSoftmax s",
        "s = Add x low; t = Add s low; y = Softmax t",
        "y = Elu x",
        "y = Softplus x",
    ] {
        let (model, x) = (model(DType::F32, &weights, nodes), pairs(&[200.0, -3.0]));
        assert_eq!(y(run(&model, CHECKS, &x)), y(run(&model, "", &x)), "{nodes}");
    }
    let session = session(&encoder(), &format!("{CHECKS}microBatchSize = 2"));
    assert_eq!(run_checked(&session, &encoder(), &text(5, 9)).micro_batches, 3);
}

#[test]
fn a_nan_in_one_row_or_a_mask_hides_no_fault_elsewhere() {
    let product = model(DType::F32, &[("w", pairs(&[1e30; 4]))], "y = MatMul x w");
    assert!(y(run(&product, CHECKS, &pairs(&[f32::NAN, 0.0, 1.0, 1.0])))[0].is_nan());
    assert_eq!(fault(run(&product, CHECKS, &pairs(&[f32::NAN, 0.0, 1e30, 1.0]))).0, "y");

    let nodes = "q = Reshape x heads; y = Attention q q q is_causal=1";
    let attention = model(DType::F32, &[("heads", ints(&[4], &[1, 1, 2, 2]))], nodes);
    assert!(run(&attention, CHECKS, &pairs(&[1.0, 2.0, 3.0, 4.0])).is_ok());
    assert_eq!(fault(run(&attention, CHECKS, &pairs(&[1e30, 2.0, 3.0, 4.0]))).0, "y");
}

/// A session on the CPU's own kernels, and one whose backend is given the forms spelled out.
fn both_ways(model: &[u8], options: &str) -> [Session; 2] {
    [session(model, options), Spy::on(model, options).0]
}

#[test]
fn a_softmax_skips_its_maximum_only_when_told() {
    let unstable = "enableNonStableSoftmax = true";
    let heads = [("heads", ints(&[4], &[1, 1, -1, 2]))];
    for nodes in ["y = Softmax x", "y = LogSoftmax x", "q = Reshape x heads; y = Attention q q q"] {
        let (model, large) = (model(DType::F32, &heads, nodes), pairs(&[100.0, 101.0]));
        assert!(y(run(&model, "", &large)).iter().all(|y| y.is_finite()), "{nodes}");
        for session in both_ways(&model, unstable) {
            run_checked(&session, &model, &[("x", floats(&[3, 2]))]);
            assert!(!y(session.run([("x", &large)]))[0].is_finite(), "{nodes}");
        }
        assert_eq!(fault(run(&model, &format!("{CHECKS}{unstable}"), &large)).0, "y");
    }
    for session in both_ways(&encoder(), unstable) {
        run_checked(&session, &encoder(), &text(3, 9));
    }
}

#[test]
fn a_variance_takes_one_pass_only_when_stable_norm_is_set_to_false() {
    let gain = [("gain", Tensor::new([2], vec![1f32; 2]).unwrap())];
    let model = model(DType::F32, &gain, "y = LayerNormalization x gain");
    let x = pairs(&[1e5, 1e5 + 2.0]);
    let errors =
        |options| both_ways(&model, options).map(|s| (y(s.run([("x", &x)]))[1] - 1.0).abs());
    assert!([errors(""), errors("enableStableNorm = true")].concat().iter().all(|&e| e < 1e-4));
    assert!(errors("enableStableNorm = false").iter().all(|&error| error > 0.5));
    for session in both_ways(&encoder(), "enableStableNorm = false") {
        run_checked(&session, &encoder(), &text(3, 9));
    }
}

#[test]
fn an_ipu_holds_integers_in_32_bits_and_gives_the_declared_type() {
    let nodes = "a = Concat x x x x axis=1; b = Concat a a a a axis=1; c = Add b b; \
                 y = ReduceMax c last";
    let model = model(DType::I64, &[("last", ints(&[1], &[1]))], nodes);
    let x = [("x", ints(&[2, 500], &Vec::from_iter(-500..500)))];
    let arena = |options| run_checked(&session(&model, options), &model, &x).arena_bytes;
    assert!(arena(IPU) < arena("") * 2 / 3, "{} against {}", arena(IPU), arena(""));
}

#[test]
fn an_integer_that_does_not_fit_an_ipu_is_an_error() {
    let weights = [("last", ints(&[1], &[1])), ("huge", ints(&[], &[1 << 40]))];
    for (nodes, x, node, value) in [
        ("y = Identity x", 1 << 31, "x", 1 << 31),
        ("p = Mul x x; y = Div p x", 1 << 16, "p", 1 << 32),
        ("y = ReduceSum x last", 1 << 30, "y", 1 << 31),
        ("y = Neg x", -1 << 31, "y", 1 << 31),
        ("y = Add x huge", 1, "y", (1 << 40) + 1),
        ("f = Cast x to=1; p = Mul f f; y = Cast p to=7", 1 << 16, "y", 1 << 32),
    ] {
        let (model, x) = (model(DType::I64, &weights, nodes), ints(&[1, 2], &[x, x]));
        run_checked(&session(&model, ""), &model, &[("x", x.clone())]);
        let expected = (node.into(), Fault::Overflow { value, dtype: DType::I32 });
        assert_eq!(fault(run(&model, IPU, &x)), expected, "{nodes}");
    }
}

#[test]
fn sentinels_counters_and_row_numbers_survive_the_narrowing() {
    let weights = [
        ("least", ints(&[], &[i64::MIN])),
        ("most", ints(&[], &[i64::MAX])),
        ("bounds", ints(&[2], &[i64::MAX, 3])),
        ("one", ints(&[1], &[1])),
        ("end", ints(&[1], &[i64::MAX])),
    ];
    let x = [("x", ints(&[3, 2], &[i32::MAX.into(), 7, -5, i32::MIN.into(), 0, 1]))];
    for nodes in [
        "y = Clip x least most",
        "y = Min x bounds",
        "y = Less x most",
        "y = Slice x one end one",
        "y = ArgMax x axis=1",
        "y = Mod x bounds fmod=1",
        "f = Cast x to=1; r = RandomUniformLike f seed=1.0; y = Mul f r",
    ] {
        let model = model(DType::I64, &weights, nodes);
        for options in ["microBatchSize = 2", "constantWeights = false"] {
            run_checked(&session(&model, &format!("{IPU}{options}")), &model, &x);
        }
    }
}

#[test]
fn without_casting_an_ipu_refuses_64_bit_integers() {
    let off = "enableSupportedDataTypeCasting = false\n";
    let error = session(&encoder(), &format!("{IPU}{off}")).run(named(&text(2, 3))).unwrap_err();
    assert!(matches!(&error, Error::Compile(CompileError::WideIntegers { node }) if node == "ids"));
    run_checked(&session(&encoder(), off), &encoder(), &text(2, 3));
    let random = model(DType::F32, &[], "r = RandomUniformLike x seed=1.0; y = Add x r");
    run_checked(&session(&random, &format!("{IPU}{off}")), &random, &[("x", floats(&[2, 2]))]);
}

fn run_case(case: &Case, options: &str) -> Result<(Vec<Tensor>, Plan), Error> {
    let inputs: Vec<_> = case.inputs.iter().map(Tensor::view).collect();
    builder(options).run_graph(&case.graph, &case.weights, &inputs)
}

/// `graph`, as if each run of `span` primitives had been one node of a model.
fn in_source_nodes(graph: &Graph, span: usize) -> Graph {
    let mut builder = Builder::new();
    for (position, node) in graph.nodes().iter().enumerate() {
        builder.set_origin(Origin::new(format!("n{}", position / span), Default::default()));
        builder.push(node.op().clone(), node.inputs()).unwrap();
    }
    graph.outputs().iter().for_each(|output| builder.copy_output(output, output.value).unwrap());
    builder.finish()
}

#[test]
fn checked_and_narrowed_random_graphs_keep_their_answer_or_stop() {
    let mut answered = 0;
    for seed in 0..600 {
        let mut case = random_case(seed);
        case.graph = in_source_nodes(&case.graph, 1 + seed as usize % 3);
        let expected = case.evaluate().unwrap();
        match run_case(&case, &format!("{CHECKS}{IPU}")) {
            Ok((actual, _)) => {
                assert_eq!(compare(&actual, &expected), Ok(()), "seed {seed}");
                answered += 1;
            }
            stopped => {
                let (_, fault) = fault(stopped);
                assert!(
                    matches!(fault, Fault::NotFinite { .. } | Fault::Overflow { .. }),
                    "{fault}"
                );
            }
        }
    }
    assert!(answered > 500, "{answered}");
}

#[test]
fn deterministic_workers_give_the_same_bits_on_any_number_of_threads() {
    let options = |threads| {
        format!("threads = {threads}\nengineOptions = {{ 'target.deterministicWorkers' = true }}")
    };
    let bits = |tensors: Vec<Tensor>| Vec::from_iter(tensors.iter().map(|y| y.bytes().to_vec()));
    for case in (0..300).map(random_case) {
        let on = |threads| bits(run_case(&case, &options(threads)).unwrap().0);
        assert!(on(1) == on(3), "{}", case.name);
    }
    // Large enough for threads to share each step, and ragged against every tile and vector.
    let nodes = "image = Reshape x planes; c = Conv image filters pads=1,1,1,1; g = Gelu c; \
                 p = AveragePool g kernel_shape=3,3; n = InstanceNormalization p gain gain; \
                 m = MatMul n w; s = Softmax m; y = ReduceMean s across";
    let weights = [
        ("planes", ints(&[4], &[0, 3, 61, 67])),
        ("filters", floats(&[37, 3, 3, 3])),
        ("gain", floats(&[37])),
        ("w", floats(&[65, 131])),
        ("across", ints(&[1], &[2])),
    ];
    let convolution = model(DType::F32, &weights, nodes);
    for rows in [1, 5, 23] {
        let image = [("x", floats(&[rows, 3 * 61 * 67]))];
        for (model, inputs) in [(&convolution, &image[..]), (&encoder(), &text(rows, 211))] {
            let on = |threads| {
                let budget = if rows == 5 { "\nmemory = '6MiB'" } else { "" };
                let outputs =
                    session(model, &(options(threads) + budget)).run(named(inputs)).unwrap();
                bits(outputs.into_iter().map(|(_, y)| y).collect())
            };
            let expected = on(1);
            assert!([2, 3, 7].into_iter().all(|threads| on(threads) == expected), "{rows} rows");
        }
    }
}

#[test]
fn a_negative_real_bin_of_a_spectrum_has_the_phase_pi() {
    let weights = [("last", Tensor::new([1], vec![-1i64]).unwrap())];
    let model = model(DType::F32, &weights, "s = Unsqueeze x last; y = DFT s onesided=1");
    let x = Tensor::new([1, 6], vec![-3.0f32, 1.0, -2.0, 0.5, -1.0, 0.25]).unwrap();
    let spectrum = y(run(&model, "", &x));
    for (bin, real) in [(0, -4.25), (3, -7.75)] {
        let imaginary = spectrum[2 * bin + 1];
        assert!(spectrum[2 * bin] == real && imaginary > 0.0 && imaginary < 1e-12, "{spectrum:?}");
    }
}
