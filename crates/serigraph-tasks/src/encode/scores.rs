//! Scores texts: against a model's labels, or against a query.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use super::model::{Answer, FILES, Reading, TextModel};
use crate::folder::{Config, Folder};
use crate::logits::log_sum_exp;
use crate::{Loader, TaskError};

/// A model that gives some logits for each text, and what makes scores of those.
struct Scorer {
    model: TextModel,
    activation: fn(Vec<f32>) -> Vec<f32>,
}

fn sigmoid(logits: Vec<f32>) -> Vec<f32> {
    logits.iter().map(|logit| (1.0 + (-logit).exp()).recip()).collect()
}

fn softmax(logits: Vec<f32>) -> Vec<f32> {
    let total = log_sum_exp(&logits);
    logits.iter().map(|logit| (logit - total).exp()).collect()
}

impl Scorer {
    fn open(
        loader: &Loader,
        folder: &Folder,
        config: &Config,
        task: &'static str,
    ) -> Result<Self, TaskError> {
        let model = TextModel::open(loader, folder, config, task, &["logits"])?;
        let ([1, count @ 1..=usize::MAX], false) =
            (&model.shape[..], model.output.contains("embedding"))
        else {
            return Err(folder.unsuited(
                task,
                "it gives no logits for a whole text; export it for text classification",
            ));
        };
        let keys = [
            "/activation_fn",
            "/sentence_transformers/activation_fn",
            "/sbert_ce_default_activation_function",
            "/problem_type",
        ];
        let kind: String = config.get(&keys)?.unwrap_or_default();
        let activation = match kind.rsplit('.').next() {
            Some("Identity" | "regression") if *count == 1 || kind == "regression" => {
                std::convert::identity
            }
            Some("multi_label_classification") => sigmoid,
            _ if *count == 1 => sigmoid,
            _ => softmax,
        };
        Ok(Self { model, activation })
    }

    fn run(
        &self,
        query: Option<&str>,
        texts: &[impl AsRef<str>],
    ) -> Result<Vec<Answer>, TaskError> {
        let read = |text: &str| self.read(query.unwrap_or(text), query.map(|_| text));
        self.answer(&texts.iter().map(|text| read(text.as_ref())).collect::<Result<Vec<_>, _>>()?)
    }

    fn read(&self, first: &str, second: Option<&str>) -> Result<Reading, TaskError> {
        let tokens = self.model.tokenizer.encode_cut(first, second, self.model.most_tokens)?;
        Ok(Reading { tokens, skipped: 0, is_raw: false })
    }

    fn answer(&self, texts: &[Reading]) -> Result<Vec<Answer>, TaskError> {
        self.model
            .run(texts, |text, logits| if text.is_raw { logits } else { (self.activation)(logits) })
    }
}

impl fmt::Debug for Scorer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.model.path.fmt(f)
    }
}

/// Gives texts a score for each of a model's labels. Any number of threads may use it at once.
#[derive(Debug)]
pub struct Classifier {
    scorer: Scorer,
    labels: Vec<String>,
}

/// Scores how well texts answer a query, with a cross-encoder. Any number of threads may use it at once.
#[derive(Debug)]
pub struct Reranker(Scorer);

/// The names of a classifier's `count` labels.
pub(crate) fn labels(config: &Config, count: usize) -> Result<Vec<String>, TaskError> {
    let mut names: BTreeMap<String, String> = config.get(&["/id2label"])?.unwrap_or_default();
    Ok((0..count)
        .map(|at| names.remove(&at.to_string()).unwrap_or(format!("LABEL_{at}")))
        .collect())
}

impl Loader {
    /// The same as [`Classifier::open`].
    pub fn classifier(&self, folder: impl AsRef<Path>) -> Result<Classifier, TaskError> {
        let folder = self.folder(folder.as_ref())?;
        let config = folder.config(&FILES)?;
        let scorer = Scorer::open(self, &folder, &config, "classify")?;
        Ok(Classifier { labels: labels(&config, scorer.model.shape[1])?, scorer })
    }

    /// The same as [`Reranker::open`].
    pub fn reranker(&self, folder: impl AsRef<Path>) -> Result<Reranker, TaskError> {
        let folder = self.folder(folder.as_ref())?;
        let scorer = Scorer::open(self, &folder, &folder.config(&FILES)?, "rerank")?;
        match scorer.model.shape[1] {
            1 => Ok(Reranker(scorer)),
            count => Err(folder.unsuited(
                "rerank",
                format!("it gives {count} scores, not one; give a cross-encoder"),
            )),
        }
    }
}

impl Classifier {
    /// Opens a folder, an `.onnx` file within one, or `hf:OWNER/REPO[@REVISION][/PATH]`. A [`Loader`] takes options.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self, TaskError> {
        Loader::default().classifier(folder)
    }

    /// In the order of the scores.
    pub fn labels(&self) -> &[String] {
        &self.labels
    }

    /// The tokens at which a text is cut.
    pub fn context(&self) -> usize {
        self.scorer.model.most_tokens
    }

    /// The scores of each of `texts`. They are chances, unless the model predicts a number.
    pub fn classify(&self, texts: &[impl AsRef<str>]) -> Result<Vec<Answer>, TaskError> {
        self.scorer.run(None, texts)
    }

    /// The same, for a model of pairs of texts.
    pub fn classify_pairs(&self, pairs: &[[impl AsRef<str>; 2]]) -> Result<Vec<Answer>, TaskError> {
        let pairs =
            pairs.iter().map(|[first, second]| self.read(first.as_ref(), Some(second.as_ref())));
        self.answer(&pairs.collect::<Result<Vec<_>, _>>()?)
    }

    /// Tokenises one text, or a pair.
    #[doc(hidden)]
    pub fn read(&self, first: &str, second: Option<&str>) -> Result<Reading, TaskError> {
        self.scorer.read(first, second)
    }

    /// Scores what it has [read](Self::read).
    #[doc(hidden)]
    pub fn answer(&self, texts: &[Reading]) -> Result<Vec<Answer>, TaskError> {
        self.scorer.answer(texts)
    }
}

impl Reranker {
    /// Opens a folder, an `.onnx` file within one, or `hf:OWNER/REPO[@REVISION][/PATH]`. A [`Loader`] takes options.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self, TaskError> {
        Loader::default().reranker(folder)
    }

    /// The tokens at which a query and a text together are cut.
    pub fn context(&self) -> usize {
        self.0.model.most_tokens
    }

    /// The one score of each of `texts`, in their own order. A higher one is better.
    pub fn score(&self, query: &str, texts: &[impl AsRef<str>]) -> Result<Vec<Answer>, TaskError> {
        self.0.run(Some(query), texts)
    }
}
