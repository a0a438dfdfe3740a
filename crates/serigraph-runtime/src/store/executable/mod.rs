//! The `.serigraph` file: a compiled model, with the source and options to compile it again.

mod export;
mod metadata;
mod precompiled;

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serigraph_core::{Target, TensorId, TensorInfo};
use serigraph_graph::SharedBytes;
use serigraph_onnx::internal::Source;
use serigraph_onnx::{Model, OnnxError};
use serigraph_options::{Fingerprint, SessionOptions};

pub use self::export::Export;
pub(crate) use self::export::program_sections;
pub use self::metadata::{BUILD, RELEASE};
use self::metadata::{Described, Maker, Metadata};
pub(crate) use self::precompiled::Precompiled;
pub use self::precompiled::key;
use crate::config::Config;
use crate::store::container::{self, Container};
use crate::store::packed;
use crate::{Defect, Error};

// The kinds of section.
const METADATA: &str = "metadata";
const OPTIONS: &str = "options";
const MODEL: &str = "model";
const DATA: &str = "data";
pub(crate) const PROGRAM: &str = "program";
pub(crate) const CODE: &str = "code";
pub(crate) const RECIPE: &str = "recipe";
pub(crate) const WEIGHT: &str = "weight";

/// A model that a session exported, verified and ready to be loaded into another.
///
/// It may hold machine code for a device, so load only those that you would trust as programs.
pub struct Executable {
    maker: Maker,
    inputs: Vec<(TensorId, TensorInfo)>,
    outputs: Vec<(TensorId, TensorInfo)>,
    options: SessionOptions,
    /// That of the options as they were written.
    fingerprint: Fingerprint,
    source: Source,
    precompiled: Precompiled,
}

impl Executable {
    /// Maps a file, and verifies all of it. As with [`Model::open`], writing to the file makes
    /// whatever reads it from then on fail.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        Self::verify(&serigraph_onnx::internal::map_file(path)?, format!("`{}`", path.display()))
    }

    /// Copies an executable from memory, and verifies all of it.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        Self::verify(&packed::aligned_copy(bytes)?, "the data".into())
    }

    /// Whether a file is meant as an executable, by its extension or by its first bytes.
    #[doc(hidden)]
    pub fn is_at(path: &Path) -> bool {
        let mut start = [0; container::MAGIC.len()];
        // Opening a pipe would wait for a writer.
        path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("serigraph"))
            || path.is_file()
                && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
                && start == *container::MAGIC
    }

    fn verify(bytes: &SharedBytes, file: String) -> Result<Self, Error> {
        let read = Container::read(bytes).and_then(|sections| Self::gather(&sections, &file));
        bytes.check_unchanged().map_err(OnnxError::from)?;
        read.map_err(|defect| Error::Executable { file, defect })
    }

    fn gather(sections: &Container, file: &str) -> Result<Self, Defect> {
        let unreadable = |kind: &str, why: &dyn fmt::Display| {
            Defect::Damaged(format!("its section {kind:?} {why}"))
        };
        let described = sections.text(METADATA)?;
        // What another release wrote may be sound, though this one cannot read it.
        let unknown = |kind: &str, why: &dyn fmt::Display| match metadata::release(&described) {
            Some(other) if other != RELEASE => Defect::Release(other),
            _ => unreadable(kind, why),
        };
        let metadata: Metadata = serde_json::from_slice(&described)
            .map_err(|error| unknown(METADATA, &format_args!("cannot be read: {error}")))?;
        let options = SessionOptions::from_json(&String::from_utf8_lossy(&sections.text(OPTIONS)?))
            .map_err(|error| unknown(OPTIONS, &format_args!("cannot be read: {error}")))?;
        let tensors = |list: Vec<Described>| {
            let parsed: Option<Vec<_>> = list.into_iter().map(Described::parse).collect();
            parsed.ok_or_else(|| unknown(METADATA, &"describes an impossible tensor"))
        };
        let (inputs, outputs) = (tensors(metadata.inputs)?, tensors(metadata.outputs)?);
        let mut source = Source::new(sections.first(MODEL)?.clone());
        source.data.extend(metadata.data_files.into_iter().zip(sections.all(DATA).cloned()));

        let shapes = Vec::from_iter(inputs.iter().map(|(name, info)| format!("{name}: {info}")));
        let precompiled = Precompiled {
            file: file.into(),
            code: sections.contents(PROGRAM, CODE)?,
            weights: sections.contents(RECIPE, WEIGHT)?,
            mismatch: format!("its programs are for another plan, of {}", shapes.join(", ")),
        };
        let fingerprint = precompiled::fingerprint(&options);
        Ok(Self {
            maker: metadata.maker,
            inputs,
            outputs,
            options,
            fingerprint,
            source,
            precompiled,
        })
    }

    /// The inputs that it was compiled for.
    pub fn inputs(&self) -> &[(TensorId, TensorInfo)] {
        &self.inputs
    }

    /// The outputs that those give.
    pub fn outputs(&self) -> &[(TensorId, TensorInfo)] {
        &self.outputs
    }

    /// The release of Serigraph that compiled it.
    pub fn release(&self) -> &str {
        &self.maker.release
    }

    /// The name of the backend that compiled it.
    pub fn backend(&self) -> &str {
        &self.maker.backend
    }

    /// That backend's version.
    pub fn backend_version(&self) -> &str {
        &self.maker.backend_version
    }

    /// The machine that it was compiled for.
    pub fn target(&self) -> &Target {
        &self.maker.target
    }

    /// The engine flags that it was compiled with.
    pub fn engine_flags(&self) -> &BTreeMap<String, String> {
        &self.maker.engine_flags
    }

    /// The options that it was compiled with.
    pub fn options(&self) -> &SessionOptions {
        &self.options
    }

    /// The same, to change or unset before it is loaded.
    pub fn options_mut(&mut self) -> &mut SessionOptions {
        &mut self.options
    }

    /// How many programs it holds: one for each stage and size of micro-batch.
    pub fn program_count(&self) -> usize {
        self.precompiled.code.len()
    }

    /// The model that it carries.
    pub fn model(&self) -> Result<Model, Error> {
        Ok(Model::from_source(
            self.source.clone(),
            None,
            format!("the model in {}", self.precompiled.file),
        )?)
    }

    /// That model's files.
    #[doc(hidden)]
    pub fn source(&self) -> &Source {
        &self.source
    }

    /// Its file, in words.
    pub(crate) fn file(&self) -> &str {
        &self.precompiled.file
    }

    /// What a session with `config` can use of it.
    pub(crate) fn into_precompiled(mut self, config: &Config) -> Precompiled {
        self.precompiled.keep_for(config, &self.maker, self.fingerprint);
        self.precompiled
    }
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = f.debug_struct("Executable");
        shown.field("target", self.target()).field("inputs", &self.inputs).finish_non_exhaustive()
    }
}
