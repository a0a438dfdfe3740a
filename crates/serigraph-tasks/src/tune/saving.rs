//! Writes a fine-tuned model's folder.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use serigraph::core::Scalar;
use serigraph::graph::Weights;
use serigraph::{Error, Tensor};

use super::labels::Head;
use super::{Adapted, Goal, TuningError};
use crate::TaskError;
use crate::folder::{Folder, read_text};

/// The record of a run, which also marks its folder as one that another run may replace.
const RECORD: &str = "training.json";

const MODEL: &str = "model.onnx";

/// The files that go with any model, and those of an embedder or a language model alone.
const FILES: &str = "config.json tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json \
    vocab.txt vocab.json merges.txt tokenizer.model spiece.model sentencepiece.bpe.model";
const EMBEDDER_FILES: &str = "modules.json sentence_bert_config.json config_sentence_transformers.json 1_Pooling/config.json";
const GENERATOR_FILES: &str = "generation_config.json genai_config.json chat_template.jinja";

const ADAPTER_FILES: [&str; 2] =
    ["adapter/adapter_model.safetensors", "adapter/adapter_config.json"];

fn cannot_write(path: &Path) -> impl Fn(io::Error) -> TuningError {
    move |error| TuningError::Write { path: path.into(), error }
}

/// The folder to write.
pub(super) struct Output<'a> {
    path: &'a Path,
    /// The files that are copied, by their names, found before any training.
    copies: Vec<(&'static str, PathBuf)>,
}

impl<'a> Output<'a> {
    /// Refuses a `path` that has another model, or this `source` one, or that cannot be written.
    pub(super) fn check(path: &Path, source: &Path) -> Result<(), TuningError> {
        let is_model = |name: &Path| {
            name.extension().is_some_and(|it| it == "onnx")
                || ["config.json", "tokenizer.json", "onnx"].iter().any(|it| name.ends_with(it))
        };
        if path.extension().is_some_and(|it| it == "onnx") {
            return Err(TuningError::Setting(
                "with --data, -o names a folder; leave out its .onnx".into(),
            ));
        }
        let has_model =
            fs::read_dir(path).is_ok_and(|all| all.flatten().any(|it| is_model(&it.path())));
        let record = fs::read(path.join(RECORD))
            .ok()
            .and_then(|it| serde_json::from_slice::<Value>(&it).ok());
        let is_source = path
            .join(MODEL)
            .canonicalize()
            .is_ok_and(|own| source.canonicalize().is_ok_and(|it| it == own));
        let is_own = record.as_ref().is_some_and(|it| it["serigraph"].is_string());
        if is_source || !is_own && (has_model || path.join(RECORD).exists()) {
            return Err(TuningError::Occupied(path.into()));
        }
        fs::create_dir_all(path)
            .and_then(|()| tempfile::tempfile_in(path))
            .map(drop)
            .map_err(cannot_write(path))
    }

    pub(super) fn new(path: &'a Path, folder: &Folder, goal: Goal) -> Result<Self, TaskError> {
        let own = match goal {
            Goal::Embed => EMBEDDER_FILES,
            Goal::Generate => GENERATOR_FILES,
            _ => "",
        };
        let mut copies = Vec::new();
        for name in FILES.split_whitespace().chain(own.split_whitespace()) {
            copies.extend(folder.find(name)?.map(|path| (name, path)));
        }
        Ok(Self { path, copies })
    }

    /// Writes all of it beside what is there, and then puts each file in its place.
    pub(super) fn write(
        &self,
        adapted: &Adapted,
        mut trained: Weights,
        head: &Head,
        context: usize,
        record: Value,
    ) -> Result<(), TaskError> {
        let failed = cannot_write(self.path);
        let staged =
            tempfile::Builder::new().prefix(".partial").tempdir_in(self.path).map_err(&failed)?;
        let put = |name: &str, bytes: &[u8]| {
            let path = staged.path().join(name);
            fs::create_dir_all(path.parent().unwrap_or(&path))
                .and_then(|()| fs::write(&path, bytes))
                .map_err(&failed)
        };
        let put_json = |name: &str, value: &Value| put(name, format!("{value:#}\n").as_bytes());
        let read = |name: &str| {
            let Some((_, path)) = self.copies.iter().find(|it| it.0 == name) else {
                return Ok(None);
            };
            let object = serde_json::from_str(&read_text(path)?).map(Value::Object);
            object.map(Some).map_err(|error| TaskError::damaged(path, error))
        };
        for (name, path) in &self.copies {
            put(name, &[])?;
            let copy =
                |mut from| io::copy(&mut from, &mut fs::File::create(staged.path().join(name))?);
            fs::File::open(path).and_then(copy).map_err(&failed)?;
        }
        if head.is_new {
            put_json("config.json", &with_labels(read("config.json")?.unwrap_or(json!({})), head))?;
            // It has learnt from texts that were cut there.
            let mut tokenizer = read("tokenizer_config.json")?.unwrap_or(json!({}));
            tokenizer["model_max_length"] = context.into();
            put_json("tokenizer_config.json", &tokenizer)?;
        }
        if let Some(mut config) = read("genai_config.json")? {
            config
                .pointer_mut("/model/decoder/filename")
                .into_iter()
                .for_each(|name| *name = MODEL.into());
            put_json("genai_config.json", &config)?;
        }
        if head.goal == Goal::Regress {
            rescale(&mut trained, adapted, head)?;
        }
        if adapted.has_adapters() {
            put_json(ADAPTER_FILES[1], &adapted.settings())?;
            adapted.save_adapters(&staged.path().join(ADAPTER_FILES[0]), &trained)?;
        }
        adapted.save(&staged.path().join(MODEL), &trained)?;
        put_json(RECORD, &record)?;
        Ok(self.replace(staged.path()).map_err(&failed)?)
    }

    /// Moves the `staged` files in, and takes out those of an earlier run. The folder never has a model
    /// beside another's files.
    fn replace(&self, staged: &Path) -> io::Result<()> {
        let was_own = self.path.join(RECORD).exists();
        let copies =
            [FILES, EMBEDDER_FILES, GENERATOR_FILES].into_iter().flat_map(str::split_whitespace);
        if was_own && self.path.join(MODEL).exists() {
            fs::remove_file(self.path.join(MODEL))?;
        }
        for name in [RECORD]
            .into_iter()
            .chain(copies)
            .chain(ADAPTER_FILES)
            .chain(["model.onnx.data", MODEL])
        {
            let (from, to) = (staged.join(name), self.path.join(name));
            if from.exists() {
                fs::create_dir_all(to.parent().unwrap_or(self.path))?;
                fs::rename(from, to)?;
            } else if was_own && to.exists() {
                fs::remove_file(to)?;
            }
        }
        Ok(())
    }
}

/// `config` for a model with this new `head`.
fn with_labels(mut config: Value, head: &Head) -> Value {
    let labels = || head.names.iter().enumerate();
    config["id2label"] =
        Map::from_iter(labels().map(|(at, name)| (at.to_string(), json!(name)))).into();
    config["label2id"] =
        Map::from_iter(labels().map(|(at, name)| (name.clone(), json!(at)))).into();
    config["problem_type"] = match head.goal {
        Goal::MultiLabel => "multi_label_classification",
        Goal::Regress => "regression",
        _ => "single_label_classification",
    }
    .into();
    if let Some(name) = config["architectures"][0].as_str() {
        let family = name.split("For").next().unwrap_or(name).trim_end_matches("Model");
        config["architectures"] = json!([format!("{family}ForSequenceClassification")]);
    }
    // They were of the old head.
    for key in [
        "num_labels",
        "_num_labels",
        "sentence_transformers",
        "sbert_ce_default_activation_function",
    ] {
        config.as_object_mut().and_then(|it| it.remove(key));
    }
    config
}

/// Makes a head that has learnt standardised numbers give the table's own.
fn rescale(trained: &mut Weights, adapted: &Adapted, head: &Head) -> Result<(), Error> {
    for (start, shift) in [("head.weight", 0.0), ("head.bias", head.mean)] {
        let own = adapted.base.weights().iter().filter(|it| it.0.as_str().starts_with(start));
        // A bias is added once, though a replaced layer may have two.
        for (at, (name, weight)) in own.enumerate() {
            let old = trained.get(name.as_str()).unwrap_or(weight).to_tensor()?;
            let value = |own| Scalar::read(old.dtype(), old.bytes(), own).to_f64() * head.deviation;
            let new = Tensor::from_fn(old.info().clone(), |own| {
                Scalar::Float(value(own) + if at == 0 { shift } else { 0.0 })
            })?;
            trained.insert(name.clone(), new);
        }
    }
    Ok(())
}
