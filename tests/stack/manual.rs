//! The manual's links lead somewhere, and the README leads to every page.

use std::fs;
use std::path::{Path, PathBuf};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// The pages in each part of the manual.
fn pages() -> Vec<PathBuf> {
    let parts = entries(&root().join("docs")).into_iter().filter(|part| part.is_dir());
    let files = parts.flat_map(|part| entries(&part));
    files.filter(|file| file.extension().is_some_and(|extension| extension == "md")).collect()
}

/// The text of `page` outside its code blocks.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// Where the relative links of `page` lead.
fn links(page: &Path) -> Vec<String> {
    let text = prose(page);
    let targets = text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
    targets.filter(|target| !target.contains("://")).map(String::from).collect()
}

/// The name that GitHub gives a heading.
fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.chars().filter(|&c| c.is_alphanumeric() || c == '-' || c == '_').collect()
}

fn resolves(page: &Path, link: &str) -> bool {
    let (path, name) = link.split_once('#').unwrap_or((link, ""));
    let target = if path.is_empty() { page.to_path_buf() } else { page.with_file_name(path) };
    let is_named = |line: &str| line.starts_with('#') && anchor(line) == name;
    target.exists() && (name.is_empty() || prose(&target).lines().any(is_named))
}

#[test]
fn every_link_resolves() {
    let others = ["README.md", "CHANGELOG.md", "tests/peers/README.md", "tests/fuzz/README.md"];
    let mut broken = Vec::new();
    for page in pages().into_iter().chain(others.map(|other| root().join(other))) {
        let lost = links(&page).into_iter().filter(|link| !resolves(&page, link));
        broken.extend(lost.map(|link| format!("{}: {link}", page.display())));
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn a_missing_page_or_heading_is_noticed() {
    let readme = root().join("README.md");
    assert!(resolves(&readme, "#serigraph"));
    assert!(!resolves(&readme, "#no-such-heading"));
    assert!(!resolves(&readme, "docs/no-such-page.md"));
}

#[test]
fn the_readme_leads_to_every_page() {
    let listed = Vec::from_iter(links(&root().join("README.md")).iter().map(|to| root().join(to)));
    let mut unlisted = pages();
    assert!(!unlisted.is_empty());
    unlisted.retain(|page| !listed.contains(page));
    assert!(unlisted.is_empty(), "{unlisted:#?}");
}
