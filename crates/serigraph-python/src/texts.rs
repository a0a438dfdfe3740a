//! Embedders, classifiers and rerankers.

use std::path::PathBuf;

use pyo3::prelude::*;
use serigraph::Tensor;
use serigraph_tasks::{Classifier, Embedder, Loader, Reranker};

use crate::arrays::to_array;
use crate::call::call;
use crate::error::Failure;
use crate::options::Options;

enum Task {
    Embed(Embedder),
    Classify(Classifier),
    Rerank(Reranker),
}

#[pyclass(frozen, module = "serigraph._native")]
pub(crate) struct TextTask {
    task: Task,
    /// The values of an answer, the tokens at which a text is cut, and any labels.
    #[pyo3(get)]
    description: (usize, usize, Vec<String>),
}

#[pymethods]
impl TextTask {
    #[new]
    fn new(
        py: Python<'_>,
        kind: &str,
        folder: PathBuf,
        options: &Options,
        context: Option<usize>,
    ) -> PyResult<Self> {
        call(py, || {
            let loader = context
                .into_iter()
                .fold(Loader::default(), Loader::context)
                .options(options.0.clone());
            let task = match kind {
                "embed" => Task::Embed(loader.embedder(folder)?),
                "classify" => Task::Classify(loader.classifier(folder)?),
                _ => Task::Rerank(loader.reranker(folder)?),
            };
            let description = match &task {
                Task::Embed(own) => (own.width(), own.context(), Vec::new()),
                Task::Classify(own) => (own.labels().len(), own.context(), own.labels().into()),
                Task::Rerank(own) => (1, own.context(), Vec::new()),
            };
            Ok(Self { task, description })
        })
    }

    /// A row of values for each text, and how many were cut. `other` is a prompt's name, or the query. A
    /// classifier may have `pairs`, which are the second texts.
    fn run<'py>(
        &self,
        py: Python<'py>,
        texts: Vec<String>,
        other: Option<&str>,
        pairs: Vec<String>,
    ) -> PyResult<(Bound<'py, PyAny>, usize)> {
        let (values, cut) = call(py, || -> Result<_, Failure> {
            let answers = match &self.task {
                Task::Embed(own) => own.embed(&texts, other)?,
                Task::Classify(own) if pairs.is_empty() => own.classify(&texts)?,
                Task::Classify(own) => own.classify_pairs(&Vec::from_iter(
                    texts.iter().zip(&pairs).map(<[_; 2]>::from),
                ))?,
                Task::Rerank(own) => own.score(other.unwrap_or_default(), &texts)?,
            };
            let values = Vec::from_iter(answers.iter().flat_map(|it| &it.values).copied());
            Ok((
                Tensor::new([texts.len(), self.description.0], values)?,
                answers.iter().filter(|it| it.is_cut).count(),
            ))
        })?;
        Ok((to_array(py, values)?, cut))
    }
}
