//! A model with its tokenizer. It runs each text at its own length, so no padding is computed, and no
//! text's result depends on another.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serigraph::core::Scalar;
use serigraph::options::AnchorReturnType;
use serigraph::{Dim, Error, ErrorKind, Model, Session, Tensor, TensorInfo, TensorSpec};

use crate::folder::{Config, Folder};
use crate::text::{Tokenizer, Tokens};
use crate::{Loader, TaskError};

/// Those that may say how texts are read.
pub(super) const FILES: [&str; 4] = [
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "tokenizer_config.json",
    "config.json",
];

/// Short texts of one length share a run, up to this many tokens.
const BATCH_TOKENS: usize = 128;

/// Where neither a file nor the graph has a limit, and the most that is looked for in a graph.
const USUAL_TOKENS: usize = 512;
const MOST_TOKENS: usize = 1 << 20;

/// The output of a batch that is large enough to be split.
const PROBE_VALUES: usize = 1 << 19;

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

pub(super) struct TextModel {
    session: Session,
    pub(super) tokenizer: Tokenizer,
    pub(super) path: PathBuf,
    pub(super) most_tokens: usize,
    pub(super) output: String,
    /// The output's shape for one text of two tokens.
    pub(super) shape: Vec<usize>,
    takes_rows: bool,
}

/// The type of an input for `[rows, tokens]`. A decoder's past is empty.
fn info(spec: &TensorSpec, [rows, tokens]: [usize; 2]) -> Result<TensorInfo, Error> {
    let fixed = |axis| {
        if let Some(&Dim::Fixed(len)) = spec.dims().and_then(|it| it.get(axis)) { len } else { 1 }
    };
    let is_past = spec.name().as_str().starts_with("past");
    Ok(TensorInfo::new(
        spec.dtype(),
        if is_past { vec![rows, fixed(1), 0, fixed(3)] } else { vec![rows, tokens] },
    )?)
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
        let known = ["input_ids", "attention_mask", "token_type_ids", "position_ids"];
        let mut names = session.inputs().iter().map(|spec| spec.name().as_str());
        if let Some(name) = names.find(|name| !known.contains(name) && !name.starts_with("past")) {
            return Err(
                folder.unsuited(task, format!("its input `{name}` is not one of a model of text"))
            );
        }
        loader.beside.into_iter().for_each(|bytes| session.count_beside(bytes));
        session.lend(tokenizer.bytes[0], PLANS);
        let output = session.outputs().first().map(ToString::to_string).unwrap_or_default();
        let mut own = Self {
            session,
            tokenizer,
            path,
            most_tokens: 0,
            output,
            shape: Vec::new(),
            takes_rows: false,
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
            own.session.explain(own.shapes([1, own.most_tokens])?)?;
        }
        own.shape = own.output_shape([1, 2])?;
        // Dynamic quantisation takes its scale from all the rows. Only rows that the planner would run
        // apart are known not to mix.
        let rows = PROBE_VALUES / own.shape.iter().product::<usize>().max(8);
        let plan = own.shapes([rows.max(2), 2]).and_then(|shapes| own.session.prepare(shapes));
        own.takes_rows =
            plan.is_ok_and(|it| it.micro_batches > 1 && it.joins.is_empty() && !it.serialized);
        Ok(own)
    }

    fn shapes(&self, sizes: [usize; 2]) -> Result<Vec<(&str, TensorInfo)>, Error> {
        self.session
            .inputs()
            .iter()
            .map(|spec| Ok((spec.name().as_str(), info(spec, sizes)?)))
            .collect()
    }

    fn output_shape(&self, sizes: [usize; 2]) -> Result<Vec<usize>, Error> {
        let infos = self.session.output_infos(self.shapes(sizes)?)?;
        Ok(infos.first().map(|info| info.shape().to_vec()).unwrap_or_default())
    }

    /// The most tokens that the model takes, as its files or else its graph have it.
    fn limit(&self, config: &Config) -> Result<usize, TaskError> {
        // A tokenizer with no limit states a huge one.
        let stated = config
            .get::<f64>(&["/model_max_length"])?
            .map(|it| it as usize)
            .filter(|&it| it <= MOST_TOKENS);
        let places: Option<usize> = config.get(&["/max_position_embeddings", "/n_positions"])?;
        // RoBERTa's kind keeps two positions for itself.
        let places = places.map(|it| if it % 8 == 2 { it - 2 } else { it }.min(MOST_TOKENS));
        if let Some(limit) = stated.into_iter().chain(places).min() {
            return Ok(limit);
        }
        let takes = |tokens| {
            self.output_shape([1, tokens]).err().is_none_or(|it| it.kind() == ErrorKind::Memory)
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
        texts: &[Tokens],
        reduce: impl Fn(Vec<f32>) -> Vec<f32>,
    ) -> Result<Vec<Answer>, TaskError> {
        let blank =
            |it: &Tokens| Answer { values: Vec::new(), tokens: it.ids.len(), is_cut: it.is_cut };
        let (mut answers, mut order) =
            (Vec::from_iter(texts.iter().map(blank)), Vec::from_iter(0..texts.len()));
        order.sort_by_key(|&at| texts[at].ids.len());
        for mut group in order.chunk_by(|&a, &b| texts[a].ids.len() == texts[b].ids.len()) {
            let tokens = texts[group[0]].ids.len();
            let most = if self.takes_rows { BATCH_TOKENS / tokens.max(1) } else { 1 };
            // Whole batches or single rows, so that a length needs two programs at most.
            while let Some(rows) = group
                .split_off(..if group.len() >= most { most.max(1) } else { 1 })
                .filter(|_| tokens > 0)
            {
                let output = self.run_rows(&Vec::from_iter(rows.iter().map(|&at| &texts[at])))?;
                let each = (output.len() / rows.len()).max(1);
                for (&at, own) in rows.iter().zip(output.chunks(each)) {
                    answers[at].values = reduce(own.to_vec());
                }
            }
        }
        // A text with no token at all has an answer of zeros.
        let nothing = || reduce(vec![0.0; self.shape.last().copied().unwrap_or(0)]);
        answers.iter_mut().filter(|it| it.tokens == 0).for_each(|it| it.values = nothing());
        match answers.iter().all(|it| it.values.iter().all(|value| value.is_finite())) {
            true => Ok(answers),
            false => Err(TaskError::NotANumber),
        }
    }

    fn run_rows(&self, rows: &[&Tokens]) -> Result<Vec<f32>, Error> {
        let tokens = rows[0].ids.len();
        let input = |(name, info)| {
            let number = |at: usize| match name {
                "input_ids" => rows[at / tokens].ids[at % tokens].into(),
                "token_type_ids" => rows[at / tokens].types[at % tokens].into(),
                "position_ids" => (at % tokens) as i128,
                _ => 1,
            };
            Ok((name, Tensor::from_fn(info, |at| Scalar::Int(number(at)))?))
        };
        let inputs = self.shapes([rows.len(), tokens])?.into_iter().map(input);
        let outputs = self.session.run(inputs.collect::<Result<Vec<_>, Error>>()?)?;
        let output = outputs.get(&self.output)?;
        Ok(output.as_slice().map_or_else(
            |_| output.scalars().map(|it| it.to_f64() as f32).collect(),
            <[f32]>::to_vec,
        ))
    }
}
