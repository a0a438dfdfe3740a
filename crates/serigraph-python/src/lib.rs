//! The extension module `serigraph._native`. The package around it, in `python/serigraph`, is what
//! users call, and `_native.pyi` there declares this module.

#![cfg(feature = "python")]

mod arrays;
mod call;
mod dtypes;
mod error;
mod interrupt;
mod logs;
mod model;
mod options;
mod session;
mod sharding;
mod system;
mod tasks;
mod texts;
mod trainer;
mod tuning;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::call::{after_fork_in_child, after_fork_in_parent, before_fork, panic};
    #[pymodule_export]
    use crate::dtypes::{convert_dtype, dtype_members};
    #[pymodule_export]
    use crate::interrupt::{Cancel, set_main_thread};
    #[pymodule_export]
    use crate::model::resave;
    #[pymodule_export]
    use crate::options::Options;
    #[pymodule_export]
    use crate::session::{Executor, Profile, Session};
    #[pymodule_export]
    use crate::sharding::{AxisSplit, ShardTensorInfo, ShardingPlan};
    #[pymodule_export]
    use crate::system::{command, devices, download};
    #[pymodule_export]
    use crate::tasks::{Generator, Transcriber};
    #[pymodule_export]
    use crate::texts::TextTask;
    #[pymodule_export]
    use crate::trainer::Trainer;
    #[pymodule_export]
    use crate::tuning::{evaluate, tune};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
