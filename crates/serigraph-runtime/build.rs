//! Names this build by the sources of the crates that compile and pack. Two builds of one release,
//! such as two commits, may lay out programs and weights differently.

use std::path::{Path, PathBuf};
use std::{fs, io};

use twox_hash::XxHash3_128;

const CRATES: &str = "core options engine-options graph sharding device onnx cpu cuda compiler";

fn hash(path: &Path, hasher: &mut XxHash3_128) -> io::Result<()> {
    if path.is_file() {
        hasher.write(&fs::read(path)?);
        return Ok(());
    }
    let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
    let mut entries: Vec<PathBuf> = entries.collect::<io::Result<_>>()?;
    entries.sort();
    entries.iter().try_for_each(|entry| hash(entry, hasher))
}

fn main() -> io::Result<()> {
    let mut hasher = XxHash3_128::new();
    // A published crate has no such neighbours, and there the release says it all.
    let neighbours =
        CRATES.split(' ').map(|name| PathBuf::from(format!("../serigraph-{name}/src")));
    for folder in neighbours.chain(["src".into()]).filter(|folder| folder.is_dir()) {
        println!("cargo::rerun-if-changed={}", folder.display());
        hash(&folder, &mut hasher)?;
    }
    println!("cargo::rustc-env=SERIGRAPH_BUILD={:016x}", hasher.finish_128() as u64);
    Ok(())
}
