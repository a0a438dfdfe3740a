//! The plans of the shapes that a session or a trainer has met, and the making of a new one.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};

use serigraph_core::TensorInfo;
use serigraph_device::threads::lock;
use serigraph_graph::overhead;
use serigraph_onnx::Given;

use crate::Error;
use crate::budget::{Budget, RESERVED_PLANS, remembered_bytes};
use crate::cancel::Cancel;
use crate::executor::{Claim, Compiling, Member, Running};

/// How many of the latest plans a new one may share programs with.
const MOST_EARLIER: usize = 64;

/// A plan counts as no less, which bounds the length of a search through them.
const LEAST_BYTES: u64 = 16 << 10;

/// A plan, as [`Plans`] sees it.
pub trait Remembered: Send + Sync {
    /// What it is for, beside its inputs' types.
    type Variant: Clone + PartialEq + Send + Sync;

    /// The positions of the inputs whose values decided a shape.
    fn shape_inputs(&self) -> &[usize];

    /// What it takes of the host's budget, if there is one.
    fn claim(&self) -> Option<&Arc<Claim>>;

    fn own_claim(&self) -> Option<&Claim> {
        self.claim().map(|claim| &**claim)
    }

    /// What it takes of the heap, unless such plans are remembered by their count.
    fn bytes(&self) -> u64 {
        0
    }
}

/// What a plan is wanted for, and with what it would be made.
pub struct Query<'a, 'e, V> {
    pub inputs: &'a [Given<'a>],
    pub variant: &'a V,
    pub budget: &'a Budget,
    pub executor: &'e Member,
    pub cancel: &'a Cancel,
    /// Under a budget, the part that a run of segments has, and what it holds beside the plan.
    pub within: Option<(&'a Compiling<'e>, u64)>,
}

impl<V> Query<'_, '_, V> {
    /// What a plan with `claim` leaves of the budget, if it fits.
    fn slack(&self, claim: Option<&Claim>) -> Option<u64> {
        self.executor.slack(claim)?.checked_sub(self.within.map_or(0, |within| within.1))
    }
}

/// The inputs that a plan serves.
#[derive(Clone, PartialEq)]
struct Signature<V> {
    infos: Vec<TensorInfo>,
    variant: V,
    /// The bytes of the inputs that decided a shape, by position.
    values: Vec<(usize, Vec<u8>)>,
}

fn bytes<'a>(given: &'a Given<'_>) -> Option<&'a [u8]> {
    if let Given::Values(view) = given { Some(view.bytes()) } else { None }
}

impl<V: Clone + PartialEq> Signature<V> {
    fn new(query: &Query<'_, '_, V>, shape_inputs: &[usize]) -> Self {
        let value = |&at: &usize| Some((at, bytes(&query.inputs[at])?.to_vec()));
        Self {
            infos: query.inputs.iter().map(|input| input.info().clone()).collect(),
            variant: query.variant.clone(),
            values: shape_inputs.iter().filter_map(value).collect(),
        }
    }

    fn serves(&self, query: &Query<'_, '_, V>) -> bool {
        self.variant == *query.variant
            && query.inputs.iter().map(Given::info).eq(&self.infos)
            && self.values.iter().all(|(at, own)| bytes(&query.inputs[*at]) == Some(own))
    }
}

struct State<T: Remembered> {
    /// The most recently used comes first.
    recent: VecDeque<(Signature<T::Variant>, Arc<T>)>,
    /// What they take together, and the most that any one has taken.
    bytes: u64,
    largest: u64,
    /// What is being compiled.
    pending: Vec<Signature<T::Variant>>,
    /// How many wait to have all the plans to themselves, and whether one has.
    revisers: usize,
    is_revised: bool,
}

fn counted(plan: &impl Remembered) -> u64 {
    plan.bytes().max(LEAST_BYTES)
}

impl<T: Remembered> State<T> {
    fn count(&mut self) {
        self.bytes = self.recent.iter().map(|known| counted(&*known.1)).sum();
    }

    /// What the plans may take beside one that has `claim` and leaves `slack` of a budget: the
    /// room that was kept for them, and half of what nothing else needs.
    fn allowance(&self, claim: Option<&Claim>, slack: u64) -> u64 {
        let (spare, compiling) = claim.map_or((0, 0), |claim| (claim.spare, claim.compiling));
        spare + remembered_bytes(self.largest).min(slack.saturating_sub(compiling) / 2)
    }
}

/// A plan whose run the budget has room for.
pub struct Admitted<'e, T> {
    pub plan: Arc<T>,
    pub running: Running<'e>,
}

/// A plan in the making.
pub struct PendingPlan<'a, T: Remembered> {
    /// The latest plans.
    pub earlier: Vec<Arc<T>>,
    pub permit: &'a Compiling<'a>,
    /// What other sessions hold of the budget.
    pub others: u64,
    plans: &'a Plans<T>,
    executor: &'a Member,
}

impl<T: Remembered> PendingPlan<'_, T> {
    /// Waits until the budget has room to plan a graph of `nodes`.
    pub fn before_planning(&self, nodes: usize) -> Result<(), Error> {
        self.raise(planning_bytes(&self.earlier, Some(nodes), 0))
    }

    /// Waits until the budget has `bytes` for it, or all that there is. Older plans go first.
    pub fn raise(&self, bytes: u64) -> Result<(), Error> {
        if self
            .executor
            .unreserved()
            .is_some_and(|room| room < self.permit.held.saturating_add(bytes))
        {
            self.plans.shed(self.executor);
        }
        self.permit.raise(bytes)
    }

    /// Forgets the other plans unless they are to be `kept`.
    pub fn forget_unless(&mut self, kept: impl FnOnce(&[Arc<T>]) -> bool) {
        if !kept(&self.plans.all()) {
            self.earlier.clear();
            self.plans.retain(|_| false);
        }
    }

    /// Waits until it has room for the rest of a plan that has this `claim`.
    pub fn before_loading(&self, claim: &Claim) -> Result<(), Error> {
        let standing = self.earlier.iter().filter_map(|it| Some(it.claim()?.standing)).max();
        let slack = self.executor.slack(Some(claim)).unwrap_or(0).saturating_sub(self.permit.held);
        self.plans.keep(Some(claim), slack, self.executor);
        self.raise(claim.compiling.max(claim.standing.saturating_sub(standing.unwrap_or(0))))
    }
}

/// What planning a graph of `nodes` should take, by the latest plan. Without `nodes` the graph is
/// taken to be like that plan's, or else to have the nodes of the `model`.
fn planning_bytes<T: Remembered>(earlier: &[Arc<T>], nodes: Option<usize>, model: usize) -> u64 {
    match earlier.first().and_then(|latest| latest.claim()) {
        Some(claim) => {
            let growth = nodes.unwrap_or(0) as f64 / claim.nodes.max(1) as f64;
            (claim.compiling as f64 * growth.max(1.0)) as u64
        }
        None => nodes.unwrap_or(model) as u64 * overhead::PLANNING_PER_NODE,
    }
}

/// Finding a plan never waits for the making of another.
pub struct Plans<T: Remembered> {
    state: Mutex<State<T>>,
    changed: Condvar,
    /// Whether only one is made at a time.
    is_serial: bool,
}

/// Changes the state of some plans when it is dropped, so that a panic leaves nobody waiting.
struct Finally<'a, T: Remembered, F: FnMut(&mut State<T>)>(&'a Plans<T>, F);

impl<T: Remembered, F: FnMut(&mut State<T>)> Drop for Finally<'_, T, F> {
    fn drop(&mut self) {
        self.1(&mut lock(&self.0.state));
        self.0.changed.notify_all();
    }
}

impl<T: Remembered> Plans<T> {
    pub fn new(is_serial: bool) -> Self {
        let state = State {
            recent: VecDeque::new(),
            bytes: 0,
            largest: 0,
            pending: Vec::new(),
            revisers: 0,
            is_revised: false,
        };
        Self { state: Mutex::new(state), changed: Condvar::new(), is_serial }
    }

    /// The most recently used comes first.
    pub fn all(&self) -> Vec<Arc<T>> {
        lock(&self.state).recent.iter().map(|known| known.1.clone()).collect()
    }

    fn latest(&self, count: usize) -> Vec<Arc<T>> {
        lock(&self.state).recent.iter().take(count).map(|known| known.1.clone()).collect()
    }

    pub(crate) fn has(&self, query: &Query<'_, '_, T::Variant>) -> bool {
        lock(&self.state).recent.iter().any(|known| known.0.serves(query))
    }

    pub fn retain(&self, keep: impl Fn(&T) -> bool) {
        let mut state = lock(&self.state);
        state.recent.retain(|known| keep(&known.1));
        state.count();
    }

    /// The plan for `query`, once the budget has room for its run.
    pub fn start<'e>(
        &self,
        query: &Query<'_, 'e, T::Variant>,
        make: impl Fn(PendingPlan<'_, T>) -> Result<T, Error> + Sync,
    ) -> Result<Admitted<'e, T>, Error> {
        loop {
            let plan = self.get(query, &make)?;
            let running = query.executor.start(plan.claim(), query.cancel)?;
            // Another session may have grown meanwhile.
            if query.slack(plan.own_claim()).is_some() {
                return Ok(Admitted { plan, running });
            }
        }
    }

    /// The plan for `query`, which is made unless one is remembered that still fits.
    pub fn get(
        &self,
        query: &Query<'_, '_, T::Variant>,
        make: impl Fn(PendingPlan<'_, T>) -> Result<T, Error> + Sync,
    ) -> Result<Arc<T>, Error> {
        let mut state = lock(&self.state);
        loop {
            let position = state.recent.iter().position(|known| known.0.serves(query));
            let found = position.and_then(|position| state.recent.remove(position));
            if let Some((signature, plan)) = found {
                let (Some(slack), claim) = (query.slack(plan.own_claim()), plan.own_claim()) else {
                    state.count();
                    continue;
                };
                state.recent.push_front((signature, plan.clone()));
                if claim.is_some() && state.bytes - counted(&*plan) > state.allowance(claim, slack)
                {
                    drop(state);
                    self.keep(claim, slack, query.executor);
                }
                return Ok(plan);
            }
            // One who holds memory must not wait for a compilation that may be waiting for it.
            let must_wait = state.revisers > 0
                || state.pending.iter().any(|it| self.is_serial || it.serves(query));
            if !must_wait || query.within.is_some() {
                break;
            }
            state = query.cancel.wait(&self.changed, state)?;
        }
        let wanted = Signature::new(query, &[]);
        state.pending.push(wanted.clone());
        drop(state);
        let _pending = Finally(self, |state| {
            let own = state.pending.iter().position(|it| *it == wanted);
            own.into_iter().for_each(|own| _ = state.pending.swap_remove(own));
        });
        self.make(query, make, true)
    }

    /// Makes the plan for `query`, and does not remember it.
    pub fn try_out(
        &self,
        query: &Query<'_, '_, T::Variant>,
        make: impl Fn(PendingPlan<'_, T>) -> Result<T, Error> + Sync,
    ) -> Result<(), Error> {
        self.make(query, make, false).map(drop)
    }

    fn make(
        &self,
        query: &Query<'_, '_, T::Variant>,
        make: impl Fn(PendingPlan<'_, T>) -> Result<T, Error> + Sync,
        remembers: bool,
    ) -> Result<Arc<T>, Error> {
        let Query { budget, executor, cancel, .. } = *query;
        // The latest stays until there is another, since a new one may share its programs.
        if let Some(count) = budget.plans {
            self.forget(executor, None, |state| state.recent.len() >= count);
        } else if let Some(latest) =
            self.latest(1).first().filter(|latest| latest.claim().is_some())
        {
            let (claim, slack) = (latest.own_claim(), query.slack(latest.own_claim()).unwrap_or(0));
            self.forget(executor, claim, |state| state.bytes > state.allowance(claim, slack));
        }
        let mut bytes = planning_bytes(&self.latest(1), None, budget.nodes);
        let (plan, _permit) = loop {
            let permit = match query.within {
                // Only so can it be sure that no other compilation is at work.
                Some((own, _)) if self.is_serial && lock(&self.state).pending.len() > 1 => {
                    own.raise(u64::MAX).map(|()| own.clone())?
                }
                Some((own, _)) => own.raise(bytes).map(|()| own.clone())?,
                None => executor.compile(bytes, cancel)?,
            };
            let earlier =
                self.latest(if budget.is_tight() { RESERVED_PLANS } else { MOST_EARLIER });
            // A session that has had only one shape may never have another.
            let is_later = !earlier.is_empty();
            let making = PendingPlan {
                earlier,
                permit: &permit,
                others: executor.others(),
                plans: self,
                executor,
            };
            let made = budget.compile(|| make(making));
            match made.as_ref().ok().and_then(|plan| Some((plan.own_claim()?, plan.bytes()))) {
                // An older plan may make way for this one.
                Some((claim, kept)) if budget.is_tight() => executor.leave_heap(
                    claim.compiling.saturating_add(kept),
                    query.slack(Some(claim)).filter(|_| is_later).unwrap_or(0),
                ),
                _ => budget.tidy(),
            }
            match (made, permit.wanted()) {
                (_, Some(_)) if query.within.is_some() => return Err(Error::Cancelled),
                (_, Some(wanted)) => bytes = cancel.check().map(|()| wanted)?,
                (plan, None) => break (Arc::new(plan?), permit),
            }
        };
        if remembers {
            let (signature, mut state) =
                (Signature::new(query, plan.shape_inputs()), lock(&self.state));
            state.recent.push_front((signature, plan.clone()));
            (state.bytes, state.largest) =
                (state.bytes + counted(&*plan), state.largest.max(plan.bytes()));
            drop(state);
            match budget.plans {
                Some(count) => self.forget(executor, None, |state| state.recent.len() > count),
                None => self.keep(
                    plan.own_claim(),
                    query.slack(plan.own_claim()).unwrap_or(0),
                    executor,
                ),
            }
        }
        Ok(plan)
    }

    /// Keeps the latest plan, and as many others as are allowed beside one that has `claim`.
    fn keep(&self, claim: Option<&Claim>, slack: u64, executor: &Member) {
        self.forget(executor, claim, |state| {
            state.largest > 0
                && state.bytes - counted(&*state.recent[0].1) > state.allowance(claim, slack)
        });
    }

    /// Keeps only the plans that the budget was sure to have room for.
    pub(crate) fn shed(&self, executor: &Member) {
        self.latest(1).iter().for_each(|latest| self.keep(latest.own_claim(), 0, executor));
    }

    /// Forgets the oldest plans while there are `too_many`, but not the latest, and tells the budget
    /// what is left. Room for some was kept by the `claim`.
    fn forget(
        &self,
        executor: &Member,
        claim: Option<&Claim>,
        too_many: impl Fn(&State<T>) -> bool,
    ) {
        let (mut state, mut forgotten) = (lock(&self.state), Vec::new());
        while state.recent.len() > 1
            && too_many(&state)
            && let Some((_, oldest)) = state.recent.pop_back()
        {
            state.bytes -= counted(&*oldest);
            forgotten.push(oldest);
        }
        if executor.is_budgeted()
            && let Some((_, latest)) = state.recent.front()
        {
            let standing =
                state.recent.iter().filter_map(|known| Some(known.1.claim()?.standing)).max();
            let excess = claim
                .filter(|_| state.largest > 0)
                .map(|claim| (state.bytes - counted(&**latest)).saturating_sub(claim.spare));
            executor.set_standing(standing.unwrap_or(0).saturating_add(excess.unwrap_or(0)));
        }
        drop((state, forgotten));
    }

    /// Gives `revise` all the plans while none is being made, and remembers those that it gives in
    /// their places.
    pub fn revise(
        &self,
        revise: impl FnOnce(&[Arc<T>]) -> Result<Vec<Arc<T>>, Error>,
    ) -> Result<(), Error> {
        let mut state = lock(&self.state);
        state.revisers += 1;
        while state.is_revised || !state.pending.is_empty() {
            state = Cancel::default().wait(&self.changed, state)?;
        }
        state.is_revised = true;
        let (signatures, plans): (Vec<_>, Vec<_>) = state.recent.iter().cloned().unzip();
        drop(state);
        let _revised =
            Finally(self, |state| (state.revisers, state.is_revised) = (state.revisers - 1, false));
        let revised = signatures.into_iter().zip(revise(&plans)?).collect();
        let mut state = lock(&self.state);
        state.recent = revised;
        state.count();
        drop(state);
        Ok(())
    }
}
