//! `--profile` and `--trace`, for `run` and `bench`.

use std::io::{self, Write};
use std::path::PathBuf;

use serigraph::{Cluster, Profile, Request};

use crate::args::ProfileArgs;
use crate::error::CliError;
use crate::files;

pub(super) struct Profiling<'a> {
    args: &'a ProfileArgs,
    profile: Profile,
}

impl<'a> Profiling<'a> {
    /// Refuses, before any run, a trace that cannot be written or would replace a file `in_use`.
    /// Only rank 0 is watched.
    pub(super) fn new(
        args: &'a ProfileArgs,
        in_use: &[PathBuf],
        cluster: &Cluster,
    ) -> Result<Self, CliError> {
        static NONE: ProfileArgs = ProfileArgs { profile: false, trace: None };
        let args = if cluster.rank() == 0 { args } else { &NONE };
        args.trace.iter().try_for_each(|path| files::stage(path, in_use).map(drop))?;
        Ok(Self { args, profile: Profile::new() })
    }

    pub(super) fn watch<'r>(&'r mut self, request: Request<'r>) -> Request<'r> {
        let wanted = self.args.profile || self.args.trace.is_some();
        if wanted { request.profile(&mut self.profile) } else { request }
    }

    pub(super) fn save_trace(&self) -> Result<(), CliError> {
        let Some(path) = &self.args.trace else { return Ok(()) };
        Ok(files::write_with(path, &[], |file| self.profile.write_trace(file))?)
    }

    pub(super) fn json(&self) -> Option<serde_json::Value> {
        self.args.profile.then(|| serde_json::from_str(&self.profile.to_json()).ok()).flatten()
    }

    pub(super) fn show(&self, out: &mut impl Write) -> io::Result<()> {
        self.args.trace.iter().try_for_each(|path| writeln!(out, "trace    {}", path.display()))?;
        if self.args.profile { write!(out, "{}", self.profile) } else { Ok(()) }
    }
}
