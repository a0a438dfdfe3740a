//! Matrices that 16 bits hold exactly, and near misses.

use serigraph_core::DType::{BF16, F16};
use serigraph_core::Tensor;
use serigraph_graph::passes::numerics::halve_exact_weights;
use serigraph_graph::{Op, Weights, reference};

use crate::expression::graph_of;

#[test]
fn a_matrix_is_halved_only_if_its_last_element_allows_it_too() {
    let least = 2f32.powi(-24);
    for (usual, last, expected) in [
        (1.5, 2f32.powi(100), Some(BF16)),
        (1.5, f32::INFINITY, Some(BF16)),
        (1.5, 1.0 + 1.0 / 1024.0, Some(F16)),
        (1025.0, -65504.0, Some(F16)),
        (1025.0, 3.0 * least, Some(F16)),
        (1025.0, 1.5 * least, None),
        (1025.0, least / 2.0, None),
        (1025.0, 65536.0, None),
        (1025.0, 2049.0, None),
        (1.5, 0.1, None),
    ] {
        let graph = graph_of("[1,100]", |x| {
            let w = x[0].parameter("w", "[200,100]");
            vec![x[0].matmul(w.transpose(&[1, 0]))]
        });
        let mut values = vec![usual; 20_000];
        values[19_999] = last;
        let mut weights = Weights::new();
        weights.insert("w", Tensor::new([200, 100], values).unwrap());
        let halved = halve_exact_weights(&graph, &weights).unwrap();
        let mut casts = halved.nodes().iter().map(|node| node.op());
        let first = casts.find_map(|op| if let Op::Cast(dtype) = op { Some(*dtype) } else { None });
        assert_eq!(first, expected, "{last}");
        let x =
            Tensor::new([1, 100], Vec::from_iter((0..100).map(|at| f32::from(at == 99)))).unwrap();
        let [before, after] = [&graph, &*halved]
            .map(|graph| reference::evaluate(graph, &weights, &[x.view()]).unwrap());
        assert_eq!(before[0].bytes(), after[0].bytes(), "{last}");
    }
}
