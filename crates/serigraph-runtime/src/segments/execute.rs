//! Runs each segment as a model of its own, within the run's part of the budget.

use serigraph_graph::overhead::FREED;

use super::memory::{Lease, RunMemory};
use super::{Datum, Engine, Interpreter, SegmentResults, Surveyed, or_unrolled};
use crate::input::{Inputs, ReadInput};
use crate::outputs::Spares;
use crate::plans::{
    Admitted, Binding, Compilations, Compiled, Remembered, SegmentQuery, tensor_bytes,
};
use crate::run::{Run, RunInputs, RunOptions};
use crate::{Error, Outputs};

struct Runs<'r, 'o> {
    compilations: &'r Compilations,
    spares: &'r Spares,
    /// The last segment takes them.
    options: &'r mut RunOptions<'o>,
    outputs: Option<Outputs>,
}

impl Runs<'_, '_> {
    /// The bytes that each result of `plan` counts as. An output that has a destination is the caller's.
    fn result_bytes(&self, plan: &Compiled) -> Vec<u64> {
        let is_ours = |at: usize| {
            plan.rest.is_some() || self.options.destinations.get(at).is_none_or(Option::is_none)
        };
        (0..)
            .zip(&plan.output_infos)
            .map(|(at, info)| if is_ours(at) { tensor_bytes(info) } else { 0 })
            .collect()
    }
}

impl<'a> Engine<'a> for Runs<'_, '_> {
    fn segment(
        &mut self,
        wanted: &SegmentQuery<'_>,
        slots: &[Datum<'a>],
        memory: &mut RunMemory<'_>,
    ) -> Result<SegmentResults<'a>, Error> {
        let (binding, cancel, live) = (memory.binding, self.options.cancel.clone(), wanted.live);
        let mut plan = self.compilations.get(
            wanted,
            binding,
            Some((memory.permit()?, live + FREED)),
            &cancel,
        )?;
        let sizes = self.result_bytes(&plan);
        let all = sizes.iter().fold(live, |sum, &bytes| sum.saturating_add(bytes));
        if binding
            .executor
            .slack(plan.own_claim())
            .is_none_or(|slack| slack < all.saturating_add(FREED))
        {
            let wanted =
                &SegmentQuery { live: if plan.rest.is_some() { live } else { all }, ..*wanted };
            drop(plan);
            plan = self.compilations.get(
                wanted,
                binding,
                Some((memory.permit()?, all.saturating_add(FREED))),
                &cancel,
            )?;
        }
        let rest = plan.rest.clone();
        if rest.is_some() && sizes.is_empty() {
            return Ok(SegmentResults { outputs: Vec::new(), rest });
        }
        let charges = plan.makers.iter().zip(sizes).map(|(node, bytes)| memory.take(node, bytes));
        let charges = charges.collect::<Result<Vec<_>, _>>()?;
        let input = |&slot: &usize| match &slots[slot] {
            Datum::Tensor(held) => held.input.borrowed(),
            _ => unreachable!("a graph reads only tensors"),
        };
        let (whole, none) = (&Vec::from_iter(plan.reads.iter().map(input)), Spares::default());
        let admitted = Admitted { running: memory.permit()?.start(plan.claim())?, plan };
        let run = Run::new(
            admitted,
            binding.config,
            binding.executor,
            if rest.is_some() { &none } else { self.spares },
        );
        let inputs = RunInputs { whole, of_batch: whole };
        if rest.is_none() {
            run.announce(self.options)?;
            self.outputs = Some(run.outputs(run.execute(inputs, std::mem::take(self.options))?));
            return Ok(SegmentResults { outputs: Vec::new(), rest });
        }
        let options = RunOptions {
            cancel,
            profile: self.options.profile.as_deref_mut(),
            ..RunOptions::default()
        };
        let tensors = run.execute(inputs, options)?.into_iter().flatten();
        Ok(SegmentResults {
            outputs: charges
                .into_iter()
                .zip(tensors)
                .map(|(charge, it)| Datum::Tensor(charge.of(it)))
                .collect(),
            rest,
        })
    }

    fn assume(&mut self, node: &str, _: usize) -> Result<usize, Error> {
        Err(Error::NoValues { name: node.into() })
    }

    fn surveyed(&self) -> Option<Surveyed> {
        None
    }
}

/// How far [`start`] has taken a run.
pub enum Started<'e> {
    /// The model is one graph, which the budget has room for.
    Admitted(Admitted<'e, Compiled>),
    /// It has run in segments, and taken the options.
    Ended(Outputs),
}

/// Finds or makes the plan for `inputs`, and runs them if they need several segments.
pub fn start<'e>(
    compilations: &Compilations,
    binding: Binding<'e>,
    spares: &Spares,
    inputs: &Inputs<'_>,
    options: &mut RunOptions<'_>,
) -> Result<Started<'e>, Error> {
    let (cancel, is_unrolled) =
        (options.cancel.clone(), compilations.has_unrolled(inputs, binding));
    let first = |is_unrolled| compilations.start(inputs, is_unrolled, binding, &cancel);
    let started = first(is_unrolled).and_then(|admitted| {
        if admitted.plan.rest.is_none() {
            return Ok(Started::Admitted(admitted));
        }
        drop(admitted);
        execute(compilations, binding, spares, inputs, options).map(Started::Ended)
    });
    or_unrolled(started, binding, || first(true).map(Started::Admitted))
}

fn execute(
    compilations: &Compilations,
    binding: Binding<'_>,
    spares: &Spares,
    inputs: &Inputs<'_>,
    options: &mut RunOptions<'_>,
) -> Result<Outputs, Error> {
    inputs.iter(binding.model).try_for_each(|(spec, input)| input.values(spec.name()).map(drop))?;
    let (cancel, _weights, mut is_whole) =
        (options.cancel.clone(), compilations.hold_weights(), false);
    loop {
        let permit = binding.executor.compile(if is_whole { u64::MAX } else { FREED }, &cancel)?;
        let memory =
            RunMemory::new(binding, Some(Lease { permit: permit.clone(), is_whole, compilations }));
        let mut runs = Runs { compilations, spares, options, outputs: None };
        match Interpreter::follow(&mut runs, inputs, false, memory, &cancel).map(drop) {
            // Two runs that each need what the other holds cannot both wait. Nothing is written yet.
            Err(_) if permit.wanted().is_some() => is_whole = cancel.check().map(|()| true)?,
            outcome => return outcome.map(|()| runs.outputs.expect("the last segment gave them")),
        }
    }
}
