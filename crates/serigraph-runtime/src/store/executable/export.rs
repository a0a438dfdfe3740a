//! Writes a session's model, options, programs and packed weights as an executable.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use serigraph_core::{TensorId, TensorInfo};
use serigraph_device::{Program, WeightSpec};
use serigraph_graph::SharedBytes;
use serigraph_onnx::Model;
use serigraph_onnx::internal::AtomicFile;

use super::metadata::{Described, Maker, Metadata};
use super::precompiled::key;
use super::{CODE, DATA, METADATA, MODEL, OPTIONS, PROGRAM, RECIPE, WEIGHT};
use crate::config::Config;
use crate::store::container::{self, Section, section};

/// Options that belong to the session that exports, and not to the model. Whoever opens the file
/// wants to run it, and has folders and ranks of their own.
const LEFT_OUT: [&str; 8] = [
    "compileEngine",
    "enableEngineCaching",
    "cachePath",
    "cacheLimit",
    "enableVariablesCaching",
    "enableDistributedReplicatedGraphs",
    "globalReplicationFactor",
    "globalReplicaOffset",
];

/// Each distinct program without its code, and then the code.
pub(crate) fn program_sections(programs: &[&Program]) -> Vec<Section<'static>> {
    let bare = |program: &Program| key(&program.clone().with_code(Vec::new()));
    let programs: BTreeMap<_, _> = programs.iter().map(|p| (bare(p), p.code())).collect();
    let pair = |(program, code): (Vec<u8>, &[u8])| [section(PROGRAM, program), section(CODE, code)];
    programs.into_iter().flat_map(pair).collect()
}

/// What goes into an executable.
pub struct Export<'a> {
    pub(crate) model: &'a Model,
    pub(crate) config: &'a Config,
    pub(crate) inputs: Vec<(&'a TensorId, &'a TensorInfo)>,
    pub(crate) outputs: Vec<(&'a TensorId, &'a TensorInfo)>,
    pub(crate) programs: Vec<&'a Program>,
    /// In the order that the programs read them.
    pub(crate) weights: Vec<(&'a WeightSpec, SharedBytes)>,
}

impl Export<'_> {
    pub fn write(&self, writer: impl Write) -> io::Result<()> {
        let source = self.model.source();
        let metadata = serde_json::to_vec_pretty(&Metadata {
            maker: Maker::of(self.config),
            inputs: self.inputs.iter().copied().map(Described::new).collect(),
            outputs: self.outputs.iter().copied().map(Described::new).collect(),
            data_files: source.data.keys().cloned().collect(),
        })?;
        let mut options: serde_json::Map<_, _> =
            serde_json::from_str(&self.config.options.to_json())?;
        options.retain(|key, _| !LEFT_OUT.contains(&key.as_str()));
        let options = serde_json::to_vec_pretty(&options)?;

        let mut sections = vec![
            section(METADATA, metadata),
            section(OPTIONS, options),
            (MODEL, source.model.clone()),
        ];
        sections.extend(source.data.values().map(|bytes| (DATA, bytes.clone())));
        sections.extend(program_sections(&self.programs));
        for (spec, bytes) in &self.weights {
            sections.extend([section(RECIPE, key(spec)), (WEIGHT, bytes.clone())]);
        }
        container::write(&sections, writer)?;
        // Each section was read once for its checksum and once more to be written.
        let files = SharedBytes::distinct_files(sections.into_iter().map(|section| section.1));
        files.iter().try_for_each(SharedBytes::check_unchanged).map_err(io::Error::other)
    }

    /// The file appears whole or not at all, and a session that has an older one open keeps that.
    pub fn write_file(&self, path: &Path) -> io::Result<()> {
        let draft = AtomicFile::new(path)?.with_privacy(self.model.privacy());
        self.write(BufWriter::new(draft.file()))?;
        draft.close()?()
    }
}
