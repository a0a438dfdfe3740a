//! What a session can tell or write without running.

use std::io::Write;
use std::path::Path;

use serigraph_core::TensorInfo;
use serigraph_graph::Graph;
use serigraph_graph::passes::same_results;
use serigraph_onnx::Given;
use serigraph_report::Report;
use serigraph_runtime::cancel::Cancel;
use serigraph_runtime::flow::Flow;
use serigraph_runtime::input::Inputs;
use serigraph_runtime::packing::Padded;
use serigraph_runtime::plans::{Planned, Reserved, SegmentQuery};
use serigraph_runtime::run::RunOptions;
use serigraph_runtime::segments::{Assuming, Outline, Started, Survey, start, survey};
use serigraph_runtime::store::executable::Export;
use serigraph_runtime::{Error, Input, Plan};
use serigraph_sharding::BatchSplit;

use super::{Session, largest};

impl Session {
    /// Declares `bounds` for sizes that come from data, each by its node's or its operator's name.
    #[doc(hidden)]
    pub fn declare_bounds(&mut self, bounds: Vec<(String, usize)>) -> Result<(), Error> {
        bounds.iter().try_for_each(|(name, _)| largest::check_node(&self.model, name))?;
        self.bounds = bounds;
        Ok(())
    }

    /// Plans for the `largest` sizes that were declared, and loads nothing.
    pub(super) fn check_fit(&mut self, largest: Vec<(String, usize)>) -> Result<(), Error> {
        let values =
            largest::shapes(self.inputs(), &largest)?.into_iter().map(Input::from).collect();
        let axes = largest::named_axes(self.inputs());
        self.declare_bounds(
            largest.into_iter().filter(|(name, _)| !axes.contains(name)).collect(),
        )?;
        let inputs = self.with_random(Inputs { values, ..Inputs::default() })?;
        self.plan_each(&inputs, |graph, beside, _| {
            Planned::new(graph, self.model.weights(), &self.config, beside, &()).map(drop)
        })
        .map(drop)
    }

    fn padded<'a>(&'a self, inputs: &'a Inputs<'a>) -> Result<Option<Padded<'a>>, Error> {
        Padded::new(self.options().padding_mask(), inputs, self.binding())
    }

    /// As the runtime's [`survey`], but of the first window's bins where padding is skipped.
    fn survey(
        &self,
        inputs: &Inputs<'_>,
        assuming: Assuming<'_>,
        visit: &mut dyn FnMut(&SegmentQuery<'_>) -> Result<Outline, Error>,
    ) -> Result<Survey, Error> {
        let Some(padded) = self.padded(inputs)? else {
            return survey(self.binding(), inputs, assuming, visit);
        };
        let found = survey(self.binding(), &padded.outline()?, assuming, visit)?;
        let output_infos = found.output_infos.map(|it| padded.output_infos(&it)).transpose()?;
        Ok(Survey { output_infos, ..found })
    }

    /// Imports each segment, with the sizes that are declared or assumed, and hands it to `plan`, with
    /// whether it starts the model. A survey may start again.
    fn plan_each(
        &self,
        inputs: &Inputs<'_>,
        mut plan: impl FnMut(&Graph, Reserved, bool) -> Result<(), Error>,
    ) -> Result<Survey, Error> {
        self.survey(inputs, Assuming::Bounds(&self.bounds), &mut |wanted| {
            let segment = wanted.import(&self.model, &self.config)?;
            let (graph, beside) =
                (&segment.imported.graph, Reserved::new(self.executor.others(), wanted, &segment));
            self.model
                .reading(|| plan(graph, beside, wanted.is_first()))
                .map_err(|error| wanted.explain(error, &self.model, &segment.imported))?;
            Ok(segment.into())
        })
    }

    /// Compiles each segment that it can reach, and gives the plan that takes the most memory.
    fn compile_each(
        &self,
        inputs: &Inputs<'_>,
        assuming: Assuming<'_>,
    ) -> Result<(Plan, Option<Vec<TensorInfo>>), Error> {
        let mut largest: Option<Plan> = None;
        let Survey { output_infos, segments } =
            self.survey(inputs, assuming, &mut |wanted: &SegmentQuery<'_>| {
                let compiled =
                    self.compilations.get(wanted, self.binding(), None, &Cancel::default())?;
                let is_smaller = |plan: &Plan| plan.peak_bytes < compiled.plan.peak_bytes;
                if wanted.is_first() || largest.as_ref().is_none_or(is_smaller) {
                    largest = Some(compiled.plan.clone());
                }
                Ok(Outline::from(&*compiled))
            })?;
        let mut plan = largest.expect("a survey that succeeds has visited the first segment");
        plan.segments = segments;
        Ok((plan, output_infos))
    }

    /// Compiles for `inputs` without running, and tells how they would run. A [`TensorInfo`] will
    /// do for an input, unless its values decide a shape. It stops at a size that comes from data.
    pub fn prepare<'a, Name: AsRef<str>, Data: Into<Input<'a>>>(
        &self,
        inputs: impl IntoIterator<Item = (Name, Data)>,
    ) -> Result<Plan, Error> {
        Ok(self.compile_each(&self.to_compile(inputs)?, Assuming::Nothing)?.0)
    }

    /// Compiles as [`prepare`](Self::prepare) does, and gives the type and shape of each of the
    /// [`outputs`](Self::outputs). Where only a run can tell those, it needs the inputs' values, and
    /// runs them; [`Request::on_output_infos`](crate::Request::on_output_infos) spares that.
    pub fn output_infos<'a, Name: AsRef<str>, Data: Into<Input<'a>>>(
        &self,
        inputs: impl IntoIterator<Item = (Name, Data)>,
    ) -> Result<Vec<TensorInfo>, Error> {
        let inputs = self.to_compile(inputs)?;
        if let Some(infos) = self.compile_each(&inputs, Assuming::Nothing)?.1 {
            return Flow(self.options()).output_infos(self.outputs(), &infos);
        }
        // Unrolling shows that a condition from data decides no shape.
        if let Ok(whole) = self.model.import_further(&inputs.given(), &inputs.further) {
            return Ok(whole
                .graph
                .outputs()
                .iter()
                .map(|output| whole.graph.info(output.value).clone())
                .collect());
        }
        let options = &mut RunOptions::default();
        Ok(match start(&self.compilations, self.binding(), &self.spares, &inputs, options)? {
            Started::Admitted(admitted) => admitted.plan.output_infos.clone(),
            Started::Ended(outputs) => outputs.iter().map(|(_, it)| it.info().clone()).collect(),
        })
    }

    /// Whether a run of the inputs `joined` gives each part of its rows what a run of that `part` would.
    #[doc(hidden)]
    pub fn can_join(&self, part: &[TensorInfo], joined: &[TensorInfo]) -> bool {
        let graph = |infos: &[TensorInfo]| {
            let given = Vec::from_iter(infos.iter().cloned().map(Given::Shape));
            let graph = self.model.import(&given).ok()?.graph.simplified().ok()?;
            Some((graph, *infos.first()?.shape().first()?))
        };
        let is_same = || {
            let ((small, rows), (large, all)) = (graph(part)?, graph(joined)?);
            let proof = BatchSplit::prove(&large, all, |_| Some(0)).ok()?;
            let shard = proof.shard_graph(rows).ok()?.simplified().ok()?;
            let has_rows = |graph: &Graph, rows: usize| {
                graph.outputs().iter().all(|it| graph.shape(it.value).first() == Some(&rows))
            };
            Some(has_rows(&large, all) && has_rows(&small, rows) && same_results(&shard, &small))
        };
        let options = self.options();
        options.row_axes().is_empty()
            && options.batches_per_step() == 1
            && self.model.random_inputs().is_empty()
            && is_same() == Some(true)
    }

    /// Tells in detail how `inputs` would run, and why. It packs no weight and loads no program. A
    /// size that comes from data is taken to be what was [declared](crate::SessionBuilder::largest),
    /// or else assumed.
    pub fn explain<'a, Name: AsRef<str>, Data: Into<Input<'a>>>(
        &self,
        inputs: impl IntoIterator<Item = (Name, Data)>,
    ) -> Result<Report, Error> {
        let mut largest: Option<Report> = None;
        let Survey { segments, .. } =
            self.plan_each(&self.to_compile(inputs)?, |graph, beside, is_first| {
                let report =
                    serigraph_report::explain(graph, self.model.weights(), &self.config, beside)?;
                largest = largest
                    .take()
                    .filter(|it| !is_first && it.plan().peak_bytes >= report.plan().peak_bytes)
                    .or(Some(report));
                Ok(())
            })?;
        Ok(serigraph_report::among(
            largest.expect("a survey that succeeds has visited the first segment"),
            segments,
        ))
    }

    /// Compiles for `inputs`, and writes an [`Executable`](crate::Executable) with their programs and
    /// those of any other shapes that the session remembers.
    pub fn export<'a, Name: AsRef<str>, Data: Into<Input<'a>>>(
        &self,
        inputs: impl IntoIterator<Item = (Name, Data)>,
        writer: impl Write,
    ) -> Result<(), Error> {
        self.export_by(&self.to_compile(inputs)?, |export| {
            export.write(writer).map_err(|error| Error::Export { path: None, error })
        })
    }

    /// As [`export`](Self::export), to a file that appears whole or not at all. Missing folders are
    /// made.
    pub fn export_file<'a, Name: AsRef<str>, Data: Into<Input<'a>>>(
        &self,
        inputs: impl IntoIterator<Item = (Name, Data)>,
        path: impl AsRef<Path>,
    ) -> Result<(), Error> {
        let path = path.as_ref();
        self.export_by(&self.to_compile(inputs)?, |export| {
            export
                .write_file(path)
                .map_err(|error| Error::Export { path: Some(path.into()), error })
        })
    }

    fn export_by(
        &self,
        inputs: &Inputs<'_>,
        write: impl FnOnce(&Export<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let infos = match self.options().compile_engine() {
            true => self.compile_each(inputs, Assuming::Bounds(&self.bounds))?.1,
            false => self.plan_each(inputs, |_, _, _| Ok(()))?.output_infos,
        };
        self.compilations.export(inputs, &infos.unwrap_or_default(), self.binding(), write)
    }
}
