//! What a model file holds, whether or not it can be run.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;

use serigraph_core::{DType, OnnxDType};
use serigraph_graph::SharedBytes;

use crate::file::nodes::subgraphs;
use crate::file::proto::{NodeProto, TensorProto, ValueInfoProto};
use crate::file::{decode, tensor};
use crate::model::library::Library;
use crate::{Dim, Metadata, OnnxError};

/// A listing of a model file. Its external data is not opened.
#[derive(Debug)]
#[non_exhaustive]
pub struct Contents {
    /// What it says about itself.
    pub metadata: Metadata,
    /// The inputs, less the weights that are listed among them.
    pub inputs: Vec<Declared>,
    /// The outputs.
    pub outputs: Vec<Declared>,
    /// The initializers.
    pub weights: Vec<Declared>,
    /// How many nodes each operator has, in subgraphs and functions too.
    pub operators: BTreeMap<String, usize>,
    /// The operators that Serigraph lacks.
    pub unsupported: Vec<String>,
    /// The files of external data, relative to the model's folder.
    pub data_files: BTreeSet<String>,
}

/// A tensor as the file declares it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Declared {
    /// Its name.
    pub name: String,
    /// Its element type, unless it is no tensor or has none.
    pub dtype: Option<String>,
    /// Its axes, unless even their number is open.
    pub dims: Option<Vec<Dim>>,
    /// The size of a weight's data.
    pub bytes: Option<u64>,
}

fn type_name(wire: i32) -> Option<String> {
    let onnx = OnnxDType::from_wire(wire).filter(|_| wire != 0)?;
    Some(DType::try_from(onnx).map_or(onnx.name().to_lowercase(), |dtype| dtype.to_string()))
}

impl Declared {
    fn value(proto: &ValueInfoProto) -> Self {
        let declared = proto.r#type.as_ref().and_then(|of| of.tensor_type.as_ref());
        let shape = declared.and_then(|tensor| tensor.shape.as_ref());
        Self {
            name: proto.name.clone(),
            dtype: declared.and_then(|tensor| type_name(tensor.elem_type)),
            dims: shape.map(|shape| shape.dim.iter().map(Dim::read).collect()),
            bytes: None,
        }
    }

    fn weight(proto: &TensorProto) -> Self {
        let sizes = tensor::sizes(&proto.dims).ok();
        let bits = OnnxDType::from_wire(proto.data_type).and_then(OnnxDType::bits);
        let total = |(sizes, bits): (&Vec<usize>, usize)| {
            sizes.iter().try_fold(bits as u64, |total, &size| total.checked_mul(size as u64))
        };
        Self {
            name: proto.name.clone(),
            dtype: type_name(proto.data_type),
            bytes: sizes.as_ref().zip(bits).and_then(total).map(|bits| bits.div_ceil(8)),
            dims: sizes.map(|sizes| sizes.into_iter().map(Dim::Fixed).collect()),
        }
    }
}

/// Adds the data files of the tensors in `nodes` and their subgraphs.
fn add_data_files(nodes: &[NodeProto], files: &mut BTreeSet<String>) {
    for node in nodes {
        let own = node.attribute.iter().filter_map(|attribute| attribute.t.as_deref());
        let tensors = own.chain(subgraphs(node).flat_map(|graph| &graph.initializer));
        files.extend(tensors.filter_map(tensor::data_file).map(Into::into));
        subgraphs(node).for_each(|graph| add_data_files(&graph.node, files));
    }
}

impl Contents {
    /// Lists the model in a file.
    pub fn read(path: &Path) -> Result<Self, OnnxError> {
        Self::of(&decode::map(path)?, path)
    }

    /// Lists the model in `bytes`, which are from the file at `path`.
    pub fn of(bytes: &SharedBytes, path: &Path) -> Result<Self, OnnxError> {
        let (model, graph) = decode::model(bytes, &format!("`{}`", path.display()))?;
        let mut data_files =
            graph.initializer.iter().filter_map(tensor::data_file).map(Into::into).collect();
        for nodes in model.functions.iter().map(|function| &function.node).chain([&graph.node]) {
            add_data_files(nodes, &mut data_files);
        }
        let census = Library::new(model.functions).census(&graph.node);
        let lacking = census.iter().filter(|(_, usage)| !usage.supported);
        let weights: HashSet<_> = graph.initializer.iter().map(|tensor| &tensor.name).collect();
        let inputs = graph.input.iter().filter(|input| !weights.contains(&input.name));
        Ok(Self {
            metadata: Metadata::read(bytes, &model.opset_import),
            inputs: inputs.map(Declared::value).collect(),
            outputs: graph.output.iter().map(Declared::value).collect(),
            weights: graph.initializer.iter().map(Declared::weight).collect(),
            unsupported: lacking.map(|(name, _)| name.clone()).collect(),
            operators: census.into_iter().map(|(name, usage)| (name, usage.count)).collect(),
            data_files,
        })
    }
}
