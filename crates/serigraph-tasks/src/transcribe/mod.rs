//! Writes down speech with a model of Whisper's kind.

mod audio;
mod codec;
mod mel;
mod ogg;
mod transcript;
mod vocabulary;

use std::collections::HashSet;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use self::audio::Audio;
use self::audio::Resampled;
use self::mel::Mel;
pub use self::transcript::{Segment, Transcript};
use self::vocabulary::Vocabulary;
use crate::encoder::Source;
use crate::folder::{Config, Folder};
use crate::generate::sample;
use crate::logits::log_sum_exp;
use crate::stepper::Stepper;
use crate::text::Tokenizer;
use crate::{GenerationSettings, Loader, TaskError};

/// A window is read at each of these until it neither loops nor is unlikely.
const TEMPERATURES: [f32; 4] = [0.0, 0.2, 0.5, 0.8];

/// Text is unlikely under this mean log-probability. With this chance of no speech too, it is dropped.
const UNLIKELY: f32 = -1.0;
const NO_SPEECH: f32 = 0.6;

/// No sample of a silent window is louder.
const SILENCE: f32 = 1e-4;

/// The frames between two of the model's times.
const FRAMES_PER_TIME: usize = 2;

/// What a decoder of sound and the logits take, beside the window and its spectrogram.
const OTHER_BYTES: u64 = 2 << 20;

/// Writes down speech, thirty seconds at a time, so that its memory does not depend on the length.
pub struct Transcriber {
    stepper: Stepper,
    tokenizer: Tokenizer,
    vocabulary: Vocabulary,
    mel: Mel,
    settings: GenerationSettings,
}

/// The first and last sample of a segment, and its tokens.
type Part<'t> = ([usize; 2], &'t [u32]);

/// The tokens of a window, and their mean log-probability.
struct Reading {
    tokens: Vec<u32>,
    likelihood: f32,
}

impl Reading {
    /// Whether most of its runs of three tokens are repeats.
    fn loops(&self, vocabulary: &Vocabulary) -> bool {
        let text = Vec::from_iter(self.tokens.iter().filter(|&&token| token < vocabulary.end));
        text.len() > 48 && HashSet::<_>::from_iter(text.windows(3)).len() * 3 < text.len()
    }
}

impl Loader {
    /// The same as [`Transcriber::open`].
    pub fn transcriber(&self, folder: impl AsRef<Path>) -> Result<Transcriber, TaskError> {
        Transcriber::load(self, &self.folder(folder.as_ref())?)
    }
}

impl Transcriber {
    /// Opens a folder, an `.onnx` file within one, or `hf:OWNER/REPO[@REVISION][/PATH]`. A [`Loader`] takes options.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self, TaskError> {
        Loader::default().transcriber(folder)
    }

    fn load(loader: &Loader, folder: &Folder) -> Result<Self, TaskError> {
        let config = folder.config(&[
            "generation_config.json",
            "preprocessor_config.json",
            "config.json",
        ])?;
        let unsuited = |cause| folder.unsuited("transcribe", cause);
        let (models, path) = (folder.models(&config)?, folder.require("tokenizer.json")?);
        if models.encoder.is_none() {
            return Err(unsuited("it has no encoder; give a Whisper model"));
        }
        let mel = Mel::of(&config)?.ok_or_else(|| {
            unsuited("its `preprocessor_config.json` has sizes that no model has")
        })?;
        let encoded = mel.frames.div_ceil(FRAMES_PER_TIME);
        let (tokenizer, stepper) = loader.both(
            || Tokenizer::open(&path),
            || Stepper::open(loader, &models, &config, 1, Some(encoded)),
        );
        let (mut stepper, tokenizer) = (stepper?, tokenizer?);
        let vocabulary = Vocabulary::of(&config, &tokenizer)?;
        let vocabulary = vocabulary
            .ok_or_else(|| unsuited("it lacks Whisper's special tokens; give a Whisper model"))?;
        let sound = 4 * (mel.window() + 2 * mel.bands() * mel.frames) as u64;
        let most = (stepper.longest / 2 + 4).min(stepper.longest);
        stepper.fit(&tokenizer, sound + OTHER_BYTES, [most, encoded])?;
        stepper.reserve(stepper.cache.bytes(most, encoded));
        stepper.context = most;
        Ok(Self {
            stepper,
            tokenizer,
            vocabulary,
            mel,
            settings: GenerationSettings::of(&Config::default())?,
        })
    }

    /// Makes its work fail as cancelled for as long as `flag` is true.
    pub fn cancel_on(&mut self, flag: Arc<AtomicBool>) {
        self.stepper.cancel.0 = Some(flag);
    }

    /// The codes of the languages that it knows.
    pub fn languages(&self) -> Vec<&str> {
        let codes = Vec::from_iter(self.vocabulary.languages.keys().map(String::as_str));
        if codes.is_empty() { vec!["en"] } else { codes }
    }

    /// Transcribes `audio`, and gives each segment to `on_segment` as it is found. Without a `language`,
    /// that of the first speech is taken.
    pub fn transcribe(
        &mut self,
        audio: Audio<'_>,
        language: Option<&str>,
        mut on_segment: impl FnMut(&Segment),
    ) -> Result<Transcript, TaskError> {
        let language = language.map(str::to_lowercase);
        if let Some(asked) = language.clone().filter(|asked| !self.languages().contains(&&**asked))
        {
            return Err(TaskError::Language { asked, known: self.languages().join(", ") });
        }
        let (mut sound, window) = (Resampled::new(audio, self.mel.rate)?, self.mel.window());
        let (mut samples, mut passed) = (Vec::with_capacity(window + (1 << 16)), 0);
        let mut transcript = Transcript { language, ..Transcript::default() };
        loop {
            sound.fill(&mut samples, window + 1)?;
            if samples.is_empty() {
                return Ok(transcript);
            }
            let (len, is_last) = (samples.len().min(window), samples.len() <= window);
            let tokens = self.listen(&samples[..len], &mut transcript.language)?;
            let (parts, taken) = self.split(&tokens, len, is_last);
            let seconds =
                |at: usize| (passed + at.min(len) as u64) as f64 / f64::from(self.mel.rate);
            for ([start, end], tokens) in parts {
                let segment = Segment {
                    start: seconds(start),
                    end: seconds(end),
                    text: self.tokenizer.decode(tokens)?,
                };
                if !segment.text.trim().is_empty() {
                    on_segment(&segment);
                    transcript.segments.push(segment);
                }
            }
            transcript.duration = seconds(taken);
            passed += taken as u64;
            samples.drain(..taken);
        }
    }

    /// The whole segments of a window of `len` samples, and the samples that they settle. What follows
    /// them is heard again, at the start of the next window.
    fn split<'t>(&self, tokens: &'t [u32], len: usize, is_last: bool) -> (Vec<Part<'t>>, usize) {
        let sample = |token: u32| {
            self.vocabulary.time(token).map(|time| time * FRAMES_PER_TIME * self.mel.hop)
        };
        let (mut parts, mut start, mut first) = (Vec::new(), 0, 0);
        for (at, time) in
            tokens.iter().enumerate().filter_map(|(at, &token)| Some((at, sample(token)?)))
        {
            parts.extend((at > first).then(|| ([start, time], &tokens[first..at])));
            (start, first) = (time, at + 1);
        }
        let settled = parts.last().map_or(0, |([_, end], _)| *end);
        let is_closed =
            matches!(*tokens, [.., text, last] if sample(text).is_none() && sample(last).is_some());
        let is_done = is_closed
            || is_last && first == tokens.len() && settled + self.mel.rate as usize >= len;
        if !is_done && (1..len).contains(&settled) {
            return (parts, settled);
        }
        parts.extend(
            (first < tokens.len() && start < len).then(|| ([start, len], &tokens[first..])),
        );
        (parts, len)
    }

    /// The tokens of one window. If it has speech, it settles the `language`.
    fn listen(
        &mut self,
        samples: &[f32],
        language: &mut Option<String>,
    ) -> Result<Vec<u32>, TaskError> {
        if samples.iter().all(|sample| sample.abs() < SILENCE) {
            return Ok(Vec::new());
        }
        self.stepper.encode(0, Source::Spectrogram(&self.mel.spectrogram(samples)?))?;
        let logits = self.logits(&[self.vocabulary.start])?;
        let logit = |token: u32| logits.get(token as usize).copied().unwrap_or(f32::NEG_INFINITY);
        let Vocabulary { start, no_speech, ref languages, transcribe, .. } = self.vocabulary;
        let is_quiet =
            no_speech.is_some_and(|token| (logit(token) - log_sum_exp(&logits)).exp() > NO_SPEECH);
        let likeliest = || languages.iter().max_by(|a, b| logit(*a.1).total_cmp(&logit(*b.1)));
        let code =
            language.clone().unwrap_or_else(|| likeliest().map_or("en", |(code, _)| code).into());
        let prompt = Vec::from_iter(
            [Some(start), languages.get(&code).copied(), transcribe].into_iter().flatten(),
        );
        let mut best = (false, f32::NEG_INFINITY, Vec::new());
        for temperature in TEMPERATURES {
            let reading = self.read(&prompt, temperature)?;
            if is_quiet && reading.likelihood < UNLIKELY {
                return Ok(Vec::new());
            }
            let own = (!reading.loops(&self.vocabulary), reading.likelihood, reading.tokens);
            best = if (own.0, own.1) > (best.0, best.1) { own } else { best };
            if best.0 && best.1 >= UNLIKELY {
                break;
            }
        }
        *language = Some(code);
        Ok(best.2)
    }

    /// Those that follow `tokens`, of which the cache has some of the first.
    fn logits(&mut self, tokens: &[u32]) -> Result<Vec<f32>, TaskError> {
        loop {
            let logits = self.stepper.feed(0, &tokens[self.stepper.cache.len(0)..])?;
            if self.stepper.cache.len(0) == tokens.len() {
                return Ok(bytemuck::cast_slice(logits.bytes()).to_vec());
            }
        }
    }

    fn read(&mut self, prompt: &[u32], temperature: f32) -> Result<Reading, TaskError> {
        self.stepper.cache.cut(0, prompt.len() - 1);
        self.settings.temperature = temperature;
        let (mut tokens, mut sum, mut random) = (prompt.to_vec(), 0.0, fastrand::Rng::with_seed(0));
        while tokens.len() < self.stepper.context {
            let mut logits = self.logits(&tokens)?;
            self.vocabulary.restrict(&mut logits, &tokens[prompt.len()..]);
            let token =
                sample(&logits, &self.settings, random.f64()).ok_or(TaskError::NotANumber)?;
            sum += logits[token as usize] - log_sum_exp(&logits);
            if token == self.vocabulary.end {
                break;
            }
            tokens.push(token);
        }
        tokens.drain(..prompt.len());
        Ok(Reading { likelihood: sum / (tokens.len() + 1) as f32, tokens })
    }
}

impl fmt::Debug for Transcriber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transcriber").finish_non_exhaustive()
    }
}
