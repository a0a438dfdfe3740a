//! One model on one group of devices.

mod random;

use std::convert::Infallible;
use std::fmt;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use serigraph_core::{DeviceType, TensorId, TensorInfo, TensorView};
use serigraph_onnx::{Model, TensorSpec};
use serigraph_options::SessionOptions;

use self::random::Random;
pub use self::random::RandomState;
use crate::builder::Setup;
use crate::flow::{self, Flow};
use crate::input::{Inputs, arrange, missing};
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
    random: Random,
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
        let (specializations, random) = (Specializations::default(), Random::new(&model, &setup)?);
        Ok(Self { model, setup, depths, synthetic, specializations, random })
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
        let values = shapes.into_iter().map(Input::from).collect();
        let shapes = self.with_random(Inputs { values, further: Vec::new() })?;
        let imported = crate::independent::import(&self.model, &self.setup, &shapes)?;
        crate::loaded::plan(&imported.graph, self.model.weights(), &self.setup, &()).map(drop)
    }

    /// The inputs that a run must be given, as each of its batches has them.
    pub fn inputs(&self) -> &[TensorSpec] {
        self.model.inputs()
    }

    /// The inputs that a run may be given. Each has a default in the model.
    pub fn optional_inputs(&self) -> &[TensorSpec] {
        self.model.optional_inputs()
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
        let imported = crate::independent::import(&self.model, &self.setup, &inputs)?;
        self.model
            .reading(|| crate::Report::new(&imported.graph, self.model.weights(), &self.setup))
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
        self.specializations.export(&self.model, &self.setup, &inputs, |export| {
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
        self.specializations.export(&self.model, &self.setup, &inputs, |export| {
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

    /// What its random operators would draw from next. It needs `enableLoadAndOffloadRNGState`.
    pub fn random_state(&self) -> Result<RandomState, Error> {
        Ok(self.open_random_state()?.advance(0))
    }

    /// Makes the next runs draw what those after [`random_state`](Self::random_state) drew.
    pub fn set_random_state(&self, state: RandomState) -> Result<(), Error> {
        self.open_random_state().map(|random| random.set(state))
    }

    fn open_random_state(&self) -> Result<&Random, Error> {
        let is_open = self.options().enable_load_and_offload_rng_state();
        is_open.then_some(&self.random).ok_or(Error::RandomStateClosed)
    }

    /// Every run passes through here.
    pub(crate) fn execute(
        &self,
        inputs: &Inputs<'_>,
        wishes: Wishes<'_>,
    ) -> Result<Outputs, Error> {
        let infos =
            inputs.iter(&self.model).map(|(spec, input)| (spec.name().as_str(), input.info()));
        self.setup.cluster.one_run(infos, || self.compile_and_run(inputs, wishes))
    }

    fn compile_and_run(&self, given: &Inputs<'_>, wishes: Wishes<'_>) -> Result<Outputs, Error> {
        if self.setup.device.target().device_type() == DeviceType::OfflineIpu {
            return Err(Error::Offline);
        }
        wishes.cancel.check()?;
        let flow = Flow(self.options());
        let mut of_batch = flow.one_batch(&self.model, given)?;
        let (batches, offsets) = (flow.batches(), self.random.take(flow.batches()));
        let values = given.values.iter().map(Input::borrowed).collect();
        let mut inputs = Inputs { values, further: given.further.clone() };
        for offsets in &offsets {
            match &mut of_batch {
                None => offsets.add_to_batch(&mut inputs, batches)?,
                Some(of_batch) => {
                    offsets.add_to_batch(of_batch, batches)?;
                    offsets.add_to_run(&mut inputs, batches)?;
                }
            }
        }
        let of_batch = of_batch.as_ref().unwrap_or(&inputs);
        let batch = self.specializations.get(&self.model, &self.setup, of_batch, &wishes.cancel)?;
        let (inputs, of_batch) = (&inputs.values[..], &of_batch.values[..]);
        let made_up =
            self.synthetic.as_ref().map(|all| synthetic::stand_ins(all, inputs, of_batch, &batch));
        let inputs = (made_up.as_deref().unwrap_or(inputs), of_batch);
        let outputs = self.setup.cluster.dispatch(&batch.loaded, inputs, wishes, &self.setup)?;
        let named = self.outputs().iter().zip(outputs);
        let named = named.filter_map(|(name, tensor)| Some((name.clone(), tensor?)));
        let spares = (!self.setup.budget.is_tight()).then_some(&self.setup.spares);
        Ok(Outputs::new(named.collect(), spares))
    }

    fn specialized(&self, inputs: &Inputs<'_>) -> Result<Arc<Specialization>, Error> {
        self.specializations.get(&self.model, &self.setup, inputs, &Cancel::default())
    }

    /// One batch of `inputs`, in order.
    fn to_compile<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>,
    ) -> Result<Inputs<'a>, Error> {
        let inputs = self.in_order(inputs)?;
        self.with_random(Flow(self.options()).one_batch(&self.model, &inputs)?.unwrap_or(inputs))
    }

    /// One batch, with the random inputs that the next run would have.
    fn with_random<'a>(&self, mut inputs: Inputs<'a>) -> Result<Inputs<'a>, Error> {
        for offsets in self.random.take(0) {
            offsets.add_to_batch(&mut inputs, self.options().batches_per_step())?;
        }
        Ok(inputs)
    }

    pub(crate) fn in_order<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>,
    ) -> Result<Inputs<'a>, Error> {
        let inputs = inputs.into_iter().map(|(name, data)| (name, data.into()));
        let mut ordered = arrange(&self.model, self.optional_inputs(), inputs)?.into_iter();
        let mut inputs = Inputs::default();
        for (spec, input) in self.inputs().iter().zip(&mut ordered) {
            let batches = self.options().batches_per_step();
            let made_up = || self.synthetic.as_ref().and(synthetic::declared(spec, batches));
            let input = input.or_else(|| made_up().map(Input::from));
            inputs
                .values
                .push(input.ok_or_else(|| missing(spec, &self.model))?.settled(spec.name())?);
        }
        for (spec, input) in self.optional_inputs().iter().zip(ordered) {
            if let Some(input) = input {
                inputs.push(spec.clone(), input.settled(spec.name())?);
            }
        }
        Ok(inputs)
    }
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
