//! One run of a compiled model.

mod batches;
mod semaphore;
mod total;

use std::sync::{Arc, Mutex};

use serigraph_core::{Tensor, TensorInfo};
use serigraph_device::threads::lock;

pub use self::batches::WholeOutput;
use self::batches::{Anchor, Batches, WholeInput};
use self::semaphore::Semaphore;
use self::total::Total;
use crate::callback::guarded;
use crate::cancel::Cancel;
use crate::config::Config;
use crate::executor::{Member, Running};
use crate::flow::{Flow, sum_info};
use crate::input::ReadInput;
use crate::outputs::{Destination, Spares};
use crate::plans::{Admitted, Compiled};
use crate::profile::Recorder;
use crate::runner::{Cut, Runner, Sequence};
use crate::{CallbackError, Error, Input, Outputs, Profile, progress};

/// What a caller asks of a run, beside its inputs.
#[derive(Default)]
pub struct RunOptions<'a> {
    /// For each output, by position. One that has none is allocated.
    pub destinations: Vec<Option<Destination<'a>>>,
    pub cancel: Cancel,
    pub progress: Option<Box<dyn FnMut(usize, usize) + Send + 'a>>,
    pub profile: Option<&'a mut Profile>,
    /// Is told the types of the outputs before any is written.
    pub announce: Option<Announce<'a>>,
    /// It takes the place of `paddingMask`.
    pub padding_mask: Option<&'a str>,
}

pub type Announce<'a> = Box<dyn FnOnce(&[TensorInfo]) -> Result<(), CallbackError> + Send + 'a>;

/// The inputs of a run.
#[derive(Clone, Copy)]
pub struct RunInputs<'a> {
    pub whole: &'a [Input<'a>],
    /// With the types that one batch has of them.
    pub of_batch: &'a [Input<'a>],
}

/// A run that the budget has room for.
pub struct Run<'a> {
    pub config: &'a Config,
    pub executor: &'a Member,
    pub compiled: Arc<Compiled>,
    spares: &'a Spares,
    running: Mutex<Running<'a>>,
}

impl<'a> Run<'a> {
    pub fn new(
        admitted: Admitted<'a, Compiled>,
        config: &'a Config,
        executor: &'a Member,
        spares: &'a Spares,
    ) -> Self {
        Self {
            config,
            executor,
            compiled: admitted.plan,
            spares,
            running: Mutex::new(admitted.running),
        }
    }

    /// Tells the caller the types of the outputs, if it asked.
    pub fn announce(&self, options: &mut RunOptions<'_>) -> Result<(), Error> {
        let Some(announce) = options.announce.take() else { return Ok(()) };
        let names = &self.compiled.schedule.routes[0].split.outputs;
        let infos = Flow(&self.config.options).output_infos(names, &self.compiled.output_infos)?;
        self.executor.within(|| {
            guarded(|| "the callback for the outputs' types".into(), || announce(&infos))
        })
    }

    /// Runs `inputs`, and gives each output that had no destination.
    ///
    /// Threads that each have a micro-batch never wait for each other, so they share one only when
    /// there are too few: in a small batch, and at the end of a large one.
    pub fn execute(
        &self,
        inputs: RunInputs<'_>,
        mut options: RunOptions<'_>,
    ) -> Result<Vec<Option<Tensor>>, Error> {
        let (compiled, mut destinations) =
            (&*self.compiled, std::mem::take(&mut options.destinations));
        let ends = &compiled.schedule.routes[0].split;
        let mut wholes = Vec::new();
        for ((input, one), name) in inputs.whole.iter().zip(inputs.of_batch).zip(&ends.inputs) {
            let batch_bytes = one.info().bytes();
            let stride = if input.info().bytes() > batch_bytes { batch_bytes } else { 0 };
            wholes.push(WholeInput { values: input.values(name)?, batch_bytes, stride });
        }
        destinations.resize_with(compiled.output_infos.len(), || None);
        let infos = compiled.own_output_infos();
        let mut tensors = self.new_outputs(&infos, &destinations)?;
        let outputs = whole_outputs(destinations, &mut tensors);
        self.executor.within(|| self.fill(&wholes, &infos, outputs, options))?;
        Ok(tensors)
    }

    /// Runs every micro-batch. `infos` has the types of one batch's outputs.
    fn fill<'w>(
        &self,
        wholes: &[WholeInput<'_>],
        infos: &[TensorInfo],
        places: impl Iterator<Item = WholeOutput<'w>>,
        options: RunOptions<'_>,
    ) -> Result<(), Error> {
        let (compiled, flow) = (&*self.compiled, Flow(&self.config.options));
        let RunOptions { cancel, progress, profile, .. } = options;
        let recorder = profile
            .map(|profile| Recorder::new(profile, &*self.config.backend, compiled.rest.is_none()));
        let (cuts, ends) = (&compiled.schedule.batch, &compiled.schedule.routes[0].split);
        let mut outputs = Vec::new();
        for ((name, info), whole) in ends.outputs.iter().zip(infos).zip(places) {
            let total = flow.sums(name).then(|| Total::new(info)).transpose()?;
            outputs.push(Anchor { name: name.clone(), whole, batch_bytes: info.bytes(), total });
        }
        // Rows that hold nothing can be countless, and then one micro-batch does the work of all.
        let differ = ends.inputs.iter().any(|name| Cut::of(&cuts.inputs, name, 0).is_some())
            || ends.outputs.iter().any(|name| Cut::of(&cuts.outputs, name, 0).is_some());
        let shards = if differ { cuts.rows.count() } else { 1 };
        let sequence =
            outputs.iter().any(|anchor| anchor.total.is_some()).then(|| Sequence::new(1));
        let members = compiled.lanes.replicas * compiled.schedule.topology.devices;
        let devices =
            compiled.lanes.per_device.into_iter().cycle().take(members).map(Semaphore::new);
        let (devices, mut running) = (Vec::from_iter(devices), lock(&self.running));
        let (mut done, total) = (0, shards.saturating_mul(flow.batches()));
        let progress = progress.map(|report| Mutex::new((0, report)));
        let advance = |by: usize| {
            let Some(progress) = &progress else { return Ok(()) };
            let (finished, report) = &mut *lock(progress);
            *finished += by;
            progress::tell(report, *finished, total)
        };
        advance(0)?;
        while done < total {
            if running.should_make_way() && sequence.is_none() {
                running.make_way(&cancel)?;
            }
            let lanes = compiled.lanes.count.min(total - done);
            let regroups = compiled.lanes.compute && devices.is_empty();
            let batches = Batches {
                compiled,
                flow,
                inputs: wholes,
                outputs: &outputs,
                shards,
                next: Mutex::new(done),
                end: if regroups { total - (total - done) % lanes } else { total },
                // Totals are memory that it could not give up.
                running: sequence.is_none().then_some(&running),
                sequence: sequence.as_ref(),
                devices: &devices,
                cancel: &cancel,
                recorder: recorder.as_ref(),
                finished: &|| advance(1),
            };
            let (executor, threads) = (self.executor, compiled.lanes.threads);
            let outcome = Runner { executor, lanes, threads, cancel: &cancel }.run(&batches);
            compiled.check_unchanged().and(outcome)?;
            done = *lock(&batches.next);
        }
        for Anchor { name, whole, total, .. } in &outputs {
            total.iter().try_for_each(|total| {
                total.finish(|sum| whole.write(name, [(0, sum)].into_iter()))
            })?;
        }
        Ok(())
    }

    /// A tensor for each output that has no destination, once the destinations are seen to suit.
    pub fn new_outputs(
        &self,
        of_batch: &[TensorInfo],
        destinations: &[Option<Destination<'_>>],
    ) -> Result<Vec<Option<Tensor>>, Error> {
        let (ends, flow) = (&self.compiled.schedule.routes[0].split, Flow(&self.config.options));
        let infos = flow.output_infos(&ends.outputs, of_batch)?;
        let (outputs, mut held) = (destinations.iter().zip(&infos), 0u64);
        for (position, (destination, info)) in outputs.clone().enumerate() {
            let sum = flow.sums(&ends.outputs[position]).then(|| sum_info(info)).transpose()?;
            let own = match destination {
                None => info.bytes(),
                Some(Destination::Sink(_)) => ends.results[position].bytes(),
                Some(given) => given.check(&ends.outputs[position], info).map(|()| 0)?,
            };
            held = held
                .saturating_add(own as u64)
                .saturating_add(sum.map_or(0, |it| it.bytes() as u64));
        }
        self.compiled.plan.check_host(held, self.compiled.lanes, self.config)?;
        Ok(self.spares.tensors(outputs.map(|(given, info)| given.is_none().then_some(info)))?)
    }

    /// The tensors that a run gave, by name.
    pub fn outputs(&self, tensors: Vec<Option<Tensor>>) -> Outputs {
        let named = self.compiled.schedule.routes[0].split.outputs.iter().zip(tensors);
        let named = named.filter_map(|(name, tensor)| Some((name.clone(), tensor?)));
        Outputs::new(named.collect(), (!self.config.budget.is_tight()).then_some(self.spares))
    }
}

/// Where each output goes: to its new tensor, or else to its destination.
pub fn whole_outputs<'a, 'd: 'a>(
    destinations: Vec<Option<Destination<'d>>>,
    tensors: &'a mut [Option<Tensor>],
) -> impl Iterator<Item = WholeOutput<'a>> {
    let each = destinations.into_iter().zip(tensors);
    each.filter_map(|(given, new)| new.as_mut().map(Destination::Tensor).or(given))
        .map(WholeOutput::new)
}
