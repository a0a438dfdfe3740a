//! The order of steps and their arena, on steps that compute nothing.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serigraph_compiler::{Compiler, arena_lower_bound, check, lay_out, spill, spilled_bytes};
use serigraph_device::{
    BufferId, Context, DeviceManager, DeviceRequest, Environment, Kernel, Lowered, Place, Program,
    ReferenceBackend, Step,
};
use serigraph_engine_options::EngineOptions;
use serigraph_graph::{Graph, Origin};
use serigraph_options::SessionOptions;

/// Step `n` reads the listed buffers, and writes buffer `n`, of so many times 64 bytes.
fn steps(steps: impl IntoIterator<Item = (usize, Vec<usize>)>) -> Lowered {
    let mut lowered = Lowered::new();
    for (size, reads) in steps {
        let write = lowered.add_buffer(Place::Arena, size * 64);
        let reads = reads.into_iter().map(BufferId).collect();
        lowered.steps.push(Step::new(Origin::default(), Kernel::Custom(Vec::new()), reads, write));
    }
    lowered
}

fn arranged(lowered: Lowered, options: &str) -> Lowered {
    let device = DeviceManager::new(Environment::default()).acquire(&DeviceRequest::new()).unwrap();
    let options = SessionOptions::from_toml(options).unwrap();
    let engine = EngineOptions::derive(&options, device.target()).unwrap();
    Compiler::new(&ReferenceBackend::new(), Context::new(&device, &options, &engine))
        .arrange(lowered)
        .unwrap()
}

fn checked(lowered: Lowered) -> Program {
    let program = lay_out(lowered).unwrap();
    check(&program, &Graph::default()).unwrap();
    program
}

fn peak(lowered: Lowered) -> usize {
    arena_lower_bound(&checked(lowered)) / 64
}

/// `count` results of size 10, all made before any is reduced to size 1; then the sum of those.
fn fan(count: usize) -> Lowered {
    let large = (0..count).map(|_| (10, vec![]));
    let small = (0..count).map(|n| (1, vec![n]));
    steps(large.chain(small).chain([(1, Vec::from_iter(count..2 * count))]))
}

#[test]
fn the_options_steer_the_order() {
    assert_eq!(peak(fan(4)), 41);
    for (options, expected) in [
        ("", 14),
        ("swapLimitScheduler = 0", 14),
        ("kahnTieBreaker = 'fifo'", 14),
        ("kahnTieBreaker = 'fifo'; swapLimitScheduler = 0", 41),
        ("kahnTieBreaker = 'fifo'; timeLimitScheduler = 0", 41),
        ("kahnTieBreaker = 'fifo'; swapLimitScheduler = 1", 31),
    ] {
        assert_eq!(peak(arranged(fan(4), &options.replace(';', "\n"))), expected, "{options}");
    }
    assert_eq!(peak(arranged(fan(500), "")), 510);
    let random = peak(arranged(fan(500), "kahnTieBreaker = 'random'\nswapLimitScheduler = 0"));
    assert!((511..5001).contains(&random), "{random}");
}

#[test]
fn no_step_passes_one_of_another_phase() {
    let mut lowered = fan(4);
    lowered.steps[4..].iter_mut().for_each(|step| step.origin.placement.phase = Some(1));
    assert_eq!(arranged(lowered.clone(), ""), lowered);
}

#[test]
fn faulty_steps_are_left_for_the_checker() {
    for reads in [vec![1], vec![7]] {
        let lowered = arranged(steps([(1, reads), (1, vec![])]), "");
        assert!(check(&lay_out(lowered).unwrap(), &Graph::default()).is_err());
    }
}

#[test]
fn a_growing_chain_leaves_no_gaps() {
    // In step order, each result is too large for the gap that the one before last leaves.
    let program = checked(steps((0..8).map(|n: usize| (4 + n, Vec::from_iter(n.checked_sub(1))))));
    assert_eq!(program.arena_bytes(), (10 + 11) * 64);
}

/// Two results of size 10 and 20 that wait while a third, of size 30, is made and dropped.
fn skips() -> Lowered {
    steps([(10, vec![]), (20, vec![]), (30, vec![]), (1, vec![1]), (1, vec![0, 3])])
}

#[test]
fn what_is_read_latest_is_spilled_first_and_no_more_than_the_limit_needs() {
    for (limit, expected) in [(60, (60, 0)), (50, (50, 10)), (49, (30, 30)), (0, (30, 30))] {
        let program = checked(spill(skips(), limit * 64));
        assert_eq!((program.arena_bytes() / 64, spilled_bytes(&program) / 64), expected, "{limit}");
    }
    let mut pinned = skips();
    pinned.buffers[0].stays_on_chip = true;
    assert_eq!(peak(spill(pinned, 0)), 40);
}

#[test]
fn the_checker_holds_spills_to_their_rules() {
    // Steps 1 and 3 store into buffers 5 and 6, and steps 5 and 7 reload into buffers 7 and 8.
    type Corruption = fn(&mut Lowered, &mut [usize]);
    let corruptions: [(Corruption, &str); 8] = [
        (|lowered, _| lowered.steps[6].reads[0] = BufferId(6), "uses a spilled buffer"),
        (|lowered, _| drop(lowered.steps.remove(5)), "unwritten or overwritten buffer 7"),
        (|lowered, _| drop(lowered.steps.remove(1)), "unwritten or overwritten buffer 5"),
        (|_, offsets| offsets[6] = offsets[5] + 64, "unwritten or overwritten buffer 5"),
        (|lowered, _| lowered.steps.truncate(7), "no step reloads what step 1 spills"),
        (|lowered, _| lowered.buffers[5].bytes = 64, "file space of its size"),
        (|lowered, _| lowered.buffers[5].place = Place::Arena, "file space of its size"),
        (|lowered, _| lowered.steps[1].reads.clear(), "does not copy one buffer"),
    ];
    for (corrupt, message) in corruptions {
        let (mut lowered, mut offsets) =
            (spill(skips(), 0), Vec::from_iter((0..9).map(|n| n << 12)));
        check(&Program::new(lowered.clone(), offsets.clone()), &Graph::default()).unwrap();
        corrupt(&mut lowered, &mut offsets);
        let error = check(&Program::new(lowered, offsets), &Graph::default()).unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
}

/// Steps with few sizes, that read recent results, and of which some can run in place.
fn random_steps() -> impl Strategy<Value = Lowered> {
    let step = (0..6usize, prop::collection::vec(0..12usize, 0..3), any::<bool>());
    prop::collection::vec(step, 1..60).prop_map(|drawn| {
        let reads = |n: usize| drawn[n].1.iter().filter_map(move |back| n.checked_sub(back + 1));
        let mut lowered = steps((0..drawn.len()).map(|n| (drawn[n].0.pow(2), reads(n).collect())));
        for (step, _) in lowered.steps.iter_mut().zip(&drawn).filter(|(_, drawn)| drawn.2) {
            step.may_overwrite = step.reads.clone();
        }
        lowered
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_steps_get_a_sound_layout_near_the_bound(lowered in random_steps()) {
        let program = checked(lowered);
        let bound = arena_lower_bound(&program);
        prop_assert!((bound..=bound + bound / 5).contains(&program.arena_bytes()));
    }

    #[test]
    fn spilling_meets_any_limit_that_each_step_alone_would(lowered in random_steps(), limit in 0..150usize) {
        let own = |step: &Step| {
            step.reads.iter().chain(&step.writes).map(|id| lowered.buffers[id.0].bytes / 64).sum()
        };
        let reachable = lowered.steps.iter().map(own).fold(limit, usize::max);
        prop_assert!(peak(spill(lowered.clone(), limit * 64)) <= reachable.min(peak(lowered)));
    }

    #[test]
    fn an_order_is_sound_repeatable_and_no_worse_than_the_backends(
        lowered in random_steps(),
        tie_breaker in prop::sample::select(&["fifo", "greedy", "random"][..]),
    ) {
        let options = format!("kahnTieBreaker = '{tie_breaker}'");
        let ordered = arranged(lowered.clone(), &options);
        prop_assert_eq!(&ordered, &arranged(lowered.clone(), &options));
        prop_assert_eq!(ordered.steps.len(), lowered.steps.len());
        prop_assert!(ordered.steps == lowered.steps || peak(ordered) < peak(lowered));
    }
}
