//! Makes the forms of each value that are needed.

use serigraph_core::TensorInfo;
use serigraph_graph::{Builder, Graph, GraphError, Node, Op, SliceAxis, Value};

use super::InputRole;
use super::moves::{Built, Mover, resized};
use super::needs::{Form, Layout, Needs, Way};

struct Packer<'a> {
    needs: &'a Needs<'a>,
    mover: Mover,
    built: Vec<Vec<(Form, Value)>>,
}

pub(super) fn build(
    needs: &Needs<'_>,
    roles: &[InputRole],
    are_summed: bool,
) -> Result<Graph, GraphError> {
    let (graph, shape, mut b) = (needs.graph, needs.shape, Builder::new());
    let binned = |own: &[usize]| [&[shape.bins, shape.slots], &own[1..]].concat();
    let mut built = vec![Vec::new(); graph.value_count()];
    for ((name, old), &role) in graph.inputs().iter().zip(roles) {
        let info = graph.info(*old);
        let own =
            if role == InputRole::Common { info.shape().into() } else { binned(info.shape()) };
        b.set_origin(graph.producer(*old).origin().clone());
        let input = b.input(name.clone(), TensorInfo::new(info.dtype(), own)?)?;
        built[old.index()].push((None, b.reshape(input, info.shape())?));
    }
    let mut packer = Packer { needs, mover: Mover::new(b, shape)?, built };
    for node in graph.nodes() {
        packer.mover.b.set_origin(node.origin().clone());
        for &form in &needs.forms[node.result().index()] {
            packer.get(node.result(), form)?;
        }
    }
    for (output, &form) in graph.outputs().iter().zip(&needs.outputs) {
        let (own, value) = (graph.shape(output.value), packer.get(output.value, form)?);
        let own = match form {
            Some(_) => [&[shape.bins, 1, shape.tokens], &own[2..]].concat(),
            None => binned(own),
        };
        let mover = &mut packer.mover;
        mover.b.set_origin(graph.producer(output.value).origin().clone());
        let value = mover.b.reshape(value, &own)?;
        let value = if are_summed { mover.cleared(value, form.is_some())? } else { value };
        mover.b.copy_output(output, value)?;
    }
    Ok(packer.mover.b.finish())
}

impl Packer<'_> {
    /// All the forms of earlier nodes are there, so this goes no deeper than a node's own forms.
    fn get(&mut self, old: Value, form: Form) -> Built {
        if let Some(&(_, value)) = self.built[old.index()].iter().find(|it| it.0 == form) {
            return Ok(value);
        }
        let node = self.needs.graph.producer(old);
        let first = self.make(node, form)?;
        let results = self.mover.b.graph().producer(first).results();
        node.results()
            .zip(results)
            .for_each(|(old, new)| self.built[old.index()].push((form, new)));
        self.get(old, form)
    }

    fn operands(&mut self, node: &Node, forms: Vec<Form>) -> Result<Vec<Value>, GraphError> {
        node.inputs().iter().zip(forms).map(|(&x, form)| self.get(x, form)).collect()
    }

    fn make(&mut self, node: &Node, form: Form) -> Built {
        let (needs, value) = (self.needs, node.result());
        let (own, lens) = (needs.graph.shape(value), [needs.lens(), self.mover.packed_lens()]);
        let shape = form.map_or_else(|| own.to_vec(), |layout| resized(own, layout, lens));
        let layout = form.unwrap_or(Layout::LEADING);
        match needs.way(node, form) {
            Way::Copy(forms) => {
                let mut op = node.op().clone();
                match &mut op {
                    Op::Reshape(to) | Op::Broadcast(to) => *to = shape,
                    Op::Slice(axes) => {
                        axes.iter_mut().zip(shape).for_each(|(it, len)| it.len = len)
                    }
                    _ => {}
                }
                let x = self.operands(node, forms)?;
                self.mover.b.push(op, &x)
            }
            Way::Attend(forms) => {
                let mut x = self.operands(node, forms)?;
                let mask = self.mover.keep_apart(x[0], x.get(3).copied(), layout)?;
                x.splice(3..x.len().min(4), [mask]);
                self.mover.b.push(node.op().clone(), &x)
            }
            Way::Pack => self.get(value, None).and_then(|x| self.mover.pack(x, layout, lens[0])),
            Way::PackSource => {
                let source = match *node.op() {
                    Op::Iota { ref info, axis } => {
                        let mut thin = vec![1; own.len()];
                        thin[axis] = own[axis];
                        self.mover.b.iota(info.dtype(), &thin, axis)?
                    }
                    _ => self.get(node.inputs()[0], None)?,
                };
                let (thin, mut lens) = (self.mover.b.graph().shape(source), [1; 3]);
                lens.iter_mut().zip(layout.splits()).for_each(|(len, it)| *len = thin[it.axis]);
                let packed = self.mover.pack(source, layout, lens)?;
                self.mover.b.broadcast(packed, &shape)
            }
            Way::Unpack(layout) => {
                let x = self.get(value, Some(layout))?;
                self.mover.unpack(x, layout, SliceAxis::range(0, needs.shape.positions))
            }
            Way::Select(layout, position) => {
                let x = self.get(node.inputs()[0], Some(layout))?;
                let x = self.mover.unpack(x, layout, position)?;
                let Op::Slice(axes) = node.op() else { return self.mover.b.reshape(x, own) };
                let mut axes = axes.clone();
                axes[layout.tokens.axis] = SliceAxis::range(0, 1);
                self.mover.b.push(Op::Slice(axes), &[x])
            }
            Way::Sum(layout) => {
                let x = self.get(node.inputs()[0], Some(layout))?;
                let x = self.mover.sum(x, layout)?;
                match self.mover.b.graph().shape(x) == own {
                    true => Ok(x),
                    false => self.mover.b.push(node.op().clone(), &[x]),
                }
            }
        }
    }
}
