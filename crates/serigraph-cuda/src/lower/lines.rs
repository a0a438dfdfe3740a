//! Lowers reductions, scans, softmax and normalisation, whose kernels are in lines.cuh.

use serigraph_core::{DType, Scalar};
use serigraph_device::lowering::row_major;
use serigraph_graph::reference::identity;
use serigraph_graph::{Node, Op, ReduceOp, SliceAxis};

use super::formula::Formula;
use super::source::{BLOCK, Indexing, Sink, Source, code, computed, literal, widened};
use super::{Lowering, Result};

/// The most elements of a line that a thread keeps in registers.
const KEPT: usize = 32;
/// With fewer threads than this for each multiprocessor, a long line is cut into parts.
const BUSY_THREADS: usize = 512;

/// A tensor as lines: some axes run along each line, and the others number the lines.
struct Lines {
    formula: Formula,
    across: Vec<usize>,
    along: Vec<usize>,
}

impl Lines {
    fn new(formula: Formula, axes: &[usize]) -> Self {
        let (along, across) = formula.order().into_iter().partition(|axis| axes.contains(axis));
        Self { formula, across, along }
    }

    fn count(&self) -> usize {
        self.formula.count(&self.across)
    }

    fn len(&self) -> usize {
        self.formula.count(&self.along)
    }

    fn indexing(&self) -> Indexing {
        Indexing::by(&[&self.across, &self.along])
    }

    /// The threads that share `len` elements of a line, and how many each takes at a time. Where
    /// neighbours in memory are in different lines, neighbouring threads are too.
    fn team(&self, len: usize) -> (usize, usize) {
        let innermost = self.formula.order().last().is_some_and(|axis| self.along.contains(axis));
        if !innermost && self.count() >= 32 {
            return (1, 1);
        }
        let lanes = self.formula.lanes(self.len()).min(self.formula.lanes(len));
        // Many lines are quickest with a warp each, and few with as many threads as have work.
        let packs = if self.count() >= 2048 && len / lanes > 32 { KEPT / lanes } else { 2 };
        ((len / lanes).div_ceil(packs).next_power_of_two().min(1024), lanes)
    }
}

/// Sums and products of floats are taken in `float64`, so that no small term vanishes.
pub(super) fn accumulator(op: ReduceOp, dtype: DType) -> DType {
    let grows = matches!(op, ReduceOp::Sum | ReduceOp::Product);
    if grows && dtype.is_float() { DType::F64 } else { widened(dtype) }
}

/// The starting value and the function, as a kernel's arguments.
fn combining(op: ReduceOp, dtype: DType) -> String {
    format!("{}, COMBINING({:?})", literal(identity(op, dtype), dtype), op.binary())
}

/// A team is part of a warp, or a whole block.
fn block_for(team: usize) -> usize {
    if team > 32 { team } else { BLOCK }
}

impl Lowering<'_> {
    pub(super) fn reduce(&mut self, node: &Node, op: ReduceOp, axes: &[usize]) -> Result<()> {
        let mut lines = Lines::new(self.formula(node.inputs()[0])?, axes);
        let (count, len, dtype) = (lines.count(), lines.len(), lines.formula.dtype());
        if len == 0 {
            return self.fill(node, identity(op, dtype));
        }
        let (order, across) = ([&lines.along[..], &lines.across].concat(), lines.across.clone());
        let team = lines.team(len).0;
        let wanted = (self.multiprocessors * BUSY_THREADS).div_ceil(count * team);
        let part = len.div_ceil(wanted).max(64 * team).next_multiple_of(8);
        if part < len {
            lines = Lines::new(self.part_totals(node, op, &lines, part)?, &[0]);
        }
        let sink = self.sink(node, &order, accumulator(op, dtype))?;
        self.reduce_parts(node, op, &lines, lines.len(), &sink, &across)
    }

    /// The reduction of each `part` elements of each line, as parts × lines.
    fn part_totals(
        &mut self,
        node: &Node,
        op: ReduceOp,
        lines: &Lines,
        part: usize,
    ) -> Result<Formula> {
        let shape = [lines.len().div_ceil(part), lines.count()];
        let (sink, totals) = self.intermediate(&shape, accumulator(op, lines.formula.dtype()))?;
        self.reduce_parts(node, op, lines, part, &sink, &[0, 1])?;
        Ok(totals)
    }

    fn reduce_parts(
        &mut self,
        node: &Node,
        op: ReduceOp,
        lines: &Lines,
        part: usize,
        sink: &Sink,
        axes: &[usize],
    ) -> Result<()> {
        let (count, len, (team, lanes)) = (lines.count(), lines.len(), lines.team(part));
        let mut source = Source::new("reduce");
        source.set_cooperative(team > 1);
        source.reader("x", &lines.formula, &lines.indexing().last_lanes(lanes));
        source.writer(sink, &Indexing::by(&[axes]));
        let combining = combining(op, accumulator(op, lines.formula.dtype()));
        code!(source, "reduce<I, {count}, {len}, {part}, {team}, {lanes}>(x, {combining}, put);");
        self.launch(node, source, sink, count * len.div_ceil(part) * team, block_for(team))
    }

    pub(super) fn scan(
        &mut self,
        node: &Node,
        op: ReduceOp,
        axis: usize,
        reverse: bool,
    ) -> Result<()> {
        let mut formula = self.cheap(node.inputs()[0])?;
        let (shape, dtype) = (formula.shape.clone(), accumulator(op, formula.dtype()));
        let mut sink = self.sink(node, &formula.order(), dtype)?;
        if reverse {
            let mut axes: Vec<_> = shape.iter().map(|&len| SliceAxis::range(0, len)).collect();
            axes[axis] = SliceAxis { start: shape[axis] - 1, step: -1, len: shape[axis] };
            let flip = Op::Slice(axes);
            let flipped = (|| {
                Some((
                    formula.viewed(&flip, &shape)?,
                    sink.formula.viewed(&flip, &shape)?,
                    sink.view.apply(&flip)?,
                ))
            })();
            (formula, sink.formula, sink.view) = flipped.expect("a slice takes no copy");
        }
        let lines = Lines::new(formula, &[axis]);
        let (count, len) = (lines.count(), lines.len());
        let part = len.isqrt().max(256).next_multiple_of(8);
        let totals = match part < len {
            true => self.part_totals(node, op, &lines, part)?,
            false => Formula::filled(Scalar::Int(0), dtype, &[1, count]),
        };
        let mut source = Source::new("scan");
        source.reader("x", &lines.formula, &lines.indexing());
        source.reader("totals", &totals, &Indexing::by(&[&[0, 1]]));
        source.writer(&sink, &lines.indexing());
        code!(source, "scan<I, {count}, {len}, {part}>(x, totals, {}, put);", combining(op, dtype));
        self.launch(node, source, &sink, count * len.div_ceil(part), BLOCK)
    }

    /// A softmax or a normalisation.
    pub(super) fn whole_lines(&mut self, node: &Node) -> Result<()> {
        let formula = self.formula(node.inputs()[0])?;
        let (kind, axes, arguments) = match *node.op() {
            Op::Normalize { axis, epsilon, centered } => {
                let epsilon = literal(Scalar::Float(epsilon.0), DType::F64);
                let axes = row_major(formula.shape.len()).split_off(axis);
                ("normalize", axes, format!("<{centered}>(line, {epsilon}, put)"))
            }
            Op::Softmax { axis, log } => ("softmax", vec![axis], format!("<{log}>(line, put)")),
            _ => unreachable!("the caller matched the primitive"),
        };
        let dtype = widened(formula.dtype());
        let sink = self.sink(node, &formula.order(), dtype)?;
        let lines = Lines::new(formula, &axes);
        let (count, len, (team, lanes)) = (lines.count(), lines.len(), lines.team(lines.len()));
        // The largest blocks have the fewest registers for each thread.
        let room = if team > 512 { KEPT / 2 } else { KEPT };
        let kept = Some(len.div_ceil(team * lanes)).filter(|packs| packs * lanes <= room);
        let (float, sum) = (computed(dtype), computed(kept.map_or(DType::F64, |_| dtype)));

        let mut source = Source::new(kind);
        source.set_cooperative(team > 1);
        source.reader("x", &lines.formula, &lines.indexing().last_lanes(lanes));
        source.writer(&sink, &lines.indexing().last_lanes(lanes));
        let sizes = format!("{count}, {len}, {team}, {lanes}, {}", kept.unwrap_or(0));
        code!(source, "Line<I, {sizes}, {float}, {sum}, decltype(x)> line(x);");
        code!(source, "{kind}{arguments};");
        self.launch(node, source, &sink, count * team, block_for(team))
    }
}
