//! The crate, through its public API. Expected values are worked out by hand.

mod accuracy;
mod damage;
mod editing;
mod files;
mod importing;
mod limits;
mod metadata;
mod mutations;
mod nesting;
mod operators;
mod ordering;
mod other_domains;
mod parameters;
mod saving;
#[path = "../../../serigraph-graph/tests/graph/table.rs"]
mod table;
mod trainable;

use std::error::Error;

use serigraph_core::Tensor;
use serigraph_graph::passes::{fold_parameters, recognize, simplify};
use serigraph_graph::reference::evaluate;
use serigraph_onnx::writer::ModelWriter;
use serigraph_onnx::{Given, Imported, Model};

type Outcome<T> = Result<T, Box<dyn Error>>;

/// A model of `nodes`, separated by `;`. Its inputs `a`, `b`, … have the types of `inputs`.
fn writer(opset: i64, nodes: &str, inputs: &str) -> ModelWriter {
    let declare = |writer: ModelWriter, (text, name): (&str, char)| {
        let info = table::info(text);
        writer.input(&name.to_string(), info.dtype(), &vec!["n"; info.rank()])
    };
    let writer = inputs.split_terminator(';').zip('a'..).fold(ModelWriter::new(opset), declare);
    writer.nodes(&nodes.replace(';', "\n"))
}

/// The model whose outputs are its last node's.
fn model(writer: ModelWriter) -> Outcome<Model> {
    let outputs = writer.graph.node.last().unwrap().output.clone();
    Ok(Model::from_bytes(writer.finish(&outputs.iter().map(String::as_str).collect::<Vec<_>>()))?)
}

fn import(model: &Model, inputs: &str) -> Outcome<Imported> {
    let inputs = table::tensors(inputs);
    Ok(model.import(&inputs.iter().map(|x| Given::Values(x.view())).collect::<Vec<_>>())?)
}

/// The model's outputs, which must be the same after the rewrites.
fn run(model: &Model, inputs: &str) -> Outcome<Vec<Tensor>> {
    let (graph, inputs) = (import(model, inputs)?.graph, table::tensors(inputs));
    let views: Vec<_> = inputs.iter().map(Tensor::view).collect();
    let outputs = evaluate(&graph, model.weights(), &views)?;
    let rewritten =
        recognize(simplify(&fold_parameters(graph.clone(), model.weights(), |_, _| true)?)?)?;
    table::close(&evaluate(&rewritten, model.weights(), &views)?, &outputs, 4.0)?;
    Ok(outputs)
}
