//! What the tests share.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use serigraph::cpu::CpuBackend;
use serigraph::device::suite::compare;
use serigraph::device::{
    Backend, BackendError, Context, Environment, LoadedProgram, Lowered, Program, WeightSpec,
};
use serigraph::graph::{Graph, Primitive, SharedBytes, Weights, reference};
use serigraph::onnx::Given;
use serigraph::onnx::proto::{GraphProto, ValueInfoProto};
use serigraph::onnx::writer::ModelWriter;
use serigraph::options::Effect;
use serigraph::{Model, Plan, Session, SessionBuilder, SessionOptions, Tensor};

pub(crate) type Inputs<'a> = [(&'a str, Tensor)];

pub(crate) fn builder(options: &str) -> SessionBuilder {
    Session::builder()
        .environment(Environment::default())
        .options(SessionOptions::from_toml(options).unwrap())
}

pub(crate) fn model(bytes: &[u8]) -> Model {
    Model::from_bytes(bytes.to_vec()).unwrap()
}

pub(crate) fn session(bytes: &[u8], options: &str) -> Session {
    builder(options).build(model(bytes)).unwrap()
}

/// The graph of `writer` as a subgraph, with these inputs and outputs.
pub(crate) fn subgraph(inputs: &[&str], writer: ModelWriter, outputs: &[&str]) -> GraphProto {
    let values = |names: &[&str]| {
        names.iter().map(|&name| ValueInfoProto { name: name.into(), r#type: None }).collect()
    };
    GraphProto { input: values(inputs), output: values(outputs), ..writer.graph }
}

/// Puts `graphs` into the first attributes of the last node.
pub(crate) fn holding<const N: usize>(
    mut writer: ModelWriter,
    graphs: [GraphProto; N],
) -> ModelWriter {
    let attributes = &mut writer.graph.node.last_mut().unwrap().attribute;
    attributes.iter_mut().zip(graphs).for_each(|(slot, graph)| slot.g = Some(Box::new(graph)));
    writer
}

/// Floats within ±1 that differ from tensor to tensor and from row to row.
pub(crate) fn floats(shape: &[usize]) -> Tensor {
    let count = shape.iter().product();
    let phase = shape.iter().fold(0.0, |phase, &len| phase * 1.7 + len as f64);
    Tensor::new(
        shape,
        (0..count).map(|i: usize| (phase + (i * i % 1009) as f64).sin() as f32).collect(),
    )
    .unwrap()
}

pub(crate) fn ints(shape: &[usize], values: &[i64]) -> Tensor {
    Tensor::new(shape, values.to_vec()).unwrap()
}

pub(crate) fn scalar(value: f32) -> Tensor {
    Tensor::new([], vec![value]).unwrap()
}

pub(crate) fn named<'a>(inputs: &'a Inputs<'a>) -> impl Iterator<Item = (&'a str, &'a Tensor)> {
    inputs.iter().map(|(name, tensor)| (*name, tensor))
}

/// Runs `session`, and holds its outputs against the plain evaluation of the unsplit, unoptimised
/// model. The inputs must be in the model's order.
#[track_caller]
pub(crate) fn run_checked(session: &Session, bytes: &[u8], inputs: &Inputs<'_>) -> Plan {
    let model = model(bytes);
    let views: Vec<_> = inputs.iter().map(|(_, tensor)| tensor.view()).collect();
    let given: Vec<_> = views.iter().cloned().map(Given::Values).collect();
    let expected =
        reference::evaluate(&model.import(&given).unwrap().graph, model.weights(), &views).unwrap();
    let actual: Vec<_> =
        session.run(named(inputs)).unwrap().into_iter().map(|(_, tensor)| tensor).collect();
    compare(&actual, &expected).unwrap();
    session.prepare(named(inputs)).unwrap()
}

/// The CPU backend, keeping a record of what it is asked.
#[derive(Default)]
pub(crate) struct Spy {
    cpu: CpuBackend,
    pub(crate) lowered: Mutex<Vec<Graph>>,
    pub(crate) packed: Mutex<Vec<WeightSpec>>,
    pub(crate) packing_threads: Mutex<HashSet<ThreadId>>,
    pub(crate) refuses: Option<&'static str>,
    before_lowering: Option<Box<Hook>>,
}

type Hook = dyn Fn(&Graph) + Send + Sync;

impl Spy {
    pub(crate) fn refusing(option: &'static str) -> Self {
        Self { refuses: Some(option), ..Self::default() }
    }

    pub(crate) fn before_lowering(hook: impl Fn(&Graph) + Send + Sync + 'static) -> Self {
        Self { before_lowering: Some(Box::new(hook)), ..Self::default() }
    }

    pub(crate) fn on(bytes: &[u8], options: &str) -> (Session, Arc<Self>) {
        let spy = Arc::new(Self::default());
        (builder(options).backend(spy.clone()).build(model(bytes)).unwrap(), spy)
    }

    pub(crate) fn programs(&self) -> usize {
        self.lowered.lock().unwrap().len()
    }
}

impl Backend for Spy {
    fn name(&self) -> &str {
        "spy"
    }

    fn version(&self) -> &str {
        self.cpu.version()
    }

    fn supports(&self, primitive: Primitive) -> bool {
        self.cpu.supports(primitive)
    }

    fn option_effect(&self, key: &str) -> Option<Effect> {
        (self.refuses == Some(key)).then_some(Effect::NotSupported("the spy says so"))
    }

    fn lower(&self, graph: &Graph, context: Context<'_>) -> Result<Lowered, BackendError> {
        self.before_lowering.iter().for_each(|hook| hook(graph));
        self.lowered.lock().unwrap().push(graph.clone());
        self.cpu.lower(graph, context)
    }

    fn pack(
        &self,
        spec: &WeightSpec,
        weights: &Weights,
        packed: &mut [u8],
    ) -> Result<(), BackendError> {
        self.packed.lock().unwrap().push(spec.clone());
        self.packing_threads.lock().unwrap().insert(thread::current().id());
        self.cpu.pack(spec, weights, packed)
    }

    fn load(
        &self,
        program: Arc<Program>,
        weights: Vec<SharedBytes>,
        context: Context<'_>,
    ) -> Result<Box<dyn LoadedProgram>, BackendError> {
        self.cpu.load(program, weights, context)
    }
}
