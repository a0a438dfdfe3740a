//! A thread that loads a model when it has work, gives that work turns, and lets an idle model go.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use serigraph::Executor;
use serigraph::device::threads::lock;
use serigraph_tasks::{Loader, TaskError};
use tokio::sync::oneshot;

use crate::ServeError;
use crate::limits::Limits;
use crate::memory::{Charge, Lease, Room};
use crate::metrics::ModelMetrics;
use crate::refusal::Refusal;

/// While another model waits for its memory, a model takes new requests for this long after loading. It then
/// takes them only so often, and leaves if it has finished all in between.
const STAY: Duration = Duration::from_secs(1);

/// A model in memory.
pub(crate) trait Engine: Sized + 'static {
    type Job: Send + 'static;
    /// What requests need to know of it, even while it is not loaded.
    type Facts: Send + Sync + 'static;

    fn open(loader: &Loader, path: &Path) -> Result<Self, TaskError>;

    fn facts(&self) -> Self::Facts;

    /// Does a short piece of work for `jobs` and for those that it has begun. If it needs a larger
    /// budget to go on, it says which.
    fn turn(&mut self, jobs: &mut VecDeque<Self::Job>, context: Context<'_>) -> Option<u64>;

    /// Whether it has begun jobs that are not finished.
    fn is_busy(&self) -> bool {
        false
    }

    /// Whether its client is still there.
    fn is_awaited(job: &Self::Job) -> bool;

    fn refuse(job: Self::Job, refusal: Refusal);
}

#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub(crate) metrics: &'a ModelMetrics,
    /// The budget that the model has, and the most that it could.
    pub(crate) share: u64,
    pub(crate) most: u64,
}

/// Where a job's one answer goes. It keeps the request's memory counted for as long as the job lasts.
pub(crate) struct Reply<T> {
    sender: oneshot::Sender<Result<T, Refusal>>,
    pub(crate) charge: Charge,
    /// Set once the client has left.
    pub(crate) is_gone: Arc<AtomicBool>,
}

impl<T> Reply<T> {
    pub(crate) fn send(self, outcome: Result<T, Refusal>) {
        let _ = self.sender.send(outcome);
    }

    pub(crate) fn is_awaited(&self) -> bool {
        !self.sender.is_closed()
    }
}

/// What a worker needs to load its model.
#[derive(Clone)]
pub(super) struct Place {
    pub(super) name: String,
    pub(super) path: PathBuf,
    /// Its model's file, and when that was written.
    pub(super) file: PathBuf,
    pub(super) written: Option<SystemTime>,
    pub(super) loader: Loader,
    pub(super) executor: Executor,
    /// Under a budget: the memory of all the models, and this one's part of it.
    pub(super) room: Option<Arc<Room>>,
    pub(super) share: u64,
    pub(super) idle: Duration,
    /// How long its requests wait for that.
    pub(super) patience: Duration,
    pub(super) limits: Limits,
    pub(super) metrics: ModelMetrics,
}

pub(super) fn written(file: &Path) -> Option<SystemTime> {
    file.metadata().and_then(|it| it.modified()).ok()
}

enum Message<Job> {
    Job(Job),
    Load(Sender<Result<(), ServeError>>),
    /// Another model wants memory.
    Wake,
}

pub(crate) struct Worker<E: Engine> {
    place: Place,
    /// Its thread starts with its first message.
    sender: Mutex<Option<Sender<Message<E::Job>>>>,
    facts: Arc<OnceLock<E::Facts>>,
}

impl<E: Engine> Worker<E> {
    pub(super) fn new(place: Place) -> Self {
        Self { place, sender: Mutex::default(), facts: Arc::default() }
    }

    pub(super) fn loaded(place: Place) -> Result<Self, ServeError> {
        let mut own = Self::new(place);
        own.load().map(|()| own)
    }

    pub(super) fn load(&mut self) -> Result<(), ServeError> {
        let (sender, outcome) = mpsc::channel();
        self.post(Message::Load(sender)).map_err(ServeError::System)?;
        outcome
            .recv()
            .map_err(|_| ServeError::System(std::io::Error::other("a model failed to load")))?
    }

    /// Those of a worker that has been [loaded](Self::loaded).
    pub(crate) fn facts(&self) -> &E::Facts {
        self.facts.get().expect("the model has been loaded once")
    }

    fn post(&self, message: Message<E::Job>) -> std::io::Result<()> {
        let mut sender = lock(&self.sender);
        if sender.is_none() {
            let ((own, messages), place, facts) =
                (mpsc::channel(), self.place.clone(), self.facts.clone());
            let waker = own.clone();
            place.room.iter().for_each(|room| {
                let waker = waker.clone();
                room.on_want(move || _ = waker.send(Message::Wake))
            });
            let (jobs, share) = (VecDeque::new(), place.share);
            let work = move || {
                Shift::<E> { place: &place, messages, jobs, share, usual: share, facts: &facts }
                    .work()
            };
            thread::Builder::new().spawn(work)?;
            *sender = Some(own);
        }
        sender
            .as_ref()
            .into_iter()
            .zip([message])
            .for_each(|(sender, message)| _ = sender.send(message));
        Ok(())
    }

    pub(crate) fn send(&self, job: E::Job) -> Result<(), Refusal> {
        self.post(Message::Job(job)).map_err(|_| Refusal::busy())
    }

    /// The answer to the job that `make` makes. Dropping this cancels the job.
    pub(crate) async fn ask<T>(
        &self,
        charge: &Charge,
        make: impl FnOnce(Reply<T>) -> E::Job,
    ) -> Result<T, Refusal> {
        struct Leaving(Arc<AtomicBool>);
        impl Drop for Leaving {
            fn drop(&mut self) {
                self.0.store(true, Relaxed);
            }
        }
        let ((sender, answer), leaving) = (oneshot::channel(), Leaving(Arc::default()));
        self.send(make(Reply { sender, charge: charge.clone(), is_gone: leaving.0.clone() }))?;
        answer.await.unwrap_or_else(|_| Err(Refusal::failed()))
    }
}

/// The worker's own side.
struct Shift<'a, E: Engine> {
    place: &'a Place,
    messages: Receiver<Message<E::Job>>,
    jobs: VecDeque<E::Job>,
    share: u64,
    /// The share in which it first loaded, to which it goes back after a large request.
    usual: u64,
    facts: &'a OnceLock<E::Facts>,
}

impl<'a, E: Engine> Shift<'a, E> {
    fn work(mut self) {
        loop {
            let mut asker = None;
            while self.jobs.is_empty() && asker.is_none() {
                match self.messages.recv() {
                    Ok(Message::Job(job)) => self.jobs.push_back(job),
                    Ok(Message::Load(own)) => asker = Some(own),
                    Ok(Message::Wake) => {}
                    Err(_) => return,
                }
            }
            // A fault in one model must not take the others with it.
            if catch_unwind(AssertUnwindSafe(|| self.serve(asker))).is_err() {
                self.jobs.clear();
            }
        }
    }

    fn admit(&mut self) {
        let job = |message| if let Message::Job(job) = message { Some(job) } else { None };
        self.jobs.extend(self.messages.try_iter().filter_map(job));
    }

    /// Loads the model, in a larger share if its own is too small. Unless it `is_first`, it may give up waiting.
    fn load(&mut self, is_first: bool) -> Result<Option<(E, Option<Lease<'a>>)>, ServeError> {
        let Place { name, path, file, loader, executor, room, limits, patience, .. } = self.place;
        if written(file) != self.place.written {
            return Err(ServeError::Changed(file.clone()));
        }
        // No request may lead to the hub.
        let path = if !is_first && path.to_string_lossy().starts_with("hf:") { file } else { path };
        loop {
            let (share, start) = (self.share, Instant::now());
            let is_worth = || {
                self.admit();
                self.jobs.retain(E::is_awaited);
                is_first || !self.jobs.is_empty() && start.elapsed() < *patience
            };
            let lease = match room.as_deref().map(|room| room.take(share, is_worth)) {
                Some(None) => return Ok(None),
                lease => lease.flatten(),
            };
            let loader = loader.clone().among(executor, room.as_ref().map(|_| self.share.max(1)));
            let error = match E::open(&loader, path) {
                Ok(engine) => return Ok(Some((engine, lease))),
                Err(error) => error,
            };
            match (error.needed_bytes(), room, limits.limit) {
                (Some(needed), Some(room), _) if (self.share + 1..=room.size).contains(&needed) => {
                    self.share = needed
                }
                (Some(needed), _, Some(limit)) if loader.limit().is_some() => {
                    let needed = limits.budget_for(Self::least(self.place, needed));
                    return Err(ServeError::Budget { name: name.clone(), needed, limit });
                }
                _ => return Err(error.into()),
            }
        }
    }

    /// A refusal names only the first thing that did not fit, which was `needed`.
    fn least(place: &Place, needed: u64) -> u64 {
        let Place { loader, executor, path, .. } = place;
        let more = |&own: &u64| {
            let refusal = E::open(&loader.clone().among(executor, Some(own)), path).err()?;
            refusal.needed_bytes().filter(|&more| more > own)
        };
        std::iter::successors(Some(needed), more).last().unwrap_or(needed)
    }

    fn serve(&mut self, asker: Option<Sender<Result<(), ServeError>>>) {
        let (mut engine, lease) = match (self.load(asker.is_some()), &asker) {
            (Ok(Some(loaded)), _) => loaded,
            (Ok(None), _) => {
                self.share = self.usual;
                return self.jobs.drain(..).for_each(|job| E::refuse(job, Refusal::busy()));
            }
            (Err(error), Some(asker)) => return drop(asker.send(Err(error))),
            (Err(error), None) => {
                tracing::error!("cannot load `{}`: {error}", self.place.name);
                return self.jobs.drain(..).for_each(|job| E::refuse(job, Refusal::failed()));
            }
        };
        if self.facts.set(engine.facts()).is_ok() {
            self.usual = self.share;
        }
        self.place.metrics.loaded.inc();
        asker.into_iter().for_each(|asker| _ = asker.send(Ok(())));
        let outcome = catch_unwind(AssertUnwindSafe(|| self.stay(&mut engine)));
        drop(engine);
        drop(lease);
        serigraph_runtime::host::trim_heap();
        self.place.metrics.loaded.dec();
        let larger = outcome.unwrap_or_else(|_| {
            self.jobs.clear();
            None
        });
        self.share = larger.unwrap_or(self.usual);
    }

    /// Gives `engine` its turns, until it is to leave memory. It may want to come back in a larger share.
    fn stay(&mut self, engine: &mut E) -> Option<u64> {
        let (Place { room, idle, metrics, .. }, start) = (self.place, Instant::now());
        let is_wanted = || room.as_ref().is_some_and(|room| room.is_wanted());
        let (mut last, mut admitted) = (start, start);
        loop {
            let is_working = !self.jobs.is_empty() || engine.is_busy();
            if start.elapsed() < STAY || !is_wanted() || is_working && admitted.elapsed() > STAY {
                self.admit();
                admitted = Instant::now();
            }
            if !self.jobs.is_empty() || engine.is_busy() {
                let most = room.as_ref().map_or(0, |room| room.size);
                metrics.turns.inc();
                let context = Context { metrics, share: self.share, most };
                if let larger @ Some(_) = engine.turn(&mut self.jobs, context) {
                    return larger;
                }
                last = Instant::now();
                continue;
            }
            if is_wanted() {
                return None;
            }
            match self.messages.recv_timeout(idle.saturating_sub(last.elapsed())) {
                Ok(Message::Job(job)) => self.jobs.push_back(job),
                Ok(_) => {}
                Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected) => return None,
            }
        }
    }
}
