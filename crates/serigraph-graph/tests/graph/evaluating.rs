//! The evaluator beyond single primitives: random tensors and raw bytes.

use serigraph_core::{DType, Tensor};
use serigraph_graph::Distribution::{self, Normal, Uniform};
use serigraph_graph::ReduceOp::{Max, Sum};
use serigraph_graph::{Op, Padding, UnaryOp, Window, reference};

use crate::expression::{fibonacci, graph, run, single};
use crate::table::{each, info, refused, same, tensor, tensors};

#[test]
fn a_fault_names_its_node() {
    let divided = graph("i32[1]", |x| x[0].then_stage(3) / 0.0);
    refused(run(&divided, &tensors("i32 1")), "node `stage3`: an integer").unwrap();
}

fn draws(distribution: Distribution, like: &str, seed: u64) -> Vec<f64> {
    let graph = graph("[]", |x| x[0].with(|b| b.random(distribution, &info(like), seed)));
    run(&graph, &tensors("[]")).unwrap()[0].scalars().map(|x| x.to_f64()).collect()
}

#[test]
fn draws_have_their_range_and_moments() {
    let mean = |values: &mut dyn Iterator<Item = f64>| values.sum::<f64>() / 40_000.0;
    // The means of the first four powers, and five standard errors of each.
    let uniform = [(0.5, 0.008), (1.0 / 3.0, 0.008), (0.25, 0.008), (0.2, 0.007)];
    let normal = [(0.0, 0.025), (1.0, 0.036), (0.0, 0.097), (3.0, 0.25)];
    each(&[(Uniform, uniform), (Normal, normal)], |&(distribution, moments)| {
        let x = draws(distribution, "[200,200]", 1);
        let off = |&(&(exact, error), n): &(&(f64, f64), i32)| {
            (mean(&mut x.iter().map(|x| x.powi(n))) - exact).abs() > error
        };
        same(moments.iter().zip(1..).find(off), None)
    });
    let (x, y) = (draws(Normal, "[40001]", 1), draws(Normal, "[40000]", 2));
    assert!(mean(&mut x.iter().zip(&y).map(|(x, y)| x * y)).abs() < 0.025, "seeds correlate");
    assert!(mean(&mut x.windows(2).map(|x| x[0] * x[1])).abs() < 0.025, "neighbours correlate");
    each(&["bf16[40000]", "f16[40000]", "[40000]", "f64[40000]"], |like| {
        same(draws(Uniform, like, 3).into_iter().find(|x| !(0.0..1.0).contains(x)), None)
    });
}

#[test]
fn a_part_of_a_random_tensor_is_drawn_from_its_own_counters() {
    let whole = draws(Normal, "[3,4]", 5);
    assert_eq!(draws(Normal, "[2,4]", 5), whole[..8]);
    assert_eq!(draws(Normal, "[12]", 5), whole);
    let draw = Op::Random { distribution: Normal, dtype: DType::F32, seed: 5 };
    let column = run(&single(&draw, "i64[3]").unwrap(), &tensors("i64 1 5 9")).unwrap();
    assert!(column[0].scalars().map(|x| x.to_f64()).eq([1, 5, 9].map(|i| whole[i])));
}

#[test]
fn apply_takes_unaligned_bytes_and_checks_their_length() {
    let (x, negate) = (tensor("1 -2"), Op::Unary(UnaryOp::Neg));
    let (shifted, mut result) = ([&[0], x.bytes()].concat(), [0; 9]);
    let operand = [(x.info(), &shifted[1..])];
    reference::apply(&negate, &operand, &mut result[1..]).unwrap();
    assert_eq!(&result[1..], tensor("-1 2").bytes());
    refused(reference::apply(&negate, &operand, &mut result), "but 9").unwrap();
    refused(reference::apply(&negate, &[(x.info(), &shifted)], &mut [0; 8]), "but 9").unwrap();
    let one = tensor("i64[] 1");
    let looped = reference::apply(&fibonacci(1), &[(one.info(), one.bytes()); 3], &mut [0; 8]);
    refused(looped, "part of a graph").unwrap();
}

fn applied(op: Op, inputs: &str) -> Vec<Tensor> {
    run(&single(&op, inputs).unwrap(), &tensors(inputs)).unwrap()
}

#[test]
fn a_window_sums_what_a_filter_of_ones_does() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let padding =
            Padding { before: rng.usize(..9), between: rng.usize(..3), after: rng.usize(..9) };
        let [size, stride, dilation] = [8, 4, 4].map(|end| rng.usize(1..end));
        let (window, whole) = (Window { size, stride, dilation, padding }, Window::of_size(1));
        let x = format!("i32[1,1,{}]", rng.usize(..6));
        let pool = Op::WindowReduce { op: Sum, windows: vec![whole, whole, window] };
        let conv = Op::Conv { windows: vec![window], groups: 1 };
        let filtered = applied(conv, &format!("{x}; i32[1,1,{size}]{}", " 1".repeat(size)));
        assert_eq!(applied(pool, &x), filtered, "{window:?} over {x}");
    }
}

#[test]
fn vast_padding_takes_no_time() {
    let padding = Padding { before: (1 << 50) - 1, ..Padding::default() };
    let windows = vec![Window { padding, ..Window::of_size(1 << 50) }; 2];
    let pooled = applied(Op::WindowReduce { op: Max, windows }, "i8[2,2] 1 4 3 2");
    assert_eq!(pooled, tensors("i8[2,2] 1 4 3 4"));
}
