//! Takes an ordinary run that gives a decoder its past through a step's program, so that a caller's own
//! loop compiles nothing for each token.

use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use serigraph_core::{DType, Element, Scalar, Tensor, TensorView, bf16, f16};
use serigraph_device::BackendError;
use serigraph_device::threads::lock;
use serigraph_onnx::Given;

use super::Decoder;
use crate::input::{Inputs, ReadInput};
use crate::run::RunOptions;
use crate::stepping::{Gives, Interface, PastKind, Place, Places, Role, Sizes, Span, Step};
use crate::{Error, ErrorKind, Outputs};

/// The lengths that the first span is made for. Each later one is four times as long.
const FIRST_SPAN: usize = 2048;

/// More new tokens are a prompt, whose length will not come again.
const MOST_TOKENS: usize = 32;

/// A present has room for a multiple of this many tokens.
const ROUND_TOKENS: usize = 64;

/// Copying less takes no longer than waking a thread.
const BYTES_PER_THREAD: usize = 1 << 20;

/// How many zeros each row of a `mask` starts with, if the rest are ones.
fn paddings(mask: &TensorView<'_>) -> Option<Vec<usize>> {
    let (dtype, len) = (mask.info().dtype(), *mask.info().shape().last()?);
    let row = |bytes: &[u8]| {
        let number = |at: usize| Scalar::read(dtype, bytes, at).to_f64();
        let zeros = (0..len).take_while(|&at| number(at) == 0.0).count();
        (zeros..len).all(|at| number(at) == 1.0).then_some(zeros)
    };
    mask.bytes().chunks((len * dtype.size()).max(1)).map(row).collect()
}

impl<'a> Decoder<'a> {
    /// The outputs for `inputs`, if they are a decoder's step and the `options` ask for nothing else.
    pub fn try_run(
        self,
        inputs: &Inputs<'_>,
        options: &RunOptions<'_>,
    ) -> Result<Option<Outputs>, Error> {
        let Some(interface) = self.interface_for_runs(inputs, options) else { return Ok(None) };
        let view = |given| if let Given::Values(view) = given { Some(view) } else { None };
        let Some(views) = inputs.given().into_iter().map(view).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let Some((span, sizes, places)) = self.as_step(interface, &views) else { return Ok(None) };
        let step = Step { span, rows: sizes.rows, tokens: sizes.tokens, gives: Gives::Outputs };
        let given =
            |input: usize, role| Ok((role != Role::Mask).then(|| inputs.values[input].borrowed()));
        let mut outputs = match self.run(step, &places, given, &options.cancel) {
            Ok(outputs) => outputs,
            // The whole model gives the result, or its own refusal.
            Err(error) if error.kind() == ErrorKind::Model => {
                self.findings.declines_runs.get_or_init(|| ());
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        self.join_pasts::<f32>(interface, &views, &mut outputs)?;
        self.join_pasts::<f16>(interface, &views, &mut outputs)?;
        self.join_pasts::<bf16>(interface, &views, &mut outputs)?;
        let named = self.model().outputs().iter().cloned().zip(outputs);
        Ok(Some(Outputs::new(named.collect(), None)))
    }

    fn interface_for_runs(
        self,
        inputs: &Inputs<'_>,
        options: &RunOptions<'_>,
    ) -> Option<&'a Interface> {
        let config = self.binding.config;
        let is_plain = || {
            let RunOptions { destinations, progress, profile, announce, .. } = options;
            destinations.iter().all(Option::is_none)
                && progress.is_none()
                && profile.is_none()
                && announce.is_none()
                && inputs.further.is_empty()
                // A step's plan leaves out the presents, which a process's budget has to cover.
                && !(config.budget.is_tight() && config.budget.beside.is_some())
                && config.allows_segments()
                && config.options.constant_weights()
                && config.options.updatable_named_buffers().is_empty()
        };
        if self.findings.declines_runs.get().is_some() || !is_plain() {
            return None;
        }
        let interface = self.interface().ok().filter(|it| !it.writes_in_place());
        if interface.is_none() {
            self.findings.declines_runs.get_or_init(|| ());
        }
        interface.map(|it| &**it)
    }

    fn as_step(
        self,
        interface: &Interface,
        views: &[TensorView<'_>],
    ) -> Option<(Arc<Span>, Sizes, Vec<Places>)> {
        let of_role = |role| Some(&views[interface.roles.iter().position(|own| *own == role)?]);
        let len = |kind| {
            interface
                .of_kind(kind)
                .next()
                .and_then(|it| views[it.input].info().shape().get(2).copied())
        };
        let &[rows @ (1..), tokens @ 1..=MOST_TOKENS] = of_role(Role::Tokens)?.info().shape()
        else {
            return None;
        };
        let past = len(PastKind::Growing).filter(|&past| past > 0)?;
        let sizes = Sizes { rows, tokens, past, encoded: len(PastKind::Cross).unwrap_or(1) };
        let mut skips = vec![0; rows];
        for (input, (view, role)) in views.iter().zip(&interface.roles).enumerate() {
            let number = || Scalar::read(view.info().dtype(), view.bytes(), 0).to_i128();
            let suits = *role == Role::EncoderStates
                || *view.info() == interface.info(self.model(), input, sizes).ok()?;
            let suits = suits
                && match role {
                    Role::Mask => paddings(view).map(|own| skips = own).is_some(),
                    Role::EncoderMask => {
                        paddings(view).is_some_and(|own| own.iter().all(|&zeros| zeros == 0))
                    }
                    Role::HasPast => number() != 0,
                    Role::Kept => number() == 0 || number() >= tokens as i128,
                    Role::Past(at) => {
                        matches!(view.info().dtype(), DType::F32 | DType::F16 | DType::BF16)
                            || interface.pasts[*at].kind == PastKind::State
                    }
                    _ => true,
                };
            suits.then_some(())?;
        }
        let most = std::iter::successors(Some(FIRST_SPAN), |it| it.checked_mul(4))
            .find(|&it| it >= past + tokens)?;
        let span = self.span(past + tokens, most).ok()?;
        let suits = span.appends
            && (rows == 1 || span.takes_rows)
            && (tokens == 1 || span.takes_tokens)
            && sizes.encoded > 0
            && skips.iter().all(|&skip| skip == 0 || span.takes_padding && skip <= past);
        let place = |(row, skip): (usize, usize)| Places {
            own: Place { base: row * past, stride: past, skip, len: past - skip },
            cross: Place {
                base: row * sizes.encoded,
                stride: sizes.encoded,
                skip: 0,
                len: sizes.encoded,
            },
            token: 0,
        };
        suits.then(|| (span, sizes, skips.into_iter().enumerate().map(place).collect()))
    }

    /// Puts each past of type `T` before its new keys or values.
    fn join_pasts<T: Element + Pod + Send + Sync>(
        self,
        interface: &Interface,
        views: &[TensorView<'_>],
        outputs: &mut [Tensor],
    ) -> Result<(), Error> {
        let pasts = interface.of_kind(PastKind::Growing).filter(|past| past.dtype == T::DTYPE);
        let (mut joins, mut bytes) = (Vec::new(), 0);
        for (past, at) in pasts.filter_map(|past| Some((&views[past.input], past.output?))) {
            let mut shape = outputs[at].shape().to_vec();
            shape[2] += past.info().shape()[2];
            // The next presents then fit where these were, and need no fresh pages.
            let (mut present, room) = (Vec::<T>::new(), shape[2].next_multiple_of(ROUND_TOKENS));
            let len = shape[0] * shape[1] * room * shape[3];
            present
                .try_reserve_exact(len)
                .map_err(|_| BackendError::OutOfMemory { bytes: len * size_of::<T>() })?;
            joins.push((at, shape, [past.as_slice::<T>()?, outputs[at].as_slice()?], present));
            bytes += past.bytes().len();
        }
        let most = self.binding.config.device.host_threads().max(1);
        let queue = Mutex::new(joins.iter_mut());
        self.binding.executor.team().run((bytes / BYTES_PER_THREAD).clamp(1, most), &|_| {
            while let Some((_, shape, parts, present)) = { lock(&queue).next() } {
                let [old, new] =
                    parts.map(|part| part.chunks((part.len() / (shape[0] * shape[1])).max(1)));
                old.zip(new)
                    .flat_map(<[_; 2]>::from)
                    .for_each(|part| present.extend_from_slice(part));
            }
        });
        let presents =
            joins.into_iter().map(|(at, shape, _, present)| (at, Tensor::new(shape, present)));
        for (at, present) in Vec::from_iter(presents) {
            outputs[at] = present?;
        }
        Ok(())
    }
}
