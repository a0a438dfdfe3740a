//! Tells which values a segment may fold, and at which it must end.
//!
//! A segment is remembered by the values that it reads, so it should read the size itself, and not
//! the data that the size came from.

use foldhash::HashSet;
use serigraph_graph::{Graph, Node, Op, Value};

use crate::limits::LARGEST_SHAPE_INPUT;
use crate::node::context::Source;

/// A list of this many elements is taken for a shape, of which any part may be wanted.
const SHORT_LIST: usize = 8;

#[derive(Default)]
pub(super) struct Sources {
    /// Of the graph's first values.
    known: Vec<Source>,
    /// Whether the segment is in a loop, where even a counter is data.
    pub(super) is_in_loop: bool,
    /// Whether it is the model's first, whose small inputs the caller must give.
    pub(super) is_first: bool,
}

fn is_small(graph: &Graph, value: Value) -> bool {
    graph.info(value).elements() <= LARGEST_SHAPE_INPUT
}

fn is_float(graph: &Graph, value: Value) -> bool {
    graph.info(value).dtype().is_float()
}

fn compares(node: &Node) -> bool {
    matches!(node.op(), Op::Binary(op) if op.is_comparison())
}

impl Sources {
    pub(super) fn add_input(&mut self, graph: &Graph, input: Value, may_be_shape: bool) {
        self.of(graph, input);
        if may_be_shape && is_small(graph, input) {
            self.known[input.index()] = Source::SmallInputs;
        }
    }

    pub(super) fn of(&mut self, graph: &Graph, value: Value) -> Source {
        for node in graph.nodes().iter().take(value.index() + 1).skip(self.known.len()) {
            let most = node.inputs().iter().map(|input| self.known[input.index()]).max();
            let source = match (node.op(), most.unwrap_or(Source::Constants)) {
                (Op::Input { .. }, _) => Source::Data,
                (Op::Parameter { .. }, _) => Source::Weights,
                (_, Source::SmallInputs) if !self.is_shape_work(graph, node) => Source::Data,
                (_, source) => source,
            };
            self.known.push(source);
        }
        self.known[value.index()]
    }

    fn operands<'n>(&'n self, node: &'n Node, least: Source) -> impl Iterator<Item = Value> + 'n {
        node.inputs().iter().copied().filter(move |input| self.known[input.index()] >= least)
    }

    /// Whether `node` is small, and sums up little of what varies.
    fn is_shape_work(&self, graph: &Graph, node: &Node) -> bool {
        let most = graph.info(node.result()).elements().max(SHORT_LIST);
        let suits =
            |x: Value| graph.info(x).elements() <= most && !(compares(node) && is_float(graph, x));
        is_small(graph, node.result())
            && !matches!(node.op(), Op::Random { .. } | Op::Input { .. })
            && self.operands(node, Source::SmallInputs).all(suits)
    }

    /// Whether `node` only does arithmetic on the sizes that it gets from data. Reading those, and
    /// not each shape that they go into, keeps a plan's assumptions in step with each other.
    fn passes_sizes_on(&self, graph: &Graph, node: &Node) -> bool {
        let most = graph.info(node.result()).elements();
        let is_size =
            |x: Value| !is_float(graph, x) && graph.info(x).elements() <= most && !compares(node);
        !self.is_in_loop
            && self.is_shape_work(graph, node)
            && self.operands(node, Source::Data).all(is_size)
    }

    /// The values that must be computed and read before `value` can be folded.
    pub(super) fn unknowns(
        &mut self,
        graph: &Graph,
        value: Value,
        can_read: impl Fn(Value) -> bool,
    ) -> Vec<Value> {
        if self.of(graph, value) <= Source::Weights {
            return Vec::new();
        }
        let (mut pending, mut seen, mut unknowns) = (vec![value], HashSet::default(), Vec::new());
        while let Some(next) = pending.pop() {
            let (node, is_data) = (graph.producer(next), self.known[next.index()] == Source::Data);
            match node.op() {
                _ if !seen.insert(next) => {}
                Op::Input { .. } if can_read(next) || self.is_first && !is_data => {}
                Op::Input { .. } => unknowns.push(next),
                _ if is_data && !self.passes_sizes_on(graph, node) => unknowns.push(next),
                _ => pending.extend(self.operands(node, Source::SmallInputs)),
            }
        }
        unknowns
    }

    /// Whether a later segment does better to compute `value` again than to be given it. A weight
    /// is then still packed, a shape still folded, and a view never copied.
    ///
    /// The body of a loop `repeats`, so it does only what takes no time in a run.
    pub(super) fn is_redone(&self, graph: &Graph, value: Value, repeats: bool) -> bool {
        let (node, source) = (graph.producer(value), self.known[value.index()]);
        let is_tiny = node.inputs().iter().chain([&value]).all(|&x| is_small(graph, x));
        match node.op() {
            Op::Input { .. } => false,
            op if source > Source::Weights => {
                !repeats
                    && (op.is_view()
                        || !is_float(graph, value) && self.passes_sizes_on(graph, node))
            }
            Op::Concat { .. } | Op::Gather { .. } | Op::Pad(_) => true,
            op => op.is_view() || op.is_elementwise() || node.inputs().is_empty() || is_tiny,
        }
    }
}
