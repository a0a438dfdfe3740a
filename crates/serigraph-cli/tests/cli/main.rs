//! Runs the `serigraph` binary, each test in a folder of its own.

mod bad_models;
mod budget;
mod cache;
mod commands;
mod cuda;
mod data_flow;
mod distribution;
mod executables;
mod hub;
mod inputs;
mod inspect;
#[path = "../../../../tests/stack/tasks/models.rs"]
#[allow(dead_code, reason = "the library's tests use the rest")]
mod models;
mod outputs;
mod plans;
mod privacy;
#[cfg(feature = "mpi")]
mod ranks;
#[cfg(unix)]
mod serving;
mod streaming;
mod tasks;
mod training;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serigraph::DType;
use serigraph::onnx::writer::ModelWriter;
use tempfile::TempDir;

const DIGITS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/digits");

/// How the variables that steer the program begin. A test gets none but its own.
const VARIABLES: [&str; 14] = [
    "CUDA_VISIBLE_DEVICES",
    "HF_",
    "HUGGING",
    "TRANSFORMERS_OFFLINE",
    "SSL_CERT_",
    "OMPI_COMM_",
    "PMI",
    "SLURM_",
    "SERIGRAPH_ALONE",
    "SERIGRAPH_API_KEY",
    "POPLAR_",
    "IPU_COMPILE_ONLY",
    "POPART_CACHE_DIR",
    "POPXL_CACHE_DIR",
];

fn steers(variable: &str) -> bool {
    VARIABLES.iter().any(|start| variable.starts_with(start))
}

/// The working folder, and the user's cache folder.
struct Folder(TempDir, TempDir);

impl Folder {
    /// It starts with `digits.onnx` and `held_out.npz`.
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap(), TempDir::new().unwrap());
        for name in ["digits.onnx", "held_out.npz"] {
            folder.write(name, fs::read(format!("{DIGITS}/{name}")).unwrap());
        }
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// Writes `copy.onnx`, each of whose outputs is its input `x`.
    fn copier(&self, dtype: DType, rank: usize, outputs: &[&str]) {
        let mut model = ModelWriter::new(18).input("x", dtype, &["a", "b", "c"][..rank]);
        for (index, name) in outputs.iter().enumerate() {
            model = model.nodes("y = Identity x");
            model.graph.node[index].output = vec![name.to_string()];
        }
        self.write("copy.onnx", model.finish(outputs));
    }

    /// `line` is as in a shell, without the program's name: `[VARIABLE=VALUE]... ARGUMENT...`.
    fn command(&self, line: &str) -> Command {
        self.set_up(Command::new(env!("CARGO_BIN_EXE_serigraph")), line)
    }

    /// The same, once a shell has run the `script`.
    #[cfg(unix)]
    fn after(&self, script: &str, line: &str) -> Command {
        let mut shell = Command::new("sh");
        let script = format!("{script}; exec \"$0\" \"$@\"");
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_serigraph")]);
        self.set_up(shell, line)
    }

    fn set_up(&self, mut command: Command, line: &str) -> Command {
        for (name, _) in std::env::vars_os().filter(|(name, _)| steers(&name.to_string_lossy())) {
            command.env_remove(name);
        }
        command.env("XDG_CACHE_HOME", self.1.path());
        for word in line.split_whitespace() {
            match word.split_once('=') {
                Some((name, value)) if steers(name) => command.env(name, value),
                _ => command.arg(word),
            };
        }
        // The tests' hub is on this machine, whatever proxy the environment names.
        command.env("NO_PROXY", "127.0.0.1").current_dir(self.0.path());
        command
    }

    /// The standard output and standard error of a command that must end with `status`.
    #[track_caller]
    fn exits(&self, status: i32, line: &str) -> (String, String) {
        let output = self.command(line).output().unwrap();
        let [out, log] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        assert_eq!(output.status.code(), Some(status), "{line}: {log}");
        (out, log)
    }

    #[track_caller]
    fn json(&self, line: &str) -> serde_json::Value {
        serde_json::from_str(&self.exits(0, line).0).unwrap()
    }

    #[track_caller]
    fn refuses(&self, line: &str, cause: &str) {
        let (_, log) = self.exits(1, line);
        assert!(log.matches("error: ").count() == 1 && log.contains(cause), "{line}: {log}");
    }
}

/// An `.npy` file, laid out as NumPy does it.
fn npy(version: u8, descr: &str, fortran_order: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header =
        format!("{{'descr': '{descr}', 'fortran_order': {fortran_order}, 'shape': {shape}, }}");
    let length_bytes = if version == 1 { 2 } else { 4 };
    let length = 120 - length_bytes;
    let header = format!("{header:0$}\n", length - 1);
    let length = &length.to_le_bytes()[..length_bytes];
    [b"\x93NUMPY", &[version, 0][..], length, header.as_bytes(), data].concat()
}

/// The shape and the elements of an `.npy` file.
fn array<T: npyz::Deserialize>(bytes: &[u8]) -> (Vec<u64>, Vec<T>) {
    let file = npyz::NpyFile::new(bytes).unwrap();
    (file.shape().to_vec(), file.into_vec().unwrap())
}
