//! Runs from file to file.

use std::fs;
use std::io::{BufRead, BufReader, Cursor, Read, Write};
use std::process::Stdio;

use prost::Message;
use serigraph::DType;
use serigraph::onnx::proto::TensorProto;
use serigraph::onnx::writer::ModelWriter;
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

use crate::{Folder, array, npy};

#[test]
fn every_format_passes_a_micro_batch_at_a_time() {
    let folder = Folder::new();
    folder.copier(DType::F32, 2, &["x2", "x3"]);
    let (shape, values) = (vec![101, 900], Vec::from_iter((0..90_900).map(|i| i as f32)));
    let wide = values.iter().flat_map(|&value| f64::from(value).to_be_bytes());
    let wide = npy(1, ">f8", "False", "(101, 900)", &Vec::from_iter(wide));
    let mut deflated = ZipWriter::new(Cursor::new(Vec::new()));
    deflated.start_file("x.npy", SimpleFileOptions::default().compression_level(Some(1))).unwrap();
    deflated.write_all(&wide).unwrap();
    folder.write("deflated.npz", deflated.finish().unwrap().into_inner());
    folder.write("wide.npy", wide);
    let run = |flags: &str| folder.exits(0, &format!("run copy.onnx -v --threads 3 {flags}"));
    for (input, axis) in [("wide.npy", 0), ("wide.npy", 1), ("deflated.npz", 0)] {
        let (report, log) =
            run(&format!("-i {input} -o out --set microBatchSize=7 --set rowAxes.x={axis}"));
        assert!(report.contains("min 0.0000, mean 45449.5000, max 90899.0000"), "{report}");
        assert!(log.contains("held in memory bytes=0"), "{log}");
        assert_eq!(array(&folder.read("out/x3.npy")), (shape.clone(), values.clone()));
    }
    for archive in ["a.npz", "a.safetensors"] {
        folder.copier(DType::F32, 2, &["x2", "x3"]);
        run(&format!("-i wide.npy -o {archive} --set microBatchSize=7"));
        let input = |model: ModelWriter, name| model.input(name, DType::F32, &["a", "b"]);
        let model = ["x2", "x3"].into_iter().fold(ModelWriter::new(18), input);
        folder.write("copy.onnx", model.nodes("y = Mean x2 x3").finish(&["y"]));
        let (_, log) = run(&format!("-i {archive} -o back.npz --set microBatchSize=9"));
        assert!(log.contains("held in memory bytes=0"), "{log}");
        let (mut back, mut y) =
            (ZipArchive::new(Cursor::new(folder.read("back.npz"))).unwrap(), vec![]);
        back.by_name("y.npy").unwrap().read_to_end(&mut y).unwrap();
        assert_eq!(array(&y), (shape.clone(), values.clone()));
    }
}

#[test]
fn fortran_order_is_held_and_counts_against_the_budget_before_it_is_read() {
    let folder = Folder::new();
    folder.copier(DType::I16, 2, &["y"]);
    let by_columns = (0..3).flat_map(|column| (0..50).map(move |row: i16| row * 3 + column));
    let by_columns = Vec::from_iter(by_columns.flat_map(i16::to_be_bytes));
    folder.write("x.npy", npy(1, ">i2", "True", "(50, 3)", &by_columns));
    let (_, log) = folder.exits(0, "run copy.onnx -v -i x.npy -o out --set microBatchSize=7");
    assert!(log.contains("held in memory bytes=600"), "{log}");
    assert_eq!(array::<i16>(&folder.read("out/y.npy")).1, Vec::from_iter(0..150));

    folder.write("x.npy", npy(1, "<i2", "True", "(1048576, 128)", &[]));
    let file = fs::File::options().write(true).open(folder.path("x.npy")).unwrap();
    file.set_len(128 + (256 << 20)).unwrap();
    folder.refuses("run copy.onnx -i x.npy --memory 256MiB", "no plan fits");
}

#[test]
fn synthetic_data_is_the_same_however_it_is_split() {
    let folder = Folder::new();
    folder.copier(DType::F32, 1, &["y"]);
    folder.exits(0, "run copy.onnx --dim a=200 -o whole");
    folder.exits(0, "run copy.onnx --dim a=200 -o split --set microBatchSize=7");
    assert_eq!(folder.read("whole/y.npy"), folder.read("split/y.npy"));
}

#[test]
fn a_folder_takes_more_outputs_than_are_kept_open() {
    let (folder, names) = (Folder::new(), Vec::from_iter((0..70).map(|n| format!("y{n}"))));
    folder.copier(DType::I16, 1, &Vec::from_iter(names.iter().map(String::as_str)));
    folder.exits(0, "run copy.onnx --dim a=3 -o out");
    for name in names {
        assert_eq!(array::<i16>(&folder.read(&format!("out/{name}.npy"))), (vec![3], vec![1; 3]));
    }
}

#[cfg(unix)]
#[test]
fn an_input_may_be_a_pipe() {
    let folder = Folder::new();
    folder.copier(DType::U8, 1, &["y"]);
    let mut run = folder.command("run copy.onnx -i /dev/stdin -o out");
    let mut child = run.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(&npy(1, "|u1", "False", "(2,)", &[4, 5])).unwrap();
    assert!(child.wait().unwrap().success());
    assert_eq!(array::<u8>(&folder.read("out/y.npy")).1, [4, 5]);
}

#[test]
fn a_run_that_is_killed_leaves_nothing_and_keeps_the_old_output() {
    let folder = Folder::new();
    folder.write("old.safetensors", "old");
    for output in ["new/out", "old.safetensors"] {
        let mut run = folder.command(&format!("run digits.onnx --dim rows=100000000 -o {output}"));
        let mut child = run.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        // The plan is shown once the outputs are open.
        let mut report = BufReader::new(child.stdout.take().unwrap()).lines();
        assert!(report.next().unwrap().unwrap().starts_with("device"));
        child.kill().unwrap();
        assert!(!child.wait().unwrap().success());
    }
    assert_eq!(folder.read("old.safetensors"), b"old");
    assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 3);
}

#[cfg(target_os = "linux")]
#[test]
fn memory_does_not_grow_with_the_rows() {
    let folder = Folder::new();
    // The report is more than a pipe holds, so the process lives until it has been read.
    let name = "y".repeat(1 << 17);
    let model = ModelWriter::new(18).input("x", DType::F32, &["rows", "256"]);
    folder.write("neg.onnx", model.nodes(&format!("{name} = Neg x")).finish(&[&name]));
    folder.write("x.npy", npy(1, "<f4", "False", "(100000, 256)", &[]));
    let file = fs::File::options().write(true).open(folder.path("x.npy")).unwrap();
    file.set_len(128 + 100_000 * 1024).unwrap();
    let mut run =
        folder.command("run neg.onnx -i x.npy -o out --threads 2 --set microBatchSize=99");
    let mut child = run.stdout(Stdio::piped()).spawn().unwrap();
    let mut report = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(report.any(|line| line.contains("ms to run")));
    let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let kib: u64 = peak.trim_end_matches("kB").trim().parse().unwrap();
    assert!(kib < 48 << 10, "{kib} KiB, for an input and an output of 100,000 KiB each");
    assert!(report.last().unwrap().starts_with("saved") && child.wait().unwrap().success());
}

#[test]
fn a_tensor_proto_of_floats_stays_in_its_file() {
    let (folder, values) = (Folder::new(), Vec::from_iter((0..3000).map(|n| n as f32)));
    folder.copier(DType::F32, 2, &["y"]);
    let empty = TensorProto { dims: vec![100, 30], data_type: 1, ..Default::default() };
    let bytes = Vec::from_iter(values.iter().flat_map(|x| x.to_le_bytes()));
    let raw = TensorProto { raw_data: bytes.into(), ..empty.clone() };
    for proto in [raw, TensorProto { float_data: values.clone(), ..empty }] {
        folder.write("x.pb", proto.encode_to_vec());
        let log = folder.exits(0, "run copy.onnx -i x.pb -o out --set microBatchSize=7 -v").1;
        assert!(log.contains("held in memory bytes=0"), "{log}");
        assert_eq!(array::<f32>(&folder.read("out/y.npy")).1, values);
    }
}

#[test]
#[cfg(unix)]
fn an_input_that_is_written_after_it_was_opened_is_named_and_nothing_is_saved() {
    let folder = Folder::new();
    let input = |model: ModelWriter, name| model.input(name, DType::F32, &["rows", "2"]);
    let model = ["a", "b"].into_iter().fold(ModelWriter::new(18), input);
    let model = model.weight("w", &serigraph::Tensor::new([2], vec![1f32, 2.0]).unwrap());
    folder.write("add.onnx", model.nodes("s = Add a b\ny = Mul s w").finish(&["y"]));
    let rows = |value| npy(1, "<f4", "False", "(100, 2)", &[value; 800]);
    folder.write("target.npy", rows(0));
    let pipe = std::process::Command::new("mkfifo").arg(folder.path("b.npy")).status();
    assert!(pipe.unwrap().success());
    for job in ["run -o out", "bench", "train --target target.npy --loss mse -o out"] {
        for new in [rows(1), Vec::new()] {
            folder.write("a.npy", rows(0));
            let mut run = folder.command(&format!("{job} add.onnx -i a=a.npy -i b=b.npy"));
            let child = run.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
            // This waits until the process opens the pipe, by when it has opened the file.
            let mut pipe = fs::File::create(folder.path("b.npy")).unwrap();
            folder.write("a.npy", new);
            pipe.write_all(&rows(0)).unwrap();
            drop(pipe);
            let output = child.wait_with_output().unwrap();
            let log = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.code() == Some(1) && log.contains("`a.npy` changed"), "{log}");
            assert!(!folder.path("out").exists());
        }
    }
}
