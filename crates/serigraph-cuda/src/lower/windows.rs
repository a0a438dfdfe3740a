//! The kernels that slide a window: pooling, the gathering of a convolution's patches, and
//! convolutions that are too narrow for a matrix product.

use serigraph_core::DType;
use serigraph_device::lowering::{View, row_major};
use serigraph_graph::reference::identity;
use serigraph_graph::{Node, Padding, ReduceOp, Window};

use super::formula::{Formula, Term};
use super::lines::accumulator;
use super::source::{BLOCK, Indexing, Source, code, computed, literal, numbered, widened};
use super::{Lowering, Result};

/// A window of up to this many elements is summed in the elements' own type.
const SHORT_WINDOW: usize = 64;

/// Declares `p0`, `p1`, … as positions within axes, from positions in those axes once padded.
/// Gives the condition that none is in the padding.
pub(super) fn inside<'a>(
    source: &mut Source,
    axes: impl IntoIterator<Item = (&'a String, (Padding, &'a usize))>,
) -> String {
    let mut conditions = vec!["true".to_owned()];
    for (axis, (position, (padding, &len))) in axes.into_iter().enumerate() {
        code!(source, "I p{axis} = {position};");
        let Padding { before, between, after } = padding;
        // With one element there is no gap, however wide it is said to be.
        let gap = if len > 1 { between + 1 } else { 1 };
        source.reaches(len.saturating_mul(gap).saturating_add(before).saturating_add(after));
        if padding != Padding::default() {
            conditions.push(format!("inside<I>(p{axis}, {before}, {gap}, {len})"));
        }
    }
    format!("({})", conditions.join(" && "))
}

/// Declares where element `t…` of the window at `c…` lies in `x`. An axis without a window is at
/// the position that `fixed` gives.
fn slide(source: &mut Source, x: &Formula, fixed: &[String], windows: &[Window]) -> String {
    let mut positions = fixed.to_vec();
    let mut paddings = vec![Padding::default(); fixed.len()];
    for (axis, window) in (fixed.len()..).zip(windows) {
        let Window { stride, dilation, padding, .. } = *window;
        positions.push(format!("c{axis} * (I){stride}ull + t{axis} * (I){dilation}ull"));
        paddings.push(padding);
    }
    inside(source, positions.iter().zip(paddings.into_iter().zip(&x.shape)))
}

/// Opens a loop over the elements `t…` of a window of `sizes`.
fn for_each_tap(source: &mut Source, sizes: &[usize], order: &[usize]) {
    let taps = sizes.iter().fold(1usize, |taps, &size| taps.saturating_mul(size));
    source.reaches(taps);
    let unrolled = if taps <= 27 { "_Pragma(\"unroll\") " } else { "" };
    code!(source, "{unrolled}for (I tap = 0; tap < {taps}ull; ++tap) {{");
    source.digits("t", "tap", sizes, order);
}

/// The axes of a convolution's operand or result, with the channels moved last.
pub(super) fn channels_last(rank: usize) -> Vec<usize> {
    let mut order = row_major(rank);
    order[1..].rotate_left(1);
    order
}

impl Lowering<'_> {
    pub(super) fn pool(&mut self, node: &Node, op: ReduceOp, windows: &[Window]) -> Result<()> {
        let (x, shape) = (self.cheap(node.inputs()[0])?, self.graph.shape(node.result()));
        let (rank, order) = (shape.len(), x.order());
        let sizes: Vec<_> = windows.iter().map(|window| window.size).collect();
        let short =
            sizes.iter().try_fold(SHORT_WINDOW, |room, size| room.checked_div(*size)) > Some(0);
        let dtype = if short { widened(x.dtype()) } else { accumulator(op, x.dtype()) };
        let (axis, lanes) = match order.last() {
            Some(&axis) if windows[axis] == Window::of_size(1) => (axis, x.lanes(shape[axis])),
            _ => (0, 1),
        };
        let (sink, indexing) =
            (self.sink(node, &order, dtype)?, Indexing::by_axis(rank).lanes(axis, lanes));

        let mut source = Source::new("pool");
        source.reader("x", &x, &indexing);
        source.writer(&sink, &indexing);
        let (threads, sum) = (source.coordinates(shape, &order, lanes), computed(dtype));
        code!(source, "Pack<{sum}, {lanes}> total;");
        code!(
            source,
            "UNROLLED(v, {lanes}) total.at[v] = {};",
            literal(identity(op, x.dtype()), dtype)
        );
        for_each_tap(&mut source, &sizes, &row_major(rank));
        let valid = slide(&mut source, &x, &[], windows);
        code!(
            source,
            "if (!{valid}) continue;\n  const auto next = x({});",
            numbered("p", rank).join(", ")
        );
        code!(
            source,
            "UNROLLED(v, {lanes}) total.at[v] = {:?}(total.at[v], ({sum})next.at[v]);\n  }}",
            op.binary()
        );
        code!(source, "put({});", [numbered("c", rank), vec!["total".into()]].concat().join(", "));
        self.launch(node, source, &sink, threads, BLOCK)
    }

    /// One thread for each result, or in a depthwise convolution for a few channels of it.
    pub(super) fn direct_conv(
        &mut self,
        node: &Node,
        windows: &[Window],
        groups: usize,
    ) -> Result<()> {
        let (x, shape) = (self.cheap(node.inputs()[0])?, self.graph.shape(node.result()));
        let (rank, order, dtype) = (shape.len(), channels_last(shape.len()), widened(x.dtype()));
        let filters = node.inputs()[1];
        let w = if self.is_constant_weight(filters) {
            // Neighbouring threads have neighbouring filters.
            let (shape, mut order) = (self.graph.shape(filters), row_major(rank));
            order.rotate_left(1);
            let buffer = self.arranged_weight(filters, &order, 1, 1, x.dtype())?;
            Formula::load(View::dense(buffer, shape, &order), x.dtype(), x.dtype())
        } else {
            self.cheap(filters)?
        };
        let lanes = if groups == shape[1] && groups == x.shape[1] { x.lanes(groups) } else { 1 };
        let (sink, indexing) = (self.sink(node, &order, dtype)?, Indexing::by_axis(rank));

        let mut source = Source::new("convolve");
        source.reader("x", &x, &indexing.clone().lanes(1, lanes));
        source.reader("w", &w, &indexing.clone().lanes(0, lanes));
        source.writer(&sink, &indexing.lanes(1, lanes));
        let threads = source.coordinates(shape, &order, lanes);
        code!(source, "typedef Pack<{}, {lanes}> Values;\n  Values total = {{}};", computed(dtype));
        for_each_tap(&mut source, &[&[1], &w.shape[1..]].concat(), &order);
        let channel = format!("c1 / {} * {} + t1", shape[1] / groups, w.shape[1]);
        let valid = slide(&mut source, &x, &["c0".into(), channel], windows);
        code!(
            source,
            "const Values a = {valid} ? x({}) : Values{{}};",
            numbered("p", rank).join(", ")
        );
        code!(source, "const Values b = w(c1, {});", numbered("t", rank)[1..].join(", "));
        code!(
            source,
            "UNROLLED(v, {lanes}) total.at[v] = MulAdd(a.at[v], b.at[v], total.at[v]);\n  }}"
        );
        code!(source, "put({}, total);", numbered("c", rank).join(", "));
        self.launch(node, source, &sink, threads, BLOCK)
    }

    /// What each of a convolution's windows covers, as groups × positions × `pitch`. A row has the
    /// channels innermost, and then zeros.
    pub(super) fn patches(
        &mut self,
        node: &Node,
        windows: &[Window],
        groups: usize,
        pitch: usize,
        stored: DType,
    ) -> Result<View> {
        let (x, shape) = (self.cheap(node.inputs()[0])?, self.graph.shape(node.result()));
        let (rank, order) = (shape.len(), channels_last(shape.len()));
        let taps = [&[1], &self.graph.shape(node.inputs()[1])[1..]].concat();
        let (channels, positions) = (taps[1], shape.iter().product::<usize>() / shape[1]);
        let lanes: usize = 1 << pitch.trailing_zeros().min((16 / stored.size()).ilog2());
        let together = 1 << channels.trailing_zeros().min(lanes.trailing_zeros());
        let own = Formula::of(Term::Own, x.dtype(), &[groups, positions, pitch]);
        let sink = self.scratch_sink(own, &[0, 1, 2], stored)?;

        let mut source = Source::new("patches");
        source.reader("x", &x, &Indexing::by_axis(rank).lanes(1, together));
        source.writer(&sink, &Indexing::by(&[&[0, 1, 2]]).last_lanes(lanes));
        // The digit that would be the channel is the column, and the group is one more.
        let mut digits = [shape, &[groups]].concat();
        digits[1] = pitch;
        let threads = source.coordinates(&digits, &[&[rank], &order[..]].concat(), lanes);
        code!(source, "Pack<{}, {lanes}> row = {{}};", computed(x.dtype()));
        code!(
            source,
            "UNROLLED(part, {}) {{\n  const I tap = c1 + part * {together};",
            lanes / together
        );
        source.digits("t", "tap", &taps, &order);
        let valid =
            slide(&mut source, &x, &["c0".into(), format!("c{rank} * {channels} + t1")], windows);
        code!(source, "if (tap >= {} || !{valid}) continue;", taps.iter().product::<usize>());
        code!(source, "const auto next = x({});", numbered("p", rank).join(", "));
        code!(source, "UNROLLED(v, {together}) row.at[part * {together} + v] = next.at[v];\n  }}");
        code!(source, "put(thread_number<I>() * {lanes}, row);");
        self.launch(node, source, &sink, threads, BLOCK)?;
        Ok(sink.view)
    }
}
