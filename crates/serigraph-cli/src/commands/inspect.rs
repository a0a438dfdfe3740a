//! `serigraph inspect`.

use std::io::{self, Write};

use serde_json::{Value, json};
use serigraph::onnx::{Contents, Declared};
use serigraph::{Dim, Executable, Metadata, Model};

use super::exported;
use crate::args::InspectArgs;
use crate::error::CliError;
use crate::hub;

/// A model that cannot be opened is listed too, as far as it can be read, and then refused.
pub(crate) fn inspect(args: &InspectArgs, out: &mut impl Write) -> Result<(), CliError> {
    let path = hub::resolve(&args.model)?;
    let executable = Executable::is_at(&path).then(|| Executable::open(&path)).transpose()?;
    let contents = match &executable {
        Some(executable) => Contents::of(&executable.source().model, &path),
        None => Contents::read(&path),
    };
    let contents = contents.map_err(serigraph::Error::from)?;
    let shown = if args.json {
        let mut report = report(&contents);
        report["executable"] = executable.as_ref().map(exported::report).into();
        writeln!(out, "{}", printable_json(&report))
    } else {
        list(&contents, out)
            .and_then(|()| executable.iter().try_for_each(|e| exported::list(e, out)))
    };
    executable.map_or_else(|| Ok(Model::open(&path)?), |executable| executable.model())?;
    Ok(shown?)
}

/// The characters of a value that the text shows. Some models keep a vocabulary in one.
const LONGEST_SHOWN: usize = 200;

/// JSON's own rules leave DEL and the C1 controls as they are, and some terminals obey those.
fn printable_json(report: &Value) -> String {
    let mut printable = String::new();
    for c in format!("{report:#}").chars() {
        match c {
            '\u{7f}'..='\u{9f}' => printable += &format!("\\u{:04x}", u32::from(c)),
            _ => printable.push(c),
        }
    }
    printable
}

fn weight_bytes(contents: &Contents) -> u64 {
    contents.weights.iter().filter_map(|weight| weight.bytes).fold(0, u64::saturating_add)
}

fn report(contents: &Contents) -> Value {
    let dim = |dim: &Dim| match dim {
        Dim::Fixed(size) => json!(size),
        Dim::Named(name) => json!(name),
        _ => Value::Null,
    };
    let tensor = |tensor: &Declared| {
        let shape = tensor.dims.as_ref().map(|dims| Vec::from_iter(dims.iter().map(dim)));
        json!({ "name": tensor.name, "type": tensor.dtype, "shape": shape })
    };
    let tensors = |tensors: &[Declared]| Vec::from_iter(tensors.iter().map(tensor));
    let metadata = &contents.metadata;
    json!({
        "metadata": {
            "producer_name": metadata.producer_name,
            "producer_version": metadata.producer_version,
            "domain": metadata.domain,
            "model_version": metadata.model_version,
            "doc_string": metadata.doc_string,
            "ir_version": metadata.ir_version,
            "custom": metadata.custom,
        },
        "opsets": metadata.opsets,
        "inputs": tensors(&contents.inputs),
        "outputs": tensors(&contents.outputs),
        "weights": tensors(&contents.weights),
        "weight_bytes": weight_bytes(contents),
        "data_files": contents.data_files,
        "operators": contents.operators,
        "unsupported": contents.unsupported,
    })
}

fn described(tensor: &Declared) -> String {
    let shape = |dims: &Vec<Dim>| Vec::from_iter(dims.iter().map(Dim::to_string)).join(", ");
    match (&tensor.dtype, tensor.dims.as_ref().map(shape)) {
        (None, _) => format!("{}: not declared as a tensor", tensor.name),
        (Some(dtype), None) => format!("{}: {dtype} of any shape", tensor.name),
        (Some(dtype), Some(shape)) => format!("{}: {dtype}[{shape}]", tensor.name),
    }
}

/// The start of a file's own text, on one line and with nothing that a terminal would obey.
fn excerpt(text: &str) -> String {
    let end = text.char_indices().nth(LONGEST_SHOWN).map_or(text.len(), |(end, _)| end);
    // Values are often JSON, whose quotes are harmless.
    let shown = text[..end].escape_debug().to_string().replace("\\\"", "\"").replace("\\'", "'");
    match end == text.len() {
        true => shown,
        false => format!("{shown}… ({} bytes; --json shows them all)", text.len()),
    }
}

/// What the file leaves out gets no line.
fn list_metadata(metadata: &Metadata, out: &mut impl Write) -> io::Result<()> {
    let number = |number: i64| if number == 0 { String::new() } else { number.to_string() };
    let producer = format!("{} {}", metadata.producer_name, metadata.producer_version);
    for (label, text) in [
        ("producer", producer.trim()),
        ("domain", &metadata.domain),
        ("version", &number(metadata.model_version)),
        ("description", &metadata.doc_string),
        ("IR version", &number(metadata.ir_version)),
    ] {
        if !text.is_empty() {
            writeln!(out, "{label:12} {}", excerpt(text))?;
        }
    }
    metadata.custom.iter().try_for_each(|(key, value)| {
        writeln!(out, "{:12} {} = {}", "metadata", excerpt(key), excerpt(value))
    })
}

fn list(contents: &Contents, out: &mut impl Write) -> io::Result<()> {
    list_metadata(&contents.metadata, out)?;
    let mut line = |label: &str, text: &str| writeln!(out, "{label:12} {}", text.escape_debug());
    for (label, tensors) in
        [("weight", &contents.weights), ("input", &contents.inputs), ("output", &contents.outputs)]
    {
        tensors.iter().try_for_each(|tensor| line(label, &described(tensor)))?;
    }
    line("weights", &format!("{}, of {} bytes", contents.weights.len(), weight_bytes(contents)))?;
    contents.data_files.iter().try_for_each(|file| line("data file", file))?;
    let opsets =
        contents.metadata.opsets.iter().map(|(domain, version)| format!("{domain} {version}"));
    line("opsets", &Vec::from_iter(opsets).join(", "))?;
    let operators = contents.operators.iter().map(|(name, count)| format!("{name} ×{count}"));
    line("operators", &Vec::from_iter(operators).join(", "))?;
    match &contents.unsupported[..] {
        [] => line("unsupported", "none"),
        lacking => line("unsupported", &lacking.join(", ")),
    }
}
