//! The loss of pairs against the rest of their batch, from their embeddings.

/// What cosines are multiplied by, as in sentence-transformers.
const SHARPNESS: f64 = 20.0;

/// What [`in_batch_negatives`] found.
#[derive(Clone, Debug)]
pub struct Ranking {
    /// The mean over the pairs.
    pub loss: f64,
    /// The pairs whose own second row is the nearest.
    pub hits: usize,
    /// That of the loss by each element of the embeddings.
    pub gradient: Vec<f64>,
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// For `embeddings` of this `width`, whose first half pairs off with their second.
pub fn in_batch_negatives(embeddings: &[f64], width: usize) -> Ranking {
    let lengths =
        Vec::from_iter(embeddings.chunks(width).map(|row| dot(row, row).sqrt().max(1e-12)));
    let units =
        Vec::from_iter(embeddings.iter().enumerate().map(|(at, x)| x / lengths[at / width]));
    let (pairs, (anchors, others)) = (lengths.len() / 2, units.split_at(units.len() / 2));
    let (mut loss, mut hits, mut gradient) = (0.0, 0, vec![0.0; units.len()]);
    let (of_anchors, of_others) = gradient.split_at_mut(anchors.len());
    for (own, (anchor, of_anchor)) in
        anchors.chunks(width).zip(of_anchors.chunks_mut(width)).enumerate()
    {
        let scores =
            Vec::from_iter(others.chunks(width).map(|other| SHARPNESS * dot(anchor, other)));
        let total = scores.iter().map(|&score| libm::exp(score)).sum::<f64>();
        loss += (libm::log(total) - scores[own]) / pairs as f64;
        hits += usize::from(scores.iter().filter(|&&score| score >= scores[own]).count() == 1);
        for (at, (other, of_other)) in
            others.chunks(width).zip(of_others.chunks_mut(width)).enumerate()
        {
            let slope =
                (libm::exp(scores[at]) / total - f64::from(at == own)) * SHARPNESS / pairs as f64;
            of_anchor.iter_mut().zip(other).for_each(|(sum, x)| *sum += slope * x);
            of_other.iter_mut().zip(anchor).for_each(|(sum, x)| *sum += slope * x);
        }
    }
    for ((own, unit), length) in gradient.chunks_mut(width).zip(units.chunks(width)).zip(lengths) {
        let along = dot(own, unit);
        own.iter_mut().zip(unit).for_each(|(own, x)| *own = (*own - along * x) / length);
    }
    Ranking { loss, hits, gradient }
}
