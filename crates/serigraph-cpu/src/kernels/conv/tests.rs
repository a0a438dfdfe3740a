//! Holds each way of convolving against plain loops, whichever the cost rule would choose.

use bytemuck::{cast_slice, cast_slice_mut};
use fastrand::Rng;
use serigraph_core::{Capabilities, DType};
use serigraph_device::lowering::{Dim, Walk, dense_dims};
use serigraph_graph::{Padding, Window};

use super::*;
use crate::kernels::{Action, Instruction, Panels, SlidingAxis};
use crate::matrix::Matrix;

pub(super) const SAME: Window = Window {
    size: 3,
    stride: 1,
    dilation: 1,
    padding: Padding { before: 1, between: 0, after: 1 },
};

/// What follows the sums. The result starts as the residual.
#[derive(Clone, Copy, Debug)]
enum Ending {
    Nothing,
    /// `min(max(sum · scale + scale + residual, -1), 2)`, with a scale for each filter.
    Usual,
    /// `sum - residual`, which tiles leave to the chain.
    Other,
}

impl Ending {
    fn chain(self, rows: usize, columns: usize) -> Chain {
        let mut loads = Vec::new();
        let mut load = |action, slot, stride| {
            let (rows, columns) = (Dim { len: rows, stride }, Dim { len: columns, stride: 1 });
            let matrix = Matrix { slot, start: 0, rows: Walk::new(&[rows]), columns };
            Instruction::with_load(action, (matrix, DType::F32), &mut loads)
        };
        let steps = match self {
            Self::Nothing => Vec::new(),
            Self::Usual => vec![
                load(Action::Mul, 2, 0),
                load(Action::Add, 2, 0),
                load(Action::Add, 3, columns as isize),
                Instruction::with_number(Action::Max, -1.0),
                Instruction::with_number(Action::Min, 2.0),
            ],
            Self::Other => vec![load(Action::Sub, 3, columns as isize)],
        };
        Chain::new([vec![Instruction::with_fed(Action::Set)], steps].concat(), loads, DType::F32)
    }

    fn plainly(self, sum: f64, scale: f64, residual: f64) -> f64 {
        match self {
            Self::Nothing => sum,
            Self::Usual => (sum * scale + scale + residual).clamp(-1.0, 2.0),
            Self::Other => sum - residual,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Layer {
    /// The images, height, width and channels.
    pub(super) shape: [usize; 4],
    pub(super) windows: [Window; 2],
    pub(super) groups: usize,
    pub(super) filters: usize,
}

impl Layer {
    pub(super) fn axes(&self) -> [SlidingAxis; 3] {
        let dims = dense_dims(&self.shape, &[0, 1, 2, 3]);
        let windows = [Window::of_size(1), self.windows[0], self.windows[1]];
        std::array::from_fn(|axis| {
            let (window @ Window { padding, .. }, input) = (windows[axis], dims[axis]);
            let len = padding.before + (input.len - 1) * (padding.between + 1) + 1 + padding.after;
            let outputs = len.saturating_sub((window.size - 1) * window.dilation);
            SlidingAxis { window, input, outputs: outputs.div_ceil(window.stride) }
        })
    }

    fn depth(&self) -> usize {
        self.windows[0].size * self.windows[1].size * self.shape[3] / self.groups
    }

    /// The filters lie one after another, each with its channels innermost.
    fn kernel(&self, simd: Simd, ending: Ending) -> (Conv, Panels) {
        let depthwise = self.groups == self.shape[3] && self.groups == self.filters;
        let groups = if depthwise { 1 } else { self.groups };
        let dims = dense_dims(&[groups, self.filters / groups, self.depth()], &[0, 1, 2]);
        let panels = Panels::new(simd, 0, &dims[..1], &dims[2..], dims[1]);
        let channels = Dim { len: self.shape[3], stride: 1 };
        let sliding = Sliding { slot: 0, start: 0, axes: self.axes().into(), channels };
        let chain = ending.chain(sliding.positions(), self.filters);
        (
            Conv {
                sliding,
                filters: 1,
                groups,
                depthwise,
                exact: false,
                before: None,
                shape: panels.shape,
                chain,
            },
            panels,
        )
    }

    fn plainly(&self, input: &[f32], filters: &[f32]) -> Vec<f64> {
        let ([_, down, across], [images, height, width, channels]) = (self.axes(), self.shape);
        let (own, mut result) = (channels / self.groups, Vec::new());
        for position in 0..images * down.outputs * across.outputs {
            let (line, x) = (position / across.outputs, position % across.outputs);
            let (image, y) = (line / down.outputs, line % down.outputs);
            for (filter, weights) in filters.chunks(self.depth()).enumerate() {
                let (first, mut sum) = (filter / (self.filters / self.groups) * own, 0.0);
                for (tap, weights) in weights.chunks(own).enumerate() {
                    let y = down.window.source(y, tap / across.window.size, height);
                    let x = across.window.source(x, tap % across.window.size, width);
                    let (Some(y), Some(x)) = (y, x) else { continue };
                    let values = &input[((image * height + y) * width + x) * channels + first..];
                    for (&value, &weight) in values.iter().zip(weights) {
                        sum += f64::from(value) * f64::from(weight);
                    }
                }
                result.push(sum);
            }
        }
        result
    }

    fn check(&self, rng: &mut Rng) {
        let ending = [Ending::Nothing, Ending::Usual, Ending::Other][rng.usize(..3)];
        self.check_with(rng, ending, &[]);
    }

    /// `oddities` take the place of some of the input.
    fn check_with(&self, rng: &mut Rng, ending: Ending, oddities: &[f32]) {
        let outputs = self.axes().iter().map(|axis| axis.outputs).product::<usize>() * self.filters;
        let lens =
            [self.shape.iter().product(), self.filters * self.depth(), self.filters, outputs];
        let [mut input, filters, scales, residual] =
            lens.map(|len| Vec::from_iter((0..len).map(|_| rng.f32() * 2.0 - 1.0)));
        for &oddity in oddities {
            let at = rng.usize(..input.len());
            input[at] = oddity;
        }
        let (mut expected, mut team) = (self.plainly(&input, &filters), crate::PoolTeam::default());
        for (at, sum) in expected.iter_mut().enumerate() {
            *sum = ending.plainly(*sum, scales[at % self.filters].into(), residual[at].into());
        }
        let tolerance = 5e-6 * (self.depth() as f64).sqrt();
        let sets = [Capabilities::all(), Capabilities::AVX2, Capabilities::empty()];
        for simd in sets.map(Simd::widest).into_iter().filter(|_| outputs > 0) {
            let (conv, panels) = self.kernel(simd, ending);
            let mut packed = vec![0.0; panels.bytes() / size_of::<f32>()];
            panels.pack_all(cast_slice(&filters), &mut packed);
            let reads = [cast_slice(&input), cast_slice(&packed), cast_slice(&scales), &[]];
            let mut check =
                |way, floats: usize, run: &dyn Fn(&mut Scheduler<'_>, &Operands<'_>)| {
                    let [alone, shared] = [1, 3].map(|threads| {
                        let mut scratch = vec![u64::MAX; floats.div_ceil(2) * threads];
                        let (scratch, mut result) =
                            (cast_slice_mut(&mut scratch), residual.clone());
                        let mut scheduler =
                            Scheduler::new(&mut team, simd, threads, scratch, false);
                        run(&mut scheduler, &conv.operands(&reads, cast_slice_mut(&mut result)));
                        result
                    });
                    for (at, &wanted) in expected.iter().enumerate() {
                        let got = f64::from(alone[at]);
                        let agrees = (got - wanted).abs() <= tolerance
                            || got == wanted
                            || got.is_nan() && wanted.is_nan();
                        assert!(
                            agrees,
                            "{way}, {simd:?}: {got} for {wanted} at {at} of {self:?}, {ending:?}"
                        );
                        assert_eq!(alone[at].to_bits(), shared[at].to_bits(), "{way}, {self:?}");
                    }
                };
            let direct = Direct::new(&conv, simd);
            check("direct", direct.scratch_floats(), &|scheduler, x| direct.run(scheduler, x));
            let stored = SharedBytes::new(reads[1].to_vec());
            check("pieces", direct.scratch_floats() + direct.piece_floats(), &|scheduler, x| {
                direct.run_off_chip(scheduler, x, &stored).unwrap();
            });
            if let Some(winograd) = Winograd::new(&conv, simd) {
                check("Winograd", winograd.scratch_floats(), &|scheduler, x| {
                    winograd.run(scheduler, x)
                });
            }
        }
    }
}

pub(super) fn padding(rng: &mut Rng) -> Padding {
    Padding { before: rng.usize(..3), between: rng.usize(..8) / 7, after: rng.usize(..3) }
}

/// Dense, grouped and depthwise ones, in turn.
pub(super) fn any_layer(rng: &mut Rng, round: usize) -> Layer {
    let windows = [(); 2].map(|()| Window {
        size: rng.usize(1..5),
        stride: rng.usize(1..3),
        dilation: 1 + rng.usize(..4) / 3,
        padding: padding(rng),
    });
    let [groups, channels, filters] = match round % 3 {
        0 => [1, rng.usize(1..6), rng.usize(1..80)],
        1 => [rng.usize(2..5), rng.usize(1..4), rng.usize(1..20)],
        _ => [rng.usize(2..140), 1, 1],
    };
    let shape = [rng.usize(1..3), rng.usize(1..9), rng.usize(1..20), groups * channels];
    Layer { shape, windows, groups, filters: groups * filters }
}

#[test]
fn any_windows_and_groups() {
    let rng = &mut Rng::with_seed(1);
    for round in 0..120 {
        any_layer(rng, round).check(rng);
    }
}

#[test]
fn gaps_between_the_inputs() {
    let rng = &mut Rng::with_seed(6);
    for round in 0..45 {
        let mut layer = any_layer(rng, round);
        layer.windows.iter_mut().for_each(|window| window.padding.between = rng.usize(..4));
        layer.check(rng);
    }
}

#[test]
fn three_by_three_with_any_padding() {
    let rng = &mut Rng::with_seed(2);
    for _ in 0..30 {
        let windows = [(); 2].map(|()| Window { padding: padding(rng), ..SAME });
        let shape = [rng.usize(1..3), rng.usize(1..10), rng.usize(1..10), rng.usize(1..36)];
        Layer { shape, windows, groups: 1, filters: rng.usize(1..70) }.check(rng);
    }
}

#[test]
fn depthwise_squares_with_any_padding() {
    let rng = &mut Rng::with_seed(5);
    for round in 0..48 {
        let (size, stride) = ([3, 5, 7, 2, 9, 13][round % 6], 1 + round / 6 % 2);
        let windows = [(); 2].map(|()| Window { size, stride, dilation: 1, padding: padding(rng) });
        let shape =
            [rng.usize(1..3), size + rng.usize(..7), size + rng.usize(..30), rng.usize(2..70)];
        Layer { shape, windows, groups: shape[3], filters: shape[3] }.check(rng);
    }
}

#[test]
fn several_slabs_blocks_and_panels() {
    let rng = &mut Rng::with_seed(3);
    for (shape, filters) in [([1, 5, 9, 200], 70), ([2, 21, 23, 8], 17), ([1, 2, 3, 1600], 70)] {
        Layer { shape, windows: [SAME; 2], groups: 1, filters }.check(rng);
    }
}

#[test]
fn what_is_not_finite_reaches_only_the_windows_that_hold_it() {
    let rng = &mut Rng::with_seed(4);
    for groups in [1, 4, 20] {
        let layer = Layer { shape: [2, 13, 10, 20], windows: [SAME; 2], groups, filters: 20 };
        for ending in [Ending::Nothing, Ending::Usual] {
            layer.check_with(rng, ending, &[f32::NAN, f32::INFINITY, f32::NEG_INFINITY]);
        }
    }
}

#[test]
fn winograd_is_chosen_where_its_transforms_pay_whatever_the_batch() {
    let simd = Simd::widest(Capabilities::all());
    for (side, channels, chosen) in
        [(56, 64, true), (7, 512, true), (2, 512, false), (64, 1, false)]
    {
        for images in [1, 32] {
            let shape = [images, side, side, channels];
            let (conv, _) = Layer { shape, windows: [SAME; 2], groups: 1, filters: 64 }
                .kernel(simd, Ending::Nothing);
            assert_eq!(Winograd::new(&conv, simd).unwrap().is_faster(), chosen, "{shape:?}");
        }
    }
}
