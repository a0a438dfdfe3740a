//! Splits a graph into stages, as its nodes are placed.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serigraph_core::{TensorId, TensorInfo};
use serigraph_graph::passes::{sensitivities, with_sensitivities};
use serigraph_graph::{Builder, Graph, GraphError, Node, Op, Origin, Placement, Value};

use crate::StageError;
use crate::copy::copy_node;
use crate::placing::{Key, keys};
use crate::roots::Roots;

/// A tensor that a stage reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Port {
    /// The whole graph's input at this position.
    Input(usize),
    /// The result at this position of [`Stages::results`].
    Result(usize),
}

/// A part of a graph, which runs on one device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stage {
    /// The device, from 0 within a replica. Several stages may have the same.
    pub device: usize,
    /// What it computes.
    pub graph: Graph,
    /// Where each of that graph's inputs comes from.
    pub reads: Vec<Port>,
    /// For each of its outputs, the position in [`Stages::results`].
    pub writes: Vec<usize>,
}

/// A graph as stages, each of which reads only the inputs and what earlier stages wrote.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stages {
    /// The stages, in order. There is at least one.
    pub stages: Vec<Stage>,
    /// The names of the whole graph's inputs.
    pub inputs: Vec<TensorId>,
    /// The names of its outputs.
    pub outputs: Vec<TensorId>,
    /// All that the stages write: those outputs, and then what only passes between stages.
    pub results: Vec<TensorInfo>,
}

impl Stages {
    /// All of `graph` as one stage on the first device, however it is placed.
    pub fn whole(graph: Graph) -> Self {
        let mut whole = Self::ends_of(&graph);
        let reads = (0..whole.inputs.len()).map(Port::Input).collect();
        let writes = (0..whole.results.len()).collect();
        whole.stages.push(Stage { device: 0, graph, reads, writes });
        whole
    }

    /// The size in bytes of each result that only passes between stages.
    pub fn carried(&self) -> impl ExactSizeIterator<Item = usize> {
        self.results.iter().skip(self.outputs.len()).map(TensorInfo::bytes)
    }

    fn ends_of(graph: &Graph) -> Self {
        Self {
            stages: Vec::new(),
            inputs: graph.inputs().iter().map(|(name, _)| name.clone()).collect(),
            outputs: graph.outputs().iter().map(|output| output.name.clone()).collect(),
            results: graph
                .outputs()
                .iter()
                .map(|output| graph.info(output.value).clone())
                .collect(),
        }
    }

    /// Splits `graph` by its nodes' [`Placement`].
    ///
    /// A node with a stage and no device is on the device of that number. One with neither joins
    /// the last stage that it reads from. Going back to an earlier device starts a new stage.
    /// Work that no input feeds, and broadcasts, are repeated in each stage that reads them.
    pub fn split(graph: &Graph) -> Result<Self, StageError> {
        let roots = Roots::new(graph);
        let keys = keys(graph, &roots, |node| node.origin().placement)?;
        let key = |value: Value| keys[roots.of(value)?.index()];
        let mut parts: BTreeMap<Key, StageNodes<'_>> = BTreeMap::new();
        for node in graph.nodes().iter().filter(|node| roots.is_work(node)) {
            parts.entry(key(node.result()).unwrap_or_default()).or_default().work.push(node);
        }

        let mut split = Self::ends_of(graph);
        let inputs = graph.inputs().iter().enumerate();
        let mut ports: HashMap<_, _> =
            inputs.map(|(at, input)| (input.1, Port::Input(at))).collect();
        let last = parts.keys().next_back().copied().unwrap_or_default();
        parts.entry(last).or_default();
        for (position, output) in graph.outputs().iter().enumerate() {
            let part = parts.entry(key(output.value).unwrap_or(last)).or_default();
            part.writes.push((position, output.value));
            ports.entry(output.value).or_insert(Port::Result(position));
        }
        for node in graph.nodes().iter().filter(|node| roots.is_work(node)) {
            for root in roots.read_by(node) {
                let Some(maker) = key(root).filter(|_| key(root) != key(node.result())) else {
                    continue;
                };
                ports.entry(root).or_insert_with(|| {
                    parts.entry(maker).or_default().writes.push((split.results.len(), root));
                    split.results.push(graph.info(root).clone());
                    Port::Result(split.results.len() - 1)
                });
            }
        }
        // A backend sees one stage, and must know what the later ones do with its results.
        let sensitivities = sensitivities(graph);
        for ((_, device), part) in parts {
            let stage = part.build(graph, &roots, &ports, device as usize)?;
            let outputs = part.writes.iter().map(|write| sensitivities[write.1.index()]);
            split.stages.push(Stage { graph: with_sensitivities(stage.graph, outputs), ..stage });
        }
        Ok(split)
    }
}

/// A stage's own nodes, and the values that it must write, with their positions among the results.
#[derive(Default)]
struct StageNodes<'g> {
    work: Vec<&'g Node>,
    writes: Vec<(usize, Value)>,
}

impl StageNodes<'_> {
    fn build(
        &self,
        graph: &Graph,
        roots: &Roots,
        ports: &HashMap<Value, Port>,
        device: usize,
    ) -> Result<Stage, GraphError> {
        // Each node stands for itself by its first result.
        let mut computed: BTreeSet<Value> = self.work.iter().map(|node| node.result()).collect();
        let operands = self.work.iter().flat_map(|node| node.inputs().iter().copied());
        let mut pending: Vec<_> = operands.chain(self.writes.iter().map(|write| write.1)).collect();
        let mut received = BTreeSet::new();
        while let Some(value) = pending.pop() {
            let node = graph.producer(value);
            if roots.of(value) == Some(value) && !computed.contains(&node.result()) {
                received.insert(value);
            } else if computed.insert(node.result()) {
                pending.extend(node.inputs());
            }
        }

        let (mut builder, mut copies) = (Builder::new(), HashMap::new());
        let phase_of = |node: &Node| {
            let mut placement = Placement::default();
            placement.phase = node.origin().placement.phase;
            placement
        };
        for (position, &value) in received.iter().enumerate() {
            let name = graph.producer(value).origin().name.clone();
            builder.set_origin(Origin::new(name, Placement::default()));
            copies
                .insert(value, builder.input(format!("in{position}"), graph.info(value).clone())?);
        }
        for node in computed.into_iter().map(|result| graph.producer(result)) {
            debug_assert!(!matches!(node.op(), Op::Input { .. }));
            copy_node(&mut builder, node, phase_of(node), &mut copies)?;
        }
        for (number, &(position, value)) in self.writes.iter().enumerate() {
            let name = format!("out{number}");
            match graph.outputs().get(position).and_then(|output| output.updates.clone()) {
                Some(parameter) => builder.update(name, copies[&value], parameter)?,
                None => builder.output(name, copies[&value])?,
            }
        }
        Ok(Stage {
            device,
            graph: builder.finish(),
            reads: received.iter().map(|value| ports[value]).collect(),
            writes: self.writes.iter().map(|write| write.0).collect(),
        })
    }
}
