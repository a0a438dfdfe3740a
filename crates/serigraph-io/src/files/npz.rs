//! NumPy's `.npz` format: a zip archive of `.npy` files.

use std::io::{self, BufReader, Read, Seek, Write};
use std::path::Path;

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::error::reworded;
use super::{Named, Region, npy};

pub(super) fn read(whole: Region, path: &Path) -> io::Result<Named> {
    let mut archive = ZipArchive::new(BufReader::new(whole.clone())).map_err(|error| {
        io::Error::other(format!("it is not an .npz file ({error}); save it with `numpy.savez`"))
    })?;
    let mut tensors = Named::new();
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index)?;
        let name = entry.name()?.into_owned();
        let name = name.strip_suffix(".npy").unwrap_or(&name).to_owned();
        // Either way the entry is read to its end, where the archive checks its checksum.
        let file = match (entry.compression(), entry.data_start()) {
            (CompressionMethod::Stored, Some(start)) => {
                io::copy(&mut BufReader::with_capacity(1 << 16, &mut entry), &mut io::sink())
                    .map(|len| whole.part(start, len))
            }
            _ => Region::copy_of(&mut entry, path),
        };
        let tensor = file.and_then(|file| npy::read(file, path));
        let tensor =
            tensor.map_err(|error| reworded(error, |error| format!("tensor `{name}`: {error}")))?;
        tensors.push((name, tensor));
    }
    Ok(tensors)
}

/// The name in an archive of the tensor `name`.
pub(super) fn entry_name(name: &str) -> io::Result<String> {
    if name.contains('\0') {
        let message = format!("NumPy cannot read the name {name:?}; write to a folder");
        return Err(io::Error::other(message));
    }
    Ok(format!("{name}.npy"))
}

pub(super) fn write(
    file: impl Write + Seek,
    entries: impl Iterator<Item = (String, impl Read)>,
) -> io::Result<()> {
    let mut archive = ZipWriter::new(file);
    let options =
        SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (name, mut entry) in entries {
        archive.start_file(name, options)?;
        io::copy(&mut entry, &mut archive)?;
    }
    archive.finish()?.flush()
}
