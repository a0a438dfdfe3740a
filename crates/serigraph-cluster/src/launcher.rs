//! Whether a launcher started this process as one of several, by the variables that it left.

use serigraph_runtime::error::ALONE;

/// A launcher, and where it tells each process their count and its own number.
struct Launcher {
    name: &'static str,
    size: Option<&'static str>,
    rank: &'static str,
    /// Whether MPI can find the others even without a PMIx server.
    is_mpi: bool,
}

const SRUN: &str = "`srun`";

/// One that starts others, as Slurm does `mpirun`, comes after them.
#[rustfmt::skip]
const LAUNCHERS: [Launcher; 9] = [
    Launcher { name: "`mpirun`", size: Some("OMPI_COMM_WORLD_SIZE"), rank: "OMPI_COMM_WORLD_RANK", is_mpi: true },
    Launcher { name: "a PMI launcher", size: Some("PMI_SIZE"), rank: "PMI_RANK", is_mpi: true },
    Launcher { name: "MVAPICH", size: Some("MV2_COMM_WORLD_SIZE"), rank: "MV2_COMM_WORLD_RANK", is_mpi: false },
    Launcher { name: "`jsrun`", size: Some("JSM_NAMESPACE_SIZE"), rank: "JSM_NAMESPACE_RANK", is_mpi: false },
    Launcher { name: "Flux", size: Some("FLUX_JOB_SIZE"), rank: "FLUX_TASK_RANK", is_mpi: false },
    Launcher { name: SRUN, size: Some("SLURM_STEP_NUM_TASKS"), rank: "SLURM_PROCID", is_mpi: false },
    Launcher { name: "PALS", size: None, rank: "PALS_RANKID", is_mpi: false },
    Launcher { name: "`aprun`", size: None, rank: "ALPS_APP_PE", is_mpi: false },
    Launcher { name: "a PMIx launcher", size: None, rank: "PMIX_RANK", is_mpi: false },
];

/// Slurm gives the numbers from here up to a batch script, the shell of `salloc`, and the like.
const FIRST_SPECIAL_STEP: u64 = 0xffff_fff0;

/// How a process that may be one of several was started.
#[derive(Debug, PartialEq)]
pub(super) struct Launch {
    pub(super) launcher: &'static str,
    /// Not every launcher tells.
    pub(super) ranks: Option<usize>,
    /// Whether there are certainly others.
    pub(super) is_several: bool,
    /// Whether MPI has a way to find them.
    pub(super) can_join: bool,
}

impl Launch {
    /// `None` for a process that is alone. `process` is its id.
    pub(super) fn find(variable: impl Fn(&str) -> Option<String>, process: u32) -> Option<Self> {
        if variable(ALONE).is_some_and(|value| !["", "0"].contains(&&*value)) {
            return None;
        }
        let number = |name: &str| variable(name)?.trim().parse::<u64>().ok();
        let (launcher, size, rank) = LAUNCHERS.iter().find_map(|launcher| {
            let (mut size, rank) = (launcher.size.and_then(number), number(launcher.rank));
            if launcher.name == SRUN {
                // A batch script runs once, though it is told of all the tasks that it may start.
                let step = number("SLURM_STEP_ID").or_else(|| number("SLURM_STEPID"));
                let is_task = step.map_or(size.is_some(), |step| step < FIRST_SPECIAL_STEP);
                // So does what is typed into the terminal of `srun --pty`, which only task 0 has.
                let is_typed = variable("SLURM_PTY_PORT").is_some()
                    && number("SLURM_TASK_PID") != Some(process.into());
                if rank.unwrap_or(0) == 0 && (!is_task || is_typed) {
                    return None;
                }
                size = size.or_else(|| number("SLURM_NTASKS"));
            }
            size.or(rank).map(|_| (launcher, size, rank))
        })?;
        let is_several = size.is_some_and(|size| size > 1) || rank.is_some_and(|rank| rank > 0);
        let can_join = launcher.is_mpi || variable("PMIX_RANK").is_some();
        // The first process of a job of unknown size can only learn it from MPI.
        (is_several || (size.is_none() && can_join)).then_some(Self {
            launcher: launcher.name,
            ranks: size.map(|size| size as usize),
            is_several,
            can_join,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCRIPT: &str = "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0";
    const TASK: &str = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_NTASKS=4 SLURM_PROCID=0";

    /// Of process 99. The first of two settings in `line` wins.
    fn launch(line: &str) -> Option<Launch> {
        let variable = |name: &str| {
            line.split(' ').find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.into()))
        };
        Launch::find(variable, 99)
    }

    #[test]
    fn what_runs_once_is_alone_whatever_its_job_may_start() {
        for line in [
            String::new(),
            SCRIPT.into(),
            format!("SLURM_STEP_ID=4294967290 {TASK}"),
            format!("SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0 {TASK}"),
            format!("SLURM_PTY_PORT=1 SLURM_TASK_PID=50 {TASK}"),
            format!("OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0 {TASK}"),
            format!("SERIGRAPH_ALONE=1 SLURM_PROCID=1 {TASK}"),
            "PMI_SIZE=many".into(),
        ] {
            assert_eq!(launch(&line), None, "{line}");
        }
    }

    #[test]
    fn a_task_among_others_is_never_alone() {
        for (line, ranks, can_join) in [
            (TASK.into(), Some(2), false),
            (format!("SERIGRAPH_ALONE=0 SLURM_STEP_ID=3 {SCRIPT}"), Some(4), false),
            (format!("SLURM_PROCID=1 {SCRIPT}"), Some(4), false),
            (format!("SLURM_PTY_PORT=1 SLURM_TASK_PID=99 {TASK}"), Some(2), false),
            (format!("PMIX_RANK=0 {TASK}"), Some(2), true),
            (format!("PMI_SIZE=2 {TASK}"), Some(2), true),
            (format!("OMPI_COMM_WORLD_SIZE=8 {TASK}"), Some(8), true),
            (format!("FLUX_JOB_SIZE=3 {SCRIPT}"), Some(3), false),
            ("JSM_NAMESPACE_SIZE=6 PMIX_RANK=0".into(), Some(6), true),
            ("PALS_RANKID=1".into(), None, false),
            (format!("PMIX_RANK=2 {SCRIPT}"), None, true),
        ] {
            let found = launch(&line).expect(&line);
            assert_eq!(
                (found.ranks, found.can_join, found.is_several),
                (ranks, can_join, true),
                "{line}"
            );
        }
        assert!(launch("PMIX_RANK=0").is_some_and(|first| first.can_join && !first.is_several));
    }
}
