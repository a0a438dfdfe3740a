//! The order in which a run's weights leave a memory.

use std::rc::Rc;

use foldhash::HashMap;
use serigraph_device::internal::Portion;
use serigraph_device::{Backend, WeightSpec};
use serigraph_graph::reference::GOLDEN;
use serigraph_options::TensorStorage;

use crate::compiler::Compiler;
use crate::config::StorageConfig;
use crate::error::CompileError;
use crate::memory::{
    Account, Evictable, Heap, Holder, Loading, NEVER, Needs, Residency, StageSteps, Traffic,
    usual_large,
};
use crate::search::draft::dense_weights;

/// Under a budget for the host, a larger table is always read from its file: nobody can tell how
/// much of a mapped one its readers would touch.
const LARGE_TABLE: usize = 1 << 20;

/// A weight that some of a memory's programs read.
struct Weight {
    bytes: usize,
    /// Whether any step reads all of it.
    dense: bool,
    /// Where it must be, if anywhere.
    storage: Option<TensorStorage>,
    rank: usize,
}

/// The residency of a memory that has these stages for each size, each with `staged` bytes at most,
/// and the bytes of the weights that its steps read all of.
pub(super) fn residency(
    mut sizes: Vec<Vec<StageSteps>>,
    staged: u64,
    heap: Heap,
    compiler: &Compiler<'_>,
) -> Result<(Residency, f64), CompileError> {
    let (config, host, is_host) =
        (&compiler.config.storage, compiler.host, compiler.shares_memory());
    let (mut weights, mut known, mut numbers) = (Vec::new(), HashMap::default(), Vec::new());
    for StageSteps { lowered, .. } in sizes.iter().flatten() {
        let mut own = Vec::with_capacity(lowered.weights.len());
        for spec in &lowered.weights {
            let number = *known.entry(spec).or_insert(weights.len());
            if number == weights.len() {
                let storage = storage(spec, config)?;
                weights.push(Weight { bytes: spec.bytes, dense: false, storage, rank: 0 });
            }
            own.push(number);
        }
        dense_weights(lowered).filter_map(|at| own.get(at)).for_each(|&n| weights[n].dense = true);
        numbers.push(own);
    }
    let (mut reserved, mut compiling) = (0, 0);
    if is_host {
        let in_files = host.page.is_some();
        for weight in weights.iter_mut().filter(|weight| weight.storage.is_none()) {
            let large_table = !weight.dense && weight.bytes > LARGE_TABLE;
            weight.storage = match in_files {
                true => large_table.then_some(TensorStorage::OffChip),
                false => Some(TensorStorage::OnChip),
            };
        }
        // Where weights stay in files, the heap that planning took is given back.
        reserved =
            host.reserved.saturating_add(heap.kept + if in_files { 0 } else { heap.planning });
        if in_files {
            let packing = packing_bytes(known.into_keys(), compiler.backend)?;
            compiling = packing.max(host.reading).max(heap.planning);
        }
    }
    let held =
        |weight: &Weight| if is_host { host.resident(weight.bytes) } else { weight.bytes as u64 };
    let order = rank(&mut weights);
    let evictable = order.into_iter().map(|number| {
        let weight = &weights[number];
        let each_micro_batch = if weight.dense { weight.bytes as f64 } else { 0.0 };
        Evictable { bytes: held(weight), traffic: Traffic { each_micro_batch, each_update: 0.0 } }
    });
    let resident = weights.iter().filter(|weight| weight.rank > 0).map(held);
    let account = Account {
        holder: if is_host { Holder::Host } else { Holder::Backend },
        reserved,
        resident: resident.fold(0, u64::saturating_add),
        evictable: evictable.collect(),
        staged,
        update: Needs::default(),
        copies: 1,
        compiling,
        is_reloadable: true,
    };
    for (stage, numbers) in sizes.iter_mut().flatten().zip(numbers) {
        stage.ranks = numbers.into_iter().map(|number| weights[number].rank).collect();
    }
    let dense = weights.iter().filter(|weight| weight.dense);
    let preloaded =
        dense.clone().filter(|_| config.preloads).map(|it| (it.rank, it.bytes)).collect();
    let loadings = loadings(&sizes, is_host, config);
    let residency = Residency { account, sizes: Rc::new(sizes), loadings, preloaded };
    Ok((residency, dense.map(|weight| weight.bytes as f64).sum()))
}

/// What one thread needs to pack `specs`.
fn packing_bytes<'a>(
    specs: impl Iterator<Item = &'a WeightSpec>,
    backend: &dyn Backend,
) -> Result<u64, CompileError> {
    let specs = specs.filter(|spec| !spec.stays_in_place());
    let (mut bench, mut packed) = (0, 0);
    for portion in specs.flat_map(|spec| Portion::all(spec, backend)) {
        let portion = portion?;
        (bench, packed) = (portion.bench_bytes().max(bench), portion.bytes().max(packed));
    }
    Ok(bench.saturating_add(packed) as u64)
}

/// Where the host's threads both load and compute, loading ahead hides nothing, and a piece is
/// still in the cache when it is used.
fn loadings(sizes: &[Vec<StageSteps>], is_host: bool, config: &StorageConfig) -> Vec<Loading> {
    let mut loadings = match is_host && !config.is_scheduled {
        true => vec![Loading::InPieces, Loading::OnDemand],
        false => vec![Loading::Ahead, Loading::OnDemand, Loading::InPieces],
    };
    let mut steps = sizes.iter().flatten().flat_map(|stage| &stage.lowered.steps);
    if !(config.in_pieces && steps.any(|step| step.piece_bytes > 0)) {
        loadings.retain(|&loading| loading != Loading::InPieces);
    }
    loadings
}

/// Where the options put a weight.
fn storage(
    spec: &WeightSpec,
    config: &StorageConfig,
) -> Result<Option<TensorStorage>, CompileError> {
    let mut overridden =
        spec.parameters().filter_map(|(name, _)| config.overrides.get_key_value(name));
    let Some((name, &storage)) = overridden.next() else {
        return Ok(config.weights.of(spec.info().map_or(0, |info| info.elements())));
    };
    match overridden.find(|other| *other.1 != storage) {
        Some((other, _)) => Err(CompileError::SplitWeight([name.clone(), other.clone()])),
        None => Ok(Some(storage)),
    }
}

/// Ranks the weights, and gives those that may be evicted, in order.
///
/// Tables go first, since they cost no load. Ordinary weights follow, spread over the program so
/// that each load has arithmetic to hide behind. An outsize one would take as much of the arena as
/// it frees, and a tiny one frees too little to be worth a transfer.
fn rank(weights: &mut [Weight]) -> Vec<usize> {
    let usual = usual_large(weights.iter().filter(|it| it.dense).map(|weight| weight.bytes));
    let mut free = Vec::from_iter((0..weights.len()).filter(|&n| weights[n].storage.is_none()));
    free.sort_by_key(|&number| {
        let class = match weights[number].bytes {
            _ if !weights[number].dense => 0,
            bytes if bytes / 2 > usual => 2,
            bytes if bytes < usual / 64 => 3,
            _ => 1,
        };
        (class, (number as u64 + 1).wrapping_mul(GOLDEN))
    });
    for weight in weights.iter_mut() {
        weight.rank = if weight.storage == Some(TensorStorage::OffChip) { 0 } else { NEVER };
    }
    free.iter().zip(1..).for_each(|(&number, rank)| weights[number].rank = rank);
    free
}
