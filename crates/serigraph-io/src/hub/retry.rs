//! How often, and after how long, a request is made again.

use std::thread;
use std::time::Duration;

use super::Fault;

const MOST_RETRIES: u32 = 5;

/// The hub's quotas last five minutes. A longer wait than that is the user's to choose.
const LONGEST_WAIT: Duration = Duration::from_secs(300);

pub(super) struct Retries {
    first_wait: Duration,
    used: u32,
}

impl Retries {
    pub(super) fn new(first_wait: Duration) -> Self {
        Self { first_wait, used: 0 }
    }

    /// Starts the count again, since the last attempt got further than any before it.
    pub(super) fn renew(&mut self) {
        self.used = 0;
    }

    /// Waits for the next attempt, or gives the `fault` back if there is to be none.
    pub(super) fn wait_after(&mut self, fault: Fault) -> Result<(), Fault> {
        let wait = match fault {
            Fault::Status { wait: Some(asked), .. } => asked,
            _ => self.first_wait.saturating_mul(1 << self.used).min(LONGEST_WAIT),
        };
        if !fault.may_pass() || self.used == MOST_RETRIES || wait > LONGEST_WAIT {
            return Err(fault);
        }
        self.used += 1;
        tracing::warn!("{}; trying again in {wait:.1?}", fault.cause());
        thread::sleep(wait);
        Ok(())
    }
}
