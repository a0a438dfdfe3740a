//! Takes threads through this replica's share of all the variables, a block at a time.

use std::sync::Mutex;

use serigraph_core::DType;
use serigraph_device::threads::lock;
use serigraph_device::{AlignedBytes, LoadedProgram, Team, Worker};
use serigraph_runtime::Error;
use serigraph_train::BLOCK;

use super::agenda::{Piece, total_len};
use super::store::Window;
use super::{State, first_own, first_own_sum};

/// For less, a thread takes longer to wake than it saves.
const ELEMENTS_PER_THREAD: usize = 8 * BLOCK;

/// The blocks that a program reads and writes.
const OPERANDS: usize = 4;
const RESULTS: usize = 3;

/// Positions in [`Segment::tensors`]. The optimizer's states follow.
pub(super) const WEIGHT: usize = 0;
pub(super) const GRADIENT: usize = 1;

/// Sums of squares, which a sweep adds up for each variable.
pub(super) type Sums = [f64; 2];

/// The length of the program for a run. Padding keeps the programs few.
pub(super) fn padded_len(run: &[Piece]) -> usize {
    total_len(run).next_power_of_two().max(16)
}

/// A piece, with all that belongs to it.
pub(super) struct Segment<'a> {
    pub(super) variable: usize,
    /// Where it starts in the whole variable.
    pub(super) first: usize,
    /// Its bytes in a block.
    pub(super) place: std::ops::Range<usize>,
    pub(super) tensors: Vec<Window<'a>>,
    pub(super) sums: &'a mut Sums,
}

/// The threads that share an update.
pub(crate) struct Helpers<'a> {
    pub(crate) team: &'a mut dyn Team,
    pub(crate) threads: usize,
}

/// What one thread keeps between updates.
#[derive(Default)]
pub(super) struct Blocks {
    worker: Worker,
    blocks: AlignedBytes,
}

/// One run, and the blocks in which it is worked on.
pub(super) struct Run<'a, 'b> {
    pub(super) parts: Vec<Segment<'a>>,
    pub(super) len: usize,
    work: DType,
    worker: &'b mut Worker,
    pub(super) operands: [&'b mut [u8]; OPERANDS],
    pub(super) results: [&'b mut [u8]; RESULTS],
}

/// The block of one of the tensors of a run of `len` elements, where it lies if it is whole there.
fn in_place<'a>(
    parts: &'a [Segment<'_>],
    tensor: usize,
    work: DType,
    len: usize,
) -> Option<&'a [u8]> {
    parts.first()?.tensors[tensor].in_place(work, len)
}

impl Run<'_, '_> {
    /// Runs `program` on the parts' first `tensors` and on `last`, for its first `results`.
    pub(super) fn compute(
        &mut self,
        program: &dyn LoadedProgram,
        tensors: usize,
        last: &[u8],
        results: usize,
    ) -> Result<(), Error> {
        let end = self.parts.last().map_or(0, |part| part.place.end);
        let operands = self.operands[..tensors].iter_mut().enumerate().map(|(tensor, block)| {
            if let Some(bytes) = in_place(&self.parts, tensor, self.work, self.len) {
                return Ok(bytes);
            }
            for part in &self.parts {
                part.tensors[tensor].read(self.work, &mut block[part.place.clone()])?;
            }
            block[end..].fill(0);
            Ok(&**block)
        });
        let operands = operands.chain([Ok(last)]).collect::<Result<Vec<_>, Error>>()?;
        Ok(program.run(self.worker, &operands, &mut self.results[..results])?)
    }

    /// The block of a tensor that was [computed](Self::compute) from.
    pub(super) fn operand(&self, tensor: usize) -> &[u8] {
        in_place(&self.parts, tensor, self.work, self.len).unwrap_or(self.operands[tensor])
    }
}

impl State {
    /// Calls `visit` for each run. The sums that it gives do not depend on the threads.
    pub(super) fn sweep(
        &mut self,
        helpers: &mut Helpers<'_>,
        visit: impl Fn(Run<'_, '_>) -> Result<(), Error> + Sync,
    ) -> Result<Vec<Sums>, Error> {
        let Self { variables, weights, accumulators, states, agenda, blocks, link, work, .. } =
            self;
        let (replica, work) = (link.replica(), *work);
        let mut rests = Vec::from_iter(variables.iter().zip(weights).zip(accumulators).map(
            |((variable, weight), sum)| {
                let gradient = super::own(sum).store.window(first_own_sum(variable, replica));
                vec![weight.window(first_own(variable, replica)), gradient]
            },
        ));
        for stores in states {
            rests.iter_mut().zip(stores).for_each(|(rest, store)| rest.push(store.window(0)));
        }
        let pieces = || agenda.runs.iter().flatten();
        let mut sums = vec![Sums::default(); pieces().count()];
        let mut unused = sums.iter_mut();
        let queue = Mutex::new(agenda.runs.iter().map(|run| {
            let mut end = 0;
            let parts =
                run.iter().zip(&mut unused).map(|(&Piece { variable, start, len }, sums)| {
                    let place = end..end + len * work.size();
                    end = place.end;
                    let tensors = rests[variable].iter_mut().map(|rest| rest.take(len)).collect();
                    let first = first_own(&variables[variable], replica) + start;
                    Segment { variable, first, place, tensors, sums }
                });
            (Vec::from_iter(parts), padded_len(run))
        }));

        let elements: usize = pieces().map(|piece| piece.len).sum();
        let threads = helpers.threads.min(elements / ELEMENTS_PER_THREAD).max(1);
        blocks.resize_with(threads, Mutex::default);
        helpers.team.try_run(threads, |thread| {
            let Blocks { worker, blocks } = &mut *lock(&blocks[thread]);
            for (parts, len) in std::iter::from_fn(|| lock(&queue).next()) {
                let bytes = len * work.size();
                let mut blocks = blocks.get((OPERANDS + RESULTS) * bytes)?.chunks_mut(bytes);
                let mut next = |_| blocks.next().unwrap_or_default();
                let (operands, results) =
                    (std::array::from_fn(&mut next), std::array::from_fn(next));
                visit(Run { parts, len, work, worker, operands, results })?;
            }
            Ok::<_, Error>(())
        })?;

        let mut totals = vec![Sums::default(); variables.len()];
        for (piece, [first, second]) in pieces().zip(sums) {
            let total = &mut totals[piece.variable];
            *total = [total[0] + first, total[1] + second];
        }
        Ok(totals)
    }
}
