//! Compiles the examples of the README and of the guides.

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/guides/distributed.md")]
struct Distributed;

#[cfg(doctest)]
#[doc = include_str!("../docs/guides/library.md")]
struct Library;

#[cfg(doctest)]
#[doc = include_str!("../docs/guides/profiling.md")]
struct Profiling;

#[cfg(doctest)]
#[doc = include_str!("../docs/guides/serving.md")]
struct Serving;

#[cfg(doctest)]
#[doc = include_str!("../docs/guides/training.md")]
struct Training;

#[cfg(doctest)]
#[doc = include_str!("../docs/guides/generating.md")]
struct Generating;

#[cfg(doctest)]
#[doc = include_str!("../docs/guides/transcribing.md")]
struct Transcribing;

#[cfg(doctest)]
#[doc = include_str!("../docs/guides/texts.md")]
struct Texts;
