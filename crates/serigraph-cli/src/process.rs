//! What the process itself takes of a memory budget.

use std::fs;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

/// Its stack, and its heap before a model is opened.
const OWN_BYTES: u64 = 1 << 20;

/// Where the system does not list the mappings.
const USUAL_CODE_BYTES: u64 = 16 << 20;

/// A run brings in at most 66% of the program and its libraries, since much is for other commands
/// and devices. This is the part that is counted, in percent.
const USED_CODE: u64 = 71;

/// What a request to the hub leaves resident: the code of TLS, and the heap of the certificates. It
/// counts even offline, so that a budget holds either way.
pub(crate) const HUB_BYTES: u64 = 4 << 20;

/// The code of tokenizers, templates and sound, which only the tasks bring in.
pub(crate) const TASK_BYTES: u64 = 3 << 20;

static FURTHER_BYTES: AtomicU64 = AtomicU64::new(0);

/// Adds to the baseline.
pub(crate) fn count(bytes: u64) {
    FURTHER_BYTES.fetch_add(bytes, Ordering::Relaxed);
}

/// What the process may hold without a model. It must first be asked before any model is mapped. What it
/// does hold varies from run to run, and a budget that a refusal named must work.
pub(crate) fn baseline_bytes() -> u64 {
    static BYTES: LazyLock<u64> = LazyLock::new(from_mappings);
    *BYTES + FURTHER_BYTES.load(Ordering::Relaxed)
}

fn from_mappings() -> u64 {
    let size = |line: &str| {
        let mut fields = line.split_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let is_code = fields.next()?.starts_with('r') && fields.nth(3)?.starts_with('/');
        let [start, end] = [start, end].map(|address| u64::from_str_radix(address, 16).ok());
        is_code.then_some(end? - start?)
    };
    let maps = fs::read("/proc/self/maps").map(|maps| String::from_utf8_lossy(&maps).into_owned());
    OWN_BYTES
        + maps.map_or(USUAL_CODE_BYTES, |maps| maps.lines().filter_map(size).sum()) * USED_CODE
            / 100
}

/// The most that has been resident so far, where the system tells.
pub(crate) fn peak_bytes() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"))?;
    Some(kib.trim().parse::<u64>().ok()? << 10)
}
