//! The made-up inputs of `syntheticDataMode`.

use std::io;

use serigraph_core::{DType, Scalar, Tensor, TensorInfo};
use serigraph_graph::{Builder, Distribution, GraphError, Weights, reference};
use serigraph_onnx::{Dim, Given, TensorSpec};
use serigraph_options::SyntheticDataMode;
use serigraph_runtime::flow::stacked;
use serigraph_runtime::input::ReadInput;
use serigraph_runtime::plans::Compiled;
use serigraph_runtime::{Error, Input, Source};

/// The elements that are drawn. An input repeats them, so that making it up costs a run no more than
/// a copy. It is a prime, so that rows differ.
const DRAWS: usize = 4093;

/// The values of one input, of any shape.
pub(crate) struct Synthetic(Tensor);

impl Synthetic {
    /// One for each of `inputs`, unless `mode` is off.
    pub(crate) fn all(
        mode: SyntheticDataMode,
        inputs: &[TensorSpec],
    ) -> Result<Option<Vec<Self>>, Error> {
        let distribution = match mode {
            SyntheticDataMode::Off => return Ok(None),
            SyntheticDataMode::RandomNormal => Some(Distribution::Normal),
            SyntheticDataMode::RandomUniform => Some(Distribution::Uniform),
            _ => None,
        };
        tracing::info!("`syntheticDataMode` is {mode}, so only the shapes of the inputs are used");
        let make = |(seed, spec): (u64, &TensorSpec)| {
            let info = TensorInfo::new(spec.dtype(), [DRAWS])?;
            let drawn = distribution.map(|distribution| draw(distribution, &info, seed));
            drawn.unwrap_or_else(|| Ok(Tensor::zeros(info)?)).map(Self)
        };
        let all: Result<_, GraphError> = (0..).zip(inputs).map(make).collect();
        Ok(Some(all.map_err(serigraph_compiler::CompileError::from)?))
    }
}

/// The type of an input that was not given, if the model fixes its shape.
pub(crate) fn declared(spec: &TensorSpec, batches: usize) -> Option<TensorInfo> {
    let size = |dim: &Dim| if let Dim::Fixed(size) = dim { Some(*size) } else { None };
    let shape: Option<Vec<_>> = spec.dims()?.iter().map(size).collect();
    stacked(batches, &TensorInfo::new(spec.dtype(), shape?).ok()?).ok()
}

/// What a run reads in place of `inputs`. Those that decided a shape of `batch` keep the values
/// that they have in `of_batch`, and those that the model does not require keep their own.
pub(crate) fn stand_ins<'a>(
    all: &'a [Synthetic],
    inputs: &'a [Input<'_>],
    of_batch: &'a [Input<'_>],
    batch: &Compiled,
) -> Vec<Input<'a>> {
    let stand_in = |position: usize| match of_batch[position].given() {
        _ if position >= all.len() => inputs[position].borrowed(),
        Given::Values(view) if batch.shape_inputs.contains(&position) => view.into(),
        _ => Input::from_source(inputs[position].info().clone(), &all[position]),
    };
    (0..inputs.len()).map(stand_in).collect()
}

/// Integers are 0 or 1, which suits a token, an index and a mask alike.
fn draw(distribution: Distribution, info: &TensorInfo, seed: u64) -> Result<Tensor, GraphError> {
    let (mut builder, floats) = (Builder::new(), info.dtype().is_float());
    let drawn = match floats {
        true => builder.random(distribution, info, seed)?,
        false => {
            builder.random(Distribution::Uniform, &TensorInfo::new(DType::F64, [DRAWS])?, seed)?
        }
    };
    builder.output("drawn", drawn)?;
    let drawn = reference::evaluate(builder.graph(), &Weights::new(), &[])?.remove(0);
    let heads = |i| Scalar::from(Scalar::read(DType::F64, drawn.bytes(), i).to_f64() < 0.5);
    Ok(if floats { drawn } else { Tensor::from_fn(info.clone(), heads)? })
}

impl Source for Synthetic {
    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let draws = self.0.bytes();
        let start = (offset % draws.len() as u64) as usize;
        let (first, rest) = bytes.split_at_mut(bytes.len().min(draws.len() - start));
        first.copy_from_slice(&draws[start..][..first.len()]);
        rest.chunks_mut(draws.len()).for_each(|lap| lap.copy_from_slice(&draws[..lap.len()]));
        Ok(())
    }
}
