//! A model's chat template. It is data: it can load nothing, and its work and its output are bounded.

use std::collections::BTreeMap;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value};
use serigraph_runtime::words::printable;

use super::sandbox;
use crate::TaskError;
use crate::folder::{Config, Folder, read_text};

const MOST_BYTES: usize = 1 << 20;

const TOKENS: [&str; 4] = ["bos_token", "eos_token", "unk_token", "pad_token"];

pub(crate) struct Template {
    source: String,
    /// The spellings of the special tokens that it may name.
    pub(crate) tokens: BTreeMap<&'static str, String>,
}

impl Template {
    pub(crate) fn of(folder: &Folder) -> Result<Option<Self>, TaskError> {
        let config = folder.config(&["tokenizer_config.json"])?;
        let source = match folder.find("chat_template.jinja")? {
            Some(path) => Some(read_text(&path)?.replace("\r\n", "\n")),
            None => Self::source_in(&config)?,
        };
        let Some(mut source) = source else { return Ok(None) };
        if source.len() > MOST_BYTES {
            return Err(TaskError::Template("it is larger than 1 MiB".into()));
        }
        // These only mark what is trained on.
        for (mark, plain) in [("endgeneration", "endif"), ("generation", "if true")] {
            for start in ["{% ", "{%- "] {
                source = source.replace(&format!("{start}{mark} "), &format!("{start}{plain} "));
            }
        }
        let mut tokens = BTreeMap::new();
        for name in TOKENS {
            let spelling: Option<String> =
                config.get(&[&format!("/{name}/content"), &format!("/{name}")])?;
            tokens.extend(spelling.map(|spelling| (name, spelling)));
        }
        Ok(Some(Self { source, tokens }))
    }

    /// The one template of `config`, or the default one of several.
    fn source_in(config: &Config) -> Result<Option<String>, TaskError> {
        config.get(&["/chat_template"]).or_else(|_| {
            let all: Vec<BTreeMap<String, String>> =
                config.get(&["/chat_template"])?.unwrap_or_default();
            let default =
                all.into_iter().find(|it| it.get("name").is_some_and(|name| name == "default"));
            Ok(default.and_then(|mut it| it.remove("template")))
        })
    }

    /// The text of `messages`, each a role and its content. If it `asks`, it goes on to open an answer.
    pub(crate) fn render(&self, messages: &[[String; 2]], asks: bool) -> Result<String, TaskError> {
        let render = || {
            let mut environment = Environment::new();
            environment
                .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
            environment.add_filter("tojson", to_json);
            environment
                .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
            let refuse =
                |message: String| Err::<(), _>(Error::new(ErrorKind::InvalidOperation, message));
            environment.add_function("raise_exception", refuse);
            environment.add_function("strftime_now", today);
            let message = |[role, content]: &[String; 2]| {
                Value::from(BTreeMap::from([("role", role.clone()), ("content", content.clone())]))
            };
            let mut context = BTreeMap::from_iter(
                self.tokens.iter().map(|(name, it)| (*name, Value::from(it.as_str()))),
            );
            context.extend([
                ("messages", Value::from(Vec::from_iter(messages.iter().map(message)))),
                ("add_generation_prompt", Value::from(asks)),
                ("tools", Value::from(())),
            ]);
            let bytes = messages.iter().flatten().map(String::len).sum();
            sandbox::render(environment, &self.source, context.into(), [messages.len(), bytes])
        };
        render().map_err(|error: Error| {
            TaskError::Template(match error.kind() {
                ErrorKind::OutOfFuel => "it does far more than a template needs to".into(),
                _ => printable(&error.to_string()),
            })
        })
    }
}

/// As in `transformers`, which escapes nothing for HTML and puts a space after each separator.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let text = serde_json::to_string_pretty(value);
    let text = text.map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    let (indent, mut all) = (options.get::<Option<u8>>("indent")?, String::new());
    for line in text.split('\n') {
        let own = line.trim_start_matches(' ');
        match indent {
            Some(each) if !all.is_empty() => {
                all +=
                    &format!("\n{}", " ".repeat((line.len() - own.len()) / 2 * usize::from(each)));
            }
            None if all.ends_with(',') => all.push(' '),
            _ => {}
        }
        all += own;
    }
    Ok(all)
}

fn today(format: &str) -> Result<String, Error> {
    let now = jiff::Timestamp::now();
    let text = jiff::fmt::strtime::format(format, now);
    text.map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}
