//! Lowers matrix products and convolutions to cuBLASLt.
//!
//! The library is column-major, so our row-major `left · right` is its `right · left`.

use serigraph_core::{DType, Scalar};
use serigraph_device::BufferId;
use serigraph_device::lowering::{Dim, View, row_major};
use serigraph_graph::{BinaryOp, Graph, Node, Op, Value, Window};
use serigraph_options::ComputePrecision;

use super::source::{BLOCK, Indexing, Source, code, computed, widened};
use super::windows::channels_last;
use super::{Lowering, Result, counting};
use crate::step::{Matrix, Product, Work};

/// The library's fast kernels want rows that start at multiples of this many bytes.
const ROW_ALIGNMENT: usize = 16;
/// What NVIDIA recommends for its newest GPUs.
const LARGEST_WORKSPACE: usize = 32 << 20;
/// A batch is a dimension of the library's grids, which end here.
const MOST_BATCHES: usize = 65_535;
/// A group with fewer pairs of channels than this is not worth a matrix product.
const NARROW_GROUP: usize = 64;

/// The axes of an operand that number its matrices, its rows and its columns.
type Axes<'a> = [&'a [usize]; 3];
type Operand = (BufferId, Matrix);

/// `view` as the library takes it, unless it needs a copy.
fn as_matrix(view: &View, axes: Axes<'_>, dtype: DType) -> Option<Operand> {
    let [batch, rows, columns] = axes.map(|axes| view.walk(axes).single());
    let (batch, rows, columns) = (batch?, rows?, columns?);
    let leading = |outer: Dim, inner: Dim| {
        let leading = if outer.len == 1 { inner.len } else { outer.stride.try_into().ok()? };
        (inner.stride == 1 && (inner.len..=i32::MAX as usize).contains(&leading)).then_some(leading)
    };
    let by_rows = leading(rows, columns);
    let matrix = Matrix {
        start: Some(view.start)
            .filter(|start| (start * dtype.size()).is_multiple_of(ROW_ALIGNMENT))?,
        leading: by_rows.or_else(|| leading(columns, rows))?,
        batch_stride: if batch.len == 1 { 0 } else { batch.stride.try_into().ok()? },
        transposed: by_rows.is_none(),
    };
    Some((view.buffer, matrix))
}

fn dense_matrix(leading: usize, batch_stride: usize, transposed: bool) -> Matrix {
    Matrix { start: 0, leading, batch_stride, transposed }
}

/// Whether two views of one shape step through memory alike.
fn same_strides(a: &[Dim], b: &[Dim]) -> bool {
    a.iter().zip(b).all(|(a, b)| a.len == 1 || a.stride == b.stride)
}

/// Such a product sums nothing, so it gains nothing from the library or from a lower precision.
/// Rotary position angles are one, and need all their digits.
pub(super) fn is_outer_product(graph: &Graph, node: &Node) -> bool {
    *node.op() == Op::MatMul && graph.shape(node.inputs()[0]).last() == Some(&1)
}

/// A product's sizes, as we see them.
struct Sizes {
    batches: usize,
    rows: usize,
    depth: usize,
    columns: usize,
}

impl Sizes {
    fn suit_the_library(&self) -> bool {
        // There is room to pad the depth.
        self.batches <= MOST_BATCHES
            && self.rows.max(self.depth).max(self.columns * self.batches) < 1 << 30
    }
}

impl<'g> Lowering<'g> {
    /// The type in which the library multiplies `node`'s operands, if it can.
    fn product_type(&self, node: &Node) -> Option<DType> {
        match self.graph.info(node.result()).dtype() {
            DType::F32 if self.precision == ComputePrecision::Float16 => Some(DType::F16),
            DType::BF16 if !self.tensor_cores => None,
            dtype => dtype.is_float().then_some(dtype),
        }
    }

    /// `value` as it lies if that suits the library, or else a copy.
    fn matrix(&mut self, value: Value, axes: Axes<'_>, dtype: DType) -> Result<Operand> {
        let formula = self.formula(value)?;
        let stored = formula.stored().filter(|&(_, stored)| stored == dtype);
        if let Some(operand) = stored.and_then(|(view, _)| as_matrix(view, axes, dtype)) {
            return Ok(operand);
        }
        let copy = self.store(value, &axes.concat(), dtype)?;
        Ok(as_matrix(&copy, axes, dtype).expect("it was stored so"))
    }

    pub(super) fn matmul(&mut self, node: &'g Node) -> Result<()> {
        let (graph, [left, right]) = (self.graph, [0, 1].map(|n| node.inputs()[n]));
        let (shape, order) = (graph.shape(node.result()), row_major(graph.info(left).rank()));
        let (last, batch_rank) = (order.len() - 1, graph.info(right).rank() - 2);
        let (batch, rows) = order[..last].split_at(batch_rank);
        let count = |axes: &[usize]| axes.iter().map(|&axis| shape[axis]).product();
        let (depth, columns) = (graph.shape(left)[last], shape[last]);
        let sizes = Sizes { batches: count(batch), rows: count(rows), depth, columns };
        let right_axes = [batch, &[batch_rank], &[batch_rank + 1]];
        if depth == 0 {
            return self.fill(node, Scalar::Int(0));
        }
        let Some(dtype) = self
            .product_type(node)
            .filter(|_| sizes.suit_the_library() && !is_outer_product(graph, node))
        else {
            return self.direct_matmul(node, &sizes, [batch, rows, &[last]], right_axes);
        };
        let right = if self.is_constant_weight(right) {
            // Tensor cores want both operands with the depth innermost. Otherwise it stays put.
            let transposed = self.precision != ComputePrecision::Float32
                || dtype.size() == 2
                || matches!(graph.producer(right).op(), Op::Transpose(_));
            let mut order = right_axes.concat();
            order.swap(batch_rank, batch_rank + usize::from(transposed));
            let leading = if transposed { depth } else { columns };
            let buffer = self.arranged_weight(right, &order, 1, 1, dtype)?;
            (buffer, dense_matrix(leading, depth * columns, transposed))
        } else {
            self.matrix(right, right_axes, dtype)?
        };
        let left = self.matrix(left, [batch, rows, &[last]], dtype)?;
        let result = dense_matrix(columns, sizes.rows * columns, false);
        self.product(node, dtype, &sizes, [left, right], result, &order)
    }

    /// For what the library lacks, which is mainly integers: one thread for each result.
    fn direct_matmul(
        &mut self,
        node: &Node,
        sizes: &Sizes,
        left: Axes<'_>,
        right: Axes<'_>,
    ) -> Result<()> {
        let (a, b) = (self.cheap(node.inputs()[0])?, self.cheap(node.inputs()[1])?);
        let (dtype, lanes) = (widened(a.dtype()), b.lanes(sizes.columns));
        let sink = self.sink(node, &left.concat(), dtype)?;
        let mut source = Source::new("multiply");
        source.reader("a", &a, &Indexing::by(&left));
        source.reader("b", &b, &Indexing::by(&right).last_lanes(lanes));
        source.writer(&sink, &Indexing::by(&left).last_lanes(lanes));
        let threads =
            source.coordinates(&[sizes.batches, sizes.rows, sizes.columns], &[0, 1, 2], lanes);
        code!(source, "Pack<{}, {lanes}> total = {{}};", computed(dtype));
        code!(source, "for (I k = 0; k < {}; ++k) {{", sizes.depth);
        code!(source, "  const auto x = a(c0, c1, k).at[0];\n    const auto y = b(c0, k, c2);");
        code!(
            source,
            "  UNROLLED(v, {lanes}) total.at[v] = MulAdd(x, y.at[v], total.at[v]);\n  }}"
        );
        code!(source, "put(c0, c1, c2, total);");
        self.launch(node, source, &sink, threads, BLOCK)
    }

    /// A convolution is a product of its patches with its filters. The channels come last in the
    /// result, so that a pointwise convolution which follows needs no patches.
    pub(super) fn conv(&mut self, node: &'g Node, windows: &[Window], groups: usize) -> Result<()> {
        let (graph, [x, filters]) = (self.graph, [0, 1].map(|n| node.inputs()[n]));
        let (result, shape) = (graph.info(node.result()), graph.shape(filters));
        let order = channels_last(shape.len());
        let (depth, columns) = (shape[1..].iter().product(), shape[0] / groups);
        let mut sizes =
            Sizes { batches: groups, rows: result.elements() / shape[0], depth, columns };
        if depth == 0 {
            return self.fill(node, Scalar::Int(0));
        }
        let wide = groups == 1 || shape[1] * columns >= NARROW_GROUP;
        let Some(dtype) = self.product_type(node).filter(|_| wide && sizes.suit_the_library())
        else {
            return self.direct_conv(node, windows, groups);
        };
        let pointwise = groups == 1 && windows.iter().all(|window| *window == Window::of_size(1));
        let buffer = if self.is_constant_weight(filters) {
            if !pointwise && depth > ROW_ALIGNMENT {
                sizes.depth = depth.next_multiple_of(ROW_ALIGNMENT / dtype.size());
            }
            self.arranged_weight(filters, &order, depth, sizes.depth, dtype)?
        } else {
            self.store(filters, &order, dtype)?.buffer
        };
        let right = (buffer, dense_matrix(sizes.depth, columns * sizes.depth, true));
        let left = if pointwise {
            self.matrix(x, [&[], &order[..order.len() - 1], &[1]], dtype)?
        } else {
            let patches = self.patches(node, windows, groups, sizes.depth, dtype)?;
            (patches.buffer, dense_matrix(sizes.depth, sizes.rows * sizes.depth, false))
        };
        let result = dense_matrix(shape[0], columns, false);
        self.product(node, dtype, &sizes, [left, right], result, &order)
    }

    /// Adds the call, whose result has its axes in `order`, with the columns last. It takes in a
    /// bias and a residual that follow, across any reshapes. The library's ReLU is not used: it is
    /// reported to turn a NaN into 0.
    fn product(
        &mut self,
        node: &'g Node,
        dtype: DType,
        sizes: &Sizes,
        operands: [Operand; 2],
        d: Matrix,
        order: &[usize],
    ) -> Result<()> {
        let [(left, b), (right, a)] = operands;
        let (mut value, shape) = (node.result(), self.graph.shape(node.result()));
        let mut view = self.buffer(shape, order, dtype)?;
        let mut column = counting(shape, order[order.len() - 1]);
        let (mut bias, mut residual) = (None, None);
        // The library adds no bias in float64, and has few kernels that do for batches or vectors.
        let takes_bias =
            dtype != DType::F64 && sizes.batches == 1 && sizes.columns.min(sizes.depth) > 1;
        // What is computed in the run may be a mask, which must keep its range.
        let narrowed = dtype != self.graph.info(value).dtype();
        while let Some(next) = self.sole_readers[value.index()] {
            let other = next.inputs().iter().copied().find(|&operand| operand != value);
            match (next.op(), other.filter(|&other| self.is_known(other))) {
                (op @ Op::Reshape(_), _) => match view.apply(op).zip(column.apply(op)) {
                    Some(reshaped) => (view, column) = reshaped,
                    None => break,
                },
                (Op::Binary(BinaryOp::Add), Some(other)) => {
                    let row = self
                        .row_of(other, &column, sizes.columns)
                        .filter(|&row| !narrowed || self.is_constant_weight(row));
                    if let Some(row) = row.filter(|_| takes_bias && bias.is_none()) {
                        bias = Some(self.bias(row, dtype)?);
                    } else if let Some((addend, stored)) = self.formula(other)?.stored()
                        && residual.is_none()
                        && stored == dtype
                        && addend.start == 0
                        && same_strides(&addend.dims, &view.dims)
                    {
                        residual = Some(addend.buffer);
                    } else {
                        break;
                    }
                }
                _ => break,
            }
            value = next.result();
            self.taken_in[value.index()] = true;
        }
        let product = Product {
            dtype,
            tf32: dtype == DType::F32
                && self.tensor_cores
                && self.precision == ComputePrecision::TF32,
            m: sizes.columns,
            n: sizes.rows,
            k: sizes.depth,
            batches: sizes.batches,
            a,
            b,
            c: residual.map(|_| d),
            d,
            bias: bias.is_some(),
        };
        // Splitting the depth, which fills the GPU when the result is small, keeps partial results.
        let partials = self.graph.info(value).elements().saturating_mul(64);
        let reads = [right, left].into_iter().chain(residual).chain(bias).collect();
        self.push(node, &Work::Product(product), reads, view.buffer)?.scratch_bytes =
            if partials <= 2 * LARGEST_WORKSPACE {
                partials.clamp(1 << 20, LARGEST_WORKSPACE)
            } else {
                4 << 20
            };
        self.define(value, view, dtype);
        Ok(())
    }

    /// The `len` elements that `value` repeats, if it is one of them for each `column`.
    fn row_of(&self, mut value: Value, column: &View<()>, len: usize) -> Option<Value> {
        let mut views = Vec::new();
        while let node = self.graph.producer(value)
            && matches!(node.op(), Op::Broadcast(_) | Op::Reshape(_))
            && !self.is_constant_weight(value)
        {
            views.push(node.op());
            value = node.inputs()[0];
        }
        let info = self.graph.info(value);
        let row = View::dense((), info.shape(), &row_major(info.rank()));
        let repeated = views.into_iter().rev().try_fold(row, |view, op| view.apply(op))?;
        let fits = info.elements() == len && same_strides(&repeated.dims, &column.dims);
        (fits && self.is_known(value)).then_some(value)
    }

    fn bias(&mut self, row: Value, dtype: DType) -> Result<BufferId> {
        let order = row_major(self.graph.info(row).rank());
        if self.is_constant_weight(row) {
            return self.arranged_weight(row, &order, 1, 1, dtype);
        }
        match self.formula(row)?.stored() {
            Some((view, stored))
                if stored == dtype && view.start == 0 && view.is_adjacent(&order) =>
            {
                Ok(view.buffer)
            }
            _ => Ok(self.store(row, &order, dtype)?.buffer),
        }
    }
}
