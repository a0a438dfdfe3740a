//! What a run reads: a tensor in memory, or one that is fetched a micro-batch at a time.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::{fmt, io};

use serigraph_core::{DType, Tensor, TensorId, TensorInfo, TensorView};
use serigraph_onnx::internal::LARGEST_SHAPE_INPUT;
use serigraph_onnx::{Given, Model, TensorSpec};
use serigraph_sharding::internal::{BinShape, InputRole};

use crate::Error;
use crate::callback::guarded;

/// A batch in bins, and the role of each of its inputs.
pub type Packed = (BinShape, Arc<[InputRole]>);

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

/// The inputs of a run: those that its model requires, in their order, and then any further ones.
#[derive(Debug, Default)]
pub struct Inputs<'a> {
    pub values: Vec<Input<'a>>,
    pub further: Vec<TensorSpec>,
    /// Set if the rows are in bins, whose tables then follow the other values.
    pub packed: Option<Packed>,
}

impl<'a> Inputs<'a> {
    pub fn push(&mut self, spec: TensorSpec, input: Input<'a>) {
        self.further.push(spec);
        self.values.push(input);
    }

    /// Each input, after what `model` declares of it.
    pub fn iter<'s>(
        &'s self,
        model: &'s Model,
    ) -> impl Iterator<Item = (&'s TensorSpec, &'s Input<'a>)> {
        model.inputs().iter().chain(&self.further).zip(&self.values)
    }

    pub fn given(&self) -> Vec<Given<'_>> {
        self.values.iter().map(Input::given).collect()
    }
}

/// What is given for each of `model`'s required inputs, in their order.
pub fn by_position<T>(
    model: &Model,
    named: impl IntoIterator<Item = (impl AsRef<str>, T)>,
) -> Result<Vec<Option<T>>, Error> {
    arrange(model, &[], named)
}

/// The same, and then what is given for each of the `optional` ones, as far as the last that is.
pub fn arrange<T>(
    model: &Model,
    optional: &[TensorSpec],
    named: impl IntoIterator<Item = (impl AsRef<str>, T)>,
) -> Result<Vec<Option<T>>, Error> {
    fn positions(specs: &[TensorSpec], first: usize) -> HashMap<&str, usize> {
        specs.iter().map(|spec| spec.name().as_str()).zip(first..).collect()
    }
    let specs = model.inputs();
    let mut ordered: Vec<Option<T>> = specs.iter().map(|_| None).collect();
    // Older exporters list every weight as an input, which costs nothing unless one is given.
    let (required, optional) =
        (positions(specs, 0), LazyCell::new(|| positions(optional, specs.len())));
    for (name, data) in named {
        let name = name.as_ref();
        let Some(&position) = required.get(name).or_else(|| optional.get(name)) else {
            if model.is_pruned(name) {
                continue;
            }
            return Err(Error::UnknownInput { name: name.into(), wanted: specs.to_vec() });
        };
        ordered.resize_with(ordered.len().max(position + 1), || None);
        if ordered[position].replace(data).is_some() {
            return Err(Error::RepeatedInput { name: name.into() });
        }
    }
    Ok(ordered)
}

pub fn missing(input: &TensorSpec, model: &Model) -> Error {
    Error::MissingInput { name: input.name().clone(), wanted: model.inputs().to_vec() }
}

/// Where a run finds an input's values.
#[derive(Clone, Copy)]
pub enum Values<'a> {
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
}

/// What the runtime reads of an [`Input`].
pub trait ReadInput: Sized {
    /// The same input, in memory if it is small enough for its values to decide a shape.
    fn settled(self, name: &TensorId) -> Result<Self, Error>;

    fn borrowed(&self) -> Input<'_>;

    fn given(&self) -> Given<'_>;

    fn values(&self, name: &TensorId) -> Result<Values<'_>, Error>;
}

impl ReadInput for Input<'_> {
    fn settled(self, name: &TensorId) -> Result<Self, Error> {
        if !matches!(self.0, Kind::Source(..)) || self.info().elements() > LARGEST_SHAPE_INPUT {
            return Ok(self);
        }
        let mut tensor = Tensor::zeros(self.info().clone())?;
        self.values(name)?.read_at(name, 0, tensor.bytes_mut())?;
        Ok(tensor.into())
    }

    fn borrowed(&self) -> Input<'_> {
        match &self.0 {
            Kind::Borrowed(view) => view.clone().into(),
            Kind::Owned(tensor) => tensor.into(),
            Kind::Source(info, source) => Input::from_source(info.clone(), *source),
            Kind::Shape(info) => info.clone().into(),
        }
    }

    fn given(&self) -> Given<'_> {
        match &self.0 {
            Kind::Borrowed(view) => Given::Values(view.clone()),
            Kind::Owned(tensor) => Given::Values(tensor.view()),
            Kind::Source(info, _) | Kind::Shape(info) => Given::Shape(info.clone()),
        }
    }

    fn values(&self, name: &TensorId) -> Result<Values<'_>, Error> {
        match &self.0 {
            Kind::Borrowed(view) => Ok(Values::Memory(view.bytes())),
            Kind::Owned(tensor) => Ok(Values::Memory(tensor.bytes())),
            Kind::Source(info, source) => Ok(Values::Source(info, *source)),
            Kind::Shape(_) => Err(Error::NoValues { name: name.clone() }),
        }
    }
}

impl Values<'_> {
    pub fn read_at(self, name: &TensorId, at: usize, to: &mut [u8]) -> Result<(), Error> {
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
