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
//! A `Trainer` fine-tunes a model. Several sessions can share the threads and the budget of one [`Executor`].
//!
//! A session can [export](Session::export) what it compiled as an [`Executable`].
//!
//! The crates below this one are re-exported as modules, and each can also be used alone.

mod session;

pub use serigraph_cluster::Cluster;
pub use serigraph_compiler::{CompileError, Shortfall, SplitReason};
pub use serigraph_core as core;
pub use serigraph_core::{DType, DeviceType, Tensor, TensorInfo, TensorView};
pub use serigraph_cpu as cpu;
#[cfg(feature = "cuda")]
pub use serigraph_cuda as cuda;
pub use serigraph_device as device;
pub use serigraph_engine_options as engine_options;
pub use serigraph_graph as graph;
pub use serigraph_onnx as onnx;
pub use serigraph_onnx::{Dim, Labels, Metadata, Model, Reason, TensorSpec, Tie};
pub use serigraph_options as options;
pub use serigraph_options::SessionOptions;
pub use serigraph_report::Report;
pub use serigraph_runtime::{
    CallbackError, CheckpointFault, ClusterError, Defect, Error, ErrorKind, Executable, Executor,
    Input, Outputs, Plan, Profile, RankPlan, Segments, Sink, Source, StagePlan, StepTime,
    UnknownSize,
};
pub use serigraph_sharding as sharding;
#[cfg(feature = "train")]
pub use serigraph_train::{Loss, Optimizer, TrainError};
#[cfg(feature = "train")]
pub use serigraph_trainer::{LeftAlone, Outcome, Trainer, TrainerBuilder, TrainingPlan};
pub use session::{RandomState, Request, Session, SessionBuilder, Stream};
