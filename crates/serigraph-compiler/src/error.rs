//! Why a graph could not be compiled.

use std::fmt;

use serigraph_core::TensorId;
use serigraph_device::{BackendError, Footprint};
use serigraph_graph::GraphError;
use serigraph_options::ByteSize;
use serigraph_sharding::{LiftError, RowsMix, ShardingError, StageError};

/// Why a graph could not be compiled.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum CompileError {
    #[error("`{option}` asks to split the rows, but {mix}; unset it, or {}", if *curable { INDEPENDENT } else { "check `rowAxes`" })]
    RowsMix { option: &'static str, mix: RowsMix, curable: bool },
    #[error("{ranks} ranks would split the rows, but {mix}; run one process, or {}", if *curable { INDEPENDENT } else { "check `rowAxes`" })]
    RowsMixOverRanks { ranks: usize, mix: RowsMix, curable: bool },
    #[error("{pieces} pieces of the batch are too many for one program; use fewer{}", or_independent(*curable))]
    TooManyPieces { pieces: usize, curable: bool },
    #[error("`independentRows` is set, but {0}; unset it")]
    RowByRow(#[from] LiftError),
    #[error("`{option}` has `{pattern}`, which matches no node of the model; correct it")]
    UnknownNode { option: &'static str, pattern: String },
    #[error("`{option}` asks for {parts} micro-batches, but there are {rows} rows; lower it")]
    TooFewRows { option: &'static str, parts: usize, rows: usize },
    #[error("`rowAxes` names `{input}`, which is not an input; the inputs are {}", inputs.join(", "))]
    UnknownInput { input: String, inputs: Vec<String> },
    #[error(
        "`rowAxes` puts the rows of `{input}` on axis {axis}, but its shape is {shape:?} and the batch has {rows} rows; correct it"
    )]
    RowAxis { input: String, axis: usize, shape: Vec<usize>, rows: usize },
    #[error(
        "the model places work on device {device} of a replica, counting from 0, but each has {devices}; raise `deviceCount`"
    )]
    NoSuchDevice { device: usize, devices: usize },
    #[error(
        "`tensorLocationSettingsOverride` gives `{}` and `{}` different storage, but they are combined into one weight; give them the same", .0[0], .0[1]
    )]
    SplitWeight([TensorId; 2]),
    #[error(
        "`{node}` gives 64-bit integers, which an IPU lacks; leave `enableSupportedDataTypeCasting` unset to narrow them"
    )]
    WideIntegers { node: String },
    #[error("this device cannot keep activations off chip; unset their storage, or run on the CPU")]
    CannotSpill,
    #[error(
        "the accumulators and the optimizer's state are sharded over different groups; give both the same `shardingDomain`"
    )]
    ShardingDomains,
    #[cfg(feature = "train")]
    #[error(transparent)]
    Train(#[from] serigraph_train::TrainError),
    #[error(transparent)]
    DeviceMemory(#[from] Shortfall),
    #[error(transparent)]
    Stages(#[from] StageError),
    #[error("the tensors that are needed at once are too large to address; use smaller inputs")]
    ArenaOverflow,
    /// The checker caught a fault of the backend or of the layout.
    #[error("the compiled program is unsound ({0}); please report this as a bug")]
    Unsound(String),
    #[error(transparent)]
    Graph(#[from] GraphError),
    #[error(transparent)]
    Sharding(#[from] ShardingError),
    #[error(transparent)]
    Backend(#[from] BackendError),
}

const INDEPENDENT: &str = "set `independentRows`";

fn or_independent(curable: bool) -> String {
    if curable { format!(", or {INDEPENDENT} to accept row-by-row results") } else { String::new() }
}

/// No plan fits the memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct Shortfall {
    /// The least memory for each device with which a plan fits.
    pub needed: u64,
    /// The least budget for the host that should keep half the speed of a plan with no limit.
    pub half_speed: Option<u64>,
    /// What each device may use.
    pub available: u64,
    /// The device of a replica that needs the most.
    pub device: usize,
    /// What takes it.
    pub footprint: Footprint,
    /// The rows of that plan's micro-batch.
    pub micro_batch: usize,
    of_host: bool,
    /// Whether rows that mix take some of it, and `independentRows` would let them go.
    pub(crate) curable: bool,
}

impl Shortfall {
    /// With no `device`, it is the host's memory that falls short.
    pub(crate) fn new(
        device: Option<usize>,
        footprint: Footprint,
        micro_batch: usize,
        available: u64,
    ) -> Self {
        let (needed, of_host) = (footprint.total(), device.is_none());
        let device = device.unwrap_or(0);
        Self {
            needed,
            half_speed: None,
            available,
            device,
            footprint,
            micro_batch,
            of_host,
            curable: false,
        }
    }
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { needed, available, device, footprint, micro_batch, of_host, curable, .. } =
            *self;
        let [least, reserved, weights, working] =
            [needed, footprint.reserved, footprint.weights, footprint.working].map(ByteSize::new);
        let (memory, holder, remedy) = match of_host {
            true => ("memory", "for the process, the model and any tensors held whole".into(), ""),
            false => (
                "device memory",
                format!("which device {device} needs for its driver"),
                " use more or larger devices,",
            ),
        };
        write!(
            f,
            "no plan fits in {available} bytes of {memory}; the least that would do is {needed} \
             bytes ({least}), {holder} ({reserved}), the weights that stay resident ({weights}) and \
             a micro-batch of {micro_batch} with the weights that it loads ({working}); raise \
             `memory`,{remedy} or unset the options that fix the micro-batch or keep weights on chip{}",
            or_independent(curable)
        )?;
        match self.half_speed {
            None => Ok(()),
            Some(bytes) if bytes <= needed => {
                f.write_str(". That budget keeps half the speed or more")
            }
            Some(bytes) => {
                write!(f, ". To keep half the speed, give {bytes} bytes ({})", ByteSize::new(bytes))
            }
        }
    }
}
