//! The plans of the shapes that a session or a trainer has met, and the making of a new one.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};

use serigraph_core::TensorInfo;
use serigraph_device::threads::lock;
use serigraph_graph::overhead;
use serigraph_onnx::Given;

use crate::Error;
use crate::budget::Budget;
use crate::cancel::Cancel;
use crate::executor::{Claim, Compiling, Member, Running};

/// A plan, as [`Plans`] sees it.
pub trait Remembered: Send + Sync {
    /// What it is for, beside its inputs' types.
    type Variant: Clone + PartialEq + Send + Sync;

    /// The positions of the inputs whose values decided a shape.
    fn shape_inputs(&self) -> &[usize];

    /// What it takes of the host's budget, if there is one.
    fn claim(&self) -> Option<&Arc<Claim>>;
}

/// What a plan is wanted for, and with what it would be made.
pub struct Query<'a, 'e, V> {
    pub inputs: &'a [Given<'a>],
    pub variant: &'a V,
    pub budget: &'a Budget,
    pub executor: &'e Member,
    pub cancel: &'a Cancel,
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
    /// What is being compiled.
    pending: Vec<Signature<T::Variant>>,
    /// How many wait to have all the plans to themselves, and whether one has.
    revisers: usize,
    is_revised: bool,
}

/// A plan whose run the budget has room for.
pub struct Admitted<'e, T> {
    pub plan: Arc<T>,
    pub running: Running<'e>,
}

/// A plan in the making.
pub struct Making<'a, T> {
    /// The plans that are remembered.
    pub earlier: Vec<Arc<T>>,
    pub permit: &'a Compiling<'a>,
    /// What other sessions hold of the budget.
    pub others: u64,
}

impl<T: Remembered> Making<'_, T> {
    /// Waits until the budget has room to plan a graph of `nodes`.
    pub fn before_planning(&self, nodes: usize) -> Result<(), Error> {
        self.permit.raise(planning_bytes(&self.earlier, Some(nodes), 0))
    }

    /// Waits until it has room for the rest of a plan that has this `claim`.
    pub fn before_loading(&self, claim: &Claim) -> Result<(), Error> {
        let standing = self.earlier.iter().filter_map(|it| Some(it.claim()?.standing)).max();
        self.permit.raise(claim.compiling.max(claim.standing.saturating_sub(standing.unwrap_or(0))))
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
        let state =
            State { recent: VecDeque::new(), pending: Vec::new(), revisers: 0, is_revised: false };
        Self { state: Mutex::new(state), changed: Condvar::new(), is_serial }
    }

    /// The most recently used comes first.
    pub fn all(&self) -> Vec<Arc<T>> {
        lock(&self.state).recent.iter().map(|known| known.1.clone()).collect()
    }

    pub fn retain(&self, keep: impl Fn(&T) -> bool) {
        lock(&self.state).recent.retain(|known| keep(&known.1));
    }

    /// The plan for `query`, once the budget has room for its run.
    pub fn start<'e>(
        &self,
        query: &Query<'_, 'e, T::Variant>,
        make: impl Fn(Making<'_, T>) -> Result<T, Error> + Sync,
    ) -> Result<Admitted<'e, T>, Error> {
        loop {
            let plan = self.get(query, &make)?;
            let running = query.executor.start(plan.claim(), query.cancel)?;
            // Another session may have grown meanwhile.
            if query.executor.fits(plan.claim()) {
                return Ok(Admitted { plan, running });
            }
        }
    }

    /// The plan for `query`, which is made unless one is remembered that still fits.
    pub fn get(
        &self,
        query: &Query<'_, '_, T::Variant>,
        make: impl Fn(Making<'_, T>) -> Result<T, Error> + Sync,
    ) -> Result<Arc<T>, Error> {
        let mut state = lock(&self.state);
        loop {
            let position = state.recent.iter().position(|known| known.0.serves(query));
            let found = position.and_then(|position| state.recent.remove(position));
            if let Some((signature, plan)) = found.filter(|it| query.executor.fits(it.1.claim())) {
                state.recent.push_front((signature, plan.clone()));
                return Ok(plan);
            }
            if state.revisers == 0
                && !state.pending.iter().any(|it| self.is_serial || it.serves(query))
            {
                break;
            }
            state = query.cancel.wait(&self.changed, state)?;
        }
        let wanted = Signature::new(query, &[]);
        state.pending.push(wanted.clone());
        drop(state);
        let _pending = Finally(self, |state| state.pending.retain(|it| *it != wanted));
        self.make(query, make, true)
    }

    /// Makes the plan for `query`, and does not remember it.
    pub fn try_out(
        &self,
        query: &Query<'_, '_, T::Variant>,
        make: impl Fn(Making<'_, T>) -> Result<T, Error> + Sync,
    ) -> Result<(), Error> {
        self.make(query, make, false).map(drop)
    }

    fn make(
        &self,
        query: &Query<'_, '_, T::Variant>,
        make: impl Fn(Making<'_, T>) -> Result<T, Error> + Sync,
        remembers: bool,
    ) -> Result<Arc<T>, Error> {
        let Query { budget, executor, cancel, .. } = *query;
        // The latest stays until there is another, since a new one may share its programs.
        self.keep(budget.remembered().saturating_sub(1).max(1));
        let mut bytes = planning_bytes(&self.all(), None, budget.nodes);
        let (plan, _permit) = loop {
            let permit = executor.compile(bytes, cancel)?;
            let making = Making { earlier: self.all(), permit: &permit, others: executor.others() };
            match (budget.compile(|| make(making)), permit.wanted()) {
                (_, Some(wanted)) => bytes = cancel.check().map(|()| wanted)?,
                (plan, None) => break (Arc::new(plan?), permit),
            }
        };
        if remembers {
            let signature = Signature::new(query, plan.shape_inputs());
            lock(&self.state).recent.push_front((signature, plan.clone()));
            self.keep(budget.remembered());
            let standing = self.all().into_iter().filter_map(|it| Some(it.claim()?.standing));
            executor.set_standing(standing.max().unwrap_or(0));
        }
        Ok(plan)
    }

    fn keep(&self, most: usize) {
        let mut state = lock(&self.state);
        let kept = state.recent.len().min(most);
        let forgotten = state.recent.split_off(kept);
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
        lock(&self.state).recent = revised;
        Ok(())
    }
}
