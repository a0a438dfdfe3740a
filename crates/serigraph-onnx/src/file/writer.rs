//! Writes small models, for the tests of this crate and those above it.

use bytes::Bytes;
use prost::Message;
use serigraph_core::{DType, OnnxDType, Tensor};

use crate::file::hoist::constant;
use crate::file::proto::{
    AttributeProto, DimProto, FunctionProto, GraphProto, ModelProto, NodeProto, OpsetProto,
    ShapeProto, TensorProto, TensorTypeProto, TypeProto, ValueInfoProto,
};

/// A model under construction.
#[derive(Clone, Debug)]
pub struct ModelWriter {
    opset: i64,
    /// The graph so far, for what the methods do not cover.
    pub graph: GraphProto,
    /// The model's own functions.
    pub functions: Vec<FunctionProto>,
}

fn wire(dtype: DType) -> i32 {
    OnnxDType::from(dtype).wire()
}

impl ModelWriter {
    /// An empty model of the standard opset `opset`.
    pub fn new(opset: i64) -> Self {
        Self { opset, graph: GraphProto::default(), functions: Vec::new() }
    }

    /// Declares an input. Each of `dims` is a number or a name.
    pub fn input(mut self, name: &str, dtype: DType, dims: &[&str]) -> Self {
        let dim = |dim: &&str| match dim.parse() {
            Ok(size) => DimProto { dim_value: Some(size), ..DimProto::default() },
            Err(_) => DimProto { dim_value: None, dim_param: dim.to_string() },
        };
        let shape = Some(ShapeProto { dim: dims.iter().map(dim).collect() });
        let tensor_type = Some(TensorTypeProto { elem_type: wire(dtype), shape });
        self.graph
            .input
            .push(ValueInfoProto { name: name.into(), r#type: Some(TypeProto { tensor_type }) });
        self
    }

    /// Adds an initializer.
    pub fn weight(mut self, name: &str, tensor: &Tensor) -> Self {
        self.graph.initializer.push(TensorProto {
            name: name.into(),
            dims: tensor.shape().iter().map(|&dim| dim as i64).collect(),
            data_type: wire(tensor.dtype()),
            raw_data: Bytes::copy_from_slice(tensor.bytes()),
            ..TensorProto::default()
        });
        self
    }

    /// Moves the initializers so far into `Constant` nodes, whose tensors have no names.
    pub fn weights_as_constants(mut self) -> Self {
        let constants = self.graph.initializer.drain(..).map(|mut tensor| {
            let (name, t) = (std::mem::take(&mut tensor.name), Some(Box::new(tensor)));
            constant(name, AttributeProto { t, ..AttributeProto::named("value") })
        });
        self.graph.node.splice(..0, constants);
        self
    }

    /// Adds nodes, one a line, as in `y z = Split x sizes axis=1`. An attribute is an integer, a
    /// list such as `1,2` or `1,`, a float with a point, or else text. `_` omits an input. An
    /// operator may follow its domain, as in `com.microsoft.Gelu`. `@name` refers to an attribute
    /// of the calling node.
    pub fn nodes(mut self, lines: &str) -> Self {
        for (outputs, call) in lines.lines().filter_map(|line| line.split_once(" = ")) {
            let mut words = call.split_whitespace();
            let operator = words.next().unwrap_or_default();
            let (domain, op_type) = operator.rsplit_once('.').unwrap_or(("", operator));
            let mut node = NodeProto {
                output: outputs.split_whitespace().map(Into::into).collect(),
                op_type: op_type.into(),
                domain: domain.into(),
                ..NodeProto::default()
            };
            for word in words {
                match word.split_once('=') {
                    Some((name, value)) => node.attribute.push(AttributeProto {
                        name: name.into(),
                        i: value.parse().unwrap_or_default(),
                        f: value.parse().unwrap_or_default(),
                        ints: value.split(',').filter_map(|item| item.parse().ok()).collect(),
                        floats: value.split(',').filter_map(|item| item.parse().ok()).collect(),
                        s: value.into(),
                        strings: value.split_terminator(',').map(Into::into).collect(),
                        ref_attr_name: value.strip_prefix('@').unwrap_or_default().into(),
                        ..AttributeProto::default()
                    }),
                    None => node.input.push(if word == "_" { String::new() } else { word.into() }),
                }
            }
            self.graph.node.push(node);
        }
        self
    }

    /// The model's bytes, with the named outputs.
    pub fn finish(mut self, outputs: &[&str]) -> Vec<u8> {
        let output = |name: &&str| ValueInfoProto { name: name.to_string(), r#type: None };
        self.graph.output = outputs.iter().map(output).collect();
        let opset_import = vec![OpsetProto { domain: String::new(), version: self.opset }];
        let (graph, functions) = (Some(self.graph), self.functions);
        ModelProto { ir_version: 8, graph, opset_import, functions }.encode_to_vec()
    }
}
