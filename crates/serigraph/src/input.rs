//! What a run reads: a tensor in memory, or one that is fetched a micro-batch at a time.

use std::collections::HashMap;
use std::{fmt, io};

use serigraph_core::{DType, Tensor, TensorId, TensorInfo, TensorView};
use serigraph_onnx::{Given, LARGEST_SHAPE_INPUT, Model, TensorSpec};

use crate::Error;
use crate::callback::guarded;

/// The data of an input that need not be in memory: dense, row-major, in the host's byte order.
pub trait Source: Sync {
    /// Fills `bytes` with the whole elements from byte `offset` on. Several threads call it at
    /// once, in any order, and may ask for a range again.
    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;
}

/// One input of a run. It is made from a [`Tensor`], a reference to one, a [`TensorView`] or a
/// [`Source`]. One made from a [`TensorInfo`] has no values, and serves to compile but not to run.
pub struct Input<'a>(Kind<'a>);

enum Kind<'a> {
    Borrowed(TensorView<'a>),
    Owned(Tensor),
    Source(TensorInfo, &'a dyn Source),
    Shape(TensorInfo),
}

/// What is given for each of `model`'s inputs, in their order.
pub(crate) fn by_position<T>(
    model: &Model,
    named: impl IntoIterator<Item = (impl AsRef<str>, T)>,
) -> Result<Vec<Option<T>>, Error> {
    let specs = model.inputs();
    let mut ordered: Vec<Option<T>> = specs.iter().map(|_| None).collect();
    let positions: HashMap<_, _> =
        specs.iter().map(|spec| spec.name().as_str()).zip(0usize..).collect();
    for (name, data) in named {
        let Some(&position) = positions.get(name.as_ref()) else {
            if model.is_pruned(name.as_ref()) {
                continue;
            }
            return Err(Error::UnknownInput { name: name.as_ref().into(), wanted: specs.to_vec() });
        };
        if ordered[position].replace(data).is_some() {
            return Err(Error::RepeatedInput { name: specs[position].name().clone() });
        }
    }
    Ok(ordered)
}

pub(crate) fn missing(input: &TensorSpec, model: &Model) -> Error {
    Error::MissingInput { name: input.name().clone(), wanted: model.inputs().to_vec() }
}

/// Where a run finds an input's values.
#[derive(Clone, Copy)]
pub(crate) enum Values<'a> {
    Memory(&'a [u8]),
    Source(&'a TensorInfo, &'a dyn Source),
}

impl<'a> Input<'a> {
    /// An input of which a run holds only the micro-batches that are in progress.
    pub fn from_source(info: TensorInfo, source: &'a dyn Source) -> Self {
        Self(Kind::Source(info, source))
    }

    /// The element type and shape.
    pub fn info(&self) -> &TensorInfo {
        match &self.0 {
            Kind::Borrowed(view) => view.info(),
            Kind::Owned(tensor) => tensor.info(),
            Kind::Source(info, _) | Kind::Shape(info) => info,
        }
    }

    /// The same input, in memory if it is small enough for its values to decide a shape.
    pub(crate) fn settled(self, name: &TensorId) -> Result<Self, Error> {
        if !matches!(self.0, Kind::Source(..)) || self.info().elements() > LARGEST_SHAPE_INPUT {
            return Ok(self);
        }
        let mut tensor = Tensor::zeros(self.info().clone())?;
        self.values(name)?.read_at(name, 0, tensor.bytes_mut())?;
        Ok(tensor.into())
    }

    pub(crate) fn borrowed(&self) -> Input<'_> {
        match &self.0 {
            Kind::Borrowed(view) => view.clone().into(),
            Kind::Owned(tensor) => tensor.into(),
            Kind::Source(info, source) => Input::from_source(info.clone(), *source),
            Kind::Shape(info) => info.clone().into(),
        }
    }

    pub(crate) fn given(&self) -> Given<'_> {
        match &self.0 {
            Kind::Borrowed(view) => Given::Values(view.clone()),
            Kind::Owned(tensor) => Given::Values(tensor.view()),
            Kind::Source(info, _) | Kind::Shape(info) => Given::Shape(info.clone()),
        }
    }

    pub(crate) fn values(&self, name: &TensorId) -> Result<Values<'_>, Error> {
        match &self.0 {
            Kind::Borrowed(view) => Ok(Values::Memory(view.bytes())),
            Kind::Owned(tensor) => Ok(Values::Memory(tensor.bytes())),
            Kind::Source(info, source) => Ok(Values::Source(info, *source)),
            Kind::Shape(_) => Err(Error::NoValues { name: name.clone() }),
        }
    }
}

impl Values<'_> {
    pub(crate) fn read_at(self, name: &TensorId, at: usize, to: &mut [u8]) -> Result<(), Error> {
        match self {
            Self::Memory(bytes) => to.copy_from_slice(&bytes[at..][..to.len()]),
            Self::Source(info, source) => {
                guarded(|| format!("reading `{name}`"), || Ok(source.read_at(at as u64, to)?))?;
                if info.dtype() == DType::Bool {
                    to.iter_mut().for_each(|byte| *byte = (*byte != 0).into());
                }
            }
        }
        Ok(())
    }
}

impl<'a> From<TensorView<'a>> for Input<'a> {
    fn from(view: TensorView<'a>) -> Self {
        Self(Kind::Borrowed(view))
    }
}

impl<'a> From<&'a Tensor> for Input<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view().into()
    }
}

impl From<Tensor> for Input<'_> {
    fn from(tensor: Tensor) -> Self {
        Self(Kind::Owned(tensor))
    }
}

impl From<TensorInfo> for Input<'_> {
    fn from(info: TensorInfo) -> Self {
        Self(Kind::Shape(info))
    }
}

impl fmt::Debug for Input<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "input of {}", self.info())
    }
}
