//! Finds the attentions of a decoder that read its past.

use foldhash::HashMap;
use serigraph_graph::index::strides;
use serigraph_graph::{Graph, Node, Op, Value};

use super::interface::{Interface, PastKind};

/// An attention's keys or values.
#[derive(Clone, Copy)]
pub(super) struct Cached {
    /// Their position among the interface's pasts.
    pub(super) past: usize,
    /// What the step adds, unless they are the encoder's.
    pub(super) new: Option<Value>,
}

pub(super) struct Site<'g> {
    pub(super) node: &'g Node,
    pub(super) cache: [Cached; 2],
}

impl Site<'_> {
    /// Whether the model says itself that it attends over a cache.
    pub(super) fn is_whole(&self) -> bool {
        matches!(self.node.op(), Op::CachedAttention(_))
    }
}

struct Finder<'g> {
    graph: &'g Graph,
    interface: &'g Interface,
    /// The past that each input is, and that of which each output is the next value.
    inputs: HashMap<Value, usize>,
    presents: HashMap<Value, usize>,
}

/// `value` before any change of its type.
fn uncast(graph: &Graph, mut value: Value) -> Value {
    while let (Op::Cast(dtype), &[x]) = (graph.producer(value).op(), graph.producer(value).inputs())
        && dtype.is_float()
        && graph.info(x).dtype().is_float()
    {
        value = x;
    }
    value
}

/// The sites of `graph`, by the result of their nodes.
pub(super) fn find<'g>(graph: &'g Graph, interface: &'g Interface) -> HashMap<Value, Site<'g>> {
    let pasts = || interface.pasts.iter().enumerate().filter(|(_, it)| it.kind != PastKind::State);
    let present = |(at, past): (usize, &super::Past)| {
        let output = past.output.filter(|_| past.kind == PastKind::Growing)?;
        Some((uncast(graph, graph.outputs()[output].value), at))
    };
    let inputs = pasts().map(|(at, past)| (graph.inputs()[past.input].1, at)).collect();
    let finder =
        Finder { graph, interface, inputs, presents: pasts().filter_map(present).collect() };
    let site = |node: &'g Node| {
        let x = node.inputs();
        let [keys, values] = match node.op() {
            Op::CachedAttention(_) => {
                [(1, 5), (2, 6)].map(|(past, new)| finder.flattened(x[past], x[new]))
            }
            Op::Attention { .. } | Op::MaskedAttention { .. } => {
                [1, 2].map(|at| finder.spelled(x[at]))
            }
            _ => return None,
        };
        let cache = [keys?, values?];
        let [a, b] = cache.map(|it| (it.new.is_some(), interface.pasts[it.past].heads()));
        (a == b).then_some((node.result(), Site { node, cache }))
    };
    graph.nodes().iter().filter_map(site).collect()
}

impl Finder<'_> {
    fn flattened(&self, past: Value, new: Value) -> Option<Cached> {
        let node = self.graph.producer(past);
        let input = node.inputs().first().filter(|_| matches!(node.op(), Op::Reshape(_)))?;
        Some(Cached { past: *self.inputs.get(input)?, new: Some(new) })
    }

    /// `operand` as a present or an encoder's past, whose heads may be repeated.
    fn spelled(&self, operand: Value) -> Option<Cached> {
        let (graph, mut views, mut source) = (self.graph, Vec::new(), uncast(self.graph, operand));
        while !self.presents.contains_key(&source) && graph.producer(source).op().is_view() {
            views.push(graph.producer(source));
            source = uncast(graph, graph.producer(source).inputs()[0]);
        }
        if !self.repeats_heads(operand, &views, source) {
            return None;
        }
        if let Some(&past) = self.inputs.get(&source) {
            return (self.interface.pasts[past].kind == PastKind::Cross)
                .then_some(Cached { past, new: None });
        }
        let (past, node) = (*self.presents.get(&source)?, graph.producer(source));
        let new = match (node.op(), node.inputs()) {
            (Op::Concat { axis: 2 }, &[old, new])
                if self.inputs.get(&uncast(graph, old)) == Some(&past) =>
            {
                new
            }
            (Op::Scatter { axis: 0, combine: None }, &[_, new, _, _, _]) => new,
            _ => return None,
        };
        (graph.info(new).rank() == 4).then_some(Cached { past, new: Some(new) })
    }

    /// Whether `views`, the last first, only repeat each head of `source` for its neighbours.
    fn repeats_heads(&self, operand: Value, views: &[&Node], source: Value) -> bool {
        let &[rows, groups, len, width] = self.graph.shape(source) else { return false };
        let (info, each) = (self.graph.info(operand), len * width);
        let heads = info.elements().checked_div(each).unwrap_or(0);
        let times = heads.checked_div(rows * groups).unwrap_or(0);
        if times == 0 || heads != rows * groups * times || !info.shape().ends_with(&[len, width]) {
            return false;
        }
        let samples = [0, 1, width, each / 2 + 1, each - 1].map(|at| at % each);
        (0..heads).all(|head| {
            samples.iter().all(|&at| {
                let found = views.iter().fold(head * each + at, |at, view| self.read_at(view, at));
                found == head / times * each + at
            })
        })
    }

    /// The element of its operand that a view has at the flat position `at`.
    fn read_at(&self, view: &Node, at: usize) -> usize {
        let (from, to) = (self.graph.shape(view.inputs()[0]), self.graph.shape(view.result()));
        let (steps, own) = (strides(from), strides(to));
        let place = |axis: usize| at / own[axis] % to[axis];
        let offset = |axis: usize| match view.op() {
            Op::Transpose(order) => place(axis) * steps[order[axis]],
            Op::Slice(axes) => {
                axes[axis].start.wrapping_add_signed(place(axis) as isize * axes[axis].step)
                    * steps[axis]
            }
            _ => place(axis) % from[axis] * steps[axis],
        };
        if let Op::Reshape(_) = view.op() { at } else { (0..to.len()).map(offset).sum() }
    }
}
