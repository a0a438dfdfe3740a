//! PopART's and ONNX Runtime's operators. `tests/peers/fusions.py` holds the latter to their source.

use crate::table::{each, gives};
use crate::{model, run, writer};

/// One node, its inputs, and its outputs or `!` and its refusal.
type Case = (&'static str, &'static str, &'static str);

pub(crate) fn cases() -> impl Iterator<Item = (String, &'static str, &'static str)> {
    [("ai.graphcore", POPART), ("com.microsoft", ONNX_RUNTIME)].into_iter().flat_map(
        |(domain, cases)| {
            let qualified = move |node: &str| node.replace(" = ", &format!(" = {domain}."));
            cases.iter().map(move |&(node, inputs, want)| (qualified(node), inputs, want))
        },
    )
}

#[test]
fn each_operator_gives_the_worked_values() {
    each(&Vec::from_iter(cases()), |(node, inputs, want)| {
        gives(model(writer(11, node, inputs)).and_then(|model| run(&model, inputs)), want)
    });
}

const CHANCES: &str = "[3,2] 0.5 0.5 0.75 0.25 1 0; i32 0 1 1";

#[rustfmt::skip]
const POPART: &[Case] = &[
    ("y = Gelu a", "1", "0.84119199"),
    ("y = GeluErf a", "1", "0.84134475"),
    ("y = Scale a scale=2.5", "f16 2 -4", "f16 5 -10"),
    ("y = Scale a scale=2.5", "i32 2", "!it scales floats"),
    ("y = Detach a", "3", "3"),
    ("y = Nop a", "3", "3"),
    ("y = Reshape a shape=0,-1,1", "[2,3]", "[2,3,1]"),
    ("y = Reshape a shape=-1,4", "[2,3]", "!another element count"),
    ("y = Reshape a shape=-2,", "[2,3]", "!cannot give [2, 3] the shape [-2]"),
    ("y = Slice a starts=1, ends=99, axes=1,", "[2,3]", "[2,2] 2 3 5 6"),
    ("y = Subsample a strides=2,3", "[3,4]", "[2,2] 1 4 9 12"),
    ("y = Subsample a strides=9,", "[3,2]", "[1,2] 1 2"),
    ("y = Subsample a strides=0,", "[3]", "!must be positive"),
    (
        "y m r = GroupNormalization a b c num_groups=2 epsilon=0.0",
        "[2,4] 1 3 0 4 5 4 -8 8; 1 2 3 4; 0 0 0 10",
        "[2,4] -1 2 -3 14 1 -2 -3 14; 2 2 4.5 0; 1 0.5 2 0.125",
    ),
    ("y = GroupNormalization a b b num_groups=1 epsilon=3.0", "[1,1,2] 1 3; 2", "[1,1,2] 1 3"),
    ("y = GroupNormalization a b b num_groups=3", "[1,4]; [4]", "!3 groups do not divide"),
    ("y = L1 a lambda=0.5 reduction=Sum", "[2,2] 1 -2 3 -4", "[] 5"),
    ("y = L1 a lambda=0.5 reduction=Mean", "[2,2] 1 -2 3 -4", "[] 1.25"),
    ("y = L1 a lambda=0.5 reduction=None", "1 -2", "0.5 1"),
    ("y = IdentityLoss a reduction=Mean", "f16 60000 60000", "f16[] 60000"),
    ("y = IdentityLoss a reduction=Sum", "1 -3", "[] -2"),
    ("y = IdentityLoss a reduction=Most", "1", "!one of Mean, Sum, None"),
    ("y = Nll a b reduction=None", CHANCES, "0.69314718 1.3862944 16.118096"),
    ("y = Nll a b reduction=Mean ignoreIndex=1", CHANCES, "[] 0.69314718"),
    ("y = Nll a b reduction=Sum inputIsLogProbability=1", CHANCES, "[] -0.75"),
    (
        "y = Nll a b reduction=None inputIsLogProbability=1 ignoreIndex=-1",
        "[1,2,2]; u32[1,2] 4294967295 1",
        "[1,2] 0 -4",
    ),
    ("y = Nll a b reduction=Sum", "[1,2]; i32 2", "!index 2 is out of range"),
    ("y = Nll a b reduction=Sum", "[1,2]; i32 0 0", "!all but the last axis"),
];

/// Queries and keys of zero, so that each token gets the mean of the values that it sees.
const MEANS: &str = "[1,3,1] 2 4 9; [1,3] 0 0 1; 0 0 0; i32 2; i32[1,3] 1 0 1";

#[rustfmt::skip]
const ONNX_RUNTIME: &[Case] = &[
    ("y = BiasGelu a b", "0.5; 0.5", "0.84134475"),
    ("y = FastGelu a", "1", "0.84119199"),
    ("y = QuickGelu a alpha=2.0", "1", "0.88079708"),
    ("y = Attention a b c num_heads=1", MEANS, "[1,3,1] 5 5 5"),
    ("y = Attention a b c d num_heads=1", MEANS, "[1,3,1] 3 3 3"),
    ("y = Attention a b c e num_heads=1", MEANS, "[1,3,1] 5.5 5.5 5.5"),
    ("y = Attention a b c num_heads=1 unidirectional=1", MEANS, "[1,3,1] 2 3 5"),
    ("y = Attention a b c num_heads=2", MEANS, "!does not divide into 2 parts"),
    ("y = Attention a b c num_heads=0", MEANS, "!`num_heads` must be from 1"),
    ("y = Attention a b c num_heads=1 do_rotary=1", MEANS, "!lacks its `do_rotary`"),
    ("y = Attention a b c num_heads=1 qkv_hidden_sizes=1,1,2", MEANS, "!its weights give 3"),
    ("y = MultiHeadAttention a a b num_heads=2", "[1,2,2] 0 0 0 0; [1,2,2]", "[1,2,2] 2 3 2 3"),
    ("y = MultiHeadAttention a b c num_heads=1 unidirectional=1", "[1,3,1] 0 0 0; [1,4,1]; [1,4,1] 2 4 6 8", "[1,3,1] 2 3 5"),
    ("y = MultiHeadAttention a num_heads=1", "[1,1,1,3,1]", "!its inputs are packed"),
    ("y = SkipLayerNormalization a b c c", "[1,1,2] 1 5; [1,1,2] 0 -2; 2 3", "[1,1,2] 0 6"),
    (
        "y m r s = SkipLayerNormalization a a b",
        "[1,1,2] 1 3; 1 1",
        "[1,1,2] -1 1; [1,1,1] 4; [1,1,1] 0.5; [1,1,2] 2 6",
    ),
    ("y = SkipSimplifiedLayerNormalization a a b", "[1,2] 1 -1; 2 3", "[1,2] 2 -3"),
    (
        "y m = EmbedLayerNormalization a _ b c _ d d a",
        "i32[1,2] 1 0; [2,2] 0 9 9 0; [2,2]; 1 2",
        "[1,2,2] 2 0 0 4; i32 1",
    ),
    ("y = FusedMatMul a a transA=1 alpha=0.5", "[2,1] 2 4", "[1,1] 10"),
    ("y = FusedGemm a b activation=Relu", "[2,1] 2 -4; [1,1] 3", "[2,1] 6 0"),
    ("y = FusedConv a b _ a activation=HardSwish", "[1,1,2] 1 -2; [1,1,1] 0.5", "[1,1,2] 1.125 -0"),
    ("y = FusedConv a a activation=Clip", "[1,1,1]", "!cannot fuse `Clip` with 0 parameters"),
    ("y = MatMulIntegerToFloat a b c c d", "u8[1,2] 3 5; i8[2,1] 2 -1; [] 0.5; u8[] 4", "[1,1] -0.75"),
    ("y = DynamicQuantizeMatMul a b c", "[1,2] 255 1.4; i8[2,1] 1 10; [] 2", "[1,1] 530"),
    ("y = MatMulNBits a b c K=2 N=1 block_size=2", "[1,2] 1 10; u8[1,1,1] 167; 2", "[1,1] 38"),
];
