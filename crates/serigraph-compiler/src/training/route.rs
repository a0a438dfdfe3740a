//! Lowers one size of micro-batch, with its backward pass, to a program for each stage.

use std::collections::HashSet;
use std::sync::Arc;

use serigraph_core::{DType, TensorId, TensorInfo};
use serigraph_device::{Backend, Context, Lowered, Program, WeightSpec, lower_for};
use serigraph_graph::Graph;
use serigraph_graph::passes::prune;
use serigraph_options::{AutodiffStitchStrategy, RecomputationType};
use serigraph_sharding::{Port, Stages};
use serigraph_train::{Backward, Gradients, Part, STATISTICS, Totals, Watch, differentiate};

use super::send::send;
use super::slices::Slices;
use crate::heap::Extent;
use crate::spill::live_peak;
use crate::topology::Placer;
use crate::{CompileError, arrange, check, lay_out, spill, stream};

/// The largest `float16`, of which `binEdgeLocation` is a share.
const LARGEST_HALF: f64 = 65504.0;

/// The part of a micro-batch's work that one device does in one turn.
#[derive(Clone, Debug)]
pub struct TrainingStage {
    pub device: usize,
    pub program: Arc<Program>,
    /// Where each of its inputs comes from.
    pub reads: Vec<Port>,
    /// For each of its outputs, the position among the route's results.
    pub writes: Vec<usize>,
}

/// How a micro-batch of one size goes through a replica.
#[derive(Clone, Debug)]
pub struct TrainingRoute {
    pub rows: usize,
    /// What its summed loss counts in the batch's mean, if no target is ignored.
    pub scale: f64,
    pub inputs: Vec<TensorId>,
    /// The type of all that the stages write, or `None` for what they send. The first is the summed
    /// loss.
    pub results: Vec<Option<TensorInfo>>,
    /// The result that counts right predictions, or is the loss's divisor.
    pub hits: Option<usize>,
    /// The result that holds the next values of the running statistics.
    pub statistics: Option<usize>,
    /// The result that counts large gradients, and how many are watched.
    pub watched: Option<(usize, u64)>,
    /// The gradients among the results, in the order of their variables.
    pub parts: Vec<Part>,
    pub stages: Vec<TrainingStage>,
}

/// A route whose weights have no homes yet.
pub(crate) struct RouteDraft {
    /// Without its stages.
    pub(crate) route: TrainingRoute,
    pub(crate) split: Stages,
    pub(crate) lowered: Vec<Lowered>,
    pub(crate) drawn: Option<Graph>,
}

fn gradients(
    totals: Totals,
    recomputation: RecomputationType,
    in_parts: bool,
    slices: Slices<'_>,
) -> Result<Gradients, CompileError> {
    let Slices { task, options, .. } = slices;
    if !task.learns {
        return Ok(Gradients { graph: prune(&totals.graph)?, parts: Vec::new(), watched: None });
    }
    let variables = &task.homes.variables;
    let weights = Vec::from_iter(variables.iter().map(|variable| variable.name.clone()));
    let mut types = variables.iter().map(|variable| variable.info.dtype());
    let narrow = types.next().filter(|first| matches!(first, DType::F16 | DType::BF16));
    let scaling = options.automatic_loss_scaling_settings();
    let backward = Backward {
        loss: totals.loss,
        seed: totals.seed,
        weights: &weights,
        recomputation,
        stitch: match options.is_set("autodiffSettings.stitchStrategy") {
            true => options.autodiff_settings().stitch_strategy(),
            false => AutodiffStitchStrategy::RecomputeMinimal,
        },
        decompose_sums: options.decompose_grad_sum() || !options.is_set("decomposeGradSum"),
        in_parts,
        stash_type: narrow.filter(|&first| types.all(|other| other == first)),
        watch: scaling.enabled().then(|| Watch {
            method: scaling.gradient_tensor_tracking_method(),
            edge: f64::from(scaling.bin_edge_location()) * LARGEST_HALF,
            names: task.tracked,
        }),
    };
    Ok(differentiate(&totals.graph, &backward)?)
}

impl RouteDraft {
    pub(crate) fn new(
        rows: usize,
        recomputation: RecomputationType,
        slices: Slices<'_>,
        (backend, context): (&dyn Backend, Context<'_>),
    ) -> Result<Self, CompileError> {
        let (options, devices) = (slices.options, slices.topology.devices);
        let (totals, scale) = slices.of_size(rows)?;
        let outputs = totals.graph.outputs();
        let statistics = outputs.iter().position(|output| output.name.as_str() == STATISTICS);
        let hits = (statistics.unwrap_or(outputs.len()) > 1).then_some(1);
        let mut places = totals.graph.nodes().iter().map(|node| node.origin().placement);
        let is_staged = slices.topology.placer != Placer::Nobody
            && places.any(|place| place.stage > Some(0) || place.device > Some(0));
        // Replicas that share an accumulator must each give it one whole gradient, in one order.
        let variables = &slices.task.homes.variables;
        let ordered = variables.iter().any(|variable| variable.accumulator.shared_by.is_some());
        let Gradients { graph, mut parts, watched } =
            gradients(totals, recomputation, !is_staged && !ordered, slices)?;
        parts.sort_by_key(|part| part.weight);
        let drawn = (!options.dot_checks().is_empty()).then(|| graph.clone());
        let split = if is_staged { Stages::split(&graph)? } else { Stages::whole(graph) };
        if let Some(stage) = split.stages.iter().find(|stage| stage.device >= devices) {
            return Err(CompileError::NoSuchDevice { device: stage.device, devices });
        }

        let delays = options.is_set("delayVarUpdates") && options.should_delay_var_updates();
        let sends = backend.sends_outputs() && !delays && !(ordered && is_staged);
        let carried = HashSet::<_>::from_iter(split.stages.iter().flat_map(|stage| &stage.reads));
        let mut results = Vec::from_iter(split.results.iter().cloned().map(Some));
        let mut lowered = Vec::new();
        for stage in &split.stages {
            let mut own = vec![None; results.len()];
            stage.writes.iter().enumerate().for_each(|(output, &at)| own[at] = Some(output));
            let sendable = |&at: &usize| own[at].filter(|_| !carried.contains(&Port::Result(at)));
            let group =
                |part: &Part| [part.output].iter().chain(&part.rows).map(sendable).collect();
            let groups: Vec<Vec<_>> = parts.iter().filter(|_| sends).filter_map(group).collect();
            groups.iter().flatten().for_each(|&output| results[stage.writes[output]] = None);
            let context = context.on_member(stage.device);
            let steps = send(lower_for(backend, &stage.graph, context)?, &groups, ordered);
            lowered.push(arrange(steps, backend, context)?);
        }
        let (inputs, stages) = (split.inputs.clone(), Vec::new());
        let route = TrainingRoute {
            rows,
            scale,
            inputs,
            results,
            hits,
            statistics,
            watched,
            parts,
            stages,
        };
        Ok(Self { route, split, lowered, drawn })
    }

    pub(crate) fn extent(&self) -> Extent {
        let nodes = self.split.stages.iter().map(|stage| stage.graph.nodes().len()).sum();
        Extent::of(nodes, &self.lowered)
    }

    /// The route with the `off_chip` weights loaded when they are read, and with all but `quarters`
    /// of the activations spilled.
    pub(crate) fn lay_out(
        &self,
        off_chip: &HashSet<&TensorId>,
        quarters: usize,
    ) -> Result<TrainingRoute, CompileError> {
        let mut route = self.route.clone();
        for (stage, lowered) in self.split.stages.iter().zip(&self.lowered) {
            let is_remote =
                |spec: &WeightSpec| spec.parameter().is_some_and(|own| off_chip.contains(own));
            let remote = Vec::from_iter(lowered.weights.iter().map(is_remote));
            let mut lowered = lowered.clone();
            if quarters < 4 {
                let limit = live_peak(&lowered) / 4 * quarters;
                lowered = spill(lowered, limit);
            }
            let program = Arc::new(lay_out(stream(lowered, |at| remote[at], 0, false))?);
            let (reads, writes) = (stage.reads.clone(), stage.writes.clone());
            route.stages.push(TrainingStage { device: stage.device, program, reads, writes });
        }
        Ok(route)
    }

    /// Checks and assembles the programs of a `route` that was laid out from this draft.
    pub(crate) fn finish(
        &self,
        mut route: TrainingRoute,
        (backend, context): (&dyn Backend, Context<'_>),
    ) -> Result<TrainingRoute, CompileError> {
        for (own, stage) in route.stages.iter_mut().zip(&self.split.stages) {
            check(&own.program, &stage.graph)?;
            let code = backend.assemble(&own.program, context.on_member(stage.device))?;
            if !code.is_empty() {
                own.program = Arc::new(Program::clone(&own.program).with_code(code));
            }
        }
        Ok(route)
    }
}
