//! Which nodes use each stored float tensor, and as what.

use std::collections::HashSet;
use std::sync::Arc;

use serigraph_core::{TensorId, TensorInfo};
use serigraph_graph::Origin;

use crate::file::nodes::origin;
use crate::file::proto::NodeProto;
use crate::parameters::evidence::{Evidence, Form, Way, is_vector};
use crate::parameters::role::{Role, reads_values, rearranges};
use crate::parameters::wiring::{LONGEST_DETOUR, Port, Step, WireId, Wiring};
use crate::{Model, Reason};

/// The most inputs that a weight is followed to from one use, through work on stored tensors.
const MOST_PORTS: usize = 512;

/// One input of one node that a weight arrives at.
#[derive(Clone)]
pub(crate) struct Use<'a> {
    pub(crate) user: Arc<str>,
    pub(crate) role: Role,
    /// The kinds of parameter that it is there, or in the layers that its result goes on to.
    pub(crate) forms: Vec<Form>,
    /// What else it is. With neither, it only becomes an output.
    pub(crate) doubt: Option<Reason>,
    /// The node and the position among its inputs, if it is in the main graph.
    pub(crate) site: Option<(&'a NodeProto, usize)>,
    /// The nodes that pass the weight on to there, in order.
    pub(crate) detour: Vec<&'a NodeProto>,
}

impl<'a> Use<'a> {
    fn new(user: Arc<str>, detour: Vec<&'a NodeProto>) -> Self {
        Self { user, role: Role::Operand, forms: Vec::new(), doubt: None, site: None, detour }
    }

    /// Whether its role lets a weight of type `info` train.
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

impl<'a> Wiring<'a> {
    /// Why a tensor is no parameter of the layers that get what `step` makes of it.
    fn dead_end(&self, step: &Step<'a>, position: usize) -> Option<Reason> {
        let is_summed = || self.readers(step).iter().all(|own| own.operator.starts_with("Reduce"));
        match (step.operator, position) {
            ("Sub" | "Div", 1) | ("Sqrt" | "Reciprocal", _) => Some(Reason::Statistic),
            ("Pow", 0) if !is_summed() => Some(Reason::Statistic),
            ("Sin" | "Cos", _) => Some(Reason::Formula),
            ("Where", 0) => Some(Reason::Mask),
            (operator, _) if operator.starts_with("Reduce") => Some(Reason::Unproven),
            _ => None,
        }
    }

    /// Whether the product `step` gives angles, as that of positions and frequencies does.
    fn gives_angles(&self, step: &Step<'a>) -> bool {
        let is_wave = |own: &Step<'_>| matches!(own.operator, "Sin" | "Cos");
        let leads_to_wave = |own: &Step<'a>| {
            is_wave(own) || own.operator == "Concat" && self.readers(own).into_iter().any(is_wave)
        };
        matches!(step.operator, "MatMul" | "Einsum")
            && self.readers(step).into_iter().any(leads_to_wave)
    }

    /// Follows a weight from `start` until it meets layers or data, and adds what those show.
    fn follow(&self, start: Port, info: &TensorInfo, used: &mut Use<'_>) {
        let is_repeated = used.detour.iter().any(|node| node.op_type == "Expand");
        let mut pending = vec![(start, Way { is_repeated, ..Way::default() })];
        let (mut seen, mut greatest) = (HashSet::new(), None);
        for _ in 0..MOST_PORTS {
            let Some((port, mut way)) = pending.pop() else { break };
            let step = &self.steps[port.step];
            if !reads_values(step.operator, port.position) {
                continue;
            }
            let doubt = |reason| Evidence::operand(Err(reason));
            let passes = port.position == 0 && step.passes_on();
            let evidence = match passes {
                true => None,
                false if is_vector(info) && self.gives_angles(step) => Some(doubt(Reason::Formula)),
                false => self.evidence(port, info, way),
            };
            let Some(evidence) = evidence.or_else(|| self.dead_end(step, port.position).map(doubt))
            else {
                way.is_computed |= !passes;
                way.is_multiplied |= step.operator == "Mul";
                way.is_repeated |= matches!(step.operator, "Expand" | "Tile");
                let results = step.outputs.iter().filter(|&&wire| seen.insert(wire));
                let readers = results.flat_map(|&wire| &self.wires[wire].readers);
                pending.extend(readers.take(MOST_PORTS).map(|&port| (port, way)));
                continue;
            };
            greatest =
                greatest.max(Some(if way.is_computed { Role::Operand } else { evidence.role }));
            match evidence.form {
                Ok(form) => used
                    .forms
                    .extend([form].into_iter().chain(way.is_multiplied.then_some(Form::Factor))),
                Err(reason) if evidence.role == Role::Fixed => used.doubt = Some(reason),
                Err(reason) => _ = used.doubt.get_or_insert(reason),
            }
        }
        used.role = greatest.unwrap_or(Role::Operand);
    }

    /// The uses of `weight`, in the order of their nodes.
    fn uses(&self, weight: WireId, info: &TensorInfo) -> Vec<Use<'a>> {
        let (mut found, mut pending) = (Vec::new(), vec![(weight, Vec::new())]);
        while let Some((wire, detour)) = pending.pop() {
            let wire = &self.wires[wire];
            for &port in &wire.readers {
                let (step, position) = (&self.steps[port.step], port.position);
                let passes = position == 0 && step.passes_on() && rearranges(step.operator);
                if passes && detour.len() < LONGEST_DETOUR {
                    pending.push((step.outputs[0], [&detour[..], &[step.node]].concat()));
                } else if reads_values(step.operator, position) {
                    let user = origin(step.place.caller.unwrap_or(step.node), &Origin::default());
                    let mut used = Use::new(user.name, detour.clone());
                    let is_at_top = step.place.depth == 0 && position < step.node.input.len();
                    used.site = is_at_top.then_some((step.node, step.first + position));
                    self.follow(port, info, &mut used);
                    found.push(((port.step, position), used));
                }
            }
            if wire.is_output {
                found.push(((usize::MAX, 0), Use::new(wire.name.into(), detour)));
            }
        }
        found.sort_by_key(|(order, _)| *order);
        found.into_iter().map(|(_, used)| used).collect()
    }
}

impl Model {
    /// The uses of each of the main graph's tensors `names`.
    pub(crate) fn uses_of<'a>(
        &'a self,
        names: impl Iterator<Item = &'a TensorId>,
    ) -> Vec<Vec<Use<'a>>> {
        let wiring = Wiring::new(self);
        let uses = |name: &TensorId| {
            let wire = *wiring.names.get(name.as_str())?;
            let info = match self.weights().get(name.as_str()) {
                Some(weight) => weight.info().clone(),
                None => {
                    let value = wiring.maker(wire)?.node.attribute.first()?.t.as_deref()?;
                    crate::file::tensor::info(value).ok()?
                }
            };
            Some(wiring.uses(wire, &info))
        };
        names.map(|name| uses(name).unwrap_or_default()).collect()
    }
}
