//! One flat tensor, in memory or in a file, and windows through which threads change parts of it.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use serigraph_core::DType;
use serigraph_device::{ALIGNMENT, AlignedBytes, BackendError};
use serigraph_graph::{ByteSource, SharedBytes};
use serigraph_runtime::Error;
use serigraph_train::BLOCK;

use super::numbers::{Coding, RoundingNoise, Term, recode};
use super::scratch::Scratch;

/// Cuts `0..len` into blocks, each given as its start and its length.
pub(super) fn blocks(len: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..len).step_by(BLOCK).map(move |start| (start, BLOCK.min(len - start)))
}

pub(super) struct Store {
    pub(super) coding: Coding,
    /// Where it is, unless it is off chip.
    memory: Option<Arc<AlignedBytes>>,
    file: Arc<Scratch>,
    /// The bytes of the file that are kept for it.
    range: Range<usize>,
}

struct Lent(Arc<AlignedBytes>);

impl ByteSource for Lent {
    fn bytes(&self) -> &[u8] {
        self.0.all()
    }
}

fn zeros(bytes: usize) -> Result<AlignedBytes, Error> {
    let mut memory = AlignedBytes::default();
    memory.get(bytes)?;
    memory.prefer_large_pages();
    Ok(memory)
}

impl Store {
    /// Stores of zeros that share a file, each from its coding, its length and whether it is off chip.
    pub(super) fn sharing_a_file(
        tensors: impl Iterator<Item = (Coding, usize, bool)> + Clone,
    ) -> Result<Vec<Self>, Error> {
        let room =
            |coding: Coding, len: usize| (len * coding.dtype.size()).next_multiple_of(ALIGNMENT);
        let total = tensors.clone().map(|(coding, len, _)| room(coding, len)).sum();
        let (file, mut start) = (Arc::new(Scratch::new(total)), 0);
        let stores = tensors.map(|(coding, len, off_chip)| {
            let range = start..start + len * coding.dtype.size();
            start += room(coding, len);
            let memory = (!off_chip).then(|| zeros(range.len())).transpose()?.map(Arc::new);
            Ok(Self { coding, memory, file: file.clone(), range })
        });
        stores.collect()
    }

    pub(super) fn len(&self) -> usize {
        self.range.len() / self.coding.dtype.size()
    }

    pub(super) fn relocate(&mut self, off_chip: bool) -> Result<(), Error> {
        let Range { start, end } = self.range;
        self.file.unmap();
        match &self.memory {
            Some(memory) if off_chip => {
                self.file.write(start, &memory.all()[..end - start])?;
                self.memory = None;
            }
            None if !off_chip => {
                let mut memory = zeros(end - start)?;
                self.file.read(start, memory.get(end - start)?)?;
                self.memory = Some(Arc::new(memory));
            }
            _ => {}
        }
        Ok(())
    }

    /// Its bytes, which must be given up before the next [`window`](Self::window).
    pub(super) fn lend(&self) -> Result<SharedBytes, Error> {
        let bytes = match &self.memory {
            Some(memory) => SharedBytes::new(Lent(memory.clone())).slice(0..self.range.len()),
            None => self.file.map()?.slice(self.range.clone()),
        };
        Ok(bytes.expect("a store lies within its memory and its file"))
    }

    /// Copies its bytes from element `start` on. Zeros follow its end.
    pub(super) fn copy_out(&self, start: usize, into: &mut [u8]) -> Result<(), Error> {
        let start = self.range.len().min(start * self.coding.dtype.size());
        let (into, padding) = into.split_at_mut(into.len().min(self.range.len() - start));
        padding.fill(0);
        match &self.memory {
            Some(memory) => into.copy_from_slice(&memory.all()[start..][..into.len()]),
            None => self.file.read(self.range.start + start, into)?,
        }
        Ok(())
    }

    /// A window on as much of it as lies from element `start` on.
    pub(super) fn window(&mut self, start: usize) -> Window<'_> {
        let place = match &mut self.memory {
            Some(memory) => {
                let memory = Arc::get_mut(memory).expect("no program holds a weight that changes");
                Storage::Memory(memory.get(self.range.len()).expect("it was given this size"))
            }
            None => {
                self.file.unmap();
                Storage::File(&self.file, self.range.clone())
            }
        };
        let mut window = Window { coding: self.coding, place };
        window.take(start);
        window
    }

    /// Fills it from element `start` on of a tensor in a model or a checkpoint, as far as that goes.
    pub(super) fn load(
        &mut self,
        dtype: DType,
        source: &SharedBytes,
        start: usize,
    ) -> Result<(), Error> {
        let len = (source.len() / dtype.size()).saturating_sub(start).min(self.len());
        let (mut window, mut buffer) = (self.window(0), vec![0; len.min(BLOCK) * dtype.size()]);
        blocks(len).try_for_each(|(done, len)| {
            let bytes = &mut buffer[..len * dtype.size()];
            source.read_at((start + done) * dtype.size(), bytes).map_err(BackendError::Read)?;
            window.take(len).write(dtype, bytes, None)
        })
    }
}

enum Storage<'a> {
    Memory(&'a mut [u8]),
    File(&'a Scratch, Range<usize>),
}

/// Consecutive elements of a store. Past its end, reads give zeros and writes are dropped.
pub(super) struct Window<'a> {
    coding: Coding,
    place: Storage<'a>,
}

impl Window<'_> {
    fn len(&self) -> usize {
        let bytes = match &self.place {
            Storage::Memory(bytes) => bytes.len(),
            Storage::File(_, range) => range.len(),
        };
        bytes / self.coding.dtype.size()
    }

    /// Cuts off its first `len` elements.
    pub(super) fn take(&mut self, len: usize) -> Self {
        let bytes = len.min(self.len()) * self.coding.dtype.size();
        let place = match &mut self.place {
            Storage::Memory(rest) => {
                let taken;
                (taken, *rest) = mem::take(rest).split_at_mut(bytes);
                Storage::Memory(taken)
            }
            Storage::File(file, rest) => {
                rest.start += bytes;
                Storage::File(file, rest.start - bytes..rest.start)
            }
        };
        Self { coding: self.coding, place }
    }

    /// Its own memory, if that holds just `len` elements of `dtype`.
    pub(super) fn in_place(&self, dtype: DType, len: usize) -> Option<&[u8]> {
        match &self.place {
            Storage::Memory(bytes) if self.coding == dtype.into() && self.len() == len => {
                Some(bytes)
            }
            _ => None,
        }
    }

    pub(super) fn in_place_mut(&mut self, dtype: DType, len: usize) -> Option<&mut [u8]> {
        let fits = self.in_place(dtype, len).is_some();
        match &mut self.place {
            Storage::Memory(bytes) if fits => Some(bytes),
            _ => None,
        }
    }

    pub(super) fn read(&self, dtype: DType, into: &mut [u8]) -> Result<(), Error> {
        let (into, padding) = into.split_at_mut(self.len() * dtype.size());
        padding.fill(0);
        match &self.place {
            Storage::Memory(bytes) => recode(self.coding, bytes, dtype.into(), into, None),
            Storage::File(file, range) if self.coding == dtype.into() => {
                file.read(range.start, into)?
            }
            Storage::File(file, range) => {
                let mut stored = vec![0; range.len()];
                file.read(range.start, &mut stored)?;
                recode(self.coding, &stored, dtype.into(), into, None);
            }
        }
        Ok(())
    }

    pub(super) fn write(
        &mut self,
        dtype: DType,
        bytes: &[u8],
        noise: Option<RoundingNoise>,
    ) -> Result<(), Error> {
        let bytes = &bytes[..self.len() * dtype.size()];
        match &mut self.place {
            Storage::Memory(into) => recode(dtype.into(), bytes, self.coding, into, noise),
            Storage::File(file, range) if self.coding == dtype.into() => {
                file.write(range.start, bytes)?
            }
            Storage::File(file, range) => {
                let mut stored = vec![0; range.len()];
                recode(dtype.into(), bytes, self.coding, &mut stored, noise);
                file.write(range.start, &stored)?;
            }
        }
        Ok(())
    }

    pub(super) fn zero(&mut self) -> Result<(), Error> {
        if let Storage::Memory(bytes) = &mut self.place {
            bytes.fill(0);
            return Ok(());
        }
        let dtype = self.coding.dtype;
        let zeros = vec![0; self.len().min(BLOCK) * dtype.size()];
        blocks(self.len()).try_for_each(|(_, len)| self.take(len).write(dtype, &zeros, None))
    }

    /// Adds `term` to the start of an accumulator; see [`Term::add_to`].
    pub(super) fn add(&mut self, term: Term<'_>, blank: bool) -> Result<(), Error> {
        let work = self.coding.dtype;
        if let Some(sums) = self.start_in_memory(term.len()) {
            term.add_to(work, sums, blank);
            return Ok(());
        }
        let mut buffer = vec![0; term.len().min(BLOCK) * work.size()];
        blocks(term.len()).try_for_each(|(start, len)| {
            let (mut block, sums) = (self.take(len), &mut buffer[..len * work.size()]);
            if !blank {
                block.read(work, sums)?;
            }
            term.part(start, len).add_to(work, sums, blank);
            block.write(work, sums, None)
        })
    }

    fn start_in_memory(&mut self, len: usize) -> Option<&mut [u8]> {
        let Storage::Memory(bytes) = &mut self.place else { return None };
        Some(&mut bytes[..len * self.coding.dtype.size()])
    }
}
