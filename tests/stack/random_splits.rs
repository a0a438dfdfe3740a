//! Serialising, lifting and cutting seeded random graphs.

use serigraph::device::suite::{Case, compare, random_case};
use serigraph::graph::passes::{expand, simplify};
use serigraph::graph::{Builder, Graph, Node, Op, Primitive, Value};
use serigraph::sharding::internal::lift_rows;
use serigraph::sharding::{
    AxisSplit, Balance, BatchSplit, LiftError, ShardingMethod, place_stages, serialize_batch,
};
use serigraph::{Tensor, TensorInfo};

#[test]
fn every_method_of_serialising_any_graph_keeps_its_answer() {
    let (mut combined, mut joined) = (0, 0);
    for seed in 0..1300 {
        let (case, mut rng) = (random_case(seed), fastrand::Rng::with_seed(seed));
        let graph = if rng.bool() { simplify(&case.graph).unwrap() } else { case.graph.clone() };
        let (rows, expected) = (case.inputs[0].shape()[0], case.evaluate().unwrap());
        let pieces = match rng.bool() {
            true => AxisSplit::by_size(rows, rng.usize(1..rows)).unwrap(),
            false => AxisSplit::into_parts(rows, rng.usize(2..=rows)).unwrap(),
        };
        let row_axis =
            |name: &serigraph::core::TensorId| (name.as_str() == "x0" || seed % 3 > 0).then_some(0);
        for method in
            [ShardingMethod::DynamicShard, ShardingMethod::StaticShard, ShardingMethod::Loop]
        {
            let new = serialize_batch(&graph, &pieces, method, row_axis, |_, _| false).unwrap();
            combined += usize::from(new.joins.iter().any(|join| join.partial.is_some()));
            joined += usize::from(new.joins.iter().any(|join| join.partial.is_none()));
            let actual = Case { graph: new.graph, ..case.clone() }.evaluate().unwrap();
            assert_eq!(compare(&actual, &expected), Ok(()), "{method:?} of seed {seed}");
        }
    }
    assert!(combined > 100 && joined > 500, "{combined} combined, {joined} joined");
}

fn with_rows(rows: usize, info: &TensorInfo) -> TensorInfo {
    TensorInfo::new(info.dtype(), [&[rows], info.shape()].concat()).unwrap()
}

/// `graph` with an axis of `rows` rows before those of its inputs and outputs. It reads the first.
fn behind_rows(graph: &Graph, rows: usize) -> Graph {
    let (mut b, mut values) = (Builder::new(), Vec::new());
    for node in graph.nodes() {
        values.push(match node.op() {
            Op::Input { name, info } => {
                let all = b.input(name.clone(), with_rows(rows, info)).unwrap();
                let first = b.slice_axis(all, 0, serigraph::graph::SliceAxis::range(0, 1));
                b.reshape(first.unwrap(), info.shape()).unwrap()
            }
            op => {
                let operands = Vec::from_iter(node.inputs().iter().map(|x| values[x.index()]));
                b.push(op.clone(), &operands).unwrap()
            }
        });
    }
    for output in graph.outputs() {
        let shape = with_rows(rows, graph.info(output.value));
        let value = b.broadcast(values[output.value.index()], shape.shape()).unwrap();
        b.output(output.name.clone(), value).unwrap();
    }
    b.finish()
}

/// The tensors of each row, as tensors of all the rows.
fn stacked(rows: &[Vec<Tensor>]) -> Vec<Tensor> {
    let stack = |at: usize| {
        let mut all = Tensor::zeros(with_rows(rows.len(), rows[0][at].info())).unwrap();
        all.bytes_mut()
            .copy_from_slice(&Vec::from_iter(rows.iter().map(|r| r[at].bytes())).concat());
        all
    };
    (0..rows[0].len()).map(stack).collect()
}

#[test]
fn a_lifted_graph_gives_each_row_its_own_answer_and_mixes_none() {
    let mut lifted = 0;
    for case in (0..1000).map(random_case) {
        let graph = expand(&case.graph, &|primitive| primitive != Primitive::Loop).unwrap();
        let single = simplify(&behind_rows(&graph, 1)).unwrap();
        let graph = match lift_rows(&single, &behind_rows(&graph, 3), 3) {
            Err(LiftError::Unsupported { .. }) => continue,
            outcome => simplify(&outcome.unwrap()).unwrap(),
        };
        // Each row has the same elements in another order, so indices stay in range.
        let rotated = |by: usize, x: &Tensor| {
            let (mut x, size) = (x.clone(), x.dtype().size());
            let by = by % x.info().elements().max(1);
            x.bytes_mut().rotate_left(by * size);
            x
        };
        let rows = [0, 1, 2].map(|by| Vec::from_iter(case.inputs.iter().map(|x| rotated(by, x))));
        let each = rows.clone().map(|inputs| Case { inputs, ..case.clone() }.evaluate().unwrap());
        assert!(BatchSplit::prove(&graph, 3, |_| Some(0)).is_ok(), "{}", case.name);
        let actual = Case { graph, inputs: stacked(&rows), ..case.clone() }.evaluate().unwrap();
        assert_eq!(compare(&actual, &stacked(&each)), Ok(()), "{}", case.name);
        lifted += 1;
    }
    assert!(lifted > 700, "only {lifted} graphs were lifted");
}

/// The time of the slowest stage for its share, if the `work` of `graph` is cut at `ends`.
fn slowest(graph: &Graph, work: &[&Node], ends: &[usize], shares: &[f32]) -> f64 {
    /// The result of work that `value` is, or only repeats.
    fn root(graph: &Graph, value: Value) -> Option<Value> {
        let node = graph.producer(value);
        let repeated = || node.inputs().first().and_then(|&x| root(graph, x));
        node.origin().placement.device.map(|_| value).or_else(repeated)
    }
    let crossing = |place: usize| {
        let read = |value| {
            work[place..].iter().flat_map(|n| n.inputs()).any(|&x| root(graph, x) == Some(value))
        };
        let sent =
            work[..place].iter().flat_map(|node| node.results()).filter(|&value| read(value));
        32 * sent.map(|value| graph.info(value).bytes() as u64).sum::<u64>()
    };
    let cost = |node: &&Node| {
        let written = if node.op().is_view() { 0 } else { graph.info(node.result()).elements() };
        graph.node_flops(node) + written as u64
    };
    let stages = [0].iter().chain(ends).zip(ends).zip(shares).map(|((&start, &end), &share)| {
        let own: u64 = work[start..end].iter().map(cost).sum();
        (own + crossing(start) + crossing(end)) as f64 / f64::from(share)
    });
    stages.fold(0.0, f64::max)
}

#[test]
fn the_stage_cut_of_a_small_graph_is_the_best_of_all() {
    let mut tried = 0;
    for seed in 0..400 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let shares = Vec::from_iter((0..rng.u8(2..=4)).map(|_| 0.5f32.powi(rng.i32(1..=3))));
        let graph = place_stages(&random_case(seed).graph, &shares, Balance::Time).unwrap();
        let device = |node: &Node| node.origin().placement.device;
        let work = Vec::from_iter(graph.nodes().iter().filter(|node| device(node).is_some()));
        let last = work.len();
        if !(shares.len()..=14).contains(&last) {
            continue;
        }
        let cuts =
            (0..1usize << (last - 1)).filter(|cuts| cuts.count_ones() as usize == shares.len() - 1);
        let times = cuts.map(|cuts| {
            let ends = (1..=last).filter(|end| *end == last || cuts >> (end - 1) & 1 == 1);
            slowest(&graph, &work, &Vec::from_iter(ends), &shares)
        });
        let end_of = |stage| work.partition_point(|node| device(node) <= Some(stage));
        let chosen = Vec::from_iter((0..shares.len() as u32).map(end_of));
        assert_eq!(
            Some(slowest(&graph, &work, &chosen, &shares)),
            times.reduce(f64::min),
            "seed {seed}"
        );
        tried += 1;
    }
    assert!(tried > 100, "only {tried} graphs were small enough");
}
