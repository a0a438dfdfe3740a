//! Gives each buffer an offset, reusing the space of those that are no longer read.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serigraph_device::{Lowered, Place, Program};

use super::liveness::{Block, Liveness, move_into_outputs};
use crate::error::CompileError;

/// No allocation is larger.
const END: usize = isize::MAX as usize;

/// The search stops once it wastes less than one byte in this many.
const CLOSE_ENOUGH: usize = 128;

/// The most orders in which the blocks are placed.
const ROUNDS: usize = 24;

/// The pairs of blocks that a search may look at: this many for each block, or for 4096 blocks.
const PAIRS_PER_BLOCK: usize = 64;

/// Puts each result over an operand where its step allows that, and the rest in as small an arena
/// as a bounded search finds.
pub fn lay_out(mut lowered: Lowered) -> Result<Program, CompileError> {
    let steps = Vec::from_iter(&lowered.steps);
    move_into_outputs(&mut lowered.buffers, &steps);
    let mut offsets = vec![0; lowered.buffers.len()];
    for place in [Place::Arena, Place::Spilled] {
        let liveness = Liveness::new(&lowered.buffers, &steps, &place);
        let starts = pack(&liveness.blocks, liveness.peak()).ok_or(CompileError::ArenaOverflow)?;
        for (offset, block) in offsets.iter_mut().zip(liveness.block_of) {
            *offset = block.map_or(*offset, |block| starts[block]);
        }
    }
    Ok(Program::new(lowered, offsets))
}

/// Where each block starts. No layout is smaller than `peak`.
///
/// Large blocks go first, and small ones fill the gaps. Those that still end above the peak go
/// earlier in the next round. Where so many are live at once that this would take quadratic time,
/// they stay where the order of the steps puts them.
fn pack(blocks: &[Block], peak: usize) -> Option<Vec<usize>> {
    let end = |starts: &[usize], block: usize| starts[block].saturating_add(blocks[block].bytes);
    let top = |starts: &[usize]| (0..blocks.len()).map(|block| end(starts, block)).max();
    let good = peak.saturating_add(peak / CLOSE_ENOUGH);
    let mut best = in_step_order(blocks)?;
    let allowed = blocks.len().max(4096) * PAIRS_PER_BLOCK;
    let Some(rivals) = (top(&best) > Some(good)).then(|| rivals(blocks, allowed)).flatten() else {
        return Some(best);
    };
    let pairs: usize = rivals.iter().map(Vec::len).sum();
    let (mut order, mut random) = (Vec::from_iter(0..blocks.len()), fastrand::Rng::with_seed(0));
    order.sort_by_key(|&block| Reverse(blocks[block].bytes));
    for _ in 0..(2 * allowed / pairs.max(1)).min(ROUNDS) {
        let starts = lowest_first(blocks, &rivals, &order);
        let rank = |(&block, position): (&usize, u64)| match end(&starts, block) > good {
            true => (random.u64(..=position), false, block),
            false => (position, true, block),
        };
        let mut ranks: Vec<_> = order.iter().zip(0..).map(rank).collect();
        ranks.sort_unstable();
        order = ranks.into_iter().map(|(.., block)| block).collect();
        best = std::cmp::min_by_key(best, starts, |starts| top(starts));
        if top(&best) <= Some(good) {
            break;
        }
    }
    Some(best)
}

/// For each block, those that are in use at the same time, unless there are over `allowed` pairs.
fn rivals(blocks: &[Block], mut allowed: usize) -> Option<Vec<Vec<usize>>> {
    let (mut rivals, mut live) =
        (Vec::<Vec<usize>>::with_capacity(blocks.len()), Vec::<usize>::new());
    for (number, block) in blocks.iter().enumerate() {
        live.retain(|&other| blocks[other].last >= block.first);
        allowed = allowed.checked_sub(live.len())?;
        live.iter().for_each(|&other| rivals[other].push(number));
        rivals.push(live.clone());
        live.push(number);
    }
    Some(rivals)
}

/// Places the blocks in `order`, each as low as its rivals let it lie.
fn lowest_first(blocks: &[Block], rivals: &[Vec<usize>], order: &[usize]) -> Vec<usize> {
    const UNPLACED: usize = usize::MAX;
    let (mut starts, mut taken) = (vec![UNPLACED; blocks.len()], Vec::new());
    for &block in order {
        let placed = rivals[block].iter().filter(|&&rival| starts[rival] != UNPLACED);
        taken.extend(placed.map(|&rival| (starts[rival], blocks[rival].bytes)));
        taken.sort_unstable();
        let mut start = 0usize;
        for (other, bytes) in taken.drain(..) {
            if other.saturating_sub(start) >= blocks[block].bytes {
                break;
            }
            start = start.max(other.saturating_add(bytes));
        }
        starts[block] = start;
    }
    starts
}

/// Places each block when its first step comes, in the smallest gap that holds it.
fn in_step_order(blocks: &[Block]) -> Option<Vec<usize>> {
    let mut dying = Vec::from_iter(0..blocks.len());
    dying.sort_by_key(|&block| blocks[block].last);
    let (mut dying, mut gaps) = (dying.into_iter().peekable(), Gaps::default());
    gaps.free(0, END);
    let mut starts = Vec::with_capacity(blocks.len());
    for block in blocks {
        while let Some(dead) = dying.next_if(|&dead| blocks[dead].last < block.first) {
            gaps.free(starts[dead], blocks[dead].bytes);
        }
        starts.push(gaps.take(block.bytes)?);
    }
    Some(starts)
}

/// The free ranges. No two of them touch.
#[derive(Default)]
struct Gaps {
    size_at: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
}

impl Gaps {
    fn take(&mut self, bytes: usize) -> Option<usize> {
        let &(size, start) = self.by_size.range((bytes, 0)..).next()?;
        self.remove(start);
        if size > bytes {
            self.insert(start + bytes, size - bytes);
        }
        Some(start)
    }

    fn free(&mut self, start: usize, bytes: usize) {
        let end = start + bytes + self.remove(start + bytes);
        let before =
            self.size_at.range(..start).next_back().filter(|&(at, size)| at + size == start);
        let start = before.map_or(start, |(&at, _)| at);
        self.remove(start);
        self.insert(start, end - start);
    }

    fn insert(&mut self, start: usize, size: usize) {
        self.size_at.insert(start, size);
        self.by_size.insert((size, start));
    }

    /// The size of the gap at `start`, or zero if there was none.
    fn remove(&mut self, start: usize) -> usize {
        let size = self.size_at.remove(&start);
        size.inspect(|&size| _ = self.by_size.remove(&(size, start))).unwrap_or(0)
    }
}
