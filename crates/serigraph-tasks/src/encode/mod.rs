//! Tasks that read each text once: embedding, classifying and reranking.

mod embedder;
mod model;
mod pooling;
mod scores;

pub use self::embedder::Embedder;
pub use self::model::Answer;
pub use self::scores::{Classifier, Reranker};
