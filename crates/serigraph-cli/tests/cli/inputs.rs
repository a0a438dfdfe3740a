//! Tensor files as they are really saved.

use std::io::{Cursor, Write};

use prost::Message;
use serigraph::DType;
use serigraph::onnx::proto::TensorProto;
use serigraph::onnx::writer::ModelWriter;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::{Folder, array, npy};

fn npz(method: CompressionMethod, entries: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in entries {
        archive.start_file(*name, SimpleFileOptions::default().compression_method(method)).unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

fn safetensors(data: &[u8]) -> Vec<u8> {
    let header = br#"{"__metadata__":{"format":"pt"},"x":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]}}"#;
    [&(header.len() as u64).to_le_bytes()[..], header, data].concat()
}

fn one_to_six() -> Vec<u8> {
    [1f32, 2., 3., 4., 5., 6.].map(f32::to_le_bytes).concat()
}

fn pb(name: &str, raw: bool) -> Vec<u8> {
    let mut proto =
        TensorProto { name: name.into(), dims: vec![2, 3], data_type: 1, ..Default::default() };
    match raw {
        true => proto.raw_data = one_to_six().into(),
        false => proto.float_data = vec![1., 2., 3., 4., 5., 6.],
    }
    proto.encode_to_vec()
}

fn matrix(version: u8) -> Vec<u8> {
    npy(version, "<f4", "False", "(2, 3)", &one_to_six())
}

#[test]
fn every_form_of_one_matrix_reads_alike() {
    let folder = Folder::new();
    folder.copier(DType::F32, 2, &["y"]);
    let by_columns = [1f64, 4., 2., 5., 3., 6.].map(f64::to_be_bytes).concat();
    let integers = [1, 2, 3, 4, 5, 6].map(i32::to_le_bytes).concat();
    for (prefix, name, bytes) in [
        ("x=", "1.npy", matrix(1)),
        ("x=", "version=2.npy", matrix(2)),
        ("", "version=3.npy", matrix(3)),
        ("", "fortran.npy", npy(1, ">f8", "True", "(2, 3)", &by_columns)),
        ("", "integers.npy", npy(1, "<i4", "False", "(2, 3)", &integers)),
        ("", "PLAIN.NPZ", npz(CompressionMethod::Stored, &[("x.npy", &matrix(1))])),
        ("", "level=6.npz", npz(CompressionMethod::Deflated, &[("x.npy", &matrix(1))])),
        ("", "torch.safetensors", safetensors(&one_to_six())),
        ("x=", "raw.pb", pb("other", true)),
        ("", "typed.pb", pb("", false)),
    ] {
        folder.write(name, bytes);
        folder.exits(0, &format!("run copy.onnx -i {prefix}{name} -o out"));
        let read = array::<f32>(&folder.read("out/y.npy"));
        assert_eq!(read, (vec![2, 3], vec![1., 2., 3., 4., 5., 6.]), "{name}");
    }
}

#[test]
fn scalars_booleans_and_empty_arrays_keep_their_shapes() {
    let folder = Folder::new();
    for (text, shape, values) in [("()", vec![], vec![true]), ("(2, 0)", vec![2, 0], vec![])] {
        folder.copier(DType::Bool, shape.len(), &["y"]);
        folder.write("x.npy", npy(1, "|b1", "False", text, &vec![1; values.len()]));
        folder.exits(0, "run copy.onnx -i x.npy -o out");
        assert_eq!(array(&folder.read("out/y.npy")), (shape, values));
    }
}

#[test]
fn a_pb_file_names_its_own_input() {
    let folder = Folder::new();
    let input = |model: ModelWriter, name| model.input(name, DType::F32, &["2", "3"]);
    let model = ["a", "b"].into_iter().fold(ModelWriter::new(18), input);
    folder.write("add.onnx", model.nodes("y = Add a b").finish(&["y"]));
    for name in ["a", "b", ""] {
        folder.write(&format!("input_{name}.pb"), pb(name, true));
    }
    folder.exits(0, "run add.onnx -i input_b.pb -i input_a.pb -o out");
    assert_eq!(array::<f32>(&folder.read("out/y.npy")).1, [2., 4., 6., 8., 10., 12.]);
    folder.refuses("run add.onnx -i input_.pb", "NAME=FILE, with one of these names: a, b");
    folder.refuses(
        "run add.onnx -i input_a.pb",
        "`b` is missing; the model wants `a`: float32[2, 3]",
    );
}

#[test]
fn whole_floats_become_integers_with_a_note() {
    let folder = Folder::new();
    folder.copier(DType::I64, 1, &["y"]);
    let mask = [1f64, -0.0, -7.].map(f64::to_le_bytes).concat();
    folder.write("mask.npy", npy(1, "<f8", "False", "(3,)", &mask));
    let (_, log) = folder.exits(0, "run copy.onnx -i mask.npy -o out");
    assert!(log.contains("converted input `x` from float64 to int64"), "{log}");
    assert_eq!(array::<i64>(&folder.read("out/y.npy")).1, [1, 0, -7]);
}

#[test]
fn a_conversion_that_would_change_a_value_is_refused() {
    let folder = Folder::new();
    for (wanted, descr, value, cause) in [
        (DType::I32, "<i8", (1i64 << 31).to_le_bytes(), "holds 2147483648"),
        (DType::Bool, "<i8", 2i64.to_le_bytes(), "holds 2,"),
        (DType::F32, "<f8", 1e300f64.to_le_bytes(), "holds 1e300"),
        (DType::I64, "<f8", 1.5f64.to_le_bytes(), "holds 1.5,"),
        (DType::I64, "<f8", 2f64.powi(63).to_le_bytes(), "holds 9.223372036854776e18,"),
        (DType::I64, "<f8", f64::NAN.to_le_bytes(), "holds NaN,"),
        (DType::U8, "<f8", (-1f64).to_le_bytes(), "holds -1.0,"),
        (DType::Bool, "<f8", 2f64.to_le_bytes(), "holds 2.0,"),
        (DType::F32, "<i8", (1i64 << 24 | 1).to_le_bytes(), "holds 16777217,"),
    ] {
        folder.copier(wanted, 1, &["y"]);
        folder.write("x.npy", npy(1, descr, "False", "(1,)", &value));
        folder.refuses("run copy.onnx -i x.npy", cause);
    }
}

#[test]
fn a_bad_file_is_refused_with_its_cause() {
    let folder = Folder::new();
    folder.copier(DType::F32, 2, &["y"]);
    let (good, stored) = (matrix(1), CompressionMethod::Stored);
    let archive = npz(stored, &[("x.npy", &good)]);
    let mut damaged = archive.clone();
    damaged[archive.windows(24).position(|data| data == one_to_six()).unwrap()] ^= 1;
    for (name, bytes, cause) in [
        ("cut.npy", &good[..140], "ends before its float32[2, 3]"),
        ("empty.npy", &[], "not an .npy file"),
        ("objects.npy", &npy(1, "|O", "False", "(1,)", b"\x80\x04"), "holds '|O'"),
        ("vast.npy", &npy(1, "<f4", "False", "(1000000000000,)", &[]), "ends before"),
        ("vast.npy", &npy(1, "<f4", "False", "(4294967296, 4294967296)", &[]), "too large"),
        ("archive.npy", &archive, "not an .npy file"),
        ("array.npz", &good, "not an .npz file"),
        ("cut.npz", &archive[..200], "not an .npz file"),
        ("damaged.npz", &damaged, "tensor `x`"),
        ("other.npz", &npz(stored, &[("z.npy", &good)]), "no input `z`; it wants `x`"),
        ("none.npz", &npz(stored, &[]), "`x` is missing"),
        ("cut.safetensors", &safetensors(&[0; 20]), "not a .safetensors file"),
        ("cut.pb", &pb("x", true)[..20], "cut.pb`: it is cut short"),
        ("empty.pb", &[], "it is empty"),
        ("array.pb", &good, "it is a NumPy array"),
        ("row.npy", &npy(1, "<f4", "False", "(6,)", &one_to_six()), "wants float32[a, b]"),
    ] {
        folder.write(name, bytes);
        folder.refuses(&format!("run copy.onnx -i {name}"), cause);
    }
    folder.refuses("run copy.onnx -i day=1/absent.npz", "cannot read `day=1/absent.npz`");
    folder.refuses("run digits.onnx -i image=held_out.npz", "give it without NAME=");
    folder.refuses("run digits.onnx -i held_out.npz -i held_out.npz", "given twice");
}

#[test]
fn an_array_that_numpy_saved_without_a_name_is_the_one_input() {
    let (folder, stored) = (Folder::new(), CompressionMethod::Stored);
    folder.copier(DType::F32, 2, &["y"]);
    folder.write("one.npz", npz(stored, &[("arr_0.npy", &matrix(1))]));
    folder.exits(0, "run copy.onnx -i one.npz -o out");
    assert_eq!(array::<f32>(&folder.read("out/y.npy")).1, [1., 2., 3., 4., 5., 6.]);

    // Among several, nothing tells which input an array is meant for.
    let input = |model: ModelWriter, name| model.input(name, DType::F32, &["2", "3"]);
    let model = ["a", "b"].into_iter().fold(ModelWriter::new(18), input);
    folder.write("add.onnx", model.nodes("y = Add a b").finish(&["y"]));
    folder.refuses("run add.onnx -i one.npz", "NAME=FILE, with one of these names: a, b");
    folder.exits(0, "run add.onnx -i a=one.npz -i b=one.npz -o out");
    assert_eq!(array::<f32>(&folder.read("out/y.npy")).1, [2., 4., 6., 8., 10., 12.]);
    folder.write("two.npz", npz(stored, &[("arr_0.npy", &matrix(1)), ("arr_1.npy", &matrix(1))]));
    folder.refuses("run copy.onnx -i two.npz", "no input `arr_0`; it wants `x`");
}

#[test]
#[cfg(unix)]
fn a_temporary_file_that_fails_is_not_blamed_on_the_input() {
    let folder = Folder::new();
    folder.copier(DType::U8, 1, &["y"]);
    let zeros = npy(1, "|u1", "False", "(300000,)", &vec![0; 300_000]);
    let names = Vec::from_iter((0..40).map(|number| format!("x{number}.npy")));
    let entries = Vec::from_iter(names.iter().map(|name| (&name[..], &zeros[..])));
    folder.write("x.npz", npz(CompressionMethod::Deflated, &entries));
    for (limit, fix) in [
        ("export TMPDIR=absent", "set `TMPDIR` to a folder that can be written"),
        ("trap '' XFSZ; ulimit -f 20", "raise `ulimit -f`"),
        ("ulimit -n 32", "raise the limit on open files"),
    ] {
        let output = folder.after(limit, "run copy.onnx -i x.npz --no-cache").output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(log.starts_with("error: cannot unpack `x.npz` into a temporary file in"), "{log}");
        assert!(output.status.code() == Some(1) && log.contains(fix), "{log}");
    }
}
