//! The sequences that a run holds.

use std::cell::RefCell;
use std::rc::Rc;

use serigraph_core::TensorInfo;
use serigraph_onnx::internal::{Pending, SequenceOp};

use super::memory::LiveTensor;
use super::{Datum, Interpreter, fault};
use crate::Error;

/// The first `len` of some tensors. A sequence that grows in a loop shares them with its earlier
/// selves, and so is never copied.
#[derive(Clone, Default)]
pub(super) struct List<'a> {
    items: Rc<RefCell<Vec<Rc<LiveTensor<'a>>>>>,
    pub(super) len: usize,
}

impl<'a> FromIterator<Rc<LiveTensor<'a>>> for List<'a> {
    fn from_iter<I: IntoIterator<Item = Rc<LiveTensor<'a>>>>(items: I) -> Self {
        let items = Vec::from_iter(items);
        Self { len: items.len(), items: Rc::new(items.into()) }
    }
}

impl<'a> List<'a> {
    pub(super) fn at(&self, position: usize) -> Rc<LiveTensor<'a>> {
        self.items.borrow()[position].clone()
    }

    fn to_vec(&self) -> Vec<Rc<LiveTensor<'a>>> {
        self.items.borrow()[..self.len].to_vec()
    }

    pub(super) fn insert(&mut self, position: usize, item: Rc<LiveTensor<'a>>) {
        if position < self.items.borrow().len() {
            *self = Self::from_iter(self.to_vec());
        }
        self.items.borrow_mut().insert(position, item);
        self.len += 1;
    }
}

impl<'a> Interpreter<'_, 'a, '_> {
    /// One of `places` positions in a sequence of `len`. The default is the last.
    fn position(
        &mut self,
        call: &Pending,
        given: Option<&Datum<'a>>,
        len: usize,
        places: usize,
    ) -> Result<usize, Error> {
        let last = places as i128 - 1;
        let given = match given {
            None | Some(Datum::Absent) => last,
            Some(given) => match given.scalar(call)? {
                Some(given) => given.to_i128(),
                None => last.min(self.engine.assume(&call.node, places.saturating_sub(1))? as i128),
            },
        };
        let position = usize::try_from(if given < 0 { given + len as i128 } else { given }).ok();
        position.filter(|&it| it < places).ok_or_else(|| {
            fault(call, format!("position {given} is out of range for a sequence of {len}"))
        })
    }

    pub(super) fn on_sequence(
        &mut self,
        call: &Pending,
        op: SequenceOp,
        operands: Vec<Datum<'a>>,
    ) -> Result<Datum<'a>, Error> {
        let Some(Datum::Sequence(list)) = operands.first() else {
            return Err(fault(call, "it needs a sequence"));
        };
        let len = list.len;
        Ok(match op {
            SequenceOp::Length => Datum::count(len)?,
            SequenceOp::At => {
                Datum::Tensor(list.at(self.position(call, operands.get(1), len, len)?))
            }
            SequenceOp::Erase => {
                let mut items = list.to_vec();
                items.remove(self.position(call, operands.get(1), len, len)?);
                Datum::Sequence(items.into_iter().collect())
            }
            SequenceOp::Insert => {
                let (mut list, position) =
                    (list.clone(), self.position(call, operands.get(2), len, len + 1)?);
                list.insert(
                    position,
                    operands.get(1).unwrap_or(&Datum::Absent).tensor(call)?.clone(),
                );
                Datum::Sequence(list)
            }
            SequenceOp::Concat { axis, stacks } => {
                Datum::Tensor(self.join(call, &list.to_vec(), axis, stacks)?)
            }
        })
    }

    fn join(
        &mut self,
        call: &Pending,
        parts: &[Rc<LiveTensor<'a>>],
        axis: i64,
        stacks: bool,
    ) -> Result<Rc<LiveTensor<'a>>, Error> {
        let Some(first) = parts.first().map(|first| first.info()) else {
            return Err(fault(call, "its sequence is empty"));
        };
        let rank = first.rank() + usize::from(stacks);
        let Some(axis) = usize::try_from(if axis < 0 { axis + rank as i64 } else { axis })
            .ok()
            .filter(|&it| it < rank)
        else {
            return Err(fault(
                call,
                format!("axis {axis} does not exist in a tensor of rank {rank}"),
            ));
        };
        let (before, after) =
            (&first.shape()[..axis], &first.shape()[axis + usize::from(!stacks)..]);
        let mut len = 0usize;
        for info in parts.iter().map(|part| part.info()) {
            let is_like = (info.dtype(), info.rank()) == (first.dtype(), first.rank());
            if !(is_like && info.shape().starts_with(before) && info.shape().ends_with(after)) {
                return Err(fault(call, format!("it cannot join {first} and {info}")));
            }
            len = len.saturating_add(if stacks { 1 } else { info.shape()[axis] });
        }
        let info = TensorInfo::new(first.dtype(), [before, &[len], after].concat())?;
        let lines = if info.bytes() == 0 { 0 } else { before.iter().product() };
        self.memory.make(&call.node, info, self.is_run(), |mut bytes| {
            for (line, part) in
                (0..lines).flat_map(|line| parts.iter().map(move |part| (line, part)))
            {
                let size = part.info().bytes() / lines;
                part.read_at(
                    &call.node,
                    line * size,
                    bytes.split_off_mut(..size).unwrap_or_default(),
                )?;
            }
            Ok(())
        })
    }
}
