//! One device, and how runs share it.
//!
//! All its programs use the same working memory, each in its own layout. So runs of one program
//! overlap, and a run of another waits until they have ended.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use serigraph_device::threads::lock;
use serigraph_device::{BufferId, Place};
use tracing::Level;

use super::Result;
use super::loaded::Resolved;
use super::recorder::{Addresses, Recorder, Replay};
use super::residency::{Block, Residency};
use crate::ffi::driver::{Address, Card, Event, Memory, Pinned, Stream};

pub(crate) struct Gpu {
    pub(super) card: Arc<Card>,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    bindings: HashMap<u64, Binding>,
    residency: Residency,
    working: Option<Memory>,
    recorder: Recorder,
    /// Recorded after each replay, for the next to wait for.
    arena_free: Event,
    /// The idle slots' staging, by their numbers.
    idle: HashMap<usize, Staging>,
    /// The slots in use, all by the program `current`.
    busy: Vec<usize>,
    current: u64,
    /// Runs start in the order of their tickets, so no program starves another.
    next_ticket: u64,
    serving: u64,
}

/// What a program has on the device.
struct Binding {
    /// Where its weights and constants are, by their buffers.
    data: HashMap<BufferId, (Arc<Block>, Address)>,
    /// Its graphs for the idle slots. They have the working memory's address in them.
    replays: HashMap<usize, Replay>,
}

pub(super) struct Staging {
    pub(super) stream: Stream,
    pub(super) pinned: Pinned,
}

/// A run's hold on a slot. No memory that its graph uses is freed or moved while this lives.
pub(super) struct Lease<'a> {
    gpu: &'a Gpu,
    slot: usize,
    /// Where the slot lies on the GPU.
    pub(super) address: Address,
    held: Option<(Staging, Replay)>,
}

impl Gpu {
    pub(crate) fn open(ordinal: usize) -> Result<Self> {
        let card = Card::open(ordinal)?;
        let state = State {
            bindings: HashMap::new(),
            residency: Residency::default(),
            working: None,
            recorder: Recorder::new(&card)?,
            arena_free: Event::new(&card)?,
            idle: HashMap::new(),
            busy: Vec::new(),
            current: 0,
            next_ticket: 0,
            serving: 0,
        };
        Ok(Self { card, state: Mutex::new(state), changed: Condvar::new() })
    }

    /// Waits for a slot, and readies it for `program`.
    pub(super) fn lease(&self, program: &Resolved) -> Result<Lease<'_>> {
        let mut state = lock(&self.state);
        let ticket = state.next_ticket;
        state.next_ticket += 1;
        let must_wait = |state: &mut State| {
            let room = if state.current == program.id { program.layout.slots } else { 1 };
            state.serving != ticket || state.busy.len() >= room
        };
        let mut state =
            self.changed.wait_while(state, must_wait).unwrap_or_else(PoisonError::into_inner);
        state.serving += 1;
        self.changed.notify_all();
        if state.busy.is_empty() {
            state.current = program.id;
            state.make_resident(&self.card, program)?;
        }
        let slot = (0..).find(|slot| !state.busy.contains(slot)).unwrap_or_default();
        let replay = match state.binding(program.id).replays.remove(&slot) {
            Some(replay) => replay,
            None => state.recorder.capture(program, &state.addresses(program, slot))?,
        };
        let bytes = program.layout.slot_bytes;
        let staging = match state.idle.remove(&slot).filter(|staging| staging.pinned.len() >= bytes)
        {
            Some(staging) => staging,
            None => Staging {
                stream: Stream::new(&self.card)?,
                pinned: Pinned::zeroed(&self.card, bytes)?,
            },
        };
        state.busy.push(slot);
        let address = state.base() + program.layout.slot(slot) as Address;
        Ok(Lease { gpu: self, slot, address, held: Some((staging, replay)) })
    }

    /// Frees what only the program `id` has. None of its runs may be in flight.
    pub(super) fn forget(&self, id: u64) {
        lock(&self.state).bindings.remove(&id);
    }
}

impl State {
    fn binding(&mut self, id: u64) -> &mut Binding {
        self.bindings.get_mut(&id).expect("a program is evicted only while no run is in flight")
    }

    fn base(&self) -> Address {
        self.working.as_ref().map_or(0, Memory::address)
    }

    /// Gives `program` its data and working memory, within its limit. No run is in flight.
    fn make_resident(&mut self, card: &Arc<Card>, program: &Resolved) -> Result<()> {
        let footprint = program.layout.footprint;
        let held = self.working.as_ref().map_or(0, |memory| memory.len() as u64);
        if held >= footprint.working && self.bindings.contains_key(&program.id) {
            return Ok(());
        }
        let (buffers, data): (Vec<_>, Vec<_>) =
            program.data.iter().map(|(id, datum)| (*id, datum)).unzip();
        let room = program.memory_limit.saturating_sub(footprint.reserved);
        if self.residency.bytes_with(&data).saturating_add(footprint.working) > room {
            tracing::debug!("the other programs' weights leave the GPU, to make room");
            self.bindings.clear();
        }
        if held < footprint.working || self.residency.bytes_with(&data) + held > room {
            self.bindings.values_mut().for_each(|binding| binding.replays.clear());
            self.working = None;
            self.working = Some(Memory::new(card, footprint.working as usize)?);
        }
        let placed = self.residency.place(card, &self.recorder.stream, &data)?;
        let binding =
            Binding { data: buffers.into_iter().zip(placed).collect(), replays: HashMap::new() };
        self.bindings.insert(program.id, binding);
        let at = self.addresses(program, 0);
        // SAFETY: these are the program's addresses, and no run is in flight.
        let chosen = unsafe {
            self.recorder.choose_algorithms(program, &at).and_then(|()| {
                match tracing::enabled!(Level::DEBUG) {
                    true => self.recorder.log_times(program, &at),
                    false => Ok(()),
                }
            })
        };
        chosen.inspect_err(|_| drop(self.bindings.remove(&program.id)))
    }

    fn addresses(&self, program: &Resolved, slot: usize) -> Addresses {
        let (layout, data) = (&program.layout, &self.bindings[&program.id].data);
        let buffers = program.program.buffers().iter().enumerate().map(|(id, buffer)| {
            let offset = match buffer.place {
                Place::Input(position) => layout.slot(slot) + layout.inputs[position].start,
                Place::Output(position) => layout.slot(slot) + layout.outputs[position].start,
                _ => match program.program.arena_range(BufferId(id)) {
                    Some(range) => layout.arena + range.start,
                    None => return data[&BufferId(id)].1,
                },
            };
            self.base() + offset as Address
        });
        Addresses { buffers: buffers.collect(), workspace: self.base() }
    }
}

impl Lease<'_> {
    pub(super) fn parts(&mut self) -> (&mut Staging, &mut Replay) {
        let (staging, replay) = self.held.as_mut().expect("it is taken only on drop");
        (staging, replay)
    }

    /// Queues the program behind the slot's copies, and behind the last run's use of the arena.
    pub(super) fn compute(&mut self) -> Result<()> {
        let state = lock(&self.gpu.state);
        let (Staging { stream, .. }, replay) = self.parts();
        stream.wait_for(&state.arena_free)?;
        // SAFETY: the lease keeps the memory, and the event keeps other runs out of the arena.
        unsafe { stream.replay(&mut replay.graph)? };
        stream.record(&state.arena_free)
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let Some((staging, replay)) = self.held.take() else { return };
        // After an error, work may still be queued. If this fails too, the context runs no more.
        let _ = staging.stream.synchronize();
        let mut state = lock(&self.gpu.state);
        let current = state.current;
        state.binding(current).replays.insert(self.slot, replay);
        state.idle.insert(self.slot, staging);
        state.busy.retain(|&slot| slot != self.slot);
        self.gpu.changed.notify_all();
    }
}
