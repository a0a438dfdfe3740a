//! What a model file says about itself.

use std::collections::BTreeMap;

use serigraph_graph::SharedBytes;
use serigraph_graph::overhead::allocation;

use super::mapped::LARGE_PAGE;
use super::nodes::is_standard;
use super::proto::OpsetProto;
use super::wire::{Field, fields};

/// The tag of a model's `metadata_props`.
pub(crate) const CUSTOM: u32 = 14;

/// What a model file says about itself. What it leaves out is empty or zero.
///
/// The text is the file's own and may hold control characters, so escape it for a terminal. Bytes
/// that are not UTF-8 are replaced by U+FFFD.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metadata {
    /// The tool that wrote the model, such as `pytorch`.
    pub producer_name: String,
    /// That tool's version.
    pub producer_version: String,
    /// The model's namespace, such as `com.example`.
    pub domain: String,
    /// The version that its author gave the model.
    pub model_version: i64,
    /// The model's description.
    pub doc_string: String,
    /// The name of its main graph.
    pub graph_name: String,
    /// That graph's description.
    pub graph_doc_string: String,
    /// The version of the ONNX file format.
    pub ir_version: i64,
    /// The version of each domain of operators that it imports. The standard one is `ai.onnx`.
    pub opsets: BTreeMap<String, i64>,
    /// The author's own keys and values, which ONNX calls `metadata_props`. A key that is given
    /// twice has its last value.
    pub custom: BTreeMap<String, String>,
}

fn text(field: Field<'_>) -> String {
    String::from_utf8_lossy(field.body).into_owned()
}

impl Metadata {
    /// Reads a surveyed `file` by its fields. The protobuf decoder would refuse a model that can
    /// run for a description that is not UTF-8.
    pub(crate) fn read(file: &SharedBytes, opsets: &[OpsetProto]) -> Self {
        let opset = |OpsetProto { domain, version }: &OpsetProto| {
            (if is_standard(domain) { "ai.onnx" } else { domain }.to_owned(), *version)
        };
        let mut metadata = Self { opsets: opsets.iter().map(opset).collect(), ..Self::default() };
        for field in fields(file) {
            match field.tag {
                1 => metadata.ir_version = field.number().unwrap_or_default(),
                2 => metadata.producer_name = text(field),
                3 => metadata.producer_version = text(field),
                4 => metadata.domain = text(field),
                5 => metadata.model_version = field.number().unwrap_or_default(),
                6 => metadata.doc_string = text(field),
                7 => metadata.read_graph(file, field.body),
                CUSTOM => {
                    let last = |tag| fields(field.body).filter(|own| own.tag == tag).last();
                    let [key, value] = [1, 2].map(|tag| last(tag).map(text).unwrap_or_default());
                    metadata.custom.insert(key, value);
                }
                _ => {}
            }
        }
        metadata
    }

    /// The graph's fields lie among its weights, so each page is given up once it is passed.
    fn read_graph(&mut self, file: &SharedBytes, graph: &[u8]) {
        for field in fields(graph) {
            match field.tag {
                2 => self.graph_name = text(field),
                10 => self.graph_doc_string = text(field),
                _ => {}
            }
            let start = field.whole.as_ptr().addr() - file.as_ptr().addr();
            if start % LARGE_PAGE + field.whole.len() >= LARGE_PAGE {
                file.release();
            }
        }
    }

    /// The bytes that it takes of the heap.
    pub(crate) fn held(&self) -> usize {
        let own = [&self.producer_name, &self.producer_version, &self.domain, &self.doc_string];
        let custom = self.custom.iter().flat_map(|(key, value)| [key, value]);
        let texts = own
            .into_iter()
            .chain([&self.graph_name, &self.graph_doc_string])
            .chain(custom)
            .chain(self.opsets.keys());
        // A map's nodes may be less than half full.
        let entries = 3 * size_of::<[String; 2]>() * (self.custom.len() + self.opsets.len());
        entries + texts.map(|text| allocation(text.capacity())).sum::<usize>()
    }
}
