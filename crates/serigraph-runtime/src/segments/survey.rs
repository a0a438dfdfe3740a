//! Follows a model through its segments without running any.

use std::sync::Arc;

use serigraph_core::TensorInfo;
use serigraph_onnx::internal::{Pending, Rest, Segment};

use super::memory::RunMemory;
use super::{Datum, Engine, Interpreter, SegmentResults, Surveyed, or_unrolled};
use crate::cancel::Cancel;
use crate::input::Inputs;
use crate::plans::{Binding, Compiled, SegmentQuery, makers, output_infos};
use crate::{Error, Segments, UnknownSize};

/// Loops within loops could make it follow segments without end.
const MOST_SEGMENTS: usize = 1 << 12;

/// What a survey needs to know of a segment.
pub struct Outline {
    infos: Vec<TensorInfo>,
    makers: Vec<Arc<str>>,
    rest: Option<Arc<Rest>>,
    reads_values: bool,
}

impl From<Segment> for Outline {
    fn from(Segment { imported, rest, .. }: Segment) -> Self {
        let (graph, reads_values) = (&imported.graph, !imported.shape_inputs.is_empty());
        Self {
            infos: output_infos(graph),
            makers: makers(graph),
            rest: rest.map(Arc::new),
            reads_values,
        }
    }
}

impl From<&Compiled> for Outline {
    fn from(plan: &Compiled) -> Self {
        let (infos, reads_values) = (plan.output_infos.clone(), !plan.shape_inputs.is_empty());
        Self { infos, makers: plan.makers.clone(), rest: plan.rest.clone(), reads_values }
    }
}

/// What becomes of a size that only a run can tell.
#[derive(Clone, Copy)]
pub enum Assuming<'a> {
    /// The survey ends there.
    Nothing,
    Zero,
    /// It is the last of these bounds that names its node or its operator, or else a usual size.
    Bounds(&'a [(String, usize)]),
}

/// What a survey found.
pub struct Survey {
    /// Those of one batch, if it got that far.
    pub output_infos: Option<Vec<TensorInfo>>,
    /// Unless the model is all one.
    pub segments: Option<Segments>,
}

type Visit<'v> = &'v mut dyn FnMut(&SegmentQuery<'_>) -> Result<Outline, Error>;

struct Surveyor<'s> {
    visit: Visit<'s>,
    binding: Binding<'s>,
    assuming: Assuming<'s>,
    found: Segments,
    is_cut: bool,
    visits: usize,
    values_read: usize,
    output_infos: Option<Vec<TensorInfo>>,
}

impl<'s> Surveyor<'s> {
    fn new(visit: Visit<'s>, binding: Binding<'s>, assuming: Assuming<'s>) -> Self {
        let (found, is_cut, visits, values_read, output_infos) = Default::default();
        Self { visit, binding, assuming, found, is_cut, visits, values_read, output_infos }
    }
}

impl<'a> Engine<'a> for Surveyor<'_> {
    fn segment(
        &mut self,
        wanted: &SegmentQuery<'_>,
        _: &[Datum<'a>],
        memory: &mut RunMemory<'_>,
    ) -> Result<SegmentResults<'a>, Error> {
        self.visits += 1;
        if self.visits > MOST_SEGMENTS {
            self.found.unplanned =
                Some(format!("they are still changing after {MOST_SEGMENTS} segments"));
            return Err(Error::Cancelled);
        }
        let Outline { infos, makers, rest, reads_values } = (self.visit)(wanted)?;
        self.found.count += usize::from(!infos.is_empty());
        self.values_read += usize::from(reads_values);
        if rest.is_none() {
            self.output_infos = Some(infos);
            return Ok(SegmentResults { outputs: Vec::new(), rest });
        }
        self.is_cut = true;
        let outputs = makers
            .iter()
            .zip(infos)
            .map(|(node, info)| memory.blank(node, info).map(Datum::Tensor));
        Ok(SegmentResults { outputs: outputs.collect::<Result<_, _>>()?, rest })
    }

    fn assume(&mut self, node: &str, usual: usize) -> Result<usize, Error> {
        let (assumed, is_declared) = match self.assuming {
            Assuming::Nothing => (None, false),
            Assuming::Zero => (Some(0), false),
            Assuming::Bounds(bounds) => {
                let named =
                    |name: Option<&str>| bounds.iter().rfind(|bound| Some(&*bound.0) == name);
                let operator = || bounds.first().and_then(|_| self.binding.model.operator_of(node));
                let declared = named(Some(node)).or_else(|| named(operator())).map(|bound| bound.1);
                (Some(declared.unwrap_or(usual)), declared.is_some())
            }
        };
        if self.found.unknown_sizes.iter().all(|known| known.node != node) {
            self.found.unknown_sizes.push(UnknownSize { node: node.into(), assumed, is_declared });
        }
        assumed.ok_or(Error::Cancelled)
    }

    fn surveyed(&self) -> Option<Surveyed> {
        let is_thorough = matches!(self.assuming, Assuming::Bounds(_));
        Some(Surveyed { values_read: self.values_read, is_thorough })
    }
}

/// Gives `visit` each segment that a run of `inputs` would meet.
///
/// A failure is an error unless a size was assumed that nobody declared, since that may be its cause.
pub fn survey(
    binding: Binding<'_>,
    inputs: &Inputs<'_>,
    assuming: Assuming<'_>,
    visit: Visit<'_>,
) -> Result<Survey, Error> {
    let mut attempt = |is_unrolled| {
        let mut surveyor = Surveyor::new(visit, binding, assuming);
        let (memory, cancel) = (RunMemory::new(binding, None), &Cancel::default());
        let outcome =
            Interpreter::follow(&mut surveyor, inputs, is_unrolled, memory, cancel).map(drop);
        let Surveyor { mut found, is_cut, output_infos, .. } = surveyor;
        match outcome {
            // The surveyor ended it.
            Ok(()) | Err(Error::Cancelled) => {}
            Err(error) if found.unknown_sizes.iter().all(|size| size.is_declared) => {
                return Err(error);
            }
            Err(error) => found.unplanned = Some(error.to_string()),
        }
        found.count = found.count.max(1);
        Ok(Survey { output_infos, segments: is_cut.then_some(found) })
    };
    let survey = or_unrolled(attempt(false), binding, || attempt(true))?;
    if let (Assuming::Bounds(bounds), Some(_)) = (assuming, &survey.output_infos) {
        let nodes = || survey.segments.iter().flat_map(|it| &it.unknown_sizes).map(|it| &*it.node);
        for (name, _) in bounds {
            if !nodes().any(|node| node == name || binding.model.operator_of(node) == Some(name)) {
                tracing::warn!(
                    "the bound on {name:?} has no effect, since no size of it comes from data"
                );
            }
        }
    }
    Ok(survey)
}

/// The types of what a body would give, for a loop that has no trips. A body that is never run may
/// not suit its inputs, and then only its declarations tell.
pub(super) fn rehearse<'a>(
    outer: &Interpreter<'_, 'a, '_>,
    call: &Pending,
    slots: &[Datum<'a>],
) -> Result<Vec<Datum<'a>>, Error> {
    let binding = outer.memory.binding;
    let import =
        &mut |wanted: &SegmentQuery<'_>| Ok(wanted.import(binding.model, binding.config)?.into());
    let mut follow = |assuming| {
        let (engine, memory) =
            (&mut Surveyor::new(import, binding, assuming), RunMemory::new(binding, None));
        Interpreter { engine, memory, cancel: outer.cancel, bodies: 0, decider: None }
            .body(call, slots.to_vec())
    };
    follow(Assuming::Zero).or_else(|_| follow(Assuming::Bounds(&[]))).or_else(|error| {
        outer.cancel.check()?;
        let declared =
            call.declared.iter().map(|info| info.clone().map_or(Datum::Absent, Datum::free));
        if call.declared.last().is_some_and(Option::is_some) {
            Ok(declared.collect())
        } else {
            Err(error)
        }
    })
}
