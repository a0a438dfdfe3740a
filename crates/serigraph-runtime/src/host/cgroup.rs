//! The memory limits of Linux's control groups, by which containers, systemd and Slurm confine a
//! process. A limit on any group above its own binds it too.

use std::fs;
use std::path::{Component, Path, PathBuf};

/// What a limit must leave for the kernel, and for the pages of files on their way.
const HEADROOM: u64 = 16;

#[derive(Clone, Copy, PartialEq)]
enum Version {
    One,
    Two,
}

/// One group's limits, each `u64::MAX` if it has none, and what it and those below it hold.
struct Group {
    memory: u64,
    /// Above this, its processes are slowed to a crawl.
    high: u64,
    swap: u64,
    memory_and_swap: u64,
    /// Without the system's cache of files, which gives way.
    held: u64,
}

/// The process's own group, and those above it.
pub(super) struct Groups(Vec<Group>);

impl Groups {
    /// `root` is the folder that has `proc` in it.
    pub(super) fn read(root: &Path) -> Self {
        let [memberships, mounts] =
            ["cgroup", "mountinfo"].map(|name| text(&root.join("proc/self").join(name)));
        let groups = [Version::One, Version::Two].into_iter().flat_map(|version| {
            let own = memberships.lines().find_map(|line| membership(line, version));
            let mounts = mounts.lines().filter_map(|line| mount(line, version));
            // A hierarchy may be mounted more than once, each time from another group down.
            let chains = mounts.filter_map(|mount| mount.folders(root, own?));
            let folders = chains.max_by_key(Vec::len).unwrap_or_default().into_iter().enumerate();
            // In version 1, a group may keep its children out of its account.
            let binds = |(height, folder): &(usize, PathBuf)| {
                *height == 0 || text(&folder.join("memory.use_hierarchy")).trim() != "0"
            };
            folders.take_while(binds).map(move |(_, folder)| Group::read(&folder, version))
        });
        Self(groups.collect())
    }

    /// The most that the process could ever hold, on a machine with this `memory` and `swap`.
    pub(super) fn capacity(&self, memory: u64, swap: u64) -> u64 {
        let least = |limit: fn(&Group) -> u64, most| self.0.iter().map(limit).fold(most, u64::min);
        let apart = least(|it| it.memory, memory).saturating_add(least(|it| it.swap, swap));
        least(|it| it.memory_and_swap, apart)
    }

    /// What the tightest group has left, if any is limited to less than the machine's `memory`.
    pub(super) fn room(&self, memory: u64) -> Option<u64> {
        let room = |group: &Group| {
            let limit = Some(group.memory.min(group.high)).filter(|&limit| limit < memory)?;
            Some((limit - limit / HEADROOM).saturating_sub(group.held))
        };
        self.0.iter().filter_map(room).min()
    }
}

impl Group {
    fn read(folder: &Path, version: Version) -> Self {
        // Version 2 writes `max` for no limit.
        let limit = |name| text(&folder.join(name)).trim().parse().unwrap_or(u64::MAX);
        let stats = text(&folder.join("memory.stat"));
        let stat = |key: &str| {
            stats.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
        };
        let sum = |keys: [&str; 2]| keys.into_iter().filter_map(stat).fold(0, u64::saturating_add);
        // These cover the groups above a container's too, which it cannot see.
        let inherited = |key| stat(key).unwrap_or(u64::MAX);
        match version {
            Version::One => Self {
                memory: inherited("hierarchical_memory_limit").min(limit("memory.limit_in_bytes")),
                high: u64::MAX,
                swap: u64::MAX,
                memory_and_swap: inherited("hierarchical_memsw_limit")
                    .min(limit("memory.memsw.limit_in_bytes")),
                held: sum(["total_rss", "total_shmem"]),
            },
            Version::Two => Self {
                memory: limit("memory.max"),
                high: limit("memory.high"),
                swap: limit("memory.swap.max"),
                memory_and_swap: u64::MAX,
                held: sum(["anon", "shmem"]),
            },
        }
    }
}

/// A file that is not there says nothing.
fn text(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into()
}

/// The group in a line `ID:CONTROLLERS:GROUP`, if that hierarchy can account for memory.
fn membership(line: &str, version: Version) -> Option<&Path> {
    let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
    let is_it = match version {
        Version::One => controllers.split(',').any(|name| name == "memory"),
        Version::Two => controllers.is_empty(),
    };
    is_it.then_some(Path::new(group))
}

/// Where a hierarchy can be seen.
struct Mount {
    /// The highest group that it shows.
    top: PathBuf,
    folder: PathBuf,
}

/// The mount in a line `ID PARENT DEVICE TOP FOLDER ... - TYPE SOURCE OPTIONS`, if it is such a hierarchy.
fn mount(line: &str, version: Version) -> Option<Mount> {
    let (place, kind) = line.split_once(" - ")?;
    let (mut place, mut kind) = (place.split(' ').skip(3).map(unescaped), kind.split(' '));
    let is_it = match (version, kind.next()?) {
        (Version::One, "cgroup") => kind.nth(1)?.split(',').any(|name| name == "memory"),
        (Version::Two, "cgroup2") => true,
        _ => false,
    };
    is_it.then_some(Mount { top: place.next()?, folder: place.next()? })
}

/// The table of mounts has these four characters in octal. systemd's names are full of the last.
fn unescaped(path: &str) -> PathBuf {
    let codes = [(r"\040", " "), (r"\011", "\t"), (r"\012", "\n"), (r"\134", r"\")];
    codes.iter().fold(path.to_owned(), |path, (code, plain)| path.replace(code, plain)).into()
}

impl Mount {
    /// The folders of the `own` group and of those above it, if it shows that group.
    fn folders(&self, root: &Path, own: &Path) -> Option<Vec<PathBuf>> {
        let top = root.join(self.folder.strip_prefix("/").ok()?);
        let below = own.strip_prefix(&self.top).ok()?;
        if below.components().any(|part| part == Component::ParentDir) {
            return None;
        }
        // Some containers have their own group mounted over the hierarchy, under the host's name.
        let folders = below.ancestors().map(|group| top.join(group));
        Some(folders.filter(|folder| folder.is_dir()).collect())
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    const MACHINE: u64 = 1 << 30;
    const ONE: &str = "40 36 0:36 / /cg/memory rw shared:9 - cgroup cgroup rw,cpu,memory";
    const TWO: &str = "46 36 0:42 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate";
    const NO_LIMIT: &str = "9223372036854771712";

    /// The groups in a tree of `files`, each of which is a line `PATH=TEXT` with `;` between its lines.
    fn groups(memberships: &str, mounts: &str, files: &str) -> Groups {
        let root = tempfile::tempdir().unwrap();
        let own = [("proc/self/cgroup", memberships), ("proc/self/mountinfo", mounts)];
        for (path, text) in files.lines().filter_map(|line| line.trim().split_once('=')).chain(own)
        {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{}\n", text.replace(';', "\n"))).unwrap();
        }
        Groups::read(root.path())
    }

    #[test]
    fn the_group_with_least_left_decides_in_version_2() {
        let tree = |own: &str, above: &str| {
            let files = format!(
                "cg/job/step/task/memory.max={own}
                 cg/job/step/task/memory.stat=anon 100;file 5000;anon_thp 7;shmem 0
                 cg/job/step/cgroup.procs=1
                 cg/job/memory.max={above}
                 cg/job/memory.swap.max=50
                 cg/job/memory.stat=anon 1000;file 5000;shmem 200
                 cg/other/memory.max=16"
            );
            let groups = groups("0::/job/step/task", TWO, &files);
            (groups.room(MACHINE), groups.capacity(MACHINE, 999))
        };
        assert_eq!(tree("max", "max"), (None, MACHINE + 50));
        assert_eq!(tree("1600", "max"), (Some(1400), 1650));
        assert_eq!(tree("max", "3200"), (Some(1800), 3250));
        assert_eq!(tree("1600", "1760"), (Some(450), 1650));
        assert_eq!(tree("max", "1000"), (Some(0), 1050));
        assert_eq!(tree("2000000000", "max"), (None, MACHINE + 50));
    }

    #[test]
    fn a_limit_that_only_slows_gives_a_budget_but_no_refusal() {
        let groups = groups("0::/a:b.service", TWO, "cg/a:b.service/memory.high=1600");
        assert_eq!((groups.room(MACHINE), groups.capacity(MACHINE, 0)), (Some(1500), MACHINE));
    }

    #[test]
    fn a_parent_binds_in_version_1_unless_it_keeps_no_account_of_its_children() {
        let tree = |hierarchy: u8| {
            let files = format!(
                "cg/memory/job/step/memory.limit_in_bytes={NO_LIMIT}
                 cg/memory/job/memory.limit_in_bytes=3200
                 cg/memory/job/memory.memsw.limit_in_bytes=3500
                 cg/memory/job/memory.use_hierarchy={hierarchy}
                 cg/memory/job/memory.stat=rss 1;total_rss_huge 9;total_rss 1000;total_cache 900"
            );
            let memberships = "5:pids:/other;4:cpu,memory:/job/step;0::/";
            let groups = groups(memberships, &format!("{TWO};{ONE}"), &files);
            (groups.room(MACHINE), groups.capacity(MACHINE, 999))
        };
        assert_eq!([tree(1), tree(0)], [(Some(2000), 3500), (None, MACHINE + 999)]);
    }

    #[test]
    fn a_container_finds_its_limit_however_its_group_is_mounted() {
        let own = ONE.replace(" / ", r" /pod\134x2d1 ");
        for (memberships, mounts, files) in [
            ("0::/", TWO, "cg/memory.max=1600"),
            ("0::/docker/1", TWO, "cg/memory.max=1600"),
            (r"4:memory:/pod\x2d1", &own, "cg/memory/memory.limit_in_bytes=1600"),
            (r"4:memory:/pod\x2d1/in", &own, "cg/memory/in/memory.limit_in_bytes=1600"),
            ("4:memory:/", ONE, "cg/memory/memory.stat=hierarchical_memory_limit 1600"),
        ] {
            assert_eq!(
                groups(memberships, mounts, files).room(MACHINE),
                Some(1500),
                "{memberships}"
            );
        }
    }

    #[test]
    fn what_cannot_be_read_or_is_of_another_group_sets_no_limit() {
        for (memberships, mounts) in [("", ""), ("0::/", "x - y"), ("0", TWO), ("0::/../up", TWO)] {
            let groups = groups(memberships, mounts, "cg/memory.max=1600");
            assert_eq!((groups.room(MACHINE), groups.capacity(MACHINE, 1)), (None, MACHINE + 1));
        }
    }
}
