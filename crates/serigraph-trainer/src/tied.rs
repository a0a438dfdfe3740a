//! Trains a weight and its copies as one.

use std::collections::HashMap;
use std::io::{self, Seek, SeekFrom, Write};

use serigraph_core::TensorInfo;
use serigraph_graph::{Builder, Graph, Op, SharedBytes, Value, Weight, Weights};
use serigraph_onnx::internal::map_open_file;
use serigraph_onnx::{OnnxError, Tie};
use serigraph_runtime::Error;

/// A matrix is transposed in squares of this side, so that no budget notices.
const TILE: usize = 256;

/// The sides of a matrix that may have further axes of length 1.
fn sides(weight: &Weight) -> [usize; 2] {
    let rows = weight.info().shape().iter().copied().find(|&len| len > 1).unwrap_or(1);
    [rows, weight.info().elements() / rows]
}

/// `graph`, reading each tie's original where it read the copy.
pub(super) fn join(graph: Graph, ties: &[Tie], weights: &Weights) -> Result<Graph, Error> {
    if ties.is_empty() {
        return Ok(graph);
    }
    let ties = HashMap::<_, _>::from_iter(ties.iter().map(|tie| (&tie.copy, tie)));
    let rewrite = || {
        let (mut builder, mut values) = (Builder::new(), Vec::<Value>::new());
        for node in graph.nodes() {
            builder.set_origin(node.origin().clone());
            if let Op::Parameter { name, info } = node.op()
                && let Some(tie) = ties.get(name)
                && let Some(original) = weights.get(tie.original.as_str())
            {
                let own =
                    Op::Parameter { name: tie.original.clone(), info: original.info().clone() };
                let mut value = builder.push(own, &[])?;
                if tie.transposed {
                    value = builder.reshape(value, &sides(original))?;
                    value = builder.transpose_matrices(value)?;
                }
                values.push(builder.reshape(value, info.shape())?);
                continue;
            }
            let operands = Vec::from_iter(node.inputs().iter().map(|own| values[own.index()]));
            let first = builder.push(node.op().clone(), &operands)?;
            values.extend(builder.graph().producer(first).results());
        }
        for output in graph.outputs() {
            builder.copy_output(output, values[output.value.index()])?;
        }
        Ok::<_, OnnxError>(builder.finish())
    };
    Ok(rewrite()?)
}

fn write_transposed(matrix: &Weight, out: &mut (impl Write + Seek)) -> io::Result<()> {
    let ([rows, columns], size) = (sides(matrix), matrix.info().dtype().size());
    let (mut tile, mut line) = (Vec::new(), Vec::new());
    for top in (0..rows).step_by(TILE) {
        for left in (0..columns).step_by(TILE) {
            let (height, width) = (TILE.min(rows - top), TILE.min(columns - left));
            tile.resize(height * width * size, 0);
            for (row, into) in (top..).zip(tile.chunks_mut(width * size)) {
                matrix.bytes().read_at((row * columns + left) * size, into)?;
            }
            for column in 0..width {
                line.clear();
                line.extend(tile.chunks(size).skip(column).step_by(width).flatten());
                out.seek(SeekFrom::Start((((left + column) * rows + top) * size) as u64))?;
                out.write_all(&line)?;
            }
        }
    }
    Ok(())
}

/// The transpose's bytes, which lie in an unnamed file unless they are few.
fn transposed(matrix: &Weight) -> io::Result<SharedBytes> {
    if matrix.info().elements() <= TILE * TILE {
        let mut bytes = io::Cursor::new(Vec::new());
        return write_transposed(matrix, &mut bytes).map(|()| SharedBytes::new(bytes.into_inner()));
    }
    let mut file = tempfile::tempfile_in(serigraph_core::scratch::folder())?;
    write_transposed(matrix, &mut file)?;
    map_open_file(file)
}

/// Adds to `trained` the copies of those of its weights that are tied. `own` are the model's.
pub(super) fn add_copies<'a>(
    trained: &mut Weights,
    ties: impl Iterator<Item = &'a Tie>,
    own: &Weights,
) -> Result<(), Error> {
    for tie in ties {
        let (Some(new), Some(old)) =
            (trained.get(tie.original.as_str()), own.get(tie.copy.as_str()))
        else {
            continue;
        };
        let bytes = if tie.transposed { transposed(new) } else { Ok(new.bytes().clone()) };
        let bytes = bytes
            .map_err(|error| Error::OffChip { folder: serigraph_core::scratch::folder(), error })?;
        let info = TensorInfo::new(new.info().dtype(), old.info().shape())?;
        trained.insert(tie.copy.clone(), Weight::new(info, bytes)?);
    }
    Ok(())
}
