//! `serigraph cache`.

use std::io::Write;
use std::time::SystemTime;

use serde_json::json;
use serigraph::device::Environment;
use serigraph::options::ByteSize;
use serigraph_runtime::store::cache::{CacheEntry, CacheFolder, cache_folder};

use crate::args::{CacheAction, CacheArgs, user_cache};
use crate::error::CliError;

pub(crate) fn cache(args: &CacheArgs, out: &mut impl Write) -> Result<(), CliError> {
    let options = args.settings.resolve()?;
    let folder = cache_folder(&options, &Environment::from_process(), user_cache());
    let folder = CacheFolder(folder.ok_or(CliError::NoCache)?);
    let (entries, verb) = match args.action {
        CacheAction::List => (folder.entries()?, "holds"),
        CacheAction::Clear => (folder.clear()?, "was cleared of"),
    };
    let bytes: u64 = entries.iter().map(|entry| entry.bytes).sum();
    if args.json {
        let entry = |entry: &CacheEntry| {
            let used = entry.used.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            json!({
                "file": entry.path.file_name().map(|name| name.to_string_lossy()),
                "kind": entry.kind.name(),
                "bytes": entry.bytes,
                "used": used.as_secs(),
                "about": entry.about(),
            })
        };
        let report = json!({
            "folder": folder.0.to_string_lossy(),
            "bytes": bytes,
            "limit_bytes": options.cache_limit().bytes(),
            "entries": Vec::from_iter(entries.iter().map(entry)),
        });
        return Ok(writeln!(out, "{report:#}")?);
    }
    for entry in entries.iter().filter(|_| args.action == CacheAction::List) {
        let about = entry.about().unwrap_or_else(|| "damaged".into());
        let (size, about) =
            (ByteSize::new(entry.bytes).to_string(), about.replace(char::is_control, "?"));
        writeln!(out, "{:8} {size:>10} {:>8} ago  {about}", entry.kind.name(), age(entry))?;
    }
    let (count, size, limit) = (entries.len(), ByteSize::new(bytes), options.cache_limit());
    let noun = if count == 1 { "entry" } else { "entries" };
    Ok(writeln!(out, "{} {verb} {count} {noun}, {size}; its limit is {limit}", folder.0.display())?)
}

fn age(entry: &CacheEntry) -> String {
    match entry.used.elapsed().unwrap_or_default().as_secs() {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}
