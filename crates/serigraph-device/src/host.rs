//! What the host's processor offers this process.

use std::num::NonZero;
use std::thread;

use serigraph_core::Capabilities;

/// The threads that can run at once, within the affinity mask and any cgroup CPU quota.
pub(crate) fn threads() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}

#[cfg(target_arch = "x86_64")]
pub(crate) fn capabilities() -> Capabilities {
    macro_rules! has {
        ($($feature:tt),*) => { $(std::arch::is_x86_feature_detected!($feature))&&* };
    }
    let mut found = Capabilities::empty();
    found.set(Capabilities::AVX2, has!("avx2", "fma", "f16c"));
    found.set(Capabilities::AVX512, has!("avx512f", "avx512vl", "avx512bw", "avx512dq"));
    let is_wide = found.contains(Capabilities::AVX512);
    found.set(Capabilities::BYTE_DOTS, if is_wide { has!("avx512vnni") } else { has!("avxvnni") });
    found
}

#[cfg(target_arch = "aarch64")]
pub(crate) fn capabilities() -> Capabilities {
    let mut found = Capabilities::NEON;
    found.set(Capabilities::BYTE_DOTS, std::arch::is_aarch64_feature_detected!("dotprod"));
    found
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub(crate) fn capabilities() -> Capabilities {
    Capabilities::empty()
}
