//! Chooses which forward values wait for the backward pass, and which are computed again.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use serigraph_graph::{Graph, Node, Op, Value};
use serigraph_options::RecomputationType;

use super::flow::activations;
use super::sweep::Swept;
use crate::vocabulary::LOGITS;

/// How the backward pass gets a forward value of its own stage.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Retention {
    /// From the forward pass.
    Kept,
    /// It computes it once, and holds it.
    Held,
    /// It computes it in each phase that reads it.
    Recomputed,
    /// The same, also from another stage, since it is a view, a part of the logits, or not fed by the batch.
    Rebuilt,
}

pub(super) struct Keeping {
    /// For each forward value.
    pub(super) retentions: Vec<Retention>,
    /// The positions in the forward pass at which a new segment starts, ascending.
    pub(super) cuts: Vec<usize>,
}

pub(super) fn stage_of(node: &Node) -> (Option<u32>, Option<u32>) {
    (node.origin().placement.stage, node.origin().placement.device)
}

pub(super) fn choose(swept: &Swept, recomputation: RecomputationType) -> Keeping {
    let forward = &swept.graph.nodes()[..swept.forward];
    let is_activation = activations(&swept.graph);
    let retention = |node: &Node| match node.op() {
        Op::Input { .. } => Retention::Kept,
        _ if &*node.origin().name == LOGITS => Retention::Rebuilt,
        op if op.is_view() || !is_activation[node.result().index()] => Retention::Rebuilt,
        _ => Retention::Kept,
    };
    let mut keeping =
        Keeping { retentions: forward.iter().map(retention).collect(), cuts: Vec::new() };
    let mut recomputed = vec![None; forward.len()];
    match recomputation {
        RecomputationType::NormOnly => {
            for (at, node) in forward.iter().enumerate() {
                let mut fed = node.inputs().iter().filter(|input| is_activation[input.index()]);
                let follows = (node.op().is_elementwise() || node.op().is_view())
                    && fed.all(|input| recomputed[input.index()].is_some());
                let normalizes = matches!(node.op(), Op::Normalize { .. });
                recomputed[at] = (normalizes || follows).then_some(Retention::Recomputed);
            }
        }
        RecomputationType::Pipeline => {
            let stages = forward.iter().filter(|node| is_activation[node.result().index()]);
            let stages = stages.map(stage_of);
            // The last of several stages goes straight on to its backward pass.
            let last = stages.clone().max().filter(|&last| Some(last) != stages.min());
            for (retention, node) in recomputed.iter_mut().zip(forward) {
                *retention = (Some(stage_of(node)) != last).then_some(Retention::Held);
            }
        }
        RecomputationType::Standard | RecomputationType::RecomputeAll => {
            let profile = Profile::new(swept, &keeping.retentions);
            keeping.cuts = profile.best_cuts();
            let all = recomputation == RecomputationType::RecomputeAll;
            for (at, retention) in recomputed.iter_mut().enumerate() {
                let next = keeping.cuts.get(keeping.cuts.partition_point(|&cut| cut <= at));
                let waits = next.is_none_or(|&cut| profile.last_read[at] >= cut);
                *retention = if waits {
                    all.then_some(Retention::Held)
                } else {
                    Some(Retention::Recomputed)
                };
            }
        }
        _ => {}
    }
    for ((retention, node), instead) in keeping.retentions.iter_mut().zip(forward).zip(recomputed) {
        let repeatable = !matches!(node.op(), Op::Input { .. });
        *retention =
            instead.filter(|_| *retention == Retention::Kept && repeatable).unwrap_or(*retention);
    }
    keeping
}

/// The value that `value` is a view of.
fn viewed(graph: &Graph, mut value: Value) -> Value {
    while graph.producer(value).op().is_view() {
        value = graph.producer(value).inputs()[0];
    }
    value
}

/// The bytes along the forward pass. Position `p` is just before node `p`.
struct Profile {
    /// For each value, the last forward node that reads it.
    last_read: Vec<usize>,
    /// At each position, the activations that are still to be read.
    live: Vec<u64>,
    /// Up to each position, the activations that the backward pass reads.
    needed: Vec<u64>,
}

impl Profile {
    fn new(swept: &Swept, retentions: &[Retention]) -> Self {
        let (graph, count) = (&swept.graph, swept.forward);
        let (mut last_read, mut is_needed) = (Vec::from_iter(0..count), vec![false; count]);
        for (reader, node) in graph.nodes().iter().enumerate() {
            for input in node.inputs().iter().filter(|input| input.index() < count) {
                let source = viewed(graph, *input).index();
                if reader < count {
                    last_read[source] = reader;
                } else {
                    is_needed[source] = true;
                }
            }
        }
        let (mut live, mut needed, mut dying) = (vec![0], vec![0], vec![0; count]);
        for (at, node) in graph.nodes()[..count].iter().enumerate() {
            let counts =
                retentions[at] == Retention::Kept && !matches!(node.op(), Op::Input { .. });
            let bytes = if counts { graph.info(node.result()).bytes() as u64 } else { 0 };
            dying[last_read[at]] += bytes;
            live.push(live[at] + bytes - dying[at]);
            needed.push(needed[at] + if is_needed[at] { bytes } else { 0 });
        }
        Self { last_read, live, needed }
    }

    /// The cuts with the lowest peak: of one segment's activations and the checkpoints before it.
    fn best_cuts(&self) -> Vec<usize> {
        let (mut low, mut high) = (0, self.needed[self.needed.len() - 1]);
        while low < high {
            let middle = low + (high - low) / 2;
            (low, high) = match self.cuts_within(middle) {
                Some(_) => (low, middle),
                None => (middle + 1, high),
            };
        }
        self.cuts_within(high).unwrap_or_default()
    }

    /// The cuts with the fewest bytes of checkpoints, among those that stay within `peak`.
    fn cuts_within(&self, peak: u64) -> Option<Vec<usize>> {
        let end = self.needed.len() - 1;
        // Where a segment can start, with the bytes of the checkpoints up to there. The earliest
        // is best, since the last segment is not recomputed.
        let (mut starts, mut previous) = (BinaryHeap::from([Reverse((0, 0))]), vec![0; end + 1]);
        for (cut, previous) in previous.iter_mut().enumerate().skip(1) {
            let (held, start) = loop {
                let Reverse((held, start)) = *starts.peek()?;
                if held + self.needed[cut] - self.needed[start] <= peak {
                    break (held, start);
                }
                starts.pop();
            };
            *previous = start;
            starts.push(Reverse((held + self.live[cut], cut)));
        }
        let back = std::iter::successors(Some(previous[end]), |&cut| Some(previous[cut]));
        let mut cuts: Vec<_> = back.take_while(|&cut| cut > 0).collect();
        cuts.reverse();
        Some(cuts)
    }
}
