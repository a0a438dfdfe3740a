//! The speeds that the time estimate assumes. `docs/reference/plans.md` lists them.

use serigraph_core::{Capabilities, DType, DeviceType, Target};
use serigraph_options::ComputePrecision;

/// The speeds of one device, for each second.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rates {
    /// Arithmetic operations, sustained.
    pub(super) flops: f64,
    /// Bytes between its memory and its arithmetic.
    pub(super) memory: f64,
    /// The bytes that stay in a cache: of an activation, or of the weights between two uses of one.
    pub(super) cached: usize,
    /// Bytes of off-chip tensors.
    pub(super) streaming: f64,
    /// Bytes of inputs and outputs.
    pub(super) host_link: f64,
    /// Bytes to or from another stage.
    pub(super) device_link: f64,
    /// Steps that do nothing.
    pub(super) steps: f64,
    /// Whether it computes while it streams.
    pub(super) overlaps: bool,
}

impl Rates {
    /// `threads` is a CPU device's share of the host's.
    pub(super) fn new(target: &Target, precision: ComputePrecision, threads: f64) -> Self {
        let (tiles, has) = (target.tiles() as f64, |it| target.capabilities().contains(it));
        if let (Some(peak), Some(clock)) = (target.peak_flops(DType::F32), target.clock_hz()) {
            return Self::accelerator(peak, tiles * clock as f64 * 4.0, 12.5e9, 128e9);
        }
        if target.device_type() != DeviceType::Cpu {
            let tensor_cores = match precision {
                ComputePrecision::Float16 if has(Capabilities::FLOAT16) => 8.0,
                ComputePrecision::TF32 if has(Capabilities::TF32) => 4.0,
                _ => 1.0,
            };
            let tiles = tiles.max(1.0);
            return Self::accelerator(tiles * 450e9 * tensor_cores, tiles * 20e9, 25e9, 25e9);
        }
        let widths = [(Capabilities::AVX512, 16), (Capabilities::AVX2, 8), (Capabilities::NEON, 4)];
        let floats = widths.into_iter().find(|&(set, _)| has(set)).map_or(2, |(_, floats)| floats);
        Self {
            // Two multiply-adds a cycle at 3 GHz, three quarters of the time.
            flops: threads * f64::from(floats) * 9e9,
            memory: threads * 12e9,
            cached: (threads * 1e6) as usize,
            streaming: threads * 5e9,
            host_link: f64::INFINITY,
            device_link: f64::INFINITY,
            steps: 2.5e6,
            overlaps: false,
        }
    }

    fn accelerator(peak: f64, memory: f64, host_link: f64, device_link: f64) -> Self {
        let (flops, streaming) = (peak / 2.0, host_link);
        Self {
            flops,
            memory,
            cached: 0,
            streaming,
            host_link,
            device_link,
            steps: 5e5,
            overlaps: true,
        }
    }
}
