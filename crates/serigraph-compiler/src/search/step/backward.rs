//! Lowers one size of micro-batch, with its backward pass, to the steps of each stage.

use std::collections::HashSet;

use serigraph_core::DType;
use serigraph_device::Lowered;
use serigraph_device::internal::lower_for;
use serigraph_graph::passes::prune;
use serigraph_options::RecomputationType;
use serigraph_sharding::Port;
use serigraph_train::{
    Backward, GradientPart, Gradients, STATISTICS, Totals, Watch, differentiate,
};

use super::Step;
use crate::error::CompileError;
use crate::schedule::send;
use crate::search::draft::Size;
use crate::topology::Placer;

/// The largest `float16`, of which `binEdgeLocation` is a share.
const LARGEST_HALF: f64 = 65504.0;

/// What the results of one route mean. The first is the summed loss.
#[derive(Clone, Debug)]
pub struct Results {
    /// What that loss counts in the batch's mean, if no target is ignored.
    pub scale: f64,
    /// For each, whether a program sends it, so that it needs no buffer.
    pub is_sent: Vec<bool>,
    /// The result that counts right predictions, or is the loss's divisor.
    pub hits: Option<usize>,
    /// The result that holds the next values of the running statistics.
    pub statistics: Option<usize>,
    /// The result that counts large gradients, and how many are watched.
    pub watched: Option<(usize, u64)>,
    /// The gradients, in the order of their variables.
    pub gradients: Vec<GradientPart>,
}

/// One size of micro-batch, lowered.
pub(super) struct LoweredSize {
    pub(super) size: Size,
    pub(super) stages: Vec<Lowered>,
    pub(super) results: Results,
}

impl Step<'_> {
    fn gradients(
        &self,
        totals: Totals,
        recomputation: RecomputationType,
        in_parts: bool,
    ) -> Result<Gradients, CompileError> {
        if !self.task.learns {
            return Ok(Gradients {
                graph: prune(totals.graph.clone()),
                parts: Vec::new(),
                watched: None,
            });
        }
        let (variables, config) = (&self.homes.variables, &self.compiler.config.training);
        let weights = Vec::from_iter(variables.iter().map(|variable| variable.name.clone()));
        let mut types = variables.iter().map(|variable| variable.info.dtype());
        let narrow = types.next().filter(|first| matches!(first, DType::F16 | DType::BF16));
        let edge = f64::from(config.bin_edge) * LARGEST_HALF;
        let backward = Backward {
            loss: totals.loss,
            seed: totals.seed,
            weights: &weights,
            recomputation,
            stitch: config.stitch,
            decompose_sums: config.decomposes_sums,
            in_parts,
            stash_type: narrow.filter(|&first| types.all(|other| other == first)),
            watch: config.watch.map(|method| Watch { method, edge, names: self.task.tracked }),
        };
        Ok(differentiate(&totals.graph, &backward)?)
    }

    pub(super) fn lower_size(
        &self,
        rows: usize,
        recomputation: RecomputationType,
    ) -> Result<LoweredSize, CompileError> {
        let (compiler, (totals, scale)) = (self.compiler, self.of_size(rows)?);
        let outputs = totals.graph.outputs();
        let statistics = outputs.iter().position(|output| output.name.as_str() == STATISTICS);
        let hits = (statistics.unwrap_or(outputs.len()) > 1).then_some(1);
        let mut places = totals.graph.nodes().iter().map(|node| node.origin().placement);
        let is_staged = self.topology.placer != Placer::Nobody
            && places.any(|place| place.stage > Some(0) || place.device > Some(0));
        // Replicas that share an accumulator must each give it one whole gradient, in one order.
        let ordered = self.shares_accumulators();
        let Gradients { graph, parts: mut gradients, watched } =
            self.gradients(totals, recomputation, !is_staged && !ordered)?;
        gradients.sort_by_key(|part| part.weight);
        let size = Size::new(rows, graph, is_staged, self.topology)?;

        let delays = compiler.config.training.delays_updates;
        let sends = compiler.backend.sends_outputs() && !delays && !(ordered && is_staged);
        let carried =
            HashSet::<_>::from_iter(size.split.stages.iter().flat_map(|stage| &stage.reads));
        let (mut is_sent, mut stages) = (vec![false; size.split.results.len()], Vec::new());
        for stage in &size.split.stages {
            let mut own = vec![None; is_sent.len()];
            stage.writes.iter().enumerate().for_each(|(output, &at)| own[at] = Some(output));
            let sendable = |&at: &usize| own[at].filter(|_| !carried.contains(&Port::Result(at)));
            let group = |part: &GradientPart| {
                [part.output].iter().chain(&part.rows).map(sendable).collect()
            };
            let groups: Vec<Vec<_>> =
                gradients.iter().filter(|_| sends).filter_map(group).collect();
            groups.iter().flatten().for_each(|&output| is_sent[stage.writes[output]] = true);
            let lowered = lower_for(
                compiler.backend,
                &stage.graph,
                compiler.context.on_member(stage.device),
            )?;
            stages.push(compiler.arrange(send(lowered, &groups, ordered))?);
        }
        let results = Results { scale, is_sent, hits, statistics, watched, gradients };
        Ok(LoweredSize { size, stages, results })
    }
}
