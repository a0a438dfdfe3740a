//! The Graphviz files that `dotChecks` asks for.

use std::collections::HashSet;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serigraph_compiler::Schedule;
use serigraph_device::{BufferId, Kernel, Place, Program, Step};
use serigraph_graph::{Graph, Op, Value};
use serigraph_onnx::internal::AtomicFile;
use serigraph_options::{ByteSize, SessionOptions};
use serigraph_sharding::{Port, Stage, Stages};

use crate::{Error, words};

/// Draws the graph as it was imported, and as it is planned.
pub fn draw_graphs(
    imported: &Graph,
    optimized: &Graph,
    options: &SessionOptions,
) -> Result<(), Error> {
    draw_forward(imported, optimized, options)?;
    // Inference adds no backward pass, so `Bwd0` shows what `Fwd1` does.
    draw_whole("Bwd0", optimized, options)
}

/// The same, for a graph that is yet to get its gradients.
pub fn draw_forward(
    imported: &Graph,
    optimized: &Graph,
    options: &SessionOptions,
) -> Result<(), Error> {
    draw_whole("Fwd0", imported, options)?;
    draw_whole("Fwd1", optimized, options)
}

/// Draws the stages of the largest micro-batch, before and after they are lowered.
pub fn draw_schedule<B>(schedule: &Schedule<B>, options: &SessionOptions) -> Result<(), Error> {
    draw_stages(&schedule.routes[0].split, &schedule.routes[0].programs, options)
}

/// Draws a training step's largest micro-batch with its gradients, as primitives and as steps.
pub fn draw_backward<B>(schedule: &Schedule<B>, options: &SessionOptions) -> Result<(), Error> {
    draw("Bwd0", options, || primitives(&schedule.routes[0].split))?;
    draw_schedule(schedule, options)
}

fn draw_whole(check: &str, graph: &Graph, options: &SessionOptions) -> Result<(), Error> {
    draw(check, options, || primitives(&Stages::whole(graph.clone())))
}

fn draw_stages<'a>(
    split: &Stages,
    programs: impl IntoIterator<Item = &'a Arc<Program>>,
    options: &SessionOptions,
) -> Result<(), Error> {
    draw("PreAlias", options, || primitives(split))?;
    draw("Final", options, || {
        let stages = split.stages.iter().zip(programs);
        stages.map(|(stage, program)| steps(split, stage, program)).collect()
    })
}

fn draw(
    check: &str,
    options: &SessionOptions,
    clusters: impl FnOnce() -> Vec<Cluster>,
) -> Result<(), Error> {
    if !options.draws_at(check) {
        return Ok(());
    }
    let path = Path::new(options.log_dir()).join(check).with_extension("dot");
    let text = Drawing { check, clusters: clusters(), options }.to_string();
    AtomicFile::write(&path, text.as_bytes()).map_err(|error| Error::Drawing { path, error })
}

/// A stage's operators.
struct Cluster {
    device: usize,
    operators: Vec<Operator>,
}

struct Operator {
    label: String,
    name: String,
    reads: Vec<Tensor>,
    writes: Vec<Tensor>,
}

enum Tensor {
    /// One that enters or leaves a stage, and is drawn once for all of them.
    Shared(Port, String),
    /// One of its stage's own, by its number there.
    Own(usize, String),
}

impl Tensor {
    fn shared(split: &Stages, port: Port, detail: impl fmt::Display) -> Self {
        let name = match port {
            Port::Input(position) => split.inputs.get(position),
            Port::Result(position) => split.outputs.get(position),
        };
        let name = name.map_or("between stages".into(), |name| words::name(name.as_str()));
        Self::Shared(port, format!("{name}\n{detail}"))
    }
}

fn primitives(split: &Stages) -> Vec<Cluster> {
    let cluster = |stage: &Stage| {
        let graph = &stage.graph;
        let mut ports = vec![None; graph.value_count()];
        for (output, &position) in graph.outputs().iter().zip(&stage.writes) {
            ports[output.value.index()] = Some(Port::Result(position));
        }
        for ((_, input), &port) in graph.inputs().iter().zip(&stage.reads) {
            ports[input.index()] = Some(port);
        }
        let tensor = |value: Value| {
            let (number, info) = (value.index(), graph.info(value));
            match (ports[number], graph.producer(value).op()) {
                (Some(port), _) => Tensor::shared(split, port, info),
                (_, Op::Parameter { name, .. }) => {
                    Tensor::Own(number, format!("{}\n{info}", words::name(name.as_str())))
                }
                (_, Op::Constant(_)) => Tensor::Own(number, format!("constant\n{info}")),
                _ => Tensor::Own(number, info.to_string()),
            }
        };
        let is_data =
            |op: &Op| matches!(op, Op::Input { .. } | Op::Parameter { .. } | Op::Constant(_));
        let operators = graph.nodes().iter().filter(|node| !is_data(node.op()));
        let operators = operators.map(|node| Operator {
            label: node.op().label(),
            name: words::name(&node.origin().name),
            reads: node.inputs().iter().copied().map(tensor).collect(),
            writes: node.results().map(tensor).collect(),
        });
        Cluster { device: stage.device, operators: operators.collect() }
    };
    split.stages.iter().map(cluster).collect()
}

fn steps(split: &Stages, stage: &Stage, program: &Program) -> Cluster {
    let tensor = |&id: &BufferId| {
        let buffer = &program.buffers()[id.0];
        let size = ByteSize::new(buffer.bytes as u64);
        let weight = |at: usize| words::name(words::weight_name(&program.weights()[at]));
        let label = match (&buffer.place, program.arena_range(id)) {
            (&Place::Input(at), _) => return Tensor::shared(split, stage.reads[at], size),
            (&Place::Output(at), _) => {
                return Tensor::shared(split, Port::Result(stage.writes[at]), size);
            }
            (&Place::Weight(at), _) => format!("{}\n{size}", weight(at)),
            (&Place::Remote(at), _) => format!("{}\n{size} off chip", weight(at)),
            (Place::Constant(_), _) => format!("constant\n{size}"),
            (Place::InOutput(_), _) => format!("{size} in an output"),
            (_, Some(range)) => format!("{size} at {}", range.start),
            (_, None) => format!("{size} off chip"),
        };
        Tensor::Own(id.0, label)
    };
    let operator = |step: &Step| Operator {
        label: match &step.kernel {
            Kernel::Primitive(op, _) => op.label(),
            Kernel::Custom(_) => format!("Kernel, {}", words::flops(step.flops)),
            other => format!("{other:?}"),
        },
        name: words::name(&step.origin.name),
        reads: step.reads.iter().map(tensor).collect(),
        writes: step.writes.iter().map(tensor).collect(),
    };
    Cluster { device: stage.device, operators: program.steps().iter().map(operator).collect() }
}

struct Drawing<'a> {
    check: &'a str,
    clusters: Vec<Cluster>,
    options: &'a SessionOptions,
}

/// A label that Graphviz shows as it is, though it reads entities and backslashes in one.
fn quoted(text: &str) -> String {
    let text = text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
    format!("\"{}\"", text.replace('\n', "\\n"))
}

impl fmt::Display for Drawing<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { check, clusters, options } = self;
        let total: usize = clusters.iter().map(|cluster| cluster.operators.len()).sum();
        let drawn = options.first_dot_op()..options.final_dot_op().min(total);
        writeln!(f, "digraph {check} {{")?;
        writeln!(f, "label=\"{check}: {} of {total} operators\" labelloc=t", drawn.len())?;
        let (mut numbers, mut declared, mut edges) = (0.., HashSet::new(), String::new());
        for (stage, Cluster { device, operators }) in clusters.iter().enumerate() {
            if clusters.len() > 1 {
                writeln!(f, "subgraph cluster{stage} {{ label=\"stage {stage}, device {device}\"")?;
            }
            let numbered = operators.iter().zip(&mut numbers);
            for (operator, number) in numbered.filter(|(_, number)| drawn.contains(number)) {
                let mut label = format!("{number}: {}", operator.label);
                if options.dot_op_names() {
                    label = format!("{label}\n{}", operator.name);
                }
                writeln!(f, "op{number} [shape=box style=filled label={}]", quoted(&label))?;
                for (position, tensor) in operator.reads.iter().chain(&operator.writes).enumerate()
                {
                    let (id, label) = match tensor {
                        Tensor::Shared(Port::Input(at), label) => (format!("input{at}"), label),
                        Tensor::Shared(Port::Result(at), label) => (format!("result{at}"), label),
                        Tensor::Own(at, label) => (format!("tensor{stage}_{at}"), label),
                    };
                    // An edge inside a cluster would draw both of its ends into it.
                    edges += &match position < operator.reads.len() {
                        true => format!("{id} -> op{number}\n"),
                        false => format!("op{number} -> {id}\n"),
                    };
                    if declared.insert(id.clone()) {
                        writeln!(f, "{id} [label={}]", quoted(label))?;
                    }
                }
            }
            if clusters.len() > 1 {
                writeln!(f, "}}")?;
            }
        }
        writeln!(f, "{edges}}}")
    }
}
