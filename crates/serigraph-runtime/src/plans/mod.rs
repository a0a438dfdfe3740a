//! Compiles a model for each set of input shapes, and remembers the recent ones.

mod compiled;
mod import;
mod known;
mod recent;

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Once, PoisonError, RwLock, RwLockReadGuard};

use serigraph_core::{TensorId, TensorInfo, TensorView};
use serigraph_device::threads::lock;
use serigraph_graph::{Graph, Weights};
use serigraph_onnx::internal::Segment;
use serigraph_onnx::{Given, Model};

use self::compiled::heap_bytes;
pub use self::compiled::{Compiled, DeviceProgram, Planned, Reserved};
pub(crate) use self::compiled::{makers, output_infos, tensor_bytes};
pub use self::import::{SegmentQuery, Variant};
use self::known::Known;
pub use self::recent::{Admitted, PendingPlan, Plans, Query, Remembered};
use crate::Error;
use crate::cancel::Cancel;
use crate::config::Config;
use crate::executor::{Compiling, Member};
use crate::input::Inputs;
use crate::progress::{CompileProgress, ProgressCallback};
use crate::stepping::Step;
use crate::store::Stores;
use crate::store::executable::Export;
use crate::store::packed::{PackedWeights, Packer};
use crate::store::replaced::Replaced;

/// What a session has compiled, and where it keeps that.
pub struct Compilations {
    plans: Plans<Compiled>,
    stores: Stores,
    packed: Mutex<PackedWeights>,
    progress: CompileProgress,
    /// Each run of segments reads it, so that all of them have the same weights.
    weights_in_use: RwLock<()>,
    has_unrolled_any: AtomicBool,
}

/// A session's model, and what it runs with.
#[derive(Clone, Copy)]
pub struct Binding<'a> {
    pub model: &'a Model,
    pub config: &'a Config,
    pub executor: &'a Member,
}

impl<'e> Binding<'e> {
    fn query<'q>(self, wanted: &SegmentQuery<'q>, cancel: &'q Cancel) -> Query<'q, 'e, Variant>
    where
        'e: 'q,
    {
        let (budget, executor) = (&self.config.budget, self.executor);
        Query {
            inputs: wanted.slots,
            variant: wanted.variant,
            budget,
            executor,
            cancel,
            within: None,
        }
    }
}

/// A graph that is to be compiled, and where it stands in its model.
struct Subject<'a> {
    graph: &'a Graph,
    weights: &'a Weights,
    shape_weights: &'a [TensorId],
    rest: Option<serigraph_onnx::internal::Rest>,
    beside: Reserved,
    is_first: bool,
}

impl Compilations {
    pub fn new(
        stores: Stores,
        progress: Option<ProgressCallback>,
        config: &Config,
        executor: &Member,
    ) -> Self {
        let progress = progress.map(|callback| executor.enclose(callback));
        let progress = CompileProgress::new(progress, config.options.compilation_progress_total());
        Self {
            plans: Plans::new(progress.is_watched()),
            stores,
            packed: Mutex::default(),
            progress,
            weights_in_use: RwLock::default(),
            has_unrolled_any: false.into(),
        }
    }

    /// The plan of a segment, or of the whole model as it runs one batch. `within` is the part of the
    /// budget that a run of segments has, and what that holds beside this plan.
    pub fn get<'e>(
        &self,
        wanted: &SegmentQuery<'_>,
        binding: Binding<'e>,
        within: Option<(&Compiling<'e>, u64)>,
        cancel: &Cancel,
    ) -> Result<Arc<Compiled>, Error> {
        let within = within.filter(|_| binding.executor.is_budgeted());
        self.plans.get(&Query { within, ..binding.query(wanted, cancel) }, |making| {
            self.compile(wanted, making, binding)
        })
    }

    /// The first plan of a run, once the budget has room for that.
    pub(crate) fn start<'e>(
        &self,
        inputs: &Inputs<'_>,
        is_unrolled: bool,
        binding: Binding<'e>,
        cancel: &Cancel,
    ) -> Result<Admitted<'e, Compiled>, Error> {
        let variant = &Variant::first(inputs, is_unrolled);
        let wanted = &SegmentQuery { variant, slots: &inputs.given(), live: 0 };
        self.plans
            .start(&binding.query(wanted, cancel), |making| self.compile(wanted, making, binding))
    }

    /// The plan of a decoder's `step`, once the budget has room for it.
    pub(crate) fn start_step<'e>(
        &self,
        step: Step,
        binding: Binding<'e>,
        cancel: &Cancel,
    ) -> Result<Admitted<'e, Compiled>, Error> {
        let variant = &Variant { step: Some(step), ..Variant::default() };
        let wanted = &SegmentQuery { variant, slots: &[], live: 0 };
        self.plans
            .start(&binding.query(wanted, cancel), |making| self.compile(wanted, making, binding))
    }

    /// Forgets every plan, since the session now holds something else beside them.
    pub fn forget_plans(&self, binding: Binding<'_>) {
        self.plans.retain(|_| false);
        binding.executor.set_standing(binding.config.budget.reserved());
    }

    /// Whether the segments of `inputs` are known not to fit.
    pub(crate) fn has_unrolled(&self, inputs: &Inputs<'_>, binding: Binding<'_>) -> bool {
        self.has_unrolled_any.load(Relaxed) && {
            let (variant, slots) = (&Variant::first(inputs, true), &inputs.given());
            self.plans
                .has(&binding.query(&SegmentQuery { variant, slots, live: 0 }, &Cancel::default()))
        }
    }

    /// The plan of a graph that has no model, once the budget has room for its run.
    pub fn start_graph<'e>(
        &self,
        graph: &Graph,
        weights: &Weights,
        config: &Config,
        executor: &'e Member,
    ) -> Result<Admitted<'e, Compiled>, Error> {
        let inputs =
            &Vec::from_iter(graph.inputs().iter().map(|it| Given::Shape(graph.info(it.1).clone())));
        let (variant, cancel) = (&Variant::default(), &Cancel::default());
        let query =
            Query { inputs, variant, budget: &config.budget, executor, cancel, within: None };
        self.plans.start(&query, |making| {
            let beside = Reserved { others: making.others, run: None };
            self.compile_graph(
                Subject { graph, weights, shape_weights: &[], rest: None, beside, is_first: true },
                making,
                config,
            )
        })
    }

    /// Keeps the weights from being replaced.
    pub(crate) fn hold_weights(&self) -> RwLockReadGuard<'_, ()> {
        self.weights_in_use.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Forgets the plans that the budget was not sure to have room for.
    pub(crate) fn shed(&self, executor: &Member) {
        self.plans.shed(executor);
    }

    /// The model is imported for the whole batch, whatever was compiled before, and a program is
    /// reused only for a graph that equals its own. So no dependence on the row count, however it
    /// arises, can give a stale program.
    fn compile(
        &self,
        wanted: &SegmentQuery<'_>,
        making: PendingPlan<'_, Compiled>,
        binding: Binding<'_>,
    ) -> Result<Compiled, Error> {
        let Binding { model, config, .. } = binding;
        let compile = || {
            let segment = wanted.import(model, config)?;
            let (beside, is_first) =
                (Reserved::new(making.others, wanted, &segment), wanted.is_first());
            let Segment { imported, reads, rest } = segment;
            let (graph, shape_weights) = (&imported.graph, &imported.shape_weights);
            let subject =
                Subject { graph, weights: model.weights(), shape_weights, rest, beside, is_first };
            let compiled = self.compile_graph(subject, making, config);
            let compiled = compiled.map_err(|error| wanted.explain(error, model, &imported))?;
            self.has_unrolled_any.fetch_or(wanted.variant.is_unrolled, Relaxed);
            Ok(Compiled { shape_inputs: imported.shape_inputs, reads, ..compiled })
        };
        // An executable may never need its cache, and a tight budget has no room for both at once.
        let Stores { precompiled, cache } = &self.stores;
        let compile = || match cache
            .as_ref()
            .filter(|_| precompiled.is_none() && !config.budget.is_tight())
        {
            Some(cache) => cache.hashing_beside(compile),
            None => compile(),
        };
        model.reading(|| self.progress.during(compile))
    }

    fn compile_graph(
        &self,
        subject: Subject<'_>,
        mut making: PendingPlan<'_, Compiled>,
        config: &Config,
    ) -> Result<Compiled, Error> {
        let Subject { graph: imported, weights, shape_weights, rest, beside, is_first } = subject;
        if !config.options.compile_engine() {
            return Err(Error::NotCompiled);
        }
        let nodes = imported.nodes().len();
        making.before_planning(nodes)?;
        let known = Known::new(imported, &making, config, &self.stores, is_first);
        let Planned { graph, schedule, lanes, mut plan } =
            Planned::new(imported, weights, config, beside, &known)?;
        let output_infos = output_infos(&graph);
        drop(graph);
        if making.earlier.is_empty() {
            config.budget.tidy();
        }
        plan.rebuilt = known.rebuilt(&schedule);
        // Only a run knows which outputs it holds.
        plan.check_host(0, lanes, config)?;
        self.progress.packed(0, 1);

        let (shape_inputs, reads, programs, claim, files) = Default::default();
        let shape_weights = shape_weights.to_vec();
        let mut compiled = Compiled {
            bytes: heap_bytes(&schedule, rest.as_ref(), config),
            makers: makers(imported),
            reads,
            rest: rest.map(Arc::new),
            schedule,
            lanes,
            output_infos,
            plan,
            shape_inputs,
            shape_weights,
            nodes,
            beside,
            programs,
            claim,
            files,
        };
        compiled.bare_claim(config).iter().try_for_each(|claim| making.before_loading(claim))?;
        let mut packed = lock(&self.packed);
        let packed_any = self.provide(&compiled, weights, &mut packed, making.permit, config)?;
        if packed_any {
            config.budget.tidy();
        }
        packed.forget_unused(packed_any);
        let bound = compiled.bind(&mut packed, config)?;
        drop(packed);
        compiled.plan.cached = known.update_cache(&compiled.schedule, packed_any);
        if let Some(limit) = config
            .context()
            .memory_limit
            .or(config.device.target().memory_bytes())
            .filter(|_| beside.run.is_some() && compiled.schedule.host.is_none())
        {
            making.forget_unless(|others| compiled.device_bytes_beside(others) <= limit);
        }
        compiled.load(&making.earlier, &bound, config).and(Ok(compiled))
    }

    /// Whether any weight of `compiled` had to be packed.
    fn provide(
        &self,
        compiled: &Compiled,
        weights: &Weights,
        packed: &mut PackedWeights,
        permit: &Compiling<'_>,
        config: &Config,
    ) -> Result<bool, Error> {
        packed.check_shapes(&compiled.shape_weights, weights)?;
        let tidied = Once::new();
        // Packing may have the room that the runs will have. Weights in memory take theirs as they come.
        let room = &|| match compiled.schedule.footprints[0] {
            footprint if config.budget.is_tight() => {
                tidied.call_once(|| config.budget.tidy());
                permit.take_up_to(footprint.weights + footprint.working)
            }
            _ => u64::MAX,
        };
        let programs = compiled.schedule.programs().map(|(_, program)| program);
        packed.provide(
            programs,
            &self.stores,
            &Packer { weights, config, progress: &self.progress, room },
        )
    }

    /// Gives weights new `values` in all that is remembered, or else changes nothing.
    pub fn replace(
        &self,
        values: &[(TensorId, TensorView<'_>)],
        binding: Binding<'_>,
    ) -> Result<(), Error> {
        let Binding { model, config, executor } = binding;
        let _alone = self.weights_in_use.write().unwrap_or_else(PoisonError::into_inner);
        self.plans.revise(|plans| {
            // The old weights and the new are not resident together.
            let bytes = if config.budget.is_tight() { u64::MAX } else { 0 };
            let permit = &executor.compile(bytes, &Cancel::default())?;
            let packed = &mut *lock(&self.packed);
            let revised = config.budget.compile(|| {
                let mut next = packed.with(Replaced::new(values, model.weights(), config)?);
                let mut all = Vec::new();
                for mut compiled in plans.iter().map(|it| Compiled::clone(it)) {
                    model.reading(|| {
                        self.provide(&compiled, model.weights(), &mut next, permit, config)
                    })?;
                    let bound = compiled.bind(&mut next, config)?;
                    compiled.load(&all, &bound, config)?;
                    all.push(Arc::new(compiled));
                }
                *packed = next;
                Ok(all)
            });
            config.budget.tidy();
            revised
        })
    }

    /// Hands all that is remembered to `write`, with the types of `inputs` and their outputs.
    pub fn export(
        &self,
        inputs: &Inputs<'_>,
        output_infos: &[TensorInfo],
        binding: Binding<'_>,
        write: impl FnOnce(&Export<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Binding { model, config, .. } = binding;
        let (all, packed) = (self.plans.all(), lock(&self.packed));
        if packed.has_replaced() {
            return Err(Error::ExportReplaced);
        }
        let programs = all.iter().flat_map(|known| known.schedule.programs());
        let programs: Vec<_> = programs.map(|(_, program)| &**program).collect();
        let mut seen = HashSet::new();
        let specs =
            programs.iter().flat_map(|program| program.weights()).filter(|&spec| seen.insert(spec));
        let weights = specs.filter_map(|spec| Some((spec, packed.packed(spec)?))).collect();
        drop(packed);
        let random = model.random_inputs();
        let inputs = inputs.iter(model).filter(|(spec, _)| !random.contains(spec));
        let inputs = inputs.map(|(spec, input)| (spec.name(), input.info())).collect();
        let outputs = model.outputs().iter().zip(output_infos).collect();
        model.reading(|| write(&Export { model, config, inputs, outputs, programs, weights }))
    }
}
