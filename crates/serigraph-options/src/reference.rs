//! Writes the tables of `docs/reference/options.md` from the declarations, and checks that they
//! are current.

use std::{env, fs};

use crate::SessionOptions;
use crate::declare::{Leaf, leaves};
use crate::effect::{Effect, INFERENCE_ONLY, NO_SPILLS, NOT_AN_IPU, Support};
use crate::paddle::{Becomes, PADDLE_KEYS};
use crate::role::Role;
use crate::value::Value;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference/options.md");
const UPDATE: &str = "SERIGRAPH_UPDATE_DOCS=1 cargo test -p serigraph-options --lib";

fn row(name: &str, leaf: &Leaf<'_>) -> String {
    let declaration = leaf.declaration;
    let default = match leaf.slot.default_value() {
        Value::Absent => "unset".into(),
        value => format!("`{value}`"),
    };
    let effect = match leaf.support() {
        Support::Always(effect) => effect.to_string(),
        Support::Gpu(elsewhere) => format!("obeyed on [`cuda`](cuda.md); elsewhere {elsewhere}"),
        Support::IpuTargets => format!("obeyed; no effect when {NOT_AN_IPU}"),
        Support::HostComputes(reason) => format!("obeyed; no effect on `cuda`: {reason}"),
        Support::Spills => format!("obeyed; not supported on `cuda`: {NO_SPILLS}"),
        Support::Storage => Effect::Obeyed.to_string(),
        Support::Only { value, reason } => {
            format!("`{value}` is obeyed; else not supported: {reason}")
        }
    };
    let effect = match crate::effect_in_training(&leaf.key) {
        Some(training) if effect.ends_with(INFERENCE_ONLY) && !effect.starts_with('`') => {
            format!("only for training, where it is {training}")
                .replace("is no effect", "has no effect")
        }
        Some(training) => format!("{effect}. In training, {training}"),
        None => effect,
    };
    let hashed = match declaration.role {
        Role::Program => "yes",
        Role::Planned => "yes, and whether set",
        Role::UnlessOff(_) => "unless switched off",
        Role::EngineFlags => "yes, but for profiling",
        Role::Ignored => "no",
    };
    let (help, takes) = (declaration.help.trim(), leaf.slot.describe(declaration.limits));
    format!("| `{name}` | {help} | {takes} | {default} | {effect} | {hashed} |\n")
}

fn option_tables() -> String {
    let defaults = SessionOptions::default();
    let mut groups: Vec<(String, String)> = Vec::new();
    for leaf in leaves(&defaults) {
        let (title, name) = match leaf.key.split_once('.') {
            Some((group, name)) => (format!("`{group}`"), name),
            None => ("Top-level options".into(), leaf.key.as_str()),
        };
        match groups.last_mut() {
            Some((last, rows)) if *last == title => *rows += &row(name, &leaf),
            _ => groups.push((title, row(name, &leaf))),
        }
    }
    // The location settings are alike, and share a table for as long as their effects are.
    groups.dedup_by(|(title, rows), (shared_title, shared_rows)| {
        let alike = rows == shared_rows;
        if alike {
            *shared_title += &format!(", {title}");
        }
        alike
    });
    let header = "| Key | Meaning | Takes | Default | Effect | Fingerprint |\n|-|-|-|-|-|-|";
    groups.iter().map(|(title, rows)| format!("\n## {title}\n\n{header}\n{rows}")).collect()
}

fn paddle_table() -> String {
    let rows = PADDLE_KEYS.iter().map(|(key, targets)| {
        let targets = targets.iter().map(|(target, becomes)| match becomes {
            Becomes::Itself => format!("`{target}`"),
            Becomes::Either(yes, no) => format!("`{target}`: {yes} if on, else {no}"),
            Becomes::Always(value) => format!("`{target}`: {value}"),
            Becomes::Seed => format!("`{target}`; 2^64 - 1 leaves it unset"),
        });
        format!("| `{key}` | {} |\n", targets.collect::<Vec<_>>().join("; "))
    });
    let rows: String = rows.collect();
    format!("\n## Keys that only `[ipu_strategy]` takes\n\n| Key | Sets |\n|-|-|\n{rows}")
}

#[test]
fn the_reference_page_is_current() {
    let marker = format!("<!-- The rest of this page is written by: {UPDATE} -->\n");
    let page = fs::read_to_string(PAGE).unwrap().replace("\r\n", "\n");
    let (introduction, _) = page.split_once(&marker).expect("the page has lost its marker");
    let current = [introduction, &marker, &option_tables(), &paddle_table()].concat();
    if env::var_os("SERIGRAPH_UPDATE_DOCS").is_some() {
        fs::write(PAGE, current).unwrap();
    } else {
        assert!(page == current, "docs/reference/options.md is out of date; run {UPDATE}");
    }
}
