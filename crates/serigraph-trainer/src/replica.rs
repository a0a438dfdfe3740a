//! One copy of the model, which knows the others only through collectives.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use serigraph_compiler::Route;
use serigraph_core::{DType, Tensor, TensorId, TensorInfo};
use serigraph_device::threads::lock;
use serigraph_device::{CollectiveError, Collectives, LoadedProgram, WeightSpec};
use serigraph_graph::{ReduceOp, SharedBytes, Weights};
use serigraph_options::ReplicaGrouping;
use serigraph_runtime::Error;
use serigraph_runtime::config::Config;
use serigraph_runtime::executor::Member;
use serigraph_runtime::runner::OnPanic;

use super::pass::{Pass, StepInputs, Tally};
use super::state::State;

pub(super) struct Replica {
    pub(super) state: State,
    pub(super) link: Arc<dyn Collectives>,
    /// The next running statistics: the sum of each micro-batch's, times its share of the rows.
    pub(super) statistics: Vec<f64>,
    /// Its first device, among this process's.
    pub(super) first_member: usize,
}

/// Gives each of `replicas` a thread on which to `work`, and returns the first one's result. If any
/// fails, that is the error which the others stopped for.
pub(super) fn together<T: Send>(
    replicas: &mut [Replica],
    executor: &Member,
    work: impl Fn(&mut Replica) -> Result<T, Error> + Sync,
) -> Result<T, Error> {
    let own = Vec::from_iter(replicas.iter_mut().map(|replica| Mutex::new((replica, None))));
    executor.all_at_once(own.len(), &|number| {
        let (replica, outcome) = &mut *lock(&own[number]);
        let link = replica.link.clone();
        let _guard = OnPanic(|| link.abandon());
        *outcome = Some(work(replica));
    })?;
    let outcomes = own.iter().filter_map(|own| lock(own).1.take());
    let first = outcomes.reduce(|kept, next| match (kept, next) {
        (Ok(_) | Err(Error::Collective(CollectiveError::Abandoned)), Err(error)) => Err(error),
        (kept, _) => kept,
    });
    first.expect("there is a replica")
}

impl Replica {
    /// The bytes of `spec` as they are now. `others` has the weights that do not train.
    fn bytes(
        &self,
        spec: &WeightSpec,
        variables: &HashMap<&TensorId, usize>,
        others: &Weights,
        config: &Config,
    ) -> Result<SharedBytes, Error> {
        let weight = |name: &TensorId, info: &TensorInfo| match variables.get(name) {
            Some(&at) => self.state.weight(at),
            None => Ok(others
                .parameter(name, info)
                .map_err(serigraph_compiler::CompileError::from)?
                .clone()),
        };
        let mut weights = Weights::new();
        for (name, info) in spec.parameters() {
            let own = weight(name, info)?;
            if spec.parameter().is_some() {
                return Ok(own.bytes().clone());
            }
            weights.insert(name.clone(), own);
        }
        let mut packed = Tensor::zeros(TensorInfo::new(DType::U8, [spec.bytes])?)?;
        config.backend.pack(spec, &weights, packed.bytes_mut())?;
        Ok(SharedBytes::new(packed))
    }

    fn load(
        &self,
        route: &Route,
        others: &Weights,
        config: &Config,
    ) -> Result<Vec<Box<dyn LoadedProgram>>, Error> {
        let variables = self.state.variables().iter().map(|variable| &variable.name);
        let variables = HashMap::from_iter(variables.zip(0..));
        let mut loaded = Vec::new();
        for (stage, program) in route.split.stages.iter().zip(&route.programs) {
            let specs = program.weights().iter();
            let bytes = specs.map(|spec| self.bytes(spec, &variables, others, config));
            let context = config.context().on_member(self.first_member + stage.device);
            let bytes = bytes.collect::<Result<_, _>>()?;
            loaded.push(config.backend.load(program.clone(), bytes, context)?);
        }
        Ok(loaded)
    }

    /// Runs its share of the batch, and gives the tally of all replicas. If any fails, all do, and
    /// they are still in step for the next batch.
    pub(super) fn run(
        &mut self,
        step: StepInputs<'_>,
        others: &Weights,
        config: &Config,
        executor: &Member,
    ) -> Result<Tally, Error> {
        let schedule = &step.planned.schedule;
        let share = &schedule.batch.cut.shares[self.link.replica()];
        let statistics =
            schedule.batch.results[0].statistics.map(|at| &schedule.routes[0].split.results[at]);
        let len = statistics.map_or(0, TensorInfo::elements);
        let all = || len / schedule.routes[0].rows * step.batch.rows;
        self.statistics = vec![0.0; if step.planned.collects { all() } else { len }];
        // The programs are dropped before the update, which must have the weights to itself.
        let load = |route: &Route| match share.iter().any(|rows| rows.len() == route.rows) {
            true => self.load(route, others, config),
            false => Ok(Vec::new()),
        };
        let own = match schedule.routes.iter().map(load).collect::<Result<Vec<_>, _>>() {
            Ok(programs) => {
                Pass::new(step, share, &programs, &self.state).run(executor, &mut self.statistics)
            }
            Err(error) => Pass::new(step, &[], &[], &self.state)
                .run(executor, &mut self.statistics)
                .and(Err(error)),
        };
        let own = step.source.check_unchanged().map_err(Error::from).and(own);
        let mut all = *own.as_ref().unwrap_or(&Tally { failures: 1.0, ..Tally::default() });
        let everyone = ReplicaGrouping::all(self.link.replicas());
        let shared = self.link.all_reduce(
            everyone,
            ReduceOp::Sum,
            DType::F64,
            bytemuck::bytes_of_mut(&mut all),
        );
        own.and(Ok(shared?))?;
        if all.failures > 0.0 {
            return Err(CollectiveError::Abandoned.into());
        }
        if statistics.is_some() {
            let sums = bytemuck::cast_slice_mut(&mut self.statistics);
            self.link.all_reduce(everyone, ReduceOp::Sum, DType::F64, sums)?;
        }
        Ok(all)
    }
}
