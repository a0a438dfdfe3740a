//! Weights of a few bits, in blocks that each have a scale. They are unpacked only where they are read.

use serigraph_core::DType;
use serigraph_graph::forms::unpacked;
use serigraph_graph::{BinaryOp, Blocks, Op, Value};

use super::{Results, one};
use crate::error::{Refusal, refuse};
use crate::file::narrow::Narrow;
use crate::node::context::Blocked;
use crate::node::{Node, resolve_axis};

type Built = Result<Value, Refusal>;

/// The numbers of `narrow` that lie along the last axis of `bytes`, as `float32` of `shape`.
fn numbers(n: &mut Node<'_, '_>, bytes: Value, narrow: &Narrow, shape: &[usize]) -> Built {
    let lines: usize = n.shape(bytes).iter().rev().skip(1).product();
    let len = shape.iter().product::<usize>().checked_div(lines).unwrap_or(0);
    let codes = unpacked(n, bytes, narrow.bits, narrow.is_signed, len)?;
    n.formula([codes], |[codes]| (codes - narrow.origin()).reshape(shape))
}

/// Makes 8-bit integers of those of the node's inputs that are narrower.
pub(super) fn widen_inputs(n: &mut Node<'_, '_>) -> Result<(), Refusal> {
    for position in 0..3 {
        let Some((bytes, narrow)) = n.optional(position).and_then(|x| Some((x, n.narrow(x)?)))
        else {
            continue;
        };
        let floats = numbers(n, bytes, narrow, &narrow.shape)?;
        let integers = n.cast(floats, if narrow.is_signed { DType::I8 } else { DType::U8 })?;
        n.replace_input(position, integers);
    }
    Ok(())
}

/// The matrix that a `DequantizeLinear` makes of `stored`, if a product could take it as it is. Its
/// other inputs have been widened, and checked.
pub(super) fn of_dequantized(
    n: &mut Node<'_, '_>,
    stored: Value,
) -> Result<Option<Blocked>, Refusal> {
    let (x, scales, size) = (n.input(0)?, n.input(1)?, n.count("block_size", Some(0), 0)?);
    if size == 0
        || n.rank(x) != 2
        || n.rank(scales) != 2
        || !matches!(n.dtype(x), DType::I8 | DType::U8)
    {
        return Ok(None);
    }
    let ([lines, len], by_depth) = (n.dims(x)?, n.axis(1, x)? == 0);
    let (bits, is_signed) = (n.narrow(stored).map_or(8, |it| it.bits), n.dtype(x).is_signed());
    let blocks = if by_depth { [lines.div_ceil(size), len] } else { [lines, len / size] };
    let is_whole = len.is_multiple_of(8 / bits) && (by_depth || len.is_multiple_of(size));
    if !is_whole || n.shape(scales) != blocks {
        return Ok(None);
    }
    let mut codes = n.reshape(stored, &[lines, len / (8 / bits)])?;
    if n.dtype(codes) == DType::I8 {
        codes = n.push(Op::BitCast(DType::U8), &[codes])?;
    }
    let zeros = match n.optional(2) {
        None if is_signed => None,
        given => {
            let given = given.map_or_else(|| n.filled(n.dtype(x), 0.0, &[]), Ok)?;
            let origin = i64::from(is_signed) << (bits - 1);
            let zeros =
                n.formula([given, scales], |[zeros, scales]| zeros.like(scales) + origin)?;
            Some(n.broadcast(zeros, &blocks)?)
        }
    };
    let mut operands = vec![codes];
    for setting in [scales].into_iter().chain(zeros) {
        operands.push(if by_depth { n.transpose_matrices(setting)? } else { setting });
    }
    Ok(Some(Blocked {
        blocks: Blocks { bits, size, by_depth, is_signed, may_round: false, is_transposed: false },
        operands,
    }))
}

/// `a · b` from the codes of `b`, if that was dequantised in blocks along its depth.
pub(super) fn product(n: &mut Node<'_, '_>, a: Value, b: Value) -> Result<Option<Value>, Refusal> {
    let node = n.graph().producer(b);
    let is_turned = matches!(node.op(), Op::Transpose(order) if order == &[1, 0]);
    let blocked = n.blocked(if is_turned { node.inputs()[0] } else { b });
    let suits = |it: &&Blocked| {
        it.blocks.by_depth != is_turned
            && n.dtype(it.operands[1]) == n.dtype(a)
            && n.rank(a) > 1
            && n.shape(a).last() == n.shape(b).first()
    };
    let Some(Blocked { blocks, operands }) = blocked.filter(suits).cloned() else {
        return Ok(None);
    };
    Ok(Some(n.push(Op::BlockMatMul(blocks), &[&[a], &operands[..]].concat())?))
}

fn bits(n: &Node<'_, '_>) -> Result<usize, Refusal> {
    match n.int("bits", 4) {
        bits @ (2 | 4 | 8) => Ok(bits as usize),
        other => refuse!("its `bits` is {other}, not 2, 4 or 8"),
    }
}

/// `MatMulNBits`, without its bias.
pub(super) fn matmul_bits(n: &mut Node<'_, '_>) -> Built {
    let ([a, codes, scales], bits) = (n.inputs()?, bits(n)?);
    let size = |name| n.count(name, None, 1);
    let (depth, columns, size) = (size("K")?, size("N")?, size("block_size")?);
    if n.optional(4).is_some() || n.flag("weight_prepacked", false) {
        refuse!("its weights are reordered for one kernel; quantise the model without that");
    }
    let (mut shape, count) = (n.shape(a), depth.div_ceil(size));
    if shape.pop() != Some(depth) {
        refuse!("its `K` is {depth}, but its input has shape {:?}", n.shape(a));
    }
    let a = if shape.is_empty() { n.insert_axis(a, 0)? } else { a };
    let mut operands = vec![a, n.reshape(codes, &[columns, count * size * bits / 8])?];
    for setting in [scales].into_iter().chain(n.optional(3)) {
        operands.push(match n.dtype(setting) {
            DType::U8 => n.reshape(setting, &[columns, count.div_ceil(8 / bits)])?,
            _ => n.formula([setting], |[setting]| setting.reshape(&[columns, count]).like(a))?,
        });
    }
    let may_round = n.int("accuracy_level", 0) == 4;
    let blocks =
        Blocks { bits, size, by_depth: false, is_signed: false, may_round, is_transposed: false };
    let product = n.push(Op::BlockMatMul(blocks), &operands)?;
    shape.push(columns);
    Ok(n.reshape(product, &shape)?)
}

/// The numbers of `shape` that `x` holds, or those at the flat `picks` of its first axis. Bytes that
/// are no narrow weight are padded at the end of each line.
fn picked(n: &mut Node<'_, '_>, x: Value, shape: &[usize], picks: Option<Value>) -> Built {
    let mut own = shape.to_vec();
    picks.iter().for_each(|&picks| own[0] = n.len(picks, 0));
    let pick = |n: &mut Node<'_, '_>, x: Value| picks.map_or(Ok(x), |picks| n.take(x, 0, &[picks]));
    let Some(narrow) = n.narrow(x) else {
        if n.dtype(x) != DType::U8 {
            refuse!("its codes must have 8 bits or fewer, and not be {}", n.dtype(x));
        }
        let (bytes, bits) = (pick(n, x)?, bits(n)?);
        let codes = unpacked(n, bytes, bits, false, shape[shape.len() - 1])?;
        return n.expect("codes", codes, &own);
    };
    let (each, per_byte) = (shape[1..].iter().product::<usize>(), 8 / narrow.bits);
    if narrow.shape != shape {
        refuse!("its codes have shape {:?}, but need {shape:?}", narrow.shape);
    }
    if !each.is_multiple_of(per_byte) {
        let all = numbers(n, x, narrow, shape)?;
        return pick(n, all);
    }
    let lines = n.reshape(x, &[shape[0], each / per_byte])?;
    let bytes = pick(n, lines)?;
    numbers(n, bytes, narrow, &own)
}

pub(super) fn gather(n: &mut Node<'_, '_>) -> Results {
    let ([codes, indices, scales], narrow) = (n.inputs()?, n.narrow(n.input(0)?));
    let mut shape = narrow.map_or_else(|| n.shape(codes), |narrow| narrow.shape.clone());
    let [gathered, blocked] = [("gather_axis", 0), ("quantize_axis", 1)]
        .map(|(name, default)| resolve_axis(n.int(name, default), shape.len()));
    let (gathered, blocked, size) = (gathered?, blocked?, n.count("block_size", Some(128), 1)?);
    if let Some(last) = shape.last_mut().filter(|_| narrow.is_none()) {
        *last *= 8 / bits(n)?;
    }
    let mut blocks = shape.clone();
    blocks[blocked] = shape[blocked].div_ceil(size);
    let (scales, flat) = (n.expect("scales", scales, &blocks)?, n.flatten(indices)?);
    let picks = (gathered == 0 && blocked != 0).then_some(flat);

    let mut y = picked(n, codes, &shape, picks)?;
    let zeros = n.optional(3).map(|zeros| picked(n, zeros, &blocks, picks)).transpose()?;
    if zeros.is_none() && narrow.is_none() {
        y = n.with_scalar(BinaryOp::Sub, y, f64::from(1 << (bits(n)? - 1)))?;
    }
    let factors = picks.map_or(Ok(scales), |picks| n.take(scales, 0, &[picks]))?;
    let factors = n.cast(factors, DType::F32)?;
    for (op, setting) in
        zeros.map(|it| (BinaryOp::Sub, it)).into_iter().chain([(BinaryOp::Mul, factors)])
    {
        let spread = n.repeat_each(setting, blocked, size.min(shape[blocked]))?;
        let spread = n.part(spread, blocked, 0, shape[blocked])?;
        y = n.binary(op, y, spread)?;
    }
    if picks.is_none() {
        y = n.take(y, gathered, &[flat])?;
    }
    let y = n.regroup(y, gathered..gathered + 1, &n.shape(indices))?;
    one(n.cast_like(y, scales))
}
