//! The process as one rank of a job, which is all of it unless `mpirun` started several.

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use serigraph::options::ByteSize;
use serigraph::{Cluster, ClusterError};

use crate::args::Command;
use crate::error::CliError;
use crate::process;

/// Joins the other ranks, if they do `command` together. The rest are each host's own business. An
/// error comes with the ranks that it is to be [told](finish) for.
pub(crate) fn join(command: &Command) -> Result<Cluster, Box<(serigraph::Error, Cluster)>> {
    let name = match command {
        Command::Run(_) => "run",
        Command::Bench(_) => "bench",
        Command::Plan(_) => "plan",
        Command::Options(_) => "options",
        _ => return Ok(Cluster::default()),
    };
    // A plan counts what MPI maps by itself.
    process::baseline_bytes();
    let cluster = Cluster::join().map_err(|error| Box::new((error, Cluster::default())))?;
    match cluster.confirm([("the command".into(), format!("`{name}`"))]) {
        Ok(()) => Ok(cluster),
        Err(error) => Err(Box::new((error, cluster))),
    }
}

/// Where reports go. Only rank 0 prints them.
pub(crate) fn reports(cluster: &Cluster) -> Box<dyn Write> {
    if cluster.rank() == 0 { Box::new(io::stdout().lock()) } else { Box::new(io::sink()) }
}

/// Tells the error, if there is one, once for all the ranks that have it.
pub(crate) fn finish(outcome: Result<(), CliError>, cluster: &Cluster) -> ExitCode {
    let error = match outcome {
        Ok(()) => return ExitCode::SUCCESS,
        // A reader such as `head` has seen enough.
        Err(CliError::Report(error)) if error.kind() == ErrorKind::BrokenPipe => {
            return ExitCode::SUCCESS;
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
    cluster.report(&error.to_string(), || drop(io::stderr().write_all(line.as_bytes())));
    ExitCode::FAILURE
}

/// Rank 0's `answer`, on every rank.
pub(crate) fn follow(cluster: &Cluster, answer: bool) -> Result<bool, CliError> {
    Ok(cluster.share(&[answer.into()])?[0] == [1])
}

/// The most that each rank has had resident so far, where the system tells.
pub(crate) struct Peaks(Vec<u64>);

impl Peaks {
    pub(crate) fn measure(cluster: &Cluster) -> Result<Self, CliError> {
        let own = process::peak_bytes().map(u64::to_le_bytes);
        let all = cluster.share(own.as_slice().as_flattened())?.into_iter();
        Ok(Self(all.filter_map(|bytes| bytes.try_into().ok()).map(u64::from_le_bytes).collect()))
    }

    pub(crate) fn most(&self) -> Option<u64> {
        self.0.iter().copied().max()
    }

    /// The highest with a `note`, and then each rank's if there are several.
    pub(crate) fn show(&self, note: &str, out: &mut impl Write) -> io::Result<()> {
        if let Some(most) = self.most() {
            writeln!(out, "measured peak {}{note}", ByteSize::new(most))?;
        }
        if self.0.len() > 1 {
            let each = self.0.iter().map(|&peak| ByteSize::new(peak).to_string());
            writeln!(out, "by rank  {}", Vec::from_iter(each).join(", "))?;
        }
        Ok(())
    }
}
