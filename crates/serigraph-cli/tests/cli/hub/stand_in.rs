//! A hub on loopback. As the real one does, it keeps large files on another host.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use aws_lc_rs::digest::{self, Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

pub(super) const TOKEN: &str = "key";

/// What happens to a request in place of the right answer.
#[derive(Clone, Copy)]
pub(super) enum Mishap {
    Status(u16),
    /// The connection ends halfway through the body.
    Cut,
    /// The same, where no length was given, so that it seems to be the end.
    CutUnannounced,
    /// Half of the body comes, and then nothing until the client gives up.
    Stall,
    Altered,
    Longer,
    /// The whole file comes, whatever part was asked for.
    Whole,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Request {
    pub(super) is_get: bool,
    pub(super) is_for_storage: bool,
    pub(super) path: String,
    pub(super) start: usize,
    pub(super) authorization: Option<String>,
}

/// Names and contents.
type Files = Vec<(&'static str, Vec<u8>)>;

/// The repository `owner/repo`. Its branch `main` is at the last commit, and `refs/pr/1` at the first.
#[derive(Default)]
pub(super) struct Repository {
    pub(super) commits: Vec<Files>,
    /// What becomes the last commit after the next request.
    pub(super) push: Option<Files>,
    pub(super) is_gated: bool,
    /// For the next requests for headers, and for contents.
    pub(super) statuses: VecDeque<u16>,
    pub(super) mishaps: VecDeque<Mishap>,
    pub(super) requests: Vec<Request>,
    storage: String,
}

fn hex(algorithm: &'static Algorithm, bytes: &[u8]) -> String {
    digest::digest(algorithm, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(super) fn commit(number: usize) -> String {
    format!("{number:040x}")
}

/// Models count as large, and other files as small.
pub(super) fn etag(name: &str, bytes: &[u8]) -> String {
    let object = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
    if name.ends_with(".onnx") {
        hex(&SHA256, bytes)
    } else {
        hex(&SHA1_FOR_LEGACY_USE_ONLY, &object)
    }
}

struct Reply {
    status: u16,
    headers: String,
    body: Vec<u8>,
    stalls: bool,
}

impl Reply {
    fn empty(status: u16, headers: &str) -> Self {
        let headers = format!("{headers}content-length: 0\r\n");
        Self { status, headers, body: Vec::new(), stalls: false }
    }
}

impl Repository {
    fn answer(&mut self, request: &Request) -> Reply {
        if let Some(status) = self.statuses.pop_front_if(|_| !request.is_get) {
            return Reply::empty(status, "");
        }
        if let Some(rest) = request.path.strip_prefix("/owner/renamed") {
            return Reply::empty(307, &format!("location: /owner/repo{rest}\r\n"));
        }
        let has_token = request.authorization == Some(format!("Bearer {TOKEN}"));
        if self.is_gated && !request.is_for_storage && !has_token {
            return Reply::empty(401, "x-error-code: GatedRepo\r\n");
        }
        let parts = Vec::from_iter(request.path.splitn(6, '/'));
        let ["", "owner", "repo", route, revision, name] = parts[..] else {
            return Reply::empty(401, "x-error-code: RepoNotFound\r\n");
        };
        let number = match revision {
            "main" => Some(self.commits.len() - 1),
            "refs%2Fpr%2F1" => Some(0),
            _ => (0..self.commits.len()).find(|&number| commit(number) == revision),
        };
        let Some(number) = number else {
            return Reply::empty(404, "x-error-code: RevisionNotFound\r\n");
        };
        let at = format!("x-repo-commit: {}\r\n", commit(number));
        let plain = name.replace("%20", " ").replace("%3A", ":");
        let Some((_, bytes)) = self.commits[number].iter().find(|(own, _)| *own == plain) else {
            return Reply::empty(404, &format!("{at}x-error-code: EntryNotFound\r\n"));
        };
        let (tag, bytes) = (etag(name, bytes), bytes.clone());
        if route != "resolve" {
            return self.contents(request, bytes);
        }
        let mut headers = format!("{at}x-linked-etag: \"{tag}\"\r\n");
        let place = format!("/owner/repo/kept/{}/{name}", commit(number));
        headers += &match name.ends_with(".onnx") {
            true => {
                format!("x-linked-size: {}\r\nlocation: {}{place}\r\n", bytes.len(), self.storage)
            }
            false => format!("location: {place}\r\n"),
        };
        Reply::empty(302, &headers)
    }

    fn contents(&mut self, request: &Request, bytes: Vec<u8>) -> Reply {
        let (mishap, size) = (self.mishaps.pop_front_if(|_| request.is_get), bytes.len());
        let start = if matches!(mishap, Some(Mishap::Whole)) { 0 } else { request.start };
        if start > 0 && start >= size {
            return Reply::empty(416, "");
        }
        let (mut body, status) = (bytes[start..].to_vec(), if start > 0 { 206 } else { 200 });
        let mut headers = match start {
            0 => String::new(),
            _ => format!("content-range: bytes {start}-{}/{size}\r\n", size - 1),
        };
        if !matches!(mishap, Some(Mishap::CutUnannounced | Mishap::Longer)) {
            headers += &format!("content-length: {}\r\n", body.len());
        }
        match mishap {
            Some(Mishap::Status(status)) => return Reply::empty(status, "retry-after: 0\r\n"),
            Some(Mishap::Cut | Mishap::CutUnannounced | Mishap::Stall) => {
                body.truncate(body.len() / 2)
            }
            Some(Mishap::Altered) => body[0] ^= 1,
            Some(Mishap::Longer) => body.push(0),
            Some(Mishap::Whole) | None => {}
        }
        Reply { status, headers, body, stalls: matches!(mishap, Some(Mishap::Stall)) }
    }
}

fn serve(
    stream: impl Read + Write,
    hub: &Mutex<Repository>,
    is_for_storage: bool,
) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    let lines = stream.by_ref().lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let Some(first) = head.first() else { return Ok(()) };
    let header = |name: &str| {
        let mut fields = head.iter().filter_map(|line| line.split_once(':'));
        fields.find(|(own, _)| own.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
    };
    let range = header("range").map(|range| range.trim_matches(|c: char| !c.is_ascii_digit()));
    let request = Request {
        is_get: first.starts_with("GET "),
        is_for_storage,
        path: first.split(' ').nth(1).unwrap().into(),
        start: range.map_or(0, |start| start.parse().unwrap()),
        authorization: header("authorization").map(String::from),
    };
    let mut repository = hub.lock().unwrap();
    let Reply { status, headers, body, stalls } = repository.answer(&request);
    let (pushed, is_get) = (repository.push.take(), request.is_get);
    repository.commits.extend(pushed);
    repository.requests.push(request);
    drop(repository);
    let head = format!("HTTP/1.1 {status} So\r\nconnection: close\r\n{headers}\r\n");
    stream.get_mut().write_all(&[head.as_bytes(), if is_get { &body } else { &[] }].concat())?;
    stream.get_mut().flush()?;
    if stalls { stream.read_to_end(&mut Vec::new()).map(drop) } else { Ok(()) }
}

pub(super) struct StandIn {
    repository: Arc<Mutex<Repository>>,
    pub(super) endpoint: String,
}

impl StandIn {
    pub(super) fn new(files: Files) -> Self {
        Self::start(files, None)
    }

    /// One that speaks TLS, and the certificate of its authority.
    pub(super) fn secure(files: Files) -> (Self, String) {
        let mut authority = rcgen::CertificateParams::default();
        authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        authority.distinguished_name.push(rcgen::DnType::CommonName, "test authority");
        let [own_key, key] = [(); 2].map(|()| rcgen::KeyPair::generate().unwrap());
        let authority = rcgen::CertifiedIssuer::self_signed(authority, own_key).unwrap();
        let names = rcgen::CertificateParams::new(["127.0.0.1".into()]).unwrap();
        let chain = vec![names.signed_by(&key, &authority).unwrap().der().clone()];
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let config =
            ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let config = config.unwrap().with_no_client_auth();
        let config = config.with_single_cert(chain, key.serialize_der().try_into().unwrap());
        (Self::start(files, Some(Arc::new(config.unwrap()))), authority.pem())
    }

    fn start(files: Files, tls: Option<Arc<ServerConfig>>) -> Self {
        let repository = Repository { commits: vec![files], ..Repository::default() };
        let repository = Arc::new(Mutex::new(repository));
        let [endpoint, storage] = [false, true].map(|is_for_storage| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let scheme = if tls.is_some() { "https" } else { "http" };
            let address = format!("{scheme}://{}", listener.local_addr().unwrap());
            let (hub, tls) = (repository.clone(), tls.clone());
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    // A client may hang up at any time.
                    let _ = match tls.clone().map(|tls| ServerConnection::new(tls).unwrap()) {
                        Some(tls) => serve(StreamOwned::new(tls, stream), &hub, is_for_storage),
                        None => serve(stream, &hub, is_for_storage),
                    };
                }
            });
            address
        });
        repository.lock().unwrap().storage = storage;
        Self { repository, endpoint }
    }

    pub(super) fn repository(&self) -> MutexGuard<'_, Repository> {
        self.repository.lock().unwrap()
    }

    /// The requests since this was last asked.
    pub(super) fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.repository().requests)
    }

    /// Of those, the first byte of each that was for a file's contents.
    pub(super) fn transfers(&self) -> Vec<usize> {
        let requests = self.requests().into_iter();
        requests.filter(|it| it.is_get && it.path.contains("/kept/")).map(|it| it.start).collect()
    }
}
