//! A model's folder, on the disk or on the hub, and the files that a task takes from it.

use std::cell::Cell;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::Value;
use serigraph_io::hub::{Fault, Hub, HubError};

use crate::TaskError;

/// No tokenizer or configuration is larger.
const MOST_BYTES: u64 = 256 << 20;

const DECODERS: [&str; 3] = ["model", "decoder_model_merged", "decoder_with_past_model"];

/// The suffixes of variants, best first. Four bits make a language model several times faster.
const VARIANTS: [&str; 7] = ["_q4", "", "_fp16", "_quantized", "_int8", "_uint8", "_q4f16"];

pub(crate) struct Folder {
    /// As the user gave it.
    pub(crate) name: String,
    /// A path, or with a hub what follows `hf:`.
    root: PathBuf,
    hub: Option<Hub>,
    /// The model that the user named, from the root.
    chosen: Option<String>,
    /// Whether a file was looked for that only the hub could have told of.
    is_unsure: Cell<bool>,
    /// Whether it keeps to itself which variant it chooses.
    pub(crate) is_quiet: bool,
}

/// The models of a task.
pub(crate) struct Models {
    pub(crate) decoder: PathBuf,
    /// An encoder, and the decoder that takes its first step.
    pub(crate) encoder: Option<[PathBuf; 2]>,
}

/// JSON files, of which the first that has a key decides.
#[derive(Default)]
pub(crate) struct Config(Vec<(PathBuf, Value)>);

impl Folder {
    pub(crate) fn open(
        path: &Path,
        hub: impl FnOnce() -> Result<Hub, HubError>,
    ) -> Result<Self, TaskError> {
        let reference = path.to_str().and_then(|text| text.strip_prefix("hf:"));
        let (hub, mut root) =
            (reference.map(|_| hub()).transpose()?, reference.map_or(path, Path::new));
        let is_file = match reference {
            Some(text) => text.ends_with(".onnx") && text.matches('/').count() > 1,
            None => !fs::metadata(path).map_err(TaskError::reading(path))?.is_dir(),
        };
        let mut chosen = None;
        if is_file {
            let (file, folder) = (root, root.parent().unwrap_or(root));
            let is_nested = folder.ends_with("onnx") && !folder.join("tokenizer.json").exists();
            root = folder.parent().filter(|_| is_nested).unwrap_or(folder);
            chosen = Some(file.strip_prefix(root).unwrap_or(file).to_string_lossy().into());
        }
        Ok(Self {
            name: path.display().to_string(),
            root: root.into(),
            hub,
            chosen,
            is_unsure: false.into(),
            is_quiet: false,
        })
    }

    /// The file `name`, if there is one.
    pub(crate) fn find(&self, name: &str) -> Result<Option<PathBuf>, TaskError> {
        let Some(hub) = &self.hub else {
            return Ok(Some(self.root.join(name)).filter(|path| path.is_file()));
        };
        match hub.files(&self.root.to_string_lossy().trim_end_matches('/').parse()?, &[name]) {
            Ok(folder) => Ok(Some(folder.join(name))),
            Err(HubError::Download {
                fault: fault @ (Fault::NoFile { .. } | Fault::Offline(_)),
                reference,
            }) if reference.ends_with(name) => {
                self.is_unsure.set(self.is_unsure.get() || matches!(fault, Fault::Offline(_)));
                Ok(None)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// The `error` for a file that it lacks, unless the cause may be that it is offline.
    fn lacks(&self, error: TaskError) -> TaskError {
        if self.is_unsure.get() { TaskError::Offline(self.name.clone()) } else { error }
    }

    pub(crate) fn require(&self, name: &str) -> Result<PathBuf, TaskError> {
        let missing = || TaskError::NoFile { folder: self.name.clone(), name: name.into() };
        self.find(name)?.ok_or_else(|| self.lacks(missing()))
    }

    /// Those of the files of these `names` that it has.
    pub(crate) fn config(&self, names: &[&str]) -> Result<Config, TaskError> {
        let mut config = Config::default();
        for name in names {
            let Some(path) = self.find(name)? else { continue };
            let value = serde_json::from_str(&read_text(&path)?).map(Value::Object);
            config.0.push((path.clone(), value.map_err(|error| TaskError::damaged(&path, error))?));
        }
        Ok(config)
    }

    pub(crate) fn unsuited(&self, task: &'static str, cause: impl Into<String>) -> TaskError {
        TaskError::Unsuited { folder: self.name.clone(), task, cause: cause.into() }
    }

    pub(crate) fn models(&self, config: &Config) -> Result<Models, TaskError> {
        let has_encoder = config.get(&["/is_encoder_decoder"])?.unwrap_or(false);
        let named: Option<String> = config.get(&["/model/decoder/filename"])?;
        let named =
            named.filter(|name| Path::new(name).file_name().is_some_and(|own| own == &**name));
        let name = match self.chosen.clone().or(named) {
            Some(name) => name,
            None => self.choose(&DECODERS[has_encoder.into()..], !has_encoder)?,
        };
        let (folder, file) = name.split_at(name.rfind('/').map_or(0, |at| at + 1));
        let stems = [DECODERS[1], DECODERS[2], "decoder_model", "encoder_model"];
        let suffix = stems.iter().find_map(|stem| file.strip_prefix(stem));
        let sibling = |stem: &str| format!("{folder}{stem}{}", suffix.unwrap_or(".onnx"));
        let mut encoder = suffix.map_or(Ok(None), |_| self.find(&sibling("encoder_model")))?;
        if has_encoder && encoder.is_none() {
            encoder = Some(self.require(&format!("{folder}encoder_model.onnx"))?);
        }
        let Some(encoder) = encoder else {
            return Ok(Models { decoder: self.require(&name)?, encoder: None });
        };
        let merged = self.find(&sibling(DECODERS[1]))?.filter(|_| !file.starts_with(DECODERS[2]));
        let [decoder, first] = match merged {
            Some(merged) => [merged.clone(), merged],
            None => {
                [self.require(&sibling(DECODERS[2]))?, self.require(&sibling("decoder_model"))?]
            }
        };
        Ok(Models { decoder, encoder: Some([encoder, first]) })
    }

    /// The model of a task that reads each text once.
    pub(crate) fn text_model(&self) -> Result<PathBuf, TaskError> {
        self.require(&self.chosen.clone().map_or_else(|| self.choose(&DECODERS[..1], false), Ok)?)
    }

    /// The best variant of these `stems` that it has. Only a decoder alone `gains` more than it loses in four bits.
    fn choose(&self, stems: &[&str], gains: bool) -> Result<String, TaskError> {
        let mut variants = VARIANTS;
        variants.rotate_left((!gains).into());
        for suffix in variants {
            for (stem, folder) in stems.iter().flat_map(|stem| [(stem, "onnx/"), (stem, "")]) {
                let name = format!("{folder}{stem}{suffix}.onnx");
                if self.find(&name)?.is_some() {
                    if !self.is_quiet && (!suffix.is_empty() || !folder.is_empty()) {
                        tracing::info!("using `{name}`; name another .onnx file to use that one");
                    }
                    return Ok(name);
                }
            }
        }
        let entries = self.hub.is_none().then(|| fs::read_dir(&self.root).ok()).flatten();
        let names =
            entries.into_iter().flatten().filter_map(|it| it.ok()?.file_name().into_string().ok());
        let names = Vec::from_iter(names.filter(|name| name.ends_with(".onnx")));
        <[String; 1]>::try_from(names)
            .map(|[only]| only)
            .map_err(|_| self.lacks(TaskError::NoModel(self.name.clone())))
    }
}

impl Config {
    /// The value at the first of these JSON `pointers` that has one.
    pub(crate) fn get<T: DeserializeOwned>(
        &self,
        pointers: &[&str],
    ) -> Result<Option<T>, TaskError> {
        let mut places = self.0.iter().flat_map(|file| pointers.iter().map(move |at| (file, at)));
        let found = places.find_map(|((path, all), at)| {
            let value = T::deserialize(all.pointer(at).filter(|it| !it.is_null())?);
            Some(
                value.map_err(|error| TaskError::damaged(path, format!("`{}`: {error}", &at[1..]))),
            )
        });
        found.transpose()
    }

    /// The same, for one token or a list of them.
    pub(crate) fn tokens(&self, pointers: &[&str]) -> Result<Vec<u32>, TaskError> {
        let one = self.get(pointers).map(|token: Option<u32>| Vec::from_iter(token));
        one.or_else(|_| self.get(pointers).map(Option::unwrap_or_default))
    }
}

/// A file's text, without a byte-order mark.
pub(crate) fn read_text(path: &Path) -> Result<String, TaskError> {
    let read = || {
        let file = fs::File::open(path)?;
        if file.metadata()?.len() > MOST_BYTES {
            return Err(std::io::Error::other("it is larger than 256 MiB"));
        }
        let mut text = String::new();
        (&file).read_to_string(&mut text).map(|_| text)
    };
    let mut text = read().map_err(TaskError::reading(path))?;
    if text.starts_with("version https://git-lfs") {
        return Err(TaskError::damaged(path, "it is only a pointer of Git LFS"));
    }
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}
