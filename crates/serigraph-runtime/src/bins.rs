//! Deals padded rows to bins of about equally many tokens, and makes the inputs of a packed graph.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use serigraph_compiler::CompileError;
use serigraph_core::{Scalar, TensorId, TensorInfo};
use serigraph_graph::Graph;
use serigraph_onnx::{Given, TensorSpec};
use serigraph_options::SessionOptions;
use serigraph_sharding::internal::{BinShape, InputRole, PackError, pack_rows};

use crate::input::Values;
use crate::{Error, Source};

/// A bin has no more rows, and its slots come in groups of this many, so that batches share their programs.
const MOST_SLOTS: usize = 64;
const SLOT_STEP: usize = 16;

/// A bin has no more tokens, unless its rows are long.
const USUAL_TOKENS: usize = 256;

/// Starting a bin costs as much as so many tokens. Its mask doubles their cost at this many.
const FIXED_TOKENS: f64 = 24.0;
const MASK_TOKENS: f64 = 4096.0;

/// The counts of bins that are tried.
const TRIES: usize = 12;

/// What a kind of work asks of its bins.
#[derive(Clone, Copy)]
pub struct Sizing {
    /// Their count is a multiple of this, if there are rows enough.
    pub multiple: usize,
    /// Their tokens are a multiple of this.
    pub step: usize,
    /// How many of the longest rows one may hold.
    pub longest_rows: usize,
}

impl Sizing {
    /// The most tokens of a bin, where no row has more than `longest`.
    pub fn most_tokens(self, longest: usize) -> usize {
        (self.longest_rows * longest).max(USUAL_TOKENS).next_multiple_of(self.step)
    }
}

/// The inputs of a batch, as the mask that marks their padding sees them.
pub struct Masked {
    /// The position of the mask among them.
    pub mask: usize,
    pub rows: usize,
    pub positions: usize,
    pub roles: Arc<[InputRole]>,
}

impl Masked {
    /// `None` if the rows are too few or too short to have padding.
    pub fn new<'a>(
        name: &str,
        inputs: impl Iterator<Item = (&'a TensorSpec, &'a TensorInfo)>,
        options: &SessionOptions,
    ) -> Result<Option<Self>, Error> {
        let (inputs, refusal) = (Vec::from_iter(inputs), |why: String| Error::Padding(why));
        let mask = inputs.iter().position(|(spec, _)| spec.name().as_str() == name);
        let mask = mask.ok_or_else(|| refusal(format!("the model has no input `{name}`")))?;
        let &[rows, positions] = inputs[mask].1.shape() else {
            return Err(refusal(format!("`{name}` is {}, not [rows, tokens]", inputs[mask].1)));
        };
        if !options.row_axes().is_empty() {
            return Err(refusal("`rowAxes` is set".into()));
        }
        // Another input may have as long an axis by chance, as a decoder's tokens beside an encoder's.
        let axis = |spec: &'a TensorSpec| spec.dims().and_then(|dims| dims.get(1));
        let is_alike = |spec: &'a TensorSpec| {
            let own = spec.name().as_str();
            own != name
                && own.starts_with("decoder") == name.starts_with("decoder")
                && (axis(spec) == axis(inputs[mask].0) || own.ends_with("input_ids"))
        };
        let role = |&(spec, info): &(&'a TensorSpec, &TensorInfo)| match *info.shape() {
            [own, len, ..] if [own, len] == [rows, positions] && is_alike(spec) => {
                InputRole::Tokens
            }
            [own, ..] if own == rows => InputRole::Rows,
            _ => InputRole::Common,
        };
        let roles = Arc::<[_]>::from_iter(inputs.iter().map(role));
        if !roles.contains(&InputRole::Tokens) {
            return Err(refusal(format!("no other input has the rows and tokens of `{name}`")));
        }
        Ok((rows > 0 && positions > 1).then_some(Self { mask, rows, positions, roles }))
    }
}

/// Some rows of a batch, in bins.
pub struct Bins {
    pub shape: BinShape,
    pub rows: Range<usize>,
    /// Whether each position of each of those rows is a token.
    is_token: Vec<bool>,
    /// The rows of each bin, counted from the first of `rows`.
    members: Vec<Vec<usize>>,
}

/// `order`, the longest first, each in the emptiest of `count` bins, and the most tokens that one then has.
fn deal(order: &[(usize, usize)], count: usize) -> (Vec<Vec<usize>>, usize) {
    let mut emptiest = BinaryHeap::from_iter((0..count).map(|bin| Reverse((0, bin))));
    let (mut members, mut most) = (vec![Vec::new(); count], 0);
    for &(len, row) in order {
        let Reverse((tokens, bin)) = emptiest.pop().expect("there are slots enough");
        members[bin].push(row);
        most = most.max(tokens + len);
        emptiest.extend((members[bin].len() < MOST_SLOTS).then_some(Reverse((tokens + len, bin))));
    }
    (members, most)
}

impl Bins {
    /// For `rows` whose part of a mask of type `info` is `mask`. Without that, they have no padding.
    pub fn new(rows: Range<usize>, info: &TensorInfo, mask: Option<&[u8]>, sizing: Sizing) -> Self {
        let (positions, count) = (info.shape()[1], rows.len());
        let is_set = |at| mask.is_none_or(|it| Scalar::read(info.dtype(), it, at).to_f64() != 0.0);
        let is_token = Vec::from_iter((0..count * positions).map(is_set));
        let shape = BinShape { bins: 0, slots: 0, positions, tokens: 0 };
        let mut own = Self { shape, rows, is_token, members: Vec::new() };
        let mut order = Vec::from_iter((0..count).map(|row| (own.computed(row).count(), row)));
        order.sort_by_key(|&(len, _)| Reverse(len));
        let (total, most) =
            (order.iter().map(|it| it.0).sum::<usize>(), sizing.most_tokens(order[0].0));
        let fewest = total.div_ceil(most).max(count.div_ceil(MOST_SLOTS));
        let counts = (0..TRIES).map(|at| fewest + (at * fewest).div_ceil(TRIES / 2).max(at));
        let tried = counts.chain([count]).filter_map(|wanted| {
            let rounds = wanted.min(count).next_multiple_of(sizing.multiple);
            let (members, tokens) = deal(&order, rounds.min(count));
            let tokens = tokens.next_multiple_of(sizing.step);
            let each = tokens as f64 * (1.0 + tokens as f64 / MASK_TOKENS) + FIXED_TOKENS;
            (tokens <= most).then_some((rounds as f64 * each, members, tokens))
        });
        let (_, members, tokens) =
            tried.min_by(|a, b| a.0.total_cmp(&b.0)).expect("a bin for each row will do");
        let slots = members.iter().map(Vec::len).max().unwrap_or(0).next_multiple_of(SLOT_STEP);
        (own.shape, own.members) =
            (BinShape { bins: members.len(), slots, positions, tokens }, members);
        own
    }

    /// Gives them the largest shape that such rows could come to, to plan for.
    pub fn enlarge(&mut self, sizing: Sizing) {
        let (rows, shape) = (self.rows.len(), &mut self.shape);
        let each = rows.div_ceil(sizing.multiple);
        shape.tokens = sizing
            .most_tokens(shape.positions)
            .min((each * shape.positions).next_multiple_of(sizing.step));
        shape.slots = rows.min(MOST_SLOTS).next_multiple_of(SLOT_STEP);
    }

    /// Whether each position of a row of the batch is a token.
    pub fn tokens_of(&self, row: usize) -> &[bool] {
        &self.is_token[(row - self.rows.start) * self.shape.positions..][..self.shape.positions]
    }

    /// The positions that are computed of one of its rows. A row with no token still has outputs.
    fn computed(&self, row: usize) -> impl Iterator<Item = usize> {
        let own = self.tokens_of(self.rows.start + row);
        let is_empty = !own.contains(&true);
        (0..own.len()).filter(move |&at| own[at] || is_empty && at == 0)
    }

    /// The row of the batch that a `slot`, counted through all the bins, holds.
    pub fn row(&self, slot: usize) -> Option<usize> {
        let own = self.members[slot / self.shape.slots].get(slot % self.shape.slots);
        own.map(|row| self.rows.start + row)
    }

    /// The slot and the position of each token of a `bin`, up to its fillers.
    pub fn places(&self, bin: usize) -> impl Iterator<Item = [usize; 2]> {
        let rows = self.members[bin].iter().enumerate();
        rows.flat_map(|(slot, &row)| self.computed(row).map(move |position| [slot, position]))
    }

    /// The tokens of all its rows.
    pub fn tokens(&self) -> usize {
        (0..self.shape.bins).map(|bin| self.places(bin).count()).sum()
    }

    /// The type of each input with these `roles`, and then of each table.
    pub fn infos<'a>(
        &self,
        inputs: impl Iterator<Item = &'a TensorInfo>,
        roles: &[InputRole],
    ) -> Result<Vec<TensorInfo>, Error> {
        let binned = |(info, role): (&TensorInfo, &InputRole)| match role {
            InputRole::Common => Ok(info.clone()),
            _ => {
                let shape = [&[self.shape.bins, self.shape.slots], &info.shape()[1..]].concat();
                Ok(TensorInfo::new(info.dtype(), shape)?)
            }
        };
        let tables = self.shape.tables().map_err(CompileError::from)?.map(Ok);
        inputs.zip(roles).map(binned).chain(tables).collect()
    }

    /// Fills `bytes` from `offset` on in a binned input whose rows have `size` bytes, and which `read`
    /// reads as it was given.
    fn read_input(
        &self,
        size: usize,
        offset: usize,
        bytes: &mut [u8],
        read: impl Fn(usize, &mut [u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        pieces(offset, bytes.len(), size).try_for_each(|(slot, start, own)| {
            let row = self.row(slot).or_else(|| self.row(slot - slot % self.shape.slots));
            read(row.expect("no bin is empty") * size + start, &mut bytes[own])
        })
    }

    /// The same for one of the tables, by its number.
    fn read_table(&self, table: usize, offset: usize, bytes: &mut [u8]) {
        let BinShape { slots, positions, tokens, .. } = self.shape;
        let len = [tokens, tokens, slots * positions, slots][table];
        for (bin, start, own) in pieces(offset, bytes.len(), len * size_of::<i64>()) {
            let (used, places) = (self.members[bin].len(), || self.places(bin));
            let mut values = vec![-1i64; len];
            match table {
                0 | 1 => {
                    let filler = [slots, places().next().unwrap_or_default()[1]];
                    let all = places().chain(std::iter::repeat(filler));
                    values.iter_mut().zip(all).for_each(|(to, place)| *to = place[table] as i64);
                }
                2 => {
                    for ([slot, position], token) in places().zip(0..) {
                        values[slot * positions + position] = token;
                    }
                    (used..slots)
                        .for_each(|slot| values.copy_within(..positions, slot * positions));
                }
                _ => values = (0..slots).map(|it| if it < used { it as i64 } else { 0 }).collect(),
            }
            bytes[own.clone()]
                .copy_from_slice(&bytemuck::cast_slice(&values)[start..][..own.len()]);
        }
    }
}

/// An input with rows, or a table, as a packed graph reads it.
pub enum Binned<'a> {
    Input { bins: &'a Bins, name: &'a TensorId, values: Values<'a>, size: usize },
    Table(&'a Bins, usize),
}

impl Source for Binned<'_> {
    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        match *self {
            Self::Input { bins, name, values, size } => {
                let read = |at, bytes: &mut [u8]| values.read_at(name, at, bytes);
                bins.read_input(size, offset as usize, bytes, read).map_err(io::Error::other)?;
            }
            Self::Table(bins, table) => bins.read_table(table, offset as usize, bytes),
        }
        Ok(())
    }
}

/// Cuts `len` bytes from `offset` at each multiple of `size`. Gives each piece's unit, where it starts
/// in that, and where it lies in the bytes.
pub(crate) fn pieces(
    offset: usize,
    len: usize,
    size: usize,
) -> impl Iterator<Item = (usize, usize, Range<usize>)> {
    let units = if len == 0 { 0..0 } else { offset / size..(offset + len).div_ceil(size) };
    units.map(move |unit| {
        let [start, end] = [unit, unit + 1].map(|it| (it * size).clamp(offset, offset + len));
        (unit, start - unit * size, start - offset..end - offset)
    })
}

/// What the model is imported for, where `binned` inputs have these `roles`.
pub fn padded<'a>(binned: &[Given<'a>], roles: &[InputRole]) -> Result<Vec<Given<'a>>, Error> {
    let padded = |(given, role): (&Given<'a>, &InputRole)| match (role, given.info().shape()) {
        (InputRole::Rows | InputRole::Tokens, [bins, slots, rest @ ..]) => {
            let shape = [&[bins * slots], rest].concat();
            Ok(Given::Shape(TensorInfo::new(given.info().dtype(), shape)?))
        }
        _ => Ok(given.clone()),
    };
    binned.iter().zip(roles).map(padded).collect()
}

/// As [`pack_rows`], with the runtime's errors.
pub fn pack(
    graph: &Graph,
    shape: BinShape,
    roles: &[InputRole],
    are_summed: bool,
) -> Result<Graph, Error> {
    pack_rows(graph, shape, roles, are_summed).map_err(|error| match error {
        PackError::Graph(error) => CompileError::from(error).into(),
        other => Error::Padding(crate::words::printable(&other.to_string())),
    })
}
