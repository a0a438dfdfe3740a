//! Compiles the examples of the README and of the docs.

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(all(doctest, unix))]
#[doc = include_str!("../docs/library.md")]
struct Library;

#[cfg(doctest)]
#[doc = include_str!("../docs/memory.md")]
struct Memory;

#[cfg(doctest)]
#[doc = include_str!("../docs/profiling.md")]
struct Profiling;

#[cfg(doctest)]
#[doc = include_str!("../docs/training.md")]
struct Training;
