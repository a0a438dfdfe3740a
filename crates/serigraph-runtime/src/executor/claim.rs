//! What a plan takes of the host's budget, and what several take together.

use std::collections::HashMap;
use std::sync::Arc;

use serigraph_compiler::{Needs, Schedule};
use serigraph_graph::SharedBytes;

/// Plans come and go in a long session, and each claim takes a little memory itself.
const MOST_CLAIMS: usize = 256;

/// What one plan takes of the host's memory.
pub struct Claim {
    /// What its session holds for as long as it keeps the plan.
    pub standing: u64,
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

/// The most that earlier runs may have left in memory.
#[derive(Default)]
pub(super) struct Held {
    /// The plans that have run.
    claims: Vec<Arc<Claim>>,
    /// The most lanes that have been at work at once.
    lanes: usize,
    pub(super) bytes: u64,
}

impl Held {
    fn bytes(claims: &[&Claim], lanes: usize) -> u64 {
        let weights = claims.iter().flat_map(|claim| &claim.weights);
        let weights: HashMap<_, _> = weights.map(|(bytes, size)| (bytes.as_ptr(), *size)).collect();
        let most = |part: fn(&Claim) -> u64| claims.iter().map(|c| part(c)).max().unwrap_or(0);
        // Any lane may have served any plan, and had all its threads.
        let threads = most(|claim| claim.needs.thread).saturating_mul(most(|c| c.threads as u64));
        let each = [most(|claim| claim.needs.lane), most(|claim| claim.needs.line), threads];
        let lanes = each.into_iter().fold(0, u64::saturating_add).saturating_mul(lanes as u64);
        let once = claims.iter().map(|claim| claim.needs.once);
        weights.into_values().chain(once).fold(lanes, u64::saturating_add)
    }

    /// Takes in `claim`, if `lanes` lanes at work then fit within `room`. A plan fits by itself, so
    /// one that `is_alone` needs only that nothing else be held.
    pub(super) fn admit(
        &mut self,
        claim: &Arc<Claim>,
        lanes: usize,
        room: u64,
        is_alone: bool,
    ) -> bool {
        let is_known = self.claims.iter().any(|known| Arc::ptr_eq(known, claim));
        let lanes = lanes.max(self.lanes);
        let bytes = match is_known && lanes == self.lanes {
            true => self.bytes,
            false => {
                let all = self.claims.iter().chain((!is_known).then_some(claim));
                Self::bytes(&Vec::from_iter(all.map(|claim| &**claim)), lanes)
            }
        };
        let is_only =
            is_alone && self.claims.len() == usize::from(is_known) && lanes == claim.lanes;
        let fits = is_only || bytes <= room && (is_known || self.claims.len() < MOST_CLAIMS);
        if fits {
            self.claims.extend((!is_known).then(|| claim.clone()));
            (self.lanes, self.bytes) = (lanes, bytes);
        }
        fits
    }

    /// Gives back the pages of the weights.
    pub(super) fn release(&mut self) {
        let claims = std::mem::take(self).claims;
        claims.iter().flat_map(|claim| &claim.weights).for_each(|(bytes, _)| bytes.release());
    }
}
