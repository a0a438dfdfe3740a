//! Takes a model through its segments, and does between them what no graph can: it selects,
//! branches and loops.
//!
//! A run and a plan follow the same path. In a plan the segments' results have no values, so each
//! size that would be read from one is assumed.

mod execute;
mod loops;
mod memory;
mod sequences;
mod survey;

use std::rc::Rc;
use std::sync::Arc;

use serigraph_core::{DType, Scalar, Tensor, TensorInfo, TensorView};
use serigraph_graph::reference::{GOLDEN, mix};
use serigraph_onnx::internal::{
    Allocator, Call, Cursor, HostError, HostOp, Pending, Pick, Position, Rest, SlotKind,
};
use serigraph_onnx::{Given, OnnxError};

pub use self::execute::{Started, start};
use self::memory::{LiveTensor, RunMemory};
use self::sequences::List;
pub use self::survey::{Assuming, Outline, Survey, survey};
use crate::cancel::Cancel;
use crate::input::{Inputs, ReadInput};
use crate::plans::{Binding, SegmentQuery, Variant};
use crate::{Error, Input};

/// What a run holds in a slot.
#[derive(Clone, Default)]
enum Datum<'a> {
    Tensor(Rc<LiveTensor<'a>>),
    Sequence(List<'a>),
    #[default]
    Absent,
}

impl<'a> Datum<'a> {
    /// A tensor that is the caller's, or too small to count.
    fn free(input: impl Into<Input<'a>>) -> Self {
        Self::Tensor(LiveTensor::free(input.into()))
    }

    fn count(count: usize) -> Result<Self, Error> {
        Ok(Self::free(Tensor::new([], vec![count as i64])?))
    }

    fn kind(&self) -> SlotKind {
        match self {
            Self::Tensor(_) => SlotKind::Tensor,
            Self::Sequence(_) => SlotKind::Sequence,
            Self::Absent => SlotKind::Absent,
        }
    }

    fn given(&self) -> Given<'_> {
        match self {
            Self::Tensor(held) => held.input.given(),
            _ => Given::Shape(TensorInfo::scalar(DType::Bool)),
        }
    }

    fn tensor(&self, call: &Pending) -> Result<&Rc<LiveTensor<'a>>, Error> {
        match self {
            Self::Tensor(held) => Ok(held),
            _ => Err(fault(call, "it has a sequence or nothing where it needs a tensor")),
        }
    }

    /// Its one element, unless it has no values.
    fn scalar(&self, call: &Pending) -> Result<Option<Scalar>, Error> {
        let held = self.tensor(call)?;
        if held.info().elements() != 1 {
            return Err(fault(
                call,
                format!("it has {} where it needs exactly one element", held.info()),
            ));
        }
        Ok(held.view().map(|view| Scalar::read(view.info().dtype(), view.bytes(), 0)))
    }
}

fn fault(call: &Pending, reason: impl Into<String>) -> Error {
    OnnxError::Node {
        node: call.node.to_string(),
        operator: call.operator.clone(),
        reason: reason.into(),
    }
    .into()
}

/// The operators that may be segments or be unrolled.
const LOOPS: [&str; 7] = ["Loop", "Scan", "SequenceMap", "LinearAttention", "RNN", "GRU", "LSTM"];

/// What crosses a cut is held for all the rows. So where that does not fit, the loops may be
/// `unrolled`, which lets a few rows at a time go through the whole model.
fn or_unrolled<T>(
    in_segments: Result<T, Error>,
    binding: Binding<'_>,
    unrolled: impl FnOnce() -> Result<T, Error>,
) -> Result<T, Error> {
    let has_loops = || LOOPS.iter().any(|operator| binding.model.has_operator(operator));
    in_segments.or_else(|error| {
        if !error.is_over_budget() || !binding.config.allows_segments() || !has_loops() {
            return Err(error);
        }
        unrolled().map_err(|other| if let Error::Cancelled = other { other } else { error })
    })
}

/// What a segment gave, and what follows it.
struct SegmentResults<'a> {
    outputs: Vec<Datum<'a>>,
    rest: Option<Arc<Rest>>,
}

/// Runs segments, or plans them.
trait Engine<'a> {
    fn segment(
        &mut self,
        wanted: &SegmentQuery<'_>,
        slots: &[Datum<'a>],
        memory: &mut RunMemory<'_>,
    ) -> Result<SegmentResults<'a>, Error>;

    /// What to take for a size that `node` would find in data. `usual` will do.
    fn assume(&mut self, node: &str, usual: usize) -> Result<usize, Error>;

    /// How far a plan has got. A run has none.
    fn surveyed(&self) -> Option<Surveyed>;
}

#[derive(Clone, Copy, PartialEq)]
struct Surveyed {
    /// How often a value has been read. A trip that reads none is like the next.
    values_read: usize,
    /// Whether it follows every trip of a loop in which they differ.
    is_thorough: bool,
}

struct Interpreter<'i, 'a, 'e> {
    engine: &'i mut dyn Engine<'a>,
    memory: RunMemory<'e>,
    cancel: &'i Cancel,
    /// How many bodies have been entered, which gives each its own random draws.
    bodies: u64,
    /// The last node that found a size in the data.
    decider: Option<Arc<str>>,
}

impl<'i, 'a, 'e> Interpreter<'i, 'a, 'e> {
    /// Takes `inputs` through the whole model.
    fn follow(
        engine: &'i mut dyn Engine<'a>,
        inputs: &'a Inputs<'_>,
        is_unrolled: bool,
        memory: RunMemory<'e>,
        cancel: &'i Cancel,
    ) -> Result<Vec<Datum<'a>>, Error> {
        let mut own = Self { engine, memory, cancel, bodies: 0, decider: None };
        let slots = inputs.values.iter().map(|input| Datum::free(input.borrowed())).collect();
        let outcome = own.block(Variant::first(inputs, is_unrolled), slots);
        outcome.map_err(|error| error.decided_by(own.decider.as_deref()))
    }

    /// Goes on to the end of the model, or of a body.
    fn block(
        &mut self,
        mut variant: Variant,
        mut slots: Vec<Datum<'a>>,
    ) -> Result<Vec<Datum<'a>>, Error> {
        loop {
            self.cancel.check()?;
            let wanted = SegmentQuery {
                variant: &variant,
                slots: &Vec::from_iter(slots.iter().map(Datum::given)),
                live: self.memory.live(),
            };
            let SegmentResults { outputs, rest } =
                self.engine.segment(&wanted, &slots, &mut self.memory)?;
            let Some(rest) = rest else { return Ok(outputs) };
            let picks =
                |picks: &[Pick]| Vec::from_iter(picks.iter().map(|it| pick(it, &slots, &outputs)));
            let (operands, kept) = (
                Vec::from_iter(rest.calls.iter().map(|call| picks(&call.operands))),
                picks(&rest.kept),
            );
            drop(outputs);
            slots.clear();
            for (call, operands) in rest.calls.iter().zip(operands) {
                slots.extend(self.call(call, operands)?);
            }
            slots.extend(kept);
            for (slot, node) in &rest.unknowns {
                slots[*slot] = self.read(&slots[*slot], node)?;
            }
            let Some(next) = &rest.next else { return Ok(slots) };
            variant = at(next, &slots);
        }
    }

    /// The same tensor in memory, unless it has no values.
    fn load(&mut self, held: &Rc<LiveTensor<'a>>, node: &str) -> Result<Rc<LiveTensor<'a>>, Error> {
        if held.view().is_some() {
            return Ok(held.clone());
        }
        self.memory
            .make(node, held.info().clone(), self.is_run(), |bytes| held.read_at(node, 0, bytes))
    }

    fn is_run(&self) -> bool {
        self.engine.surveyed().is_none()
    }

    /// `datum` with the values that `node` needs, or else with those that are assumed.
    fn read(&mut self, datum: &Datum<'a>, node: &Arc<str>) -> Result<Datum<'a>, Error> {
        self.decider = Some(node.clone());
        let Datum::Tensor(held) = datum else { return Ok(datum.clone()) };
        if self.is_run() || held.view().is_some() {
            return self.load(held, node).map(Datum::Tensor);
        }
        let assumed = Scalar::Int(self.engine.assume(node, 1)? as i128);
        let charge = self.memory.take(node, held.charged())?;
        Ok(Datum::Tensor(charge.of(Tensor::from_fn(held.info().clone(), |_| assumed)?)))
    }

    fn call(&mut self, call: &Pending, operands: Vec<Datum<'a>>) -> Result<Vec<Datum<'a>>, Error> {
        match &call.call {
            Call::Measure => {
                operands.iter().map(|operand| self.read(operand, &call.node)).collect()
            }
            Call::Host { op, bound } => self.on_host(call, op, *bound, &operands),
            Call::Sequence(op) => self.on_sequence(call, *op, operands).map(|result| vec![result]),
            Call::Once => self.body(call, operands),
            Call::Loop(each) => self.repeat(call, each, operands),
        }
    }

    fn body(&mut self, call: &Pending, mut slots: Vec<Datum<'a>>) -> Result<Vec<Datum<'a>>, Error> {
        self.bodies += 1;
        for &slot in &call.offsets {
            let Some(offset) = slots[slot].scalar(call)? else { continue };
            let mixed =
                mix(offset.to_f64().to_bits().wrapping_add(self.bodies.wrapping_mul(GOLDEN)));
            slots[slot] =
                Datum::free(Tensor::new([], vec![(mixed >> (64 - f64::MANTISSA_DIGITS)) as f64])?);
        }
        self.block(at(call.body.as_ref().expect("a call that runs a body has one"), &slots), slots)
    }

    fn on_host(
        &mut self,
        call: &Pending,
        op: &HostOp,
        bound: Option<usize>,
        operands: &[Datum<'a>],
    ) -> Result<Vec<Datum<'a>>, Error> {
        let node = &call.node;
        self.decider = bound.map(|_| node.clone()).or(self.decider.take());
        let operands = operands
            .iter()
            .map(|operand| self.load(operand.tensor(call)?, node))
            .collect::<Result<Vec<_>, _>>()?;
        let Some(views) =
            operands.iter().map(|held| held.view()).collect::<Option<Vec<TensorView<'_>>>>()
        else {
            let count = bound
                .map(|bound| Ok::<_, Error>(self.engine.assume(node, bound)?.min(bound)))
                .transpose()?;
            let given = &Vec::from_iter(operands.iter().map(|held| held.info()));
            let infos = op.results(given, count.unwrap_or(0))?;
            let _scratch = self.memory.take(node, op.scratch_bytes(given, count.unwrap_or(0)))?;
            return infos
                .into_iter()
                .map(|info| self.memory.blank(node, info).map(Datum::Tensor))
                .collect();
        };
        let (mut charges, mut failure) = (Vec::new(), None);
        let go_on = &mut |bytes: usize| {
            let taken = self.cancel.check().and_then(|()| {
                (bytes > 0).then(|| self.memory.take(node, bytes as u64)).transpose()
            });
            taken
                .map(|charge| charges.extend(charge))
                .map_err(|error| failure = Some(error))
                .is_ok()
        };
        let results = op.run(&views, &mut Allocator(go_on)).map_err(|error| match error {
            HostError::Invalid(reason) => fault(call, reason),
            HostError::Stopped => failure.unwrap_or(Error::Cancelled),
        })?;
        drop(charges);
        results
            .into_iter()
            .map(|tensor| self.memory.keep(node, tensor).map(Datum::Tensor))
            .collect()
    }
}

fn at(cursor: &Arc<Cursor>, slots: &[Datum<'_>]) -> Variant {
    let position =
        Position { cursor: Some(cursor.clone()), kinds: slots.iter().map(Datum::kind).collect() };
    Variant { position, ..Variant::default() }
}

fn pick<'a>(which: &Pick, slots: &[Datum<'a>], outputs: &[Datum<'a>]) -> Datum<'a> {
    match which {
        &Pick::Slot(slot) => slots[slot].clone(),
        &Pick::Output(position) => outputs[position].clone(),
        Pick::Constant(tensor) => Datum::free(Tensor::clone(tensor)),
        Pick::Sequence(all) => {
            let tensor = |which| {
                if let Datum::Tensor(held) = pick(which, slots, outputs) {
                    Some(held)
                } else {
                    None
                }
            };
            Datum::Sequence(all.iter().filter_map(tensor).collect())
        }
        Pick::Absent => Datum::Absent,
    }
}
