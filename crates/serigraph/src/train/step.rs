//! One update, or one evaluation, from a batch to its outcome.

use std::sync::Arc;

use serigraph_compiler::Method;
use serigraph_core::DeviceType;
use serigraph_options::{MeanReductionStrategy, ReductionType, SessionOptions};

use super::batch::Batch;
use super::pass::{Orders, Tally, mix};
use super::planning::{Planned, Planner};
use super::replica::together;
use super::state::Update;
use super::team::Team;
use super::{Outcome, PLANS_KEPT, Trainer};
use crate::{Error, host};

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
    /// The plan for `batch`, which is made unless it is remembered.
    pub(super) fn planned(
        &mut self,
        batch: &Batch<'_>,
        learns: bool,
    ) -> Result<Arc<Planned>, Error> {
        let known = self.plans.iter().position(|known| known.serves(batch, learns));
        let known = known.and_then(|position| self.plans.remove(position));
        let planned = known.map_or_else(|| self.plan_anew(batch, learns).map(Arc::new), Ok)?;
        self.plans.push_front(planned.clone());
        Ok(planned)
    }

    pub(super) fn plan_anew(&mut self, batch: &Batch<'_>, learns: bool) -> Result<Planned, Error> {
        self.plans.truncate(PLANS_KEPT - 1);
        self.make_room();
        let Self { model, setup, recipe, optimizer, team, progress, .. } = &*self;
        // Keeping to one method makes a resumed run round as an unbroken one does.
        let method =
            Method { micro_batch: progress.micro_batch, recomputation: progress.recomputation };
        // An evaluation that comes first leaves the weights where a planned step wants them.
        let ahead = self.plans.iter().find(|known| known.learns && !learns);
        let ahead = ahead.map(|known| (known.schedule.topology, &known.schedule.homes));
        let planner = Planner {
            model,
            setup,
            recipe,
            optimizer,
            settled: team.as_ref().map(|team| (team.topology, &team.homes)).or(ahead),
            processes: setup.engine.rank().1,
            resumed: (learns && batch.rows <= progress.rows).then_some(method),
            learns,
        };
        let planned = setup.budget.compile(|| planner.plan(batch))?;
        let variables = &planned.schedule.homes.variables;
        self.checkpoint.as_ref().map_or(Ok(()), |own| own.check(variables, optimizer))?;
        Ok(planned)
    }

    /// Under a budget, frees the arenas of the plan that ran last.
    fn make_room(&mut self) {
        if self.setup.budget.limit.is_some() {
            self.team.iter_mut().for_each(Team::rest);
            self.setup.budget.tidy();
        }
    }

    /// The plan for `batch`, with the replicas ready to follow it.
    fn ready(&mut self, batch: &Batch<'_>, learns: bool) -> Result<Arc<Planned>, Error> {
        if self.setup.device.target().device_type() == DeviceType::OfflineIpu {
            return Err(Error::Offline);
        }
        let planned = self.planned(batch, learns)?;
        if self.current.ptr_eq(&Arc::downgrade(&planned)) {
            return Ok(planned);
        }
        self.make_room();
        let (schedule, weights) = (&planned.schedule, self.model.weights());
        let copies = schedule.footprints.iter().map(|footprint| footprint.total());
        let on_host = self.setup.device.target().memory_bytes().is_none();
        let replicas = if on_host { 1 } else { schedule.topology.replicas as u64 };
        host::check_fits(copies.fold(0, u64::saturating_add).saturating_mul(replicas))?;
        let team = match &mut self.team {
            Some(team) => team,
            empty => {
                let (links, start) = (
                    self.setup.cluster.collectives(schedule.topology.replicas),
                    (weights, self.checkpoint.as_ref()),
                );
                empty.insert(Team::new(schedule, links, start, &self.optimizer, &self.setup)?)
            }
        };
        self.checkpoint = None;
        team.prepare(schedule, weights, &self.setup)?;
        self.plans.retain(|known| {
            (known.schedule.topology, &known.schedule.homes) == (team.topology, &team.homes)
        });
        self.current = Arc::downgrade(&planned);
        Ok(planned)
    }

    pub(super) fn run(&mut self, batch: &Batch<'_>, learns: bool) -> Result<Outcome, Error> {
        self.confirm_step(batch, learns)?;
        let ready = self.ready(batch, learns);
        let planned = &*self.setup.cluster.agree(ready)?;
        self.confirm_plan(planned)?;
        let Self { model, setup, recipe, optimizer, progress, team, .. } = self;
        let Team { replicas, others, .. } = team.as_mut().expect("the replicas are ready");
        progress.statistics.insert_into(others, model.weights())?;
        let counted =
            planned.classes.map(|classes| batch.count_classes(classes)).transpose()?.flatten();
        let (loss_scale, (each, last)) =
            (progress.scaler.scale(), reduction(planned.factor, &setup.options));
        let orders = Orders {
            planned,
            batch,
            source: model.source(),
            scale: counted.map(|count| 1.0 / count.max(1) as f64),
            gains: (loss_scale * planned.factor as f64, each),
            draws: mix(progress.seed, progress.steps),
        };
        let divisor = |tally: &Tally| if planned.divides { tally.hits } else { 1.0 };
        let (number, seed) = (progress.updates + 1, progress.seed);
        let (tally, gradient_norm) = together(replicas, |replica| {
            let tally = match replica.run(orders, others, setup) {
                Ok(tally) if learns && (tally.loss / divisor(&tally)).is_finite() => tally,
                tally => {
                    replica.state.discard();
                    return Ok((tally?, None));
                }
            };
            let update = Update { number, factor: last / divisor(&tally), loss_scale, seed };
            let updated = replica.state.update(optimizer, update, setup, planned.schedule.threads);
            Ok((tally, Some(updated.inspect_err(|_| replica.link.abandon())?.gradient_norm)))
        })?;

        let (loss, count) = (tally.loss / divisor(&tally), counted.unwrap_or(planned.count));
        let accuracy = (planned.classes.is_some() && count > 0).then(|| tally.hits / count as f64);
        let outcome = Outcome { loss, accuracy, count, gradient_norm, loss_scale };
        if !learns {
            return Ok(outcome);
        }
        if !loss.is_finite() || outcome.skipped() && !progress.scaler.can_fall(&setup.options) {
            return Err(Error::Diverged { step: progress.steps + 1, loss });
        }
        progress.scaler.observe(&setup.options, tally.upper, tally.watched, !outcome.skipped());
        progress.steps += 1;
        progress.softmax_axis = planned.softmax_axis;
        progress.statistics.update(
            recipe.statistics(),
            model.weights(),
            &replicas[0].benches.statistics,
        );
        progress.updates += u64::from(!outcome.skipped());
        if batch.rows >= progress.rows {
            let Method { micro_batch, recomputation } = planned.schedule.method;
            (progress.rows, progress.micro_batch, progress.recomputation) =
                (batch.rows, micro_batch, recomputation);
        }
        Ok(outcome)
    }
}
