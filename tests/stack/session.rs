//! A session's inputs, errors and sharing.

use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Session, Tensor, TensorInfo};

use crate::support::{Spy, builder, floats, ints, model, named, run_checked, session};
use crate::transformer::{encoder, text};

#[test]
fn wrong_inputs_are_named_with_what_the_model_wants() {
    let session = session(&encoder(), "");
    let [ids, mask] = text(2, 3);
    for (inputs, message) in [
        (
            vec![ids.clone()],
            "input `mask` is missing; the model wants `ids`: int64[rows, len], `mask`: int64[rows, len]",
        ),
        (
            vec![ids.clone(), ("masks", mask.1.clone())],
            "the model has no input `masks`; it wants `ids`",
        ),
        (vec![ids.clone(), mask.clone(), ids.clone()], "input `ids` is given twice"),
        (
            vec![ids.clone(), ("mask", floats(&[2, 3]))],
            "input `mask` is float32[2, 3], but the model wants int64[rows, len]",
        ),
        (vec![ids.clone(), ("mask", ints(&[1, 2], &[1, 1]))], "node `scores` (Add)"),
    ] {
        let error = session.run(named(&inputs)).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
    let outputs = session.run(named(&[mask, ids])).unwrap();
    assert_eq!(
        outputs.get("z").unwrap_err().to_string(),
        "the model has no output `z`; it gives `y`"
    );
}

#[test]
fn a_fault_in_one_micro_batch_ends_that_run_alone() {
    let session = session(&encoder(), "microBatchSize = 1\nthreads = 3");
    for bad_row in [0, 3, 6] {
        let ids: Vec<_> = (0..7).map(|row| if row == bad_row { 50 } else { 1 }).collect();
        let error = session
            .run([("ids", &ints(&[7, 1], &ids)), ("mask", &ints(&[7, 1], &[1; 7]))])
            .unwrap_err();
        assert!(
            error
                .to_string()
                .starts_with("node `x`: index 50 is out of range for an axis of size 50"),
            "{error}"
        );
        run_checked(&session, &encoder(), &text(7, 1));
    }
}

#[test]
fn a_missing_file_or_operator_is_named() {
    assert!(Session::open("no such.onnx").unwrap_err().to_string().contains("`no such.onnx`"));
    let odd = ModelWriter::new(18)
        .input("x", DType::F32, &[])
        .nodes("y = Frobnicate x\nz = Twiddle y")
        .finish(&["z"]);
    assert!(
        builder("").build(model(&odd)).unwrap_err().to_string().contains("Frobnicate, Twiddle")
    );
}

#[test]
fn it_specialises_again_when_a_value_that_decides_a_shape_changes() {
    let writer =
        ModelWriter::new(18).input("x", DType::F32, &["12"]).input("shape", DType::I64, &["2"]);
    let model = writer.nodes("m = Reshape x shape\ny = Softmax m").finish(&["y"]);
    let (session, spy) = Spy::on(&model, "");
    for shape in [[3, 4], [2, 6], [3, 4]] {
        run_checked(&session, &model, &[("x", floats(&[12])), ("shape", ints(&[2], &shape))]);
    }
    assert_eq!(spy.programs(), 2);
}

#[test]
fn a_result_too_large_for_memory_is_refused() {
    let writer = ModelWriter::new(18)
        .input("x", DType::F32, &["1", "1"])
        .weight("huge", &ints(&[2], &[1, 1 << 55]));
    let model = writer
        .nodes("grown = Expand x huge\nsines = Sin grown\nsums = Add sines grown\ny = Softmax sums")
        .finish(&["y"]);
    let x = Tensor::zeros(TensorInfo::new(DType::F32, [1, 1]).unwrap()).unwrap();
    let error = session(&model, "").run([("x", &x)]).unwrap_err().to_string();
    assert!(error.contains("not enough memory"), "{error}");
}

#[test]
fn threads_share_one_session_and_compile_each_shape_once() {
    let model = encoder();
    let (session, spy) = Spy::on(&model, "threads = 2");
    std::thread::scope(|scope| {
        for caller in 0..4 {
            let (session, model) = (&session, &model);
            scope.spawn(move || {
                for turn in 0..6 {
                    run_checked(session, model, &text(1, 30 + (caller + turn) % 3));
                }
            });
        }
    });
    assert_eq!(spy.programs(), 3);
}

#[test]
fn it_forgets_the_shapes_used_longest_ago_and_the_weights_that_only_they_need() {
    let writer = ModelWriter::new(18).input("x", DType::F32, &["rows", "3"]);
    let nodes = "shape = Shape x end=1\ncount = Cast shape to=1\nscaled = Add w count
        h = MatMul x scaled\ny = MatMul h w";
    let model = writer.weight("w", &floats(&[3, 3])).nodes(nodes).finish(&["y"]);
    let (session, spy) = Spy::on(&model, "");
    let run = |rows| {
        run_checked(&session, &model, &[("x", floats(&[rows, 3]))]);
        (spy.programs(), spy.packed.lock().unwrap().len())
    };
    // `w` is packed once, and `scaled` once for each program.
    for rows in 1..=300 {
        assert_eq!([rows, 1].map(run), [(rows, rows + 1); 2]);
    }
    assert_eq!([299, 2].map(run), [(300, 301), (301, 302)]);
}

#[test]
fn a_run_writes_over_dropped_outputs_and_never_over_held_ones() {
    let writer = serigraph::onnx::writer::ModelWriter::new(18);
    let bytes = writer.input("x", serigraph::DType::F32, &["n"]).nodes("y = Neg x").finish(&["y"]);
    let session = session(&bytes, "");
    let run = |value: f32| {
        let outputs = session
            .run([("x", serigraph::Tensor::new([1 << 16], vec![value; 1 << 16]).unwrap())])
            .unwrap();
        let address = outputs.get("y").unwrap().bytes().as_ptr();
        (outputs, address)
    };
    let (held, dropped) = (run(1.0), run(2.0).1);
    // An allocator would give freed memory to this first.
    let _other = vec![1u8; 4 << 16];
    let (again, address) = run(3.0);
    assert_eq!(address, dropped);
    for (outputs, value) in [(held.0, -1.0), (again, -3.0)] {
        assert!(outputs.get("y").unwrap().as_slice::<f32>().unwrap().iter().all(|&y| y == value));
    }
}
