//! Session options, by key and as JSON.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use serde_json::json;
use serigraph::device::Environment;
use serigraph::{DeviceType, SessionOptions};
use serigraph_runtime::backends::{backend_for, device_manager};
use serigraph_runtime::config::derive_engine_options;

use crate::call::call;

/// It never changes, so threads can share one.
#[pyclass(frozen, module = "serigraph._native")]
pub(crate) struct Options(pub(crate) SessionOptions);

#[pymethods]
impl Options {
    #[new]
    fn new() -> Self {
        Self(SessionOptions::default())
    }

    #[staticmethod]
    fn from_file(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        call(py, || Ok(Self(SessionOptions::from_file(path)?)))
    }

    #[staticmethod]
    fn from_toml(py: Python<'_>, text: &str) -> PyResult<Self> {
        call(py, || Ok(Self(SessionOptions::from_toml(text)?)))
    }

    #[staticmethod]
    fn from_json(py: Python<'_>, text: &str) -> PyResult<Self> {
        call(py, || Ok(Self(SessionOptions::from_json(text)?)))
    }

    fn with_value(&self, py: Python<'_>, key: &str, text: &str) -> PyResult<Self> {
        let mut options = self.0.clone();
        call(py, || Ok(options.set(key, text).map(drop)?))?;
        Ok(Self(options))
    }

    fn get(&self, key: &str) -> Option<String> {
        self.0.get(key).map(|value| json!(value).to_string())
    }

    fn is_set(&self, key: &str) -> bool {
        self.0.is_set(key)
    }

    fn to_toml(&self) -> String {
        self.0.to_toml()
    }

    fn to_json(&self) -> String {
        self.0.to_json()
    }

    fn fingerprint(&self) -> String {
        self.0.fingerprint().to_string()
    }

    fn validate(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || Ok(self.0.validate()?))
    }

    /// The declarations, which need no device.
    #[staticmethod]
    fn declared() -> String {
        json!(SessionOptions::default().list(DeviceType::Cpu, &|_| None)).to_string()
    }

    /// Each option with its effect on their device, and the engine flags.
    fn derive(&self, py: Python<'_>) -> PyResult<String> {
        call(py, || {
            let engine =
                derive_engine_options(&self.0, &device_manager(Environment::from_process()))?;
            let (target, backend) = (engine.target(), backend_for(engine.target()));
            let effects =
                self.0.list(target.device_type(), &|key| backend.as_ref()?.option_effect(key));
            let flags = BTreeMap::from_iter(engine.flags().map(|flag| (flag.key(), flag.value())));
            Ok(json!({ "effects": effects, "flags": flags }).to_string())
        })
    }
}
