//! A run's schedule, with its programs on their devices.

use std::borrow::Cow;
use std::sync::Arc;

use foldhash::HashMap;
use serigraph_compiler::{CompileError, Earlier, RunSchedule};
use serigraph_core::{TensorId, TensorInfo};
use serigraph_device::{LoadedProgram, Place, Program};
use serigraph_graph::passes::numerics::halve_exact_weights;
use serigraph_graph::{Graph, SharedBytes, Weights, overhead};
use serigraph_onnx::OnnxError;
use serigraph_onnx::internal::{Rest, Segment};

use super::{Remembered, Variant};
use crate::config::Config;
use crate::executor::Claim;
use crate::flow::Flow;
use crate::lanes::Lanes;
use crate::store::packed::PackedWeights;
use crate::{Error, Plan, drawing};

/// An imported graph, optimized and planned.
pub struct Planned {
    pub graph: Graph,
    pub schedule: RunSchedule,
    pub lanes: Lanes,
    pub plan: Plan,
}

/// What is held of the host's budget beside a plan.
#[derive(Clone, Copy, Default)]
pub struct Reserved {
    /// By the other sessions.
    pub others: u64,
    /// By its own run, if it is a segment's: the tensors that are alive, its results among them.
    pub run: Option<u64>,
}

impl Reserved {
    /// For `segment`, as it was `wanted`.
    pub fn new(others: u64, wanted: &super::SegmentQuery<'_>, segment: &Segment) -> Self {
        let graph = &segment.imported.graph;
        let results = graph.outputs().iter().filter(|_| segment.rest.is_some());
        let run = results.fold(wanted.live, |sum, output| {
            sum.saturating_add(tensor_bytes(graph.info(output.value)))
        });
        Self {
            others,
            run: (segment.rest.is_some() || !wanted.is_first())
                .then_some(run.saturating_add(overhead::FREED)),
        }
    }

    /// What is not the plan's own.
    fn bytes(self) -> u64 {
        self.others.saturating_add(self.run.unwrap_or(0))
    }
}

/// What a tensor between two segments takes, with its record.
pub(crate) fn tensor_bytes(info: &TensorInfo) -> u64 {
    overhead::buffer(info.bytes()) + overhead::NODE
}

impl Planned {
    pub fn new(
        imported: &Graph,
        weights: &Weights,
        config: &Config,
        beside: Reserved,
        earlier: &dyn Earlier,
    ) -> Result<Self, Error> {
        let outputs = imported.outputs().iter().map(|it| (&it.name, imported.info(it.value)));
        let (nodes, held) = (
            imported.nodes().len(),
            beside.bytes().saturating_add(Flow(&config.options).total_bytes(outputs)),
        );
        let mut compiler = match beside.run {
            None => config.compiler(nodes, held),
            Some(_) => config
                .segment_compiler(nodes, held.saturating_add(config.budget.beside_a_segment())),
        };
        compiler.earlier = earlier;
        let mut graph = compiler.optimize(imported, weights)?;
        if config.halves_weights()
            && let Cow::Owned(halved) =
                halve_exact_weights(&graph, weights).map_err(CompileError::from)?
        {
            graph = halved;
        }
        tracing::debug!(
            imported = imported.nodes().len(),
            optimized = graph.nodes().len(),
            "planning"
        );
        drawing::draw_graphs(imported, &graph, &config.options)?;
        let schedule = compiler.plan(&graph)?;
        drawing::draw_schedule(&schedule, &config.options)?;
        let lanes = Lanes::new(&schedule, config);
        let plan = Plan::new(&schedule, lanes, config);
        if beside.run.is_none() {
            plan.warn_of_idle_devices(&schedule, config);
        }
        Ok(Self { graph, schedule, lanes, plan })
    }
}

/// A program on one member of the device group.
pub struct DeviceProgram {
    pub(crate) program: Arc<Program>,
    pub(crate) member: usize,
    pub(crate) loaded: Box<dyn LoadedProgram>,
}

/// The packed weights of each program.
type Bound = HashMap<*const Program, Vec<SharedBytes>>;

/// All that a run of one graph needs.
#[derive(Clone)]
pub struct Compiled {
    pub schedule: RunSchedule,
    pub lanes: Lanes,
    pub output_infos: Vec<TensorInfo>,
    /// The node that makes each.
    pub(crate) makers: Vec<Arc<str>>,
    pub plan: Plan,
    /// The inputs whose values decided a shape, by position.
    pub shape_inputs: Vec<usize>,
    /// The weights whose values did.
    pub(super) shape_weights: Vec<TensorId>,
    /// The slot of each input of its graph, and what follows it unless that ends the model.
    pub(crate) reads: Vec<usize>,
    pub rest: Option<Arc<Rest>>,
    /// The nodes of the imported graph, and what else was held when it was planned.
    pub(super) nodes: usize,
    pub(super) beside: Reserved,
    /// What it takes of the heap.
    pub(super) bytes: u64,
    /// For each of the schedule's routes and each replica that has work, the stages.
    pub(crate) programs: Vec<Vec<Vec<Arc<DeviceProgram>>>>,
    pub(super) claim: Option<Arc<Claim>>,
    /// The files that its runs read weights from.
    pub(super) files: Vec<SharedBytes>,
}

impl Remembered for Compiled {
    type Variant = Variant;

    fn shape_inputs(&self) -> &[usize] {
        &self.shape_inputs
    }

    fn claim(&self) -> Option<&Arc<Claim>> {
        self.claim.as_ref()
    }

    fn bytes(&self) -> u64 {
        self.bytes
    }
}

/// What a plan with this `schedule` and `rest` takes of the heap. A tight budget also counts what it
/// keeps from going back to the system.
pub(super) fn heap_bytes(schedule: &RunSchedule, rest: Option<&Rest>, config: &Config) -> u64 {
    use overhead::{LOADED_STEP, NODE, PINNED_BY_ANOTHER, STEP, WEIGHT};
    let each = schedule.programs().map(|(graph, program)| {
        let [nodes, steps, weights] =
            [graph.nodes().len(), program.steps().len(), program.weights().len()]
                .map(|len| len as u64);
        nodes * NODE + steps * (STEP + LOADED_STEP) + weights * WEIGHT + program.code().len() as u64
    });
    let cursors = rest
        .into_iter()
        .flat_map(|rest| rest.calls.iter().flat_map(|call| &call.body).chain(&rest.next));
    let pinned = schedule
        .host
        .filter(|_| config.budget.is_tight())
        .map(|host| host.compiling / PINNED_BY_ANOTHER);
    each.chain(cursors.map(|cursor| cursor.bytes())).chain(pinned).sum()
}

impl Compiled {
    /// What it takes of the host's budget, but for the list of its weights.
    pub(super) fn bare_claim(&self, config: &Config) -> Option<Claim> {
        let mut claim =
            config.budget.limit.and(Claim::new(&self.schedule, self.beside.bytes(), self.nodes))?;
        claim.spare = match self.beside.run {
            None => config.budget.other_plans() as u64 * self.bytes,
            Some(_) => config.budget.segment_plans(),
        };
        // Each run has totals of its own, and at least one lane.
        let outputs = self.schedule.routes[0].split.outputs.iter().zip(&self.output_infos);
        claim.needs.lane =
            claim.needs.lane.saturating_add(Flow(&config.options).total_bytes(outputs));
        if config.budget.keeps_weights_in_files() {
            claim.standing = claim.standing.saturating_sub(self.schedule.footprints[0].weights);
        }
        Some(claim)
    }

    /// The most that a device holds if it is a segment's, and the `others` keep their weights there.
    pub(super) fn device_bytes_beside(&self, others: &[Arc<Self>]) -> u64 {
        let all = || others.iter().map(|other| &**other).chain([self]);
        let programs = all().flat_map(|plan| plan.schedule.programs());
        let resident = programs.flat_map(|(_, program)| {
            program.buffers().iter().filter_map(|buffer| match buffer.place {
                Place::Weight(at) => Some((&program.weights()[at], buffer.bytes as u64)),
                _ => None,
            })
        });
        let rest = all()
            .flat_map(|plan| &plan.schedule.footprints)
            .map(|own| own.total() - own.weights)
            .max();
        HashMap::from_iter(resident).into_values().chain(rest).sum()
    }

    /// Takes the weights that `packed` gives now.
    pub(super) fn bind(
        &mut self,
        packed: &mut PackedWeights,
        config: &Config,
    ) -> Result<Bound, Error> {
        let programs = || self.schedule.programs().map(|(_, program)| program);
        let bound =
            programs().map(|program| Ok((Arc::as_ptr(program), packed.of(program, config)?)));
        let bound = bound.collect::<Result<_, Error>>()?;
        self.files = packed.files(programs().flat_map(|program| program.weights()));
        Ok(bound)
    }

    /// Loads its programs on the weights that are `bound`, unless an `earlier` plan has.
    pub(super) fn load(
        &mut self,
        earlier: &[Arc<Self>],
        bound: &Bound,
        config: &Config,
    ) -> Result<(), Error> {
        let (schedule, mut claim) = (&self.schedule, self.bare_claim(config));
        if let Some(claim) = claim.as_mut().filter(|_| config.budget.keeps_weights_in_files()) {
            let (host, mut weights) = (config.budget.share(0, 0), HashMap::default());
            for (_, program) in schedule.programs() {
                let all = &bound[&Arc::as_ptr(program)];
                for buffer in program.buffers() {
                    let Place::Weight(at) = buffer.place else { continue };
                    weights
                        .insert(all[at].as_ptr(), (all[at].clone(), host.resident(buffer.bytes)));
                }
            }
            claim.weights = weights.into_values().collect();
        }
        let context = config.context();
        let load = |program: &Arc<Program>, member: usize| -> Result<_, Error> {
            let mut known = earlier.iter().flat_map(|known| &known.programs).flatten().flatten();
            if let Some(known) =
                known.find(|it| it.member == member && Arc::ptr_eq(&it.program, program))
            {
                return Ok(known.clone());
            }
            tracing::debug!(member, steps = program.steps().len(), "loading a program");
            let bytes = bound[&Arc::as_ptr(program)].clone();
            let loaded = config.backend.load(program.clone(), bytes, context.on_member(member))?;
            Ok(Arc::new(DeviceProgram { program: program.clone(), member, loaded }))
        };
        self.programs.clear();
        for route in &schedule.routes {
            let replicas = (0..self.lanes.replicas).map(|replica| {
                let first = replica * schedule.topology.devices;
                let stages = route.split.stages.iter().zip(&route.programs);
                stages.map(|(stage, program)| load(program, first + stage.device)).collect()
            });
            self.programs.push(replicas.collect::<Result<_, _>>()?);
        }
        self.claim = claim.map(Arc::new);
        Ok(())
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
}

pub(crate) fn output_infos(graph: &Graph) -> Vec<TensorInfo> {
    graph.outputs().iter().map(|output| graph.info(output.value).clone()).collect()
}

pub(crate) fn makers(graph: &Graph) -> Vec<Arc<str>> {
    graph
        .outputs()
        .iter()
        .map(|output| graph.producer(output.value).origin().name.clone())
        .collect()
}
