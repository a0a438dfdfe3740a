//! Rows of inputs and targets, which stay in their files and are read a batch at a time.

use std::ops::Range;
use std::path::Path;

use serigraph::core::Scalar;
use serigraph::onnx::Given;
use serigraph::onnx::internal::LARGEST_SHAPE_INPUT;
use serigraph::{
    DType, Error, Input, SessionOptions, Source, Tensor, TensorInfo, TensorSpec, TensorView,
};

use crate::error::{CliError, TrainingError};
use crate::files::cannot_read;
use crate::inputs::Supplied;

/// A whole tensor is read this many bytes at a time.
const CHUNK: usize = 64 << 10;

/// One tensor of a data set.
pub(super) struct Column {
    pub(super) data: Supplied,
    /// The axis of its rows, unless every batch gets all of it.
    pub(super) axis: Option<usize>,
}

impl Column {
    pub(super) fn rows(&self) -> Option<usize> {
        Some(self.data.info().shape()[self.axis?])
    }

    /// Its type in a batch of `rows`.
    pub(super) fn info(&self, rows: usize) -> Result<TensorInfo, CliError> {
        let mut shape = self.data.info().shape().to_vec();
        self.axis.into_iter().for_each(|axis| shape[axis] = rows);
        Ok(TensorInfo::new(self.data.info().dtype(), shape)?)
    }

    fn read(&self, rows: &[usize], into: &mut Tensor) -> Result<(), CliError> {
        let (info, mut rest) = (self.data.info(), into.bytes_mut());
        let mut read = |start: usize, len: usize| {
            let part = rest.split_off_mut(..len).unwrap_or_default();
            self.data.read_at(start as u64, part).map_err(cannot_read(self.path()))?;
            if info.dtype() == DType::Bool {
                part.iter_mut().for_each(|byte| *byte = (*byte != 0).into());
            }
            Ok(())
        };
        let Some(axis) = self.axis else { return read(0, info.bytes()) };
        let (outer, inner) = info.shape().split_at(axis);
        let size = inner[1..].iter().product::<usize>() * info.dtype().size();
        for block in 0..outer.iter().product() {
            for run in rows.chunk_by(|row, next| row + 1 == *next) {
                read((block * inner[0] + run[0]) * size, run.len() * size)?;
            }
        }
        Ok(())
    }

    /// Visits all its bytes in order, in pieces of whole elements.
    pub(super) fn scan(&self, mut visit: impl FnMut(&[u8])) -> Result<(), CliError> {
        let (len, mut chunk) = (self.data.info().bytes(), vec![0; CHUNK]);
        for start in (0..len).step_by(CHUNK) {
            let piece = &mut chunk[..CHUNK.min(len - start)];
            self.data.read_at(start as u64, piece).map_err(cannot_read(self.path()))?;
            visit(piece);
        }
        Ok(())
    }

    /// Visits all its values in order.
    pub(super) fn values(&self, mut visit: impl FnMut(f64)) -> Result<(), CliError> {
        let dtype = self.data.info().dtype();
        self.scan(|bytes| {
            (0..bytes.len() / dtype.size())
                .for_each(|at| visit(Scalar::read(dtype, bytes, at).to_f64()))
        })
    }

    /// Its values, if they are the same in each batch and few enough to decide a shape.
    fn shaping_values(&self) -> Result<Option<Tensor>, CliError> {
        if self.axis.is_some() || self.data.info().elements() > LARGEST_SHAPE_INPUT {
            return Ok(None);
        }
        self.data.check_conversion()?;
        let mut values = Tensor::zeros(self.data.info().clone())?;
        self.read(&[], &mut values)?;
        Ok(Some(values))
    }

    pub(super) fn path(&self) -> &Path {
        self.data.path().unwrap_or(Path::new(""))
    }
}

pub(super) struct Data {
    pub(super) inputs: Vec<Column>,
    /// For each input, its [`Column::shaping_values`].
    shaping: Vec<Option<Tensor>>,
    pub(super) target: Option<Column>,
    /// Whether the target gives a new head before a sigmoid one class in all for each line.
    pub(super) exclusive: bool,
    pub(super) rows: usize,
}

impl Data {
    /// `inputs` in the model's order, unless they are not its own or their rows differ in number.
    pub(super) fn new(
        mut given: Vec<Supplied>,
        wanted: &[TensorSpec],
        options: &SessionOptions,
    ) -> Result<Self, CliError> {
        let mut inputs = Vec::new();
        let is_wanted = |name: &str| wanted.iter().any(|spec| spec.name().as_str() == name);
        if let Some(Supplied { name, .. }) = given.iter().find(|input| !is_wanted(&input.name)) {
            return Err(Error::UnknownInput { name: name.clone(), wanted: wanted.into() }.into());
        }
        for name in wanted.iter().map(TensorSpec::name) {
            let mut named = given.extract_if(.., |input| input.name == name.as_str());
            let missing = || Error::MissingInput { name: name.clone(), wanted: wanted.into() };
            let data = named.next().ok_or_else(missing)?;
            if named.next().is_some() {
                return Err(Error::RepeatedInput { name: name.clone() }.into());
            }
            let rank = data.info().rank();
            let axis = options.row_axis(name.as_str()).filter(|&axis| axis > 0 || rank > 0);
            if let Some(axis) = axis.filter(|&axis| axis >= rank) {
                return Err(TrainingError::RowAxis {
                    name: data.name.clone(),
                    axis,
                    info: data.info().clone(),
                }
                .into());
            }
            inputs.push(Column { data, axis });
        }
        let mut counts = inputs.iter().filter_map(|input| Some((&input.data.name, input.rows()?)));
        let (first, rows) =
            counts.next().filter(|(_, rows)| *rows > 0).ok_or(TrainingError::NoRows)?;
        if let Some((other, found)) = counts.find(|(_, found)| *found != rows) {
            let (first, other) = (first.clone(), other.clone());
            return Err(TrainingError::InputRows { first, rows, other, found }.into());
        }
        let shaping = inputs.iter().map(Column::shaping_values).collect::<Result<_, _>>()?;
        Ok(Self { inputs, shaping, target: None, exclusive: false, rows })
    }

    pub(super) fn columns(&self) -> impl Iterator<Item = &Column> {
        self.inputs.iter().chain(&self.target)
    }

    /// What an import needs to know of the inputs in a batch of `rows`.
    pub(super) fn to_import(&self, rows: usize) -> Result<Vec<Given<'_>>, CliError> {
        let given = self.inputs.iter().zip(&self.shaping).map(|(input, values)| match values {
            Some(values) => Ok(Given::Values(values.view())),
            None => input.info(rows).map(Given::Shape),
        });
        given.collect()
    }

    /// The same, as a plan takes it.
    pub(super) fn to_plan(&self, rows: usize) -> Result<Vec<(&str, Input<'_>)>, CliError> {
        let inputs = self.to_import(rows)?.into_iter().map(|given| match given {
            Given::Values(values) => values.into(),
            other => other.info().clone().into(),
        });
        Ok(self.inputs.iter().map(|input| input.data.name.as_str()).zip(inputs).collect())
    }

    /// What a batch of `rows` takes of the memory, with the list of its rows.
    pub(super) fn batch_bytes(&self, rows: usize) -> Result<u64, CliError> {
        let mut bytes = self.columns().map(|column| Ok(column.info(rows)?.bytes() as u64));
        let list = (rows as u64).saturating_mul(size_of::<usize>() as u64);
        bytes.try_fold(list, |total, bytes: Result<_, CliError>| Ok(total.saturating_add(bytes?)))
    }
}

/// Some of a data set's rows.
#[derive(Clone)]
pub(super) struct Subset<'a> {
    pub(super) data: &'a Data,
    pub(super) rows: Range<usize>,
}

impl Subset<'_> {
    /// The rows of its full batches, and of its last.
    pub(super) fn batch_sizes(&self, batch: usize) -> [usize; 2] {
        [batch.min(self.rows.len()), (self.rows.len() - 1) % batch + 1]
    }
}

/// The rows of one step, in memory that the next step uses again.
#[derive(Default)]
pub(super) struct Batch {
    /// The inputs, and then any target.
    tensors: Vec<Tensor>,
}

impl Batch {
    pub(super) fn read(&mut self, data: &Data, rows: &[usize]) -> Result<(), CliError> {
        let infos = data.columns().map(|column| column.info(rows.len()));
        let infos: Vec<_> = infos.collect::<Result<_, _>>()?;
        if !self.tensors.iter().map(Tensor::info).eq(&infos) {
            self.tensors.clear();
            self.tensors = infos.into_iter().map(Tensor::zeros).collect::<Result<_, _>>()?;
        }
        data.columns().zip(&mut self.tensors).try_for_each(|(column, into)| column.read(rows, into))
    }

    pub(super) fn inputs<'a>(
        &'a self,
        data: &'a Data,
    ) -> impl Iterator<Item = (&'a str, TensorView<'a>)> {
        let names = data.inputs.iter().map(|input| input.data.name.as_str());
        names.zip(self.tensors.iter().map(Tensor::view))
    }

    pub(super) fn target(&self, data: &Data) -> Option<TensorView<'_>> {
        self.tensors.get(data.inputs.len()).map(Tensor::view)
    }

    /// The first input that holds a NaN or an infinity, the value, and its row's place in the batch.
    /// Minus infinity does not count, since masks hold it.
    pub(super) fn flaw<'a>(&self, data: &'a Data) -> Option<(&'a Column, f64, Option<usize>)> {
        data.inputs.iter().zip(&self.tensors).find_map(|(input, tensor)| {
            let mut values = tensor.scalars().map(|scalar| scalar.to_f64()).enumerate();
            let (index, value) = values.find(|(_, x)| x.is_nan() || *x == f64::INFINITY)?;
            let place = input.axis.map(|axis| {
                index / tensor.shape()[axis + 1..].iter().product::<usize>() % tensor.shape()[axis]
            });
            Some((input, value, place))
        })
    }
}
