//! What each primitive computes.

use serde::de::DeserializeOwned;
use serigraph_core::DType;
use serigraph_graph::BinaryOp::{self, *};
use serigraph_graph::UnaryOp::{self, *};
use serigraph_graph::{
    Attending, AttentionOperand, Blocks, Check, Distribution, Op, Primitive, Real, ReduceOp, Window,
};

use crate::expression::{fibonacci, padding, run, single, slice, window};
use crate::table::{each, gives, info, same, tensor, tensors};

/// A primitive, its operands and its results.
pub(crate) type Case = (Op, &'static str, &'static str);

const SPECIAL: &str = "2 -0.5 inf -inf nan";
const HALVES: &str = "-1.5 -0.5 0.5 2.5 inf nan";
const BITS: &str = "bool 0 0 1 1; bool 0 1 0 1";
const ORDER: &str = "1 2 3 nan -0 inf; 2 2 2 nan 0 inf";

const UNARY: &[(UnaryOp, &str, &str)] = &[
    (Not, "bool 0 1", "bool 1 0"),
    (Not, "u8 0 5", "u8 255 250"),
    (Not, "i64 0 -6", "i64 -1 5"),
    (Neg, "0 -2 inf nan", "-0 2 -inf nan"),
    (Neg, "i8 5 -128", "i8 -5 -128"),
    (Neg, "u16[] 1", "u16[] 65535"),
    (Abs, "-0 -2 -inf nan", "0 2 inf nan"),
    (
        Abs,
        "i64 -9007199254740993 -9223372036854775808",
        "i64 9007199254740993 -9223372036854775808",
    ),
    (Sign, "-3 -0 0.1 inf nan", "-1 0 1 1 nan"),
    (Sign, "i32 -7 0 7", "i32 -1 0 1"),
    (Floor, HALVES, "-2 -1 0 2 inf nan"),
    (Ceil, HALVES, "-1 -0 1 3 inf nan"),
    (Round, HALVES, "-2 -0 0 2 inf nan"),
    (Sqrt, SPECIAL, "1.4142136 nan inf nan nan"),
    (Sqrt, "f16 2", "f16 1.4140625"),
    (Sqrt, "[2,0]", "[2,0]"),
    (Exp, SPECIAL, "7.3890561 0.60653066 inf 0 nan"),
    (Exp, "f64[] 1", "f64[] 2.718281828459045"),
    (Exp, "bf16 1", "bf16 2.71875"),
    (Exp, "f16 12", "f16 inf"),
    (Log, "2 0 -1 inf", "0.69314718 -inf nan inf"),
    (Sin, SPECIAL, "0.90929743 -0.47942554 nan nan nan"),
    (Cos, SPECIAL, "-0.41614684 0.87758256 nan nan nan"),
    (Tanh, SPECIAL, "0.96402758 -0.46211716 1 -1 nan"),
    (Sigmoid, SPECIAL, "0.88079708 0.37754067 1 0 nan"),
    (Erf, SPECIAL, "0.99532227 -0.52049988 1 -1 nan"),
    (Gelu, SPECIAL, "1.9544997 -0.15426877 inf nan nan"),
    (GeluTanh, SPECIAL, "1.9545977 -0.15428599 inf nan nan"),
];

const BINARY: &[(BinaryOp, &str, &str)] = &[
    (Add, "1.5 inf -0; 2 -inf -0", "3.5 nan -0"),
    (Add, "i8 127 -128; i8 1 -1", "i8 -128 127"),
    (Add, "u64 18446744073709551615 9007199254740992; u64 2 1", "u64 1 9007199254740993"),
    (Add, "f16 2048 2048 65504; f16 1 3 16", "f16 2048 2052 inf"),
    (Add, "bf16 256 256; bf16 1 3", "bf16 256 260"),
    (Sub, "1 inf; 3 inf", "-2 nan"),
    (Sub, "u8[] 1; u8[] 2", "u8[] 255"),
    (Mul, "1.5 0 3e38; -2 inf 2", "-3 nan inf"),
    (Mul, "u64 18446744073709551615; u64 18446744073709551615", "u64 1"),
    (Mul, "i16 300; i16 200", "i16 -5536"),
    (Div, "1 1 -1 0; 4 0 0 0", "0.25 inf -inf nan"),
    (Div, "i32 7 -7 -2147483648; i32 2 2 -1", "i32 3 -3 -2147483648"),
    (Div, "i32 1; i32 0", "!divided by zero"),
    (Rem, "5.5 -5.5 1 3; -2 2 0 inf", "1.5 -1.5 nan 3"),
    (Rem, "i64 7 -7 -9223372036854775808; i64 -2 2 -1", "i64 1 -1 0"),
    (Rem, "u8 1; u8 0", "!divided by zero"),
    (Pow, "2 -2 -2 0 nan 4; -1 3 0.5 0 0 0.5", "0.5 -8 nan 1 1 2"),
    (Pow, "i32 3 2 -1 -1 0 2; i32 4 -1 -3 -2 0 31", "i32 81 0 -1 1 1 -2147483648"),
    (Pow, "i64 3 -1; i64 39 9223372036854775807", "i64 4052555153018976267 -1"),
    (Pow, "i32 0; i32 -1", "!divided by zero"),
    (Max, "1 nan 1 -inf; 2 1 nan 0", "2 nan nan 0"),
    (Max, "i64 9007199254740992; i64 9007199254740993", "i64 9007199254740993"),
    (Max, BITS, "bool 0 1 1 1"),
    (Min, "1 nan 1 -inf; 2 1 nan 0", "1 nan nan -inf"),
    (Min, "u8 200; u8 3", "u8 3"),
    (And, BITS, "bool 0 0 0 1"),
    (And, "i8 12 -1; i8 10 5", "i8 8 5"),
    (Or, BITS, "bool 0 1 1 1"),
    (Or, "i8 12 -128; i8 10 1", "i8 14 -127"),
    (Xor, BITS, "bool 0 1 1 0"),
    (Xor, "i8 12 -1; i8 10 5", "i8 6 -6"),
    (Equal, ORDER, "bool 0 1 0 0 1 1"),
    (Equal, "i64 9007199254740992; i64 9007199254740993", "bool 0"),
    (Less, ORDER, "bool 1 0 0 0 0 0"),
    (Less, "u64 1; u64 18446744073709551615", "bool 1"),
    (LessOrEqual, ORDER, "bool 1 1 0 0 1 1"),
    (LessOrEqual, BITS, "bool 1 1 0 1"),
];

const REDUCE: &[(ReduceOp, &[usize], &str, &str)] = &[
    (ReduceOp::Sum, &[0], "[2,3]", "[1,3] 5 7 9"),
    (ReduceOp::Sum, &[0, 2], "[2,2,2]", "[1,2,1] 14 22"),
    (ReduceOp::Sum, &[], "[] 4", "[] 4"),
    (ReduceOp::Sum, &[1], "[2,0]", "[2,1] 0 0"),
    (ReduceOp::Sum, &[0], "f16 2048 1 1", "f16 2050"),
    (ReduceOp::Sum, &[0], "u8 200 100", "u8 44"),
    (ReduceOp::Product, &[1], "[2,3]", "[2,1] 6 120"),
    (ReduceOp::Product, &[0], "i8 16 9", "i8 -112"),
    (ReduceOp::Product, &[0], "i32[0]", "i32 1"),
    (ReduceOp::Max, &[1], "[2,3] -3 -1 -2 1 nan 2", "[2,1] -1 nan"),
    (ReduceOp::Max, &[0], "f16[0]", "f16 -inf"),
    (ReduceOp::Max, &[0], "i64[0]", "i64 -9223372036854775808"),
    (ReduceOp::Max, &[0], "u8[0]", "u8 0"),
    (ReduceOp::Max, &[1], "bool[2,2] 0 0 0 1", "bool[2,1] 0 1"),
    (ReduceOp::Min, &[1], "[2,3] 3 1 2 1 nan 0", "[2,1] 1 nan"),
    (ReduceOp::Min, &[0], "[0]", "inf"),
    (ReduceOp::Min, &[0], "i8[0]", "i8 127"),
    (ReduceOp::Min, &[0], "u64[0]", "u64 18446744073709551615"),
    (ReduceOp::Min, &[0], "bool[0]", "bool 1"),
];

#[rustfmt::skip]
fn others() -> Vec<Case> {
    use Distribution::{Normal, Uniform};
    let (sum, max) = (ReduceOp::Sum, ReduceOp::Max);
    let dense = Window::of_size;
    let scan = |op, axis, reverse| Op::Scan { op, axis, reverse };
    let pad = |axes: &[[usize; 3]]| Op::Pad(axes.iter().copied().map(padding).collect());
    let gather = |axis| Op::Gather { axis };
    let scatter = |axis, combine| Op::Scatter { axis, combine };
    let conv = |windows: &[Window], groups| Op::Conv { windows: windows.to_vec(), groups };
    let pool = |op, windows: &[Window]| Op::WindowReduce { op, windows: windows.to_vec() };
    let sort = |axis, descending| Op::Sort { axis, descending };
    let random = |distribution, dtype, seed| Op::Random { distribution, dtype, seed };
    let softmax = |axis, log| Op::Softmax { axis, log };
    let normalize = |axis, e, centered| Op::Normalize { axis, epsilon: Real(e), centered };
    let attention = |scale| Op::Attention { scale: Real(scale), guarded: false };
    vec![
        (Op::Input { name: "x".into(), info: info("[2]") }, "", "!takes (float32[2]), but was given ()"),
        (Op::Parameter { name: "w".into(), info: info("[2]") }, "", "7 8"),
        (Op::Parameter { name: "w".into(), info: info("[3]") }, "", "!no weight `w` of type float32[3]"),
        (Op::Constant(tensor("i8[1,2] 4 -4").into()), "", "i8[1,2] 4 -4"),
        (Op::Iota { info: info("i32[2,3]"), axis: 0 }, "", "i32[2,3] 0 0 0 1 1 1"),
        (Op::Iota { info: info("[2,3]"), axis: 1 }, "", "[2,3] 0 1 2 0 1 2"),
        (Op::Cast(DType::I8), "-1.9 1.9 300 -inf nan", "i8 -1 1 127 -128 0"),
        (Op::Cast(DType::U8), "i32 300 -1", "u8 44 255"),
        (Op::Cast(DType::Bool), "0 -0 0.1 nan", "bool 0 0 1 1"),
        (Op::Cast(DType::F32), "bool 0 1", "0 1"),
        (Op::Cast(DType::F16), "2049 2051 65520 1e-8", "f16 2048 2052 inf 0"),
        (Op::Cast(DType::BF16), "i32 257 259", "bf16 256 260"),
        (Op::Select, "bool 1 0 1; 1 nan inf; 4 5 nan", "1 5 inf"),
        (Op::Attention { scale: Real(1.0), guarded: true }, "[3,1]; [2,1] 0 0; [2,1] 2 4; [3,2] -inf -inf 0 nan 0 0", "[3,1] 0 0 3"),
        (scan(sum, 1, false), "[2,3]", "[2,3] 1 3 6 4 9 15"),
        (scan(sum, 0, false), "f16 2048 1 1", "f16 2048 2048 2050"),
        (scan(ReduceOp::Product, 0, true), "i32[3,2]", "i32[3,2] 15 48 15 24 5 6"),
        (scan(max, 0, false), "2 1 nan 5", "2 2 nan nan"),
        (scan(ReduceOp::Min, 0, true), "1 3 2 5", "1 2 2 5"),
        (Op::Reshape(vec![3, 1, 2]), "[2,3]", "[3,1,2] 1 2 3 4 5 6"),
        (Op::Reshape(vec![]), "u8[1,1] 9", "u8[] 9"),
        (Op::Transpose(vec![2, 0, 1]), "[2,2,3]", "[3,2,2] 1 4 7 10 2 5 8 11 3 6 9 12"),
        (Op::Broadcast(vec![2, 2, 2]), "[1,2,1]", "[2,2,2] 1 1 2 2 1 1 2 2"),
        (Op::Broadcast(vec![0, 2]), "[1,2]", "[0,2]"),
        (slice(&[(1, -1, 2), (1, 2, 2)]), "[2,4]", "[2,2] 6 8 2 4"),
        (slice(&[(2, isize::MIN, 1)]), "[3]", "3"),
        (slice(&[(9, 1, 0)]), "[3]", "[0]"),
        (pad(&[[1, 0, 0], [0, 1, 1]]), "[1,2]; [] 9", "[2,4] 9 9 9 9 1 9 2 9"),
        (pad(&[[1, 5, 1]]), "i8[0]; i8[] 9", "i8 9 9"),
        (Op::Concat { axis: 1 }, "[2,1] 8 9; [2,0]; [2,2]", "[2,3] 8 1 2 9 3 4"),
        (gather(0), "[3,2]; i64[2,1] 2 -3", "[2,1,2] 5 6 1 2"),
        (gather(1), "[2,3]; u8[] 1", "2 5"),
        (gather(1), "[2,2,3]; i32 1 0; i64 -1 1", "[2,2] 6 2 12 8"),
        (gather(0), "[3]; i64[0]", "[0]"),
        (gather(0), "[3]; i64 3", "!index 3 is out of range for an axis of size 3"),
        (gather(0), "[3]; i64 -4", "!index -4"),
        (gather(0), "[3]; u64 18446744073709551615", "!index 18446744073709551615"),
        (gather(0), "[2,3]; i64 0; i64 3", "!index 3"),
        (gather(0), "[0]; i64 0", "!axis of size 0"),
        (scatter(0, None), "[3]; 7 8 9; i64 0 -1 0", "9 2 8"),
        (scatter(1, Some(sum)), "[2,2]; [2,2] 10 20 30 40; i32 1 1", "[2,2] 1 32 3 74"),
        (scatter(0, Some(max)), "[2,2]; 9 0; i32 0 1; i32 1 1", "[2,2] 1 9 3 4"),
        (scatter(0, None), "[2]; [0]; i64[0]", "1 2"),
        (scatter(0, None), "[2]; 5; i64 2", "!index 2"),
        (Op::MatMul, "[2,3]; [3,2]", "[2,2] 22 28 49 64"),
        (Op::MatMul, "[2,1,2]; [2,2,2]", "[2,1,2] 7 10 43 50"),
        (Op::MatMul, "[2,1,2]; [2,2]", "[2,1,2] 7 10 15 22"),
        (Op::MatMul, "[1,0]; [0,2]", "[1,2] 0 0"),
        (Op::MatMul, "i8[1,2] 100 100; i8[2,1] 2 1", "i8[1,1] 44"),
        (Op::MatMul, "f16[1,3] 2048 1 1; f16[3,1] 1 1 1", "f16[1,1] 2050"),
        (Op::MatMul, "[1,1] 0; [1,1] inf", "[1,1] nan"),
        (conv(&[dense(2), dense(2)], 1), "[1,1,2,3]; [1,1,2,2]", "[1,1,1,2] 37 47"),
        (conv(&[dense(1)], 1), "i32[2,2,1]; i32[2,2,1]", "i32[2,2,1] 5 11 11 25"),
        (conv(&[window(2, 2, 2, [1, 0, 1])], 1), "[1,1,5]; [1,1,2] 1 10", "[1,1,3] 20 42 4"),
        (conv(&[window(2, 1, 1, [1, 1, 1])], 1), "[1,1,2]; [1,1,2] 1 10", "[1,1,4] 10 1 20 2"),
        (conv(&[dense(1)], 2), "[1,4,1]; [4,2,1]", "[1,4,1] 5 11 39 53"),
        (conv(&[window(2, 1, 1, [1, 0, 0])], 1), "[1,1,1]; [1,1,2] inf 1", "[1,1,1] nan"),
        (conv(&[dense(3)], 1), "[1,1,2]; [1,1,3]", "[1,1,0]"),
        (pool(max, &[window(2, 2, 1, [1, 0, 2])]), "-1 -3 -2", "-1 -2 -inf"),
        (pool(sum, &[dense(2), window(2, 1, 2, [0; 3])]), "[2,4]", "[1,2] 16 20"),
        (pool(ReduceOp::Product, &[window(3, 1, 1, [0, 1, 0])]), "i32 2 3 4", "i32 6 3 12"),
        (sort(0, false), "2 nan 1 2 -inf inf", "i64 4 2 0 3 5 1"),
        (sort(0, true), "2 nan 1 2 nan", "i64 1 4 0 3 2"),
        (sort(0, false), "u8[2,2] 3 1 2 4", "i64[2,2] 1 0 0 1"),
        // Seed 0 is SplitMix64's own sequence, which begins 0xe220a8397b1dcdaf.
        (random(Uniform, DType::F64, 0), "i64 0 1", "f64 0.8833108082136426 0.43152799704850997"),
        (random(Uniform, DType::F32, 7), "i64 0 1 -1", "0.52434593 0.30213898 0.7169742"),
        (random(Uniform, DType::F16, 7), "i64 0 1", "f16 0.52392578125 0.3017578125"),
        (random(Uniform, DType::BF16, 7), "i64[] 0", "bf16[] 0.5234375"),
        (random(Normal, DType::F32, 7), "i64 0 1 -1", "-0.10873694 0.14546388 -0.43593171"),
        (Op::DynamicSlice { axis: 1, len: 2 }, "[2,3]; i32[] 1", "[2,2] 2 3 5 6"),
        (Op::DynamicSlice { axis: 0, len: 2 }, "[3]; i64[] 2", "!index 2"),
        (Op::DynamicSlice { axis: 0, len: 1 }, "[3]; i64[] -1", "!index -1"),
        (Op::DynamicUpdate { axis: 1 }, "[2,3]; [2,1] 8 9; u8[] 2", "[2,3] 1 2 8 4 5 9"),
        (Op::DynamicUpdate { axis: 0 }, "[3]; [2]; i64[] 2", "!index 2"),
        (fibonacci(3), "i64[] 1; i64[] 1; i64[] 10", "i64[] 13; i64[] 35"),
        (fibonacci(0), "i64[] 1; i64[] 2; i64[] 10", "i64[] 1; i64[] 2"),
        (softmax(0, false), "[2,2] 0 1000 1.0986123 1000", "[2,2] 0.25 0.5 0.75 0.5"),
        (softmax(1, false), "[3,2] -inf 0 -inf -inf 1 nan", "[3,2] 0 1 nan nan nan nan"),
        (softmax(0, false), "inf 1", "nan nan"),
        (softmax(0, true), "0 0 -1000", "-0.69314718 -0.69314718 -1000.69315"),
        (softmax(0, true), "f64 0 -40", "f64 -4.248354255291589e-18 -40"),
        (normalize(1, 3.0, true), "[2,2] 1 3 5 5", "[2,2] -0.5 0.5 0 0"),
        (normalize(0, 0.0, false), "[2,2] 1 7 -1 7", "[2,2] 0.2 1.4 -0.2 1.4"),
        (normalize(0, 0.0, true), "f16 -1000 1000", "f16 -1 1"),
        (normalize(1, 1.0, true), "[2,0]", "[2,0]"),
        (attention(0.5), "[2,1] 0 2; [2,1] 0 1.0986123; [2,2] 4 0 8 4", "[2,2] 6 2 7 3"),
        (attention(1.0), "[2,1,1] 0 0; [2,2,1]; [2,2,1]; [2,1,2] -inf 0 0 0", "[2,1,1] 2 3.5"),
        (attention(1.0), "[1,1]; [0,1]; [0,2]", "[1,2] 0 0"),
        (Op::Checked(Check::Finite), "2 -inf nan; bool 0 1 1", "2 -inf nan"),
        (Op::Checked(Check::Cast(DType::I32)), "i64 -2147483648 7", "i32 -2147483648 7"),
        (Op::Checked(Check::Binary(Sub)), "u32 5 4294967295; u32 5 1", "u32 0 4294967294"),
        (Op::QuantizedMatMul(DType::I32), "u8[2,2] 255 0 3 4; i8[2,1] -128 127; u8[2,1] 0 1; i8[1,1] 127", "i32[2,1] -65025 -510"),
        (Op::QuantizedMatMul(DType::F32), "i8[1,2] 1 2; u8[2,2]; i8[1,1] -1; u8[1,2] 0 1", "[1,2] 11 11"),
        (Op::QuantizedMatMul(DType::I32), "u8[1,0]; u8[0,1]; u8[1,1]; u8[1,1]", "i32[1,1] 0"),
        (attention_gradient(AttentionOperand::Queries), "[1,1] 0; [2,1] 0 2; [2,1] 4 8; [1,1] 1; [1,1] 6", "[1,1] 1"),
        (attention_gradient(AttentionOperand::Keys), "[1,1] 3; [2,1] 2 2; [2,1] 4 8; [1,1] 1; [1,1] 6", "[2,1] -1.5 1.5"),
        (attention_gradient(AttentionOperand::Values), "[1,1] 3; [2,1] 2 2; [2,1] 4 8; [1,1] 5; [1,1] 6; [1,2] -inf 0", "[2,1] 0 5"),
        (Op::FilterGradient { windows: vec![window(2, 2, 1, [0; 3])], groups: 1 }, "[1,1,5]; [1,1,2] 1 10", "[1,1,2] 31 42"),
        (Op::FilterGradient { windows: vec![Window::of_size(1)], groups: 2 }, "[2,2,1]; [2,2,1] 1 1 10 10", "[2,1,1] 31 42"),
        (Op::MaxPoolGradient { windows: vec![window(2, 1, 1, [2, 0, 0])] }, "1 5 5; 1 2 4 8", "2 12 0"),
        (Op::GeluSlope, "0 1 40", "0.5 1.0833155 1"),
        (Op::QuantizedConv { windows: vec![window(2, 1, 1, [1, 0, 0])], groups: 1, dtype: DType::I32 }, "u8[1,1,2] 255 3; i8[2,1,2] 1 2 -128 0; u8[1,1,1] 5; i8[2,1,1] 0 1", "i32[1,2,2] 500 246 -250 -32248"),
        (Op::MaskedAttention { scale: Real(1.0), guarded: false }, "[2,1] 1 1; [2,1] 0 nan; [2,1] 2 4; [2,2] 0 0 0 -inf; bool[2,2] 0 1 0 1", "[2,1] 3 2"),
        (Op::Fourier { len: 2, inverse: false, one_sided: false }, "[3,2] 3 1 1 2 9 9", "[2,2] 4 3 2 -1"),
        (Op::Fourier { len: 2, inverse: true, one_sided: true }, "[2,2] 4 0 2 0", "[2,1] 3 1"),
        (Op::BlockMatMul(Blocks { bits: 4, size: 2, by_depth: false, is_signed: false, may_round: false, is_transposed: false }), "[1,3] 1 10 100; u8[1,2] 121 10; [1,2] 2 0.5", "[1,1] 82"),
        (Op::BlockMatMul(Blocks { bits: 4, size: 2, by_depth: false, is_signed: false, may_round: false, is_transposed: true }), "[1,1] 10; u8[1,2] 121 10; [1,2] 2 0.5", "[1,4] 20 -20 10 -40"),
        (Op::BlockMatMul(Blocks { bits: 4, size: 2, by_depth: true, is_signed: true, may_round: false, is_transposed: false }), "[1,1] 1; u8[1,1] 47; [2,1] 1 3; [2,1] 8 9", "[1,2] -1 3"),
        (Op::CachedAttention(Attending { scale: Real(1.0), cap: Real(0.0), window: None, longest: 2 }), "[1,1,2,1] 0 0; [3,1] nan 1 nan; [3,1] nan 2 nan; i64[1,1] 1; i64 1; [1,1,2,1] 1 1; [1,1,2,1] 4 9; [1,0]; [0]", "[1,1,2,1] 3 5"),
        (Op::Quantize, "1 3 -9 900 nan; 2 2 1 1 1; u8 5 5 5 5 5", "u8 5 7 0 255 0"),
        (Op::QuantizationScale, "-255 9 0; 255 510 0", "2 2 1"),
        (Op::QuantizationZero, "-100 9 -3 0; 410 510 -1 0", "u8 50 0 255 0"),
        (Op::BitCast(DType::I32), "1 -2", "i32 1065353216 -1073741824"),
        (Op::Recurrent { cell: serigraph_graph::Cell::Rnn, reversed: vec![true] }, "[2,1,1] -100 50; [1,1,1] 200; 0; [1,1,1] 0", "[3,1,1] 1 1 1"),
        (Op::Recurrent { cell: serigraph_graph::Cell::Lstm, reversed: vec![false] }, "[2,1,4] 0 99 0 99 0 0 0 0; [4,1,1] 0 0 0 0; 0 0 0 0; [2,1,1] 0 79; i32 1", "[4,1,1] 1 0 1 40"),
        (Op::TreeEnsemble { op: ReduceOp::Sum, targets: 2, depth: 1 }, "[3,1] 1 3 nan; i32[1,4] 0 9 -1 -2; 2; i32 0 -2; i32 0 1; [2,1] 5 7", "[3,2] 5 7 0 14 5 7"),
    ]
}

fn attention_gradient(of: AttentionOperand) -> Op {
    Op::AttentionGradient { scale: Real(0.5), guarded: false, of }
}

pub(crate) fn cases() -> Vec<Case> {
    let unary = UNARY.iter().map(|&(op, x, y)| (Op::Unary(op), x, y));
    let binary = BINARY.iter().map(|&(op, x, y)| (Op::Binary(op), x, y));
    let reduce =
        REDUCE.iter().map(|&(op, axes, x, y)| (Op::Reduce { op, axes: axes.into() }, x, y));
    unary.chain(binary).chain(reduce).chain(others()).collect()
}

#[test]
fn each_primitive_gives_the_worked_values() {
    each(&cases(), |(op, operands, results)| {
        gives(run(&single(op, operands).unwrap(), &tensors(operands)), results)
    });
}

/// The variants of `T` that `covered` lacks. Serde lists them all when it meets an unknown one.
fn missing<T: DeserializeOwned + std::fmt::Debug>(covered: impl Iterator<Item = T>) -> Vec<String> {
    let message = serde_json::from_str::<T>("\"?\"").unwrap_err().to_string();
    let mut variants: Vec<_> = message.split('`').skip(3).step_by(2).map(String::from).collect();
    assert!(variants.len() > 1, "{message}");
    covered.for_each(|op| variants.retain(|name| *name != format!("{op:?}")));
    variants
}

#[test]
fn every_primitive_and_function_has_a_case() {
    let cases = cases();
    each(Primitive::ALL, |&kind| same(cases.iter().any(|case| case.0.primitive() == kind), true));
    assert_eq!(missing(UNARY.iter().map(|row| row.0)), [""; 0]);
    assert_eq!(missing(BINARY.iter().map(|row| row.0)), [""; 0]);
    assert_eq!(missing(REDUCE.iter().map(|row| row.0)), [""; 0]);
}
