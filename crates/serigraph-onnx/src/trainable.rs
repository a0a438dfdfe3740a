//! Which weights train.

use std::sync::Arc;

use serigraph_core::{DType, Tensor, TensorId, TensorInfo};
use serigraph_graph::{Origin, Weight};

use crate::error::Refusal;
use crate::node::origin;
use crate::role::Role;
use crate::uses::Use;
use crate::{Model, OnnxError};

/// A weight's values are read this many at a time, so that no budget notices.
const PIECE: usize = 4096;

/// A weight that trains unless it is frozen.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TrainableWeight {
    /// Its name.
    pub name: TensorId,
    /// The nodes that use it, each once, behind those that only convert or rearrange it.
    pub users: Vec<Arc<str>>,
    /// How many of their inputs it is. A weight with more than one is shared.
    pub uses: usize,
}

/// Whether `test` holds for each element.
fn holds_only(weight: &Weight, test: impl Fn(f64) -> bool) -> Result<bool, Refusal> {
    let (dtype, elements) = (weight.info().dtype(), weight.info().elements());
    for start in (0..elements).step_by(PIECE) {
        let mut piece = Tensor::zeros(TensorInfo::new(dtype, [PIECE.min(elements - start)])?)?;
        let read = weight.bytes().read_at(start * dtype.size(), piece.bytes_mut());
        read.map_err(|error| Refusal(format!("its data cannot be read: {error}")))?;
        if !piece.scalars().all(|x| test(x.to_f64())) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Fixes the uses in which the weight's values show it to be a constant.
fn fix_by_values(weight: &Weight, uses: &mut [Use<'_>]) -> Result<(), Refusal> {
    // The end of float16's range, or else where a square no longer fits float32.
    let mask = match weight.info().dtype() {
        DType::F16 => 65504.0,
        _ => f64::from(f32::MAX).sqrt(),
    };
    let may_mask = |used: &Use<'_>| !matches!(used.role, Role::Matrix | Role::Table | Role::Fixed);
    let is_mask = uses.iter().any(may_mask) && !holds_only(weight, |x| x.abs() < mask)?;
    let may_stand_in = |used: &Use<'_>| used.role == Role::MaybeStandIn;
    let stands_in = uses.iter().any(may_stand_in)
        && (holds_only(weight, |x| x == 1.0)? || holds_only(weight, |x| x == 0.0)?);
    for used in uses.iter_mut().filter(|used| is_mask || stands_in && may_stand_in(used)) {
        used.role = Role::Fixed;
    }
    Ok(())
}

type Uses<'a> = (&'a TensorId, &'a TensorInfo, Vec<Use<'a>>);

impl Model {
    /// Each float initializer and each `Constant` that is a weight, with its uses.
    pub(crate) fn uses(&self) -> Result<Vec<Uses<'_>>, OnnxError> {
        let initializers = self.initializers.iter().map(|name| (name, false));
        let floats = initializers.chain(self.constants.iter().map(|name| (name, true)));
        let floats = Vec::from_iter(floats.filter_map(|(name, is_constant)| {
            let weight = self.weights().get(name.as_str())?;
            weight.info().dtype().is_float().then_some((name, weight, is_constant))
        }));
        let uses = self.uses_of(floats.iter().map(|(name, ..)| *name));
        let mut all = Vec::with_capacity(floats.len());
        for ((name, weight, is_constant), mut uses) in floats.into_iter().zip(uses) {
            for used in uses.iter_mut().filter(|used| is_constant && used.role == Role::Operand) {
                used.role = Role::Fixed;
            }
            fix_by_values(weight, &mut uses).map_err(|why| why.of_tensor(name.as_str()))?;
            all.push((name, weight.info(), uses));
        }
        Ok(all)
    }

    /// The weights that train by default, in the file's order. Left out is one that any node takes
    /// as a statistic, a scalar constant, a scale of quantisation, a setting or a mask.
    #[doc(hidden)]
    pub fn trainable(&self) -> Result<Vec<TrainableWeight>, OnnxError> {
        let trainable = self.uses()?.into_iter().filter(|(_, info, uses)| {
            !uses.is_empty() && uses.iter().all(|used| used.trains(info))
        });
        let describe = |(name, _, uses): Uses<'_>| {
            let mut users: Vec<_> = uses.iter().map(|used| used.user.clone()).collect();
            users.dedup();
            TrainableWeight { name: name.clone(), users, uses: uses.len() }
        };
        Ok(trainable.map(describe).collect())
    }

    /// The name of a `BatchNormalization` that takes its statistics from each batch.
    #[doc(hidden)]
    pub fn normalizer_in_training_mode(&self) -> Option<Arc<str>> {
        let nodes = self.library.reachable(&self.nodes).into_iter();
        let mut normalizers = nodes.filter(|node| node.op_type == "BatchNormalization");
        let node = normalizers.find(|node| {
            node.attribute.iter().any(|own| own.name == "training_mode" && own.i != 0)
        })?;
        Some(origin(node, &Origin::default()).name)
    }
}
