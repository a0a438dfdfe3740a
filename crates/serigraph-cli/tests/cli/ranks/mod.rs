//! Jobs under `mpirun`, on this host alone.

mod failures;
mod inference;
mod library;
mod tuning;

use std::fs;
use std::process::Command;

pub(crate) use self::failures::kill_one;
use crate::Folder;

const SERIGRAPH: &str = env!("CARGO_BIN_EXE_serigraph");

/// Open MPI's parameters that keep a job on loopback and shared memory, let it have more ranks than
/// cores, and end it promptly.
const PARAMETERS: [(&str, &str); 7] = [
    ("plm", "isolated"),
    ("oob_tcp_if_include", "lo"),
    ("pml", "ob1"),
    ("btl", "self,vader"),
    ("btl_tcp_if_include", "lo"),
    ("rmaps_base_oversubscribe", "1"),
    ("odls_base_sigkill_timeout", "0"),
];

/// Makes the ranks talk through sockets, as they do between hosts.
pub(crate) const TCP: &str = "--mca btl self,tcp";

/// Starts a daemon for each of two loopback addresses, as `mpirun` does for two hosts through SSH.
const TWO_HOSTS: &str = "--mca plm rsh --mca btl self,tcp --host 127.0.0.2,127.0.0.3";

/// What stands in for SSH. It runs the command here, with a temporary folder for each host: daemons
/// that shared one would race to make and to remove their session's folder in it.
const AGENT: &str = r#"export TMPDIR="$TMPDIR/$1"; mkdir "$TMPDIR"; shift; exec sh -c "$*""#;

/// PopART's options for the second of two processes with two replicas each.
pub(crate) const TWO_PROCESSES: &str =
    include_str!("../../../../serigraph-engine-options/tests/real_sets/two_processes.toml");

/// What `mpirun` exits with when a job hangs.
const TIMED_OUT: i32 = 110;

impl Folder {
    /// `line` holds the arguments of `mpirun`, in which `serigraph` stands for the binary.
    fn mpirun(&self, line: &str) -> Command {
        let mut command = Command::new("mpirun");
        command.args(["--timeout", "120", "--allow-run-as-root"]);
        command.envs(PARAMETERS.map(|(name, value)| (format!("OMPI_MCA_{name}"), value)));
        // Jobs that start at once would race to make one folder.
        let own = tempfile::tempdir_in(&self.1).unwrap().keep();
        fs::write(own.join("agent"), AGENT).unwrap();
        command.env("OMPI_MCA_plm_rsh_agent", format!("sh {}", own.join("agent").display()));
        command.env("OMPI_MCA_btl_vader_backing_directory", &own);
        // Open MPI's own parameter for this would be passed on to every daemon.
        command.env("TMPDIR", own);
        for word in line.split_whitespace() {
            command.arg(if word == "serigraph" { SERIGRAPH } else { word });
        }
        self.set_up(command, "")
    }

    /// The standard output of a job that must succeed.
    #[track_caller]
    pub(crate) fn succeeds(&self, line: &str) -> String {
        let output = self.mpirun(line).output().expect("these tests need Open MPI's `mpirun`");
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// The job must end by itself, with one error that holds all of `words`.
    #[track_caller]
    pub(crate) fn fails(&self, line: &str, words: &[&str]) {
        let output = self.mpirun(line).output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        let errors = Vec::from_iter(log.lines().filter(|line| line.starts_with("error: ")));
        assert_eq!((output.status.code(), errors.len()), (Some(1), 1), "{line}: {log}");
        assert!(words.iter().all(|word| errors[0].contains(word)), "{line}: {log}");
    }
}

/// Each rank's measured peak, from a report.
pub(crate) fn peaks(report: &str) -> Vec<u64> {
    let line = report.lines().find_map(|line| line.strip_prefix("by rank  ")).expect(report);
    let bytes = |size: &str| size.parse::<serigraph::options::ByteSize>().unwrap().bytes();
    line.split(", ").map(bytes).collect()
}
