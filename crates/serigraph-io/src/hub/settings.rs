//! Where the hub and its cache are, by the variables that `huggingface_hub` reads.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use super::HubError;

const TIMEOUT: Duration = Duration::from_secs(10);

/// How a [`Hub`](super::Hub) works. It has no `Debug`, so that the token stays out of logs.
#[derive(Clone)]
#[non_exhaustive]
pub struct Settings {
    /// The hub's address: `HF_ENDPOINT`.
    pub endpoint: String,
    /// The cache's folder: `HF_HUB_CACHE`.
    pub cache: PathBuf,
    /// What is sent to the hub, and to no other host: `HF_TOKEN`, or the one saved at login.
    pub token: Option<String>,
    /// Whether only the cache is used: `HF_HUB_OFFLINE`.
    pub offline: bool,
    /// Whether a snapshot's files are links, which commits can share: not `HF_HUB_DISABLE_SYMLINKS`.
    pub links: bool,
    /// How long the hub may take to describe a file: `HF_HUB_ETAG_TIMEOUT`.
    pub check_timeout: Duration,
    /// How long a download may stand still: `HF_HUB_DOWNLOAD_TIMEOUT`.
    pub download_timeout: Duration,
    /// The wait before a failed request is first made again. Each further wait is twice as long.
    pub first_wait: Duration,
}

impl Settings {
    /// The defaults, with the `cache` in that folder and no token.
    pub fn new(cache: impl Into<PathBuf>) -> Self {
        Self {
            endpoint: "https://huggingface.co".into(),
            cache: cache.into(),
            token: None,
            offline: false,
            links: true,
            check_timeout: TIMEOUT,
            download_timeout: TIMEOUT,
            first_wait: Duration::from_millis(500),
        }
    }

    /// What the process's environment asks for. An empty variable counts as unset.
    pub fn from_env() -> Result<Self, HubError> {
        Self::from_variables(&|name| env::var_os(name), env::home_dir())
    }

    fn from_variables(
        variable: &dyn Fn(&str) -> Option<OsString>,
        user: Option<PathBuf>,
    ) -> Result<Self, HubError> {
        let value = |name: &str| variable(name).filter(|value| !value.is_empty());
        let text = |name: &str| Some(value(name)?.to_string_lossy().into_owned());
        // No shell has expanded a value from a service's file or a container's.
        let path = |name: &str| {
            let home = || user.as_ref()?.to_str();
            let expanded = |it: String| {
                shellexpand::full_with_context_no_errors(&it, home, text).into_owned().into()
            };
            Some(value(name)?.into_string().map_or_else(PathBuf::from, expanded))
        };
        let is_on = |text: Option<String>| {
            text.is_some_and(|it| ["1", "ON", "YES", "TRUE"].contains(&&*it.to_uppercase()))
        };
        let timeout = |name| {
            let seconds = text(name).and_then(|it| it.trim().parse::<u32>().ok());
            seconds.filter(|&it| it > 0).map_or(TIMEOUT, |it| Duration::from_secs(it.into()))
        };

        let caches = || path("XDG_CACHE_HOME").or_else(|| Some(user.as_ref()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
        let in_home = |name| Some(home.as_ref()?.join(name));
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        let usual = Self::new(cache.or_else(|| in_home("hub")).ok_or(HubError::NoHome)?);

        let clean = |token: String| {
            Some(token.replace(['\r', '\n'], "").trim().to_owned()).filter(|it| !it.is_empty())
        };
        let saved = || fs::read_to_string(path("HF_TOKEN_PATH").or_else(|| in_home("token"))?).ok();
        let token = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).and_then(clean);
        let token = token.or_else(|| clean(saved()?));
        Ok(Self {
            endpoint: text("HF_ENDPOINT").unwrap_or(usual.endpoint),
            token: token.filter(|_| !is_on(text("HF_HUB_DISABLE_IMPLICIT_TOKEN"))),
            offline: is_on(text("HF_HUB_OFFLINE").or_else(|| text("TRANSFORMERS_OFFLINE"))),
            links: !is_on(text("HF_HUB_DISABLE_SYMLINKS")),
            check_timeout: timeout("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
            ..usual
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `line` has `NAME=VALUE` for each variable, with commas between.
    fn settings(line: &str) -> Settings {
        let variable = |name: &str| {
            line.split(',').find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.into()))
        };
        Settings::from_variables(&variable, Some("/user".into())).unwrap()
    }

    #[test]
    fn the_most_particular_variable_names_the_cache() {
        for (line, cache) in [
            ("HF_HOME=", "/user/.cache/huggingface/hub"),
            ("XDG_CACHE_HOME=/x", "/x/huggingface/hub"),
            ("XDG_CACHE_HOME=/x,HF_HOME=~/h", "/user/h/hub"),
            ("HF_HOME=/h,HUGGINGFACE_HUB_CACHE=/old", "/old"),
            ("HUGGINGFACE_HUB_CACHE=/old,HF_HUB_CACHE=$WORK/c,WORK=/w", "/w/c"),
        ] {
            assert_eq!(settings(line).cache, PathBuf::from(cache), "{line}");
        }
        assert!(matches!(Settings::from_variables(&|_| None, None), Err(HubError::NoHome)));
    }

    #[test]
    fn an_empty_token_gives_way_to_the_saved_one() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("token"), "saved\r\n").unwrap();
        fs::write(folder.path().join("blank"), "\n").unwrap();
        for (line, token) in [
            ("HF_TOKEN= own ", Some("own")),
            ("HF_TOKEN=,HUGGING_FACE_HUB_TOKEN=old", Some("old")),
            ("HF_TOKEN=", Some("saved")),
            ("HF_TOKEN= ,HF_TOKEN_PATH=$HF_HOME/blank", None),
            ("HF_TOKEN=own,HF_HUB_DISABLE_IMPLICIT_TOKEN=1", None),
        ] {
            let found = settings(&format!("HF_HOME={},{line}", folder.path().display())).token;
            assert_eq!(found.as_deref(), token, "{line}");
        }
    }

    #[test]
    fn switches_and_times_are_read_as_python_reads_them() {
        let lines = ["HF_HUB_OFFLINE=yes", "TRANSFORMERS_OFFLINE=1", "HF_HUB_OFFLINE=0", ""];
        assert_eq!(lines.map(|line| settings(line).offline), [true, true, false, false]);
        let timed = settings("HF_HUB_ETAG_TIMEOUT=0,HF_HUB_DOWNLOAD_TIMEOUT=300");
        assert_eq!((timed.check_timeout, timed.download_timeout.as_secs()), (TIMEOUT, 300));
    }
}
