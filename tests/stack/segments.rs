//! Models whose sizes, branches or trips come from data keep the promises that others do.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::{io, thread};

use serigraph::device::suite::compare;
use serigraph::onnx::writer::ModelWriter;
use serigraph::{
    DType, Error, ErrorKind, Executable, Executor, Input, Loss, Optimizer, Profile, Session,
    Source, Tensor, TensorInfo,
};

use crate::support::{
    Spy, builder, floats, holding, ints, model, run_checked, scalar, session, subgraph,
};

const WIDTH: usize = 16;

/// Scans `x` from `start` with these `nodes`, which make `new` of `old` and `now`.
fn scan(nodes: &str) -> ModelWriter {
    let body = subgraph(
        &["old", "now"],
        ModelWriter::new(18).nodes(nodes).nodes("shown = Identity new"),
        &["new", "shown"],
    );
    let writer = ModelWriter::new(18).input("x", DType::F32, &["steps", "rows", "16"]).input(
        "start",
        DType::F32,
        &["rows", "16"],
    );
    holding(
        writer
            .weight("w", &floats(&[WIDTH, WIDTH]))
            .nodes("last all = Scan start x body= num_scan_inputs=1"),
        [body],
    )
}

const RECUR: &str = "product = MatMul now w\nsum = Add product old\nnew = Tanh sum";

fn steps(count: usize) -> [(&'static str, Tensor); 2] {
    [("x", floats(&[count, 2, WIDTH])), ("start", floats(&[2, WIDTH]))]
}

/// The sum of as many ones as the sum of `x`, of which `inner` is the only large tensor.
fn counter() -> Vec<u8> {
    let nodes = "count = ReduceSum x\nones = Expand one count\ninner = CumSum ones axis\ny = ReduceMax inner";
    let writer = ModelWriter::new(18).input("x", DType::I64, &["100"]).weight("one", &scalar(1.0));
    writer.weight("axis", &ints(&[], &[0])).nodes(nodes).finish(&["y"])
}

fn count(session: &Session, each: i64) -> Result<f32, Error> {
    Ok(session.run([("x", ints(&[100], &[each; 100]))])?.get("y")?.as_slice::<f32>()?[0])
}

fn lstm() -> ModelWriter {
    let writer = ModelWriter::new(18).input("x", DType::F32, &["steps", "rows", "16"]);
    writer
        .weight("w", &floats(&[1, 12, WIDTH]))
        .weight("r", &floats(&[1, 12, 3]))
        .nodes("all last = LSTM x w r hidden_size=3")
}

#[test]
fn a_body_is_compiled_once_however_many_trips_it_has() {
    let bytes = scan(RECUR).finish(&["last", "all"]);
    let (session, spy) = Spy::on(&bytes, "");
    for count in [9, 300] {
        let segments = run_checked(&session, &bytes, &steps(count)).segments.unwrap();
        assert!(segments.unknown_sizes.is_empty());
    }
    let has_product = |graph: &&serigraph::graph::Graph| {
        graph.nodes().iter().any(|node| node.op().label() == "MatMul")
    };
    assert_eq!(spy.lowered.lock().unwrap().iter().filter(has_product).count(), 1);
    let shapes = [("x", [1 << 20, 2, WIDTH].to_vec()), ("start", [2, WIDTH].to_vec())];
    let infos = session.output_infos(
        shapes.map(|(name, shape)| (name, TensorInfo::new(DType::F32, shape).unwrap())),
    );
    assert_eq!(infos.unwrap()[1].shape(), [1 << 20, 2, WIDTH]);
}

#[test]
fn a_recurrent_layer_has_the_same_steps_at_any_length() {
    let bytes = lstm().finish(&["last"]);
    let session = session(&bytes, "");
    let short = run_checked(&session, &bytes, &[("x", floats(&[40, 1, WIDTH]))]);
    let long = session
        .prepare([("x", TensorInfo::new(DType::F32, [100_000, 1, WIDTH]).unwrap())])
        .unwrap();
    assert_eq!((long.steps, long.segments), (short.steps, None));
}

/// Sets its flag once it has been read.
struct Tripwire(Arc<AtomicBool>);

impl Source for Tripwire {
    fn read_at(&self, _: u64, _: &mut [u8]) -> io::Result<()> {
        self.0.store(true, SeqCst);
        Ok(())
    }
}

#[test]
fn a_loop_that_never_ends_can_be_planned_and_cancelled() {
    let body =
        subgraph(&["i", "on", "old"], ModelWriter::new(18).nodes("new = Neg old"), &["on", "new"]);
    let writer =
        ModelWriter::new(18).input("x", DType::F32, &["100"]).nodes("y = Loop _ _ x body=");
    let (session, flag) =
        (session(&holding(writer, [body]).finish(&["y"]), ""), Arc::<AtomicBool>::default());
    let (info, source) = (TensorInfo::new(DType::F32, [100]).unwrap(), Tripwire(flag.clone()));
    assert_eq!(
        session.prepare([("x", info.clone())]).unwrap().segments.unwrap().unknown_sizes.len(),
        1
    );
    let outcome = session.request([("x", Input::from_source(info, &source))]).cancel_on(flag).run();
    assert!(matches!(outcome, Err(Error::Cancelled)), "{outcome:?}");
}

#[test]
fn a_size_from_data_that_cannot_fit_names_its_node_and_its_bytes() {
    for (options, each) in [("memory = '16MiB'", 100_000), ("", 1_000_000_000)] {
        let session = session(&counter(), options);
        let error = count(&session, each).unwrap_err();
        assert!(
            matches!(error, Error::DataTooLarge { bytes, .. } if bytes == 400 * each as u64),
            "{error}"
        );
        assert!(error.kind() == ErrorKind::Memory && error.to_string().contains("ones"), "{error}");
        assert_eq!([0, 20].map(|each| count(&session, each).unwrap().max(0.0)), [0.0, 2000.0]);
    }
}

#[test]
fn what_a_loop_gathers_counts_against_the_budget() {
    let body = subgraph(&["i", "on"], ModelWriter::new(18).nodes("part = Neg x"), &["on", "part"]);
    let writer = ModelWriter::new(18).input("x", DType::F32, &["n"]).nodes("y = Loop _ _ body=");
    let session = session(&holding(writer, [body]).finish(&["y"]), "memory = '8MiB'");
    let error = session.run([("x", floats(&[10_000]))]).unwrap_err();
    assert!(matches!(error, Error::DataTooLarge { .. }), "{error}");
}

#[test]
fn a_plan_says_what_it_assumed_and_takes_a_declared_bound() {
    let x = || [("x", TensorInfo::new(DType::I64, [100]).unwrap())];
    let size = |session: &Session| {
        let report = session.explain(x()).unwrap();
        let size = report.plan().segments.as_ref().unwrap().unknown_sizes[0].clone();
        assert!(report.to_string().contains(&size.node) && report.to_json().contains(&size.node));
        (size.assumed, size.is_declared, report.plan().peak_bytes > 4_000_000)
    };
    let declared =
        |name, size| builder("memory = '32MiB'").largest(name, size).build(model(&counter()));
    assert_eq!(size(&session(&counter(), "")), (Some(1), false, false));
    assert_eq!(size(&declared("Expand", 1_000_000).unwrap()), (Some(1_000_000), true, true));
    assert_eq!(declared("Expand", 100_000_000).unwrap_err().kind(), ErrorKind::Memory);
    assert!(matches!(declared("Expanse", 1), Err(Error::UnknownAxis { .. })));
}

#[test]
fn runs_that_each_need_most_of_a_budget_take_turns() {
    let executor = Executor::new(2, Some(24 << 20));
    let sessions =
        [0, 1].map(|_| builder("").executor(&executor).build(model(&counter())).unwrap());
    thread::scope(|scope| {
        for caller in 0..6 {
            let session = &sessions[caller % 2];
            scope.spawn(move || {
                for each in [1, 14_000, 3, 15_000, 14_000].map(|each| each + caller as i64 / 4) {
                    assert_eq!(count(session, each).unwrap(), 100.0 * each as f32);
                }
            });
        }
    });
}

#[test]
fn an_executable_and_the_cache_serve_sizes_that_nobody_foresaw() {
    let folder = tempfile::tempdir().unwrap();
    let (path, options) = (
        folder.path().join("counter.serigraph"),
        format!("enableEngineCaching = true\ncachePath = {:?}", folder.path()),
    );
    session(&counter(), "").export_file([("x", ints(&[100], &[1; 100]))], &path).unwrap();
    let loaded = builder("").load(Executable::open(&path).unwrap()).unwrap();
    assert_eq!(loaded.prepare([("x", ints(&[100], &[0; 100]))]).unwrap().rebuilt, None);
    for session in [loaded, session(&counter(), &options), session(&counter(), &options)] {
        assert_eq!([2, 3].map(|each| count(&session, each).unwrap()), [200.0, 300.0]);
    }
}

#[test]
fn a_body_takes_replaced_weights() {
    let session = session(&scan("new = MatMul now w").finish(&["last"]), "constantWeights = false");
    let last =
        || session.run(steps(9)).unwrap().get("last").unwrap().as_slice::<f32>().unwrap().to_vec();
    assert_ne!(last(), [0.0; 2 * WIDTH]);
    session
        .replace_weights([(
            "w",
            Tensor::new([WIDTH, WIDTH], vec![0f32; WIDTH * WIDTH]).unwrap().view(),
        )])
        .unwrap();
    assert_eq!(last(), [0.0; 2 * WIDTH]);
}

#[test]
fn each_trip_has_its_own_draws() {
    let bytes = scan("new = RandomUniformLike now").finish(&["all"]);
    let draws = || {
        session(&bytes, "paddleSettings.randomSeed = 3")
            .run(steps(9))
            .unwrap()
            .get("all")
            .unwrap()
            .clone()
    };
    assert_eq!(HashSet::<_>::from_iter(draws().bytes().chunks(8 * WIDTH)).len(), 9);
    assert_eq!(draws(), draws());
}

#[test]
fn a_request_is_told_its_outputs_types_and_is_one_run_of_a_profile() {
    let (session, mut profile, mut told) = (session(&counter(), ""), Profile::new(), Vec::new());
    let request = session
        .request([("x", ints(&[100], &[2; 100]))])
        .profile(&mut profile)
        .on_output_infos(|infos| {
            told = infos.to_vec();
            Ok(())
        });
    let outputs = request.run().unwrap();
    assert_eq!(told, [outputs.get("y").unwrap().info().clone()]);
    assert!(profile.to_string().contains("1 run"), "{profile}");
}

#[test]
fn plans_are_remembered_by_their_bytes() {
    let bytes = ModelWriter::new(18)
        .input("x", DType::F32, &["1", "n"])
        .nodes("y = Softmax x")
        .finish(&["y"]);
    for options in ["", "memory = '64MiB'"] {
        let (session, spy) = Spy::on(&bytes, options);
        let lowered = |lens: std::ops::Range<usize>| {
            let before = spy.programs();
            lens.for_each(|len| drop(session.run([("x", floats(&[1, len]))]).unwrap()));
            spy.programs() - before
        };
        assert_eq!([1..101, 1..101, 101..400, 1..2].map(lowered), [100, 0, 299, 1], "{options}");
    }
}

#[test]
fn loops_and_recurrent_layers_train() {
    let body = subgraph(&["old", "now"], ModelWriter::new(18).nodes(RECUR), &["new"]);
    let writer = ModelWriter::new(18)
        .input("x", DType::F32, &["rows", "steps", "16"])
        .weight("zero", &ints(&[], &[0]));
    let scanned = writer.clone().weight("w", &floats(&[WIDTH, WIDTH]));
    let scanned = scanned.nodes(
        "start = Gather x zero axis=1\ny = Scan start x body= num_scan_inputs=1 scan_input_axes=1,",
    );
    let layered =
        writer.weight("w", &floats(&[1, 64, WIDTH])).weight("r", &floats(&[1, 64, WIDTH]));
    let layered = layered.nodes("all last = LSTM x w r hidden_size=16 layout=1\ny = Flatten last");
    for writer in [holding(scanned, [body]), layered] {
        let builder = crate::training::builder(Loss::MeanSquaredError, Optimizer::sgd(0.002), "");
        let (mut trainer, x) =
            (builder.build(model(&writer.finish(&["y"]))).unwrap(), floats(&[3, 12, WIDTH]));
        let losses = [(); 4]
            .map(|()| trainer.step([("x", &x)], Some(floats(&[3, WIDTH]).view())).unwrap().loss());
        assert!(losses.is_sorted_by(|earlier, later| earlier > later), "{losses:?}");
    }
}

#[test]
fn a_loop_whose_segments_do_not_fit_is_unrolled_and_takes_its_rows_in_turn() {
    let model = scan(RECUR).finish(&["last"]);
    let inputs = [("x", floats(&[9, 20_000, WIDTH])), ("start", floats(&[20_000, WIDTH]))];
    let given = || inputs.iter().map(|(name, tensor)| (*name, tensor));
    let tight = session(&model, "memory = '6MiB'\nrowAxes = { x = 1 }");
    let expected = session(&model, "").run(given()).unwrap();
    for _ in 0..2 {
        let last = tight.run(given()).unwrap().get("last").unwrap().clone();
        compare(&[last], std::slice::from_ref(expected.get("last").unwrap())).unwrap();
    }
    for plan in [tight.prepare(given()).unwrap(), tight.explain(given()).unwrap().plan().clone()] {
        assert!(plan.segments.is_none() && plan.peak_bytes <= 6 << 20, "{plan}");
    }
}

#[test]
fn a_plan_follows_a_growing_loop_to_its_bound() {
    let nodes = ModelWriter::new(18).nodes("more = Identity on\nnew = Concat old x axis=0");
    let writer =
        ModelWriter::new(18).input("x", DType::F32, &["n"]).input("trips", DType::I64, &[]);
    let body = subgraph(&["i", "on", "old"], nodes, &["more", "new"]);
    let writer = writer.weight("go", &Tensor::new([], vec![true]).unwrap());
    let bytes = holding(writer.nodes("y = Loop trips go x body="), [body]).finish(&["y"]);
    let open = |trips| {
        builder("memory = '8MiB'").largest("n", 4096).largest("Loop", trips).build(model(&bytes))
    };
    assert!(open(100).is_ok());
    assert!(matches!(open(400), Err(Error::DataTooLarge { .. })));
}
