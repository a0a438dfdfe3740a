//! Tasks that read each text once: embedding, classifying and reranking.

mod embedder;
pub(crate) mod model;
pub(crate) mod padded;
pub(crate) mod pooling;
mod scores;

pub use self::embedder::Embedder;
pub use self::model::{Answer, Reading};
pub(crate) use self::scores::labels;
pub use self::scores::{Classifier, Reranker};
