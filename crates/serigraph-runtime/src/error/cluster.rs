//! Why ranks could not work together.

use std::ops::Range;

/// The variable that says that each of several processes has work of its own.
pub const ALONE: &str = "SERIGRAPH_ALONE";

const BUILD_WITH_MPI: &str = "install Open MPI and libclang, and build with `cargo build --release -p serigraph-cli --features mpi`";

fn unjoined(has_mpi: bool) -> String {
    match has_mpi {
        true => {
            "it gives MPI no way to join them; start them with `mpirun` or `srun --mpi=pmix`".into()
        }
        false => format!("this build has no MPI to join them; {BUILD_WITH_MPI}"),
    }
}

/// Why ranks could not work together.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum ClusterError {
    #[error("{cause}, but this build has no MPI; {BUILD_WITH_MPI}")]
    NotBuilt { cause: String },
    #[error(
        "{launcher} started several processes that would each do the whole job, since {}. Or start only one, or set {ALONE}=1 if each has work of its own",
        unjoined(*has_mpi)
    )]
    Unjoined { launcher: &'static str, has_mpi: bool },
    #[error("cannot start MPI: {0}")]
    Start(String),
    #[error("`{option}` is false, but {ranks} ranks were started; unset it, or start one process")]
    Refused { option: &'static str, ranks: usize },
    #[error(
        "`globalReplicationFactor` is {given}, but the job has {ranks} × {local} replicas (ranks × `replicatedGraphCount`); unset it, or start the job with `mpirun -n {}`", given.div_ceil(*local)
    )]
    Factor { given: usize, ranks: usize, local: usize },
    #[error(
        "`globalReplicaOffset` is {given}, but rank {rank} starts at replica {wanted}; unset it, or give each rank its own"
    )]
    Offset { given: usize, rank: usize, wanted: usize },
    #[error(
        "the engine flags `target.firstRuntimeReplica` and `target.numberRuntimeReplica` give the replicas {given:?}, but this process has {wanted:?}; unset them"
    )]
    Flags { given: Range<usize>, wanted: Range<usize> },
    #[error(
        "the options describe {ranks} ranks, and {most} is the most; lower `globalReplicationFactor`"
    )]
    TooMany { ranks: usize, most: usize },
    #[error("rank {rank} differs from rank 0: {}; start every rank alike", differences.join("; "))]
    Mismatch { rank: usize, differences: Vec<String> },
    #[error("cannot read the model, to compare it with the other ranks': {0}")]
    Unreadable(std::io::Error),
    #[error("a rank sent rows that fit no output; please report this as a bug")]
    Garbled,
}
