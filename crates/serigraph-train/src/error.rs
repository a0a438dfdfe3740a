//! Why a model cannot be trained as asked.

use serigraph_core::{TensorId, TensorInfo};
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
    #[error("output `{output}` has no floats to put a loss on; name another output")]
    UnfitOutput { output: TensorId },
    #[error("this loss compares the output with a target; give one")]
    NoTarget,
    #[error("the model's own loss takes no target; give any labels as inputs")]
    NeedlessTarget,
    #[error("the target is {given}, but the output is {output}; give it the output's shape")]
    TargetShape { given: TensorInfo, output: TensorInfo },
    #[error(
        "cross-entropy needs 2 to 16,777,216 classes, but the output is {output}; \
         name another output, give the model a new head, or choose another loss, such as binary \
         cross-entropy for one score"
    )]
    NoClasses { output: TensorInfo },
    #[error(
        "binary cross-entropy needs scores or their sigmoids, but the output is a softmax; choose \
         cross-entropy"
    )]
    BinarySoftmax,
    #[error(
        "the target is {given}, but the output is {output}; give integer classes in the shape of \
         all its axes but that of the classes, or probabilities in its own shape"
    )]
    ClassTarget { given: TensorInfo, output: TensorInfo },
    #[error(
        "output `{output}` does not have the rows on its first axis, as a target does; transpose it \
         in the model"
    )]
    RowsElsewhere { output: TensorId },
    #[error(
        "the next-token loss needs [rows, tokens, vocabulary] logits, but the output is {output}; name another"
    )]
    NoLogits { output: TensorInfo },
    #[error(
        "the next-token loss needs tokens, but the model has no `input_ids` of [rows, tokens]; give them as the target"
    )]
    NoTokens,
    #[error(
        "the target is the input `{input}` itself, so the model would only learn to copy it; choose the \
         loss `next-token`, which scores each token on the one after it"
    )]
    CopiedInput { input: TensorId },
    #[error(
        "in-batch negatives need [rows, width] embeddings, but the output is {output}; name a pooled one"
    )]
    NoEmbeddings { output: TensorInfo },
    #[error(
        "in-batch negatives need an even number of rows, and no target; give each pair's first rows, and then its second"
    )]
    NoPairs,
    #[error(transparent)]
    Graph(#[from] GraphError),
}
