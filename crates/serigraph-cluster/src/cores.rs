//! How the ranks on one host share its cores.

use std::num::NonZero;
use std::{env, thread};

use serigraph_runtime::Error;
use sysinfo::System;

use super::Ranks;

/// A rank's part of its host.
#[derive(Clone, Copy)]
pub(super) struct Seat {
    pub(super) threads: usize,
    /// The ranks on the host, this one included.
    pub(super) neighbours: usize,
}

/// A host's name, and the cores that a rank may run on: none where the system does not tell.
type Affinity = (String, Vec<usize>);

/// Open MPI passes on these parameters where its user chose how to place the ranks.
const PLACEMENTS: [&str; 5] = [
    "OMPI_MCA_hwloc_base_binding_policy",
    "OMPI_MCA_hwloc_base_cpu_list",
    "OMPI_MCA_hwloc_base_cpu_set",
    "OMPI_MCA_orte_rankfile",
    "OMPI_MCA_rmaps_base_cpus_per_rank",
];

impl Seat {
    pub(super) fn take(cluster: &Ranks) -> Result<Self, Error> {
        let local = env::var("OMPI_COMM_WORLD_LOCAL_SIZE").ok().and_then(|n| n.parse().ok());
        if let Some(local) = local.filter(|_| cluster.ranks() <= 2 && is_bound_by_default()) {
            affinity::widen(local);
        }
        let own: Affinity = (System::host_name().unwrap_or_default(), affinity::cores());
        let all = cluster.share(&serigraph_runtime::store::executable::key(&own))?;
        let all = Vec::from_iter(all.iter().filter_map(|bytes| postcard::from_bytes(bytes).ok()));
        Ok(Self::among(&own, &all, thread::available_parallelism().map_or(1, NonZero::get)))
    }

    /// The `available` threads are divided by the ranks that can run on any of `own` cores.
    fn among(own: &Affinity, all: &[Affinity], available: usize) -> Self {
        let neighbours = all.iter().filter(|(host, _)| *host == own.0);
        let meets =
            |(_, cores): &&Affinity| cores.is_empty() || cores.iter().any(|c| own.1.contains(c));
        let threads = available / neighbours.clone().filter(meets).count().max(1);
        Self { threads: threads.max(1), neighbours: neighbours.count().max(1) }
    }
}

/// In a job of two ranks, Open MPI's default gives each a single core, even on a host of its own.
fn is_bound_by_default() -> bool {
    let mapping = env::var("OMPI_MCA_rmaps_base_mapping_policy").unwrap_or_default();
    env::var_os("OMPI_MCA_orte_bound_at_launch").is_some()
        && !mapping.to_lowercase().contains("pe=")
        && PLACEMENTS.iter().all(|name| env::var_os(name).is_none())
}

#[cfg(target_os = "linux")]
mod affinity {
    use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};

    pub(super) fn cores() -> Vec<usize> {
        let set = sched_getaffinity(None).unwrap_or_default();
        (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect()
    }

    /// Frees this thread to run wherever its launcher may, if `local` ranks would each have more
    /// cores that way.
    pub(super) fn widen(local: usize) {
        let launcher = Pid::from_raw(std::os::unix::process::parent_id() as i32);
        if let Ok(all) = sched_getaffinity(launcher)
            && all.count() as usize / local.max(1) > cores().len()
        {
            // Where this is not allowed, the rank keeps what it has.
            let _ = sched_setaffinity(None, &all);
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod affinity {
    pub(super) fn cores() -> Vec<usize> {
        Vec::new()
    }

    pub(super) fn widen(_: usize) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_divide_the_cores_that_they_have_in_common() {
        let seat = |places: &[(&str, std::ops::Range<usize>)]| {
            let all =
                places.iter().map(|(host, cores)| (host.to_string(), cores.clone().collect()));
            let all: Vec<Affinity> = all.collect();
            let seat = Seat::among(&all[0], &all, all[0].1.len());
            (seat.threads, seat.neighbours)
        };
        assert_eq!(seat(&[("a", 0..16), ("b", 0..16)]), (16, 1));
        assert_eq!(seat(&[("a", 0..16), ("a", 0..16), ("b", 0..4)]), (8, 2));
        assert_eq!(seat(&[("a", 0..8), ("a", 8..16), ("a", 0..8), ("a", 8..16)]), (4, 4));
        assert_eq!(seat(&[("a", 0..2), ("a", 0..2), ("a", 0..2)]), (1, 3));
    }
}
