//! Why a download failed.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

/// Why files could not be had from the hub. Each message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum HubError {
    #[error(
        "`hf:{0}` names no file; give hf:OWNER/REPO/PATH or hf:OWNER/REPO@REVISION/PATH, with the model's path in its repository"
    )]
    Reference(String),
    #[error("`{0}` is not the address of a hub; set HF_ENDPOINT to one that starts with https://")]
    Endpoint(String),
    #[error("there is no home folder for Hugging Face's cache; set HF_HOME")]
    NoHome,
    #[error("cannot download `hf:{reference}`: {fault}")]
    Download { reference: String, fault: Fault },
}

/// What went wrong with one file.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum Fault {
    #[error("it is not in the cache in `{}`, and HF_HUB_OFFLINE is set; unset that", .0.display())]
    Offline(PathBuf),
    /// `commit` lacks the file. Without one, it may be only a mirror that does.
    #[error("the hub has no such file; check the spelling")]
    NoFile { commit: Option<String> },
    #[error("the repository has no such branch, tag or commit; check what follows the `@`")]
    NoRevision,
    #[error("the repository is missing, private or gated; check the spelling, or set HF_TOKEN")]
    Denied,
    #[error(
        "the repository is missing, or the token gives no access to it; check the spelling and the token, and accept the terms of a gated model on its page"
    )]
    TokenDenied,
    #[error("the token has characters that no token has; correct HF_TOKEN, or log in again")]
    BadToken,
    #[error("{host} answered with status {status}; try again later")]
    Status { host: String, status: u16, wait: Option<Duration> },
    #[error(
        "the certificate of {host} is not trusted ({cause}); add its authority to the system's store, or name a file that has it in SSL_CERT_FILE"
    )]
    Certificate { host: String, cause: String },
    #[error("the connection to {host} failed ({cause}); check the network, and try again")]
    Network { host: String, cause: String },
    #[error("the answer {0}, so it is not from a hub; check HF_ENDPOINT and any proxy")]
    NotAHub(&'static str),
    #[error("it was cut off after {got} of {size} bytes; try again to resume it")]
    Cut { got: u64, size: u64 },
    #[error(
        "what arrived does not have the {0} that the hub gave, and was not kept; check any mirror or proxy, and try again"
    )]
    Altered(&'static str),
    #[error("cannot write `{}`: {error}; set HF_HUB_CACHE to a folder that can take it", path.display())]
    Cache { path: PathBuf, error: io::Error },
}

impl Fault {
    /// Its message without the fix, for a warning.
    pub(super) fn cause(&self) -> String {
        let message = self.to_string();
        message.rsplit_once("; ").map_or(&*message, |(cause, _)| cause).into()
    }

    /// Whether the same request may well succeed a little later.
    pub(super) fn may_pass(&self) -> bool {
        match self {
            Self::Status { status, .. } => matches!(status, 408 | 429 | 500 | 502..=504),
            Self::Network { .. } | Self::Cut { .. } => true,
            _ => false,
        }
    }
}
