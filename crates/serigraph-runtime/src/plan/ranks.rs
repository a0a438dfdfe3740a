//! What each rank computes and sends, as plans show it.

use std::ops::Range;

use serde_json::{Value, json};
use serigraph_compiler::{RunSchedule, rank_rows};
use serigraph_options::{ByteSize, ReplicaGrouping};

use crate::config::Config;
use crate::flow::Flow;
use crate::words::counted;

/// One process's part in a run, or in a step of training.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RankPlan {
    /// Its replicas, among those of all ranks.
    pub replicas: Range<usize>,
    /// Its rows of each batch.
    pub rows: usize,
    /// The bytes of tensors that it sends to other ranks.
    pub sent_bytes: u64,
}

/// Each rank but the first sends its rows of the outputs. One process alone gives no list.
pub(super) fn of_inference(schedule: &RunSchedule, config: &Config) -> Vec<RankPlan> {
    let (batch, ranks, local) =
        (&schedule.batch, config.engine.rank().1, config.options.local_replicas());
    let returned = |name: &_| {
        let own = batch.outputs.info(serigraph_core::TensorId::as_str(name))?.whole().bytes();
        let count = Flow(&config.options).returns(name) as u64;
        Some(count.saturating_mul((own / batch.rows.axis_len()) as u64))
    };
    let outputs = schedule.routes[0].split.outputs.iter();
    let row_bytes = outputs.filter_map(returned).fold(0, u64::saturating_add);
    let plan = |rank| {
        let rows = rank_rows(batch.all_rows, rank, ranks).len();
        let sent_bytes = if rank == 0 { 0 } else { row_bytes.saturating_mul(rows as u64) };
        RankPlan { replicas: rank * local..(rank + 1) * local, rows, sent_bytes }
    };
    (0..ranks).filter(|_| ranks > 1).map(plan).collect()
}

/// The bytes that each replica sends to each other member of its group.
pub type Exchange = (ReplicaGrouping, u64);

/// `shares` has the micro-batches of every replica, of which each rank has `local`.
pub fn of_training(
    shares: &[Vec<Range<usize>>],
    local: usize,
    exchanges: &[Exchange],
) -> Vec<RankPlan> {
    let plan = |(rank, own): (usize, &[Vec<Range<usize>>])| {
        let replicas = rank * local..(rank + 1) * local;
        let sent = |&(group, bytes): &Exchange| {
            let elsewhere = replicas.clone().map(|replica| {
                let first = group.member(replica, 0);
                let before =
                    |end: usize| end.saturating_sub(first).div_ceil(group.stride).min(group.size);
                (group.size - (before(replicas.end) - before(replicas.start))) as u64
            });
            bytes.saturating_mul(elsewhere.sum())
        };
        let sent_bytes = exchanges.iter().map(sent).fold(0, u64::saturating_add);
        RankPlan { rows: own.iter().flatten().map(Range::len).sum(), sent_bytes, replicas }
    };
    shares.chunks(local).enumerate().filter(|_| shares.len() > local).map(plan).collect()
}

/// A line for each run of ranks that do alike.
pub fn ranks_in_words(ranks: &[RankPlan]) -> Vec<String> {
    let mut next = 0;
    let line = |alike: &[RankPlan]| {
        let (first, one) = (next, &alike[0]);
        next += alike.len();
        let who = match alike.len() {
            1 => format!("rank {first}"),
            _ => format!("each of ranks {first} to {}", next - 1),
        };
        let replicas = counted(one.replicas.len(), "replica", "replicas");
        let (rows, sent) = (counted(one.rows, "row", "rows"), ByteSize::new(one.sent_bytes));
        format!("{who} has {replicas} and {rows}, and sends {sent} per step")
    };
    ranks.chunk_by(|a, b| (a.rows, a.sent_bytes) == (b.rows, b.sent_bytes)).map(line).collect()
}

pub fn ranks_to_json(ranks: &[RankPlan]) -> Value {
    Value::from_iter(ranks.iter().map(|rank| {
        json!({
            "first_replica": rank.replicas.start,
            "replicas": rank.replicas.len(),
            "rows": rank.rows,
            "sent_bytes": rank.sent_bytes,
        })
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_leaves_a_rank_counts() {
        let sent = |local, stride, size| {
            let ranks = of_training(
                &vec![Vec::new(); 6],
                local,
                &[(ReplicaGrouping::new(stride, size), 10)],
            );
            Vec::from_iter(ranks.iter().map(|rank| rank.sent_bytes))
        };
        assert_eq!(sent(2, 1, 6), [80; 3]);
        assert_eq!(sent(2, 1, 2), [0; 3]);
        assert_eq!(sent(2, 1, 3), [20, 40, 20]);
        assert_eq!(sent(3, 2, 3), [40; 2]);
        assert_eq!(sent(6, 1, 6), [0; 0]);
    }
}
