//! One copy of the model, which knows the others only through collectives.

use std::collections::HashMap;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread;

use serigraph_compiler::TrainingRoute;
use serigraph_core::{DType, Tensor, TensorId, TensorInfo};
use serigraph_device::threads::{current_core, leave_core};
use serigraph_device::{CollectiveError, Collectives, LoadedProgram, WeightSpec};
use serigraph_graph::{ReduceOp, SharedBytes, Weights};
use serigraph_options::ReplicaGrouping;

use super::pass::{Benches, Orders, Pass, Tally};
use super::queue::OnPanic;
use super::state::State;
use crate::Error;
use crate::builder::Setup;

pub(super) struct Replica {
    pub(super) state: State,
    pub(super) link: Arc<dyn Collectives>,
    pub(super) benches: Benches,
    /// Its first device, among this process's.
    pub(super) first_member: usize,
}

/// Gives each of `replicas` a thread on which to `work`, and returns the first one's result. If any
/// fails, that is the error which the others stopped for.
pub(super) fn together<T: Send>(
    replicas: &mut [Replica],
    work: impl Fn(&mut Replica) -> Result<T, Error> + Sync,
) -> Result<T, Error> {
    let guarded = &|replica: &mut Replica| {
        let link = replica.link.clone();
        let _guard = OnPanic(|| link.abandon());
        work(replica)
    };
    let (first, others) = replicas.split_first_mut().expect("there is a replica");
    let core = current_core();
    thread::scope(|scope| {
        let start = |replica| {
            let own = thread::Builder::new().spawn_scoped(scope, move || {
                leave_core(core);
                guarded(replica)
            });
            own.inspect_err(|_| first.link.abandon()).map_err(Error::Thread)
        };
        let others = others.iter_mut().map(start).collect::<Result<Vec<_>, _>>()?;
        let own = guarded(first);
        let others =
            others.into_iter().map(|own| own.join().unwrap_or_else(|panic| resume_unwind(panic)));
        others.fold(own, |kept, next| match (kept, next) {
            (Ok(_) | Err(Error::Collective(CollectiveError::Abandoned)), Err(error)) => Err(error),
            (kept, _) => kept,
        })
    })
}

impl Replica {
    /// The bytes of `spec` as they are now. `others` has the weights that do not train.
    fn bytes(
        &self,
        spec: &WeightSpec,
        (variables, others): (&HashMap<&TensorId, usize>, &Weights),
        setup: &Setup,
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
        setup.backend.pack(spec, &weights, packed.bytes_mut())?;
        Ok(SharedBytes::new(packed))
    }

    fn load(
        &self,
        route: &TrainingRoute,
        others: &Weights,
        setup: &Setup,
    ) -> Result<Vec<Box<dyn LoadedProgram>>, Error> {
        let variables = self.state.variables().iter().map(|variable| &variable.name);
        let variables = HashMap::from_iter(variables.zip(0..));
        let mut loaded = Vec::new();
        for stage in &route.stages {
            let specs = stage.program.weights().iter();
            let bytes = specs.map(|spec| self.bytes(spec, (&variables, others), setup));
            let mut context = setup.context().on_member(self.first_member + stage.device);
            context.packs_ahead = false;
            let bytes = bytes.collect::<Result<_, _>>()?;
            loaded.push(setup.backend.load(stage.program.clone(), bytes, context)?);
        }
        Ok(loaded)
    }

    /// Runs its share of the batch, and gives the tally of all replicas. If any fails, all do, and
    /// they are still in step for the next batch.
    pub(super) fn run(
        &mut self,
        orders: Orders<'_>,
        others: &Weights,
        setup: &Setup,
    ) -> Result<Tally, Error> {
        let schedule = &orders.planned.schedule;
        let share = &schedule.cut.shares[self.link.replica()];
        let route = &schedule.routes[0];
        let statistics = route.statistics.and_then(|at| route.results[at].as_ref());
        self.benches.statistics = vec![0.0; statistics.map_or(0, TensorInfo::elements)];
        // The programs are dropped before the update, which must have the weights to itself.
        let load = |route: &TrainingRoute| match share.iter().any(|rows| rows.len() == route.rows) {
            true => self.load(route, others, setup),
            false => Ok(Vec::new()),
        };
        let own = match schedule.routes.iter().map(load).collect::<Result<Vec<_>, _>>() {
            Ok(programs) => Pass::new(orders, share, &programs, &self.state).run(&mut self.benches),
            Err(error) => {
                Pass::new(orders, &[], &[], &self.state).run(&mut self.benches).and(Err(error))
            }
        };
        let own = orders.source.check_unchanged().map_err(Error::from).and(own);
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
            let sums = bytemuck::cast_slice_mut(&mut self.benches.statistics);
            self.link.all_reduce(everyone, ReduceOp::Sum, DType::F64, sums)?;
        }
        Ok(all)
    }
}
