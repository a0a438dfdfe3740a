//! Which pieces of which variables share each run of an update's program, and each collective.

use std::collections::{BTreeMap, HashMap};
use std::mem;

use serigraph_core::DType;
use serigraph_options::{MergeVarUpdateType, ReplicaGrouping, SessionOptions};
use serigraph_runtime::plan::Exchange;
use serigraph_train::{BLOCK, MESSAGE, Optimizer, Rule, Variable, work_type};

/// Consecutive elements of a replica's share of a variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Piece {
    pub(super) variable: usize,
    pub(super) start: usize,
    pub(super) len: usize,
}

pub(super) fn total_len(pieces: &[Piece]) -> usize {
    pieces.iter().map(|piece| piece.len).sum()
}

/// One collective. Its pieces lie end to end, once for each member that they are to or from.
#[derive(Debug)]
pub(super) struct Message {
    pub(super) group: ReplicaGrouping,
    pub(super) dtype: DType,
    pub(super) pieces: Vec<Piece>,
}

impl Message {
    /// The size of one member's pieces.
    pub(super) fn bytes(&self) -> usize {
        total_len(&self.pieces) * self.dtype.size()
    }
}

/// What one update costs a replica.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Traffic {
    /// The runs of the optimizer's programs.
    pub(crate) updates: usize,
    pub(crate) collectives: usize,
    /// What it hands to the collectives.
    pub(crate) bytes: u64,
}

/// The same on every replica, and whatever is off chip. A variable's pieces come in their order.
#[derive(Debug)]
pub(super) struct Agenda {
    pub(super) scatters: Vec<Message>,
    pub(super) reductions: Vec<Message>,
    pub(super) runs: Vec<Vec<Piece>>,
    pub(super) gathers: Vec<Message>,
    /// Whether some norms are sums over the replicas.
    pub(super) shares_norms: bool,
}

/// The replicas that divide a variable's update among them, if there are several.
pub(super) fn sharers(variable: &Variable) -> Option<ReplicaGrouping> {
    variable.state.shared_by.filter(|group| group.size > 1)
}

/// The elements of a variable that each replica updates, with any padding.
pub(super) fn share(variable: &Variable) -> usize {
    variable.state.share(variable.info.elements())
}

/// Puts variables of these lengths into batches of up to `most` elements. What is shorter than
/// `shared` goes with others into a batch of up to that size, which may be filled by a cut.
fn batches(
    lengths: impl IntoIterator<Item = (usize, usize)>,
    most: usize,
    shared: usize,
    cuts: bool,
) -> Vec<Vec<Piece>> {
    let (mut batches, mut open, mut used) = (Vec::new(), Vec::new(), 0);
    for (variable, total) in lengths {
        let mut start = 0;
        while start < total {
            let rest = total - start;
            let is_full = if cuts { used == shared } else { rest < shared && used + rest > shared };
            if is_full && !open.is_empty() {
                batches.push(mem::take(&mut open));
                used = 0;
            }
            let joins = rest < shared || cuts && used > 0;
            let len = rest.min(if joins { shared - used } else { most });
            let piece = Piece { variable, start, len };
            if joins {
                open.push(piece);
                used += len;
            } else {
                batches.push(vec![piece]);
            }
            start += len;
        }
    }
    batches.extend((!open.is_empty()).then_some(open));
    batches
}

/// The messages for each variable that `route` gives a group and a type.
fn messages(
    variables: &[Variable],
    merges: bool,
    for_each_member: bool,
    route: impl Fn(&Variable) -> Option<(ReplicaGrouping, DType)>,
) -> Vec<Message> {
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    for (index, variable) in variables.iter().enumerate() {
        if let Some((group, dtype)) = route(variable).filter(|(group, _)| group.size > 1) {
            let kind = kinds.entry((group.stride, group.size, dtype)).or_default();
            kind.push((index, share(variable)));
        }
    }
    let messages = kinds.into_iter().flat_map(|((stride, size, dtype), lengths)| {
        let most = if for_each_member { MESSAGE.div_ceil(size) } else { MESSAGE };
        let batches = batches(lengths, most, if merges { most } else { 0 }, true);
        let group = ReplicaGrouping::new(stride, size);
        batches.into_iter().map(move |pieces| Message { group, dtype, pieces })
    });
    messages.collect()
}

impl Agenda {
    pub(super) fn new(variables: &[Variable], options: &SessionOptions, replicas: usize) -> Self {
        let (work, merging) = (work_type(variables), options.replicated_collectives_settings());
        let threshold = options.merge_var_update_mem_threshold() / work.size() as u64;
        let threshold = threshold.min(BLOCK as u64) as usize;
        let (shared, cuts) = match options.merge_var_update() {
            MergeVarUpdateType::All => (BLOCK, true),
            MergeVarUpdateType::AutoTight => (threshold, true),
            MergeVarUpdateType::AutoLoose => (threshold, false),
            _ => (0, false),
        };
        let scattered = |variable: &Variable| {
            Some((sharers(variable).filter(|_| variable.accumulator.shared_by.is_none())?, work))
        };
        let reduced = |variable: &Variable| {
            let everyone = ReplicaGrouping::all(replicas);
            Some((sharers(variable).map_or(everyone, |group| group.across(replicas)), work))
        };
        let gathered = |variable: &Variable| Some((sharers(variable)?, variable.info.dtype()));
        Self {
            scatters: messages(
                variables,
                merging.merge_reduce_scatter_collectives(),
                true,
                scattered,
            ),
            reductions: messages(variables, merging.merge_all_reduce_collectives(), false, reduced),
            runs: batches(variables.iter().map(share).enumerate(), BLOCK, shared, cuts),
            gathers: messages(variables, merging.merge_all_gather_collectives(), true, gathered),
            shares_norms: variables.iter().any(|variable| sharers(variable).is_some()),
        }
    }
}

impl super::State {
    /// What a replica sends in a step of `rounds` micro-batches, for each way of grouping.
    pub(crate) fn exchanges(
        variables: &[Variable],
        options: &SessionOptions,
        replicas: usize,
        rounds: usize,
    ) -> Vec<Exchange> {
        let (agenda, work) = (Agenda::new(variables, options, replicas), work_type(variables));
        let parts = agenda.scatters.iter().chain(&agenda.gathers).map(|it| (it.group, it.bytes()));
        // An all-reduce scatters a share to each member, and gathers it again.
        let sums =
            agenda.reductions.iter().map(|it| (it.group, 2 * it.bytes().div_ceil(it.group.size)));
        // Each micro-batch's gradient for a shared accumulator is scattered as it comes.
        let early = variables.iter().filter_map(|own| {
            Some((own.accumulator.shared_by?, (share(own) * work.size()).saturating_mul(rounds)))
        });
        let mut totals = HashMap::<_, u64>::new();
        for (group, bytes) in parts.chain(sums).chain(early) {
            let total = totals.entry(group).or_default();
            *total = total.saturating_add(bytes as u64);
        }
        totals.into_iter().collect()
    }

    /// What an [`update`](Self::update) would cost.
    pub(crate) fn traffic(
        variables: &[Variable],
        optimizer: &Optimizer,
        options: &SessionOptions,
        replicas: usize,
    ) -> Traffic {
        let agenda = Agenda::new(variables, options, replicas);
        let passes = 1 + usize::from(Rule::new(optimizer, options).descends_apart());
        let norms = if agenda.shares_norms { passes } else { 0 };
        let sizes = (agenda.scatters.iter().map(|message| message.bytes() * message.group.size))
            .chain(agenda.reductions.iter().chain(&agenda.gathers).map(Message::bytes))
            .chain(std::iter::repeat_n(variables.len() * size_of::<super::sweep::Sums>(), norms));
        Traffic {
            updates: passes * agenda.runs.len(),
            collectives: sizes.clone().count(),
            bytes: sizes.map(|bytes| bytes as u64).sum(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_are_filled_only_by_cutting() {
        let lengths = |shared, cuts| {
            let batches = batches([3, 0, 4, 2, 23, 1].into_iter().enumerate(), 10, shared, cuts);
            Vec::from_iter(batches.iter().map(|batch| Vec::from_iter(batch.iter().map(|p| p.len))))
        };
        assert_eq!(lengths(0, true), [[3], [4], [2], [10], [10], [3], [1]]);
        assert_eq!(lengths(6, false), [&[3][..], &[10], &[10], &[4, 2], &[3, 1]]);
        assert_eq!(lengths(6, true), [&[3, 3][..], &[1, 2, 3], &[10], &[10], &[1]]);
        assert_eq!(lengths(10, true), [&[3, 4, 2, 1][..], &[10], &[10], &[2, 1]]);
    }
}
