//! Tells a caller how far a compilation has come.

use std::sync::{Arc, Mutex};

use serigraph_device::threads::lock;

use crate::Error;
use crate::callback::guarded;

pub type ProgressCallback = Arc<dyn Fn(usize, usize) + Send + Sync>;

/// The share of a first compilation that comes before the weights are packed.
const PLANNING: f64 = 0.2;

/// Calls a progress callback.
pub fn tell(report: impl FnOnce(usize, usize), done: usize, of: usize) -> Result<(), Error> {
    let call = || {
        report(done, of);
        Ok(())
    };
    guarded(|| "the progress callback".into(), call)
}

/// The progress of a session's compilations.
pub struct CompileProgress {
    report: Option<ProgressCallback>,
    total: usize,
    /// The least count that is news, or how the callback failed.
    next: Mutex<Result<usize, Error>>,
}

impl CompileProgress {
    pub fn new(report: Option<ProgressCallback>, total: usize) -> Self {
        Self { report, total, next: Mutex::new(Ok(0)) }
    }

    /// Whether anybody is told, so that compilations must come one at a time.
    pub fn is_watched(&self) -> bool {
        self.report.is_some()
    }

    /// Reports the start and the end of `compile`, and any failure of the callback in between.
    pub fn during<T>(&self, compile: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        self.reach(0);
        let compiled = compile().inspect(|_| self.reach(self.total));
        std::mem::replace(&mut *lock(&self.next), Ok(0)).and(compiled)
    }

    /// The plan is made, and `done` of `total` bytes of weights are packed. Any thread may say so,
    /// in any order: the count never goes back.
    pub fn packed(&self, done: usize, total: usize) {
        let share = PLANNING + (1.0 - PLANNING) * done as f64 / total.max(1) as f64;
        self.reach(((share * self.total as f64) as usize).min(self.total - 1));
    }

    fn reach(&self, count: usize) {
        let Some(report) = &self.report else { return };
        let mut next = lock(&self.next);
        if next.as_ref().is_ok_and(|&next| count >= next) {
            *next = tell(&**report, count, self.total).map(|()| count + 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_count_only_rises_and_is_complete_only_at_the_end() {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let record = seen.clone();
        let report = move |done, _| lock(&record).push(done);
        let progress = CompileProgress::new(Some(Arc::new(report)), 10);
        for _ in 0..2 {
            let pack = || [0, 2, 1, 2, 4].map(|done| progress.packed(done, 4));
            progress.during(|| Ok(pack())).unwrap();
            assert_eq!(std::mem::take(&mut *lock(&seen)), [0, 2, 6, 9, 10]);
        }
    }
}
