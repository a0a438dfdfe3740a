//! The primitives.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serigraph_core::{DType, Tensor, TensorId, TensorInfo};

use crate::Graph;

/// A floating-point attribute that compares and hashes by its bits.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Real(pub f64);

impl PartialEq for Real {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_bits() == other.0.to_bits()
    }
}

impl Eq for Real {}

impl Hash for Real {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.to_bits().hash(state);
    }
}

/// A function of one element. All but the first four take floats only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum UnaryOp {
    /// Logical on booleans, bitwise on integers.
    Not,
    /// `-x`.
    Neg,
    /// `|x|`.
    Abs,
    /// -1, 0 or 1; a NaN stays.
    Sign,
    /// Rounds down.
    Floor,
    /// Rounds up.
    Ceil,
    /// Rounds to the nearest integer, ties to even.
    Round,
    /// The square root.
    Sqrt,
    /// `e^x`.
    Exp,
    /// The natural logarithm.
    Log,
    /// The sine.
    Sin,
    /// The cosine.
    Cos,
    /// The hyperbolic tangent.
    Tanh,
    /// `1 / (1 + e^-x)`.
    Sigmoid,
    /// The error function.
    Erf,
    /// `x/2 · (1 + erf(x/√2))`.
    Gelu,
    /// `x/2 · (1 + tanh(√(2/π) · (x + 0.044715 x³)))`.
    GeluTanh,
}

/// A function of two elements of one type. Integer arithmetic wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum BinaryOp {
    /// `a + b`.
    Add,
    /// `a - b`.
    Sub,
    /// `a · b`.
    Mul,
    /// `a / b`. Integers round towards zero, and fault on a zero divisor.
    Div,
    /// The remainder of `Div`, with the sign of `a`.
    Rem,
    /// `a` to the power `b`.
    Pow,
    /// The greater, or NaN if either is.
    Max,
    /// The lesser, or NaN if either is.
    Min,
    /// Logical on booleans, bitwise on integers.
    And,
    /// Logical on booleans, bitwise on integers.
    Or,
    /// Logical on booleans, bitwise on integers.
    Xor,
    /// `a == b`, as a boolean.
    Equal,
    /// `a < b`, as a boolean.
    Less,
    /// `a <= b`, as a boolean.
    LessOrEqual,
}

impl BinaryOp {
    /// Whether the result is a boolean, whatever the operands' type.
    pub fn is_comparison(self) -> bool {
        matches!(self, Self::Equal | Self::Less | Self::LessOrEqual)
    }
}

/// How many elements become one. With none, the result is the operation's identity. Booleans
/// have only `Max` and `Min`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ReduceOp {
    /// Their sum.
    Sum,
    /// Their product.
    Product,
    /// The greatest, or NaN if any is.
    Max,
    /// The least, or NaN if any is.
    Min,
}

impl ReduceOp {
    /// The function that combines two elements.
    pub fn binary(self) -> BinaryOp {
        match self {
            Self::Sum => BinaryOp::Add,
            Self::Product => BinaryOp::Mul,
            Self::Max => BinaryOp::Max,
            Self::Min => BinaryOp::Min,
        }
    }
}

/// What [`Op::Random`] draws from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Distribution {
    /// Uniform over `[0, 1)`.
    Uniform,
    /// The standard normal.
    Normal,
}

/// What [`Op::Checked`] computes, and when it faults.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Check {
    /// `(x, excused)`: the float `x`, which must be finite wherever the boolean is false.
    Finite,
    /// `(x)`, truncated to an integer type that must hold it.
    Cast(DType),
    /// `(a, b)`: the sum, difference, product or quotient of integers of up to 32 bits, which must
    /// not wrap.
    Binary(BinaryOp),
}

impl Check {
    pub(crate) fn takes(op: BinaryOp) -> bool {
        matches!(op, BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul | BinaryOp::Div)
    }
}

/// The operand that an [`Op::AttentionGradient`] is the gradient of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum AttentionOperand {
    /// `q`.
    Queries,
    /// `k`.
    Keys,
    /// `v`.
    Values,
}

impl AttentionOperand {
    /// All three, in the order of the operands.
    pub const ALL: [Self; 3] = [Self::Queries, Self::Keys, Self::Values];

    /// Its position among the operands.
    pub fn position(self) -> usize {
        self as usize
    }
}

/// The step of an [`Op::Recurrent`]. Its gates are in ONNX's order, and have its default
/// activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Cell {
    /// One gate.
    Rnn,
    /// The update, reset and hidden gates.
    Gru {
        /// Whether the reset gate scales the hidden gate's product, and not its operand.
        resets_last: bool,
    },
    /// The input, output, forget and cell gates. The cell is a second state.
    Lstm,
}

impl Cell {
    /// How many gates it has.
    pub fn gates(self) -> usize {
        match self {
            Self::Rnn => 1,
            Self::Gru { .. } => 3,
            Self::Lstm => 4,
        }
    }

    /// How many states it has. The first is also its output.
    pub fn states(self) -> usize {
        1 + usize::from(self == Self::Lstm)
    }
}

/// The `len` positions `start`, `start + step`, … of one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SliceAxis {
    /// The first position.
    pub start: usize,
    /// The distance between positions; negative goes backwards.
    pub step: isize,
    /// How many positions are taken.
    pub len: usize,
}

impl SliceAxis {
    /// `len` consecutive positions from `start`.
    pub fn range(start: usize, len: usize) -> Self {
        Self { start, step: 1, len }
    }
}

/// Elements added to one axis.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Padding {
    /// Before the first element.
    pub before: usize,
    /// Between each pair of neighbours.
    pub between: usize,
    /// After the last element.
    pub after: usize,
}

impl Padding {
    /// Where `position` of the padded axis lies in an axis of `len` elements, unless in padding.
    #[inline]
    pub fn source(self, position: usize, len: usize) -> Option<usize> {
        let inside = position.checked_sub(self.before)?;
        let source = match self.between {
            0 => inside,
            between if inside.is_multiple_of(between + 1) => inside / (between + 1),
            _ => return None,
        };
        (source < len).then_some(source)
    }
}

/// A window that slides along one padded axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Window {
    /// How many elements it reads.
    pub size: usize,
    /// How far it moves for each output.
    pub stride: usize,
    /// The distance between the elements that it reads.
    pub dilation: usize,
    /// Padding of the input. `between` is the input dilation, less one.
    pub padding: Padding,
}

impl Window {
    /// A dense, unpadded window that moves one position at a time.
    pub fn of_size(size: usize) -> Self {
        Self { size, stride: 1, dilation: 1, padding: Padding::default() }
    }

    /// The input position that element `tap` of the window reads for position `output`, in an
    /// axis of `len` elements. `None` is padding.
    #[inline]
    pub fn source(self, output: usize, tap: usize, len: usize) -> Option<usize> {
        self.padding.source(output * self.stride + tap * self.dilation, len)
    }
}

/// How the weights of an [`Op::BlockMatMul`] are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Blocks {
    /// The width of a code: 2, 4 or 8. The lowest bits of a byte come first.
    pub bits: usize,
    /// How many codes along the depth share a scale and a zero point.
    pub size: usize,
    /// Whether the codes are `[k, bytes]`, and not `[n, bytes]` with the last block padded.
    pub by_depth: bool,
    /// Whether the highest bit of each code is flipped first, as two's complement needs.
    pub is_signed: bool,
    /// Whether a backend may round each block of a row of `a` to 255 levels.
    pub may_round: bool,
    /// Whether the product is with the matrix transposed, as a backward pass has it. It then takes
    /// `a: […, n]`, and gives as many columns as the codes are deep, with any padding.
    pub is_transposed: bool,
}

/// What an [`Op::CachedAttention`] does with its scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Attending {
    /// Their factor.
    pub scale: Real,
    /// Unless it is 0, a scaled score becomes `cap · tanh(score / cap)`.
    pub cap: Real,
    /// How many keys a query sees at most, its own included.
    pub window: Option<usize>,
    /// No length is greater.
    pub longest: usize,
}

macro_rules! primitives {
    ($($(#[$doc:meta])* $name:ident $(($($tuple:tt)*))? $({$($fields:tt)*})?,)*) => {
        /// A primitive with its attributes.
        ///
        /// Nothing broadcasts or converts by itself: the operands of an elementwise primitive
        /// have one shape and one element type.
        #[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        #[allow(missing_docs, reason = "each variant describes its attributes")]
        pub enum Op {
            $($(#[$doc])* $name $(($($tuple)*))? $({$($fields)*})?,)*
        }

        /// The kind of an [`Op`], without its attributes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Primitive {
            $(#[doc = concat!("[`Op::", stringify!($name), "`].")] $name,)*
        }

        impl Primitive {
            /// Every primitive.
            pub const ALL: &'static [Primitive] = &[$(Primitive::$name),*];
        }

        impl Op {
            /// Which primitive this is.
            pub fn primitive(&self) -> Primitive {
                match self { $(Op::$name { .. } => Primitive::$name,)* }
            }
        }
    };
}

primitives! {
    /// A tensor that the caller gives on each run.
    Input { name: TensorId, info: TensorInfo },
    /// The weight called `name`.
    Parameter { name: TensorId, info: TensorInfo },
    /// A tensor that is part of the program.
    Constant(Arc<Tensor>),
    /// Each element's position along `axis`.
    Iota { info: TensorInfo, axis: usize },
    /// `(x)`, element by element.
    Unary(UnaryOp),
    /// `(a, b)`, element by element.
    Binary(BinaryOp),
    /// `(x)` converted as by Rust's `as`; anything but zero is `true`.
    Cast(DType),
    /// `(condition, if_true, if_false)`, element by element.
    Select,
    /// `(x)` with each of the ascending `axes` reduced to size 1.
    Reduce { op: ReduceOp, axes: Vec<usize> },
    /// `(x)`: the running reduction along `axis`, each element's own value included.
    Scan { op: ReduceOp, axis: usize, reverse: bool },
    /// `(x)`: the same elements, in row-major order, in another shape.
    Reshape(Vec<usize>),
    /// `(x)`: output axis `i` is input axis `self.0[i]`.
    Transpose(Vec<usize>),
    /// `(x)` with axes of size 1 repeated to fill a shape of the same rank.
    Broadcast(Vec<usize>),
    /// `(x)`: chosen positions of each axis.
    Slice(Vec<SliceAxis>),
    /// `(x, scalar)`: each axis padded with the scalar.
    Pad(Vec<Padding>),
    /// `(x…)` joined along `axis`.
    Concat { axis: usize },
    /// `(data, index…)`: the k index tensors, all of one shape, address the k axes of `data` from
    /// `axis` on, and their shape replaces those axes. A negative index counts from the end; one
    /// out of range is a fault.
    Gather { axis: usize },
    /// `(data, updates, index…)`: `data` with `updates` written where [`Op::Gather`] would read.
    /// They are combined with what is there by `combine`, one rounded write at a time; without it
    /// the last write wins.
    Scatter { axis: usize, combine: Option<ReduceOp> },
    /// `(a, b)`: `[…, m, k] × […, k, n]`. The leading axes are equal, or `b` has none.
    MatMul,
    /// `(x, w)`: `[n, c, …]` correlated with `[outputs, c / groups, …]`, padded with zeros, with
    /// one window for each spatial axis.
    Conv { windows: Vec<Window>, groups: usize },
    /// `(x)` reduced over a window on each axis. Padding is left out of the reduction.
    WindowReduce { op: ReduceOp, windows: Vec<Window> },
    /// `(x)`: the `int64` positions that sort it along `axis`. Ties keep their order, and NaN is
    /// the greatest.
    Sort { axis: usize, descending: bool },
    /// `(counter)`: one draw for each `int64` counter. The same seed and counter always give the
    /// same draw, so splitting or recomputing a tensor does not change it.
    Random { distribution: Distribution, dtype: DType, seed: u64 },
    /// `(x, start)`: `len` positions of `axis` from an integer scalar. Out of range is a fault.
    DynamicSlice { axis: usize, len: usize },
    /// `(x, update, start)`: `x` with `update` written along `axis` from an integer scalar.
    DynamicUpdate { axis: usize },
    /// `(carried…, fixed…)`: runs `body` `trips` times. It takes the `int64` trip number, the
    /// carried values and the fixed ones, and gives the next carried values, as does the loop.
    /// What its nodes leave unset of their origin is the loop's.
    Loop { trips: usize, body: Arc<Graph> },
    /// `(x)`: the softmax along `axis`, or its logarithm.
    Softmax { axis: usize, log: bool },
    /// `(x)`: `d / √(mean(d²) + epsilon)` over the axes from `axis` on, where `d` is `x`, less
    /// its mean if `centered`.
    Normalize { axis: usize, epsilon: Real, centered: bool },
    /// `(q, k, v, mask?)`: `softmax(scale · q kᵀ + mask) v`, for `q: […, s, d]`, `k: […, t, d]`,
    /// `v: […, t, e]` and `mask: […, s, t]`. If `guarded`, a softmax that would be NaN, as when
    /// every key is masked, is zeros.
    Attention { scale: Real, guarded: bool },
    /// Work on each element that faults on a bad result. Only session options bring it in.
    Checked(Check),
    /// `(a, b, a_zero, b_zero)`: the [`Op::MatMul`] of `a - a_zero` and `b - b_zero`, for 8-bit
    /// integers. Zero points have their operand's type and shape, but size 1 on the summed axis.
    /// An `int32` result is exact unless it wraps, and a `float32` one is rounded.
    QuantizedMatMul(DType),
    /// `(q, k, v, dy, expected, mask?)`: the gradient `of` one operand of an [`Op::Attention`]
    /// whose result `y` has the gradient `dy`. `expected: […, s, 1]` is the sum of `dy · y` along
    /// each row. A backend can make the gradients that share their operands in one step.
    AttentionGradient { scale: Real, guarded: bool, of: AttentionOperand },
    /// `(x, dy)`: the gradient of the filters of an [`Op::Conv`] of `x`, whose result has the
    /// gradient `dy`.
    FilterGradient { windows: Vec<Window>, groups: usize },
    /// `(x, dy)`: zeros of `x`'s shape, with each element of `dy` added where its window has its
    /// first maximum in `x`. NaN is the greatest.
    MaxPoolGradient { windows: Vec<Window> },
    /// `(x)`: the derivative of [`UnaryOp::Gelu`], element by element.
    GeluSlope,
    /// `(x)`: the same bits as another type of their width. Neither type is `bool`.
    BitCast(DType),
    /// `(x, r, bias, states, lens?)`: a recurrent layer with a direction for each of `reversed`.
    ///
    /// `x: [steps, rows, directions · gates · h]` is the input's share of each gate, to which a
    /// step adds the state's product with `r: [directions · gates, h, h]`, and the flat `bias`.
    /// From `states: [states, rows, directions · h]` it gives each step's output and then the last
    /// states, along the first axis. From its `int32` length on, a row keeps its states and gives
    /// zeros.
    Recurrent { cell: Cell, reversed: Vec<bool> },
    /// `(x, branches, thresholds, roots, firsts, votes)`: the `[rows, targets]` votes of decision
    /// trees on `x: [rows, features]`, combined by `op`.
    ///
    /// A row of the `int32` `branches` is a feature, a set of [outcomes](crate::forms::outcome) of
    /// comparing it with the threshold, and the next node if the outcome is in the set and if not.
    /// A node `n < 0` is leaf `!n`, which must be reached within `depth` steps. Its row of `votes`
    /// is for the targets from its `firsts` on. An index out of range is clamped.
    TreeEnsemble { op: ReduceOp, targets: usize, depth: usize },
    /// `(x, scale, zero)`, element by element: `round(x / scale) + zero`, saturated to the 8-bit
    /// type of `zero`. A NaN becomes 0.
    Quantize,
    /// `(least, greatest)`, element by element: a 255th of the range that holds them and 0, or 1
    /// if that is empty.
    QuantizationScale,
    /// `(least, greatest)`, element by element: the `uint8` that stands for 0 at that scale.
    QuantizationZero,
    /// `(x, w, x_zero, w_zero)`: the [`Op::Conv`] of `x - x_zero` and `w - w_zero`, for 8-bit
    /// integers, as `dtype`. Zero points have their operand's type and rank. There is one for `x`,
    /// and one for each filter. A fifth operand, shaped like the last, is an `int32` bias. With that, or
    /// as `int32`, the sum is exact unless it wraps.
    QuantizedConv { windows: Vec<Window>, groups: usize, dtype: DType },
    /// `(q, k, v, mask, hidden)`: an [`Op::Attention`] whose score is the mask alone wherever the
    /// boolean `hidden: […, s, t]` is true.
    MaskedAttention { scale: Real, guarded: bool },
    /// `(x)`: the discrete Fourier transform of `len` points, for `x: […, points, parts]`, whose parts
    /// are the real one and perhaps the imaginary. Missing points are zeros, and further ones ignored.
    ///
    /// If `one_sided`, the spectrum lacks the half that mirrors the other, and the signal is real.
    /// A negative real result gets an imaginary part a hair above zero, so that its phase is π.
    Fourier { len: usize, inverse: bool, one_sided: bool },
    /// `(a, codes, scales, zeros?)`: the product of `a: […, k]` and a `k × n` matrix of
    /// `(code - zero) · scale`. The codes are packed into `uint8`, and `scales` is `[n, blocks]`.
    ///
    /// `zeros` is like `scales`, or `uint8` rows that are packed like codes. Without it a zero point
    /// is the middle of the codes' range.
    BlockMatMul(Blocks),
    /// `(q, keys, values, starts, lengths, k, v, bias, sinks)`: attention for
    /// `q: [rows, heads, s, d]`, whose neighbouring heads share one of `groups` heads of a cache.
    ///
    /// That head's past is its row's `int64` length of rows of `keys: [_, d]` and `values: [_, e]`,
    /// from its `starts: [rows, groups]` on. Those two may be of another float type. Then come the
    /// new `k` and `v`, `[rows, groups, s, _]`, of which a query sees none after its own, or else none.
    ///
    /// The last column of `bias: [heads or 1, _]` is added to a query's score for its own key, the
    /// one before to that for the key before, and so on. A head's entry in `sinks` is the score of a
    /// further key, whose value is zero. Either may be empty.
    CachedAttention(Attending),
}

impl Primitive {
    /// Whether its expansion repeats a step, and so grows with its trips, steps or depth.
    pub fn is_loop(self) -> bool {
        matches!(self, Self::Loop | Self::Recurrent | Self::TreeEnsemble)
    }

    /// Whether it is a whole form that makes or multiplies 8-bit integers.
    pub fn is_quantized(self) -> bool {
        matches!(
            self,
            Self::QuantizedMatMul
                | Self::QuantizedConv
                | Self::Quantize
                | Self::QuantizationScale
                | Self::QuantizationZero
        )
    }

    /// Whether it is a whole form that only decoders need.
    pub fn is_decoding(self) -> bool {
        matches!(self, Self::BlockMatMul | Self::CachedAttention)
    }

    /// Whether it is a whole form that only a backward pass has.
    pub fn is_gradient(self) -> bool {
        matches!(
            self,
            Self::AttentionGradient
                | Self::FilterGradient
                | Self::MaxPoolGradient
                | Self::GeluSlope
        )
    }
}

impl Op {
    /// Whether each output element depends only on the operands' elements at its own position.
    pub fn is_elementwise(&self) -> bool {
        matches!(
            self,
            Self::Unary(_)
                | Self::Binary(_)
                | Self::Cast(_)
                | Self::Select
                | Self::Random { .. }
                | Self::Checked(_)
                | Self::GeluSlope
                | Self::Quantize
                | Self::QuantizationScale
                | Self::QuantizationZero
        )
    }

    /// Whether the result only rearranges, repeats or leaves out its operand's elements.
    pub fn is_view(&self) -> bool {
        matches!(self, Self::Reshape(_) | Self::Transpose(_) | Self::Broadcast(_) | Self::Slice(_))
    }

    /// A short name for messages: the function of an elementwise primitive, else the primitive.
    pub fn label(&self) -> String {
        match self {
            Self::Unary(op) => format!("{op:?}"),
            Self::Binary(op) => format!("{op:?}"),
            _ => format!("{:?}", self.primitive()),
        }
    }
}
