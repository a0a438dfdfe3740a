//! The process as one rank of a job, which is all of it unless `mpirun` started several.

use std::io::{self, ErrorKind, Write};

use clap::{Args, CommandFactory};
use serigraph::options::ByteSize;
use serigraph::{Cluster, ClusterError};
use serigraph_cluster::Ranks;

use crate::args::{Cli, Command, Settings};
use crate::error::CliError;
use crate::process;

/// Joins the other ranks, if they do `command` together. The rest are each host's own business. An
/// error comes with the ranks that it is to be [told](finish) for.
pub(crate) fn join(command: &Command) -> Result<Cluster, Box<(serigraph::Error, Cluster)>> {
    use Command::{Bench, Options, Plan, Run, Train};
    if !matches!(command, Run(_) | Train(_) | Bench(_) | Plan(_) | Options(_)) {
        return Ok(Cluster::default());
    }
    // A plan counts what MPI maps by itself.
    process::baseline_bytes();
    let cluster = Cluster::join().map_err(|error| Box::new((error, Cluster::default())))?;
    match confirm_command(&cluster) {
        Ok(()) => Ok(cluster),
        Err(error) => Err(Box::new((error, cluster))),
    }
}

/// The flags that may differ, or whose files and options are compared once they have been read.
const OWN_FLAGS: &str =
    "data input dim target validate-target output json html profile trace verbose";

/// Those of which each rank has its own file, but all or none must have one.
const FILE_FLAGS: &str = "checkpoint resume validate";

fn confirm_command(cluster: &Cluster) -> Result<(), serigraph::Error> {
    if cluster.ranks() == 1 {
        return Ok(());
    }
    let (grammar, all) = (Cli::command(), Cli::command().get_matches());
    let Some((name, given)) = all.subcommand() else { return Ok(()) };
    Ranks::of(cluster).confirm([("the command".into(), format!("`{name}`"))])?;
    let settings = Settings::augment_args(clap::Command::new("settings"));
    let flags = grammar.find_subcommand(name).into_iter().flat_map(clap::Command::get_arguments);
    let flags =
        flags.filter(|&flag| settings.get_arguments().all(|own| own.get_id() != flag.get_id()));
    Ranks::of(cluster).confirm(flags.filter_map(|flag| {
        let is_in = |list: &str| list.split(' ').any(|long| flag.get_long() == Some(long));
        let (long, values) = (flag.get_long()?, given.get_raw(flag.get_id().as_str())?);
        let values = Vec::from_iter(values.map(|value| value.to_string_lossy())).join(" ");
        let value = if is_in(FILE_FLAGS) { "given".into() } else { values };
        (!is_in(OWN_FLAGS)).then(|| (format!("`--{long}`"), value))
    }))
}

/// Where reports go. Only rank 0 prints them.
pub(crate) fn reports(cluster: &Cluster) -> Box<dyn Write> {
    if cluster.rank() == 0 { Box::new(io::stdout().lock()) } else { Box::new(io::sink()) }
}

/// Tells the error, if there is one, once for all the ranks that have it.
pub(crate) fn finish(outcome: Result<(), CliError>, cluster: &Cluster) -> u8 {
    let error = match outcome {
        Ok(()) => return 0,
        // A reader such as `head` has seen enough.
        Err(CliError::Report(error)) if error.kind() == ErrorKind::BrokenPipe => {
            return 0;
        }
        Err(error) => error,
    };
    let place = match &error {
        CliError::Session(serigraph::Error::Cluster(ClusterError::Mismatch { .. })) => {
            String::new()
        }
        _ if cluster.ranks() == 1 => String::new(),
        _ => format!("rank {}: ", cluster.rank()),
    };
    // One write, so that the lines of two ranks do not mix.
    let line = format!("error: {place}{error}\n");
    Ranks::of(cluster).report(&error.to_string(), || drop(io::stderr().write_all(line.as_bytes())));
    1
}

/// Rank 0's `answer`, on every rank.
pub(crate) fn follow(cluster: &Cluster, answer: bool) -> Result<bool, CliError> {
    Ok(Ranks::of(cluster).share(&[answer.into()])?[0] == [1])
}

/// The most that each rank has had resident so far, where the system tells.
pub(crate) struct Peaks(Vec<u64>);

impl Peaks {
    pub(crate) fn measure(cluster: &Cluster) -> Result<Self, CliError> {
        let own = process::peak_bytes().map(u64::to_le_bytes);
        let all = Ranks::of(cluster).share(own.as_slice().as_flattened())?.into_iter();
        Ok(Self(all.filter_map(|bytes| bytes.try_into().ok()).map(u64::from_le_bytes).collect()))
    }

    pub(crate) fn most(&self) -> Option<u64> {
        self.0.iter().copied().max()
    }

    /// A line for the highest, with a `note`, and one for each rank's if there are several.
    pub(crate) fn lines(&self, note: &str) -> impl Iterator<Item = String> + use<> {
        let most = self.most().map(|most| format!("measured peak {}{note}", ByteSize::new(most)));
        let each = Vec::from_iter(self.0.iter().map(|&peak| ByteSize::new(peak).to_string()));
        most.into_iter().chain((each.len() > 1).then(|| format!("by rank  {}", each.join(", "))))
    }
}
