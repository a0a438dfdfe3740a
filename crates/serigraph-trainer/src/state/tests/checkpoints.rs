//! Checkpoints resume anywhere, and bad ones are refused.

use std::fs;

use safetensors::SafeTensors;
use serigraph_runtime::CheckpointFault;

use super::*;

fn save_after(case: &Case, steps: u64, path: &Path) {
    case.run(None, |replica| {
        replica.train(1..=steps);
        replica.state.save(path, Default::default(), &progress()).unwrap();
    });
}

fn shared(case: &Case, replicas: usize) -> Case {
    case.on(replicas, |index, variable| {
        variable.off_chip = index % 2 == 1;
        let shared_by = Some(ReplicaGrouping::all(replicas)).filter(|_| index != 3);
        variable.state = Home { off_chip: replicas == 2, shared_by };
    })
}

#[test]
fn what_any_replicas_write_resumes_on_any_others() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.safetensors");
    let narrow = Case::new(Optimizer::adamw(0.01)).of(DType::F16, &LENGTHS).with(
        "enableStochasticRounding=true paddleSettings.accl1Type=FLOAT16 paddleSettings.accl2Type=FLOAT16 \
         paddleSettings.scaledOptimizerState=true paddleSettings.lossScaling=96",
    );
    for case in optimizers().map(Case::new).into_iter().chain([narrow]) {
        let expected = case.trained(3);
        let mut files = Vec::new();
        for (writers, readers) in [(1, 3), (3, 2), (2, 1)] {
            save_after(&shared(&case, writers), 2, &path);
            files.push(fs::read(&path).unwrap());
            let resumed = shared(&case, readers).run(Some(&path), |replica| replica.train(3..=3));
            assert!(resumed == expected, "{}: {writers} to {readers}", case.optimizer);
        }
        assert!(files.iter().all(|file| *file == files[0]));
    }
    assert_eq!(Checkpoint::open(&path).unwrap().progress(), &progress());
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn safetensors_opens_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.safetensors");
    let case = Case::new(Optimizer::sgd(1.0).momentum(0.5)).of(DType::F16, &[3, 2]);
    save_after(&case, 1, &path);
    let bytes = fs::read(&path).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let [weight, momentum] =
        ["weight/layer/0", "momentum/layer/0"].map(|name| file.tensor(name).unwrap());
    assert_eq!((file.len(), weight.shape()), (4, &[3][..]));
    assert_eq!(values(DType::F16, weight.data()), case.trained(1)[0]);
    let moves = draw(0, 3)
        .into_iter()
        .zip(&case.trained(1)[0])
        .map(|(old, new)| old - new)
        .collect::<Vec<_>>();
    assert_eq!(values(DType::F32, momentum.data()), moves);
    let own = Checkpoint::open(&path).unwrap().weight("layer/0").unwrap();
    assert_eq!(&own.bytes()[..], weight.data());
}

fn fault<T>(outcome: Result<T, Error>) -> CheckpointFault {
    match outcome.err() {
        Some(Error::Checkpoint { fault, .. }) => fault,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_bad_file_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let (path, bad) = (folder.path().join("good"), folder.path().join("bad"));
    let case = Case::new(Optimizer::sgd(0.1)).of(DType::F32, &[3, 2]);
    save_after(&case, 1, &path);
    let good = fs::read(&path).unwrap();
    let open = |bytes: &[u8]| {
        fs::write(&bad, bytes).unwrap();
        fault(Checkpoint::open(&bad))
    };
    for at in 0..good.len() {
        assert!(matches!(open(&good[..at]), CheckpointFault::Truncated), "{at}");
        let mut changed = good.clone();
        changed[at] ^= 1 << (at % 8);
        open(&changed);
    }
    let replaced = |old: &str, new: &str| {
        let at = good.windows(old.len()).position(|bytes| bytes == old.as_bytes()).unwrap();
        open(&[&good[..at], new.as_bytes(), &good[at + old.len()..]].concat())
    };
    assert!(matches!(
        replaced(r#"version":"2"#, r#"version":"3"#),
        CheckpointFault::Later { version: 3 }
    ));
    assert!(matches!(replaced(r#""steps":"3"#, r#""steps":"4"#), CheckpointFault::Damaged { .. }));
    assert!(matches!(replaced("serigraph", "elsewhere"), CheckpointFault::Foreign));
    assert!(matches!(open(&[&good[..], &[0]].concat()), CheckpointFault::Damaged { .. }));
    assert!(matches!(open(b"a text that is no checkpoint"), CheckpointFault::Foreign));
    assert!(matches!(fault(Checkpoint::open(folder.path())), CheckpointFault::Read(_)));

    for (other, words) in [
        (Case { optimizer: Optimizer::lamb(0.1), ..case.clone() }, "this run's is `lamb`"),
        (
            Case { optimizer: Optimizer::sgd(0.1).momentum(0.5), ..case.clone() },
            "`sgd` with momentum",
        ),
        (case.clone().of(DType::F32, &[3, 4]), "`layer/1` is float32[2], not float32[4]"),
        (case.clone().of(DType::F32, &[3, 2, 1]), "lacks `layer/2`"),
        (case.clone().of(DType::F32, &[3]), "has `layer/1`"),
    ] {
        let fault = fault(other.replica(in_process(1).remove(0), Some(&path))).to_string();
        assert!(fault.contains(words), "{fault}");
    }
}

#[test]
fn a_failed_save_keeps_the_old_file_and_the_replicas_in_step() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.safetensors");
    let case = shared(&Case::new(Optimizer::sgd(1e6).momentum(0.5)).of(DType::F16, &[9, 9]), 2);
    case.run(None, |replica| {
        let is_first = replica.counter.replica() == 0;
        let unwritable = fault(replica.state.save(folder.path(), Default::default(), &progress()));
        replica.state.save(&path, Default::default(), &progress()).unwrap();
        let good = fs::read(&path).unwrap();
        replica.train(1..=1);
        match (unwritable, fault(replica.state.save(&path, Default::default(), &progress()))) {
            (CheckpointFault::Write(_), CheckpointFault::NotFinite { .. }) if is_first => {}
            (CheckpointFault::Elsewhere, CheckpointFault::Elsewhere) if !is_first => {}
            faults => panic!("{faults:?}"),
        }
        assert!(fs::read(&path).unwrap() == good);
    });
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}
