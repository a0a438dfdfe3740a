//! PopART's session options: typed, readable from TOML and JSON, validated and fingerprinted.
//!
//! Each option is declared once. Its accessors, both spellings of its key, its help, its
//! [`Effect`] and its part in the [`Fingerprint`] all follow from that declaration.
//!
//! ```
//! use serigraph_core::DeviceType;
//! use serigraph_options::{Facts, SessionOptions};
//!
//! let mut options = SessionOptions::from_toml(
//!     r#"
//!     outlineThreshold = -inf
//!     batch_serialization_settings.factor = 4   # Paddle's spelling works too
//!     engineOptions = { "target.syncMethod" = "polling" }
//!     "#,
//! )?;
//! options.set("threads", "2")?; // as `--set threads=2` does
//! options.set_constant_weights(false);
//!
//! assert_eq!(options.batch_serialization_settings().factor(), 4);
//! assert!(options.is_set("threads") && !options.is_set("enablePipelining"));
//! assert_eq!(SessionOptions::from_json(&options.to_json())?, options);
//!
//! // What a runtime does with them: the rules, then what its device makes of each option.
//! options.validate()?;
//! options.check_effects(DeviceType::Cpu, &|_| None)?; // warns about `outlineThreshold`
//! options.check_facts(&Facts::new().training(false).device_count(1))?;
//!
//! // A path does not change the program, so it does not change the fingerprint.
//! let fingerprint = options.fingerprint();
//! assert_eq!(options.set_cache_path("elsewhere").fingerprint(), fingerprint);
//!
//! // Every broken rule is reported at once.
//! options.set_replicated_graph_count(4)?.set_enable_explicit_main_loops(true);
//! assert_eq!(options.validate().unwrap_err().as_slice().len(), 2);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! An option always holds a value of its own type and range: a reader or a setter refuses any
//! other with an [`OptionsError`]. Rules between options are checked later, as [`Violations`].
//!
//! [`DataFlow`] says which tensors a session returns, and how often. The crate never reads the
//! process environment, and warns through `tracing`.

mod choice;
mod codec;
mod data_flow;
mod declare;
mod derived;
mod effect;
mod enums;
mod error;
mod facts;
mod fingerprint;
mod input;
mod listing;
mod load;
mod location;
mod paddle;
mod placement;
#[cfg(test)]
mod reference;
mod return_type;
mod role;
mod rules;
mod serialize;
mod session;
mod settings;
mod size;
mod support;
mod training;
mod value;
mod violation;

pub use choice::UnknownVariant;
pub use data_flow::{Anchor, DataFlow};
pub use derived::{Pipelining, StreamKind};
pub use effect::Effect;
pub use enums::*;
pub use error::{DataFlowError, OptionsError, Problem, ProblemKind};
pub use facts::Facts;
pub use fingerprint::Fingerprint;
pub use listing::OptionInfo;
pub use location::{CommGroup, ReplicaGrouping, TensorLocation, TensorLocationSettings};
pub use paddle::{PaddleRuntimeOptions, PaddleSettings};
pub use return_type::AnchorReturnType;
pub use session::SessionOptions;
pub use settings::{
    AccumulateOuterFragmentSettings, AutodiffSettings, AutomaticLossScalingSettings,
    BatchSerializationSettings, DeveloperSettings, ExecutionPhaseSettings, ExperimentalSettings,
    ReplicatedCollectivesSettings,
};
pub use size::{BadSize, ByteSize};
pub use training::effect_in_training;
pub use value::OptionValue;
pub use violation::{Violation, Violations};
