//! Fusion groups.

use serigraph_graph::UnaryOp::{Exp, Neg, Tanh};
use serigraph_graph::passes::{Fusion, fusion_groups};
use serigraph_graph::{Graph, Node, Op};

use crate::expression::{Formula, graph, graph_of};
use crate::table::{Verdict, each, same};

fn role(node: &Node) -> Fusion {
    match node.op() {
        Op::MatMul => Fusion::Anchor,
        op if op.is_elementwise() => Fusion::Member,
        _ => Fusion::Alone,
    }
}

#[test]
fn groups_are_as_large_as_allowed() {
    let rows: [(Formula, usize, &str); 10] = [
        (|x| x[0].map(Exp).map(Neg) + x[0].map(Tanh), 9, "Exp Neg Tanh Add"),
        (|x| x[0].map(Exp).map(Neg).map(Tanh), 2, "Exp | Neg Tanh"),
        (|x| x[0].map(Exp).map(Neg), 0, "Exp | Neg"),
        (|x| [x[0].map(Exp)].map(|e| e.map(Neg) + e)[0], 9, "Exp Neg Add"),
        (|x| [x[0].map(Exp)].map(|e| e.transpose(&[1, 0]) + e)[0], 9, "Exp | Transpose | Add"),
        (|x| x[0].map(Exp).matmul(x[0]).map(Neg), 9, "Exp | MatMul Neg"),
        (|x| [x[0].map(Exp)].map(|e| e.matmul(x[0]) + e)[0], 9, "Exp | MatMul Add"),
        (|x| x[0].matmul(x[0]) + x[0].matmul(x[0]), 9, "MatMul | MatMul Add"),
        (
            |x| x[0].matmul(x[0]).map(Neg) + x[0].matmul(x[0]).map(Exp),
            9,
            "MatMul Neg | MatMul Exp Add",
        ),
        (|x| x[0].map(Exp).then_stage(1).map(Neg).map(Tanh), 9, "Exp | Neg Tanh"),
    ];
    each(&rows, |&(formula, max_nodes, want)| {
        let graph = graph("[2,2]", formula);
        let text =
            |nodes: &[&Node]| nodes.iter().map(|n| n.op().label()).collect::<Vec<_>>().join(" ");
        let groups: Vec<_> =
            fusion_groups(&graph, max_nodes, role)[1..].iter().map(|nodes| text(nodes)).collect();
        same(groups.join(" | ").as_str(), want)
    });
}

/// Runs the groups in order, as a backend would, with only each one's last result kept.
fn invariants(graph: &Graph, max_nodes: usize) -> Verdict {
    let groups = fusion_groups(graph, max_nodes, role);
    let mut all: Vec<_> = groups.concat();
    all.sort_by_key(|node| node.result());
    same(all, graph.nodes().iter().collect())?;
    let mut kept = Vec::new();
    for group in &groups {
        let last = group[group.len() - 1];
        let count = |wanted| group.iter().filter(|node| role(node) == wanted).count();
        let alone = count(Fusion::Alone) == 0 || group.len() == 1;
        same((group.len() <= max_nodes, count(Fusion::Anchor) <= 1, alone), (true, true, true))?;
        for (i, node) in group.iter().enumerate() {
            same(graph.shape(node.result()), graph.shape(last.result()))?;
            same(node.origin().placement, last.origin().placement)?;
            let near = if role(node) == Fusion::Member { &group[..i] } else { &[] };
            let ready = |x| kept.contains(x) || near.iter().any(|node| node.result() == *x);
            same(node.inputs().iter().find(|&x| !ready(x)), None)?;
        }
        kept.push(last.result());
    }
    same(graph.outputs().iter().find(|output| !kept.contains(&output.value)), None)
}

#[test]
fn invariants_hold_for_seeded_graphs() {
    each(&Vec::from_iter(0..300), |&seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let graph = graph_of("[2,2]", |x| {
            let mut values = x.to_vec();
            for _ in 0..20 {
                let [a, b] = [(); 2]
                    .map(|()| values[rng.usize(values.len().saturating_sub(3)..values.len())]);
                values.push(match rng.u8(..8) {
                    0 => a.matmul(b),
                    1 => a - b.sum(&[0]).map(Neg),
                    2 => a.then_stage(rng.u32(..2)).map(Neg),
                    3 | 4 => a.map(Exp),
                    _ => a + b,
                });
            }
            vec![values[20], values[rng.usize(..20)]]
        });
        invariants(&graph, rng.usize(1..8))
    });
}
