//! `hf:` references, against a hub of the test's own.

mod faults;
mod stand_in;

use std::fs;
use std::process::Stdio;

use serigraph::Tensor;
use serigraph::onnx::proto::EntryProto;
use serigraph::onnx::writer::ModelWriter;

use self::stand_in::{StandIn, TOKEN, commit, etag};
use crate::{Folder, array};

/// A model whose output `w` is two bytes of the file `location`.
pub(crate) fn external(location: &str) -> Vec<u8> {
    let mut model = ModelWriter::new(18).weight("w", &Tensor::new([2], vec![0u8; 2]).unwrap());
    let weight = &mut model.graph.initializer[0];
    weight.raw_data.clear();
    weight.data_location = 1;
    weight.external_data = vec![EntryProto { key: "location".into(), value: location.into() }];
    model.finish(&["w"])
}

/// The files of a model `m.onnx` that gives `value` twice.
fn model(value: u8) -> Vec<(&'static str, Vec<u8>)> {
    vec![("m.onnx", external("data")), ("data", vec![value; 2])]
}

const REPOSITORY: &str = "home/hub/models--owner--repo";

impl StandIn {
    /// A command line that runs `hf:owner/` and then the `rest`.
    fn line(&self, rest: &str) -> String {
        format!("HF_ENDPOINT={} HF_HOME=home run -o out hf:owner/{rest}", self.endpoint)
    }

    /// The value that it gives.
    #[track_caller]
    fn run(&self, folder: &Folder, rest: &str) -> u8 {
        folder.exits(0, &self.line(rest));
        array(&folder.read("out/w.npy")).1[0]
    }
}

#[test]
#[cfg(unix)]
fn a_model_comes_with_its_data_into_the_cache_as_python_lays_it_out() {
    let (folder, name) = (Folder::new(), "onnx/in/onnx::w 1");
    let files = vec![("onnx/m.onnx", external("./in/onnx::w 1")), (name, vec![7, 8])];
    let (hub, tag) = (StandIn::new(files), etag(name, &[7, 8]));
    let (_, log) = folder.exits(0, &hub.line("repo/onnx/m.onnx"));
    assert!(log.contains(&format!("downloading `{name}` from owner/repo")), "{log}");
    assert_eq!(array::<u8>(&folder.read("out/w.npy")).1, [7, 8]);
    assert_eq!(folder.read(&format!("{REPOSITORY}/refs/main")), commit(0).as_bytes());
    let link = fs::read_link(folder.path(&format!("{REPOSITORY}/snapshots/{}/{name}", commit(0))));
    assert_eq!(link.unwrap().to_str().unwrap(), format!("../../../../blobs/{tag}"));
    assert_eq!(fs::read_dir(folder.path(&format!("{REPOSITORY}/blobs"))).unwrap().count(), 2);
    assert!(folder.path(&format!("home/hub/.locks/models--owner--repo/{tag}.lock")).exists());
    hub.requests();
    assert_eq!((hub.run(&folder, "repo/onnx/m.onnx"), hub.requests().len()), (7, 1));
}

#[test]
fn a_branch_is_checked_again_and_a_commit_is_not() {
    let (folder, hub) = (Folder::new(), StandIn::new(model(1)));
    assert_eq!(hub.run(&folder, "repo/m.onnx"), 1);
    hub.repository().commits.push(model(2));
    hub.requests();
    // The model itself is the same in both commits.
    assert_eq!((hub.run(&folder, "repo/m.onnx"), hub.transfers()), (2, vec![0]));
    assert_eq!(hub.run(&folder, &format!("repo@{}/m.onnx", commit(0))), 1);
    assert_eq!(hub.requests(), []);
    assert_eq!(hub.run(&folder, "repo@refs/pr/1/m.onnx"), 1);
    assert_eq!(hub.run(&folder, "repo@refs%2Fpr%2F1/m.onnx HF_HUB_OFFLINE=1"), 1);
    folder.refuses(
        &hub.line("repo@v9/m.onnx"),
        "`hf:owner/repo@v9/m.onnx`: the repository has no such",
    );
}

#[test]
fn a_push_during_a_download_does_not_mix_two_commits() {
    let (folder, hub) = (Folder::new(), StandIn::new(model(1)));
    hub.repository().push = Some(vec![("m.onnx", external("new")), ("data", vec![2, 2])]);
    assert_eq!(hub.run(&folder, "repo/m.onnx"), 1);
    // That commit lacks its data. The older one is still whole.
    folder.refuses(&hub.line("repo/m.onnx"), "`hf:owner/repo/new`: the hub has no such file");
    assert!(folder.path(&format!("{REPOSITORY}/.no_exist/{}/new", commit(1))).is_file());
    assert_eq!(hub.run(&folder, "repo/m.onnx HF_HUB_OFFLINE=1"), 1);
}

#[test]
fn the_cache_serves_when_offline_or_when_the_hub_cannot() {
    let (folder, hub) = (Folder::new(), StandIn::new(model(1)));
    folder.refuses(&hub.line("repo/m.onnx HF_HUB_OFFLINE=1"), "HF_HUB_OFFLINE is set");
    assert_eq!(hub.requests(), []);
    hub.run(&folder, "repo/m.onnx HF_HUB_CACHE=other HF_HUB_DISABLE_SYMLINKS=1");
    assert!(!folder.path("home").exists());
    let cached = folder.path(&format!("other/models--owner--repo/snapshots/{}/data", commit(0)));
    assert!(cached.is_file() && !cached.is_symlink());
    hub.repository().commits.push(model(2));
    hub.requests();
    assert_eq!(hub.run(&folder, "repo/m.onnx HF_HUB_CACHE=other HF_HUB_OFFLINE=true"), 1);
    assert_eq!(hub.requests(), []);
    hub.repository().statuses = [503].into();
    let (_, log) = folder.exits(0, &hub.line("repo/m.onnx HF_HUB_CACHE=other"));
    assert!(log.contains("using the cached copy") && hub.requests().len() == 1, "{log}");
    // A file that the branch has lost is not served as if it were still there.
    hub.repository().commits.push(Vec::new());
    folder.refuses(&hub.line("repo/m.onnx HF_HUB_CACHE=other"), "no such file");
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let (folder, hub) = (Folder::new(), StandIn::new(model(1)));
    hub.repository().is_gated = true;
    folder.refuses(&hub.line("repo/m.onnx HF_TOKEN="), "or set HF_TOKEN");
    assert_eq!(Vec::from_iter(hub.requests().into_iter().map(|it| it.authorization)), [None]);
    folder.refuses(&hub.line("repo/m.onnx HF_TOKEN=stale"), "the token gives no access");
    fs::create_dir_all(folder.path("home")).unwrap();
    folder.write("home/token", format!("{TOKEN}\n"));
    for rest in ["renamed/m.onnx HF_TOKEN=", "repo/m.onnx HF_TOKEN=key HF_TOKEN_PATH=absent"] {
        assert_eq!(hub.run(&folder, rest), 1);
        let requests = hub.requests();
        assert!(requests.iter().any(|it| it.is_for_storage));
        assert!(requests.iter().all(|it| it.authorization.is_some() != it.is_for_storage));
    }
}

#[test]
fn a_certificate_is_trusted_only_once_its_authority_is_named() {
    let (folder, (hub, authority)) = (Folder::new(), StandIn::secure(model(1)));
    folder.write("own.pem", authority);
    folder.write("other.pem", StandIn::secure(Vec::new()).1);
    for variable in ["", "SSL_CERT_FILE=other.pem", "SSL_CERT_FILE=absent.pem"] {
        folder.refuses(&hub.line(&format!("repo/m.onnx {variable}")), "has it in SSL_CERT_FILE");
    }
    assert_eq!(hub.requests(), []);
    assert_eq!(hub.run(&folder, "repo/m.onnx SSL_CERT_FILE=own.pem"), 1);
}

#[test]
#[cfg(target_os = "linux")]
fn a_download_stays_within_the_least_budget() {
    let (folder, (hub, authority)) = (Folder::new(), StandIn::secure(model(1)));
    folder.write("own.pem", authority);
    let job = hub.line("repo/m.onnx SSL_CERT_FILE=own.pem").replace("run -o out", "");
    let least = crate::budget::least(&folder, &job);
    let report = folder.exits(0, &format!("run {job} HF_HOME=empty --memory {least}")).0;
    let measured = report.lines().find_map(|line| line.strip_prefix("measured peak ")).unwrap();
    assert!(measured.parse::<serigraph::options::ByteSize>().unwrap().bytes() <= least, "{report}");
}

#[test]
fn processes_that_start_together_download_each_file_once() {
    let (folder, hub) = (Folder::new(), StandIn::new(model(1)));
    let start = |number: u8| {
        let line = hub.line("repo/m.onnx").replace("-o out", &format!("-o out{number}"));
        folder.command(&line).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
    };
    for (number, child) in Vec::from_iter((0..6).map(start)).into_iter().enumerate() {
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success(), "{output:?}");
        assert_eq!(array::<u8>(&folder.read(&format!("out{number}/w.npy"))).1, [1, 1]);
    }
    assert_eq!(hub.transfers(), [0, 0]);
}

#[test]
fn a_bad_reference_is_refused_with_its_cause() {
    let (folder, hub) = (Folder::new(), StandIn::new(vec![("up.onnx", external("../data"))]));
    for path in ["", "/", "/../m.onnx", "/m.onnx?download=true", "@main", "@/m.onnx"] {
        folder.refuses(&hub.line(&format!("repo{path}")), "give hf:OWNER/REPO/PATH");
    }
    folder.refuses(&hub.line("repo/up.onnx"), "`../data` is outside the model's folder");
    assert!(hub.requests().iter().all(|request| request.path.ends_with("/up.onnx")));
    folder.refuses(&hub.line("absent/m.onnx"), "the repository is missing");
    folder.refuses(&hub.line("repo/m.onnx HF_ENDPOINT=mirror"), "set HF_ENDPOINT");
}
