//! One elementwise primitive on integers or `float64`, which a chain's `float32` cannot hold.

use serde::{Deserialize, Serialize};
use serigraph_core::DType;
use serigraph_graph::{BinaryOp, Op, UnaryOp};

use crate::kernels::Scheduler;
use crate::matrix::Matrix;

/// The elements of an operand that are gathered at a time, where they are not adjacent.
const BLOCK: usize = 256;

/// Fills a result from up to three operands that are as long.
type Loop = fn([&[u8]; 3], &mut [u8]);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Function {
    Unary(UnaryOp),
    Binary(BinaryOp),
    Cast(DType),
    Select,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct TypedMap {
    pub(crate) function: Function,
    /// All have the same rows and columns.
    pub(crate) operands: Vec<(Matrix, DType)>,
}

/// A [`Loop`] that stores `$value` for each position, with each name bound to an operand's element.
macro_rules! each {
    (|$a:ident: $from:ty| -> $to:ty $value:block) => {
        |[a, ..], out| {
            for (out, &a) in out.as_chunks_mut().0.iter_mut().zip(a.as_chunks().0) {
                let $a = <$from>::from_ne_bytes(a);
                *out = <$to>::to_ne_bytes($value);
            }
        }
    };
    (|$a:ident, $b:ident: $from:ty| -> $to:ty $value:block) => {
        |[a, b, _], out| {
            let pairs = a.as_chunks().0.iter().zip(b.as_chunks().0);
            for (out, (&a, &b)) in out.as_chunks_mut().0.iter_mut().zip(pairs) {
                let ($a, $b) = (<$from>::from_ne_bytes(a), <$from>::from_ne_bytes(b));
                *out = <$to>::to_ne_bytes($value);
            }
        }
    };
}

/// `$then!(T)` for the Rust type of an integer `$dtype`, or else one of the other `$arms`.
macro_rules! by_type {
    ($dtype:expr, $then:ident, $($arms:tt)*) => {
        match $dtype {
            DType::U8 => $then!(u8),
            DType::I8 => $then!(i8),
            DType::U16 => $then!(u16),
            DType::I16 => $then!(i16),
            DType::U32 => $then!(u32),
            DType::I32 => $then!(i32),
            DType::U64 => $then!(u64),
            DType::I64 => $then!(i64),
            $($arms)*
        }
    };
}

fn unary(op: UnaryOp, dtype: DType) -> Option<Loop> {
    macro_rules! of_integers {
        ($t:ty) => {
            match op {
                UnaryOp::Not => each!(|x: $t| -> $t { !x }),
                UnaryOp::Neg => each!(|x: $t| -> $t { x.wrapping_neg() }),
                UnaryOp::Abs => each!(|x: $t| -> $t { x.abs_diff(0) as $t }),
                _ => return None,
            }
        };
    }
    Some(by_type!(dtype, of_integers,
        DType::F64 => match op {
            UnaryOp::Neg => each!(|x: f64| -> f64 { -x }),
            UnaryOp::Abs => each!(|x: f64| -> f64 { x.abs() }),
            UnaryOp::Sqrt => each!(|x: f64| -> f64 { x.sqrt() }),
            _ => return None,
        },
        _ => return None,
    ))
}

/// An integer division is left out, since it may fault.
fn binary(op: BinaryOp, dtype: DType) -> Option<Loop> {
    macro_rules! comparison {
        ($t:ty) => {
            match op {
                BinaryOp::Equal => each!(|a, b: $t| -> u8 { (a == b).into() }),
                BinaryOp::Less => each!(|a, b: $t| -> u8 { (a < b).into() }),
                BinaryOp::LessOrEqual => each!(|a, b: $t| -> u8 { (a <= b).into() }),
                _ => return None,
            }
        };
    }
    macro_rules! of_integers {
        ($t:ty) => {
            match op {
                BinaryOp::Add => each!(|a, b: $t| -> $t { a.wrapping_add(b) }),
                BinaryOp::Sub => each!(|a, b: $t| -> $t { a.wrapping_sub(b) }),
                BinaryOp::Mul => each!(|a, b: $t| -> $t { a.wrapping_mul(b) }),
                BinaryOp::Max => each!(|a, b: $t| -> $t { a.max(b) }),
                BinaryOp::Min => each!(|a, b: $t| -> $t { a.min(b) }),
                BinaryOp::And => each!(|a, b: $t| -> $t { a & b }),
                BinaryOp::Or => each!(|a, b: $t| -> $t { a | b }),
                BinaryOp::Xor => each!(|a, b: $t| -> $t { a ^ b }),
                _ => comparison!($t),
            }
        };
    }
    Some(by_type!(dtype, of_integers,
        DType::F64 => match op {
            BinaryOp::Add => each!(|a, b: f64| -> f64 { a + b }),
            BinaryOp::Sub => each!(|a, b: f64| -> f64 { a - b }),
            BinaryOp::Mul => each!(|a, b: f64| -> f64 { a * b }),
            BinaryOp::Div => each!(|a, b: f64| -> f64 { a / b }),
            BinaryOp::Max => each!(|a, b: f64| -> f64 { if a >= b || a.is_nan() { a } else { b } }),
            BinaryOp::Min => each!(|a, b: f64| -> f64 { if a <= b || a.is_nan() { a } else { b } }),
            _ => comparison!(f64),
        },
        _ => return None,
    ))
}

fn cast(from: DType, to: DType) -> Option<Loop> {
    macro_rules! from_type {
        ($from:ty) => {{
            macro_rules! to_type {
                ($to:ty) => {
                    each!(|x: $from| -> $to { x as $to })
                };
            }
            by_type!(to, to_type,
                DType::F32 => to_type!(f32),
                DType::F64 => to_type!(f64),
                DType::Bool => each!(|x: $from| -> u8 { (x != 0 as $from).into() }),
                _ => return None,
            )
        }};
    }
    macro_rules! from_bool {
        ($to:ty) => {
            each!(|x: u8| -> $to { x.min(1) as $to })
        };
    }
    Some(by_type!(from, from_type,
        DType::F32 => from_type!(f32),
        DType::F64 => from_type!(f64),
        DType::Bool => by_type!(to, from_bool, DType::F64 => from_bool!(f64), _ => return None),
        _ => return None,
    ))
}

fn select<const SIZE: usize>([condition, a, b]: [&[u8]; 3], out: &mut [u8]) {
    let choices = a.as_chunks::<SIZE>().0.iter().zip(b.as_chunks().0).zip(condition);
    for (out, ((&a, &b), &condition)) in out.as_chunks_mut().0.iter_mut().zip(choices) {
        *out = std::hint::select_unpredictable(condition != 0, a, b);
    }
}

impl Function {
    /// `op`, if it has a loop where its last operand is of `dtype`.
    pub(crate) fn of(op: &Op, dtype: DType) -> Option<Self> {
        let function = match *op {
            Op::Unary(op) => Self::Unary(op),
            Op::Binary(op) => Self::Binary(op),
            Op::Cast(to) => Self::Cast(to),
            Op::Select => Self::Select,
            _ => return None,
        };
        function.on(dtype).and(Some(function))
    }

    fn on(self, dtype: DType) -> Option<Loop> {
        match self {
            Self::Unary(op) => unary(op, dtype),
            Self::Binary(op) => binary(op, dtype),
            Self::Cast(to) => cast(dtype, to),
            Self::Select => Some(match dtype.size() {
                1 => select::<1>,
                2 => select::<2>,
                4 => select::<4>,
                _ => select::<8>,
            }),
        }
    }
}

/// Fills `out` with the elements of `source` that lie `stride` apart from `first` on.
fn gather<const SIZE: usize>(source: &[u8], first: usize, stride: isize, out: &mut [u8]) {
    let (source, out) = (source.as_chunks::<SIZE>().0, out.as_chunks_mut().0);
    if stride == 0 {
        return out.fill(source[first]);
    }
    (0..).zip(out).for_each(|(at, out)| *out = source[first.wrapping_add_signed(at * stride)]);
}

impl TypedMap {
    pub(crate) fn elements(&self) -> usize {
        self.operands[0].0.rows.len() * self.operands[0].0.columns.len
    }

    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let (last, dtype) = &self.operands[self.operands.len() - 1];
        let work = self.function.on(*dtype).expect("it was lowered for this type");
        let (columns, elements) = (last.columns.len, self.elements());
        let size = result.len() / elements;
        scheduler.run_chunks(result, elements, elements, |own, mut out, _| {
            let (mut gathered, mut at) = ([[0; BLOCK * size_of::<u64>()]; 3], own.start);
            while at < own.end {
                let (row, column) = (at / columns, at % columns);
                let (len, mut x) = (BLOCK.min(columns - column).min(own.end - at), [&[][..]; 3]);
                for (((matrix, dtype), x), gathered) in
                    self.operands.iter().zip(&mut x).zip(&mut gathered)
                {
                    let (source, first, size) =
                        (reads[matrix.slot], matrix.at(row, column), dtype.size());
                    let (stride, gathered) = (matrix.columns.stride, &mut gathered[..len * size]);
                    match size {
                        _ if stride == 1 => {}
                        1 => gather::<1>(source, first, stride, gathered),
                        2 => gather::<2>(source, first, stride, gathered),
                        4 => gather::<4>(source, first, stride, gathered),
                        _ => gather::<8>(source, first, stride, gathered),
                    }
                    *x = if stride == 1 { &source[first * size..][..len * size] } else { gathered };
                }
                work(x, out.split_off_mut(..len * size).expect("the chunk holds its elements"));
                at += len;
            }
        });
    }
}
