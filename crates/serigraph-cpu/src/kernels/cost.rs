//! How long a step takes on one thread, with its operands in cache.
//!
//! The unit of cost is the time of one multiply-add of vectors in a full tile. That is timed
//! on the spot, since processors with the same instructions differ in it by a factor of two.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serigraph_device::threads::lock;
use serigraph_device::{AlignedBytes, BackendError};

use super::matmul::tile::{TILE_ROWS, Tile};
use super::{Action, Chain, FastKernel, Instruction, Simd};

/// To store a vector of a result, with its share of starting a tile or a line.
const STORE: f64 = 7.0;

/// For one element, by a function of the C library.
const CALL: f64 = 40.0;

/// About the least that is handed to another thread.
pub(crate) const TASK_COST: f64 = 16e3;

/// The seconds of one unit of cost. The first call takes about 30 ms.
pub(crate) fn calibrate(simd: Simd) -> Option<f64> {
    static KNOWN: Mutex<BTreeMap<&str, Option<f64>>> = Mutex::new(BTreeMap::new());
    *lock(&KNOWN).entry(simd.backend_name()).or_insert_with(|| time_tiles(simd).ok())
}

fn time_tiles(simd: Simd) -> Result<f64, BackendError> {
    const DEPTH: usize = 512;
    let (columns, mut memory) = (simd.tile_columns(), AlignedBytes::default());
    let floats: &mut [f32] =
        bytemuck::cast_slice_mut(memory.get((DEPTH + TILE_ROWS) * columns * size_of::<f32>())?);
    // Zeros would draw less power, and so run at a faster clock.
    floats.iter_mut().enumerate().for_each(|(at, x)| *x = (at % 101) as f32 / 49.7 - 1.0);
    let (c, b) = floats.split_at_mut(TILE_ROWS * columns);
    let (mut times, began) = (Vec::new(), Instant::now());
    while times.is_empty() || began.elapsed() < Duration::from_millis(30) {
        let start = Instant::now();
        simd.run(black_box(Tile {
            rows: TILE_ROWS,
            columns,
            depth: DEPTH,
            a: b,
            a_stride: DEPTH + 16,
            b,
            c,
            c_stride: columns,
            accumulate: false,
            upcoming: &[],
        }));
        times.push(start.elapsed().as_secs_f64());
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2] / (DEPTH * TILE_ROWS * columns / simd.lanes()) as f64)
}

impl Chain {
    /// For each vector of its result.
    fn cost(&self) -> f64 {
        use Action::*;
        let cost = |instruction: &Instruction| match instruction.action {
            Rem | Pow => 8.0 * CALL,
            Exp | Log | Sin | Cos | Tanh | Sigmoid | Erf | Gelu | GeluTanh | GeluSlope | Silu => {
                25.0
            }
            Div | DivInto | Sqrt | Quantize => 8.0,
            Set => 0.0,
            _ => 1.0,
        };
        STORE + self.code().iter().map(cost).sum::<f64>()
    }
}

impl FastKernel {
    /// The cost of a step that the model spells as `flops` operations, and that writes `bytes`.
    pub(crate) fn cost(&self, simd: Simd, flops: u64, bytes: usize) -> f64 {
        let lanes = simd.lanes() as f64;
        let (spelled, vectors) = (flops as f64 / lanes, bytes as f64 / 4.0 / lanes);
        match self {
            Self::Attention(_) | Self::AttentionGradient(_) => 0.8 * spelled,
            Self::CachedAttention(_) => spelled,
            Self::Prepare(_) | Self::MergeParts(_) => 4.0 * STORE * vectors,
            Self::BlockGemm(gemm) => {
                let each = match (gemm.runs.blocks.may_round, simd.parts().1) {
                    (true, true) => 0.18,
                    (true, false) => 0.3,
                    _ => 0.7,
                };
                each * spelled + vectors * gemm.chain.cost()
            }
            Self::Conv(conv) => {
                let windows = conv.sliding.positions() as f64;
                1.1 * conv.cost(simd) + 40.0 * windows + vectors * conv.chain.cost()
            }
            Self::FilterGradient(gradient) => gradient.cost(simd) + lanes * vectors,
            Self::PackFilters(_) => lanes * vectors,
            Self::Unpool(_) => STORE * vectors + 6.0 * spelled,
            Self::Gemm(gemm) => {
                let rows = (gemm.batches * gemm.left.rows) as f64;
                // Packing takes about as long as a tile's rows do.
                let rows =
                    rows + gemm.unpacked.as_ref().map_or(0, |_| gemm.batches * TILE_ROWS) as f64;
                rows * (gemm.shape.depth * gemm.shape.padded_columns()) as f64 / lanes
                    + vectors * gemm.chain.cost()
            }
            Self::IntegerGemm(gemm) => {
                gemm.cost(simd) + vectors * (STORE + gemm.chain.as_ref().map_or(0.0, Chain::cost))
            }
            Self::Lines(lines) => {
                let source = (lines.source.rows.len() * lines.source.columns.len) as f64 / lanes;
                12.0 * source + vectors * lines.chain.cost()
            }
            Self::Map(map) => vectors * map.chains[0].cost(),
            Self::Lookup(_) => bytes as f64,
            Self::ByteSums(sums) => sums.sizes.iter().product::<usize>() as f64 / 8.0,
            Self::BytePool(pool) => vectors * (STORE + 6.0 * pool.sliding.taps() as f64),
            Self::Pool(pool) => vectors * (STORE + 4.0 * pool.sliding.taps() as f64),
            Self::Copy(copy) if copy.parts.iter().all(|part| part.columns.stride <= 1) => {
                STORE * vectors
            }
            Self::Gather(gather) => STORE * vectors * (1.0 + lanes / gather.addresses.run as f64),
            Self::WeightedSum(sum) => {
                STORE * vectors * sum.taps as f64 * (1.0 + lanes / sum.addresses.run as f64)
            }
            Self::Scatter(scatter) => {
                STORE * vectors
                    + flops as f64 * (1.0 / lanes + STORE / scatter.addresses.run.max(1) as f64)
            }
            Self::Copy(_) | Self::Iota(_) | Self::PackPanels(_) => 1.5 * lanes * vectors,
            Self::Draw(draw) if draw.is_normal => 2.0 * CALL * lanes * vectors,
            Self::Draw(_) => 4.0 * STORE * vectors,
            Self::TypedMap(map) => map.weight() as f64 * map.elements() as f64,
            Self::Sort(sort) => 6.0 * sort.elements() as f64 + 30.0 * lanes * vectors,
            Self::Fourier(_) => flops as f64 / 2.0,
            Self::InnerProducts(_) => spelled + 4.0 * lanes * vectors,
            Self::Fold(fold) => fold.work() as f64,
            Self::Moments(moments) => 4.0 * moments.sizes.iter().product::<usize>() as f64 / lanes,
            Self::TypedProduct(_) => 2.0 * spelled + lanes * vectors,
            Self::Recurrent(_) => 2.0 * spelled,
            Self::Trees(_) => 6.0 * flops as f64,
            Self::Extremes(_) => 3.0 * spelled,
            Self::Grid(_) => STORE,
            Self::Quantize(_) => 4.0 * STORE * vectors,
        }
    }
}
