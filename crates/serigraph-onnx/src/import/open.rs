//! Makes a model of a file: all the work that does not depend on the inputs' shapes.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::path::Path;

use crate::file::mapped::map_open_file;

use foldhash::HashMap;
use serigraph_core::TensorId;
use serigraph_graph::{SharedBytes, Weights};

use crate::error::Refusal;
use crate::file::hoist::{hoist, sparse_initializers_to_nodes};
use crate::file::narrow::Narrow;
use crate::file::nodes::is_standard;
use crate::file::proto::{GraphProto, ValueInfoProto};
use crate::file::tensor::Storage;
use crate::file::{ParseMemory, Privacy, Source, decode, labels, order};
use crate::limits::OPSETS;
use crate::model::library::Library;
use crate::{Metadata, Model, OnnxError, TensorSpec};

/// The inputs that have no default. No name may have two definitions.
fn true_inputs(graph: &GraphProto) -> Result<Vec<TensorSpec>, OnnxError> {
    let weights = graph.initializer.iter().map(|tensor| &tensor.name);
    let listed: HashSet<_> = weights.clone().collect();
    let inputs = graph.input.iter().filter(|input| !listed.contains(&input.name));
    let results = graph.node.iter().flat_map(|node| &node.output).filter(|name| !name.is_empty());
    let mut names = weights.chain(inputs.clone().map(|input| &input.name)).chain(results);
    let mut defined = HashSet::new();
    if let Some(name) = names.find(|&name| !defined.insert(name)) {
        return Err(Refusal("it is defined twice; rename one".into()).of_tensor(name));
    }
    inputs.map(|input| TensorSpec::read(input).map_err(|why| why.of_tensor(&input.name))).collect()
}

/// The inputs that are also initializers. One whose type is not declared takes that of its default.
fn optional_inputs(graph: &GraphProto, weights: &Weights) -> Vec<TensorSpec> {
    let mut listed = HashSet::new();
    let spec = |input: &ValueInfoProto| {
        let default = weights.get(&input.name)?.info();
        Some(TensorSpec::read(input).unwrap_or_else(|_| TensorSpec::exactly(&input.name, default)))
    };
    graph.input.iter().filter(|input| listed.insert(&input.name)).filter_map(spec).collect()
}

impl Model {
    /// Opens a model file, and any external data beside it.
    ///
    /// The files are mapped, not copied, and may be deleted or have other files renamed over them. If
    /// one is written to, whatever reads it from then on fails with [`OnnxError::Changed`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self, OnnxError> {
        let path = path.as_ref();
        Self::parse(Source::new(decode::map(path)?), Some(path), format!("`{}`", path.display()))
    }

    /// As [`open`](Self::open), but the model file may be written to afterwards. It is copied to a
    /// nameless file in the temporary folder, or up to 1 MiB into memory. Its external data is not.
    pub fn open_copy(path: impl AsRef<Path>) -> Result<Self, OnnxError> {
        let (path, folder) = (path.as_ref(), serigraph_core::scratch::folder());
        let original = decode::map(path)?;
        // A process may have hundreds of small models, and few descriptors.
        let copy = if original.len() <= 1 << 20 {
            SharedBytes::new(original.to_vec())
        } else {
            let copy = tempfile::tempfile_in(&folder).and_then(|mut copy| {
                io::copy(&mut File::open(path)?, &mut copy).and_then(|_| map_open_file(copy))
            });
            copy.map_err(|error| OnnxError::Write { path: folder, error })?
        };
        original.check_unchanged()?;
        Self::parse(Source::new(copy), Some(path), format!("`{}`", path.display()))
    }

    /// Parses a model that is held in memory and has no external data.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self, OnnxError> {
        Self::parse(Source::new(SharedBytes::new(bytes)), None, "the data".into())
    }

    pub(crate) fn parse(
        source: Source,
        path: Option<&Path>,
        file: String,
    ) -> Result<Self, OnnxError> {
        let parsed = Self::decode(source.clone(), path, file);
        source.check_unchanged().and(parsed)
    }

    fn decode(source: Source, path: Option<&Path>, file: String) -> Result<Self, OnnxError> {
        let bytes = source.model;
        let (mut proto, mut graph) = decode::model(&bytes, &file)?;
        let opset = match proto.opset_import.iter().find(|opset| is_standard(&opset.domain)) {
            Some(opset) => opset.version,
            // A model of other domains alone needs none. It is refused later, by its operators.
            None if graph.node.iter().any(|node| !is_standard(&node.domain)) => *OPSETS.end(),
            None => {
                let reason = "it names no standard opset, and may be cut short".into();
                return Err(OnnxError::NotOnnx { file, reason });
            }
        };
        if !OPSETS.contains(&opset) {
            return Err(OnnxError::Opset { version: opset });
        }

        sparse_initializers_to_nodes(&mut graph);
        let inputs = true_inputs(&graph)?;
        crate::file::outputs::number_sequences(&mut graph);
        let labels = labels::replace_strings(&mut graph)?;
        let mut storage = Storage::new(bytes.clone(), path);
        storage.external = source.data;
        let (mut weights, mut initializers) = (Weights::new(), Vec::new());
        let mut narrow = HashMap::default();
        for tensor in &graph.initializer {
            let (name, blame) =
                (TensorId::from(tensor.name.as_str()), |why: Refusal| why.of_tensor(&tensor.name));
            let (meaning, bytes) = Narrow::of(tensor).map_err(blame)?.unzip();
            let weight = storage.weight(bytes.as_ref().unwrap_or(tensor)).map_err(blame)?;
            narrow.extend(meaning.map(|meaning| (name.clone(), meaning)));
            weights.insert(name.clone(), weight);
            initializers.push(name);
        }
        let optional_inputs = optional_inputs(&graph, &weights);
        let constants = hoist(&mut graph, &mut proto.functions, &mut storage, &mut weights)?;
        order::sort(&mut graph.node)?;
        proto.functions.iter_mut().try_for_each(|function| order::sort(&mut function.node))?;
        let metadata = Metadata::read(&bytes, &proto.opset_import);
        let mut memory = storage.memory;
        memory.held += metadata.held();
        // Its text was in the file's pages too.
        memory.passing += metadata.held();
        let all = proto.functions.iter().map(|function| &function.node).chain([&graph.node]);
        all.for_each(|nodes| memory.add_nodes(nodes));
        let (nodes, library) = (graph.node, Library::new(proto.functions));

        let mut listed = HashSet::new();
        let outputs = graph.output.iter().map(|output| output.name.as_str());
        let outputs = outputs.filter(|&name| listed.insert(name)).map(Into::into).collect();
        bytes.release();
        let source = Source { model: bytes, data: storage.external };
        memory.held += source.files().filter(|f| !f.is_mapped()).map(|f| f.len()).sum::<usize>();
        let (pruned, path) = (Vec::new(), path.and_then(|path| std::path::absolute(path).ok()));
        let mut model = Self {
            metadata,
            opset,
            nodes,
            library,
            resolved: Default::default(),
            labels,
            inputs,
            optional_inputs,
            pruned,
            outputs,
            weights,
            narrow,
            initializers,
            constants: Vec::new(),
            path,
            privacy: source.files().fold(Privacy::default(), Privacy::and),
            source,
            memory,
        };
        model.adopt(constants);
        Ok(model)
    }
}

#[doc(hidden)]
impl Model {
    /// Parses `source`. It opens no file, but for external data beside a `path`. `file` names it in a
    /// refusal.
    pub fn from_source(
        source: Source,
        path: Option<&Path>,
        file: String,
    ) -> Result<Self, OnnxError> {
        Self::parse(source, path, file)
    }

    /// Whom files that hold its weights must be hidden from.
    pub fn privacy(&self) -> Privacy {
        self.privacy
    }

    /// Notes that weights for it come from `source` too.
    pub fn keep_private_as(&mut self, source: &SharedBytes) {
        self.privacy = self.privacy.and(source);
    }

    /// The files that it was read from.
    pub fn source(&self) -> &Source {
        &self.source
    }

    /// What parsing it took of the memory.
    pub fn parse_memory(&self) -> ParseMemory {
        self.memory
    }
}
