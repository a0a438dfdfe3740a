//! Operators on the bits of integers.

use serigraph_core::DType;
use serigraph_graph::{BinaryOp, Op, UnaryOp, Value};

use super::elementwise::{binary, unary};
use super::{Results, Table, apply, one};
use crate::error::{Refusal, refuse};
use crate::file::tensor;
use crate::node::Node;
use crate::node::formula::Operand;

pub(super) const TABLE: Table = &[
    ("BitCast", bit_cast),
    ("BitShift", shift),
    ("BitwiseAnd", |n| binary(n, BinaryOp::And)),
    ("BitwiseNot", |n| unary(n, UnaryOp::Not)),
    ("BitwiseOr", |n| binary(n, BinaryOp::Or)),
    ("BitwiseXor", |n| binary(n, BinaryOp::Xor)),
    ("Pack", pack),
    ("Unpack", unpack),
];

fn bit_cast(n: &mut Node<'_, '_>) -> Results {
    let (from, to) = (n.dtype(n.input(0)?), tensor::dtype(n.required("to")?.i)?);
    if from.size() != to.size() {
        refuse!("{from} and {to} differ in width");
    }
    if from != to && (from.is_float() || to.is_float()) {
        let x = n.input(0)?;
        return one(n.push(Op::BitCast(to), &[x]));
    }
    apply(n, |[x]| x.cast(to))
}

/// A product or a quotient with a power of two. A negative number is shifted right as its
/// complement, which is not negative.
fn shift(n: &mut Node<'_, '_>) -> Results {
    n.required("direction")?;
    let left = n.choice("direction", &["LEFT", "RIGHT"])? == "LEFT";
    let dtype = n.dtype(n.input(0)?);
    if !dtype.is_integer() {
        refuse!("it shifts integers, not {dtype}");
    }
    apply(n, |[x, places]| {
        let too_far = places.ge(8 * dtype.size() as i64);
        let all_out = if dtype.is_signed() { places.lt(0) | too_far } else { too_far };
        let factor = 2.beside(x).pow(places.unless(all_out, 0));
        if left {
            return (x * factor).unless(all_out, 0);
        }
        if !dtype.is_signed() {
            return (x / factor).unless(all_out, 0);
        }
        let shifted = (x.unless(x.lt(0), !x) / factor).unless(all_out, 0);
        shifted.unless(x.lt(0), !shifted)
    })
}

/// Numbers written as `count` digits each, the least significant first, along the last axis.
#[derive(Clone, Copy)]
struct Digits {
    base: usize,
    count: usize,
}

impl Digits {
    fn place_values(self, n: &mut Node<'_, '_>) -> Result<Value, Refusal> {
        let values = (0..self.count as u32).map(|place| (self.base as i64).pow(place));
        n.int64s(&[self.count], values.collect())
    }

    fn write(self, n: &mut Node<'_, '_>, numbers: Value) -> Result<Value, Refusal> {
        let (last, places) = (n.rank(numbers) - 1, self.place_values(n)?);
        let column = n.insert_axis(numbers, last + 1)?;
        let digits = n.formula([column], |[x]| x.cast(DType::I64) / places % self.base as i64)?;
        n.merge_axes(digits, last)
    }

    /// Reads `len` numbers. Missing digits are zeros.
    fn read(self, n: &mut Node<'_, '_>, digits: Value, len: usize) -> Result<Value, Refusal> {
        let (last, places) = (n.rank(digits) - 1, self.place_values(n)?);
        let digits = n.fit_axis(digits, last, len.saturating_mul(self.count))?;
        let digits = n.regroup(digits, last..last + 1, &[len, self.count])?;
        let numbers = n.formula([digits], |[x]| (x.cast(DType::I64) * places).sum(&[last + 1]))?;
        n.remove_axis(numbers, last + 1)
    }
}

/// A group as codes, a group as bits, and a stored word as bits.
fn packing(n: &Node<'_, '_>, word: DType) -> Result<[Digits; 3], Refusal> {
    if !matches!(word, DType::U8 | DType::U32) {
        refuse!("its words must be uint8 or uint32, not {word}");
    }
    let (base, count) = match n.count("bits", Some(0), 1)? {
        0 => (n.count("radix", None, 2)?, n.count("group_size", None, 1)?),
        bits => (1 << bits.min(9), 1),
    };
    let Some(groups) = (base as i64).checked_pow(count as u32).filter(|_| base <= 256) else {
        refuse!("its codes must fit in 8 bits, and a group of them in 63");
    };
    let bits = |count| Digits { base: 2, count };
    Ok([Digits { base, count }, bits((groups - 1).ilog2() as usize + 1), bits(8 * word.size())])
}

fn pack(n: &mut Node<'_, '_>) -> Results {
    let (x, dtype) = (n.input(0)?, n.element_type("output_type", DType::U8)?);
    let ([codes, group, word], axis) = (packing(n, dtype)?, n.axis(-1, x)?);
    let last = n.rank(x) - 1;
    let x = n.move_axis(x, axis, last)?;
    let groups = codes.read(n, x, n.len(x, last).div_ceil(codes.count))?;
    let bits = group.write(n, groups)?;
    let words = word.read(n, bits, n.len(bits, last).div_ceil(word.count))?;
    let words = n.cast(words, dtype)?;
    one(n.move_axis(words, last, axis))
}

fn unpack(n: &mut Node<'_, '_>) -> Results {
    let (x, count) = (n.input(0)?, n.known_size(1)?);
    let ([codes, group, word], axis) = (packing(n, n.dtype(x))?, n.axis(-1, x)?);
    let (last, groups) = (n.rank(x) - 1, count.div_ceil(codes.count));
    if groups.saturating_mul(group.count).div_ceil(word.count) != n.len(x, axis) {
        refuse!("{count} codes do not fill its {} words", n.len(x, axis));
    }
    let x = n.move_axis(x, axis, last)?;
    let bits = word.write(n, x)?;
    let groups = group.read(n, bits, groups)?;
    let codes = codes.write(n, groups)?;
    let codes = n.part(codes, last, 0, count)?;
    let codes = n.cast(codes, DType::U8)?;
    one(n.move_axis(codes, last, axis))
}
