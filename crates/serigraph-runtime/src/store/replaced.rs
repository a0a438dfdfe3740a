//! Weights that a caller has given new values.
//!
//! Programs are always compiled against the model's own weights, and hold no value of one that can
//! be replaced. New values reach only the packed weights, and are never stored or looked up.

use std::collections::BTreeSet;
use std::io::Write;

use serigraph_core::{TensorId, TensorView, scratch};
use serigraph_device::WeightSpec;
use serigraph_graph::{Op, SharedBytes, Weight, Weights};

use crate::Error;
use crate::config::Config;

#[derive(Clone)]
pub(crate) struct Replaced {
    /// All the model's weights, as they are now.
    pub(crate) weights: Weights,
    names: BTreeSet<TensorId>,
}

impl Replaced {
    /// The model's `own` weights, with copies of `values` in place of some.
    pub(crate) fn new(
        values: &[(TensorId, TensorView<'_>)],
        own: &Weights,
        config: &Config,
    ) -> Result<Self, Error> {
        let mut new = Self { weights: own.clone(), names: BTreeSet::new() };
        for (name, value) in values {
            let (name, given) = (name.clone(), value.info());
            let Some(wanted) = own.get(name.as_str()).map(Weight::info) else {
                return Err(Error::NoSuchWeight { name });
            };
            if !config.options.is_replaceable(name.as_str()) {
                return Err(Error::ConstantWeight { name });
            } else if wanted != given {
                return Err(Error::WeightType {
                    name,
                    wanted: wanted.clone(),
                    given: given.clone(),
                });
            } else if !new.names.insert(name.clone()) {
                return Err(Error::RepeatedWeight { name });
            }
        }
        for ((name, value), bytes) in values.iter().zip(copies(values, config)?) {
            new.weights.insert(name.clone(), Weight::new(value.info().clone(), bytes)?);
        }
        Ok(new)
    }

    /// These, and the `earlier` ones that they leave alone.
    pub(crate) fn over(mut self, earlier: Option<&Self>) -> Self {
        let Some(earlier) = earlier else { return self };
        for (name, weight) in earlier.weights.iter() {
            if earlier.names.contains(name) && self.names.insert(name.clone()) {
                self.weights.insert(name.clone(), weight.clone());
            }
        }
        self
    }

    /// Whether `spec` is made from any of them.
    pub(crate) fn reaches(&self, spec: &WeightSpec) -> bool {
        let mut ops = spec.recipe.nodes().iter().map(|node| node.op());
        ops.any(|op| matches!(op, Op::Parameter { name, .. } if self.names.contains(name)))
    }

    /// Refuses a change to any of the model's `own` weights that decided a shape.
    pub(crate) fn check_shapes(&self, deciding: &[TensorId], own: &Weights) -> Result<(), Error> {
        let changed = |name: &&TensorId| {
            let [now, before] = [&self.weights, own].map(|all| all.get(name.as_str()));
            now.zip(before).is_some_and(|(now, before)| {
                let differ = now.bytes()[..] != before.bytes()[..];
                [now, before].iter().for_each(|weight| weight.bytes().release());
                differ
            })
        };
        let name = deciding.iter().filter(|&name| self.names.contains(name)).find(changed);
        name.map_or(Ok(()), |name| Err(Error::ShapeWeight { name: name.clone() }))
    }
}

/// Where the model's weights need not stay in memory, neither do these.
fn copies(
    values: &[(TensorId, TensorView<'_>)],
    config: &Config,
) -> Result<Vec<SharedBytes>, Error> {
    let values = values.iter().map(|(_, value)| value);
    if !config.budget.keeps_weights_in_files() {
        return values.map(|value| Ok(SharedBytes::new(value.to_tensor()?))).collect();
    }
    let in_file = || {
        let (mut file, mut places) = (tempfile::tempfile_in(scratch::folder())?, Vec::new());
        let mut end = 0;
        for value in values {
            file.write_all(value.bytes())?;
            places.push(end..end + value.bytes().len());
            end += value.bytes().len();
        }
        let whole = serigraph_onnx::internal::map_open_file(file)?;
        Ok(places.into_iter().map_while(|place| whole.slice(place)).collect())
    };
    in_file().map_err(|error| Error::Scratch { folder: scratch::folder(), error })
}
