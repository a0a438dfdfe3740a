//! Completes the placement that a user gave to some of a graph's nodes.

use serigraph_graph::{Graph, Node, Op, Placement, Value};

use crate::StageError;
use crate::copy::placed;
use crate::roots::Roots;

/// A stage's number and its device. Stages run in this order.
pub(crate) type Key = (u64, u32);

/// The stage of each result of work, where `asked` gives what the user said of a node.
pub(crate) fn keys(
    graph: &Graph,
    roots: &Roots,
    asked: impl Fn(&Node) -> Placement,
) -> Result<Vec<Option<Key>>, StageError> {
    let mut keys = vec![None; graph.value_count()];
    for node in graph.nodes().iter().filter(|node| roots.is_work(node)) {
        let after: Key =
            roots.read_by(node).filter_map(|x| keys[x.index()]).max().unwrap_or_default();
        let Placement { device, stage, .. } = asked(node);
        let device = device.or(stage).unwrap_or(after.1);
        let key = (stage.map_or(after.0 + u64::from(device < after.1), u64::from), device);
        if let Some(stage) = stage.filter(|_| key < after) {
            return Err(StageError::Backwards { node: node.origin().name.to_string(), stage });
        }
        node.results().for_each(|result| keys[result.index()] = Some(key));
    }
    Ok(keys)
}

/// The phase of each result of work. One without its own joins the last that it reads from.
fn phases(
    graph: &Graph,
    roots: &Roots,
    asked: impl Fn(&Node) -> Placement,
) -> Result<Vec<Option<u32>>, StageError> {
    let mut phases = vec![None; graph.value_count()];
    for node in graph.nodes().iter().filter(|node| roots.is_work(node)) {
        let after = roots.read_by(node).filter_map(|x| phases[x.index()]).max().unwrap_or(0);
        let phase = asked(node).phase.unwrap_or(after);
        if phase < after {
            return Err(StageError::EarlyPhase { node: node.origin().name.to_string(), phase });
        }
        node.results().for_each(|result| phases[result.index()] = Some(phase));
    }
    Ok(phases)
}

/// Gives each value that is no work the earliest place of its readers, or else that of its root.
fn with_readers<T: Copy + Default + Ord>(
    graph: &Graph,
    roots: &Roots,
    mut places: Vec<Option<T>>,
) -> impl Fn(Value) -> T + use<T> {
    for node in graph.nodes().iter().rev() {
        let own = node.results().filter_map(|result| places[result.index()]).min();
        let own = own.or_else(|| places[roots.of(node.result())?.index()]);
        let own = own.filter(|_| !matches!(node.op(), Op::Input { .. })).unwrap_or_default();
        places[node.result().index()] = Some(own);
        for input in node.inputs().iter().filter(|&&x| !roots.is_work(graph.producer(x))) {
            let place = &mut places[input.index()];
            *place = Some(place.map_or(own, |earlier| earlier.min(own)));
        }
    }
    move |value| places[value.index()].unwrap_or_default()
}

/// Gives every node of `graph` a device and a stage, as [`Stages::split`](crate::Stages::split)
/// reads those that `asked` gives to some. If it gives any a phase, all get one, and the nodes are
/// put in the order of their phases.
pub fn complete_placement(
    graph: &Graph,
    asked: impl Fn(&Node) -> Placement,
) -> Result<Graph, StageError> {
    let roots = Roots::new(graph);
    let phased = graph.nodes().iter().any(|node| asked(node).phase.is_some());
    let key = with_readers(graph, &roots, keys(graph, &roots, &asked)?);
    let phase = with_readers(graph, &roots, phases(graph, &roots, &asked)?);
    let place = |node: &Node| {
        let ((stage, device), mut placement) = (key(node.result()), Placement::default());
        (placement.device, placement.stage) = (Some(device), u32::try_from(stage).ok());
        placement.phase = phased.then(|| phase(node.result()));
        placement
    };
    let mut nodes: Vec<_> = graph.nodes().iter().map(|node| (node, place(node))).collect();
    nodes.sort_by_key(|(_, placement)| placement.phase);
    Ok(placed(graph, nodes)?)
}

/// `graph` with each node at the placement that `place` gives it.
pub fn replace_placement(
    graph: &Graph,
    place: impl Fn(&Node) -> Placement,
) -> Result<Graph, StageError> {
    Ok(placed(graph, graph.nodes().iter().map(|node| (node, place(node))))?)
}
