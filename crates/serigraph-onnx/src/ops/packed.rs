//! `DequantizePacked`, for those of GGUF's formats that need no large codebook.

use std::ops::Range;

use serigraph_core::{DType, Tensor, TensorInfo};
use serigraph_graph::{BinaryOp, Op, Value};

use super::{Results, Table, one};
use crate::error::{Refusal, refuse};
use crate::file::tensor::sizes;
use crate::node::Node;

pub(super) const TABLE: Table = &[("DequantizePacked", dequantize)];

type Built = Result<Value, Refusal>;

/// Some bits of each of a block's codes: the `bytes` in groups of `group`, each of which gives the
/// lowest `bits` of all its bytes, then the next, and so on.
struct Field {
    bytes: Range<usize>,
    bits: u32,
    group: usize,
}

const fn field(bytes: Range<usize>, bits: u32, group: usize) -> Field {
    Field { bytes, bits, group }
}

/// What a code stands for.
#[derive(Clone, Copy)]
enum Code {
    /// Itself, less this.
    Above(i64),
    /// A byte in two's complement.
    Signed,
    Listed(&'static [f32; 16]),
}

const NONLINEAR: [f32; 16] =
    [-127., -104., -83., -65., -49., -35., -22., -10., 1., 13., 25., 38., 53., 69., 89., 113.];
const E2M1: [f32; 16] = [0., 0.5, 1., 1.5, 2., 3., 4., 6., 0., -0.5, -1., -1.5, -2., -3., -4., -6.];

/// How the codes of a block are scaled. The numbers are the places of bytes.
enum Scale {
    /// By a float16.
    Half(usize),
    /// By the first float16, and the second is added.
    Affine,
    /// By the power of two in the first byte.
    Exponent,
    /// By a float16, and by a code for each part of the block.
    Parts(usize, &'static [Field], Code),
    /// Each part has a scale and a minimum of four bits, which two float16 scale in turn.
    Nibbles,
    /// The same, of six bits.
    Sixes,
}

struct Format {
    name: &'static str,
    elements: usize,
    bytes: usize,
    /// The lowest bits first.
    fields: &'static [Field],
    code: Code,
    scale: Scale,
}

const fn format(
    name: &'static str,
    [elements, bytes]: [usize; 2],
    fields: &'static [Field],
    code: Code,
    scale: Scale,
) -> Format {
    Format { name, elements, bytes, fields, code, scale }
}

#[rustfmt::skip]
const FORMATS: &[Format] = {
    use {Code::*, Scale::*};
    &[
        format("q2_0", [64, 18], &[field(2..18, 2, 1)], Above(1), Half(0)),
        format("q4_0", [32, 18], &[field(2..18, 4, 16)], Above(8), Half(0)),
        format("q4_1", [32, 20], &[field(4..20, 4, 16)], Above(0), Affine),
        format("q5_0", [32, 22], &[field(6..22, 4, 16), field(2..6, 1, 1)], Above(16), Half(0)),
        format("q5_1", [32, 24], &[field(8..24, 4, 16), field(4..8, 1, 1)], Above(0), Affine),
        format("q8_0", [32, 34], &[field(2..34, 8, 1)], Signed, Half(0)),
        format("q8_1", [32, 36], &[field(4..36, 8, 1)], Signed, Half(0)),
        format("q2_k", [256, 84], &[field(16..80, 2, 32)], Above(0), Nibbles),
        format("q3_k", [256, 110], &[field(32..96, 2, 32), field(0..32, 1, 32)], Above(4),
            Parts(108, &[field(96..104, 4, 8), field(104..108, 2, 4)], Above(32))),
        format("q4_k", [256, 144], &[field(16..144, 4, 32)], Above(0), Sixes),
        format("q5_k", [256, 176], &[field(48..176, 4, 32), field(16..48, 1, 32)], Above(0), Sixes),
        format("q6_k", [256, 210], &[field(0..128, 4, 64), field(128..192, 2, 32)], Above(32),
            Parts(208, &[field(192..208, 8, 1)], Signed)),
        format("iq4_nl", [32, 18], &[field(2..18, 4, 16)], Listed(&NONLINEAR), Half(0)),
        format("iq4_xs", [256, 136], &[field(8..136, 4, 16)], Listed(&NONLINEAR),
            Parts(0, &[field(4..8, 4, 1), field(2..4, 2, 1)], Above(32))),
        format("tq2_0", [256, 66], &[field(0..64, 2, 32)], Above(1), Half(64)),
        format("mxfp4", [32, 17], &[field(1..17, 4, 16)], Listed(&E2M1), Exponent),
    ]
};

/// A block in each row, with its bytes as float32, whose arithmetic is fast and here exact.
#[derive(Clone, Copy)]
struct Blocks(Value);

impl Blocks {
    fn bytes(self, n: &mut Node<'_, '_>, bytes: Range<usize>) -> Built {
        n.part(self.0, 1, bytes.start, bytes.len())
    }

    fn half(self, n: &mut Node<'_, '_>, at: usize) -> Built {
        let pair = [self.bytes(n, at..at + 1)?, self.bytes(n, at + 1..at + 2)?];
        let bits = n.formula(pair, |[low, high]| (high * 256 + low).cast(DType::U16))?;
        let half = n.push(Op::BitCast(DType::F16), &[bits])?;
        Ok(n.widened(half)?)
    }

    fn codes(self, n: &mut Node<'_, '_>, fields: &[Field], code: Code) -> Built {
        let (rows, mut sum, mut place) = (n.len(self.0, 0), n.number(self.0, 0.0)?, 1);
        for &Field { ref bytes, bits, group } in fields {
            let units =
                Vec::from_iter((0..8).step_by(bits as usize).map(|shift| f32::from(1u8 << shift)));
            let (groups, count, base) =
                (bytes.len() / group, bytes.len() * units.len(), 1i64 << bits);
            let (own, units) =
                (self.bytes(n, bytes.clone())?, n.constant(Tensor::new([units.len(), 1], units)?)?);
            sum = n.formula([own], |[own]| {
                let shifted = (own.reshape(&[rows, groups, 1, group]) / units).floor();
                (shifted - (shifted / base).floor() * base).reshape(&[rows, count]) * place + sum
            })?;
            place *= base;
        }
        match code {
            Code::Above(zero) => n.formula([sum], |[code]| code - zero),
            Code::Signed => n.formula([sum], |[code]| code.unless(code.ge(128), code - 256)),
            Code::Listed(list) => {
                let (list, at) =
                    (n.constant(Tensor::new([16], list.to_vec())?)?, n.cast(sum, DType::I32)?);
                n.take(list, 0, &[at])
            }
        }
    }

    /// The eight numbers of six bits whose first four are in the bytes from `at`, and the low bits
    /// of whose others are `low`.
    fn sixes(self, n: &mut Node<'_, '_>, at: usize, low: Value) -> Built {
        let bytes = self.bytes(n, at..at + 4)?;
        let halves = n.formulas([bytes], |[bytes]| {
            let high = (bytes / 64).floor();
            [bytes - high * 64, high * 16 + low]
        })?;
        n.join(&halves, 1)
    }

    /// What each part of a block is multiplied by, and what is then added to it.
    fn scales(
        self,
        n: &mut Node<'_, '_>,
        scale: &Scale,
    ) -> Result<(Value, Option<Value>), Refusal> {
        let (at, [scales, least]) = match *scale {
            Scale::Half(at) => return Ok((self.half(n, at)?, None)),
            Scale::Affine => return Ok((self.half(n, 0)?, Some(self.half(n, 2)?))),
            Scale::Exponent => {
                let powers = Vec::from_iter((0..256).map(|exponent| 2f64.powi(exponent - 127)));
                let (powers, exponent) =
                    (n.constant(Tensor::new([256], powers)?)?, self.bytes(n, 0..1)?);
                let exponent = n.cast(exponent, DType::I32)?;
                return Ok((n.take(powers, 0, &[exponent])?, None));
            }
            Scale::Parts(at, fields, code) => {
                let (whole, parts) = (self.half(n, at)?, self.codes(n, fields, code)?);
                return Ok((n.binary(BinaryOp::Mul, whole, parts)?, None));
            }
            Scale::Nibbles => {
                let both = self.codes(n, &[field(0..16, 4, 16)], Code::Above(0))?;
                (80, [n.part(both, 1, 0, 16)?, n.part(both, 1, 16, 16)?])
            }
            Scale::Sixes => {
                let both = self.codes(n, &[field(12..16, 4, 4)], Code::Above(0))?;
                let low = [n.part(both, 1, 0, 4)?, n.part(both, 1, 4, 4)?];
                (0, [self.sixes(n, 4, low[0])?, self.sixes(n, 8, low[1])?])
            }
        };
        let wholes = [self.half(n, at)?, self.half(n, at + 2)?];
        let [scales, offsets] =
            n.formulas(wholes, |[scale, unit]| [scale * scales, -(unit * least)])?;
        Ok((scales, Some(offsets)))
    }
}

fn dequantize(n: &mut Node<'_, '_>) -> Results {
    let (x, name) = (n.input(0)?, &n.required("format")?.s);
    let Some(format) =
        FORMATS.iter().find(|format| name.strip_prefix(b"gguf:") == Some(format.name.as_bytes()))
    else {
        let known = Vec::from_iter(FORMATS.iter().map(|format| format.name)).join(", ");
        refuse!("Serigraph lacks the format `{}`; of GGUF's it has {known}", name.escape_ascii());
    };
    let info = TensorInfo::new(
        n.element_type("output_dtype", DType::F32)?,
        sizes(&n.required("shape")?.ints)?,
    )?;
    if n.dtype(x) != DType::U8
        || !info.shape().last().is_some_and(|len| len.is_multiple_of(format.elements))
    {
        refuse!("it needs bytes, and a last axis of whole blocks of {}", format.elements);
    }
    let rows = info.elements() / format.elements;
    let x = n.expect("x", x, &[rows * format.bytes])?;
    let blocks = Blocks(n.formula([x], |[x]| x.reshape(&[rows, format.bytes]).cast(DType::F32))?);
    let (codes, (scales, offsets)) =
        (blocks.codes(n, format.fields, format.code)?, blocks.scales(n, &format.scale)?);
    let (codes, scales) = (n.split_axis(codes, 1, n.len(scales, 1))?, n.insert_axis(scales, 2)?);
    let offsets = offsets.map(|offsets| n.insert_axis(offsets, 2)).transpose()?;
    one(n.formula([codes, scales], |[codes, scales]| {
        let scaled = (codes.like(scales) * scales).cast(DType::F32);
        offsets
            .map_or(scaled, |offsets| scaled + offsets)
            .reshape(info.shape())
            .rounded_to(info.dtype())
    }))
}
