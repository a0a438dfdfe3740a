//! Where a run's outputs go. A failure leaves every file as it was.

use std::collections::HashSet;
use std::io::{self, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use serigraph::core::TensorId;
use serigraph::onnx::internal::AtomicFile;
use serigraph::{Labels, Sink, TensorInfo};

use super::{FileError, Region, has_extension, holds_named_tensors, npy, npz, safetensors};

/// A process may have only so many files open.
const MOST_OPEN_FILES: usize = 64;

/// An output's name and type.
pub type Output<'a> = (&'a TensorId, &'a TensorInfo);

/// Where a run's outputs go: an `.npz` or `.safetensors` file, or a folder of `.npy` files.
pub struct Destination {
    /// One file of named tensors, or an `.npy` file for each output in the model's order.
    files: Vec<PathBuf>,
    /// Where the run writes each output.
    places: Vec<OutputFile>,
    pending: Pending,
}

/// What is left to do after the run.
enum Pending {
    /// Nothing but to put these in place.
    Written(Vec<AtomicFile>),
    /// To copy these `.npy` files out of a spool, each into a file of its own.
    Folder(Vec<Region>),
    /// To copy them into an archive under these names, since it needs their checksums.
    Archive(Vec<String>, Vec<Region>),
}

/// One output's data, and the file that it ends up in.
struct OutputFile {
    data: Region,
    file: PathBuf,
    /// Set if its elements are positions among strings, which are written in their place.
    strings: Option<npy::Strings>,
}

impl Sink for OutputFile {
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let written = match &self.strings {
            None => self.data.write_at(offset, bytes),
            Some(strings) => strings.write_at(&self.data, offset, bytes),
        };
        Ok(written.map_err(cannot_write(&self.file))?)
    }
}

impl Destination {
    /// Refuses, before any time goes into a run, a path that cannot be written or is among the
    /// `sources`. It gives the files of the outputs with these `names`.
    pub fn check(
        path: &Path,
        names: &[TensorId],
        sources: &[PathBuf],
    ) -> Result<Vec<PathBuf>, FileError> {
        let sources: Vec<_> = sources.iter().map(|source| AtomicFile::target(source)).collect();
        let check = |path: &Path, condition: io::Result<()>| {
            if sources.contains(&AtomicFile::target(path)) {
                return Err(FileError::Overwrite(path.into()));
            }
            condition.map_err(cannot_write(path))
        };
        let files = if holds_named_tensors(path) {
            vec![path.into()]
        } else {
            let is_file = !path.is_dir() && (path.exists() || has_extension(path, "npy"));
            let fix = "outputs go to an .npz or .safetensors file, or to a folder";
            check(path, if is_file { Err(io::Error::other(fix)) } else { Ok(()) })?;
            file_names(names).iter().map(|name| path.join(name)).collect()
        };
        files
            .iter()
            .try_for_each(|file| check(file, AtomicFile::new(file).map(drop)))
            .and(Ok(files))
    }

    /// As [`check`](Self::check), and it refuses outputs that its format cannot hold. `labels` has
    /// what the numbers of each output stand for.
    pub fn new(
        path: &Path,
        outputs: &[Output<'_>],
        labels: &[Option<&Labels>],
        sources: &[PathBuf],
    ) -> Result<Self, FileError> {
        let files =
            Self::check(path, &Vec::from_iter(outputs.iter().map(|it| it.0.clone())), sources)?;
        let strings = Vec::from_iter(labels.iter().map(|labels| match labels {
            Some(Labels::Strings(all)) => Some(npy::Strings::new(all)),
            _ => None,
        }));
        let (data, pending) =
            lay_out(path, &files, outputs, &strings).map_err(cannot_write(path))?;
        let places = data.into_iter().zip(files.iter().cycle().cloned()).zip(strings);
        let places =
            places.map(|((data, file), strings)| OutputFile { data, file, strings }).collect();
        Ok(Self { files, places, pending })
    }

    /// What takes the output at `position`.
    pub fn sink(&self, position: usize) -> &impl Sink {
        &self.places[position]
    }

    /// Puts the files in place, once all of them are whole, and lists them.
    pub fn finish(self) -> Result<Vec<PathBuf>, FileError> {
        let Self { files, pending, .. } = self;
        let buffered = |npy| BufReader::with_capacity(1 << 16, npy);
        let all_staged: Box<dyn Iterator<Item = io::Result<AtomicFile>>> = match pending {
            Pending::Written(all_staged) => Box::new(all_staged.into_iter().map(Ok)),
            Pending::Folder(npys) => Box::new(files.iter().zip(npys).map(|(path, npy)| {
                let staged = AtomicFile::new(path)?;
                io::copy(&mut buffered(npy), &mut staged.file()).and(Ok(staged))
            })),
            Pending::Archive(names, npys) => {
                let entries = names.into_iter().zip(npys.into_iter().map(buffered));
                let write = |staged: AtomicFile| {
                    npz::write(BufWriter::new(staged.file()), entries).and(Ok(staged))
                };
                Box::new(std::iter::once(AtomicFile::new(&files[0]).and_then(write)))
            }
        };
        let close = |(staged, path): (io::Result<AtomicFile>, &PathBuf)| {
            staged.and_then(AtomicFile::close).map_err(cannot_write(path))
        };
        let renames = all_staged.zip(&files).map(close).collect::<Result<Vec<_>, _>>()?;
        for (rename, path) in renames.into_iter().zip(&files) {
            rename().map_err(cannot_write(path))?;
        }
        Ok(files)
    }
}

/// An empty file that will replace `path`, unless that cannot be written or is a `source`.
pub fn stage(path: &Path, sources: &[PathBuf]) -> Result<AtomicFile, FileError> {
    if sources.iter().any(|source| AtomicFile::target(source) == AtomicFile::target(path)) {
        return Err(FileError::Overwrite(path.into()));
    }
    AtomicFile::new(path).map_err(cannot_write(path))
}

/// Writes a file whole or not at all, and never over a `source`.
pub fn write_with(
    path: &Path,
    sources: &[PathBuf],
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), FileError> {
    let staged = stage(path, sources)?;
    write(&mut staged.file()).and_then(|()| staged.close()?()).map_err(cannot_write(path))
}

/// Writes the headers, and gives the place of each output's data.
fn lay_out(
    path: &Path,
    files: &[PathBuf],
    outputs: &[Output<'_>],
    strings: &[Option<npy::Strings>],
) -> io::Result<(Vec<Region>, Pending)> {
    let open = |path| {
        let staged = AtomicFile::new(path)?;
        io::Result::Ok((Region::of_own_file(staged.file().try_clone()?, i64::MAX as u64), staged))
    };
    if has_extension(path, "safetensors") {
        if let Some(((name, _), _)) =
            outputs.iter().zip(strings).find(|(_, strings)| strings.is_some())
        {
            return Err(io::Error::other(format!(
                "it cannot hold the strings of `{name}`; write an .npz file"
            )));
        }
        let ((file, staged), (header, starts)) = (open(path)?, safetensors::layout(outputs)?);
        file.write_at(0, &header)?;
        let data = starts.into_iter().map(|start| file.part(start, u64::MAX)).collect();
        return Ok((data, Pending::Written(vec![staged])));
    }
    let zipped = has_extension(path, "npz");
    let spooled = zipped || outputs.len() > MOST_OPEN_FILES;
    let (mut data, mut npys, mut all_staged, mut spool) =
        (Vec::new(), Vec::new(), Vec::new(), None);
    for (position, (_, info)) in outputs.iter().enumerate() {
        let file = match spool.filter(|_| spooled) {
            Some(rest) => rest,
            None => open(&files[position]).map(|(file, staged)| {
                all_staged.push(staged);
                file
            })?,
        };
        let (header, bytes) = match &strings[position] {
            None => (npy::header(info)?, info.bytes()),
            Some(strings) => {
                (strings.header(info)?, info.elements().saturating_mul(strings.size()))
            }
        };
        file.write_at(0, &header)?;
        let (start, end) = (header.len() as u64, header.len().saturating_add(bytes) as u64);
        data.push(file.part(start, u64::MAX));
        npys.push(file.part(0, end));
        spool = Some(file.part(end, u64::MAX));
    }
    let names = outputs.iter().map(|(name, _)| npz::entry_name(name.as_str()));
    let pending = match (zipped, spooled) {
        (true, _) => Pending::Archive(names.collect::<Result<_, _>>()?, npys),
        (false, true) => Pending::Folder(npys),
        (false, false) => Pending::Written(all_staged),
    };
    Ok((data, pending))
}

pub(super) fn cannot_write(path: &Path) -> impl FnOnce(io::Error) -> FileError {
    move |error| FileError::Write { path: path.into(), error }
}

/// Names that stay inside the folder, and differ even where case does not count.
fn file_names(outputs: &[TensorId]) -> Vec<String> {
    const MOST_BYTES: usize = 200;
    let stem = |name: &str| {
        let unfit = |c: char| c.is_control() || r#"/\:*?"<>|"#.contains(c);
        let stem = name[..name.floor_char_boundary(MOST_BYTES)].replace(unfit, "_");
        stem.strip_prefix('.').map_or(stem.clone(), |rest| format!("_{rest}"))
    };
    let mut names: Vec<_> = outputs.iter().map(|name| stem(name.as_str())).collect();
    // An output whose name is fit as it stands has the first claim to it.
    let mut order: Vec<_> = (0..names.len()).collect();
    order.sort_by_key(|&index| names[index] != outputs[index].as_str());
    let mut taken = HashSet::new();
    for index in order {
        let stem = &names[index];
        let mut name = format!("{stem}.npy");
        for number in 2.. {
            if taken.insert(name.to_lowercase()) {
                break;
            }
            name = format!("{stem}.{number}.npy");
        }
        names[index] = name;
    }
    names
}
