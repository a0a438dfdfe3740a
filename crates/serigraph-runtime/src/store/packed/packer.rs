//! Packs weights into memory or into a file, a part at a time.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::MmapMut;
use serigraph_device::internal::{PackingMemory, Portion};
use serigraph_device::threads::{lock, side_by_side};
use serigraph_device::{ALIGNMENT, AlignedBytes, BackendError, WeightSpec};
use serigraph_graph::{ByteSource, SharedBytes, Weights};

use crate::Error;
use crate::config::Config;
use crate::progress::CompileProgress;

/// Packing less than this takes no longer than starting a thread.
const BYTES_PER_THREAD: usize = 1 << 20;

struct Anonymous(MmapMut);

impl ByteSource for Anonymous {
    fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// A copy of `bytes` at an address that suits packed weights.
pub(crate) fn aligned_copy(bytes: &[u8]) -> Result<SharedBytes, BackendError> {
    let mut block = block(bytes.len())?;
    block.copy_from_slice(bytes);
    Ok(SharedBytes::new(Anonymous(block)))
}

fn block(bytes: usize) -> Result<MmapMut, BackendError> {
    let block = MmapMut::map_anon(bytes).map_err(|_| BackendError::OutOfMemory { bytes })?;
    // Every run streams through the weights, which large pages speed up. It is only a hint.
    #[cfg(target_os = "linux")]
    let _ = block.advise(memmap2::Advice::HugePage);
    Ok(block)
}

/// Why weights could not be packed into a file.
pub(crate) enum PackError {
    /// That file is at fault, and another may do.
    File(io::Error),
    Other(Error),
}

impl From<io::Error> for PackError {
    fn from(error: io::Error) -> Self {
        Self::File(error)
    }
}

impl From<BackendError> for PackError {
    fn from(error: BackendError) -> Self {
        Self::Other(error.into())
    }
}

/// Aligned places for `specs`, one after another, and their end.
fn places(specs: &[&WeightSpec]) -> (Vec<Range<usize>>, usize) {
    let mut end = 0usize;
    let place = |spec: &&WeightSpec| {
        let start = end.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
        end = start.saturating_add(spec.bytes);
        start..end
    };
    (specs.iter().map(place).collect(), end)
}

fn parts(whole: &SharedBytes, places: &[Range<usize>]) -> Vec<SharedBytes> {
    places.iter().map_while(|place| whole.slice(place.clone())).collect()
}

pub(crate) struct Packer<'a> {
    pub(crate) weights: &'a Weights,
    pub(crate) config: &'a Config,
    pub(crate) progress: &'a CompileProgress,
    /// Takes the memory that it may use, and tells how much that is.
    pub(crate) room: &'a (dyn Fn() -> u64 + Sync),
}

impl Packer<'_> {
    /// Packs `specs` for this session alone.
    pub(super) fn privately(&self, specs: &[&WeightSpec]) -> Result<Vec<SharedBytes>, Error> {
        match specs {
            [] => Ok(Vec::new()),
            _ if self.config.budget.keeps_weights_in_files() => self.in_scratch(specs),
            _ => self.in_memory(specs),
        }
    }

    /// Packs `specs` into one block, in the order that the steps read them.
    fn in_memory(&self, specs: &[&WeightSpec]) -> Result<Vec<SharedBytes>, Error> {
        let (places, end) = places(specs);
        let mut block = block(end)?;
        let (mut rest, mut passed) = (&mut block[..], 0);
        let portions = self.portions(specs, &places)?;
        let targets = portions.iter().map_while(|(portion, start)| {
            let gap = start - std::mem::replace(&mut passed, start + portion.bytes());
            Some(&mut rest.split_off_mut(..gap + portion.bytes())?[gap..])
        });
        self.share_out(&portions, targets, |portion, target, bench, _| {
            portion.pack(&*self.config.backend, self.weights, bench, target)
        })?;
        Ok(parts(&SharedBytes::new(Anonymous(block)), &places))
    }

    /// Packs `specs` into a file that has no name, and so goes with the process.
    fn in_scratch(&self, specs: &[&WeightSpec]) -> Result<Vec<SharedBytes>, Error> {
        let (places, end) = places(specs);
        let folder = serigraph_core::scratch::folder();
        let pack = || {
            let scratch = tempfile::tempfile_in(&folder)?;
            let file = self.start_file(&scratch, &folder, end)?;
            file.pack(specs, &places)?;
            Ok(file.map(&places)?)
        };
        pack().map_err(|error| match error {
            PackError::File(error) => {
                Error::Scratch { folder: serigraph_core::scratch::folder(), error }
            }
            PackError::Other(error) => error,
        })
    }

    pub(crate) fn start_file<'a>(
        &'a self,
        file: &'a File,
        name: &'a Path,
        len: usize,
    ) -> io::Result<WeightFile<'a>> {
        file.set_len(len as u64)?;
        Ok(WeightFile { packer: self, file: Mutex::new(file), name })
    }

    /// Each part of each weight, and where it starts.
    fn portions(
        &self,
        specs: &[&WeightSpec],
        places: &[Range<usize>],
    ) -> Result<Vec<(Portion, usize)>, BackendError> {
        let mut portions = Vec::new();
        for (spec, place) in specs.iter().zip(places) {
            let mut start = place.start;
            for portion in Portion::all(spec, &*self.config.backend) {
                let portion = portion?;
                let next = start + portion.bytes();
                portions.push((portion, std::mem::replace(&mut start, next)));
            }
        }
        Ok(portions)
    }

    /// Calls `pack` with each portion, its target and its thread's memory, on as many threads as have room.
    fn share_out<T, E: Send>(
        &self,
        portions: &[(Portion, usize)],
        targets: impl Iterator<Item = T> + Send,
        pack: impl Fn(&Portion, T, &mut PackingMemory, &mut AlignedBytes) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        let portions = portions.iter().map(|(portion, _)| portion);
        let bytes: usize = portions.clone().map(Portion::bytes).sum();
        // Each of a thread's two buffers grows to the most that any portion needs of it.
        let most = |bytes: fn(&Portion) -> usize| portions.clone().map(bytes).max().unwrap_or(0);
        let each = most(Portion::bench_bytes).saturating_add(most(Portion::bytes)).max(1);
        let fitting = usize::try_from((self.room)() / each as u64).unwrap_or(usize::MAX);
        let allowed = self.config.context().config.compile_threads;
        let threads = self.config.device.host_threads().min(allowed).min(fitting);
        let (queue, done) = (Mutex::new(Some(portions.zip(targets))), AtomicUsize::new(0));
        side_by_side(threads.min(bytes / BYTES_PER_THREAD), |_| {
            let (mut bench, mut buffer) = Default::default();
            let mut work = std::iter::from_fn(|| lock(&queue).as_mut()?.next());
            let each = |(portion, target): (&Portion, T)| {
                pack(portion, target, &mut bench, &mut buffer)?;
                let before = done.fetch_add(portion.bytes(), Relaxed);
                self.progress.packed(before + portion.bytes(), bytes);
                Ok(())
            };
            work.try_for_each(each).inspect_err(|_| *lock(&queue) = None)
        })?;
        tracing::debug!(bytes, "packed weights");
        Ok(())
    }
}

/// A file that weights are being packed into.
pub(crate) struct WeightFile<'a> {
    packer: &'a Packer<'a>,
    file: Mutex<&'a File>,
    /// Its path, or its folder.
    name: &'a Path,
}

impl WeightFile<'_> {
    pub(crate) fn write(&self, start: usize, bytes: &[u8]) -> io::Result<()> {
        let mut file = lock(&self.file);
        file.seek(SeekFrom::Start(start as u64))?;
        file.write_all(bytes)
    }

    pub(crate) fn pack(
        &self,
        specs: &[&WeightSpec],
        places: &[Range<usize>],
    ) -> Result<(), PackError> {
        let Packer { weights, config, .. } = self.packer;
        let portions = self.packer.portions(specs, places)?;
        let starts = portions.iter().map(|(_, start)| *start);
        self.packer.share_out(&portions, starts, |portion, start, bench, buffer| {
            let packed = buffer.get(portion.bytes())?;
            packed.fill(0);
            portion.pack(&*config.backend, weights, bench, packed)?;
            Ok(self.write(start, packed)?)
        })
    }

    /// What lies at `places`. The file must not be written while that is held.
    pub(crate) fn map(&self, places: &[Range<usize>]) -> io::Result<Vec<SharedBytes>> {
        let file = lock(&self.file).try_clone()?;
        Ok(parts(&serigraph_onnx::internal::map_own_file(file, self.name)?, places))
    }
}
