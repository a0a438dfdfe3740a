//! The losses whose target the trainer makes itself, or changes.

use serigraph_core::{DType, Scalar, Tensor, TensorInfo};
use serigraph_onnx::Given;
use serigraph_runtime::Error;
use serigraph_train::{IGNORED, Loss, TrainError, in_batch_negatives};

use super::batch::{Batch, Column};
use super::{Outcome, Trainer};

const TOKENS: &str = "input_ids";

/// Fewer labels may equal their tokens by chance.
const FEWEST_COPIED: usize = 8;

fn number(column: &Column<'_>, at: usize) -> i128 {
    Scalar::read(column.given.info().dtype(), column.bytes(), at).to_i128()
}

impl<'a> Batch<'a> {
    fn input(&self, name: &str) -> Option<&Column<'a>> {
        self.columns[..self.inputs].iter().find(|it| it.name.as_str() == name)
    }

    /// The tokens to learn, where they stand.
    fn tokens(&self) -> Result<&Column<'a>, Error> {
        let is_fit =
            |it: &&Column<'_>| it.given.info().rank() == 2 && it.given.info().dtype().is_integer();
        let tokens = self.columns.get(self.inputs).or_else(|| self.input(TOKENS));
        Ok(tokens.filter(is_fit).ok_or(TrainError::NoTokens)?)
    }

    /// For each position, the token that follows it.
    fn next_tokens(&self, mask: &str) -> Result<Tensor, Error> {
        let (tokens, mask) =
            (self.tokens()?, self.input(mask).or_else(|| self.input("attention_mask")));
        let shape = tokens.given.info().shape();
        let mask = mask.filter(|it| it.given.info().shape() == shape);
        let is_token = |at: usize| mask.is_none_or(|mask| number(mask, at) != 0);
        let next = |at: usize| match !(at + 1).is_multiple_of(shape[1])
            && is_token(at)
            && is_token(at + 1)
        {
            true => Scalar::Int(number(tokens, at + 1)),
            false => Scalar::Int(IGNORED),
        };
        Ok(Tensor::from_fn(TensorInfo::new(DType::I64, shape)?, next)?)
    }

    /// Whether its target is its tokens, wherever that is not ignored.
    fn copies_tokens(&self) -> bool {
        let (Some(tokens), Ok(target)) = (self.input(TOKENS), self.tokens()) else { return false };
        let counted =
            || (0..target.given.info().elements()).filter(|&at| number(target, at) != IGNORED);
        let first = counted().next().map(|at| number(target, at));
        self.columns.len() > self.inputs
            && tokens.given.info().shape() == target.given.info().shape()
            && counted().all(|at| number(target, at) == number(tokens, at))
            && counted().count() >= FEWEST_COPIED
            && counted().any(|at| Some(number(target, at)) != first)
    }
}

impl Trainer {
    /// `batch`, which is only planned, with the target that a step would give it.
    pub(super) fn outlined<'a>(&self, batch: Batch<'a>, learns: bool) -> Result<Batch<'a>, Error> {
        let target = match self.recipe.loss {
            Loss::NextToken => TensorInfo::new(DType::I64, batch.tokens()?.given.info().shape())?,
            Loss::InBatchNegatives if learns => {
                let given =
                    Vec::from_iter(batch.columns[..batch.inputs].iter().map(|it| it.given.clone()));
                let graph = self.model.import(&given)?.graph;
                let output = graph.outputs().iter().find(|it| it.name == self.recipe.output);
                TensorInfo::new(DType::F64, output.map_or(&[][..], |it| graph.shape(it.value)))?
            }
            _ => return Ok(batch),
        };
        Ok(batch.with_target(Given::Shape(target)))
    }

    /// A step, or unless it `learns` an evaluation.
    pub(super) fn take(&mut self, batch: &Batch<'_>, learns: bool) -> Result<Outcome, Error> {
        let run = |own: &mut Self, batch: &Batch<'_>, learns| {
            own.binned(batch, |own, batch| own.run(batch, learns))
        };
        match self.recipe.loss {
            Loss::NextToken => {
                let target = batch.next_tokens(self.config.options.padding_mask())?;
                Ok(run(self, &batch.with_target(Given::Values(target.view())), learns)?.0)
            }
            // Each row's gradient depends on all the others, so they are all embedded first.
            Loss::InBatchNegatives => {
                if batch.columns.len() > batch.inputs || !batch.rows.is_multiple_of(2) {
                    return Err(TrainError::NoPairs.into());
                }
                let (mut outcome, embeddings) = run(self, batch, false)?;
                let (width, count) = (embeddings.len() / batch.rows, batch.rows / 2);
                let mut ranking = in_batch_negatives(&embeddings, width);
                if learns && !ranking.loss.is_finite() {
                    return Err(Error::Diverged {
                        step: self.progress.steps + 1,
                        loss: ranking.loss,
                    });
                }
                if learns {
                    ranking.gradient.iter_mut().for_each(|it| *it *= embeddings.len() as f64);
                    let target = Tensor::new([batch.rows, width], ranking.gradient)?;
                    outcome = run(self, &batch.with_target(Given::Values(target.view())), true)?.0;
                }
                Ok(Outcome {
                    loss: ranking.loss,
                    accuracy: Some(ranking.hits as f64 / count as f64),
                    count,
                    ..outcome
                })
            }
            Loss::CrossEntropy if self.progress.steps == 0 && batch.copies_tokens() => {
                Err(TrainError::CopiedInput { input: TOKENS.into() }.into())
            }
            _ => Ok(run(self, batch, learns)?.0),
        }
    }
}
