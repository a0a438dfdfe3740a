//! A machine, described as data.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{DType, impl_named};

/// A kind of device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum DeviceType {
    /// A simulated IPU.
    IpuModel,
    /// A group of the host's threads.
    Cpu,
    /// An IPU card.
    Ipu,
    /// An IPU target with nothing attached.
    OfflineIpu,
    /// Poplar's cycle-accurate simulator.
    Sim,
    /// An NVIDIA GPU.
    Cuda,
}

impl DeviceType {
    /// Every kind of device, PopART's first and in its order.
    pub const ALL: &'static [Self] =
        &[Self::IpuModel, Self::Cpu, Self::Ipu, Self::OfflineIpu, Self::Sim, Self::Cuda];

    /// The name that it displays and serialises as, such as `ipu-model`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::IpuModel => "ipu-model",
            Self::Cpu => "cpu",
            Self::Ipu => "ipu",
            Self::OfflineIpu => "offline-ipu",
            Self::Sim => "sim",
            Self::Cuda => "cuda",
        }
    }
}

impl_named!(DeviceType, "device type");

/// A generation of IPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum IpuVersion {
    /// Mk1 (GC2).
    Ipu1,
    /// Mk2 (GC200).
    #[default]
    Ipu2,
    /// Mk2 with float8 (C600).
    Ipu21,
}

impl IpuVersion {
    /// Every generation, oldest first.
    pub const ALL: &'static [Self] = &[Self::Ipu1, Self::Ipu2, Self::Ipu21];

    /// The name that it displays and serialises as, such as `ipu2`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Ipu1 => "ipu1",
            Self::Ipu2 => "ipu2",
            Self::Ipu21 => "ipu21",
        }
    }

    /// The number of tiles on the real chip.
    pub const fn tiles(self) -> usize {
        match self {
            Self::Ipu1 => 1216,
            Self::Ipu2 | Self::Ipu21 => 1472,
        }
    }

    /// The memory of one tile, in bytes.
    pub const fn bytes_per_tile(self) -> u64 {
        match self {
            Self::Ipu1 => 256 * 1024,
            Self::Ipu2 | Self::Ipu21 => 624 * 1024,
        }
    }

    const fn clock_hz(self) -> u64 {
        match self {
            Self::Ipu1 => 1_600_000_000,
            Self::Ipu2 => 1_330_000_000,
            Self::Ipu21 => 1_500_000_000,
        }
    }

    const fn flops_per_tile_cycle(self, dtype: DType) -> Option<u32> {
        match (self, dtype) {
            (Self::Ipu1, DType::F16) => Some(64),
            (Self::Ipu1, DType::F32) => Some(16),
            (_, DType::F16) => Some(128),
            (_, DType::F32) => Some(32),
            _ => None,
        }
    }

    const fn capabilities(self) -> Capabilities {
        match self {
            Self::Ipu1 | Self::Ipu2 => Capabilities::FLOAT16,
            Self::Ipu21 => Capabilities::FLOAT16.union(Capabilities::FLOAT8),
        }
    }
}

impl_named!(IpuVersion, "IPU version");

bitflags::bitflags! {
    /// What a machine can do.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
    pub struct Capabilities: u64 {
        /// x86 AVX2 with FMA and F16C.
        const AVX2 = 1;
        /// x86 AVX-512 F, VL, BW and DQ.
        const AVX512 = 1 << 1;
        /// Arm NEON.
        const NEON = 1 << 2;
        /// Matrix products in float16.
        const FLOAT16 = 1 << 3;
        /// Matrix products in float8.
        const FLOAT8 = 1 << 4;
        /// Matrix products in TF32.
        const TF32 = 1 << 5;
        /// Dot products of bytes on the widest vectors: x86 VNNI, or Arm's dot product extension.
        const BYTE_DOTS = 1 << 6;
    }
}

const WORKERS_PER_IPU_TILE: usize = 6;

/// The machine that a program is compiled for: one or more devices that are all alike.
///
/// A target only describes. Whether such a machine can be had is for the device manager to say.
///
/// ```
/// use serigraph_core::{DeviceType, IpuVersion, Target};
///
/// let target = Target::ipu(DeviceType::IpuModel, IpuVersion::Ipu2, 4);
/// assert_eq!(target.to_string(), "4 × ipu-model (ipu2, 1472 tiles, 897 MiB)");
/// assert_eq!(target.with_tiles(4).memory_bytes(), Some(4 * 638_976));
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Target {
    device_type: DeviceType,
    device_count: usize,
    architecture: String,
    tiles: usize,
    workers: usize,
    bytes_per_tile: Option<u64>,
    clock_hz: Option<u64>,
    capabilities: Capabilities,
}

impl Target {
    /// One CPU device of `threads` threads, with the architecture of the running program.
    pub fn cpu(threads: usize, capabilities: Capabilities) -> Self {
        Self {
            device_type: DeviceType::Cpu,
            device_count: 1,
            architecture: std::env::consts::ARCH.into(),
            tiles: 1,
            workers: threads,
            bytes_per_tile: None,
            clock_hz: None,
            capabilities,
        }
    }

    /// `count` IPUs with the tiles, memory and clock of the real chip. `device_type` says whether
    /// they are cards, simulated or offline.
    pub fn ipu(device_type: DeviceType, version: IpuVersion, count: usize) -> Self {
        Self {
            device_type,
            device_count: count,
            architecture: version.name().into(),
            tiles: version.tiles(),
            workers: WORKERS_PER_IPU_TILE,
            bytes_per_tile: Some(version.bytes_per_tile()),
            clock_hz: Some(version.clock_hz()),
            capabilities: version.capabilities(),
        }
    }

    /// One GPU or the like: `tiles` multiprocessors that each keep `workers` threads going, and
    /// share `memory_bytes`.
    pub fn accelerator(
        device_type: DeviceType,
        architecture: impl Into<String>,
        tiles: usize,
        workers: usize,
        memory_bytes: u64,
        capabilities: Capabilities,
    ) -> Self {
        Self {
            device_type,
            device_count: 1,
            architecture: architecture.into(),
            tiles,
            workers,
            bytes_per_tile: None,
            clock_hz: None,
            capabilities,
        }
        .with_memory(memory_bytes)
    }

    /// The same target with `bytes` of memory on each device, rounded down to equal tiles.
    #[must_use]
    pub fn with_memory(self, bytes: u64) -> Self {
        Self { bytes_per_tile: Some(bytes / self.tiles.max(1) as u64), ..self }
    }

    /// The same target with `count` devices.
    #[must_use]
    pub fn with_device_count(self, count: usize) -> Self {
        Self { device_count: count, ..self }
    }

    /// The same target with `tiles` tiles on each device. Memory and peak speed follow.
    #[must_use]
    pub fn with_tiles(self, tiles: usize) -> Self {
        Self { tiles, ..self }
    }

    /// The kind of device.
    pub fn device_type(&self) -> DeviceType {
        self.device_type
    }

    /// The number of devices.
    pub fn device_count(&self) -> usize {
        self.device_count
    }

    /// The instruction set, such as `x86_64`, `aarch64`, `ipu2` or `sm_90`.
    pub fn architecture(&self) -> &str {
        &self.architecture
    }

    /// The generation, if the devices are IPUs.
    pub fn ipu_version(&self) -> Option<IpuVersion> {
        IpuVersion::ALL.iter().copied().find(|version| version.name() == self.architecture)
    }

    /// The tiles of each device. A CPU device is one tile, and a GPU's are its multiprocessors.
    pub fn tiles(&self) -> usize {
        self.tiles
    }

    /// The threads of each tile: six on an IPU, and all the threads of a CPU device.
    pub fn workers(&self) -> usize {
        self.workers
    }

    /// The memory of each device, or `None` where the devices share the host's.
    pub fn memory_bytes(&self) -> Option<u64> {
        Some(self.bytes_per_tile?.saturating_mul(self.tiles as u64))
    }

    /// What the devices can do.
    pub fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    /// The nominal clock, where it is known.
    pub fn clock_hz(&self) -> Option<u64> {
        self.clock_hz
    }

    /// Each device's peak floating-point operations per second in `dtype`, where it is known.
    pub fn peak_flops(&self, dtype: DType) -> Option<f64> {
        let per_cycle = self.ipu_version()?.flops_per_tile_cycle(dtype)?;
        Some(self.tiles as f64 * self.clock_hz? as f64 * f64::from(per_cycle))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counted = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let mut facts = vec![self.architecture.clone()];
        if let Some(bytes) = self.memory_bytes() {
            let tenths = (bytes as f64 / f64::from(1 << 20) * 10.0).round();
            let tile = if self.ipu_version().is_some() { "tile" } else { "multiprocessor" };
            facts.extend([counted(self.tiles, tile), format!("{} MiB", tenths / 10.0)]);
        } else {
            facts.push(counted(self.workers, "thread"));
            facts.extend(self.capabilities.iter_names().map(|(name, _)| name.to_owned()));
        }
        let count = match self.device_count {
            1 => String::new(),
            count => format!("{count} × "),
        };
        f.pad(&format!("{count}{} ({})", self.device_type, facts.join(", ")))
    }
}
