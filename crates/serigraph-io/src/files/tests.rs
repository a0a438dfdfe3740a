//! Inputs that change while they are open.

use std::fs;
use std::io::{Cursor, Write};

use serigraph::DType;

use super::*;

const FORMATS: [&str; 5] = ["x.npy", "fortran.npy", "x.npz", "x.safetensors", "x.pb"];

/// What is done to a file, given its path and other contents.
type Change<'a> = &'a dyn Fn(&Path, Vec<u8>);

/// The file `name`, of 100 bytes that are all `value`.
fn contents(name: &str, value: u8) -> Vec<u8> {
    let (info, data) = (TensorInfo::new(DType::U8, [100]).unwrap(), [value; 100]);
    let header = match name {
        "x.npy" => npy::header(&info).unwrap(),
        "fortran.npy" => {
            let mut header = npy::header(&info).unwrap();
            let at = header.windows(5).position(|word| word == b"False").unwrap();
            header[at..at + 5].copy_from_slice(b"True ");
            header
        }
        "x.npz" => {
            let (mut archive, entry) = (Cursor::new(Vec::new()), contents("x.npy", value));
            npz::write(&mut archive, [("x.npy".into(), &entry[..])].into_iter()).unwrap();
            return archive.into_inner();
        }
        "x.safetensors" => safetensors::layout(&[(&"x".into(), &info)]).unwrap().0,
        // The fields `dims`, `data_type` and `raw_data`.
        _ => vec![0x08, 100, 0x10, 2, 0x4a, 100],
    };
    [&header[..], &data].concat()
}

/// What a file of ones gives, if it is opened and then has a `change`, which is given one of twos.
fn read_after(name: &str, change: Change<'_>) -> Result<[u8; 100], FileError> {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut bytes) = (folder.path().join(name), [0; 100]);
    fs::write(&path, contents(name, 1)).unwrap();
    let stored = match holds_named_tensors(&path) {
        true => read_named(&path).unwrap().remove(0).1,
        false => read_one(&path).unwrap().1,
    };
    change(&path, contents(name, 2));
    let outcome = stored.read_at(0, &mut bytes);
    assert_eq!(stored.read_at(0, &mut bytes).is_ok(), outcome.is_ok());
    outcome.map(|()| bytes).map_err(|error| FileError::reading(Path::new(""), error))
}

#[test]
fn a_file_that_is_written_is_refused_by_name() {
    let in_place = |path: &Path| File::options().write(true).open(path).unwrap();
    let changes: [Change<'_>; _] = [
        &|path, new| fs::write(path, new).unwrap(),
        &|path, new| in_place(path).write_all(&new).unwrap(),
        &|path, _| in_place(path).set_len(0).unwrap(),
        &|path, new| in_place(path).set_len(new.len() as u64 - 1).unwrap(),
        &|path, new| fs::write(path, new).and_then(|()| fs::remove_file(path)).unwrap(),
        #[cfg(unix)]
        &|path, new| {
            let time = path.metadata().unwrap().modified().unwrap();
            fs::write(path, new).and_then(|()| in_place(path).set_modified(time)).unwrap();
        },
    ];
    for name in FORMATS {
        for (number, change) in changes.into_iter().enumerate() {
            let outcome = read_after(name, change);
            let is_named =
                matches!(&outcome, Err(FileError::Changed(path)) if path.ends_with(name));
            assert!(is_named, "{name}, change {number}: {outcome:?}");
        }
    }
}

#[test]
#[cfg(unix)]
fn a_file_that_is_replaced_or_moved_keeps_its_values() {
    let changes: [Change<'_>; _] = [
        &|path, new| serigraph::onnx::internal::AtomicFile::write(path, &new).unwrap(),
        &|path, _| fs::remove_file(path).unwrap(),
        &|path, _| fs::rename(path, path.with_extension("old")).unwrap(),
        &|path, _| fs::hard_link(path, path.with_extension("link")).unwrap(),
    ];
    for name in FORMATS {
        for (number, change) in changes.into_iter().enumerate() {
            assert_eq!(read_after(name, change).ok(), Some([1; 100]), "{name}, change {number}");
        }
    }
}
