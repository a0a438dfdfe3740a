//! Rewrites a graph for one shard of its rows.

use std::collections::HashSet;

use serigraph_core::{DType, TensorInfo};
use serigraph_graph::{BinaryOp, Builder, Graph, GraphError, Node, Op, Value};

use crate::batch::BatchSplit;
use crate::pieces::{RowAxis, Start};
use crate::rules::Split;

/// The input of a shard graph that says where its rows start.
pub const FIRST_ROW: &str = "serigraph::first_row";

/// A value as the shard needs it: split in some way, or whole.
type Form = Option<Split>;

impl BatchSplit<'_> {
    /// The graph that runs a shard of `rows` rows.
    ///
    /// It has the whole graph's inputs and outputs. If it must know where its shard lies, as for
    /// a range over the rows or a random draw, it has one more input: the number of its first
    /// row, as an `int64` scalar.
    ///
    /// Nothing else in it tells of the other rows, unless their count reaches the data, as in
    /// `x / rows`. Two equal shard graphs can therefore share a program, whatever their batches.
    pub fn shard_graph(&self, rows: usize) -> Result<Graph, GraphError> {
        build(self, rows)
    }
}

fn build(proof: &BatchSplit<'_>, rows: usize) -> Result<Graph, GraphError> {
    let graph = proof.graph;
    let needed = needed_forms(proof);
    let built = vec![Vec::new(); graph.value_count()];
    let mut shard = Shard { proof, rows, builder: Builder::new(), built, first_row: None };
    // The inputs come first, so that the one for the first row is added after them.
    let (inputs, others): (Vec<_>, Vec<_>) =
        graph.nodes().iter().partition(|node| matches!(node.op(), Op::Input { .. }));
    for node in inputs {
        shard.add(node, proof.split(node.result()))?;
    }
    for node in others {
        // The whole form goes first, as the others may be cut from it.
        if node.results().any(|result| needed[result.index()].contains(&None)) {
            shard.add(node, None)?;
        }
        for split in needed[node.result().index()].iter().flatten() {
            if proof.operands(node, *split).is_some() {
                shard.add(node, Some(*split))?;
            }
        }
    }
    for (output, &form) in graph.outputs().iter().zip(&proof.outputs) {
        let value = shard.get(output.value, form)?;
        shard.builder.copy_output(output, value)?;
    }
    Ok(shard.builder.finish())
}

/// The forms in which each value is read. A value that does not depend on the rows may still be
/// wanted split; the wish is passed to its operands, so a broadcast or iota is never made whole.
fn needed_forms(proof: &BatchSplit<'_>) -> Vec<Vec<Form>> {
    fn need(forms: &mut Vec<Form>, form: Form) {
        if !forms.contains(&form) {
            forms.push(form);
        }
    }
    let graph = proof.graph;
    let mut needed = vec![Vec::new(); graph.value_count()];
    for (output, &form) in graph.outputs().iter().zip(&proof.outputs) {
        need(&mut needed[output.value.index()], form);
    }
    let updated =
        HashSet::<_>::from_iter(graph.outputs().iter().filter_map(|o| o.updates.as_ref()));
    for node in graph.nodes().iter().rev() {
        let mut whole = matches!(node.op(), Op::Parameter { name, .. } if updated.contains(name));
        for form in
            node.results().flat_map(|result| needed[result.index()].clone()).collect::<Vec<_>>()
        {
            let Some((forms, link)) = form.and_then(|split| proof.operands(node, split)) else {
                whole = true;
                continue;
            };
            for (position, (input, form)) in node.inputs().iter().zip(forms).enumerate() {
                if link.as_ref().is_none_or(|link| link.local_iota != Some(position)) {
                    need(&mut needed[input.index()], form);
                }
            }
        }
        if whole {
            need(&mut needed[node.result().index()], None);
            for (input, form) in node.inputs().iter().zip(proof.whole_operands(node)) {
                need(&mut needed[input.index()], form);
            }
        }
    }
    needed
}

struct Shard<'a> {
    proof: &'a BatchSplit<'a>,
    rows: usize,
    builder: Builder,
    built: Vec<Vec<(Form, Value)>>,
    first_row: Option<Value>,
}

impl Shard<'_> {
    /// The type of `old` in this shard.
    fn info(&self, old: Value, form: Form) -> Result<TensorInfo, GraphError> {
        let whole = self.proof.graph.info(old);
        let mut shape = whole.shape().to_vec();
        if let Some(Split { axis, .. }) = form {
            shape[axis] = (shape[axis] / self.proof.rows).saturating_mul(self.rows);
        }
        Ok(TensorInfo::new(whole.dtype(), shape)?)
    }

    fn start(&mut self) -> Result<Start, GraphError> {
        let first_row = match self.first_row {
            Some(value) => value,
            None => self.builder.input(FIRST_ROW, TensorInfo::scalar(DType::I64))?,
        };
        Ok(Start::Indexed(*self.first_row.insert(first_row)))
    }

    fn get(&mut self, old: Value, form: Form) -> Result<Value, GraphError> {
        let find = |form| self.built[old.index()].iter().find(|built| built.0 == form).map(|b| b.1);
        match (find(form), form, find(None)) {
            (Some(value), ..) => Ok(value),
            (None, Some(split), Some(whole)) => self.cut(old, whole, split),
            _ => unreachable!("`needed_forms` asks for the whole of what cannot be built split"),
        }
    }

    fn cut(&mut self, old: Value, whole: Value, split: Split) -> Result<Value, GraphError> {
        let axis = RowAxis::new(self.proof.graph.info(old), split, self.proof.rows);
        let start = self.start()?;
        let part = axis.cut(&mut self.builder, whole, start, self.rows)?;
        self.built[old.index()].push((Some(split), part));
        Ok(part)
    }

    fn add(&mut self, node: &Node, form: Form) -> Result<(), GraphError> {
        self.builder.set_origin(node.origin().clone());
        let (forms, link) = form
            .and_then(|split| self.proof.operands(node, split))
            .unwrap_or_else(|| (self.proof.whole_operands(node), None));
        let mut operands = Vec::new();
        for (position, (&input, form)) in node.inputs().iter().zip(forms).enumerate() {
            let restarts = link.as_ref().is_some_and(|link| link.local_iota == Some(position));
            operands.push(match self.proof.graph.producer(input).op() {
                &Op::Iota { axis, .. } if restarts => {
                    self.builder.push(Op::Iota { info: self.info(input, form)?, axis }, &[])?
                }
                _ => self.get(input, form)?,
            });
        }
        let info = self.info(node.result(), form)?;
        let first = match (node.op(), form) {
            (&Op::Iota { axis, .. }, Some(split)) if split.axis == axis => {
                let mut line = vec![1; info.rank()];
                line[axis] = info.shape()[axis];
                let local = self.builder.iota(DType::I64, &line, axis)?;
                let per_row = self.proof.graph.shape(node.result())[axis] / self.proof.rows;
                let start = self.start()?.scaled(&mut self.builder, per_row)?;
                let global = self.builder.binary(BinaryOp::Add, local, start)?;
                let global = self.builder.cast(global, info.dtype())?;
                self.builder.broadcast(global, info.shape())?
            }
            (op, _) => self.builder.push(resized(op, info, form), &operands)?,
        };
        let results = self.builder.graph().producer(first).results();
        for (old, new) in node.results().zip(results) {
            self.built[old.index()].push((form, new));
        }
        Ok(())
    }
}

/// `op` with the sizes in its attributes changed, so that its result has type `info`.
fn resized(op: &Op, info: TensorInfo, form: Form) -> Op {
    match (op.clone(), form) {
        (Op::Input { name, .. }, _) => Op::Input { name, info },
        (Op::Iota { axis, .. }, _) => Op::Iota { info, axis },
        (Op::Reshape(_), _) => Op::Reshape(info.shape().to_vec()),
        (Op::Broadcast(_), _) => Op::Broadcast(info.shape().to_vec()),
        (Op::Slice(mut axes), Some(Split { axis, .. })) => {
            axes[axis].len = info.shape()[axis];
            Op::Slice(axes)
        }
        (op, _) => op,
    }
}
