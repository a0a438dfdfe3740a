//! Finds the model's own nodes at the ends of stages.

use std::collections::HashMap;

use serigraph_graph::{Graph, Node, Op};
use serigraph_sharding::Stages;

/// The nodes that compute from the inputs, in order.
fn work(graph: &Graph) -> impl Iterator<Item = &Node> {
    let mut fed = vec![false; graph.value_count()];
    graph.nodes().iter().filter(move |node| {
        let is_fed = node.inputs().iter().any(|input| fed[input.index()]);
        let is_input = matches!(node.op(), Op::Input { .. });
        node.results().for_each(|result| fed[result.index()] = is_fed || is_input);
        is_fed && !node.op().is_view()
    })
}

/// The names of a stage's first and last nodes.
pub(super) fn bounds(graph: &Graph) -> [String; 2] {
    let ends = [work(graph).next(), work(graph).last()];
    ends.map(|node| node.map(|node| node.origin().name.to_string()).unwrap_or_default())
}

/// The nodes of `imported` that must be given a device, in order, for the rest to be placed as in
/// `split` by following what they read.
pub(super) fn entries(imported: &Graph, split: &Stages) -> Vec<(String, usize)> {
    // A node that was cut through goes where most of its arithmetic is.
    let mut placed: HashMap<&str, (u64, usize)> = HashMap::new();
    for stage in &split.stages {
        for node in work(&stage.graph) {
            let own = (stage.graph.node_flops(node), stage.device);
            let heaviest = placed.entry(&node.origin().name).or_insert(own);
            *heaviest = if own.0 > heaviest.0 { own } else { *heaviest };
        }
    }
    // One that was recognised as a part of another goes with its earliest reader.
    let mut wanted = vec![usize::MAX; imported.value_count()];
    for node in imported.nodes().iter().rev() {
        let read = node.results().map(|result| wanted[result.index()]).min().unwrap_or(usize::MAX);
        let device = placed.get(&*node.origin().name).map_or(read, |&(_, device)| device);
        wanted[node.result().index()] = device;
        node.inputs().iter().for_each(|x| wanted[x.index()] = wanted[x.index()].min(device));
    }
    let (mut reached, mut work) = (vec![0; imported.value_count()], work(imported).peekable());
    let mut entries = Vec::new();
    for node in imported.nodes() {
        let mut device = node.inputs().iter().map(|x| reached[x.index()]).max().unwrap_or(0);
        let own = wanted[node.result().index()];
        if work.next_if(|next| next.result() == node.result()).is_some()
            && (device + 1..usize::MAX).contains(&own)
        {
            entries.push((node.origin().name.to_string(), own));
            device = own;
        }
        node.results().for_each(|result| reached[result.index()] = device);
    }
    entries
}
