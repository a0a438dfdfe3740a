//! One model on one group of devices.

use std::convert::Infallible;
use std::fmt;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use serigraph_core::{DeviceType, TensorId, TensorInfo, TensorView};
use serigraph_onnx::{Given, Model, TensorSpec};
use serigraph_options::SessionOptions;

use crate::builder::Setup;
use crate::flow::{self, Flow};
use crate::input::{by_position, missing};
use crate::request::{Cancel, Wishes};
use crate::specialize::{Specialization, Specializations};
use crate::stream::Depths;
use crate::synthetic::{self, Synthetic};
use crate::{CallbackError, Error, Input, Outputs, Plan, Request, SessionBuilder, Stream};

/// One model on one group of devices. Several threads may run it at once, on one copy of its weights.
pub struct Session {
    model: Model,
    pub(crate) setup: Setup,
    depths: Depths,
    synthetic: Option<Vec<Synthetic>>,
    specializations: Specializations,
}

impl Session {
    /// A session for a file, with no options set; see [`SessionBuilder::open`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::builder().open(path)
    }

    /// Starts to set up a session.
    pub fn builder() -> SessionBuilder {
        SessionBuilder::default()
    }

    pub(crate) fn new(model: Model, mut setup: Setup) -> Result<Self, Error> {
        flow::forget_pruned(&model, &mut setup.options)?;
        let synthetic = Synthetic::all(setup.options.synthetic_data_mode(), model.inputs())?;
        let depths = Depths::new(model.inputs(), model.outputs(), &setup)?;
        model.check_operators()?;
        Ok(Self { model, setup, depths, synthetic, specializations: Specializations::default() })
    }

    /// Counts `bytes`, which the rest of the process holds, against the budget. The session is then
    /// taken to serve one set of shapes.
    #[doc(hidden)]
    pub fn count_beside(&mut self, bytes: u64) {
        self.setup.budget.beside = Some(bytes);
    }

    /// Plans for inputs whose named axes have the sizes in `largest`, and loads nothing.
    pub(crate) fn check_fit(&self, largest: &[(String, usize)]) -> Result<(), Error> {
        let shapes = crate::largest::shapes(self.inputs(), largest)?;
        let shapes = Vec::from_iter(shapes.into_iter().map(Given::Shape));
        let imported = crate::independent::import(&self.model, &self.setup, &shapes)?;
        crate::loaded::plan(&imported.graph, self.model.weights(), &self.setup, &()).map(drop)
    }

    /// The inputs that a run must be given, as each of its batches has them.
    pub fn inputs(&self) -> &[TensorSpec] {
        self.model.inputs()
    }

    /// The names of the outputs.
    pub fn outputs(&self) -> &[TensorId] {
        self.model.outputs()
    }

    /// The options that it was built with.
    pub fn options(&self) -> &SessionOptions {
        &self.setup.options
    }

    /// The files of the model's external data, relative to its folder.
    #[doc(hidden)]
    pub fn data_files(&self) -> impl Iterator<Item = &str> {
        self.model.source().data.keys().map(String::as_str)
    }

    /// Compiles for `inputs` without running, and tells how they would run. A [`TensorInfo`] will
    /// do for an input, unless its values decide a shape.
    pub fn prepare<'a, Name: AsRef<str>, Data: Into<Input<'a>>>(
        &self,
        inputs: impl IntoIterator<Item = (Name, Data)>,
    ) -> Result<Plan, Error> {
        Ok(self.specialized(&self.to_compile(inputs)?)?.loaded.plan.clone())
    }

    /// Compiles as [`prepare`](Self::prepare) does, and gives the type and shape of each of the
    /// [`outputs`](Self::outputs).
    pub fn output_infos<'a, Name: AsRef<str>, Data: Into<Input<'a>>>(
        &self,
        inputs: impl IntoIterator<Item = (Name, Data)>,
    ) -> Result<Vec<TensorInfo>, Error> {
        let batch = self.specialized(&self.to_compile(inputs)?)?;
        Flow(self.options()).output_infos(self.outputs(), &batch.loaded.output_infos)
    }

    /// Tells in detail how `inputs` would run, and why. It packs no weight and loads no program.
    pub fn explain<'a, Name: AsRef<str>, Data: Into<Input<'a>>>(
        &self,
        inputs: impl IntoIterator<Item = (Name, Data)>,
    ) -> Result<crate::Report, Error> {
        let inputs = self.to_compile(inputs)?;
        let imported = crate::independent::import(&self.model, &self.setup, &given(&inputs))?;
        crate::Report::new(&imported.graph, self.model.weights(), &self.setup)
            .map_err(|error| error.in_terms_of(&self.model))
    }

    /// Compiles for `inputs`, and writes an [`Executable`](crate::Executable) with their programs and
    /// those of any other shapes that the session remembers.
    pub fn export<'a, Name: AsRef<str>, Data: Into<Input<'a>>>(
        &self,
        inputs: impl IntoIterator<Item = (Name, Data)>,
        writer: impl Write,
    ) -> Result<(), Error> {
        let inputs = self.to_compile(inputs)?;
        self.specializations.export(&self.model, &self.setup, &given(&inputs), |export| {
            export.write(writer).map_err(|error| Error::Export { path: None, error })
        })
    }

    /// As [`export`](Self::export), to a file that appears whole or not at all. Missing folders are
    /// made.
    pub fn export_file<'a, Name: AsRef<str>, Data: Into<Input<'a>>>(
        &self,
        inputs: impl IntoIterator<Item = (Name, Data)>,
        path: impl AsRef<Path>,
    ) -> Result<(), Error> {
        let path = path.as_ref();
        let inputs = self.to_compile(inputs)?;
        self.specializations.export(&self.model, &self.setup, &given(&inputs), |export| {
            export
                .write_file(path)
                .map_err(|error| Error::Export { path: Some(path.into()), error })
        })
    }

    /// Runs the model on named [inputs](Input), which it does not copy. It compiles first if their
    /// shapes are new.
    pub fn run<'a, Name: AsRef<str>, Data: Into<Input<'a>>>(
        &self,
        inputs: impl IntoIterator<Item = (Name, Data)>,
    ) -> Result<Outputs, Error> {
        self.execute(&self.in_order(inputs)?, Wishes::default())
    }

    /// As [`run`](Self::run), with outputs in the caller's buffers, progress or cancellation.
    pub fn request<'a, Name: AsRef<str>, Data: Into<Input<'a>>>(
        &'a self,
        inputs: impl IntoIterator<Item = (Name, Data)>,
    ) -> Request<'a> {
        Request::new(self, self.in_order(inputs))
    }

    /// One run for each of `items`, whose shapes may differ. The next items are read while one
    /// runs, as far ahead as the options' buffering depths allow.
    pub fn stream<'a, Name: AsRef<str>, Data: Into<Input<'a>>>(
        &'a self,
        items: impl IntoIterator<Item: IntoIterator<Item = (Name, Data)> + 'a, IntoIter: Send + 'a>,
    ) -> Stream<'a> {
        self.try_stream(items.into_iter().map(Ok::<_, Infallible>))
    }

    /// As [`stream`](Self::stream), from a producer that can fail.
    pub fn try_stream<'a, Name: AsRef<str>, Data: Into<Input<'a>>>(
        &'a self,
        items: impl IntoIterator<
            Item = Result<impl IntoIterator<Item = (Name, Data)>, impl Into<CallbackError>>,
            IntoIter: Send + 'a,
        >,
    ) -> Stream<'a> {
        Stream::new(self, self.depths, items.into_iter())
    }

    /// Gives weights new values of their own types and shapes, and compiles nothing again. It needs
    /// `constantWeights = false`, or their names in `updatableNamedBuffers`.
    ///
    /// The values are copied. A run in progress ends on the old ones, and after an error none is
    /// replaced.
    pub fn replace_weights<'a, Name: AsRef<str>, Data: Into<TensorView<'a>>>(
        &self,
        weights: impl IntoIterator<Item = (Name, Data)>,
    ) -> Result<(), Error> {
        let values = weights.into_iter().map(|(name, data)| (name.as_ref().into(), data.into()));
        match Vec::from_iter(values) {
            none if none.is_empty() => Ok(()),
            values => self.specializations.replace(&self.model, &self.setup, &values),
        }
    }

    /// Every run passes through here.
    pub(crate) fn execute(
        &self,
        inputs: &[Input<'_>],
        wishes: Wishes<'_>,
    ) -> Result<Outputs, Error> {
        let names = self.inputs().iter().map(|spec| spec.name().as_str());
        let infos = names.zip(inputs.iter().map(Input::info));
        self.setup.cluster.one_run(infos, || self.compile_and_run(inputs, wishes))
    }

    fn compile_and_run(&self, inputs: &[Input<'_>], wishes: Wishes<'_>) -> Result<Outputs, Error> {
        if self.setup.device.target().device_type() == DeviceType::OfflineIpu {
            return Err(Error::Offline);
        }
        wishes.cancel.check()?;
        let of_batch = Flow(self.options()).one_batch(self.inputs(), inputs)?;
        let of_batch = of_batch.as_deref().unwrap_or(inputs);
        let batch =
            self.specializations.get(&self.model, &self.setup, &given(of_batch), &wishes.cancel)?;
        let made_up =
            self.synthetic.as_ref().map(|all| synthetic::stand_ins(all, inputs, of_batch, &batch));
        let inputs = (made_up.as_deref().unwrap_or(inputs), of_batch);
        let outputs = self.setup.cluster.dispatch(&batch.loaded, inputs, wishes, &self.setup)?;
        let named = self.outputs().iter().zip(outputs);
        let named = named.filter_map(|(name, tensor)| Some((name.clone(), tensor?)));
        let spares = (!self.setup.budget.is_tight()).then_some(&self.setup.spares);
        Ok(Outputs::new(named.collect(), spares))
    }

    fn specialized(&self, inputs: &[Input<'_>]) -> Result<Arc<Specialization>, Error> {
        self.specializations.get(&self.model, &self.setup, &given(inputs), &Cancel::default())
    }

    /// One batch of `inputs`, in order.
    fn to_compile<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>,
    ) -> Result<Vec<Input<'a>>, Error> {
        let inputs = self.in_order(inputs)?;
        Ok(Flow(self.options()).one_batch(self.inputs(), &inputs)?.unwrap_or(inputs))
    }

    pub(crate) fn in_order<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>,
    ) -> Result<Vec<Input<'a>>, Error> {
        let specs = self.inputs();
        let inputs = inputs.into_iter().map(|(name, data)| (name, data.into()));
        let mut ordered = by_position(&self.model, inputs)?;
        if self.synthetic.is_some() {
            for (input, spec) in ordered.iter_mut().zip(specs).filter(|(input, _)| input.is_none())
            {
                *input =
                    synthetic::declared(spec, self.options().batches_per_step()).map(Input::from);
            }
        }
        ordered
            .into_iter()
            .zip(specs)
            .map(|(input, spec)| {
                input.ok_or_else(|| missing(spec, &self.model))?.settled(spec.name())
            })
            .collect()
    }
}

fn given<'a>(inputs: &'a [Input<'_>]) -> Vec<Given<'a>> {
    inputs.iter().map(Input::given).collect()
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let target = self.setup.device.target();
        f.debug_struct("Session")
            .field("model", &self.model)
            .field("target", target)
            .finish_non_exhaustive()
    }
}
