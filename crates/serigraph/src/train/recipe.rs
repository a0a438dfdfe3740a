//! What is trained, and to what end.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use glob::Pattern;
use serigraph_core::{DType, TensorId, TensorInfo};
use serigraph_graph::Op;
use serigraph_onnx::{Dropout, Model, TrainableWeight};
use serigraph_options::SessionOptions;
use serigraph_train::{Home, Loss, Objective, Variable, reached};

use crate::{Error, words};

pub(super) struct Recipe {
    pub(super) loss: Loss,
    pub(super) output: TensorId,
    pub(super) dropout: Dropout,
    /// The weights that would train if none were frozen.
    pub(super) trainable: Vec<TrainableWeight>,
    /// Those that are neither frozen nor before a quantiser.
    pub(super) weights: Vec<TensorId>,
    /// How many are not frozen, but before a quantiser.
    pub(super) before_quantizers: usize,
    /// The weights and nodes whose gradients steer the loss scale.
    pub(super) tracked: Vec<Arc<str>>,
    /// The replicas that the user asked for.
    pub(super) replica_factor: usize,
}

fn names(weight: &TrainableWeight) -> impl Iterator<Item = &str> {
    weight.users.iter().map(|user| &**user).chain([weight.name.as_str()])
}

/// The `trainable` weights that `pattern` matches, in the first way in which it matches any.
fn matching<'a>(
    trainable: &'a [TrainableWeight],
    pattern: &str,
) -> Result<Vec<&'a TensorId>, Error> {
    let glob = Pattern::new(pattern).ok();
    let ways: [&dyn Fn(&str) -> bool; 3] = [
        &|name| name == pattern,
        &|name| glob.as_ref().is_some_and(|glob| glob.matches(name)),
        &|name| name.contains(pattern),
    ];
    let matching = |way: &dyn Fn(&str) -> bool| {
        Vec::from_iter(trainable.iter().filter(|own| names(own).any(way)).map(|own| &own.name))
    };
    let matched = ways.into_iter().map(matching).find(|matched| !matched.is_empty());
    matched.ok_or_else(|| Error::NothingFrozen { pattern: pattern.into() })
}

/// The patterns by which a user chooses the weights that train.
#[derive(Clone, Default)]
pub(super) struct Patterns {
    pub(super) frozen: Vec<String>,
    pub(super) only: Vec<String>,
}

impl Patterns {
    /// The names of the `trainable` weights that are left to train.
    pub(super) fn unfrozen(&self, trainable: &[TrainableWeight]) -> Result<Vec<TensorId>, Error> {
        let all = trainable.iter().map(|weight| &weight.name);
        let (mut frozen, mut wanted) = (HashSet::new(), HashSet::new());
        for pattern in &self.frozen {
            frozen.extend(matching(trainable, pattern)?);
        }
        for pattern in &self.only {
            wanted.extend(matching(trainable, pattern)?);
        }
        let all = all.filter(|name| self.only.is_empty() || wanted.contains(name));
        Ok(all.filter(|name| !frozen.contains(name)).cloned().collect())
    }
}

/// Takes out of `weights` those that get to `output` through a quantiser, and counts them. Their
/// gradient would stop at its levels, yet pass its scale and go round it, and so be wrong.
pub(super) fn leave_out_quantized(
    weights: &mut Vec<TensorId>,
    model: &Model,
    output: &TensorId,
) -> usize {
    let before = model.before_quantizers(output.as_str());
    weights.extract_if(.., |name| before.contains(name.as_str())).count()
}

/// Warns of what makes a step or an evaluation differ from what a user would expect.
pub(super) fn warn_of_batch_statistics(model: &Model) {
    if let Some(node) = model.normalizer_in_training_mode() {
        tracing::warn!(
            "the BatchNormalization {} has `training_mode` set, so it uses each batch's \
             statistics, in validation and in the trained model too, and its stored ones are never \
             updated; export the model in eval mode",
            words::name(&node)
        );
    }
}

impl Recipe {
    /// The weights that the loss depends on, the last to be used first. Those that are `shaping`
    /// decided a shape, and so cannot change.
    pub(super) fn variables(
        &self,
        objective: &Objective,
        shaping: &[TensorId],
        options: &SessionOptions,
    ) -> Result<Vec<Variable>, Error> {
        let (graph, halves) = (&objective.graph, options.paddle_settings().enable_fp16());
        let mut open = reached(graph, &objective.terms());
        shaping.iter().for_each(|name| _ = open.remove(name));
        let mut open =
            HashMap::<_, _>::from_iter(self.weights.iter().map(|name| (name, open.contains(name))));
        let mut variables = Vec::new();
        for &input in graph.nodes().iter().flat_map(|node| node.inputs()) {
            if let Op::Parameter { name, info } = graph.producer(input).op()
                && open.remove(name) == Some(true)
            {
                let dtype =
                    if halves && info.dtype() == DType::F32 { DType::F16 } else { info.dtype() };
                let (name, info) = (name.clone(), TensorInfo::new(dtype, info.shape())?);
                let [accumulator, state] = [Home::default(); 2];
                variables.push(Variable { name, info, off_chip: false, accumulator, state });
            }
        }
        variables.reverse();
        match self.before_quantizers {
            _ if !variables.is_empty() => Ok(variables),
            0 if self.trainable.is_empty() => Err(Error::NoWeights),
            0 => Err(Error::NothingToTrain),
            weights => Err(Error::Quantized { weights }),
        }
    }
}
