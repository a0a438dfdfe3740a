//! Orders the steps so that few bytes are live at once.
//!
//! Kahn's algorithm gives a first order. Then that order and the backend's own are improved, by
//! sliding one step at a time past its neighbours, and the one with the lower peak is kept.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use serigraph_device::{Buffer, BufferId, Lowered, Place, Step};
use serigraph_options::KahnTieBreaker;

use super::liveness::{Liveness, move_into_outputs, overwritten, room};
use crate::config::OrderConfig;

/// The most steps that one slides past at a time, and the most passes over them all.
const REACH: usize = 16;
const PASSES: usize = 4;

/// `lowered` with its steps in the best order found. It keeps its own unless another has a lower
/// peak. No step passes one of another execution phase.
pub(crate) fn reorder(mut lowered: Lowered, config: OrderConfig) -> Lowered {
    let graph = Dependencies::new(&lowered.buffers, &lowered.steps);
    let mut limits = Limits { moves: config.moves, exchanges: config.exchanges };
    let own = Vec::from_iter(0..lowered.steps.len());
    let first = Some(graph.kahn(config.tie_breaker)).filter(|first| *first != own);
    let starts = first.into_iter().chain([own.clone()]);
    let mut found: Vec<_> =
        starts.map(|order| Slider::new(&graph, order).improve(&mut limits)).collect();
    found.retain(|order| *order != own);
    if found.is_empty() {
        return lowered;
    }
    let best = std::iter::once(&own).chain(&found).min_by_key(|order| graph.peak(order));
    let mut steps: Vec<_> = lowered.steps.into_iter().map(Some).collect();
    lowered.steps = best.unwrap_or(&own).iter().filter_map(|&step| steps[step].take()).collect();
    lowered
}

/// What is left of the scheduler's limits.
struct Limits {
    moves: u64,
    exchanges: u64,
}

/// The steps as a graph. Steps go by their positions in the backend's order.
struct Dependencies<'a> {
    buffers: &'a [Buffer],
    steps: &'a [Step],
    /// For each buffer, what it takes of the arena.
    room: Vec<i128>,
    /// For each step, the buffers that it reads and some step writes: sorted, and each once.
    operands: Vec<Vec<usize>>,
    /// For each buffer, the steps that have it among those.
    readers: Vec<Vec<usize>>,
    /// For each step, the bytes of its results, and of those that outlive it.
    made: Vec<i128>,
    kept: Vec<i128>,
    /// For each step, how often the execution phase has changed before it.
    phase: Vec<usize>,
}

impl<'a> Dependencies<'a> {
    fn new(buffers: &'a [Buffer], steps: &'a [Step]) -> Self {
        let (mut written, mut readers) =
            (vec![false; buffers.len()], vec![Vec::new(); buffers.len()]);
        let (mut operands, mut phase, mut changes) = (Vec::new(), Vec::new(), 0);
        for (position, step) in steps.iter().enumerate() {
            let mut own =
                Vec::from_iter(step.reads.iter().map(|id| id.0).filter(|&id| written[id]));
            own.sort_unstable();
            own.dedup();
            own.iter().for_each(|&id| readers[id].push(position));
            operands.push(own);
            step.writes.iter().for_each(|id| written[id.0] = true);
            let before = &steps[position.saturating_sub(1)];
            changes += usize::from(before.origin.placement.phase != step.origin.placement.phase);
            phase.push(changes);
        }
        let room = Vec::from_iter(buffers.iter().map(|buffer| room(buffer, &Place::Arena) as i128));
        let [made, kept] = [0, 1].map(|least_readers| {
            let size =
                |id: &BufferId| if readers[id.0].len() < least_readers { 0 } else { room[id.0] };
            steps.iter().map(|step| step.writes.iter().map(size).sum()).collect()
        });
        Self { buffers, steps, room, operands, readers, made, kept, phase }
    }

    fn results(&self, step: usize) -> impl Iterator<Item = usize> {
        self.steps[step].writes.iter().map(|id| id.0)
    }

    fn reads(&self, step: usize, buffer: usize) -> bool {
        self.operands[step].binary_search(&buffer).is_ok()
    }

    fn peak(&self, order: &[usize]) -> usize {
        let steps: Vec<_> = order.iter().map(|&step| &self.steps[step]).collect();
        let mut buffers = self.buffers.to_vec();
        move_into_outputs(&mut buffers, &steps);
        Liveness::new(&buffers, &steps, &Place::Arena).peak()
    }

    /// Runs, again and again, the step that `tie_breaker` picks among those that are ready.
    fn kahn(&self, tie_breaker: KahnTieBreaker) -> Vec<usize> {
        let count = self.steps.len();
        let mut waits: Vec<_> = self.operands.iter().map(Vec::len).collect();
        let mut unread: Vec<_> = self.readers.iter().map(Vec::len).collect();
        // What each step would add to the live bytes, if it ran now.
        let freed = |id: &usize| if unread[*id] == 1 { self.room[*id] } else { 0 };
        let growth =
            |step: usize| self.kept[step] - self.operands[step].iter().map(freed).sum::<i128>();
        let mut growth: Vec<_> = (0..count).map(growth).collect();
        let (mut random, mut arrivals) = (fastrand::Rng::with_seed(0), 0..);
        let mut entry = |step: usize, growth: &[i128]| {
            let rank = match tie_breaker {
                KahnTieBreaker::Fifo => arrivals.next().unwrap_or(0),
                KahnTieBreaker::Random => random.u64(..).into(),
                _ => growth[step],
            };
            Reverse((self.phase[step], rank, step))
        };
        let mut ready: BinaryHeap<_> =
            (0..count).filter(|&step| waits[step] == 0).map(|step| entry(step, &growth)).collect();
        let (mut order, mut done) = (Vec::with_capacity(count), vec![false; count]);
        while let Some(Reverse((.., step))) = ready.pop() {
            if std::mem::replace(&mut done[step], true) {
                continue;
            }
            order.push(step);
            for &id in &self.operands[step] {
                unread[id] -= 1;
                if unread[id] == 1
                    && let Some(&last) = self.readers[id].iter().find(|&&reader| !done[reader])
                {
                    growth[last] -= self.room[id];
                    if waits[last] == 0 && tie_breaker == KahnTieBreaker::Greedy {
                        ready.push(entry(last, &growth));
                    }
                }
            }
            for &reader in self.results(step).flat_map(|id| &self.readers[id]) {
                waits[reader] -= 1;
                if waits[reader] == 0 {
                    ready.push(entry(reader, &growth));
                }
            }
        }
        order
    }
}

/// An order, with its live bytes kept up to date as neighbours are exchanged.
struct Slider<'a> {
    graph: &'a Dependencies<'a>,
    order: Vec<usize>,
    /// For each buffer, the step that reads it last.
    last_reader: Vec<usize>,
    /// For each position, the bytes that are live before it.
    before: Vec<i128>,
}

impl<'a> Slider<'a> {
    fn new(graph: &'a Dependencies<'a>, order: Vec<usize>) -> Self {
        let mut last_reader = vec![usize::MAX; graph.buffers.len()];
        for &step in &order {
            graph.operands[step].iter().for_each(|&id| last_reader[id] = step);
        }
        let mut slider = Self { graph, before: vec![0; order.len() + 1], order, last_reader };
        (0..slider.order.len()).for_each(|position| slider.update_after(position));
        slider
    }

    fn update_after(&mut self, position: usize) {
        let (graph, step) = (self.graph, self.order[position]);
        let dying = graph.operands[step].iter().filter(|&&id| self.last_reader[id] == step);
        let freed: i128 = dying.map(|&id| graph.room[id]).sum();
        self.before[position + 1] = self.before[position] + graph.kept[step] - freed;
    }

    /// The bytes that are live while the step at `position` runs.
    fn during(&self, position: usize) -> i128 {
        let (graph, step) = (self.graph, self.order[position]);
        let is_last = |id: BufferId| self.last_reader[id.0] == step;
        let in_place = overwritten(graph.buffers, &graph.steps[step], is_last).is_some();
        self.before[position] + if in_place { 0 } else { graph.made[step] }
    }

    /// Whether the step at `position` can change places with the next.
    fn is_loose(&self, position: usize) -> bool {
        let (graph, pair) = (self.graph, self.order.get(position..).and_then(<[_]>::first_chunk));
        pair.is_some_and(|&[first, second]| {
            graph.phase[first] == graph.phase[second]
                && !graph.results(first).any(|id| graph.reads(second, id))
        })
    }

    fn exchange(&mut self, position: usize) {
        let (first, second) = (self.order[position], self.order[position + 1]);
        for &id in &self.graph.operands[second] {
            if self.last_reader[id] == second && self.graph.reads(first, id) {
                self.last_reader[id] = first;
            }
        }
        self.order.swap(position, position + 1);
        self.update_after(position);
    }

    /// Slides the step at `from` to where the stretch that it passes has the lowest peak, or at the
    /// same peak the least sum of live bytes. Says whether it moved.
    fn slide(&mut self, from: usize, later: bool, limits: &mut Limits) -> bool {
        // The pair that the step's exchange of this number concerns.
        let pair =
            |number: usize| if later { from + number } else { from.wrapping_sub(number + 1) };
        if !self.is_loose(pair(0)) {
            return false;
        }
        let own = self.during(from);
        // The peak and the sum of the stretch as it was, and of the steps that have been passed.
        let (mut old, mut passed) = ((own, own), (0, 0));
        let with = |(peak, sum): (i128, i128), bytes: i128| (peak.max(bytes), sum + bytes);
        let (mut made, mut best) = (0, ((0, 0), 0));
        while made < REACH && limits.exchanges > 0 && self.is_loose(pair(made)) {
            let first = pair(made);
            let (left, reached) = if later { (first, first + 1) } else { (first + 1, first) };
            old = with(old, self.during(reached));
            self.exchange(first);
            passed = with(passed, self.during(left));
            let new = with(passed, self.during(reached));
            (made, limits.exchanges) = (made + 1, limits.exchanges - 1);
            best = best.min(((new.0 - old.0, new.1 - old.1), made));
        }
        (best.1..made).rev().for_each(|number| self.exchange(pair(number)));
        best.1 > 0
    }

    fn improve(mut self, limits: &mut Limits) -> Vec<usize> {
        let count = self.order.len();
        let peak = |slider: &Self| (0..count).map(|position| slider.during(position)).max();
        let mut before = peak(&self);
        for _ in 0..PASSES {
            // In these directions, a step that has moved makes way for the next that depends on it.
            let later = (0..count).rev().map(|position| (position, true));
            for (position, later) in later.chain((0..count).map(|position| (position, false))) {
                if limits.moves > 0 && self.slide(position, later, limits) {
                    limits.moves -= 1;
                }
            }
            let after = peak(&self);
            if std::mem::replace(&mut before, after) == after {
                break;
            }
        }
        self.order
    }
}
