//! Opens a checkpoint, and starts a replica from it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use safetensors::tensor::{Metadata as Header, TensorInfo as Entry};
use serde::Deserialize;
use serigraph_core::{TensorId, TensorInfo};
use serigraph_graph::{SharedBytes, Weight, Weights};
use serigraph_onnx::internal::map_file;
use serigraph_onnx::{Model, OnnxError};
use serigraph_runtime::Error;
use serigraph_train::{Optimizer, Variable};

use super::progress::field;
use super::{
    CheckpointFault, FORMAT, LENGTH_BYTES, METADATA, Metadata, Progress, TYPES, VERSION, WEIGHT,
    checksum, checksum_place, key,
};
use crate::state::{State, first_own};

/// The limit that safetensors sets.
const LONGEST_HEADER: usize = 100_000_000;

/// A checkpoint that has been verified. Its tensors stay in the file.
#[derive(Debug)]
pub(crate) struct Checkpoint {
    path: PathBuf,
    optimizer: String,
    checksum: String,
    progress: Progress,
    tensors: BTreeMap<String, Weight>,
}

fn damaged(what: impl Into<String>) -> CheckpointFault {
    CheckpointFault::Damaged { what: what.into() }
}

/// The header's bytes, and those that follow them.
fn split(path: &Path) -> Result<(Vec<u8>, SharedBytes), CheckpointFault> {
    let file = map_file(path).map_err(|error| match error {
        OnnxError::Read { error, .. } => CheckpointFault::Read(error),
        other => CheckpointFault::Read(io::Error::other(other)),
    })?;
    let mut start = [0; LENGTH_BYTES + 1];
    if file.len() < start.len() {
        return Err(CheckpointFault::Truncated);
    }
    file.read_at(0, &mut start).map_err(CheckpointFault::Read)?;
    let [length @ .., b'{'] = start else { return Err(CheckpointFault::Foreign) };
    let length = usize::try_from(u64::from_le_bytes(length)).ok();
    let length =
        length.filter(|&length| length <= LONGEST_HEADER).ok_or(CheckpointFault::Foreign)?;
    let data = file.slice(LENGTH_BYTES + length..file.len()).ok_or(CheckpointFault::Truncated)?;
    let mut header = vec![0; length];
    file.read_at(LENGTH_BYTES, &mut header).map_err(CheckpointFault::Read)?;
    Ok((header, data))
}

fn weight(entry: &Entry, data: &SharedBytes) -> Option<Weight> {
    let &(dtype, _) = TYPES.iter().find(|(_, stored)| *stored == entry.dtype)?;
    let (start, end) = entry.data_offsets;
    Weight::new(TensorInfo::new(dtype, &entry.shape[..]).ok()?, data.slice(start..end)?).ok()
}

impl Checkpoint {
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        Self::read(path).map_err(|fault| Error::Checkpoint { path: path.into(), fault })
    }

    /// Makes what is saved of `model` as private as this is.
    pub(crate) fn pass_privacy_to(&self, model: &mut Model) {
        self.tensors.values().take(1).for_each(|tensor| model.keep_private_as(tensor.bytes()));
    }

    fn read(path: &Path) -> Result<Self, CheckpointFault> {
        let (mut header, data) = split(path)?;
        let unreadable = |error| damaged(format!("its header cannot be read ({error})"));
        // A later version may describe its tensors otherwise, so they are read once the version is known.
        let json: serde_json::Value = serde_json::from_slice(&header).map_err(unreadable)?;
        let metadata = Metadata::deserialize(&json[METADATA]).ok();
        let metadata =
            metadata.filter(|it| it.get("format").is_some_and(|format| format == FORMAT));
        let metadata = metadata.ok_or(CheckpointFault::Foreign)?;
        let version = field(&metadata, "version")?;
        if version > VERSION {
            return Err(CheckpointFault::Later { version });
        }
        let entries: Header = serde_json::from_value(json).map_err(unreadable)?;
        if entries.data_len() > data.len() {
            return Err(CheckpointFault::Truncated);
        }
        let place = checksum_place(&header).ok_or_else(|| damaged("it has no checksum"))?;
        header[place].fill(b'0');
        let found = checksum(&header, &data).map_err(CheckpointFault::Read)?;
        if metadata.get("checksum") != Some(&found) {
            return Err(damaged("its checksum does not match"));
        }
        let tensors =
            entries.tensors().into_iter().map(|(name, entry)| match weight(entry, &data) {
                Some(tensor) => Ok((name, tensor)),
                None => Err(damaged(format!("`{name}` does not fit its bytes"))),
            });
        Ok(Self {
            path: path.into(),
            optimizer: field(&metadata, "optimizer")?,
            checksum: found,
            progress: Progress::from_metadata(&metadata)?,
            tensors: tensors.collect::<Result<_, _>>()?,
        })
    }

    pub(crate) fn progress(&self) -> &Progress {
        &self.progress
    }

    pub(crate) fn checksum(&self) -> &str {
        &self.checksum
    }

    /// A weight, in the type in which it was stored while it trained.
    pub(crate) fn weight(&self, name: &str) -> Option<Weight> {
        self.tensors.get(&key(WEIGHT, name)).cloned()
    }

    /// Refuses it unless it is of just these variables, in any float type, and such an optimizer.
    pub(crate) fn check(&self, variables: &[Variable], optimizer: &Optimizer) -> Result<(), Error> {
        self.check_against(variables.iter().map(|own| (&own.name, &own.info)), optimizer)
    }

    /// As much as can be checked before a plan says which of `names` the loss reaches.
    pub(crate) fn check_among(
        &self,
        names: &[TensorId],
        weights: &Weights,
        optimizer: &Optimizer,
    ) -> Result<(), Error> {
        let held = names.iter().filter(|name| self.weight(name.as_str()).is_some());
        let held = held.filter_map(|name| Some((name, weights.get(name.as_str())?.info())));
        self.check_against(held, optimizer)
    }

    fn check_against<'a>(
        &self,
        variables: impl Iterator<Item = (&'a TensorId, &'a TensorInfo)> + Clone,
        optimizer: &Optimizer,
    ) -> Result<(), Error> {
        let refuse = |fault| Err(Error::Checkpoint { path: self.path.clone(), fault });
        let keys = || self.tensors.keys().filter_map(|key| key.split_once('/'));
        let describe = |name: &str, has_state: bool| match (name, has_state) {
            ("sgd", true) => "`sgd` with momentum".into(),
            ("sgd", false) => "`sgd` without momentum".into(),
            _ => format!("`{name}`"),
        };
        let found = describe(&self.optimizer, keys().any(|(kind, _)| kind != WEIGHT));
        let wanted = describe(optimizer.name(), !optimizer.state_names().is_empty());
        if found != wanted {
            return refuse(CheckpointFault::OtherOptimizer { found, wanted });
        }
        let kinds = || [WEIGHT].iter().chain(optimizer.state_names());
        let lacking = variables.clone().find_map(|(name, info)| {
            kinds().find_map(|kind| match self.tensors.get(&key(kind, name.as_str())) {
                None => Some(format!("it lacks `{name}`")),
                Some(own) if own.info().shape() == info.shape() => None,
                Some(own) => Some(format!("its `{name}` is {}, not {info}", own.info())),
            })
        });
        let names = BTreeSet::from_iter(variables.map(|(name, _)| name.as_str()));
        let spare = keys().find(|(_, name)| !names.contains(name));
        let spare = spare.map(|(_, name)| format!("it has `{name}`, which does not train here"));
        lacking
            .or(spare)
            .map_or(Ok(()), |difference| refuse(CheckpointFault::OtherModel { difference }))
    }
}

impl State {
    /// Takes its weights and its shares from a checkpoint that has been checked against it.
    pub(in crate::state) fn restore(&mut self, checkpoint: &Checkpoint) -> Result<(), Error> {
        let states = self.optimizer.state_names().iter().copied().zip(&mut self.states);
        for (kind, stores) in [(WEIGHT, &mut self.weights)].into_iter().chain(states) {
            for (variable, store) in self.variables.iter().zip(stores) {
                let tensor = &checkpoint.tensors[&key(kind, variable.name.as_str())];
                let start =
                    if kind == WEIGHT { 0 } else { first_own(variable, self.link.replica()) };
                let loaded = store.load(tensor.info().dtype(), tensor.bytes(), start);
                tensor.bytes().check_unchanged().map_err(OnnxError::from)?;
                loaded?;
            }
        }
        Ok(())
    }
}
