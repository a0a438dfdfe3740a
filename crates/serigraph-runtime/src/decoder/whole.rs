//! Runs a decoder as it was exported, which compiles it for each length.

use serigraph_core::{DType, Scalar, Tensor, TensorInfo};
use serigraph_onnx::Model;

use super::{Cache, Decoder, Row, integers};
use crate::cancel::Cancel;
use crate::input::Inputs;
use crate::run::{Run, RunInputs, RunOptions};
use crate::segments::{self, Started};
use crate::stepping::{Interface, PastKind, Role, Sizes};
use crate::{Error, Input};

/// The inputs of a first step of `model`, which has no past and reads an encoder's `states`.
pub fn first_inputs<'a>(
    model: &'a Model,
    states: &'a Tensor,
) -> Result<Vec<(&'a str, Input<'a>)>, Error> {
    let (interface, encoded) = (Interface::of(model)?, states.shape().get(1).copied().unwrap_or(0));
    let value = |(input, role): (usize, &Role)| {
        let info = interface.info(model, input, Sizes { rows: 1, tokens: 1, past: 0, encoded })?;
        let value = match role {
            Role::EncoderStates => states.into(),
            Role::HasPast => Tensor::zeros(info)?.into(),
            _ => interface.values(input, info, 1, &[0])?.into(),
        };
        Ok((model.inputs()[input].name().as_str(), value))
    };
    interface.roles.iter().enumerate().map(value).collect()
}

impl Cache {
    /// Gives the logits of the row's last token.
    pub(super) fn advance_whole(
        &mut self,
        decoder: Decoder<'_>,
        row: Row<'_>,
        cancel: &Cancel,
    ) -> Result<Tensor, Error> {
        let (interface, slot, tokens) =
            (&*self.interface, &mut self.slots[row.slot], row.tokens.len());
        slot.states.resize(interface.pasts.len(), None);
        let (sizes, mut inputs) =
            (Sizes { rows: 1, tokens, past: slot.len, encoded: slot.encoded }, Inputs::default());
        for (input, role) in interface.roles.iter().enumerate() {
            let info = interface.info(decoder.model(), input, sizes)?;
            let held = match *role {
                Role::Past(at) => slot.states[at].as_ref(),
                Role::EncoderStates => slot.encoder_states.as_ref(),
                _ => None,
            };
            inputs.values.push(match held {
                Some(held) => held.into(),
                None if *role == Role::Tokens => {
                    integers(info.dtype(), info.shape(), |at| row.tokens[at])?.into()
                }
                None => interface.values(input, info, tokens, &[slot.len])?.into(),
            });
        }
        let Decoder { binding, compilations, spares, .. } = decoder;
        let mut options = RunOptions { cancel: cancel.clone(), ..RunOptions::default() };
        let mut outputs =
            match segments::start(compilations, binding, spares, &inputs, &mut options)? {
                Started::Ended(outputs) => {
                    outputs.into_iter().map(|(_, tensor)| Some(tensor)).collect()
                }
                Started::Admitted(admitted) => {
                    let (run, whole) = (
                        Run::new(admitted, binding.config, binding.executor, spares),
                        &inputs.values,
                    );
                    run.execute(RunInputs { whole, of_batch: whole }, options)?
                }
            };
        drop(inputs);
        for (state, past) in slot
            .states
            .iter_mut()
            .zip(&interface.pasts)
            .filter(|(_, it)| it.kind != PastKind::Cross)
        {
            *state = past.output.and_then(|at| outputs[at].take());
        }
        slot.grow(tokens);
        let logits = interface
            .logits
            .and_then(|at| outputs[at].take())
            .filter(|it| it.info().elements() > 0);
        let logits = logits.ok_or_else(|| Error::NoDecoder("it gives no logits".into()))?;
        let len = logits.shape().last().copied().unwrap_or(1);
        let last =
            |at| Scalar::read(logits.dtype(), logits.bytes(), logits.info().elements() - len + at);
        Ok(Tensor::from_fn(TensorInfo::new(DType::F32, [1, 1, len])?, last)?)
    }
}
