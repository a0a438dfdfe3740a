//! Embeds the lines of a text file with MiniLM, and prints those nearest in meaning to a query.
//!
//! ```sh
//! cargo run --release -p serigraph-io --features embed-example --example embed -- \
//!     tests/peers/sentences.txt "baking a loaf" --memory 48MiB
//! ```

use std::fmt::Display;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use serigraph::{CallbackError, Outputs, Session, SessionOptions, Tensor};
use serigraph_io::hub::Hub;
use tokenizers::{Encoding, PaddingParams, Tokenizer, TruncationParams};

const REPOSITORY: &str = "Xenova/all-MiniLM-L6-v2";
const MODEL: &str = "onnx/model.onnx";
const TOKENIZER: &str = "tokenizer.json";

/// The model was trained to embed no more than this.
const MOST_TOKENS: usize = 256;

const LINES_PER_BATCH: usize = 8;

/// Prints the lines of a text file that are nearest in meaning to a query.
#[derive(Parser)]
struct Args {
    /// A UTF-8 text file
    file: PathBuf,
    /// What to look for
    query: String,
    /// How many lines to print
    #[arg(long, default_value = "5")]
    top: usize,
    /// The most memory that the session may hold, such as 48MiB
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// A folder with `onnx/model.onnx` and `tokenizer.json` [default: from Hugging Face]
    #[arg(long, value_name = "FOLDER")]
    model: Option<PathBuf>,
}

impl Args {
    fn model_folder(&self) -> Result<PathBuf, CallbackError> {
        if let Some(folder) = &self.model {
            return Ok(folder.clone());
        }
        Ok(Hub::from_env()?.files(&REPOSITORY.parse()?, &[MODEL, TOKENIZER])?)
    }
}

/// The model's inputs for some lines.
type Batch = [(&'static str, Tensor); 3];

fn open_tokenizer(path: &Path) -> Result<Tokenizer, CallbackError> {
    let mut tokenizer = Tokenizer::from_file(path).map_err(|error| cannot_read(path, error))?;
    // Each new length is compiled, so lengths are rounded up to a few.
    tokenizer
        .with_padding(Some(PaddingParams { pad_to_multiple_of: Some(8), ..Default::default() }));
    tokenizer.with_truncation(Some(TruncationParams {
        max_length: MOST_TOKENS,
        ..Default::default()
    }))?;
    Ok(tokenizer)
}

fn tokenize(tokenizer: &Tokenizer, lines: Vec<&str>) -> Result<Batch, CallbackError> {
    let rows = tokenizer.encode_batch_fast(lines, true)?;
    let tensor = |part: fn(&Encoding) -> &[u32]| {
        let values = rows.iter().flat_map(part).map(|&value| i64::from(value));
        Tensor::new([rows.len(), rows[0].len()], values.collect())
    };
    Ok([
        ("input_ids", tensor(Encoding::get_ids)?),
        ("attention_mask", tensor(Encoding::get_attention_mask)?),
        ("token_type_ids", tensor(Encoding::get_type_ids)?),
    ])
}

/// Each line's embedding: the mean of its tokens' vectors, scaled to a length of 1.
fn pool(mask: &Tensor, outputs: &Outputs) -> Result<Vec<Vec<f32>>, CallbackError> {
    let vectors = outputs.get("last_hidden_state")?;
    let &[_, len, width] = vectors.shape() else { return Err("the model is no encoder".into()) };
    let embed = |(vectors, mask): (&[f32], &[i64])| {
        let mut sum = vec![0.0; width];
        for (vector, _) in vectors.chunks(width).zip(mask).filter(|(_, kept)| **kept == 1) {
            sum.iter_mut().zip(vector).for_each(|(sum, value)| *sum += value);
        }
        let length = dot(&sum, &sum).sqrt();
        sum.iter().map(|value| value / length).collect()
    };
    Ok(vectors
        .as_slice()?
        .chunks(len * width)
        .zip(mask.as_slice()?.chunks(len))
        .map(embed)
        .collect())
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn cannot_read(path: &Path, error: impl Display) -> String {
    format!("cannot read `{}`: {error}", path.display())
}

fn search(args: &Args) -> Result<(), CallbackError> {
    let text =
        std::fs::read_to_string(&args.file).map_err(|error| cannot_read(&args.file, error))?;
    let folder = args.model_folder()?;
    let tokenizer = open_tokenizer(&folder.join(TOKENIZER))?;
    let mut options = SessionOptions::default();
    if let Some(size) = &args.memory {
        options.set("memory", size)?;
    }
    // A budget that the longest batch would not fit is refused now, not when that batch comes.
    let builder = Session::builder().options(options);
    let builder =
        builder.largest("batch_size", LINES_PER_BATCH).largest("sequence_length", MOST_TOKENS);
    let session = builder.open(folder.join(MODEL))?;

    let query = tokenize(&tokenizer, vec![&args.query])?;
    let query = pool(&query[1].1, &session.run(query.clone())?)?.concat();

    // Lines of like length share a batch, so that little of it is padding.
    let mut lines: Vec<_> =
        (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()).collect();
    lines.sort_by_key(|(_, line)| line.len());
    // The next batch is tokenised while this one runs. Results come in order, and so do the masks.
    let (send_mask, masks) = std::sync::mpsc::channel();
    let batches = lines.chunks(LINES_PER_BATCH).map(|lines| {
        let batch = tokenize(&tokenizer, lines.iter().map(|&(_, line)| line).collect())?;
        send_mask.send(batch[1].1.clone())?;
        Ok::<_, CallbackError>(batch)
    });
    let mut scores = Vec::new();
    session.try_stream(batches).for_each(|outputs| {
        scores.extend(pool(&masks.recv()?, &outputs)?.iter().map(|line| dot(line, &query)));
        Ok(())
    })?;

    let mut ranked: Vec<(f32, (usize, &str))> = scores.into_iter().zip(lines).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut out = std::io::stdout().lock();
    for (score, (number, line)) in ranked.iter().take(args.top) {
        writeln!(out, "{score:6.3}  {number:>5}  {line}")?;
    }
    Ok(())
}

fn main() -> ExitCode {
    search(&Args::parse()).map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}
