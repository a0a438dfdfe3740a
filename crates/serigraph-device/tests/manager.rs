//! The device manager, on made-up environments and sysfs trees.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serigraph_core::DeviceType::{Cpu, Ipu, IpuModel, OfflineIpu, Sim};
use serigraph_core::{DeviceType, IpuVersion, Target};
use serigraph_device::{
    ConnectionType, Device, DeviceError, DeviceInfo, DeviceManager, DeviceRequest, Discovery,
    Environment, Selection, SyncPattern, round_up_ipus,
};
use serigraph_options::SessionOptions;
use tempfile::TempDir;

const C2: &str = "0x0001";
const C600: &str = "0x0600";

struct Machine(TempDir);

impl Machine {
    fn with_cards(products: &[&str]) -> Self {
        let machine = Self(TempDir::new().unwrap());
        for (slot, product) in products.iter().enumerate() {
            machine.plug(&format!("0000:{slot:02x}:00.0"), "0x1d95", product);
        }
        machine
    }

    fn plug(&self, address: &str, vendor: &str, product: &str) {
        let folder = self.0.path().join("bus/pci/devices").join(address);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("vendor"), format!("{vendor}\n")).unwrap();
        fs::write(folder.join("device"), format!("{product}\n")).unwrap();
    }

    fn manager_in(&self, pairs: &[(&str, &str)]) -> DeviceManager {
        DeviceManager::new(Environment::from_pairs(pairs.iter().copied())).with_sysfs(self.0.path())
    }

    fn manager(&self) -> DeviceManager {
        self.manager_in(&[])
    }

    /// Each call uses a new manager, as each session does.
    fn acquire(&self, request: DeviceRequest) -> Result<Device, DeviceError> {
        self.manager().acquire(&request)
    }
}

fn of(device_type: DeviceType) -> DeviceRequest {
    DeviceRequest::new().device_type(device_type)
}

#[test]
fn a_switch_is_on_for_exactly_four_spellings() {
    let machine = Machine::with_cards(&[C2, C2]);
    for (name, device_type) in [("POPLAR_IPUMODEL", IpuModel), ("IPU_COMPILE_ONLY", OfflineIpu)] {
        for on in ["1", "true", "True", "TRUE"] {
            let manager = machine.manager_in(&[(name, on)]);
            assert_eq!((manager.ipu_ids(), manager.ipu_count()), (Ok(vec![0]), Ok(1)));
            let listed: Vec<_> = manager.devices().iter().map(|info| info.device_type()).collect();
            assert_eq!(listed, [device_type]);
            let device = manager.acquire(&DeviceRequest::new().count(3)).unwrap();
            let unrounded = Target::ipu(device_type, IpuVersion::Ipu2, 3);
            assert_eq!((device.id(), device.target()), (0, &unrounded));
            for given in [Cpu, Ipu] {
                assert_eq!(manager.acquire(&of(given)).unwrap().target().device_type(), given);
            }
        }
        for off in ["", "0", "2", "yes", "on", "tRue", " 1", "true\n"] {
            let manager = machine.manager_in(&[(name, off)]);
            assert_eq!(manager.target(&DeviceRequest::new()).unwrap().device_type(), Cpu);
            assert_eq!(manager.ipu_ids(), Ok(vec![0, 1]));
        }
    }
    let both = Environment::from_pairs([("IPU_COMPILE_ONLY", "1"), ("POPLAR_IPUMODEL", "1")]);
    assert_eq!(both.device_type(), Some(IpuModel));
}

#[test]
fn the_environment_caps_the_instructions() {
    use serigraph_core::Capabilities;
    let machine = Machine::with_cards(&[]);
    let under = |cap| {
        let manager = machine.manager_in(&[("SERIGRAPH_INSTRUCTIONS", cap)]);
        manager.target(&DeviceRequest::new()).map(|target| target.capabilities())
    };
    assert_eq!(under("portable"), Ok(Capabilities::empty()));
    assert_eq!(under(" AVX2"), under("").map(|all| all & Capabilities::AVX2));
    assert!(under("sse").unwrap_err().to_string().contains("one of portable, avx2"));
}

#[test]
fn the_environment_keeps_only_what_is_obeyed() {
    let pairs =
        [("POPART_CACHE_DIR", ""), ("POPXL_CACHE_DIR", "xl"), ("POPLAR_ENGINE_OPTIONS", "{}")];
    let environment = Environment::from_pairs(pairs);
    assert_eq!(environment.popart_cache_dir(), Some(""));
    assert_eq!(environment.popxl_cache_dir(), Some("xl"));
    assert_eq!(environment.poplar_engine_options(), Some("{}"));
    assert_eq!(Environment::from_pairs([("HOME", "/home")]), Environment::default());
}

#[test]
fn missing_hardware_is_unavailable_but_can_be_described() {
    let manager = Machine::with_cards(&[]).manager();
    assert_eq!(manager.ipu_count(), Err(DeviceError::Unavailable));
    assert_eq!(manager.try_acquire(&of(Ipu)).unwrap_err(), DeviceError::Unavailable);
    assert_eq!(manager.acquire(&of(Sim)).unwrap_err(), DeviceError::NeedsSdk(Sim));
    assert_eq!(manager.target(&of(Ipu).count(3)), Ok(Target::ipu(Ipu, IpuVersion::Ipu2, 4)));
}

#[test]
fn cards_are_found_by_vendor_in_order_of_address() {
    let machine = Machine::with_cards(&[]);
    machine.plug("10000:01:00.0", "0x1d95", C600);
    machine.plug("c000:af:00.0", "0x1d95", "0x0002");
    machine.plug("0000:00:1f.0", "0x8086", C2);
    machine.plug("0000:35:00.0", "0x1d95", C2);
    fs::create_dir_all(machine.0.path().join("bus/pci/devices/unplugged")).unwrap();
    fs::create_dir_all(machine.0.path().join("bus/pci/devices/unreadable/vendor")).unwrap();

    let listing = serde_json::to_value(machine.manager().devices()).unwrap();
    let rows = listing.as_array().unwrap().iter().map(|row| {
        serde_json::json!([
            row["id"],
            row["type"],
            row["target"]["architecture"],
            row["pci_address"]
        ])
    });
    let expected = serde_json::json!([
        [0, "cpu", std::env::consts::ARCH, null],
        [0, "ipu", "ipu1", "0000:35:00.0"],
        [1, "ipu", "ipu1", "c000:af:00.0"],
        [2, "ipu", "ipu21", "10000:01:00.0"],
    ]);
    assert_eq!(rows.collect::<serde_json::Value>(), expected);
}

#[test]
fn groups_are_aligned_and_numbered_after_the_single_cards() {
    let machine = Machine::with_cards(&[C2; 8]);
    let first = machine.acquire(of(Ipu)).unwrap();
    let pair = machine.acquire(of(Ipu).count(2)).unwrap();
    let four = machine.acquire(of(Ipu).count(3)).unwrap();
    assert_eq!([first.id(), pair.id(), four.id()], [0, 9, 13]);
    assert_eq!(four.target(), &Target::ipu(Ipu, IpuVersion::Ipu1, 4));
    assert_eq!(machine.acquire(of(Ipu).count(2)).unwrap_err(), DeviceError::Busy);
    assert!(machine.manager().try_acquire(&of(Ipu).id(2)).unwrap().is_none());
    drop((first, pair, four));
    assert_eq!(machine.acquire(of(Ipu).id(14)).unwrap().target().device_count(), 8);
}

#[test]
fn cards_must_fit_the_whole_request() {
    let machine = Machine::with_cards(&[C2, C600]);
    assert_eq!(machine.acquire(of(Ipu).ipu_version(IpuVersion::Ipu21)).unwrap().id(), 1);
    let request = of(Ipu).tiles(1300);
    let expected = Target::ipu(Ipu, IpuVersion::Ipu21, 1).with_tiles(1300);
    assert_eq!(machine.manager().target(&request).as_ref(), Ok(&expected));
    assert_eq!(machine.acquire(request).unwrap().target(), &expected);
    for request in [of(Ipu).count(2), of(Ipu).id(3), of(Ipu).id(0).count(2), of(Ipu).tiles(0)] {
        assert!(matches!(machine.acquire(request), Err(DeviceError::NoMatch { .. })));
    }
    assert_eq!(
        machine.acquire(of(Ipu).count(3).ipu_version(IpuVersion::Ipu2)).unwrap_err().to_string(),
        "the IPUs asked for (a group of 4, ipu2) are unavailable: this machine has ipu1 (id 0), \
         ipu21 (id 1); ask for those, or use the device type ipu-model"
    );
}

#[test]
fn an_on_demand_device_attaches_once_its_card_is_released() {
    let machine = Machine::with_cards(&[C2]);
    let on_demand = || machine.acquire(of(Ipu).connection_type(ConnectionType::OnDemand)).unwrap();
    let waiting = on_demand();
    let holder = machine.acquire(of(Ipu)).unwrap();
    assert_eq!((holder.is_attached(), waiting.is_attached()), (true, false));
    // Dropping a device that never attached must not free the holder's card.
    drop(on_demand());
    assert_eq!(waiting.attach(Duration::ZERO), Err(DeviceError::Busy));

    thread::scope(|scope| {
        let waiters = [(); 2].map(|()| scope.spawn(|| waiting.attach(Duration::MAX)));
        drop(holder);
        assert_eq!(waiters.map(|waiter| waiter.join().unwrap()), [Ok(()), Ok(())]);
    });
    assert!(waiting.is_attached());
    assert_eq!(machine.acquire(of(Ipu)).unwrap_err(), DeviceError::Busy);
}

#[test]
fn racing_threads_never_share_a_card() {
    let machine = Machine::with_cards(&[C2; 4]);
    let devices = thread::scope(|scope| {
        [(); 8]
            .map(|()| scope.spawn(|| machine.acquire(of(Ipu))))
            .map(|racer| racer.join().unwrap())
    });
    let mut ids: Vec<usize> = devices.iter().flatten().map(Device::id).collect();
    ids.sort();
    assert_eq!(ids, [0, 1, 2, 3]);
}

#[test]
fn random_selection_is_a_repeatable_shuffle() {
    let machine = Machine::with_cards(&[C2; 8]);
    let order = |selection| {
        let devices = [(); 8].map(|()| machine.acquire(of(Ipu).selection(selection)).unwrap());
        devices.each_ref().map(Device::id)
    };
    let mut shuffled = order(Selection::Random);
    assert_eq!(shuffled, order(Selection::Random));
    assert!(!shuffled.is_sorted());
    shuffled.sort();
    assert_eq!(shuffled, order(Selection::First));
}

#[test]
fn only_an_offline_ipu_is_never_attached() {
    let machine = Machine::with_cards(&[C2]);
    for device_type in [Cpu, IpuModel, Ipu, OfflineIpu] {
        for &connection in ConnectionType::ALL {
            let acquired = machine.acquire(of(device_type).connection_type(connection));
            let expected = if (device_type == OfflineIpu) == (connection == ConnectionType::Never) {
                Ok(connection == ConnectionType::Always)
            } else {
                Err(DeviceError::WrongConnection { device_type, connection })
            };
            assert_eq!(acquired.map(|device| device.is_attached()), expected);
        }
    }
    let offline =
        machine.acquire(of(OfflineIpu).sync_pattern(SyncPattern::SinglePipeline)).unwrap();
    assert_eq!(offline.sync_pattern(), SyncPattern::SinglePipeline);
    assert!(offline.attach(Duration::ZERO).is_err());
}

#[test]
fn the_host_is_shared_and_its_threads_are_divided() {
    let machine = Machine::with_cards(&[]);
    let requests = [
        of(Cpu).threads(6),
        of(Cpu).threads(6).count(2),
        of(Cpu).threads(6).count(8),
        of(IpuModel).threads(3),
    ];
    let held = requests.map(|request| machine.acquire(request).unwrap());
    let facts = held.each_ref().map(|device| {
        (device.target().device_count(), device.target().workers(), device.host_threads())
    });
    assert_eq!(facts, [(1, 6, 6), (2, 3, 6), (8, 1, 6), (1, 6, 3)]);
}

#[test]
fn counts_out_of_range_are_refused() {
    let manager = Machine::with_cards(&[]).manager();
    let mk1 = || of(OfflineIpu).ipu_version(IpuVersion::Ipu1);
    for (request, message) in [
        (of(Cpu).count(0), "cannot use 0 devices; ask for 1 to 65536"),
        (of(Ipu).count(65_537), "cannot use 65537 devices; ask for 1 to 65536"),
        (of(Cpu).threads(0), "cannot use 0 threads; ask for 1 to 4096"),
        (of(Cpu).threads(4097), "cannot use 4097 threads; ask for 1 to 4096"),
        (of(IpuModel).tiles(0), "cannot use 0 tiles per IPU; ask for 1 to 1472"),
        (mk1().tiles(1472), "cannot use 1472 tiles per IPU; ask for 1 to 1216"),
        (of(Cpu).id(1), "there is no cpu device 1; the only id of that type is 0"),
    ] {
        assert_eq!(manager.acquire(&request).unwrap_err().to_string(), message);
        assert_eq!(manager.target(&request).unwrap_err().to_string(), message);
    }
    let top = usize::MAX / 2 + 1;
    assert_eq!([1, 3, 64, top].map(round_up_ipus), [1, 4, 64, top].map(Ok));
    assert!(round_up_ipus(0).is_err() && round_up_ipus(top + 1).is_err());
}

#[test]
fn session_options_make_a_request() {
    assert_eq!(DeviceRequest::from_options(&SessionOptions::default()), DeviceRequest::new());
    let text = "deviceType = 'ipu-model'
                deviceCount = 2
                threads = 3
                ipuVersion = 'ipu1'
                tilesPerIPU = 4";
    let request = DeviceRequest::from_options(&SessionOptions::from_toml(text).unwrap());
    assert_eq!(request, of(IpuModel).count(2).threads(3).ipu_version(IpuVersion::Ipu1).tiles(4));
}

#[test]
fn names_are_poparts() {
    let connections = ["always", "on-demand", "never"].map(|name| name.parse().unwrap());
    assert_eq!(ConnectionType::ALL, connections);
    let patterns: Vec<_> =
        SyncPattern::ALL.iter().map(|p| (p.name(), p.sync_configuration())).collect();
    let expected = [
        ("full", None),
        ("singlePipeline", Some("ipuAndAll")),
        ("replicaAndLadder", Some("intraReplicaAndLadder")),
    ];
    assert_eq!(patterns, expected);
    assert_eq!("Random".parse(), Ok(Selection::Random));
}

#[cfg(target_os = "linux")]
mod linux {
    use super::*;

    fn field(file: &str, name: &str) -> String {
        let text = fs::read_to_string(file).unwrap();
        let line = text.lines().find(|line| line.starts_with(name)).unwrap();
        line.split_once(':').unwrap().1.trim().to_owned()
    }

    #[test]
    fn default_threads_stay_within_the_affinity_mask() {
        // Affinity belongs to a thread, so narrowing a new one's leaves the other tests alone.
        let narrowed = thread::spawn(|| {
            let status = "/proc/thread-self/status";
            let allowed = field(status, "Cpus_allowed_list");
            let first = allowed.split([',', '-']).next().unwrap();
            let mut taskset = std::process::Command::new("taskset");
            let output = taskset.args(["-pc", first, &field(status, "Pid")]).output();
            assert!(output.expect("this test needs `taskset`").status.success());
            Machine::with_cards(&[]).acquire(DeviceRequest::new()).unwrap().host_threads()
        });
        assert_eq!(narrowed.join().unwrap(), 1);
    }

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn capabilities_agree_with_the_kernel() {
        use serigraph_core::Capabilities;

        let flags = field("/proc/cpuinfo", "flags");
        let has = |all: &str| all.split(' ').all(|one| flags.split(' ').any(|flag| flag == one));
        let found = Machine::with_cards(&[]).manager().target(&of(Cpu)).unwrap().capabilities();
        assert_eq!(found.contains(Capabilities::AVX2), has("avx2 fma f16c"));
        assert_eq!(found.contains(Capabilities::AVX512), has("avx512f avx512vl avx512bw avx512dq"));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn rounding_gives_the_least_power_of_two_that_is_enough(bits: usize, shift in 1..usize::BITS) {
        let count = (bits >> shift) + 1;
        let rounded = round_up_ipus(count).unwrap();
        prop_assert!(rounded.is_power_of_two() && rounded >= count && rounded / 2 < count);
    }

    /// Each step acquires that many cards, or for 0 releases the oldest device.
    #[test]
    fn the_first_free_aligned_group_is_granted(cards in 1usize..10, steps in vec(0usize..6, 1..16)) {
        let machine = Machine::with_cards(&vec![C600; cards]);
        let mut held: Vec<(Device, std::ops::Range<usize>)> = Vec::new();
        for count in steps {
            if count == 0 {
                held.drain(..held.len().min(1));
                continue;
            }
            let size = count.next_power_of_two();
            let busy: BTreeSet<usize> = held.iter().flat_map(|(_, cards)| cards.clone()).collect();
            let members = |group: usize| group * size..(group + 1) * size;
            let free = (0..cards / size).find(|&group| busy.range(members(group)).next().is_none());
            let smaller_groups: usize = (0..size.ilog2()).map(|level| cards >> level).sum();

            let request = of(Ipu).count(count);
            let device = machine.acquire(request.clone()).ok();
            prop_assert_eq!(device.as_ref().map(Device::id), free.map(|group| smaller_groups + group));
            if let Some((device, group)) = device.zip(free) {
                prop_assert_eq!(device.target(), &machine.manager().target(&request).unwrap());
                held.push((device, members(group)));
            }
        }
    }
}

/// Three cards, of which the second is unlike the others.
#[derive(Debug)]
struct Cards;

impl Discovery for Cards {
    fn device_type(&self) -> DeviceType {
        DeviceType::Cuda
    }

    fn discover(&self) -> Result<Vec<DeviceInfo>, DeviceError> {
        let card =
            |name| Target::accelerator(DeviceType::Cuda, name, 4, 32, 1200, Default::default());
        Ok(["a", "b", "a"]
            .into_iter()
            .enumerate()
            .map(|(id, name)| DeviceInfo::new(id, card(name)))
            .collect())
    }
}

#[test]
fn devices_take_like_cards_in_turn_and_divide_their_memory() {
    let request = DeviceRequest::new().device_type(DeviceType::Cuda);
    let bare = DeviceManager::new(Environment::default());
    assert!(matches!(bare.acquire(&request), Err(DeviceError::Missing { .. })));
    assert_eq!(bare.target(&request).unwrap().device_type(), DeviceType::Cuda);

    let manager = bare.with_discovery(Arc::new(Cards));
    let listed =
        manager.devices().into_iter().filter(|info| info.device_type() == DeviceType::Cuda);
    assert_eq!(listed.count(), 3);
    let granted = |request: DeviceRequest| {
        let device = manager.acquire(&request).unwrap();
        let cards = (0..device.target().device_count()).map(|member| device.card(member).unwrap());
        (cards.collect::<Vec<_>>(), device.target().memory_bytes().unwrap())
    };
    assert_eq!(granted(request.clone().count(2)), (vec![0, 2], 1200));
    assert_eq!(granted(request.clone().count(3)), (vec![0, 2, 0], 600));
    assert_eq!(granted(request.clone().count(2).id(2)), (vec![2, 0], 1200));
    assert_eq!(granted(request.clone().count(3).id(1)), (vec![1, 1, 1], 400));
    let message = manager.acquire(&request.id(3)).unwrap_err().to_string();
    assert!(message.ends_with("none has the id 3; the ids are [0, 1, 2]"), "{message}");
}
