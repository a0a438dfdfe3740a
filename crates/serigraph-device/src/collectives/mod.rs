//! How replicas combine their tensors, within one process or over a network.

mod call;
mod end;
mod fold;
mod hub;

use std::sync::Arc;

use end::End;
use hub::Hub;
use serigraph_core::DType;
use serigraph_graph::ReduceOp;
use serigraph_options::ReplicaGrouping;

/// The most memory that collectives take for each replica, whatever the size of the data. A
/// replica that is alone in its groups takes none.
pub const COLLECTIVE_BYTES: usize = 1 << 20;

/// One replica's end of its connection to all the others.
///
/// Every replica makes every call, in one order, with the same grouping, reduction, type and
/// length, and each call acts within the caller's own group. Members are reduced in their order, so
/// all get the same bits, however they are spread over processes. Bytes need no alignment.
pub trait Collectives: Send + Sync {
    /// Which replica this is, among those of all processes.
    fn replica(&self) -> usize;

    /// How many replicas all processes have together.
    fn replicas(&self) -> usize;

    /// Replaces `data` with the reduction of the members' `data`.
    fn all_reduce(
        &self,
        group: ReplicaGrouping,
        op: ReduceOp,
        dtype: DType,
        data: &mut [u8],
    ) -> Result<(), CollectiveError>;

    /// Cuts the reduction of the members' `data` into equal parts, and gives each member its own.
    fn reduce_scatter(
        &self,
        group: ReplicaGrouping,
        op: ReduceOp,
        dtype: DType,
        data: &[u8],
        part: &mut [u8],
    ) -> Result<(), CollectiveError>;

    /// Fills `all` with the members' parts, in order.
    fn all_gather(
        &self,
        group: ReplicaGrouping,
        part: &[u8],
        all: &mut [u8],
    ) -> Result<(), CollectiveError>;

    /// Says that this replica has failed, so that the others' calls, now and later, give
    /// [`CollectiveError::Abandoned`] and do not wait for it. Dropping an end does the same.
    fn abandon(&self);
}

/// Why a collective failed. All later ones fail too.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CollectiveError {
    /// Another replica failed, and its own error has the cause.
    #[error("another replica has failed, so this one stopped too")]
    Abandoned,
    /// Nothing has come from a process for too long.
    #[error(
        "rank {rank} has gone silent; check the network, or raise the seconds in `SERIGRAPH_LINK_TIMEOUT`"
    )]
    Lost {
        /// Its number.
        rank: usize,
    },
    /// Two replicas made different calls.
    #[error(
        "replica {replica} called {call}, where replica {other} called {other_call}; all must \
         make the same calls in the same order"
    )]
    #[non_exhaustive]
    Mismatch {
        /// A replica whose call differs.
        replica: usize,
        /// What it called.
        call: String,
        /// The replica that it was compared with.
        other: usize,
        /// What that one called.
        other_call: String,
    },
    /// The arguments of a call do not fit together.
    #[error("cannot do {call}: {reason}")]
    #[non_exhaustive]
    Invalid {
        /// What was called.
        call: String,
        /// What is wrong with it.
        reason: String,
    },
}

/// An end for each of `replicas` replicas, which are threads of this process.
pub fn in_process(replicas: usize) -> Vec<Arc<dyn Collectives>> {
    ends(Hub::new(0..replicas, replicas, None))
}

/// An end for each of this process's `local` replicas. Every process has as many.
pub fn over_network(local: usize, network: Arc<dyn Network>) -> Vec<Arc<dyn Collectives>> {
    let first = network.process() * local;
    ends(Hub::new(first..first + local, network.processes() * local, Some(network)))
}

fn ends(hub: Hub) -> Vec<Arc<dyn Collectives>> {
    let hub = Arc::new(hub);
    hub.local().map(|replica| Arc::new(End::new(hub.clone(), replica)) as _).collect()
}

/// Bytes to send to another process, and to replace with as many that it sends.
pub struct Message<'a> {
    /// The other process.
    pub process: usize,
    /// What to send, and then what came.
    pub bytes: &'a mut Vec<u8>,
}

/// What joins the processes of a job. Only one thread of a process trades at a time.
pub trait Network: Send + Sync {
    /// Which process this is.
    fn process(&self) -> usize;

    /// How many there are.
    fn processes(&self) -> usize;

    /// Trades every message. Those between two processes pair up in the order that each lists them.
    fn trade(&self, messages: &mut [Message<'_>]) -> Result<(), CollectiveError>;

    /// Makes every process's trades fail, now and later.
    fn abandon(&self);
}
