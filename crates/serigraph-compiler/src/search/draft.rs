//! One way to do a batch: lowered, then fitted into memory, then finished.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use serigraph_device::internal::lower_for;
use serigraph_device::{Footprint, Lowered, Place, Program};
use serigraph_graph::Graph;
use serigraph_sharding::{Port, Stage, Stages};

use super::workload::{Load, Method};
use crate::check::check;
use crate::compiler::Compiler;
use crate::error::CompileError;
use crate::memory::{Extent, Residency, StageSteps, Usage, Workforce};
use crate::plan::{HostUse, Route, Schedule};
use crate::schedule::lay_out;
use crate::topology::{Placer, Topology};

/// The stages of one size of micro-batch.
#[derive(Clone)]
pub(super) struct Size {
    pub(super) rows: usize,
    pub(super) split: Stages,
}

impl Size {
    pub(super) fn new(
        rows: usize,
        graph: Graph,
        is_staged: bool,
        topology: Topology,
    ) -> Result<Self, CompileError> {
        let is_staged = is_staged && topology.placer != Placer::Nobody;
        let split = if is_staged { Stages::split(&graph)? } else { Stages::whole(graph) };
        match split.stages.iter().map(|stage| stage.device).max() {
            Some(device) if device >= topology.devices => {
                Err(CompileError::NoSuchDevice { device, devices: topology.devices })
            }
            _ => Ok(Self { rows, split }),
        }
    }
}

/// The positions of the weights that some step reads all of.
pub(super) fn dense_weights(lowered: &Lowered) -> impl Iterator<Item = usize> {
    let reads = lowered.steps.iter().flat_map(|step| {
        step.reads.iter().filter(|read| step.piece_bytes > 0 || !step.sparse_reads.contains(read))
    });
    reads.filter_map(|read| match lowered.buffers.get(read.0)?.place {
        Place::Weight(at) => Some(at),
        _ => None,
    })
}

/// The bytes of the inputs that the stages of `split` read.
pub(super) fn input_bytes(split: &Stages) -> u64 {
    let reads = split.stages.iter().flat_map(|stage| {
        let sizes = stage.graph.inputs().iter().map(|&(_, input)| stage.graph.info(input).bytes());
        stage.reads.iter().zip(sizes)
    });
    let inputs = HashMap::<_, _>::from_iter(reads.filter(|read| matches!(read.0, Port::Input(_))));
    inputs.into_values().fold(0, |total, bytes| total.saturating_add(bytes as u64))
}

/// The `lowered` stages of each of `sizes`, by the memory that they use. Their weights have no ranks yet.
pub(super) fn by_memory(
    sizes: &[Size],
    lowered: Vec<Vec<Lowered>>,
    compiler: &Compiler<'_>,
) -> Vec<Vec<Vec<StageSteps>>> {
    let last = sizes.iter().flat_map(|size| &size.split.stages).map(|stage| stage.device).max();
    let mut memories =
        vec![vec![Vec::new(); sizes.len()]; compiler.memory_of(last.unwrap_or(0)) + 1];
    for (number, (size, lowered)) in sizes.iter().zip(lowered).enumerate() {
        for (&Stage { device, .. }, lowered) in size.split.stages.iter().zip(lowered) {
            let steps = StageSteps { device, lowered, ranks: Vec::new() };
            memories[compiler.memory_of(device)][number].push(steps);
        }
    }
    memories
}

/// The most that any of `sizes` has, with its `lowered` stages.
pub(super) fn extent(sizes: &[Size], lowered: &[Vec<Lowered>]) -> Extent {
    let each = sizes.iter().zip(lowered).map(|(size, stages)| Extent::of(&size.split, stages));
    each.fold(Extent::default(), Extent::or)
}

/// A device's own memory, or the host's.
#[derive(Clone)]
pub(super) struct Memory {
    pub(super) residency: Residency,
    /// Its programs where memory is no concern.
    pub(super) roomy: Usage,
    load: Load,
}

impl Memory {
    pub(super) fn new(
        residency: Residency,
        load: Load,
        compiler: &Compiler<'_>,
    ) -> Result<Self, CompileError> {
        Ok(Self { roomy: residency.roomy(compiler)?, residency, load })
    }

    /// What its devices do for a micro-batch.
    pub(super) fn load(&self, usage: Usage) -> Load {
        let account = &self.residency.account;
        let (mut traffic, _) = account.traffic(account.saved(usage.evicted));
        let least = traffic.each_micro_batch + self.roomy.loaded_bytes as f64;
        traffic.each_micro_batch = least.max(usage.loaded_bytes as f64);
        Load { traffic, ..self.load }
    }
}

#[derive(Clone)]
pub(super) struct Draft<Batch> {
    pub(super) method: Method,
    pub(super) batch: Batch,
    /// The largest first.
    pub(super) sizes: Rc<Vec<Size>>,
    pub(super) memories: Vec<Memory>,
    pub(super) extent: Extent,
    /// What the host holds to make it, beside what it keeps.
    pub(super) planning_bytes: u64,
}

impl<Batch: Clone> Draft<Batch> {
    /// The draft with activations spilled, down to `quarters` of their peak, if any can be.
    pub(super) fn spilling(
        &self,
        quarters: usize,
        compiler: &Compiler<'_>,
    ) -> Result<Option<Self>, CompileError> {
        if compiler.granularity().runs_in_flight.is_some() {
            return Ok(None);
        }
        let (mut draft, mut spills) = (self.clone(), false);
        for memory in &mut draft.memories {
            if memory.residency.spill(quarters) {
                (memory.roomy, spills) = (memory.residency.roomy(compiler)?, true);
            }
        }
        Ok(spills.then_some(draft))
    }

    /// Whether it fits with nothing evicted.
    pub(super) fn is_roomy(&self, workforce: Workforce, limit: u64) -> bool {
        let mut memories = self.memories.iter();
        memories.all(|own| own.residency.account.footprint(own.roomy, workforce).total() <= limit)
    }

    /// The draft with as few tensors evicted from each memory as make it fit, if any do.
    pub(super) fn fit(
        &self,
        workforce: Workforce,
        limit: u64,
        compiler: &Compiler<'_>,
    ) -> Result<Option<Fitted<Batch>>, CompileError> {
        let (mut usages, mut footprints) = (Vec::new(), Vec::new());
        for Memory { residency, roomy, .. } in &self.memories {
            let fits = |usage| residency.account.footprint(usage, workforce).total() <= limit;
            let usage =
                if fits(*roomy) { Some(*roomy) } else { residency.evict(fits, compiler)? };
            let Some(usage) = usage else { return Ok(None) };
            footprints.push(residency.account.footprint(usage, workforce));
            usages.push(usage);
        }
        Ok(Some(Fitted { draft: self.clone(), workforce, usages, footprints }))
    }
}

/// A draft that fits.
pub(super) struct Fitted<Batch> {
    pub(super) draft: Draft<Batch>,
    pub(super) workforce: Workforce,
    /// For each memory.
    pub(super) usages: Vec<Usage>,
    pub(super) footprints: Vec<Footprint>,
}

impl<Batch> Fitted<Batch> {
    pub(super) fn loads(&self) -> Vec<Load> {
        self.draft.memories.iter().zip(&self.usages).map(|(own, &usage)| own.load(usage)).collect()
    }

    /// Whether it moves tensors that the options did not put off chip.
    pub(super) fn streams(&self) -> bool {
        let mut loads = self.loads().into_iter().zip(&self.draft.memories);
        loads.any(|(Load { traffic, .. }, memory)| {
            traffic.each_update > 0.0 || traffic.each_micro_batch > memory.roomy.loaded_bytes as f64
        })
    }

    /// Lays out, checks and assembles its programs.
    pub(super) fn finish(
        self,
        topology: Topology,
        compiler: &Compiler<'_>,
    ) -> Result<Schedule<Batch>, CompileError> {
        let Self { draft, workforce, usages, footprints } = self;
        let compiling = draft.memories[0].residency.account.compiling.max(draft.planning_bytes);
        let memories = draft.memories.into_iter().zip(&usages);
        let laid_out = memories.map(|(own, &usage)| own.residency.into_programs(usage, compiler));
        let (mut laid_out, mut routes) = (laid_out.collect::<Result<Vec<_>, _>>()?, Vec::new());
        for (size, Size { rows, split }) in Rc::unwrap_or_clone(draft.sizes).into_iter().enumerate()
        {
            let mut programs = Vec::new();
            for stage in &split.stages {
                let program = laid_out[compiler.memory_of(stage.device)][size].remove(0);
                programs.push(compiler.finish(&stage.graph, program, stage.device)?);
            }
            routes.push(Route { rows, split, programs });
        }
        let stages = routes.iter().flat_map(|route| &route.split.stages);
        let devices = 0..=stages.map(|stage| stage.device).max().unwrap_or(0);
        let footprints = devices.map(|device| footprints[compiler.memory_of(device)]).collect();
        let host =
            compiler.shares_memory().then_some(HostUse { needs: usages[0].needs, compiling });
        Ok(Schedule { batch: draft.batch, topology, routes, footprints, workforce, host })
    }
}

impl Compiler<'_> {
    /// Lowers `graph` as one program, gives its buffers their offsets, and checks the result.
    pub fn compile(&self, graph: &Graph) -> Result<Program, CompileError> {
        self.finish(graph, lay_out(self.lower(graph, 0)?)?, 0).map(Arc::unwrap_or_clone)
    }

    /// The arranged steps of `graph`, which are those of an earlier program if there is one.
    pub(super) fn lower(&self, graph: &Graph, device: usize) -> Result<Lowered, CompileError> {
        let streams = |p: &Program| {
            p.buffers().iter().any(|b| matches!(b.place, Place::Remote(_) | Place::Spilled))
        };
        let Some(program) = self.earlier.programs(graph).into_iter().find(|own| !streams(own))
        else {
            return self.arrange(lower_for(self.backend, graph, self.context.on_member(device))?);
        };
        let mut lowered = Lowered::new();
        lowered.buffers = program.buffers().to_vec();
        lowered.weights = program.weights().to_vec();
        lowered.steps = program.steps().to_vec();
        Ok(lowered)
    }

    /// Checks and assembles `program`, unless it is one that was compiled before.
    fn finish(
        &self,
        graph: &Graph,
        program: Program,
        device: usize,
    ) -> Result<Arc<Program>, CompileError> {
        // The offsets follow from the rest.
        let same = |known: &&Arc<Program>| {
            (known.steps(), known.buffers(), known.weights())
                == (program.steps(), program.buffers(), program.weights())
        };
        if let Some(known) = self.earlier.programs(graph).into_iter().find(same) {
            return Ok(known.clone());
        }
        check(&program, graph)?;
        let assemble = || self.backend.assemble(&program, self.context.on_member(device));
        let code = self.earlier.code(&program).map_or_else(assemble, Ok)?;
        Ok(Arc::new(program.with_code(code)))
    }
}
