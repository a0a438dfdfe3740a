//! `serigraph selftest`.

use std::io::Write;
use std::sync::Mutex;

use serigraph::Error;
use serigraph::device::suite::{Report, Suite, SuiteError};
use serigraph::device::threads::{lock, side_by_side};
use serigraph::device::{DeviceRequest, Environment};
use serigraph_runtime::backends::{backend_for, device_manager};

use crate::args::Settings;
use crate::error::CliError;

/// Holds the device's backend against the reference evaluator. The threads share the cases.
pub(crate) fn selftest(settings: &Settings, out: &mut impl Write) -> Result<(), CliError> {
    let (options, manager) = (settings.resolve()?, device_manager(Environment::from_process()));
    options.validate().map_err(Error::from)?;
    let device = manager.acquire(&DeviceRequest::from_options(&options)).map_err(Error::from)?;
    let (target, threads) = (device.target(), device.host_threads());
    let backend = backend_for(target).ok_or(Error::NoBackend(target.device_type()))?;
    let effect = |key: &str| backend.option_effect(key);
    options.check_effects(target.device_type(), &effect).map_err(Error::from)?;

    let (parts, report) = (Mutex::new(0..threads), Mutex::new(Report::default()));
    side_by_side(threads, |_| {
        for part in std::iter::from_fn(|| lock(&parts).next()) {
            let suite = Suite::new(&*backend).manager(manager.clone()).options(options.clone());
            let found = suite.part(part, threads).run()?;
            lock(&report).merge(found);
        }
        Ok::<_, SuiteError>(())
    })?;
    let report = lock(&report);
    writeln!(out, "{target}, backend {}: {report}", backend.name())?;
    match report.failures.len() {
        0 => Ok(()),
        count => Err(CliError::SelfTest { count }),
    }
}
