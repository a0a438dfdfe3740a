//! What an option does on a device: obeyed, no effect, or not supported.

use std::fmt;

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
pub(crate) const WHOLE_TENSORS: &str = "each replica keeps its tensors whole";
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
