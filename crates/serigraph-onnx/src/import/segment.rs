//! Imports as much of a model as the values at hand allow.
//!
//! A node that needs what only a run can tell is put off, with all that follows from it, and the
//! others make one segment. So independent selections are all made after the same segment.

#![allow(missing_docs, reason = "it is public only for the runtime")]

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serigraph_core::{Tensor, TensorId, TensorInfo};
use serigraph_graph::passes::{Sensitivity, with_sensitivities};
use serigraph_graph::{Op, Origin, Value};

use super::cursor::{Cursor, Descent, Excerpt, Position, Saved, Saver, SlotKind, value_name};
use super::importer::Importer;
use super::{Given, Imported};
use crate::error::{Refusal, refuse};
use crate::file::nodes::{attribute, blame, origin, subgraphs};
use crate::file::order::{captures, reads};
use crate::file::proto::{FunctionProto, GraphProto, NodeProto, ValueInfoProto};
use crate::host::Call;
use crate::limits::{DEEPEST_NESTING, LARGEST_SHAPE_INPUT};
use crate::model::library::Callee;
use crate::node::Attributes;
use crate::node::context::{Body, Context, Dropout, Request, Source, Waiting};
use crate::node::item::Item;
use crate::{Model, OnnxError, TensorSpec};

/// A graph, and what is to be done after it.
pub struct Segment {
    /// Its `shape_inputs` are slots.
    pub imported: Imported,
    /// The slot of each input of the graph.
    pub reads: Vec<usize>,
    /// Without it, the graph gives the model's outputs.
    pub rest: Option<Rest>,
}

/// What follows a segment's graph.
#[derive(Debug)]
pub struct Rest {
    /// The slots of the next segment, after those that take the results of the calls.
    pub kept: Vec<Pick>,
    /// The slots whose values it will read, each with a node that needs it.
    pub unknowns: Vec<(usize, Arc<str>)>,
    pub calls: Vec<Pending>,
    /// Without it, a body has ended, and what is kept is its results.
    pub next: Option<Arc<Cursor>>,
}

/// Where a run finds a value once a segment's graph has run.
#[derive(Debug)]
pub enum Pick {
    Slot(usize),
    Output(usize),
    Constant(Arc<Tensor>),
    Sequence(Vec<Pick>),
    Absent,
}

/// A call that a node waits for.
#[derive(Debug)]
pub struct Pending {
    pub node: Arc<str>,
    pub operator: String,
    pub call: Call,
    pub operands: Vec<Pick>,
    pub results: usize,
    /// The start of its body, whose slots the operands fill.
    pub body: Option<Arc<Cursor>>,
    /// The operands that say where random draws start. Each run of the body needs new ones.
    pub offsets: Vec<usize>,
    /// The types that its subgraph declares of its outputs, with 0 for each size that is open.
    pub declared: Vec<Option<TensorInfo>>,
}

/// The main graph, a subgraph or a function.
#[derive(Clone)]
struct Block<'a> {
    nodes: &'a [NodeProto],
    inputs: Vec<&'a str>,
    outputs: Vec<&'a str>,
}

impl<'a> Block<'a> {
    fn of_graph(graph: &'a GraphProto) -> Self {
        let [inputs, outputs] =
            [&graph.input, &graph.output].map(|all| all.iter().map(|it| &*it.name).collect());
        Self { nodes: &graph.node, inputs, outputs }
    }

    fn of_function(function: &'a FunctionProto) -> Self {
        let [inputs, outputs] =
            [&function.input, &function.output].map(|all| all.iter().map(String::as_str).collect());
        Self { nodes: &function.node, inputs, outputs }
    }
}

/// The import of one segment.
struct Cutter<'a> {
    importer: Importer<'a>,
    start: &'a Cursor,
    block: Block<'a>,
    /// The results of the calls of the nodes that have not ended yet.
    resumed: HashMap<u32, Vec<Item>>,
    /// The nodes that are put off, and what some of them have asked for.
    deferred: Vec<u32>,
    requests: Vec<(u32, Request)>,
    /// The outputs of the graph, and the position of each.
    outputs: Vec<Value>,
    positions: HashMap<Value, usize>,
}

#[doc(hidden)]
impl Model {
    /// Imports the segment at `position`, for what is in its `slots`. The first has the model's
    /// inputs there, and the `further` ones.
    pub fn import_segment(
        &self,
        position: &Position,
        slots: &[Given<'_>],
        further: &[TensorSpec],
        has_recurrent_kernel: bool,
    ) -> Result<Segment, OnnxError> {
        let (follows_a_segment, start) = (position.cursor.is_some(), Cursor::default());
        let waiting = Waiting { has_recurrent_kernel, follows_a_segment, ..Waiting::default() };
        let outputs = self.outputs().iter().map(TensorId::as_str).collect();
        self.reading(|| {
            let mut cutter = Cutter {
                importer: Importer::new(self, slots, Dropout::AsExported, Some(waiting))?,
                start: position.cursor.as_deref().unwrap_or(&start),
                block: Block { nodes: &self.nodes, inputs: Vec::new(), outputs },
                resumed: HashMap::default(),
                deferred: Vec::new(),
                requests: Vec::new(),
                outputs: Vec::new(),
                positions: HashMap::default(),
            };
            let Some(cursor) = &position.cursor else {
                cutter.importer.sources.is_first = true;
                cutter.importer.declare(further)?;
                cutter.advance(&self.resolved().steps)?;
                return cutter.finish(None);
            };
            let results = cutter.resume(&position.kinds)?;
            cutter.advance(&cursor.pending)?;
            cutter.finish(results)
        })
    }
}

impl<'a> Cutter<'a> {
    /// The body of `node`: the graph in its attribute `name`, or else its function.
    fn body(
        &self,
        node: &'a NodeProto,
        name: Option<&str>,
    ) -> (Block<'a>, Option<&'a FunctionProto>) {
        let graph = name.and_then(|name| attribute(node, name)?.g.as_deref());
        match (graph, self.importer.model.library.find(node)) {
            (Some(graph), _) => (Block::of_graph(graph), None),
            (None, Some(Callee::Function(function))) => {
                (Block::of_function(function), Some(function))
            }
            _ => unreachable!("only a node that has a body asks to run it"),
        }
    }

    /// Restores what the cursor saved, and gives the results of a body that has no nodes.
    fn resume(&mut self, kinds: &[SlotKind]) -> Result<Option<Vec<Item>>, OnnxError> {
        let cursor = self.start;
        for &(position, name) in &cursor.path {
            let node = &self.block.nodes[position as usize];
            let (block, function) = self.body(node, name);
            (self.block, self.importer.origin) = (block, origin(node, &self.importer.origin));
            if let Some(function) = function {
                let attributes = Attributes::of(node, &self.importer.scope().attributes);
                attributes
                    .and_then(|it| self.importer.enter(function, it))
                    .map_err(|why| blame(node, why))?;
            }
        }
        let (importer, mut slots) = (&mut self.importer, Vec::new());
        (importer.sources.is_in_loop, importer.state.draws) = (cursor.is_in_loop, cursor.draws);
        for (slot, kind) in kinds.iter().enumerate() {
            let may_be_shape =
                !cursor.is_in_loop && !importer.given[slot].info().dtype().is_float();
            slots.push(match kind {
                SlotKind::Tensor => importer.input(value_name(slot), slot, may_be_shape)?.into(),
                SlotKind::Sequence => Item::Held(slot),
                SlotKind::Absent => Item::Absent,
            });
        }
        let tensor =
            |item: &Item| item.tensor().map_err(|why| why.of_tensor("a value between segments"));
        let mut copies =
            cursor.ports.iter().map(|&slot| tensor(&slots[slot])).collect::<Result<Vec<_>, _>>()?;
        for node in &cursor.redone.nodes()[cursor.ports.len()..] {
            let operands = Vec::from_iter(node.inputs().iter().map(|input| copies[input.index()]));
            copies.push(importer.state.builder.copy(&cursor.redone, node, &operands)?);
        }
        let redone = Vec::from_iter(cursor.roots.iter().map(|root| copies[root.index()]));
        let restore = |saved: &Saved| restore(saved, &slots, &redone);
        cursor.names.iter().for_each(|(name, saved)| importer.define(name, restore(saved)));
        importer.state.offsets =
            cursor.offsets.each_ref().map(|it| restore(it.as_ref()?).tensor().ok());
        let resumed =
            cursor.resumed.iter().map(|(node, all)| (*node, all.iter().map(restore).collect()));
        self.resumed.extend(resumed);
        Ok(cursor.results.as_ref().map(|all| all.iter().map(restore).collect()))
    }

    fn origin(&self, position: u32) -> Origin {
        match self.start.path.is_empty() {
            true => self.importer.model.resolved().origins[position as usize].clone(),
            false => origin(&self.block.nodes[position as usize], &self.importer.origin),
        }
    }

    fn waiting(&mut self) -> &mut Waiting {
        self.importer.state.waiting.get_or_insert_default()
    }

    /// Imports those of the `pending` nodes that need not wait.
    fn advance(&mut self, pending: &[u32]) -> Result<(), OnnxError> {
        let mut awaited = HashSet::<&str>::default();
        for &position in pending {
            let node = &self.block.nodes[position as usize];
            let is_awaited = |name: &String| awaited.contains(name.as_str());
            let follows = !awaited.is_empty()
                && (node.input.iter().any(is_awaited)
                    || subgraphs(node).flat_map(captures).any(is_awaited));
            if follows || !self.try_node(position)? {
                self.deferred.push(position);
                awaited
                    .extend(node.output.iter().map(String::as_str).filter(|name| !name.is_empty()));
            }
        }
        Ok(())
    }

    /// Imports a node, and tells whether it could.
    fn try_node(&mut self, position: u32) -> Result<bool, OnnxError> {
        let (node, state) = (&self.block.nodes[position as usize], &self.importer.state);
        let (draws, unknowns) = (state.draws, self.waiting().unknowns.len());
        let resumed = self.resumed.get(&position).cloned();
        let first_own = self.importer.state.builder.graph().value_count();
        let Err(error) = self.importer.visit(node, self.origin(position), resumed) else {
            self.resumed.remove(&position);
            return Ok(true);
        };
        let request = self.waiting().request.take();
        // What the node computed itself would be unknown again when it is next imported.
        let asked = &self.waiting().unknowns[unknowns..];
        let can_go_on =
            !asked.is_empty() && asked.iter().all(|(value, _)| value.index() < first_own);
        if !self.importer.state.unblock() || request.is_none() && !can_go_on {
            return Err(error);
        }
        self.importer.state.draws = draws;
        self.requests.extend(request.map(|request| (position, request)));
        Ok(false)
    }

    fn finish(mut self, results: Option<Vec<Item>>) -> Result<Segment, OnnxError> {
        let ends_model =
            self.deferred.is_empty() && self.start.path.is_empty() && results.is_none();
        if ends_model && self.importer.sources.is_first {
            let reads = Vec::from_iter(0..self.importer.given.len());
            return Ok(Segment { imported: self.importer.into_whole()?, reads, rest: None });
        }
        let rest = match results {
            _ if ends_model => {
                self.outputs = self.importer.outputs()?;
                None
            }
            _ if !self.deferred.is_empty() => Some(self.cut()?),
            results => {
                let item =
                    |&name: &&'a str| self.importer.item(name).map_err(|why| why.of_tensor(name));
                let results =
                    results.map_or_else(|| self.block.outputs.iter().map(item).collect(), Ok)?;
                Some(Rest {
                    kept: self.picks(&results),
                    unknowns: Vec::new(),
                    calls: Vec::new(),
                    next: None,
                })
            }
        };
        let (graph, is_first) =
            (self.importer.state.builder.graph(), self.importer.sources.is_first);
        let input_name = |value: Value| match graph.producer(value).op() {
            Op::Input { name, .. } => Some(name),
            _ => None,
        };
        let name = |value, number| {
            input_name(value).filter(|_| is_first).cloned().unwrap_or_else(|| value_name(number))
        };
        let Excerpt { mut builder, given, roots } =
            Excerpt::new(graph, &self.outputs, |value| input_name(value).is_none(), name)?;
        for (number, value) in roots.into_iter().enumerate() {
            let own = || self.importer.model.outputs()[number].clone();
            builder.output(
                if ends_model { own() } else { format!("serigraph::result {number}").into() },
                value,
            )?;
        }
        let reads = given.iter().map(|input| self.importer.folder.positions[input]).collect();
        // Nothing is known of what later segments do with an error.
        let unknown = std::iter::repeat(Sensitivity::Magnified).take_while(|_| !ends_model);
        Ok(Segment {
            imported: self.importer.finish(with_sensitivities(builder.finish(), unknown))?,
            reads,
            rest,
        })
    }

    /// Saves all that the deferred nodes need.
    fn cut(&mut self) -> Result<Rest, OnnxError> {
        let graph = self.importer.state.builder.graph();
        if let Some(last) = graph.nodes().last() {
            self.importer.sources.of(graph, last.result());
        }
        let mut calls = Vec::new();
        let requests = std::mem::take(&mut self.requests);
        for (position, request) in &requests {
            let node = &self.block.nodes[*position as usize];
            calls.push(self.pending(*position, request).map_err(|why| blame(node, why))?);
        }
        let unknowns = std::mem::take(&mut self.waiting().unknowns);
        let (importer, is_in_loop) = (&self.importer, self.start.is_in_loop);
        let (graph, asked) =
            (importer.state.builder.graph(), HashSet::from_iter(unknowns.iter().map(|it| it.0)));
        let is_redone =
            |value| !asked.contains(&value) && importer.sources.is_redone(graph, value, is_in_loop);
        // The results of the calls come first, since the count of the other slots is not known yet.
        let mut saver =
            Saver::new(graph, &is_redone, calls.iter().map(|call| call.results).sum(), false);
        let nodes = self.deferred.iter().map(|&position| &self.block.nodes[position as usize]);
        let names =
            nodes.flat_map(reads).map(String::as_str).chain(self.block.outputs.iter().copied());
        let mut cursor = self.cursor(&mut saver, names);
        let mut slots = (0..).map(Saved::Slot);
        for (position, request) in &requests {
            cursor.resumed.push((*position, slots.by_ref().take(request.results).collect()));
        }
        for position in &self.deferred {
            let results =
                self.resumed.get(position).map(|all| all.iter().map(|it| saver.save(it)).collect());
            cursor.resumed.extend(results.map(|results| (*position, results)));
        }
        (cursor.path, cursor.pending) = (self.start.path.clone(), self.deferred.clone());
        let (next, kept) = saver.finish(cursor)?;
        let mut seen = HashSet::default();
        let unknowns =
            unknowns.into_iter().filter_map(|(value, node)| Some((saver.slot_of(value)?, node)));
        let unknowns = unknowns.filter(|(slot, _)| seen.insert(*slot)).collect();
        Ok(Rest { kept: self.picks(&kept), unknowns, calls, next: Some(next) })
    }

    /// A cursor with those of `names` that are defined, and where the draws have got to.
    fn cursor(&self, saver: &mut Saver<'_>, names: impl Iterator<Item = &'a str>) -> Cursor {
        let (mut cursor, mut seen, state) =
            (Cursor::default(), HashSet::default(), &self.importer.state);
        let defined = names.filter_map(|name| Some((name, self.importer.defined(name)?)));
        let saved = defined
            .filter(|(name, _)| seen.insert(*name))
            .map(|(name, item)| (name.into(), saver.save(item)));
        cursor.names = saved.collect();
        cursor.offsets = state.offsets.map(|offset| Some(saver.save(&offset?.into())));
        (cursor.draws, cursor.is_in_loop) = (state.draws, self.start.is_in_loop);
        cursor
    }

    fn pending(&mut self, position: u32, request: &Request) -> Result<Pending, Refusal> {
        let Request { call, operands, results, body } = request;
        let node = &self.block.nodes[position as usize];
        let subgraph = attribute(node, "body").and_then(|it| it.g.as_deref());
        let (body, captured) = match body {
            Some(body) => {
                self.enter(position, body, request).map(|(start, items)| (Some(start), items))?
            }
            None => (None, Vec::new()),
        };
        let offsets = body.iter().flat_map(|start| &start.offsets);
        Ok(Pending {
            node: self.origin(position).name,
            operator: node.op_type.clone(),
            declared: subgraph.iter().flat_map(|graph| &graph.output).map(least_declared).collect(),
            call: call.clone(),
            operands: self.picks(&[&operands[..], &captured].concat()),
            results: *results,
            offsets: offsets
                .filter_map(|it| if let Some(Saved::Slot(slot)) = it { Some(*slot) } else { None })
                .collect(),
            body,
        })
    }

    /// The start of the `body` of the node at `position`, and what it takes from around it.
    fn enter(
        &self,
        position: u32,
        body: &Body,
        request: &Request,
    ) -> Result<(Arc<Cursor>, Vec<Item>), Refusal> {
        if self.start.path.len() >= DEEPEST_NESTING {
            refuse!("functions and subgraphs lie over {DEEPEST_NESTING} deep; flatten the model");
        }
        let (node, graph) =
            (&self.block.nodes[position as usize], self.importer.state.builder.graph());
        let repeats = self.start.is_in_loop || matches!(request.call, Call::Loop(_));
        let is_redone = |value: Value| match body {
            Body::Built { inputs, .. } if value >= inputs[0] => !inputs.contains(&value),
            _ => self.importer.sources.is_redone(graph, value, repeats),
        };
        let mut saver = Saver::new(graph, &is_redone, request.operands.len(), repeats);
        let descent: Descent = match body {
            Body::Attribute(name) => (position, Some(name)),
            Body::Function => (position, None),
            Body::Built { inputs, results } => {
                inputs.iter().zip(0..).for_each(|(&input, slot)| saver.place(input, slot));
                let mut cursor = Cursor::default();
                cursor.results = Some(results.iter().map(|&it| saver.save(&it.into())).collect());
                cursor.is_in_loop = true;
                return Ok(saver.finish(cursor)?);
            }
        };
        let (block, _) = self.body(node, descent.1);
        if block.inputs.len() != request.operands.len() {
            refuse!(
                "its subgraph takes {} inputs, not {}",
                block.inputs.len(),
                request.operands.len()
            );
        }
        let subgraph = descent.1.and_then(|name| attribute(node, name)?.g.as_deref());
        let mut cursor =
            self.cursor(&mut saver, subgraph.into_iter().flat_map(captures).map(String::as_str));
        cursor.names.extend(
            block.inputs.iter().zip(0..).map(|(&name, slot)| (name.into(), Saved::Slot(slot))),
        );
        (cursor.path, cursor.is_in_loop) = ([&self.start.path[..], &[descent]].concat(), repeats);
        cursor.pending = (0..block.nodes.len() as u32).collect();
        Ok(saver.finish(cursor)?)
    }

    fn picks(&mut self, items: &[Item]) -> Vec<Pick> {
        let pick = |item: &Item| match item {
            &Item::Tensor(value) => self.pick(value),
            Item::Sequence(values) => {
                Pick::Sequence(values.iter().map(|&it| self.pick(it)).collect())
            }
            &Item::Held(slot) => Pick::Slot(slot),
            Item::Absent => Pick::Absent,
        };
        items.iter().map(pick).collect()
    }

    /// A count or a condition that is constant is given as that, so that a plan can follow it.
    fn pick(&mut self, value: Value) -> Pick {
        if let Some(&slot) = self.importer.folder.positions.get(&value) {
            return Pick::Slot(slot);
        }
        let (source, graph) = (self.importer.source(value), self.importer.state.builder.graph());
        let info = graph.info(value);
        let is_setting = info.elements() == 1 && !info.dtype().is_float();
        let is_literal = matches!(graph.producer(value).op(), Op::Constant(_))
            && info.elements() <= LARGEST_SHAPE_INPUT;
        if (is_literal || is_setting && source <= Source::Weights)
            && let Ok(tensor) = self.importer.folder.fold(graph, value)
        {
            return Pick::Constant(tensor.into());
        }
        Pick::Output(*self.positions.entry(value).or_insert_with(|| {
            self.outputs.push(value);
            self.outputs.len() - 1
        }))
    }
}

fn least_declared(value: &ValueInfoProto) -> Option<TensorInfo> {
    let tensor = value.r#type.as_ref()?.tensor_type.as_ref()?;
    let dims = tensor.shape.iter().flat_map(|shape| &shape.dim);
    let shape = Vec::from_iter(dims.map(|dim| dim.dim_value.unwrap_or(0).max(0) as usize));
    TensorInfo::new(crate::file::tensor::dtype(tensor.elem_type.into()).ok()?, shape).ok()
}

fn restore(saved: &Saved, slots: &[Item], redone: &[Value]) -> Item {
    match saved {
        &Saved::Slot(slot) => slots[slot].clone(),
        &Saved::Redone(root) => redone[root].into(),
        Saved::Sequence(all) => {
            Vec::from_iter(all.iter().filter_map(|it| restore(it, slots, redone).tensor().ok()))
                .into()
        }
        Saved::Absent => Item::Absent,
    }
}
