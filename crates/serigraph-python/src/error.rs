//! Turns errors into the classes of `serigraph.errors`.

use std::any::Any;
use std::convert::Infallible;
use std::fmt::Display;
use std::io;

use pyo3::prelude::*;
use serigraph::core::{DTypeError, TensorError, UnknownName};
use serigraph::onnx::OnnxError;
use serigraph::options::{OptionsError, Violations};
use serigraph::sharding::ShardingError;
use serigraph::{Error, ErrorKind};
use serigraph_io::hub::HubError;
use serigraph_tasks::TaskError;

/// An exception that can be made without the interpreter.
pub(crate) struct Failure {
    class: &'static str,
    message: String,
}

impl Failure {
    pub(crate) fn new(class: &'static str, message: impl Display) -> Self {
        Self { class, message: message.to_string() }
    }

    pub(crate) fn of_panic(panic: &(dyn Any + Send)) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("it gave no message");
        Self::new(
            "InternalError",
            format!("Serigraph panicked: {text}; please report this as a bug"),
        )
    }

    pub(crate) fn is_cancellation(&self) -> bool {
        self.class == "CancelledError"
    }
}

impl From<Failure> for PyErr {
    fn from(Failure { class, message }: Failure) -> Self {
        Python::attach(|py| {
            let made =
                py.import("serigraph.errors").and_then(|all| all.call_method1(class, (message,)));
            made.map_or_else(|error| error, Self::from_value)
        })
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let class = match (&error, error.kind()) {
            (Error::Model(OnnxError::NotOnnx { .. }), _) => "NotAModelError",
            (Error::Model(OnnxError::UnsupportedOperators { .. } | OnnxError::Opset { .. }), _) => {
                "UnsupportedError"
            }
            (Error::Model(OnnxError::Read { error, .. }), _)
                if error.kind() == io::ErrorKind::NotFound =>
            {
                "MissingFileError"
            }
            (_, kind) => class_of(kind),
        };
        Self::new(class, error)
    }
}

fn class_of(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::Input => "InputError",
        ErrorKind::Options => "OptionsError",
        ErrorKind::Model => "ModelError",
        ErrorKind::Io => "FileError",
        ErrorKind::Memory => "BudgetError",
        ErrorKind::Device => "DeviceError",
        ErrorKind::Training => "TrainingError",
        ErrorKind::Cancelled => "CancelledError",
        _ => "InternalError",
    }
}

impl From<TaskError> for Failure {
    fn from(error: TaskError) -> Self {
        match error {
            TaskError::Session(error) => error.into(),
            TaskError::Hub(error) => error.into(),
            TaskError::Read { error: ref cause, .. } if cause.kind() == io::ErrorKind::NotFound => {
                Self::new("MissingFileError", error)
            }
            _ => Self::new(class_of(error.kind()), error),
        }
    }
}

macro_rules! failures {
    ($($error:ty $(=> $class:literal)?),*) => {$(
        impl From<$error> for Failure {
            fn from(error: $error) -> Self {
                failures!(@make error $($class)?)
            }
        }
    )*};
    (@make $error:ident) => { Error::from($error).into() };
    (@make $error:ident $class:literal) => { Self::new($class, $error) };
}

failures!(
    OnnxError, OptionsError, TensorError, Violations,
    DTypeError => "InputError", UnknownName => "InputError", ShardingError => "InputError", HubError => "DownloadError"
);

impl From<Infallible> for Failure {
    fn from(never: Infallible) -> Self {
        match never {}
    }
}
