//! Cases for the forms of decoders: weights in blocks, and attention over a cache.

use serigraph_core::{DType, Tensor};
use serigraph_graph::{Attending, Blocks, GraphError, Op, Real};

use super::case::{Built, CaseBuilder};
use super::fixed::Cases;

pub(super) fn decoding(cases: &mut Cases) -> Result<(), GraphError> {
    // Rows, depth, columns and the size of a block.
    let sizes = [
        [1, 96, 68, 32],
        [3, 40, 4, 16],
        [9, 256, 20, 128],
        [21, 64, 36, 32],
        [2, 1600, 8, 32],
        [2, 32, 1600, 16],
    ];
    for (at, [rows, depth, columns, size]) in sizes.into_iter().enumerate() {
        for (bits, kind) in [2, 4, 8].into_iter().flat_map(|bits| [(bits, 0), (bits, 1), (bits, 2)])
        {
            let (turn, may_round, is_transposed) = (at + bits / 4 + kind, kind == 1, kind == 2);
            let (by_depth, is_signed) = (turn % 4 == 1, turn % 4 == 2);
            let how = Blocks { bits, size, by_depth, is_signed, may_round, is_transposed };
            let zeros = [None, Some(DType::U8), Some(DType::F32)][turn % 3];
            cases.add(
                format!("{rows}×{depth} by {columns} columns in {how:?}, zeros {zeros:?}"),
                |d| product(d, [rows, depth, columns], how, zeros),
            )?;
        }
    }
    let plain = Attending { scale: Real(0.125), cap: Real(0.0), window: None, longest: 300 };
    // Heads, groups, tokens, new keys and width.
    for (sizes, how, dtype, has_bias, has_sinks) in [
        ([6, 2, 1, 1, 64], plain, DType::F32, false, false),
        ([2, 2, 1, 0, 20], plain, DType::F16, false, false),
        ([4, 1, 5, 5, 16], Attending { window: Some(7), ..plain }, DType::F32, true, false),
        ([3, 3, 19, 19, 8], Attending { cap: Real(1.5), ..plain }, DType::BF16, false, true),
        ([2, 1, 1, 1, 24], Attending { window: Some(40), ..plain }, DType::F32, true, true),
        ([2, 1, 18, 0, 32], plain, DType::F32, false, false),
    ] {
        cases.add(format!("attention of {sizes:?} over a cache of {dtype}, {how:?}"), |d| {
            attention(d, sizes, how, dtype, [has_bias, has_sinks])
        })?;
    }
    Ok(())
}

fn product(
    d: &mut CaseBuilder,
    [rows, depth, columns]: [usize; 3],
    how: Blocks,
    zeros: Option<DType>,
) -> Built {
    // Each block reaches 127 steps, so that rounding it changes nothing.
    let len = if how.is_transposed { columns } else { depth };
    let step =
        |at: usize| if (at % len).is_multiple_of(how.size) { 127 } else { d.rng.i8(-127..=127) };
    let a = Vec::from_iter((0..rows * len).map(step).map(|step| f32::from(step) / 64.0));
    let (blocks, each) = (depth.div_ceil(how.size), 8 / how.bits);
    let bytes = |d: &mut CaseBuilder, shape: [usize; 2]| {
        let bytes = Vec::from_iter((0..shape[0] * shape[1]).map(|_| d.rng.u8(..)));
        d.stored(Tensor::new(shape, bytes)?)
    };
    let floats =
        |d: &mut CaseBuilder| d.data(DType::F32, &[columns, blocks]).and_then(|it| d.stored(it));
    let codes =
        if how.by_depth { [depth, columns / each] } else { [columns, blocks * how.size / each] };
    let mut operands = vec![d.given(Tensor::new([rows, len], a)?)?, bytes(d, codes)?, floats(d)?];
    match zeros {
        Some(DType::U8) => operands.push(bytes(d, [columns, blocks.div_ceil(each)])?),
        Some(_) => operands.push(floats(d)?),
        None => {}
    }
    d.b.push(Op::BlockMatMul(how), &operands)
}

fn attention(
    d: &mut CaseBuilder,
    sizes: [usize; 5],
    how: Attending,
    cache: DType,
    [has_bias, has_sinks]: [bool; 2],
) -> Built {
    let ([heads, groups, tokens, new, width], lengths) = (sizes, [how.longest as i64, 0, 37]);
    let (rows, stride) = (lengths.len(), how.longest + 3);
    let starts = Vec::from_iter((0..rows * groups).rev().map(|head| (head * stride) as i64));
    let starts = d.given(Tensor::new([rows, groups], starts)?)?;
    let lengths = d.given(Tensor::new([rows], lengths.to_vec())?)?;
    let mut given = |dtype, shape: &[usize]| d.data(dtype, shape).and_then(|x| d.given(x));
    let (held, added) = ([rows * groups * stride, width], [rows, groups, new, width]);
    let operands = [
        given(DType::F32, &[rows, heads, tokens, width])?,
        given(cache, &held)?,
        given(cache, &held)?,
        starts,
        lengths,
        given(DType::F32, &added)?,
        given(DType::F32, &added)?,
        given(DType::F32, &[heads, if has_bias { how.longest + tokens } else { 0 }])?,
        given(DType::F32, &[if has_sinks { heads } else { 0 }])?,
    ];
    d.b.push(Op::CachedAttention(how), &operands)
}
