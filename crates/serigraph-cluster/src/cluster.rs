//! The ranks, as users see them.

use std::fmt;
use std::sync::Arc;

use serigraph_device::Collectives;
use serigraph_runtime::Error;

use super::Ranks;

/// The processes of one job, each of which is a *rank*. The default is one process alone.
///
/// Every rank runs the same program: it builds the same sessions and trainers, and makes the same
/// runs and steps in the same order. An error in one of those, on any rank, is an error on all.
///
/// Dropping the last handle, those of sessions and trainers included, waits for the other ranks
/// and ends MPI.
#[derive(Clone, Default)]
pub struct Cluster(Ranks);

impl Cluster {
    /// Joins the job that `mpirun` or `srun --mpi=pmix` started, or stays alone if no other process
    /// was started. Several ranks need the cargo feature `mpi`. One of several processes that cannot
    /// be joined is refused, unless the variable `SERIGRAPH_ALONE` is 1.
    ///
    /// Call it once, before starting any thread. Where Open MPI's default binds the calling thread
    /// to one core while others stand idle, that binding is lifted.
    pub fn join() -> Result<Self, Error> {
        Ranks::join().map(Self)
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.rank()
    }

    /// How many processes there are.
    pub fn ranks(&self) -> usize {
        self.0.ranks()
    }

    /// An end for each of this rank's `local` replicas. Every rank must ask for as many, and use
    /// one such set at a time.
    pub fn collectives(&self, local: usize) -> Vec<Arc<dyn Collectives>> {
        self.0.collectives(local)
    }
}

impl Ranks {
    /// The ranks of `cluster`.
    pub fn of(cluster: &Cluster) -> &Self {
        &cluster.0
    }

    /// The same where there are several ranks, and else a cluster that only plans, for as many as the
    /// options describe.
    pub fn or_imagined(&self) -> Cluster {
        Cluster(Self { is_imagined: self.transport.is_none(), ..self.clone() })
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cluster").field("rank", &self.rank()).field("ranks", &self.ranks()).finish()
    }
}
