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
            (_, ErrorKind::Input) => "InputError",
            (_, ErrorKind::Options) => "OptionsError",
            (_, ErrorKind::Model) => "ModelError",
            (_, ErrorKind::Io) => "FileError",
            (_, ErrorKind::Memory) => "BudgetError",
            (_, ErrorKind::Device) => "DeviceError",
            (_, ErrorKind::Training) => "TrainingError",
            (_, ErrorKind::Cancelled) => "CancelledError",
            _ => "InternalError",
        };
        Self::new(class, error)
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
