//! Compiles the examples of the README and of the docs.

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(all(doctest, unix))]
#[doc = include_str!("../docs/guides/library.md")]
struct Library;

#[cfg(doctest)]
#[doc = include_str!("../docs/guides/memory.md")]
struct Memory;

#[cfg(doctest)]
#[doc = include_str!("../docs/guides/profiling.md")]
struct Profiling;

#[cfg(doctest)]
#[doc = include_str!("../docs/guides/training.md")]
struct Training;
