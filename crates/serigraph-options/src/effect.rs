//! What an option does on a device: obeyed, no effect, or not supported.

use std::fmt;

use serigraph_core::DeviceType;

use crate::declare::{Leaf, leaves};
use crate::error::excerpt;
use crate::value::Value;
use crate::{SessionOptions, Violation, Violations};

/// What setting an option does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Effect {
    /// The runtime does what the option says.
    Obeyed,
    /// The option is accepted with a warning and changes nothing, for this reason.
    NoEffect(&'static str),
    /// Any value but the default is refused when a session is built, for this reason.
    NotSupported(&'static str),
}

impl Effect {
    /// `obeyed`, `no effect` or `not supported`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Obeyed => "obeyed",
            Self::NoEffect(_) => "no effect",
            Self::NotSupported(_) => "not supported",
        }
    }

    /// Why the option is not obeyed.
    pub fn reason(self) -> Option<&'static str> {
        match self {
            Self::Obeyed => None,
            Self::NoEffect(reason) | Self::NotSupported(reason) => Some(reason),
        }
    }
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.reason() {
            Some(reason) => f.pad(&format!("{}: {reason}", self.name())),
            None => f.pad(self.name()),
        }
    }
}

/// How an option's [`Effect`] follows from the device type and its value.
#[derive(Clone, Copy)]
pub(crate) enum Support {
    Always(Effect),
    /// Obeyed on a GPU, with this effect elsewhere.
    Gpu(Effect),
    /// Obeyed on IPU targets, with no effect elsewhere.
    IpuTargets,
    /// Obeyed but on a GPU, where it has no effect for this reason.
    HostComputes(&'static str),
    /// Obeyed but on a GPU, where it is not supported.
    Spills,
    /// Obeyed among the settings of weights, as `Spills` among those of activations, and not
    /// supported for other tensors.
    Storage,
    /// Obeyed for one value, as it displays. Any other is refused, even the default.
    Only {
        value: &'static str,
        reason: &'static str,
    },
}

pub(crate) const fn no_effect(reason: &'static str) -> Support {
    Support::Always(Effect::NoEffect(reason))
}

pub(crate) const fn not_supported(reason: &'static str) -> Support {
    Support::Always(Effect::NotSupported(reason))
}

pub(crate) const OBEYED: Support = Support::Always(Effect::Obeyed);

pub(crate) const NOT_AN_IPU: &str = "the device is not an IPU";
pub(crate) const NO_SPILLS: &str = "a GPU keeps its activations in its own memory";
const WHOLE_TENSORS: &str = "each replica keeps its tensors whole";
pub(crate) const INFERENCE_ONLY: &str = "it is only for training";

pub(crate) const SHARDING: Support = not_supported(WHOLE_TENSORS);
pub(crate) const TRAINING: Support = not_supported(INFERENCE_ONLY);

pub(crate) const PRECISION: Support =
    Support::Gpu(Effect::NotSupported("a model runs in the element types of its file"));

pub(crate) const CODELETS: Support = no_effect("only Poplar compiles codelets");
pub(crate) const COLLECTIVES: Support = no_effect("replicas exchange nothing in inference");
pub(crate) const CROSSING: Support =
    no_effect("each micro-batch carries its own tensors from stage to stage");
pub(crate) const IO_TILES: Support = no_effect("no tiles are set aside for transfers");
pub(crate) const OUTLINING: Support =
    no_effect("kernels are shared already, so nothing is outlined");
pub(crate) const POPART_IR: Support = no_effect("it only changes how PopART writes its own graph");
pub(crate) const POPLAR_DUMPS: Support =
    no_effect("the dumps are of Poplar's and PopART's insides");
pub(crate) const POPLAR_TUNING: Support = no_effect("it tunes Poplar, which is not used");

impl Leaf<'_> {
    /// The declared support, under this key.
    pub(crate) fn support(&self) -> Support {
        match self.declaration.support {
            Support::Storage => match self.key.split('.').next() {
                Some("weightTensorLocationSettings") => OBEYED,
                Some("activationTensorLocationSettings") => Support::Spills,
                _ => TRAINING,
            },
            support => support,
        }
    }

    /// The effect, and whether it means that a session must be refused.
    pub(crate) fn effect(
        &self,
        device_type: DeviceType,
        overrides: &dyn Fn(&str) -> Option<Effect>,
    ) -> (Effect, bool) {
        use DeviceType::{Ipu, IpuModel, OfflineIpu, Sim};

        let value = self.slot.value();
        let effect = match (overrides(&self.key), self.support()) {
            (Some(effect), _) | (None, Support::Always(effect)) => effect,
            (None, Support::Gpu(_)) if device_type == DeviceType::Cuda => Effect::Obeyed,
            (None, Support::Gpu(elsewhere)) => elsewhere,
            (None, Support::IpuTargets) => match device_type {
                Ipu | IpuModel | OfflineIpu | Sim => Effect::Obeyed,
                _ => Effect::NoEffect(NOT_AN_IPU),
            },
            (None, Support::HostComputes(reason)) if device_type == DeviceType::Cuda => {
                Effect::NoEffect(reason)
            }
            (None, Support::Spills) if device_type == DeviceType::Cuda => {
                Effect::NotSupported(NO_SPILLS)
            }
            (None, Support::HostComputes(_) | Support::Spills | Support::Storage) => Effect::Obeyed,
            (None, Support::Only { value: allowed, reason }) => {
                if value != Value::Absent && value.to_string() != allowed {
                    return (Effect::NotSupported(reason), self.slot.is_set());
                }
                Effect::Obeyed
            }
        };
        (effect, matches!(effect, Effect::NotSupported(_)) && value != self.slot.default_value())
    }
}

impl SessionOptions {
    /// Refuses every option that is set to something unsupported, all at once. If there is none,
    /// logs one warning that lists the options that are set and have no effect.
    ///
    /// `overrides` is a backend's own declaration, which wins. It is asked by each option's dotted
    /// key, in PopART's spelling.
    pub fn check_effects(
        &self,
        device_type: DeviceType,
        overrides: &dyn Fn(&str) -> Option<Effect>,
    ) -> Result<(), Violations> {
        let mut refused = Vec::new();
        let mut idle: Vec<(&str, Vec<String>)> = Vec::new();
        let popart = Self::default();
        let options = leaves(self).into_iter().zip(leaves(&popart));
        for (leaf, popart) in options.filter(|(leaf, _)| leaf.slot.is_set()) {
            // Undoing one of Paddle's defaults asks for nothing that a plain session does not do.
            let default = popart.slot.value();
            let undoes = leaf.slot.value() == default && leaf.slot.default_value() != default;
            match leaf.effect(device_type, overrides) {
                (Effect::NotSupported(reason), true) if !undoes => {
                    let (key, value) = (&leaf.key, leaf.slot.value().to_string());
                    let value = excerpt(&value);
                    let problem =
                        format!("`{key}` = {value} is not supported on {device_type}: {reason}");
                    refused.push(Violation::new(&problem, "leave it unset"));
                }
                (Effect::NoEffect(reason), _) => {
                    match idle.iter_mut().find(|(r, _)| *r == reason) {
                        Some((_, keys)) => keys.push(leaf.key),
                        None => idle.push((reason, vec![leaf.key])),
                    }
                }
                _ => {}
            }
        }
        for (name, location) in self.tensor_location_settings_override() {
            if location.is_sharded() {
                let problem = format!(
                    "`tensorLocationSettingsOverride` shards \"{}\", but {WHOLE_TENSORS}",
                    excerpt(name.as_str())
                );
                refused.push(Violation::new(&problem, "set only its storage"));
            }
        }
        Violations::refuse(refused)?;
        if !idle.is_empty() {
            let list: Vec<_> = idle
                .iter()
                .map(|(reason, keys)| format!("{} ({reason})", keys.join(", ")))
                .collect();
            tracing::warn!("these options have no effect on {device_type}: {}", list.join("; "));
        }
        Ok(())
    }
}
