//! Calls a caller's code, so that its failure ends one run and nothing else.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{CallbackError, Error};

/// Gives an error or a panic in `callback` as an error, in which `what` names the callback.
pub fn guarded<T>(
    what: impl FnOnce() -> String,
    callback: impl FnOnce() -> Result<T, CallbackError>,
) -> Result<T, Error> {
    match catch_unwind(AssertUnwindSafe(callback)) {
        Ok(outcome) => outcome.map_err(|error| Error::Callback { what: what(), error }),
        Err(panic) => {
            let formatted = panic.downcast_ref::<String>().map(String::as_str);
            let message = formatted.or(panic.downcast_ref().copied()).unwrap_or("no message");
            Err(Error::CallbackPanic { what: what(), message: message.into() })
        }
    }
}
