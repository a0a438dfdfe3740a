//! Cases for what a backend fuses with a product: every usual ending, and some in another order.

use serigraph_graph::{BinaryOp, GraphError, Op, UnaryOp, Value};

use super::case::{Built, CaseBuilder};
use super::fixed::Cases;

fn end_with(d: &mut CaseBuilder, x: Value, part: char, rows: usize, columns: usize) -> Built {
    match part {
        '*' => d.weight(&[columns]).and_then(|factor| d.b.binary(BinaryOp::Mul, x, factor)),
        '+' => d.weight(&[columns]).and_then(|bias| d.b.binary(BinaryOp::Add, bias, x)),
        '|' => d.weight(&[rows, 1]).and_then(|bias| d.b.binary(BinaryOp::Add, x, bias)),
        '>' => d.b.with_scalar(BinaryOp::Max, x, -0.5),
        '<' => d.b.with_scalar(BinaryOp::Min, x, 0.75),
        'g' => d.b.unary(UnaryOp::Gelu, x),
        't' => d.b.unary(UnaryOp::GeluTanh, x),
        's' => d.b.unary(UnaryOp::Sigmoid, x).and_then(|gate| d.b.binary(BinaryOp::Mul, x, gate)),
        'h' => {
            let line = d.b.with_scalar(BinaryOp::Mul, x, 0.25)?;
            let line = d.b.with_scalar(BinaryOp::Add, line, 0.5)?;
            let gate = d.b.with_scalar(BinaryOp::Max, line, 0.0)?;
            let gate = d.b.with_scalar(BinaryOp::Min, gate, 1.0)?;
            d.b.binary(BinaryOp::Mul, x, gate)
        }
        'x' => d.input(&[rows, columns]).and_then(|gate| d.b.binary(BinaryOp::Mul, x, gate)),
        '~' => d.b.unary(UnaryOp::Sigmoid, x),
        // A residual that is computed, so that the result may go over it.
        _ => {
            let residual = d.input(&[rows, columns])?;
            let residual = d.b.push(Op::Softmax { axis: 1, log: false }, &[residual])?;
            d.b.binary(BinaryOp::Add, x, residual)
        }
    }
}

pub(super) fn endings(cases: &mut Cases) -> Result<(), GraphError> {
    let usual = ["", "*", "+r", "+>", "r+<", "*+r><g", "+t", "+s", "+h", "+sr", "tx"];
    for ending in usual.into_iter().chain(["+*", "+r+", "<>", "g+", "|>", "gt", "s+", "+~"]) {
        for shape @ [rows, columns] in [[7, 115], [13, 90], [2, 3]] {
            cases.add(format!("a product of {shape:?} that ends in `{ending}`"), |d| {
                let operands = [d.input(&[rows, 5])?, d.weight(&[5, columns])?];
                let product = d.b.push(Op::MatMul, &operands)?;
                ending.chars().try_fold(product, |x, part| end_with(d, x, part, rows, columns))
            })?;
        }
    }
    Ok(())
}
