//! The shape rule of each primitive.

use serigraph_core::{DType, TensorInfo};
use smallvec::{SmallVec, smallvec};

use crate::{
    BinaryOp, Blocks, Check, Fault, Graph, Op, Padding, ReduceOp, SliceAxis, UnaryOp, Window,
};

type Rule<T> = Result<T, &'static str>;

const OVERFLOW: &str = "a size overflows";
const MISSHAPEN_GRADIENT: &str = "the gradient must have the shape of the forward result";

fn require(holds: bool, reason: &'static str) -> Rule<()> {
    if holds { Ok(()) } else { Err(reason) }
}

pub(crate) fn refuse(op: &Op, operands: &[&TensorInfo], reason: &str) -> Fault {
    let operands = operands.iter().map(|&info| info.clone()).collect();
    Fault::Operands { op: op.label().into(), operands, reason: reason.into() }
}

type Shape = SmallVec<[usize; 4]>;

/// The types of `op`'s results.
pub(crate) fn infer(op: &Op, operands: &[&TensorInfo]) -> Result<SmallVec<[TensorInfo; 1]>, Fault> {
    let refuse = |reason| refuse(op, operands, reason);
    if let Op::Loop { body, .. } = op {
        return counted_loop(body, operands).map(Into::into).map_err(refuse);
    }
    let (dtype, shape) = single(op, operands).map_err(refuse)?;
    Ok([TensorInfo::of_shape(dtype, &shape)?].into())
}

fn single(op: &Op, operands: &[&TensorInfo]) -> Rule<(DType, Shape)> {
    let like = |info: &TensorInfo| (info.dtype(), Shape::from_slice(info.shape()));
    let has_axis = |x: &TensorInfo, axis: usize| require(axis < x.rank(), "no such axis");
    let floats = |x: &TensorInfo| require(x.dtype().is_float(), "it takes floats");
    if let (Some(reduction), [x, ..]) = (reduction(op), operands) {
        binary(reduction.binary(), x.dtype())?;
    }
    Ok(match (op, operands) {
        (Op::Input { info, .. } | Op::Parameter { info, .. }, []) => like(info),
        (Op::Constant(tensor), []) => like(tensor.info()),
        (Op::Iota { info, axis }, []) => has_axis(info, *axis).map(|()| like(info))?,
        (Op::Unary(op), [x]) => unary(*op, x.dtype()).map(|()| like(x))?,
        (Op::Binary(op), [a, b]) => {
            require(a == b, "the operands need one type and shape")?;
            (binary(*op, a.dtype())?, Shape::from_slice(a.shape()))
        }
        (Op::Cast(dtype), [x]) => (*dtype, Shape::from_slice(x.shape())),
        (Op::Select, [condition, a, b]) => {
            require(condition.dtype() == DType::Bool, "the condition must be bool")?;
            require(a == b && a.shape() == condition.shape(), "the choices must be alike")?;
            like(a)
        }
        (Op::Reduce { axes, .. }, [x]) => {
            require(axes.is_sorted_by(|a, b| a < b), "the axes must ascend")?;
            let mut shape = Shape::from_slice(x.shape());
            for &axis in axes {
                *shape.get_mut(axis).ok_or("no such axis")? = 1;
            }
            (x.dtype(), shape)
        }
        (Op::Scan { axis, .. }, [x]) => has_axis(x, *axis).map(|()| like(x))?,
        (Op::Reshape(shape), [x]) => {
            let count = shape.iter().try_fold(1usize, |count, &dim| count.checked_mul(dim));
            require(count == Some(x.elements()), "the new shape has another element count")?;
            (x.dtype(), Shape::from_slice(shape))
        }
        (Op::Transpose(order), [x]) => {
            let mut sorted = Shape::from_slice(order);
            sorted.sort_unstable();
            require(sorted.into_iter().eq(0..x.rank()), "the order must name each axis once")?;
            (x.dtype(), order.iter().map(|&axis| x.shape()[axis]).collect())
        }
        (Op::Broadcast(shape), [x]) => {
            let grow = |len, &to: &usize| {
                require(len == to || len == 1, "only size 1 repeats").and(Ok(to))
            };
            (x.dtype(), per_axis(x.shape(), shape, grow)?)
        }
        (Op::Slice(axes), [x]) => (x.dtype(), per_axis(x.shape(), axes, sliced)?),
        (Op::Pad(paddings), [x, fill]) => {
            require(**fill == TensorInfo::scalar(x.dtype()), "it pads with a like scalar")?;
            (x.dtype(), per_axis(x.shape(), paddings, padded)?)
        }
        (Op::Concat { axis }, [first, rest @ ..]) => {
            has_axis(first, *axis)?;
            let mut shape = Shape::from_slice(first.shape());
            for part in rest {
                require(alike_but_for(first, part, *axis), "parts may differ only on the axis")?;
                shape[*axis] = shape[*axis].checked_add(part.shape()[*axis]).ok_or(OVERFLOW)?;
            }
            (first.dtype(), shape)
        }
        (Op::Gather { axis }, [data, indices @ ..]) => {
            (data.dtype(), gathered(data, indices, *axis)?)
        }
        (Op::Scatter { axis, .. }, [data, updates, indices @ ..]) => {
            let expected = (data.dtype(), gathered(data, indices, *axis)?);
            require(like(updates) == expected, "the updates do not match the indices")?;
            like(data)
        }
        (Op::MatMul, [a, b]) => (numbers(a, b)?, matmul(a.shape(), b.shape())?),
        (Op::Conv { windows, groups }, [x, w]) => {
            (numbers(x, w)?, conv(x.shape(), w.shape(), windows, *groups)?)
        }
        (Op::WindowReduce { windows, .. }, [x]) => (x.dtype(), per_axis(x.shape(), windows, slid)?),
        (Op::Sort { axis, .. }, [x]) => (has_axis(x, *axis).and(Ok(DType::I64))?, like(x).1),
        (Op::Random { dtype, .. }, [counter]) => {
            require(counter.dtype() == DType::I64, "the counter must be int64")?;
            require(dtype.is_float(), "it draws floats")?;
            (*dtype, Shape::from_slice(counter.shape()))
        }
        (Op::DynamicSlice { axis, len }, [x, start]) => {
            fits(x, *axis, *len, start)?;
            let mut shape = Shape::from_slice(x.shape());
            shape[*axis] = *len;
            (x.dtype(), shape)
        }
        (Op::DynamicUpdate { axis }, [x, update, start]) => {
            has_axis(x, *axis)?;
            require(alike_but_for(x, update, *axis), "the update may differ only on the axis")?;
            fits(x, *axis, update.shape()[*axis], start).map(|()| like(x))?
        }
        (Op::Softmax { axis, .. } | Op::Normalize { axis, .. }, [x]) => {
            floats(x).and(has_axis(x, *axis)).map(|()| like(x))?
        }
        (Op::Attention { .. }, [q, k, v, mask @ ..]) if mask.len() <= 1 => {
            like_floats(operands)?;
            (q.dtype(), attention(q.shape(), k.shape(), v.shape(), mask.first().copied())?)
        }
        (Op::MaskedAttention { .. }, [q, k, v, mask, hidden]) => {
            like_floats(&operands[..4])?;
            let fits = hidden.dtype() == DType::Bool && hidden.shape() == mask.shape();
            require(fits, "what it hides must be bool, of the mask's shape")?;
            (q.dtype(), attention(q.shape(), k.shape(), v.shape(), Some(mask))?)
        }
        (&Op::Fourier { len, inverse, one_sided }, [x]) => {
            let [batch @ .., _, 1 | 2] = x.shape() else {
                return Err("each point needs a real and perhaps an imaginary part");
            };
            require(matches!(x.dtype(), DType::F32 | DType::F64), "it takes float32 or float64")?;
            require(len > 0, "it needs at least one point")?;
            let points = if one_sided && !inverse { len / 2 + 1 } else { len };
            (x.dtype(), joined(&[batch, &[points, if one_sided && inverse { 1 } else { 2 }]]))
        }
        (Op::QuantizedConv { windows, groups, dtype }, [x, w, x_zero, w_zero, bias @ ..]) => {
            let fits = bias
                .iter()
                .all(|bias| bias.dtype() == DType::I32 && bias.shape() == w_zero.shape());
            require(
                fits && bias.len() < 2,
                "its bias is int32, shaped like the filters' zero points",
            )?;
            require(matches!(dtype, DType::I32 | DType::F32), "it gives int32 or float32")?;
            let shape = conv(x.shape(), w.shape(), windows, *groups)?;
            for (own, zero, count) in [(x, x_zero, 1), (w, w_zero, w.shape()[0])] {
                require(matches!(own.dtype(), DType::I8 | DType::U8), "it takes 8-bit integers")?;
                let fits = zero.dtype() == own.dtype() && zero.rank() == own.rank();
                let fits = fits
                    && zero.shape()[0] == count
                    && zero.shape()[1..].iter().all(|&len| len == 1);
                require(fits, "it takes a like zero point for its input, and one for each filter")?;
            }
            (*dtype, shape)
        }
        (Op::Checked(Check::Finite), [x, excused]) => {
            let fits = excused.dtype() == DType::Bool && excused.shape() == x.shape();
            floats(x)
                .and(require(fits, "the excuses must be bool, of its shape"))
                .map(|()| like(x))?
        }
        (Op::Checked(Check::Cast(dtype)), [x]) => {
            (require(dtype.is_integer(), "it gives integers").and(Ok(*dtype))?, like(x).1)
        }
        (Op::Checked(Check::Binary(op)), [a, b]) => {
            let small = a == b && a.dtype().is_integer() && a.dtype().size() <= 4;
            require(small, "it takes like integers of up to 32 bits")?;
            require(Check::takes(*op), "it adds, subtracts, multiplies or divides")
                .map(|()| like(a))?
        }
        (Op::QuantizedMatMul(dtype), [a, b, a_zero, b_zero]) => {
            require(matches!(dtype, DType::I32 | DType::F32), "it gives int32 or float32")?;
            let shape = matmul(a.shape(), b.shape())?;
            quantized(a, a_zero, a.rank() - 1).and(quantized(b, b_zero, b.rank() - 2))?;
            (*dtype, shape)
        }
        (Op::AttentionGradient { of, .. }, [q, k, v, dy, expected, mask @ ..])
            if mask.len() <= 1 =>
        {
            like_floats(operands)?;
            let mut y = attention(q.shape(), k.shape(), v.shape(), mask.first().copied())?;
            require(*dy.shape() == *y, MISSHAPEN_GRADIENT)?;
            y[q.rank() - 1] = 1;
            require(*expected.shape() == *y, "it takes one expected sum for each query")?;
            like(operands[of.position()])
        }
        (Op::FilterGradient { windows, groups }, [x, dy]) => {
            like_floats(operands)?;
            let ([_, channels, ..], [_, count, ..]) = (x.shape(), dy.shape()) else {
                return Err("it needs a batch axis and a channel axis");
            };
            let mut filters: Shape = smallvec![*count, channels.checked_div(*groups).unwrap_or(0)];
            filters.extend(windows.iter().map(|window| window.size));
            require(
                *dy.shape() == *conv(x.shape(), &filters, windows, *groups)?,
                MISSHAPEN_GRADIENT,
            )?;
            (x.dtype(), filters)
        }
        (Op::MaxPoolGradient { windows }, [x, dy]) => {
            like_floats(operands)?;
            require(*dy.shape() == *per_axis(x.shape(), windows, slid)?, MISSHAPEN_GRADIENT)?;
            like(x)
        }
        (Op::GeluSlope, [x]) => floats(x).map(|()| like(x))?,
        (Op::Quantize, [x, scale, zero]) => {
            require(x.dtype() == DType::F32 && x == scale, "it divides float32 of one shape")?;
            let fits = matches!(zero.dtype(), DType::I8 | DType::U8) && zero.shape() == x.shape();
            require(fits, "it takes an 8-bit zero point for each element").map(|()| like(zero))?
        }
        (Op::QuantizationScale | Op::QuantizationZero, [least, greatest]) => {
            floats(least)
                .and(require(least == greatest, "the operands need one type and shape"))?;
            (if *op == Op::QuantizationZero { DType::U8 } else { least.dtype() }, like(least).1)
        }
        (Op::BitCast(dtype), [x]) => {
            let fits =
                dtype.size() == x.dtype().size() && ![*dtype, x.dtype()].contains(&DType::Bool);
            (require(fits, "it takes numbers of the same width").and(Ok(*dtype))?, like(x).1)
        }
        (Op::Recurrent { cell, reversed }, [x, r, bias, states, lens @ ..]) if lens.len() <= 1 => {
            like_floats(&operands[..4])?;
            let (&[steps, rows, width], &[matrices, hidden, columns]) = (x.shape(), r.shape())
            else {
                return Err("its input and its matrices need three axes");
            };
            let fits =
                matrices > 0 && matrices == reversed.len() * cell.gates() && hidden == columns;
            require(fits, "it takes a square matrix for each gate of each direction")?;
            let fits = width == matrices * hidden && bias.shape() == [width];
            require(fits, "its input and its bias need a column for each of the matrices'")?;
            let width = reversed.len() * hidden;
            require(states.shape() == [cell.states(), rows, width], "its states do not fit")?;
            let fits = lens.iter().all(|lens| lens.dtype() == DType::I32 && lens.shape() == [rows]);
            require(fits, "it takes an int32 length for each row")?;
            (x.dtype(), smallvec![steps + cell.states(), rows, width])
        }
        (Op::TreeEnsemble { targets, .. }, [x, branches, thresholds, roots, firsts, votes]) => {
            like_floats(&[x, thresholds, votes])?;
            let are_int32 = [branches, roots, firsts].iter().all(|x| x.dtype() == DType::I32);
            require(are_int32, "its indices must be int32")?;
            let (&[rows, features], &[count, 4], [_], &[leaves, width]) =
                (x.shape(), branches.shape(), roots.shape(), votes.shape())
            else {
                return Err("its tables have the wrong shapes");
            };
            require(
                features.min(count).min(leaves).min(width) > 0,
                "it needs a feature, a branch and a vote",
            )?;
            let fits = thresholds.shape() == [count] && firsts.shape() == [leaves];
            require(fits && width <= *targets, "its tables do not fit each other")?;
            (x.dtype(), smallvec![rows, *targets])
        }
        (Op::BlockMatMul(blocks), [a, codes, scales, zeros @ ..]) if zeros.len() <= 1 => {
            (a.dtype(), block_matmul(*blocks, [a, codes, scales], zeros.first().copied())?)
        }
        (Op::CachedAttention(how), &[q, keys, values, starts, lengths, k, v, bias, sinks]) => {
            like_floats(&[q, k, v, bias, sinks]).and(like_floats(&[keys, values]))?;
            let (&[rows, heads, s, d], &[_, groups, new, e]) = (q.shape(), v.shape()) else {
                return Err("its queries and its new values need four axes");
            };
            require(groups > 0 && heads.is_multiple_of(groups), "the heads must share evenly")?;
            let fits = v.shape()[0] == rows && k.shape() == [rows, groups, new, d];
            require(fits && (new == s || new == 0), "its new keys do not fit its queries")?;
            let fits =
                matches!(*keys.shape(), [count, own] if own == d && values.shape() == [count, e]);
            require(fits, "its cache does not fit its new keys and values")?;
            let fits = starts.shape() == [rows, groups] && lengths.shape() == [rows];
            let are_int64 = [starts, lengths].iter().all(|x| x.dtype() == DType::I64);
            require(
                fits && are_int64,
                "it takes an int64 start for each head, and a row's length",
            )?;
            let reach = how.longest.checked_add(s).ok_or(OVERFLOW)?;
            let fits = matches!(*bias.shape(), [own, len] if [1, heads].contains(&own) && (len == 0 || len >= reach));
            require(fits, "its bias needs a column for each distance")?;
            require(*sinks.shape() == [heads] || *sinks.shape() == [0], "each head needs a sink")?;
            let is_local = how.window.is_some() || bias.elements() > 0;
            require(new == s || !is_local, "a window or a bias needs new keys")?;
            require(how.window != Some(0), "a window holds the query's own key")?;
            (q.dtype(), smallvec![rows, heads, s, e])
        }
        _ => return Err("wrong number of operands"),
    })
}

fn joined(parts: &[&[usize]]) -> Shape {
    parts.iter().copied().flatten().copied().collect()
}

fn reduction(op: &Op) -> Option<ReduceOp> {
    match *op {
        Op::Reduce { op, .. } | Op::Scan { op, .. } | Op::WindowReduce { op, .. } => Some(op),
        Op::Scatter { combine, .. } => combine,
        _ => None,
    }
}

fn unary(op: UnaryOp, dtype: DType) -> Rule<()> {
    match op {
        UnaryOp::Not => require(!dtype.is_float(), "it takes booleans or integers"),
        UnaryOp::Neg | UnaryOp::Abs | UnaryOp::Sign => {
            require(dtype != DType::Bool, "it takes numbers")
        }
        _ => require(dtype.is_float(), "it takes floats"),
    }
}

fn binary(op: BinaryOp, dtype: DType) -> Rule<DType> {
    match op {
        _ if op.is_comparison() => return Ok(DType::Bool),
        BinaryOp::Max | BinaryOp::Min => {}
        BinaryOp::And | BinaryOp::Or | BinaryOp::Xor => {
            require(!dtype.is_float(), "it takes booleans or integers")?;
        }
        _ => require(dtype != DType::Bool, "it takes numbers")?,
    }
    Ok(dtype)
}

fn numbers(a: &TensorInfo, b: &TensorInfo) -> Rule<DType> {
    require(a.dtype() == b.dtype() && a.dtype() != DType::Bool, "it takes numbers of one type")?;
    Ok(a.dtype())
}

fn like_floats(operands: &[&TensorInfo]) -> Rule<()> {
    require(operands[0].dtype().is_float(), "it takes floats")?;
    require(operands.iter().all(|x| x.dtype() == operands[0].dtype()), "the types differ")
}

fn quantized(x: &TensorInfo, zero: &TensorInfo, summed: usize) -> Rule<()> {
    require(matches!(x.dtype(), DType::I8 | DType::U8), "it takes 8-bit integers")?;
    let fits = alike_but_for(x, zero, summed) && zero.shape()[summed] == 1;
    require(fits, "zero points must be like their operand, with size 1 on the summed axis")
}

fn per_axis<T>(
    shape: &[usize],
    settings: &[T],
    size: impl Fn(usize, &T) -> Rule<usize>,
) -> Rule<Shape> {
    require(shape.len() == settings.len(), "it needs one setting for each axis")?;
    shape.iter().zip(settings).map(|(&len, setting)| size(len, setting)).collect()
}

fn alike_but_for(a: &TensorInfo, b: &TensorInfo, axis: usize) -> bool {
    let mut dims = a.shape().iter().zip(b.shape()).enumerate();
    a.dtype() == b.dtype() && a.rank() == b.rank() && dims.all(|(i, (a, b))| i == axis || a == b)
}

fn sliced(len: usize, axis: &SliceAxis) -> Rule<usize> {
    require(axis.step != 0 && axis.len <= len, "the slice does not fit")?;
    let last = axis.start as i128 + (axis.len as i128 - 1) * axis.step as i128;
    let inside = axis.start < len && (0..len as i128).contains(&last);
    require(axis.len == 0 || inside, "the slice does not fit").and(Ok(axis.len))
}

fn padded(len: usize, padding: &Padding) -> Rule<usize> {
    let spacing = padding.between.checked_add(1).ok_or(OVERFLOW)?;
    let spread = len.saturating_sub(1).checked_mul(spacing).ok_or(OVERFLOW)?;
    let parts = [len.min(1), padding.before, padding.after];
    parts.into_iter().try_fold(spread, usize::checked_add).ok_or(OVERFLOW)
}

fn slid(len: usize, window: &Window) -> Rule<usize> {
    let Window { size, stride, dilation, padding } = *window;
    require(size > 0 && stride > 0 && dilation > 0, "sizes, strides and dilations start at 1")?;
    let reach = (size - 1).checked_mul(dilation).ok_or(OVERFLOW)?;
    Ok(padded(len, &padding)?.saturating_sub(reach).div_ceil(stride))
}

fn gathered(data: &TensorInfo, indices: &[&TensorInfo], axis: usize) -> Rule<Shape> {
    let first = indices.first().ok_or("it needs an index")?;
    let alike = |index: &&TensorInfo| index.dtype().is_integer() && index.shape() == first.shape();
    require(indices.iter().all(alike), "the indices must be integers of one shape")?;
    let after = data.shape().get(axis.saturating_add(indices.len())..).ok_or("no such axis")?;
    Ok(joined(&[&data.shape()[..axis], first.shape(), after]))
}

fn matmul(a: &[usize], b: &[usize]) -> Rule<Shape> {
    let ([batch @ .., m, k], [b_batch @ .., b_k, n]) = (a, b) else {
        return Err("it takes matrices");
    };
    require(k == b_k, "the inner sizes differ")?;
    require(b_batch.is_empty() || b_batch == batch, "the leading axes differ")?;
    Ok(joined(&[batch, &[*m, *n]]))
}

fn conv(x: &[usize], w: &[usize], windows: &[Window], groups: usize) -> Rule<Shape> {
    let ([n, channels, spatial @ ..], [outputs, per_group, kernel @ ..]) = (x, w) else {
        return Err("it needs a batch axis and a channel axis");
    };
    require(groups > 0 && outputs.is_multiple_of(groups), "the groups must divide the filters")?;
    require(per_group.checked_mul(groups) == Some(*channels), "the channel counts differ")?;
    require(windows.iter().map(|w| &w.size).eq(kernel), "the windows must be the filters' size")?;
    Ok(joined(&[&[*n, *outputs], &per_axis(spatial, windows, slid)?[..]]))
}

fn fits(x: &TensorInfo, axis: usize, len: usize, start: &TensorInfo) -> Rule<()> {
    require(start.rank() == 0 && start.dtype().is_integer(), "it starts at an integer scalar")?;
    require(len <= *x.shape().get(axis).ok_or("no such axis")?, "the part is longer than the axis")
}

fn attention(q: &[usize], k: &[usize], v: &[usize], mask: Option<&TensorInfo>) -> Rule<Shape> {
    let ([batch @ .., s, d], [k_batch @ .., t, k_d], [v_batch @ .., v_t, e]) = (q, k, v) else {
        return Err("it takes matrices");
    };
    require(batch == k_batch && batch == v_batch, "the leading axes differ")?;
    require(d == k_d && t == v_t, "the inner sizes differ")?;
    let scores = [batch, &[*s, *t]].concat();
    require(mask.is_none_or(|mask| mask.shape() == scores), "the mask is not the scores' shape")?;
    Ok(joined(&[batch, &[*s, *e]]))
}

fn block_matmul(
    Blocks { bits, size, by_depth, is_transposed, .. }: Blocks,
    [a, codes, scales]: [&TensorInfo; 3],
    zeros: Option<&TensorInfo>,
) -> Rule<Shape> {
    like_floats(&[a, scales])?;
    require(matches!(bits, 2 | 4 | 8) && size > 0, "it takes blocks of 2, 4 or 8 bits")?;
    let (&[ref batch @ .., _, given], &[columns, blocks], &[rows, _]) =
        (a.shape(), scales.shape(), codes.shape())
    else {
        return Err("it takes matrices");
    };
    let padded = blocks.checked_mul(size).ok_or(OVERFLOW)?;
    let stored = if by_depth { rows } else { padded };
    let [depth, width] = if is_transposed { [stored, stored] } else { [given, columns] };
    require(!is_transposed || given == columns, "its matrices do not fit each other")?;
    require(blocks == depth.div_ceil(size), "it takes a scale for each block")?;
    let [lines, len] = if by_depth { [depth, columns] } else { [columns, padded] };
    let fits = len.is_multiple_of(8 / bits) && codes.shape() == [lines, len / (8 / bits)];
    require(fits && codes.dtype() == DType::U8, "its codes do not fit its scales")?;
    let is_packed = |zeros: &TensorInfo| {
        zeros.dtype() == DType::U8 && zeros.shape() == [columns, blocks.div_ceil(8 / bits)]
    };
    require(zeros.is_none_or(|it| it == scales || is_packed(it)), "its zero points do not fit")?;
    Ok(joined(&[&a.shape()[..=batch.len()], &[width]]))
}

fn counted_loop(body: &Graph, operands: &[&TensorInfo]) -> Rule<Vec<TensorInfo>> {
    let trip = TensorInfo::scalar(DType::I64);
    let given = std::iter::once(&trip).chain(operands.iter().copied());
    let taken = body.inputs().iter().map(|&(_, value)| body.info(value));
    require(taken.eq(given), "the body must take the trip number and then the operands")?;
    let reads_weights = body.nodes().iter().any(|node| matches!(node.op(), Op::Parameter { .. }));
    require(!reads_weights, "the body must take weights as operands")?;
    let carried: Vec<_> = body.outputs().iter().map(|output| body.info(output.value)).collect();
    let closed = !carried.is_empty() && operands.starts_with(&carried);
    require(closed, "the body must give the types of the leading operands")?;
    Ok(carried.into_iter().cloned().collect())
}
