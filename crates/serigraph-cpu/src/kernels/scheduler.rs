//! Shares a step's tasks, scratch and result among the threads of one run.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use serigraph_device::Team;
use serigraph_device::threads::lock;

use super::{Simd, Unstable};

/// Work, in elements touched, that is worth handing to another thread: a few microseconds.
const TASK_WORK: usize = 1 << 13;

/// More tasks than threads let a fast core take over from a slow one.
const TASKS_PER_THREAD: usize = 8;

/// The parts of each thread's last task, where a kernel can cut it.
const LAST_PARTS: usize = 4;

/// What belongs to one thread, on cache lines of its own.
#[repr(align(128))]
struct ThreadState<'a> {
    next_task: AtomicUsize,
    scratch: Mutex<&'a mut [f32]>,
}

pub(crate) struct Scheduler<'a> {
    pub(super) simd: Simd,
    pub(crate) unstable: Unstable,
    team: &'a mut dyn Team,
    states: Vec<ThreadState<'a>>,
}

impl<'a> Scheduler<'a> {
    pub(crate) fn new(
        team: &'a mut dyn Team,
        simd: Simd,
        threads: usize,
        scratch: &'a mut [u8],
        polls: bool,
    ) -> Self {
        let scratch: &mut [f32] = bytemuck::cast_slice_mut(scratch);
        let mut parts = scratch.chunks_mut((scratch.len() / threads).max(1));
        let state = |_| ThreadState {
            next_task: AtomicUsize::new(0),
            scratch: Mutex::new(parts.next().unwrap_or_default()),
        };
        team.set_polling(polls);
        Self {
            simd,
            unstable: Unstable::default(),
            team,
            states: (0..threads).map(state).collect(),
        }
    }

    /// As [`Team::expect`].
    pub(crate) fn expect(&mut self, addresses: Range<usize>) {
        self.team.expect(addresses);
    }

    pub(super) fn threads(&self) -> usize {
        self.states.len()
    }

    /// How many tasks `work` is best cut into.
    pub(super) fn tasks_for(&self, work: usize) -> usize {
        let most = if self.threads() == 1 { 1 } else { self.threads() * TASKS_PER_THREAD };
        (work / TASK_WORK).clamp(1, most)
    }

    /// Calls `run` once for each task, with the scratch of the thread that it is on.
    ///
    /// Each thread starts on its own consecutive share, so that step after step it meets the rows
    /// that are already in its cache, and then helps with the others'.
    pub(super) fn run(&mut self, tasks: usize, run: impl Fn(usize, &mut [f32]) + Sync) {
        let states = &self.states[..self.states.len().min(tasks)];
        let threads = states.len();
        for (number, state) in states.iter().enumerate() {
            state.next_task.store(share(tasks, threads, number).start, Relaxed);
        }
        let work = |number: usize| {
            let mut scratch = states[number].scratch.lock().expect("no task has panicked");
            for owner in (number..threads).chain(0..number) {
                let end = share(tasks, threads, owner).end;
                let claim = || Some(states[owner].next_task.fetch_add(1, Relaxed));
                std::iter::from_fn(claim)
                    .take_while(|&task| task < end)
                    .for_each(|task| run(task, &mut scratch));
            }
        };
        match threads {
            0 => {}
            1 => work(0),
            _ => self.team.run(threads, &work),
        }
    }

    /// As [`run`](Self::run), for tasks that can fail. It gives the failure of the first that does.
    pub(super) fn try_run<E: Send>(
        &mut self,
        tasks: usize,
        run: impl Fn(usize, &mut [f32]) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        let first = Mutex::new(None::<(usize, E)>);
        self.run(tasks, |task, scratch| {
            if let Err(failure) = run(task, scratch) {
                let mut first = lock(&first);
                if first.as_ref().is_none_or(|(earlier, _)| task < *earlier) {
                    *first = Some((task, failure));
                }
            }
        });
        lock(&first).take().map_or(Ok(()), |(_, failure)| Err(failure))
    }

    /// As [`run`](Self::run), but each thread's last task comes in parts, so that the threads end
    /// together. `run` is also given which part to do.
    pub(super) fn run_tapered(
        &mut self,
        tasks: usize,
        run: impl Fn(usize, Subtask, &mut [f32]) + Sync,
    ) {
        let threads = self.threads();
        if threads == 1 || tasks < threads {
            return self.run(tasks, |task, scratch| run(task, Subtask::WHOLE, scratch));
        }
        let all = tasks + threads * (LAST_PARTS - 1);
        self.run(all, |number, scratch| {
            let owner = (0..threads).take_while(|&n| share(all, threads, n).end <= number).count();
            let (task, last) =
                (number - owner * (LAST_PARTS - 1), share(tasks, threads, owner).end - 1);
            match task.checked_sub(last) {
                Some(index) => run(last, Subtask { index, count: LAST_PARTS }, scratch),
                None => run(task, Subtask::WHOLE, scratch),
            }
        });
    }

    /// Calls `run` on consecutive ranges of the `items` that make up `result`, each with its own
    /// part of it. `work` is the cost of them all.
    pub(super) fn run_chunks<T: Send>(
        &mut self,
        result: &mut [T],
        items: usize,
        work: usize,
        run: impl Fn(Range<usize>, &mut [T], &mut [f32]) + Sync,
    ) {
        let (tasks, item_len) = (self.tasks_for(work).min(items), result.len() / items);
        let result = Shared::new(result);
        self.run(tasks, |task, scratch| {
            let range = share(items, tasks, task);
            // SAFETY: the shares do not overlap, and each task runs once.
            let part = unsafe { result.slice(range.start * item_len, range.len() * item_len) };
            run(range, part, scratch);
        });
    }
}

impl Drop for Scheduler<'_> {
    fn drop(&mut self) {
        self.team.set_polling(false);
    }
}

/// Part `part` of `0..total`, cut into `parts` nearly equal ranges.
#[inline]
pub(super) fn share(total: usize, parts: usize, part: usize) -> Range<usize> {
    let start = |part: usize| total / parts * part + part.min(total % parts);
    start(part)..start(part + 1)
}

/// Cuts a thread's scratch into parts.
pub(super) fn carve<const N: usize>(mut scratch: &mut [f32], lens: [usize; N]) -> [&mut [f32]; N] {
    lens.map(|len| scratch.split_off_mut(..len).expect("the step declared its scratch"))
}

/// Part number `index` of a task that is cut into `count`.
#[derive(Clone, Copy)]
pub(super) struct Subtask {
    pub(super) index: usize,
    pub(super) count: usize,
}

impl Subtask {
    const WHOLE: Self = Self { index: 0, count: 1 };

    /// Its share of `whole`, cut into nearly equal ranges.
    #[inline]
    pub(super) fn of(self, whole: Range<usize>) -> Range<usize> {
        let own = share(whole.len(), self.count, self.index);
        whole.start + own.start..whole.start + own.end
    }
}

/// A result that several threads fill, each its own elements.
#[derive(Clone, Copy)]
pub(super) struct Shared<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: elements are reached only through `slice` and `pointer`, whose callers keep to disjoint ones.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub(super) fn new(elements: &'a mut [T]) -> Self {
        Self { start: elements.as_mut_ptr(), len: elements.len(), borrow: PhantomData }
    }

    /// # Safety
    ///
    /// No other slice that includes these elements may be alive.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "the caller vouches that the slice is unique")]
    pub(super) unsafe fn slice(&self, start: usize, len: usize) -> &mut [T] {
        // SAFETY: the range lies in the borrowed slice, and the caller holds it alone.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(start, len), len) }
    }

    /// The start of a range that lies in the result.
    #[inline(always)]
    pub(super) fn pointer(&self, start: usize, len: usize) -> *mut T {
        assert!(start <= self.len && len <= self.len - start);
        self.start.wrapping_add(start)
    }
}

#[cfg(test)]
mod tests {
    use serigraph_core::Capabilities;

    use super::*;

    #[test]
    fn tapered_tasks_cover_everything_once() {
        let (mut team, simd) = (crate::PoolTeam::default(), Simd::widest(Capabilities::empty()));
        for (threads, tasks) in [(1, 3), (3, 2), (3, 3), (3, 17), (2, 0)] {
            let done = Mutex::new(Vec::new());
            let scratch = bytemuck::cast_slice_mut::<f32, _>(&mut []);
            Scheduler::new(&mut team, simd, threads, scratch, false).run_tapered(
                tasks,
                |task, part, _| {
                    done.lock().unwrap().extend(part.of(task * 5..task * 5 + 5));
                },
            );
            let mut done = done.into_inner().unwrap();
            done.sort_unstable();
            assert_eq!(done, Vec::from_iter(0..tasks * 5));
        }
    }
}
