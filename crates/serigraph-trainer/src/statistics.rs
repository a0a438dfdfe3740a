//! The running means and variances of batch normalisations that are in training mode.

use std::collections::BTreeMap;

use serigraph_core::{Scalar, Tensor};
use serigraph_graph::Weights;
use serigraph_onnx::internal::Statistic;
use serigraph_runtime::Error;

/// The values of those that steps have updated, by name.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Statistics(BTreeMap<String, Vec<f32>>);

impl Statistics {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// The name of one that is not among `updated`, or has another size in the model's `own` weights.
    pub(super) fn misfit(&self, updated: &[Statistic], own: &Weights) -> Option<&str> {
        self.names().find(|&name| {
            updated.iter().all(|statistic| statistic.weight.as_str() != name)
                || own.get(name).is_none_or(|own| own.info().elements() != self.0[name].len())
        })
    }

    /// Takes the `next` values of all the `updated`, one after another, unless any has overflowed.
    pub(super) fn update(&mut self, updated: &[Statistic], own: &Weights, next: &[f64]) {
        if next.iter().any(|value| !value.is_finite()) {
            return;
        }
        let mut next = next.iter().map(|&value| value as f32);
        for Statistic { weight, .. } in updated {
            let len = own.get(weight.as_str()).map_or(0, |own| own.info().elements());
            self.0.insert(weight.to_string(), next.by_ref().take(len).collect());
        }
    }

    /// Puts them among `weights`, in the types of the model's `own`.
    pub(super) fn insert_into(&self, weights: &mut Weights, own: &Weights) -> Result<(), Error> {
        for (name, values) in &self.0 {
            let Some(own) = own.get(name) else { continue };
            let new = Tensor::from_fn(own.info().clone(), |at| Scalar::Float(values[at].into()))?;
            weights.insert(name.as_str(), new);
        }
        Ok(())
    }

    pub(crate) fn to_text(&self) -> BTreeMap<String, String> {
        let text = |values: &[f32]| Vec::from_iter(values.iter().map(f32::to_string)).join(" ");
        self.0.iter().map(|(name, values)| (name.clone(), text(values))).collect()
    }

    pub(crate) fn from_text(entries: &BTreeMap<String, String>) -> Option<Self> {
        let values =
            |text: &str| text.split_whitespace().map(|own| own.parse().ok()).collect::<Option<_>>();
        let entries = entries.iter().map(|(name, text)| Some((name.clone(), values(text)?)));
        entries.collect::<Option<_>>().map(Self)
    }
}
