//! The library's side. Each test starts copies of itself as the ranks.

use std::{env, thread};

use serigraph::device::CollectiveError;
use serigraph::device::suite::collectives::CASES;
use serigraph::{
    Cluster, ClusterError, CompileError, Error, Loss, Model, Optimizer, Session, SessionOptions,
    Tensor, Trainer,
};

use super::{TCP, TWO_HOSTS};
use crate::Folder;

/// What a rank is to do, in words that its test understands.
const TASK: &str = "SERIGRAPH_TEST_TASK";

/// A job that has failed does not end MPI.
const MAY_FAIL: &str = "--mca orte_allowed_exit_without_sync 1";

/// In a rank, this gives the cluster and the task. Elsewhere it runs the test as each of `jobs`: the
/// arguments for `mpirun`, the ranks and a task.
fn as_ranks(jobs: &[(&str, usize, String)]) -> Option<(Cluster, String)> {
    if let Ok(task) = env::var(TASK) {
        return Some((Cluster::join().unwrap(), task));
    }
    let (folder, test) = (Folder::new(), thread::current().name().unwrap().to_owned());
    for (arguments, ranks, task) in jobs {
        let mut mpirun = folder.mpirun(&format!("{arguments} -n {ranks}"));
        mpirun.arg(env::current_exe().unwrap()).args(["--exact", &test]).env(TASK, task);
        let output = mpirun.output().unwrap();
        let log = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        let passed = log.matches("1 passed").count();
        assert!(output.status.success() && passed == *ranks, "{ranks} ranks, {task}: {log}");
    }
    None
}

#[test]
fn mpi_passes_the_suite_of_collectives() {
    let mut jobs = Vec::new();
    for (arguments, ranks, local) in [("", 2, 1), ("", 3, 1), (TCP, 2, 2), ("", 3, 2), ("", 2, 3)] {
        jobs.push((arguments, ranks, format!("{} {local}", CASES[0].name())));
    }
    for case in &CASES[1..] {
        jobs.extend(
            [(2, 2), (3, 1)]
                .map(|(ranks, local)| (MAY_FAIL, ranks, format!("{} {local}", case.name()))),
        );
    }
    let Some((cluster, task)) = as_ranks(&jobs) else { return };
    let (name, local) = task.split_once(' ').unwrap();
    let case = CASES.iter().find(|case| case.name() == name).unwrap();
    case.run(&cluster.collectives(local.parse().unwrap())).unwrap();
}

#[test]
#[cfg(target_os = "linux")]
fn a_rank_with_a_host_of_its_own_has_all_its_cores_unless_the_user_bound_it() {
    let cores = || thread::available_parallelism().unwrap().to_string();
    let (before, bound) = (cores(), format!("{TWO_HOSTS} --bind-to core"));
    let Some((_cluster, wanted)) = as_ranks(&[(TWO_HOSTS, 2, cores()), (&bound, 2, "kept".into())])
    else {
        return;
    };
    assert_eq!(cores(), if wanted == "kept" { before } else { wanted });
}

fn images(rows: usize) -> Tensor {
    Tensor::new([rows, 1, 8, 8], (0..rows * 64).map(|at| (at % 17) as f32 / 17.0).collect())
        .unwrap()
}

#[test]
fn a_session_gives_rank_0_the_outputs_of_each_run() {
    let Some((cluster, _)) = as_ranks(&[("", 3, String::new())]) else { return };
    let alone = Session::open("digits.onnx").unwrap();
    let shared = Session::builder().cluster(&cluster).open("digits.onnx").unwrap();
    assert_eq!(shared.options().global_replica_offset(), cluster.rank());
    // Shapes that differ are refused on every rank, and the job goes on.
    let refusal = shared.run([("image", images(5 + cluster.rank() / 2))]).unwrap_err();
    assert!(matches!(refusal, Error::Cluster(ClusterError::Mismatch { rank: 2, .. })), "{refusal}");
    for rows in [10, 2, 10, 301] {
        let [wanted, outputs] =
            [&alone, &shared].map(|it| it.run([("image", images(rows))]).unwrap());
        match cluster.rank() {
            0 => assert_eq!(outputs, wanted),
            _ => assert_eq!(outputs.iter().len(), 0),
        }
    }
}

#[test]
fn nobody_waits_for_a_rank_that_has_left() {
    let Some((cluster, _)) = as_ranks(&[(MAY_FAIL, 2, String::new())]) else { return };
    let session = Session::builder().cluster(&cluster).open("digits.onnx").unwrap();
    if cluster.rank() == 0 {
        let error = session.run([("image", images(4))]).unwrap_err();
        assert_eq!(error.to_string(), CollectiveError::Abandoned.to_string());
    }
}

#[test]
fn trainers_with_unequal_room_follow_one_plan_and_outlive_a_mismatch() {
    const CROWD: u64 = 256 << 20;
    let Some((cluster, _)) = as_ranks(&[("", 2, String::new())]) else { return };
    let trainer = |cluster: &Cluster, memory: u64| {
        let options = SessionOptions::from_toml(&format!("memory = {memory}")).unwrap();
        let builder = Trainer::builder(Loss::CrossEntropy, Optimizer::sgd(0.1)).options(options);
        let builder = builder.cluster(cluster).beside(CROWD * cluster.rank() as u64);
        builder.build(Model::open("digits.onnx").unwrap()).unwrap()
    };
    let step = |trainer: &mut Trainer| {
        let labels = Tensor::new([64], (0..64i64).map(|row| row % 10).collect()).unwrap();
        trainer.step([("image", &images(64))], Some(labels.view()))
    };
    let Err(Error::Compile(CompileError::DeviceMemory(short))) = step(&mut trainer(&cluster, 1))
    else {
        panic!("a byte is no budget");
    };
    assert!(short.needed > CROWD);
    let (mut alone, mut shared) =
        (trainer(&Cluster::default(), CROWD), trainer(&cluster, short.needed));
    for _ in 0..3 {
        let [wanted, loss] = [&mut alone, &mut shared].map(|it| step(it).unwrap().loss());
        assert!((loss - wanted).abs() < 1e-5 * wanted, "{loss}, not {wanted}");
        shared.set_learning_rate(0.1 + cluster.rank() as f64).unwrap();
        assert!(step(&mut shared).unwrap_err().to_string().contains("the optimizer is"));
        shared.set_learning_rate(0.1).unwrap();
    }
}
