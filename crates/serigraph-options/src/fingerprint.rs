//! A hash of everything in the options that can change the compiled program.

use std::fmt;

use serde::{Serialize, Serializer};

use crate::declare::leaves;
use crate::role::{Feature, Role};
use crate::value::Value;
use crate::{MergeVarUpdateType, SessionOptions, VirtualGraphMode};

impl Feature {
    /// Whether the user switched it off. An unset switch is not off: the planner, or the launcher
    /// of a distributed run, may still turn it on.
    fn is_off(self, options: &SessionOptions) -> bool {
        match self {
            Self::AutomaticMerging => {
                let chosen = options.merge_var_update.chosen();
                matches!(chosen, Some(MergeVarUpdateType::None | MergeVarUpdateType::All))
            }
            Self::AutomaticPlacement => options
                .virtual_graph_mode
                .chosen()
                .is_some_and(|mode| *mode != VirtualGraphMode::Auto),
            Self::BatchSerialization => {
                matches!(options.batch_serialization_settings.factor.chosen(), Some(0 | 1))
                    && options.micro_batch_size().is_none()
            }
            Self::CycleCounter => {
                options.instrument_with_hardware_cycle_counter.chosen() == Some(&false)
            }
            Self::Distribution => {
                options.enable_distributed_replicated_graphs.chosen() == Some(&false)
            }
            Self::LossScaling => {
                options.automatic_loss_scaling_settings.enabled.chosen() == Some(&false)
            }
            Self::Outlining => !options.enable_outlining(),
            Self::Phases => {
                matches!(options.execution_phase_settings.phases.chosen(), Some(0 | 1))
            }
        }
    }
}

const PROFILING_FLAGS: [&str; 2] = ["autoReport.", "profiler."];

/// The hash that [`SessionOptions::fingerprint`] gives. It displays and serialises as 64
/// hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fingerprint(blake3::Hash);

impl Fingerprint {
    /// The hash itself.
    pub fn as_bytes(&self) -> &[u8; 32] {
        self.0.as_bytes()
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.to_hex())
    }
}

impl fmt::Debug for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Fingerprint({self})")
    }
}

impl Serialize for Fingerprint {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl SessionOptions {
    /// A hash of every option that can change the compiled program, the same on every run and
    /// platform and for every spelling.
    ///
    /// It leaves out paths, logging, checks, profiling flags, and the members of a feature that
    /// has been switched off. Setting an option to its default changes nothing, except for the few
    /// that a planner may choose while they are unset.
    pub fn fingerprint(&self) -> Fingerprint {
        // Only differences from PopART's defaults go in, so a new option changes no fingerprint.
        let defaults = Self::default();
        let mut differences = Vec::new();
        for (leaf, default) in leaves(self).into_iter().zip(leaves(&defaults)) {
            let mut value = leaf.slot.value();
            let pinned = match (leaf.declaration.role, &mut value) {
                (Role::Ignored, _) => continue,
                (Role::UnlessOff(feature), _) if feature.is_off(self) => continue,
                (Role::EngineFlags, Value::Table(flags)) => {
                    flags.retain(|(key, _)| !PROFILING_FLAGS.iter().any(|p| key.starts_with(p)));
                    false
                }
                (Role::Planned, _) => leaf.slot.is_set(),
                _ => false,
            };
            if pinned || value != default.slot.value() {
                differences.push((leaf.key, Value::List(vec![Value::Bool(pinned), value])));
            }
        }
        differences.sort_by(|(a, _), (b, _)| a.cmp(b));
        let mut hasher = blake3::Hasher::new_derive_key("serigraph options fingerprint 1");
        absorb(&mut hasher, &Value::Table(differences));
        Fingerprint(hasher.finalize())
    }
}

/// Every value starts with its kind and its length, so no two have the same bytes.
fn absorb(hasher: &mut blake3::Hasher, value: &Value) {
    fn start(hasher: &mut blake3::Hasher, kind: u8, length: usize) -> &mut blake3::Hasher {
        hasher.update(&[kind]).update(&(length as u64).to_le_bytes())
    }
    fn bytes(hasher: &mut blake3::Hasher, kind: u8, bytes: &[u8]) {
        start(hasher, kind, bytes.len()).update(bytes);
    }
    match value {
        Value::Absent => bytes(hasher, b'a', &[]),
        Value::Bool(value) => bytes(hasher, b'b', &[u8::from(*value)]),
        Value::Integer(value) => bytes(hasher, b'i', &value.to_le_bytes()),
        Value::Float(value) => bytes(hasher, b'f', &value.to_le_bytes()),
        Value::Text(text) => bytes(hasher, b's', text.as_bytes()),
        Value::List(items) => {
            start(hasher, b'l', items.len());
            items.iter().for_each(|item| absorb(hasher, item));
        }
        Value::Table(entries) => {
            start(hasher, b't', entries.len());
            for (key, value) in entries {
                bytes(hasher, b's', key.as_bytes());
                absorb(hasher, value);
            }
        }
    }
}
