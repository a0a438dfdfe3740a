//! Generating and transcribing, with small models of every dialect.

mod generating;
mod models;
mod plain_runs;
mod prompts;
mod transcribing;
