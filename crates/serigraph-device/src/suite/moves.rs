//! Cases for moving elements in a layout that is not row-major, and for masks made by counting.

use serigraph_core::{DType, Tensor, TensorInfo};
use serigraph_graph::{BinaryOp, GraphError, Op, SliceAxis};

use super::case::{Built, CaseBuilder};
use super::fixed::Cases;

/// An image whose channels are innermost in memory.
fn image(d: &mut CaseBuilder) -> Built {
    let pixels = d.input(&[2, 33, 40, 7])?;
    d.b.push(Op::Transpose(vec![0, 3, 1, 2]), &[pixels])
}

pub(super) fn moves(cases: &mut Cases) -> Result<(), GraphError> {
    for (axis, cropped) in (0..4).flat_map(|axis| [(axis, false), (axis, true)]) {
        cases.add(
            format!("constant picks on axis {axis} of an image, cropped: {cropped}"),
            |d| {
                let mut x = image(d)?;
                if cropped {
                    x = d.b.slice_axis(x, 2, SliceAxis::range(3, 20))?;
                }
                let picks = d.b.constant(Tensor::new([5], vec![1i64, -1, 0, 0, -2])?)?;
                d.b.push(Op::Gather { axis }, &[x, picks])
            },
        )?;
    }
    cases.add("an image whose pixels are repeated".into(), |d| {
        let x = image(d).and_then(|x| d.b.reshape(x, &[2, 7, 33, 1, 40, 1]))?;
        let x = d.b.broadcast(x, &[2, 7, 33, 2, 40, 3])?;
        d.b.reshape(x, &[2, 7, 66, 120])
    })?;
    cases.add_many("comparisons of positions".into(), |d| {
        let info = TensorInfo::new(DType::I64, [9, 70])?;
        let [down, across] =
            [0, 1].map(|axis| d.b.push(Op::Iota { info: info.clone(), axis }, &[]));
        let (down, across) = (down?, across?);
        let ops = [BinaryOp::Equal, BinaryOp::Less, BinaryOp::LessOrEqual];
        ops.into_iter().map(|op| d.b.binary(op, across, down)).collect()
    })
}
