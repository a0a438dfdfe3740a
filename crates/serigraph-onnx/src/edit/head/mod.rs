//! Gives a classifier or an encoder a last layer for other classes.

mod classifier;
mod encoder;
mod softmax;

use serigraph_core::{DType, Scalar, Tensor, TensorInfo};
use serigraph_graph::reference::{GOLDEN, mix};

use self::classifier::Classifier;
pub use self::encoder::Pooling;
use crate::edit::Edit;
use crate::error::Refusal;
use crate::limits::LARGEST_SETTING;
use crate::{Dim, Given, Model, OnnxError, TensorSpec};

/// The head's weights are made in memory, and lie inside the model's file.
const MOST_ELEMENTS: usize = 1 << 28;

/// Sizes to try for open axes: two for tokens, and two for the sides of an image.
const TRIAL_SIZES: [usize; 4] = [16, 24, 224, 256];

/// The mark that names the result of a `Sigmoid` which has a new layer before it.
const NEW_SIGMOID: &str = "serigraph.new_sigmoid";

/// A layer to be made.
#[derive(Clone, Copy)]
struct Head {
    classes: usize,
    seed: u64,
}

impl Head {
    /// Adds a weight of `shape`, drawn evenly from `±1/√width` as PyTorch does, and a bias of zeros.
    fn add_weights(
        self,
        edit: &mut Edit<'_>,
        dtype: DType,
        shape: &[usize],
        bias_shape: &[usize],
    ) -> Result<[String; 2], Refusal> {
        let info = TensorInfo::new(dtype, shape)?;
        if !(1..=MOST_ELEMENTS).contains(&info.elements()) {
            return Err(Refusal(format!(
                "it would need a weight of {info}; ask for fewer classes"
            )));
        }
        let bound = ((info.elements() / self.classes) as f64).sqrt().recip();
        let draw = |index| Scalar::Float(bound * (2.0 * fraction(self.seed, index) - 1.0));
        let weight = edit.add_weight("head.weight", &Tensor::from_fn(info, draw)?);
        let bias = Tensor::zeros(TensorInfo::new(dtype, bias_shape)?)?;
        Ok([weight, edit.add_weight("head.bias", &bias)])
    }
}

/// SplitMix64's number at `index`, as a fraction of one.
pub(super) fn fraction(seed: u64, index: usize) -> f64 {
    let state = seed.wrapping_add((index as u64 + 1).wrapping_mul(GOLDEN));
    (mix(state) >> 11) as f64 / (1u64 << 53) as f64
}

impl Model {
    /// The same model with a new last layer of `classes`, whose result is its first output.
    /// `output` says where it goes, and is the first output by default.
    ///
    /// If a `Gemm`, a `MatMul` with or without a bias, or a 1×1 `Conv` makes that output, perhaps
    /// through reshapes and a softmax or sigmoid, the layer is replaced. Any other output of
    /// `[rows, width]`, `[rows, tokens, width]` or `[rows, channels, height, width]` is averaged
    /// over its tokens or pixels, and a layer that gives `logits` is added. The tokens are weighted
    /// by an input called `attention_mask`, if there is one.
    ///
    /// The new weights, `head.weight` and `head.bias`, depend on `seed` and their sizes alone.
    pub fn with_new_head(
        self,
        output: Option<&str>,
        classes: usize,
        seed: u64,
    ) -> Result<Self, OnnxError> {
        self.with_head(output, classes, seed, true)
    }

    /// The same, but the head is always added unless it `may_replace` a layer.
    #[doc(hidden)]
    pub fn with_head(
        self,
        output: Option<&str>,
        classes: usize,
        seed: u64,
        may_replace: bool,
    ) -> Result<Self, OnnxError> {
        let names = || self.outputs.iter().map(|name| name.as_str());
        let output = output.or(names().next()).unwrap_or_default();
        let refused = |Refusal(reason)| OnnxError::Head { output: output.into(), reason };
        let Some(position) = names().position(|name| name == output) else {
            let known = Vec::from_iter(names()).join(", ");
            return Err(refused(Refusal(format!("there is no such output; name one of: {known}"))));
        };
        if !(1..=LARGEST_SETTING).contains(&classes) {
            return Err(refused(Refusal(format!("it needs from 1 to {LARGEST_SETTING} classes"))));
        }
        self.check_operators()?;
        let head = Head { classes, seed };
        let edit = Edit::new(&self)?;
        let last = may_replace.then(|| Classifier::find(&self, output));
        match last.transpose().map_err(refused)?.flatten() {
            Some(classifier) => classifier.replace(edit, position, head).map_err(refused),
            None => encoder::append(edit, position, head).map_err(refused),
        }
    }

    /// The same model, whose first output has one vector for each row of the tokens' `output`.
    #[doc(hidden)]
    pub fn with_pooling(&self, output: &str, pooling: Pooling) -> Result<Self, OnnxError> {
        let refused = |Refusal(reason)| OnnxError::Head { output: output.into(), reason };
        encoder::pool(Edit::new(self)?, output, pooling).map_err(refused)
    }

    /// The outputs' types for two rows, where other open axes have `size`.
    fn trial(&self, size: usize) -> Result<Vec<TensorInfo>, Refusal> {
        let given = |spec: &TensorSpec| {
            let dims = spec.dims().unwrap_or_default();
            let len = |(axis, dim): (usize, &Dim)| match (axis, dim) {
                (_, Dim::Fixed(len)) => *len,
                (0, _) => 2,
                (2, _) if spec.name().as_str().starts_with("past") => 0,
                (1, _) if dims.len() == 4 => 3,
                _ => size,
            };
            let shape = Vec::from_iter(dims.iter().enumerate().map(len));
            TensorInfo::new(spec.dtype(), shape).map(Given::Shape)
        };
        let inputs: Vec<_> = self.inputs.iter().map(given).collect::<Result<_, _>>()?;
        let graph = self.import(&inputs)?.graph;
        Ok(graph.outputs().iter().map(|output| graph.info(output.value).clone()).collect())
    }

    /// The first two trials that the model takes, or its only one, with their sizes.
    fn trials(&self) -> Result<Vec<(usize, Vec<TensorInfo>)>, Refusal> {
        let mut failure = String::new();
        let mut trial = |size| self.trial(size).map_err(|why| failure = why.0).ok();
        let trials = TRIAL_SIZES.into_iter().filter_map(|size| Some((size, trial(size)?)));
        let trials: Vec<_> = trials.take(2).collect();
        if trials.is_empty() {
            return Err(Refusal(format!(
                "its shape cannot be told ({failure}); export the model with fixed sizes but for its rows"
            )));
        }
        Ok(trials)
    }
}
