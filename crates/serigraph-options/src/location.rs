//! Where tensors are kept, and how replicas share them.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{Hash, Hasher};

use crate::codec::{COUNT, Codec, Expected, Limits, MapValue, map_key};
use crate::declare::{Lookup, MemberMut, find, leaves, options, table};
use crate::effect::{IO_TILES, SHARDING, Support};
use crate::input::Input;
use crate::role::Role::{Planned, Program};
use crate::value::Value;
use crate::{CommGroupType, ReplicatedTensorSharding, TensorStorage, TileSet};

options! {
    /// A way to group replicas, shown as `CommGroup(type=All, replicaGroupSize=0)`.
    #[derive(PartialEq)]
    pub struct CommGroup {
        /// How the replicas that share a tensor are grouped.
        "type" => value group_type: CommGroupType = CommGroupType::All; Program, SHARDING;
        /// The replicas in each group, for Consecutive and Orthogonal.
        "replicaGroupSize" => value replica_group_size: usize = 0, in COUNT; Program, SHARDING;
    }
}

/// The members of one group of replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ReplicaGrouping {
    /// The distance from one member to the next.
    pub stride: usize,
    /// The number of members.
    pub size: usize,
}

impl ReplicaGrouping {
    /// Groups of `size` replicas that lie `stride` apart. Each counts as at least 1.
    pub fn new(stride: usize, size: usize) -> Self {
        Self { stride: stride.max(1), size: size.max(1) }
    }

    /// One group of all the `replicas`.
    pub fn all(replicas: usize) -> Self {
        Self::new(1, replicas)
    }

    /// Which member of its group `replica` is.
    pub fn position(self, replica: usize) -> usize {
        replica / self.stride.max(1) % self.size.max(1)
    }

    /// The replica at `position` in the group that `replica` is in.
    pub fn member(self, replica: usize, position: usize) -> usize {
        replica - self.position(replica) * self.stride + position * self.stride
    }

    /// Groups the replicas that have the same position here. This must be a grouping of
    /// `replicas` replicas that a [`CommGroup`] can give.
    pub fn across(self, replicas: usize) -> Self {
        let stride = if self.stride == 1 { self.size } else { 1 };
        Self::new(stride, replicas / self.size.max(1))
    }
}

impl CommGroup {
    /// How this groups `replicas` replicas, unless they do not divide into such groups.
    pub fn grouping(&self, replicas: usize) -> Option<ReplicaGrouping> {
        let size = match self.group_type() {
            CommGroupType::All => replicas,
            CommGroupType::Consecutive | CommGroupType::Orthogonal => self.replica_group_size(),
            CommGroupType::None => 1,
        };
        if replicas == 0 || !replicas.is_multiple_of(size) {
            return None;
        }
        let stride =
            if self.group_type() == CommGroupType::Orthogonal { replicas / size } else { 1 };
        Some(ReplicaGrouping { stride, size })
    }
}

impl Eq for CommGroup {}

impl fmt::Display for CommGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (group_type, size) = (self.group_type(), self.replica_group_size());
        write!(f, "CommGroup(type={group_type}, replicaGroupSize={size})")
    }
}

options! {
    /// Where a tensor is kept. Locations compare and hash by value, set or not.
    #[derive(PartialEq)]
    pub struct TensorLocation {
        /// Where the tensor is kept between uses.
        "storage" => value storage: TensorStorage = TensorStorage::OnChip; Planned, Support::Storage;
        /// The tiles through which it is loaded.
        "loadTileSet" => value load_tile_set: TileSet = TileSet::Compute; Program, IO_TILES;
        /// The tiles on which it is kept.
        "storageTileSet" => value storage_tile_set: TileSet = TileSet::Compute; Program, IO_TILES;
        /// Whether each replica keeps only its share of it.
        "replicatedTensorSharding" => value replicated_tensor_sharding: ReplicatedTensorSharding
            = ReplicatedTensorSharding::Off; Planned, SHARDING;
    }
    groups {
        /// The replicas that share it.
        "shardingDomain" => sharding_domain: CommGroup;
    }
}

impl TensorLocation {
    /// Whether the tensor must be fetched before use: it is off chip, or sharded.
    pub fn is_remote(&self) -> bool {
        self.storage() == TensorStorage::OffChip || self.is_sharded()
    }

    pub(crate) fn is_sharded(&self) -> bool {
        self.replicated_tensor_sharding() == ReplicatedTensorSharding::On
    }

    /// PopART's six numbers: storage, both tile sets, sharding, and the domain's type and size.
    pub fn to_numbers(&self) -> [usize; 6] {
        [
            self.storage() as usize,
            self.load_tile_set() as usize,
            self.storage_tile_set() as usize,
            self.replicated_tensor_sharding() as usize,
            self.sharding_domain.group_type() as usize,
            self.sharding_domain.replica_group_size(),
        ]
    }
}

impl Eq for TensorLocation {}

impl Hash for TensorLocation {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.to_numbers().hash(state);
    }
}

impl fmt::Display for TensorLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "({}, loadTileSet={}, storageTileSet={}, RTS={}",
            self.storage(),
            self.load_tile_set(),
            self.storage_tile_set(),
            self.replicated_tensor_sharding()
        )?;
        if self.is_sharded() {
            write!(f, ", shardingDomain={}", self.sharding_domain)?;
        }
        f.write_str(")")
    }
}

impl Codec for TensorLocation {
    fn describe(_: Limits) -> String {
        let default = Self::default();
        let keys: Vec<_> = leaves(&default).into_iter().map(|leaf| leaf.key).collect();
        format!("a location ({})", keys.join(", "))
    }

    fn read(input: &Input) -> Option<Self> {
        input.is_empty_table().then(Self::default)
    }

    fn write(&self) -> Value {
        Value::Table(table(self, |_| true))
    }
}

impl MapValue for TensorLocation {
    /// `path` is a tensor's name and then a member's key, and both may hold dots.
    fn read_into<K: Codec + Ord>(
        map: &mut BTreeMap<K, Self>,
        path: &str,
        input: &Input,
        limits: Limits,
    ) -> Result<String, Expected> {
        // A member's key has one part or two, and no key of one part ends a key of two.
        for (dot, _) in path.rmatch_indices('.').take(2) {
            let (tensor, member) = (&path[..dot], &path[dot + 1..]);
            let key = map_key(tensor)?;
            let mut location = map.get(&key).cloned().unwrap_or_default();
            if !input.is_empty_table()
                && let Some(place) = find(&mut location, member)
                && let Lookup { key: member, member: MemberMut::Option(declared, slot), .. } = place
            {
                slot.read(input, declared.limits)?;
                map.insert(key, location);
                return Ok(format!("{tensor}.{member}"));
            }
        }
        let location = Self::read_within(input, limits)?;
        map.entry(map_key(path)?).or_insert(location);
        Ok(path.to_owned())
    }
}

options! {
    /// Where one kind of tensor is kept.
    #[derive(PartialEq)]
    pub struct TensorLocationSettings {
        /// Tensors with fewer elements stay on chip.
        "minElementsForOffChip" => value min_elements_for_off_chip: usize = 2, in COUNT;
            Program, Support::Storage;
        /// Tensors with fewer elements are not sharded.
        "minElementsForReplicatedTensorSharding" =>
            value min_elements_for_replicated_tensor_sharding: usize = 8192, in COUNT;
            Program, SHARDING;
    }
    groups {
        /// The location of the tensors that are large enough.
        "location" => location: TensorLocation;
    }
}

impl TensorLocationSettings {
    /// The location of a tensor with this many elements.
    pub fn location_for(&self, elements: usize) -> TensorLocation {
        let mut location = self.location.clone();
        if elements < self.min_elements_for_off_chip() {
            location.set_storage(TensorStorage::OnChip);
        }
        if elements < self.min_elements_for_replicated_tensor_sharding() {
            location.set_replicated_tensor_sharding(ReplicatedTensorSharding::Off);
        }
        location
    }
}

impl fmt::Display for TensorLocationSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "(minElementsForOffChip={}, minElementsForReplicatedTensorSharding={}, location={})",
            self.min_elements_for_off_chip(),
            self.min_elements_for_replicated_tensor_sharding(),
            self.location
        )
    }
}
