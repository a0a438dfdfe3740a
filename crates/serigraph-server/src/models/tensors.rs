//! Runs a model on the tensors of requests. It joins those of one shape, where that cannot change an answer.

use std::collections::{HashMap, VecDeque};
use std::path::Path;

use serigraph::{Dim, Error, ErrorKind, Session, Tensor, TensorInfo};
use serigraph_tasks::{Loader, TaskError};

use super::Reply;
use super::worker::{Context, Engine};
use crate::refusal::Refusal;

/// The most requests of a run, and the most bytes of their inputs. Larger ones gain nothing by company.
const MOST_JOINED: usize = 16;
const JOINED_BYTES: usize = 1 << 20;

/// The shapes whose verdicts are remembered.
const MOST_VERDICTS: usize = 64;

pub(crate) type Named = Vec<(String, Tensor)>;

pub(crate) struct Job {
    pub(crate) inputs: Named,
    /// The most bytes that an element takes in the answer, beside its own.
    pub(crate) text_bytes: usize,
    pub(crate) reply: Reply<Named>,
}

impl Job {
    fn shapes(&self) -> impl Iterator<Item = (&str, &TensorInfo)> {
        self.inputs.iter().map(|(name, tensor)| (name.as_str(), tensor.info()))
    }
}

pub(crate) struct Tensors {
    session: Session,
    /// Whether so many requests of these shapes may be joined.
    verdicts: HashMap<(Vec<TensorInfo>, usize), bool>,
}

/// `info` with `times / parts` as many rows.
fn scaled(info: &TensorInfo, times: usize, parts: usize) -> Result<TensorInfo, Error> {
    let mut shape = info.shape().to_vec();
    shape.iter_mut().take(1).for_each(|rows| *rows = rows.saturating_mul(times) / parts);
    Ok(TensorInfo::new(info.dtype(), shape)?)
}

impl Tensors {
    fn can_join(&mut self, job: &Job, count: usize) -> bool {
        let given = |name: &str| job.shapes().find(|it| it.0 == name).map(|it| it.1.clone());
        let part = self.session.inputs().iter().map(|spec| given(spec.name().as_str()));
        let Some(part) = part.collect::<Option<Vec<_>>>().filter(|it| it.len() == job.inputs.len())
        else {
            return false;
        };
        if self.verdicts.len() >= MOST_VERDICTS {
            self.verdicts.clear();
        }
        *self.verdicts.entry((part, count)).or_insert_with_key(|(part, _)| {
            let joined =
                part.iter().map(|info| scaled(info, count, 1)).collect::<Result<Vec<_>, _>>();
            part.iter().all(|info| info.rank() > 0 && info.shape()[0] == part[0].shape()[0])
                && joined.is_ok_and(|joined| self.session.can_join(part, &joined))
        })
    }

    /// The outputs of each of `jobs`, which have one shape.
    fn run(&self, jobs: &[&Job]) -> Result<Vec<Named>, Error> {
        let (count, mut joined) = (jobs.len(), Vec::new());
        for (at, (name, first)) in jobs[0].inputs.iter().enumerate().filter(|_| count > 1) {
            let bytes = Vec::from_iter(jobs.iter().map(|job| job.inputs[at].1.bytes())).concat();
            joined
                .push((name.clone(), Tensor::from_bytes(scaled(first.info(), count, 1)?, &bytes)?));
        }
        let inputs = if count > 1 { &joined } else { &jobs[0].inputs };
        let request = self.session.request(inputs.iter().map(|(name, tensor)| (name, tensor)));
        let request = request.on_output_infos(|infos| {
            let size = |job: &Job| {
                let each = |it: &TensorInfo| {
                    it.elements().saturating_mul(2 * it.dtype().size() + job.text_bytes)
                };
                infos.iter().map(each).fold(0, usize::saturating_add) / count
            };
            Ok(jobs.iter().try_for_each(|job| job.reply.charge.add(size(job)))?)
        });
        let request =
            if count > 1 { request } else { request.cancel_on(jobs[0].reply.is_gone.clone()) };
        let mut all = vec![Named::new(); count];
        for (name, tensor) in request.run()? {
            if count == 1 {
                all[0].push((name.to_string(), tensor));
                continue;
            }
            let info = scaled(tensor.info(), 1, count)?;
            for (at, own) in all.iter_mut().enumerate() {
                let bytes = &tensor.bytes()[at * info.bytes()..][..info.bytes()];
                own.push((name.to_string(), Tensor::from_bytes(info.clone(), bytes)?));
            }
        }
        Ok(all)
    }
}

fn refusal(error: TaskError) -> Refusal {
    match error {
        TaskError::Session(Error::Callback { error, .. }) => {
            error.downcast().map_or_else(|_| Refusal::failed(), |own| *own)
        }
        // A node that refuses these shapes or values is the request's fault.
        error if error.kind() == ErrorKind::Model => Refusal::invalid(error.to_string()),
        error => error.into(),
    }
}

impl Engine for Tensors {
    type Job = Job;
    type Facts = ();

    fn open(loader: &Loader, path: &Path) -> Result<Self, TaskError> {
        let session = loader.session(path)?;
        // A budget that not even the smallest input fits is refused now. The model need not take that input.
        let smallest = session.inputs().iter().filter(|_| loader.limit().is_some()).map(|spec| {
            let len = |dim: &Dim| if let Dim::Fixed(len) = dim { *len } else { 1 };
            let shape = Vec::from_iter(spec.dims()?.iter().map(len));
            Some((spec.name(), TensorInfo::new(spec.dtype(), shape).ok()?))
        });
        let smallest = smallest.collect::<Option<Vec<_>>>().filter(|it| !it.is_empty());
        match smallest.and_then(|shapes| session.explain(shapes).err()) {
            Some(error) if error.kind() == ErrorKind::Memory => Err(error.into()),
            _ => Ok(Self { session, verdicts: HashMap::new() }),
        }
    }

    fn facts(&self) {}

    fn turn(&mut self, jobs: &mut VecDeque<Job>, context: Context<'_>) -> Option<u64> {
        jobs.retain(Self::is_awaited);
        let first = jobs.front()?;
        let bytes = first.shapes().map(|it| it.1.bytes()).sum::<usize>();
        let alike = (0..jobs.len()).filter(|&at| jobs[at].shapes().eq(first.shapes()));
        let mut alike =
            Vec::from_iter(alike.take((JOINED_BYTES / bytes.max(1)).clamp(1, MOST_JOINED)));
        // Each count has a plan of its own.
        alike.truncate(1 << alike.len().ilog2());
        let may_join = alike.len() > 1
            && self.can_join(first, alike.len())
            && alike.iter().all(|&at| jobs[at].reply.charge.add(2 * bytes).is_ok());
        let together = Vec::from_iter(alike.iter().map(|&at| &jobs[at]));
        if let Some(outputs) = may_join.then(|| self.run(&together).ok()).flatten() {
            for (at, outputs) in alike.into_iter().zip(outputs).rev() {
                jobs.remove(at)?.reply.send(Ok(outputs));
            }
            return None;
        }
        let outcome = self.run(&[first]).map_err(TaskError::from);
        let needed = outcome.as_ref().err().and_then(TaskError::needed_bytes);
        if needed.is_some_and(|needed| (context.share + 1..=context.most).contains(&needed)) {
            return needed;
        }
        jobs.pop_front()?.reply.send(outcome.map(|mut all| all.remove(0)).map_err(refusal));
        None
    }

    fn is_awaited(job: &Job) -> bool {
        job.reply.is_awaited()
    }

    fn refuse(job: Job, refusal: Refusal) {
        job.reply.send(Err(refusal));
    }
}
