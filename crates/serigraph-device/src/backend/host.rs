//! Walks a program whose buffers are all in host memory.

use std::sync::Arc;

use serigraph_graph::{Fault, GraphError, Op, SharedBytes, reference};

use super::spill_file::SpillFile;
use super::{BackendError, BufferId, Kernel, Place, Program, Step, StepClock};

/// A program and its weights, for a backend that computes in host memory.
#[derive(Debug)]
pub struct HostProgram {
    program: Arc<Program>,
    weights: Vec<SharedBytes>,
    loads: bool,
}

impl HostProgram {
    /// Pairs the arguments of [`Backend::load`](super::Backend::load).
    pub fn new(program: Arc<Program>, weights: Vec<SharedBytes>) -> Self {
        Self { program, weights, loads: true }
    }

    /// Makes [`run`](Self::run) hand the loads to its `kernel`, like any other step.
    #[must_use]
    pub fn without_loads(self) -> Self {
        Self { loads: false, ..self }
    }

    /// What the step at `position` reads in `slot`, if that is off chip. It may be in a file, so
    /// it should be [copied from](SharedBytes::read_at), and not touched.
    pub fn off_chip(&self, position: usize, slot: usize) -> Option<&SharedBytes> {
        let buffer = self.program.steps().get(position)?.reads.get(slot)?;
        match self.program.buffers().get(buffer.0)?.place {
            Place::Remote(weight) => self.weights.get(weight),
            _ => None,
        }
    }

    /// The program.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Runs the steps in order. `kernel` gets each step's position, the bytes that it reads, and
    /// the one buffer that it writes; loads and spills are done for it. An operand that it
    /// [writes over](Step::may_overwrite) is given as empty. A step whose buffers are missing, or
    /// overlap in any other way, is refused.
    pub fn run(
        &self,
        arena: &mut [u8],
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        kernel: impl FnMut(usize, &[&[u8]], &mut [u8]) -> Result<(), BackendError>,
    ) -> Result<(), BackendError> {
        self.run_timed(&StepClock::default(), arena, inputs, outputs, kernel)
    }

    /// As [`run`](Self::run), telling `clock` of each step.
    pub fn run_timed(
        &self,
        clock: &StepClock,
        arena: &mut [u8],
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        mut kernel: impl FnMut(usize, &[&[u8]], &mut [u8]) -> Result<(), BackendError>,
    ) -> Result<(), BackendError> {
        let mut file = SpillFile::default();
        for (position, step) in self.program.steps().iter().enumerate() {
            let start = clock.start();
            let ran = match step.kernel {
                Kernel::Store | Kernel::Reload => self.transfer(step, arena, outputs, &mut file),
                _ => self.with_buffers(step, arena, inputs, outputs, |reads, write| {
                    let load = self.loads && step.kernel == Kernel::Load;
                    match self.off_chip(position, 0).filter(|_| load) {
                        Some(weight) => weight.read_at(0, write).map_err(BackendError::Read),
                        None => kernel(position, reads, write),
                    }
                }),
            };
            ran.ok_or_else(|| BackendError::Mismatch(format!("step {position} lacks a buffer")))??;
            clock.stop(position, start);
        }
        Ok(())
    }

    /// Runs the [`Kernel::Primitive`] step at `position` on the reference evaluator.
    pub fn run_plainly(
        &self,
        position: usize,
        reads: &[&[u8]],
        write: &mut [u8],
    ) -> Result<(), BackendError> {
        let Some(Step { kernel: Kernel::Primitive(op, infos), origin, .. }) =
            self.program.steps().get(position)
        else {
            return Err(BackendError::Mismatch(format!("step {position} is not a primitive")));
        };
        let operands: Vec<_> = infos.iter().zip(reads.iter().copied()).collect();
        let blame = |fault: Fault| GraphError::Node { node: origin.name.to_string(), fault };
        let (&Op::Gather { axis }, Some(table), [(info, _), indices @ ..]) =
            (op, self.off_chip(position, 0).filter(|_| !write.is_empty()), &operands[..])
        else {
            let in_place = operands.first().is_some_and(|(info, bytes)| bytes.len() < info.bytes());
            let apply = if in_place { reference::apply_in_place } else { reference::apply };
            return Ok(apply(op, &operands, write).map_err(blame)?);
        };
        let mut outcome = Ok(());
        let read = |to, from| {
            if outcome.is_ok() {
                outcome = table.read_at(from, &mut write[to]);
            }
        };
        reference::gathered_runs(info, indices, axis, read).map_err(blame)?;
        outcome.map_err(BackendError::Read)
    }

    fn transfer(
        &self,
        step: &Step,
        arena: &mut [u8],
        outputs: &mut [&mut [u8]],
        file: &mut SpillFile,
    ) -> Option<Result<(), BackendError>> {
        let (from, to, stores) =
            (*step.reads.first()?, *step.writes.first()?, step.kernel == Kernel::Store);
        let (on_chip, spilled) = if stores { (from, to) } else { (to, from) };
        let bytes = match self.program.buffers().get(on_chip.0)?.place {
            Place::InOutput(position) => &mut **outputs.get_mut(position)?,
            _ => arena.get_mut(self.program.arena_range(on_chip)?)?,
        };
        let offset = self.program.spill_range(spilled).filter(|at| at.len() == bytes.len())?.start;
        Some(if stores { file.store(offset, bytes) } else { file.reload(offset, bytes) })
    }

    fn with_buffers<T>(
        &self,
        step: &Step,
        arena: &mut [u8],
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        apply: impl FnOnce(&[&[u8]], &mut [u8]) -> T,
    ) -> Option<T> {
        let &[target] = &step.writes[..] else { return None };
        // The written bytes are cut out of the arena or the outputs, and the rest can be read.
        let hole = self.program.arena_range(target).unwrap_or(0..0);
        let (before, rest) = arena.split_at_mut_checked(hole.start)?;
        let (mut write, after) = rest.split_at_mut_checked(hole.len())?;
        let overwritten =
            |id| step.may_overwrite.contains(&id) && self.program.coincide(id, target);
        let target = self.program.buffers().get(target.0)?;
        let written = target.place.output().filter(|&position| position < outputs.len());
        let (earlier, rest) = outputs.split_at_mut(written.unwrap_or(outputs.len()));
        let (own, later) = rest.split_at_mut(written.is_some().into());
        if let [own] = own {
            write = own;
        }
        let output = |position: usize| match position.checked_sub(earlier.len()) {
            None => Some(&*earlier[position]),
            Some(after) => later.get(after.checked_sub(1)?).map(|bytes| &**bytes),
        };
        let read = |&id: &BufferId| {
            let buffer = self.program.buffers().get(id.0)?;
            let bytes = match &buffer.place {
                _ if buffer.bytes == 0 || overwritten(id) => return Some(&[][..]),
                Place::Input(position) if step.sparse_reads.contains(&id) => {
                    return inputs.get(*position).copied();
                }
                Place::Input(position) => *inputs.get(*position)?,
                Place::Output(position) | Place::InOutput(position) => output(*position)?,
                Place::Weight(position) | Place::Remote(position) => {
                    &self.weights.get(*position)?[..]
                }
                Place::Constant(tensor) => tensor.bytes(),
                Place::Spilled => return None,
                Place::Arena => match self.program.arena_range(id)? {
                    range if range.start < hole.end => before.get(range)?,
                    range => after.get(range.start - hole.end..range.end - hole.end)?,
                },
            };
            (bytes.len() == buffer.bytes).then_some(bytes)
        };
        let reads = step.reads.iter().map(read).collect::<Option<Vec<_>>>()?;
        (write.len() == target.bytes).then(|| apply(&reads, write))
    }
}
