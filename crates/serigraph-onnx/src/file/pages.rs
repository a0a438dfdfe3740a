//! Lets go of the pages that parsing has passed, so that it never holds much of a file.

use bytes::{Buf, Bytes};
use serigraph_graph::SharedBytes;

/// The pages are released each time that this much more has been passed.
const STRIDE: usize = 256 << 10;

/// Tensors up to this size are copied. They are read while compiling, and lie all over the file.
const SMALL: usize = 512;

pub(crate) struct PageReleaser<'a> {
    file: &'a SharedBytes,
    released: usize,
}

impl<'a> PageReleaser<'a> {
    pub(crate) fn new(file: &'a SharedBytes) -> Self {
        Self { file, released: 0 }
    }

    /// Says that parsing goes on at the start of `rest`, which is a part of the file.
    pub(crate) fn reach(&mut self, rest: &[u8]) {
        let position = rest.as_ptr().addr().wrapping_sub(self.file.as_ptr().addr());
        if position.saturating_sub(self.released) > STRIDE
            && let Some(passed) = self.file.slice(self.released..position)
        {
            passed.release();
            self.released = position;
        }
    }
}

/// A file for the protobuf decoder to read, whose pages are released as it goes.
pub(crate) struct Reader<'a> {
    rest: Bytes,
    pages: PageReleaser<'a>,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(file: &'a SharedBytes) -> Self {
        Self { rest: Bytes::from_owner(file.clone()), pages: PageReleaser::new(file) }
    }
}

impl Buf for Reader<'_> {
    fn remaining(&self) -> usize {
        self.rest.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.rest
    }

    #[inline]
    fn advance(&mut self, count: usize) {
        self.rest.advance(count);
        self.pages.reach(&self.rest);
    }

    fn copy_to_bytes(&mut self, len: usize) -> Bytes {
        let bytes = match len {
            ..=SMALL => Bytes::copy_from_slice(&self.rest[..len]),
            _ => self.rest.slice(..len),
        };
        self.advance(len);
        bytes
    }
}
