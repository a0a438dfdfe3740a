//! The memory of the machine, and of the container, service or job that the process may be in.

mod cgroup;

use std::path::Path;
use std::sync::LazyLock;

use serigraph_core::{DeviceType, TensorInfo};
use sysinfo::System;

use self::cgroup::Groups;
use crate::builder::Setup;
use crate::lanes::Lanes;
use crate::{Error, Plan};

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
pub(crate) fn container_room() -> Option<u64> {
    Groups::read(Path::new("/")).room(MACHINE.memory)
}

/// Returns the allocator's free pages to the system. Only glibc keeps many.
#[allow(unsafe_code, reason = "calls the C library")]
pub(crate) fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        // SAFETY: this is glibc's declaration, and any thread may call it with any number.
        unsafe extern "C" {
            safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
        }
        malloc_trim(0);
    }
}

pub(crate) fn page_bytes() -> u64 {
    #[cfg(target_os = "linux")]
    return rustix::param::page_size() as u64;
    #[cfg(not(target_os = "linux"))]
    return 64 << 10;
}

/// Refuses a run that the memory could never hold, before the system kills it for that.
pub(crate) fn check_memory(
    plan: &Plan,
    outputs: &[TensorInfo],
    lanes: Lanes,
    setup: &Setup,
) -> Result<(), Error> {
    let in_files = setup.budget.keeps_weights_in_files();
    let mut needed =
        if in_files { plan.resident_weight_bytes } else { plan.packed_weight_bytes } as u64;
    if setup.device.target().device_type() != DeviceType::OfflineIpu {
        let outputs = outputs.iter().map(|info| info.bytes() as u64);
        needed = outputs.fold(needed, u64::saturating_add).saturating_add(lanes.host_bytes);
    }
    check_fits(needed)
}

pub(crate) fn check_fits(needed: u64) -> Result<(), Error> {
    if needed > *MEMORY { Err(Error::HostMemory { needed, available: *MEMORY }) } else { Ok(()) }
}
