//! `serigraph embed`, `classify` and `rerank`, which take a file's texts a window at a time.

use std::io::Write;

use serde_json::{Map, json};
use serigraph_io::files::Matrix;
use serigraph_io::texts::{MOST_ROW_BYTES, Texts};
use serigraph_runtime::words::{counted, printable};
use serigraph_tasks::{Answer, Loader, TaskError};

use crate::args::{ClassifyArgs, EmbedArgs, RerankArgs, TextsArgs};
use crate::error::CliError;
use crate::{process, progress};

/// The most bytes of a window's texts and answers. Its tokens take about as many again.
const WINDOW_BYTES: usize = 1 << 20;

/// What each text takes beside its own bytes and its values.
const TEXT_BYTES: usize = 160;

struct Job<'a> {
    args: &'a TextsArgs,
    texts: Texts,
}

impl<'a> Job<'a> {
    fn open(args: &'a TextsArgs) -> Result<(Self, Loader), CliError> {
        let texts = Texts::open(&args.input, args.column.as_deref())?;
        process::count((2 * WINDOW_BYTES + 2 * MOST_ROW_BYTES) as u64);
        let loader = args
            .context
            .into_iter()
            .fold(super::loader(&args.task)?, |it, tokens| it.context(tokens.get()));
        Ok((Self { args, texts }, loader))
    }

    /// Gives `take` the answers of each window in turn, where each has `width` values and texts are cut at `context`.
    fn run(
        mut self,
        [width, context]: [usize; 2],
        answer: impl Fn(&[String]) -> Result<Vec<Answer>, TaskError>,
        mut take: impl FnMut(Vec<Answer>) -> Result<(), CliError>,
    ) -> Result<(), CliError> {
        let (bar, size) = (
            progress::bar("reading"),
            self.args.input.metadata().map_or(0, |it| it.len() as usize),
        );
        let (mut count, mut read, mut cut, mut first_cut) = (0, 0, 0, None);
        loop {
            let (mut window, mut bytes) = (Vec::new(), 0);
            while let Some(text) =
                (bytes < WINDOW_BYTES).then(|| self.texts.next()).flatten().transpose()?
            {
                (bytes, read) =
                    (bytes + text.len() + 4 * width + TEXT_BYTES, read + text.len() + 1);
                window.push(text);
            }
            if window.is_empty() {
                break;
            }
            let answers = answer(&window)?;
            first_cut =
                first_cut.or(answers.iter().position(|it| it.is_cut).map(|at| count + at + 1));
            (count, cut) =
                (count + answers.len(), cut + answers.iter().filter(|it| it.is_cut).count());
            take(answers)?;
            bar(read.min(size), size);
        }
        if let Some(first) = first_cut {
            tracing::warn!(
                "{} cut at {context} tokens; the first is number {first}",
                counted(cut, "text was", "texts were")
            );
        }
        Ok(())
    }
}

pub(crate) fn embed(args: &EmbedArgs, out: &mut dyn Write) -> Result<(), CliError> {
    let (job, loader) = Job::open(&args.texts)?;
    let embedder = loader.embedder(&args.texts.task.folder)?;
    let (width, sources) =
        (embedder.width(), [embedder.files(), vec![args.texts.input.clone()]].concat());
    let mut matrix = Matrix::new(&args.output, width, &sources)?;
    let take = |answers: Vec<Answer>| Ok(matrix.extend(answers.iter().map(|it| &it.values[..]))?);
    job.run(
        [width, embedder.context()],
        |texts| embedder.embed(texts, args.prompt_name.as_deref()),
        take,
    )?;
    Ok(writeln!(out, "saved {}: float32[{}, {width}]", args.output.display(), matrix.finish()?)?)
}

pub(crate) fn classify(args: &ClassifyArgs, out: &mut dyn Write) -> Result<(), CliError> {
    let (job, loader) = Job::open(&args.texts)?;
    let classifier = loader.classifier(&args.texts.task.folder)?;
    let (labels, mut is_first) = (classifier.labels(), true);
    let mut print = |answer: Answer| {
        let (label, score) = (&labels[answer.best()], answer.values[answer.best()]);
        if !args.json {
            return writeln!(out, "{}\t{score:.4}", printable(label));
        }
        let scores =
            Map::from_iter(labels.iter().cloned().zip(answer.values.iter().map(|it| json!(it))));
        let row = json!({"label": label, "score": score, "scores": scores, "cut": answer.is_cut});
        write!(out, "{}\n{row}", if std::mem::take(&mut is_first) { "[" } else { "," })
    };
    let take = |answers: Vec<Answer>| Ok(answers.into_iter().try_for_each(&mut print)?);
    job.run([labels.len(), classifier.context()], |texts| classifier.classify(texts), take)?;
    if args.json {
        writeln!(out, "{}", if is_first { "[]" } else { "\n]" })?;
    }
    Ok(())
}

pub(crate) fn rerank(args: &RerankArgs, out: &mut dyn Write) -> Result<(), CliError> {
    let (job, loader) = Job::open(&args.texts)?;
    let reranker = loader.reranker(&args.texts.task.folder)?;
    let (mut best, mut indices, most) =
        (Vec::new(), 0u64.., args.top.map_or(usize::MAX, usize::from));
    let take = |answers: Vec<Answer>| {
        best.extend(
            answers.iter().zip(&mut indices).map(|(it, index)| (index, it.values[0], it.is_cut)),
        );
        best.sort_by(|a, b| b.1.total_cmp(&a.1));
        best.truncate(most);
        Ok(())
    };
    // Each text has the query's tokens too.
    job.run(
        [args.query.len() / 4, reranker.context()],
        |texts| reranker.score(&args.query, texts),
        take,
    )?;
    if !args.json {
        return Ok(best
            .iter()
            .try_for_each(|(index, score, _)| writeln!(out, "{}\t{score:.4}", index + 1))?);
    }
    write!(out, "[")?;
    for (at, (index, score, cut)) in best.iter().enumerate() {
        write!(
            out,
            "{}\n{}",
            if at == 0 { "" } else { "," },
            json!({"index": index, "score": score, "cut": cut})
        )?;
    }
    Ok(writeln!(out, "\n]")?)
}
