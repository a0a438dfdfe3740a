//! Holds both ways of summing against plain loops, whichever the cost rule would choose.

use bytemuck::{cast_slice, cast_slice_mut};
use fastrand::Rng;
use serigraph_core::Capabilities;
use serigraph_device::lowering::{Dim, Walk};
use serigraph_graph::Window;

use super::*;
use crate::kernels::conv::tests::{Layer, SAME, any_layer, padding};
use crate::kernels::conv::transforms::SIDE;

fn kernel(layer: &Layer) -> FilterGradient {
    let channels = Dim { len: layer.shape[3], stride: 1 };
    let sliding = Sliding { slot: 0, start: 0, axes: layer.axes().into(), channels };
    let rows = Walk::new(&[Dim { len: sliding.positions(), stride: layer.filters as isize }]);
    let slopes = Matrix { slot: 1, start: 0, rows, columns: Dim { len: layer.filters, stride: 1 } };
    FilterGradient { sliding, groups: layer.groups, slopes, exact: false }
}

fn plainly(layer: &Layer, input: &[f32], slopes: &[f32]) -> Vec<f64> {
    let ([_, down, across], [_, height, width, channels]) = (layer.axes(), layer.shape);
    let (own, taps) = (channels / layer.groups, down.window.size * across.window.size);
    let mut sums = vec![0.0; layer.filters * own * taps];
    for (position, slopes) in slopes.chunks(layer.filters).enumerate() {
        let (line, x) = (position / across.outputs, position % across.outputs);
        let (image, y) = (line / down.outputs, line % down.outputs);
        for tap in 0..taps {
            let y = down.window.source(y, tap / across.window.size, height);
            let x = across.window.source(x, tap % across.window.size, width);
            let (Some(y), Some(x)) = (y, x) else { continue };
            for (filter, &slope) in slopes.iter().enumerate() {
                let first = filter / (layer.filters / layer.groups) * own;
                let values = &input[((image * height + y) * width + x) * channels + first..][..own];
                for (channel, &value) in values.iter().enumerate() {
                    sums[(filter * own + channel) * taps + tap] +=
                        f64::from(value) * f64::from(slope);
                }
            }
        }
    }
    sums
}

/// `oddities` take the place of some of the input.
fn check(layer: &Layer, rng: &mut Rng, oddities: &[f32]) {
    let gradient = kernel(layer);
    let positions = gradient.sliding.positions();
    let [mut input, slopes] = [layer.shape.iter().product(), positions * layer.filters]
        .map(|len| Vec::from_iter((0..len).map(|_| rng.f32() * 2.0 - 1.0)));
    for &oddity in oddities {
        let at = rng.usize(..input.len());
        input[at] = oddity;
    }
    let (expected, mut team) = (plainly(layer, &input, &slopes), crate::PoolTeam::default());
    let (reads, squares) = ([cast_slice(&input), cast_slice(&slopes)], Squares::new(&gradient));
    let tolerance = 5e-6 * (positions.max(SIDE * SIDE) as f64).sqrt();
    let sets = [Capabilities::all(), Capabilities::AVX2, Capabilities::empty()];
    for simd in sets.map(Simd::widest).into_iter().filter(|_| positions > 0) {
        for squares in std::iter::once(None).chain(squares.as_ref().map(Some)) {
            let [alone, shared] = [1, 5].map(|threads| {
                let mut scratch =
                    vec![u64::MAX; gradient.scratch_floats_with(squares) / 2 * threads];
                let (scratch, mut result) =
                    (cast_slice_mut(&mut scratch), vec![7f32; expected.len()]);
                let mut scheduler = Scheduler::new(&mut team, simd, threads, scratch, false);
                gradient.run_with(squares, &mut scheduler, &reads, cast_slice_mut(&mut result));
                result
            });
            for (at, &wanted) in expected.iter().enumerate() {
                let got = f64::from(alone[at]);
                let agrees = (got - wanted).abs() <= tolerance
                    || got == wanted
                    || got.is_nan() && wanted.is_nan();
                let way = if squares.is_some() { "Winograd" } else { "direct" };
                assert!(agrees, "{way}, {simd:?}: {got} for {wanted} at {at} of {layer:?}");
                assert_eq!(alone[at].to_bits(), shared[at].to_bits(), "{way}, {layer:?}");
            }
        }
    }
}

#[test]
fn any_windows_and_groups() {
    let rng = &mut Rng::with_seed(1);
    for round in 0..90 {
        check(&any_layer(rng, round), rng, &[]);
    }
}

#[test]
fn three_by_three_with_any_padding() {
    let rng = &mut Rng::with_seed(2);
    for _ in 0..20 {
        let windows = [(); 2].map(|()| Window { padding: padding(rng), ..SAME });
        let shape = [rng.usize(1..3), rng.usize(1..10), rng.usize(1..10), rng.usize(1..36)];
        check(&Layer { shape, windows, groups: 1, filters: rng.usize(1..70) }, rng, &[]);
    }
}

#[test]
fn several_chunks_blocks_and_bands() {
    let rng = &mut Rng::with_seed(3);
    for (shape, filters) in [([1, 5, 9, 150], 70), ([3, 21, 23, 8], 17), ([2, 9, 9, 64], 64)] {
        check(&Layer { shape, windows: [SAME; 2], groups: 1, filters }, rng, &[]);
    }
}

#[test]
fn what_is_not_finite_reaches_only_the_taps_that_meet_it() {
    let rng = &mut Rng::with_seed(4);
    for groups in [1, 1, 4, 40] {
        let layer = Layer { shape: [9, 3, 4, 40], windows: [SAME; 2], groups, filters: 40 };
        check(&layer, rng, &[f32::NAN, f32::INFINITY, f32::NEG_INFINITY]);
    }
}

#[test]
fn a_tap_that_meets_only_zeros_stays_zero() {
    let rng = &mut Rng::with_seed(5);
    let layer = Layer { shape: [2, 7, 7, 20], windows: [SAME; 2], groups: 1, filters: 20 };
    let mut sparse = || if rng.f32() < 0.05 { rng.f32() + 0.5 } else { 0.0 };
    let [input, slopes] = [(); 2].map(|()| Vec::from_iter((0..2 * 49 * 20).map(|_| sparse())));
    let (gradient, expected) = (kernel(&layer), plainly(&layer, &input, &slopes));
    let (reads, squares) = ([cast_slice(&input), cast_slice(&slopes)], Squares::new(&gradient));
    assert!(squares.is_some() && expected.contains(&0.0));
    for set in [Capabilities::all(), Capabilities::AVX2, Capabilities::empty()] {
        let mut scratch = vec![0u64; gradient.scratch_floats_with(squares.as_ref()) / 2];
        let (mut team, mut result) = (crate::PoolTeam::default(), vec![7f32; expected.len()]);
        let scheduler = &mut Scheduler::new(
            &mut team,
            Simd::widest(set),
            1,
            cast_slice_mut(&mut scratch),
            false,
        );
        gradient.run_with(squares.as_ref(), scheduler, &reads, cast_slice_mut(&mut result));
        assert!(result.iter().zip(&expected).all(|(&got, &sum)| (got == 0.0) == (sum == 0.0)));
    }
}
