//! A schedule whose programs are on their devices.

use std::cell::{Cell, OnceCell};
use std::collections::HashMap;
use std::sync::Arc;

use serigraph_compiler::{Earlier, Schedule};
use serigraph_core::TensorInfo;
use serigraph_device::{LoadedProgram, Place, Program};
use serigraph_graph::{Graph, SharedBytes, Weights};
use serigraph_onnx::OnnxError;

use crate::builder::Setup;
use crate::container::Shelf;
use crate::executable::{Stock, key};
use crate::flow::Flow;
use crate::lanes::Lanes;
use crate::packed::{PackedWeights, Packer};
use crate::request::Cancel;
use crate::turns::{Claim, Turn};
use crate::{Error, Plan, host};

/// A program on one member of the device group.
pub(crate) struct Resident {
    pub(crate) program: Arc<Program>,
    pub(crate) member: usize,
    pub(crate) loaded: Box<dyn LoadedProgram>,
}

/// All that a run of one graph needs.
pub(crate) struct Loaded {
    pub(crate) schedule: Schedule,
    pub(crate) lanes: Lanes,
    /// For each of the schedule's routes and each replica that has work, the stages.
    pub(crate) residents: Vec<Vec<Vec<Arc<Resident>>>>,
    pub(crate) output_infos: Vec<TensorInfo>,
    pub(crate) plan: Plan,
    /// What its runs take of the budget, if the host has one.
    claim: Option<Arc<Claim>>,
    /// The files that its runs read weights from.
    files: Vec<SharedBytes>,
}

/// What a session need not compile again.
struct Known<'a> {
    earlier: &'a [&'a Loaded],
    setup: &'a Setup,
    imported: &'a Graph,
    /// The name of its entry in the cache, and what that holds. It is looked for when first needed.
    entry: OnceCell<Option<(String, Shelf)>>,
    /// Whether some program was not in its executable, and whether it was not in the cache either.
    rebuilt: Cell<bool>,
    missed: Cell<bool>,
}

impl Earlier for Known<'_> {
    fn programs(&self, graph: &Graph) -> Vec<&Arc<Program>> {
        let all = self.earlier.iter().flat_map(|known| known.programs());
        all.filter(|known| known.0 == graph).map(|known| known.1).collect()
    }

    fn code(&self, program: &Program) -> Option<Vec<u8>> {
        let Setup { stock, cache, .. } = self.setup;
        if stock.is_none() && cache.is_none() {
            return None;
        }
        let key = key(program);
        if let Some(code) = stock.as_ref().and_then(|stock| stock.code.get(&key)) {
            return Some(code.to_vec());
        }
        self.rebuilt.set(true);
        let entry = self.entry.get_or_init(|| {
            let name = cache.as_ref()?.programs_entry(self.imported, self.setup)?;
            let shelf = cache.as_ref()?.programs(&name).unwrap_or_default();
            Some((name, shelf))
        });
        let code = entry.as_ref().and_then(|(_, shelf)| shelf.get(&key));
        self.missed.update(|missed| missed || code.is_none());
        code.map(|code| code.to_vec())
    }
}

impl Known<'_> {
    /// Why some program of `schedule` is not the executable's.
    fn rebuilt(&self, schedule: &Schedule) -> Option<String> {
        let stock = self.setup.stock.as_ref()?;
        let is_shared =
            |(_, old): (_, &Arc<Program>)| programs(schedule).any(|(_, new)| Arc::ptr_eq(old, new));
        let shared = self.earlier.iter().filter(|known| known.programs().any(is_shared));
        let inherited = || shared.clone().find_map(|known| known.plan.rebuilt.clone());
        self.rebuilt.get().then(|| Stock::report_rebuild(stock)).or_else(inherited)
    }

    /// Stores the programs that the cache lacked, and tells whether it had everything.
    fn update_cache(&self, schedule: &Schedule, packed_any: bool) -> Option<bool> {
        let cache = self.setup.cache.as_ref()?;
        if let Some(Some((name, _))) = self.entry.get().filter(|_| self.missed.get()) {
            let programs = Vec::from_iter(programs(schedule).map(|(_, program)| &**program));
            cache.store_programs(name, self.imported, &programs);
        }
        let was_asked = self.setup.stock.is_none() || self.rebuilt.get() || packed_any;
        was_asked.then_some(!self.missed.get() && !packed_any)
    }
}

/// Optimizes and plans an imported graph.
pub(crate) fn plan(
    imported: &Graph,
    weights: &Weights,
    setup: &Setup,
    earlier: &dyn Earlier,
) -> Result<(Graph, Schedule), Error> {
    let context = setup.context_for(imported);
    let graph = serigraph_compiler::optimize(imported, weights, &*setup.backend, context)?;
    tracing::debug!(imported = imported.nodes().len(), optimized = graph.nodes().len(), "planning");
    crate::drawing::draw_graphs(imported, &graph, &setup.options)?;
    let schedule = serigraph_compiler::plan(&graph, &*setup.backend, context, earlier)?;
    crate::drawing::draw_schedule(&schedule, &setup.options)?;
    Ok((graph, schedule))
}

/// Each program, after the graph that it was compiled from.
fn programs(schedule: &Schedule) -> impl Iterator<Item = (&Graph, &Arc<Program>)> {
    let routes = schedule.routes.iter();
    routes.flat_map(|route| route.split.stages.iter().map(|s| &s.graph).zip(&route.programs))
}

/// Whether any weight of `schedule` had to be packed.
fn provide(
    schedule: &Schedule,
    weights: &Weights,
    setup: &Setup,
    packed: &mut PackedWeights,
) -> Result<bool, Error> {
    // Packing has the room that the runs will have. Weights in memory take theirs as they come.
    let room = match schedule.footprints[0] {
        footprint if setup.budget.is_tight() => footprint.weights + footprint.working,
        _ => u64::MAX,
    };
    let all = programs(schedule).map(|(_, program)| &**program);
    packed.provide(all, &Packer { weights, setup, room })
}

fn claim(
    schedule: &Schedule,
    output_infos: &[TensorInfo],
    setup: &Setup,
    packed: &mut PackedWeights,
) -> Result<Option<Arc<Claim>>, Error> {
    let Some((workforce, mut needs)) = schedule.shared.filter(|_| setup.budget.limit.is_some())
    else {
        return Ok(None);
    };
    // Each run has totals of its own, and at least one lane.
    let outputs = schedule.routes[0].split.outputs.iter().zip(output_infos);
    needs.lane = needs.lane.saturating_add(Flow(&setup.options).total_bytes(outputs));
    let (host, mut weights) = (setup.context().host, HashMap::new());
    for (_, program) in programs(schedule) {
        let all = packed.of(program, setup)?;
        for buffer in program.buffers() {
            let Place::Weight(at) = buffer.place else { continue };
            weights.insert(all[at].as_ptr(), (all[at].clone(), host.resident(buffer.bytes)));
        }
    }
    let (reserved, weights) = (schedule.footprints[0].reserved, weights.into_values().collect());
    Ok(Some(Arc::new(Claim { reserved, weights, workforce, needs })))
}

impl Loaded {
    /// Plans and loads an imported graph. It shares what it can with the `earlier` ones.
    pub(crate) fn new(
        imported: &Graph,
        weights: &Weights,
        setup: &Setup,
        earlier: &[&Self],
        packed: &mut PackedWeights,
    ) -> Result<Self, Error> {
        if !setup.options.compile_engine() {
            return Err(Error::NotCompiled);
        }
        let (entry, rebuilt, missed) = Default::default();
        let known = Known { earlier, setup, imported, entry, rebuilt, missed };
        let (graph, schedule) = plan(imported, weights, setup, &known)?;
        let output_infos = output_infos(&graph);
        drop(graph);
        setup.budget.tidy();
        let lanes = Lanes::new(&schedule, setup);
        let mut plan = Plan::new(&schedule, lanes, setup);
        plan.rebuilt = known.rebuilt(&schedule);
        plan.warn_of_idle_devices(&schedule, setup);
        // Only a run knows which outputs it holds.
        host::check_memory(&plan, &[], lanes, setup)?;
        setup.progress.packed(0, 1);

        let packed_any = provide(&schedule, weights, setup, packed)?;
        plan.cached = known.update_cache(&schedule, packed_any);
        Self::load((schedule, plan, output_infos), setup, earlier, packed)
    }

    /// The same programs, on the weights that `packed` gives now.
    pub(crate) fn reload(
        &self,
        weights: &Weights,
        setup: &Setup,
        earlier: &[&Self],
        packed: &mut PackedWeights,
    ) -> Result<Self, Error> {
        provide(&self.schedule, weights, setup, packed)?;
        let same = (self.schedule.clone(), self.plan.clone(), self.output_infos.clone());
        Self::load(same, setup, earlier, packed)
    }

    fn load(
        (schedule, plan, output_infos): (Schedule, Plan, Vec<TensorInfo>),
        setup: &Setup,
        earlier: &[&Self],
        packed: &mut PackedWeights,
    ) -> Result<Self, Error> {
        let lanes = Lanes::new(&schedule, setup);
        let claim = claim(&schedule, &output_infos, setup, packed)?;
        let mut load = |program: &Arc<Program>, member: usize| -> Result<_, Error> {
            let mut known = earlier.iter().flat_map(|known| &known.residents).flatten().flatten();
            if let Some(known) =
                known.find(|r| r.member == member && Arc::ptr_eq(&r.program, program))
            {
                return Ok(known.clone());
            }
            tracing::debug!(member, steps = program.steps().len(), "loading a program");
            let bytes = packed.of(program, setup)?;
            let loaded =
                setup.backend.load(program.clone(), bytes, setup.context().on_member(member))?;
            Ok(Arc::new(Resident { program: program.clone(), member, loaded }))
        };
        let mut residents = Vec::new();
        for route in &schedule.routes {
            let replicas = (0..lanes.replicas).map(|replica| {
                let first = replica * schedule.topology.devices;
                let stages = route.split.stages.iter().zip(&route.programs);
                stages.map(|(stage, program)| load(program, first + stage.device)).collect()
            });
            residents.push(replicas.collect::<Result<_, _>>()?);
        }
        let files = packed.files(programs(&schedule).flat_map(|(_, program)| program.weights()));
        Ok(Self { schedule, lanes, residents, output_infos, plan, claim, files })
    }

    /// Fails if a run so far may have read weights other than the model's.
    pub(crate) fn check_unchanged(&self) -> Result<(), Error> {
        Ok(self.files.iter().try_for_each(SharedBytes::check_unchanged).map_err(OnnxError::from)?)
    }

    /// The outputs of this rank's rows.
    pub(crate) fn own_output_infos(&self) -> Vec<TensorInfo> {
        let (cuts, names) = (&self.schedule.batch.outputs, &self.schedule.routes[0].split.outputs);
        let own = names.iter().map(|name| cuts.info(name.as_str()).map(|cut| cut.whole()));
        own.zip(&self.output_infos).map(|(own, all)| own.unwrap_or(all).clone()).collect()
    }

    /// Waits until the budget has room for a run.
    pub(crate) fn take_turn<'a>(
        &self,
        setup: &'a Setup,
        cancel: &Cancel,
    ) -> Result<Option<Turn<'a>>, Error> {
        let budgeted = self.claim.as_ref().zip(setup.budget.limit);
        budgeted.map(|(claim, limit)| setup.turns.run(claim, limit, cancel)).transpose()
    }

    /// Each program, after the graph that it was compiled from.
    pub(crate) fn programs(&self) -> impl Iterator<Item = (&Graph, &Arc<Program>)> {
        programs(&self.schedule)
    }
}

pub(crate) fn output_infos(graph: &Graph) -> Vec<TensorInfo> {
    graph.outputs().iter().map(|output| graph.info(output.value).clone()).collect()
}
