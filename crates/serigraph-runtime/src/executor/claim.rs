//! What a plan takes of the host's budget, and what several take together.

use std::sync::{Arc, Weak};

use foldhash::HashMap;
use serigraph_compiler::{Needs, Schedule};
use serigraph_graph::SharedBytes;

/// Weights come and go in a long session, and each keeps its file open.
const MOST_WEIGHTS: usize = 1 << 16;

/// What one plan takes of the host's memory.
pub struct Claim {
    /// What its session holds for as long as it keeps the plan.
    pub standing: u64,
    /// The part of that which is for its other plans.
    pub spare: u64,
    /// The resident weights that can be let go between runs, and the most memory that each takes.
    pub weights: Vec<(SharedBytes, u64)>,
    pub lanes: usize,
    pub threads: usize,
    pub needs: Needs,
    /// The most that its session holds while it runs alone.
    pub peak: u64,
    /// What making it took, beside what it keeps.
    pub compiling: u64,
    /// The nodes of the graph that it was made of.
    pub nodes: usize,
}

impl Claim {
    /// Of a `schedule` whose weights stay, and which was planned beside `others` bytes of other
    /// sessions. It is `None` for devices with memories of their own.
    pub fn new<B>(schedule: &Schedule<B>, others: u64, nodes: usize) -> Option<Self> {
        let (host, footprint) = (schedule.host?, schedule.footprints[0]);
        Some(Self {
            standing: footprint.reserved.saturating_add(footprint.weights).saturating_sub(others),
            spare: 0,
            weights: Vec::new(),
            lanes: schedule.workforce.lanes,
            threads: schedule.workforce.threads,
            needs: host.needs,
            peak: footprint.total().saturating_sub(others),
            compiling: host.compiling,
            nodes,
        })
    }
}

/// The most that any lane may hold, since it may have served any plan, and had all its threads.
#[derive(Clone, Copy, Default)]
struct LaneNeeds {
    lane: u64,
    line: u64,
    thread: u64,
    threads: u64,
}

impl LaneNeeds {
    fn or(self, claim: &Claim) -> Self {
        Self {
            lane: self.lane.max(claim.needs.lane),
            line: self.line.max(claim.needs.line),
            thread: self.thread.max(claim.needs.thread),
            threads: self.threads.max(claim.threads as u64),
        }
    }

    fn bytes(self, lanes: usize) -> u64 {
        let each = [self.lane, self.line, self.thread.saturating_mul(self.threads)];
        each.into_iter().fold(0, u64::saturating_add).saturating_mul(lanes as u64)
    }
}

/// The most that earlier runs may have left in memory.
#[derive(Default)]
pub(super) struct Held {
    /// Those of the plans that have run which are still remembered, and what each holds once.
    claims: Vec<(Weak<Claim>, u64)>,
    /// How many have run.
    count: usize,
    /// Their weights, by address, and what all of those take.
    weights: HashMap<usize, SharedBytes>,
    weight_bytes: u64,
    each: LaneNeeds,
    /// The most lanes that have been at work at once.
    lanes: usize,
    /// The heap that compilations have freed, and the allocator may have kept.
    pub(super) freed: u64,
    /// All of that.
    pub(super) bytes: u64,
}

impl Held {
    /// Takes in `claim`, if `lanes` lanes at work then fit within `room`. A plan fits by itself, so
    /// one that `is_alone` needs only that nothing else be held.
    pub(super) fn admit(
        &mut self,
        claim: &Arc<Claim>,
        lanes: usize,
        room: u64,
        is_alone: bool,
    ) -> bool {
        let is_known = self.claims.iter().rev().any(|known| known.0.as_ptr() == Arc::as_ptr(claim));
        let lanes = lanes.max(self.lanes);
        let is_only = is_alone
            && self.freed == 0
            && self.count == usize::from(is_known)
            && lanes == claim.lanes;
        if is_known && lanes == self.lanes {
            return is_only || self.bytes <= room;
        }
        self.claims.retain(|known| known.0.strong_count() > 0);
        let new = claim
            .weights
            .iter()
            .filter(|(bytes, _)| !self.weights.contains_key(&bytes.as_ptr().addr()));
        let (new, each) = (Vec::from_iter(new), self.each.or(claim));
        let weight_bytes =
            new.iter().fold(self.weight_bytes, |sum, (_, size)| sum.saturating_add(*size));
        let once =
            self.claims.iter().map(|known| known.1).chain((!is_known).then_some(claim.needs.once));
        let bytes =
            once.chain([weight_bytes, self.freed]).fold(each.bytes(lanes), u64::saturating_add);
        let fits =
            is_only || bytes <= room && (new.is_empty() || self.weights.len() < MOST_WEIGHTS);
        if fits {
            self.weights
                .extend(new.into_iter().map(|(bytes, _)| (bytes.as_ptr().addr(), bytes.clone())));
            self.claims.extend((!is_known).then(|| (Arc::downgrade(claim), claim.needs.once)));
            self.count += usize::from(!is_known);
            (self.weight_bytes, self.each, self.lanes, self.bytes) =
                (weight_bytes, each, lanes, bytes);
        }
        fits
    }

    pub(super) fn set_freed(&mut self, freed: u64) {
        (self.bytes, self.freed) = ((self.bytes - self.freed).saturating_add(freed), freed);
    }

    /// Gives back the pages of the weights and of the free heap.
    pub(super) fn release(&mut self) {
        if self.freed > 0 {
            crate::host::trim_heap();
        }
        std::mem::take(self).weights.values().for_each(SharedBytes::release);
    }
}
