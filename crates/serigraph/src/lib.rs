//! Compiles and runs ONNX models.
//!
//! A [`Session`] holds one model on one group of devices. It compiles for each new set of input shapes that
//! it meets, and all its programs share one copy of the packed weights.
//!
//! ```no_run
//! use serigraph::{Session, SessionOptions, Tensor};
//!
//! let mut options = SessionOptions::default();
//! options.set("threads", "4")?;
//! let session = Session::builder().options(options).open("digits.onnx")?;
//!
//! let image = Tensor::new([1, 1, 8, 8], vec![0.0f32; 64])?;
//! let outputs = session.run([("image", &image)])?;
//! println!("{:?}", outputs.get("logits")?.as_slice::<f32>()?);
//! # Ok::<(), serigraph::Error>(())
//! ```
//!
//! A [`Trainer`] fine-tunes a model.
//!
//! A session can [export](Session::export) what it compiled as an [`Executable`].
//!
//! The crates below this one are re-exported as modules, and each can also be used alone.

mod backends;
mod budget;
mod builder;
mod cache;
mod callback;
mod checksum;
mod cluster;
mod container;
mod dispatch;
mod drawing;
mod error;
mod executable;
mod flow;
mod gate;
mod host;
mod independent;
mod input;
mod lanes;
mod largest;
mod loaded;
mod outputs;
mod packed;
mod plan;
mod profile;
mod progress;
mod replaced;
mod report;
mod request;
mod session;
mod specialize;
mod stream;
mod synthetic;
mod total;
mod train;
mod turns;
mod words;

#[doc(hidden)]
pub use backends::{backend_for, device_manager};
pub use builder::SessionBuilder;
#[doc(hidden)]
pub use builder::derive_engine_options;
#[doc(hidden)]
pub use cache::{CacheEntry, CacheFolder, EntryKind, cache_folder};
pub use callback::CallbackError;
pub use cluster::{Cluster, ClusterError, RankPlan};
pub use error::Error;
pub use executable::{Defect, Executable};
pub use input::{Input, Source};
pub use outputs::Outputs;
pub use plan::{Plan, StagePlan};
pub use profile::{Profile, StepTime};
pub use report::Report;
pub use request::{Request, Sink};
pub use serigraph_compiler::{CompileError, Shortfall, SplitReason};
pub use serigraph_core::{DType, DeviceType, Tensor, TensorInfo, TensorView};
#[doc(hidden)]
pub use serigraph_onnx::Draft;
pub use serigraph_onnx::{Dim, Model, Reason, TensorSpec, Tie};
pub use serigraph_options::SessionOptions;
pub use serigraph_train::{Loss, Optimizer, TrainError};
#[doc(hidden)]
pub use serigraph_train::{class_axis, ends_in_sigmoid};
pub use session::{RandomState, Session};
pub use stream::Stream;
pub use train::{CheckpointFault, LeftAlone, Outcome, Trainer, TrainerBuilder, TrainingPlan};
pub use {
    serigraph_core as core, serigraph_cpu as cpu, serigraph_cuda as cuda,
    serigraph_device as device, serigraph_engine_options as engine_options,
    serigraph_graph as graph, serigraph_onnx as onnx, serigraph_options as options,
    serigraph_sharding as sharding,
};
