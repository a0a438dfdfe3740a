//! Writes the replicas' state as one checkpoint, a block at a time.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;

use safetensors::tensor::{Metadata as Header, TensorInfo as Entry};
use serigraph_core::DType;
use serigraph_device::threads::lock;
use serigraph_graph::ReduceOp;
use serigraph_onnx::internal::{AtomicFile, Privacy, map_open_file};
use serigraph_options::ReplicaGrouping;
use serigraph_runtime::Error;
use serigraph_train::{BLOCK, MESSAGE, Variable};

use super::{
    CHECKSUM_DIGITS, CheckpointFault, FORMAT, LENGTH_BYTES, Progress, TYPES, VERSION, WEIGHT,
    checksum, checksum_place, key,
};
use crate::state::agenda::sharers;
use crate::state::numbers::{Coding, are_finite, recode};
use crate::state::{State, Store};

/// A tensor of the file, and this replica's share of it.
struct Item<'a> {
    kind: &'static str,
    variable: &'a Variable,
    store: &'a Store,
    dtype: DType,
    /// Where it starts, after the header.
    offset: usize,
}

impl Item<'_> {
    fn end(&self) -> usize {
        self.offset + self.variable.info.elements() * self.dtype.size()
    }

    fn entry(&self) -> (String, Entry) {
        let stored = TYPES.iter().find(|(dtype, _)| *dtype == self.dtype);
        let entry = Entry {
            dtype: stored.expect("only floats train").1,
            shape: self.variable.info.shape().to_vec(),
            data_offsets: (self.offset, self.end()),
        };
        (key(self.kind, self.variable.name.as_str()), entry)
    }
}

struct Output {
    draft: AtomicFile,
    header: Vec<u8>,
    converted: Vec<u8>,
}

fn write_at(mut file: &File, offset: usize, bytes: &[u8]) -> io::Result<()> {
    file.seek(SeekFrom::Start(offset as u64))?;
    file.write_all(bytes)
}

impl Output {
    fn new(path: &Path, privacy: Privacy, header: &Header) -> io::Result<Self> {
        // As a value its keys are sorted, so equal states give equal files.
        let mut header = serde_json::to_vec(&serde_json::to_value(header)?)?;
        header.resize(header.len().next_multiple_of(LENGTH_BYTES), b' ');
        let draft = AtomicFile::new(path)?.with_privacy(privacy);
        write_at(draft.file(), 0, &(header.len() as u64).to_le_bytes())?;
        write_at(draft.file(), LENGTH_BYTES, &header)?;
        Ok(Self { draft, header, converted: Vec::new() })
    }

    /// Writes elements of `item` from `start` on, less any padding.
    fn put(&mut self, item: &Item<'_>, start: usize, stored: &[u8]) -> Result<(), CheckpointFault> {
        let coding @ Coding { dtype, .. } = item.store.coding;
        let len =
            item.variable.info.elements().saturating_sub(start).min(stored.len() / dtype.size());
        let stored = &stored[..len * dtype.size()];
        if item.kind == WEIGHT && !are_finite(dtype, stored) {
            return Err(CheckpointFault::NotFinite { name: item.variable.name.clone() });
        }
        self.converted.resize(len * item.dtype.size(), 0);
        recode(coding, stored, item.dtype.into(), &mut self.converted, None);
        let offset = LENGTH_BYTES + self.header.len() + item.offset + start * item.dtype.size();
        write_at(self.draft.file(), offset, &self.converted).map_err(CheckpointFault::Write)
    }

    /// Shares arrive out of order, so the checksum is taken from the file.
    fn finish(self, path: &Path) -> io::Result<()> {
        let (file, start) = (self.draft.file(), LENGTH_BYTES + self.header.len());
        let digits = {
            let whole = map_open_file(file.try_clone()?)?;
            let data = whole.slice(start..whole.len()).ok_or(io::ErrorKind::UnexpectedEof)?;
            checksum(&self.header, &data)?
        };
        let place = checksum_place(&self.header).expect("the header has a checksum");
        write_at(file, LENGTH_BYTES + place.start, digits.as_bytes())?;
        file.sync_all()?;
        self.draft.close()?()?;
        // Not every system can make a new name durable, and the file is whole either way.
        if let Some(folder) = AtomicFile::target(path).parent() {
            let _ = File::open(folder).and_then(|folder| folder.sync_all());
        }
        Ok(())
    }
}

impl State {
    /// Replaces the file at `path` at once, or leaves it as it was. All replicas call it together,
    /// and the first writes. If it cannot, all fail, and can go on training.
    pub(crate) fn save(
        &self,
        path: &Path,
        privacy: Privacy,
        progress: &Progress,
    ) -> Result<(), Error> {
        let written = self.write(path, privacy, progress).inspect_err(|_| self.link.abandon())?;
        let mut failed = [u8::from(written.is_err())];
        let everyone = ReplicaGrouping::all(self.link.replicas());
        self.link.all_reduce(everyone, ReduceOp::Max, DType::U8, &mut failed)?;
        let elsewhere = if failed == [0] { Ok(()) } else { Err(CheckpointFault::Elsewhere) };
        written.and(elsewhere).map_err(|fault| Error::Checkpoint { path: path.into(), fault })
    }

    /// The widest types come first, so that every tensor is aligned.
    fn items(&self) -> Vec<Item<'_>> {
        let states = self.optimizer.state_names().iter().copied().zip(&self.states);
        let kinds = [(WEIGHT, &self.weights)].into_iter().chain(states);
        let mut items = Vec::from_iter(kinds.flat_map(|(kind, stores)| {
            self.variables.iter().zip(stores).map(move |(variable, store)| {
                let dtype = if kind == WEIGHT { variable.info.dtype() } else { self.work };
                Item { kind, variable, store, dtype, offset: 0 }
            })
        }));
        items.sort_by_key(|item| Reverse(item.dtype.size()));
        let mut end = 0;
        for item in &mut items {
            item.offset = end;
            end = item.end();
        }
        items
    }

    /// The inner result is the file's. After a fault there, the replicas still keep in step.
    fn write(
        &self,
        path: &Path,
        privacy: Privacy,
        progress: &Progress,
    ) -> Result<Result<(), CheckpointFault>, Error> {
        let items = self.items();
        let mut output = (self.link.replica() == 0).then(|| {
            let mut metadata = progress.to_metadata();
            metadata.extend([
                ("format".into(), FORMAT.into()),
                ("version".into(), VERSION.to_string()),
                ("optimizer".into(), self.optimizer.name().into()),
                ("checksum".into(), "0".repeat(CHECKSUM_DIGITS)),
            ]);
            let header = Header::new(
                Some(metadata.into_iter().collect()),
                items.iter().map(Item::entry).collect(),
            );
            header
                .map_err(io::Error::other)
                .and_then(|header| Output::new(path, privacy, &header))
                .map_err(CheckpointFault::Write)
        });
        let mut envelopes = lock(&self.envelopes);
        for item in &items {
            let group = sharers(item.variable).filter(|_| item.kind != WEIGHT);
            if group.is_none() && !matches!(output, Some(Ok(_))) {
                continue;
            }
            let (members, share) = (group.map_or(0, |group| group.size), item.store.len());
            let most = BLOCK.min(MESSAGE.div_ceil(members.max(1)));
            for start in (0..share).step_by(most) {
                let bytes = most.min(share - start) * item.store.coding.dtype.size();
                let [part, all] = envelopes.get(bytes, members)?;
                item.store.copy_out(start, part)?;
                let parts = match group {
                    Some(group) => self.link.all_gather(group, part, all).map(|()| all)?,
                    None => part,
                };
                if let Some(Ok(file)) = &mut output
                    && let Err(fault) = (parts.chunks(bytes).enumerate())
                        .try_for_each(|(member, part)| file.put(item, member * share + start, part))
                {
                    output = Some(Err(fault));
                }
            }
        }
        Ok(output.map_or(Ok(()), |output| output?.finish(path).map_err(CheckpointFault::Write)))
    }
}
