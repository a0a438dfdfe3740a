//! Turning a request into a device.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serigraph_core::{Capabilities, DeviceType, IpuVersion, Target};

use crate::cards::{self, Card};
use crate::claim::Claim;
use crate::error::in_range;
use crate::{
    ConnectionType, Device, DeviceError, DeviceInfo, DeviceRequest, Discovery, Environment,
    Selection, discovery, host, round_up_ipus,
};

const MOST_DEVICES: usize = 65_536;
const MOST_THREADS: usize = 4096;
const SHUFFLE_SEED: u64 = 1;

/// Lists devices and hands them out.
#[derive(Clone, Debug)]
pub struct DeviceManager {
    environment: Environment,
    sysfs: PathBuf,
    discoveries: Vec<Arc<dyn Discovery>>,
}

impl DeviceManager {
    /// A manager of this machine's devices. It probes nothing until it is asked.
    pub fn new(environment: Environment) -> Self {
        Self { environment, sysfs: "/sys".into(), discoveries: Vec::new() }
    }

    /// Leaves one type of device to `discovery`, in place of any earlier one for that type.
    #[must_use]
    pub fn with_discovery(mut self, discovery: Arc<dyn Discovery>) -> Self {
        self.discoveries.retain(|known| known.device_type() != discovery.device_type());
        self.discoveries.push(discovery);
        self
    }

    /// Looks for IPU cards under `root` instead of `/sys`.
    #[must_use]
    pub fn with_sysfs(self, root: impl Into<PathBuf>) -> Self {
        Self { sysfs: root.into(), ..self }
    }

    /// The environment that the manager obeys.
    pub fn environment(&self) -> &Environment {
        &self.environment
    }

    /// The one device that the environment selects, or else the CPU, each IPU card, and what each
    /// [`Discovery`] finds.
    pub fn devices(&self) -> Vec<DeviceInfo> {
        if let Some(device_type) = self.environment.device_type() {
            let target = Target::ipu(device_type, IpuVersion::default(), 1);
            return vec![DeviceInfo::new(0, target)];
        }
        let allowed = self.environment.instructions().unwrap_or(Capabilities::all());
        let cpu = DeviceInfo::new(0, Target::cpu(host::threads(), host::capabilities() & allowed));
        let cards = cards::discover(&self.sysfs).into_iter().enumerate().map(|(id, card)| {
            DeviceInfo::new(id, Target::ipu(DeviceType::Ipu, card.version, 1))
                .with_pci_address(card.address)
        });
        let discovered = self.discoveries.iter().flat_map(|discovery| {
            discovery.discover().inspect_err(|error| tracing::debug!("{error}")).unwrap_or_default()
        });
        [cpu].into_iter().chain(cards).chain(discovered).collect()
    }

    /// The ids of the single IPUs: `[0]` where the environment selects a simulated or offline
    /// one, else those of the cards. Having none is [`DeviceError::Unavailable`].
    pub fn ipu_ids(&self) -> Result<Vec<usize>, DeviceError> {
        let ipus = self.devices().into_iter().filter(|info| info.target().ipu_version().is_some());
        let ids: Vec<usize> = ipus.map(|info| info.id()).collect();
        if ids.is_empty() { Err(DeviceError::Unavailable) } else { Ok(ids) }
    }

    /// The number of [`ipu_ids`](Self::ipu_ids), which is never 0.
    pub fn ipu_count(&self) -> Result<usize, DeviceError> {
        Ok(self.ipu_ids()?.len())
    }

    /// The target of a request, without acquiring anything.
    ///
    /// Only a request that no machine could grant fails. For hardware that this one lacks, the
    /// result is the target that the request describes.
    pub fn target(&self, request: &DeviceRequest) -> Result<Target, DeviceError> {
        let request = self.resolve(request)?;
        if request.device_type == DeviceType::Ipu
            && let Ok(devices) = self.card_devices(&request)
            && let Some(first) = devices.into_iter().next()
        {
            return Ok(first.target);
        }
        if request.device_type == DeviceType::Cuda {
            let unknown = || {
                Target::accelerator(request.device_type, "unknown", 0, 0, 0, Capabilities::empty())
                    .with_device_count(request.count)
            };
            return Ok(self
                .discovered(&request)
                .map_or_else(|_| unknown(), |device| device.target));
        }
        request.target()
    }

    /// Acquires a device. If all that fit are in use, that is [`DeviceError::Busy`].
    pub fn acquire(&self, request: &DeviceRequest) -> Result<Device, DeviceError> {
        self.try_acquire(request)?.ok_or(DeviceError::Busy)
    }

    /// Acquires a device, or returns `None` if all that fit are in use. A request that waiting
    /// would not help is still an error.
    pub fn try_acquire(&self, request: &DeviceRequest) -> Result<Option<Device>, DeviceError> {
        let request = self.resolve(request)?;
        let candidates = match request.device_type {
            DeviceType::Ipu => self.card_devices(&request)?,
            DeviceType::Cpu | DeviceType::IpuModel | DeviceType::OfflineIpu => {
                vec![request.device(0, request.target()?, &[])]
            }
            DeviceType::Cuda => vec![self.discovered(&request)?],
            other => return Err(DeviceError::NeedsSdk(other)),
        };
        Ok(candidates.into_iter().find(|device| {
            device.connection_type != ConnectionType::Always || device.claim.take(Duration::ZERO)
        }))
    }

    fn resolve<'a>(&self, asked: &'a DeviceRequest) -> Result<Resolved<'a>, DeviceError> {
        let device_type =
            asked.device_type.or(self.environment.device_type()).unwrap_or(DeviceType::Cpu);
        let offline = device_type == DeviceType::OfflineIpu;
        let usual = if offline { ConnectionType::Never } else { ConnectionType::Always };
        let connection = asked.connection_type.unwrap_or(usual);
        if offline != (connection == ConnectionType::Never) {
            return Err(DeviceError::WrongConnection { device_type, connection });
        }
        let mut count = in_range("devices", asked.count.unwrap_or(1), MOST_DEVICES)?;
        if device_type == DeviceType::Ipu {
            count = round_up_ipus(count)?;
        } else if let Some(id @ 1..) = asked.id.filter(|_| device_type != DeviceType::Cuda) {
            return Err(DeviceError::NoSuchId { device_type, id });
        }
        let threads = match asked.threads {
            Some(threads) => in_range("threads", threads, MOST_THREADS)?,
            None => host::threads(),
        };
        let instructions = self.environment.instructions()?;
        Ok(Resolved { asked, device_type, connection, count, threads, instructions })
    }

    fn discovered(&self, request: &Resolved) -> Result<Device, DeviceError> {
        let device_type = request.device_type;
        let Some(found) = self.discoveries.iter().find(|known| known.device_type() == device_type)
        else {
            let cause = "the device manager has no `Discovery` for it; give it one".into();
            return Err(DeviceError::Missing { device_type, cause });
        };
        let cards = discovery::choose(&**found, request.asked.id, request.count)?;
        let mut target = cards[0].target().clone().with_device_count(request.count);
        if let Some(memory) = target.memory_bytes() {
            target = target.with_memory(memory / request.count.div_ceil(cards.len()) as u64);
        }
        let device = request.device(cards[0].id(), target, &[]);
        Ok(Device { cards: cards.iter().map(DeviceInfo::id).collect(), ..device })
    }

    /// The groups of cards that fit, unattached, in the order to try them. There is at least one.
    fn card_devices(&self, request: &Resolved) -> Result<Vec<Device>, DeviceError> {
        let cards = cards::discover(&self.sysfs);
        if cards.is_empty() {
            return Err(DeviceError::Unavailable);
        }
        let mut devices: Vec<Device> = cards::groups(&cards)
            .filter(|&(id, group)| request.accepts(id, group))
            .filter_map(|(id, group)| {
                let target = request.ipu_target(group[0].version, group.len()).ok()?;
                Some(request.device(id, target, group))
            })
            .collect();
        if devices.is_empty() {
            let found =
                cards.iter().enumerate().map(|(id, card)| format!("{} (id {id})", card.version));
            let found = found.collect::<Vec<_>>().join(", ");
            return Err(DeviceError::NoMatch { wanted: request.describe_cards(), found });
        }
        if request.asked.selection == Selection::Random {
            fastrand::Rng::with_seed(SHUFFLE_SEED).shuffle(&mut devices);
        }
        Ok(devices)
    }
}

/// A request with its defaults filled in and its counts checked.
struct Resolved<'a> {
    asked: &'a DeviceRequest,
    device_type: DeviceType,
    connection: ConnectionType,
    count: usize,
    threads: usize,
    instructions: Capabilities,
}

impl Resolved<'_> {
    fn target(&self) -> Result<Target, DeviceError> {
        if self.device_type != DeviceType::Cpu {
            return self.ipu_target(self.asked.ipu_version.unwrap_or_default(), self.count);
        }
        let threads_each = (self.threads / self.count).max(1);
        let capabilities = host::capabilities() & self.instructions;
        Ok(Target::cpu(threads_each, capabilities).with_device_count(self.count))
    }

    fn ipu_target(&self, version: IpuVersion, count: usize) -> Result<Target, DeviceError> {
        let tiles = self.asked.tiles.unwrap_or(version.tiles());
        let tiles = in_range("tiles per IPU", tiles, version.tiles())?;
        Ok(Target::ipu(self.device_type, version, count).with_tiles(tiles))
    }

    /// An id without a count takes that group, whatever its size.
    fn group_size(&self) -> Option<usize> {
        (self.asked.id.is_none() || self.asked.count.is_some()).then_some(self.count)
    }

    fn accepts(&self, id: usize, group: &[Card]) -> bool {
        self.asked.id.is_none_or(|wanted| wanted == id)
            && self.group_size().is_none_or(|size| size == group.len())
            && self.asked.ipu_version.is_none_or(|version| version == group[0].version)
    }

    fn describe_cards(&self) -> String {
        let terms = [
            self.asked.id.map(|id| format!("id {id}")),
            self.group_size().map(|size| format!("a group of {size}")),
            self.asked.ipu_version.map(|version| version.to_string()),
            self.asked.tiles.map(|tiles| format!("{tiles} tiles")),
        ];
        terms.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    fn device(&self, id: usize, target: Target, cards: &[Card]) -> Device {
        Device {
            id,
            target,
            cards: Vec::new(),
            host_threads: self.threads,
            connection_type: self.connection,
            sync_pattern: self.asked.sync_pattern,
            claim: Claim::new(cards.iter().map(|card| card.path.clone()).collect()),
        }
    }
}
