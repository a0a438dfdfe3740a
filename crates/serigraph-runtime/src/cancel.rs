//! A caller's wish to stop a run.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, MutexGuard, PoisonError};
use std::time::Duration;

use crate::Error;

/// How often a caller who waits looks at its flag.
const POLL: Duration = Duration::from_millis(2);

#[derive(Clone, Default)]
pub struct Cancel(pub Option<Arc<AtomicBool>>);

impl Cancel {
    pub fn check(&self) -> Result<(), Error> {
        let cancelled = self.0.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed));
        if cancelled { Err(Error::Cancelled) } else { Ok(()) }
    }

    /// Waits for `event`, but only a while if the run could be cancelled meanwhile.
    pub fn wait<'a, T>(
        &self,
        event: &Condvar,
        guard: MutexGuard<'a, T>,
    ) -> Result<MutexGuard<'a, T>, Error> {
        self.check()?;
        Ok(match self.0 {
            Some(_) => event.wait_timeout(guard, POLL).unwrap_or_else(PoisonError::into_inner).0,
            None => event.wait(guard).unwrap_or_else(PoisonError::into_inner),
        })
    }
}
