//! The name of a repository, or of something in one.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

use super::HubError;

const MAIN: &str = "main";

/// `OWNER/REPO[@REVISION][/PATH]`, which is what follows `hf:` on the command line.
///
/// The revision is a branch, a tag or a commit, and `main` by default. A `/` in it is written `%2F`,
/// but for those in `refs/pr/N` and `refs/convert/NAME`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    pub(super) repository: String,
    pub(super) revision: String,
    /// Empty for the whole repository.
    pub(super) path: String,
}

impl Reference {
    /// The file or folder `name` within this one, unless that would leave it.
    pub(super) fn join(&self, name: &str) -> Option<Self> {
        let parts = self.path.split_terminator('/').chain(name.split('/'));
        let path = Vec::from_iter(parts.filter(|part| *part != ".")).join("/");
        stays_inside(&path).then(|| Self { path, ..self.clone() })
    }

    /// The folder that it is in.
    pub(super) fn parent(&self) -> Self {
        let path = self.path.rsplit_once('/').map_or("", |(folder, _)| folder).into();
        Self { path, ..self.clone() }
    }

    /// Whether its revision can never mean other files.
    pub(super) fn is_pinned(&self) -> bool {
        let is_digit = |c: u8| matches!(c, b'0'..=b'9' | b'a'..=b'f');
        matches!(self.revision.len(), 40 | 64) && self.revision.bytes().all(is_digit)
    }
}

/// Whether `path` leads to something within the folder that it is joined to.
fn stays_inside(path: &str) -> bool {
    let special = |c: char| c.is_control() || c == '\\' || (cfg!(windows) && c == ':');
    !path.contains(special) && path.split('/').all(|part| !["", ".", ".."].contains(&part))
}

/// Whether `text` is fit to be a name in both an address and the cache.
pub(super) fn is_word(text: &str) -> bool {
    let is_letter = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    (1..=200).contains(&text.len()) && !text.starts_with('.') && text.chars().all(is_letter)
}

fn parse(text: &str) -> Option<Reference> {
    let (owner, rest) = text.split_once('/')?;
    let (name, rest) = rest.split_at(rest.find(['@', '/']).unwrap_or(rest.len()));
    let (revision, path) = match rest.strip_prefix('@') {
        None => (MAIN, rest),
        Some(rest) => {
            let is_special = rest.starts_with("refs/pr/") || rest.starts_with("refs/convert/");
            let end = rest.match_indices('/').nth(if is_special { 2 } else { 0 });
            rest.split_at(end.map_or(rest.len(), |(end, _)| end))
        }
    };
    let revision = percent_decode_str(revision).decode_utf8().ok()?.into_owned();
    let path = path.strip_prefix('/').unwrap_or(path);
    // The cache joins the owner to the name with two dashes.
    let is_sound = [owner, name].iter().all(|word| is_word(word) && !word.contains("--"))
        && stays_inside(&revision)
        && (path.is_empty() || stays_inside(path))
        && !path.contains('?');
    is_sound.then(|| Reference {
        repository: format!("{owner}/{name}"),
        revision,
        path: path.into(),
    })
}

impl FromStr for Reference {
    type Err = HubError;

    fn from_str(text: &str) -> Result<Self, HubError> {
        parse(text).ok_or_else(|| HubError::Reference(text.into()))
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repository)?;
        if self.revision != MAIN {
            write!(f, "@{}", self.revision.replace('%', "%25").replace('/', "%2F"))?;
        }
        if self.path.is_empty() { Ok(()) } else { write!(f, "/{}", self.path) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_revision_ends_where_the_path_begins() {
        for (text, revision, path) in [
            ("o/r", "main", ""),
            ("o/r/a@b/m 1.onnx", "main", "a@b/m 1.onnx"),
            ("o/r@v1.0", "v1.0", ""),
            ("o/r@v1.0/onnx/m.onnx", "v1.0", "onnx/m.onnx"),
            ("o/r@refs/pr/7/m.onnx", "refs/pr/7", "m.onnx"),
            ("o/r@team%2Fnew/m.onnx", "team/new", "m.onnx"),
        ] {
            let reference = parse(text).unwrap();
            assert_eq!((&*reference.revision, &*reference.path), (revision, path));
            assert_eq!(parse(&reference.to_string()), Some(reference));
        }
    }

    #[test]
    fn no_name_leads_out_of_its_place_in_the_cache() {
        for text in ["", "o", "../r/m", "o/../m", "a--b/c/m", "o/r@/m", "o/r@..%2F../m", "o/r//m"] {
            assert_eq!(parse(text), None, "{text}");
        }
        let folder = parse("o/r/onnx/m.onnx").unwrap().parent();
        assert_eq!(folder.join("./data"), parse("o/r/onnx/data"));
        assert_eq!(["../data", "/data", "a\\b"].map(|name| folder.join(name)), [None, None, None]);
    }
}
