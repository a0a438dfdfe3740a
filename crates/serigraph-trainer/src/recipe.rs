//! What is trained, and to what end.

use std::collections::HashMap;
use std::sync::Arc;

use serigraph_core::{DType, TensorId, TensorInfo};
use serigraph_graph::Op;
use serigraph_onnx::internal::{Normalizers, Statistic};
use serigraph_onnx::{Dropout, Model, Reason};
use serigraph_options::SessionOptions;
use serigraph_runtime::{Error, words};
use serigraph_train::{Home, Loss, Objective, Variable, reached};

use super::choice::{Catalog, Choice};

pub(super) struct Recipe {
    pub(super) loss: Loss,
    pub(super) output: TensorId,
    /// Whether probabilities are of classes that exclude each other, even behind a sigmoid.
    pub(super) exclusive: bool,
    pub(super) dropout: Dropout,
    pub(super) catalog: Catalog,
    pub(super) choice: Choice,
    /// The model's two modes, if it normalises by each batch's statistics.
    pub(super) normalizers: Option<Normalizers>,
    /// The weights and nodes whose gradients steer the loss scale.
    pub(super) tracked: Vec<Arc<str>>,
    /// The replicas that the user asked for.
    pub(super) replica_factor: usize,
}

/// Warns of what makes a step or an evaluation differ from what a user would expect.
pub(super) fn warn_of_batch_statistics(model: &Model) {
    if let Some(node) = model.normalizer_without_statistics() {
        tracing::warn!(
            "the BatchNormalization {} has `training_mode` set but no stored statistics of its own \
             to update, so it uses each batch's, in validation and in the trained model too; \
             export the model in eval mode",
            words::name(&node)
        );
    }
}

impl Recipe {
    /// The running statistics that each step updates.
    pub(super) fn statistics(&self) -> &[Statistic] {
        self.normalizers.as_ref().map_or(&[], |own| &own.statistics)
    }

    /// `model` as a step runs it, or unless it `learns` an evaluation.
    pub(super) fn mode<'a>(&'a self, model: &'a Model, learns: bool) -> &'a Model {
        self.normalizers
            .as_ref()
            .map_or(model, |own| if learns { &own.training } else { &own.inference })
    }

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
        let mut open = HashMap::<_, _>::from_iter(
            self.choice.weights.iter().map(|name| (name, open.contains(name))),
        );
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
        match self.choice.count(Reason::BeforeQuantizer) {
            _ if !variables.is_empty() => Ok(variables),
            0 if self.catalog.has_no_parameters() => Err(Error::NoWeights),
            0 => Err(Error::NothingToTrain),
            weights => Err(Error::Quantized { weights }),
        }
    }
}
