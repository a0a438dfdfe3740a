//! Several ranks train as one process does.

use std::fs;

use serde_json::Value;
use serigraph::DType;
use serigraph::onnx::writer::ModelWriter;

use super::{assert_near, floats, noise, numbers, tensor};
use crate::Folder;
use crate::ranks::{TCP, TWO_PROCESSES, kill_one, peaks};

/// Five steps, of which the last has fewer rows than three ranks have replicas.
const JOB: &str =
    "net.onnx -i rows.npy --target classes.npy --batch 7 --epochs 1 --shuffle 3 --lr 0.01";

const TWO_EACH: &str = "--set enableReplicatedGraphs=true --set replicatedGraphCount=2";

fn sharded(kind: &str) -> String {
    let key = format!("--set {kind}TensorLocationSettings");
    format!(
        "{key}.location.replicatedTensorSharding=On {key}.minElementsForReplicatedTensorSharding=0"
    )
}

fn with_a_net() -> Folder {
    let (folder, weight) =
        (Folder::for_training(), |shape: &[usize]| tensor(DType::F32, shape, noise));
    let nodes =
        "a = MatMul x w;b = Add a bias;c = Tanh b;d = Dropout c;e = MatMul d v;y = Add e shift";
    let shapes: [(_, &[usize]); 4] =
        [("w", &[2, 13]), ("bias", &[13]), ("v", &[13, 3]), ("shift", &[3])];
    folder.model("net.onnx", nodes, &shapes.map(|(name, shape)| (name, weight(shape))));
    folder.save("rows.npy", &weight(&[30, 2]));
    folder.save("classes.npy", &tensor(DType::I64, &[30], |row| (row * row % 3) as f64));
    folder
}

impl Folder {
    /// As [`train`](Self::train), on the `ranks`.
    #[track_caller]
    fn train_on(&self, ranks: &str, line: &str) -> Value {
        let _ = fs::remove_file(self.path("out.onnx"));
        self.succeeds(&format!("{ranks} serigraph train {line} -o out.onnx --json"))
            .parse()
            .unwrap()
    }

    fn net(&self) -> Vec<f64> {
        ["w", "bias", "v", "shift"].map(|name| self.trained(name)).concat()
    }
}

#[test]
fn ranks_that_were_not_asked_for_keep_the_mean() {
    let folder = with_a_net();
    for optimizer in ["sgd --momentum 0.9", "lamb --clip-norm 0.1 --validate 0.2"] {
        let job = format!("{JOB} --optimizer {optimizer}");
        let (one, wanted) = (folder.train(&job), folder.net());
        for ranks in ["-n 2", "-n 3", &format!("{TCP} -n 2")] {
            let all = folder.train_on(ranks, &job);
            assert_near(&numbers(&all["losses"]), &numbers(&one["losses"]));
            assert_eq!(all["validation"][0]["accuracy"], one["validation"][0]["accuracy"]);
            assert_near(&folder.net(), &wanted);
        }
    }
}

#[test]
fn replicas_that_were_asked_for_give_the_bits_of_as_many_in_one_process() {
    let (folder, job) = (with_a_net(), format!("{JOB} --optimizer sgd --threads 1"));
    let four = "--set enableReplicatedGraphs=true --set replicatedGraphCount=4";
    let one = folder.train(&format!("{job} {four}"));
    let wanted = folder.read("out.onnx");
    assert_eq!(one["plan"]["gradient_scale"], 4.0);

    folder.write("second.toml", TWO_PROCESSES);
    let job = format!("{job} --options second.toml");
    let first =
        format!("-n 1 serigraph train {job} -o out.onnx --json --set globalReplicaOffset=0 : -n 1");
    assert_eq!(folder.train_on(&first, &job)["losses"], one["losses"]);
    assert!(folder.read("out.onnx") == wanted);
}

#[test]
fn sharding_and_merging_change_only_what_is_sent() {
    let (folder, job) = (with_a_net(), format!("{JOB} --optimizer lamb {TWO_EACH}"));
    folder.train(&job);
    let (wanted, state) = (folder.net(), sharded("optimizerState"));
    let domain = |kind: &str| {
        let key = "--set optimizerStateTensorLocationSettings.location.shardingDomain";
        format!("{state} {key}.type={kind} {key}.replicaGroupSize=3")
    };
    let kinds = ["AllReduce", "ReduceScatter", "AllGather"];
    let merged = kinds
        .map(|kind| format!("--set replicatedCollectivesSettings.merge{kind}Collectives=true"));
    let ways = [
        domain("Consecutive"),
        format!("{} {}", domain("Consecutive"), merged.join(" ")),
        domain("Orthogonal"),
        sharded("accumulator"),
    ];
    let [apart, merged, ..] = ways.map(|options| {
        let plan = folder.train_on("-n 3", &format!("{job} {options}"))["plan"].take();
        assert_near(&folder.net(), &wanted);
        plan
    });
    assert!(merged["collectives"].as_u64().unwrap() * 2 < apart["collectives"].as_u64().unwrap());
}

#[test]
#[cfg(target_os = "linux")]
fn each_rank_holds_its_share_of_the_optimizer_state() {
    const WEIGHT_BYTES: u64 = 24 << 20;
    let (folder, weight) = (Folder::for_training(), floats(&[512, 512], &[0.01, -0.02, 0.01]));
    let mut model = ModelWriter::new(18).input("h0", DType::F32, &["rows", "512"]);
    for n in 0..WEIGHT_BYTES >> 20 {
        model = model
            .weight(&format!("w{n}"), &weight)
            .nodes(&format!("h{} = MatMul h{n} w{n}", n + 1));
    }
    folder.write("deep.onnx", model.finish(&["h24"]));
    folder.save("x.npy", &tensor(DType::F32, &[3, 512], noise));
    let job =
        "deep.onnx -i x.npy --target x.npy --loss mse --optimizer adamw --epochs 2 --memory 1GiB";
    let measure = |ranks: u64, options: &str| {
        peaks(&folder.succeeds(&format!("-n {ranks} serigraph train {job} {options} -o out.onnx")))
    };
    for ranks in [2, 3] {
        let expected = 2 * WEIGHT_BYTES * (ranks - 1) / ranks;
        let [whole, shared] =
            ["", &sharded("optimizerState")].map(|options| measure(ranks, options));
        let is_saved =
            |(whole, shared): (&u64, &u64)| whole.abs_diff(shared + expected) < expected / 6;
        assert!(whole.iter().zip(&shared).all(is_saved), "{whole:?} and {shared:?}");
    }

    let refusal = folder
        .exits(1, &format!("plan {} --set globalReplicationFactor=2", job.replace("1GiB", "1MiB")))
        .1;
    let least = refusal.split("would do is ").nth(1).and_then(|rest| rest.split(' ').next());
    let least: u64 = least.expect(&refusal).parse().unwrap();
    let report = folder.succeeds(&format!(
        "-n 2 serigraph train {} -o out.onnx",
        job.replace("1GiB", &least.to_string())
    ));
    assert!(peaks(&report).iter().all(|&peak| peak <= least), "{least}: {report}");
}

#[test]
fn a_checkpoint_of_some_ranks_resumes_on_others() {
    let (folder, job) =
        (with_a_net(), |epochs: usize| JOB.replace("--epochs 1", &format!("--epochs {epochs}")));
    let (losses, wanted) = (folder.losses(&job(3)), folder.net());
    let flags =
        format!("--checkpoint c.safetensors --resume c.safetensors {}", sharded("optimizerState"));
    let parts = [
        folder.train_on("-n 3", &format!("{} {flags}", job(1))),
        folder.train_on("-n 2", &format!("{} {flags}", job(2))),
        folder.train(&format!("{} {flags}", job(3))),
    ];
    assert_near(&parts.map(|part| numbers(&part["losses"])).concat(), &losses);
    assert_near(&folder.net(), &wanted);
}

#[test]
fn a_rank_that_would_train_otherwise_is_named() {
    let folder = with_a_net();
    folder.train(&format!("{JOB} --checkpoint c.safetensors"));
    folder.train(&format!("{} --checkpoint d.safetensors", JOB.replace("0.01", "0.02")));
    folder.save("fewer.npy", &floats(&[28, 2], &[0.5]));
    folder.save("theirs.npy", &tensor(DType::I64, &[28], |_| 1.0));
    fs::remove_file(folder.path("out.onnx")).unwrap();
    let job =
        format!("{} -o out.onnx --resume c.safetensors", JOB.replace("--epochs 1", "--epochs 2"));
    let first = format!("{job} --checkpoint c.safetensors");
    for (second, difference) in [
        (first.replace("--lr 0.01", "--lr 0.1"), "`--lr` is 0.1, where rank 0 has 0.01"),
        (job.clone(), "`--checkpoint` is unset"),
        (first.replace("rows.npy", "fewer.npy").replace("classes", "theirs"), "float32[28, 2]"),
        (first.replace("c.safetensors", "absent.safetensors"), "is 0, where rank 0 has 5"),
        (first.replace("c.safetensors", "d.safetensors"), "the checksum of the checkpoint"),
    ] {
        let line = format!("-n 1 serigraph train {first} : -n 1 serigraph train {second}");
        folder.fails(&line, &["rank 1 differs from rank 0", difference]);
        assert!(!folder.path("out.onnx").exists());
    }
}

#[test]
fn rows_that_mix_and_losses_that_diverge_stop_every_rank() {
    let folder = with_a_net();
    folder.model("mixing.onnx", "a = Add x b;y = Softmax a axis=0", &[("b", floats(&[2], &[0.0]))]);
    let train = |job: &str| format!("-n 2 serigraph train {job} -o out.onnx");
    folder.fails(
        &train("mixing.onnx -i x.npy --target zeros.npy --loss mse"),
        &["2 ranks", "(Softmax)"],
    );
    let wild =
        "shift.onnx -i x.npy --target zeros.npy --loss mse --optimizer sgd --lr 1e30 --epochs 9";
    folder.fails(&train(&format!("{wild} --checkpoint c.safetensors")), &["No model was written"]);
    assert!(!folder.path("out.onnx").exists());
}

#[test]
#[cfg(target_os = "linux")]
fn a_killed_rank_leaves_no_model_and_a_checkpoint_that_resumes() {
    let (folder, job) =
        (with_a_net(), |epochs: u64| JOB.replace("--epochs 1", &format!("--epochs {epochs}")));
    let line =
        format!("-n 3 serigraph train {} --checkpoint c.safetensors -o out.onnx", job(1_000_000));
    kill_one(&folder, &line, "epoch    3 ", 1);
    assert!(!folder.path("out.onnx").exists());
    let resumed = folder.train(&format!("{} --resume c.safetensors", job(0)));
    let (steps, trained) = (resumed["first_step"].as_u64().unwrap(), folder.net());
    assert!(steps >= 10);
    folder.train(&job(steps / 5));
    assert_near(&trained, &folder.net());
}

#[test]
fn a_plan_speaks_for_the_whole_job() {
    let plan: Value =
        with_a_net().succeeds(&format!("-n 3 serigraph plan {JOB} --json")).parse().unwrap();
    assert_eq!((&plan["gradient_scale"], &plan["ranks"][2]["rows"]), (&1.0.into(), &2.into()));
}
