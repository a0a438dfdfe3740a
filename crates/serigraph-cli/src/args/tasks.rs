//! The flags of the commands that open a model's folder.

use std::net::IpAddr;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use clap::builder::{NonEmptyStringValueParser, PathBufValueParser, TypedValueParser};
use clap::{Args, ValueEnum};

use super::{Settings, count};
use crate::files::has_extension;

#[derive(Args)]
pub(crate) struct TaskArgs {
    /// A model's folder, an .onnx file within one, or `hf:OWNER/REPO[@REVISION][/PATH]`
    pub(crate) folder: PathBuf,
    #[command(flatten)]
    pub(crate) settings: Settings,
}

#[derive(Args)]
pub(crate) struct GenerateArgs {
    /// The text to answer or continue. Several advance together. With none, each line of the standard input is a turn of a chat
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(crate) prompt: Vec<String>,
    /// Take a prompt from a file
    #[arg(long, value_name = "FILE")]
    pub(crate) prompt_file: Vec<PathBuf>,
    /// The system message of the chat
    #[arg(long, value_name = "TEXT", conflicts_with = "raw", allow_hyphen_values = true)]
    pub(crate) system: Option<String>,
    /// Apply no chat template, and let the prompt spell special tokens
    #[arg(long)]
    pub(crate) raw: bool,
    /// The most new tokens [default: until the model ends or the context is full]
    #[arg(long, value_name = "N", value_parser = count)]
    pub(crate) max_tokens: Option<NonZeroUsize>,
    /// What logits are divided by; 0 is greedy [default: the model's, as for the next four]
    #[arg(long, value_name = "X")]
    pub(crate) temperature: Option<f32>,
    /// Draw from so many of the likeliest tokens, or from all at 0
    #[arg(long, value_name = "N")]
    pub(crate) top_k: Option<usize>,
    /// Draw from the likeliest tokens whose chances reach this sum
    #[arg(long, value_name = "X")]
    pub(crate) top_p: Option<f32>,
    /// Draw from the tokens with at least this part of the best chance
    #[arg(long, value_name = "X")]
    pub(crate) min_p: Option<f32>,
    /// Above 1, make the tokens that have come less likely
    #[arg(long, value_name = "X")]
    pub(crate) repetition_penalty: Option<f32>,
    /// Make the draws repeatable
    #[arg(long, value_name = "N")]
    pub(crate) seed: Option<u64>,
    /// End before this text; it may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(crate) stop: Vec<String>,
    /// Go on after the model's end token
    #[arg(long)]
    pub(crate) ignore_eos: bool,
    /// Do not guess ahead from the text so far
    #[arg(long)]
    pub(crate) no_speculation: bool,
    /// The most tokens of a prompt and its answer [default: the model's, or what fits --memory]
    #[arg(long, value_name = "N", value_parser = count)]
    pub(crate) context: Option<NonZeroUsize>,
    /// Print one line of JSON for each answer
    #[arg(long)]
    pub(crate) json: bool,
    /// Add each token's log-probability to the JSON
    #[arg(long, requires = "json")]
    pub(crate) logprobs: bool,
    #[command(flatten)]
    pub(crate) task: TaskArgs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Format {
    Text,
    Srt,
    Vtt,
}

#[derive(Args)]
pub(crate) struct TranscribeArgs {
    #[command(flatten)]
    pub(crate) task: TaskArgs,
    /// WAV, FLAC, MP3 or Ogg files
    #[arg(required = true)]
    pub(crate) audio: Vec<PathBuf>,
    /// The language that is spoken, such as en or de [default: that of each file's first speech]
    #[arg(long, value_name = "CODE")]
    pub(crate) language: Option<String>,
    /// What to print: a line of text for each file, or subtitles
    #[arg(long, value_enum, default_value = "text", conflicts_with = "json")]
    pub(crate) format: Format,
    /// Print JSON, with the segments and their times
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct TextsArgs {
    /// A file with a text on each line, `-` for the standard input, or a .csv, .tsv or .jsonl table
    #[arg(short, long, value_name = "TEXTS")]
    pub(crate) input: PathBuf,
    /// The table's column of texts [default: text]
    #[arg(long, value_name = "NAME")]
    pub(crate) column: Option<String>,
    /// The tokens at which a text is cut [default: the model's]
    #[arg(long, value_name = "N", value_parser = count)]
    pub(crate) context: Option<NonZeroUsize>,
    #[command(flatten)]
    pub(crate) task: TaskArgs,
}

#[derive(Args)]
pub(crate) struct EmbedArgs {
    /// The .npy file to write, with a row for each text
    #[arg(short, long, value_name = "FILE", value_parser = PathBufValueParser::new().try_map(npy))]
    pub(crate) output: PathBuf,
    /// Put this one of the model's prompts, such as `query`, before each text
    #[arg(long, value_name = "NAME")]
    pub(crate) prompt_name: Option<String>,
    #[command(flatten)]
    pub(crate) texts: TextsArgs,
}

#[derive(Args)]
pub(crate) struct ClassifyArgs {
    /// Print JSON, with the score of every label
    #[arg(long)]
    pub(crate) json: bool,
    #[command(flatten)]
    pub(crate) texts: TextsArgs,
}

#[derive(Args)]
pub(crate) struct RerankArgs {
    /// What the texts should answer
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    pub(crate) query: String,
    /// Print only so many of the best
    #[arg(long, value_name = "N", value_parser = count)]
    pub(crate) top: Option<NonZeroUsize>,
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
    #[command(flatten)]
    pub(crate) texts: TextsArgs,
}

fn npy(path: PathBuf) -> Result<PathBuf, &'static str> {
    if has_extension(&path, "npy") { Ok(path) } else { Err("it must end in .npy") }
}

#[derive(Args)]
pub(crate) struct ServeArgs {
    /// A model's folder, an .onnx file or `hf:OWNER/REPO[@REVISION][/PATH]`, with the name that requests give it
    #[arg(value_name = "[NAME=]MODEL", required = true)]
    pub(crate) models: Vec<PathBuf>,
    /// The port to listen on; 0 takes any that is free
    #[arg(long, value_name = "N", default_value = "8000")]
    pub(crate) port: u16,
    /// The address to listen on; any but loopback needs an API key, or --no-api-key
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1", value_parser = address)]
    pub(crate) host: IpAddr,
    /// The bearer token that requests must bring [default: SERIGRAPH_API_KEY, which other users cannot see]
    #[arg(long, value_name = "KEY")]
    pub(crate) api_key: Option<String>,
    /// Serve anyone who can reach the address
    #[arg(long, conflicts_with = "api_key")]
    pub(crate) no_api_key: bool,
    /// A host that requests on loopback may name, as those of a proxy do
    #[arg(long, value_name = "NAME")]
    pub(crate) allow_host: Vec<String>,
    /// The most tokens of a text, or of a prompt and its answer [default: each model's]
    #[arg(long, value_name = "N", value_parser = count)]
    pub(crate) context: Option<NonZeroUsize>,
    /// A model gives up its memory after so long without a request
    #[arg(long, value_name = "SECONDS", default_value = "300")]
    pub(crate) idle: NonZeroU32,
    /// A client that stalls for so long is dropped
    #[arg(long, value_name = "SECONDS", default_value = "30")]
    pub(crate) client_timeout: NonZeroU32,
    #[command(flatten)]
    pub(crate) settings: Settings,
}

fn address(text: &str) -> Result<IpAddr, &'static str> {
    let text = if text == "localhost" { "127.0.0.1" } else { text };
    text.parse().map_err(|_| "it must be an IP address, such as 0.0.0.0 or ::1")
}
