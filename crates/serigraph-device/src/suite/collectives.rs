//! The tests that hold for any implementation of [`Collectives`].
//!
//! Every process of a job runs each case on its own replicas' ends, and needs new ends, of at least
//! two replicas in all, for the next case.
//!
//! ```
//! use serigraph_device::{in_process, suite::collectives};
//!
//! for case in collectives::CASES {
//!     case.run(&in_process(2))?;
//! }
//! # Ok::<(), String>(())
//! ```

use std::sync::Arc;
use std::thread;

use serigraph_core::{DType, Scalar};
use serigraph_graph::ReduceOp::{self, Max, Min, Product, Sum};
use serigraph_options::{CommGroup, CommGroupType, ReplicaGrouping};

use crate::{COLLECTIVE_BYTES, CollectiveError, Collectives};

type Outcome = Result<(), String>;

/// One test, which every replica goes through on a thread of its own.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    name: &'static str,
    check: fn(&dyn Collectives) -> Outcome,
}

/// All the tests. Those after the first leave the ends unfit for use.
pub const CASES: &[Case] = &[
    Case { name: "results", check: results },
    Case { name: "mismatch", check: mismatch },
    Case { name: "invalid", check: invalid },
    Case { name: "abandon", check: abandon },
];

impl Case {
    /// What it is called.
    pub fn name(self) -> &'static str {
        self.name
    }

    /// Runs it on this process's `ends`, and says what went wrong, if anything did.
    pub fn run(self, ends: &[Arc<dyn Collectives>]) -> Outcome {
        let check = &|end: &dyn Collectives| {
            let failure = (self.check)(end).inspect_err(|_| end.abandon()).err()?;
            Some(format!(
                "{}, replica {} of {}: {failure}",
                self.name,
                end.replica(),
                end.replicas()
            ))
        };
        let failures = thread::scope(|scope| {
            let all = Vec::from_iter(ends.iter().map(|end| scope.spawn(move || check(&**end))));
            Vec::from_iter(
                all.into_iter().filter_map(|it| it.join().unwrap_or(Some("a panic".into()))),
            )
        });
        if failures.is_empty() { Ok(()) } else { Err(failures.join("\n")) }
    }
}

/// Each grouping of PopART's four types, and the members of `replica`'s group in it.
fn groups(replica: usize, replicas: usize) -> Vec<(ReplicaGrouping, Vec<usize>)> {
    use CommGroupType::{All, Consecutive, Orthogonal};
    let sizes = (1..=replicas).filter(|&size| replicas.is_multiple_of(size));
    let sized = sizes.flat_map(|size| [(Consecutive, size), (Orthogonal, size)]);
    let group = |(group_type, size): (CommGroupType, usize)| {
        let mut group = CommGroup::default();
        group.set_group_type(group_type).set_replica_group_size(size).ok()?;
        let is_member = |&other: &usize| match group_type {
            Orthogonal => other % (replicas / size) == replica % (replicas / size),
            _ => other / size == replica / size,
        };
        Some((group.grouping(replicas)?, (0..replicas).filter(is_member).collect()))
    };
    let all = [(All, replicas), (CommGroupType::None, 1)].into_iter().chain(sized);
    let mut groups: Vec<(_, Vec<_>)> = Vec::new();
    for (grouping, members) in all.filter_map(group) {
        if groups.iter().all(|(known, _)| *known != grouping) {
            groups.push((grouping, members));
        }
    }
    groups
}

/// An element of a replica's data. The sum of the floats depends on their order.
fn element(op: ReduceOp, dtype: DType, replica: usize, index: usize) -> f64 {
    let mixed = (replica * 7919 + index * 104_729 + replica * index) % 1009;
    match (op, dtype) {
        (_, DType::Bool) => (mixed % 2) as f64,
        (Max | Min, DType::F32) if mixed.is_multiple_of(11) => f64::NAN,
        (Sum, DType::F32) => f64::from((mixed as f32 - 500.3) * [1e-3, 1.0, 1e4][mixed % 3]),
        (Sum, DType::F64) => (mixed as f64 - 500.3) * [1e-3, 1.0, 1e9][mixed % 3],
        _ => (mixed % 5) as f64 - 2.0,
    }
}

fn combine(op: ReduceOp, dtype: DType, a: f64, b: f64) -> f64 {
    match op {
        _ if a.is_nan() || b.is_nan() => f64::NAN,
        Sum if dtype == DType::F32 => f64::from(a as f32 + b as f32),
        Sum => a + b,
        Product => a * b,
        Max => a.max(b),
        _ => a.min(b),
    }
}

/// One byte more than the elements need, so that they start at an odd address after it.
fn padded(dtype: DType, values: impl ExactSizeIterator<Item = f64>) -> Vec<u8> {
    let mut bytes = vec![0; 1 + values.len() * dtype.size()];
    values
        .enumerate()
        .for_each(|(at, value)| Scalar::Float(value).write(dtype, &mut bytes[1..], at));
    bytes
}

fn results(end: &dyn Collectives) -> Outcome {
    let small = [
        (Sum, DType::F32),
        (Sum, DType::F64),
        (Sum, DType::F16),
        (Sum, DType::I64),
        (Product, DType::I32),
        (Product, DType::BF16),
        (Max, DType::F32),
        (Min, DType::F32),
        (Min, DType::I8),
        (Max, DType::Bool),
    ];
    for (group, members) in groups(end.replica(), end.replicas()) {
        for (op, dtype) in small {
            [0, 1, 7]
                .into_iter()
                .try_for_each(|len| each_call(end, group, &members, op, dtype, len))?;
        }
        // More than an implementation may hold at once.
        let len = COLLECTIVE_BYTES / size_of::<f64>() / members.len() + 3;
        each_call(end, group, &members, Sum, DType::F64, len)?;
    }
    Ok(())
}

/// Each member's part has `len` elements. All-reduce gets one more, which does not divide evenly.
fn each_call(
    end: &dyn Collectives,
    group: ReplicaGrouping,
    members: &[usize],
    op: ReduceOp,
    dtype: DType,
    len: usize,
) -> Outcome {
    let (whole, replica) = (len * members.len(), end.replica());
    let own = |count| padded(dtype, (0..count).map(|at| element(op, dtype, replica, at)));
    let reduced = |at| {
        let values = members.iter().map(|&member| element(op, dtype, member, at));
        values.reduce(|a, b| combine(op, dtype, a, b)).unwrap_or_default()
    };
    let judge = |call: &str, outcome: Result<(), CollectiveError>, got: &[u8], wanted: Vec<u8>| {
        let what = format!("{call} ({op:?}, {dtype}) of {len} for each of {members:?}");
        outcome.map_err(|error| format!("{what}: {error}"))?;
        let wrong = got[1..].iter().zip(&wanted[1..]).position(|(a, b)| a != b);
        wrong.map_or(Ok(()), |at| Err(format!("{what} is wrong at element {}", at / dtype.size())))
    };

    let count = whole + len.min(1);
    let mut data = own(count);
    let outcome = end.all_reduce(group, op, dtype, &mut data[1..]);
    judge("all-reduce", outcome, &data, padded(dtype, (0..count).map(reduced)))?;

    let first = members.iter().filter(|&&member| member < replica).count() * len;
    let mut part = vec![0xAB; 1 + len * dtype.size()];
    let outcome = end.reduce_scatter(group, op, dtype, &own(whole)[1..], &mut part[1..]);
    judge("reduce-scatter", outcome, &part, padded(dtype, (first..first + len).map(reduced)))?;

    let mut all = vec![0xAB; 1 + whole * dtype.size()];
    let outcome = end.all_gather(group, &own(len)[1..], &mut all[1..]);
    let gathered = (0..whole).map(|at| element(op, dtype, members[at / len], at % len));
    judge("all-gather", outcome, &all, padded(dtype, gathered))
}

fn sum_of_all(end: &dyn Collectives, bytes: usize) -> Result<(), CollectiveError> {
    end.all_reduce(ReplicaGrouping::all(end.replicas()), Sum, DType::F32, &mut vec![0; bytes])
}

/// The `first` call must have failed as `is_expected` says, and so must any later one fail.
fn fails(
    end: &dyn Collectives,
    first: Result<(), CollectiveError>,
    is_expected: impl Fn(&CollectiveError) -> bool,
) -> Outcome {
    match (&first, sum_of_all(end, 4)) {
        (Err(error), Err(_)) if is_expected(error) => Ok(()),
        (_, later) => Err(format!("the call gave {first:?}, and the next {later:?}")),
    }
}

fn is_last(end: &dyn Collectives) -> bool {
    end.replica() + 1 == end.replicas()
}

/// The replica that differs learns how. Another may hear first that the job has failed.
fn mismatch(end: &dyn Collectives) -> Outcome {
    fails(end, sum_of_all(end, if is_last(end) { 24 } else { 16 }), |error| match error {
        CollectiveError::Abandoned => !is_last(end),
        error => ["of 24 bytes", "of 16 bytes"].iter().all(|size| error.to_string().contains(size)),
    })
}

fn invalid(end: &dyn Collectives) -> Outcome {
    fails(end, sum_of_all(end, if is_last(end) { 7 } else { 8 }), |error| match error {
        CollectiveError::Invalid { .. } => is_last(end),
        error => !is_last(end) && *error == CollectiveError::Abandoned,
    })
}

/// What was complete before stays so, and nobody waits for the rest, however large.
fn abandon(end: &dyn Collectives) -> Outcome {
    sum_of_all(end, 8).map_err(|error| format!("the call before failed: {error}"))?;
    if is_last(end) {
        end.abandon();
    }
    fails(end, sum_of_all(end, 2 * COLLECTIVE_BYTES), |error| *error == CollectiveError::Abandoned)
}
