//! Finds circles among a crate's top-level modules, by the paths in its code that is not a test.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use proc_macro2::TokenTree::{self, Group, Ident, Punct};
use proc_macro2::{Delimiter, TokenStream};

/// Gives the text of a file, by its path within `src`.
type Read<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The top-level modules that each uses.
type Uses<'a> = BTreeMap<&'a str, BTreeSet<&'a str>>;

#[derive(Default)]
struct Crate {
    /// The names at the root that each top-level module's paths go through.
    mentions: BTreeMap<String, BTreeSet<String>>,
    /// The names of the items in each top-level module, for the root's `use module::*`.
    items: HashMap<String, Vec<String>>,
    /// The module behind each name that the root imports.
    exports: HashMap<String, String>,
    globs: Vec<String>,
}

fn trees(stream: TokenStream) -> Vec<TokenTree> {
    stream.into_iter().collect()
}

fn is(token: &TokenTree, mark: char) -> bool {
    matches!(token, Punct(own) if own.as_char() == mark)
}

fn ends_item(token: &TokenTree) -> bool {
    is(token, ';') || matches!(token, Group(body) if body.delimiter() == Delimiter::Brace)
}

/// What follows `word::`, if `tokens` start so.
fn after<'t>(word: &str, tokens: &'t [TokenTree]) -> Option<&'t [TokenTree]> {
    match tokens {
        [Ident(first), a, b, rest @ ..] if first == word && is(a, ':') && is(b, ':') => Some(rest),
        _ => None,
    }
}

/// What `pick` takes from each path of a tree such as `{a::b, c}`, braces opened.
fn names(path: &[TokenTree], pick: fn(&[TokenTree]) -> Option<&TokenTree>) -> Vec<String> {
    match pick(path) {
        Some(Group(list)) => {
            let list = trees(list.stream());
            list.split(|token| is(token, ',')).flat_map(|path| names(path, pick)).collect()
        }
        name => name.iter().map(ToString::to_string).collect(),
    }
}

impl Crate {
    fn scan(&mut self, mut tokens: &[TokenTree], module: &[String], read: Read<'_>) {
        while let [first, rest @ ..] = tokens {
            let mut taken = 1;
            match (first, rest) {
                (_, [Group(attribute), item @ ..])
                    if is(first, '#')
                        && attribute.to_string().replace(' ', "") == "[cfg(test)]" =>
                {
                    taken = 2 + item.iter().position(ends_item).map_or(item.len(), |end| end + 1);
                }
                (Ident(word), [Ident(name), body, ..]) if word == "mod" => {
                    self.enter(&[module, &[name.to_string()]].concat(), body, read);
                    taken = 3;
                }
                (Ident(word), _) if word == "use" && module.is_empty() => {
                    self.export(rest.split(|token| is(token, ';')).next().unwrap());
                }
                (Ident(_), _) if !module.is_empty() => self.note(tokens, module),
                (Group(inner), _) => self.scan(&trees(inner.stream()), module, read),
                _ => {}
            }
            tokens = &tokens[taken..];
        }
    }

    fn enter(&mut self, module: &[String], body: &TokenTree, read: Read<'_>) {
        self.mentions.entry(module[0].clone()).or_default();
        let path = module.join("/");
        let file = || read(&format!("{path}.rs")).or_else(|| read(&format!("{path}/mod.rs")));
        let body = match body {
            Group(inline) => inline.stream(),
            _ => file().unwrap_or_else(|| panic!("module {path} has no file")).parse().unwrap(),
        };
        self.scan(&trees(body), module, read);
    }

    fn export(&mut self, path: &[TokenTree]) {
        let path = after("crate", path).or(after("self", path)).unwrap_or(path);
        for name in names(path, <[_]>::last) {
            match name.as_str() {
                "*" => self.globs.push(path[0].to_string()),
                _ => drop(self.exports.insert(name, path[0].to_string())),
            }
        }
    }

    /// Notes the item or the path to the root that `tokens` start with.
    fn note(&mut self, tokens: &[TokenTree], module: &[String]) {
        const ITEMS: [&str; 7] = ["struct", "enum", "trait", "type", "fn", "const", "static"];
        let climbed = module.iter().try_fold(tokens, |rest, _| after("super", rest));
        if let Some(path) = after("crate", tokens).or(climbed) {
            self.mentions.get_mut(&module[0]).unwrap().extend(names(path, <[_]>::first));
        } else if let [Ident(word), Ident(name), ..] = tokens
            && ITEMS.iter().any(|item| word == item)
        {
            self.items.entry(module[0].clone()).or_default().push(name.to_string());
        }
    }

    /// The top-level module that a name at the root stands for.
    fn module_of<'a>(&'a self, name: &'a String) -> Option<&'a str> {
        let has = |module: &&String| self.items.get(*module).is_some_and(|all| all.contains(name));
        let owners = [Some(name), self.exports.get(name), self.globs.iter().find(has)];
        owners.into_iter().flatten().find(|own| self.mentions.contains_key(*own)).map(|own| &**own)
    }
}

/// The shortest circle in which `start` is the first by name.
fn circle_from(start: &str, uses: &Uses<'_>) -> Option<String> {
    let (mut ways, mut seen) = (VecDeque::from([vec![start]]), BTreeSet::new());
    while let Some(way) = ways.pop_front() {
        for &next in &uses[way[way.len() - 1]] {
            let longer = [&way[..], &[next]].concat();
            if next == start {
                return Some(longer.join(" -> "));
            }
            if next > start && seen.insert(next) {
                ways.push_back(longer);
            }
        }
    }
    None
}

/// Each circle, as `a -> b -> a`. A name that the root re-exports counts as its module, and one
/// that the root defines counts as none.
pub(super) fn circles(read: Read<'_>) -> Vec<String> {
    let (root, mut found) = (read("lib.rs").or_else(|| read("main.rs")).unwrap(), Crate::default());
    found.scan(&trees(root.parse().unwrap()), &[], read);
    let mut uses = Uses::new();
    for (module, names) in &found.mentions {
        let used = names.iter().filter_map(|name| found.module_of(name));
        uses.insert(module, used.filter(|used| used != module).collect());
    }
    uses.keys().filter_map(|start| circle_from(start, &uses)).collect()
}

#[test]
fn a_circle_is_caught_however_it_is_spelled() {
    let root = "mod a; mod b; mod c; pub use a::{A, x::Y as Z}; pub use c::*; struct Root;";
    let (short, long) = (Some("a -> b -> a"), Some("a -> b -> c -> a"));
    for (b, wanted) in [
        ("use crate::a::A;", short),
        ("use crate::{Root, a::{self, x}};", short),
        ("fn f() { g!(crate::A::new()) }", short),
        ("use super::Z;", short),
        ("mod inner { use super::super::a; }", short),
        ("#[cfg(test)] mod tests; use crate::A;", short),
        ("use crate::C;", long),
        ("use crate::{Root, b::B};", None),
        ("mod inner { use super::a; }", None),
        ("#[cfg(test)] mod tests { use crate::A; }", None),
        ("/// [`crate::A`]\nconst TEXT: &str = \"crate::A\";", None),
    ] {
        let files = HashMap::from([
            ("lib.rs", root),
            ("a/mod.rs", "mod x;"),
            ("a/x.rs", "use crate::b::B;"),
            ("b.rs", b),
            ("c.rs", "pub struct C(crate::A);"),
        ]);
        let found = circles(&|path| files.get(path).map(ToString::to_string));
        assert_eq!(found, wanted.as_slice(), "{b}");
    }
}
