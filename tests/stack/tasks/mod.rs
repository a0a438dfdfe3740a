//! The tasks, with small models of every dialect.

mod encoding;
mod generating;
pub(crate) mod models;
mod plain_runs;
mod prompts;
mod transcribing;
mod tuning;
