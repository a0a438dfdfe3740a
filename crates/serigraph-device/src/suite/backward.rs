//! Cases for the forms that the gradients of convolutional layers take.

use serigraph_core::{DType, Scalar, Tensor, TensorInfo};
use serigraph_graph::{BinaryOp, GraphError, Op, Padding, ReduceOp, SliceAxis, UnaryOp, Window};

use super::case::{Built, CaseBuilder};
use super::fixed::Cases;

/// Images whose channels are innermost in memory, if `transposed`.
fn images(d: &mut CaseBuilder, shape: [usize; 4], transposed: bool) -> Built {
    if !transposed {
        return d.input(&shape);
    }
    let pixels = d.input(&[shape[0], shape[2], shape[3], shape[1]])?;
    d.b.push(Op::Transpose(vec![0, 3, 1, 2]), &[pixels])
}

fn padded(size: usize, before: usize, after: usize) -> Window {
    Window { padding: Padding { before, between: 0, after }, ..Window::of_size(size) }
}

pub(super) fn backward(cases: &mut Cases) -> Result<(), GraphError> {
    for (transposed, [channels, filters, side, size, stride]) in [
        (true, [20, 18, 8, 3, 1]),
        (false, [3, 17, 10, 5, 2]),
        (true, [35, 5, 7, 1, 2]),
        (false, [1, 1, 6, 3, 1]),
    ] {
        let outputs = (side - 1) / stride + 1;
        cases.add(format!("the gradient of {size}×{size} filters of stride {stride}"), |d| {
            let x = images(d, [2, channels, side, side], transposed)?;
            let slopes = images(d, [2, filters, outputs, outputs], transposed)?;
            let window = Window { stride, ..padded(size, size / 2, size / 2) };
            d.b.push(Op::FilterGradient { windows: vec![window; 2], groups: 1 }, &[x, slopes])
        })?;
        cases.add(
            format!("the gradient through {size}×{size} filters of stride {stride}"),
            |d| {
                let slopes = images(d, [2, filters, outputs, outputs], transposed)?;
                let w = d.weight(&[filters, channels, size, size])?;
                let w = d.b.with_scalar(BinaryOp::Mul, w, 0.0625)?;
                let w = d.b.push(Op::Transpose(vec![1, 0, 2, 3]), &[w])?;
                let backwards = SliceAxis { start: size - 1, step: -1, len: size };
                let w =
                    d.b.slice_axis(w, 2, backwards)
                        .and_then(|w| d.b.slice_axis(w, 3, backwards))?;
                let after = size / 2 + (side - 1) % stride;
                let padding = Padding { before: size / 2, between: stride - 1, after };
                let windows = vec![Window { padding, ..Window::of_size(size) }; 2];
                let sums = d.b.push(Op::Conv { windows, groups: 1 }, &[slopes, w])?;
                let [other, y] = [(); 2].map(|()| images(d, [2, channels, side, side], true));
                let sums = d.b.binary(BinaryOp::Add, sums, other?)?;
                let zero = d.b.scalar(DType::F32, Scalar::Float(0.0))?;
                let passes = d.b.binary(BinaryOp::Less, zero, y?)?;
                d.b.elementwise(Op::Select, &[passes, sums, zero])
            },
        )?;
    }
    for (transposed, [groups, channels, filters]) in
        [(true, [21, 1, 1]), (false, [5, 1, 1]), (true, [3, 2, 5]), (false, [2, 1, 2])]
    {
        cases.add(format!("the gradient of filters in {groups} groups"), |d| {
            let x = images(d, [2, groups * channels, 6, 5], transposed)?;
            let slopes = images(d, [2, groups * filters, 6, 5], transposed)?;
            d.b.push(Op::FilterGradient { windows: vec![padded(3, 1, 1); 2], groups }, &[x, slopes])
        })?;
    }
    let (whole, halving) = (Window::of_size(1), Window { stride: 2, ..padded(3, 1, 1) });
    for (transposed, windows) in [
        (true, [whole, whole, halving, halving]),
        (false, [whole, whole, padded(2, 3, 0), Window { dilation: 2, ..padded(9, 9, 9) }]),
        (true, [whole, halving, whole, whole]),
    ] {
        cases.add(format!("the gradient of max pooling by {windows:?}"), |d| {
            // Whole numbers make ties.
            let x = images(d, [2, 19, 5, 6], transposed)?;
            let x = d.b.unary(UnaryOp::Floor, x)?;
            let y =
                d.b.push(Op::WindowReduce { op: ReduceOp::Max, windows: windows.into() }, &[x])?;
            let shape = d.b.graph().shape(y).to_vec();
            let slopes = d.input(&shape)?;
            d.b.push(Op::MaxPoolGradient { windows: windows.into() }, &[x, slopes])
        })?;
    }
    cases.add("the gradient of max pooling over what is not finite".into(), |d| {
        let values = [1.0, f64::NAN, f64::NAN, f64::NEG_INFINITY, f64::NEG_INFINITY, f64::INFINITY];
        let info = TensorInfo::new(DType::F32, [1, 2, 7])?;
        let x = d.given(Tensor::from_fn(info, |at| Scalar::Float(values[at % values.len()]))?)?;
        let slopes = d.input(&[1, 1, 1]).and_then(|one| d.b.broadcast(one, &[1, 2, 6]))?;
        let windows = vec![whole, whole, Window::of_size(2)];
        d.b.push(Op::MaxPoolGradient { windows }, &[x, slopes])
    })?;
    for op in [ReduceOp::Sum, ReduceOp::Max] {
        cases.add(format!("{op:?} of each channel of many pixels"), |d| {
            let x = images(d, [3, 9, 41, 37], true)?;
            d.b.reduce(op, x, &[0, 2, 3])
        })?;
    }
    Ok(())
}
