//! Devices, downloads and the command line.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use pyo3::prelude::*;
use serde_json::json;
use serigraph::device::Environment;
use serigraph::device::threads::lock;
use serigraph_io::hub::{Hub, HubError};
use serigraph_runtime::backends::device_manager;

use crate::call::call;
use crate::error::Failure;

/// How often a download looks for a Ctrl-C.
const POLL: Duration = Duration::from_millis(50);

/// As JSON.
#[pyfunction]
pub(crate) fn devices(py: Python<'_>) -> PyResult<String> {
    call(py, || Ok(json!(device_manager(Environment::from_process()).devices()).to_string()))
}

/// The file that `reference` names. After a Ctrl-C it goes on into the cache, while the process lasts.
#[pyfunction]
pub(crate) fn download(py: Python<'_>, reference: String) -> PyResult<PathBuf> {
    let (send, done) = mpsc::channel();
    let fetch = move || -> Result<_, HubError> { Hub::from_env()?.model(&reference.parse()?) };
    crate::logs::collect();
    thread::Builder::new().spawn(move || send.send(fetch()).unwrap_or_default())?;
    let done = Mutex::new(done);
    loop {
        let found = call(py, || match lock(&done).recv_timeout(POLL) {
            Ok(outcome) => Ok(Some(outcome?)),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => Err(Failure::of_panic(&"the download stopped")),
        });
        match found? {
            Some(path) => return Ok(path),
            None => py.check_signals()?,
        }
    }
}

#[pyfunction]
pub(crate) fn command(arguments: Vec<OsString>, held_bytes: u64) -> u8 {
    let status = serigraph_cli::main(arguments, held_bytes);
    // Rust flushes at exit only where it started the process.
    io::stdout().flush().unwrap_or_default();
    status
}
