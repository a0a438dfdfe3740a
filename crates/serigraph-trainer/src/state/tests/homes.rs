//! Wherever tensors are, and however work is grouped, the update is the same.

use serigraph_options::CommGroup;
use serigraph_train::{MESSAGE, Rule, UpdateBytes};

use super::*;

const MERGED: [&str; 3] = [
    "replicatedCollectivesSettings.mergeAllReduceCollectives=true",
    "replicatedCollectivesSettings.mergeReduceScatterCollectives=true",
    "replicatedCollectivesSettings.mergeAllGatherCollectives=true",
];

/// Types that are rounded at random, which must not depend on the arrangement either.
fn narrow(optimizer: Optimizer) -> Case {
    let case = Case::new(optimizer).on(1, |index, variable| {
        let dtype = [DType::F16, DType::BF16, DType::F32][index % 3];
        variable.info = TensorInfo::new(dtype, variable.info.shape()).unwrap();
    });
    case.with("enableStochasticRounding=true paddleSettings.accl1Type=FLOAT16")
}

fn cases() -> impl Iterator<Item = Case> {
    let wide = Case::new(Optimizer::adamw(0.1)).of(DType::F64, &LENGTHS[..4]);
    optimizers().map(Case::new).into_iter().chain([narrow(optimizers()[2]), wide])
}

fn put_off_chip(variable: &mut Variable, which: usize) {
    [variable.off_chip, variable.accumulator.off_chip, variable.state.off_chip] =
        [1, 2, 4].map(|bit| which & bit != 0);
}

#[test]
fn off_chip_tensors_give_the_same_bits_and_can_move_at_any_time() {
    for case in cases() {
        let expected = case.trained(3);
        assert!(case.on(1, |_, variable| put_off_chip(variable, 7)).trained(3) == expected);
        let mut replica = case.alone();
        for step in 1..=3 {
            replica.accumulate(step);
            let moved =
                case.on(1, |index, variable| put_off_chip(variable, index + 3 * step as usize));
            replica.state.relocate(moved.variables.clone()).unwrap();
            replica.update(step);
            for (index, variable) in moved.variables.iter().enumerate() {
                let weight = replica.state.weight(index).unwrap();
                assert_eq!(weight.bytes().is_mapped(), variable.off_chip);
                assert!(weight.bytes().as_ptr().addr().is_multiple_of(64));
            }
        }
        assert!(replica.weights() == expected, "{}", case.optimizer);
    }
}

#[test]
fn threads_and_long_messages_give_the_same_bits() {
    let case =
        Case { size: 0.25, ..Case::new(optimizers()[2]) }.of(DType::F32, &[3, MESSAGE + BLOCK + 1]);
    let expected = case.trained(1);
    let threaded = Case { threads: 3, ..case.clone() };
    assert!(threaded.trained(1) == expected);
    assert!(threaded.on(2, |_, variable| put_off_chip(variable, 7)).trained(1) == expected);
    let group = Some(ReplicaGrouping::all(2));
    for sums in [None, group] {
        let shared =
            case.on(2, |_, v| (v.state.shared_by, v.accumulator.shared_by) = (group, sums));
        assert!(shared.trained(1) == expected);
    }
}

#[test]
fn every_sharding_gives_the_bits_of_one_replica() {
    let groups = [(3, "All", 0), (4, "Consecutive", 2), (6, "Orthogonal", 3), (2, "None", 0)];
    for case in cases() {
        let expected = case.trained(2);
        for (number, (replicas, kind, size)) in groups.into_iter().enumerate() {
            let mut domain = CommGroup::default();
            domain.set_group_type(kind.parse().unwrap());
            domain.set_replica_group_size(size).unwrap();
            let group = domain.grouping(replicas);
            for (shift, settings) in
                [String::new(), MERGED.join(" ") + " mergeVarUpdate=All"].iter().enumerate()
            {
                let sharded = case.with(settings).on(replicas, |index, variable| {
                    let turn = index + shift + number;
                    variable.state.shared_by = group.filter(|_| turn % 4 != 3);
                    variable.accumulator.shared_by = group.filter(|_| turn % 4 == 1);
                    put_off_chip(variable, 3 * turn);
                });
                assert!(sharded.trained(2) == expected, "{} {kind} {settings}", case.optimizer);
            }
        }
    }
}

#[test]
fn each_kind_of_collective_is_merged_only_if_asked() {
    let group = Some(ReplicaGrouping::new(1, 2));
    let case = Case::new(Optimizer::adamw(0.1)).of(DType::F32, &[10, 20, 30, 40, 50]);
    // Two weights are shared within pairs, and all five are summed across some replicas.
    let case = case.on(4, |index, variable| variable.state.shared_by = group.filter(|_| index < 2));
    let (apart, expected) = (case.traffic(), case.trained(1));
    assert_eq!((apart.collectives, apart.bytes), (2 + 5 + 1 + 2, 4 * (30 + 135 + 15) + 5 * 16));
    for (settings, fewer) in MERGED.into_iter().zip([3, 1, 1]) {
        let merged = case.with(settings);
        assert_eq!(merged.traffic(), Traffic { collectives: apart.collectives - fewer, ..apart });
        assert!(merged.trained(1) == expected);
    }
}

#[test]
fn merged_updates_take_fewer_runs_and_give_the_same_bits() {
    for (optimizer, passes) in [(Optimizer::adamw(0.1), 1), (Optimizer::lamb(0.1), 2)] {
        let case = Case::new(optimizer).of(DType::F32, &[40, 40, 40, 40, 40]);
        let expected = case.trained(2);
        for (kind, threshold, runs) in [
            ("None", 400, 5),
            ("All", 4, 1),
            ("AutoLoose", 400, 3),
            ("AutoTight", 400, 2),
            ("AutoTight", 800, 1),
            ("AutoTight", 0, 5),
        ] {
            let case =
                case.with(&format!("mergeVarUpdate={kind} mergeVarUpdateMemThreshold={threshold}"));
            let mut replica = case.alone();
            assert!(replica.train(1..=2) == expected, "{kind} {threshold}");
            assert_eq!(
                (replica.state.agenda.runs.len(), case.traffic().updates),
                (runs, passes * runs)
            );
        }
    }
}

#[test]
fn a_gradient_that_is_not_finite_on_one_replica_changes_nothing_on_any() {
    for bad in [f64::NAN, f64::INFINITY] {
        let case = Case::new(Optimizer::adamw(0.1));
        let shared =
            case.on(2, |_, variable| variable.state.shared_by = Some(ReplicaGrouping::all(2)));
        let weights = shared.run(None, |replica| {
            replica.accumulate(9);
            if replica.counter.replica() == 1 {
                replica.add(0, &[bad, 0.0, 0.0, 0.0, 0.0], 1.0);
            }
            assert!(!replica.update(1).is_finite());
            replica.accumulate(8);
            replica.state.discard();
            replica.train(1..=2)
        });
        assert!(weights == case.trained(2));
    }
}

#[test]
fn a_share_and_its_programs_fit_what_is_declared() {
    let group = Some(ReplicaGrouping::all(4));
    let case = Case::new(Optimizer::lamb(0.1)).of(DType::F32, &[4 * BLOCK + 1]);
    let case = case.on(4, |_, variable| variable.state.shared_by = group);
    let held = case.run(None, |replica| {
        Vec::from_iter(replica.state.states.iter().map(|stores| stores[0].len()))
    });
    assert_eq!(held, [BLOCK + 1; 2]);
    let declared = case.variables[0].on_chip_bytes(DType::F32, &[DType::F32; 2]) as usize;
    assert!((40 * BLOCK..40 * BLOCK + (300 << 10)).contains(&declared), "{declared}");

    let case = Case::new(optimizers()[1]).with("paddleSettings.weightDecayMode=l2_regularization");
    let config = case.alone().config;
    for work in [DType::F32, DType::F64] {
        let graph = Rule::new(&case.optimizer, &case.options).graph(work, BLOCK).unwrap();
        let program = config.compiler(0, 0).compile(&graph).unwrap();
        // Seven blocks are operands and results, and up to three convert and add.
        let taken = program.arena_bytes() + program.scratch_bytes() + 10 * BLOCK * work.size();
        assert!(taken as u64 <= UpdateBytes::new(work, 1).thread, "{work}: {taken}");
    }
}
