//! Whether an option can change the compiled program.

/// An option's part in the fingerprint. Every declaration must name one.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    /// Its value can change the program.
    Program,
    /// So can setting it to its default, since the planner may choose it while it is unset.
    Planned,
    /// As `Program`, unless the feature that it belongs to has been switched off.
    UnlessOff(Feature),
    /// As `Program`, but for the entries that only ask for a profile.
    EngineFlags,
    /// It only logs, dumps, checks, seeds or locates files.
    Ignored,
}

/// Something that the user can switch off, with all the options that belong to it.
#[derive(Clone, Copy)]
pub(crate) enum Feature {
    AutomaticMerging,
    AutomaticPlacement,
    BatchSerialization,
    CycleCounter,
    Distribution,
    LossScaling,
    Outlining,
    Phases,
}
