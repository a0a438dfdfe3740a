//! Finds the weights of a model that keeps them in `Constant` nodes, as Paddle2ONNX may.

use std::collections::HashSet;

use serigraph_core::TensorId;
use serigraph_graph::Weight;

use crate::Model;
use crate::parameters::role::Role;
use crate::parameters::uses::Use;

impl Model {
    /// Treats as initializers those of the main graph's float `constants` that are a layer's own.
    /// Where an exporter wrote any matrix or filter as an initializer, it meant its constants.
    pub(crate) fn adopt(&mut self, constants: Vec<(TensorId, Weight)>) {
        let mut initializers =
            self.initializers.iter().filter_map(|name| self.weights.get(name.as_str()));
        if constants.is_empty() || initializers.any(|weight| weight.info().rank() > 1) {
            return;
        }
        let uses = self.uses_of(constants.iter().map(|(name, _)| name));
        if !uses.iter().flatten().any(|used| used.role == Role::Matrix) {
            return;
        }
        let is_a_layers = |((_, weight), uses): (&(_, Weight), Vec<Use<'_>>)| {
            uses.iter().any(|used| used.role < Role::Operand && used.trains(weight.info()))
        };
        let chosen = Vec::from_iter(constants.iter().zip(uses).map(is_a_layers));
        for ((name, weight), _) in constants.into_iter().zip(chosen).filter(|(_, is)| *is) {
            self.weights.insert(name.clone(), weight);
            self.constants.push(name);
        }
        let adopted = HashSet::<_>::from_iter(self.constants.iter().map(TensorId::as_str));
        self.nodes.retain(|node| !matches!(&node.output[..], [name] if adopted.contains(&**name)));
    }
}
