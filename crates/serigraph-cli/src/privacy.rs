//! Keeps what is made of a private model's weights as private as they were.

use std::path::{Path, PathBuf};

use serigraph::onnx::Contents;

use crate::args::Command;

/// Denies the files that `command` will make to whoever may not read all the weights that it reads.
/// As with `cp`, a file that is already there keeps its permissions.
pub(crate) fn inherit(command: &Command) {
    match command {
        Command::Compile(args) => hide_like(files_of(&args.model.model)),
        Command::Train(args) => {
            hide_like(files_of(&args.model.model).chain(args.training.resume.clone()));
        }
        _ => {}
    }
}

/// One that cannot be read is refused later, when it is opened.
fn files_of(model: &Path) -> impl Iterator<Item = PathBuf> {
    let data = Contents::read(model).into_iter().flat_map(|contents| contents.data_files);
    data.map(|file| model.with_file_name(file)).chain([model.into()])
}

#[cfg(unix)]
fn hide_like(sources: impl Iterator<Item = PathBuf>) {
    use rustix::fs::{Mode, stat};
    use rustix::process::umask;

    let mut denied = Mode::empty();
    for mode in sources.filter_map(|path| Some(Mode::from_raw_mode(stat(path).ok()?.st_mode))) {
        denied |= if mode.contains(Mode::RGRP) { Mode::empty() } else { Mode::RWXG };
        denied |= if mode.contains(Mode::ROTH) { Mode::empty() } else { Mode::RWXO };
    }
    // The mask can only be read by setting it.
    umask(umask(Mode::RWXG | Mode::RWXO) | denied);
}

#[cfg(not(unix))]
fn hide_like(_: impl Iterator<Item = PathBuf>) {}
