//! The machine code and packed weights that an executable saves a session from making.
//!
//! Nothing here is decoded. A session plans as it always does, and looks up each program and each
//! weight that it arrives at by its serialised bytes. So it never runs a step that it would not
//! have made itself.

use serde::Serialize;
use serigraph_core::{DeviceType, Target};
use serigraph_options::{Fingerprint, SessionOptions};

use super::metadata::Maker;
use crate::config::Config;
use crate::store::container::SectionMap;

pub fn key(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("every sequence in a program has a known length")
}

/// The fingerprint of all but the threads, which a program takes as they come, and the choice of
/// devices, which is judged by the target that it gives.
pub(super) fn fingerprint(options: &SessionOptions) -> Fingerprint {
    let mut rest = options.clone();
    rest.set_device_type(None);
    let unset = rest.set_threads(None).and_then(|rest| rest.set_device_count(None));
    unset.expect("unset is within any range").fingerprint()
}

pub(crate) struct Precompiled {
    /// The executable, in words.
    pub(super) file: String,
    pub(crate) code: SectionMap,
    pub(crate) weights: SectionMap,
    /// Why a program is not found.
    pub(super) mismatch: String,
}

impl Precompiled {
    /// Drops what `config` would not make the same as `maker` did, under options with `fingerprint`.
    pub(super) fn keep_for(&mut self, config: &Config, maker: &Maker, options: Fingerprint) {
        let own = Maker::of(config);
        let backend = |maker: &Maker| format!("{} {}", maker.backend, maker.backend_version);
        // The number of devices and their memory only steer the plan.
        let chip = |t: &Target| {
            let runs_on = match t.device_type() {
                DeviceType::OfflineIpu => DeviceType::IpuModel,
                other => other,
            };
            (runs_on, t.architecture().to_owned(), t.tiles(), t.capabilities())
        };
        if (&maker.release, &maker.build, backend(maker))
            != (&own.release, &own.build, backend(&own))
        {
            self.weights.clear();
        }
        self.mismatch = if self.code.is_empty() {
            "it holds no program".into()
        } else if maker.release != own.release {
            format!("it was compiled by release {}", maker.release)
        } else if maker.build != own.build {
            "it was compiled by another build of this release".into()
        } else if chip(&maker.target) != chip(&own.target) {
            format!("it was compiled for {}", maker.target)
        } else if backend(maker) != backend(&own) {
            format!("it was compiled by the backend {}", backend(maker))
        } else if options != fingerprint(&config.options) || maker.engine_flags != own.engine_flags
        {
            "it was compiled with other options".into()
        } else {
            return;
        };
        self.code.clear();
    }

    /// Logs that a program had to be compiled, and returns why.
    pub(crate) fn report_rebuild(&self) -> String {
        let why = self.mismatch.escape_debug();
        tracing::warn!("{} is rebuilt from the model that it carries: {why}", self.file);
        self.mismatch.clone()
    }
}
