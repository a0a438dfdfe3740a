//! How far a run has come, and how a checkpoint's metadata says so.

use std::collections::BTreeMap;
use std::str::FromStr;

use serigraph_options::RecomputationType;

use super::{Basis, CheckpointFault, Metadata};
use crate::state::LossScaler;
use crate::statistics::Statistics;

const NOTE: &str = "note/";
const STATISTIC: &str = "statistic/";
const SOFTMAX_AXIS: &str = "softmax_axis";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Progress {
    /// The batches that were taken. With the seed, it is the random state.
    pub(crate) steps: u64,
    /// Those that changed the weights.
    pub(crate) updates: u64,
    pub(crate) seed: u64,
    /// The fingerprint of the options that it was planned under.
    pub(crate) options: String,
    pub(crate) scaler: LossScaler,
    /// The largest batch so far, and the two choices of its plan.
    pub(crate) rows: usize,
    pub(crate) micro_batch: usize,
    pub(crate) recomputation: RecomputationType,
    pub(crate) notes: BTreeMap<String, String>,
    pub(crate) statistics: Statistics,
    /// The output's axis of classes, if the last step put a softmax in place of its sigmoid.
    pub(crate) softmax_axis: Option<i64>,
    /// It is worked out for the first checkpoint. One of version 1 has none.
    pub(crate) basis: Option<Basis>,
}

/// The entries whose keys start with `prefix`, without that.
pub(super) fn under(metadata: &Metadata, prefix: &str) -> Metadata {
    let entry =
        |(key, text): (&String, &String)| Some((key.strip_prefix(prefix)?.into(), text.clone()));
    metadata.iter().filter_map(entry).collect()
}

/// The reverse of [`under`].
pub(super) fn prefixed<'a>(
    entries: &'a Metadata,
    prefix: &'a str,
) -> impl Iterator<Item = (String, String)> {
    entries.iter().map(move |(key, text)| (format!("{prefix}{key}"), text.clone()))
}

pub(super) fn field<T: FromStr>(metadata: &Metadata, key: &str) -> Result<T, CheckpointFault> {
    let value = metadata.get(key).and_then(|text| text.parse().ok());
    value.ok_or_else(|| CheckpointFault::Damaged { what: format!("its `{key}` cannot be read") })
}

impl Progress {
    /// A float is written with the fewest digits that give it back exactly.
    pub(super) fn to_metadata(&self) -> Metadata {
        let Self {
            steps,
            updates,
            seed,
            options,
            scaler,
            rows,
            micro_batch,
            recomputation,
            notes,
            ..
        } = self;
        let fields = [
            ("steps", steps.to_string()),
            ("updates", updates.to_string()),
            ("seed", seed.to_string()),
            ("loss_scale", scaler.scale.to_string()),
            ("loss_scale_steps", scaler.steps.to_string()),
            ("loss_scale_upper", scaler.upper.to_string()),
            ("loss_scale_watched", scaler.watched.to_string()),
            ("options", options.clone()),
            ("batch_rows", rows.to_string()),
            ("micro_batch", micro_batch.to_string()),
            ("recomputation", recomputation.name().into()),
        ];
        let axis = self.softmax_axis.map(|axis| (SOFTMAX_AXIS, axis.to_string()));
        let fields = fields.into_iter().chain(axis).map(|(key, text)| (key.into(), text));
        let mut metadata = Metadata::from_iter(fields.chain(prefixed(notes, NOTE)));
        metadata.extend(prefixed(&self.statistics.to_text(), STATISTIC));
        metadata.extend(self.basis.iter().flat_map(Basis::to_metadata));
        metadata
    }

    pub(super) fn from_metadata(metadata: &Metadata) -> Result<Self, CheckpointFault> {
        let statistics = Statistics::from_text(&under(metadata, STATISTIC));
        let unreadable =
            || CheckpointFault::Damaged { what: "its statistics cannot be read".into() };
        let axis = metadata.contains_key(SOFTMAX_AXIS).then(|| field(metadata, SOFTMAX_AXIS));
        Ok(Self {
            steps: field(metadata, "steps")?,
            updates: field(metadata, "updates")?,
            seed: field(metadata, "seed")?,
            scaler: LossScaler {
                scale: field(metadata, "loss_scale")?,
                steps: field(metadata, "loss_scale_steps")?,
                upper: field(metadata, "loss_scale_upper")?,
                watched: field(metadata, "loss_scale_watched")?,
            },
            options: metadata.get("options").cloned().unwrap_or_default(),
            rows: field(metadata, "batch_rows")?,
            micro_batch: field(metadata, "micro_batch")?,
            recomputation: field(metadata, "recomputation")?,
            notes: under(metadata, NOTE),
            statistics: statistics.ok_or_else(unreadable)?,
            softmax_axis: axis.transpose()?,
            basis: Basis::from_metadata(metadata),
        })
    }
}
