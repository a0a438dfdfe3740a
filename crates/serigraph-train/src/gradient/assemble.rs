//! Places the backward nodes, and brings each the forward values that it reads.

use std::collections::{BTreeSet, HashMap};

use serigraph_core::DType;
use serigraph_graph::{Builder, Graph, Node, Op, Origin, Placement, Value};

use super::flow::downstream_of;
use super::keep::{self, Keeping, Retention, stage_of};
use super::sweep::Swept;
use super::{Backward, Built};

type Stage = (Option<u32>, Option<u32>);

pub(super) fn assemble(swept: &Swept, backward: &Backward<'_>) -> Built<Graph> {
    let keeping = keep::choose(swept, backward.recomputation);
    let (graph, mut kept) = Assembly::run(swept, &keeping, &HashMap::new())?;
    let Some(narrow) = backward.stash_type else { return Ok(graph) };
    // Only now is it known which values are kept. Those that no weight feeds, such as masks, may
    // be out of the narrow type's range.
    let trained = downstream_of(&swept.graph, backward.weights);
    kept.retain(|&value| {
        let info = swept.graph.info(value);
        trained[value.index()] && info.dtype().size() > narrow.size() && info.elements() > 1
    });
    Ok(Assembly::run(swept, &keeping, &kept.into_iter().map(|value| (value, narrow)).collect())?.0)
}

/// Its tables are keyed by the values of the swept graph.
struct Assembly<'a> {
    swept: &'a Graph,
    retentions: &'a [Retention],
    b: Builder,
    copies: Vec<Value>,
    stashes: HashMap<Value, Value>,
    /// The forward values that the backward pass has read.
    kept: BTreeSet<Value>,
    /// The forward values that it has made again, in this phase or for good.
    remade: HashMap<Value, Value>,
    held: HashMap<Value, Value>,
    /// The forward stage that is being differentiated, and where that runs.
    stage: Stage,
    placement: Placement,
}

impl<'a> Assembly<'a> {
    fn run(
        swept: &'a Swept,
        keeping: &'a Keeping,
        stashed: &HashMap<Value, DType>,
    ) -> Built<(Graph, BTreeSet<Value>)> {
        let (forward, backward) = swept.graph.nodes().split_at(swept.forward);
        let mut this = Self {
            swept: &swept.graph,
            retentions: &keeping.retentions,
            b: Builder::new(),
            copies: Vec::new(),
            stashes: HashMap::new(),
            kept: BTreeSet::new(),
            remade: HashMap::new(),
            held: HashMap::new(),
            stage: Stage::default(),
            placement: Placement::default(),
        };
        for node in forward {
            this.b.set_origin(node.origin().clone());
            let x: Vec<_> = node.inputs().iter().map(|input| this.copies[input.index()]).collect();
            let copy = this.b.push(node.op().clone(), &x)?;
            this.copies.push(copy);
            if let Some(&narrow) = stashed.get(&node.result()) {
                this.stashes.insert(node.result(), this.b.cast(copy, narrow)?);
            }
        }

        let mirror = mirror_stages(forward);
        let mut phase = forward.iter().filter_map(|node| node.origin().placement.phase).max();
        let (mut stages, mut current) = (Vec::<Stage>::new(), None);
        for (node, &progress) in backward.iter().zip(&swept.progress) {
            // A sum of gradients waits for the last of them, which is from the earliest stage.
            let read = node.inputs().iter().filter_map(|x| x.index().checked_sub(swept.forward));
            this.stage = read.map(|at| stages[at]).fold(stage_of(node), Stage::min);
            stages.push(this.stage);
            let segment = keeping.cuts.partition_point(|&cut| cut <= progress);
            let section = (this.stage, forward[progress].origin().placement.phase, segment);
            if current.replace(section) != Some(section) {
                phase = Some(phase.unwrap_or(0).saturating_add(1));
                this.remade.clear();
            }
            (this.placement.stage, this.placement.device) = (mirror[&this.stage], this.stage.1);
            this.placement.phase = phase;
            this.remake_operands(node)?;
            let copy = this.copy(node, "")?;
            this.copies.push(copy);
        }
        for output in swept.graph.outputs() {
            this.b.copy_output(output, this.copies[output.value.index()])?;
        }
        Ok((this.b.finish(), this.kept))
    }

    fn is_kept(&self, value: Value) -> bool {
        match self.retentions[value.index()] {
            Retention::Kept => true,
            Retention::Rebuilt => false,
            Retention::Held | Retention::Recomputed => {
                stage_of(self.swept.producer(value)) != self.stage
            }
        }
    }

    /// Makes what `reader` lacks of the forward pass, in the order of that pass.
    fn remake_operands(&mut self, reader: &Node) -> Built<()> {
        let (mut missing, mut pending) = (BTreeSet::new(), reader.inputs().to_vec());
        while let Some(value) = pending.pop() {
            let lacking = value.index() < self.retentions.len()
                && !self.is_kept(value)
                && !self.remade.contains_key(&value)
                && !self.held.contains_key(&value);
            if lacking && missing.insert(value) {
                pending.extend(self.swept.producer(value).inputs());
            }
        }
        for value in missing {
            let copy = self.copy(self.swept.producer(value), " (recomputed)")?;
            let held = self.retentions[value.index()] == Retention::Held;
            if held { &mut self.held } else { &mut self.remade }.insert(value, copy);
        }
        Ok(())
    }

    fn copy(&mut self, node: &Node, suffix: &str) -> Built {
        let name = &node.origin().name;
        let name = if suffix.is_empty() { name.clone() } else { format!("{name}{suffix}").into() };
        self.b.set_origin(Origin::new(name, self.placement));
        let x = node.inputs().iter().map(|&input| self.read(input)).collect::<Built<Vec<_>>>()?;
        self.b.push(node.op().clone(), &x)
    }

    fn read(&mut self, value: Value) -> Built {
        if value.index() >= self.retentions.len() {
            return Ok(self.copies[value.index()]);
        }
        if !self.is_kept(value) {
            return Ok(*self.remade.get(&value).unwrap_or_else(|| &self.held[&value]));
        }
        self.kept.insert(value);
        match self.stashes.get(&value) {
            Some(&stash) => self.b.push(Op::Cast(self.swept.info(value).dtype()), &[stash]),
            None => Ok(self.copies[value.index()]),
        }
    }
}

/// The number of the stage that differentiates each forward one. The last does so itself.
fn mirror_stages(forward: &[Node]) -> HashMap<Stage, Option<u32>> {
    let stages = BTreeSet::from_iter(forward.iter().map(stage_of));
    let last = stages.last().and_then(|stage| stage.0);
    let mirror = |(stage, later): (Stage, u32)| {
        (stage, stage.0.and(last).map(|last| last.saturating_add(later)))
    };
    stages.into_iter().rev().zip(0..).map(mirror).collect()
}
