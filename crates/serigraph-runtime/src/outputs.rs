//! The results of a run.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::{fmt, io, mem};

use serigraph_core::{DType, Tensor, TensorError, TensorId, TensorInfo};
use serigraph_device::threads::lock;
use serigraph_graph::overhead::FRESH_PAGES;

use crate::Error;

/// Takes the data of an output that need not be in memory: dense, row-major, in the host's byte
/// order.
pub trait Sink: Sync {
    /// Takes the whole elements from byte `offset` on. Several threads call it at once, in any
    /// order, and a run that succeeds gives each byte once.
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
}

/// Where a run puts an output.
pub enum Destination<'a> {
    Slice(DType, &'a mut [u8]),
    Tensor(&'a mut Tensor),
    Sink(&'a dyn Sink),
}

impl Destination<'_> {
    /// Refuses one that does not suit `wanted`.
    pub fn check(&self, name: &TensorId, wanted: &TensorInfo) -> Result<(), Error> {
        let given = match self {
            Self::Slice(dtype, bytes)
                if (*dtype, bytes.len()) != (wanted.dtype(), wanted.bytes()) =>
            {
                TensorInfo::new(*dtype, [bytes.len() / dtype.size()])?
            }
            Self::Tensor(tensor) if tensor.info() != wanted => tensor.info().clone(),
            _ => return Ok(()),
        };
        Err(Error::OutputBuffer { name: name.clone(), wanted: wanted.clone(), given })
    }
}

/// The large tensors of the outputs that were dropped last. A run that writes over them is spared
/// the system's clearing of fresh pages, which can take a fifth as long as computing them.
#[derive(Default)]
pub struct Spares(Arc<Mutex<Vec<Tensor>>>);

impl Spares {
    /// For each of `infos` a tensor, which may hold anything. The spares that do not suit are freed.
    pub fn tensors<'a>(
        &self,
        infos: impl Iterator<Item = Option<&'a TensorInfo>> + Clone,
    ) -> Result<Vec<Option<Tensor>>, TensorError> {
        let mut spares = HashMap::<_, Vec<_>>::new();
        for spare in mem::take(&mut *lock(&self.0)) {
            spares.entry(spare.info().clone()).or_default().push(spare);
        }
        if !spares.is_empty() {
            let wanted = HashSet::<_>::from_iter(infos.clone().flatten());
            spares.retain(|info, _| wanted.contains(info));
        }
        let mut tensor = |info: &TensorInfo| {
            spares.get_mut(info).and_then(Vec::pop).map_or_else(|| Tensor::zeros(info.clone()), Ok)
        };
        infos.map(|info| info.map(&mut tensor).transpose()).collect()
    }
}

/// A run's outputs, by name, in the model's order.
///
/// Unless there is a memory budget, the session keeps the memory of those that were dropped last,
/// for its next run.
#[derive(Clone)]
pub struct Outputs {
    tensors: Vec<(TensorId, Tensor)>,
    /// Made at the first look-up among many.
    positions: OnceLock<HashMap<TensorId, usize>>,
    spares: Weak<Mutex<Vec<Tensor>>>,
}

impl Outputs {
    pub(crate) fn new(tensors: Vec<(TensorId, Tensor)>, spares: Option<&Spares>) -> Self {
        let spares = spares.map_or_else(Weak::new, |spares| Arc::downgrade(&spares.0));
        Self { tensors, positions: OnceLock::new(), spares }
    }

    /// The output called `name`.
    pub fn get(&self, name: &str) -> Result<&Tensor, Error> {
        let index = || self.iter().map(|(name, _)| name.clone()).zip(0..).collect();
        let position = match self.tensors.len() {
            ..16 => self.iter().position(|(id, _)| id.as_str() == name),
            _ => self.positions.get_or_init(index).get(name).copied(),
        };
        position.map(|at| &self.tensors[at].1).ok_or_else(|| Error::UnknownOutput {
            name: name.into(),
            given: self.iter().map(|(id, _)| id.clone()).collect(),
        })
    }

    /// Each output's name and tensor.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&TensorId, &Tensor)> {
        self.tensors.iter().map(|(name, tensor)| (name, tensor))
    }
}

impl IntoIterator for Outputs {
    type Item = (TensorId, Tensor);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(mut self) -> Self::IntoIter {
        mem::take(&mut self.tensors).into_iter()
    }
}

impl Drop for Outputs {
    fn drop(&mut self) {
        self.tensors.retain(|(_, tensor)| tensor.bytes().len() >= FRESH_PAGES);
        if let Some(spares) = self.spares.upgrade().filter(|_| !self.tensors.is_empty()) {
            *lock(&spares) = self.tensors.drain(..).map(|(_, tensor)| tensor).collect();
        }
    }
}

impl PartialEq for Outputs {
    fn eq(&self, other: &Self) -> bool {
        self.tensors == other.tensors
    }
}

impl fmt::Debug for Outputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Outputs").field(&self.tensors).finish()
    }
}
