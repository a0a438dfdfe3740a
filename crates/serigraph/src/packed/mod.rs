//! The packed weights that a session's programs share.

mod packer;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use serigraph_core::TensorId;
use serigraph_device::{BackendError, Place, Program, WeightSpec};
use serigraph_graph::{SharedBytes, Weights};

pub(crate) use self::packer::{PackError, Packer, aligned_copy};
use crate::Error;
use crate::builder::Setup;
use crate::container::Shelf;
use crate::executable::key;
use crate::replaced::Replaced;

#[derive(Clone, Default)]
pub(crate) struct PackedWeights {
    known: HashMap<WeightSpec, SharedBytes>,
    /// Those that are resident under a budget, each in a mapping of its own.
    apart: HashMap<WeightSpec, SharedBytes>,
    /// What the cache's entries hold, and which of them have been opened.
    cached: (Shelf, HashSet<PathBuf>),
    replaced: Option<Replaced>,
}

impl PackedWeights {
    /// Finds the weights of `programs` that no earlier program asked for: in the session's executable,
    /// or in the cache. It packs the rest, and tells whether there were any.
    pub(crate) fn provide<'p>(
        &mut self,
        programs: impl Iterator<Item = &'p Program>,
        packer: &Packer<'_>,
    ) -> Result<bool, Error> {
        let Packer { weights, setup, .. } = packer;
        let mut seen = HashSet::new();
        let specs = programs.flat_map(Program::weights);
        let missing = specs.filter(|&spec| !self.known.contains_key(spec) && seen.insert(spec));
        let (in_place, mut missing): (Vec<_>, Vec<_>) =
            missing.partition(|spec| spec.stays_in_place());
        let weights = self.replaced.as_ref().map_or(*weights, |replaced| &replaced.weights);
        for spec in in_place {
            self.known.insert(spec.clone(), spec.evaluate(weights)?.bytes().clone());
        }
        // The executable and the cache know only the model's own values.
        if let Some(replaced) = &self.replaced {
            let own = Vec::from_iter(missing.extract_if(.., |spec| replaced.reaches(spec)));
            let packed = Packer { weights, ..*packer }.privately(&own)?;
            self.known.extend(own.into_iter().cloned().zip(packed));
        }
        let mut take = |shelf: &Shelf| {
            missing.retain(|&spec| {
                let found = shelf.get(&key(spec)).filter(|bytes| bytes.len() == spec.bytes);
                found.map(|bytes| self.known.insert(spec.clone(), bytes.clone())).is_none()
            });
            missing.is_empty()
        };
        let (shelf, opened) = &mut self.cached;
        if setup.stock.as_ref().is_some_and(|stock| take(&stock.weights)) || take(shelf) {
            return Ok(false);
        }
        if let Some(cache) = &setup.cache {
            for entry in cache.weights(opened) {
                let done = take(&entry);
                shelf.extend(entry);
                if done {
                    return Ok(false);
                }
            }
        }
        let stored = setup.cache.as_ref().map(|cache| cache.store_weights(&missing, packer));
        let packed =
            stored.transpose()?.flatten().map_or_else(|| packer.privately(&missing), Ok)?;
        self.known.extend(missing.into_iter().cloned().zip(packed));
        Ok(true)
    }

    /// The bytes of each weight of a program that has been [provided](Self::provide) for.
    pub(crate) fn of(
        &mut self,
        program: &Program,
        setup: &Setup,
    ) -> Result<Vec<SharedBytes>, BackendError> {
        let specs = program.weights();
        let mut all = Vec::from_iter(specs.iter().map(|spec| self.known[spec].clone()));
        for buffer in program.buffers().iter().filter(|_| setup.budget.keeps_weights_in_files()) {
            let Place::Weight(at) = buffer.place else { continue };
            if !self.apart.contains_key(&specs[at]) {
                self.apart.insert(specs[at].clone(), all[at].apart().map_err(BackendError::Read)?);
            }
            all[at] = self.apart[&specs[at]].clone();
        }
        Ok(all)
    }

    /// The files that hold any of `specs`.
    pub(crate) fn files<'a>(
        &self,
        specs: impl Iterator<Item = &'a WeightSpec>,
    ) -> Vec<SharedBytes> {
        SharedBytes::distinct_files(specs.map(|spec| self.known[spec].clone()))
    }

    /// The bytes of a weight that was packed.
    pub(crate) fn packed(&self, spec: &WeightSpec) -> Option<SharedBytes> {
        self.known.get(spec).filter(|_| !spec.stays_in_place()).cloned()
    }

    pub(crate) fn has_replaced(&self) -> bool {
        self.replaced.is_some()
    }

    /// See [`Replaced::check_shapes`].
    pub(crate) fn check_shapes(&self, deciding: &[TensorId], own: &Weights) -> Result<(), Error> {
        self.replaced.iter().try_for_each(|replaced| replaced.check_shapes(deciding, own))
    }

    /// The same, less the weights that are made from any of `new`, which it packs from then on.
    pub(crate) fn with(&self, new: Replaced) -> Self {
        let mut next = self.clone();
        next.known.retain(|spec, _| !new.reaches(spec));
        next.apart.retain(|spec, _| !new.reaches(spec));
        Self { replaced: Some(new.over(self.replaced.as_ref())), ..next }
    }

    /// Forgets the weights that are not `in_use`.
    pub(crate) fn retain<'a>(&mut self, in_use: impl Iterator<Item = &'a WeightSpec>) {
        let in_use: HashSet<_> = in_use.collect();
        self.known.retain(|spec, _| in_use.contains(spec));
        self.apart.retain(|spec, _| in_use.contains(spec));
    }
}
