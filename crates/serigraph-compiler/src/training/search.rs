//! The search for the fastest training plan that fits.

use std::collections::HashSet;

use serigraph_device::{Backend, Context, Footprint};
use serigraph_graph::Op;
use serigraph_options::RecomputationType;
use serigraph_sharding::{Balance, Port};

use super::check::check_memory;
use super::ledger::{Crew, Ledger, Work, as_asked};
use super::route::RouteDraft;
use super::slices::Slices;
use super::{Cut, Forward, Homes, Method, Task, TrainingRoute, TrainingSchedule};
use crate::sharing::{CROWDING, FLOPS_PER_LOADED_BYTE, TEAMWORK};
use crate::topology::Placer;
use crate::{CompileError, Shortfall, Topology};

/// Each micro-batch packs a product's weights for both passes and adds to their accumulators. That
/// takes as long as this many operations for each byte.
const FLOPS_PER_WEIGHT_BYTE: f64 = 60.0;

/// The operations that writing an element counts as, and starting a node.
const FLOPS_PER_ELEMENT: f64 = 8.0;
const FLOPS_PER_NODE: f64 = 1e5;

/// The plans that are lowered on the strength of an estimate, at most.
const TRIES: usize = 4;

/// Where the rounding must not depend on the threads, the micro-batch is the one for this many.
const NOMINAL_THREADS: usize = 2;

/// Plans a step as the options say, and chooses what they leave unset so that it fits each device's
/// memory and runs as fast as can be told.
pub fn plan_training(
    task: Task<'_>,
    backend: &dyn Backend,
    context: Context<'_>,
) -> Result<TrainingSchedule, CompileError> {
    let (options, target) = (context.options, context.device.target());
    let mut choices = match task.settled {
        Some(topology) => vec![topology],
        None => Topology::choices(options, target.device_count()),
    };
    if choices.len() > 1 && matches!(task.forward, Forward::Mixing(_)) {
        choices.retain(|topology| topology.replicas == 1);
    }
    if target.memory_bytes().is_none() {
        choices.truncate(1);
    }
    let (mut fastest, mut least) = (None::<Fitted>, None::<Shortfall>);
    for topology in choices {
        let homes = match task.settled {
            Some(_) => task.homes.clone(),
            None => as_asked(task.homes, topology.replicas * task.processes, options)?,
        };
        let may_balance = topology.placer == Placer::Planner && target.memory_bytes().is_some();
        for balance in [Balance::Time, Balance::Weights].into_iter().take(1 + may_balance as usize)
        {
            let slices =
                Slices { task: Task { homes: &homes, ..task }, topology, options, balance };
            match Search::new(slices, backend, context).run()? {
                Ok(fitted) if fitted.is_roomy => return Ok(fitted.schedule),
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
        (Some(fitted), _) => Ok(fitted.schedule),
        (None, least) => Err(least.expect("there is a choice, and it did not fit").into()),
    }
}

struct Fitted {
    schedule: TrainingSchedule,
    time: f64,
    /// Whether memory cost it nothing.
    is_roomy: bool,
}

/// The lowered programs of one method.
struct Draft<'a> {
    method: Method,
    cut: Cut,
    routes: Vec<RouteDraft>,
    ledger: Ledger<'a>,
    input_bytes: u64,
    /// What it takes with no more off chip than the options say.
    roomy: Vec<Work>,
}

impl Draft<'_> {
    fn lay_out(&self, homes: &Homes, quarters: usize) -> Result<Vec<TrainingRoute>, CompileError> {
        let variables = homes.variables.iter().filter(|own| own.off_chip).map(|own| &own.name);
        let off_chip = HashSet::from_iter(variables.chain(&homes.frozen_off_chip));
        self.routes.iter().map(|route| route.lay_out(&off_chip, quarters)).collect()
    }
}

/// A plan that is expected to fit.
#[derive(Clone, Copy)]
struct Candidate {
    method: Method,
    crew: Crew,
    time: f64,
}

struct Search<'a> {
    slices: Slices<'a>,
    backend: &'a dyn Backend,
    context: Context<'a>,
    limit: u64,
    /// The operations of a forward pass for each row, and those that any micro-batch costs.
    cost: (f64, f64),
    stages: usize,
    /// The latest, since a budget counts only one.
    draft: Option<Draft<'a>>,
}

impl<'a> Search<'a> {
    fn new(slices: Slices<'a>, backend: &'a dyn Backend, context: Context<'a>) -> Self {
        let (rows, objective) = slices.task.forward.any(slices.task.rows);
        let (graph, mut cost) = (&objective.graph, (0.0, 0.0));
        let mut varies = vec![false; graph.value_count()];
        for node in graph.nodes() {
            let own = matches!(node.op(), Op::Input { .. })
                || node.inputs().iter().any(|x| varies[x.index()]);
            node.results().for_each(|result| varies[result.index()] = own);
            if own && !node.op().is_view() {
                let written = graph.info(node.result()).elements() as f64 * FLOPS_PER_ELEMENT;
                cost.0 += (graph.node_flops(node) as f64 + written) / rows as f64;
                cost.1 += FLOPS_PER_NODE;
            }
            if let (Op::MatMul | Op::Conv { .. }, &[_, right]) = (node.op(), node.inputs())
                && !varies[right.index()]
            {
                cost.1 += graph.info(right).bytes() as f64 * FLOPS_PER_WEIGHT_BYTE;
            }
        }
        let stages =
            if slices.topology.placer == Placer::Nobody { 1 } else { slices.topology.devices };
        let limit = context.memory_limit.unwrap_or(u64::MAX);
        Self { slices, backend, context, limit, cost, stages, draft: None }
    }

    fn recomputations(&self) -> Vec<RecomputationType> {
        let options = self.slices.options;
        match self.slices.task.learns {
            false => vec![RecomputationType::None],
            true if options.is_set("autoRecomputation") => vec![options.auto_recomputation()],
            true if self.stages > 1 => vec![RecomputationType::None, RecomputationType::Pipeline],
            true => vec![RecomputationType::None, RecomputationType::Standard],
        }
    }

    /// The sizes of micro-batch to choose from, the largest first, each with the most that a replica
    /// would have.
    fn sizes(&self, threads: usize) -> Vec<(usize, usize)> {
        let most = self.slices.cut(self.slices.task.rows).sizes()[0];
        let mut sizes = vec![most];
        if self.slices.is_resizable() {
            let doublings = |base: usize| std::iter::successors(Some(base), |n| n.checked_mul(2));
            let counts = [1, 3, threads].into_iter().flat_map(doublings).filter(|&n| n < most);
            sizes.extend(counts.map(|count| most.div_ceil(count)).chain([1]));
        }
        sizes.sort_unstable_by(|a, b| b.cmp(a));
        sizes.dedup();
        sizes.into_iter().map(|size| (size, self.slices.cut(size).rounds())).collect()
    }

    /// From `threads` threads with a micro-batch each, down to one thread.
    fn crews(&self, threads: usize, rounds: usize) -> Vec<Crew> {
        let halves =
            |most| std::iter::successors(Some(most), |&n: &usize| (n > 1).then_some(n / 2));
        let variables = &self.slices.task.homes.variables;
        // Each gradient for a shared accumulator is a collective, and those have one order.
        let in_step = self.slices.task.learns
            && variables.iter().any(|variable| variable.accumulator.shared_by.is_some());
        let with = |threads: usize| {
            let lanes: Vec<_> = match self.stages {
                _ if in_step => vec![1],
                1 => halves(threads.min(rounds)).collect(),
                stages if self.slices.topology.pipelined => vec![stages.min(rounds)],
                _ => vec![1],
            };
            lanes.into_iter().map(move |lanes| Crew { lanes, threads })
        };
        halves(threads).flat_map(with).collect()
    }

    /// The time of a step, as operations of one thread.
    fn time(&self, method: Method, rounds: usize, crew: Crew, moved: (u64, u64)) -> f64 {
        let passes = match method.recomputation {
            _ if !self.slices.task.learns => 1.0,
            RecomputationType::None | RecomputationType::NormOnly => 3.0,
            _ => 4.0,
        };
        let rows = method.micro_batch as f64;
        let work = self.cost.0 * rows * passes * (1.0 + CROWDING * rows.log2());
        let each = work + self.cost.1 * passes / 3.0 + moved.1 as f64 * FLOPS_PER_LOADED_BYTE;
        let team = crew.threads as f64 / crew.lanes as f64;
        let turns = match self.stages > 1 {
            // A pipeline has to fill and to drain.
            true => (rounds + crew.lanes - 1) as f64 / crew.lanes as f64,
            false => rounds.div_ceil(crew.lanes) as f64,
        };
        let update = moved.0 as f64 * FLOPS_PER_LOADED_BYTE / crew.threads as f64;
        turns * each / team.min(team.powf(TEAMWORK)) + update
    }

    fn draft(&mut self, method: Method) -> Result<&Draft<'a>, CompileError> {
        if let Some(known) = self.draft.take().filter(|known| known.method == method) {
            return Ok(self.draft.insert(known));
        }
        let (slices, tools) = (self.slices, (self.backend, self.context));
        let cut = slices.cut(method.micro_batch);
        let lower = |rows| RouteDraft::new(rows, method.recomputation, slices, tools);
        let routes = cut.sizes().into_iter().map(lower).collect::<Result<Vec<_>, _>>()?;
        let inputs = routes[0].split.stages.iter().flat_map(|stage| {
            let given = stage.reads.iter().zip(stage.graph.inputs());
            let given = given.filter(|(port, _)| matches!(port, Port::Input(_)));
            given.map(|(port, &(_, value))| (*port, stage.graph.info(value).bytes() as u64))
        });
        let input_bytes = HashSet::<_>::from_iter(inputs).into_iter().map(|own| own.1).sum();
        let ledger = Ledger::new(&routes, slices, self.context);
        let mut draft = Draft { method, cut, routes, ledger, input_bytes, roomy: Vec::new() };
        draft.roomy = draft.ledger.work(&draft.lay_out(draft.ledger.homes(), 4)?, input_bytes);
        Ok(self.draft.insert(draft))
    }

    /// Lowers a plan, and evicts until it fits. A `cramped` one evicts everything, and spills all
    /// but that many quarters of its activations.
    fn realize(
        &mut self,
        (method, crew): (Method, Crew),
        cramped: Option<usize>,
    ) -> Result<Result<Fitted, Shortfall>, CompileError> {
        self.draft(method)?;
        let (draft, limit) = (self.draft.as_ref().expect("it was just made"), self.limit);
        let (ledger, mut expected) = (&draft.ledger, draft.roomy.clone());
        let (housing, routes, footprints) = loop {
            let housing = ledger.house(&expected, crew, cramped.map_or(limit, |_| 0));
            let routes = draft.lay_out(&housing.homes, cramped.unwrap_or(4))?;
            let work = ledger.work(&routes, draft.input_bytes);
            let footprints = ledger.footprints(&housing.homes, &work, crew);
            let fullest = footprints.iter().enumerate().max_by_key(|(_, own)| own.total());
            let (device, &fullest) = fullest.expect("there is a device");
            if fullest.total() <= limit {
                break (housing, routes, footprints);
            }
            // A weight that leaves is loaded into the arena, so more may have to follow it.
            let grown = expected.iter().zip(work).map(|(own, work)| own.with(work, u64::max));
            let grown = Vec::from_iter(grown);
            if cramped.is_some() || grown == std::mem::replace(&mut expected, grown.clone()) {
                let device = self.context.device.target().memory_bytes().map(|_| device);
                return Ok(Err(Shortfall::new(device, fullest, draft.cut.sizes()[0], limit)));
            }
        };
        let finish =
            |(draft, route): (&RouteDraft, _)| draft.finish(route, (self.backend, self.context));
        let schedule = TrainingSchedule {
            cut: draft.cut.clone(),
            method,
            topology: self.slices.topology,
            routes: draft.routes.iter().zip(routes).map(finish).collect::<Result<_, _>>()?,
            homes: housing.homes,
            lanes: crew.lanes,
            threads: crew.threads,
            footprints,
            drawn: draft.routes[0]
                .drawn
                .clone()
                .map(|graph| (graph, draft.routes[0].split.clone())),
        };
        check_memory(&schedule, self.context)?;
        let spills = cramped.is_some_and(|quarters| quarters < 4);
        let time = self.time(method, draft.cut.rounds(), crew, housing.moved);
        let time = if spills { f64::INFINITY } else { time };
        Ok(Ok(Fitted { is_roomy: schedule.homes == *ledger.homes(), schedule, time }))
    }

    /// The crews with which `method` should fit, if its programs take `work`.
    fn candidates(
        &self,
        (method, rounds): (Method, usize),
        work: &[Work],
        threads: usize,
    ) -> Vec<Candidate> {
        let ledger = &self.draft.as_ref().expect("its work was measured").ledger;
        let with = |crew: Crew| {
            let housing = ledger.house(work, crew, self.limit);
            let footprints = ledger.footprints(&housing.homes, work, crew);
            let fits = footprints.iter().map(Footprint::total).all(|total| total <= self.limit);
            let time = self.time(method, rounds, crew, housing.moved);
            fits.then_some(Candidate { method, crew, time })
        };
        self.crews(threads, rounds).into_iter().filter_map(with).collect()
    }

    /// The first to fit of the fastest few.
    fn fastest(&mut self, mut all: Vec<Candidate>) -> Result<Option<Fitted>, CompileError> {
        all.sort_by(|a, b| a.time.total_cmp(&b.time));
        for Candidate { method, crew, .. } in all.into_iter().take(TRIES) {
            if let Ok(fitted) = self.realize((method, crew), None)? {
                return Ok(Some(fitted));
            }
        }
        Ok(None)
    }

    /// The best plan that uses `method`.
    fn by(&mut self, method: Method, threads: usize) -> Result<Option<Fitted>, CompileError> {
        let draft = self.draft(method)?;
        let (work, rounds) = (draft.roomy.clone(), draft.cut.rounds());
        self.fastest(self.candidates((method, rounds), &work, threads))
    }

    fn run(mut self) -> Result<Result<Fitted, Shortfall>, CompileError> {
        let threads = (self.context.device.host_threads() / self.slices.topology.replicas).max(1);
        let resumed = self.slices.task.resumed;
        if let Some(method) =
            resumed.filter(|own| self.recomputations().contains(&own.recomputation))
            && let Some(fitted) = self.by(method, threads)?
        {
            return Ok(Ok(fitted));
        }
        if !self.context.engine.deterministic_workers() {
            return self.with_threads(threads);
        }
        Ok(match self.with_threads(NOMINAL_THREADS)? {
            Ok(mut nominal) => {
                Ok(self.by(nominal.schedule.method, threads)?.unwrap_or_else(|| {
                    nominal.schedule.threads = nominal.schedule.threads.min(threads);
                    nominal
                }))
            }
            short => short,
        })
    }

    fn with_threads(&mut self, threads: usize) -> Result<Result<Fitted, Shortfall>, CompileError> {
        let (sizes, recomputations) = (self.sizes(threads), self.recomputations());
        let method = |micro_batch, recomputation| Method { micro_batch, recomputation };
        let free = sizes.iter().flat_map(|&(size, rounds)| {
            let (method, search) = (method(size, recomputations[0]), &*self);
            let with = move |crew| Candidate {
                method,
                crew,
                time: search.time(method, rounds, crew, (0, 0)),
            };
            self.crews(threads, rounds).into_iter().map(with)
        });
        let best = free.min_by(|a, b| a.time.total_cmp(&b.time)).expect("there is a size");
        if let Ok(fitted) = self.realize((best.method, best.crew), None)?
            && fitted.is_roomy
        {
            return Ok(Ok(fitted));
        }

        // Memory is taken to grow in a straight line with the rows.
        let (large, small) = (best.method.micro_batch, sizes[sizes.len() - 1].0);
        let mut candidates = Vec::new();
        for &recomputation in &recomputations {
            let most = self.draft(method(large, recomputation))?.roomy.clone();
            let least = self.draft(method(small, recomputation))?.roomy.clone();
            for &(size, rounds) in sizes.iter().filter(|(size, _)| *size <= large) {
                let along = (size - small) as f64 / (large - small).max(1) as f64;
                let between = |a: u64, b: u64| (a as f64 + (b as f64 - a as f64) * along) as u64;
                let work =
                    Vec::from_iter(least.iter().zip(&most).map(|(a, b)| a.with(*b, between)));
                let method = method(size, recomputation);
                candidates.extend(self.candidates((method, rounds), &work, threads));
            }
        }
        let mut outcome = self.fastest(candidates)?.map(Ok);

        // These plans do not depend on the limit, so any limit from the least of them up is met.
        let alone = self.crews(1, sizes[sizes.len() - 1].1)[0];
        let spills = self.backend.appetite(self.context).runs_in_flight.is_none();
        let whole = recomputations.iter().map(|&recomputation| (recomputation, 4));
        let spilling =
            (0..4).rev().map(|quarters| (recomputations[recomputations.len() - 1], quarters));
        for (recomputation, quarters) in whole.chain(spilling.filter(|_| spills)) {
            let least = match outcome {
                Some(Ok(_)) => break,
                Some(Err(short)) => Some(short),
                None => None,
            };
            let tried = self.realize((method(small, recomputation), alone), Some(quarters))?;
            outcome = Some(tried.map_err(|short: Shortfall| {
                least.filter(|least: &Shortfall| least.needed <= short.needed).unwrap_or(short)
            }));
        }
        Ok(outcome.expect("a plan was tried").map(|fitted| Fitted { is_roomy: false, ..fitted }))
    }
}
