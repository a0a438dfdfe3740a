//! `serigraph devices`.

use std::io::Write;

use serde_json::json;
use serigraph::device::Environment;
use serigraph_runtime::backends::device_manager;

use crate::args::DevicesArgs;
use crate::error::CliError;

pub(crate) fn devices(args: &DevicesArgs, out: &mut impl Write) -> Result<(), CliError> {
    let devices = device_manager(Environment::from_process()).devices();
    if args.json {
        return Ok(writeln!(out, "{:#}", json!(devices))?);
    }
    for device in devices {
        let name = device.name().map(|name| format!(", {name}")).unwrap_or_default();
        let address = device.pci_address().map(|at| format!(" at {at}")).unwrap_or_default();
        writeln!(out, "{}  {}{name}{address}", device.id(), device.target())?;
    }
    Ok(())
}
