//! One run, with a say in where its outputs go and when it stops.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Duration;
use std::{fmt, io, thread};

use bytemuck::Pod;
use serigraph_core::{DType, Element, Tensor, TensorId, TensorInfo};
use serigraph_device::threads::lock;

use crate::input::Inputs;
use crate::{Error, Outputs, Profile, Session};

/// Takes the data of an output that need not be in memory: dense, row-major, in the host's byte
/// order.
pub trait Sink: Sync {
    /// Takes the whole elements from byte `offset` on. Several threads call it at once, in any
    /// order, and a run that succeeds gives each byte once.
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
}

/// Where a run puts an output.
pub(crate) enum Place<'a> {
    Slice(DType, &'a mut [u8]),
    Tensor(&'a mut Tensor),
    Sink(&'a dyn Sink),
}

impl Place<'_> {
    /// Refuses a place that does not suit `wanted`.
    pub(crate) fn check(&self, name: &TensorId, wanted: &TensorInfo) -> Result<(), Error> {
        let given = match self {
            Self::Slice(dtype, bytes)
                if (*dtype, bytes.len()) != (wanted.dtype(), wanted.bytes()) =>
            {
                TensorInfo::new(*dtype, [bytes.len() / dtype.size()])?
            }
            Self::Tensor(tensor) if tensor.info() != wanted => tensor.info().clone(),
            _ => return Ok(()),
        };
        Err(Error::OutputBuffer { name: name.clone(), wanted: wanted.clone(), given })
    }
}

/// What a caller asks of a run, beside its inputs.
#[derive(Default)]
pub(crate) struct Wishes<'a> {
    /// For each output, by position. One that has no place is allocated.
    pub(crate) places: Vec<Option<Place<'a>>>,
    pub(crate) cancel: Cancel,
    pub(crate) progress: Option<Box<dyn FnMut(usize, usize) + Send + 'a>>,
    pub(crate) profile: Option<&'a mut Profile>,
}

/// How often a caller who waits looks at its flag.
const POLL: Duration = Duration::from_millis(2);

#[derive(Clone, Default)]
pub(crate) struct Cancel(pub(crate) Option<Arc<AtomicBool>>);

impl Cancel {
    pub(crate) fn check(&self) -> Result<(), Error> {
        let cancelled = self.0.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed));
        if cancelled { Err(Error::Cancelled) } else { Ok(()) }
    }

    /// Waits for `event`, but only a while if the run could be cancelled meanwhile.
    pub(crate) fn wait<'a, T>(
        &self,
        event: &Condvar,
        guard: MutexGuard<'a, T>,
    ) -> Result<MutexGuard<'a, T>, Error> {
        self.check()?;
        Ok(match self.0 {
            Some(_) => event.wait_timeout(guard, POLL).unwrap_or_else(PoisonError::into_inner).0,
            None => event.wait(guard).unwrap_or_else(PoisonError::into_inner),
        })
    }

    /// Locks `mutex`, unless the run is cancelled first.
    pub(crate) fn lock<'a, T>(&self, mutex: &'a Mutex<T>) -> Result<MutexGuard<'a, T>, Error> {
        while self.0.is_some() {
            match mutex.try_lock() {
                Ok(guard) => return Ok(guard),
                Err(TryLockError::Poisoned(_)) => break,
                Err(TryLockError::WouldBlock) => self.check().map(|()| thread::sleep(POLL))?,
            }
        }
        Ok(lock(mutex))
    }
}

/// A run that has yet to start; see [`Session::request`].
#[must_use = "nothing happens until `run` is called"]
pub struct Request<'a> {
    session: &'a Session,
    inputs: Result<Inputs<'a>, Error>,
    places: Vec<(String, Place<'a>)>,
    wishes: Wishes<'a>,
}

impl<'a> Request<'a> {
    pub(crate) fn new(session: &'a Session, inputs: Result<Inputs<'a>, Error>) -> Self {
        Self { session, inputs, places: Vec::new(), wishes: Wishes::default() }
    }

    /// Writes an output into `buffer`, which must have its element type and count. A `bool` output
    /// needs [`output_tensor`](Self::output_tensor).
    pub fn output<T: Element + Pod>(self, name: &str, buffer: &'a mut [T]) -> Self {
        self.place(name, Place::Slice(T::DTYPE, bytemuck::cast_slice_mut(buffer)))
    }

    /// Writes an output into `tensor`, which must have its element type and shape.
    pub fn output_tensor(self, name: &str, tensor: &'a mut Tensor) -> Self {
        self.place(name, Place::Tensor(tensor))
    }

    /// Hands an output to `sink`, a micro-batch at a time.
    pub fn output_sink(self, name: &str, sink: &'a dyn Sink) -> Self {
        self.place(name, Place::Sink(sink))
    }

    fn place(mut self, name: &str, place: Place<'a>) -> Self {
        self.places.push((name.into(), place));
        self
    }

    /// Once `flag` is true, the run stops as soon as its backend can, or stops waiting for its turn,
    /// and ends with [`Error::Cancelled`].
    pub fn cancel_on(mut self, flag: Arc<AtomicBool>) -> Self {
        self.wishes.cancel = Cancel(Some(flag));
        self
    }

    /// Calls `report(done, total)` as the run starts and after each micro-batch, from one of its
    /// threads at a time.
    pub fn progress(mut self, report: impl FnMut(usize, usize) + Send + 'a) -> Self {
        self.wishes.progress = Some(Box::new(report));
        self
    }

    /// Times each step, and adds the run to `profile`.
    pub fn profile(mut self, profile: &'a mut Profile) -> Self {
        self.wishes.profile = Some(profile);
        self
    }

    /// Runs, and gives the outputs that have no other place. After an error, the others may be
    /// partly written.
    pub fn run(self) -> Result<Outputs, Error> {
        let Self { session, inputs, places, mut wishes } = self;
        let (inputs, outputs) = (inputs?, session.outputs());
        wishes.places.resize_with(outputs.len(), || None);
        for (name, place) in places {
            let Some(position) = outputs.iter().position(|known| known.as_str() == name) else {
                return Err(Error::UnknownOutput { name, given: outputs.to_vec() });
            };
            if wishes.places[position].replace(place).is_some() {
                return Err(Error::RepeatedOutput { name: name.into() });
            }
        }
        session.execute(&inputs, wishes)
    }
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("inputs", &self.inputs).finish_non_exhaustive()
    }
}
