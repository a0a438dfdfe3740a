//! Damages models and imports them. The seeded tests and `tests/fuzz` share it.

use std::sync::LazyLock;

use fastrand::Rng;
use serigraph_core::{OnnxDType, Scalar, Tensor, TensorInfo};
use serigraph_graph::passes::{recognize, simplify};
use serigraph_graph::reference::evaluate;
use serigraph_onnx::proto::{AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto};
use serigraph_onnx::{Dim, Given, Model, TensorSpec};

/// The elements and operations of a model that is quick to run.
const SMALL: u64 = 1 << 16;

const INT64: i32 = 7;

static OPERATORS: LazyLock<Vec<&str>> = LazyLock::new(|| {
    let manual = include_str!("../../../../docs/reference/operators.md");
    let rows = manual.lines().skip_while(|line| !line.starts_with("| Family")).skip(2);
    rows.map_while(|row| row.split('|').nth(2))
        .flat_map(|cell| cell.split(','))
        .map(str::trim)
        .collect()
});

fn integer(rng: &mut Rng, old: i64) -> i64 {
    match rng.u8(..8) {
        0..3 => rng.i64(-2..5),
        3 => old.wrapping_add(rng.i64(-1..=1)),
        4 => old.wrapping_neg(),
        5 => rng.choice([i64::MIN, i64::MIN + 1, i64::MAX]).unwrap(),
        _ => (1 << rng.u8(..63)) - rng.i64(0..2),
    }
}

fn float(rng: &mut Rng) -> f32 {
    rng.choice([0.0, -1.0, 0.5, 3.0, 1e-30, 1e9, 1e30, f32::INFINITY, f32::NEG_INFINITY, f32::NAN])
        .unwrap()
}

fn pick<'a, T>(rng: &mut Rng, items: &'a mut [T]) -> Option<&'a mut T> {
    rng.choice(items)
}

/// Drops, repeats, swaps or changes an item.
fn list<T: Clone + Default>(rng: &mut Rng, items: &mut Vec<T>, change: impl Fn(&mut Rng, &mut T)) {
    if items.is_empty() {
        items.push(T::default());
    }
    let [at, other] = [(); 2].map(|()| rng.usize(..items.len()));
    match rng.u8(..12) {
        0 => drop(items.remove(at)),
        1 => items.insert(other, items[at].clone()),
        2 => items.swap(at, other),
        3 => items.iter_mut().for_each(|item| change(rng, item)),
        _ => change(rng, &mut items[at]),
    }
}

fn integers(rng: &mut Rng, items: &mut Vec<i64>) {
    list(rng, items, |rng, item| *item = integer(rng, *item));
}

fn tensor(rng: &mut Rng, tensor: &mut TensorProto) {
    let mut bytes = tensor.raw_data.to_vec();
    match rng.u8(..8) {
        0 => tensor.data_type = rng.i32(1..17),
        1 | 2 => integers(rng, &mut tensor.dims),
        _ if tensor.data_type == INT64 => {
            let mut values = bytes.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect();
            integers(rng, &mut values);
            if let [len] = &mut tensor.dims[..] {
                *len = values.len() as i64;
            }
            bytes = values.into_iter().flat_map(i64::to_le_bytes).collect();
        }
        _ => pick(rng, bytes.as_chunks_mut().0)
            .into_iter()
            .for_each(|x| *x = float(rng).to_le_bytes()),
    }
    // Data of the wrong length would be refused at once.
    let size = OnnxDType::from_wire(tensor.data_type).and_then(OnnxDType::size).unwrap_or(1);
    let len = tensor.dims.iter().fold(size as u64, |len, &dim| len.saturating_mul(dim as u64));
    bytes.resize(len.min(4096) as usize, 0);
    tensor.raw_data = bytes.into();
}

fn attribute(rng: &mut Rng, attribute: &mut AttributeProto) {
    match (&mut attribute.g, &mut attribute.t) {
        (Some(body), _) => graph(rng, body),
        (_, Some(value)) => tensor(rng, value),
        _ => {
            (attribute.i, attribute.f) = (integer(rng, attribute.i), float(rng));
            integers(rng, &mut attribute.ints);
            list(rng, &mut attribute.floats, |rng, item| *item = float(rng));
        }
    }
}

fn nodes(rng: &mut Rng, nodes: &mut Vec<NodeProto>) {
    let names = nodes.iter().flat_map(|node| node.input.iter().chain(&node.output));
    let names = Vec::from_iter(names.cloned().chain([String::new()]));
    let rename = |rng: &mut Rng, name: &mut String| name.clone_from(rng.choice(&names).unwrap());
    list(rng, nodes, |rng, node| match rng.u8(..10) {
        0 => node.op_type = rng.choice(&*OPERATORS).unwrap().to_string(),
        1 => list(rng, &mut node.output, |_, name| name.push('2')),
        2 | 3 => list(rng, &mut node.input, rename),
        _ => list(rng, &mut node.attribute, attribute),
    });
}

fn graph(rng: &mut Rng, graph: &mut GraphProto) {
    match rng.u8(..10) {
        0..3 if !graph.initializer.is_empty() => list(rng, &mut graph.initializer, tensor),
        3..6 => {
            let input = pick(rng, &mut graph.input).and_then(|input| input.r#type.as_mut());
            let Some(declared) = input.and_then(|of| of.tensor_type.as_mut()) else { return };
            match &mut declared.shape {
                Some(shape) if rng.u8(..6) > 0 => list(rng, &mut shape.dim, |rng, dim| {
                    dim.dim_value = Some(integer(rng, dim.dim_value.unwrap_or(1)));
                }),
                _ => declared.elem_type = rng.i32(1..17),
            }
        }
        _ => nodes(rng, &mut graph.node),
    }
}

/// Makes a few changes that keep `model` well formed as a file, so that they reach the operators.
pub(crate) fn mutate(rng: &mut Rng, model: &mut ModelProto) {
    for _ in 0..rng.u8(1..4) {
        match (rng.u8(..20), pick(rng, &mut model.functions)) {
            (0, _) => {
                model.opset_import.iter_mut().for_each(|opset| opset.version = rng.i64(7..30))
            }
            (1..8, Some(function)) => nodes(rng, &mut function.node),
            _ => graph(rng, model.graph.get_or_insert_default()),
        }
    }
}

/// Imports and rewrites a model. If that goes well and it is small, it is run too, and returned
/// with its inputs.
pub(crate) fn exercise(bytes: &[u8]) -> Option<(Model, Vec<Tensor>)> {
    let model = Model::from_bytes(bytes.into()).ok()?;
    let info = |spec: &TensorSpec| {
        let size = |dim: &Dim| if let Dim::Fixed(size) = dim { *size } else { 2 };
        TensorInfo::new(spec.dtype(), Vec::from_iter(spec.dims()?.iter().map(size))).ok()
    };
    let infos: Vec<_> = model.inputs().iter().map(info).collect::<Option<_>>()?;
    let small = infos.iter().take_while(|info| info.elements() as u64 <= SMALL).take(64);
    let made =
        small.map(|info| Tensor::from_fn(info.clone(), |i| Scalar::Int((i as i128 + 1) % 3)));
    let inputs: Vec<_> = made.collect::<Result<_, _>>().ok()?;
    let views = Vec::from_iter(inputs.iter().map(Tensor::view));
    let shapes = infos[inputs.len()..].iter().cloned().map(Given::Shape);
    let given = Vec::from_iter(views.iter().cloned().map(Given::Values).chain(shapes));
    let graph = model.import(&given).ok()?.graph;
    let rewritten = simplify(&graph).and_then(recognize);
    let rewritten = rewritten.expect("a graph that was imported can be rewritten");
    let sizes = graph.nodes().iter().map(|node| graph.info(node.result()).elements() as u64);
    if sizes.fold(graph.flops(), u64::saturating_add) > SMALL {
        return None;
    }
    evaluate(&rewritten, model.weights(), &views).ok()?;
    drop(given);
    drop(views);
    Some((model, inputs))
}
