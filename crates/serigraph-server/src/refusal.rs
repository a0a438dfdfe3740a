//! Why a request was refused, in the form of each API.

use hyper::StatusCode;
use serde_json::{Value, json};
use serigraph::ErrorKind;
use serigraph_tasks::TaskError;

/// Whose form of error a route has.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Dialect {
    OpenAi,
    Tei,
    KServe,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Refusal {
    pub(crate) status: StatusCode,
    message: String,
    /// The parameter at fault, and OpenAI's code.
    parameter: Option<String>,
    code: Option<&'static str>,
}

/// A message may quote the request, but not at length.
const MESSAGE_BYTES: usize = 1000;

impl Refusal {
    pub(crate) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let message = message.into();
        let message = message[..message.floor_char_boundary(MESSAGE_BYTES)].into();
        Self { status, message, parameter: None, code: None }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// `name` has a `fault`, which is the rest of a sentence.
    pub(crate) fn parameter(name: &str, fault: impl AsRef<str>) -> Self {
        let name = &name[..name.floor_char_boundary(100)];
        Self {
            parameter: Some(name.into()),
            ..Self::invalid(format!("`{name}` {}", fault.as_ref()))
        }
    }

    pub(crate) fn too_large(message: impl Into<String>) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    }

    pub(crate) fn busy() -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "the server is full; try again in a second")
            .coded("rate_limit_exceeded")
    }

    /// Its cause is for the log, since it may name the server's files.
    pub(crate) fn failed() -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "the model failed; the server's log says why")
    }

    pub(crate) fn coded(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub(crate) fn to_json(&self, dialect: Dialect) -> Value {
        let Self { status, message, parameter, code } = self;
        let [openai, tei] = match status.as_u16() {
            429 => ["rate_limit_error", "Overloaded"],
            500.. => ["server_error", "Backend"],
            _ => ["invalid_request_error", "Validation"],
        };
        match dialect {
            Dialect::OpenAi => {
                json!({"error": {"message": message, "type": openai, "param": parameter, "code": code}})
            }
            Dialect::Tei => json!({"error": message, "error_type": tei}),
            Dialect::KServe => json!({"error": message}),
        }
    }
}

impl From<TaskError> for Refusal {
    fn from(error: TaskError) -> Self {
        match (&error, error.kind()) {
            (TaskError::LongPrompt { .. } | TaskError::HugePrompt { .. }, _) => {
                Self::invalid(error.to_string()).coded("context_length_exceeded")
            }
            (TaskError::Template(_) | TaskError::Tokenizer(_), _)
            | (_, ErrorKind::Input | ErrorKind::Options | ErrorKind::Cancelled) => {
                Self::invalid(error.to_string())
            }
            (_, ErrorKind::Memory) => Self::too_large(error.to_string()),
            _ => {
                tracing::error!("{error}");
                Self::failed()
            }
        }
    }
}
