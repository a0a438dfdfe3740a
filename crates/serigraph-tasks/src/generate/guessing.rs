//! Guesses that a text goes on as it did where its last tokens came before.

use std::ops::RangeInclusive;

/// The tokens that must match before a guess is made. Each failure asks for twice as many.
const MATCHED: RangeInclusive<usize> = 4..=32;

/// The tokens of a short guess, and of a long one. With the known token they fill a program.
const SHORT: usize = 3;
const LONG: usize = 7;

/// How many short guesses and long ones a generator passes over, before their program is worth compiling.
pub(super) struct Patience([usize; 2]);

impl Default for Patience {
    fn default() -> Self {
        Self([32, 6])
    }
}

impl Patience {
    /// Whether to run `guess`.
    pub(super) fn allows(&mut self, guess: &[u32]) -> bool {
        let left = &mut self.0[usize::from(guess.len() == LONG)];
        *left = left.saturating_sub(1);
        *left == 0
    }
}

#[derive(Default)]
pub(super) struct Guesser {
    failures: u32,
}

impl Guesser {
    fn needed(&self) -> usize {
        (MATCHED.start() << self.failures).min(*MATCHED.end())
    }

    /// What may follow `tokens`, judging by them or by the `source` that they are made from.
    pub(super) fn guess(&self, tokens: &[u32], source: &[u32]) -> Vec<u32> {
        let (needed, mut best) = (self.needed(), (0, &[][..]));
        for text in [source, tokens] {
            for end in (needed..text.len()).filter(|&end| text.get(end - 1) == tokens.last()) {
                let pairs = text[..end].iter().rev().zip(tokens.iter().rev()).take(2 * needed);
                let matched = pairs.take_while(|(a, b)| a == b).count();
                if matched >= needed.max(best.0) {
                    best = (matched, &text[end..]);
                }
            }
        }
        // A match near the end is a loop.
        best.1
            .iter()
            .copied()
            .cycle()
            .take(if best.0 < 2 * needed { SHORT } else { LONG })
            .collect()
    }

    /// Takes note that so many tokens of a guess were `right`.
    pub(super) fn learn(&mut self, right: usize) {
        match right {
            0 => self.failures = (self.failures + 1).min(3),
            SHORT.. => self.failures = self.failures.saturating_sub(1),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_longer_match_gives_a_longer_guess_and_failures_ask_for_more() {
        let text = |again: u32| Vec::from_iter((0..20).chain(0..again));
        let mut guesser = Guesser::default();
        assert_eq!(guesser.guess(&text(3), &[]), [0; 0]);
        assert_eq!(guesser.guess(&text(4), &[]), [4, 5, 6]);
        assert_eq!(guesser.guess(&text(8), &[]), [8, 9, 10, 11, 12, 13, 14]);
        assert_eq!(guesser.guess(&[1, 2, 3, 4], &text(0)), [5, 6, 7]);
        guesser.learn(0);
        assert_eq!(guesser.guess(&text(7), &[]), [0; 0]);
        guesser.learn(3);
        assert_eq!(guesser.guess(&text(7), &[]), [7, 8, 9]);
    }
}
