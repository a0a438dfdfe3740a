//! An encoder, with the part of its decoder that turns its states into keys and values.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serigraph::core::Scalar;
use serigraph::onnx::Given;
use serigraph::options::AnchorReturnType;
use serigraph::{
    Dim, Error, Model, Outputs, Session, SessionBuilder, SessionOptions, Tensor, TensorInfo,
    TensorSpec,
};
use serigraph_runtime::cancel::Cancel;
use serigraph_runtime::decoder::{Least, first_inputs};
use serigraph_runtime::input::Inputs;

/// Those of Whisper's largest models.
const MOST_BANDS: usize = 128;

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

fn gives_nothing() -> Error {
    Error::NoDecoder("its encoder gives nothing".into())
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
            cross.map(|name| (name.clone(), AnchorReturnType::All)).collect::<BTreeMap<_, _>>(),
        );
        let mut sessions = [
            builder.clone().options(options.clone()).open(encoder)?,
            builder.clone().options(anchored).build(first)?,
        ];
        sessions.iter_mut().for_each(|session| session.lend(0, Some(2)));
        let [session, first_step] = sessions;
        Ok(Self { session, first_step })
    }

    /// Whether it reads text.
    pub(crate) fn takes_tokens(&self) -> bool {
        self.session.inputs().iter().any(|spec| spec.name().as_str() == "input_ids")
    }

    /// The least budget for either of its runs, where it gives `encoded` tokens.
    pub(crate) fn least_bytes(&self, encoded: usize) -> Result<Least, Error> {
        let shape = |spec: &TensorSpec| {
            // A spectrogram has two frames for each token.
            let usual =
                if self.takes_tokens() { &[1, encoded][..] } else { &[1, MOST_BANDS, 2 * encoded] };
            let own = |(axis, &len)| match spec.dims().and_then(|dims| dims.get(axis)) {
                Some(&Dim::Fixed(fixed)) => fixed,
                _ => len,
            };
            TensorInfo::new(spec.dtype(), Vec::from_iter(usual.iter().enumerate().map(own)))
        };
        let inputs = self.session.inputs().iter().map(|spec| shape(spec).map(Given::Shape));
        let (inputs, encoder) = (inputs.collect::<Result<Vec<_>, _>>()?, self.session.decoder());
        let graph = encoder.model().import(&inputs)?.graph;
        let states = graph.outputs().first().map(|it| graph.info(it.value).clone());
        let states = Tensor::zeros(states.ok_or_else(gives_nothing)?)?;
        let first = first_inputs(self.first_step.decoder().model(), &states)?;
        let first =
            Inputs { values: first.into_iter().map(|it| it.1).collect(), ..Inputs::default() };
        Ok(encoder
            .least_for_run(&inputs)?
            .and(self.first_step.decoder().least_for_run(&first.given())?))
    }

    /// Its states, and their keys and values.
    pub(crate) fn run(
        &self,
        source: Source<'_>,
        cancel: &Cancel,
    ) -> Result<(Tensor, Outputs), Error> {
        let value = |spec: &TensorSpec| {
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
        let (_, states) = states.ok_or_else(gives_nothing)?;
        let inputs = first_inputs(self.first_step.decoder().model(), &states)?;
        let outputs = self.first_step.request(inputs).cancel_on(flag).run()?;
        Ok((states, outputs))
    }
}
