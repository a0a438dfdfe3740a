//! Replicas in several processes, which `mpirun` or another launcher starts.

mod cores;
mod error;
mod gather;
mod handshake;
mod launch;
mod launcher;
#[cfg(feature = "mpi")]
mod mpi;
mod shares;

use std::fmt;
use std::sync::{Arc, Mutex};

use serigraph_device::{CollectiveError, Collectives, Network, Parcel, in_process, over_network};

pub use self::error::ClusterError;
pub(crate) use self::handshake::{digest, tensor_facts};
use self::launcher::Launch;
pub use self::shares::RankPlan;
pub(crate) use self::shares::{
    Exchange, of_inference, of_training, ranks_in_words, ranks_to_json, reserved_bytes,
};
use crate::{Error, host};

/// What joins the ranks. Beside the trades, which all ranks make together, the others can stream
/// messages to rank 0. A trade must follow those.
trait Wire: Network {
    /// Sends `bytes` to rank 0.
    fn send(&self, bytes: &mut Vec<u8>) -> Result<(), CollectiveError>;

    /// Fills the start of `bytes` with the next message from any rank, and gives its length.
    fn receive(&self, bytes: &mut Vec<u8>) -> Result<usize, CollectiveError>;

    /// Abandons the job, and calls `tell` unless another rank has told the same `cause`, or has told
    /// any where this one has none.
    fn report(&self, cause: Option<&str>, tell: &mut dyn FnMut());
}

/// The processes of one job, each of which is a *rank*. The default is one process alone.
///
/// Every rank runs the same program: it builds the same sessions and trainers, and makes the same
/// runs and steps in the same order. An error in one of those, on any rank, is an error on all.
///
/// ```no_run
/// use serigraph::{Cluster, Session, Tensor};
///
/// let cluster = Cluster::join()?;
/// let session = Session::builder().cluster(&cluster).open("digits.onnx")?;
/// let images = Tensor::new([64, 1, 8, 8], vec![0.0f32; 64 * 64])?;
/// // Each rank computes its own rows, and rank 0 gets them all.
/// let outputs = session.run([("image", &images)])?;
/// if cluster.rank() == 0 {
///     println!("{}", outputs.get("logits")?.info());
/// }
/// # Ok::<(), serigraph::Error>(())
/// ```
///
/// Dropping the last handle, those of sessions and trainers included, waits for the other ranks
/// and ends MPI.
#[derive(Clone, Default)]
pub struct Cluster {
    wire: Option<Arc<dyn Wire>>,
    /// Held throughout a run, so that the messages of two do not mix.
    floor: Arc<Mutex<()>>,
    /// This rank's part of the host, where it has a wire.
    seat: Option<cores::Seat>,
    /// The least that any rank's container has left, once that has been asked.
    least_room: Option<u64>,
    is_imagined: bool,
}

impl Cluster {
    /// Joins the job that `mpirun` or `srun --mpi=pmix` started, or stays alone if no other process
    /// was started. Several ranks need the cargo feature `mpi`. One of several processes that cannot
    /// be joined is refused, unless the variable `SERIGRAPH_ALONE` is 1.
    ///
    /// Call it once, before starting any thread. Where Open MPI's default binds the calling thread
    /// to one core while others stand idle, that binding is lifted.
    pub fn join() -> Result<Self, Error> {
        let launch = Launch::find(|name| std::env::var(name).ok(), std::process::id());
        let Some(wire) = launch.as_ref().map(connect).transpose()?.flatten() else {
            return Ok(Self::default());
        };
        let mut cluster = Self { wire: Some(wire), ..Self::default() };
        cluster.seat = Some(cores::Seat::take(&cluster)?);
        Ok(cluster)
    }

    /// The same where it has several ranks, and else one that only plans, for as many as the options
    /// describe.
    #[doc(hidden)]
    pub fn or_imagined(&self) -> Self {
        Self { is_imagined: self.wire.is_none(), ..self.clone() }
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.wire.as_ref().map_or(0, |wire| wire.process())
    }

    /// How many processes there are.
    pub fn ranks(&self) -> usize {
        self.wire.as_ref().map_or(1, |wire| wire.processes())
    }

    /// An end for each of this rank's `local` replicas. Every rank must ask for as many, and use
    /// one such set at a time.
    pub fn collectives(&self, local: usize) -> Vec<Arc<dyn Collectives>> {
        match &self.wire {
            Some(wire) => over_network(local, wire.clone()),
            None => in_process(local),
        }
    }

    /// Gives each rank every rank's `bytes`, in order.
    #[doc(hidden)]
    pub fn share(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        let lengths = Vec::from_iter(self.numbers(bytes.len() as u64)?.map(|len| len as usize));
        let mut padded = bytes.to_vec();
        padded.resize(lengths.iter().copied().max().unwrap_or(0), 0);
        let mut all = self.trade(&padded)?;
        all.iter_mut().zip(lengths).for_each(|(bytes, len)| bytes.truncate(len));
        Ok(all)
    }

    /// Ends the job after an `error` of this rank's, and calls `tell` unless another rank has told
    /// the same, or has told what it follows from.
    #[doc(hidden)]
    pub fn report(&self, error: &str, mut tell: impl FnMut()) {
        let is_own = !error.contains(&CollectiveError::Abandoned.to_string());
        match &self.wire {
            Some(wire) => wire.report(is_own.then_some(error), &mut tell),
            None => tell(),
        }
    }

    /// As [`share`](Self::share), where all have as many bytes.
    fn trade(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, CollectiveError> {
        let mut all = vec![bytes.to_vec(); self.ranks()];
        if let Some(wire) = &self.wire {
            let others = all.iter_mut().enumerate().filter(|(rank, _)| *rank != self.rank());
            wire.trade(&mut Vec::from_iter(
                others.map(|(process, bytes)| Parcel { process, bytes }),
            ))?;
        }
        Ok(all)
    }

    /// Does what the other ranks wait for, and ends the job if it fails.
    fn together<T>(&self, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        work().inspect_err(|_| self.wire.iter().for_each(|wire| wire.abandon()))
    }

    /// The threads that are this rank's, where it shares its host's cores by agreement.
    pub(crate) fn threads(&self) -> Option<usize> {
        self.seat.map(|seat| seat.threads)
    }

    /// This rank's part of what its container has left, if it is in one that has a limit.
    pub(crate) fn container_room(&self) -> Option<u64> {
        let neighbours = self.seat.map_or(1, |seat| seat.neighbours) as u64;
        self.least_room.or_else(|| Some(host::container_room()? / neighbours))
    }

    /// The same ranks, each with no more threads or memory than any has, so that they plan alike.
    pub(crate) fn levelled(&self) -> Result<Self, Error> {
        let Some(seat) = self.seat else { return Ok(self.clone()) };
        let threads = self.numbers(seat.threads as u64)?.min().unwrap_or(1) as usize;
        let room = self.numbers(self.container_room().unwrap_or(u64::MAX))?.min();
        let (seat, least_room) =
            (Some(cores::Seat { threads, ..seat }), room.filter(|&it| it < u64::MAX));
        Ok(Self { seat, least_room, ..self.clone() })
    }

    /// Every rank's `own` number, in order.
    pub(crate) fn numbers(&self, own: u64) -> Result<impl Iterator<Item = u64> + use<>, Error> {
        let all = self.trade(&own.to_le_bytes())?.into_iter();
        Ok(all.map(|bytes| bytemuck::pod_read_unaligned::<u64>(&bytes).to_le()))
    }

    /// An error on every rank if the `outcome` is one on any. The job can go on.
    pub(crate) fn agree<T>(&self, outcome: Result<T, Error>) -> Result<T, Error> {
        let failures = self.numbers(outcome.is_err().into());
        let value = outcome?;
        if failures?.all(|failed| failed == 0) {
            Ok(value)
        } else {
            Err(CollectiveError::Abandoned.into())
        }
    }
}

#[cfg(feature = "mpi")]
fn connect(launch: &Launch) -> Result<Option<Arc<dyn Wire>>, ClusterError> {
    if !launch.can_join {
        return Err(ClusterError::Unjoined { launcher: launch.launcher });
    }
    Ok(Some(Arc::new(mpi::Mpi::start(launch)?)))
}

#[cfg(not(feature = "mpi"))]
fn connect(launch: &Launch) -> Result<Option<Arc<dyn Wire>>, ClusterError> {
    match launch.is_several {
        true => Err(ClusterError::Unjoined { launcher: launch.launcher }),
        false => Ok(None),
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cluster").field("rank", &self.rank()).field("ranks", &self.ranks()).finish()
    }
}
