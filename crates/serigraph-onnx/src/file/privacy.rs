//! Keeps what is made of a private model's weights as private as they were.

use std::fs::File;
use std::io;

use serigraph_graph::SharedBytes;

const GROUP: u32 = 0o070;
const OTHERS: u32 = 0o007;
const READ: u32 = 0o044;

/// The Unix permissions that a file must not have.
#[derive(Clone, Copy, Debug, Default)]
pub struct Privacy(u32);

impl Privacy {
    /// Also denies all access to whoever may not read the file of `source`.
    #[must_use]
    pub fn and(self, source: &SharedBytes) -> Self {
        let readers = source.mode().unwrap_or(READ) & READ;
        let denied = [GROUP, OTHERS].into_iter().filter(|class| readers & class == 0);
        Self(denied.fold(self.0, |all, class| all | class))
    }

    #[cfg(unix)]
    pub(super) fn apply(self, file: &File) -> io::Result<()> {
        use std::os::unix::fs::PermissionsExt;

        match file.metadata()?.permissions().mode() {
            mode if mode & self.0 == 0 => Ok(()),
            mode => file.set_permissions(PermissionsExt::from_mode(mode & !self.0)),
        }
    }

    #[cfg(not(unix))]
    pub(super) fn apply(self, _: &File) -> io::Result<()> {
        Ok(())
    }
}
