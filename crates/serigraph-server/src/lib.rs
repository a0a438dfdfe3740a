//! Serves models over HTTP, within one budget of memory and on one pool of threads. It is the crate behind
//! `serigraph serve`, and no stable library.
//!
//! One thread speaks HTTP. Each model has a worker, which loads it when it is asked for, takes the
//! requests that wait together, and lets it go when it is idle.

mod api;
mod connections;
mod guard;
mod limits;
mod memory;
mod metrics;
mod models;
mod refusal;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serigraph::options::ByteSize;
use serigraph_tasks::{Loader, TaskError};

use self::api::Api;
use self::guard::Guard;
use self::limits::Limits;
use self::memory::Pool;
use self::metrics::Metrics;
use self::models::Models;

/// What to serve, and to whom.
pub struct Settings {
    /// Each model's name, and its folder or file.
    pub models: Vec<(String, PathBuf)>,
    /// It opens them. Its budget is for the whole process.
    pub loader: Loader,
    /// What the process holds of that budget already.
    pub held_bytes: u64,
    /// Where to listen.
    pub address: SocketAddr,
    /// What each request must bring as its bearer token.
    pub api_key: Option<String>,
    /// Whether an address other than loopback may do without one.
    pub is_open: bool,
    /// The hosts that a request on loopback may name, beside loopback's own.
    pub hosts: Vec<String>,
    /// A model that has had no request for this long gives up its memory.
    pub idle: Duration,
    /// How long a client may take over a request's head, and how long it may pause later.
    pub patience: Duration,
}

/// Why the server did not start.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum ServeError {
    #[error(
        "other machines could reach {0}; give a key with --api-key or SERIGRAPH_API_KEY, or go without by --no-api-key"
    )]
    NoKey(SocketAddr),
    #[error("the API key must be visible ASCII characters, and at least one; choose another")]
    BadKey,
    #[error("cannot listen on {address}: {error}; choose another --port or --host")]
    Listen { address: SocketAddr, error: io::Error },
    #[error("two models are called `{0}`; give each its own name, as in NAME=FOLDER")]
    SameName(String),
    #[error(
        "{0:?} cannot be a model's name; give one without quotes or control characters, as in NAME=FOLDER"
    )]
    BadName(String),
    #[error(
        "serving `{name}` needs {needed} bytes ({}), and the budget is {}; raise --memory to that",
        ByteSize::new(*needed), ByteSize::new(*limit)
    )]
    Budget { name: String, needed: u64, limit: u64 },
    #[error("`{}` has changed since the server started; restart it to serve the new model", .0.display())]
    Changed(PathBuf),
    #[error("cannot start the server: {0}")]
    System(io::Error),
    #[error(transparent)]
    Task(#[from] TaskError),
}

/// Loads the models, tells `on_ready` the address and what it serves, and answers requests until SIGTERM
/// or SIGINT. Then it finishes those that it has.
pub fn serve(
    settings: Settings,
    on_ready: impl FnOnce(SocketAddr, &[String]),
) -> Result<(), ServeError> {
    let (guard, address) = (Guard::new(&settings)?, settings.address);
    let listen = |error| ServeError::Listen { address, error };
    let listener = TcpListener::bind(address).map_err(listen)?;
    let limit = settings.loader.limit().or_else(limits::container_budget);
    let (limits, metrics) = (Limits::new(limit, settings.held_bytes), Arc::new(Metrics::new()));
    let models = Models::start(&settings, limits, &metrics)?;
    let (mut lines, address) = (models.in_words(), listener.local_addr().map_err(listen)?);
    lines.push(limits.in_words());
    let (pool, patience) = (Pool::new(limits.request_bytes), settings.patience);
    let api = Api { guard, limits, pool, models, metrics, patience };
    connections::serve(listener, api.into(), || on_ready(address, &lines))
        .map_err(ServeError::System)
}
