//! What is done between a model's segments, and not in a graph: the operators whose results have
//! sizes that only their data tells, and control flow.

#![allow(missing_docs, reason = "it is public only for the runtime")]

mod regions;
mod selections;
mod votes;

use serigraph_core::{DType, Tensor, TensorError, TensorInfo, TensorView};

pub(crate) use self::regions::Regions;

/// What a node asks to have done once its operands are computed.
#[derive(Clone, Debug)]
pub enum Call {
    /// Gives its operands back, as values that the next segment may read.
    Measure,
    /// An operation on tensors. The count that its data decides is at most `bound`, if it has one.
    Host { op: HostOp, bound: Option<usize> },
    /// An operation on a sequence, which is its first operand.
    Sequence(SequenceOp),
    /// Runs its body once.
    Once,
    /// Runs its body again and again.
    Loop(Loop),
}

/// The operators of those names.
#[derive(Clone, Copy, Debug)]
pub enum SequenceOp {
    At,
    Insert,
    Erase,
    Length,
    Concat { axis: i64, stacks: bool },
}

/// The body gives the next carried values, and then those that are gathered, as does the loop.
#[derive(Clone, Debug)]
pub struct Loop {
    /// Of its first operands. The body gets the others as they are.
    pub roles: Vec<LoopOperand>,
    /// Whether the first carried value says if it goes on.
    pub has_condition: bool,
    /// Whether it gathers into sequences, and not along a new first axis.
    pub gives_sequences: bool,
}

/// What a loop's body gets for one operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoopOperand {
    /// The number of the trip. The operand is the most trips, if it is there.
    Number,
    /// The operand at first, and then what the trip before gave.
    Carried,
    /// The next element of a sequence, or the next position of the first axis.
    Scanned,
    /// The operand, on every trip.
    Whole,
}

/// An operation whose operands the importer has checked and arranged.
#[derive(Clone, Debug)]
pub enum HostOp {
    /// `(x)`: the `[rank, count]` coordinates of what is not zero.
    NonZero,
    /// `(x: [rows, width])`: where each different row first is, which of them each row is, and how
    /// many there are of each.
    Unique { sorted: bool },
    /// `(boxes, scores, most, overlap, least score?)`, as `NonMaxSuppression`.
    Suppress { centered: bool },
    /// `(images: [rows, height, width, channels], boxes, rows)`, as `RoiAlign`.
    Align(Regions),
    /// `(chances: [rows, pairs])`: each class's probability, from the chances that the first of each
    /// pair of classes beats the second.
    Couple { classes: usize },
}

/// Why a [`HostOp`] gave nothing.
#[derive(Debug)]
pub enum HostError {
    /// Its [`Allocator`] said so.
    Stopped,
    /// What is wrong with its operands' values.
    Invalid(String),
}

impl From<TensorError> for HostError {
    fn from(error: TensorError) -> Self {
        Self::Invalid(error.to_string())
    }
}

/// Is told of bytes before they are taken, and of none now and then. It says whether to go on.
pub struct Allocator<'a>(pub &'a mut dyn FnMut(usize) -> bool);

impl Allocator<'_> {
    fn take(&mut self, bytes: usize) -> Result<(), HostError> {
        if self.0(bytes) { Ok(()) } else { Err(HostError::Stopped) }
    }

    fn list<T: Clone>(&mut self, len: usize, fill: T) -> Result<Vec<T>, HostError> {
        self.take(len.saturating_mul(size_of::<T>()))?;
        Ok(vec![fill; len])
    }
}

impl HostOp {
    /// The types of its results, if the count that its data decides is `count`.
    pub fn results(&self, x: &[&TensorInfo], count: usize) -> Result<Vec<TensorInfo>, TensorError> {
        let first = |operand: usize| x[operand].shape()[0];
        let (dtype, shapes) = match self {
            Self::NonZero => (DType::I64, vec![vec![x[0].rank(), count]]),
            Self::Unique { .. } => (DType::I64, vec![vec![count], vec![first(0)], vec![count]]),
            Self::Suppress { .. } => (DType::I64, vec![vec![count, 3]]),
            Self::Align(Regions { bins, .. }) => {
                (DType::F32, vec![vec![first(1), bins[0], bins[1], x[0].shape()[3]]])
            }
            Self::Couple { classes } => (DType::F32, vec![vec![first(0), *classes]]),
        };
        shapes.into_iter().map(|shape| TensorInfo::new(dtype, shape)).collect()
    }

    /// What it takes beside those results while it works, where that grows with its operands.
    pub fn scratch_bytes(&self, x: &[&TensorInfo], count: usize) -> u64 {
        let words = match self {
            Self::Unique { .. } => [x[0].elements(), x[0].shape()[0], count, count],
            Self::Suppress { .. } => [x[0].shape()[1], count, count, count],
            _ => [0; 4],
        };
        words.iter().fold(0u64, |sum, &words| sum.saturating_add(words as u64)).saturating_mul(8)
    }

    /// Computes its results.
    pub fn run(
        &self,
        x: &[TensorView<'_>],
        room: &mut Allocator<'_>,
    ) -> Result<Vec<Tensor>, HostError> {
        Ok(match *self {
            Self::NonZero => vec![selections::non_zero(&x[0], room)?],
            Self::Unique { sorted } => selections::unique(&x[0], sorted, room)?,
            Self::Suppress { centered } => vec![regions::suppress(x, centered, room)?],
            Self::Align(ref regions) => vec![regions.align(x, room)?],
            Self::Couple { classes } => vec![votes::couple(&x[0], classes, room)?],
        })
    }
}
