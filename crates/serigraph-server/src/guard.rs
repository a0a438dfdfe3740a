//! Who may ask: the API key, and on loopback the names that a web page could not have chosen.

use std::net::IpAddr;

use hyper::StatusCode;
use hyper::header::{AUTHORIZATION, HOST, HeaderValue, ORIGIN};
use hyper::http::request::Parts;
use hyper::http::uri::{Authority, Uri};

use crate::refusal::Refusal;
use crate::{ServeError, Settings};

pub(crate) struct Guard {
    /// Hashes are compared in constant time.
    key: Option<blake3::Hash>,
    /// On loopback, the other hosts that a request may name.
    hosts: Option<Vec<String>>,
}

fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

impl Guard {
    pub(crate) fn new(settings: &Settings) -> Result<Self, ServeError> {
        let is_local = is_loopback(settings.address.ip());
        match &settings.api_key {
            None if !is_local && !settings.is_open => Err(ServeError::NoKey(settings.address)),
            Some(key) if key.is_empty() || !key.bytes().all(|it| it.is_ascii_graphic()) => {
                Err(ServeError::BadKey)
            }
            key => Ok(Self {
                key: key.as_ref().map(|key| blake3::hash(key.as_bytes())),
                hosts: is_local.then(|| settings.hosts.clone()),
            }),
        }
    }

    /// Refuses a request that a page of another site sent, or that a name of its choice led here.
    pub(crate) fn check_names(&self, head: &Parts) -> Result<(), Refusal> {
        let Some(hosts) = &self.hosts else { return Ok(()) };
        let is_own = |authority: &Authority| {
            let host = authority.host();
            let mut names = hosts.iter().map(String::as_str).chain(["localhost"]);
            !authority.as_str().contains('@')
                && (names.any(|name| name.eq_ignore_ascii_case(host))
                    || host.trim_matches(['[', ']']).parse().is_ok_and(is_loopback))
        };
        let is_own_host =
            |it: &HeaderValue| Authority::try_from(it.as_bytes()).is_ok_and(|it| is_own(&it));
        let is_own_origin = |it: &HeaderValue| {
            Uri::try_from(it.as_bytes())
                .is_ok_and(|it| it.scheme().is_some() && it.authority().is_some_and(is_own))
        };
        let is_allowed = head.uri.authority().is_none_or(is_own)
            && head.headers.get_all(HOST).iter().all(is_own_host)
            && head.headers.get_all(ORIGIN).iter().all(is_own_origin);
        let message = "the request names a foreign Host or Origin; use localhost, or start the server with --allow-host";
        is_allowed.then_some(()).ok_or_else(|| Refusal::new(StatusCode::FORBIDDEN, message))
    }

    pub(crate) fn check_key(&self, head: &Parts) -> Result<(), Refusal> {
        let given =
            head.headers.get(AUTHORIZATION).and_then(|it| it.to_str().ok()?.split_once(' '));
        let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        if self.key.is_none()
            || self.key == given.map(|(_, key)| blake3::hash(key.trim().as_bytes()))
        {
            return Ok(());
        }
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
        Err(Refusal::new(StatusCode::UNAUTHORIZED, message).coded("invalid_api_key"))
    }
}
