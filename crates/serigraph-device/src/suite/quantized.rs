//! Cases for the forms that make and convolve 8-bit integers.

use serigraph_core::{DType, Tensor};
use serigraph_graph::{GraphError, Op, Padding, Window};

use super::fixed::Cases;

pub(super) fn quantized(cases: &mut Cases) -> Result<(), GraphError> {
    for (dtype, scales) in [(DType::I8, 1), (DType::U8, 1), (DType::I8, 3)] {
        cases.add(format!("floats to {dtype}, with {scales} scales"), |d| {
            let far = [f32::NAN, f32::INFINITY, -1e30];
            let x = Vec::from_iter((-300..300).map(|step| step as f32 / 4.0).chain(far));
            let x = d.given(Tensor::new([x.len() / 3, 3], x)?)?;
            let scale = d.stored(Tensor::new([scales], [0.5f32, 0.25, 2.0][..scales].to_vec())?)?;
            let zero = d.data(dtype, &[scales]).and_then(|zero| d.given(zero))?;
            d.b.elementwise(Op::Quantize, &[x, scale, zero])
        })?;
    }
    for (dtype, channels, groups, size) in
        [(DType::U8, 33, 1, 3), (DType::I8, 6, 2, 2), (DType::U8, 2, 1, 17)]
    {
        cases.add(
            format!("{dtype} in {groups} groups, convolved with {size}×{size} filters"),
            |d| {
                let mut given = |shape: &[usize]| d.data(dtype, shape).and_then(|x| d.given(x));
                let (x, w) =
                    (given(&[2, channels, 15, 16])?, given(&[4, channels / groups, size, size])?);
                let operands = [x, w, given(&[1; 4])?, given(&[4, 1, 1, 1])?];
                let padding = Padding { before: 1, between: 0, after: 2 };
                let windows = vec![Window { stride: 3, padding, ..Window::of_size(size) }; 2];
                d.b.push(Op::QuantizedConv { windows, groups, dtype: DType::I32 }, &operands)
            },
        )?;
    }
    let ranges = [[-1.0f32, 3.5], [2.0, 7.0], [-9.0, -4.0], [0.0, 0.0], [f32::NAN; 2]];
    for ranges in ranges.chunks(1).chain([&ranges[..]]) {
        cases.add_many(format!("the scales and zero points of {ranges:?}"), |d| {
            let mut ends = |end: usize| {
                d.given(Tensor::new([ranges.len()], ranges.iter().map(|it| it[end]).collect())?)
            };
            let ends = [ends(0)?, ends(1)?];
            Ok(vec![
                d.b.push(Op::QuantizationZero, &ends)?,
                d.b.push(Op::QuantizationScale, &ends)?,
            ])
        })?;
    }
    Ok(())
}
