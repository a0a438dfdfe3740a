//! Runs a sequence of items, reading ahead of the run in progress and handing on results behind it.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, mpsc};
use std::thread::{self, Scope};
use std::{fmt, iter};

use serigraph_core::TensorId;
use serigraph_options::{SessionOptions, StreamKind};
use serigraph_runtime::callback::guarded;
use serigraph_runtime::cancel::Cancel;
use serigraph_runtime::config::Config;
use serigraph_runtime::input::Inputs;
use serigraph_runtime::run::RunOptions;
use serigraph_runtime::{CallbackError, Error, Input, Outputs};

use crate::{Session, TensorSpec};

/// A sequence that ends at its first error.
type Items<'a, T> = Box<dyn Iterator<Item = Result<T, Error>> + Send + 'a>;

/// How many items a stream holds, beside the one that runs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Depths {
    /// Read, or being read.
    inputs: usize,
    /// Finished, or running while the consumer has an earlier one.
    outputs: usize,
}

impl Session {
    /// How many items a stream reads ahead of the one that runs, and runs ahead of its consumer.
    #[doc(hidden)]
    pub fn stream_depths(&self) -> [usize; 2] {
        [self.depths.inputs, self.depths.outputs]
    }
}

impl Depths {
    /// An item has all the inputs, so it gets the depth of the deepest, and likewise its outputs.
    pub(crate) fn new(
        inputs: &[TensorSpec],
        outputs: &[TensorId],
        config: &Config,
    ) -> Result<Self, Error> {
        let (options, inputs) = (&config.options, inputs.iter().map(TensorSpec::name));
        let streams = || inputs.clone().chain(outputs);
        let mut named = options.buffering_depth_map().keys();
        if let Some(name) = named.find(|&name| streams().all(|known| known != name)) {
            let streams = streams().cloned().collect();
            return Err(Error::UnknownStream { name: name.clone(), streams });
        }
        let inputs = deepest(inputs, StreamKind::Input, options)?;
        let outputs = deepest(outputs.iter(), StreamKind::Anchor, options)?;
        Ok(Self { inputs: if config.engine.prefetch() { inputs } else { 0 }, outputs: outputs - 1 })
    }
}

fn deepest<'a>(
    mut names: impl Iterator<Item = &'a TensorId>,
    kind: StreamKind,
    options: &SessionOptions,
) -> Result<usize, Error> {
    let deeper = |most: usize, name: &TensorId| {
        options.buffering_depth(name.as_str(), kind).map(|depth| depth.max(most))
    };
    names.try_fold(1, deeper).map_err(Error::BufferingDepth)
}

/// A sequence of runs that has yet to start; see [`Session::stream`].
#[must_use = "nothing happens until `for_each` is called"]
pub struct Stream<'a> {
    session: &'a Session,
    depths: Depths,
    items: Items<'a, Inputs<'a>>,
    cancel: Cancel,
}

impl<'a> Stream<'a> {
    pub(crate) fn new<Item: IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>>(
        session: &'a Session,
        depths: Depths,
        mut items: impl Iterator<Item = Result<Item, impl Into<CallbackError>>> + Send + 'a,
    ) -> Self {
        let next = move || {
            // An item is itself an iterator of the caller's.
            let produce = || match items.next() {
                Some(item) => Ok(Some(session.in_order(item.map_err(Into::into)?))),
                None => Ok(None),
            };
            guarded(|| "the stream's producer".into(), produce).unwrap_or_else(|e| Some(Err(e)))
        };
        Self { session, depths, items: Box::new(iter::from_fn(next)), cancel: Cancel::default() }
    }

    /// Once `flag` is true, the stream ends as a [request](crate::Request::cancel_on) does.
    pub fn cancel_on(self, flag: Arc<AtomicBool>) -> Self {
        Self { cancel: Cancel(Some(flag)), ..self }
    }

    /// Runs each item, and calls `consume` with its outputs, in order and on this thread.
    ///
    /// The first error or panic ends the stream, after the results of the items before it. It
    /// returns only once the producer has returned from a call that is in progress.
    pub fn for_each(
        self,
        mut consume: impl FnMut(Outputs) -> Result<(), CallbackError>,
    ) -> Result<(), Error> {
        let Self { session, depths, items, cancel } = self;
        let cancel = &cancel;
        thread::scope(|scope| {
            let run = move |inputs: Result<Inputs<'_>, _>| {
                session.execute(
                    &inputs?,
                    RunOptions { cancel: cancel.clone(), ..RunOptions::default() },
                )
            };
            let results = Box::new(ahead(scope, items, depths.inputs)?.map(run));
            ahead(scope, results, depths.outputs)?.try_for_each(|outputs| {
                let outputs = cancel.check().and(outputs)?;
                guarded(|| "the stream's consumer".into(), || consume(outputs))
            })
        })
    }
}

/// The same items, of which a thread makes up to `depth` before they are asked for.
fn ahead<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    mut items: Items<'scope, T>,
    depth: usize,
) -> Result<Items<'scope, T>, Error> {
    if depth == 0 {
        return Ok(items);
    }
    // A bounded channel would allocate all its places at once, and a depth can be vast.
    let ((send, made), (free, freed)) = (mpsc::channel(), mpsc::channel());
    let make = move || {
        for () in iter::repeat_n((), depth).chain(freed) {
            let Some(item) = items.next() else { return };
            let failed = item.is_err();
            if send.send(item).is_err() || failed {
                return;
            }
        }
    };
    thread::Builder::new().spawn_scoped(scope, make).map_err(Error::Thread)?;
    Ok(Box::new(made.into_iter().inspect(move |_| free.send(()).unwrap_or_default())))
}

impl fmt::Debug for Stream<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("depths", &self.depths).finish_non_exhaustive()
    }
}
