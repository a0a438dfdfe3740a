//! The search for the fastest plan that fits.

use std::sync::Arc;

use serigraph_device::{Backend, Context, Footprint, Program};
use serigraph_graph::Graph;
use serigraph_sharding::{Balance, Stages, place_stages};

use crate::batch::{Batch, Rows, Split};
use crate::cost::Load;
use crate::draft::{Draft, Fitted, Tools};
use crate::sketch::{Desk, Sketch};
use crate::topology::Placer;
use crate::{CompileError, Needs, Shortfall, SplitReason, Topology, Workforce, cost, sharing};

/// The sizes of micro-batch that are lowered on the strength of an estimate, at most.
const TRIES: usize = 3;

/// How a micro-batch of one size goes through a replica.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Route {
    /// Its rows.
    pub rows: usize,
    /// Its stages. See [`serigraph_sharding::BatchSplit::shard_graph`] for their inputs.
    pub split: Stages,
    /// The checked and assembled program of each.
    pub programs: Vec<Arc<Program>>,
}

/// How a batch runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Schedule {
    /// How its rows are cut.
    pub batch: Batch,
    /// How the devices are arranged.
    pub topology: Topology,
    /// Each size of micro-batch, the largest first.
    pub routes: Vec<Route>,
    /// The memory of each device of a replica, up to the last that has work. Where they share the
    /// host's, each is that of all the replicas together.
    pub footprints: Vec<Footprint>,
    /// Where they do: who may work, and what each needs.
    pub shared: Option<(Workforce, Needs)>,
}

/// What was compiled before, with the same backend and context. `()` knows of nothing.
pub trait Earlier {
    /// The programs of a graph that equals `graph`. One that the search arrives at again is shared.
    fn programs(&self, _graph: &Graph) -> Vec<&Arc<Program>> {
        Vec::new()
    }

    /// The machine code for a program that is to be kept, and is none of those.
    fn code(&self, _program: &Program) -> Option<Vec<u8>> {
        None
    }
}

impl Earlier for () {}

/// Plans an optimized graph as the options say, and chooses what they leave unset so that it fits
/// each device's memory and runs as fast as can be told.
pub fn plan(
    graph: &Graph,
    backend: &dyn Backend,
    context: Context<'_>,
    earlier: &dyn Earlier,
) -> Result<Schedule, CompileError> {
    let tools = Tools { backend, context, appetite: backend.appetite(context), earlier };
    let mut choices = Topology::choices(context.options, context.device.target().device_count());
    let rows = Rows::new(graph, context.options)?.of_rank(context.engine)?;
    if choices.len() > 1 && rows.mix().is_some() {
        choices.retain(|topology| topology.replicas <= context.options.batches_per_step());
    }
    if tools.share_memory() {
        // Stages would save none of it.
        choices.truncate(1);
    }
    let (mut fastest, mut least) = (None::<Fitted<'_>>, None::<Shortfall>);
    for topology in choices {
        let shares = match topology.placer {
            Placer::Ratios => context.options.virtual_graph_split_ratios().to_vec(),
            _ => vec![1.0; topology.devices],
        };
        let balances: &[_] = match topology.placer {
            Placer::Nobody | Placer::Model => &[None],
            Placer::Ratios => &[Some(Balance::Time)],
            Placer::Planner if tools.share_memory() => &[Some(Balance::Time)],
            Placer::Planner => &[Some(Balance::Time), Some(rows.balance_of_memory())],
        };
        for balance in balances {
            let placed = balance.map(|by| place_stages(graph, &shares, by)).transpose()?;
            match fit(placed.as_ref().unwrap_or(graph), topology, tools)? {
                Ok(fitted) if !fitted.streams => return fitted.finish(),
                Ok(fitted) => {
                    fastest =
                        Some(fastest.filter(|best| best.time <= fitted.time).unwrap_or(fitted));
                }
                Err(short) => {
                    least =
                        Some(least.filter(|least| least.needed <= short.needed).unwrap_or(short));
                }
            }
        }
    }
    match (fastest, least) {
        (Some(fitted), _) => fitted.finish(),
        (None, least) => Err(least.expect("there is a choice, and it did not fit").into()),
    }
}

/// The best plan for one arrangement of devices and nodes. Rows that mix are taken in as few pieces
/// as fit, since pieces save nothing but memory.
fn fit<'a>(
    graph: &Graph,
    topology: Topology,
    tools: Tools<'a>,
) -> Result<Result<Fitted<'a>, Shortfall>, CompileError> {
    let rows =
        Rows::new(graph, tools.context.options)?.of_rank(tools.context.engine)?.over(topology);
    let preferred = || rows.preferred(topology, tools);
    let first = Draft::new(preferred()?, None, topology, tools)?;
    let extent = first.extent;
    let mut best = fit_from((first, &preferred), &rows, topology, tools)?;
    // A plan that spills has no time of its own, and is taken only if no other fits.
    let is_final = |fit: &Result<Fitted<'_>, _>| fit.as_ref().is_ok_and(|fit| fit.time.is_finite());
    let (host, mut held, mut in_hand) = (tools.context.host, 0, extent);
    let sizes = if is_final(&best) { Vec::new() } else { rows.piece_sizes() };
    for (size, pieces) in sizes {
        if tools.share_memory() {
            // Merely to try more pieces could break the host's budget.
            let beside = if best.is_ok() { in_hand.kept(1) } else { 0 };
            let heap = extent.times(pieces).planning(1, host) + beside;
            let needed = host.reserved.saturating_add(heap);
            if needed > best.as_ref().map_or_else(|short| short.needed, |_| tools.limit()) {
                break;
            }
            held = needed;
        }
        let split = || rows.by_size(size, SplitReason::Memory);
        let draft = Draft::new(split()?, None, topology, tools)?;
        in_hand = if best.is_ok() { in_hand } else { draft.extent };
        let tried = fit_from((draft, &split), &rows, topology, tools)?;
        best = match (best, tried) {
            (_, tried) if is_final(&tried) => tried,
            (Ok(fitted), _) | (_, Ok(fitted)) => Ok(fitted),
            (Err(a), Err(b)) => Err(std::cmp::min_by_key(a, b, |short| short.needed)),
        };
        if is_final(&best) {
            break;
        }
    }
    Ok(best.map(|fitted| fitted.after_holding(held.min(tools.limit()))).map_err(|mut short| {
        short.curable = rows.could_be_independent();
        short
    }))
}

/// The best plan that starts from the `first` draft, which is of the preferred `split`.
///
/// The least memory is that of two drafts that do not depend on the limit: the preferred, and
/// that of single rows. Both are tried in the end, so any limit from there up is met.
fn fit_from<'a>(
    (first, split): (Draft<'a>, &dyn Fn() -> Result<Split, CompileError>),
    rows: &Rows<'_>,
    topology: Topology,
    tools: Tools<'a>,
) -> Result<Result<Fitted<'a>, Shortfall>, CompileError> {
    if first.is_roomy()
        && let Some(fitted) = first.fit()?
    {
        return Ok(Ok(fitted));
    }
    let resizable = !matches!(first.batch.reason, SplitReason::Option(_))
        && first.batch.rows.axis_len() > 1
        && rows.mix().is_none();
    let (size, fewest) = (first.micro_batch(), Workforce::least(topology));
    let mut desk = Desk::new((first, split), rows, topology, tools);
    let mut sketches = vec![Sketch::of(desk.draft(size, fewest)?, tools)?];
    if resizable && size > 1 {
        sketches.push(Sketch::of(desk.draft(1, fewest)?, tools)?);
    }
    let (preferred, single) = (&sketches[0], &sketches[sketches.len() - 1]);
    let smallest = std::cmp::min_by_key(single, preferred, |sketch| sketch.least.needed);
    if smallest.least.needed > tools.limit() {
        return fit_by_spilling(desk.draft(smallest.micro_batch, fewest)?, smallest.least, tools);
    }

    let promising = if tools.share_memory() {
        let sizes = if resizable { sizes_to_try(preferred, topology, &[2, 3]) } else { vec![size] };
        let cramped =
            desk.draft(single.micro_batch, fewest)?.tenants[0].residency.tightest_needs()?;
        sharing::promising((preferred, single), &sizes, cramped, (topology, tools))
    } else {
        let sizes = promising_sizes((preferred, single), topology, tools).into_iter();
        sizes.take(if resizable { TRIES } else { 0 }).map(|size| (size, fewest)).collect()
    };
    let mut failed: Vec<(usize, Workforce)> = Vec::new();
    for (size, workforce) in promising {
        let exceeds = |&(less, fewer): &(usize, Workforce)| {
            size >= less && workforce.lanes >= fewer.lanes && workforce.threads >= fewer.threads
        };
        if failed.iter().any(exceeds) {
            continue;
        }
        match desk.draft(size, workforce)?.fit()? {
            Some(fitted) => return Ok(Ok(fitted)),
            None => failed.push((size, workforce)),
        }
    }
    let sure = if preferred.least.needed <= tools.limit() { preferred } else { single };
    Ok(desk.draft(sure.micro_batch, fewest)?.fit()?.ok_or(smallest.least))
}

/// The last remedy, for a draft that is `short` of memory however many weights leave. Any plan that
/// does without it is preferred.
fn fit_by_spilling<'a>(
    draft: &Draft<'a>,
    mut short: Shortfall,
    tools: Tools<'a>,
) -> Result<Result<Fitted<'a>, Shortfall>, CompileError> {
    for quarters in (0..4).rev() {
        let Some(tried) = draft.spilling(quarters)? else { continue };
        if let Some(mut fitted) = tried.fit()? {
            (fitted.streams, fitted.time) = (true, f64::INFINITY);
            return Ok(Ok(fitted));
        }
        short = std::cmp::min_by_key(short, Sketch::of(&tried, tools)?.least, |short| short.needed);
    }
    Ok(Err(short))
}

/// One row, `bases` times each power of two, a replica's share of the rows, and the preferred size.
fn sizes_to_try(preferred: &Sketch, topology: Topology, bases: &[usize]) -> Vec<usize> {
    let most = preferred.rows.div_ceil(topology.replicas);
    let doublings = |&base: &usize| std::iter::successors(Some(base), |size| size.checked_mul(2));
    let mut sizes = Vec::from_iter(bases.iter().flat_map(doublings).filter(|&size| size < most));
    sizes.extend([1, most, preferred.micro_batch]);
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}

/// The sizes of micro-batch that should fit, the fastest first. Working memory is taken to grow in
/// a straight line, from that of `single` rows through that of the `large` size.
fn promising_sizes(
    (large, single): (&Sketch, &Sketch),
    topology: Topology,
    tools: Tools<'_>,
) -> Vec<usize> {
    let (rows, limit) = (large.rows, tools.limit());
    let sizes = sizes_to_try(large, topology, &[2]);
    let mut estimates: Vec<_> = sizes.into_iter().map(|size| (size, Vec::new())).collect();
    for (tenant, grown) in single.tenants.iter().zip(&large.tenants) {
        let (roomy, least) = (tenant.roomy.footprint, tenant.least.total() as f64);
        let per_row = match large.micro_batch {
            1 => roomy.working as f64,
            size => {
                grown.roomy.footprint.working.saturating_sub(roomy.working) as f64
                    / (size - 1) as f64
            }
        };
        let (load, slots) = (tenant.load, 2.0 * tenant.window as f64);
        estimates.retain_mut(|(size, loads)| {
            let room = limit as f64 - per_row * (*size - 1) as f64;
            let excess = roomy.total() as f64 - tenant.free_to_evict - room;
            let evicted = if excess > 0.0 { (excess + slots).min(load.read_bytes) } else { 0.0 };
            loads.push(Load { loaded_bytes: load.loaded_bytes + evicted, ..load });
            least <= room
        });
    }
    let time = |(size, loads): &(usize, Vec<_>)| {
        cost::time(loads, (rows, rows.div_ceil(*size)), topology, tools.appetite)
    };
    estimates.sort_by(|a, b| time(a).total_cmp(&time(b)));
    estimates.into_iter().map(|(size, _)| size).collect()
}
