//! Batch normalisations that were exported in training mode.

use std::sync::Arc;

use serigraph_core::TensorId;
use serigraph_graph::Origin;

use crate::edit::Edit;
use crate::file::nodes::origin;
use crate::file::proto::NodeProto;
use crate::file::wire::nested;
use crate::parameters::wiring::{Step, Wiring};
use crate::{Model, OnnxError};

/// The positions of a `BatchNormalization`'s mean and variance.
const STATISTICS: [usize; 2] = [3, 4];

/// A stored mean or variance.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Statistic {
    /// Its name.
    pub weight: TensorId,
    /// The output that holds its next value.
    pub next: TensorId,
}

/// A model whose normalisations use each batch's statistics, in its two modes.
#[derive(Debug)]
#[non_exhaustive]
pub struct Normalizers {
    /// It also gives the next values of `statistics`.
    pub training: Model,
    /// It uses the stored statistics.
    pub inference: Model,
    /// Those that are not frozen.
    pub statistics: Vec<Statistic>,
}

fn is_in_training_mode(node: &NodeProto) -> bool {
    node.op_type == "BatchNormalization"
        && node.attribute.iter().any(|own| own.name == "training_mode" && own.i != 0)
}

impl<'a> Wiring<'a> {
    /// The normalisations in training mode that work on data, and not on a weight.
    fn batch_normalizers(&self) -> impl Iterator<Item = &Step<'a>> {
        let is_fed = |step: &Step<'_>| step.input(0).is_some_and(|x| self.wires[x].is_fed);
        self.steps.iter().filter(move |step| is_in_training_mode(step.node) && is_fed(step))
    }

    /// Whether a normalisation has its statistics to itself, so that they can be updated.
    fn owns_statistics(&self, step: &Step<'_>) -> bool {
        let is_own = |position| {
            step.input(position).map(|x| &self.wires[x]).is_some_and(|wire| {
                wire.readers.len() == 1
                    && self.model.initializers.iter().any(|name| name.as_str() == wire.name)
            })
        };
        let mut updates = step.outputs.iter().skip(1).map(|&x| &self.wires[x]);
        step.place.depth == 0
            && !step.outputs.is_empty()
            && STATISTICS.into_iter().all(is_own)
            && updates.all(|wire| wire.readers.is_empty() && !wire.is_output)
    }
}

fn use_stored_statistics(edit: &mut Edit<'_>, node: &NodeProto) {
    if let Some(step) = edit.maker(&node.output[0]) {
        step.remove_attributes(&["training_mode"]);
        step.outputs.truncate(1);
    }
    edit.declared.retain(|(name, _)| !node.output[1..].contains(name));
}

#[doc(hidden)]
impl Model {
    fn wiring_of_normalizers(&self) -> Option<Wiring<'_>> {
        let mut nodes = self.library.reachable(&self.nodes).into_iter();
        nodes.any(is_in_training_mode).then(|| Wiring::new(self))
    }

    /// Its two modes, if it has a `BatchNormalization` in training mode. One whose statistics are
    /// `frozen` uses those in both.
    pub fn normalizers(
        &self,
        frozen: impl Fn(&str) -> bool,
    ) -> Result<Option<Normalizers>, OnnxError> {
        let Some(wiring) = self.wiring_of_normalizers() else { return Ok(None) };
        let steps = wiring.batch_normalizers().filter(|step| wiring.owns_statistics(step));
        let nodes = Vec::from_iter(steps.map(|step| step.node));
        if nodes.is_empty() {
            return Ok(None);
        }
        let (mut inference, mut statistics) = (Edit::new(self)?, Vec::new());
        let mut training = inference.clone();
        for node in nodes {
            use_stored_statistics(&mut inference, node);
            let stored = STATISTICS.map(|position| node.input[position].as_str());
            if stored.into_iter().any(&frozen) {
                use_stored_statistics(&mut training, node);
                continue;
            }
            let mut outputs = vec![node.output[0].clone()];
            for weight in stored {
                let next = training.fresh_name(&format!("{weight}.next"));
                training.outputs.push((next.clone(), nested(1, &next)));
                statistics.push(Statistic { weight: weight.into(), next: next.as_str().into() });
                outputs.push(next);
            }
            if let Some(step) = training.maker(&node.output[0]) {
                step.outputs = outputs;
            }
        }
        let (training, inference) = (training.finish()?, inference.finish()?);
        Ok(Some(Normalizers { training, inference, statistics }))
    }

    /// The name of a `BatchNormalization` in training mode whose statistics cannot be updated.
    pub fn normalizer_without_statistics(&self) -> Option<Arc<str>> {
        let wiring = self.wiring_of_normalizers()?;
        let step = wiring.batch_normalizers().find(|step| !wiring.owns_statistics(step))?;
        Some(origin(step.node, &Origin::default()).name)
    }
}
