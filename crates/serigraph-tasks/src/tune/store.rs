//! Tokenised rows in unnamed files, so that any number of them can be taken in any order.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};

use serigraph::core::scratch;

use super::mix;
use crate::text::Tokens;

/// One row.
#[derive(Default)]
pub(super) struct Example {
    /// One text, or two that the model reads apart. For a language model, a token's type is 1 if it is learnt.
    pub(super) texts: Vec<Tokens>,
    /// The numbers of its labels' names, and its label as a number.
    pub(super) labels: Vec<u32>,
    pub(super) number: f32,
}

pub(super) struct Store {
    words: BufWriter<File>,
    /// Where each row starts among those, and how many it has.
    index: BufWriter<File>,
    end: u64,
    pub(super) rows: usize,
    /// The tokens of the longest text.
    pub(super) longest: usize,
    /// Of all that it holds. Checkpoints rely on it, so it must never change.
    pub(super) hash: u64,
}

fn read<T: bytemuck::Pod>(file: &mut BufWriter<File>, at: u64, into: &mut [T]) -> io::Result<()> {
    file.seek(SeekFrom::Start(at * size_of::<T>() as u64))?;
    file.get_mut().read_exact(bytemuck::cast_slice_mut(into))
}

impl Store {
    pub(super) fn new() -> io::Result<Self> {
        let file = || tempfile::tempfile_in(scratch::folder()).map(BufWriter::new);
        Ok(Self { words: file()?, index: file()?, end: 0, rows: 0, longest: 0, hash: 0 })
    }

    /// Adds a row. None may have been read yet.
    pub(super) fn push(&mut self, example: &Example) -> io::Result<()> {
        let mut words = vec![example.number.to_bits(), example.labels.len() as u32];
        words.extend(&example.labels);
        for Tokens { ids, types, .. } in &example.texts {
            words.push(ids.len() as u32);
            words.extend(ids.iter().copied().chain(types.iter().map(|&kind| u32::from(kind))));
            self.longest = self.longest.max(ids.len());
        }
        self.hash = words.iter().fold(self.hash, |hash, &word| mix(hash ^ u64::from(word)));
        self.index.write_all(bytemuck::cast_slice(&[self.end, words.len() as u64]))?;
        (self.end, self.rows) = (self.end + words.len() as u64, self.rows + 1);
        self.words.write_all(bytemuck::cast_slice(&words))
    }

    pub(super) fn get(&mut self, row: usize) -> io::Result<Example> {
        let mut place = [0u64; 2];
        read(&mut self.index, 2 * row as u64, &mut place)?;
        let mut words = vec![0u32; place[1] as usize];
        read(&mut self.words, place[0], &mut words)?;
        let (labels, mut rest) = words[2..].split_at(words[1] as usize);
        let mut example =
            Example { texts: Vec::new(), labels: labels.into(), number: f32::from_bits(words[0]) };
        while let Some((&len, later)) = rest.split_first() {
            let (own, later) = later.split_at(2 * len as usize);
            let (ids, types) = own.split_at(len as usize);
            let types = types.iter().map(|&kind| kind as u8).collect();
            example.texts.push(Tokens { ids: ids.into(), types, is_cut: false });
            rest = later;
        }
        Ok(example)
    }
}
