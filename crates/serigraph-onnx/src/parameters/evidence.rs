//! What the graph shows a stored tensor to be, where it meets a layer or the model's data.

use serigraph_core::TensorInfo;

use crate::Reason;
use crate::parameters::role::{Role, is_fused_parameter, is_product, role_of, why_fixed};
use crate::parameters::wiring::{LONGEST_DETOUR, Port, Step, WireId, Wiring};

/// How many sums and scalings may lie between a layer and what belongs to it.
const REACH: usize = 5;

/// A kind of parameter. Each has other values that would show it to be a constant after all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// The weight of a product or a convolution.
    Matrix,
    /// The left operand of a product whose right one is stored too.
    LeftMatrix,
    Table,
    /// A bias, or anything else that a layer's operator takes.
    Bias,
    /// What multiplies a layer's result.
    Scale,
    /// What multiplies another stored tensor.
    Factor,
    /// What is added at each position, or is repeated for each row and joined to it.
    Embedding,
    /// What is joined to the data as it is, as padding is too.
    Token,
}

/// What one meeting shows.
#[derive(Clone, Copy)]
pub(crate) struct Evidence {
    pub(crate) role: Role,
    pub(crate) form: Result<Form, Reason>,
}

impl Evidence {
    pub(crate) fn operand(form: Result<Form, Reason>) -> Self {
        Self { role: Role::Operand, form }
    }
}

/// What has been done to a stored tensor on its way.
#[derive(Clone, Copy, Default)]
pub(crate) struct Way {
    /// More than converting and rearranging.
    pub(crate) is_computed: bool,
    pub(crate) is_multiplied: bool,
    pub(crate) is_repeated: bool,
}

pub(crate) fn is_vector(info: &TensorInfo) -> bool {
    info.shape().iter().filter(|&&len| len > 1).count() < 2
}

/// Whether PyTorch's dynamo exporter made `name` up. A module's parameter keeps its own.
fn is_made_up(name: &str) -> bool {
    name.strip_prefix("val_").is_some_and(|number| number.parse::<usize>().is_ok())
}

/// Whether a layer's result has had a bias added.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Biased {
    No,
    Yes,
}

impl<'a> Wiring<'a> {
    fn fed_operands(&self, step: &Step<'_>) -> impl Iterator<Item = WireId> {
        step.inputs.iter().flatten().copied().filter(|&wire| self.wires[wire].is_fed).take(2)
    }

    fn has_stored(&self, step: &Step<'_>) -> bool {
        self.is_stored(step, 0) || self.is_stored(step, 1)
    }

    /// The steps that read the result of `step`, behind those that only pass it on.
    pub(crate) fn readers(&self, step: &Step<'a>) -> Vec<&Step<'a>> {
        let (mut found, mut pending) = (Vec::new(), step.outputs.clone());
        for _ in 0..LONGEST_DETOUR {
            let Some(wire) = pending.pop() else { break };
            for port in self.wires[wire].readers.iter().take(LONGEST_DETOUR) {
                let reader = &self.steps[port.step];
                match port.position == 0 && (reader.passes_on() || reader.operator == "Dropout") {
                    true => pending.extend(reader.outputs.first()),
                    false => found.push(reader),
                }
            }
        }
        found
    }

    /// Whether `wire` is a root or a norm, perhaps kept above zero or inverted.
    fn is_deviation(&self, wire: WireId, reach: usize) -> bool {
        let Some(step) = self.source(wire).filter(|_| reach > 0) else { return false };
        let behind = |at| step.input(at).is_some_and(|x| self.is_deviation(x, reach - 1));
        match step.operator {
            "Sqrt" | "ReduceL2" => true,
            "Pow" => step
                .input(0)
                .and_then(|x| self.source(x))
                .is_some_and(|base| base.operator == "Add" && self.has_stored(base)),
            "Reciprocal" | "Clip" => behind(0),
            "Div" => self.is_stored(step, 0) && behind(1),
            "Add" | "Max" => self.has_stored(step) && (behind(0) || behind(1)),
            _ => false,
        }
    }

    /// Whether `wire` is the result of a normalisation that may still lack its scale.
    fn is_normalized(&self, wire: WireId) -> bool {
        let Some(step) = self.source(wire) else { return false };
        let is_deviation = |at| step.input(at).is_some_and(|x| self.is_deviation(x, REACH));
        match step.operator {
            "Div" => is_deviation(1),
            "Mul" => (0..2).any(|at| !self.is_stored(step, at) && is_deviation(at)),
            "InstanceNormalization" | "LpNormalization" | "MeanVarianceNormalization" => true,
            operator => {
                let scale = step.input(1).map(|scale| &self.wires[scale]);
                operator.ends_with("Normalization")
                    && scale.is_some_and(|scale| {
                        is_made_up(scale.name) || self.model.weights().get(scale.name).is_none()
                    })
            }
        }
    }

    /// Whether `step` is the middle of a group normalisation, as exporters write that.
    fn normalizes_groups(&self, step: &Step<'_>) -> bool {
        let mut readers = step.outputs.iter().flat_map(|&wire| &self.wires[wire].readers);
        step.operator == "InstanceNormalization"
            && step.input(0).and_then(|x| self.maker(x)).is_some_and(|x| x.operator == "Reshape")
            && readers.any(|port| self.steps[port.step].operator == "Reshape")
    }

    /// Whether `wire` is the sums of an integer product, or their scale.
    fn is_quantized(&self, wire: WireId) -> bool {
        let operators = ["DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"];
        self.source(wire).is_some_and(|step| operators.contains(&step.operator))
    }

    /// Whether `wire` is a layer's result that no activation has bent yet.
    fn straight_from_layer(&self, wire: WireId, reach: usize) -> Option<Biased> {
        let step = self.source(wire).filter(|_| reach > 0)?;
        if self.is_layer(step) {
            let is_bias = |at| {
                role_of(step.operator, at) == Role::Parameter
                    || is_fused_parameter(step.operator, at)
            };
            let has_bias = (2..step.inputs.len()).any(|at| step.input(at).is_some() && is_bias(at));
            return Some(if has_bias { Biased::Yes } else { Biased::No });
        }
        let behind =
            || self.fed_operands(step).filter_map(|x| self.straight_from_layer(x, reach - 1)).min();
        match step.operator {
            "Add" if self.has_stored(step) => behind().and(Some(Biased::Yes)),
            "Mul" if self.fed_operands(step).any(|x| self.is_quantized(x)) => Some(Biased::No),
            "Mul" | "Div" if self.has_stored(step) => behind(),
            "Add" | "Sum" | "Concat" | "Split" | "Slice" | "Gather" | "MatMul" | "Einsum" => {
                behind()
            }
            "ReduceSum" | "ReduceMean" => behind(),
            _ => None,
        }
    }

    /// Whether the result of `step`, perhaps scaled and shifted, is added to another that the data
    /// feeds.
    fn joins_residual(&self, step: &Step<'a>, reach: usize) -> bool {
        let joins = |own: &Step<'a>| match (own.operator, self.has_stored(own)) {
            ("Add", false) => true,
            ("Add" | "Mul", true) => self.joins_residual(own, reach - 1),
            _ => false,
        };
        reach > 0 && self.readers(step).into_iter().take(REACH).any(joins)
    }

    /// Whether an operand of `step` is a stored tensor of one element.
    fn has_scalar(&self, step: &Step<'_>) -> bool {
        step.inputs.iter().flatten().any(|&wire| {
            let weight = self.model.weights().get(self.wires[wire].name);
            let constant = self.maker(wire).filter(|own| own.operator == "Constant");
            let value = constant.and_then(|own| own.node.attribute.first()?.t.as_deref());
            weight.is_some_and(|own| own.info().elements() == 1)
                || value.is_some_and(|own| own.dims.iter().all(|&len| len == 1))
        })
    }

    fn precedes_layer(&self, step: &Step<'_>) -> bool {
        step.outputs.iter().any(|&wire| self.wires[wire].precedes_layer)
    }

    /// What the product `step` shows of a vector by which it multiplies `data`.
    fn scaling(&self, step: &Step<'a>, data: WireId, way: Way) -> Result<Form, Reason> {
        let is_centred =
            self.source(data).is_some_and(|own| own.operator == "Sub" && self.is_stored(own, 1));
        let is_shifted_or_a_phase = || {
            let shifts = |own: &Step<'_>| own.operator == "Add" && self.has_stored(own);
            self.readers(step).into_iter().any(|own| shifts(own) || own.operator == "Sin")
        };
        match (self.wires[data].follows_layer, self.precedes_layer(step)) {
            (false, true) => Err(Reason::Input),
            _ if is_centred && !way.is_computed => Err(Reason::Statistic),
            // With no other layer, it is the model's.
            (false, false) => Ok(Form::Scale),
            _ if self.joins_residual(step, 3) => Ok(Form::Scale),
            (true, false) => Err(Reason::Output),
            _ if way.is_computed || is_shifted_or_a_phase() => Ok(Form::Scale),
            _ => {
                self.straight_from_layer(data, REACH).and(Some(Form::Scale)).ok_or(Reason::Unproven)
            }
        }
    }

    fn in_product(&self, step: &Step<'a>, data: WireId, info: &TensorInfo, way: Way) -> Evidence {
        if self.is_quantized(data) {
            return Evidence { role: Role::Fixed, form: Err(Reason::Quantization) };
        }
        if self.is_normalized(data) {
            return Evidence { role: Role::Affine, form: Ok(Form::Scale) };
        }
        let is_alone = !self.wires[data].follows_layer && !self.precedes_layer(step);
        let scaling = self.scaling(step, data, way);
        Evidence::operand(match is_vector(info) || is_alone {
            true => scaling,
            false => scaling.and(Err(Reason::Unproven)),
        })
    }

    fn in_sum(&self, step: &Step<'a>, data: WireId, info: &TensorInfo) -> Evidence {
        let (source, is_vector) = (self.source(data), is_vector(info));
        let own = Ok(if is_vector { Form::Bias } else { Form::Embedding });
        let product = source.filter(|own| own.operator == "Mul" && self.has_stored(own));
        let scaled = product.and_then(|product| self.fed_operands(product).next());
        if self.is_normalized(data) || scaled.is_some_and(|x| self.is_normalized(x)) {
            return Evidence { role: Role::Affine, form: own };
        }
        // A shift goes with the scale before it, unless that is one of quantisation.
        let scaling = product.zip(scaled.filter(|&x| !self.is_quantized(x)));
        let scaling = scaling.map(|(product, x)| self.scaling(product, x, Way::default()));
        let straight = self.straight_from_layer(data, REACH);
        let is_mean_image =
            || info.rank() == 4 || self.readers(step).iter().any(|own| own.operator == "Conv");
        let form = match (self.wires[data].follows_layer, self.precedes_layer(step)) {
            (false, true) if is_vector || is_mean_image() => Err(Reason::Input),
            (false, _) => own,
            (true, true) if !is_vector || straight.is_some() || scaling.is_some() => own,
            (true, true) => Err(Reason::Unproven),
            _ if !is_vector && straight.is_some() => own,
            _ => match scaling.filter(|_| !product.is_some_and(|own| self.has_scalar(own))) {
                Some(scaling) => scaling.and(own),
                None if straight == Some(Biased::No) => own,
                None => Err(Reason::Output),
            },
        };
        let is_bias = source.is_some_and(|own| {
            ["MatMul", "Gemm", "Conv", "ConvTranspose"].contains(&own.operator)
                && self.is_stored(own, 1)
        });
        Evidence { role: if is_bias { Role::Parameter } else { Role::Operand }, form }
    }

    /// What `port` shows of a tensor of type `info` that comes there by `way`. It shows nothing
    /// yet if it only works on stored tensors, to make another.
    pub(crate) fn evidence(&self, port: Port, info: &TensorInfo, way: Way) -> Option<Evidence> {
        let (step, position) = (&self.steps[port.step], port.position);
        let (operator, role) = (step.operator, role_of(step.operator, position));
        let data = self.fed_operands(step).next();
        let form = match role {
            Role::Fixed => Err(why_fixed(operator)),
            Role::Matrix if position == 0 && data.is_none() => Ok(Form::LeftMatrix),
            Role::Matrix => Ok(Form::Matrix),
            // It only picks elements, such as one channel's mean.
            Role::Table if operator == "Gather" && data.is_none() && is_vector(info) => {
                return None;
            }
            Role::Table => Ok(if is_product(operator) { Form::Matrix } else { Form::Table }),
            Role::Operand => return data.map(|data| self.beside(port, data, info, way)),
            _ => Ok(Form::Bias),
        };
        let may_stand_in = role == Role::Parameter
            && operator.ends_with("Normalization")
            && (step.input(position).is_some_and(|x| is_made_up(self.wires[x].name))
                || self.normalizes_groups(step));
        Some(Evidence { role: if may_stand_in { Role::MaybeStandIn } else { role }, form })
    }

    /// The same, where it is a plain operand beside `data`.
    fn beside(&self, port: Port, data: WireId, info: &TensorInfo, way: Way) -> Evidence {
        let step = &self.steps[port.step];
        Evidence::operand(match (step.operator, port.position) {
            ("Mul", _) => return self.in_product(step, data, info, way),
            ("Add" | "Sum", _) => return self.in_sum(step, data, info),
            (operator, position) if is_fused_parameter(operator, position) => Ok(Form::Bias),
            ("Attention", 3 | 5) | ("MultiHeadAttention", 5) => Ok(Form::Embedding),
            ("Concat", _) if way.is_repeated && self.precedes_layer(step) => Ok(Form::Embedding),
            ("Concat", _) | ("Where", 1..) if self.precedes_layer(step) => Ok(Form::Token),
            ("Loop" | "Scan", _) => Err(Reason::InitialState),
            _ if !self.wires[data].follows_layer && self.precedes_layer(step) => Err(Reason::Input),
            ("Sub" | "Div", 1) => Err(Reason::Statistic),
            _ => Err(Reason::Unproven),
        })
    }
}
