//! The order in which an epoch takes its rows. A checkpoint relies on it, so it must never change.

use std::ops::Range;

use serigraph::graph::reference::{self, GOLDEN};

const ROUNDS: u64 = 8;

/// A Feistel network over fewer bits than this mixes badly.
const LEAST_HALF_BITS: u32 = 3;

/// SplitMix64's step.
pub fn mix(x: u64) -> u64 {
    reference::mix(x.wrapping_add(GOLDEN))
}

/// A permutation that is computed a place at a time, and so takes no memory.
#[derive(Clone, Copy)]
pub(super) struct Order {
    rows: usize,
    key: Option<u64>,
}

impl Order {
    pub(super) fn new(rows: usize, seed: Option<u64>, epoch: u64) -> Self {
        Self { rows, key: seed.map(|seed| mix(mix(seed) ^ epoch)) }
    }

    /// The rows at these places.
    pub(super) fn rows(self, places: Range<usize>) -> Vec<usize> {
        places.map(|place| self.key.map_or(place, |key| self.shuffled(key, place))).collect()
    }

    /// Permutes the numbers below a power of four, again and again until the result is a row.
    fn shuffled(self, key: u64, place: usize) -> usize {
        let bits = u64::BITS - (self.rows as u64).leading_zeros();
        let half = bits.div_ceil(2).max(LEAST_HALF_BITS);
        let (mask, mut x) = ((1 << half) - 1, place as u64);
        loop {
            for round in 0..ROUNDS {
                let (high, low) = (x >> half, x & mask);
                x = low << half | (high ^ mix(key ^ (round << 32 | low))) & mask;
            }
            if x < self.rows as u64 {
                return x as usize;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_epoch_takes_every_row_once() {
        for rows in (1..70).chain([255, 256, 257, 5000]) {
            let mut taken = Order::new(rows, Some(rows as u64), 3).rows(0..rows);
            taken.sort_unstable();
            assert_eq!(taken, Order::new(rows, None, 3).rows(0..rows));
        }
    }

    #[test]
    fn each_row_is_as_likely_at_each_place() {
        let mut counts = [[0; 5]; 5];
        for epoch in 0..5000 {
            let rows = Order::new(5, Some(1), epoch).rows(0..5);
            rows.into_iter().enumerate().for_each(|(place, row)| counts[place][row] += 1);
        }
        assert!(
            counts.as_flattened().iter().all(|count| (900..1100).contains(count)),
            "{counts:?}"
        );
    }

    #[test]
    fn the_order_is_the_same_in_every_release() {
        assert_eq!(Order::new(10, Some(0), 0).rows(0..10), [9, 5, 2, 3, 4, 7, 8, 6, 0, 1]);
        assert_eq!(Order::new(10, Some(0), 1).rows(0..10), [3, 5, 7, 6, 8, 4, 2, 1, 9, 0]);
        assert_eq!(Order::new(50000, Some(7), 2).rows(0..4), [2495, 48610, 18857, 44284]);
    }
}
