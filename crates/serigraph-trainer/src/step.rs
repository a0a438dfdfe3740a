//! One update, or one evaluation, from a batch to its outcome.

use std::sync::Arc;

use serigraph_compiler::Method;
use serigraph_options::{MeanReductionStrategy, ReductionType, SessionOptions};
use serigraph_runtime::cancel::Cancel;
use serigraph_runtime::executor::Member;
use serigraph_runtime::plans::{Admitted, PendingPlan, Query};
use serigraph_runtime::{Error, host};

use super::batch::Batch;
use super::pass::{StepInputs, Tally, mix};
use super::planning::{Planned, Planner};
use super::replica::together;
use super::replicas::{Replicas, Start};
use super::state::{Helpers, Update};
use super::{Outcome, Trainer};

/// What a sum of the means of `parts` parts is multiplied by: as each part is added, and at the end.
pub(super) fn reduction(parts: usize, options: &SessionOptions) -> (f64, f64) {
    let strategy = options.mean_accumulation_and_replication_reduction_strategy();
    match (options.accumulation_and_replication_reduction_type(), strategy) {
        (ReductionType::Mean, MeanReductionStrategy::Running) => (1.0 / parts as f64, 1.0),
        (ReductionType::Mean, _) => (1.0, 1.0 / parts as f64),
        _ => (1.0, 1.0),
    }
}

impl Trainer {
    pub(super) fn ask<'e, T>(
        &self,
        batch: &Batch<'_>,
        learns: bool,
        executor: &'e Member,
        ask: impl FnOnce(&Query<'_, 'e, bool>) -> T,
    ) -> T {
        let inputs = &Vec::from_iter(batch.columns.iter().map(|column| column.given.clone()));
        ask(&Query {
            within: None,
            inputs,
            variant: &learns,
            budget: &self.config.budget,
            executor,
            cancel: &Cancel::default(),
        })
    }

    /// The plan for `batch`, which is made unless it is remembered.
    pub(super) fn planned(&self, batch: &Batch<'_>, learns: bool) -> Result<Arc<Planned>, Error> {
        self.ask(batch, learns, &self.executor, |query| {
            self.plans.get(query, |making| self.plan_anew(batch, learns, &making))
        })
    }

    pub(super) fn plan_anew(
        &self,
        batch: &Batch<'_>,
        learns: bool,
        making: &PendingPlan<'_, Planned>,
    ) -> Result<Planned, Error> {
        let Self { model, config, recipe, optimizer, local, progress, .. } = self;
        // Keeping to one method makes a resumed run round as an unbroken one does.
        let method =
            Method { micro_batch: progress.micro_batch, recomputation: progress.recomputation };
        // An evaluation that comes first leaves the weights where a planned step wants them.
        let ahead = making.earlier.iter().find(|known| known.learns && !learns);
        let ahead = ahead.map(|known| (known.schedule.topology, &known.schedule.batch.homes));
        let planner = Planner {
            model,
            config,
            recipe,
            optimizer,
            making,
            settled: local.as_ref().map(|local| (local.topology, &local.homes)).or(ahead),
            resumed: (learns && batch.rows <= progress.rows).then_some(method),
            learns,
        };
        let planned = model.reading(|| planner.plan(batch))?;
        let variables = &planned.schedule.batch.homes.variables;
        self.checkpoint.as_ref().map_or(Ok(()), |own| own.check(variables, optimizer))?;
        Ok(planned)
    }

    /// The plan for `batch`, once the budget has room for it and the replicas are ready to follow it.
    fn ready<'e>(
        &mut self,
        batch: &Batch<'_>,
        learns: bool,
        executor: &'e Member,
    ) -> Result<Admitted<'e, Planned>, Error> {
        if self.config.is_offline() {
            return Err(Error::Offline);
        }
        let make = |making: PendingPlan<'_, _>| self.plan_anew(batch, learns, &making);
        let admitted = self.ask(batch, learns, executor, |query| self.plans.start(query, make))?;
        let planned = &admitted.plan;
        if self.current.ptr_eq(&Arc::downgrade(planned)) {
            return Ok(admitted);
        }
        self.config.budget.tidy();
        let (schedule, weights) = (&planned.schedule, self.model.weights());
        let devices =
            schedule.footprints.iter().fold(0u64, |sum, it| sum.saturating_add(it.total()));
        let all = devices.saturating_mul(schedule.topology.replicas as u64);
        host::check_fits(if schedule.host.is_some() { schedule.peak_bytes() } else { all })?;
        let local = match &mut self.local {
            Some(local) => local,
            empty => {
                let links = self.ranks.collectives(schedule.topology.replicas);
                let start = Start {
                    weights,
                    checkpoint: self.checkpoint.as_ref(),
                    optimizer: &self.optimizer,
                };
                empty.insert(Replicas::new(schedule, links, start, &self.config)?)
            }
        };
        self.checkpoint = None;
        local.prepare(schedule, weights, &self.config)?;
        self.plans.retain(|known| {
            (known.schedule.topology, &known.schedule.batch.homes) == (local.topology, &local.homes)
        });
        self.current = Arc::downgrade(planned);
        Ok(admitted)
    }

    pub(super) fn run(&mut self, batch: &Batch<'_>, learns: bool) -> Result<Outcome, Error> {
        self.confirm_step(batch, learns)?;
        let executor = &*self.executor.clone();
        let ready = self.ready(batch, learns, executor);
        let admitted = self.ranks.agree(ready)?;
        let (planned, workforce) = (&*admitted.plan, admitted.plan.schedule.workforce);
        self.confirm_plan(planned)?;
        let Self { model, config, recipe, optimizer, progress, local, .. } = self;
        let Replicas { replicas, others, .. } = local.as_mut().expect("the replicas are ready");
        progress.statistics.insert_into(others, model.weights())?;
        let counted =
            planned.classes.map(|classes| batch.count_classes(classes)).transpose()?.flatten();
        let (loss_scale, (each, last)) =
            (progress.scaler.scale(), reduction(planned.factor, &config.options));
        let step = StepInputs {
            planned,
            batch,
            source: model.source(),
            scale: counted.map(|count| 1.0 / count.max(1) as f64),
            seed_gain: loss_scale * planned.factor as f64,
            sum_gain: each,
            draws: mix(progress.seed, progress.steps),
        };
        let divisor = |tally: &Tally| if planned.divides { tally.hits } else { 1.0 };
        let (number, seed) = (progress.updates + 1, progress.seed);
        executor.allow_threads(replicas.len() * workforce.threads.max(workforce.lanes));
        let (tally, gradient_norm) = together(replicas, executor, |replica| {
            let tally = match replica.run(step, others, config, executor) {
                Ok(tally) if learns && (tally.loss / divisor(&tally)).is_finite() => tally,
                tally => {
                    replica.state.discard();
                    return Ok((tally?, None));
                }
            };
            let update = Update { number, factor: last / divisor(&tally), loss_scale, seed };
            let updated = replica.state.update(
                optimizer,
                update,
                config,
                Helpers { team: &mut *executor.team(), threads: workforce.threads },
            );
            Ok((tally, Some(updated.inspect_err(|_| replica.link.abandon())?.gradient_norm)))
        })?;

        let (loss, count) = (tally.loss / divisor(&tally), counted.unwrap_or(planned.count));
        let accuracy = (planned.classes.is_some() && count > 0).then(|| tally.hits / count as f64);
        let outcome = Outcome { loss, accuracy, count, gradient_norm, loss_scale };
        if !learns {
            return Ok(outcome);
        }
        if !loss.is_finite() || outcome.skipped() && !progress.scaler.can_fall(&config.options) {
            return Err(Error::Diverged { step: progress.steps + 1, loss });
        }
        progress.scaler.observe(&config.options, tally.upper, tally.watched, !outcome.skipped());
        progress.steps += 1;
        progress.softmax_axis = planned.softmax_axis;
        progress.statistics.update(recipe.statistics(), model.weights(), &replicas[0].statistics);
        progress.updates += u64::from(!outcome.skipped());
        if batch.rows >= progress.rows {
            let Method { micro_batch, recomputation } = planned.schedule.batch.method;
            (progress.rows, progress.micro_batch, progress.recomputation) =
                (batch.rows, micro_batch, recomputation);
        }
        Ok(outcome)
    }
}
