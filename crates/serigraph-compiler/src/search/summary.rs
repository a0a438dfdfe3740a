//! What a search remembers of its drafts, since a budget counts only one, and what it expects of
//! the sizes between them.

use serigraph_device::Footprint;

use super::draft::Draft;
use super::workload::{Load, Method};
use crate::compiler::Compiler;
use crate::error::{CompileError, Shortfall};
use crate::memory::{Account, Loading, Needs, Usage, Workforce};

/// The numbers of one of a draft's memories.
#[derive(Clone)]
struct MemorySummary {
    account: Account,
    roomy: Usage,
    load: Load,
    /// What it needs once its weights are loaded just as they are read.
    floor: Needs,
    /// What it holds of weights that are loaded ahead.
    slots: u64,
}

#[derive(Clone)]
pub(super) struct Summary {
    pub(super) method: Method,
    memories: Vec<MemorySummary>,
    /// The least memory that it can do with.
    pub(super) least: Shortfall,
}

impl Summary {
    /// `fewest` is the draft's smallest workforce.
    pub(super) fn of<B>(
        draft: &Draft<B>,
        fewest: Workforce,
        compiler: &Compiler<'_>,
    ) -> Result<Self, CompileError> {
        let (mut memories, mut least) = (Vec::new(), Vec::new());
        for memory in &draft.memories {
            let (residency, roomy) = (&memory.residency, memory.roomy);
            let (account, cramped) = (residency.account.clone(), residency.cramped(compiler)?);
            let all = [&roomy].into_iter().chain(&cramped);
            least.extend(
                all.map(|&own| account.footprint(own, fewest)).min_by_key(Footprint::total),
            );
            let (floor, slots) = match residency.loadings[0] {
                Loading::Ahead => (Needs::default(), 2 * residency.window(usize::MAX) as u64),
                _ => (cramped[0].needs, 0),
            };
            memories.push(MemorySummary { account, roomy, load: memory.load(roomy), floor, slots });
        }
        let fullest = least.into_iter().enumerate().max_by_key(|(_, least)| least.total());
        let (device, footprint) = fullest.unwrap_or_default();
        let device = (!compiler.shares_memory()).then_some(device);
        let least = Shortfall::new(device, footprint, draft.method.micro_batch, compiler.limit());
        Ok(Self { method: draft.method, memories, least })
    }

    /// The loads of micro-batches of `size` rows, if they should fit. This draft is of the smallest
    /// size, and `large` of another or the same.
    ///
    /// The estimate errs low, since a weight is seldom loaded just where the activations are largest.
    pub(super) fn expect(
        &self,
        large: &Self,
        size: usize,
        workforce: Workforce,
        limit: u64,
    ) -> Option<Vec<Load>> {
        let [small, big] = [self, large].map(|it| it.method.micro_batch);
        let beyond = size.saturating_sub(small) as f64;
        let load = |(own, grown): (&MemorySummary, &MemorySummary)| {
            let (needs, mut usage) = (own.roomy.needs, own.roomy);
            let growth = match big.saturating_sub(small) {
                0 => Needs { line: 0, thread: 0, ..needs }
                    .with(needs, |all, _| (all as f64 / small.max(1) as f64 * beyond) as u64),
                more => needs.with(grown.roomy.needs, |a, b| {
                    (b.saturating_sub(a) as f64 / more as f64 * beyond) as u64
                }),
            };
            usage.needs = needs.with(growth, u64::saturating_add).or(own.floor);
            let excess = own.account.footprint(usage, workforce).total().saturating_sub(limit);
            let (mut traffic, fits) = own.account.traffic(excess);
            if traffic.each_micro_batch > 0.0 {
                traffic = own.account.traffic(excess.saturating_add(own.slots)).0;
            }
            traffic.each_micro_batch += own.load.traffic.each_micro_batch;
            fits.then_some(Load { traffic, ..own.load })
        };
        // A device that has work for one size has it for all.
        self.memories.iter().zip(&large.memories).map(load).collect()
    }
}
