//! The memory of the machine, and of the container, service or job that the process may be in.

mod cgroup;

use std::path::Path;
use std::sync::LazyLock;

use sysinfo::System;

use self::cgroup::Groups;
use crate::Error;

struct Machine {
    memory: u64,
    swap: u64,
}

static MACHINE: LazyLock<Machine> = LazyLock::new(|| {
    let mut system = System::new();
    system.refresh_memory();
    // A system that does not say gives 0.
    let memory = Some(system.total_memory()).filter(|&bytes| bytes > 0).unwrap_or(u64::MAX);
    Machine { memory, swap: system.total_swap() }
});

/// The memory and swap of the machine, or of the process's control groups if they allow less.
static MEMORY: LazyLock<u64> =
    LazyLock::new(|| Groups::read(Path::new("/")).capacity(MACHINE.memory, MACHINE.swap));

/// What the process's control groups have left, if any has a limit.
pub fn container_room() -> Option<u64> {
    Groups::read(Path::new("/")).room(MACHINE.memory)
}

/// Returns the allocator's free pages to the system. Only glibc keeps many.
#[allow(unsafe_code, reason = "calls the C library")]
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        // SAFETY: this is glibc's declaration, and any thread may call it with any number.
        unsafe extern "C" {
            safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
        }
        malloc_trim(0);
    }
}

pub fn page_bytes() -> u64 {
    #[cfg(target_os = "linux")]
    return rustix::param::page_size() as u64;
    #[cfg(not(target_os = "linux"))]
    return 64 << 10;
}

/// The most that the process could ever hold.
pub(crate) fn capacity() -> u64 {
    *MEMORY
}

/// Refuses what the memory could never hold, before the system kills the process for it.
pub fn check_fits(needed: u64) -> Result<(), Error> {
    if needed > *MEMORY { Err(Error::HostMemory { needed, available: *MEMORY }) } else { Ok(()) }
}
