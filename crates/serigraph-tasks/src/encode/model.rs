//! A model with its tokenizer. Short texts are packed end to end, and any other runs at its own length,
//! so no padding is computed, and no text's result depends on another.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use serigraph::options::AnchorReturnType;
use serigraph::{DType, Error, ErrorKind, Input, Model, Session, TensorInfo};

use super::padded::{self, Collector, Column, MASK};
use crate::folder::{Config, Folder};
use crate::text::{Tokenizer, Tokens};
use crate::{Loader, TaskError};

/// Those that may say how texts are read.
pub(crate) const FILES: [&str; 4] = [
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "tokenizer_config.json",
    "config.json",
];

/// A longer text keeps the threads busy by itself.
const PACKED_TOKENS: usize = 256;

/// What two outputs may differ by, as a share of their size, if they are of 16 bits.
const ROUNDING: f32 = 2e-3;

/// What tokenising holds for each token of the context.
const TOKENISING_BYTES: u64 = 1 << 10;

/// Where neither a file nor the graph has a limit, and the most that is looked for in a graph.
const USUAL_TOKENS: usize = 512;
const MOST_TOKENS: usize = 1 << 20;

/// The plans that a tight budget keeps room for. Texts go in order of length.
const PLANS: usize = 2;

/// What a task found for one text.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Answer {
    /// Its embedding, the score of each label, or the one score of a reranker.
    pub values: Vec<f32>,
    /// The tokens that the model read.
    pub tokens: usize,
    /// Whether the text was too long, and lost its end.
    pub is_cut: bool,
}

impl Answer {
    /// The position of its greatest value.
    pub fn best(&self) -> usize {
        crate::logits::argmax(&self.values).unwrap_or(0)
    }
}

/// A text as a model will read it, and what is to be made of its output.
pub struct Reading {
    pub(super) tokens: Tokens,
    /// The first tokens, which pooling leaves out.
    pub(super) skipped: usize,
    /// Whether an embedding keeps its length, and a score is its logit.
    pub is_raw: bool,
}

impl Reading {
    /// The number of its tokens.
    pub fn tokens(&self) -> usize {
        self.tokens.ids.len()
    }

    /// Whether the text lost its end.
    pub fn is_cut(&self) -> bool {
        self.tokens.is_cut
    }
}

pub(super) struct TextModel {
    session: Session,
    pub(super) tokenizer: Tokenizer,
    pub(super) path: PathBuf,
    pub(super) most_tokens: usize,
    pub(super) output: String,
    /// The output's shape for one text of two tokens.
    pub(super) shape: Vec<usize>,
    dtype: DType,
    /// The token that a row is filled up with.
    padding: u32,
    /// Until the model or the budget turns out not to allow it.
    packs: AtomicBool,
    ignores_padding: OnceLock<bool>,
}

/// The most tokens that a model takes, if its files say.
pub(crate) fn stated_limit(config: &Config) -> Result<Option<usize>, TaskError> {
    // A tokenizer with no limit states a huge one.
    let stated = config.get::<f64>(&["/model_max_length"])?.map(|it| it as usize);
    let places: Option<usize> = config.get(&["/max_position_embeddings", "/n_positions"])?;
    // RoBERTa's kind keeps two positions for itself.
    let places = places.map(|it| if it % 8 == 2 { it - 2 } else { it }.min(MOST_TOKENS));
    Ok(stated.into_iter().filter(|&it| it <= MOST_TOKENS).chain(places).min())
}

impl TextModel {
    /// Opens the model for the first of these `outputs` that it has, or for its first.
    pub(super) fn open(
        loader: &Loader,
        folder: &Folder,
        config: &Config,
        task: &'static str,
        outputs: &[&str],
    ) -> Result<Self, TaskError> {
        let (path, tokenizer) = (folder.text_model()?, folder.require("tokenizer.json")?);
        let open = || {
            let model = Model::open(&path).map_err(Error::from)?;
            let named = outputs
                .iter()
                .find_map(|name| model.outputs().iter().find(|own| own.as_str() == *name));
            let (output, (builder, mut options)) =
                (named.or(model.outputs().first()).cloned(), loader.sessions(false));
            options.set_anchors(
                output
                    .into_iter()
                    .map(|name| (name, AnchorReturnType::All))
                    .collect::<BTreeMap<_, _>>(),
            );
            builder.options(options).open(&path)
        };
        let (tokenizer, session) = loader.both(|| Tokenizer::open(&tokenizer), open);
        let (mut session, mut tokenizer) = (session?, tokenizer?);
        tokenizer.spell_no_specials();
        let mut names = session.inputs().iter().map(|spec| spec.name().as_str());
        if let Some(name) = names.find(|name| !padded::is_known(name)) {
            return Err(
                folder.unsuited(task, format!("its input `{name}` is not one of a model of text"))
            );
        }
        loader.beside.into_iter().for_each(|bytes| session.count_beside(bytes));
        let loading = tokenizer.bytes[1] + loader.beside.unwrap_or(0);
        if let Some(limit) = loader.limit().filter(|&limit| limit < loading) {
            return Err(TaskError::Budget { needed: loading, limit });
        }
        // Requests come in no order of length.
        let plans = loader.neighbours.is_none().then_some(PLANS);
        session.lend(tokenizer.bytes[0], plans);
        let has_mask = session.inputs().iter().any(|spec| spec.name().as_str() == MASK);
        let output = session.outputs().first().map(ToString::to_string).unwrap_or_default();
        let mut own = Self {
            session,
            tokenizer,
            path,
            most_tokens: 0,
            output,
            shape: Vec::new(),
            dtype: DType::F32,
            padding: config.get(&["/pad_token_id"]).ok().flatten().unwrap_or(0),
            packs: has_mask.into(),
            ignores_padding: OnceLock::new(),
        };
        let model_limit = own.limit(config)?;
        let trained: Option<usize> = config.get(&["/max_seq_length"])?;
        own.most_tokens = loader
            .context
            .or(trained)
            .unwrap_or(model_limit)
            .min(model_limit.max(trained.unwrap_or(0)));
        if own.most_tokens < 4 {
            return Err(TaskError::Setting {
                name: "context",
                value: own.most_tokens as f32,
                range: "4 or more",
            });
        }
        if loader.limit().is_some() {
            let tokenising = own.most_tokens as u64 * TOKENISING_BYTES;
            own.session.lend(own.tokenizer.bytes[0] + tokenising, plans);
            own.session.explain(own.shapes([1, own.most_tokens])?)?;
        }
        let info = own.output_info([1, 2])?;
        (own.dtype, own.shape) = (info.dtype(), info.shape().into());
        Ok(own)
    }

    fn shapes(&self, sizes: [usize; 2]) -> Result<Vec<(&str, TensorInfo)>, Error> {
        self.session
            .inputs()
            .iter()
            .map(|spec| Ok((spec.name().as_str(), padded::info(spec, sizes)?)))
            .collect()
    }

    fn output_info(&self, sizes: [usize; 2]) -> Result<TensorInfo, Error> {
        let infos = self.session.output_infos(self.shapes(sizes)?)?;
        Ok(infos.into_iter().next().unwrap_or(TensorInfo::scalar(DType::F32)))
    }

    /// The most tokens that the model takes, as its files or else its graph have it.
    fn limit(&self, config: &Config) -> Result<usize, TaskError> {
        if let Some(limit) = stated_limit(config)? {
            return Ok(limit);
        }
        let takes = |tokens| {
            self.output_info([1, tokens]).err().is_none_or(|it| it.kind() == ErrorKind::Memory)
        };
        let limits = (3..14).map(|power| 1 << power);
        Ok(limits
            .take_while(|&it| takes(it))
            .last()
            .filter(|&it| it < 1 << 13)
            .unwrap_or(USUAL_TOKENS))
    }

    pub(super) fn files(&self) -> Vec<PathBuf> {
        let data = self.session.data_files().map(|file| self.path.with_file_name(file));
        data.chain([self.path.clone()]).collect()
    }

    /// Runs each of `texts`. `reduce` makes an answer's values of its part of the output.
    pub(super) fn run(
        &self,
        texts: &[Reading],
        reduce: impl Fn(&Reading, Vec<f32>) -> Vec<f32> + Sync,
    ) -> Result<Vec<Answer>, TaskError> {
        let found = Vec::from_iter(texts.iter().map(|_| OnceLock::new()));
        let run = |rows: &[usize], len: usize| {
            let take =
                |row: usize, output| _ = found[rows[row]].set(reduce(&texts[rows[row]], output));
            self.run_rows(&Vec::from_iter(rows.iter().map(|&at| &texts[at].tokens)), len, &take)
        };
        let len = self.most_tokens.min(PACKED_TOKENS);
        let mut order = Vec::from_iter((0..texts.len()).filter(|&at| texts[at].tokens() > 0));
        let short = Vec::from_iter(order.iter().copied().filter(|&at| texts[at].tokens() <= len));
        let is_safe =
            || *self.ignores_padding.get_or_init(|| self.probe(&texts[short[0]].tokens, len));
        if short.len() > 1 && self.packs.load(Relaxed) && is_safe() {
            // Dynamic quantisation is refused, since it takes its scale from all the rows.
            match run(&short, len) {
                Err(error)
                    if matches!(error, Error::Padding(_)) || error.kind() == ErrorKind::Memory =>
                {
                    tracing::debug!(%error, "running each text by itself");
                    self.packs.store(false, Relaxed);
                }
                outcome => outcome?,
            }
        }
        order.retain(|&at| found[at].get().is_none());
        order.sort_by_key(|&at| texts[at].tokens());
        order.into_iter().try_for_each(|at| run(&[at], texts[at].tokens()))?;
        let answer = |(text, values): (&Reading, OnceLock<Vec<f32>>)| {
            // A text with no token at all has an answer of zeros.
            let nothing = || reduce(text, vec![0.0; self.shape.last().copied().unwrap_or(0)]);
            let values = values.into_inner().unwrap_or_else(nothing);
            let is_sound = values.iter().all(|value| value.is_finite());
            let answer = Answer { values, tokens: text.tokens(), is_cut: text.is_cut() };
            is_sound.then_some(answer).ok_or(TaskError::NotANumber)
        };
        texts.iter().zip(found).map(answer).collect()
    }

    /// Whether the start of a `text` gets the same output padded to `len` as it does alone. A head that takes
    /// the last position, or a mean without the mask, does not.
    fn probe(&self, text: &Tokens, len: usize) -> bool {
        let (ids, types) = (text.ids.iter().take(2), text.types.iter().take(2));
        let text =
            Tokens { ids: ids.copied().collect(), types: types.copied().collect(), is_cut: false };
        let output = |rows: &[&Tokens], len| {
            let found = OnceLock::new();
            self.run_rows(rows, len, &|_, output| _ = found.set(output))
                .ok()
                .and(found.into_inner())
        };
        let padded = output(&[&text, &text], len);
        padded.and_then(|it| Some((it, output(&[&text], text.ids.len())?))).is_some_and(
            |(padded, alone)| {
                let size = alone.iter().fold(0.0f32, |most, it| most.max(it.abs()));
                padded.iter().zip(alone).all(|(a, b)| (a - b).abs() <= ROUNDING * size)
            },
        )
    }

    /// Runs `rows`, padded to `len`, and gives each one's own output to `take`.
    fn run_rows(
        &self,
        rows: &[&Tokens],
        len: usize,
        take: &(dyn Fn(usize, Vec<f32>) + Sync),
    ) -> Result<(), Error> {
        let column = |spec| Column { spec, rows, len, padding: self.padding };
        let columns = Vec::from_iter(self.session.inputs().iter().map(column));
        let inputs =
            columns.iter().map(|it| Ok((it.spec.name(), Input::from_source(it.info()?, it))));
        let request = self.session.request(inputs.collect::<Result<Vec<_>, Error>>()?);
        let width = self.shape.last().copied().unwrap_or(1);
        let elements = |tokens: usize| if self.shape.len() > 2 { tokens * width } else { width };
        let lens = rows.iter().map(|row| elements(row.ids.len())).collect();
        let collector = Collector::new(self.dtype, elements(len), lens, take);
        let request = request.padding_mask(if rows.len() > 1 { MASK } else { "" });
        request.output_sink(&self.output, &collector).run().map(drop)
    }
}
