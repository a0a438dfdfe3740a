//! Sums the gradients of micro-batches.

use serigraph_device::threads::lock;
use serigraph_graph::ReduceOp;
use serigraph_options::ReplicaGrouping;
use serigraph_runtime::Error;
use serigraph_train::MESSAGE;

use super::State;
use super::numbers::Term;
use super::store::Store;

/// A gradient, in its variable's stored type.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Addend<'a> {
    Dense(&'a [u8]),
    /// A row for each index into axis 0. Indices may repeat, or count from the end.
    Rows {
        indices: &'a [i64],
        rows: &'a [u8],
    },
    Zero,
}

pub(super) struct Accumulator {
    pub(super) store: Store,
    /// Whether it counts as zeros, whatever it holds. That saves a pass over it in each update.
    pub(super) blank: bool,
}

impl Accumulator {
    /// Makes it hold what it counts as.
    pub(super) fn settle(&mut self) -> Result<(), Error> {
        if self.blank {
            self.store.window(0).zero()?;
            self.blank = false;
        }
        Ok(())
    }
}

impl State {
    /// Adds `factor` times `gradient` to a variable's accumulator. If replicas share that, they must
    /// all call this in one order, and not with rows.
    pub(crate) fn add(&self, index: usize, gradient: Addend<'_>, factor: f64) -> Result<(), Error> {
        let (variable, mut sum) = (&self.variables[index], lock(&self.accumulators[index]));
        let info = &variable.info;
        let term = |bytes| Term { dtype: info.dtype(), bytes, factor };
        if let Addend::Dense(bytes) = gradient {
            assert_eq!(bytes.len(), info.bytes(), "a gradient is of its variable's type");
        }
        let added = match (gradient, variable.accumulator.shared_by.filter(|group| group.size > 1))
        {
            (Addend::Zero, None) => return Ok(()),
            (Addend::Zero, Some(group)) => self.scatter(&mut sum, term(&[]), group),
            (Addend::Dense(bytes), Some(group)) => self.scatter(&mut sum, term(bytes), group),
            (Addend::Dense(bytes), None) => {
                let blank = sum.blank;
                sum.store.window(0).add(term(bytes), blank)
            }
            (Addend::Rows { indices, rows }, None) => sum.settle().and_then(|()| {
                let count = info.shape().first().copied().unwrap_or(1);
                let width = info.elements() / count.max(1);
                indices.iter().enumerate().try_for_each(|(number, &index)| {
                    let row = usize::try_from(if index < 0 { index + count as i64 } else { index });
                    // The lookup itself has refused any index out of range.
                    let Some(row) = row.ok().filter(|&row| row < count) else { return Ok(()) };
                    sum.store.window(row * width).add(term(rows).part(number * width, width), false)
                })
            }),
            (Addend::Rows { .. }, Some(_)) => {
                unreachable!("shared accumulators get dense gradients")
            }
        };
        sum.blank = false;
        added.inspect_err(|_| self.link.abandon())
    }

    /// Adds this replica's share of the sum of the members' terms. Zeros follow a term's end.
    fn scatter(
        &self,
        sum: &mut Accumulator,
        term: Term<'_>,
        group: ReplicaGrouping,
    ) -> Result<(), Error> {
        let (work, share, most) = (self.work, sum.store.len(), MESSAGE.div_ceil(group.size));
        let mut envelopes = lock(&self.envelopes);
        for start in (0..share).step_by(most) {
            let len = most.min(share - start);
            let [part, all] = envelopes.get(len * work.size(), group.size)?;
            for (member, bytes) in all.chunks_mut(part.len()).enumerate() {
                let term = term.part(member * share + start, len);
                let (bytes, padding) = bytes.split_at_mut(term.len() * work.size());
                term.add_to(work, bytes, true);
                padding.fill(0);
            }
            self.link.reduce_scatter(group, ReduceOp::Sum, work, all, part)?;
            sum.store
                .window(start)
                .add(Term { dtype: work, bytes: part, factor: 1.0 }, sum.blank)?;
        }
        Ok(())
    }

    /// Zeroes the accumulators.
    pub(crate) fn discard(&mut self) {
        self.accumulators.iter_mut().for_each(|sum| super::own(sum).blank = true);
    }
}
