//! Where temporary files go, and what to tell a user when one fails.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs, io};

const USUAL: &str = "/tmp";
const ON_DISK: &str = "/var/tmp";

/// The folder for data that is put in a file to save memory. It is the system's temporary folder,
/// unless `TMPDIR` is unset and `/tmp` is itself kept in memory, where `/var/tmp` serves if it can.
pub fn folder() -> PathBuf {
    static AVOIDS_USUAL: LazyLock<bool> = LazyLock::new(|| {
        let mounts = fs::read("/proc/self/mounts").unwrap_or_default();
        prefers_disk(&String::from_utf8_lossy(&mounts)) && is_open_to_all(Path::new(ON_DISK))
    });
    if env::var_os("TMPDIR").is_none() && *AVOIDS_USUAL { ON_DISK.into() } else { env::temp_dir() }
}

/// The fix for an `error` from a file in that [`folder`], as the end of a message.
pub fn fix(error: &io::Error) -> &'static str {
    // The same on every Unix, and `ErrorKind` has no name for them.
    const ENFILE: i32 = 23;
    const EMFILE: i32 = 24;
    match error.raw_os_error().filter(|_| cfg!(unix)) {
        Some(EMFILE) => "raise the limit on open files with `ulimit -n`",
        Some(ENFILE) => "close other programs, or raise the system's limit on open files",
        _ => match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                "make room there, or set `TMPDIR`"
            }
            io::ErrorKind::FileTooLarge => "raise `ulimit -f`, or set `TMPDIR` to another disk",
            io::ErrorKind::OutOfMemory => "free some memory, or raise `ulimit -v`",
            _ => "set `TMPDIR` to a folder that can be written",
        },
    }
}

#[cfg(unix)]
fn is_open_to_all(folder: &Path) -> bool {
    use std::os::unix::fs::PermissionsExt;
    folder.symlink_metadata().is_ok_and(|it| it.is_dir() && it.permissions().mode() & 0o7 == 0o7)
}

#[cfg(not(unix))]
fn is_open_to_all(_: &Path) -> bool {
    false
}

/// Whether Linux's table of `mounts` has the usual folder in memory, and the other on a disk that
/// can be written.
fn prefers_disk(mounts: &str) -> bool {
    let mount_of = |folder: &str| {
        let mounts = mounts.lines().map(|line| Vec::from_iter(line.split(' ')));
        let above =
            mounts.filter(|fields| fields.len() > 3 && Path::new(folder).starts_with(fields[1]));
        above.max_by_key(|fields| fields[1].len())
    };
    let is_memory = |fields: &[&str]| ["tmpfs", "ramfs"].contains(&fields[2]);
    mount_of(USUAL).is_some_and(|fields| is_memory(&fields))
        && mount_of(ON_DISK).is_some_and(|it| !is_memory(&it) && it[3].starts_with("rw"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_temporary_folder_in_memory_is_avoided_where_a_disk_can_be_written() {
        let (root, in_memory) = ("/dev/a / ext4 rw,relatime 0 0\n", "tmpfs /tmp tmpfs rw 0 0\n");
        assert!(prefers_disk(&format!("{root}{in_memory}")));
        for mounts in [
            String::new(),
            format!("{root}tmpfs /tmp/other tmpfs rw 0 0\n"),
            format!("{root}{in_memory}/dev/b /tmp xfs rw 0 0\n"),
            format!("{root}{in_memory}tmpfs /var tmpfs rw 0 0\n"),
            format!("overlay / overlay ro,relatime 0 0\n{in_memory}"),
        ] {
            assert!(!prefers_disk(&mounts), "{mounts}");
        }
    }

    #[test]
    #[cfg(unix)]
    fn only_a_full_disk_is_said_to_need_room() {
        let [descriptors, full, absent] = [24, 28, 2].map(io::Error::from_raw_os_error);
        assert!(fix(&descriptors).contains("ulimit -n") && !fix(&descriptors).contains("TMPDIR"));
        assert!(fix(&full).contains("make room") && !fix(&absent).contains("room"));
    }
}
