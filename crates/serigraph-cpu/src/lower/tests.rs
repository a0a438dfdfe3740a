//! What the backend suite cannot see, since it compares only results.

use serigraph_core::{Capabilities, TensorInfo};
use serigraph_graph::{BinaryOp, Builder, Real, SliceAxis, UnaryOp};

use super::*;
use crate::kernels::Action;

fn lowered(b: Builder) -> Lowered {
    lower(&b.finish(), Simd::widest(Capabilities::empty()), true, true).unwrap()
}

/// The weights of `x · (w + w) · w`, for `rows` rows.
fn weights_for(rows: usize, trains: bool) -> Vec<WeightSpec> {
    let (mut b, info) = (Builder::new(), TensorInfo::new(DType::F32, [3, 3]).unwrap());
    let x = b.input("x", TensorInfo::new(DType::F32, [rows, 3]).unwrap()).unwrap();
    let w = b.push(Op::Parameter { name: "w".into(), info }, &[]).unwrap();
    let twice = b.binary(BinaryOp::Add, w, w).unwrap();
    let y = [twice, w].into_iter().try_fold(x, |x, w| b.push(Op::MatMul, &[x, w])).unwrap();
    b.output("y", y).unwrap();
    if trains {
        b.update("next", twice, "w").unwrap();
    }
    lowered(b).weights
}

#[test]
fn constant_weights_are_packed_alike_for_any_rows() {
    let weights = weights_for(1, false);
    let packed = weights.iter().map(|spec| matches!(spec.packing, Packing::Custom(_)));
    assert_eq!(Vec::from_iter(packed), [true, true]);
    assert_eq!(weights, weights_for(100, false));
}

#[test]
fn nothing_is_made_ahead_from_a_parameter_that_an_output_updates() {
    let weights = weights_for(2, true);
    let forms = weights.iter().map(|spec| (&spec.packing, spec.recipe.nodes().len()));
    assert_eq!(Vec::from_iter(forms), [(&Packing::Dense, 1)]);
}

#[test]
fn a_stride_may_span_the_address_space() {
    let mut b = Builder::new();
    let x = b.input("x", TensorInfo::new(DType::U8, [1, isize::MAX as usize]).unwrap()).unwrap();
    let ends = b.slice_axis(x, 1, SliceAxis { start: 0, step: isize::MAX - 1, len: 2 }).unwrap();
    b.broadcast(ends, &[3, 2]).and_then(|y| b.output("y", y)).unwrap();
    assert_eq!(lowered(b).buffers[1].bytes, 6);
}

#[test]
fn a_weight_does_not_grow_with_the_rows() {
    let (mut b, info) = (Builder::new(), TensorInfo::new(DType::F32, [1, 3]).unwrap());
    let w = b.push(Op::Parameter { name: "w".into(), info }, &[]).unwrap();
    let repeated = b.broadcast(w, &[1000, 3]).unwrap();
    b.push(Op::Concat { axis: 0 }, &[w, repeated]).and_then(|y| b.output("y", y)).unwrap();
    assert_eq!(Vec::from_iter(lowered(b).weights.iter().map(|spec| spec.bytes)), [12]);
}

#[test]
fn a_mask_that_the_heads_share_is_not_copied() {
    let mut b = Builder::new();
    let [x, mask] = [("x", [8, 16, 4]), ("mask", [1, 16, 1])]
        .map(|(name, shape)| b.input(name, TensorInfo::new(DType::F32, shape).unwrap()).unwrap());
    let mask = b.broadcast(mask, &[8, 16, 16]).unwrap();
    let attention = Op::Attention { scale: Real(1.0), guarded: false };
    b.push(attention, &[x, x, x, mask]).and_then(|y| b.output("y", y)).unwrap();
    assert_eq!(lowered(b).steps.len(), 1);
}

#[test]
fn slices_are_packed_ahead_only_where_a_few_make_up_their_weight() {
    let packed = |lens: &[usize], step: usize| {
        let (mut b, info) = (Builder::new(), TensorInfo::new(DType::F32, [3, 10]).unwrap());
        let x = b.input("x", TensorInfo::new(DType::F32, [2, 3]).unwrap()).unwrap();
        let w = b.push(Op::Parameter { name: "w".into(), info }, &[]).unwrap();
        for (number, &len) in lens.iter().enumerate() {
            let gate = b.slice_axis(w, 1, SliceAxis::range(number * step, len)).unwrap();
            b.push(Op::MatMul, &[x, gate]).and_then(|y| b.output(format!("y{number}"), y)).unwrap();
        }
        let weights = lowered(b).weights;
        weights.iter().filter(|spec| matches!(spec.packing, Packing::Custom(_))).count()
    };
    assert_eq!(packed(&[3, 3, 4], 3), 3);
    // One that may follow an input's length, some that overlap, and many.
    assert_eq!([packed(&[7], 0), packed(&[7, 8], 0), packed(&[2; 5], 2)], [0; 3]);
}

#[test]
fn a_gate_is_one_instruction_in_either_order() {
    for is_swapped in [false, true] {
        let mut b = Builder::new();
        let [x, bias] = ["x", "bias"]
            .map(|name| b.input(name, TensorInfo::new(DType::F32, [4, 4]).unwrap()).unwrap());
        let x = b.push(Op::MatMul, &[x, x]).and_then(|x| b.binary(BinaryOp::Add, x, bias)).unwrap();
        let gate = b.unary(UnaryOp::Sigmoid, x).unwrap();
        let factors = if is_swapped { [gate, x] } else { [x, gate] };
        b.push(Op::Binary(BinaryOp::Mul), &factors).and_then(|y| b.output("y", y)).unwrap();
        let Kernel::Custom(bytes) = lowered(b).steps.pop().unwrap().kernel else { panic!() };
        let (_, FastKernel::Gemm(gemm)): (&str, _) = postcard::from_bytes(&bytes).unwrap() else {
            panic!()
        };
        let actions = Vec::from_iter(gemm.chain.code().iter().map(|step| step.action));
        assert_eq!(actions, [Action::Set, Action::Add, Action::Silu]);
    }
}
