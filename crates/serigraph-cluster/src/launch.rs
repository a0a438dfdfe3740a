//! Reconciles the options of distribution with the job that was started.

use serigraph_options::SessionOptions;
use serigraph_runtime::{ClusterError, Error};

use super::Ranks;

const SWITCH: &str = "enableDistributedReplicatedGraphs";
const PADDLE_SWITCH: &str = "paddleSettings.enableDistribution";
const FACTOR: &str = "globalReplicationFactor";
const OFFSET: &str = "globalReplicaOffset";

/// A plan lists every rank.
const MOST_RANKS: usize = 1 << 16;

/// The option that asks for distributed replicas, if any does.
fn asked_by(options: &SessionOptions) -> Option<&'static str> {
    if options.is_set(SWITCH) {
        return options.enable_distributed_replicated_graphs().then_some(SWITCH);
    }
    let askers = [
        (PADDLE_SWITCH, options.paddle_settings().enable_distribution()),
        (FACTOR, options.global_replication_factor() > 1),
        (OFFSET, options.global_replica_offset() > 0),
    ];
    askers.into_iter().find(|(_, asks)| *asks).map(|(key, _)| key)
}

impl Ranks {
    /// The replicas that the user asked for, before the options are [filled](Self::fill) in.
    pub fn asked_replicas(options: &SessionOptions) -> usize {
        match options.is_set(FACTOR) && asked_by(options).is_some() {
            true => options.global_replication_factor(),
            false => options.local_replicas(),
        }
    }

    /// Fills in the three options of distribution from this job, and checks those that are set.
    pub fn fill(&self, options: &mut SessionOptions) -> Result<(), Error> {
        let (rank, ranks, local) = (self.rank(), self.ranks(), options.local_replicas());
        match asked_by(options) {
            None if ranks == 1 => {
                if options.global_replication_factor() > 1 || options.global_replica_offset() > 0 {
                    tracing::warn!(
                        "`{FACTOR}` and `{OFFSET}` have no effect, since `{SWITCH}` is false"
                    );
                }
                return Ok(());
            }
            None => {
                if let Some(option) =
                    [SWITCH, PADDLE_SWITCH].into_iter().find(|key| options.is_set(key))
                {
                    return Err(ClusterError::Refused { option, ranks }.into());
                }
            }
            Some(key) if !cfg!(feature = "mpi") && !self.is_imagined => {
                let cause = format!("`{key}` asks for replicas in several processes");
                return Err(ClusterError::NotBuilt { cause }.into());
            }
            Some(_) => {}
        }
        // PopART forbids both switches with one local replica, and the user set only one of them.
        if !options.is_set(SWITCH) && options.enable_replicated_graphs() && local == 1 {
            options.set_enable_replicated_graphs(false);
        }
        options.set_enable_distributed_replicated_graphs(true);
        if !options.is_set(FACTOR) {
            options.set_global_replication_factor(ranks.saturating_mul(local))?;
        }
        if !options.is_set(OFFSET) {
            options.set_global_replica_offset(rank.saturating_mul(local))?;
        }
        options.validate()?;
        let (factor, offset) =
            (options.global_replication_factor(), options.global_replica_offset());
        let refusal = match self.is_imagined {
            true if factor / local > MOST_RANKS => {
                ClusterError::TooMany { ranks: factor / local, most: MOST_RANKS }
            }
            false if factor / local != ranks => {
                ClusterError::Factor { given: factor, ranks, local }
            }
            false if offset / local != rank => {
                ClusterError::Offset { given: offset, rank, wanted: rank * local }
            }
            _ => return Ok(()),
        };
        Err(refusal.into())
    }
}
