//! Why a device cannot be had.

use serigraph_core::DeviceType;

use crate::ConnectionType;

/// Why a device cannot be had.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum DeviceError {
    #[error(
        "IPUs are unavailable: this machine has no IPU card; \
         use the device type ipu-model to simulate them, or offline-ipu to compile for them"
    )]
    Unavailable,
    #[error(
        "the IPUs asked for ({wanted}) are unavailable: this machine has {found}; \
         ask for those, or use the device type ipu-model"
    )]
    NoMatch { wanted: String, found: String },
    #[error("the device type {0} is unavailable without Graphcore's SDK; use ipu-model")]
    NeedsSdk(DeviceType),
    #[error("the device type {device_type} is unavailable: {cause}")]
    Missing { device_type: DeviceType, cause: String },
    #[error("every IPU that fits the request is in use; release one, or try again later")]
    Busy,
    #[error("there is no {device_type} device {id}; the only id of that type is 0")]
    NoSuchId { device_type: DeviceType, id: usize },
    #[error("`SERIGRAPH_INSTRUCTIONS` is {given:?}; unset it, or set it to one of {known}")]
    UnknownInstructions { given: String, known: String },
    #[error("cannot use {value} {what}; ask for 1 to {most}")]
    OutOfRange { what: &'static str, value: usize, most: usize },
    #[error(
        "the connection type {connection} does not apply to {device_type}; \
         use never for offline-ipu, and always or on-demand for the others"
    )]
    WrongConnection { device_type: DeviceType, connection: ConnectionType },
}

pub(crate) fn in_range(
    what: &'static str,
    value: usize,
    most: usize,
) -> Result<usize, DeviceError> {
    if (1..=most).contains(&value) {
        Ok(value)
    } else {
        Err(DeviceError::OutOfRange { what, value, most })
    }
}
