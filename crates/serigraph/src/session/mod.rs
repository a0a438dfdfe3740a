//! One model on one group of devices.

mod builder;
mod largest;
mod planning;
mod random;
mod request;
mod stream;
mod synthetic;

use std::convert::Infallible;
use std::fmt;
use std::path::Path;

use serigraph_cluster::Ranks;
use serigraph_core::{TensorId, TensorView};
use serigraph_onnx::{Labels, Metadata, Model, TensorSpec};
use serigraph_options::SessionOptions;
use serigraph_runtime::config::Config;
use serigraph_runtime::decoder::{Decoder, Findings};
use serigraph_runtime::executor::Member;
use serigraph_runtime::flow::Flow;
use serigraph_runtime::input::{Inputs, ReadInput, arrange, missing};
use serigraph_runtime::outputs::Spares;
use serigraph_runtime::packing::Padded;
use serigraph_runtime::plans::{Binding, Compilations};
use serigraph_runtime::run::{Run, RunInputs, RunOptions};
use serigraph_runtime::segments::{self, Started};
use serigraph_runtime::{CallbackError, Error, Input, Outputs};

pub use self::builder::SessionBuilder;
use self::random::Random;
pub use self::random::RandomState;
pub use self::request::Request;
use self::stream::Depths;
pub use self::stream::Stream;
use self::synthetic::Synthetic;

/// One model on one group of devices. Several threads may run it at once, on one copy of its weights.
pub struct Session {
    model: Model,
    config: Config,
    executor: Member,
    ranks: Ranks,
    depths: Depths,
    synthetic: Option<Vec<Synthetic>>,
    compilations: Compilations,
    spares: Spares,
    findings: Findings,
    random: Random,
    /// The bounds that were declared for sizes that come from data.
    bounds: Vec<(String, usize)>,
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

    fn new(
        model: Model,
        config: Config,
        executor: Member,
        compilations: Compilations,
        ranks: Ranks,
    ) -> Result<Self, Error> {
        let synthetic = Synthetic::all(config.options.synthetic_data_mode(), model.inputs())?;
        let depths = Depths::new(model.inputs(), model.outputs(), &config)?;
        model.check_operators()?;
        let (spares, random) = (Spares::default(), Random::new(&model, &config, &ranks)?);
        Ok(Self {
            model,
            config,
            executor,
            ranks,
            depths,
            synthetic,
            compilations,
            spares,
            findings: Findings::default(),
            random,
            bounds: Vec::new(),
        })
    }

    fn binding(&self) -> Binding<'_> {
        Binding { model: &self.model, config: &self.config, executor: &self.executor }
    }

    /// Counts `bytes`, which the rest of the process holds, against the budget. The session is then
    /// taken to serve one set of shapes.
    #[doc(hidden)]
    pub fn count_beside(&mut self, bytes: u64) {
        self.config.budget.beside = Some(bytes);
    }

    /// The session as a decoder, for the tasks that generate.
    #[doc(hidden)]
    pub fn decoder(&self) -> Decoder<'_> {
        let Self { compilations, spares, findings, .. } = self;
        Decoder { binding: self.binding(), compilations, spares, findings }
    }

    /// Gives its owner `bytes` of the budget, and keeps no more than any stated number of `plans` in a
    /// tight one.
    #[doc(hidden)]
    pub fn lend(&mut self, bytes: u64, plans: Option<usize>) {
        let budget = &mut self.config.budget;
        (budget.lent, budget.plans) = (bytes, plans.filter(|_| budget.is_tight()));
        self.compilations.forget_plans(self.binding());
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

    /// What the numbers of an output stand for, if the model declares it as strings or as maps.
    pub fn labels(&self, output: &str) -> Option<&Labels> {
        self.model.labels(output)
    }

    /// What the model says about itself.
    pub fn metadata(&self) -> &Metadata {
        self.model.metadata()
    }

    /// The options that it was built with.
    pub fn options(&self) -> &SessionOptions {
        &self.config.options
    }

    /// The files of the model's external data, relative to its folder.
    #[doc(hidden)]
    pub fn data_files(&self) -> impl Iterator<Item = &str> {
        self.model.source().data.keys().map(String::as_str)
    }

    /// Runs the model on named [inputs](Input), which it does not copy. It compiles first if their
    /// shapes are new.
    pub fn run<'a, Name: AsRef<str>, Data: Into<Input<'a>>>(
        &self,
        inputs: impl IntoIterator<Item = (Name, Data)>,
    ) -> Result<Outputs, Error> {
        self.execute(&self.in_order(inputs)?, RunOptions::default())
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
            values => self.compilations.replace(&values, self.binding()),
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

    fn execute(&self, inputs: &Inputs<'_>, request: RunOptions<'_>) -> Result<Outputs, Error> {
        let infos =
            inputs.iter(&self.model).map(|(spec, input)| (spec.name().as_str(), input.info()));
        self.ranks.one_run(infos, || self.compile_and_run(inputs, request))
    }

    fn compile_and_run(
        &self,
        given: &Inputs<'_>,
        mut request: RunOptions<'_>,
    ) -> Result<Outputs, Error> {
        if self.config.is_offline() {
            return Err(Error::Offline);
        }
        request.cancel.check()?;
        let flow = Flow(self.options());
        let mut of_batch = flow.one_batch(&self.model, given)?;
        let (batches, offsets) = (flow.batches(), self.random.take(flow.batches()));
        let values = given.values.iter().map(Input::borrowed).collect();
        let mut inputs = Inputs { values, further: given.further.clone(), packed: None };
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
        let mask = request.padding_mask.unwrap_or(self.options().padding_mask());
        if let Some(padded) = Padded::new(mask, of_batch, self.binding())? {
            return padded.run(&self.compilations, &self.spares, request);
        }
        if let Some(outputs) = self.decoder().try_run(of_batch, &request)? {
            return Ok(outputs);
        }
        let (compilations, spares) = (&self.compilations, &self.spares);
        let admitted =
            match segments::start(compilations, self.binding(), spares, of_batch, &mut request)? {
                Started::Admitted(admitted) => admitted,
                Started::Ended(outputs) => return Ok(outputs),
            };
        let run = Run::new(admitted, &self.config, &self.executor, &self.spares);
        run.announce(&mut request)?;
        let (whole, of_batch) = (&inputs.values[..], &of_batch.values[..]);
        let made_up = self
            .synthetic
            .as_ref()
            .map(|all| synthetic::stand_ins(all, whole, of_batch, &run.compiled));
        let inputs = RunInputs { whole: made_up.as_deref().unwrap_or(whole), of_batch };
        Ok(run.outputs(self.ranks.execute(&run, inputs, request)?))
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

    fn in_order<'a>(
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
        let target = self.config.device.target();
        f.debug_struct("Session")
            .field("model", &self.model)
            .field("target", target)
            .finish_non_exhaustive()
    }
}
