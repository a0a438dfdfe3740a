//! Deals a batch's rows to the replicas, as micro-batches.

use std::ops::Range;

use crate::config::Config;

/// A batch as micro-batches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cut {
    /// The rows of each micro-batch of each replica, over all processes. The first has the most.
    pub shares: Vec<Vec<Range<usize>>>,
}

/// `rows` in up to `parts` ranges, the longer ones first. None is empty.
fn evenly(rows: Range<usize>, parts: usize) -> impl Iterator<Item = Range<usize>> {
    let (start, len, parts) = (rows.start, rows.len(), parts.min(rows.len()));
    let bound = move |part: usize| start + part * (len / parts) + part.min(len % parts);
    (0..parts).map(move |part| bound(part)..bound(part + 1))
}

impl Cut {
    /// Cuts as the options say, for the first `working` of `replicas` replicas. Where they leave it
    /// open, no micro-batch has more than `most` rows.
    pub fn new(rows: usize, working: usize, replicas: usize, most: usize, config: &Config) -> Self {
        let pieces = |part: Range<usize>| match (config.rows.micro_batch, config.rows.factor) {
            (Some(size), _) => part
                .clone()
                .step_by(size)
                .map(|at| at..part.end.min(at.saturating_add(size)))
                .collect(),
            (None, Some(factor)) => evenly(part, factor).collect(),
            (None, None) => Vec::from_iter(evenly(part.clone(), part.len().div_ceil(most))),
        };
        let share =
            |own| evenly(own, config.training.accumulation_factor).flat_map(pieces).collect();
        let mut shares = Vec::from_iter(evenly(0..rows, working).map(share));
        shares.resize(replicas, Vec::new());
        Self { shares }
    }

    /// For a model that only takes `size` rows, which must divide `rows`.
    pub(crate) fn in_units(rows: usize, replicas: usize, size: usize) -> Self {
        let share = |own: Range<usize>| own.map(|unit| unit * size..(unit + 1) * size).collect();
        let mut shares = Vec::from_iter(evenly(0..rows / size, replicas).map(share));
        shares.resize(replicas, Vec::new());
        Self { shares }
    }

    /// The sizes of micro-batch, the largest first.
    pub fn sizes(&self) -> Vec<usize> {
        let mut sizes = Vec::from_iter(self.shares.iter().flatten().map(Range::len));
        sizes.sort_unstable_by(|a, b| b.cmp(a));
        sizes.dedup();
        sizes
    }

    /// The most micro-batches that a replica has.
    pub fn rounds(&self) -> usize {
        self.shares.iter().map(Vec::len).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(rows: usize, replicas: usize, most: usize, options: &str) -> Vec<Vec<usize>> {
        let config = Config::new(&serigraph_options::SessionOptions::from_toml(options).unwrap());
        let cut = Cut::new(rows, replicas, replicas, most, &config);
        assert!(cut.shares.iter().flatten().cloned().flatten().eq(0..rows));
        cut.shares.iter().map(|share| share.iter().map(Range::len).collect()).collect()
    }

    #[test]
    fn every_row_is_in_one_micro_batch() {
        assert_eq!(sizes(11, 2, 4, ""), [vec![3, 3], vec![3, 2]]);
        assert_eq!(sizes(11, 2, 1, "microBatchSize = 4"), [vec![4, 2], vec![4, 1]]);
        assert_eq!(sizes(7, 1, 1, "batchSerializationSettings.factor = 2"), [[4, 3]]);
        assert_eq!(sizes(7, 1, 2, "accumulationFactor = 3"), [[2, 1, 2, 2]]);
        assert_eq!(sizes(2, 3, 9, "accumulationFactor = 2048"), [vec![1], vec![1], vec![]]);
    }
}
