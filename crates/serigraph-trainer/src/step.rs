//! One update, or one evaluation, from a batch to its outcome.

use std::sync::Arc;

use serigraph_compiler::Method;
use serigraph_options::{MeanReductionStrategy, ReductionType, SessionOptions};
use serigraph_runtime::cancel::Cancel;
use serigraph_runtime::executor::Member;
use serigraph_runtime::plans::{Admitted, PendingPlan, Query};
use serigraph_runtime::{Error, host};
use serigraph_train::Loss;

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

    /// With the outcome come the embeddings of the rows, where the plan collects those.
    pub(super) fn run(
        &mut self,
        batch: &Batch<'_>,
        learns: bool,
    ) -> Result<(Outcome, Vec<f64>), Error> {
        self.confirm_step(batch, learns)?;
        let executor = &*self.executor.clone();
        let ready = self.ready(batch, learns, executor);
        let admitted = self.ranks.agree(ready)?;
        let (planned, workforce) = (&*admitted.plan, admitted.plan.schedule.workforce);
        self.confirm_plan(planned)?;
        let Self { model, config, recipe, optimizer, progress, local, .. } = self;
        let Replicas { replicas, others, .. } = local.as_mut().expect("the replicas are ready");
        progress.statistics.insert_into(others, model.weights())?;
        let counted = planned
            .classes
            .map(|classes| batch.count_classes(classes, planned.by_token))
            .transpose()?
            .flatten();
        let excess = batch.packing.as_ref().map(|it| it.excess(planned.by_token));
        let packed_scale = excess.map(|it| it * planned.schedule.batch.results[0].scale);
        let (loss_scale, (each, last)) =
            (progress.scaler.scale(), reduction(planned.factor, &config.options));
        let step = StepInputs {
            planned,
            batch,
            source: model.source(),
            scale: counted.map(|count| 1.0 / count.max(1) as f64).or(packed_scale),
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

        let uncounted = match recipe.loss {
            Loss::Model => batch.given_rows(),
            _ => (planned.count as f64 / excess.unwrap_or(1.0)).round() as usize,
        };
        let (loss, count) = (tally.loss / divisor(&tally), counted.unwrap_or(uncounted));
        let accuracy = (planned.classes.is_some() && count > 0).then(|| tally.hits / count as f64);
        let outcome = Outcome { loss, accuracy, count, gradient_norm, loss_scale };
        if !learns {
            let collected = std::mem::take(&mut replicas[0].statistics);
            return Ok((outcome, by_row(collected, batch)));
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
        Ok((outcome, Vec::new()))
    }
}

/// What was `collected` for each row of `batch`, in the caller's order.
fn by_row(collected: Vec<f64>, batch: &Batch<'_>) -> Vec<f64> {
    let Some(bins) = batch.packing.as_ref().map(|it| it.bins) else { return collected };
    let width = collected.len() / bins.shape.rows();
    let mut rows = vec![0.0; batch.given_rows() * width];
    for (slot, row) in (0..bins.shape.rows()).filter_map(|slot| Some((slot, bins.row(slot)?))) {
        rows[row * width..][..width].copy_from_slice(&collected[slot * width..][..width]);
    }
    rows
}
