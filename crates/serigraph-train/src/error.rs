//! Why a model cannot be trained as asked.

use serigraph_core::TensorInfo;
use serigraph_graph::GraphError;

/// Why a model cannot be trained as asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum TrainError {
    #[error("the loss ({loss}) and its seed ({seed}) must be float scalars of one type; reduce it")]
    NotAScalar { loss: TensorInfo, seed: TensorInfo },
    #[error(
        "`{name}` is no weight or node that gets a gradient; correct it in \
         `automaticLossScalingSettings.toTrackTensors`"
    )]
    NothingToWatch { name: String },
    #[error("the optimizer's {setting} is {value:?}; give {wanted}")]
    SettingRange { setting: &'static str, value: f64, wanted: &'static str },
    #[error("`{optimizer}` has no {setting}; leave that unset, or choose another optimizer")]
    ForeignSetting { optimizer: &'static str, setting: &'static str },
    #[error(transparent)]
    Graph(#[from] GraphError),
}
