//! Which nodes use each float initializer, and as what.

use std::collections::HashMap;
use std::sync::Arc;

use serigraph_core::{TensorId, TensorInfo};
use serigraph_graph::Origin;

use crate::Model;
use crate::library::{Callee, subgraphs};
use crate::limits::DEEPEST_NESTING;
use crate::node::origin;
use crate::proto::{FunctionProto, NodeProto};

/// No exporter puts more nodes between a weight and its layer. Past that, a node is a user.
pub(crate) const LONGEST_DETOUR: usize = 16;

/// What a node takes a tensor as. Of several, the greatest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    /// A layer's own weight or bias.
    Parameter,
    /// Any other operand, which is a constant if it has one element.
    Operand,
    /// A statistic, a scale of quantisation or a setting.
    Fixed,
}

/// One input of one node that a weight arrives at.
#[derive(Clone)]
pub(crate) struct Use<'a> {
    pub(crate) user: Arc<str>,
    role: Role,
    /// The node and the position among its inputs, if it is in the main graph.
    pub(crate) site: Option<(&'a NodeProto, usize)>,
    /// The nodes that pass the weight on to there, in order.
    pub(crate) detour: Vec<&'a NodeProto>,
}

impl Use<'_> {
    /// Whether a weight of type `info` would train if this were its only use.
    pub(crate) fn trains(&self, info: &TensorInfo) -> bool {
        match self.role {
            Role::Parameter => info.rank() > 0 && info.elements() > 0,
            Role::Operand => info.elements() > 1,
            Role::Fixed => false,
        }
    }
}

/// Whether the node's result is its first input, at most converted or rearranged.
fn passes_on(node: &NodeProto) -> bool {
    let rearranges = ["Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Expand"];
    let mut operators = ["Identity", "Cast", "CastLike"].iter().chain(&rearranges);
    operators.any(|&operator| node.op_type == operator) && node.output.len() == 1
}

/// The role that an operator gives an input, unless the input's values do not get into its result.
fn role_of(operator: &str, position: usize) -> Option<Role> {
    Some(match (operator, position) {
        ("Shape" | "Size" | "EyeLike" | "RandomNormalLike" | "RandomUniformLike", _)
        | ("CastLike", 1) => return None,
        ("BatchNormalization", 3 | 4)
        | ("Resize" | "Upsample" | "Clip" | "Dropout" | "Pad" | "OneHot", 1..)
        | ("RotaryEmbedding" | "STFT" | "RoiAlign" | "MaxRoiPool", 1..)
        | ("Range" | "MelWeightMatrix" | "Bernoulli" | "Multinomial" | "NonZero" | "Detach", _)
        | ("NegativeLogLikelihoodLoss" | "SoftmaxCrossEntropyLoss", 2)
        | ("QuantizeLinear" | "DequantizeLinear", 1..)
        | ("QLinearConv" | "QLinearMatMul", _)
        | ("MatMulIntegerToFloat", 2..=5)
        | ("DynamicQuantizeMatMul" | "MatMulNBits", 2 | 3)
        | ("QAttention", 3 | 4)
        | ("QEmbedLayerNormalization", 8..) => Role::Fixed,
        ("MatMul" | "FusedMatMul" | "Gemm" | "FusedGemm", _)
        | ("Conv" | "FusedConv" | "ConvTranspose" | "DeformConv" | "PRelu", 1..)
        | ("RNN" | "GRU" | "LSTM", 1..) => Role::Parameter,
        (_, 1..) if operator.ends_with("Normalization") => Role::Parameter,
        _ => Role::Operand,
    })
}

/// The tensors that are a weight, with its position in the list of uses and the way from it.
type Aliases<'a> = HashMap<&'a str, (usize, Vec<&'a NodeProto>)>;

struct Walk<'a> {
    model: &'a Model,
    makers: HashMap<&'a str, &'a NodeProto>,
    /// The role of each input of the functions seen so far.
    functions: HashMap<*const FunctionProto, Vec<Option<Role>>>,
}

impl<'a> Walk<'a> {
    fn maker(&self, name: Option<&String>) -> Option<&'a NodeProto> {
        self.makers.get(name?.as_str()).copied()
    }

    /// What made the tensor `name`, behind the nodes that only pass it on.
    fn source(&self, mut name: &'a String) -> (&'a str, Option<&'a NodeProto>) {
        for _ in 0..LONGEST_DETOUR {
            match self
                .maker(Some(name))
                .filter(|node| passes_on(node))
                .and_then(|n| n.input.first())
            {
                Some(input) => name = input,
                None => break,
            }
        }
        (name, self.maker(Some(name)))
    }

    /// The role in a sum or a product, which goes by what made the `other` operand.
    fn role_beside(&self, operator: &str, other: &'a String) -> Role {
        let Some(maker) = self.source(other).1 else { return Role::Operand };
        let has_weights = || {
            let weights = maker.input.get(1).map(|name| self.source(name));
            weights.is_some_and(|(name, maker)| {
                self.model.weights().get(name).is_some()
                    || maker.is_some_and(|maker| maker.op_type == "Constant")
            })
        };
        match (operator, maker.op_type.as_str()) {
            ("Add", "MatMul" | "Gemm" | "Conv" | "ConvTranspose") if has_weights() => {
                Role::Parameter
            }
            ("Mul", "DynamicQuantizeLinear" | "MatMulInteger" | "ConvInteger") => Role::Fixed,
            _ => Role::Operand,
        }
    }

    fn role(&mut self, node: &'a NodeProto, position: usize, depth: usize) -> Option<Role> {
        match (self.model.library.find(node), node.op_type.as_str(), &node.input[..]) {
            (Some(Callee::Function(function)), ..) => self.role_within(function, position, depth),
            (_, operator @ ("Add" | "Mul"), operands @ [_, _]) => {
                Some(self.role_beside(operator, &operands[1 - position]))
            }
            (_, operator, _) => role_of(operator, position),
        }
    }

    fn role_within(
        &mut self,
        function: &'a FunctionProto,
        position: usize,
        depth: usize,
    ) -> Option<Role> {
        let key = std::ptr::from_ref(function);
        if !self.functions.contains_key(&key) && depth < DEEPEST_NESTING {
            // An empty entry ends the walk of a function that calls itself.
            self.functions.insert(key, Vec::new());
            let outer = std::mem::take(&mut self.makers);
            let (inputs, outputs) = (function.input.iter(), function.output.iter());
            let (inputs, outputs) = (inputs.map(String::as_str), outputs.map(String::as_str));
            let uses = self.graph(inputs, &function.node, outputs, depth + 1);
            self.makers = outer;
            let greatest = |uses: Vec<Use<'_>>| uses.iter().map(|used| used.role).max();
            self.functions.insert(key, uses.into_iter().map(greatest).collect());
        }
        *self.functions.get(&key)?.get(position)?
    }

    /// The uses of each of `weights` by `nodes` and as one of `outputs`.
    fn graph(
        &mut self,
        weights: impl Iterator<Item = &'a str>,
        nodes: &'a [NodeProto],
        outputs: impl Iterator<Item = &'a str>,
        depth: usize,
    ) -> Vec<Vec<Use<'a>>> {
        let (mut aliases, mut uses) = (Aliases::new(), Vec::new());
        for name in weights {
            aliases.insert(name, (uses.len(), Vec::new()));
            uses.push(Vec::new());
        }
        self.nodes(nodes, &mut aliases, &mut uses, depth);
        add_outputs(outputs, &aliases, &mut uses);
        uses
    }

    fn nodes(
        &mut self,
        nodes: &'a [NodeProto],
        aliases: &mut Aliases<'a>,
        uses: &mut [Vec<Use<'a>>],
        depth: usize,
    ) {
        for node in nodes {
            for (position, input) in node.input.iter().enumerate() {
                let Some((weight, mut detour)) = aliases.get(input.as_str()).cloned() else {
                    continue;
                };
                if position == 0 && passes_on(node) && detour.len() < LONGEST_DETOUR {
                    detour.push(node);
                    aliases.insert(&node.output[0], (weight, detour));
                } else if let Some(role) = self.role(node, position, depth) {
                    let user = origin(node, &Origin::default()).name;
                    let site = (depth == 0).then_some((node, position));
                    uses[weight].push(Use { user, role, site, detour });
                }
            }
            for graph in subgraphs(node) {
                self.nodes(&graph.node, aliases, uses, depth + 1);
                add_outputs(graph.output.iter().map(|output| output.name.as_str()), aliases, uses);
                // A sibling may define the same names.
                for name in graph.node.iter().flat_map(|node| &node.output) {
                    aliases.remove(name.as_str());
                }
            }
            self.makers.extend(node.output.iter().map(|name| (name.as_str(), node)));
        }
    }
}

fn add_outputs<'a>(
    outputs: impl Iterator<Item = &'a str>,
    aliases: &Aliases<'a>,
    uses: &mut [Vec<Use<'a>>],
) {
    for (name, (weight, detour)) in outputs.filter_map(|name| Some((name, aliases.get(name)?))) {
        let (user, detour) = (name.into(), detour.clone());
        uses[*weight].push(Use { user, role: Role::Operand, site: None, detour });
    }
}

/// An initializer that trains unless it is frozen.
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

impl Model {
    /// Each float initializer, in the file's order, with its uses.
    pub(crate) fn uses(&self) -> Vec<(&TensorId, &TensorInfo, Vec<Use<'_>>)> {
        let typed = self
            .initializers
            .iter()
            .filter_map(|name| Some((name, self.weights().get(name.as_str())?.info())));
        let floats: Vec<_> = typed.filter(|(_, info)| info.dtype().is_float()).collect();
        let mut walk = Walk { model: self, makers: HashMap::new(), functions: HashMap::new() };
        let names = floats.iter().map(|(name, _)| name.as_str());
        let uses = walk.graph(names, &self.nodes, self.outputs.iter().map(TensorId::as_str), 0);
        floats.into_iter().zip(uses).map(|((name, info), uses)| (name, info, uses)).collect()
    }

    /// The float initializers that train by default, in the file's order. Left out is one that
    /// any node takes as a statistic, a scalar constant, a scale of quantisation or a setting.
    #[doc(hidden)]
    pub fn trainable(&self) -> Vec<TrainableWeight> {
        let trainable = self.uses().into_iter().filter(|(_, info, uses)| {
            !uses.is_empty() && uses.iter().all(|used| used.trains(info))
        });
        let describe = |(name, _, uses): (&TensorId, _, Vec<Use<'_>>)| {
            let mut users: Vec<_> = uses.iter().map(|used| used.user.clone()).collect();
            users.dedup();
            TrainableWeight { name: name.clone(), users, uses: uses.len() }
        };
        trainable.map(describe).collect()
    }
}
