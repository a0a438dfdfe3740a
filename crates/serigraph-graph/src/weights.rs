//! The bytes behind a graph's parameters.

use std::collections::{BTreeMap, HashSet};
use std::ops::{Deref, Range};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use serigraph_core::{DType, Tensor, TensorError, TensorId, TensorInfo};

use crate::GraphError;

/// Memory that holds weights, such as a mapped file.
pub trait ByteSource: Send + Sync {
    /// All of it.
    fn bytes(&self) -> &[u8];

    /// A hint that `range` will not be read again soon. It must stay readable.
    fn release(&self, _range: Range<usize>) {}

    /// Whether it is a file, whose bytes take memory only once they are touched.
    fn is_mapped(&self) -> bool {
        false
    }

    /// The Unix permissions of its file, if that is a user's.
    fn mode(&self) -> Option<u32> {
        None
    }

    /// Fills `into` from `start` on, leaving no more of the source in memory than there was.
    fn read_at(&self, start: usize, into: &mut [u8]) -> io::Result<()> {
        let range = start..start + into.len();
        into.copy_from_slice(&self.bytes()[range.clone()]);
        self.release(range);
        Ok(())
    }

    /// `range` in a mapping of its own, if touching it would else bring its neighbours into memory.
    fn apart(&self, _range: Range<usize>) -> io::Result<Option<SharedBytes>> {
        Ok(None)
    }

    /// Fails if what has been read of it so far may not be what it held when it was opened.
    fn check_unchanged(&self) -> Result<(), FileChanged> {
        Ok(())
    }
}

/// A file was written to, or cut short, while its bytes were in use.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "`{}` changed while it was open; open it again. To replace a file that is in use, rename the new one over it",
    .0.display()
)]
pub struct FileChanged(pub PathBuf);

impl ByteSource for Vec<u8> {
    fn bytes(&self) -> &[u8] {
        self
    }
}

impl ByteSource for Tensor {
    fn bytes(&self) -> &[u8] {
        Tensor::bytes(self)
    }
}

/// A range of a [`ByteSource`]. Clones share the source.
#[derive(Clone)]
pub struct SharedBytes {
    source: Arc<dyn ByteSource>,
    range: Range<usize>,
}

impl SharedBytes {
    /// The whole of `source`.
    pub fn new(source: impl ByteSource + 'static) -> Self {
        Self { range: 0..source.bytes().len(), source: Arc::new(source) }
    }

    /// A part of these bytes, or `None` if `range` leaves them.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        self.get(range.clone())?;
        let range = self.range.start + range.start..self.range.start + range.end;
        Some(Self { source: self.source.clone(), range })
    }

    /// Tells the source that these bytes will not be read again soon.
    pub fn release(&self) {
        self.source.release(self.range.clone());
    }

    /// Whether they are [in a file](ByteSource::is_mapped).
    pub fn is_mapped(&self) -> bool {
        self.source.is_mapped()
    }

    /// See [`ByteSource::mode`].
    pub fn mode(&self) -> Option<u32> {
        self.source.mode()
    }

    /// Fills `into` from `start` on; see [`ByteSource::read_at`].
    pub fn read_at(&self, start: usize, into: &mut [u8]) -> io::Result<()> {
        if start.checked_add(into.len()).is_none_or(|end| end > self.range.len()) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.source.read_at(self.range.start + start, into)
    }

    /// The same bytes, such that touching them takes no more memory than their own pages.
    pub fn apart(&self) -> io::Result<Self> {
        Ok(self.source.apart(self.range.clone())?.unwrap_or_else(|| self.clone()))
    }

    /// See [`ByteSource::check_unchanged`].
    pub fn check_unchanged(&self) -> Result<(), FileChanged> {
        self.source.check_unchanged()
    }

    /// One of `all` for each mapped file among them.
    pub fn distinct_files(all: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut seen = HashSet::new();
        let is_new =
            |bytes: &Self| bytes.is_mapped() && seen.insert(Arc::as_ptr(&bytes.source).addr());
        all.into_iter().filter(is_new).collect()
    }
}

impl Deref for SharedBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.source.bytes()[self.range.clone()]
    }
}

impl AsRef<[u8]> for SharedBytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for SharedBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} shared bytes", self.range.len())
    }
}

/// A dense tensor left where it was found, so its bytes may be unaligned.
#[derive(Clone, Debug)]
pub struct Weight {
    info: TensorInfo,
    bytes: SharedBytes,
    half_type: OnceLock<Option<DType>>,
}

impl Weight {
    /// Pairs `bytes` with their type, unless the sizes differ.
    pub fn new(info: TensorInfo, bytes: SharedBytes) -> Result<Self, TensorError> {
        if bytes.len() != info.bytes() {
            return Err(TensorError::Length { info, bytes: bytes.len() });
        }
        Ok(Self { info, bytes, half_type: OnceLock::new() })
    }

    /// The element type and shape.
    pub fn info(&self) -> &TensorInfo {
        &self.info
    }

    /// The data.
    pub fn bytes(&self) -> &SharedBytes {
        &self.bytes
    }

    /// Copies the data into a tensor.
    pub fn to_tensor(&self) -> Result<Tensor, TensorError> {
        Tensor::from_bytes(self.info.clone(), &self.bytes).inspect(|_| self.bytes.release())
    }

    /// The type of 16 bits that holds each element exactly, if they are `float32` and there is one.
    pub(crate) fn exact_half_type(&self) -> Option<DType> {
        const PART_BYTES: usize = 64 << 10;
        // Adding a half rounds to the steps of the subnormal numbers.
        let is_float16 = |x: f32| {
            (x.to_bits() & 0x1fff == 0) & (x.abs() <= 65504.0) & (x.abs() + 0.5 - 0.5 == x.abs())
        };
        let find = |dtype: DType| {
            let mut part = vec![0; PART_BYTES];
            (0..self.bytes.len()).step_by(PART_BYTES).all(|start| {
                // A copy keeps the file's pages out of the budget. Packing reports a failure to read.
                let part = &mut part[..PART_BYTES.min(self.bytes.len() - start)];
                let is_read = self.bytes.read_at(start, part).is_ok();
                let floats = part.as_chunks().0.iter().map(|&x| f32::from_ne_bytes(x));
                is_read
                    && match dtype {
                        DType::BF16 => floats.fold(0, |bits, x| bits | x.to_bits()) as u16 == 0,
                        _ => floats.fold(0, |misses, x| misses | u32::from(!is_float16(x))) == 0,
                    }
            })
        };
        let candidates = [DType::BF16, DType::F16].into_iter();
        let mut candidates = candidates.filter(|_| self.info.dtype() == DType::F32);
        *self.half_type.get_or_init(|| candidates.find(|&dtype| find(dtype)))
    }
}

impl From<Tensor> for Weight {
    fn from(tensor: Tensor) -> Self {
        Self {
            info: tensor.info().clone(),
            bytes: SharedBytes::new(tensor),
            half_type: OnceLock::new(),
        }
    }
}

/// The weights of a model, by name. Every graph specialised from the model shares them.
#[derive(Clone, Debug, Default)]
pub struct Weights(BTreeMap<TensorId, Weight>);

impl Weights {
    /// No weights.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a weight, and returns the one that had its name.
    pub fn insert(
        &mut self,
        name: impl Into<TensorId>,
        weight: impl Into<Weight>,
    ) -> Option<Weight> {
        self.0.insert(name.into(), weight.into())
    }

    /// The weight called `name`.
    pub fn get(&self, name: &str) -> Option<&Weight> {
        self.0.get(name)
    }

    /// The same, with the name as it is kept here.
    pub fn entry(&self, name: &str) -> Option<(&TensorId, &Weight)> {
        self.0.get_key_value(name)
    }

    /// The bytes of the parameter called `name`, which must be of type `info`.
    pub fn parameter(&self, name: &TensorId, info: &TensorInfo) -> Result<&Weight, GraphError> {
        let found = self.0.get(name).filter(|weight| weight.info == *info);
        found.ok_or_else(|| GraphError::MissingWeight { name: name.clone(), info: info.clone() })
    }

    /// All the weights, in the order of their names.
    pub fn iter(&self) -> impl Iterator<Item = (&TensorId, &Weight)> {
        self.0.iter()
    }
}
