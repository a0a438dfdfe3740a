//! Whole tasks on Serigraph: a [`Generator`] writes text with a language model, and a [`Transcriber`]
//! writes down speech. An [`Embedder`], a [`Classifier`] and a [`Reranker`] give numbers for texts. Each
//! opens a model's folder, as Hugging Face lays it out. [`Loader::tune`] fine-tunes one on a table of text.
//!
//! ```no_run
//! use serigraph_tasks::Generator;
//!
//! let mut generator = Generator::open("SmolLM2-135M-Instruct")?;
//! let mut settings = generator.settings().clone();
//! settings.max_tokens = Some(100);
//! let answer = generator.generate("Why is the sky blue?", &settings, |text| print!("{text}"))?;
//! println!("\n{:.0} tokens a second", answer.tokens_per_second);
//! # Ok::<(), serigraph_tasks::TaskError>(())
//! ```

mod encode;
mod encoder;
mod error;
mod folder;
mod generate;
mod loader;
mod logits;
mod stepper;
mod survey;
mod text;
mod transcribe;
mod tune;

pub use self::encode::{Answer, Classifier, Embedder, Reranker};
pub use self::error::TaskError;
pub use self::generate::{
    Finish, Generation, GenerationSettings, Generator, Message, Prompt, SequenceId, Update,
};
pub use self::loader::Loader;
pub use self::transcribe::{Audio, Segment, Transcriber, Transcript};
pub use self::tune::{
    ClassScore, Columns, Decay, Epoch, Evaluation, Goal, HeldOut, Outline, Progress, Score, Step,
    Tuned, Tuning, TuningError,
};

/// What Serigraph's front ends need of this crate. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::encode::Reading;
    pub use crate::survey::{Purpose, Survey};
    pub use crate::tune::{Adapted, Checkpoints, Examples, Note, Notes, Part, Run, Schedule, mix};
}
