//! Runs a few nodes in each way that picks other kernels, against the reference.

use std::sync::Arc;

use serigraph::Profile;
use serigraph::core::Capabilities;
use serigraph::cpu::CpuBackend;
use serigraph::onnx::writer::ModelWriter;

use crate::support::{Inputs, builder, model, named, run_checked};

const OFF_CHIP: &str = "weightTensorLocationSettings.location.storage = 'OffChip'
weightTensorLocationSettings.minElementsForOffChip = 1";

pub(crate) fn model_of(nodes: &str, inputs: &Inputs<'_>, weights: &Inputs<'_>) -> Vec<u8> {
    let mut writer = ModelWriter::new(21);
    for (name, tensor) in inputs {
        let dims = Vec::from_iter(tensor.shape().iter().map(usize::to_string));
        let dims = Vec::from_iter(dims.iter().map(String::as_str));
        writer = writer.input(name, tensor.dtype(), &dims);
    }
    let writer = weights.iter().fold(writer, |writer, (name, tensor)| writer.weight(name, tensor));
    writer.nodes(nodes).finish(&["y"])
}

/// Checks the results in each way of running, and gives the kinds of the steps in the first.
#[track_caller]
pub(crate) fn checked(nodes: &str, inputs: &Inputs<'_>, weights: &Inputs<'_>) -> Vec<String> {
    let (bytes, mut profile) = (model_of(nodes, inputs, weights), Profile::new());
    let ways = [
        (Capabilities::all(), "threads = 1"),
        (Capabilities::all(), &format!("threads = 3\n{OFF_CHIP}")),
        (Capabilities::AVX2, "threads = 3\nconstantWeights = false"),
        (Capabilities::empty(), "threads = 2"),
    ];
    for (number, (allowed, options)) in ways.into_iter().enumerate() {
        println!("{nodes}\n{:?}\n{allowed:?}, {options}", inputs[0].1.info());
        let backend = Arc::new(CpuBackend::limited_to(allowed));
        let session = builder(options).backend(backend).build(model(&bytes)).unwrap();
        run_checked(&session, &bytes, inputs);
        if number == 0 {
            session.request(named(inputs)).profile(&mut profile).run().unwrap();
        }
    }
    profile.steps().iter().map(|step| step.kind.clone()).collect()
}

pub(crate) fn count(kinds: &[String], kind: &str) -> usize {
    kinds.iter().filter(|own| *own == kind).count()
}
