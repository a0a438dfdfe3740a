//! Why a stored tensor does not train.

use std::fmt;

/// Why a stored tensor does not train. It displays as a few words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "`words` says what each means")]
pub enum Reason {
    Mask,
    Formula,
    Input,
    Output,
    Statistic,
    Quantization,
    Setting,
    InitialState,
    StandIn,
    Scalar,
    Unproven,
    Frozen,
    BeforeQuantizer,
    Unreached,
}

impl Reason {
    /// Its name in JSON.
    pub fn key(self) -> &'static str {
        self.words()[0]
    }

    fn words(self) -> [&'static str; 2] {
        match self {
            Self::Mask => ["mask", "a mask"],
            Self::Formula => {
                ["formula", "made by a formula, as sines, a grid or a filter bank are"]
            }
            Self::Input => ["input", "applied to the input, before any layer"],
            Self::Output => ["output", "applied to the output, after the last layer"],
            Self::Statistic => ["statistic", "a statistic, such as a mean or a deviation"],
            Self::Quantization => ["quantization", "a scale of quantisation"],
            Self::Setting => ["setting", "an operator's setting"],
            Self::InitialState => ["initial_state", "an initial state"],
            Self::StandIn => ["stand_in", "a stand-in for a scale or a bias"],
            Self::Scalar => ["scalar", "a single number"],
            Self::Unproven => ["unproven", "not shown to be a layer's own"],
            Self::Frozen => ["frozen", "frozen"],
            Self::BeforeQuantizer => ["before_quantizer", "before a quantiser"],
            Self::Unreached => ["unreached", "given no gradient by the loss"],
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.words()[1])
    }
}
