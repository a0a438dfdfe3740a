//! NumPy's `.npy` format.

use std::io::{self, ErrorKind};
use std::path::Path;

use npyz::{Endianness, NpyHeader, Order, TypeChar, WriteOptions, WriterBuilder};
use serigraph::graph::{Op, reference};
use serigraph::{DType, TensorInfo};

use super::{Region, Stored};

/// The letter of NumPy's kind of type.
fn kind(dtype: DType) -> Option<TypeChar> {
    match dtype {
        DType::Bool => Some(TypeChar::Bool),
        DType::F16 | DType::F32 | DType::F64 => Some(TypeChar::Float),
        _ if !dtype.is_integer() => None,
        _ => Some(if dtype.is_signed() { TypeChar::Int } else { TypeChar::Uint }),
    }
}

fn element_type(header: &NpyHeader) -> Option<(DType, Endianness)> {
    let npyz::DType::Plain(plain) = header.dtype() else { return None };
    let dtype = DType::ALL.iter().find(|&&dtype| {
        kind(dtype) == Some(plain.type_char()) && dtype.size() as u64 == plain.size_field()
    })?;
    Some((*dtype, plain.endianness()))
}

pub(super) fn read(mut file: Region, path: &Path) -> io::Result<Stored> {
    let header = NpyHeader::from_reader(&mut file).map_err(|error| {
        // A syntax error goes on to draw the header over several lines.
        let error = error.to_string();
        let error = error.lines().next().unwrap_or_default();
        io::Error::other(format!("it is not an .npy file ({error}); save it with `numpy.save`"))
    })?;
    let (dtype, endianness) = element_type(&header).ok_or_else(|| {
        io::Error::other(format!(
            "it holds {}; save booleans, integers or floats",
            header.dtype().descr()
        ))
    })?;
    let shape: Result<Vec<usize>, _> = header.shape().iter().map(|&len| len.try_into()).collect();
    let shape = shape.map_err(io::Error::other)?;
    let info = TensorInfo::new(dtype, &shape[..]).map_err(io::Error::other)?;
    let data = file.rest();
    if data.len < info.bytes() as u64 {
        return Err(io::Error::new(
            ErrorKind::UnexpectedEof,
            format!("it ends before its {info} does; save it again"),
        ));
    }
    let by_rows = (header.order() == Order::Fortran).then(Default::default);
    Ok(Stored {
        big_endian: endianness == Endianness::Big,
        by_rows,
        ..Stored::new(info, data, path)
    })
}

/// A row of a tensor in Fortran's order is spread all over its file, so it is reordered in memory.
pub(super) fn by_rows(data: &Region, info: &TensorInfo) -> io::Result<Region> {
    let zeros = || {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(info.bytes())?;
        bytes.resize(info.bytes(), 0);
        io::Result::Ok(bytes)
    };
    let (mut columns, mut rows) = (zeros()?, zeros()?);
    data.read_at(0, &mut columns)?;
    let reversed: Vec<_> = info.shape().iter().rev().copied().collect();
    let stored = TensorInfo::new(info.dtype(), reversed).map_err(io::Error::other)?;
    let reverse = Op::Transpose((0..info.rank()).rev().collect());
    reference::apply(&reverse, &[(&stored, &columns)], &mut rows).map_err(io::Error::other)?;
    Ok(Region::in_memory(rows))
}

/// What comes before the data of a tensor.
pub(super) fn header(info: &TensorInfo) -> io::Result<Vec<u8>> {
    let (dtype, size) = (info.dtype(), info.dtype().size());
    let kind = kind(dtype).ok_or_else(|| {
        io::Error::other(format!("NumPy has no {dtype}; write a .safetensors file"))
    })?;
    header_of(&format!("{}{}{size}", if size == 1 { '|' } else { '<' }, kind.to_str()), info)
}

fn header_of(descr: &str, info: &TensorInfo) -> io::Result<Vec<u8>> {
    let shape: Vec<u64> = info.shape().iter().map(|&len| len as u64).collect();
    let dtype = npyz::DType::Plain(descr.parse().map_err(io::Error::other)?);
    WriteOptions::new_header_only()
        .dtype(dtype)
        .shape(&shape)
        .writer(Vec::new())
        .write_header_only()
}

/// Labels as NumPy keeps strings: in UTF-32, each padded to the length of the longest.
pub(super) struct Strings(Vec<Vec<u8>>);

impl Strings {
    pub(super) fn new(labels: &[String]) -> Self {
        let longest = labels.iter().map(|label| label.chars().count()).fold(1, usize::max);
        let padded = |label: &String| {
            let characters = label.chars().chain(std::iter::repeat('\0')).take(longest);
            characters.flat_map(|character| u32::from(character).to_le_bytes()).collect()
        };
        Self(labels.iter().map(padded).collect())
    }

    /// The bytes of each.
    pub(super) fn size(&self) -> usize {
        self.0.first().map_or(size_of::<char>(), Vec::len)
    }

    pub(super) fn header(&self, info: &TensorInfo) -> io::Result<Vec<u8>> {
        header_of(&format!("<U{}", self.size() / size_of::<char>()), info)
    }

    /// Writes the strings at the `int64` `positions`, which start at byte `offset` of their tensor.
    pub(super) fn write_at(&self, data: &Region, offset: u64, positions: &[u8]) -> io::Result<()> {
        const AT_A_TIME: usize = 256;
        let first = offset as usize / size_of::<i64>();
        for (first, positions) in
            (first..).step_by(AT_A_TIME).zip(positions.as_chunks().0.chunks(AT_A_TIME))
        {
            let each = positions
                .iter()
                .map(|&at| self.0.get(i64::from_ne_bytes(at) as usize).map(Vec::as_slice));
            let strings: Vec<_> = each
                .collect::<Option<_>>()
                .ok_or_else(|| io::Error::other("a label is out of range"))?;
            data.write_at((first * self.size()) as u64, &strings.concat())?;
        }
        Ok(())
    }
}
