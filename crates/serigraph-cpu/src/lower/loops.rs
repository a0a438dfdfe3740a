//! Lowers the forms that repeat a step: recurrent layers and decision trees.

use serigraph_core::DType;
use serigraph_device::lowering::{Dim, Source, row_major};
use serigraph_graph::{Cell, Node, ReduceOp, Value};

use super::{Group, Lowering, Reads, Result};
use crate::kernels::{FastKernel, Panels, Recurrent, Trees};

impl Lowering<'_> {
    pub(super) fn recurrent(&mut self, node: &Node, cell: Cell, reversed: &[bool]) -> Result<()> {
        let (operands, simd, mut reads) = (node.inputs(), self.simd, Reads::default());
        let mut matrix = |value: Value| -> Result<_> {
            let order = row_major(self.graph.info(value).rank());
            let (rows, columns) = order.split_at(order.len() - 1);
            let view = self.arranged(value, &order, |view| view.is_adjacent(columns))?;
            Ok(reads.matrix(&view, rows, columns))
        };
        let (x, bias, states) = (matrix(operands[0])?, matrix(operands[2])?, matrix(operands[3])?);
        let describe =
            |start, dims: &[Dim]| Panels::new(simd, start, &dims[..1], &dims[1..2], dims[2]);
        let r = operands[1];
        let (matrices, panels) =
            if self.constant_weights && self.sources[r.index()] == Source::Weight {
                self.packed(r, describe)?
            } else {
                let view = self.view(r)?;
                let panels = describe(view.start, &view.dims);
                (self.pack_in_run(node.origin(), view.buffer, &panels)?, panels)
            };
        let lens = operands.get(4).map(|&lens| self.whole_buffer(lens)).transpose()?;
        let kernel = Recurrent {
            cell,
            reversed: reversed.into(),
            rows: self.graph.shape(operands[0])[1],
            x,
            matrices: reads.slot(matrices),
            shape: panels.shape,
            bias,
            states,
            lens: lens.map(|lens| reads.slot(lens)),
        };
        self.finish(Group::of(&node), FastKernel::Recurrent(kernel.into()), reads, &row_major(3))
    }

    pub(super) fn trees(&mut self, node: &Node, op: ReduceOp, depth: usize) -> Result<()> {
        let (mut slots, mut reads) = ([0; 6], Reads::default());
        for (slot, &operand) in slots.iter_mut().zip(node.inputs()) {
            *slot = reads.slot(self.whole_buffer(operand)?);
        }
        let (x, targets) = (self.graph.info(node.inputs()[0]), self.graph.shape(node.result())[1]);
        let (is_double, features) = (x.dtype() == DType::F64, x.shape()[1]);
        let kernel = FastKernel::Trees(Trees { op, is_double, features, targets, depth, slots });
        self.finish(Group::of(&node), kernel, reads, &row_major(2))
    }
}
