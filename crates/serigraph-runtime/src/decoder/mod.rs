//! Runs a decoder a step at a time: over a cache that is never copied, or over a past that a caller
//! gives.

mod cache;
mod plain;
mod whole;

use std::sync::{Arc, Mutex, OnceLock};

use serigraph_core::{DType, Scalar, Tensor, TensorInfo};
use serigraph_device::threads::lock;
use serigraph_graph::Graph;
use serigraph_onnx::{Given, Model};

pub use self::cache::{Cache, Row};
pub use self::whole::first_inputs;
use crate::cancel::Cancel;
use crate::outputs::Spares;
use crate::plans::{Binding, Compilations, Planned, Reserved};
use crate::run::{Run, RunInputs, RunOptions};
use crate::stepping::{Gives, Interface, PLACE_COLUMNS, Places, Role, Sizes, Span, Step, Unsuited};
use crate::{Error, Input};

/// What a session has found out about its model as a decoder.
#[derive(Default)]
pub struct Findings {
    interface: OnceLock<Option<Arc<Interface>>>,
    /// Each follows the one before, and nothing follows a failure.
    spans: Mutex<Vec<Result<Arc<Span>, Unsuited>>>,
    /// Whether a caller's own past has to go through the whole model.
    declines_runs: OnceLock<()>,
}

/// The least budget for some work of a session, without what the session has lent.
#[derive(Clone, Copy, Default)]
pub struct Least {
    /// What it keeps afterwards for its plans, which other sessions then cannot have.
    plans: u64,
    rest: u64,
}

impl Least {
    /// For this or `other` work of the same session.
    pub fn or(self, other: Self) -> Self {
        Self { plans: self.plans.max(other.plans), rest: self.rest.max(other.rest) }
    }

    /// For this and the work of some `other` session on the same executor, in turn.
    pub fn and(self, other: Self) -> Self {
        Self { plans: self.plans + other.plans, ..self.or(other) }
    }

    pub fn bytes(self) -> u64 {
        self.plans + self.rest
    }
}

/// A session, as a decoder.
#[derive(Clone, Copy)]
pub struct Decoder<'a> {
    pub binding: Binding<'a>,
    pub compilations: &'a Compilations,
    pub spares: &'a Spares,
    pub findings: &'a Findings,
}

impl<'a> Decoder<'a> {
    pub fn model(self) -> &'a Model {
        self.binding.model
    }

    pub fn interface(self) -> Result<&'a Arc<Interface>, Error> {
        let known = self
            .findings
            .interface
            .get_or_init(|| Interface::of_decoder(self.model()).ok().map(Arc::new));
        let why = || Interface::of_decoder(self.model()).err().unwrap_or(Error::Cancelled);
        known.as_ref().ok_or_else(why)
    }

    /// The span of a `total` length. One that is new goes no further than `most`.
    pub fn span(self, total: usize, most: usize) -> Result<Arc<Span>, Unsuited> {
        let (Binding { model, config, .. }, interface) = (self.binding, self.interface()?);
        let mut spans = lock(&self.findings.spans);
        loop {
            if let Some(found) =
                spans.iter().find(|it| it.as_ref().map_or(true, |it| total <= it.limit))
            {
                return found.clone();
            }
            let first = spans.iter().flatten().last().map_or(0, |last| last.limit + 1);
            let found = config
                .budget
                .compile(|| Span::find(interface, model, config, first, most.max(total)));
            config.budget.tidy();
            if let Err(Unsuited(reason)) = &found {
                tracing::debug!(reason, "the model is compiled for each length");
            }
            spans.push(found.map(Arc::new));
        }
    }

    /// The least budget for a step of one row.
    pub fn least_for_step(self, span: &Arc<Span>, tokens: usize) -> Result<Least, Error> {
        let step = Step { span: span.clone(), rows: 1, tokens, gives: Gives::OneToken };
        self.least_bytes(|| step.graph(self.model(), self.binding.config))
    }

    /// The same, for a run of the whole model on `inputs`, which are in its order.
    pub fn least_for_run(self, inputs: &[Given<'_>]) -> Result<Least, Error> {
        self.least_bytes(|| Ok(self.model().import(inputs)?.graph))
    }

    /// The same, for a model that cannot be stepped, with `tokens` new ones of a `total`.
    pub fn least_for_whole(
        self,
        tokens: usize,
        total: usize,
        encoded: usize,
    ) -> Result<Least, Error> {
        let (tokens, interface) = (tokens.min(total), self.interface()?);
        self.least_bytes(|| {
            interface.import(self.model(), Sizes { rows: 1, tokens, past: total - tokens, encoded })
        })
    }

    fn least_bytes(
        self,
        graph: impl FnOnce() -> Result<Graph, Error> + Send,
    ) -> Result<Least, Error> {
        let Binding { model, config, executor } = self.binding;
        let limit = config.budget.limit.unwrap_or(0);
        let others = executor.others();
        let planned = config.budget.compile(|| {
            let beside = Reserved { others: others.saturating_add(limit), run: None };
            Planned::new(&graph()?, model.weights(), config, beside, &()).map(drop)
        });
        config.budget.tidy();
        let Err(error) = planned else { return Ok(Least::default()) };
        let Some(shortfall) = error.shortfall() else { return Err(error) };
        let known = limit + others + config.budget.reserved();
        let plans = shortfall.footprint.reserved.saturating_sub(known);
        Ok(Least {
            plans,
            rest: shortfall.needed.saturating_sub(limit + config.budget.lent + plans),
        })
    }

    /// Runs a `step`, whose rows have their pasts at these `places`. `given` has the inputs that do
    /// not follow from those.
    fn run<'i>(
        self,
        step: Step,
        places: &[Places],
        given: impl Fn(usize, Role) -> Result<Option<Input<'i>>, Error>,
        cancel: &Cancel,
    ) -> Result<Vec<Tensor>, Error> {
        let (Binding { model, config, executor }, span) = (self.binding, step.span.clone());
        let (interface, tokens) = (&span.interface, step.tokens);
        let sizes = Sizes { rows: places.len(), tokens, past: span.limit - tokens, encoded: 0 };
        let lengths = Vec::from_iter(places.iter().map(|it| it.own.len));
        let columns = places.iter().flat_map(|it| it.columns()).collect();
        let mut inputs = vec![Input::from(Tensor::new([places.len(), PLACE_COLUMNS], columns)?)];
        for (input, &role) in interface.roles.iter().enumerate().filter(|(at, _)| span.reads[*at]) {
            let made =
                || interface.values(input, interface.info(model, input, sizes)?, tokens, &lengths);
            inputs.push(given(input, role)?.map_or_else(|| made().map(Input::from), Ok)?);
        }
        let admitted = self.compilations.start_step(step, self.binding, cancel)?;
        let run = Run::new(admitted, config, executor, self.spares);
        let options = RunOptions { cancel: cancel.clone(), ..RunOptions::default() };
        let outputs = run.execute(RunInputs { whole: &inputs, of_batch: &inputs }, options)?;
        Ok(outputs.into_iter().flatten().collect())
    }
}

/// `numbers` as a tensor of `dtype` and `shape`.
fn integers(dtype: DType, shape: &[usize], number: impl Fn(usize) -> u32) -> Result<Tensor, Error> {
    let info = TensorInfo::of_shape(dtype, shape)?;
    Ok(Tensor::from_fn(info, |at| Scalar::Int(number(at).into()))?)
}
