//! Why a file cannot be read as an executable.

/// The latest format of executables.
pub const EXECUTABLE_VERSION: u32 = 1;

/// Why a file cannot be read as an executable.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Defect {
    /// It does not begin as one does.
    #[error("is not a Serigraph executable; make one with `serigraph compile`")]
    NotAnExecutable,
    /// It has this version of the format.
    #[error(
        "has format version {0}, but this release reads version {known}; use a later release, or compile it again",
        known = EXECUTABLE_VERSION
    )]
    Version(u32),
    /// This other release wrote it, with options, a target or a type that is not known here.
    #[error(
        "uses something of release {0:?} that this release lacks; use that one, or compile it again"
    )]
    Release(String),
    /// It is not as it was written, in this way.
    #[error("is damaged: {0}; copy it or compile it again")]
    Damaged(String),
}
