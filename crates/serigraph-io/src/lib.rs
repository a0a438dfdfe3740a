//! What a front end of Serigraph reads and writes: tensor [`files`], and models from the Hugging Face
//! [`hub`].
//!
//! ```no_run
//! use std::path::Path;
//!
//! use serigraph::{Input, Session};
//! use serigraph_io::files;
//! use serigraph_io::hub::Hub;
//!
//! let model = Hub::from_env()?.model(&"Xenova/all-MiniLM-L6-v2/onnx/model.onnx".parse()?)?;
//! let tensors = files::read_named(Path::new("tokens.npz"))?;
//! let inputs = tensors.iter().map(|(name, it)| (name, Input::from_source(it.info().clone(), it)));
//! let outputs = Session::open(model)?.run(inputs)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod files;
pub mod hub;
pub mod texts;
