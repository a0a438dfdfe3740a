//! Cases for the forms that repeat a step: recurrent layers and decision trees.

use serigraph_core::{DType, Scalar, Tensor, TensorInfo};
use serigraph_graph::{BinaryOp, Cell, GraphError, Op, ReduceOp};

use super::case::{Built, CaseBuilder};
use super::fixed::Cases;

/// A table of `int32`, whose elements `draw` makes from their positions.
fn table(
    d: &mut CaseBuilder,
    shape: &[usize],
    draw: impl Fn(&mut fastrand::Rng, i32) -> i32,
) -> Built {
    let element = |at: usize| Scalar::Int(draw(&mut d.rng, at as i32).into());
    let tensor = Tensor::from_fn(TensorInfo::new(DType::I32, shape)?, element)?;
    d.stored(tensor)
}

pub(super) fn loops(cases: &mut Cases) -> Result<(), GraphError> {
    let [gru, late_gru] = [false, true].map(|resets_last| Cell::Gru { resets_last });
    for (cell, reversed, [steps, rows, hidden], is_ragged) in [
        (Cell::Rnn, &[true][..], [4, 1, 3], false),
        (Cell::Rnn, &[false], [0, 2, 5], false),
        (gru, &[false, true], [3, 7, 17], true),
        (late_gru, &[false], [3, 2, 70], false),
        (Cell::Lstm, &[false, true], [4, 1, 67], false),
        (Cell::Lstm, &[true], [3, 14, 9], true),
    ] {
        cases.add(format!("{cell:?} of {hidden} over {rows} rows"), |d| {
            let matrices = reversed.len() * cell.gates();
            let x = d.input(&[rows, steps, matrices * hidden])?;
            let x = d.b.push(Op::Transpose(vec![1, 0, 2]), &[x])?;
            let shape = [matrices, hidden, hidden];
            let r = if rows == 2 { d.input(&shape) } else { d.weight(&shape) }?;
            let r = d.b.with_scalar(BinaryOp::Mul, r, 0.125)?;
            let bias = d.weight(&[matrices * hidden])?;
            let mut operands =
                vec![x, r, bias, d.input(&[cell.states(), rows, reversed.len() * hidden])?];
            if is_ragged {
                operands.push(table(d, &[rows], |rng, _| rng.i32(-1..5))?);
            }
            d.b.push(Op::Recurrent { cell, reversed: reversed.into() }, &operands)
        })?;
    }
    for (op, dtype, [rows, trees, width]) in [
        (ReduceOp::Sum, DType::F32, [37, 5, 4]),
        (ReduceOp::Sum, DType::F64, [1, 19, 1]),
        (ReduceOp::Max, DType::F32, [3, 2, 2]),
        (ReduceOp::Min, DType::F32, [300, 3, 1]),
    ] {
        cases.add(format!("{op:?} of {trees} trees on {rows} rows of {dtype}"), |d| {
            let values = [-1.0, 0.0, 0.5, 1.0, f64::INFINITY, f64::NAN];
            let mut draw = |shape: &[usize]| {
                let element = |_| Scalar::Float(values[d.rng.usize(..values.len())]);
                Tensor::from_fn(TensorInfo::new(dtype, shape)?, element)
            };
            let (x, thresholds) = (draw(&[rows, 3])?, draw(&[6])?);
            let (x, thresholds) = (d.given(x)?, d.stored(thresholds)?);
            // Some features, nodes and targets are out of range, and some paths never end.
            let branches = table(d, &[6, 4], |rng, at| match at % 4 {
                0 => rng.i32(-1..4),
                1 => rng.i32(0..16),
                _ => rng.i32(-9..7),
            })?;
            let roots = table(d, &[trees], |rng, _| rng.i32(-1..6))?;
            let firsts = table(d, &[7], |rng, _| rng.i32(-1..5))?;
            let votes = d.data(dtype, &[7, width]).and_then(|votes| d.stored(votes))?;
            let operands = [x, branches, thresholds, roots, firsts, votes];
            d.b.push(Op::TreeEnsemble { op, targets: 4, depth: 4 }, &operands)
        })?;
    }
    for (from, to) in [(DType::F32, DType::I32), (DType::F16, DType::U16), (DType::F64, DType::I64)]
    {
        cases.add(format!("the bits of {from}"), |d| {
            let x = d.data(from, &[3, 5]).and_then(|x| d.given(x))?;
            let x = d.b.transpose_matrices(x)?;
            d.b.push(Op::BitCast(to), &[x])
        })?;
    }
    Ok(())
}
