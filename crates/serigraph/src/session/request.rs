//! One run, with a say in where its outputs go and when it stops.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bytemuck::Pod;
use serigraph_core::{Element, Tensor, TensorId, TensorInfo};
use serigraph_runtime::cancel::Cancel;
use serigraph_runtime::input::Inputs;
use serigraph_runtime::outputs::Destination;
use serigraph_runtime::run::RunOptions;
use serigraph_runtime::{CallbackError, Error, Outputs, Profile, Sink};

use super::Session;

/// A run that has yet to start; see [`Session::request`].
#[must_use = "nothing happens until `run` is called"]
pub struct Request<'a> {
    session: &'a Session,
    inputs: Result<Inputs<'a>, Error>,
    places: Vec<(String, Destination<'a>)>,
    options: RunOptions<'a>,
}

impl<'a> Request<'a> {
    pub(crate) fn new(session: &'a Session, inputs: Result<Inputs<'a>, Error>) -> Self {
        Self { session, inputs, places: Vec::new(), options: RunOptions::default() }
    }

    /// Writes an output into `buffer`, which must have its element type and count. A `bool` output
    /// needs [`output_tensor`](Self::output_tensor).
    pub fn output<T: Element + Pod>(self, name: &str, buffer: &'a mut [T]) -> Self {
        self.place(name, Destination::Slice(T::DTYPE, bytemuck::cast_slice_mut(buffer)))
    }

    /// Writes an output into `tensor`, which must have its element type and shape.
    pub fn output_tensor(self, name: &str, tensor: &'a mut Tensor) -> Self {
        self.place(name, Destination::Tensor(tensor))
    }

    /// Hands an output to `sink`, a micro-batch at a time.
    pub fn output_sink(self, name: &str, sink: &'a dyn Sink) -> Self {
        self.place(name, Destination::Sink(sink))
    }

    fn place(mut self, name: &str, place: Destination<'a>) -> Self {
        self.places.push((name.into(), place));
        self
    }

    /// Once `flag` is true, the run stops as soon as its backend can, or stops waiting for its turn,
    /// and ends with [`Error::Cancelled`].
    pub fn cancel_on(mut self, flag: Arc<AtomicBool>) -> Self {
        self.options.cancel = Cancel(Some(flag));
        self
    }

    /// Calls `report(done, total)` as the run starts and after each micro-batch, from one of its
    /// threads at a time.
    pub fn progress(mut self, report: impl FnMut(usize, usize) + Send + 'a) -> Self {
        self.options.progress = Some(Box::new(report));
        self
    }

    /// Calls `tell` with the type and shape of each output, once those are known and before any
    /// output is written. A sink for a size that comes from data can be made ready there.
    pub fn on_output_infos(
        mut self,
        tell: impl FnOnce(&[TensorInfo]) -> Result<(), CallbackError> + Send + 'a,
    ) -> Self {
        self.options.announce = Some(Box::new(tell));
        self
    }

    /// As `paddingMask`, for this run alone.
    #[doc(hidden)]
    pub fn padding_mask(mut self, name: &'a str) -> Self {
        self.options.padding_mask = Some(name);
        self
    }

    /// Times each step, and adds the run to `profile`.
    pub fn profile(mut self, profile: &'a mut Profile) -> Self {
        self.options.profile = Some(profile);
        self
    }

    /// Runs, and gives the outputs that have no other place. After an error, the others may be
    /// partly written.
    pub fn run(self) -> Result<Outputs, Error> {
        let Self { session, inputs, places, mut options } = self;
        let (inputs, outputs) = (inputs?, session.outputs());
        options.destinations.resize_with(outputs.len(), || None);
        let named = outputs.iter().map(TensorId::as_str).filter(|_| !places.is_empty());
        let positions = HashMap::<_, usize>::from_iter(named.zip(0..));
        for (name, place) in places {
            let Some(&position) = positions.get(name.as_str()) else {
                return Err(Error::UnknownOutput { name, given: outputs.to_vec() });
            };
            if options.destinations[position].replace(place).is_some() {
                return Err(Error::RepeatedOutput { name: name.into() });
            }
        }
        session.execute(&inputs, options)
    }
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("inputs", &self.inputs).finish_non_exhaustive()
    }
}
