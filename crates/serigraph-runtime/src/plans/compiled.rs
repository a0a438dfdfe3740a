//! A run's schedule, with its programs on their devices.

use std::collections::HashMap;
use std::sync::Arc;

use serigraph_compiler::{Earlier, RunSchedule};
use serigraph_core::{TensorId, TensorInfo};
use serigraph_device::{LoadedProgram, Place, Program};
use serigraph_graph::{Graph, SharedBytes, Weights};
use serigraph_onnx::{OnnxError, TensorSpec};

use super::Remembered;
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

impl Planned {
    /// `others` is what other sessions hold of the budget.
    pub fn new(
        imported: &Graph,
        weights: &Weights,
        config: &Config,
        others: u64,
        earlier: &dyn Earlier,
    ) -> Result<Self, Error> {
        let outputs = imported.outputs().iter().map(|it| (&it.name, imported.info(it.value)));
        let held = others.saturating_add(Flow(&config.options).total_bytes(outputs));
        let mut compiler = config.compiler(imported.nodes().len(), held);
        compiler.earlier = earlier;
        let graph = compiler.optimize(imported, weights)?;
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
        plan.warn_of_idle_devices(&schedule, config);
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
    pub plan: Plan,
    /// The inputs whose values decided a shape, by position.
    pub shape_inputs: Vec<usize>,
    /// The weights whose values did.
    pub(super) shape_weights: Vec<TensorId>,
    /// The nodes of the imported graph, and what other sessions held when it was planned.
    pub(super) nodes: usize,
    pub(super) others: u64,
    /// For each of the schedule's routes and each replica that has work, the stages.
    pub(crate) programs: Vec<Vec<Vec<Arc<DeviceProgram>>>>,
    pub(super) claim: Option<Arc<Claim>>,
    /// The files that its runs read weights from.
    pub(super) files: Vec<SharedBytes>,
}

impl Remembered for Compiled {
    /// The inputs beside those that its model requires.
    type Variant = Vec<TensorSpec>;

    fn shape_inputs(&self) -> &[usize] {
        &self.shape_inputs
    }

    fn claim(&self) -> Option<&Arc<Claim>> {
        self.claim.as_ref()
    }
}

impl Compiled {
    /// What it takes of the host's budget, but for the list of its weights.
    pub(super) fn bare_claim(&self, config: &Config) -> Option<Claim> {
        let mut claim =
            config.budget.limit.and(Claim::new(&self.schedule, self.others, self.nodes))?;
        // Each run has totals of its own, and at least one lane.
        let outputs = self.schedule.routes[0].split.outputs.iter().zip(&self.output_infos);
        claim.needs.lane =
            claim.needs.lane.saturating_add(Flow(&config.options).total_bytes(outputs));
        if config.budget.keeps_weights_in_files() {
            claim.standing = claim.standing.saturating_sub(self.schedule.footprints[0].weights);
        }
        Some(claim)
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
            let (host, mut weights) = (config.budget.share(0, 0), HashMap::new());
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

pub(super) fn output_infos(graph: &Graph) -> Vec<TensorInfo> {
    graph.outputs().iter().map(|output| graph.info(output.value).clone()).collect()
}
