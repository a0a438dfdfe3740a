//! The bytes of a file that is yet to be written, left wherever they are until then.

use std::io::{self, Write};
use std::ops::Range;

use serigraph_core::{DType, Scalar};
use serigraph_graph::SharedBytes;

/// How much is read at a time.
const BLOCK: usize = 256 << 10;

/// A tensor's elements.
#[derive(Clone)]
pub(crate) struct Data {
    pub(crate) bytes: SharedBytes,
    /// The type that they have and the one to write, if those differ.
    pub(crate) conversion: Option<(DType, DType)>,
}

impl From<SharedBytes> for Data {
    fn from(bytes: SharedBytes) -> Self {
        Self { bytes, conversion: None }
    }
}

impl Data {
    /// The bytes that it writes.
    pub(crate) fn len(&self) -> u64 {
        let (from, to) = self.conversion.map_or((1, 1), |(from, to)| (from.size(), to.size()));
        (self.bytes.len() / from) as u64 * to as u64
    }

    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let (mut block, mut converted) = (vec![0; self.bytes.len().min(BLOCK)], Vec::new());
        for start in (0..self.bytes.len()).step_by(BLOCK) {
            block.truncate(self.bytes.len() - start);
            self.bytes.read_at(start, &mut block)?;
            let Some((from, to)) = self.conversion else {
                out.write_all(&block)?;
                continue;
            };
            let count = block.len() / from.size();
            converted.resize(count * to.size(), 0);
            (0..count).for_each(|at| Scalar::read(from, &block, at).write(to, &mut converted, at));
            out.write_all(&converted)?;
        }
        Ok(())
    }
}

enum Piece {
    /// A range of the file that is being rewritten.
    Kept(Range<usize>),
    New(Vec<u8>),
    Data(Data),
}

#[derive(Default)]
pub(crate) struct Chunks {
    pieces: Vec<Piece>,
    len: u64,
}

impl Chunks {
    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    /// Whether it is that range of the old file and nothing else.
    pub(crate) fn is_just(&self, range: &Range<usize>) -> bool {
        match &self.pieces[..] {
            [] => range.is_empty(),
            pieces => matches!(pieces, [Piece::Kept(kept)] if kept == range),
        }
    }

    pub(crate) fn keep(&mut self, range: Range<usize>) {
        self.len += range.len() as u64;
        match self.pieces.last_mut() {
            Some(Piece::Kept(last)) if last.end == range.start => last.end = range.end,
            _ => self.pieces.push(Piece::Kept(range)),
        }
    }

    pub(crate) fn add(&mut self, bytes: Vec<u8>) {
        self.len += bytes.len() as u64;
        self.pieces.push(Piece::New(bytes));
    }

    pub(crate) fn add_data(&mut self, data: Data) {
        self.len += data.len();
        self.pieces.push(Piece::Data(data));
    }

    pub(crate) fn append(&mut self, other: Self) {
        self.len += other.len;
        self.pieces.extend(other.pieces);
    }

    /// Writes it, taking the kept ranges from `old`. No mapped page is touched.
    pub(crate) fn write(&self, old: &SharedBytes, out: &mut impl Write) -> io::Result<()> {
        self.pieces.iter().try_for_each(|piece| match piece {
            Piece::Kept(range) => {
                Data::from(old.slice(range.clone()).ok_or(io::ErrorKind::UnexpectedEof)?).write(out)
            }
            Piece::New(bytes) => out.write_all(bytes),
            Piece::Data(data) => data.write(out),
        })
    }
}
