//! What is trained, and to what end.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use glob::Pattern;
use serigraph_core::{DType, TensorId, TensorInfo};
use serigraph_graph::Op;
use serigraph_onnx::{Dropout, TrainableWeight};
use serigraph_options::SessionOptions;
use serigraph_train::{Home, Loss, Objective, Variable, reached};

use crate::Error;

pub(super) struct Recipe {
    pub(super) loss: Loss,
    pub(super) output: TensorId,
    pub(super) dropout: Dropout,
    /// The weights that would train if none were frozen.
    pub(super) trainable: Vec<TrainableWeight>,
    /// Those that are not.
    pub(super) weights: Vec<TensorId>,
    /// The weights and nodes whose gradients steer the loss scale.
    pub(super) tracked: Vec<Arc<str>>,
    /// The replicas that the user asked for.
    pub(super) replica_factor: usize,
}

fn names(weight: &TrainableWeight) -> impl Iterator<Item = &str> {
    weight.users.iter().map(|user| &**user).chain([weight.name.as_str()])
}

/// The names of the `trainable` weights that `patterns` leave to train.
pub(super) fn unfrozen(
    trainable: &[TrainableWeight],
    patterns: &[String],
) -> Result<Vec<TensorId>, Error> {
    let all = trainable.iter().map(|weight| &weight.name);
    let mut frozen = HashSet::new();
    if patterns.first().is_some_and(|first| first.starts_with('!')) {
        frozen.extend(all.clone());
    }
    for given in patterns {
        let pattern = given.strip_prefix('!').unwrap_or(given);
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
        for name in matched.ok_or_else(|| Error::NothingFrozen { pattern: given.clone() })? {
            _ = if given.starts_with('!') { frozen.remove(name) } else { frozen.insert(name) };
        }
    }
    Ok(all.filter(|name| !frozen.contains(name)).cloned().collect())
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
        if variables.is_empty() { Err(Error::NothingToTrain) } else { Ok(variables) }
    }
}
