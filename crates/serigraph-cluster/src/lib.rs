//! Replicas in several processes, which `mpirun` or another launcher starts.
//!
//! This crate is a part of `serigraph`. Only [`Ranks`], which that re-exports, is stable.

mod cluster;
mod cores;
mod gather;
mod handshake;
mod launch;
mod launcher;
#[cfg(feature = "mpi")]
mod mpi;

use std::sync::{Arc, Mutex};

use serigraph_device::internal::{Message, Network, over_network};
use serigraph_device::{CollectiveError, Collectives, in_process};
use serigraph_runtime::config::HostLimits;
use serigraph_runtime::{ClusterError, Error, host};

pub use self::cluster::Cluster;
pub use self::handshake::{digest, tensor_facts};
use self::launcher::Launch;

/// What joins the ranks. Beside the trades, which all ranks make together, the others can stream
/// messages to rank 0. A trade must follow those.
trait Transport: Network {
    /// Sends `bytes` to rank 0.
    fn send(&self, bytes: &mut Vec<u8>) -> Result<(), CollectiveError>;

    /// Fills the start of `bytes` with the next message from any rank, and gives its length.
    fn receive(&self, bytes: &mut Vec<u8>) -> Result<usize, CollectiveError>;

    /// Abandons the job, and calls `tell` unless another rank has told the same `cause`, or has told
    /// any where this one has none.
    fn report(&self, cause: Option<&str>, tell: &mut dyn FnMut());
}

/// All that the crates above ask of a [`Cluster`].
#[derive(Clone, Default)]
pub struct Ranks {
    transport: Option<Arc<dyn Transport>>,
    /// Held throughout a run, so that the messages of two do not mix.
    floor: Arc<Mutex<()>>,
    /// This rank's part of the host, where it has a transport.
    seat: Option<cores::Seat>,
    /// The least that any rank's container has left, once that has been asked.
    least_room: Option<u64>,
    is_imagined: bool,
}

impl Ranks {
    fn join() -> Result<Self, Error> {
        let launch = Launch::find(|name| std::env::var(name).ok(), std::process::id());
        let Some(transport) = launch.as_ref().map(connect).transpose()?.flatten() else {
            return Ok(Self::default());
        };
        let mut cluster = Self { transport: Some(transport), ..Self::default() };
        cluster.seat = Some(cores::Seat::take(&cluster)?);
        Ok(cluster)
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.transport.as_ref().map_or(0, |transport| transport.process())
    }

    /// How many processes there are.
    pub fn ranks(&self) -> usize {
        self.transport.as_ref().map_or(1, |transport| transport.processes())
    }

    /// An end for each of this rank's `local` replicas. Every rank must ask for as many, and use
    /// one such set at a time.
    pub fn collectives(&self, local: usize) -> Vec<Arc<dyn Collectives>> {
        match &self.transport {
            Some(transport) => over_network(local, transport.clone()),
            None => in_process(local),
        }
    }

    /// Gives each rank every rank's `bytes`, in order.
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
    pub fn report(&self, error: &str, mut tell: impl FnMut()) {
        let is_own = !error.contains(&CollectiveError::Abandoned.to_string());
        match &self.transport {
            Some(transport) => transport.report(is_own.then_some(error), &mut tell),
            None => tell(),
        }
    }

    /// As [`share`](Self::share), where all have as many bytes.
    fn trade(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, CollectiveError> {
        let mut all = vec![bytes.to_vec(); self.ranks()];
        if let Some(transport) = &self.transport {
            let others = all.iter_mut().enumerate().filter(|(rank, _)| *rank != self.rank());
            transport.trade(&mut Vec::from_iter(
                others.map(|(process, bytes)| Message { process, bytes }),
            ))?;
        }
        Ok(all)
    }

    /// Does what the other ranks wait for, and ends the job if it fails.
    fn together<T>(&self, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        work().inspect_err(|_| self.transport.iter().for_each(|transport| transport.abandon()))
    }

    /// This rank's part of its host.
    pub fn limits(&self) -> HostLimits {
        let threads = self.seat.map(|seat| seat.threads);
        HostLimits { threads, room: self.container_room(), shared: None }
    }

    /// This rank's part of what its container has left, if it is in one that has a limit.
    fn container_room(&self) -> Option<u64> {
        let neighbours = self.seat.map_or(1, |seat| seat.neighbours) as u64;
        self.least_room.or_else(|| Some(host::container_room()? / neighbours))
    }

    /// The same ranks, each with no more threads or memory than any has, so that they plan alike.
    pub fn levelled(&self) -> Result<Self, Error> {
        let Some(seat) = self.seat else { return Ok(self.clone()) };
        let threads = self.numbers(seat.threads as u64)?.min().unwrap_or(1) as usize;
        let room = self.numbers(self.container_room().unwrap_or(u64::MAX))?.min();
        let (seat, least_room) =
            (Some(cores::Seat { threads, ..seat }), room.filter(|&it| it < u64::MAX));
        Ok(Self { seat, least_room, ..self.clone() })
    }

    /// Every rank's `own` number, in order.
    pub fn numbers(&self, own: u64) -> Result<impl Iterator<Item = u64> + use<>, Error> {
        let all = self.trade(&own.to_le_bytes())?.into_iter();
        Ok(all.map(|bytes| bytemuck::pod_read_unaligned::<u64>(&bytes).to_le()))
    }

    /// An error on every rank if the `outcome` is one on any. The job can go on.
    pub fn agree<T>(&self, outcome: Result<T, Error>) -> Result<T, Error> {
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
fn connect(launch: &Launch) -> Result<Option<Arc<dyn Transport>>, ClusterError> {
    if !launch.can_join {
        return Err(ClusterError::Unjoined {
            launcher: launch.launcher,
            has_mpi: cfg!(feature = "mpi"),
        });
    }
    Ok(Some(Arc::new(mpi::Mpi::start(launch)?)))
}

#[cfg(not(feature = "mpi"))]
fn connect(launch: &Launch) -> Result<Option<Arc<dyn Transport>>, ClusterError> {
    match launch.is_several {
        true => Err(ClusterError::Unjoined {
            launcher: launch.launcher,
            has_mpi: cfg!(feature = "mpi"),
        }),
        false => Ok(None),
    }
}
