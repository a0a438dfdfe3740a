//! An encoder, with the part of its decoder that turns its states into keys and values.

use std::path::PathBuf;

use serigraph::core::Scalar;
use serigraph::options::AnchorReturnType;
use serigraph::{
    Error, Model, Outputs, Session, SessionBuilder, SessionOptions, Tensor, TensorInfo,
};
use serigraph_runtime::cancel::Cancel;
use serigraph_runtime::decoder::first_inputs;

/// What an encoder reads.
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Tokens(&'a [u32]),
    /// `[1, bands, frames]`.
    Spectrogram(&'a Tensor),
}

pub(crate) struct Encoder {
    pub(crate) session: Session,
    first_step: Session,
}

impl Encoder {
    pub(crate) fn open(
        [encoder, first]: &[PathBuf; 2],
        builder: &SessionBuilder,
        options: &SessionOptions,
    ) -> Result<Self, Error> {
        let (first, mut anchored) = (Model::open(first)?, options.clone());
        let is_cross = |name: &str| {
            name.starts_with("present") && (name.contains("encoder") || name.contains("cross"))
        };
        let cross = first.outputs().iter().filter(|name| is_cross(name.as_str()));
        anchored.set_anchors(
            cross
                .map(|name| (name.clone(), AnchorReturnType::All))
                .collect::<std::collections::BTreeMap<_, _>>(),
        );
        let mut sessions = [
            builder.clone().options(options.clone()).open(encoder)?,
            builder.clone().options(anchored).build(first)?,
        ];
        sessions.iter_mut().for_each(|session| session.lend(0, 2));
        let [session, first_step] = sessions;
        Ok(Self { session, first_step })
    }

    /// Whether it reads text.
    pub(crate) fn takes_tokens(&self) -> bool {
        self.session.inputs().iter().any(|spec| spec.name().as_str() == "input_ids")
    }

    /// Its states, and their keys and values.
    pub(crate) fn run(
        &self,
        source: Source<'_>,
        cancel: &Cancel,
    ) -> Result<(Tensor, Outputs), Error> {
        let value = |spec: &serigraph::TensorSpec| {
            let info = |shape: &[usize]| TensorInfo::of_shape(spec.dtype(), shape);
            match source {
                Source::Tokens(tokens) => {
                    let is_mask = spec.name().as_str().ends_with("mask");
                    let number =
                        |at: usize| Scalar::Int(if is_mask { 1 } else { tokens[at].into() });
                    Tensor::from_fn(info(&[1, tokens.len()])?, number)
                }
                Source::Spectrogram(own) if own.dtype() == spec.dtype() => Ok(own.clone()),
                Source::Spectrogram(own) => Tensor::from_fn(info(own.shape())?, |at| {
                    Scalar::read(own.dtype(), own.bytes(), at)
                }),
            }
        };
        let flag = cancel.0.clone().unwrap_or_default();
        let inputs =
            self.session.inputs().iter().map(|spec| Ok((spec.name().as_str(), value(spec)?)));
        let inputs = inputs.collect::<Result<Vec<_>, Error>>()?;
        let states = self.session.request(inputs).cancel_on(flag.clone()).run()?.into_iter().next();
        let (_, states) =
            states.ok_or_else(|| Error::NoDecoder("its encoder gives nothing".into()))?;
        let inputs = first_inputs(self.first_step.decoder().model(), &states)?;
        let outputs = self.first_step.request(inputs).cancel_on(flag).run()?;
        Ok((states, outputs))
    }
}
