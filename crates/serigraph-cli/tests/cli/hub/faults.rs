//! Downloads that go wrong. These call the library, which can be told not to wait between attempts.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use serigraph_io::hub::{Fault, Hub, HubError, Settings};

use super::REPOSITORY;
use super::stand_in::Mishap::{Altered, Cut, CutUnannounced, Longer, Stall, Status, Whole};
use super::stand_in::{Mishap, StandIn, commit, etag};
use crate::Folder;

/// The hub gives the size and the SHA-256 of the first, and only Git's hash of the second.
const NAMES: [&str; 2] = ["large.onnx", "small.json"];

struct Case {
    folder: Folder,
    hub: StandIn,
    name: &'static str,
    bytes: Vec<u8>,
    settings: Settings,
}

impl Case {
    fn new(name: &'static str, mishaps: &[Mishap]) -> Self {
        let bytes = Vec::from_iter((0..1024u32).map(|at| (at % 251) as u8));
        let (folder, hub) = (Folder::new(), StandIn::new(vec![(name, bytes.clone())]));
        hub.repository().mishaps.extend(mishaps);
        let mut settings = Settings::new(folder.path("home/hub"));
        (settings.endpoint, settings.first_wait) = (hub.endpoint.clone(), Duration::ZERO);
        fs::create_dir_all(folder.path(&format!("{REPOSITORY}/blobs"))).unwrap();
        Self { folder, hub, name, bytes, settings }
    }

    fn blob(&self, suffix: &str) -> PathBuf {
        self.folder.path(&format!("{REPOSITORY}/blobs/{}{suffix}", etag(self.name, &self.bytes)))
    }

    /// The first byte of each transfer that it took to get the right file.
    #[track_caller]
    fn fetch(&self) -> Result<Vec<usize>, Fault> {
        let hub = Hub::new(self.settings.clone()).unwrap();
        let outcome = hub.files(&"owner/repo".parse().unwrap(), &[self.name]);
        let transfers = self.hub.transfers();
        match outcome {
            Ok(folder) => assert_eq!(fs::read(folder.join(self.name)).unwrap(), self.bytes),
            Err(HubError::Download { fault, .. }) => {
                let place = format!("{REPOSITORY}/snapshots/{}/{}", commit(0), self.name);
                assert!(!self.blob("").exists() && !self.folder.path(&place).exists());
                return Err(fault);
            }
            Err(other) => panic!("{other}"),
        }
        assert!(!self.blob(".incomplete").exists());
        Ok(transfers)
    }
}

#[test]
fn a_transfer_goes_on_from_where_it_broke() {
    for name in NAMES {
        let fetch = |mishaps: &[Mishap]| Case::new(name, mishaps).fetch().unwrap();
        assert_eq!(fetch(&[Cut, Status(503), Status(429), Cut]), [0, 512, 512, 512, 768]);
        assert_eq!(fetch(&[Cut, Whole]), [0, 512]);
        assert_eq!(fetch(&[Cut; 9]).len(), 10, "each got further");
        assert_eq!(fetch(&[CutUnannounced]).len(), 2);
    }
}

#[test]
fn a_transfer_that_stands_still_is_given_up_and_resumed() {
    let mut case = Case::new(NAMES[0], &[Stall]);
    case.settings.download_timeout = Duration::from_secs(1);
    assert_eq!(case.fetch().unwrap().last(), Some(&512));
}

#[test]
fn what_was_altered_on_the_way_is_never_kept() {
    for (name, mishap) in NAMES.into_iter().flat_map(|name| [(name, Altered), (name, Longer)]) {
        let case = Case::new(name, &[mishap; 3]);
        assert!(matches!(case.fetch(), Err(Fault::Altered(_))));
        assert!(!case.blob(".incomplete").exists());
        assert_eq!(case.fetch().unwrap(), [0, 0]);
    }
}

#[test]
fn attempts_end_and_leave_their_part_for_the_next_process() {
    let case = Case::new(NAMES[0], &[&[Cut][..], &[Status(502); 5]].concat());
    assert!(matches!(case.fetch(), Err(Fault::Status { status: 502, .. })));
    case.hub.repository().statuses = [500; 6].into();
    assert!(matches!(case.fetch(), Err(Fault::Status { status: 500, .. })));
    case.hub.repository().statuses = [400].into();
    assert!(matches!(case.fetch(), Err(Fault::Status { status: 400, .. })));
    case.hub.repository().statuses = [500; 5].into();
    assert_eq!(case.fetch().unwrap(), [512]);
}

#[test]
fn a_partial_file_is_used_only_as_far_as_it_is_right() {
    for name in NAMES {
        let fetch = |partial: &dyn Fn(&[u8]) -> Vec<u8>| {
            let case = Case::new(name, &[]);
            fs::write(case.blob(".incomplete"), partial(&case.bytes)).unwrap();
            case.fetch().unwrap()
        };
        assert_eq!(fetch(&|whole| whole.into()), [0; 0]);
        assert_eq!(fetch(&|whole| whole[..100].into()), [100]);
        assert_eq!(fetch(&|_| vec![9; 100]), [100, 0]);
        assert_eq!(fetch(&|_| vec![9; 1024]).last(), Some(&0));
        assert_eq!(fetch(&|whole| whole.repeat(2)).last(), Some(&0));
    }
}

#[test]
fn a_cached_file_that_is_cut_or_lost_is_fetched_again() {
    let case = Case::new(NAMES[0], &[]);
    fs::write(case.blob(""), [9; 1024]).unwrap();
    assert_eq!(case.fetch().unwrap(), [0]);
    fs::write(case.blob(""), &case.bytes[..100]).unwrap();
    assert_eq!(case.fetch().unwrap(), [0]);
    fs::remove_file(case.blob("")).unwrap();
    assert_eq!(case.fetch().unwrap(), [0]);
}

#[test]
fn a_process_waits_for_the_lock_of_another_client_and_takes_its_file() {
    let (folder, model) = (Folder::new(), super::model(1));
    let (tag, bytes) = (etag(model[0].0, &model[0].1), model[0].1.clone());
    let (hub, locks) = (StandIn::new(model), folder.path("home/hub/.locks/models--owner--repo"));
    fs::create_dir_all(&locks).unwrap();
    let lock = File::create(locks.join(format!("{tag}.lock"))).unwrap();
    lock.lock().unwrap();
    let mut run = folder.command(&hub.line("repo/m.onnx"));
    let mut child = run.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(log.any(|line| line.contains("waiting for another process")));
    folder.write(&format!("{REPOSITORY}/blobs/{tag}"), bytes);
    lock.unlock().unwrap();
    assert!(!log.any(|line| line.contains("downloading `m.onnx`")));
    assert!(child.wait().unwrap().success());
}
