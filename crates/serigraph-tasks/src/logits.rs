//! Sums and maxima over a vocabulary.

/// A logit that is this far under the greatest adds nothing to a sum of chances.
pub(crate) const NEGLIGIBLE: f32 = 25.0;

/// The greatest, which passes over any that is no number.
pub(crate) fn max(logits: &[f32]) -> f32 {
    let greater = |a: f32, b: &f32| if *b > a { *b } else { a };
    let ((chunks, rest), mut lanes) = (logits.as_chunks::<16>(), [f32::NEG_INFINITY; 16]);
    for chunk in chunks {
        lanes = std::array::from_fn(|lane| greater(lanes[lane], &chunk[lane]));
    }
    lanes.iter().chain(rest).fold(f32::NEG_INFINITY, greater)
}

/// The first place of the greatest, unless none is a finite number.
pub(crate) fn argmax(logits: &[f32]) -> Option<usize> {
    let (chunks, mut best) = (logits.chunks(512).map(max).enumerate(), (0, f32::NEG_INFINITY));
    chunks.for_each(|own| best = if own.1 > best.1 { own } else { best });
    let within =
        logits[best.0 * 512..].iter().position(|&logit| logit == best.1 && logit.is_finite());
    Some(best.0 * 512 + within?)
}

/// What a logit exceeds its log-probability by.
pub(crate) fn log_sum_exp(logits: &[f32]) -> f32 {
    let most = max(logits);
    let near = logits.iter().filter(|&&logit| logit > most - NEGLIGIBLE);
    most + near.map(|logit| f64::from((logit - most).exp())).sum::<f64>().ln() as f32
}
