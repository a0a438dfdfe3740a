//! Every transform keeps the answer of seeded random graphs.

use std::collections::BTreeSet;

use serigraph::Tensor;
use serigraph::cpu::CpuBackend;
use serigraph::device::suite::{Case, compare, random_case, run_program};
use serigraph::device::{
    Backend, Context, DeviceManager, DeviceRequest, Environment, ReferenceBackend, Worker,
};
use serigraph::engine_options::EngineOptions;
use serigraph::graph::passes::{expand, fold_parameters, recognize, simplify};
use serigraph::graph::{Graph, Op, Primitive, SliceAxis, reference};
use serigraph::options::SessionOptions;
use serigraph::sharding::{AxisSplit, BatchSplit, ShardingPlan};
use serigraph_compiler::{Compiler, arena_lower_bound};

const SEEDS: std::ops::Range<u64> = 0..2000;

#[track_caller]
fn assert_same_answer(case: &Case, graph: Graph, pass: &str) {
    let rewritten = Case { graph, ..case.clone() };
    let verdict = compare(&rewritten.evaluate().unwrap(), &case.evaluate().unwrap());
    assert_eq!(verdict, Ok(()), "{pass} of {}", case.name);
}

#[test]
fn the_generator_reaches_every_primitive_of_a_model() {
    let used = |seed| {
        random_case(seed).graph.nodes().iter().map(|node| node.op().primitive()).collect::<Vec<_>>()
    };
    let seen: BTreeSet<_> = (0..300).flat_map(used).collect();
    let missing: Vec<_> =
        Primitive::ALL.iter().filter(|primitive| !seen.contains(primitive)).collect();
    let missing = Vec::from_iter(missing.into_iter().filter(|primitive| !primitive.is_gradient()));
    // The suite has fixed cases for these.
    let fixed = [
        Primitive::Checked,
        Primitive::QuantizedMatMul,
        Primitive::BitCast,
        Primitive::Recurrent,
        Primitive::TreeEnsemble,
        Primitive::Quantize,
        Primitive::QuantizationScale,
        Primitive::QuantizationZero,
        Primitive::QuantizedConv,
        Primitive::MaskedAttention,
        Primitive::Fourier,
        Primitive::BlockMatMul,
        Primitive::CachedAttention,
    ];
    assert_eq!(missing, Vec::from_iter(&fixed));
}

#[test]
fn passes_keep_the_answer() {
    for case in SEEDS.map(random_case) {
        let folded = fold_parameters(case.graph.clone(), &case.weights, |_, _| true).unwrap();
        assert_same_answer(&case, simplify(&folded).unwrap(), "folding");
        let expanded = simplify(&expand(&case.graph, &|_| false).unwrap()).unwrap();
        assert_same_answer(&case, recognize(expanded.clone()).unwrap(), "recognition");
        assert_same_answer(&case, expanded, "expansion");
    }
}

/// `tensor`'s part of a shard, as `plan` cuts it.
fn part(plan: &ShardingPlan, name: &str, tensor: &Tensor, shard: usize) -> Tensor {
    let Some(info) = plan.info(name) else { return tensor.clone() };
    let mut axes: Vec<_> = tensor.shape().iter().map(|&len| SliceAxis::range(0, len)).collect();
    let range = info.shard_range(shard).unwrap();
    axes[info.axis().unwrap()] = SliceAxis::range(range.start, range.len());
    let mut part = Tensor::zeros(info.shard_info(shard).unwrap()).unwrap();
    reference::apply(&Op::Slice(axes), &[(tensor.info(), tensor.bytes())], part.bytes_mut())
        .unwrap();
    part
}

#[test]
fn each_shard_of_a_proved_split_gives_its_part_of_the_whole_answer() {
    let (mut split, mut offset) = (0, 0);
    for (seed, case) in SEEDS.map(|seed| (seed as usize, random_case(seed))) {
        let graph = if seed % 2 == 0 { simplify(&case.graph).unwrap() } else { case.graph.clone() };
        let rows = case.inputs[0].shape()[0];
        // Some inputs are shared, so that what does not depend on the rows has to be cut to fit.
        let row_axis =
            |name: &serigraph::core::TensorId| (name.as_str() == "x0" || seed % 3 > 0).then_some(0);
        let Ok(proof) = BatchSplit::prove(&graph, rows, row_axis) else { continue };
        let cut = AxisSplit::by_size(rows, 1 + seed % (rows - 1)).unwrap();
        let (input_plan, output_plan) =
            (proof.input_plan(&cut).unwrap(), proof.output_plan(&cut).unwrap());
        let whole = Case { graph: graph.clone(), ..case.clone() }.evaluate().unwrap();
        for (shard, range) in cut.ranges().enumerate() {
            let inputs = graph.inputs().iter().zip(&case.inputs);
            let mut inputs: Vec<_> =
                inputs.map(|((name, _), x)| part(&input_plan, name.as_str(), x, shard)).collect();
            let shard_graph = proof.shard_graph(range.len()).unwrap();
            if shard_graph.inputs().len() > inputs.len() {
                inputs.push(Tensor::new([], vec![range.start as i64]).unwrap());
                offset += usize::from(shard == 0);
            }
            let actual = Case { graph: shard_graph, inputs, ..case.clone() }.evaluate().unwrap();
            let outputs = graph.outputs().iter().zip(&whole);
            let expected: Vec<_> = outputs
                .map(|(output, y)| part(&output_plan, output.name.as_str(), y, shard))
                .collect();
            assert_eq!(actual, expected, "shard {shard} of {}", case.name);
        }
        split += 1;
    }
    assert!(split > 500 && offset > 50, "only {split} graphs split, {offset} with an offset");
}

#[test]
fn each_backend_keeps_the_answer_in_the_compilers_layout() {
    let device = DeviceManager::new(Environment::default()).acquire(&DeviceRequest::new()).unwrap();
    let options = SessionOptions::default();
    let engine = EngineOptions::derive(&options, device.target()).unwrap();
    let (context, mut worker) = (Context::new(&device, &options, &engine), Worker::new());
    for case in SEEDS.map(random_case) {
        let expected = case.evaluate().unwrap();
        for backend in [&CpuBackend::new() as &dyn Backend, &ReferenceBackend::new()] {
            let program = Compiler::new(backend, context).compile(&case.graph);
            let program = program.unwrap_or_else(|error| panic!("{}: {error}", case.name));
            assert!(arena_lower_bound(&program) <= program.arena_bytes(), "{}", case.name);
            let actual = run_program(backend, program, &case, context, &mut worker).unwrap();
            assert_eq!(compare(&actual, &expected), Ok(()), "{} on {}", case.name, backend.name());
        }
    }
}
