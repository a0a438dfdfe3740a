//! Engine flags: the channel through which session options configure a runtime.
//!
//! [`EngineOptions::derive`] turns session options and a target into the flags that PopART would
//! hand to Poplar. Flags are strings, and are set in this order, a later one winning:
//!
//! | When | Flags |
//! |-|-|
//! | Always | `debug.retainDebugInformation=false` |
//! | Always | `exchange.enablePrefetch`, from `enablePrefetchDatastreams` |
//! | Prefetch is on | `exchange.streamBufferOverlap=hostRearrangeOnly` |
//! | Replicas are distributed | `target.syncReplicasIndependently=true`, `target.firstRuntimeReplica` from `globalReplicaOffset`, `target.numberRuntimeReplica` from `replicatedGraphCount` |
//! | Always | `target.deterministicWorkers`, from `enableStochasticRounding` |
//! | Always | Every entry of `engineOptions` |
//! | [On request](EngineOptions::with_overrides) | Every entry of a `POPLAR_ENGINE_OPTIONS` object |
//!
//! Serigraph's runtime reads [`exchange.enablePrefetch`](EngineOptions::prefetch),
//! [`target.deterministicWorkers`](EngineOptions::deterministic_workers),
//! [`target.syncMethod`](EngineOptions::sync_method),
//! [`opt.maxCompilationThreads`](EngineOptions::max_compilation_threads) and the two flags of the
//! [replica range](EngineOptions::runtime_replicas). Their values are checked.
//! Any other flag is carried along unchecked, and none lifts a memory limit:
//! `debug.allowOutOfMemory` is never read.
//!
//! ```
//! use serigraph_core::{DeviceType, IpuVersion, Target};
//! use serigraph_engine_options::{EngineOptions, FlagSource, SyncMethod};
//! use serigraph_options::SessionOptions;
//!
//! let options = SessionOptions::from_toml(
//!     r#"
//!     enableStochasticRounding = true
//!     enableReplicatedGraphs = true
//!     replicatedGraphCount = 2
//!     engineOptions = { "target.syncMethod" = "polling" }
//!     "#,
//! )?;
//! let target = Target::ipu(DeviceType::OfflineIpu, IpuVersion::Ipu2, 2);
//! let engine = EngineOptions::derive(&options, &target)?;
//!
//! assert_eq!(engine.global_replication_factor(), 2);
//! assert_eq!(engine.sync_method(), SyncMethod::Polling);
//!
//! let flag = engine.flag("target.deterministicWorkers").unwrap();
//! assert_eq!(flag.value(), "true");
//! assert_eq!(flag.source(), FlagSource::Derived("enableStochasticRounding"));
//! assert!(flag.is_read());
//!
//! // What `POPLAR_ENGINE_OPTIONS` holds wins over everything.
//! let engine = engine.with_overrides(r#"{"target.deterministicWorkers": "false"}"#)?;
//! assert!(!engine.deterministic_workers());
//! assert!(engine.to_json().contains(r#""exchange.enablePrefetch":"true""#));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod engine;
mod error;
mod flag;
mod runtime;

pub use engine::EngineOptions;
pub use error::EngineOptionsError;
pub use flag::{Flag, FlagSource};
pub use runtime::SyncMethod;
