//! The memory budget on the CPU. The command line's tests measure a process against it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use serigraph::cpu::CpuBackend;
use serigraph::device::internal::{Portion, lower_for};
use serigraph::device::{
    AlignedBytes, Backend, Context, DeviceManager, DeviceRequest, Environment, Packing, WeightSpec,
};
use serigraph::engine_options::EngineOptions;
use serigraph::graph::passes::simplify;
use serigraph::graph::{Builder, Op, SliceAxis, Weights};
use serigraph::onnx::Given;
use serigraph::onnx::proto::GraphProto;
use serigraph::onnx::writer::ModelWriter;
use serigraph::{
    DType, Error, Input, Session, SessionBuilder, SessionOptions, Source, Tensor, TensorInfo,
};
use tempfile::NamedTempFile;

use crate::budget::shortfall;
use crate::support::{builder, floats, ints, model, named, scalar};

const MIB: u64 = 1 << 20;

/// A table, a convolution and two products, with 14 MiB of weights, in a file.
fn large() -> NamedTempFile {
    let writer = ModelWriter::new(18)
        .input("ids", DType::I64, &["rows", "tokens"])
        .weight("table", &floats(&[3000, 256]))
        .weight("filters", &floats(&[400, 256, 3]))
        .weight("up", &floats(&[400, 3010]))
        .weight("down", &floats(&[3010, 450]));
    let nodes = "a = Gather table ids\nb = Transpose a perm=0,2,1\nc = Conv b filters pads=1,1\n\
                 d = Transpose c perm=0,2,1\ne = MatMul d up\nf = Tanh e\ny = MatMul f down";
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, writer.nodes(nodes).finish(&["y"])).unwrap();
    file
}

fn ids(rows: usize, tokens: usize) -> [(&'static str, Tensor); 1] {
    let ids = Vec::from_iter((0..rows * tokens).map(|at| (at * 977 % 6000) as i64 - 3000));
    [("ids", ints(&[rows, tokens], &ids))]
}

fn within(bytes: u64, more: &str) -> SessionBuilder {
    builder(&format!("memory = {bytes}\nthreads = 4\n{more}"))
}

fn least(file: &NamedTempFile, more: &str, inputs: &[(&str, Tensor)]) -> u64 {
    shortfall(within(1, more).open(file).unwrap().prepare(named(inputs)).unwrap_err()).needed
}

#[test]
fn any_budget_from_the_least_gives_the_same_bits() {
    let (file, inputs) = (large(), ids(5, 7));
    let expected = builder("").open(&file).unwrap().run(named(&inputs)).unwrap();
    for more in [
        "",
        "enableSerializedMatmuls = false",
        "executionPhaseSettings.weightIOSchedule = 'Preload'",
        "deviceCount = 2",
        "deviceCount = 2\nvirtualGraphMode = 'Auto'\nenablePipelining = true\nmicroBatchSize = 2",
    ] {
        let least = least(&file, more, &inputs);
        let short = within(least - 1, more).open(&file).unwrap().run(named(&inputs));
        assert_eq!(shortfall(short.unwrap_err()).needed, least);
        for budget in [least, least + 6 * MIB, 100 * MIB] {
            let session = within(budget, more).open(&file).unwrap();
            assert_eq!(session.run(named(&inputs)).unwrap(), expected, "{budget} {more}");
            let plan = session.prepare(named(&inputs)).unwrap();
            assert!(plan.peak_bytes <= budget, "{plan}");
            assert_eq!(plan.streamed_bytes == 0, budget == 100 * MIB, "{plan}");
            // The table is read by rows, whatever room there is.
            assert!(plan.off_chip_weight_bytes >= 3000 * 256 * 4);
        }
    }
    let whole = least(&file, "enableSerializedMatmuls = false", &inputs);
    assert!(least(&file, "", &inputs) + MIB < whole);
}

#[test]
fn the_least_budget_and_the_peak_do_not_grow_with_the_rows() {
    let file = large();
    let peak = |rows: usize, more: &str| {
        let shape = TensorInfo::new(DType::I64, [rows, 64]).unwrap();
        builder(more).open(&file).unwrap().prepare([("ids", shape)]).unwrap().peak_bytes
    };
    assert_eq!(peak(1 << 10, ""), peak(1 << 20, ""));
    let least = least(&file, "", &ids(2, 64));
    assert!(peak(1 << 20, &format!("memory = {least}")) <= least);
}

#[test]
fn the_largest_dimensions_are_checked_when_the_session_is_built() {
    let file = large();
    let build = |name: &str, size| {
        within(16 * MIB, "").largest("rows", 1000).largest(name, size).open(&file)
    };
    build("tokens", 200).unwrap().run(named(&ids(1, 3))).unwrap();
    assert!(shortfall(build("tokens", 5000).unwrap_err()).needed > 16 * MIB);
    let error = build("words", 1).unwrap_err();
    assert!(matches!(error, Error::UnknownAxis { .. }) && error.to_string().contains("`tokens`"));
}

/// How many of four callers were inside their runs at once, at the most.
fn most_at_once(session: &Session) -> usize {
    let (inside, most) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let shapes = [ids(1, 240), ids(1, 241)];
    let expected = shapes.each_ref().map(|inputs| session.run(named(inputs)).unwrap());
    let call = |shape: usize| {
        let tensor = &shapes[shape][0].1;
        let read = |start: usize, into: &mut [u8]| {
            most.fetch_max(inside.fetch_add(1, SeqCst) + 1, SeqCst);
            // It waits for company, if that may come.
            for _ in (0..20).take_while(|_| most.load(SeqCst) < 2) {
                thread::sleep(Duration::from_millis(10));
            }
            into.copy_from_slice(&tensor.bytes()[start..][..into.len()]);
            inside.fetch_sub(1, SeqCst);
        };
        let source = Reader(read);
        let input = Input::from_source(tensor.info().clone(), &source);
        assert_eq!(session.run([("ids", input)]).unwrap(), expected[shape]);
    };
    thread::scope(|scope| (0..4).for_each(|n| _ = scope.spawn(move || call(n % 2))));
    most.into_inner()
}

struct Reader<F>(F);

impl<F: Fn(usize, &mut [u8]) + Sync> Source for Reader<F> {
    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> std::io::Result<()> {
        self.0(offset as usize, bytes);
        Ok(())
    }
}

#[test]
fn callers_wait_their_turn_only_where_the_budget_lacks_room() {
    let file = large();
    let tight = least(&file, "", &ids(1, 241));
    assert_eq!(most_at_once(&within(tight, "").open(&file).unwrap()), 1);
    assert!(most_at_once(&within(200 * MIB, "").open(&file).unwrap()) > 1);
}

#[test]
fn a_caller_who_waits_for_a_turn_can_be_cancelled() {
    let (file, inputs) = (large(), ids(1, 241));
    let session = within(least(&file, "", &inputs), "").open(&file).unwrap();
    // The first run stays inside until the others have given up, or else for a long while.
    let (left, in_time) = (AtomicUsize::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        let (session, left) = (&session, &left);
        let hold = |done, _| {
            if done > 0 {
                return;
            }
            let flag = Arc::new(AtomicBool::new(false));
            // One waits to run, one to compile, and one behind that.
            for tokens in [241, 9, 10] {
                let flag = flag.clone();
                scope.spawn(move || {
                    let outcome = session.request(ids(1, tokens)).cancel_on(flag).run();
                    left.fetch_add(matches!(outcome, Err(Error::Cancelled)).into(), SeqCst);
                });
            }
            thread::sleep(Duration::from_millis(50));
            flag.store(true, SeqCst);
            for _ in (0..3000).take_while(|_| left.load(SeqCst) < 3) {
                thread::sleep(Duration::from_millis(10));
            }
            in_time.store(left.load(SeqCst) == 3, SeqCst);
        };
        session.request(named(&inputs)).progress(hold).run().unwrap();
    });
    assert!(in_time.into_inner());
    session.run(ids(1, 9)).unwrap();
}

#[test]
fn under_a_budget_no_caller_compiles_in_a_heap_of_its_own() {
    let (file, caller) = (large(), thread::current().id());
    for (options, expected) in [("", true), ("memory = '32MiB'", false)] {
        let here = Arc::new(AtomicBool::new(false));
        let seen = here.clone();
        let note = move |_, _| _ = seen.fetch_or(thread::current().id() == caller, SeqCst);
        builder(options).compile_progress(note).open(&file).unwrap().run(ids(1, 3)).unwrap();
        assert_eq!(here.load(SeqCst), expected);
    }
}

fn peak(writer: ModelWriter, options: &str, shape: &[usize]) -> u64 {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, writer.finish(&["y"])).unwrap();
    let x = TensorInfo::new(DType::F32, shape).unwrap();
    builder(options).open(&file).unwrap().explain([("x", x)]).unwrap().plan().peak_bytes
}

#[test]
fn the_space_that_a_sort_works_in_is_counted() {
    let writer = ModelWriter::new(18).input("x", DType::F32, &["1", "a", "b"]);
    let peak = |shape: &[usize], k| {
        let writer = writer.clone().weight("k", &ints(&[1], &[k])).nodes("y i = TopK x k axis=2");
        peak(writer, "threads = 1", shape)
    };
    let (long, short) = (&[1, 1, 1 << 20], &[1, 1 << 10, 1 << 10]);
    // Both give as many results, but the long line keeps 4 MiB of candidates at once.
    assert!(peak(long, 1 << 17) > peak(short, 1 << 7) + 3 * MIB);
    assert!(peak(long, 1) < peak(short, 1) + MIB);
}

#[test]
fn a_weight_counts_as_much_as_its_form_makes_parsing_hold() {
    const LEN: usize = 1 << 20;
    let raw = ModelWriter::new(18).input("x", DType::F32, &["1"]);
    let raw = raw.weight("w", &floats(&[LEN])).nodes("at = Cast x to=7\ny = Gather w at");
    let more = |change: fn(&mut GraphProto)| {
        let (mut changed, options) = (raw.clone(), "memory = '1GiB'");
        changed.graph.initializer[0].raw_data.clear();
        change(&mut changed.graph);
        (peak(changed, options, &[1]) + MIB / 2 - peak(raw.clone(), options, &[1])) / MIB
    };
    assert_eq!(more(|graph| graph.initializer[0].float_data = vec![1.0; LEN]), 0);
    let in_node = |graph: &mut GraphProto| {
        let mut node = ModelWriter::new(18).nodes("w = Constant value_floats=1.0,").graph.node;
        node[0].attribute[0].floats = vec![1.0; LEN];
        graph.node.append(&mut node);
        graph.initializer.clear();
    };
    assert_eq!(more(in_node), 4);
    // The list of 4 MiB and its copy of 1 MiB, less 3 MiB of the file that cannot be touched.
    let narrow = |graph: &mut GraphProto| {
        (graph.initializer[0].data_type, graph.initializer[0].int32_data) = (2, vec![1; LEN]);
    };
    assert_eq!(more(narrow), 2);
}

#[test]
fn only_threads_that_can_hold_scratch_at_once_are_counted() {
    let writer = ModelWriter::new(18).input("x", DType::F32, &["rows", "8"]).nodes("y = Neg x");
    let peak = |threads: usize, rows| {
        peak(writer.clone(), &format!("threads = {threads}\nmicroBatchSize = 1"), &[rows, 8])
    };
    let thread = peak(2, 1) - peak(1, 1);
    let threads = |rows| (peak(32, rows) - peak(1, rows)) / thread + 1;
    // A last micro-batch gets all 32, while the other lanes keep theirs.
    assert_eq!([1, 5, 32, 64, 65, 80].map(threads), [32, 32, 32, 32, 63, 48]);
}

#[test]
fn a_long_pipeline_works_in_its_least_budget_and_in_no_less() {
    let (file, inputs) = (large(), ids(40, 3));
    let staged = "deviceCount = 16\nvirtualGraphMode = 'Auto'\nenablePipelining = true\n";
    let preloaded = "executionPhaseSettings.weightIOSchedule = 'Preload'";
    for more in ["", preloaded, "microBatchSize = 2", "deviceType = 'ipu-model'"] {
        let more = format!("{staged}{more}");
        let explain = |bytes| within(bytes, &more).open(&file).unwrap().explain(named(&inputs));
        let least = shortfall(explain(1).unwrap_err()).needed;
        assert_eq!(shortfall(explain(least - 1).unwrap_err()).needed, least);
        (0..8).for_each(|step| drop(explain(least + step * least / 8).unwrap()));
    }
}

/// Holds the portions of `spec` against the whole, and gives the most that computing one takes.
fn pack_in_parts(spec: &WeightSpec, weights: &Weights) -> u64 {
    let (cpu, mut most) = (CpuBackend::new(), 0);
    let (mut whole, mut joined, mut bench) =
        (AlignedBytes::default(), Vec::new(), Default::default());
    cpu.pack(spec, weights, whole.get(spec.bytes).unwrap()).unwrap();
    for portion in Portion::all(spec, &cpu).map(Result::unwrap) {
        let mut part = AlignedBytes::default();
        portion.pack(&cpu, weights, &mut bench, part.get(portion.bytes()).unwrap()).unwrap();
        joined.extend_from_slice(part.get(portion.bytes()).unwrap());
        assert!(portion.bytes() <= MIB as usize);
        most = portion.bench_bytes().max(most);
    }
    assert!(spec.bytes > MIB as usize && joined == whole.get(spec.bytes).unwrap());
    most as u64
}

#[test]
fn a_part_of_a_slice_or_a_reshape_reads_only_its_share() {
    let w = floats(&[1501, 1499]);
    let rows = |start, step, len| {
        Op::Slice(vec![SliceAxis { start, step, len }, SliceAxis::range(3, 1400)])
    };
    for (op, mib) in [
        (rows(7, 1, 900), 3),
        (rows(1500, -1, 900), 3),
        (rows(1400, -2, 700), 4),
        (Op::Reshape(vec![1499, 1501]), 1),
    ] {
        let (mut b, mut weights) = (Builder::new(), Weights::new());
        weights.insert("w", w.clone());
        let whole = b.push(Op::Parameter { name: "w".into(), info: w.info().clone() }, &[]);
        let value = b.push(op, &[whole.unwrap()]).unwrap();
        let bytes = b.graph().info(value).bytes();
        let spec = WeightSpec::new(b.graph(), value, Packing::Dense, bytes).unwrap();
        assert!(pack_in_parts(&spec, &weights) <= mib * MIB);
    }
}

#[test]
fn the_parts_of_a_weight_are_the_weight() {
    let weight = |shape: &[usize]| floats(shape);
    let levels = |more: &str| {
        format!("q s z = DynamicQuantizeLinear x\nm = Mul w many\nl = Cast m to=3\n{more}")
    };
    let plain = levels("y = MatMulInteger q l z");
    let turned = levels("t = Transpose l\ny = MatMulInteger q t z");
    let cases: [(&[usize], &[usize], &str); 12] = [
        (&[1, 601], &[601, 1801], &plain),
        (&[1, 601], &[1801, 601], &turned),
        (&[3, 1, 601], &[3, 601, 599], &plain),
        (&[1, 300], &[300, 1000], "y = MatMul x w"),
        (&[1, 300], &[1000, 300], "y = Gemm x w transB=1"),
        (&[3, 1, 300], &[3, 300, 333], "y = MatMul x w"),
        (&[1, 40, 5, 5], &[810, 40, 3, 3], "y = Conv x w"),
        (&[1, 80, 5, 5], &[810, 40, 3, 3], "y = Conv x w group=2"),
        (&[1, 300], &[300, 500], "n = Neg w\nv = Concat w n axis=1\ny = MatMul x v"),
        (&[1, 600], &[300, 500], "n = Mul w row\nv = Concat n w axis=0\ny = MatMul x v"),
        (&[1, 600], &[600, 20, 25], "v = Flatten w\ny = MatMul x v"),
        (&[500, 600], &[600, 500], "t = Transpose w\nv = Abs t\ny = Add x v"),
    ];
    let device = DeviceManager::new(Environment::default()).acquire(&DeviceRequest::new()).unwrap();
    let (options, cpu) = (SessionOptions::default(), CpuBackend::new());
    let engine = EngineOptions::derive(&options, device.target()).unwrap();
    for (x, w, nodes) in cases {
        let writer = ModelWriter::new(18).input("x", DType::F32, &["a", "b", "c", "d"][..x.len()]);
        let writer = writer.weight("w", &weight(w)).weight("row", &weight(&[500]));
        let writer = writer.weight("many", &scalar(128.0));
        let model = model(&writer.nodes(nodes).finish(&["y"]));
        let given = [Given::Shape(TensorInfo::new(DType::F32, x).unwrap())];
        let graph = simplify(&model.import(&given).unwrap().graph).unwrap();
        let lowered = lower_for(&cpu, &graph, Context::new(&device, &options, &engine)).unwrap();
        let [spec] = &lowered.weights[..] else { panic!("{nodes}") };
        pack_in_parts(spec, model.weights());
    }
}
