//! `serigraph generate`.

use std::collections::BTreeMap;
use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::path::PathBuf;

use serde_json::json;
use serigraph_tasks::{
    Finish, Generation, GenerationSettings, Generator, Message, Prompt, TaskError,
};

use crate::args::{GenerateArgs, PlanArgs, TaskArgs};
use crate::error::CliError;
use crate::files::cannot_read;

/// No context holds a longer prompt.
const MOST_BYTES: u64 = 64 << 20;

struct Talk<'a> {
    generator: Generator,
    settings: GenerationSettings,
    args: &'a GenerateArgs,
    out: &'a mut dyn Write,
}

pub(crate) fn generate(args: &GenerateArgs, out: &mut dyn Write) -> Result<(), CliError> {
    let read = |path: &PathBuf| {
        let text =
            std::fs::File::open(path).and_then(|file| io::read_to_string(file.take(MOST_BYTES)));
        Ok(text.map_err(cannot_read(path))?.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
    };
    let prompts = args.prompt.iter().cloned().map(Ok).chain(args.prompt_file.iter().map(read));
    let prompts = prompts.collect::<Result<Vec<String>, CliError>>()?;
    if prompts.iter().any(String::is_empty) {
        return Err(TaskError::EmptyPrompt.into());
    }
    let loader = args
        .context
        .into_iter()
        .fold(super::loader(&args.task)?, |it, tokens| it.context(tokens.get()));
    let generator = loader.generator(&args.task.folder)?;
    if args.task.settings.resolve()?.memory().is_some() {
        tracing::info!("there is room for {} tokens", generator.context());
    }
    let mut talk =
        Talk { settings: settings(args, generator.settings().clone()), generator, args, out };
    if prompts.is_empty() { talk.chat() } else { talk.answer(prompts, &[]).map(drop) }
}

/// `serigraph plan` for a model's folder.
pub(super) fn plan(args: &PlanArgs, out: &mut dyn Write) -> Result<(), CliError> {
    if args.html.is_some() || !args.model.inputs.is_empty() || !args.model.dims.is_empty() {
        return Err(CliError::FolderPlan);
    }
    let task = TaskArgs { folder: args.model.model.clone(), settings: args.model.settings.clone() };
    let generator = super::loader(&task)?.generator(&task.folder)?;
    let (model, tokens, bytes) =
        (generator.model().to_string_lossy(), generator.context(), generator.cache_bytes());
    if args.json {
        return Ok(writeln!(
            out,
            "{:#}",
            json!({"model": model, "context": tokens, "cache_bytes": bytes})
        )?);
    }
    writeln!(
        out,
        "model     {model}\ncontext   {tokens} tokens fit, of a prompt and its answer together"
    )?;
    Ok(writeln!(
        out,
        "cache     {:.1} MiB when they are all there",
        bytes as f64 / f64::from(1 << 20)
    )?)
}

fn settings(args: &GenerateArgs, mut own: GenerationSettings) -> GenerationSettings {
    // To ask how tokens are drawn is to ask for drawing.
    let draws = args.top_k.is_some() || args.top_p.or(args.min_p).is_some();
    own.temperature = args.temperature.unwrap_or(if draws && own.temperature == 0.0 {
        1.0
    } else {
        own.temperature
    });
    own.max_tokens = args.max_tokens.map(usize::from).or(own.max_tokens);
    own.top_k = args.top_k.unwrap_or(own.top_k);
    own.top_p = args.top_p.unwrap_or(own.top_p);
    own.min_p = args.min_p.unwrap_or(own.min_p);
    own.repetition_penalty = args.repetition_penalty.unwrap_or(own.repetition_penalty);
    (own.seed, own.stop, own.logprobs) = (args.seed, args.stop.clone(), args.logprobs);
    (own.ignore_eos, own.speculation) = (args.ignore_eos, !args.no_speculation);
    own
}

/// A model's text must not drive a terminal.
pub(super) fn show(out: &mut dyn Write, text: &str) -> io::Result<()> {
    let is_terminal = io::stdout().is_terminal();
    write!(
        out,
        "{}",
        text.replace(|c: char| is_terminal && c.is_control() && !"\n\t".contains(c), "")
    )?;
    out.flush()
}

impl Talk<'_> {
    fn chat(&mut self) -> Result<(), CliError> {
        let (is_typed, mut history) = (io::stdin().is_terminal(), Vec::new());
        loop {
            if is_typed {
                write!(io::stderr(), "> ")?;
            }
            let mut line = String::new();
            if io::stdin().lock().take(MOST_BYTES).read_line(&mut line).map_err(CliError::Stdin)?
                == 0
            {
                return Ok(());
            }
            let line = line.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
            if line.trim().is_empty() {
                continue;
            }
            // The oldest turns make way for the newest, and for its answer.
            let context = self.generator.context();
            let most =
                context - self.settings.max_tokens.unwrap_or(usize::MAX).min(context / 4).max(1);
            while !history.is_empty() {
                let prompt = self.prompt(line.into(), &history);
                if self.generator.tokenize(prompt).is_ok_and(|tokens| tokens.len() <= most) {
                    break;
                }
                tracing::info!("the context is full, so the oldest turn is forgotten");
                history.drain(..2);
            }
            let answer = match self.answer(vec![line.into()], &history) {
                Err(CliError::Task(error @ TaskError::LongPrompt { .. })) if is_typed => {
                    tracing::warn!("{error}");
                    continue;
                }
                outcome => outcome?,
            };
            if self.generator.can_chat() && !self.args.raw {
                history.extend([Message::new("user", line), Message::new("assistant", answer)]);
            }
        }
    }

    fn prompt(&self, text: String, history: &[Message]) -> Prompt {
        let system = self.args.system.iter().map(|text| Message::new("system", text));
        let before = Vec::from_iter(system.chain(history.iter().cloned()));
        match before[..] {
            _ if self.args.raw => Prompt::Raw(text),
            [] => Prompt::Text(text),
            _ => Prompt::Chat([before, vec![Message::new("user", text)]].concat()),
        }
    }

    /// Prints the answer to each of the `texts`, in order, and gives the last. One alone is streamed.
    fn answer(&mut self, texts: Vec<String>, history: &[Message]) -> Result<String, CliError> {
        let (streams, mut answers) = (texts.len() == 1 && !self.args.json, BTreeMap::new());
        for text in texts {
            let prompt = self.prompt(text, history);
            self.generator.start(prompt, &self.settings)?;
        }
        while !self.generator.is_idle() {
            for update in self.generator.step()? {
                if streams {
                    show(self.out, &update.text)?;
                }
                answers.extend(update.finished.map(|answer| (update.sequence, answer)));
            }
        }
        for answer in answers.values() {
            match self.args.json {
                true => writeln!(self.out, "{}", self.to_json(answer))?,
                false => show(self.out, &format!("{}\n", if streams { "" } else { &answer.text }))?,
            }
            if answer.finish == Finish::Context {
                tracing::warn!(
                    "the answer ends here, since the context of {} tokens is full",
                    self.generator.context()
                );
            }
        }
        Ok(answers.pop_last().map(|(_, answer)| answer.text).unwrap_or_default())
    }

    fn to_json(&self, answer: &Generation) -> serde_json::Value {
        let mut all = json!({
            "text": answer.text,
            "token_ids": answer.token_ids,
            "finish_reason": answer.finish.name(),
            "prompt_tokens": answer.prompt_tokens,
            "cached_tokens": answer.cached_tokens,
            "guessed_tokens": answer.guessed_tokens,
            "prompt_tokens_per_second": answer.prompt_tokens_per_second,
            "tokens_per_second": answer.tokens_per_second,
            "first_token_ms": answer.first_token.as_secs_f64() * 1e3,
            "context": self.generator.context(),
            "model": self.generator.model().to_string_lossy(),
            "peak_bytes": crate::process::peak_bytes(),
        });
        if self.args.logprobs {
            all["logprobs"] = json!(answer.logprobs);
        }
        all
    }
}
