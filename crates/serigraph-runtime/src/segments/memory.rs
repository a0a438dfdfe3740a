//! Counts the tensors that a run holds between its segments, before it takes them.

use std::cell::Cell;
use std::rc::Rc;

use serigraph_core::{Tensor, TensorInfo, TensorView};
use serigraph_graph::overhead::FREED;
use serigraph_onnx::Given;
use serigraph_options::ByteSize;

use crate::executor::Compiling;
use crate::input::ReadInput;
use crate::plans::{Binding, Compilations, tensor_bytes};
use crate::{Error, Input, host};

#[derive(Default)]
struct Tally {
    live: Cell<u64>,
    /// Since the heap was last trimmed.
    freed: Cell<u64>,
}

/// Bytes that count until it is dropped.
pub(super) struct Charge(Rc<Tally>, u64);

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.live.update(|live| live - self.1);
        self.0.freed.update(|freed| freed.saturating_add(self.1));
    }
}

impl Charge {
    pub(super) fn of<'a>(self, input: impl Into<Input<'a>>) -> Rc<LiveTensor<'a>> {
        Rc::new(LiveTensor { input: input.into(), _charge: Some(self) })
    }
}

/// A tensor, which in a plan may have no values.
pub(super) struct LiveTensor<'a> {
    pub(super) input: Input<'a>,
    _charge: Option<Charge>,
}

impl<'a> LiveTensor<'a> {
    pub(super) fn free(input: Input<'a>) -> Rc<Self> {
        Rc::new(Self { input, _charge: None })
    }

    pub(super) fn info(&self) -> &TensorInfo {
        self.input.info()
    }

    /// What a copy of it would count as.
    pub(super) fn charged(&self) -> u64 {
        tensor_bytes(self.info())
    }

    /// Its values, if they are in memory.
    pub(super) fn view(&self) -> Option<TensorView<'_>> {
        if let Given::Values(view) = self.input.given() { Some(view) } else { None }
    }

    /// Fills `bytes` for `node`, from byte `start` on.
    pub(super) fn read_at(&self, node: &str, start: usize, bytes: &mut [u8]) -> Result<(), Error> {
        if let Some(view) = self.view() {
            bytes.copy_from_slice(&view.bytes()[start..][..bytes.len()]);
            return Ok(());
        }
        let name = &format!("an input of {node}").into();
        self.input.values(name)?.read_at(name, start, bytes)
    }
}

/// A run's part of the budget.
pub(super) struct Lease<'e> {
    pub(super) permit: Compiling<'e>,
    /// Whether it has all of it to the end, having once had to start again.
    pub(super) is_whole: bool,
    pub(super) compilations: &'e Compilations,
}

pub(super) struct RunMemory<'e> {
    tally: Rc<Tally>,
    pub(super) binding: Binding<'e>,
    /// A plan has none, since it takes nothing.
    lease: Option<Lease<'e>>,
}

impl<'e> RunMemory<'e> {
    pub(super) fn new(binding: Binding<'e>, lease: Option<Lease<'e>>) -> Self {
        Self { tally: Rc::default(), binding, lease }
    }

    pub(super) fn live(&self) -> u64 {
        self.tally.live.get()
    }

    /// The run's permit, which covers what is alive and no more.
    pub(super) fn permit(&mut self) -> Result<&Compiling<'e>, Error> {
        self.cover(self.live())?;
        Ok(&self.lease.as_ref().expect("only a run asks").permit)
    }

    fn cover(&mut self, live: u64) -> Result<(), Error> {
        let Some(lease) = self.lease.as_mut().filter(|_| self.binding.executor.is_budgeted())
        else {
            return Ok(());
        };
        if self.tally.freed.get() > FREED / 2 {
            self.tally.freed.set(0);
            host::trim_heap();
        }
        // In steps, so that most trips of a loop ask for nothing.
        lease.permit.held = (live + FREED / 2).next_multiple_of(FREED / 2);
        if !lease.is_whole {
            lease.permit.lower();
        }
        lease.permit.raise(0)
    }

    /// Counts `bytes` that `node` is about to take, unless they cannot fit.
    pub(super) fn take(&mut self, node: &str, bytes: u64) -> Result<Charge, Error> {
        let (live, executor) = (self.live(), self.binding.executor);
        let left =
            || executor.unreserved().unwrap_or_else(host::capacity).saturating_sub(live + FREED);
        if bytes > left() {
            self.lease.iter().for_each(|lease| lease.compilations.shed(executor));
        }
        if bytes > left() {
            let (left, fix) = (
                left(),
                if executor.is_budgeted() { "raise `memory`" } else { "use smaller inputs" },
            );
            let reason = format!(
                "only {left} are left beside the {} that the run holds; {fix}",
                ByteSize::new(live)
            );
            return Err(Error::DataTooLarge { node: node.into(), bytes, decided_by: None, reason });
        }
        self.cover(live + bytes)?;
        self.tally.live.set(live + bytes);
        Ok(Charge(self.tally.clone(), bytes))
    }

    /// Counts a tensor whose bytes were counted while it was made.
    pub(super) fn keep<'a>(
        &mut self,
        node: &str,
        tensor: Tensor,
    ) -> Result<Rc<LiveTensor<'a>>, Error> {
        Ok(self.take(node, tensor_bytes(tensor.info()))?.of(tensor))
    }

    /// A tensor without values.
    pub(super) fn blank<'a>(
        &mut self,
        node: &str,
        info: TensorInfo,
    ) -> Result<Rc<LiveTensor<'a>>, Error> {
        Ok(self.take(node, tensor_bytes(&info))?.of(info))
    }

    /// A tensor that is given its values by `fill`, if it `has_values`.
    pub(super) fn make<'a>(
        &mut self,
        node: &str,
        info: TensorInfo,
        has_values: bool,
        fill: impl FnOnce(&mut [u8]) -> Result<(), Error>,
    ) -> Result<Rc<LiveTensor<'a>>, Error> {
        if !has_values {
            return self.blank(node, info);
        }
        let (charge, mut tensor) = (self.take(node, tensor_bytes(&info))?, Tensor::zeros(info)?);
        fill(tensor.bytes_mut())?;
        Ok(charge.of(tensor))
    }
}
