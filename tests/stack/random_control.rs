//! Seeded random models of selections, branches and loops, against the same steps on a `Vec`.

use std::sync::Arc;

use fastrand::Rng;
use serigraph::device::ReferenceBackend;
use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Tensor};

use crate::support::{builder, holding, ints, model, subgraph};

const MOST_ELEMENTS: usize = 90;

/// A function from one list of integers to another.
#[derive(Debug)]
enum Step {
    /// `(x · 3 + addend) % 11 - 5`.
    Mix(i64),
    KeepPositive,
    PlacesOfNonZeros,
    Distinct,
    /// Adds `0..|sum| % 5` to the end.
    Extend,
    /// Takes up to 70 elements from `|sum| % 3` on.
    Window,
    IfSumIsEven(Vec<Step>, Vec<Step>),
    /// Its count is a constant, or else `|sum| % 4`. It may stop once the sum is a multiple of five.
    /// Each trip's sum is added to the end, by way of a scan output or of a sequence.
    Repeat {
        count: Option<i64>,
        stops: bool,
        by_sequence: bool,
        body: Vec<Step>,
    },
}

fn draw(rng: &mut Rng, depth: usize) -> Vec<Step> {
    let step = |_| match rng.usize(..if depth == 0 { 7 } else { 11 }) {
        0 | 1 => Step::Mix(rng.i64(0..11)),
        2 => Step::KeepPositive,
        3 => Step::PlacesOfNonZeros,
        4 => Step::Distinct,
        5 => Step::Extend,
        6 => Step::Window,
        7 | 8 => Step::IfSumIsEven(draw(rng, depth - 1), draw(rng, depth - 1)),
        _ => Step::Repeat {
            count: rng.choice([None, None, Some(0), Some(2), Some(9)]).unwrap(),
            stops: rng.bool(),
            by_sequence: rng.bool(),
            body: draw(rng, depth - 1),
        },
    };
    (0..1 + depth).map(step).collect()
}

fn apply(steps: &[Step], mut x: Vec<i64>) -> Vec<i64> {
    for step in steps {
        let sum: i64 = x.iter().sum();
        match step {
            Step::Mix(addend) => {
                x.iter_mut().for_each(|x| *x = (*x * 3 + addend).rem_euclid(11) - 5)
            }
            Step::KeepPositive => x.retain(|&x| x > 0),
            Step::PlacesOfNonZeros => {
                x = (0..).zip(&x).filter(|it| *it.1 != 0).map(|it| it.0).collect()
            }
            Step::Distinct => {
                x.sort_unstable();
                x.dedup();
            }
            Step::Extend => x.extend(0..sum.abs() % 5),
            Step::Window => {
                x = x.into_iter().skip(sum.unsigned_abs() as usize % 3).take(70).collect()
            }
            Step::IfSumIsEven(even, odd) => x = apply(if sum % 2 == 0 { even } else { odd }, x),
            Step::Repeat { count, stops, body, .. } => {
                let mut sums = Vec::new();
                for _ in 0..count.unwrap_or(sum.abs() % 4) {
                    x = apply(body, x);
                    sums.push(x.iter().sum::<i64>());
                    if *stops && sums[sums.len() - 1] % 5 == 0 {
                        break;
                    }
                }
                x.extend(sums);
            }
        }
    }
    x
}

/// Adds the nodes of `steps`, from `x` to the value named `y`.
fn write(mut writer: ModelWriter, steps: &[Step], x: &str, y: &str) -> ModelWriter {
    let mut x = x.to_string();
    for (number, step) in steps.iter().enumerate() {
        let n = format!("{y}.{number}");
        let body = |steps, x: &str, y: &str| write(ModelWriter::new(18), steps, x, y);
        writer = writer.nodes(&format!("{n}s = ReduceSum {x} keepdims=0\n{n}a = Abs {n}s"));
        let nodes = match step {
            Step::Mix(addend) => format!(
                "{n}m = Mul {x} c3\n{n}p = Add {n}m c{addend}\n{n}r = Mod {n}p c11\n{n} = Sub {n}r c5"
            ),
            Step::KeepPositive => format!("{n}k = Greater {x} c0\n{n} = Compress {x} {n}k"),
            Step::PlacesOfNonZeros => format!("{n}z = NonZero {x}\n{n} = Squeeze {n}z axis"),
            Step::Distinct => format!("{n} = Unique {x}"),
            Step::Extend => {
                format!("{n}c = Mod {n}a c5\n{n}r = Range c0 {n}c c1\n{n} = Concat {x} {n}r axis=0")
            }
            Step::Window => format!(
                "{n}c = Mod {n}a c3\n{n}b = Unsqueeze {n}c axis\n{n}e = Add {n}b c70\n{n} = Slice {x} {n}b {n}e"
            ),
            Step::IfSumIsEven(even, odd) => {
                let nodes = format!(
                    "{n}r = Mod {n}a c2\n{n}e = Equal {n}r c0\n{n}i = If {n}e then_branch= else_branch="
                );
                let branches = [(even, format!("{n}t")), (odd, format!("{n}f"))];
                writer = holding(
                    writer.nodes(&nodes),
                    branches.map(|(steps, y)| subgraph(&[], body(steps, &x, &y), &[&y])),
                );
                format!("{n} = Identity {n}i")
            }
            Step::Repeat { count, stops, by_sequence, body: steps } => {
                let [trip, on, old, list, more, new, longer, sum] =
                    ["i", "on", "old", "l", "more", "new", "ll", "sum"]
                        .map(|it| format!("{n}{it}"));
                let test = if *stops {
                    format!("{n}r = Mod {sum} c5\n{more} = Greater {n}r c0")
                } else {
                    format!("{more} = Identity {on}")
                };
                let own = format!(
                    "{sum} = ReduceSum {new} keepdims=0\n{n}u = Unsqueeze {sum} axis\n{longer} = SequenceInsert {list} {n}u\n{test}"
                );
                let inner = subgraph(
                    &[&trip, &on, &old, &list],
                    body(steps, &old, &new).nodes(&own),
                    &[&more, &new, &longer, &sum],
                );
                let count = count.map_or(format!("{n}c"), |count| format!("c{count}"));
                let nodes = format!(
                    "{n}c = Mod {n}a c4\n{n}q = SequenceConstruct none\n{n}x {n}all {n}each = Loop {count} _ {x} {n}q body="
                );
                writer = holding(writer.nodes(&nodes), [inner]);
                let sums = if *by_sequence { "joined" } else { "each" };
                format!(
                    "{n}joined = ConcatFromSequence {n}all axis=0\n{n} = Concat {n}x {n}{sums} axis=0"
                )
            }
        };
        (writer, x) = (writer.nodes(&nodes), n);
    }
    writer.nodes(&format!("{y} = Identity {x}"))
}

#[test]
fn selections_branches_and_loops_keep_the_answer() {
    for seed in 0..150 {
        let rng = &mut Rng::with_seed(seed);
        let (steps, start) = (draw(rng, 2), ModelWriter::new(18).input("x", DType::I64, &["n"]));
        let start = (0..=11)
            .chain([70])
            .fold(start, |writer, c| writer.weight(&format!("c{c}"), &ints(&[], &[c])));
        let start = start.weight("axis", &ints(&[1], &[0])).weight("none", &ints(&[0], &[]));
        let bytes = write(start, &steps, "x", "y").finish(&["y"]);
        let builder = match seed % 5 {
            0 => builder("memory = '16MiB'"),
            1 => builder("microBatchSize = 7"),
            2 => builder("").backend(Arc::new(ReferenceBackend::new())),
            _ => builder(""),
        };
        let session = builder.build(model(&bytes)).unwrap();
        for len in [rng.usize(..4), MOST_ELEMENTS, MOST_ELEMENTS] {
            let x = Vec::from_iter((0..len).map(|_| rng.i64(-3..4)));
            let (given, want) = (Tensor::new([len], x.clone()).unwrap(), apply(&steps, x));
            let outputs = session
                .run([("x", &given)])
                .unwrap_or_else(|error| panic!("{seed}: {error}\n{steps:?}"));
            assert_eq!(
                outputs.get("y").unwrap().as_slice::<i64>().unwrap(),
                want,
                "{seed}: {steps:?}"
            );
            assert_eq!(
                session.output_infos([("x", &given)]).unwrap()[0].shape(),
                [want.len()],
                "{seed}: {steps:?}"
            );
        }
    }
}
