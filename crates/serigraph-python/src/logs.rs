//! Hands `tracing`'s events to `logging`.
//!
//! They wait until the call that made them returns. A thread that took the interpreter's lock while it
//! held one of ours could deadlock, and a helper that took it during shutdown would never come back.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, Once};

use pyo3::prelude::*;
use serigraph::device::threads::lock;
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

/// Each with its level in `logging`.
static RECORDS: Mutex<Vec<(u8, String)>> = Mutex::new(Vec::new());
static HAS_RECORDS: AtomicBool = AtomicBool::new(false);

/// It is given each record in one write.
struct Queue(u8);

impl io::Write for Queue {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        lock(&RECORDS).push((self.0, String::from_utf8_lossy(bytes).trim().into()));
        HAS_RECORDS.store(true, Relaxed);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl MakeWriter<'_> for Queue {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        Self(self.0)
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Self {
        Self(match *event.level() {
            Level::ERROR => 40,
            Level::WARN => 30,
            Level::INFO => 20,
            _ => self.0,
        })
    }
}

/// Not on import, since the command line brings its own subscriber.
pub(crate) fn collect() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let subscriber =
            tracing_subscriber::fmt().with_max_level(Level::DEBUG).with_writer(Queue(10));
        subscriber.with_level(false).with_target(false).without_time().init();
    });
}

pub(crate) fn forward(py: Python<'_>) -> PyResult<()> {
    if !(HAS_RECORDS.load(Relaxed) && HAS_RECORDS.swap(false, Relaxed)) {
        return Ok(());
    }
    let records = std::mem::take(&mut *lock(&RECORDS));
    let logger = py.import("logging")?.call_method1("getLogger", ("serigraph",))?;
    records.into_iter().try_for_each(|record| logger.call_method1("log", record).map(drop))
}
