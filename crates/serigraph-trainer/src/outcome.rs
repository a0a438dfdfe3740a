//! What a step or an evaluation found.

/// What a step or an evaluation found, over all replicas.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Outcome {
    pub(super) loss: f64,
    pub(super) accuracy: Option<f64>,
    pub(super) count: usize,
    pub(super) gradient_norm: Option<f64>,
    pub(super) loss_scale: f64,
}

impl Outcome {
    /// The batch's mean loss, before any update.
    pub fn loss(&self) -> f64 {
        self.loss
    }

    /// Under cross-entropy, the share of targets whose class had the highest score. Under binary
    /// cross-entropy, that of the labels which were on the right side of a half.
    pub fn accuracy(&self) -> Option<f64> {
        self.accuracy
    }

    /// How many losses the mean is of. It is the weight of this batch among others.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The length of the whole gradient, before any clipping. An evaluation has none.
    pub fn gradient_norm(&self) -> Option<f64> {
        self.gradient_norm
    }

    /// What the loss was multiplied by for the backward pass.
    pub fn loss_scale(&self) -> f64 {
        self.loss_scale
    }

    /// Whether automatic loss scaling left the update out, because a gradient overflowed.
    pub fn skipped(&self) -> bool {
        self.gradient_norm.is_some_and(|norm| !norm.is_finite())
    }
}
