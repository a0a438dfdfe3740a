//! Replaces the last layer of a classifier.

use std::collections::{HashMap, HashSet};

use serigraph_core::{Tensor, TensorInfo};

use super::{Head, NEW_SIGMOID};
use crate::Model;
use crate::edit::Edit;
use crate::error::{Refusal, refuse};
use crate::file::nodes::is_standard;
use crate::file::order::reads;
use crate::file::proto::{AttributeProto, NodeProto};
use crate::file::tensor;
use crate::file::wire::{changed, number};
use crate::parameters::wiring::LONGEST_DETOUR;

/// What may stand between the layer and the output.
const RESHAPES: [&str; 7] =
    ["Identity", "Cast", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze"];
const ACTIVATIONS: [&str; 3] = ["Softmax", "LogSoftmax", "Sigmoid"];

/// An output that one of these makes holds a classifier's scores, or a part of its arithmetic.
const SIGNS_OF_SCORES: [&str; 12] = [
    "Softmax",
    "LogSoftmax",
    "Gemm",
    "FusedGemm",
    "DequantizeLinear",
    "MatMulInteger",
    "QLinearMatMul",
    "DynamicQuantizeMatMul",
    "MatMulIntegerToFloat",
    "MatMulNBits",
    "FusedMatMul",
    "MatMul",
];

fn attribute<'a>(node: &'a NodeProto, name: &str) -> Option<&'a AttributeProto> {
    node.attribute.iter().find(|attribute| attribute.name == name)
}

struct Makers<'m> {
    model: &'m Model,
    nodes: HashMap<&'m str, &'m NodeProto>,
}

impl<'m> Makers<'m> {
    fn of(&self, name: &str) -> Option<&'m NodeProto> {
        self.nodes.get(name).copied().filter(|node| node.output[0] == name)
    }

    /// The type of a stored tensor, as it arrives under `name`.
    fn stored(&self, name: &str, depth: usize) -> Option<TensorInfo> {
        if let Some(weight) = self.model.weights().get(name) {
            return Some(weight.info().clone());
        }
        let node = self.of(name).filter(|_| depth < LONGEST_DETOUR)?;
        let operand = || self.stored(node.input.first()?, depth + 1);
        match node.op_type.as_str() {
            "Constant" => tensor::info(attribute(node, "value")?.t.as_deref()?).ok(),
            "Identity" => operand(),
            "Reshape" => {
                let (info, sizes) = (operand()?, self.sizes(node.input.get(1)?)?);
                let mut known = sizes.iter().filter_map(|&size| usize::try_from(size).ok());
                let rest = info.elements().checked_div(known.try_fold(1, usize::checked_mul)?)?;
                let shape = sizes.iter().map(|&size| usize::try_from(size).unwrap_or(rest));
                TensorInfo::new(info.dtype(), Vec::from_iter(shape)).ok()
            }
            "Cast" => {
                TensorInfo::new(tensor::dtype(attribute(node, "to")?.i).ok()?, operand()?.shape())
                    .ok()
            }
            "Transpose" if attribute(node, "perm").is_none_or(|order| order.ints == [1, 0]) => {
                let info = operand()?;
                TensorInfo::new(info.dtype(), Vec::from_iter(info.shape().iter().rev().copied()))
                    .ok()
            }
            _ => None,
        }
    }

    /// The elements of a stored list of sizes.
    fn sizes(&self, name: &str) -> Option<Vec<i64>> {
        let passer = self.of(name).filter(|node| node.op_type == "Identity");
        let name = passer.and_then(|node| node.input.first()).map_or(name, String::as_str);
        let tensor = match (self.model.weights().get(name), self.of(name)) {
            (Some(weight), _) => weight.to_tensor().ok()?,
            (_, Some(node)) if node.op_type == "Constant" => match attribute(node, "value_ints") {
                Some(list) => return Some(list.ints.clone()),
                None => tensor::inline(attribute(node, "value")?.t.as_deref()?).ok()?,
            },
            _ => return None,
        };
        Some(tensor.as_slice().ok()?.to_vec())
    }

    /// The weight of `node`, and its axis of classes, if it is a layer that can be replaced.
    fn layer(&self, node: &NodeProto) -> Option<(TensorInfo, usize)> {
        let weight = self.stored(node.input.get(1)?, 0)?;
        let int = |name, default| attribute(node, name).map_or(default, |attribute| attribute.i);
        let axis = match (node.op_type.as_str(), weight.shape()) {
            ("Gemm", [_, _]) => usize::from(int("transB", 0) == 0),
            ("MatMul", [_, _]) => 1,
            ("Conv", [_, _, window @ ..])
                if int("group", 1) == 1 && window.iter().all(|&len| len == 1) =>
            {
                0
            }
            _ => return None,
        };
        (is_standard(&node.domain) && weight.dtype().is_float()).then_some((weight, axis))
    }

    /// The position of a sum's operand that is not its stored one.
    fn beside_stored(&self, node: &NodeProto) -> Option<usize> {
        let is_stored = |position: usize| self.stored(&node.input[position], 0).is_some();
        (node.input.len() == 2).then(|| (0..2).find(|&position| is_stored(1 - position)))?
    }
}

/// The end of a classifier.
pub(super) struct Classifier<'m> {
    makers: Makers<'m>,
    layer: &'m NodeProto,
    weight: TensorInfo,
    /// The weight's axis of classes.
    axis: usize,
    /// The `Add` of a bias, and the bias's position in it.
    sum: Option<(&'m NodeProto, usize)>,
    reshapes: Vec<&'m NodeProto>,
    sigmoid: Option<&'m NodeProto>,
}

impl<'m> Classifier<'m> {
    /// The layer that makes `output`, or none if that holds features.
    pub(super) fn find(model: &'m Model, output: &str) -> Result<Option<Self>, Refusal> {
        let nodes =
            model.nodes.iter().flat_map(|node| node.output.iter().map(move |x| (x.as_str(), node)));
        let makers = Makers { model, nodes: nodes.collect() };
        let (mut next, mut passed, mut sum) = (makers.of(output), Vec::new(), None);
        while let Some(node) = next {
            if let Some((weight, axis)) = makers.layer(node) {
                let is = |node: &&NodeProto, operator: &str| node.op_type == operator;
                let sigmoid = passed.iter().copied().find(|node| is(node, "Sigmoid"));
                passed.retain(|node| is(node, "Reshape"));
                let reshapes = passed;
                return Ok(Some(Self {
                    makers,
                    layer: node,
                    weight,
                    axis,
                    sum,
                    reshapes,
                    sigmoid,
                }));
            }
            passed.push(node);
            let operand = match node.op_type.as_str() {
                "Add" if sum.is_none() => {
                    makers.beside_stored(node).inspect(|at| sum = Some((node, 1 - at)))
                }
                operator if RESHAPES.contains(&operator) => Some(0),
                operator => (sum.is_none() && ACTIVATIONS.contains(&operator)).then_some(0),
            };
            next = operand.and_then(|position| makers.of(node.input.get(position)?));
        }
        // A quantised layer ends in a product with its scales.
        let operands = passed.last().filter(|node| node.op_type == "Mul").map(|node| &node.input);
        let casts = operands.into_iter().flatten().filter_map(|name| makers.of(name));
        let sums = casts
            .filter(|node| node.op_type == "Cast")
            .filter_map(|node| makers.of(node.input.first()?));
        let sign = passed
            .iter()
            .copied()
            .chain(sums)
            .find(|node| SIGNS_OF_SCORES.contains(&node.op_type.as_str()));
        if let Some(node) = sign.or(passed.last().copied().filter(|_| output == "logits")) {
            refuse!(
                "it looks like a classifier's, but its {} is not the end of a Gemm, MatMul or 1x1 \
                 Conv with float weights; export the model without its head, or unquantised",
                node.op_type
            );
        }
        Ok(None)
    }

    /// A list of sizes like `shape` with `classes` in place of the old number, if it has that. New
    /// nodes go before the one that makes `user`.
    fn resized(
        &self,
        edit: &mut Edit<'_>,
        user: &str,
        shape: &str,
        classes: usize,
    ) -> Option<String> {
        let mut constant = |name: &str| {
            let mut sizes = self.makers.sizes(name)?;
            let old = self.weight.shape()[self.axis] as i64;
            *sizes.iter_mut().rfind(|size| **size == old)? = classes as i64;
            Some(edit.add_weight("head.shape", &Tensor::new([sizes.len()], sizes).ok()?))
        };
        let Some(joined) = self.makers.of(shape).filter(|node| node.op_type == "Concat") else {
            return constant(shape);
        };
        let mut parts = joined.input.iter().enumerate().rev();
        let (position, part) =
            parts.find_map(|(position, part)| Some((position, constant(part)?)))?;
        let output = edit.fresh_name("head.sizes");
        let mut twin = edit.maker(shape)?.twin(&output);
        twin.inputs[position] = part;
        edit.insert_before(user, twin);
        Some(output)
    }

    fn rewire(&self, edit: &mut Edit<'_>, head: Head) -> Result<(), Refusal> {
        let (result, operator) = (&self.layer.output[0], self.layer.op_type.as_str());
        let mut shape = self.weight.shape().to_vec();
        shape[self.axis] = head.classes;
        let mut bias_shape = vec![head.classes];
        if let Some((sum, position)) = self.sum {
            // It may follow a reshape, or run along a convolution's channels.
            let old = self.makers.stored(&sum.input[position], 0);
            let old = old.as_ref().map_or(&[][..], TensorInfo::shape);
            if let Some(axis) = old.iter().rposition(|&len| len == self.weight.shape()[self.axis]) {
                bias_shape.resize(old.len() - axis, 1);
            }
        }
        let [weight, bias] = head.add_weights(edit, self.weight.dtype(), &shape, &bias_shape)?;
        edit.rewire(result, 1, &weight);
        edit.maker(result)
            .into_iter()
            .for_each(|layer| layer.remove_attributes(&["alpha", "beta"]));
        match self.sum {
            Some((sum, position)) => {
                edit.rewire(&sum.output[0], position, &bias);
                if self.layer.input.len() > 2 {
                    let zeros =
                        Tensor::zeros(TensorInfo::new(self.weight.dtype(), [head.classes])?)?;
                    let zeros = edit.add_weight("head.bias", &zeros);
                    edit.rewire(result, 2, &zeros);
                }
            }
            None if operator == "MatMul" => {
                let product = edit.fresh_name("head.product");
                if let Some(layer) = edit.maker(result) {
                    layer.outputs[0] = product.clone();
                    let sum = layer.neighbour("Add", &[&product, &bias], result);
                    edit.insert_after(result, sum);
                }
            }
            None => edit.rewire(result, 2, &bias),
        }
        for reshape in self.reshapes.iter().filter(|node| node.input.len() == 2) {
            if let Some(shape) =
                self.resized(edit, &reshape.output[0], &reshape.input[1], head.classes)
            {
                edit.rewire(&reshape.output[0], 1, &shape);
            }
        }
        Ok(())
    }

    /// Replaces the layer, and makes the output at `position` the first.
    pub(super) fn replace(
        &self,
        mut edit: Edit<'_>,
        position: usize,
        head: Head,
    ) -> Result<Model, Refusal> {
        let old = edit.model;
        let (size, before) = old.trials()?.swap_remove(0);
        self.rewire(&mut edit, head)?;
        edit.mark(NEW_SIGMOID, self.sigmoid.map(|node| node.output[0].as_str()));
        let mut later = HashSet::from([&self.layer.output[0]]);
        for node in &old.nodes {
            if reads(node).iter().any(|name| later.contains(name)) {
                later.extend(node.output.iter().filter(|name| !name.is_empty()));
            }
        }
        edit.declared.retain(|(name, _)| !later.contains(name));
        let untyped = edit.clone().finish()?;

        let classes = self.weight.shape()[self.axis];
        let fits = |after: &Vec<TensorInfo>| {
            let (old, new) = (before[position].shape(), after[position].shape());
            let changes = Vec::from_iter(old.iter().zip(new).filter(|(old, new)| old != new));
            old.len() == new.len()
                && (classes == head.classes || changes == [(&classes, &head.classes)])
        };
        let after = untyped.trial(size).map_err(|why| format!(" ({})", why.0));
        let after = after.and_then(|after| Some(after).filter(fits).ok_or(String::new()));
        let after = after.or_else(|why| {
            refuse!("what follows its last layer needs {classes} classes{why}; export the model without its head")
        })?;
        drop(untyped);
        for ((name, before), after) in old.outputs.iter().zip(&before).zip(&after) {
            let outputs = edit.outputs.iter_mut().filter(|(output, _)| output == name.as_str());
            for (_, declared) in outputs {
                let mut sizes = before.shape().iter().zip(after.shape());
                *declared = changed(declared, &[2, 1, 2, 1], &mut |dim| match sizes.next() {
                    Some((old, &new)) if *old != new => number(1, new as i64),
                    _ => dim.to_vec(),
                });
            }
        }
        edit.outputs.sort_by_key(|(name, _)| name != old.outputs[position].as_str());
        Ok(edit.finish()?)
    }
}
