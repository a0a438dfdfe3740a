//! The collectives of replicas in one process.

use std::thread;

use serigraph_device::options::ReplicaGrouping;
use serigraph_device::suite::collectives::CASES;
use serigraph_device::{CollectiveError, in_process};

#[test]
fn threads_pass_the_suite() {
    CASES[0].run(&in_process(1)).unwrap();
    for replicas in [2, 3, 4, 6] {
        CASES.iter().for_each(|case| case.run(&in_process(replicas)).unwrap());
    }
}

#[test]
fn nobody_waits_for_an_end_that_was_dropped() {
    let mut ends = in_process(2);
    let last = ends.pop();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| ends[0].all_gather(ReplicaGrouping::all(2), &[1], &mut [0; 2]));
        drop(last);
        assert_eq!(waiter.join().unwrap(), Err(CollectiveError::Abandoned));
    });
}

#[test]
fn the_groups_across_hold_the_replicas_of_one_position() {
    for (stride, size) in [(1, 1), (1, 2), (1, 3), (1, 6), (2, 3), (3, 2), (6, 1)] {
        let (group, across) =
            (ReplicaGrouping::new(stride, size), ReplicaGrouping::new(stride, size).across(6));
        for replica in 0..6 {
            let alike = (0..6).filter(|&other| group.position(other) == group.position(replica));
            assert!(alike.eq((0..across.size).map(|position| across.member(replica, position))));
        }
    }
}
