//! The batches of a run: where each lies in the inputs, and which of its anchors' values are kept.

use serigraph_core::{DType, Tensor, TensorId, TensorInfo};
use serigraph_onnx::internal::LARGEST_SHAPE_INPUT;
use serigraph_onnx::{Model, TensorSpec};
use serigraph_options::{AnchorReturnType, SessionOptions};

use crate::input::{Inputs, ReadInput};
use crate::{Error, Input};

/// `batchesPerStep` and `anchors`, as a run reads them.
#[derive(Clone, Copy)]
pub struct Flow<'a>(pub &'a SessionOptions);

impl Flow<'_> {
    pub fn batches(self) -> usize {
        self.0.batches_per_step()
    }

    fn return_type(self, anchor: &TensorId) -> AnchorReturnType {
        self.0.anchors().get(anchor).copied().unwrap_or_default()
    }

    /// Whether several batches' values of `anchor` are added up.
    pub fn sums(self, anchor: &TensorId) -> bool {
        self.batches() > 1 && self.return_type(anchor) == AnchorReturnType::Sum
    }

    /// What a run holds to add up those of its `anchors` that it sums.
    pub fn total_bytes<'a>(
        self,
        anchors: impl Iterator<Item = (&'a TensorId, &'a TensorInfo)>,
    ) -> u64 {
        let summed = anchors.filter(|(name, _)| self.sums(name));
        let bytes = |(_, info)| sum_info(info).map_or(u64::MAX, |info| info.bytes() as u64);
        summed.map(bytes).fold(0, u64::saturating_add)
    }

    /// The batches that each returned value stands for.
    fn period(self, anchor: &TensorId) -> usize {
        match self.return_type(anchor) {
            AnchorReturnType::All => 1,
            AnchorReturnType::EveryN(period) => period,
            _ => self.batches(),
        }
    }

    /// How many values of `anchor` a run returns.
    pub fn returns(self, anchor: &TensorId) -> usize {
        self.batches() / self.period(anchor)
    }

    /// Where on the output's leading axis the value of `anchor` in `batch` goes, if it is needed.
    pub fn slot(self, anchor: &TensorId, batch: usize) -> Option<usize> {
        let period = self.period(anchor);
        (self.sums(anchor) || (batch + 1).is_multiple_of(period)).then_some(batch / period)
    }

    /// The outputs of a run, from those of one batch.
    pub fn output_infos(
        self,
        anchors: &[TensorId],
        of_batch: &[TensorInfo],
    ) -> Result<Vec<TensorInfo>, Error> {
        let of_run = |(anchor, info)| stacked(self.returns(anchor), info);
        anchors.iter().zip(of_batch).map(of_run).collect()
    }

    /// The inputs to compile for, if a run's own hold several batches.
    pub fn one_batch(
        self,
        model: &Model,
        inputs: &Inputs<'_>,
    ) -> Result<Option<Inputs<'static>>, Error> {
        if self.batches() == 1 {
            return Ok(None);
        }
        let of_batch = |(spec, input): (&TensorSpec, &Input<'_>)| {
            let info = self.batch_info(spec, input.info())?;
            Ok(self.common_values(spec.name(), input, &info)?.map_or(info.into(), Input::from))
        };
        let values = inputs.iter(model).map(of_batch).collect::<Result<_, Error>>()?;
        Ok(Some(Inputs { values, further: inputs.further.clone(), packed: None }))
    }

    /// Batches lie along an axis of their own as in PopART, or along the rows as in Paddle.
    fn batch_info(self, spec: &TensorSpec, given: &TensorInfo) -> Result<TensorInfo, Error> {
        let (batches, row_axis) = (self.batches(), self.0.row_axis(spec.name().as_str()));
        let own_rank = spec.dims().is_some_and(|dims| dims.len() == given.rank());
        let shape = match (given.shape(), own_rank, row_axis) {
            ([first, rest @ ..], false, _) if *first == batches => Some(rest.to_vec()),
            ([rows, rest @ ..], true, Some(0)) if rows.is_multiple_of(batches) => {
                Some([&[rows / batches], rest].concat())
            }
            (shared, true, None) | (shared @ [], true, _) => Some(shared.to_vec()),
            _ => None,
        };
        let info = shape.map(|shape| TensorInfo::new(given.dtype(), shape)).transpose()?;
        info.filter(|info| spec.accepts(info)).ok_or_else(|| Error::Batches {
            batches,
            wanted: spec.clone(),
            given: given.clone(),
        })
    }

    /// The values that a small input has in every batch. One program runs them all, so only such
    /// values can decide a shape.
    fn common_values(
        self,
        name: &TensorId,
        input: &Input<'_>,
        info: &TensorInfo,
    ) -> Result<Option<Tensor>, Error> {
        let (Ok(values), ..=LARGEST_SHAPE_INPUT) = (input.values(name), info.elements()) else {
            return Ok(None);
        };
        let (mut first, mut later) = (Tensor::zeros(info.clone())?, vec![0; info.bytes()]);
        values.read_at(name, 0, first.bytes_mut())?;
        for at in (0..input.info().bytes()).step_by(later.len().max(1)).skip(1) {
            values.read_at(name, at, &mut later)?;
            if later != first.bytes() {
                return Ok(None);
            }
        }
        Ok(Some(first))
    }
}

/// `count` tensors of type `info`, along a leading axis unless there is one.
pub fn stacked(count: usize, info: &TensorInfo) -> Result<TensorInfo, Error> {
    let leading = Some(count).filter(|&count| count != 1);
    Ok(TensorInfo::new(info.dtype(), [leading.as_slice(), info.shape()].concat())?)
}

/// Drops the entries of `options` for streams that the anchors pruned.
pub fn forget_pruned(model: &Model, options: &mut SessionOptions) -> Result<(), Error> {
    let (mut axes, mut depths) =
        (options.row_axes().clone(), options.buffering_depth_map().clone());
    axes.retain(|name, _| !model.is_pruned(name.as_str()));
    depths.retain(|name, _| !model.is_pruned(name.as_str()));
    if (&axes, &depths) != (options.row_axes(), options.buffering_depth_map()) {
        options.set_row_axes(axes)?.set_buffering_depth_map(depths)?;
    }
    Ok(())
}

/// The type of the running sum of an anchor of type `info`. Floats are kept in 64 bits.
pub(crate) fn sum_info(info: &TensorInfo) -> Result<TensorInfo, Error> {
    let dtype = if info.dtype().is_float() { DType::F64 } else { info.dtype() };
    Ok(TensorInfo::new(dtype, info.shape())?)
}
