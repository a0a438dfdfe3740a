//! Places nodes as the model's attributes and the options say.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use glob::Pattern;
use serigraph_graph::{Graph, Node, Origin, Placement};
use serigraph_sharding::internal::{complete_placement, cut_evenly, replace_placement};
use serigraph_sharding::{Balance, StageError};

use crate::config::{Config, PlacementConfig};
use crate::error::CompileError;

/// An option that gives numbers to nodes by their names.
struct Patterns<'a> {
    option: &'static str,
    /// Each key, its glob unless it is none, and its number. The longest key comes first.
    entries: Vec<(&'a str, Option<Pattern>, u32)>,
}

impl<'a> Patterns<'a> {
    /// Those of devices, stages and phases.
    fn all(config: &'a PlacementConfig) -> [Self; 3] {
        let read = |option, map: &'a BTreeMap<String, usize>| {
            let entries = map.iter().map(|(key, &n)| (&key[..], Pattern::new(key).ok(), n as u32));
            let mut entries = Vec::from_iter(entries);
            entries.sort_by_key(|entry| std::cmp::Reverse(entry.0.len()));
            Self { option, entries }
        };
        let [devices, stages, phases] = &config.patterns;
        [
            read("nodeDevices", devices),
            read("nodePipelineStages", stages),
            read("nodeExecutionPhases", phases),
        ]
    }

    fn matches((key, glob, _): &(&str, Option<Pattern>, u32), name: &str) -> bool {
        *key == name || glob.as_ref().is_some_and(|glob| glob.matches(name))
    }

    fn number(&self, name: &str) -> Option<u32> {
        let exact = self.entries.iter().find(|entry| entry.0 == name);
        exact.or_else(|| self.entries.iter().find(|entry| Self::matches(entry, name))).map(|e| e.2)
    }
}

/// Where the patterns put the node called `name`.
fn named(patterns: &[Patterns<'_>; 3], name: &str) -> Placement {
    let mut placement = Placement::default();
    [placement.device, placement.stage, placement.phase] =
        patterns.each_ref().map(|p| p.number(name));
    placement
}

/// `first`, and `second` for what that leaves unset.
fn either(mut first: Placement, second: Placement) -> Placement {
    first.device = first.device.or(second.device);
    first.stage = first.stage.or(second.stage);
    first.phase = first.phase.or(second.phase);
    first
}

/// One more than the highest device that any of a model's `nodes` is placed on. A pattern that
/// matches none of them is refused.
pub fn placed_devices(
    config: &Config,
    nodes: impl FnOnce() -> Vec<Origin>,
) -> Result<Option<usize>, CompileError> {
    let config = &config.placement;
    if !config.is_manual() {
        return Ok(None);
    }
    let (patterns, nodes) = (Patterns::all(config), nodes());
    for Patterns { option, entries } in &patterns {
        let unmatched = |entry: &&_| !nodes.iter().any(|node| Patterns::matches(entry, &node.name));
        if let Some((pattern, ..)) = entries.iter().find(unmatched) {
            return Err(CompileError::UnknownNode { option, pattern: (*pattern).into() });
        }
    }
    let placements = nodes.iter().map(|node| either(named(&patterns, &node.name), node.placement));
    let highest = placements.filter_map(|placement| placement.device.or(placement.stage)).max();
    Ok(highest.map(|device| (device as usize).saturating_add(1)))
}

/// Applies the patterns to an imported graph, or drops attributes that the mode does not read.
///
/// Nothing is recognised or fused across placements, so the nodes that nobody placed are given
/// theirs now, unless they are to be cut into phases.
pub(crate) fn place(graph: Graph, config: &PlacementConfig) -> Result<Graph, CompileError> {
    if !config.is_manual() {
        let unplaced = Placement::default();
        return Ok(match graph.nodes().iter().all(|node| node.origin().placement == unplaced) {
            true => graph,
            false => replace_placement(&graph, |_| unplaced)?,
        });
    }
    let (patterns, mut by_name) = (Patterns::all(config), HashMap::<&Arc<str>, _>::new());
    for Origin { name, .. } in graph.nodes().iter().map(Node::origin) {
        by_name.entry(name).or_insert_with(|| named(&patterns, name));
    }
    let asked = |node: &Node| either(by_name[&node.origin().name], node.origin().placement);
    Ok(match config.phases {
        Some(_) => replace_placement(&graph, asked)?,
        None => complete_placement(&graph, asked)?,
    })
}

/// Gives each node of an optimized graph a phase, and the device whose turn that is. If no node
/// has a phase of its own, the weights are shared evenly among the phases.
pub(crate) fn phase(graph: Graph, config: &PlacementConfig) -> Result<Graph, CompileError> {
    let Some(phases) = config.phases else { return Ok(graph) };
    let own = |node: &Node| node.origin().placement.phase;
    let mut asked: Vec<_> = graph.nodes().iter().map(own).collect();
    let beyond = |phase: &u32| *phase as usize >= phases;
    if let Some((node, phase)) =
        graph.nodes().iter().find_map(|n| Some((n, own(n).filter(beyond)?)))
    {
        return Err(StageError::NoSuchPhase { node: node.origin().name.to_string(), phase }.into());
    }
    if asked.iter().all(Option::is_none) {
        asked = cut_evenly(&graph, &vec![1.0; phases.min(asked.len())], Balance::Weights);
    }
    let asked: HashMap<_, _> = graph.nodes().iter().map(Node::result).zip(asked).collect();
    let groups = u32::try_from(config.phase_devices).unwrap_or(u32::MAX);
    Ok(complete_placement(&graph, |node| {
        let mut place = Placement::default();
        place.phase = asked[&node.result()];
        place.device = place.phase.filter(|_| groups > 1).map(|phase| phase % groups);
        either(node.origin().placement, place)
    })?)
}
