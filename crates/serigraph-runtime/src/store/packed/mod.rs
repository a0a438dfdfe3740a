//! The packed weights that a session's programs share.

mod packer;

use std::path::PathBuf;
use std::sync::{Arc, Weak};

use foldhash::{HashMap, HashSet};
use serigraph_core::TensorId;
use serigraph_device::{BackendError, Place, Program, WeightSpec};
use serigraph_graph::{SharedBytes, Weights};

pub(crate) use self::packer::{PackError, Packer, aligned_copy};
use crate::Error;
use crate::config::Config;
use crate::store::Stores;
use crate::store::container::SectionMap;
use crate::store::executable::key;
use crate::store::replaced::Replaced;

#[derive(Clone, Default)]
pub(crate) struct PackedWeights {
    known: HashMap<WeightSpec, SharedBytes>,
    /// Those that are resident under a budget, each in a mapping of its own.
    apart: HashMap<WeightSpec, SharedBytes>,
    /// What the cache's entries hold, and which of them have been opened.
    cached: (SectionMap, HashSet<PathBuf>),
    replaced: Option<Replaced>,
    /// The programs that they were provided for.
    users: Vec<Weak<Program>>,
    /// How many were known when the unused were last forgotten.
    kept: usize,
}

impl PackedWeights {
    /// Finds the weights of `programs` that no earlier program asked for: in the session's executable,
    /// or in the cache. It packs the rest, and tells whether there were any.
    pub(crate) fn provide<'p>(
        &mut self,
        programs: impl Iterator<Item = &'p Arc<Program>> + Clone,
        stores: &Stores,
        packer: &Packer<'_>,
    ) -> Result<bool, Error> {
        let weights = &packer.weights;
        for user in programs.clone().map(Arc::downgrade) {
            if !self.users.iter().any(|known| known.ptr_eq(&user)) {
                self.users.push(user);
            }
        }
        let mut seen = HashSet::default();
        let specs = programs.flat_map(|program| program.weights());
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
        let mut take = |contents: &SectionMap| {
            missing.retain(|&spec| {
                let found = contents.get(&key(spec)).filter(|bytes| bytes.len() == spec.bytes);
                found.map(|bytes| self.known.insert(spec.clone(), bytes.clone())).is_none()
            });
            missing.is_empty()
        };
        let (contents, opened) = &mut self.cached;
        if stores.precompiled.as_ref().is_some_and(|precompiled| take(&precompiled.weights))
            || take(contents)
        {
            return Ok(false);
        }
        if let Some(cache) = &stores.cache {
            for entry in cache.weights(opened) {
                let done = take(&entry);
                contents.extend(entry);
                if done {
                    return Ok(false);
                }
            }
        }
        let stored = stores.cache.as_ref().map(|cache| cache.store_weights(&missing, packer));
        let packed =
            stored.transpose()?.flatten().map_or_else(|| packer.privately(&missing), Ok)?;
        self.known.extend(missing.into_iter().cloned().zip(packed));
        Ok(true)
    }

    /// The bytes of each weight of a program that has been [provided](Self::provide) for.
    pub(crate) fn of(
        &mut self,
        program: &Program,
        config: &Config,
    ) -> Result<Vec<SharedBytes>, BackendError> {
        let specs = program.weights();
        let mut all = Vec::from_iter(specs.iter().map(|spec| self.known[spec].clone()));
        for buffer in program.buffers().iter().filter(|_| config.budget.keeps_weights_in_files()) {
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

    /// Forgets the weights whose programs are gone, where others of the same parameters are in use. A
    /// segment that comes back then packs nothing again. It looks only if `any_is_new`, or many are.
    pub(crate) fn forget_unused(&mut self, any_is_new: bool) {
        self.users.retain(|user| user.strong_count() > 0);
        if !any_is_new && self.known.len() <= 2 * self.kept {
            return;
        }
        let programs = Vec::from_iter(self.users.iter().filter_map(Weak::upgrade));
        let in_use = HashSet::<_>::from_iter(programs.iter().flat_map(|program| program.weights()));
        let parameters = HashSet::<_>::from_iter(in_use.iter().flat_map(|spec| spec.parameters()));
        let is_kept = |spec: &WeightSpec| {
            let mut own = spec.parameters().peekable();
            in_use.contains(spec)
                || own.peek().is_some() && own.all(|name| !parameters.contains(&name))
        };
        self.known.retain(|spec, _| is_kept(spec));
        self.apart.retain(|spec, _| is_kept(spec));
        self.kept = self.known.len();
    }
}
