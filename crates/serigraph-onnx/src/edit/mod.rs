//! Edits a model's main graph. The edited model is a small file in memory, whose tensors are
//! external data that lies in the old file, so no weight is copied.

pub(crate) mod adapters;
mod chunks;
pub(crate) mod head;
mod relocate;
mod save;
pub(crate) mod statistics;
mod untie;

use std::collections::{HashMap, HashSet};

use serigraph_core::{DType, OnnxDType, Tensor, TensorInfo};
use serigraph_graph::SharedBytes;

use crate::edit::relocate::{Found, LARGEST_KEPT, Location, relocate};
use crate::edit::save::INSIDE;
use crate::file::Source;
use crate::file::metadata::CUSTOM;
use crate::file::nodes::subgraphs;
use crate::file::order::reads;
use crate::file::tensor::data_file;
use crate::file::wire::{fields, nested, number, text, without};
use crate::{Model, OnnxError};

/// Before this version of the format, each initializer had to be listed as an input.
const FIRST_WITH_UNLISTED_WEIGHTS: i64 = 4;

/// A node, with all but its operands and results left as it was written.
#[derive(Clone, Default)]
pub(crate) struct Step {
    pub(crate) inputs: Vec<String>,
    pub(crate) outputs: Vec<String>,
    rest: Vec<u8>,
}

impl Step {
    fn read(node: &[u8]) -> Self {
        let names = |tag| {
            let names = fields(node).filter(|field| field.tag == tag);
            names.map(|field| String::from_utf8_lossy(field.body).into_owned()).collect()
        };
        Self { inputs: names(1), outputs: names(2), rest: without(node, &[1, 2]) }
    }

    fn write(&self) -> Vec<u8> {
        let inputs = self.inputs.iter().map(|name| nested(1, name));
        let names = inputs.chain(self.outputs.iter().map(|name| nested(2, name)));
        nested(1, Vec::from_iter(names.flatten().chain(self.rest.iter().copied())))
    }

    /// A standard operator, placed on the same device and stage as this node.
    pub(crate) fn neighbour(&self, operator: &str, inputs: &[&str], output: &str) -> Self {
        let attributes = fields(&self.rest).filter(|field| field.tag == 5);
        let placement = attributes.filter(|field| text(field.body, 1).starts_with("__"));
        let mut rest = nested(4, operator);
        rest.extend(placement.flat_map(|field| field.whole));
        Self {
            inputs: inputs.iter().map(|&x| x.into()).collect(),
            outputs: vec![output.into()],
            rest,
        }
    }

    /// The same operation with another result, and no name.
    pub(crate) fn twin(&self, output: &str) -> Self {
        Self {
            inputs: self.inputs.clone(),
            outputs: vec![output.into()],
            rest: without(&self.rest, &[3]),
        }
    }

    fn constant(name: &str, tensor: &[u8]) -> Self {
        let value = [nested(1, "value"), nested(5, tensor), number(20, 4)].concat();
        let rest = [nested(4, "Constant"), nested(5, value)].concat();
        Self { inputs: Vec::new(), outputs: vec![name.into()], rest }
    }

    /// The tensor of a `Constant` node.
    fn value(&self) -> Option<&[u8]> {
        let attribute = fields(&self.rest).find(|field| field.tag == 5)?;
        Some(fields(attribute.body).find(|field| field.tag == 5)?.body)
    }

    pub(crate) fn with_int(mut self, name: &str, value: i64) -> Self {
        self.rest.extend(nested(5, [nested(1, name), number(3, value), number(20, 2)].concat()));
        self
    }

    pub(crate) fn with_ints(mut self, name: &str, values: &[i64]) -> Self {
        let values = values.iter().flat_map(|&value| number(8, value)).collect();
        self.rest.extend(nested(5, [nested(1, name), values, number(20, 7)].concat()));
        self
    }

    pub(crate) fn remove_attributes(&mut self, names: &[&str]) {
        let kept = fields(&self.rest).filter(|f| f.tag != 5 || !names.contains(&text(f.body, 1)));
        self.rest = kept.flat_map(|field| field.whole).copied().collect();
    }
}

pub(crate) fn wire_type(dtype: DType) -> i64 {
    OnnxDType::from(dtype).wire().into()
}

/// The declaration of a tensor whose axes are these `Dimension` messages.
pub(crate) fn declaration(
    name: &str,
    dtype: DType,
    dims: impl Iterator<Item = Vec<u8>>,
) -> Vec<u8> {
    let shape: Vec<_> = dims.flat_map(|dim| nested(1, dim)).collect();
    let tensor = [number(1, wire_type(dtype)), nested(2, shape)].concat();
    [nested(1, name), nested(2, nested(1, tensor))].concat()
}

/// The model's file with its large tensors left in the files of the returned source.
fn outline(model: &Model) -> Result<(Vec<u8>, Source), OnnxError> {
    let (old, mut source) = (&model.source.model, model.source.clone());
    let mut add = |bytes: &SharedBytes| {
        let is_same = |known: &SharedBytes| std::ptr::eq(&known[..], &bytes[..]);
        let mut names = (0..).map(|number| format!("{INSIDE}{number}"));
        let name = names.find(|name| source.data.get(name).is_none_or(is_same)).unwrap_or_default();
        source.data.insert(name.clone(), bytes.clone());
        name
    };
    let chunks = relocate(old, &mut |found @ Found { header, raw, .. }| {
        // A list of integers or of 16-bit floats was decoded when the model was parsed.
        let decoded = found.weight(model);
        let (file, range) = match (raw, decoded) {
            (Some(raw), _) => (old, raw.clone()),
            (None, Some(weight)) if data_file(header).is_none() => {
                (weight.bytes(), 0..weight.bytes().len())
            }
            _ => return Ok(None),
        };
        let (offset, length) = (range.start as u64, range.len() as u64);
        Ok((range.len() > LARGEST_KEPT).then(|| Location::Outside {
            location: add(file),
            offset,
            length,
        }))
    })?;
    let mut bytes = Vec::with_capacity(chunks.len() as usize);
    let unreadable =
        |error| OnnxError::Read { path: model.path.clone().unwrap_or_default(), error };
    chunks.write(old, &mut bytes).map_err(unreadable)?;
    Ok((bytes, source))
}

/// Messages of one kind, with their names.
type Named = Vec<(String, Vec<u8>)>;

/// A model whose main graph is being changed.
#[derive(Clone)]
pub(crate) struct Edit<'m> {
    pub(crate) model: &'m Model,
    source: Source,
    lists_weights: bool,
    /// The fields of the model and of its graph that no edit touches.
    rest: [Vec<u8>; 2],
    /// Each of the file's nodes, after the new ones that go before it. The last list is all new.
    steps: Vec<Vec<Step>>,
    /// Which list ends in the node that makes a tensor.
    places: HashMap<String, usize>,
    initializers: Named,
    /// The new weights of a model that keeps its own in `Constant` nodes.
    constants: Vec<Step>,
    inputs: Named,
    pub(crate) outputs: Named,
    /// The declared types of tensors within the graph.
    pub(crate) declared: Named,
    taken: HashSet<String>,
    /// The tensors that have lost a reader.
    released: Vec<String>,
}

impl<'m> Edit<'m> {
    pub(crate) fn new(model: &'m Model) -> Result<Self, OnnxError> {
        let (file, source) = outline(model)?;
        let parts = fields(&file).filter(|field| field.tag == 7);
        let graph = Vec::from_iter(parts.map(|field| field.body)).concat();
        let all =
            |tag| fields(&graph).filter(move |field| field.tag == tag).map(|field| field.body);
        let named =
            |tag, name| all(tag).map(|body| (text(body, name).into(), body.into())).collect();
        let mut steps: Vec<_> = all(1).map(|node| vec![Step::read(node)]).collect();
        let places = steps.iter().enumerate().flat_map(|(place, list)| {
            list[0].outputs.iter().map(move |name| (name.clone(), place))
        });
        let places: HashMap<_, _> = places.collect();
        steps.push(Vec::new());

        let nodes = model.library.reachable(&model.nodes).into_iter();
        let inner =
            nodes.clone().flat_map(subgraphs).flat_map(|graph| &graph.input).map(|x| &x.name);
        let names = nodes.flat_map(|node| &node.output).chain(inner).chain(places.keys()).cloned();
        let given = model.weights().iter().map(|(name, _)| name);
        let given = given.chain(model.inputs.iter().map(|input| input.name()));
        Ok(Self {
            model,
            source,
            lists_weights: (1..FIRST_WITH_UNLISTED_WEIGHTS).contains(&model.metadata.ir_version),
            rest: [without(&file, &[7]), without(&graph, &[1, 5, 11, 12, 13])],
            taken: names.chain(given.map(ToString::to_string)).collect(),
            steps,
            places,
            initializers: named(5, 8),
            constants: Vec::new(),
            inputs: named(11, 1),
            outputs: named(12, 1),
            declared: named(13, 1),
            released: Vec::new(),
        })
    }

    /// Sets or removes an entry of the model's metadata, for what its graph cannot show.
    pub(crate) fn mark(&mut self, key: &str, value: Option<&str>) {
        let others = fields(&self.rest[0]).filter(|f| f.tag != CUSTOM || text(f.body, 1) != key);
        let entry = value.map(|value| nested(CUSTOM, [nested(1, key), nested(2, value)].concat()));
        let others = others.flat_map(|field| field.whole).copied();
        self.rest[0] = others.chain(entry.into_iter().flatten()).collect();
    }

    /// `wanted`, or that with a number if it is taken.
    pub(crate) fn fresh_name(&mut self, wanted: &str) -> String {
        let numbered = (2..).map(|number| format!("{wanted}_{number}"));
        let mut names = std::iter::once(wanted.to_owned()).chain(numbered);
        names.find(|name| self.taken.insert(name.clone())).unwrap_or_default()
    }

    fn list_of(&mut self, tensor: &str) -> &mut Vec<Step> {
        let place = self.places.get(tensor).copied().unwrap_or(self.steps.len() - 1);
        &mut self.steps[place]
    }

    /// The node of the file that made `tensor`.
    pub(crate) fn maker(&mut self, tensor: &str) -> Option<&mut Step> {
        self.steps[*self.places.get(tensor)?].last_mut()
    }

    /// Puts `step` right before the node of the file that made `tensor`.
    pub(crate) fn insert_before(&mut self, tensor: &str, step: Step) {
        let list = self.list_of(tensor);
        list.insert(list.len().saturating_sub(1), step);
    }

    /// Puts `step` right after it, and in its place from now on.
    pub(crate) fn insert_after(&mut self, tensor: &str, step: Step) {
        self.list_of(tensor).push(step);
    }

    pub(crate) fn append(&mut self, step: Step) {
        self.steps.last_mut().expect("there is a last list").push(step);
    }

    /// Gives the node that makes `tensor` another input. The old one goes if nothing else reads it.
    pub(crate) fn rewire(&mut self, tensor: &str, position: usize, input: &str) {
        let Some(Step { inputs, .. }) = self.maker(tensor) else { return };
        inputs.resize(inputs.len().max(position + 1), String::new());
        let old = std::mem::replace(&mut inputs[position], input.into());
        self.released.push(old);
    }

    fn store(&mut self, wanted: &str, info: &TensorInfo, unnamed: &[u8]) -> String {
        let name = self.fresh_name(wanted);
        let tensor = [unnamed, &nested(8, &name)].concat();
        // Beside a matrix among the initializers, the model's own weights would be constants.
        if info.dtype().is_float() && !self.model.constants.is_empty() {
            self.constants.push(Step::constant(&name, &tensor));
            return name;
        }
        if self.lists_weights {
            let dims = info.shape().iter().map(|&len| number(1, len as i64));
            self.inputs.push((name.clone(), declaration(&name, info.dtype(), dims)));
        }
        self.initializers.push((name.clone(), tensor));
        name
    }

    /// Adds a weight in the way that the model keeps its own, and gives its name.
    pub(crate) fn add_weight(&mut self, wanted: &str, tensor: &Tensor) -> String {
        let dims = tensor.shape().iter().flat_map(|&len| number(1, len as i64)).collect();
        let unnamed = [dims, number(2, wire_type(tensor.dtype())), nested(9, tensor.bytes())];
        self.store(wanted, tensor.info(), &unnamed.concat())
    }

    /// Adds a weight with the same data as the one called `of`, and gives its name.
    pub(crate) fn copy_weight(&mut self, wanted: &str, of: &str, info: &TensorInfo) -> String {
        let original = self.initializers.iter().find(|(name, _)| name == of);
        let constant = || self.steps[*self.places.get(of)?].last()?.value();
        let original = original.map(|(_, tensor)| &tensor[..]).or_else(constant);
        let unnamed = original.map(|tensor| without(tensor, &[8])).unwrap_or_default();
        self.store(wanted, info, &unnamed)
    }

    /// Removes what the edits have left unread.
    fn sweep(&mut self) {
        let captured =
            self.model.nodes.iter().flat_map(|node| reads(node).split_off(node.input.len()));
        let read = self.steps.iter().flatten().flat_map(|step| &step.inputs);
        let mut readers: HashMap<String, usize> = HashMap::new();
        for name in read.chain(captured).chain(self.outputs.iter().map(|(name, _)| name)) {
            *readers.entry(name.clone()).or_default() += 1;
        }
        let mut gone = HashSet::new();
        while let Some(name) = self.released.pop() {
            let is_unread = |name: &String| readers.get(name).is_none_or(|&count| count == 0);
            if name.is_empty() || !is_unread(&name) || gone.contains(&name) {
                continue;
            }
            if let Some(list) = self.places.get(&name).map(|&place| &mut self.steps[place]) {
                let Some(step) = list.pop_if(|step| step.outputs == [name.as_str()]) else {
                    continue;
                };
                for input in step.inputs {
                    readers.entry(input.clone()).and_modify(|count| *count -= 1);
                    self.released.push(input);
                }
            } else if self.model.weights().get(&name).is_none() {
                continue;
            }
            gone.insert(name);
        }
        for list in [&mut self.initializers, &mut self.inputs, &mut self.declared] {
            list.retain(|(name, _)| !gone.contains(name));
        }
    }

    pub(crate) fn finish(mut self) -> Result<Model, OnnxError> {
        self.sweep();
        let [model, rest] = self.rest;
        let steps = self.constants.into_iter().chain(self.steps.into_iter().flatten());
        let mut graph: Vec<_> = steps.flat_map(|step| step.write()).collect();
        let lists =
            [(5, self.initializers), (11, self.inputs), (12, self.outputs), (13, self.declared)];
        for (tag, list) in lists {
            list.into_iter().for_each(|(_, body)| graph.extend(nested(tag, body)));
        }
        graph.extend(rest);
        self.source.model = SharedBytes::new([model, nested(7, graph)].concat());
        let mut edited = Model::parse(self.source, None, "the edited model".into())?;
        (edited.path, edited.privacy) = (self.model.path.clone(), self.model.privacy);
        // For a while there were two parsed models, and the graph in pieces.
        let old = self.model.memory;
        edited.memory.passing += old.held + old.passing + 2 * edited.source.model.len();
        Ok(edited)
    }
}
