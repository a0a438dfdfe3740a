//! The keys and values of several sequences, each in a slot of one mapping.
//!
//! A slot has addresses for the longest text, and takes memory only for the pages that it has filled.

use std::ops::Range;
use std::sync::Arc;

use memmap2::{MmapMut, MmapOptions};
use serigraph_core::{Tensor, TensorInfo, TensorView};
use serigraph_device::BackendError;

use super::{Decoder, integers};
use crate::cancel::Cancel;
use crate::stepping::{Gives, Interface, Past, PastKind, Place, Places, Role, Span, Step};
use crate::{Error, Input, Outputs, host};

#[derive(Default)]
pub(super) struct Slot {
    pub(super) len: usize,
    /// The most tokens that it has held since its pages were given back.
    filled: usize,
    pub(super) encoded: usize,
    /// The next value of each past that is not in the mapping, once there is one.
    pub(super) states: Vec<Option<Tensor>>,
    /// What the encoder gave, if the model reads that at each step.
    pub(super) encoder_states: Option<Tensor>,
}

/// The next tokens of the sequence in a slot.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub slot: usize,
    pub tokens: &'a [u32],
}

pub struct Cache {
    pub(super) interface: Arc<Interface>,
    pub(super) slots: Vec<Slot>,
    /// Without it, the model cannot be stepped, and every past is a state.
    memory: Option<MmapMut>,
    /// Where each past lies in it, as `[slots, heads, capacity, width]`.
    regions: Vec<Range<usize>>,
    /// The tokens of a slot, and those of its encoder.
    capacities: [usize; 2],
}

impl Cache {
    /// `slots` of `context` tokens, each with as many as `encoded` from an encoder.
    pub fn new(
        interface: Arc<Interface>,
        is_stepped: bool,
        slots: usize,
        context: usize,
        encoded: usize,
    ) -> Result<Self, Error> {
        // A slot is whole pages of every head.
        let capacities =
            [context, encoded].map(|len| len.next_multiple_of(host::page_bytes() as usize));
        let (mut end, mut regions) = (0usize, Vec::new());
        for past in &interface.pasts {
            let tokens = match past.kind {
                PastKind::Growing => capacities[0],
                PastKind::Cross => capacities[1],
                PastKind::State => 0,
            };
            let bytes = if tokens == 0 {
                0
            } else {
                [slots, past.heads(), past.row_bytes()]
                    .iter()
                    .fold(tokens, |all, len| all.saturating_mul(*len))
            };
            regions.push(end..end.saturating_add(bytes));
            end = end.saturating_add(bytes);
        }
        let map = || {
            let memory = MmapOptions::new().len(end).no_reserve_swap().map_anon()?;
            // One token would bring in a large page for every head.
            #[cfg(target_os = "linux")]
            let _ = memory.advise(memmap2::Advice::NoHugePage);
            Ok(memory)
        };
        let memory = is_stepped.then(map).transpose();
        let memory =
            memory.map_err(|_: std::io::Error| BackendError::OutOfMemory { bytes: end })?;
        let slots = (0..slots).map(|_| Slot::default()).collect();
        Ok(Self { interface, slots, memory, regions, capacities })
    }

    /// The tokens that a slot holds.
    pub fn len(&self, slot: usize) -> usize {
        self.slots[slot].len
    }

    /// Whether a sequence can go back to an earlier length, and so take tokens that may be wrong.
    pub fn can_cut(&self) -> bool {
        self.memory.is_some() && self.interface.of_kind(PastKind::State).next().is_none()
    }

    /// The memory of a slot that holds `tokens`, and `encoded` tokens of an encoder.
    pub fn bytes(&self, tokens: usize, encoded: usize) -> u64 {
        let paged = |bytes: usize| (bytes as u64).next_multiple_of(host::page_bytes());
        // A state lives beside its next value.
        let copies = if self.memory.is_some() { 1 } else { 2 };
        let each = |past: &Past| match past.kind {
            PastKind::Growing => {
                let tokens = past.capacity.filter(|_| copies > 1).unwrap_or(tokens);
                copies * past.heads() as u64 * paged(tokens * past.row_bytes())
            }
            PastKind::Cross => copies * paged(past.heads() * encoded * past.row_bytes()),
            PastKind::State => 2 * paged(past.shape.iter().product::<usize>() * past.dtype.size()),
        };
        if tokens == 0 && encoded == 0 { 0 } else { self.interface.pasts.iter().map(each).sum() }
    }

    /// What a slot takes once it holds at least `tokens`.
    pub fn bytes_of(&self, slot: usize, tokens: usize) -> u64 {
        self.bytes(self.slots[slot].filled.max(tokens), self.slots[slot].encoded)
    }

    /// Goes back to at most `len` tokens, or to none if it cannot.
    pub fn cut(&mut self, slot: usize, len: usize) {
        let (can_cut, own) = (self.can_cut(), &mut self.slots[slot]);
        if can_cut || len >= own.len {
            own.len = own.len.min(len);
            return;
        }
        own.len = 0;
        let states = own.states.iter_mut().zip(&self.interface.pasts);
        states
            .filter(|(_, past)| past.kind != PastKind::Cross)
            .for_each(|(state, _)| *state = None);
    }

    /// Empties a slot, and gives its memory back.
    pub fn clear(&mut self, slot: usize) {
        let Slot { filled, encoded, .. } = std::mem::take(&mut self.slots[slot]);
        #[cfg(unix)]
        #[allow(unsafe_code, reason = "gives back the pages of a mapping")]
        if let Some(memory) = self.memory.as_mut().filter(|_| filled + encoded > 0) {
            for region in self.regions.iter().filter(|region| !region.is_empty()) {
                let (advice, len) =
                    (memmap2::UncheckedAdvice::DontNeed, region.len() / self.slots.len());
                // SAFETY: nothing borrows the mapping, and those pages only become zeros.
                let _ = unsafe {
                    memory.unchecked_advise_range(advice, region.start + slot * len, len)
                };
            }
        }
    }

    /// Starts a slot with what an encoder's `states` give: the `outputs` of a first step.
    pub fn encode(
        &mut self,
        decoder: Decoder<'_>,
        slot: usize,
        states: Tensor,
        outputs: Outputs,
    ) -> Result<(), Error> {
        let (count, own) = (self.slots.len(), &mut self.slots[slot]);
        (own.len, own.encoded) = (0, states.shape().get(1).copied().unwrap_or(0));
        own.states = vec![None; self.regions.len()];
        let mut outputs = Vec::from_iter(outputs);
        for (at, past) in
            self.interface.pasts.iter().enumerate().filter(|(_, it)| it.kind == PastKind::Cross)
        {
            let name = decoder.model().inputs()[past.input].name();
            let info = TensorInfo::new(past.dtype, [1, past.heads(), own.encoded, past.shape[3]])?;
            let names = Vec::from_iter(outputs.iter().map(|(name, _)| name.clone()));
            let found =
                Interface::present_of(name.as_str(), &names).map(|at| outputs.swap_remove(at).1);
            let fits = |it: &Tensor| *it.info() == info && own.encoded <= self.capacities[1];
            let tensor = found.filter(fits).ok_or_else(|| {
                Error::NoDecoder(format!("its first step does not give `{name}` as {info}"))
            })?;
            match &mut self.memory {
                Some(memory) => {
                    let first = self.regions[at].start + slot * (self.regions[at].len() / count);
                    memory[first..][..info.bytes()].copy_from_slice(tensor.bytes());
                }
                None => own.states[at] = Some(tensor),
            }
        }
        own.encoder_states = self.memory.is_none().then_some(states);
        Ok(())
    }

    /// Takes the `rows` further, in a program of `[rows, tokens]` that they are padded to, and gives
    /// its logits as `[rows, tokens or 1, vocabulary]`. Without a `span` there must be one row.
    pub fn advance(
        &mut self,
        decoder: Decoder<'_>,
        span: Option<&Arc<Span>>,
        rows: &[Row<'_>],
        ([count, tokens], gives): ([usize; 2], Gives),
        cancel: &Cancel,
    ) -> Result<Tensor, Error> {
        let (Some(span), Some(memory)) = (span, &self.memory) else {
            return self.advance_whole(decoder, rows[0], cancel);
        };
        let place = |at: usize| {
            let Some(&Row { slot, tokens }) = rows.get(at) else { return Places::default() };
            let (Slot { len, encoded, .. }, [own, cross]) = (&self.slots[slot], self.capacities);
            Places {
                own: Place { base: slot * own, stride: own, skip: 0, len: *len },
                cross: Place { base: slot * cross, stride: *encoded, skip: 0, len: *encoded },
                token: tokens.len() - 1,
            }
        };
        let given = |input: usize, role| {
            Ok(match role {
                Role::Tokens => {
                    let token = |at: usize| {
                        let own = rows[(at / tokens).min(rows.len() - 1)].tokens;
                        own[(at % tokens).min(own.len() - 1)]
                    };
                    Some(
                        integers(decoder.model().inputs()[input].dtype(), &[count, tokens], token)?
                            .into(),
                    )
                }
                Role::Past(at) if self.interface.pasts[at].kind == PastKind::State => self.slots
                    [rows[0].slot]
                    .states
                    .get(at)
                    .and_then(Option::as_ref)
                    .map(Input::from),
                Role::Past(at) => {
                    let (dtype, bytes) =
                        (self.interface.pasts[at].dtype, &memory[self.regions[at].clone()]);
                    let info = TensorInfo::new(dtype, [bytes.len() / dtype.size()])?;
                    Some(TensorView::from_bytes(info, bytes)?.into())
                }
                _ => None,
            })
        };
        let step = Step { span: span.clone(), rows: count, tokens, gives };
        let mut outputs =
            decoder.run(step, &Vec::from_iter((0..count).map(place)), given, cancel)?;
        self.append(rows, tokens, outputs.split_off(1));
        Ok(outputs.remove(0))
    }

    /// Keeps the `outputs` of a step of `tokens`, but for its padding.
    fn append(&mut self, rows: &[Row<'_>], tokens: usize, outputs: Vec<Tensor>) {
        let Some(memory) = &mut self.memory else { return };
        let kept =
            self.interface.pasts.iter().enumerate().filter(|(_, it)| it.kind != PastKind::Cross);
        for ((at, past), new) in kept.zip(outputs) {
            if past.kind == PastKind::State {
                let states = &mut self.slots[rows[0].slot].states;
                states.resize(self.regions.len(), None);
                states[at] = Some(new);
                continue;
            }
            let (region, size) = (&mut memory[self.regions[at].clone()], past.row_bytes());
            let heads = rows.iter().flat_map(|row| (0..past.heads()).map(move |head| (row, head)));
            for ((row, head), new) in heads.zip(new.bytes().chunks_exact((tokens * size).max(1))) {
                let first = (row.slot * past.heads() + head) * self.capacities[0]
                    + self.slots[row.slot].len;
                let bytes = row.tokens.len() * size;
                region[first * size..][..bytes].copy_from_slice(&new[..bytes]);
            }
        }
        rows.iter().for_each(|row| self.slots[row.slot].grow(row.tokens.len()));
    }
}

impl Slot {
    pub(super) fn grow(&mut self, tokens: usize) {
        self.len += tokens;
        self.filled = self.filled.max(self.len);
    }
}
