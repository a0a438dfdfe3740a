//! Requests to the hub. Redirects are followed here, so that the token goes nowhere else.

use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::header::{ACCEPT_ENCODING, AUTHORIZATION, RANGE};
use ureq::http::{HeaderValue, Response};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body, BodyReader};
use url::Url;

use super::reference::is_word;
use super::{Fault, Reference, Settings};

const MOST_REDIRECTS: usize = 20;

const COMMIT: &str = "x-repo-commit";

/// What must be escaped in one part of an address, and in a path of several.
const PART: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const PATH: &AsciiSet = &PART.remove(b'/');

/// What the hub says of a file.
pub(super) struct Listing {
    pub(super) commit: String,
    /// The name of its contents, which is a hash of them.
    pub(super) etag: String,
    pub(super) size: Option<u64>,
}

/// A file on its way.
pub(super) struct Transfer {
    /// The place in the file of the body's first byte.
    pub(super) start: u64,
    /// That of the whole file.
    pub(super) size: Option<u64>,
    pub(super) body: BodyReader<'static>,
    pub(super) host: String,
}

/// A response that is no error, and who gave it.
struct Answer {
    response: Response<Body>,
    url: Url,
}

impl Answer {
    fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.header(name)?.parse().ok()
    }

    fn redirect(&self) -> Option<Url> {
        let location = self.header("location").filter(|_| self.response.status().is_redirection());
        self.url.join(location?).ok()
    }

    /// How long the server has asked to be left alone.
    fn wait(&self) -> Option<Duration> {
        let quota = self.header("ratelimit").filter(|_| self.response.status() == 429);
        let reset = || quota?.split(';').find_map(|it| it.trim().strip_prefix("t=")?.parse().ok());
        self.number("retry-after").or_else(reset).map(Duration::from_secs)
    }
}

#[derive(Clone, Copy)]
enum Ask {
    Headers,
    BytesFrom(u64),
}

pub(super) struct Client {
    agent: Agent,
    endpoint: Url,
    settings: Settings,
}

impl Client {
    pub(super) fn new(endpoint: &Url, settings: &Settings) -> Self {
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(roots()).build())
            .user_agent(concat!("serigraph/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0);
        Self {
            agent: config.build().into(),
            endpoint: endpoint.clone(),
            settings: settings.clone(),
        }
    }

    pub(super) fn describe(&self, file: &Reference) -> Result<Listing, Fault> {
        // The hub speaks for a file that it keeps elsewhere, where its tag would mean something else.
        let answer = self.follow(file, Ask::Headers, |answer, next| {
            let is_away = next.origin() != answer.url.origin() && answer.header("etag").is_some();
            answer.header(COMMIT).is_some() && (answer.header("x-linked-etag").is_some() || is_away)
        })?;
        let word = |text: Option<&str>| text.filter(|it| is_word(it)).map(String::from);
        let etag = answer.header("x-linked-etag").or(answer.header("etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let own_size = answer.number("content-length").filter(|_| answer.redirect().is_none());
        Ok(Listing {
            commit: word(answer.header(COMMIT)).ok_or(Fault::NotAHub("names no commit"))?,
            etag: word(etag).ok_or(Fault::NotAHub("has no hash of the file"))?,
            size: answer.number("x-linked-size").or(own_size),
        })
    }

    /// The bytes of `file` from `start` on, or all of them if the server will not skip any.
    pub(super) fn open(&self, file: &Reference, start: u64) -> Result<Transfer, Fault> {
        let answer = match self.follow(file, Ask::BytesFrom(start), |_, _| false) {
            Err(Fault::Status { status: 416, .. }) if start > 0 => return self.open(file, 0),
            answer => answer?,
        };
        let (start, size) = if answer.response.status() == 206 {
            let range = answer.header("content-range").unwrap_or_default();
            let Some(rest) = range.strip_prefix(&format!("bytes {start}-")) else {
                return Err(Fault::NotAHub("holds other bytes than were asked for"));
            };
            (start, rest.split_once('/').and_then(|(_, size)| size.parse().ok()))
        } else {
            (0, answer.number("content-length"))
        };
        let body = answer.response.into_body().into_reader();
        Ok(Transfer { start, size, body, host: host(&answer.url) })
    }

    /// The first answer that is no redirect, or that `suffices` in spite of where it leads.
    fn follow(
        &self,
        file: &Reference,
        ask: Ask,
        suffices: impl Fn(&Answer, &Url) -> bool,
    ) -> Result<Answer, Fault> {
        let mut url = self.endpoint.clone();
        url.set_path(&format!(
            "{}/{}/resolve/{}/{}",
            self.endpoint.path().trim_end_matches('/'),
            file.repository,
            utf8_percent_encode(&file.revision, PART),
            utf8_percent_encode(&file.path, PATH)
        ));
        for _ in 0..MOST_REDIRECTS {
            let answer = self.send(url, ask)?;
            match answer.redirect() {
                Some(next) if !suffices(&answer, &next) => url = next,
                _ => return Ok(answer),
            }
        }
        Err(Fault::NotAHub("is one redirect after another"))
    }

    fn send(&self, url: Url, ask: Ask) -> Result<Answer, Fault> {
        let (request, timeout) = match ask {
            Ask::Headers => (self.agent.head(url.as_str()), self.settings.check_timeout),
            Ask::BytesFrom(_) => (self.agent.get(url.as_str()), self.settings.download_timeout),
        };
        let mut request = request.header(ACCEPT_ENCODING, "identity");
        if let Ask::BytesFrom(start @ 1..) = ask {
            request = request.header(RANGE, format!("bytes={start}-"));
        }
        // An origin is a scheme, a host and a port.
        let is_hub = url.origin() == self.endpoint.origin();
        let token = self.settings.token.as_ref().filter(|_| is_hub);
        if let Some(token) = token {
            let value = HeaderValue::try_from(format!("Bearer {token}"));
            let mut value = value.map_err(|_| Fault::BadToken)?;
            value.set_sensitive(true);
            request = request.header(AUTHORIZATION, value);
        }
        // Each wait is limited, and not the whole, which may rightly take hours.
        let limit = Some(timeout);
        let config = request.config().timeout_resolve(limit).timeout_connect(limit);
        let request = config.timeout_per_read(limit).timeout_per_write(limit).build();
        let response = request.call().map_err(|error| failure(error, host(&url)))?;

        let answer = Answer { response, url };
        let commit = answer.header(COMMIT).filter(|it| is_word(it)).map(String::from);
        Err(match (answer.response.status().as_u16(), answer.header("x-error-code")) {
            (200 | 206, _) => return Ok(answer),
            _ if answer.redirect().is_some() => return Ok(answer),
            (_, Some("RevisionNotFound")) => Fault::NoRevision,
            (_, Some("EntryNotFound")) => Fault::NoFile { commit },
            (_, Some("RepoNotFound" | "GatedRepo")) | (401 | 403, _) if is_hub => match token {
                Some(_) => Fault::TokenDenied,
                None => Fault::Denied,
            },
            (404, _) => Fault::NoFile { commit: None },
            (status, _) => Fault::Status { host: host(&answer.url), status, wait: answer.wait() },
        })
    }
}

/// The system's certificates, or those that `SSL_CERT_FILE` and `SSL_CERT_DIR` name.
fn roots() -> RootCerts {
    let found = rustls_native_certs::load_native_certs();
    // A bare container has none. Where some were named and cannot be read, no others stand in.
    let are_named = ["SSL_CERT_FILE", "SSL_CERT_DIR"].map(std::env::var_os).into_iter().flatten();
    if found.certs.is_empty() && are_named.into_iter().all(|path| path.is_empty()) {
        return RootCerts::WebPki;
    }
    if let Some(error) = found.errors.first().filter(|_| found.certs.is_empty()) {
        tracing::warn!("cannot read the trusted certificates: {error}");
    }
    found.certs.iter().map(|it| Certificate::from_der(it).to_owned()).into()
}

/// All that a message tells of an address, since the rest may hold a password or a signature.
fn host(url: &Url) -> String {
    url.origin().ascii_serialization()
}

pub(super) fn failure(error: ureq::Error, host: String) -> Fault {
    let tls = match &error {
        ureq::Error::Rustls(error) => Some(error),
        ureq::Error::Io(error) => error.get_ref().and_then(|inner| inner.downcast_ref()),
        _ => None,
    };
    match (tls, &error) {
        (Some(rustls::Error::InvalidCertificate(cause)), _) => {
            Fault::Certificate { host, cause: cause.to_string() }
        }
        (_, ureq::Error::BadUri(_) | ureq::Error::Http(_)) => {
            Fault::NotAHub("leads to no web address")
        }
        (_, ureq::Error::Io(cause)) => Fault::Network { host, cause: cause.to_string() },
        (_, ureq::Error::Timeout(_)) => Fault::Network { host, cause: "it timed out".into() },
        _ => Fault::Network { host, cause: error.to_string() },
    }
}
