//! Text to tokens, and back.

mod sandbox;
mod stream;
mod template;
mod tokenizer;

pub(crate) use self::stream::TextStream;
pub(crate) use self::template::Template;
pub(crate) use self::tokenizer::{Escapes, Tokenizer, Tokens};
