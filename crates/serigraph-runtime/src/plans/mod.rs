//! Compiles a model for each set of input shapes, and remembers the recent ones.

mod compiled;
mod independent;
mod known;
mod recent;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use serigraph_core::{TensorId, TensorView};
use serigraph_device::threads::lock;
use serigraph_graph::{Graph, Weights};
use serigraph_onnx::{Given, Model};

use self::compiled::output_infos;
pub use self::compiled::{Compiled, DeviceProgram, Planned};
pub use self::independent::import;
use self::known::Known;
pub use self::recent::{Admitted, Making, Plans, Query, Remembered};
use crate::Error;
use crate::cancel::Cancel;
use crate::config::Config;
use crate::executor::{Compiling, Member};
use crate::input::Inputs;
use crate::progress::{CompileProgress, ProgressCallback};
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
}

/// A session's model, and what it runs with.
#[derive(Clone, Copy)]
pub struct Binding<'a> {
    pub model: &'a Model,
    pub config: &'a Config,
    pub executor: &'a Member,
}

impl<'e> Binding<'e> {
    fn ask<T>(
        self,
        inputs: &Inputs<'_>,
        cancel: &Cancel,
        ask: impl FnOnce(&Query<'_, 'e, Vec<serigraph_onnx::TensorSpec>>) -> T,
    ) -> T {
        let (budget, executor) = (&self.config.budget, self.executor);
        ask(&Query { inputs: &inputs.given(), variant: &inputs.further, budget, executor, cancel })
    }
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
        }
    }

    /// The model as it runs one batch of `inputs`.
    pub fn get(&self, inputs: &Inputs<'_>, binding: Binding<'_>) -> Result<Arc<Compiled>, Error> {
        binding.ask(inputs, &Cancel::default(), |query| {
            self.plans.get(query, |making| self.compile(inputs, making, binding))
        })
    }

    /// The same, once the budget has room for the run.
    pub fn start<'e>(
        &self,
        inputs: &Inputs<'_>,
        binding: Binding<'e>,
        cancel: &Cancel,
    ) -> Result<Admitted<'e, Compiled>, Error> {
        binding.ask(inputs, cancel, |query| {
            self.plans.start(query, |making| self.compile(inputs, making, binding))
        })
    }

    /// As [`start`](Self::start), for a graph that has no model.
    pub fn start_graph<'e>(
        &self,
        graph: &Graph,
        weights: &Weights,
        config: &Config,
        executor: &'e Member,
    ) -> Result<Admitted<'e, Compiled>, Error> {
        let inputs =
            &Vec::from_iter(graph.inputs().iter().map(|it| Given::Shape(graph.info(it.1).clone())));
        let query = Query {
            inputs,
            variant: &Vec::new(),
            budget: &config.budget,
            executor,
            cancel: &Cancel::default(),
        };
        self.plans.start(&query, |making| self.compile_graph(graph, weights, &[], making, config))
    }

    /// The model is imported for the whole batch, whatever was compiled before, and a program is
    /// reused only for a graph that equals its own. So no dependence on the row count, however it
    /// arises, can give a stale program.
    fn compile(
        &self,
        inputs: &Inputs<'_>,
        making: Making<'_, Compiled>,
        binding: Binding<'_>,
    ) -> Result<Compiled, Error> {
        let Binding { model, config, .. } = binding;
        let compile = || {
            let imported = import(model, config, inputs)?;
            let compiled = self.compile_graph(
                &imported.graph,
                model.weights(),
                &imported.shape_weights,
                making,
                config,
            );
            let compiled = compiled.map_err(|error| error.in_terms_of(model))?;
            Ok(Compiled { shape_inputs: imported.shape_inputs, ..compiled })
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
        imported: &Graph,
        weights: &Weights,
        shape_weights: &[TensorId],
        making: Making<'_, Compiled>,
        config: &Config,
    ) -> Result<Compiled, Error> {
        if !config.options.compile_engine() {
            return Err(Error::NotCompiled);
        }
        let (nodes, others) = (imported.nodes().len(), making.others);
        making.before_planning(nodes)?;
        let known = Known::new(imported, &making, config, &self.stores);
        let Planned { graph, schedule, lanes, mut plan } =
            Planned::new(imported, weights, config, others, &known)?;
        let output_infos = output_infos(&graph);
        drop(graph);
        config.budget.tidy();
        plan.rebuilt = known.rebuilt(&schedule);
        // Only a run knows which outputs it holds.
        plan.check_host(0, lanes, config)?;
        self.progress.packed(0, 1);

        let (shape_inputs, programs, claim, files) = Default::default();
        let shape_weights = shape_weights.to_vec();
        let mut compiled = Compiled {
            schedule,
            lanes,
            output_infos,
            plan,
            shape_inputs,
            shape_weights,
            nodes,
            others,
            programs,
            claim,
            files,
        };
        compiled.bare_claim(config).iter().try_for_each(|claim| making.before_loading(claim))?;
        let mut packed = lock(&self.packed);
        let packed_any = self.provide(&compiled, weights, &mut packed, making.permit, config)?;
        packed.forget_unused();
        let bound = compiled.bind(&mut packed, config)?;
        drop(packed);
        compiled.plan.cached = known.update_cache(&compiled.schedule, packed_any);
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
        // Packing may have the room that the runs will have. Weights in memory take theirs as they come.
        let room = &|| match compiled.schedule.footprints[0] {
            footprint if config.budget.is_tight() => {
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
        self.plans.revise(|plans| {
            // The old weights and the new are not resident together.
            let bytes = if config.budget.is_tight() { u64::MAX } else { 0 };
            let permit = &executor.compile(bytes, &Cancel::default())?;
            let packed = &mut *lock(&self.packed);
            config.budget.compile(|| {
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
            })
        })
    }

    /// Compiles for `inputs`, unless the options forbid it, and hands all that is remembered to `write`.
    pub fn export(
        &self,
        inputs: &Inputs<'_>,
        binding: Binding<'_>,
        write: impl FnOnce(&Export<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Binding { model, config, .. } = binding;
        let output_infos = match config.options.compile_engine() {
            true => self.get(inputs, binding)?.output_infos.clone(),
            false => output_infos(&model.import_further(&inputs.given(), &inputs.further)?.graph),
        };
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
        let outputs = model.outputs().iter().zip(&output_infos).collect();
        model.reading(|| write(&Export { model, config, inputs, outputs, programs, weights }))
    }
}
