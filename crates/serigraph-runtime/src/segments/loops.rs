//! Runs a body again and again, and gathers what its trips give.

use std::rc::Rc;

use serigraph_core::{Tensor, TensorInfo};
use serigraph_onnx::internal::{Loop, LoopOperand, Pending};

use super::memory::{Charge, LiveTensor, RunMemory};
use super::sequences::List;
use super::{Datum, Interpreter, fault};
use crate::Error;
use crate::plans::tensor_bytes;

/// The trips that a plan assumes of a loop in which each may differ, if nothing tells their number.
const ASSUMED_TRIPS: usize = 64;

/// A trip count over this stands for "until the condition fails".
const MOST_LIKELY_TRIPS: usize = 1 << 24;

/// Where the number of trips is not known, their parts are kept in blocks of up to this size.
const BLOCK_BYTES: usize = 256 << 10;

/// The parts that the trips give of one output, to be stacked.
#[derive(Default)]
struct Stack {
    part: Option<TensorInfo>,
    count: usize,
    blocks: Vec<(Tensor, Charge)>,
    /// How many more parts the last of those has room for.
    room: usize,
}

fn stacked(count: usize, part: &TensorInfo) -> Result<TensorInfo, Error> {
    Ok(TensorInfo::new(part.dtype(), [&[count], part.shape()].concat())?)
}

/// A size that is `declared` wins over one that was only `assumed`.
fn as_declared(assumed: &TensorInfo, declared: Option<&TensorInfo>) -> Result<TensorInfo, Error> {
    let Some(declared) = declared.filter(|it| it.rank() == assumed.rank()) else {
        return Ok(assumed.clone());
    };
    let sizes = assumed.shape().iter().zip(declared.shape());
    let shape = Vec::from_iter(sizes.map(|(&own, &fixed)| if fixed == 0 { own } else { fixed }));
    Ok(TensorInfo::new(assumed.dtype(), shape)?)
}

impl Stack {
    /// `trips` is how many there will be, if that is known. A plan keeps no values.
    fn push(
        &mut self,
        call: &Pending,
        part: &LiveTensor<'_>,
        trips: Option<usize>,
        memory: Option<&mut RunMemory<'_>>,
    ) -> Result<(), Error> {
        let (info, size) =
            (self.part.get_or_insert_with(|| part.info().clone()), part.info().bytes());
        if info != part.info() {
            return Err(fault(
                call,
                format!(
                    "one trip gives {info} and another {}, which cannot be stacked",
                    part.info()
                ),
            ));
        }
        self.count += 1;
        let Some(memory) = memory.filter(|_| size > 0) else { return Ok(()) };
        if self.room == 0 {
            self.room = trips.unwrap_or(self.count.min(BLOCK_BYTES.div_ceil(size)));
            let block = stacked(self.room, info)?;
            let charge = memory.take(&call.node, tensor_bytes(&block))?;
            self.blocks.push((Tensor::zeros(block)?, charge));
        }
        let last = self.blocks.len() - 1;
        let bytes = self.blocks[last].0.bytes_mut();
        let start = bytes.len() - self.room * size;
        self.room -= 1;
        part.read_at(&call.node, 0, &mut bytes[start..][..size])
    }

    fn finish<'a>(
        mut self,
        call: &Pending,
        has_values: bool,
        memory: &mut RunMemory<'_>,
    ) -> Result<Rc<LiveTensor<'a>>, Error> {
        if self.blocks.len() == 1
            && self.room == 0
            && let Some((whole, charge)) = self.blocks.pop()
        {
            return Ok(charge.of(whole));
        }
        let info = stacked(self.count, &self.part.expect("the body has run, or been rehearsed"))?;
        memory.make(&call.node, info, has_values, |mut bytes| {
            for (block, _) in self.blocks {
                let len = block.bytes().len().min(bytes.len());
                bytes
                    .split_off_mut(..len)
                    .unwrap_or_default()
                    .copy_from_slice(&block.bytes()[..len]);
            }
            Ok(())
        })
    }
}

/// Whether a trip that starts from `a` has the shapes of one that starts from `b`.
fn are_alike(a: &Datum<'_>, b: &Datum<'_>) -> bool {
    match (a, b) {
        (Datum::Tensor(a), Datum::Tensor(b)) => a.info() == b.info(),
        (Datum::Sequence(_), _) => false,
        (a, b) => a.kind() == b.kind(),
    }
}

impl<'a> Interpreter<'_, 'a, '_> {
    /// The most trips, unless only its condition can end it.
    fn most_trips(
        &mut self,
        call: &Pending,
        each: &Loop,
        operands: &[Datum<'a>],
    ) -> Result<Option<usize>, Error> {
        let mut most = None;
        for (role, operand) in each.roles.iter().zip(operands) {
            let own = match (role, operand) {
                (LoopOperand::Number, Datum::Tensor(_)) => match operand.scalar(call)? {
                    Some(count) => count.to_i128().clamp(0, i64::MAX.into()) as usize,
                    None => self.engine.assume(&call.node, 1)?,
                },
                (LoopOperand::Scanned, Datum::Sequence(list)) => list.len,
                (LoopOperand::Scanned, _) => operand.tensor(call)?.info().shape()[0],
                _ => continue,
            };
            if most.replace(own).is_some_and(|other| other != own) {
                return Err(fault(call, "its sequences differ in length"));
            }
        }
        Ok(most)
    }

    /// What the body is given on a `trip`. Unless it `is_real`, a scanned tensor may be too short.
    fn slots(
        &mut self,
        call: &Pending,
        each: &Loop,
        operands: &mut [Datum<'a>],
        trip: usize,
        is_real: bool,
    ) -> Result<Vec<Datum<'a>>, Error> {
        let roles = each.roles.iter().chain(std::iter::repeat(&LoopOperand::Whole));
        let slot = |(role, operand): (&LoopOperand, &mut Datum<'a>)| {
            Ok(match (role, &*operand) {
                (LoopOperand::Number, _) => Datum::count(trip)?,
                (LoopOperand::Carried, _) if is_real => std::mem::take(operand),
                (LoopOperand::Scanned, Datum::Sequence(list)) => Datum::Tensor(list.at(trip)),
                (LoopOperand::Scanned, Datum::Tensor(whole)) => {
                    let info =
                        TensorInfo::of_shape(whole.info().dtype(), &whole.info().shape()[1..])?;
                    let fill =
                        |bytes: &mut [u8]| whole.read_at(&call.node, trip * bytes.len(), bytes);
                    Datum::Tensor(self.memory.make(
                        &call.node,
                        info,
                        is_real && self.is_run(),
                        fill,
                    )?)
                }
                _ => operand.clone(),
            })
        };
        roles.zip(operands).map(slot).collect()
    }

    pub(super) fn repeat(
        &mut self,
        call: &Pending,
        each: &Loop,
        mut operands: Vec<Datum<'a>>,
    ) -> Result<Vec<Datum<'a>>, Error> {
        let carried = Vec::from_iter(
            (0..each.roles.len()).filter(|&at| each.roles[at] == LoopOperand::Carried),
        );
        let (mut most, outputs) =
            (self.most_trips(call, each, &operands)?, call.results - carried.len());
        let (mut stacks, mut lists) =
            (Vec::from_iter((0..outputs).map(|_| Stack::default())), Vec::new());
        lists.resize_with(outputs, List::default);
        let (mut trip, mut is_assumed) = (0, false);
        while most.is_none_or(|most| trip < most) {
            match carried
                .first()
                .filter(|_| each.has_condition && !is_assumed)
                .map(|&at| operands[at].scalar(call))
                .transpose()?
            {
                Some(Some(goes_on)) if !goes_on.is_true() => break,
                Some(None) => {
                    let usual = most.filter(|&most| most <= MOST_LIKELY_TRIPS).unwrap_or(1);
                    (most, is_assumed) = (
                        Some(
                            self.engine.assume(&call.node, usual)?.min(most.unwrap_or(usize::MAX)),
                        ),
                        true,
                    );
                    continue;
                }
                _ => {}
            }
            let (read, before) =
                (self.engine.surveyed(), (!self.is_run()).then(|| operands.clone()));
            let slots = self.slots(call, each, &mut operands, trip, true)?;
            let mut results = self.body(call, slots)?.into_iter();
            carried.iter().zip(&mut results).for_each(|(&at, next)| operands[at] = next);
            for ((stack, list), result) in stacks.iter_mut().zip(&mut lists).zip(results) {
                let (part, is_run) = (result.tensor(call)?, self.is_run());
                match each.gives_sequences {
                    true => list.insert(trip, part.clone()),
                    false => stack.push(
                        call,
                        part,
                        most.filter(|_| !each.has_condition),
                        is_run.then_some(&mut self.memory),
                    )?,
                }
            }
            trip += 1;
            let Some(before) = before else { continue };
            let is_settled = is_assumed
                || !each.has_condition
                || operands[carried[0]].scalar(call)?.is_some_and(|it| it.is_true());
            let repeats = is_settled
                && !each.gives_sequences
                && read == self.engine.surveyed()
                && carried.iter().all(|&at| are_alike(&before[at], &operands[at]));
            let known =
                most.filter(|&most| is_settled && (is_assumed || most <= MOST_LIKELY_TRIPS));
            if repeats && most != Some(trip) {
                let trips = known.map_or_else(|| self.engine.assume(&call.node, trip), Ok)?;
                stacks.iter_mut().for_each(|stack| stack.count = trips);
                break;
            }
            let goes_on = known.is_some() && read.is_some_and(|plan| plan.is_thorough);
            if trip == ASSUMED_TRIPS && most != Some(trip) && !goes_on {
                let trips = self.engine.assume(&call.node, trip)?;
                (most, is_assumed) = (Some(trips.min(most.unwrap_or(trips))), true);
            }
        }
        if trip == 0 && outputs > 0 && !each.gives_sequences {
            let slots = self.slots(call, each, &mut operands, 0, false)?;
            let parts = super::survey::rehearse(self, call, &slots)?.split_off(carried.len());
            for (at, (stack, part)) in stacks.iter_mut().zip(parts).enumerate() {
                let declared = call.declared.get(carried.len() + at).and_then(Option::as_ref);
                stack.part = Some(as_declared(part.tensor(call)?.info(), declared)?);
            }
        }
        let mut results =
            Vec::from_iter(carried.iter().map(|&at| std::mem::take(&mut operands[at])));
        for (stack, list) in stacks.into_iter().zip(lists) {
            results.push(match each.gives_sequences {
                true => Datum::Sequence(list),
                false => Datum::Tensor(stack.finish(call, self.is_run(), &mut self.memory)?),
            });
        }
        Ok(results)
    }
}
