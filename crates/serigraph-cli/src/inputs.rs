//! Gathers a model's inputs from the command line, or makes them up.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use serigraph::core::Scalar;
use serigraph::{DType, Dim, Input, Session, Source, Tensor, TensorInfo, TensorSpec};

use crate::args::ModelArgs;
use crate::error::CliError;
use crate::files::{self, Named, Stored};

/// The elements that are converted at a time.
const WINDOW: usize = 4096;

/// What `numpy.savez` calls an array that it is given without a name.
const NUMPYS_NAME: &str = "arr_0";

/// An input, in the type that the model wants. Its values are read or made as a run asks for them.
pub(crate) struct Supplied {
    pub(crate) name: String,
    info: TensorInfo,
    /// `None` if it is synthetic.
    file: Option<Stored>,
}

impl Supplied {
    fn stored(name: String, stored: Stored) -> Self {
        Self { name, info: stored.info().clone(), file: Some(stored) }
    }

    pub(crate) fn synthetic(name: &str, info: TensorInfo) -> Self {
        Self { name: name.into(), info, file: None }
    }

    /// The one tensor in the file at `path`, in the type that it has there.
    pub(crate) fn lone(name: &str, path: &Path) -> Result<Self, CliError> {
        if !files::holds_named_tensors(path) {
            return Ok(Self::stored(name.into(), files::read_one(path)?.1));
        }
        match <[_; 1]>::try_from(files::read_named(path)?) {
            Ok([(_, stored)]) => Ok(Self::stored(name.into(), stored)),
            Err(all) => {
                let reason = format!("it holds {} tensors; save the {name} by itself", all.len());
                Err(files::cannot_read(path)(io::Error::other(reason)))
            }
        }
    }

    /// The same values as `dtype`. [`check_conversion`](Self::check_conversion) tells if they fit.
    pub(crate) fn converted(self, dtype: DType) -> Result<Self, CliError> {
        Ok(Self { info: TensorInfo::new(dtype, self.info.shape())?, ..self })
    }

    /// A value in its file that is `wanted`.
    pub(crate) fn find(&self, wanted: impl Fn(f64) -> bool) -> Result<Option<f64>, CliError> {
        let (Some(stored), mut found) = (&self.file, None) else { return Ok(None) };
        let check = |_, x: Scalar| found = found.or(Some(x.to_f64()).filter(|&x| wanted(x)));
        scan(&stored.unordered(), 0, stored.info().elements(), check)
            .map_err(files::cannot_read(stored.path()))?;
        Ok(found)
    }

    pub(crate) fn info(&self) -> &TensorInfo {
        &self.info
    }

    pub(crate) fn input(&self) -> Input<'_> {
        Input::from_source(self.info.clone(), self)
    }

    pub(crate) fn path(&self) -> Option<&Path> {
        self.file.as_ref().map(Stored::path)
    }

    /// The most memory that it takes.
    pub(crate) fn held_bytes(&self) -> u64 {
        self.file.as_ref().map_or(0, Stored::held_bytes)
    }

    /// Reads all of it if its file has another type, and refuses a value that would change.
    pub(crate) fn check_conversion(&self) -> Result<(), CliError> {
        let wanted = self.info.dtype();
        let Some(stored) = self.file.as_ref().filter(|it| it.info().dtype() != wanted) else {
            return Ok(());
        };
        let (mut lost, mut converted) = (None, [0; size_of::<u64>()]);
        let check =
            |_, value| lost = lost.take().or_else(|| convert(value, wanted, &mut converted, 0));
        scan(&stored.unordered(), 0, stored.info().elements(), check)
            .map_err(files::cannot_read(stored.path()))?;
        lost.map_or(Ok(()), |value| Err(self.cannot_hold(value)))?;
        tracing::info!(
            "converted input `{}` from {} to {wanted}",
            self.name,
            stored.info().dtype()
        );
        Ok(())
    }

    fn cannot_hold(&self, value: String) -> CliError {
        CliError::Conversion { name: self.name.clone(), value, wanted: self.info.dtype() }
    }

    /// All of it, in memory.
    pub(crate) fn to_tensor(&self) -> Result<Tensor, CliError> {
        let mut tensor = Tensor::zeros(self.info.clone())?;
        let path = self.path().unwrap_or(Path::new(""));
        self.read_at(0, tensor.bytes_mut()).map_err(files::cannot_read(path))?;
        if tensor.dtype() == DType::Bool {
            tensor = tensor.view().to_tensor()?;
        }
        Ok(tensor)
    }
}

impl Source for Supplied {
    /// Synthetic floats are spread over `[0, 1)`. Integers are 1: a valid token, and a mask that
    /// hides nothing.
    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let dtype = self.info.dtype();
        let (first, count) = (offset as usize / dtype.size(), bytes.len() / dtype.size());
        let synthetic = |i: usize| match dtype.is_float() {
            true => Scalar::Float((i as f64 * std::f64::consts::SQRT_2).fract()),
            false => Scalar::Int(1),
        };
        match &self.file {
            Some(stored) if stored.info().dtype() == dtype => stored.read_at(offset, bytes)?,
            Some(stored) => {
                let mut lost = None;
                scan(stored, first, count, |i, x| {
                    lost = lost.take().or_else(|| convert(x, dtype, bytes, i))
                })?;
                lost.map_or(Ok(()), |value| {
                    Err(io::Error::other(self.cannot_hold(value).to_string()))
                })?;
            }
            None => (0..count).for_each(|i| synthetic(first + i).write(dtype, bytes, i)),
        }
        Ok(())
    }
}

/// Visits `count` elements from the `first` on, numbering them from 0.
fn scan(
    stored: &Stored,
    first: usize,
    count: usize,
    mut visit: impl FnMut(usize, Scalar),
) -> io::Result<()> {
    let (dtype, mut window) = (stored.info().dtype(), [0; WINDOW * size_of::<u64>()]);
    for start in (0..count).step_by(WINDOW) {
        let len = WINDOW.min(count - start);
        stored
            .read_at(((first + start) * dtype.size()) as u64, &mut window[..len * dtype.size()])?;
        (0..len).for_each(|i| visit(start + i, Scalar::read(dtype, &window, i)));
    }
    Ok(())
}

pub(crate) fn gather(args: &ModelArgs, session: &Session) -> Result<Vec<Supplied>, CliError> {
    if args.inputs.is_empty() {
        return synthetic(session.inputs(), &args.dims, session.options().batches_per_step());
    }
    from_files(&args.inputs, session.inputs(), session.optional_inputs())
}

pub(crate) fn from_files(
    arguments: &[String],
    required: &[TensorSpec],
    optional: &[TensorSpec],
) -> Result<Vec<Supplied>, CliError> {
    let specs = &[required, optional].concat();
    let mut inputs = Vec::new();
    for argument in arguments {
        for (name, stored) in read(argument, specs, required)? {
            let spec = specs.iter().find(|spec| spec.name().as_str() == name);
            let dtype = spec.map_or(stored.info().dtype(), TensorSpec::dtype);
            inputs.push(Supplied::stored(name, stored).converted(dtype)?);
        }
    }
    Ok(inputs)
}

fn read(argument: &str, specs: &[TensorSpec], required: &[TensorSpec]) -> Result<Named, CliError> {
    // Both a name and a path may hold an `=`, so the model's own names are tried first.
    let by_spec = specs.iter().find_map(|spec| {
        let name = spec.name().as_str();
        Some((name, argument.strip_prefix(name)?.strip_prefix('=')?))
    });
    let whole = Path::new(argument);
    let is_archive = files::holds_named_tensors(whole);
    let unknown_name = || argument.split_once('=').filter(|_| !is_archive && !whole.exists());
    let (name, path) = match by_spec.or_else(unknown_name) {
        Some((name, path)) => (Some(name), path),
        None => (None, argument),
    };
    let is_input = |name: &str| specs.iter().any(|spec| spec.name().as_str() == name);
    let path = Path::new(path);
    let (own_name, tensor) = if files::holds_named_tensors(path) {
        let mut tensors = files::read_named(path)?;
        match (&tensors[..], name) {
            ([(own, _)], _) if own == NUMPYS_NAME && (name.is_some() || !is_input(own)) => {
                (None, tensors.remove(0).1)
            }
            (_, None) => return Ok(tensors),
            (_, Some(_)) => {
                let reason = io::Error::other("it names its own tensors; give it without NAME=");
                return Err(files::cannot_read(path)(reason));
            }
        }
    } else {
        files::read_one(path)?
    };
    let name = match (name, required) {
        (Some(name), _) => name.into(),
        (None, [only]) if !own_name.as_ref().is_some_and(|own| is_input(own)) => {
            only.name().to_string()
        }
        (None, _) => own_name.ok_or_else(|| CliError::UnnamedInput {
            argument: argument.into(),
            known: Vec::from_iter(required.iter().map(|spec| spec.name().as_str())).join(", "),
        })?,
    };
    Ok(vec![(name, tensor)])
}

/// Writes `value` as element `index` of `bytes`, and gives it in words if that changed it. NumPy makes
/// float64 and int64 unless told otherwise. A float may round to a narrower float; no other value
/// may change.
fn convert(value: Scalar, wanted: DType, bytes: &mut [u8], index: usize) -> Option<String> {
    value.write(wanted, bytes, index);
    let after = Scalar::read(wanted, bytes, index);
    match value {
        Scalar::Int(int) => (after.to_i128() != int).then(|| int.to_string()),
        Scalar::Float(float) if wanted.is_float() => {
            (float.is_finite() != after.to_f64().is_finite()).then(|| format!("{float:e}"))
        }
        Scalar::Float(float) => {
            (float.fract() != 0.0 || float as i128 != after.to_i128()).then(|| format!("{float:?}"))
        }
    }
}

pub(crate) fn synthetic(
    specs: &[TensorSpec],
    sizes: &[(String, usize)],
    batches: usize,
) -> Result<Vec<Supplied>, CliError> {
    let dims = specs.iter().flat_map(|spec| spec.dims().unwrap_or_default());
    let known: BTreeSet<&str> = dims
        .filter_map(|dim| if let Dim::Named(name) = dim { Some(&name[..]) } else { None })
        .collect();
    if let Some((name, _)) = sizes.iter().find(|(name, _)| !known.contains(&name[..])) {
        let known = if known.is_empty() { "none".into() } else { Vec::from_iter(known).join(", ") };
        return Err(CliError::UnknownDim { name: name.clone(), known });
    }
    let size = |dim: &Dim| match dim {
        Dim::Fixed(size) => *size,
        Dim::Named(name) => {
            sizes.iter().rfind(|(given, _)| given == name).map_or(1, |&(_, size)| size)
        }
        _ => 1,
    };
    let mut inputs = Vec::new();
    for spec in specs {
        let dims = spec.dims().ok_or_else(|| CliError::Shapeless(spec.name().to_string()))?;
        let shape = (batches > 1).then_some(batches).into_iter().chain(dims.iter().map(size));
        let info = TensorInfo::new(spec.dtype(), Vec::from_iter(shape))?;
        tracing::info!("no input was given, so `{}` is synthetic: {info}", spec.name());
        inputs.push(Supplied::synthetic(spec.name().as_str(), info));
    }
    Ok(inputs)
}
