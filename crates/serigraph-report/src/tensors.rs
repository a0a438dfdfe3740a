//! A plan's weights, and its largest other tensors.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use serigraph_compiler::Route;
use serigraph_core::TensorInfo;
use serigraph_device::{Kernel, Place};
use serigraph_runtime::words::weight_name;
use serigraph_sharding::Port;

/// How many count as the largest.
pub(super) const LARGEST: usize = 10;

#[derive(Clone, Debug)]
pub(super) struct Listed {
    /// Its own, or that of the node that makes it.
    pub(super) name: String,
    /// Where it is kept.
    pub(super) kind: &'static str,
    pub(super) bytes: u64,
    /// A kernel's own buffer has none.
    pub(super) info: Option<TensorInfo>,
    pub(super) device: usize,
}

/// Both lists start with the largest.
#[derive(Clone, Debug)]
pub(super) struct Tensors {
    /// Each weight on each device that reads it.
    pub(super) weights: Vec<Listed>,
    /// The [`LARGEST`] of one micro-batch's tensors.
    pub(super) activations: Vec<Listed>,
}

impl Tensors {
    pub(super) fn new(route: &Route) -> Self {
        let split = &route.split;
        let (mut weights, mut activations, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        for (stage, program) in split.stages.iter().zip(&route.programs) {
            let (graph, device) = (&stage.graph, stage.device);
            let results = graph.nodes().iter().map(|node| (node, graph.info(node.result())));
            let infos: HashMap<_, _> =
                results.rev().map(|(n, info)| ((&*n.origin().name, info.bytes()), info)).collect();
            let (mut makers, mut whole) = (HashMap::new(), HashSet::new());
            for step in program.steps() {
                makers.extend(step.writes.iter().map(|id| (id.0, step)));
                let by_rows = |id| step.sparse_reads.contains(id) && step.piece_bytes == 0;
                let dense = step.reads.iter().filter(|&id| !by_rows(id));
                whole.extend(dense.map(|id| id.0));
            }
            for (id, buffer) in program.buffers().iter().enumerate() {
                let listed = |name: &str, kind, info: Option<&TensorInfo>| {
                    let (name, bytes) = (name.into(), buffer.bytes as u64);
                    Listed { name, kind, bytes, info: info.cloned(), device }
                };
                let made = |kind| {
                    let step = makers
                        .get(&id)
                        .filter(|step| !matches!(step.kernel, Kernel::Load | Kernel::Reload))?;
                    let name = &*step.origin.name;
                    Some(listed(name, kind, infos.get(&(name, buffer.bytes)).copied()))
                };
                match buffer.place {
                    Place::Weight(at) | Place::Remote(at) => {
                        let spec = &program.weights()[at];
                        let kind = match buffer.place {
                            Place::Weight(_) => "resident",
                            _ if whole.contains(&id) => "streamed",
                            _ => "read by rows",
                        };
                        if seen.insert((device, spec)) {
                            weights.push(listed(weight_name(spec), kind, spec.info()));
                        }
                    }
                    Place::Input(at) => {
                        if let Port::Input(position) = stage.reads[at] {
                            let info = graph.info(graph.inputs()[at].1);
                            let name = split.inputs[position].as_str();
                            activations.push(listed(name, "input", Some(info)));
                        }
                    }
                    Place::Output(at) => {
                        let info = &split.results[stage.writes[at]];
                        activations.extend(match split.outputs.get(stage.writes[at]) {
                            Some(name) => Some(listed(name.as_str(), "output", Some(info))),
                            None => made("between stages"),
                        });
                    }
                    Place::Arena => activations.extend(made("in the arena")),
                    Place::Constant(_) | Place::InOutput(_) => {}
                    _ => activations.extend(made("off chip")),
                }
            }
        }
        for list in [&mut weights, &mut activations] {
            list.sort_by_key(|tensor| Reverse(tensor.bytes));
        }
        activations.truncate(LARGEST);
        Self { weights, activations }
    }
}
