//! The `.safetensors` format.

use std::cmp::Reverse;
use std::io::{self, BufReader, Read};
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo as Entry};
use serigraph::{DType, TensorInfo};

use super::destination::Output;
use super::{Named, Region, Stored};

const TYPES: [(DType, Dtype); 13] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::I8, Dtype::I8),
    (DType::U16, Dtype::U16),
    (DType::I16, Dtype::I16),
    (DType::U32, Dtype::U32),
    (DType::I32, Dtype::I32),
    (DType::U64, Dtype::U64),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
];

/// The header of `file`, and the data that follows it.
fn read_header(mut file: Region) -> io::Result<(Metadata, Region)> {
    let mut len = [0; 8];
    file.read_exact(&mut len)?;
    let len = u64::from_le_bytes(len);
    let header: Metadata = serde_json::from_reader(BufReader::new(file.by_ref().take(len)))?;
    let data = file.rest();
    match header.data_len() as u64 == data.len {
        true => Ok((header, data)),
        false => Err(io::Error::other("its length is not what its header says")),
    }
}

pub(super) fn read(file: Region, path: &Path) -> io::Result<Named> {
    let (header, file) = read_header(file).map_err(|error| {
        io::Error::other(format!("it is not a .safetensors file ({error}); save it again"))
    })?;
    let mut entries = Vec::from_iter(header.tensors());
    entries.sort_by_key(|(_, entry)| entry.data_offsets);
    let tensor = |(name, entry): (String, &Entry)| {
        let (dtype, _) =
            TYPES.iter().find(|(_, theirs)| *theirs == entry.dtype).ok_or_else(|| {
                io::Error::other(format!(
                    "tensor `{name}` holds {}; save a wider type",
                    entry.dtype
                ))
            })?;
        let info = TensorInfo::new(*dtype, &entry.shape[..]).map_err(io::Error::other)?;
        let data = file.part(entry.data_offsets.0 as u64, info.bytes() as u64);
        Ok((name, Stored::new(info, data, path)))
    };
    entries.into_iter().map(tensor).collect()
}

/// The header of a file of `outputs`, and the offset in that file of each one's data.
pub(super) fn layout(outputs: &[Output<'_>]) -> io::Result<(Vec<u8>, Vec<u64>)> {
    // With the widest elements first, all are aligned.
    let mut order: Vec<_> = outputs.iter().enumerate().collect();
    order.sort_by_key(|(_, (_, info))| Reverse(info.dtype().size()));
    let (mut entries, mut starts, mut end) = (Vec::new(), vec![0; outputs.len()], 0usize);
    for (position, (name, info)) in order {
        if name.as_str() == "__metadata__" {
            let message = format!("the format reserves the name `{name}`; write an .npz file");
            return Err(io::Error::other(message));
        }
        let &(_, dtype) =
            TYPES.iter().find(|(ours, _)| *ours == info.dtype()).ok_or_else(|| {
                io::Error::other(format!("the format has no {}; write an .npz file", info.dtype()))
            })?;
        (starts[position], end) = (end, end.saturating_add(info.bytes()));
        let data_offsets = (starts[position], end);
        entries.push((name.to_string(), Entry { dtype, shape: info.shape().into(), data_offsets }));
    }
    let mut json = serde_json::to_vec(&Metadata::new(None, entries).map_err(io::Error::other)?)?;
    json.resize(json.len().next_multiple_of(8), b' ');
    let header = [&(json.len() as u64).to_le_bytes()[..], &json].concat();
    let starts =
        starts.into_iter().map(|start| start.saturating_add(header.len()) as u64).collect();
    Ok((header, starts))
}
