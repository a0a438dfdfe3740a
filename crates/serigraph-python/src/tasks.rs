//! Generators and transcribers. Their answers go to Python as JSON.

use std::path::PathBuf;
use std::sync::Mutex;

use numpy::PyReadonlyArray1;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde_json::{Value, json};
use serigraph::device::threads::lock;
use serigraph_tasks::{Audio, Generation, Loader, Message, Prompt, SequenceId};

use crate::call::call;
use crate::error::Failure;
use crate::interrupt::{Cancel, interruptible};
use crate::options::Options;

#[derive(FromPyObject)]
pub(crate) enum Given {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Vec<(String, String)>),
}

impl Given {
    fn into_prompt(self, is_raw: bool) -> Prompt {
        match self {
            Self::Text(text) if is_raw => Prompt::Raw(text),
            Self::Text(text) => Prompt::Text(text),
            Self::Tokens(tokens) => Prompt::Tokens(tokens),
            Self::Chat(turns) => Prompt::Chat(
                turns.into_iter().map(|(role, text)| Message::new(role, text)).collect(),
            ),
        }
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Settings {
    max_tokens: Option<usize>,
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    repetition_penalty: f32,
    seed: Option<u64>,
    stop: Vec<String>,
    ignore_eos: bool,
    speculation: bool,
    logprobs: bool,
    raw: bool,
}

#[pyclass(frozen, module = "serigraph._native")]
pub(crate) struct Generator {
    generator: Mutex<serigraph_tasks::Generator>,
    /// Its model, its context and its own settings, as JSON.
    #[pyo3(get)]
    description: String,
}

fn described(answer: &Generation) -> Value {
    json!({
        "text": answer.text,
        "token_ids": answer.token_ids,
        "logprobs": answer.logprobs,
        "finish_reason": answer.finish.name(),
        "prompt_tokens": answer.prompt_tokens,
        "cached_tokens": answer.cached_tokens,
        "guessed_tokens": answer.guessed_tokens,
        "first_token_ms": answer.first_token.as_secs_f64() * 1e3,
        "prompt_tokens_per_second": answer.prompt_tokens_per_second,
        "tokens_per_second": answer.tokens_per_second,
    })
}

#[pymethods]
impl Generator {
    #[new]
    fn new(
        py: Python<'_>,
        folder: PathBuf,
        options: &Options,
        context: Option<usize>,
    ) -> PyResult<Self> {
        call(py, || {
            let loader = context.into_iter().fold(Loader::default(), Loader::context);
            let generator = loader.options(options.0.clone()).generator(folder)?;
            let own = generator.settings();
            let description = json!({
                "model": generator.model().to_string_lossy(),
                "context": generator.context(),
                "can_chat": generator.can_chat(),
                "settings": {
                    "max_tokens": own.max_tokens,
                    "temperature": own.temperature,
                    "top_k": own.top_k,
                    "top_p": own.top_p,
                    "min_p": own.min_p,
                    "repetition_penalty": own.repetition_penalty,
                },
            });
            Ok(Self { generator: generator.into(), description: description.to_string() })
        })
    }

    fn tokenize(&self, py: Python<'_>, prompt: Given, raw: bool) -> PyResult<Vec<u32>> {
        call(py, || Ok(lock(&self.generator).tokenize(prompt.into_prompt(raw))?))
    }

    fn start(&self, py: Python<'_>, prompt: Given, settings: Settings) -> PyResult<u64> {
        call(py, || {
            let (mut generator, given) = (lock(&self.generator), settings);
            let mut own = generator.settings().clone();
            (own.max_tokens, own.temperature, own.seed) =
                (given.max_tokens, given.temperature, given.seed);
            (own.top_k, own.top_p, own.min_p) = (given.top_k, given.top_p, given.min_p);
            (own.repetition_penalty, own.stop) = (given.repetition_penalty, given.stop);
            (own.ignore_eos, own.speculation, own.logprobs) =
                (given.ignore_eos, given.speculation, given.logprobs);
            Ok(generator.start(prompt.into_prompt(given.raw), &own)?.0)
        })
    }

    /// Appends what is new to the queue of each sequence in `pieces`.
    fn step(&self, pieces: &Bound<'_, PyDict>) -> PyResult<()> {
        for update in call(pieces.py(), || Ok(lock(&self.generator).step()?))? {
            let answer = update.finished.map(|answer| described(&answer).to_string());
            if let Some(queue) = pieces.get_item(update.sequence.0)? {
                queue.call_method1("append", ((update.text, answer),))?;
            }
        }
        Ok(())
    }

    fn cancel(&self, py: Python<'_>, sequence: u64) -> PyResult<()> {
        call(py, || {
            lock(&self.generator).cancel(SequenceId(sequence));
            Ok(())
        })
    }
}

#[derive(FromPyObject)]
pub(crate) enum Sound<'py> {
    Samples(PyReadonlyArray1<'py, f32>, u32),
    File(PathBuf),
}

#[pyclass(frozen, module = "serigraph._native")]
pub(crate) struct Transcriber {
    transcriber: Mutex<serigraph_tasks::Transcriber>,
    #[pyo3(get)]
    languages: Vec<String>,
}

#[pymethods]
impl Transcriber {
    #[new]
    fn new(py: Python<'_>, folder: PathBuf, options: &Options) -> PyResult<Self> {
        call(py, || {
            let transcriber = Loader::default().options(options.0.clone()).transcriber(folder)?;
            let languages = transcriber.languages().into_iter().map(String::from).collect();
            Ok(Self { transcriber: transcriber.into(), languages })
        })
    }

    fn transcribe(
        &self,
        py: Python<'_>,
        sound: Sound<'_>,
        language: Option<&str>,
        cancel: Option<&Cancel>,
    ) -> PyResult<String> {
        let sound = match &sound {
            Sound::Samples(samples, rate) => Ok((samples.as_slice()?, *rate)),
            Sound::File(path) => Err(path),
        };
        interruptible(py, cancel, |flag| -> Result<_, Failure> {
            let audio = sound
                .map_or_else(Audio::open, |(samples, rate)| Audio::from_samples(samples, rate))?;
            let mut transcriber = lock(&self.transcriber);
            transcriber.cancel_on(flag);
            let all = transcriber.transcribe(audio, language, |_| ())?;
            let segments =
                Vec::from_iter(all.segments.iter().map(|it| (it.start, it.end, it.text.trim())));
            Ok(json!([
                all.text(),
                segments,
                all.language,
                all.duration,
                all.to_srt(),
                all.to_vtt()
            ])
            .to_string())
        })
    }
}
