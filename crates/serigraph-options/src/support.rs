//! Works out each option's effect on a device, and refuses what is not supported.

use serigraph_core::DeviceType;

use crate::declare::{Leaf, leaves};
use crate::effect::{Effect, NO_SPILLS, NOT_AN_IPU, OBEYED, Support, TRAINING, WHOLE_TENSORS};
use crate::error::excerpt;
use crate::value::Value;
use crate::{SessionOptions, Violation, Violations};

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
