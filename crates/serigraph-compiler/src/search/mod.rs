//! The search for the fastest plan that fits, over a workload that is a run or a training step.

mod draft;
pub(crate) mod run;
#[cfg(feature = "train")]
pub(crate) mod step;
mod summary;
mod workload;

use serigraph_sharding::Balance;

use self::draft::{Draft, Fitted};
use self::summary::Summary;
pub use self::workload::Method;
use self::workload::{Candidate, Family, Workload};
use crate::compiler::Compiler;
use crate::error::{CompileError, Shortfall};
use crate::memory::Workforce;
use crate::topology::{Placer, Topology};

/// The budget that keeps half the speed is found to within one part in this many.
const PRECISION: u64 = 64;

/// A plan that fits, and how good it is.
struct Found<Batch> {
    fitted: Fitted<Batch>,
    /// A plan that spills has none, and is taken only if no other fits.
    time: f64,
    /// Whether no other arrangement need be tried.
    settles: bool,
}

type Outcome<Batch> = Result<Found<Batch>, Shortfall>;

/// The faster of two plans, or else the smaller of two needs. The `first` wins a tie.
fn better<B>(first: Outcome<B>, second: Outcome<B>) -> Outcome<B> {
    match (first, second) {
        (Ok(a), Ok(b)) => Ok(if a.time <= b.time { a } else { b }),
        (Ok(found), _) | (_, Ok(found)) => Ok(found),
        (Err(a), Err(b)) => Err(std::cmp::min_by_key(a, b, |short| short.needed)),
    }
}

fn has_time<B>(outcome: &Outcome<B>) -> bool {
    outcome.as_ref().is_ok_and(|found| found.time.is_finite())
}

/// The first of `topologies` for which memory is no concern, or else the fastest. Stages that the
/// planner cuts are balanced for time, and then as `for_memory` says.
fn arrange<B>(
    mut topologies: Vec<Topology>,
    for_memory: impl Fn() -> Balance,
    compiler: &Compiler<'_>,
    search: impl Fn(Topology, Balance) -> Result<Outcome<B>, CompileError>,
) -> Result<(Topology, Fitted<B>), CompileError> {
    if compiler.shares_memory() {
        // Stages would save none of it.
        topologies.truncate(1);
    }
    let mut best: Option<(Topology, Outcome<B>)> = None;
    for topology in topologies {
        let may_balance = topology.placer == Placer::Planner && !compiler.shares_memory();
        for balance in [Balance::Time].into_iter().chain(may_balance.then(&for_memory)) {
            best = match (search(topology, balance)?, best) {
                (Ok(found), _) if found.settles => return Ok((topology, found.fitted)),
                (tried, None) => Some((topology, tried)),
                (Ok(found), Some((_, known)))
                    if known.as_ref().map_or(true, |it| found.time < it.time) =>
                {
                    Some((topology, Ok(found)))
                }
                (tried, Some((earlier, known))) => Some((earlier, better(known, tried))),
            };
        }
    }
    let (topology, best) = best.expect("there is an arrangement");
    Ok((topology, best?.fitted))
}

/// The search on one arrangement of devices.
struct Search<'a, W: Workload> {
    workload: &'a W,
    compiler: &'a Compiler<'a>,
    limit: u64,
    /// The latest, since a budget counts only one.
    draft: Option<Draft<W::Batch>>,
    summaries: Vec<Summary>,
}

impl<'a, W: Workload> Search<'a, W> {
    /// `draft` is one that the workload has made already.
    fn run(
        workload: &'a W,
        draft: Option<Draft<W::Batch>>,
        compiler: &'a Compiler<'a>,
    ) -> Result<Outcome<W::Batch>, CompileError> {
        let limit = compiler.limit();
        let mut search = Self { workload, compiler, limit, draft, summaries: Vec::new() };
        Ok(match search.best()? {
            Err(mut short) if compiler.shares_memory() => {
                short.half_speed = search.half_speed(short.needed)?;
                Err(short)
            }
            outcome => outcome,
        })
    }

    fn best(&mut self) -> Result<Outcome<W::Batch>, CompileError> {
        let threads = self.workload.threads();
        if let Some(method) = self.workload.resumed()
            && let Some(found) = self.fastest(&[Family::of_one(method)], threads)?
        {
            return Ok(Ok(Found { settles: !found.fitted.streams(), ..found }));
        }
        if !self.compiler.context.config.deterministic {
            return self.with_threads(threads);
        }
        let mut nominal = match self.with_threads(W::NOMINAL_THREADS)? {
            Ok(nominal) => nominal,
            short => return Ok(short),
        };
        let family = [Family::of_one(nominal.fitted.draft.method)];
        let found = if nominal.time.is_finite() { self.fastest(&family, threads)? } else { None };
        nominal.fitted.workforce.threads = nominal.fitted.workforce.threads.min(threads);
        Ok(Ok(found.map(|it| Found { settles: nominal.settles, ..it }).unwrap_or(nominal)))
    }

    fn with_threads(&mut self, threads: usize) -> Result<Outcome<W::Batch>, CompileError> {
        let (preferred, limit) = (self.workload.preferred(threads), self.limit);
        let workforce = self.workload.employed(preferred);
        if self.draft(preferred.method)?.is_roomy(workforce, limit)
            && let Some(found) = self.fit(preferred)?
        {
            return Ok(Ok(Found { settles: true, ..found }));
        }
        let mut best = self.among(&self.workload.families(preferred.method, threads), threads)?;
        let mut held = 0;
        for pieces in self.workload.pieces() {
            if has_time(&best) {
                break;
            }
            if self.compiler.shares_memory() {
                // Merely to try more pieces could break the host's budget.
                let (beside, most) = match &best {
                    Ok(found) => (found.fitted.draft.extent.kept(1), limit),
                    Err(short) => (0, short.needed),
                };
                if pieces.planning_bytes.saturating_add(beside) > most {
                    break;
                }
                if !self.compiler.earlier.make_room() {
                    break;
                }
                held = pieces.planning_bytes + beside;
            }
            best = better(best, self.among(&[Family::of_one(pieces.method)], threads)?);
        }
        if let Ok(found) = &mut best {
            let footprint = &mut found.fitted.footprints[0];
            footprint.working += held.min(limit).saturating_sub(footprint.total());
        }
        Ok(best)
    }

    /// The best plan of `families`.
    ///
    /// The least memory is that of drafts which do not depend on the limit: each family's largest and
    /// smallest. All are tried in the end, so any limit from there up is met.
    fn among(
        &mut self,
        families: &[Family],
        threads: usize,
    ) -> Result<Outcome<W::Batch>, CompileError> {
        if let Some(found) = self.fastest(families, threads)? {
            return Ok(Ok(found));
        }
        let mut tightest = Vec::new();
        for family in families {
            let [large, small] = self.ends(family)?;
            for sure in [&large, &small] {
                if sure.least.needed <= self.limit
                    && let Some(found) = self.fit(self.with_fewest(sure.method))?
                {
                    return Ok(Ok(found));
                }
            }
            tightest.push(std::cmp::min_by_key(small, large, |it| it.least.needed));
        }
        let least = tightest.iter().map(|it| it.least).min_by_key(|short| short.needed);
        let mut least = least.expect("there is a family");
        // The last remedy is to spill activations. A draft that recomputes has the fewest.
        let (compiler, limit) = (self.compiler, self.limit);
        for Summary { method, .. } in tightest.into_iter().rev() {
            let fewest = self.workload.employed(self.with_fewest(method));
            for quarters in (0..4).rev() {
                let Some(draft) = self.draft(method)?.spilling(quarters, compiler)? else {
                    continue;
                };
                if let Some(fitted) = draft.fit(fewest, limit, compiler)? {
                    return Ok(Ok(Found { fitted, time: f64::INFINITY, settles: false }));
                }
                let spilled = Summary::of(&draft, fewest, compiler)?.least;
                least = std::cmp::min_by_key(least, spilled, |short| short.needed);
            }
        }
        Ok(Err(least))
    }

    /// The first to fit of the candidates that should. One that asks for more than another which
    /// failed is not lowered.
    fn fastest(
        &mut self,
        families: &[Family],
        threads: usize,
    ) -> Result<Option<Found<W::Batch>>, CompileError> {
        let mut failed: Vec<Candidate> = Vec::new();
        for (candidate, _) in self.ranked(families, threads)? {
            let Candidate { method, workforce } = candidate;
            let exceeds = |less: &Candidate| {
                method.recomputation == less.method.recomputation
                    && method.micro_batch >= less.method.micro_batch
                    && workforce.lanes >= less.workforce.lanes
                    && workforce.threads >= less.workforce.threads
            };
            if failed.iter().any(exceeds) {
                continue;
            }
            match self.fit(candidate)? {
                Some(found) => return Ok(Some(found)),
                None => failed.push(candidate),
            }
        }
        Ok(None)
    }

    /// The candidates that should fit and their times, the fastest first.
    fn ranked(
        &mut self,
        families: &[Family],
        threads: usize,
    ) -> Result<Vec<(Candidate, f64)>, CompileError> {
        let mut ranked = Vec::new();
        for family in families {
            let [large, small] = self.ends(family)?;
            if large.least.needed.min(small.least.needed) > self.limit {
                continue;
            }
            for &micro_batch in &family.sizes {
                let method = Method { micro_batch, ..family.smallest };
                for workforce in self.workload.workforces(method, threads) {
                    let candidate = Candidate { method, workforce };
                    let employed = self.workload.employed(candidate);
                    let loads = small.expect(&large, micro_batch, employed, self.limit);
                    ranked.extend(loads.map(|it| (candidate, self.workload.time(candidate, &it))));
                }
            }
        }
        ranked.sort_by(|a, b| a.1.total_cmp(&b.1));
        Ok(ranked)
    }

    /// The least limit, from the one that is `needed` up, whose plan takes at most twice as long as
    /// the best. The estimates give a first guess, and plans confirm it.
    fn half_speed(&mut self, needed: u64) -> Result<Option<u64>, CompileError> {
        let threads = self.workload.threads();
        let mut families = self.workload.families(self.workload.preferred(threads).method, threads);
        let pieces = self.workload.pieces().into_iter().map(|pieces| pieces.method);
        let tried = pieces.filter(|&method| self.summaries.iter().any(|it| it.method == method));
        families.extend(tried.map(Family::of_one));
        let expected = |search: &mut Self, limit| {
            search.limit = limit;
            Ok::<_, CompileError>(
                search.ranked(&families, threads)?.first().map_or(f64::INFINITY, |best| best.1),
            )
        };
        let slowest = 2.0 * expected(self, u64::MAX)?;
        let (mut low, mut high) = (needed, u64::MAX);
        while low < high {
            let middle = low.midpoint(high).min(low.saturating_mul(2));
            if expected(self, middle)? <= slowest { high = middle } else { low = middle + 1 }
        }
        let mut step = (high / PRECISION).max(1);
        while slowest.is_finite() && high < u64::MAX {
            self.limit = high;
            // With fixed rounding, the method is not simply the fastest that fits.
            let found = match self.compiler.context.config.deterministic {
                true => self.best()?.ok(),
                false => self.fastest(&families, threads)?,
            };
            if found.is_some_and(|found| found.time <= slowest) {
                return Ok(Some(high));
            }
            (high, step) = (high.saturating_add(step), step.saturating_add(step.div_ceil(2)));
        }
        Ok(None)
    }

    fn with_fewest(&self, method: Method) -> Candidate {
        let workforce: Option<Workforce> = self.workload.workforces(method, 1).pop();
        Candidate { method, workforce: workforce.expect("one thread makes a workforce") }
    }

    fn fit(&mut self, candidate: Candidate) -> Result<Option<Found<W::Batch>>, CompileError> {
        let (workload, compiler, limit) = (self.workload, self.compiler, self.limit);
        let fitted =
            self.draft(candidate.method)?.fit(workload.employed(candidate), limit, compiler)?;
        Ok(fitted.map(|fitted| Found {
            time: workload.time(candidate, &fitted.loads()),
            settles: W::SETTLES_FOR_SMALLER && !fitted.streams(),
            fitted,
        }))
    }

    /// The summaries of a family's largest and smallest.
    fn ends(&mut self, family: &Family) -> Result<[Summary; 2], CompileError> {
        Ok([self.summary(family.largest)?, self.summary(family.smallest)?])
    }

    fn summary(&mut self, method: Method) -> Result<Summary, CompileError> {
        if let Some(known) = self.summaries.iter().find(|known| known.method == method) {
            return Ok(known.clone());
        }
        let (fewest, compiler) = (self.workload.employed(self.with_fewest(method)), self.compiler);
        let summary = Summary::of(self.draft(method)?, fewest, compiler)?;
        self.summaries.push(summary.clone());
        Ok(summary)
    }

    /// Puts aside the draft in hand, unless it is that of `method`.
    fn draft(&mut self, method: Method) -> Result<&Draft<W::Batch>, CompileError> {
        let known = self.draft.take().filter(|draft| draft.method == method);
        Ok(self.draft.insert(known.map_or_else(|| self.workload.lower(method), Ok)?))
    }
}
