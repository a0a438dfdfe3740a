//! Chooses a token from its logits.

use super::GenerationSettings;
use crate::logits::{NEGLIGIBLE, argmax};

/// Divides the logits of the tokens that were `seen`, each of which is there once.
pub(super) fn penalise(logits: &mut [f32], seen: impl Iterator<Item = u32>, penalty: f32) {
    for token in seen {
        if let Some(logit) = logits.get_mut(token as usize) {
            *logit = if *logit > 0.0 { *logit / penalty } else { *logit * penalty };
        }
    }
}

/// The tokens that may be drawn, with weights in proportion to their chances.
fn candidates(logits: &[f32], best: usize, settings: &GenerationSettings) -> Vec<(u32, f32)> {
    let GenerationSettings { temperature, top_k, top_p, min_p, .. } = *settings;
    let (most, order) =
        (logits[best], |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    let near = (0..)
        .zip(logits.iter().copied())
        .filter(|(_, logit)| *logit >= most - NEGLIGIBLE * temperature);
    let mut kept = Vec::from_iter(near);
    if (1..kept.len()).contains(&top_k) {
        kept.select_nth_unstable_by(top_k, order);
        kept.truncate(top_k);
        // Rounding may change the order of close logits, but not that of tokens.
        kept.sort_unstable_by_key(|&(token, _)| token);
    }
    kept.iter_mut().for_each(|(_, logit)| *logit = ((*logit - most) / temperature).exp());
    if top_p < 1.0 {
        let total: f64 = kept.iter().map(|it| f64::from(it.1)).sum();
        // All those under this together have less than what is left out.
        let least = (total * f64::from(1.0 - top_p) / kept.len() as f64).min(1.0) as f32;
        kept.retain(|it| it.1 >= least);
        kept.sort_unstable_by(order);
        let mut sum = 0.0;
        let enough = kept.iter().position(|it| {
            sum += f64::from(it.1);
            sum >= total * f64::from(top_p)
        });
        kept.truncate(enough.map_or(kept.len(), |last| last + 1));
        kept.sort_unstable_by_key(|&(token, _)| token);
    }
    kept.retain(|it| it.1 >= min_p);
    kept
}

/// The token on which a `draw` from 0 to 1 falls, unless no logit is a number.
pub(crate) fn sample(logits: &[f32], settings: &GenerationSettings, draw: f64) -> Option<u32> {
    let best = argmax(logits)?;
    if settings.temperature == 0.0 {
        return Some(best as u32);
    }
    let kept = candidates(logits, best, settings);
    let mut rest = draw * kept.iter().map(|it| f64::from(it.1)).sum::<f64>();
    let drawn = kept.iter().find(|it| {
        rest -= f64::from(it.1);
        rest < 0.0
    });
    Some(drawn.map_or(best as u32, |it| it.0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::folder::Config;

    /// How many of 1,000 even draws fall on each of four tokens, whose chances are 0.1, 0.4, 0.2 and 0.3.
    fn counts(change: impl Fn(&mut GenerationSettings)) -> [usize; 4] {
        let mut settings = GenerationSettings::of(&Config::default()).unwrap();
        settings.temperature = 1.0;
        change(&mut settings);
        let (logits, mut counts) = ([0.1f32, 0.4, 0.2, 0.3].map(f32::ln), [0; 4]);
        for at in 0..1000 {
            counts[sample(&logits, &settings, (f64::from(at) + 0.5) / 1000.0).unwrap() as usize] +=
                1;
        }
        counts
    }

    #[test]
    fn each_setting_shapes_the_chances() {
        assert_eq!(counts(|_| ()), [100, 400, 200, 300]);
        assert_eq!(counts(|it| it.temperature = 0.0), [0, 1000, 0, 0]);
        assert_eq!(counts(|it| it.temperature = 0.5), [33, 534, 133, 300]);
        assert_eq!(counts(|it| it.top_k = 2), [0, 571, 0, 429]);
        assert_eq!(counts(|it| it.top_p = 0.75), [0, 444, 223, 333]);
        assert_eq!(counts(|it| it.top_p = 0.0), [0, 1000, 0, 0]);
        assert_eq!(counts(|it| it.min_p = 0.6), [0, 571, 0, 429]);
    }

    #[test]
    fn a_penalty_lowers_logits_of_either_sign() {
        let mut logits = [2.0, -2.0, 3.0];
        penalise(&mut logits, [0, 1, 7].into_iter(), 2.0);
        assert_eq!(logits, [1.0, -4.0, 3.0]);
    }
}
