//! Which nodes use each stored float tensor, and as what.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serigraph_core::{TensorId, TensorInfo};
use serigraph_graph::Origin;

use crate::Model;
use crate::library::{Callee, subgraphs};
use crate::limits::DEEPEST_NESTING;
use crate::node::origin;
use crate::proto::{FunctionProto, NodeProto};
use crate::role::{Role, passes_on, reads_values, role_of};

/// No exporter puts more nodes between a weight and its layer. Past that, a node is a user.
pub(crate) const LONGEST_DETOUR: usize = 16;

/// One input of one node that a weight arrives at.
#[derive(Clone)]
pub(crate) struct Use<'a> {
    pub(crate) user: Arc<str>,
    pub(crate) role: Role,
    /// The node and the position among its inputs, if it is in the main graph.
    pub(crate) site: Option<(&'a NodeProto, usize)>,
    /// The nodes that pass the weight on to there, in order.
    pub(crate) detour: Vec<&'a NodeProto>,
}

impl Use<'_> {
    /// Whether a weight of type `info` would train if this were its only use.
    pub(crate) fn trains(&self, info: &TensorInfo) -> bool {
        match self.role {
            Role::Matrix | Role::Parameter | Role::MaybeStandIn => {
                info.rank() > 0 && info.elements() > 0
            }
            Role::Table | Role::Affine | Role::Operand => info.elements() > 1,
            Role::Fixed => false,
        }
    }
}

/// Whether PyTorch's dynamo exporter made `name` up. A module's parameter keeps its own.
fn is_made_up(name: &str) -> bool {
    name.strip_prefix("val_").is_some_and(|number| number.parse::<usize>().is_ok())
}

/// The tensors that are a weight, with its position in the list of uses and the way from it.
type Aliases<'a> = HashMap<&'a str, (usize, Vec<&'a NodeProto>)>;

struct Walk<'a> {
    model: &'a Model,
    makers: HashMap<&'a str, &'a NodeProto>,
    /// The tensors that a `Reshape` takes.
    reshaped: HashSet<&'a str>,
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

    /// Whether `name` is the result of a normalisation that is spelled out, before its scale.
    fn is_normalized(&self, name: &'a String) -> bool {
        let is_root = |name| self.source(name).1.is_some_and(|maker| maker.op_type == "Sqrt");
        self.source(name).1.is_some_and(|maker| match (maker.op_type.as_str(), &maker.input[..]) {
            ("Div", [_, divisor]) => is_root(divisor),
            (operator, _) => operator == "InstanceNormalization",
        })
    }

    /// Whether `node` is the middle of a group normalisation, as exporters write that.
    fn normalizes_groups(&self, node: &NodeProto) -> bool {
        node.op_type == "InstanceNormalization"
            && self.maker(node.input.first()).is_some_and(|maker| maker.op_type == "Reshape")
            && node.output.iter().any(|name| self.reshaped.contains(name.as_str()))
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
            ("Add", "Mul") if maker.input.iter().any(|x| self.is_normalized(x)) => Role::Affine,
            ("Mul", _) if self.is_normalized(other) => Role::Affine,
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
            (_, operator, inputs)
                if operator.ends_with("Normalization")
                    && role_of(operator, position) == Role::Parameter
                    && (is_made_up(&inputs[position]) || self.normalizes_groups(node)) =>
            {
                Some(Role::MaybeStandIn)
            }
            (_, operator, _) => {
                reads_values(operator, position).then(|| role_of(operator, position))
            }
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
            let outer = (std::mem::take(&mut self.makers), std::mem::take(&mut self.reshaped));
            let (inputs, outputs) = (function.input.iter(), function.output.iter());
            let (inputs, outputs) = (inputs.map(String::as_str), outputs.map(String::as_str));
            let uses = self.graph(inputs, &function.node, outputs, depth + 1);
            (self.makers, self.reshaped) = outer;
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
        let reshapes = nodes.iter().filter(|node| node.op_type == "Reshape");
        self.reshaped.extend(reshapes.filter_map(|node| Some(node.input.first()?.as_str())));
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

impl Model {
    /// The uses of each of the main graph's tensors `names`.
    pub(crate) fn uses_of<'a>(
        &'a self,
        names: impl Iterator<Item = &'a TensorId>,
    ) -> Vec<Vec<Use<'a>>> {
        let (makers, reshaped, functions) = Default::default();
        let mut walk = Walk { model: self, makers, reshaped, functions };
        let outputs = self.outputs.iter().map(TensorId::as_str);
        walk.graph(names.map(TensorId::as_str), &self.nodes, outputs, 0)
    }
}
