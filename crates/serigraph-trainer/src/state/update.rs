//! Applies the optimizer to the gradients that the replicas have accumulated.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

use serigraph_core::DType;
use serigraph_device::{Context, LoadedProgram};
use serigraph_graph::Graph;
use serigraph_options::SessionOptions;
use serigraph_runtime::Error;
use serigraph_runtime::config::Config;
use serigraph_train::{Optimizer, Rule};

use super::numbers::{RoundingNoise, fill, squares};
use super::sweep::{GRADIENT, Segment, WEIGHT, padded_len};
use super::{Helpers, State};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Update {
    /// From 1.
    pub(crate) number: u64,
    /// The gradient is this times the sum of all replicas' accumulators, over the loss scale.
    pub(crate) factor: f64,
    pub(crate) loss_scale: f64,
    pub(crate) seed: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Updated {
    /// Before any clipping. If it is not finite, no weight and no state has changed.
    pub(crate) gradient_norm: f64,
}

/// The optimizer's programs for one length of block.
pub(super) struct Programs {
    rule: Box<dyn LoadedProgram>,
    descent: Option<Box<dyn LoadedProgram>>,
}

fn load(graph: &Graph, config: &Config) -> Result<Box<dyn LoadedProgram>, Error> {
    // The options that place and order a model's tensors are not meant for these blocks.
    let options = SessionOptions::default();
    let context = Context::new(&config.device, &options, &config.engine);
    let program = serigraph_compiler::Compiler::new(&*config.backend, context).compile(graph)?;
    Ok(config.backend.load(Arc::new(program), Vec::new(), context)?)
}

impl State {
    fn compile(&self, rule: &Rule, config: &Config) -> Result<BTreeMap<usize, Programs>, Error> {
        let lengths = BTreeSet::from_iter(self.agenda.runs.iter().map(|run| padded_len(run)));
        let programs = lengths.into_iter().map(|len| {
            let descent =
                rule.descends_apart().then(|| load(&Rule::descent(self.work, len)?, config));
            let rule = load(&rule.graph(self.work, len)?, config)?;
            Ok((len, Programs { rule, descent: descent.transpose()? }))
        });
        programs.collect()
    }

    /// Changes the weights, and zeroes the accumulators. All replicas call it together. Between
    /// calls, only the optimizer's learning rate may change.
    pub(crate) fn update(
        &mut self,
        optimizer: &Optimizer,
        step: Update,
        config: &Config,
        mut helpers: Helpers<'_>,
    ) -> Result<Updated, Error> {
        let rule = Rule::new(optimizer, &config.options);
        let programs = self.programs.take().map_or_else(|| self.compile(&rule, config), Ok);
        let updated = programs.and_then(|programs| {
            let rounds_randomly = config.options.wants_stochastic_rounding();
            let writer = Writer { work: self.work, step: rounds_randomly.then_some(step) };
            let updated = self.apply(&rule, &programs, step, writer, &mut helpers);
            self.programs = Some(programs);
            updated
        });
        self.discard();
        updated.inspect_err(|_| self.link.abandon())
    }

    fn apply(
        &mut self,
        rule: &Rule,
        programs: &BTreeMap<usize, Programs>,
        step: Update,
        writer: Writer,
        helpers: &mut Helpers<'_>,
    ) -> Result<Updated, Error> {
        self.accumulators.iter_mut().try_for_each(|sum| super::own(sum).settle())?;
        self.reduce_gradients()?;
        let (work, states, scale) = (self.work, self.states.len(), step.factor / step.loss_scale);
        let gradient_norm = scale.abs() * self.accumulated_norm(helpers)?;
        if !gradient_norm.is_finite() {
            return Ok(Updated { gradient_norm });
        }

        let values = rule.factors(step.number, scale, gradient_norm);
        let mut factors = values;
        let factors = &mut bytemuck::cast_slice_mut(&mut factors)[..values.len() * work.size()];
        factors.chunks_mut(work.size()).zip(values).for_each(|(bytes, x)| fill(work, bytes, x));
        let sums = self.sweep(helpers, |mut run| {
            run.compute(&*programs[&run.len].rule, 2 + states, factors, 1 + states)?;
            for at in (0..run.parts.len()).filter(|_| rule.descends_apart()) {
                let (blocks, place) = ([run.operand(WEIGHT), run.results[0]], &run.parts[at].place);
                *run.parts[at].sums = blocks.map(|block| squares(work, &block[place.clone()]));
            }
            for part in &mut run.parts {
                for state in 1..=states {
                    writer.write(part, GRADIENT + state, run.results[state])?;
                }
                // A direction waits for its rate where the gradient was.
                let target = if rule.descends_apart() { GRADIENT } else { WEIGHT };
                writer.write(part, target, run.results[0])?;
            }
            Ok(())
        })?;

        if rule.descends_apart() {
            let sums = self.complete(sums)?;
            self.sweep(helpers, |mut run| {
                let rates = mem::take(&mut run.operands[2]);
                rates.fill(0);
                for part in &run.parts {
                    let [weight, direction] = sums[part.variable].map(f64::sqrt);
                    let rate = rule.rate(weight, direction);
                    fill(work, &mut rates[part.place.clone()], rate);
                }
                let descent = programs[&run.len].descent.as_deref();
                run.compute(descent.expect("it was compiled with the rule"), 2, rates, 1)?;
                run.parts.iter_mut().try_for_each(|part| writer.write(part, WEIGHT, run.results[0]))
            })?;
        }
        self.gather_weights()?;
        Ok(Updated { gradient_norm })
    }

    fn accumulated_norm(&mut self, helpers: &mut Helpers<'_>) -> Result<f64, Error> {
        let work = self.work;
        let sums = self.sweep(helpers, |run| {
            for part in run.parts {
                let (gradient, len) = (&part.tensors[GRADIENT], part.place.len() / work.size());
                part.sums[0] = match gradient.in_place(work, len) {
                    Some(bytes) => squares(work, bytes),
                    None => {
                        let bytes = &mut run.operands[0][part.place];
                        gradient.read(work, bytes)?;
                        squares(work, bytes)
                    }
                };
            }
            Ok(())
        })?;
        Ok(self.complete(sums)?.iter().fold(0.0, |total, sums| total + sums[0]).sqrt())
    }
}

/// Takes results back to their homes.
#[derive(Clone, Copy)]
struct Writer {
    work: DType,
    /// The update, if it rounds at random.
    step: Option<Update>,
}

impl Writer {
    fn write(self, part: &mut Segment<'_>, tensor: usize, block: &[u8]) -> Result<(), Error> {
        let identity = |step: Update| [step.seed, step.number, part.variable as u64, tensor as u64];
        let noise = self.step.map(|step| RoundingNoise::new(identity(step), part.first));
        part.tensors[tensor].write(self.work, &block[part.place.clone()], noise)
    }
}
