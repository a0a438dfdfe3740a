//! Texts as the padded rows that a model takes, and its output as each text's own values. Neither is
//! ever whole in memory.

use std::collections::HashMap;
use std::io;
use std::sync::Mutex;

use serigraph::core::Scalar;
use serigraph::device::threads::lock;
use serigraph::{DType, Dim, Error, Sink, Source, TensorInfo, TensorSpec};

use crate::text::Tokens;

pub(crate) const MASK: &str = "attention_mask";

/// Whether a model of text may have an input of this name.
pub(crate) fn is_known(name: &str) -> bool {
    ["input_ids", MASK, "token_type_ids", "position_ids"].contains(&name)
        || name.starts_with("past")
}

/// The type of an input for `[rows, tokens]`. A decoder's past is empty.
pub(crate) fn info(spec: &TensorSpec, [rows, tokens]: [usize; 2]) -> Result<TensorInfo, Error> {
    let fixed = |axis| {
        if let Some(&Dim::Fixed(len)) = spec.dims().and_then(|it| it.get(axis)) { len } else { 1 }
    };
    let is_past = spec.name().as_str().starts_with("past");
    Ok(TensorInfo::new(
        spec.dtype(),
        if is_past { vec![rows, fixed(1), 0, fixed(3)] } else { vec![rows, tokens] },
    )?)
}

/// One input for `rows`, each filled up to `len` with `padding`.
pub(crate) struct Column<'a> {
    pub(crate) spec: &'a TensorSpec,
    pub(crate) rows: &'a [&'a Tokens],
    pub(crate) len: usize,
    pub(crate) padding: u32,
}

impl Column<'_> {
    pub(crate) fn info(&self) -> Result<TensorInfo, Error> {
        info(self.spec, [self.rows.len(), self.len])
    }

    /// Its elements from the `first` on.
    pub(crate) fn fill(&self, first: usize, bytes: &mut [u8]) {
        let number: fn(&Tokens, usize, u32) -> u32 = match self.spec.name().as_str() {
            "input_ids" => |row, at, padding| row.ids.get(at).copied().unwrap_or(padding),
            "token_type_ids" => |row, at, _| row.types.get(at).map_or(0, |&kind| kind.into()),
            "position_ids" => |_, at, _| at as u32,
            _ => |row, at, _| (at < row.ids.len()).into(),
        };
        let dtype = self.spec.dtype();
        for (to, at) in (0..bytes.len() / dtype.size()).zip(first..) {
            let own = number(self.rows[at / self.len], at % self.len, self.padding);
            Scalar::Int(own.into()).write(dtype, bytes, to);
        }
    }
}

impl Source for Column<'_> {
    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.fill(offset as usize / self.spec.dtype().size(), bytes);
        Ok(())
    }
}

/// Gives each row's values to `take` as soon as it has all of them.
pub(super) struct Collector<'a> {
    dtype: DType,
    /// The elements of a padded row, and those that count of each.
    stride: usize,
    lens: Vec<usize>,
    /// The rows that have begun, and how many elements each has.
    begun: Mutex<HashMap<usize, (Vec<f32>, usize)>>,
    take: &'a (dyn Fn(usize, Vec<f32>) + Sync),
}

impl<'a> Collector<'a> {
    pub(super) fn new(
        dtype: DType,
        stride: usize,
        lens: Vec<usize>,
        take: &'a (dyn Fn(usize, Vec<f32>) + Sync),
    ) -> Self {
        Self { dtype, stride, lens, begun: Mutex::default(), take }
    }
}

impl Sink for Collector<'_> {
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let (first, count) = (offset as usize / self.dtype.size(), bytes.len() / self.dtype.size());
        for row in first / self.stride..(first + count).div_ceil(self.stride) {
            let (start, len) = (row * self.stride, self.lens[row]);
            let own = first.max(start)..(first + count).min(start + len);
            if own.is_empty() {
                continue;
            }
            let mut begun = lock(&self.begun);
            let (values, filled) = begun.entry(row).or_insert_with(|| (vec![0.0; len], 0));
            let values = &mut values[own.start - start..own.end - start];
            let bytes = &bytes[(own.start - first) * self.dtype.size()..];
            match self.dtype {
                DType::F32 => {
                    bytemuck::cast_slice_mut(values).copy_from_slice(&bytes[..4 * own.len()])
                }
                dtype => (0..)
                    .zip(values)
                    .for_each(|(at, to)| *to = Scalar::read(dtype, bytes, at).to_f64() as f32),
            }
            *filled += own.len();
            let whole = (*filled == len).then(|| begun.remove(&row)).flatten();
            drop(begun);
            whole.into_iter().for_each(|(values, _)| (self.take)(row, values));
        }
        Ok(())
    }
}
