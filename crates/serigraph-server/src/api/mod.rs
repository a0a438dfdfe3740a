//! Takes a request to its route, and any refusal to the form of that route's API.

mod audio;
mod completions;
mod fields;
mod kserve;
mod texts;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, StatusCode};
use serde::Serialize;
use serde_json::{Value, json};
use serigraph::options::ByteSize;
use tokio::time::timeout;

use crate::guard::Guard;
use crate::limits::{BODY_FACTOR, Limits};
use crate::memory::{Charge, Pool};
use crate::metrics::Metrics;
use crate::models::Models;
use crate::refusal::{Dialect, Refusal};

type Response = hyper::Response<UnsyncBoxBody<Bytes, Infallible>>;

/// What a request takes beside its body and its answer.
const REQUEST_BYTES: usize = 8 << 10;

/// Once its first patience is spent, a body must come at this many bytes a second.
const LEAST_RATE: f64 = 16384.0;

/// The rest of a refused body is read for this long, since a client that is still sending cannot hear.
const DISCARDING: Duration = Duration::from_secs(2);

pub(crate) struct Api {
    pub(crate) guard: Guard,
    pub(crate) limits: Limits,
    pub(crate) pool: Arc<Pool>,
    pub(crate) models: Models,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) patience: Duration,
}

/// A request whose body has been read.
struct Call<'a> {
    head: &'a Parts,
    body: Bytes,
    charge: Charge,
    models: &'a Models,
}

/// A route, as the metrics name it, and the model that its path names.
fn route(path: &str) -> (&'static str, &str) {
    const FIXED: [&str; 13] = [
        "/health",
        "/metrics",
        "/v1/models",
        "/v1/embeddings",
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/audio/transcriptions",
        "/embed",
        "/rerank",
        "/predict",
        "/v2",
        "/v2/health/live",
        "/v2/health/ready",
    ];
    if let Some(name) = path.strip_prefix("/v1/models/") {
        return ("/v1/models/*", name);
    }
    let Some(rest) = path.strip_prefix("/v2/models/") else {
        return (FIXED.into_iter().find(|own| *own == path).unwrap_or("other"), "");
    };
    let ends = [("/v2/models/*/infer", "/infer"), ("/v2/models/*/ready", "/ready")];
    let found = ends.into_iter().find_map(|(route, end)| Some((route, rest.strip_suffix(end)?)));
    let (route, name) = found.unwrap_or(("/v2/models/*", rest));
    (route, name.strip_suffix("/versions/1").unwrap_or(name))
}

fn respond(
    kind: &'static str,
    body: impl Body<Data = Bytes, Error = Infallible> + Send + 'static,
) -> Response {
    let mut response = Response::new(body.boxed_unsync());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    response
        .headers_mut()
        .insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("its keys are strings")
}

fn small(value: &Value) -> Response {
    respond("application/json", Full::from(to_json(value)))
}

/// The seconds since 1970.
fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |it| it.as_secs())
}

impl Call<'_> {
    fn respond(&self, kind: &'static str, bytes: Vec<u8>) -> Response {
        respond(kind, Full::new(self.charge.hold(bytes)))
    }

    fn json(&self, value: &impl Serialize) -> Response {
        self.respond("application/json", to_json(value))
    }
}

impl Api {
    /// If the server `is_full` of connections, that is the answer.
    pub(crate) async fn answer(&self, request: Request<Incoming>, is_full: bool) -> Response {
        let ((head, mut body), start) = (request.into_parts(), Instant::now());
        let (route, name) = route(head.uri.path());
        let name = percent_encoding::percent_decode_str(name).decode_utf8_lossy();
        let response = match self.dispatch(route, &name, &head, &mut body, is_full).await {
            Ok(response) => response,
            Err(refusal) => {
                let discard = async { while let Some(Ok(_)) = body.frame().await {} };
                if refusal.status != StatusCode::REQUEST_TIMEOUT {
                    let _ = timeout(DISCARDING, discard).await;
                }
                refused(&refusal, head.uri.path())
            }
        };
        let (status, seconds) = (response.status().as_u16(), start.elapsed().as_secs_f64());
        tracing::debug!(route, status, seconds, "answered");
        self.metrics.observe(route, status, seconds);
        response
    }

    async fn dispatch(
        &self,
        route: &str,
        name: &str,
        head: &Parts,
        body: &mut Incoming,
        is_full: bool,
    ) -> Result<Response, Refusal> {
        self.guard.check_names(head)?;
        let is_read = matches!(head.method, Method::GET | Method::HEAD);
        if is_read && route.contains("/health") {
            return Ok(small(&json!({"live": true, "ready": true})));
        }
        self.guard.check_key(head)?;
        if is_full {
            return Err(Refusal::busy());
        }
        if let Some(response) = self.describe(route, name)? {
            return is_read.then_some(response).ok_or_else(|| wrong_method("GET"));
        }
        if head.method != Method::POST {
            return Err(wrong_method("POST"));
        }
        let charge = self.pool.charge();
        let call = Call {
            body: self.read(head, body, &charge).await?,
            head,
            charge,
            models: &self.models,
        };
        match route {
            "/v1/embeddings" => texts::embeddings(call).await,
            "/embed" => texts::embed(call).await,
            "/rerank" => texts::rerank(call).await,
            "/predict" => texts::predict(call).await,
            "/v1/chat/completions" => completions::complete(call, true).await,
            "/v1/completions" => completions::complete(call, false).await,
            "/v1/audio/transcriptions" => audio::transcribe(call).await,
            _ => kserve::infer(call, name).await,
        }
    }

    /// The answer of a route that takes no body.
    fn describe(&self, route: &str, name: &str) -> Result<Option<Response>, Refusal> {
        let model = |name: &str| json!({"id": name, "object": "model", "created": 0, "owned_by": "serigraph"});
        let value = match route {
            "/metrics" => {
                self.metrics.request_bytes.set(self.pool.used() as i64);
                let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
                return Ok(Some(respond(kind, Full::from(self.metrics.to_text()))));
            }
            "/v1/models" => {
                let all = Vec::from_iter(self.models.0.iter().map(|it| model(&it.name)));
                json!({"object": "list", "data": all})
            }
            "/v1/models/*" => model(&self.models.named(name)?.name),
            "/v2" => {
                json!({"name": "serigraph", "version": env!("CARGO_PKG_VERSION"), "extensions": ["binary_tensor_data"]})
            }
            "/v2/models/*" => kserve::metadata(self.models.named(name)?),
            "/v2/models/*/ready" => json!({"name": self.models.named(name)?.name, "ready": true}),
            "/health" | "/v2/health/live" | "/v2/health/ready" => Value::Null,
            "other" => {
                let message = "there is no such route; `/v1/models` lists the models, and the manual their routes";
                return Err(Refusal::new(StatusCode::NOT_FOUND, message));
            }
            _ => return Ok(None),
        };
        Ok(Some(small(&value)))
    }

    /// The whole `body`. It is charged as it comes, so that a client cannot hold memory by a promise.
    async fn read(
        &self,
        head: &Parts,
        body: &mut Incoming,
        charge: &Charge,
    ) -> Result<Bytes, Refusal> {
        if head.headers.get(header::CONTENT_ENCODING).is_some_and(|it| it != "identity") {
            let message = "the body is compressed; send it as it is";
            return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
        }
        let (most, start, mut bytes) = (self.limits.body_bytes(), Instant::now(), Vec::new());
        let slow = |_| {
            Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body came too slowly; send it at once")
        };
        charge.add(REQUEST_BYTES)?;
        loop {
            if bytes.len() as u64 + body.size_hint().lower().min(1 << 62) > most as u64 {
                let most = ByteSize::new(most as u64);
                return Err(Refusal::too_large(format!(
                    "the body is larger than {most}; send less at a time"
                )));
            }
            let earned = self
                .patience
                .saturating_add(Duration::from_secs_f64(bytes.len() as f64 / LEAST_RATE));
            let wait = earned.saturating_sub(start.elapsed()).min(self.patience);
            let Some(frame) = timeout(wait, body.frame()).await.map_err(slow)? else {
                bytes.shrink_to_fit();
                return Ok(bytes.into());
            };
            let frame =
                frame.map_err(|_| Refusal::invalid("the body is cut short; send all of it"))?;
            let data = frame.into_data().unwrap_or_default();
            charge.add(BODY_FACTOR * data.len())?;
            bytes.extend_from_slice(&data);
        }
    }
}

fn wrong_method(wanted: &str) -> Refusal {
    Refusal::new(StatusCode::METHOD_NOT_ALLOWED, format!("this route takes {wanted}"))
}

fn refused(refusal: &Refusal, path: &str) -> Response {
    let dialect = match path.get(..3) {
        Some("/v1") => Dialect::OpenAi,
        Some("/v2") => Dialect::KServe,
        _ => Dialect::Tei,
    };
    let mut response = small(&refusal.to_json(dialect));
    *response.status_mut() = refusal.status;
    let advice = match refusal.status {
        StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
        StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
        _ => None,
    };
    response
        .headers_mut()
        .extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
