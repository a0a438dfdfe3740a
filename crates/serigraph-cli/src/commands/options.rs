//! `serigraph options`.

use std::collections::BTreeMap;
use std::io::Write;

use serde_json::json;
use serigraph::Cluster;
use serigraph::device::Environment;
use serigraph::options::effect_in_training;
use serigraph_cluster::Ranks;
use serigraph_runtime::backends::{backend_for, device_manager};
use serigraph_runtime::config::derive_engine_options;

use crate::args::OptionsArgs;
use crate::error::CliError;

/// Options that break a rule are refused. Those that are only unsupported are shown as such.
pub(crate) fn options(
    args: &OptionsArgs,
    cluster: &Cluster,
    out: &mut impl Write,
) -> Result<(), CliError> {
    let mut options = args.settings.resolve()?;
    Ranks::of(&Ranks::of(cluster).or_imagined()).fill(&mut options)?;
    options.validate().map_err(serigraph::Error::from)?;
    let engine = derive_engine_options(&options, &device_manager(Environment::from_process()))?;
    let device_type = engine.target().device_type();
    let backend = backend_for(engine.target());
    let listed = options.list(device_type, &|key| {
        effect_in_training(key)
            .filter(|_| args.train)
            .or_else(|| backend.as_ref()?.option_effect(key))
    });
    if args.json {
        let report = json!({
            "options": options.resolved(),
            "effects": listed,
            "engine_flags": engine.flags().map(|flag| (flag.key(), flag.value())).collect::<BTreeMap<_, _>>(),
            "fingerprint": options.fingerprint(),
            "global_replication_factor": engine.global_replication_factor(),
            "target": engine.target(),
        });
        return Ok(writeln!(out, "{report:#}")?);
    }
    for (heading, set) in [("Options at their defaults", false), ("Options that are set", true)] {
        let mut chosen = listed.iter().filter(|option| option.is_set == set).peekable();
        writeln!(out, "{heading}{}", if chosen.peek().is_some() { "" } else { ": none" })?;
        for option in chosen {
            let reason =
                option.effect.reason().map(|reason| format!(": {reason}")).unwrap_or_default();
            writeln!(
                out,
                "  {} = {}  ({}{reason})",
                option.key,
                option.value,
                option.effect.name()
            )?;
        }
        writeln!(out)?;
    }
    writeln!(out, "Engine flags")?;
    for flag in engine.flags() {
        let read = if flag.is_read() { "read" } else { "not read" };
        writeln!(
            out,
            "  {} = {}  (from {}; {read})",
            flag.key().escape_debug(),
            flag.value().escape_debug(),
            flag.source()
        )?;
    }
    writeln!(out, "\nTarget                     {}", engine.target())?;
    writeln!(out, "Global replication factor  {}", engine.global_replication_factor())?;
    Ok(writeln!(out, "Fingerprint                {}", options.fingerprint())?)
}
