//! Edge cases and refusals, worked by hand. `tests/conformance` runs every operator on usual ones.

use crate::table::{each, gives};
use crate::{import, model, run, writer};

/// The opset, the nodes, their inputs, and the last node's outputs or `!` and its refusal.
type Case = (i64, &'static str, &'static str, &'static str);

const BITS: &str = "bool[2,1] 0 1; bool 0 1";

#[rustfmt::skip]
const ELEMENTWISE: &[Case] = &[
    (13, "y = Abs a", "i32 -2 3", "i32 2 3"),
    (13, "y = Ceil a", "-1.5 1.2", "-1 2"),
    (13, "y = Cos a", "2", "-0.41614684"),
    (13, "y = Erf a", "-0.5", "-0.52049988"),
    (13, "y = Exp a", "2", "7.3890561"),
    (13, "y = Floor a", "-1.5 1.7", "-2 1"),
    (13, "y = Log a", "2", "0.69314718"),
    (13, "y = Neg a", "-2 3", "2 -3"),
    (13, "y = Not a", "bool 0 1", "bool 1 0"),
    (13, "y = Round a", "1.5 2.5", "2 2"),
    (13, "y = Sigmoid a", "2", "0.88079708"),
    (13, "y = Sign a", "-4 0 2", "-1 0 1"),
    (13, "y = Sin a", "2", "0.90929743"),
    (13, "y = Sqrt a", "9", "3"),
    (13, "y = Tanh a", "2", "0.96402758"),
    (7, "y = Add a b", "[2,1]; 10 20", "[2,2] 11 21 12 22"),
    (13, "y = Add a b", "[2]; [3]", "!node `y` (Add): Add cannot take (float32[2], float32[3])"),
    (13, "y = Add a", "[2]", "!input 1 is missing"),
    (13, "y = Sub a b", "[] 1; 3 5", "-2 -4"),
    (13, "y = Mul a b", "2 3; 4", "8 12"),
    (13, "y = Div a b", "i32 7 -7; i32 2", "i32 3 -3"),
    (13, "y = And a b", BITS, "bool[2,2] 0 0 0 1"),
    (13, "y = Or a b", BITS, "bool[2,2] 0 1 1 1"),
    (13, "y = Xor a b", BITS, "bool[2,2] 0 1 1 0"),
    (13, "y = Equal a b", "1 2 nan; 2", "bool 0 1 0"),
    (13, "y = Less a b", "1 2 3 nan; 2", "bool 1 0 0 0"),
    (13, "y = LessOrEqual a b", "1 2 3 nan; 2", "bool 1 1 0 0"),
    (13, "y = Greater a b", "1 2 3 nan; 2", "bool 0 0 1 0"),
    (13, "y = GreaterOrEqual a b", "1 2 3 nan; 2", "bool 0 1 1 0"),
    (13, "y = Max a b c", "1 5 1; 2; 0 0 3", "2 5 3"),
    (13, "y = Min a b", "1 5; 2", "1 2"),
    (13, "y = Sum a b a", "1 5; 2", "4 12"),
    (13, "y = Sum", "", "!input 0 is missing"),
    (13, "y = Identity a", "u8 4", "u8 4"),
    (13, "y = Cast a to=6", "-1.7 2.7", "i32 -1 2"),
    (13, "y = Cast a to=8", "1", "!does not compute with"),
    (13, "y = Cast a", "1", "!attribute `to` is missing"),
    (15, "y = CastLike a b", "0 3; bool[0]", "bool 0 1"),
    (7, "y = Clip a min=-1.0 max=2.0", "-5 1 5", "-1 1 2"),
    (11, "y = Clip a _ b", "i8 -5 5; i8[] 2", "i8 -5 2"),
    (13, "y = Clip a b c", "0 9; [] 3; [] 1", "1 1"),
    (7, "y m = Dropout a ratio=0.5", "3 4", "3 4; 1 1"),
    (12, "y m = Dropout a b c", "3 4; [] 0.5; bool[] 0", "3 4; bool 1 1"),
    (12, "y = Dropout a b c", "3 4; [] 0; bool[] 1", "3 4"),
    (12, "y = Dropout a _ b", "0 0; bool[] 1", "0 0"),
    (11, "y s z = DynamicQuantizeLinear a", "-10 5 500", "u8 0 7 255; [] 2; u8[] 5"),
    (11, "y s z = DynamicQuantizeLinear a", "0 0", "u8 0 0; [] 1; u8[] 0"),
    (20, "y = Gelu a", "2", "1.9544997"),
    (20, "y = Gelu a approximate=tanh", "2", "1.9545977"),
    (20, "y = Gelu a approximate=fast", "2", "!one of none, tanh"),
    (13, "y = IsNaN a", "1 nan inf", "bool 0 1 0"),
    (13, "y = LeakyRelu a", "-100 2", "-1 2"),
    (13, "y = LeakyRelu a alpha=2.0", "-3 2", "-6 2"),
    (7, "y = Pow a b", "2 3; 3", "8 27"),
    (15, "y = Pow a b", "i32 9; 0.5", "i32 3"),
    (15, "y = Pow a b", "f16 -1; i64 2049", "f16 -1"),
    (15, "y = Pow a b", "i32 0; i64 4294967296", "i32 0"),
    (13, "y = Reciprocal a", "4 0", "0.25 inf"),
    (14, "y = Relu a", "i32 -1 2", "i32 0 2"),
    (16, "y = Where a b c", "bool[2,1] 1 0; 1 2; [] 9", "[2,2] 1 2 9 9"),
];

#[rustfmt::skip]
const INDEXING: &[Case] = &[
    (13, "y = Concat a b axis=-1", "[2,1] 8 9; [2,2]", "[2,3] 8 1 2 9 3 4"),
    (13, "y = Concat a a axis=1", "[2]", "!axis 1 does not exist"),
    (13, "y = Gather a b axis=1", "[2,3]; i32 -1 0", "[2,2] 3 1 6 4"),
    (13, "y = Gather a b", "[2]; i64[] 2", "!node `y`: index 2 is out of range"),
    (13, "y = GatherElements a b axis=1", "[3,2]; i64[2,3] 1 0 -1 0 0 1", "[2,3] 2 1 2 3 3 4"),
    (13, "y = GatherElements a b", "[2]; i64[1,1] 0", "!its data's 1 axes"),
    (11, "y = GatherND a b", "[2,2,2]; i64[2,2] 0 1 -1 0", "[2,2] 3 4 5 6"),
    (13, "y = GatherND a b batch_dims=1", "[2,3]; i64[2,1] 2 0", "3 4"),
    (13, "y = GatherND a b batch_dims=1", "[2,3]; i64[1,1] 2", "!differ on the first 1 axes"),
    (13, "y = GatherND a b", "[2]; i64 0 0", "!more axes"),
    (9, "y = Slice a starts=1, ends=99, axes=1,", "[2,3]", "[2,2] 2 3 5 6"),
    (10, "y = Slice a b c", "[2,3]; i32 1 -2; i32 2 -1", "[1,1] 5"),
    (13, "y = Slice a b c _ d", "[5]; i64 -1; i64 -9223372036854775808; i64 -2", "5 3 1"),
    (13, "y = Slice a b c _ c", "[5]; i64 1; i64 9223372036854775807", "2"),
    (13, "y = Slice a b c", "[5]; i64 3; i64 1", "[0]"),
    (13, "y = Slice a b b _ b", "[0]; i64 -1", "[0]"),
    (13, "y = Slice a b b _ b", "[5]; i64 0", "!non-zero steps"),
    (13, "y = Slice a b b c", "[5]; i64 0 1; i64 0 -1", "!repeat"),
    (11, "y z = Split a split=1,2 axis=1", "[2,3]", "[2,1] 1 4; [2,2] 2 3 5 6"),
    (13, "y z = Split a b", "[3]; i64 0 3", "[0]; 1 2 3"),
    (18, "x y z = Split a num_outputs=3", "[5]", "1 2; 3 4; 5"),
    (13, "y z = Split a b", "[3]; i64 1 1", "!do not add up"),
    (13, "y z = Split a b", "[3]; i64 1 1 1", "!3 parts, but 2 outputs"),
];

#[rustfmt::skip]
const LINEAR: &[Case] = &[
    (7, "y = Gemm a b c alpha=2.0 beta=0.5", "[1,2]; [2,2]; 2 4", "[1,2] 15 22"),
    (11, "y = Gemm a b transA=1 transB=1", "[2,1]; [2,2]", "[1,2] 5 11"),
    (13, "y = Gemm a b c beta=0.0", "[1,1]; [1,1]; nan", "[1,1] 1"),
    (13, "y = Gemm a a alpha=0.25", "f16[1,1] 400", "f16[1,1] 40000"),
    (13, "y = Gemm a a alpha=0.5", "i32[1,1]", "!`alpha` is 0.5"),
    (13, "y = Gemm a a a beta=-1.0", "u32[1,1]", "!`beta` is -1"),
    (13, "y = Gemm a a b", "[1,1]; [2]", "!only size 1"),
    (29, "y = Gemm a b a transA=1", "[2]; [2,2]", "8 12"),
    (29, "y = Gemm a b transA=1", "[2,2,1]; [2,1]", "[2,1,1] 5 11"),
    (29, "y = Gemm a a", "[2]", "!must be a matrix"),
    (13, "y = MatMul a a", "[3]", "[] 14"),
    (13, "y = MatMul a b", "[2]; [2,2,1]", "[2,1] 5 11"),
    (13, "y = MatMul a b", "[2,1,2]; [2]", "[2,1] 5 11"),
    (13, "y = MatMul a b", "[2,1,1,2]; [2,2,1]", "[2,2,1,1] 5 11 11 25"),
    (13, "y = MatMul a b", "[2,1,1,2]; [1,2,1]", "[2,1,1,1] 5 11"),
    (13, "y = MatMul a b", "[2,1,1]; [3,1,1]", "!do not broadcast"),
    (13, "y = MatMul a b", "[2,1]; [3,1]", "!inner sizes"),
    (13, "y = MatMul a a", "[]", "!scalar"),
];

#[rustfmt::skip]
const REDUCTION: &[Case] = &[
    (13, "y = ReduceMax a axes=-1, keepdims=0", "[2,3]", "3 6"),
    (18, "y = ReduceMin a b", "[2,3]; i64 0", "[1,3] 1 2 3"),
    (13, "y = ReduceProd a", "[2,2]", "[1,1] 24"),
    (11, "y = ReduceSum a axes=2,0", "[2,2,2]", "[1,2,1] 14 22"),
    (13, "y = ReduceSum a b keepdims=0", "[2,2]; i64[0]", "[] 10"),
    (13, "y = ReduceSum a noop_with_empty_axes=1", "-0 2", "-0 2"),
    (13, "y = ReduceMean a axes=1,", "f16[1,2] 60000 60000", "f16[1,1] 60000"),
    (13, "y = ReduceMean a", "i32 2000000000 2000000003", "i32 2000000001"),
    (13, "y = GlobalAveragePool a", "[1,2,1,2]", "[1,2,1,1] 1.5 3.5"),
    (14, "y = CumSum a b", "[2,2]; i32[] -2", "[2,2] 1 2 4 6"),
    (14, "y = CumSum a b exclusive=1", "[3]; i64[] 0", "0 1 3"),
    (14, "y = CumSum a b exclusive=1 reverse=1", "[3]; i64[] 0", "5 3 0"),
    (14, "y = CumSum a b", "[3]; i64 0 0", "!exactly one element"),
    (12, "y = Softmax a", "[1,2,2] 5 5 5 5", "[1,2,2] 0.25 0.25 0.25 0.25"),
    (13, "y = Softmax a", "[1,2,2] 5 5 5 5", "[1,2,2] 0.5 0.5 0.5 0.5"),
    (12, "y = LogSoftmax a axis=0", "[1,2] 5 5", "[1,2] -0.69314718 -0.69314718"),
    (13, "y = LogSoftmax a axis=0", "[1,2] 5 5", "[1,2] 0 0"),
    (15, "y = BatchNormalization a b c d e epsilon=1.0", "[1,2,2]; 2 6; 10 20; 1 2; 3 8", "[1,2,2] 10 11 22 24"),
    (7, "y = BatchNormalization a b b b c epsilon=0.0 spatial=0", "[1,1,2] 3 8; [1,2]; [1,2] 1 4", "[1,1,2] 3 8"),
    (15, "y m v = BatchNormalization a b b b b epsilon=0.0 momentum=0.75 training_mode=1", "[2,1] 2 10; 2", "[2,1] 0 4; 3; 5.5"),
    (9, "y m v = BatchNormalization a b b b b", "[2,1]; 2", "!cannot compute its output `m`"),
    (17, "y = LayerNormalization a b c epsilon=3.0", "[2,2] 1 3 5 5; 2 4; 10 20", "[2,2] 9 22 10 20"),
    (17, "y m r = LayerNormalization a b axis=0 epsilon=0.0", "f16[2,1] 1 5; f16 3", "f16[2,1] -3 3; [1,1] 3; [1,1] 0.5"),
];

#[rustfmt::skip]
const SHAPES: &[Case] = &[
    (13, "y = Constant value_float=1.5", "", "[] 1.5"),
    (13, "y = Constant value_floats=", "", "[0]"),
    (13, "y = Constant value_int=3", "", "i64[] 3"),
    (13, "y = Constant value_ints=3,4", "", "i64 3 4"),
    (13, "y = Constant value_string=text", "", "!not strings"),
    (13, "y = ConstantOfShape a", "i64 1 2", "[1,2] 0 0"),
    (13, "y = ConstantOfShape a", "i64 -1", "!negative size"),
    (13, "y = ConstantOfShape a", "i64 4294967296 4294967296", "!too large"),
    (13, "y = Expand a b", "[2,1]; i64 1 1 2", "[1,2,2] 1 1 2 2"),
    (13, "y = Expand a b", "[2]; i64 3", "!does not broadcast"),
    (13, "y = Flatten a", "[1,2,2]", "[1,4]"),
    (13, "y = Flatten a axis=-1", "[1,2,3]", "[2,3]"),
    (13, "y = Flatten a axis=2", "[2,2]", "[4,1]"),
    (11, "y = Range a b c", "i32[] 10; i32[] 3; i32[] -3", "i32 10 7 4"),
    (11, "y = Range a b c", "[] 1; [] 2.1; [] 0.5", "1 1.5 2"),
    (11, "y = Range a b a", "i64[] 3; i64[] 1", "i64[0]"),
    (27, "y = Range a b c", "f16[] 2048; f16[] 2052; f16[] 1", "f16 2048 2048 2050 2052"),
    (11, "y = Range a a a", "[] 0", "!step is zero"),
    (11, "y = Range a b a", "[] 1; [] inf", "!too large"),
    (13, "y = Reshape a b", "[2,3,2]; i64 0 -1 3", "[2,2,3]"),
    (13, "y = Reshape a b", "[0,3,2]; i64 0 -1", "[0,6]"),
    (13, "y = Reshape a b", "[0,3]; i64 -1 3", "[0,3]"),
    (14, "y = Reshape a b allowzero=1", "[2,0]; i64 0 5", "[0,5]"),
    (13, "y = Reshape a b", "[5]; i64 2 -1", "!shape [5] cannot become [2, -1]"),
    (14, "y = Reshape a b allowzero=1", "[5]; i64 0 -1", "!cannot become"),
    (13, "y = Shape a", "[2,0]", "i64 2 0"),
    (15, "y = Shape a start=-2 end=9", "[1,2,3]", "i64 2 3"),
    (15, "y = Shape a start=2 end=1", "[1,2,3]", "i64[0]"),
    (13, "y = Size a", "[2,3]", "i64[] 6"),
    (11, "y = Squeeze a axes=-1,", "[1,2,1]", "[1,2]"),
    (13, "y = Squeeze a", "[1,2,1]", "[2]"),
    (13, "y = Squeeze a b", "[1,2]; i64 1", "!does not have size 1"),
    (13, "y = Transpose a", "[2,3]", "[3,2] 1 4 2 5 3 6"),
    (13, "y = Transpose a perm=1,2,0", "[2,1,3]", "[1,3,2] 1 4 2 5 3 6"),
    (11, "y = Unsqueeze a axes=3,0", "[2,3]", "[1,2,3,1]"),
    (13, "y = Unsqueeze a b", "[2]; i64 -1", "[2,1]"),
    (13, "y = Unsqueeze a b", "[2]; i64 0 -3", "!repeat"),
    (13, "x = Unsqueeze a b; y = Neg x", "[2]; i64[64]", "!over 64 axes"),
];

#[rustfmt::skip]
const WINDOWS: &[Case] = &[
    (11, "y = Conv a b c", "[1,1,2,3]; [1,1,2,2]; 100", "[1,1,1,2] 137 147"),
    (11, "y = Conv a b pads=1,0 strides=2, dilations=2,", "[1,1,5]; [1,1,2] 1 10", "[1,1,2] 20 42"),
    (11, "y = Conv a b auto_pad=SAME_UPPER", "[1,1,3]; [1,1,2] 1 10", "[1,1,3] 21 32 3"),
    (11, "y = Conv a b auto_pad=SAME_LOWER", "[1,1,3]; [1,1,2] 1 10", "[1,1,3] 10 21 32"),
    (11, "y = Conv a b auto_pad=SAME_UPPER strides=4,", "[1,1,8]; [1,1,1]", "[1,1,2] 1 5"),
    (11, "y = Conv a b group=2", "[1,2,1]; [2,1,1] 10 100", "[1,2,1] 10 200"),
    (11, "y = Conv a b", "[1,1,2]; [1,1,3]", "!does not fit"),
    (11, "y = Conv a b auto_pad=SAME_UPPER", "[1,1,0]; [1,1,3]", "!does not fit"),
    (11, "y = Conv a a strides=0,", "[1,1,1]", "!`strides` must be 1 numbers from 1"),
    (11, "y = Conv a a pads=0,9223372036854775807", "[1,1,1]", "!`pads`"),
    (7, "y = MaxPool a kernel_shape=2, pads=1,1", "[1,1,2] -2 -1", "[1,1,3] -2 -1 -1"),
    (12, "y = MaxPool a kernel_shape=2,2 dilations=1,2", "u8[1,1,2,4]", "u8[1,1,1,2] 7 8"),
    (12, "y = MaxPool a kernel_shape=2, dilations=2, auto_pad=SAME_UPPER", "[1,1,3]", "[1,1,3] 2 3 2"),
    (12, "y = MaxPool a kernel_shape=2, strides=2, ceil_mode=1", "[1,1,5]", "[1,1,3] 2 4 5"),
    (12, "y = MaxPool a kernel_shape=1, strides=2, ceil_mode=1", "[1,1,2]", "[1,1,1] 1"),
    (12, "y = MaxPool a kernel_shape=3, strides=2, ceil_mode=1", "[1,1,2]", "[1,1,1] 2"),
    (12, "y = MaxPool a kernel_shape=3, ceil_mode=1", "[1,1,2]", "!does not fit"),
    (12, "y i = MaxPool a kernel_shape=1,", "[1,1,2]", "[1,1,2]; i64[1,1,2] 0 1"),
    (12, "y = MaxPool a", "[1,1,2]", "!`kernel_shape` is missing"),
    (7, "y = AveragePool a kernel_shape=2, pads=1,1", "[1,1,2] 2 4", "[1,1,3] 2 3 4"),
    (7, "y = AveragePool a kernel_shape=2, pads=1,1 count_include_pad=1", "[1,1,2] 2 4", "[1,1,3] 1 3 2"),
    // What `ceil_mode` hangs over the end is not padding, so it never counts.
    (19, "y = AveragePool a kernel_shape=2, strides=2, pads=1,0 ceil_mode=1 count_include_pad=1", "[1,1,4]", "[1,1,3] 0.5 2.5 4"),
    (19, "y = AveragePool a kernel_shape=2, dilations=2, auto_pad=VALID", "f16[1,1,3] 60000 0 60000", "f16[1,1,1] 60000"),
];

#[rustfmt::skip]
const COMPOSED: &[Case] = &[
    (28, "y = Mod a b", "-0 0 -1 1 5; 2 -2 inf inf -3", "0 -0 inf 1 -1"),
    (13, "y = Mod a b", "u8 250; u8 200", "u8 50"),
    (28, "y = BitShift a b direction=RIGHT", "i8 -128 -1 127 -5; i8 7 9 7 1", "i8 -1 -1 0 -3"),
    (11, "y = BitShift a b direction=LEFT", "u64 3 1; u64 63 64", "u64 9223372036854775808 0"),
    (26, "y = BitCast a to=6", "1", "i32 1065353216"),
    (29, "p = Pack a radix=3 group_size=39; y = Unpack p b radix=3 group_size=39", "u8 2 1 0 2; i64[] 4", "u8 2 1 0 2"),
    (29, "y = Unpack a b bits=4", "u8 1; i64[] 3", "!do not fill"),
    (13, "y = Mean a a", "f16 60000", "f16 60000"),
    (18, "y = ReduceL1 a noop_with_empty_axes=1", "-2 3", "2 3"),
    (18, "y = ReduceLogSumExp a", "1000 1000 -inf", "1000.69315"),
    (29, "y = LogCumSumExp a", "-inf -1000 1000 inf", "-inf -1000 1000 inf"),
    (13, "y = ArgMax a", "1 nan 3", "i64 1"),
    (13, "y = ArgMax a", "[0]", "!no element to choose"),
    (11, "y i = TopK a b", "[2]; i64 3", "!asks for 3 of 2"),
    (9, "y = OneHot a b c", "i64 -1; i64 2; 0 1", "[1,2] 0 0"),
    (11, "y = OneHot a b c", "i64 -1; i64 2; 0 1", "[1,2] 0 1"),
    (13, "y = NonZero a", "[2,2] 0 5 6 0", "i64[2,2] 0 1 1 0"),
    (13, "y = NonZero a", "[65]", "!depends on the data in input `a`"),
    (13, "y = GatherND a b", "[2]; i64[2,0]", "[2,2] 1 2 1 2"),
    (18, "y = ScatterND a b c reduction=add", "bool 0 1; i64[2,1] 0 1; bool 1 0", "bool 1 1"),
    (29, "y = ScatterElements a b c reduction=mean", "i64 9223372036854775807 -1; i64 0 1; i64 9223372036854775805 -2", "i64 9223372036854775806 -2"),
    (13, "y = Pad a b mode=reflect", "[3]; i64 5 0", "2 1 2 3 2 1 2 3"),
    (13, "y = Pad a b mode=edge", "[0]; i64 1 0", "!no element to pad with"),
    (13, "y = Pad a b", "[3]; i64 -5 1", "!cut more than all"),
    (18, "y = GroupNormalization a b c num_groups=1 epsilon=0.0", "[1,2] 1 3; 2; 10", "[1,2] 8 12"),
    (12, "y = Einsum a equation=i->ii", "[2]", "!occur there once"),
    (12, "y = Einsum a b equation=i,i", "[2]; [3]", "!only size 1"),
    (12, "y = Einsum a equation=i.", "[2]", "!must be letters"),
    (11, "y = Det a", "[2,2,2] 0 1 2 0 0 1 0 3", "-2 0"),
    (13, "y = Resize a _ b", "[10]; 0.7", "1 3 4 5 7 8 10"),
    (13, "y = Resize a _ b mode=linear", "u8 0 255; 2", "u8 0 63 191 255"),
    (13, "y = Resize a", "[2]", "!either scales or sizes"),
    (19, "y = AveragePool a kernel_shape=2, dilations=2, strides=2, ceil_mode=1 count_include_pad=1", "[1,1,4]", "[1,1,2] 2 1.5"),
    (16, "y = RoiAlign a b c", "[1,1,2,2]; [1,4] 0 0 2 2; i64 0", "[1,1,1,1] 2.5"),
    (16, "y = RoiAlign a b c", "[1,1,2,2]; [1,4]; i64 1", "!in image 1 of 1"),
    (11, "y = NonMaxSuppression a b c d", "[1,1,4]; [1,1,1]; i64 1; 2", "!not from 0 to 1"),
    (14, "y h = RNN a b b _ _ c", "[0,1,1]; [1,1,1]; [1,1,1] 7", "[0,1,1,1]; [1,1,1] 0"),
    (14, "y = RNN a a a activations=Gelu,", "[1,1,1]", "!`Gelu` is not an activation"),
    (14, "y = LSTM a a a", "[1,1,1]", "!`W` has shape [1, 1, 1], but needs [1, 4, 1]"),
    (23, "y = Attention a a a b", "[1,1,2,1]; bool[2,2] 0 0 0 1", "[1,1,2,1] 0 2"),
    (23, "y = Attention a b b", "[1,3,1,1]; [1,2,1,1]", "!3 heads cannot share 2"),
    (13, "p = Softmax a; q = Where b c p; y = MatMul q d", "[2,2] 0 0 -inf -inf; bool[2,1] 0 1; [] 0; [2,1]", "[2,1] 1.5 0"),
    (13, "s = SplitToSequence a b; t = SequenceAt s c; y = Identity t", "[5]; i64[] 2; i64[] -1", "5"),
    (13, "s = SequenceEmpty; t = SequenceInsert s a; y = ConcatFromSequence t axis=0 new_axis=1", "[2]", "[1,2]"),
    (13, "s = SequenceConstruct a; y = SequenceAt s b", "[2]; i64[] 1", "!out of range for a sequence of 1"),
    (13, "s = SequenceConstruct a; y = Neg s", "[2]", "!a sequence stands where"),
    (13, "y = SplitToSequence a", "[2]", "!tensor `y`: a sequence stands where"),
    (18, "o = Optional; y = OptionalGetElement o", "", "!is empty"),
];

/// Where the specification is silent or exporters depart from it. The values are ONNX Runtime's.
#[rustfmt::skip]
const UNSPECIFIED: &[Case] = &[
    (11, "y = Squeeze a axes=", "[1,2,1]", "1 2"),
    (13, "y = Squeeze a b", "[1,2,1]; i64[0]", "1 2"),
    (13, "y = ReduceMean a axes=0,", "[0,2]", "[1,2] 0 0"),
    (13, "y = ReduceMean a axes=0,", "i32[0,2]", "i32[1,2] 0 0"),
    (13, "y = Conv a b auto_pad= pads=1,0", "[1,1,2]; [1,1,1] 2", "[1,1,3] 0 2 4"),
    (13, "y = MaxPool a auto_pad= kernel_shape=2,", "[1,1,3]", "[1,1,2] 2 3"),
    (14, "y h = RNN a b b _ c d activations=Relu,", "[1,2,1]; [1,1,1]; i32 0 1; [1,2,1] 7 7", "[1,1,2,1] 0 9; [1,2,1] 0 9"),
    (13, "y = Resize a _ b mode=linear", "[3]; 1.2", "1 2 3"),
    (13, "y = Resize a _ _ b coordinate_transformation_mode=asymmetric nearest_mode=floor", "[14]; i64 2", "1 7"),
    (18, "y = Resize a _ b axes=", "[2]; 2", "1 1 2 2"),
    (19, "y = AveragePool a kernel_shape=2, dilations=3, pads=1,1", "[1,1,2]", "[1,1,1] 0"),
    (13, "y = Cast a to=2", "-1.5 300.7 255.9 nan", "u8 255 44 255 0"),
    (13, "y = Cast a to=3", "-128.5 127.5 128 -200", "i8 -128 127 -128 56"),
    (13, "y = Slice a b c _ b", "[3]; i64 -1; i64 2147483647", "3 2 1"),
    (13, "y z = Split a b", "[2]; i64[0]", "1; 2"),
    (13, "y = Concat a b axis=1", "[1,0]; [2,1]", "[2,1] 1 2"),
    (13, "y = Compress a b", "[2]; bool 0 1 1", "2"),
];

#[rustfmt::skip]
const EARLY: &[Case] = &[
    (6, "y = Add a b broadcast=1 axis=0", "[2,2]; 10 20", "[2,2] 11 12 23 24"),
    (1, "y = Less a b broadcast=1", "[2,2]; 2 4", "bool[2,2] 1 1 0 0"),
    (6, "y = PRelu a b", "[1,2,2] -1 1 -1 -2; 2 3", "[1,2,2] -2 1 -3 -6"),
    (1, "y = Cast a to=INT32", "1.5", "i32 1"),
    (1, "y = Cast a to=STRING", "1.5", "!no type of number"),
    (1, "y = Reshape a shape=2,-1", "[4]", "[2,2] 1 2 3 4"),
    (1, "y = Concat a a", "[2,1]", "[2,2] 1 1 2 2"),
    (1, "y = Pad a paddings=1,0", "[2]", "0 1 2"),
    (1, "y = Tile a b c", "[2,1]; [] 2; [] 1", "[2,2] 1 1 2 2"),
    (1, "y = Upsample a height_scale=1.0 width_scale=2.0", "[1,1,1,2]", "[1,1,1,4] 1 1 2 2"),
    (1, "y = GlobalLpPool a p=0.5", "[1,1,2] 4 9", "[1,1,1] 25"),
    (1, "y = Selu a", "1", "1.0507"),
];

fn cases() -> Vec<Case> {
    [ELEMENTWISE, INDEXING, LINEAR, REDUCTION, SHAPES, WINDOWS, COMPOSED, UNSPECIFIED, EARLY]
        .concat()
}

#[test]
fn each_operator_gives_the_worked_values() {
    each(&cases(), |&(opset, nodes, inputs, want)| {
        gives(run(&model(writer(opset, nodes, inputs)).unwrap(), inputs), want)
    });
}

#[test]
fn no_node_panics_on_another_cases_inputs_or_on_extreme_attributes() {
    let (cases, mut rng) = (cases(), fastrand::Rng::with_seed(1));
    let mut imported = 0;
    for &(opset, nodes, own, _) in cases.iter().cycle().take(100 * cases.len()) {
        let inputs = if rng.bool() { own } else { rng.choice(&cases).unwrap().2 };
        let mut writer = writer(opset, nodes, inputs);
        for attribute in &mut writer.graph.node[0].attribute {
            let numbers = attribute.ints.iter_mut().chain([&mut attribute.i]);
            for number in numbers {
                *number = rng.choice([i64::MIN, -1, 0, 3, i64::MAX, *number, *number]).unwrap();
            }
        }
        imported += usize::from(import(&model(writer).unwrap(), inputs).is_ok());
    }
    assert!(imported > 20 * cases.len(), "only {imported} got past the checks");
}
