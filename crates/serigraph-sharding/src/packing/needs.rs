//! Decides in which forms each value of a padded graph is made, and how.

use serigraph_graph::{Graph, Node, Op, ReduceOp, SliceAxis, Value};

use super::{BinShape, InputRole, PackError};
use crate::BatchSplit;
use crate::rules::{AxisFlow, Split, links};

/// Unpacking more often than this, as each layer of a convolutional model would, saves nothing.
const MOST_UNPACKED: usize = 2;

/// Where a value has its rows and its tokens. An attention's mask has the tokens again, as keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Layout {
    pub(super) rows: Split,
    pub(super) tokens: Split,
    pub(super) keys: Option<Split>,
}

impl Layout {
    pub(super) const LEADING: Self =
        Self { rows: Split { axis: 0, outer: 1 }, tokens: Split { axis: 1, outer: 1 }, keys: None };

    pub(super) fn splits(self) -> impl Iterator<Item = Split> {
        [self.rows, self.tokens].into_iter().chain(self.keys)
    }
}

/// A value as it is packed, or with `None` padded.
pub(super) type Form = Option<Layout>;

/// How one form of a node's result is made.
pub(super) enum Way {
    /// By the node, from these forms of its operands.
    Copy(Vec<Form>),
    /// The same, under a mask that keeps the rows apart.
    Attend(Vec<Form>),
    /// By a gather from its padded form.
    Pack,
    /// By a gather from the padded operand that it repeats, or from a thin iota.
    PackSource,
    /// By a gather from its packed form.
    Unpack(Layout),
    /// From a few positions of its packed operand.
    Select(Layout, SliceAxis),
    /// By summing each row's tokens in its packed operand.
    Sum(Layout),
}

pub(super) struct Needs<'g> {
    pub(super) graph: &'g Graph,
    pub(super) shape: BinShape,
    rows: BatchSplit<'g>,
    /// The layout of each value that is only ever computed packed, since padding would cost much.
    own: Vec<Form>,
    /// Whether each value may have at its padding what the mask put there, which zeros cannot stand for.
    is_masked: Vec<bool>,
    /// The forms that are read of each value.
    pub(super) forms: Vec<Vec<Form>>,
    pub(super) outputs: Vec<Form>,
}

impl<'g> Needs<'g> {
    pub(super) fn new(
        graph: &'g Graph,
        shape: BinShape,
        roles: &[InputRole],
    ) -> Result<Self, PackError> {
        let role = |name: &_| {
            graph.inputs().iter().zip(roles).find(|(own, _)| own.0 == *name).map(|it| *it.1)
        };
        let rows = BatchSplit::prove(graph, shape.rows(), |name| {
            (role(name)? != InputRole::Common).then_some(0)
        })?;
        let mut tokens = BatchSplit::at_inputs(graph, shape.positions, |name| {
            (role(name)? == InputRole::Tokens).then_some(1)
        });
        let (own, forms) = (vec![None; graph.value_count()], vec![Vec::new(); graph.value_count()]);
        let is_masked = vec![false; graph.value_count()];
        let mut needs = Self { graph, shape, rows, own, is_masked, forms, outputs: Vec::new() };
        for (&(_, input), &role) in graph.inputs().iter().zip(roles) {
            let is_whole = role == InputRole::Tokens && !graph.info(input).dtype().is_float();
            needs.is_masked[input.index()] = role == InputRole::Rows || is_whole;
        }
        for node in graph.nodes().iter().filter(|node| !node.inputs().is_empty()) {
            needs.follow(node, &mut tokens);
        }
        for output in graph.outputs() {
            let (value, own) = (output.value, graph.shape(output.value));
            if needs.rows.split(value) != Some(Layout::LEADING.rows) || own[0] != shape.rows() {
                return Err(PackError::Output(output.name.clone()));
            }
            let has_tokens =
                tokens.split(value) == Some(Layout::LEADING.tokens) && own[1] == shape.positions;
            needs.outputs.push(has_tokens.then_some(Layout::LEADING));
            needs.want(value, has_tokens.then_some(Layout::LEADING));
        }
        let mut unpacked = 0;
        for node in graph.nodes().iter().rev() {
            let is_output = graph.outputs().iter().any(|it| it.value == node.result());
            unpacked += usize::from(needs.pass_on(node) && !is_output);
            if unpacked > MOST_UNPACKED {
                return Err(PackError::Tokens(node.origin().name.to_string()));
            }
        }
        Ok(needs)
    }

    /// Finds where the result of `node` has its tokens, and whether it is to be computed packed.
    fn follow(&mut self, node: &Node, tokens: &mut BatchSplit<'_>) {
        let (x, value, info) = (node.inputs(), node.result(), self.graph.info(node.result()));
        let split = match node.op() {
            Op::Attention { .. } | Op::MaskedAttention { .. } => {
                Some(Split::of_axis(info.rank() - 2))
                    .filter(|&own| x[..3].iter().all(|&x| tokens.split(x) == Some(own)))
            }
            _ => tokens.follow(node).ok(),
        };
        tokens.splits[value.index()] = split;
        let is_wide = info.elements() > self.shape.rows() * self.shape.positions;
        let is_costly =
            info.dtype().is_float() && is_wide || x.iter().any(|x| self.own[x.index()].is_some());
        let layout = self.rows.split(value).zip(split).filter(|_| is_costly);
        self.own[value.index()] = layout
            .map(|(rows, tokens)| Layout { rows, tokens, keys: None })
            .filter(|&layout| matches!(self.packed(node, layout), Way::Copy(_) | Way::Attend(_)));
        let hands_on =
            self.own[value.index()].is_none() || node.op().is_elementwise() || node.op().is_view();
        self.is_masked[value.index()] = hands_on && x.iter().any(|x| self.is_masked[x.index()]);
    }

    fn want(&mut self, value: Value, form: Form) {
        let forms = &mut self.forms[value.index()];
        if !forms.contains(&form) {
            forms.push(form);
        }
    }

    /// Asks for what the forms of `node` are made from, and tells whether it is unpacked.
    fn pass_on(&mut self, node: &Node) -> bool {
        let (value, mut at, mut is_unpacked) = (node.result(), 0, false);
        if node.results().skip(1).any(|result| !self.forms[result.index()].is_empty()) {
            self.want(value, None);
        }
        while let Some(&form) = self.forms[value.index()].get(at) {
            match self.way(node, form) {
                Way::Copy(forms) | Way::Attend(forms) => {
                    node.inputs().iter().zip(forms).for_each(|(&x, form)| self.want(x, form))
                }
                Way::Pack => self.want(value, None),
                Way::PackSource => node.inputs().iter().for_each(|&x| self.want(x, None)),
                Way::Unpack(layout) => {
                    self.want(value, Some(layout));
                    is_unpacked = true;
                }
                Way::Select(layout, _) | Way::Sum(layout) => {
                    self.want(node.inputs()[0], Some(layout))
                }
            }
            at += 1;
        }
        is_unpacked
    }

    pub(super) fn way(&self, node: &Node, form: Form) -> Way {
        form.map_or_else(|| self.padded(node), |layout| self.packed(node, layout))
    }

    fn padded(&self, node: &Node) -> Way {
        let (graph, x, positions) = (self.graph, node.inputs(), self.shape.positions);
        let (plain, at) = (Way::Copy(vec![None; x.len()]), node.result().index());
        if let Some(layout) = self.own[at] {
            return if self.is_masked[at] { plain } else { Way::Unpack(layout) };
        }
        let layout = x.first().and_then(|&x| {
            self.own[x.index()].filter(|own| graph.shape(x)[own.tokens.axis] == positions)
        });
        let Some(layout @ Layout { tokens: Split { axis, .. }, .. }) = layout else { return plain };
        let one = |start| Way::Select(layout, SliceAxis::range(start, 1));
        match (node.op(), x) {
            (Op::Slice(axes), _) if axes[axis].len == 1 => one(axes[axis].start),
            (&Op::Gather { axis: own }, &[_, index])
                if own == axis && graph.info(index).elements() == 1 =>
            {
                let (start, len) = (graph.splat(index).map(|it| it.to_i128()), positions as i128);
                start
                    .filter(|start| (-len..len).contains(start))
                    .map_or(plain, |start| one(start.rem_euclid(len) as usize))
            }
            (Op::Reduce { op: ReduceOp::Sum, axes }, &[x])
                if axes.contains(&axis) && graph.info(x).dtype().is_float() =>
            {
                Way::Sum(layout)
            }
            _ => plain,
        }
    }

    /// The lengths of the factors of a layout.
    pub(super) fn lens(&self) -> [usize; 3] {
        [self.shape.rows(), self.shape.positions, self.shape.positions]
    }

    fn packed(&self, node: &Node, layout: Layout) -> Way {
        let (graph, x, shape) = (self.graph, node.inputs(), self.graph.shape(node.result()));
        let are_apart = layout.splits().zip(self.lens()).all(|(it, len)| shape[it.axis] == len);
        match node.op() {
            Op::Iota { .. } if are_apart => return Way::PackSource,
            Op::Attention { .. } | Op::MaskedAttention { .. } => {
                let (queries, keys) = (shape.len() - 2, Split::of_axis(shape.len() - 1));
                let is_own = layout.tokens == Split::of_axis(queries)
                    && layout.rows.axis < queries
                    && layout.keys.is_none()
                    && x[..3].iter().all(|&x| graph.shape(x)[queries] == self.shape.positions)
                    && x[1..3].iter().all(|x| self.own[x.index()] == Some(layout));
                if is_own {
                    let form = |at| Some(Layout { keys: (at > 2).then_some(keys), ..layout });
                    return Way::Attend((0..x.len()).map(form).collect());
                }
            }
            _ => {}
        }
        let each = layout.splits().zip(self.lens()).map(|(it, len)| self.operands(node, it, len));
        let Some(each) = each.collect::<Option<Vec<_>>>().filter(|_| !x.is_empty()) else {
            return Way::Pack;
        };
        let repeats = matches!(node.op(), Op::Broadcast(_));
        let form = |at: usize| {
            let mut tokens = each[1..].iter().filter_map(|splits| splits[at]);
            match (each[0][at], tokens.next(), tokens.next()) {
                (None, None, _) if self.rows.split(x[at]).is_none() => Some(None),
                (Some(rows), Some(tokens), keys)
                    if repeats || keys.is_some() == layout.keys.is_some() =>
                {
                    Some(Some(Layout { rows, tokens, keys }))
                }
                _ => None,
            }
        };
        let forms = (0..x.len()).map(form).collect::<Option<_>>();
        forms.map_or(if repeats && are_apart { Way::PackSource } else { Way::Pack }, Way::Copy)
    }

    /// Where each operand has the factor of `len` that the result has as `wanted`.
    fn operands(&self, node: &Node, wanted: Split, len: usize) -> Option<Vec<Option<Split>>> {
        if let Op::Reshape(to) = node.op() {
            let from = self.graph.shape(node.inputs()[0]);
            return Some(vec![Some(wanted.reshaped(len, to, from)?)]);
        }
        let mut all = links(self.graph, node).into_iter();
        let link =
            all.find(|it| it.result == AxisFlow::Axis(wanted.axis) && it.local_iota.is_none())?;
        Some(link.operands.iter().map(|axis| axis.map(|axis| Split { axis, ..wanted })).collect())
    }
}
