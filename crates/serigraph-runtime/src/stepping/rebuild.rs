//! Copies a decoder's graph, with its attentions over caches whose lengths are data.

use std::sync::Arc;

use foldhash::HashMap;
use serigraph_core::{DType, Scalar, Tensor, TensorInfo};
use serigraph_graph::passes::{prune, subgraph};
use serigraph_graph::{
    Attending, BinaryOp, Builder, Graph, GraphError, Node, Op, Origin, Real, SliceAxis, Value,
};

use super::interface::{PastKind, Role};
use super::probe::Sizes;
use super::sites::{self, Site};
use super::span::Span;
use super::{Gives, Unsuited, unsuited};

/// Where a row's past lies in a cache: head `h` of `heads` starts at `base · heads + h · stride + skip`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    pub base: usize,
    pub stride: usize,
    pub skip: usize,
    pub len: usize,
}

/// One row of a step's first input.
#[derive(Clone, Copy, Debug, Default)]
pub struct Places {
    pub own: Place,
    pub cross: Place,
    /// The token whose logits are wanted, if only one's are.
    pub token: usize,
}

pub const PLACE_COLUMNS: usize = 9;

impl Places {
    pub fn columns(self) -> impl Iterator<Item = i64> {
        let both = [self.own, self.cross].map(|it| [it.base, it.stride, it.skip, it.len]);
        both.into_iter().flatten().chain([self.token]).map(|number| number as i64)
    }
}

/// Column `at` of the places, as `[rows, 1]`.
pub(super) fn column(b: &mut Builder, at: usize) -> Result<Value, GraphError> {
    b.slice_axis(b.graph().inputs()[0].1, 1, SliceAxis::range(at, 1))
}

/// The same decoder at a shorter past. Where the two differ, a number follows from the past's length.
#[derive(Clone, Copy)]
pub(super) struct Earlier<'a> {
    pub(super) graph: &'a Graph,
    pub(super) past: usize,
}

pub(super) struct Rebuilt {
    pub(super) graph: Graph,
    /// Whether it uses each of the model's inputs.
    pub(super) reads: Vec<bool>,
    /// Whether any number followed from the past's length.
    pub(super) is_shifted: bool,
}

/// A value of the graph, and the same of the earlier one.
type Pair = (Value, Value);

struct Rebuilder<'a> {
    span: &'a Span,
    graph: &'a Graph,
    earlier: Earlier<'a>,
    sizes: Sizes,
    sites: [HashMap<Value, Site<'a>>; 2],
    b: Builder,
    made: HashMap<Pair, Value>,
    /// The input for each of the model's that the span reads.
    inputs: Vec<Option<Value>>,
    reads: Vec<bool>,
    /// What each past has added to it.
    added: HashMap<usize, Value>,
    is_shifted: bool,
}

impl Rebuilt {
    pub(super) fn new(
        span: &Span,
        graph: &Graph,
        sizes: Sizes,
        earlier: Option<Earlier<'_>>,
        gives: Gives,
    ) -> Result<Self, Unsuited> {
        let (interface, mut b) = (&*span.interface, Builder::with_capacity(graph.nodes().len()));
        let earlier = earlier.unwrap_or(Earlier { graph, past: sizes.past });
        b.input("serigraph::places", TensorInfo::new(DType::I64, [sizes.rows, PLACE_COLUMNS])?)?;
        let mut inputs = Vec::new();
        for ((name, value), (role, &is_read)) in
            graph.inputs().iter().zip(interface.roles.iter().zip(&span.reads))
        {
            let info = match (role, graph.info(*value)) {
                (&Role::Past(at), info) if interface.pasts[at].kind != PastKind::State => {
                    TensorInfo::new(info.dtype(), [1, info.shape()[3]])?
                }
                (_, info) => info.clone(),
            };
            inputs.push(is_read.then(|| b.input(name.clone(), info)).transpose()?);
        }
        let (sites, reads) = (
            [graph, earlier.graph].map(|it| sites::find(it, interface)),
            vec![false; inputs.len()],
        );
        let (made, added) = Default::default();
        let mut own = Rebuilder {
            span,
            graph,
            earlier,
            sizes,
            sites,
            b,
            made,
            inputs,
            reads,
            added,
            is_shifted: false,
        };
        own.outputs(gives)?;
        Ok(Self { graph: prune(own.b.finish()), reads: own.reads, is_shifted: own.is_shifted })
    }
}

impl Rebuilder<'_> {
    fn outputs(&mut self, gives: Gives) -> Result<(), Unsuited> {
        let (interface, outputs) = (&*self.span.interface, self.graph.outputs());
        // The model's own lengths also place its new tokens.
        let whole = self.sites[0].values().filter(|site| site.is_whole());
        for lengths in Vec::from_iter(whole.map(|site| site.node.inputs()[4])) {
            let own = self.lengths(0)?;
            self.made.insert((lengths, lengths), own);
        }
        let pair = |at: usize| (outputs[at].value, self.earlier.graph.outputs()[at].value);
        let (pairs, logits) =
            (Vec::from_iter((0..outputs.len()).map(pair)), interface.logits.unwrap_or(0));
        let value = self.value(pairs[logits])?;
        if !matches!(*self.b.graph().shape(value), [rows, tokens, (1..)] if [rows, tokens] == [self.sizes.rows, self.sizes.tokens])
        {
            return unsuited("it does not give logits for each token");
        }
        let kept = interface.pasts.iter().filter(|past| past.kind != PastKind::Cross);
        let wanted = match gives {
            Gives::Outputs => Vec::from_iter(0..outputs.len()),
            _ => [logits].into_iter().chain(kept.filter_map(|past| past.output)).collect(),
        };
        for at in wanted {
            let past = interface
                .pasts
                .iter()
                .position(|it| it.output == Some(at) && it.kind == PastKind::Growing);
            let value = match past.map(|past| (past, self.added.get(&past))) {
                Some((past, Some(&new))) => self.b.cast(new, interface.pasts[past].dtype)?,
                Some(_) => {
                    return unsuited(format!(
                        "no attention that Serigraph knows reads `{}`",
                        outputs[at].name
                    ));
                }
                None if at == logits && gives != Gives::Outputs => {
                    self.b.cast(value, DType::F32)?
                }
                None => self.value(pairs[at])?,
            };
            self.b.output(outputs[at].name.clone(), value)?;
        }
        Ok(())
    }

    /// The operands of a node of graph number `which` that its copy needs.
    fn operands(&self, which: usize, node: &Node) -> Vec<Value> {
        let Some(site) = self.sites[which].get(&node.result()) else {
            return node.inputs().to_vec();
        };
        let sinks = node.inputs().get(8).filter(|_| site.is_whole()).copied();
        [node.inputs()[0]]
            .into_iter()
            .chain(site.cache.iter().filter_map(|it| it.new))
            .chain(sinks)
            .collect()
    }

    fn value(&mut self, wanted: Pair) -> Result<Value, Unsuited> {
        let mut pending = vec![wanted];
        while let Some(pair) = pending.pop() {
            if self.made.contains_key(&pair) {
                continue;
            }
            let (node, other) = (self.graph.producer(pair.0), self.earlier.graph.producer(pair.1));
            let (own, theirs) = (self.operands(0, node), self.operands(1, other));
            if own.len() != theirs.len() {
                return differs(node);
            }
            let operands = Vec::from_iter(own.into_iter().zip(theirs));
            match operands
                .iter()
                .map(|pair| self.made.get(pair).copied())
                .collect::<Option<Vec<_>>>()
            {
                Some(x) => {
                    self.b.set_origin(node.origin().clone());
                    let value = self.node(node, other, &x)?;
                    self.made.insert(pair, value);
                }
                None => pending.extend([pair].into_iter().chain(operands.into_iter().rev())),
            }
        }
        Ok(self.made[&wanted])
    }

    fn input(&mut self, at: usize) -> Result<Value, Unsuited> {
        self.reads[at] = true;
        self.inputs[at].map_or_else(|| unsuited("what it reads changes with its sizes"), Ok)
    }

    fn node(&mut self, node: &Node, other: &Node, x: &[Value]) -> Result<Value, Unsuited> {
        if let Some(site) = self.sites[0].get(&node.result()) {
            return self.attention(&Site { ..*site }, x);
        }
        let longer = self.sizes.past as i128 - self.earlier.past as i128;
        match (node.op(), other.op()) {
            (Op::Input { name, .. }, _) => {
                let at = self.graph.inputs().iter().position(|(own, _)| own == name).unwrap_or(0);
                match self.span.interface.roles[at] {
                    Role::Past(past) if self.span.interface.pasts[past].kind == PastKind::State => {
                    }
                    Role::Past(_) | Role::EncoderStates | Role::EncoderMask => {
                        return unsuited(format!(
                            "no attention that Serigraph knows reads `{name}`"
                        ));
                    }
                    _ => {}
                }
                self.input(at)
            }
            (Op::Constant(own), Op::Constant(theirs)) if own != theirs => {
                let mut pairs = own.scalars().zip(theirs.scalars());
                let follows = pairs.all(|(a, b)| a.to_f64() - b.to_f64() == longer as f64);
                if !follows || own.info() != theirs.info() {
                    return differs(node);
                }
                let (shift, own) = (self.shift()?, self.b.push(node.op().clone(), &[])?);
                let shift = self.b.cast_like(shift, own)?;
                Ok(self.b.binary(BinaryOp::Add, own, shift)?)
            }
            (Op::Slice(own), Op::Slice(theirs))
                if own != theirs
                    && own.iter().map(|it| it.len).eq(theirs.iter().map(|it| it.len)) =>
            {
                let (mut sliced, mut axes) = (x[0], own.clone());
                for (axis, (own, theirs)) in
                    own.iter().zip(theirs).enumerate().filter(|(_, (a, b))| a != b)
                {
                    if own.step != 1 || own.start as i128 - theirs.start as i128 != longer {
                        return differs(node);
                    }
                    let (shift, offsets) = (self.shift()?, self.b.iota(DType::I64, &[own.len], 0)?);
                    let first = self.b.with_scalar(BinaryOp::Add, shift, own.start as f64)?;
                    let picks = self.b.binary(BinaryOp::Add, offsets, first)?;
                    (sliced, axes[axis].start) =
                        (self.b.push(Op::Gather { axis }, &[sliced, picks])?, 0);
                }
                Ok(self.b.push(Op::Slice(axes), &[sliced])?)
            }
            // What is as long as the whole text must come from a mask, which is padded to this length.
            (own, theirs)
                if own.primitive() == theirs.primitive()
                    && (own == theirs || self.is_from_mask(node)) =>
            {
                Ok(self.b.copy(self.graph, node, x)?)
            }
            _ => differs(node),
        }
    }

    /// Whether `node` works on the mask alone, as one that counts positions in it does.
    fn is_from_mask(&self, node: &Node) -> bool {
        let part = subgraph(self.graph, node.result());
        let role = |name: &serigraph_core::TensorId| {
            let at = self.graph.inputs().iter().position(|(own, _)| own == name);
            at.map(|at| self.span.interface.roles[at])
        };
        part.is_ok_and(
            |part| matches!(part.inputs(), [(name, _)] if role(name) == Some(Role::Mask)),
        )
    }

    /// The true length of the one row's past, less that of the graph.
    fn shift(&mut self) -> Result<Value, GraphError> {
        self.is_shifted = true;
        let lengths = self.lengths(0)?;
        let length = self.b.reshape(lengths, &[])?;
        self.b.with_scalar(BinaryOp::Sub, length, self.sizes.past as f64)
    }

    /// Those of the place whose columns start at `first`.
    fn lengths(&mut self, first: usize) -> Result<Value, GraphError> {
        let lengths = column(&mut self.b, first + 3)?;
        self.b.reshape(lengths, &[self.sizes.rows])
    }

    fn starts(&mut self, first: usize, heads: usize) -> Result<Value, GraphError> {
        let b = &mut self.b;
        b.set_origin(Origin::new("serigraph::places", Default::default()));
        let [base, stride, skip] =
            [column(b, first)?, column(b, first + 1)?, column(b, first + 2)?];
        let (base, head) = (
            b.with_scalar(BinaryOp::Mul, base, heads as f64)?,
            b.iota(DType::I64, &[1, heads], 1)?,
        );
        let (first, offset) =
            (b.binary(BinaryOp::Add, base, skip)?, b.binary(BinaryOp::Mul, head, stride)?);
        b.binary(BinaryOp::Add, first, offset)
    }

    /// `x` has the copies of its [`operands`](Self::operands).
    fn attention(&mut self, site: &Site<'_>, x: &[Value]) -> Result<Value, Unsuited> {
        let (Sizes { rows, tokens, past, .. }, node) = (self.sizes, site.node);
        let [keys, values] = site.cache.map(|it| &self.span.interface.pasts[it.past]);
        let (dtype, is_cross) = (self.b.graph().info(x[0]).dtype(), keys.kind == PastKind::Cross);
        let first = if is_cross { 4 } else { 0 };
        let (starts, lengths) = (self.starts(first, keys.heads())?, self.lengths(first)?);
        let cache = [self.input(keys.input)?, self.input(values.input)?];
        let b = &mut self.b;
        b.set_origin(node.origin().clone());
        let heads = b.graph().info(x[0]).elements() / (rows * tokens * keys.shape[3]).max(1);
        let q = b.reshape(x[0], &[rows, heads, tokens, keys.shape[3]])?;
        let mut empty = |shape: &[usize]| {
            b.constant(Tensor::from_fn(TensorInfo::new(dtype, shape)?, |_| Scalar::Int(0))?)
        };
        let (mut bias, mut sinks) = (empty(&[1, 0])?, empty(&[0])?);
        let new = match is_cross {
            true => [
                empty(&[rows, keys.heads(), 0, keys.shape[3]])?,
                empty(&[rows, keys.heads(), 0, values.shape[3]])?,
            ],
            false => [b.cast(x[1], dtype)?, b.cast(x[2], dtype)?],
        };
        let longest = if is_cross { keys.capacity.unwrap_or(LONGEST_ENCODING) } else { past };
        let how = match *node.op() {
            Op::CachedAttention(how) => {
                sinks = x[3];
                Attending { longest, ..how }
            }
            Op::Attention { scale, .. } | Op::MaskedAttention { scale, .. } => {
                let mask = self.span.masks.get(&site.cache[0].past).cloned().unwrap_or_default();
                if let Some(table) = mask.bias {
                    let table = b.push(Op::Constant(Arc::clone(&table)), &[])?;
                    bias = b.cast(table, dtype)?;
                }
                Attending { scale, cap: Real(0.0), window: mask.window, longest }
            }
            _ => return differs(node),
        };
        for (cached, &new) in site.cache.iter().zip(&x[1..]).filter(|_| !is_cross) {
            self.added.insert(cached.past, new);
        }
        let operands = [q, cache[0], cache[1], starts, lengths, new[0], new[1], bias, sinks];
        let mixed = b.push(Op::CachedAttention(how), &operands)?;
        Ok(b.reshape(mixed, self.graph.shape(node.result()))?)
    }
}

/// No encoder gives more tokens.
const LONGEST_ENCODING: usize = 1 << 17;

fn differs<T>(node: &Node) -> Result<T, Unsuited> {
    unsuited(format!("its node `{}` depends on the past's length", node.origin().name))
}
