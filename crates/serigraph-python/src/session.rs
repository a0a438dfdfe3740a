//! Sessions, and the executors and profiles that they take.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyDict;
use serde_json::{Value, json};
use serigraph::core::TensorId;
use serigraph::device::threads::lock;
use serigraph::options::ByteSize;
use serigraph::{Error, Input, RandomState, TensorInfo};

use crate::arrays::{Named, Types, to_array};
use crate::call::call;
use crate::error::Failure;
use crate::interrupt::{Cancel, interruptible};
use crate::model::{self, Origin};
use crate::options::Options;

/// One pool of threads and one memory budget, for any number of sessions and trainers.
///
/// `threads` defaults to all that the process may use. `memory` is a number of bytes or a size such as
/// "512MiB", and defaults to a container's limit.
#[pyclass(frozen, module = "serigraph")]
pub(crate) struct Executor(pub(crate) serigraph::Executor);

#[pymethods]
impl Executor {
    #[new]
    #[pyo3(signature = (threads = None, memory = None))]
    fn new(
        py: Python<'_>,
        threads: Option<&Bound<'_, PyAny>>,
        memory: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        // As options, they get the same limits and the same messages.
        let mut options = serigraph::SessionOptions::default();
        for (key, value) in [("threads", threads), ("memory", memory)] {
            if let Some(value) = value {
                options.set(key, value.str()?.to_str()?).map_err(Failure::from)?;
            }
        }
        call(py, || {
            let all = || std::thread::available_parallelism().map_or(1, usize::from);
            Ok(Self(serigraph::Executor::new(
                options.threads().unwrap_or_else(all),
                options.memory().map(ByteSize::bytes),
            )))
        })
    }
}

#[pyclass(frozen, module = "serigraph._native")]
#[derive(Default)]
pub(crate) struct Profile(Mutex<serigraph::Profile>);

#[pymethods]
impl Profile {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn to_text(&self, py: Python<'_>) -> PyResult<String> {
        call(py, || Ok(lock(&self.0).to_string()))
    }

    fn to_json(&self, py: Python<'_>) -> PyResult<String> {
        call(py, || Ok(lock(&self.0).to_json()))
    }

    fn to_trace(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        let mut trace = Vec::new();
        call(py, || Ok(lock(&self.0).write_trace(&mut trace)))??;
        Ok(trace)
    }
}

#[pyclass(frozen, module = "serigraph._native")]
pub(crate) struct Session {
    session: serigraph::Session,
    types: Types,
    positions: HashMap<TensorId, usize>,
    /// The inputs, the outputs and the metadata, as JSON.
    #[pyo3(get)]
    description: String,
}

/// The name, the type and the shape of inputs that have no values.
type Shapes = Vec<(String, String, Vec<usize>)>;

fn describe(session: &serigraph::Session, declared: Value) -> String {
    let (names, metadata) = (session.outputs().iter().map(TensorId::as_str), session.metadata());
    let labels =
        names.clone().filter_map(|name| Some((name, model::labels(session.labels(name)?))));
    let description = json!({
        "inputs": model::specs(session.inputs()),
        "optional_inputs": model::specs(session.optional_inputs()),
        "outputs": Vec::from_iter(names),
        "declared_outputs": declared,
        "labels": Value::from_iter(labels),
        "stream_depths": session.stream_depths(),
        "metadata": {
            "producer_name": metadata.producer_name,
            "producer_version": metadata.producer_version,
            "domain": metadata.domain,
            "model_version": metadata.model_version,
            "doc_string": metadata.doc_string,
            "graph_name": metadata.graph_name,
            "graph_doc_string": metadata.graph_doc_string,
            "ir_version": metadata.ir_version,
            "opsets": metadata.opsets,
            "custom": metadata.custom,
        },
    });
    description.to_string()
}

impl Session {
    /// Does `work` on the inputs that have values and those that have none.
    fn outlined<T: Send>(
        &self,
        values: &Bound<'_, PyDict>,
        shapes: Shapes,
        work: impl FnOnce(Vec<(&str, Input<'_>)>) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let named = Named::new(values, "input", &self.types)?;
        let views = named.views()?;
        call(values.py(), || {
            let mut inputs =
                Vec::from_iter(views.into_iter().map(|(name, view)| (name, view.into())));
            for (name, dtype, shape) in &shapes {
                inputs.push((name, TensorInfo::of_shape(dtype.parse()?, shape)?.into()));
            }
            Ok(work(inputs)?)
        })
    }
}

#[pymethods]
impl Session {
    #[new]
    fn new(
        model: &Bound<'_, PyAny>,
        options: &Options,
        executor: Option<&Executor>,
        largest: Vec<(String, usize)>,
        copies: bool,
    ) -> PyResult<Self> {
        let origin = Origin::new(model)?;
        call(model.py(), || {
            let builder = serigraph::Session::builder().options(options.0.clone());
            let builder =
                executor.into_iter().fold(builder, |builder, shared| builder.executor(&shared.0));
            let builder = largest
                .into_iter()
                .fold(builder, |builder, (name, size)| builder.largest(name, size));
            let (model, executable) = origin.open(copies)?;
            let declared = model::declared_outputs(&model)?;
            let session = match executable {
                Some(executable) => builder.load(executable)?,
                None => builder.build(model)?,
            };
            Ok(Self {
                types: Types::of(session.inputs().iter().chain(session.optional_inputs())),
                positions: session.outputs().iter().cloned().zip(0..).collect(),
                description: describe(&session, declared),
                session,
            })
        })
    }

    fn options(&self) -> Options {
        Options(self.session.options().clone())
    }

    /// The outputs of these `names`, or else all of them.
    fn run<'py>(
        &self,
        values: &Bound<'py, PyDict>,
        names: Option<Vec<PyBackedStr>>,
        cancel: Option<&Cancel>,
        profile: Option<&Profile>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let position = |name: &PyBackedStr| {
            let unknown = || Error::UnknownOutput {
                name: name.to_string(),
                given: self.session.outputs().to_vec(),
            };
            self.positions.get(&**name).copied().ok_or_else(|| Failure::from(unknown()))
        };
        let wanted = names
            .map(|names| names.iter().map(position).collect::<Result<Vec<_>, _>>())
            .transpose()?;
        let (py, named) = (values.py(), Named::new(values, "input", &self.types)?);
        let views = named.views()?;
        let outputs = interruptible(py, cancel, |flag| {
            let mut profile = profile.map(|profile| lock(&profile.0));
            let request = self.session.request(views.iter().cloned()).cancel_on(flag);
            Ok(match &mut profile {
                Some(profile) => request.profile(profile).run()?,
                None => request.run()?,
            })
        })?;
        let Some(wanted) = wanted else {
            return outputs.into_iter().map(|(_, tensor)| to_array(py, tensor)).collect();
        };
        let mut outputs =
            Vec::from_iter(outputs.into_iter().map(|(_, tensor)| (Some(tensor), None)));
        let array = |position: usize| {
            let (tensor, array) = &mut outputs[position];
            if let Some(tensor) = tensor.take() {
                *array = Some(to_array(py, tensor)?);
            }
            Ok(array.clone().expect("it was made when first asked for"))
        };
        wanted.into_iter().map(array).collect()
    }

    fn prepare(&self, values: &Bound<'_, PyDict>, shapes: Shapes) -> PyResult<()> {
        self.outlined(values, shapes, |inputs| self.session.prepare(inputs).map(drop))
    }

    /// The type and the shape of each output.
    fn output_infos(
        &self,
        py: Python<'_>,
        shapes: Shapes,
    ) -> PyResult<Vec<(&'static str, Vec<usize>)>> {
        let infos =
            self.outlined(&PyDict::new(py), shapes, |inputs| self.session.output_infos(inputs))?;
        Ok(infos.iter().map(|info| (info.dtype().name(), info.shape().to_vec())).collect())
    }

    /// The report as text, JSON and HTML.
    fn plan(
        &self,
        values: &Bound<'_, PyDict>,
        shapes: Shapes,
        title: &str,
    ) -> PyResult<(String, String, String)> {
        self.outlined(values, shapes, |inputs| {
            let report = self.session.explain(inputs)?;
            Ok((report.to_string(), report.to_json(), report.to_html(title)))
        })
    }

    fn export(&self, values: &Bound<'_, PyDict>, shapes: Shapes, path: PathBuf) -> PyResult<()> {
        self.outlined(values, shapes, |inputs| self.session.export_file(inputs, path))
    }

    fn replace_weights(&self, values: &Bound<'_, PyDict>) -> PyResult<()> {
        let named = Named::new(values, "weight", &Types::default())?;
        let views = named.views()?;
        call(values.py(), || Ok(self.session.replace_weights(views)?))
    }

    fn random_state(&self, py: Python<'_>) -> PyResult<(u64, u64)> {
        call(py, || Ok(self.session.random_state().map(|state| (state.seed, state.batches))?))
    }

    fn set_random_state(&self, py: Python<'_>, seed: u64, batches: u64) -> PyResult<()> {
        call(py, || Ok(self.session.set_random_state(RandomState { seed, batches })?))
    }
}
