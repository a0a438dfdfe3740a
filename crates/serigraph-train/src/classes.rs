//! Finds the classes in a model's output.

use serigraph_graph::{Builder, Graph, GraphError, Op, UnaryOp, Value};

/// Whether the shapes differ only in axes of size 1, or in leading axes that `wanted` has merged.
pub(crate) fn lines_up(given: &[usize], wanted: &[usize]) -> bool {
    let [given, wanted] =
        [given, wanted].map(|shape| Vec::from_iter(shape.iter().copied().filter(|&len| len != 1)));
    let merges = |axes: usize| {
        wanted.split_first() == Some((&given[..axes].iter().product(), &given[axes..]))
    };
    given == wanted || (2..=given.len()).any(merges)
}

/// The axis of an `output` that has a score for each class: the last that is longer than 1, or in
/// images the second. If the shape of the `labels` fits only the other of those, it is that one.
pub fn class_axis(output: &[usize], labels: Option<&[usize]>) -> Option<usize> {
    // The first axis has the rows, unless it is the only one.
    let first = usize::from(output.len() > 1);
    let last = (first..output.len()).rfind(|&axis| output[axis] > 1)?;
    let axes = if output.len() > 3 && output[1] > 1 { [1, last] } else { [last, first] };
    let fits = |&axis: &usize| {
        let rest = [&output[..axis], &output[axis + 1..]].concat();
        output[axis] > 1 && labels.is_some_and(|labels| lines_up(labels, &rest))
    };
    Some(axes.into_iter().find(fits).unwrap_or(axes[0]))
}

/// The scores that `output` is the softmax of along `axis`, in any shape, or else itself.
pub(crate) fn before_softmax(graph: &Graph, output: Value, axis: usize) -> Value {
    let lines = |value: Value, axis: usize| {
        let shape = graph.shape(value);
        (shape[axis], shape[axis + 1..].iter().product::<usize>())
    };
    let mut value = output;
    loop {
        match (graph.producer(value).op(), graph.producer(value).inputs()) {
            (Op::Reshape(_) | Op::Cast(_), &[x]) if graph.info(x).dtype().is_float() => value = x,
            (&Op::Softmax { axis: own, .. }, &[x]) if lines(x, own) == lines(output, axis) => {
                return x;
            }
            _ => return output,
        }
    }
}

/// A sigmoid whose results are an output.
pub(crate) struct Sigmoid<'g> {
    scores: Value,
    /// What rearranges or picks from its results, the last first.
    moves: Vec<&'g Op>,
}

impl<'g> Sigmoid<'g> {
    pub(crate) fn behind(graph: &'g Graph, output: Value) -> Option<Self> {
        let (mut value, mut moves) = (output, Vec::new());
        loop {
            let node = graph.producer(value);
            let &[operand] = node.inputs() else { return None };
            match node.op() {
                Op::Unary(UnaryOp::Sigmoid) => return Some(Self { scores: operand, moves }),
                Op::Cast(_) if graph.info(operand).dtype().is_float() => {}
                op @ (Op::Reshape(_) | Op::Transpose(_) | Op::Slice(_)) => moves.push(op),
                _ => return None,
            }
            value = operand;
        }
    }

    /// Its operand, arranged as the output is.
    pub(crate) fn scores(&self, builder: &mut Builder) -> Result<Value, GraphError> {
        self.moves.iter().rev().try_fold(self.scores, |x, &op| builder.push(op.clone(), &[x]))
    }
}

/// Whether `output` holds the results of a sigmoid.
pub fn ends_in_sigmoid(graph: &Graph, output: Value) -> bool {
    Sigmoid::behind(graph, output).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_labels_settle_what_the_output_leaves_open() {
        for (output, labels, axis) in [
            (&[8, 5][..], None, Some(1)),
            (&[8, 1], Some(&[8][..]), None),
            (&[8, 5, 1, 1], Some(&[8]), Some(1)),
            (&[8, 1, 1, 5], None, Some(3)),
            (&[8, 5, 5], Some(&[8, 5]), Some(2)),
            (&[8, 5, 7], Some(&[8, 7]), Some(1)),
            (&[8, 3, 3, 3], Some(&[8, 3, 3]), Some(1)),
            (&[8, 4, 6, 3], Some(&[8, 4, 6]), Some(3)),
            (&[8, 4, 6, 3], None, Some(1)),
            (&[5], Some(&[1]), Some(0)),
        ] {
            assert_eq!(class_axis(output, labels), axis, "{output:?}");
        }
    }
}
