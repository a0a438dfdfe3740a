//! Takes the command line to a model, its data and a trainer.

use std::path::{Path, PathBuf};

use serigraph::{
    Cluster, CompileError, DeviceType, Dim, Error, Executable, Loss, Model, SessionOptions, Trainer,
};
use serigraph_tasks::Outline;
use serigraph_tasks::internal::{Adapted, Schedule};

use super::data::{Data, Subset};
use super::report::BYTES_PER_STEP;
use super::target::{Scored, class_only_held_out};
use crate::args::{LossName, ModelArgs, Training};
use crate::error::{CliError, TrainingError};
use crate::{hub, inputs, process};

const DEFAULT_BATCH: usize = 32;

fn loss(name: LossName) -> Loss {
    match name {
        LossName::CrossEntropy => Loss::CrossEntropy,
        LossName::BinaryCrossEntropy => Loss::BinaryCrossEntropy,
        LossName::Mse => Loss::MeanSquaredError,
        LossName::L1 => Loss::L1,
        LossName::Model => Loss::Model,
        LossName::NextToken => Loss::NextToken,
    }
}

/// A model to be trained, with the edits that the flags ask for.
pub(super) struct Opened<'a> {
    args: &'a ModelArgs,
    flags: &'a Training,
    pub(super) model: Model,
    options: SessionOptions,
    /// The position of the output that the loss is on.
    output: usize,
    seed: u64,
    /// The model's files, and that of the options.
    files: Vec<PathBuf>,
    baseline: u64,
}

impl<'a> Opened<'a> {
    pub(super) fn new(args: &'a ModelArgs, flags: &'a Training) -> Result<Self, CliError> {
        if args.model.is_dir() {
            return Err(TrainingError::Folder(args.model.clone()).into());
        }
        let (baseline, path) = (process::baseline_bytes(), hub::resolve(&args.model)?);
        Self::at(args, flags, path, baseline).map_err(Into::into)
    }

    fn at(
        args: &'a ModelArgs,
        flags: &'a Training,
        path: PathBuf,
        baseline: u64,
    ) -> Result<Self, Error> {
        let _ = flags.tuning().whole_optimizer()?;
        let (mut model, mut options) = match Executable::is_at(&path) {
            true => Executable::open(&path)
                .and_then(|file| Ok((file.model()?, file.options().clone())))?,
            false => (Model::open(&path)?, SessionOptions::default()),
        };
        args.settings.apply(&mut options)?;
        let data = model.source().data.keys().map(|file| path.with_file_name(file));
        let files = data.chain([path.clone()]).chain(args.settings.options.clone()).collect();
        let seed = flags.tuning().seed_in(&options);
        let mut output = flags.output_name.as_deref();
        if let Some(classes) = flags.new_head {
            model = model.with_new_head(output.take(), classes.get(), seed)?;
        }
        if flags.untie {
            model = model.untied()?;
        }
        let given = model.outputs();
        let position =
            given.iter().position(|name| output.is_none_or(|output| name.as_str() == output));
        let unknown = || Error::UnknownOutput {
            name: output.unwrap_or_default().into(),
            given: given.into(),
        };
        let output = position.ok_or_else(unknown)?;
        Ok(Self { args, flags, model, options, output, seed, files, baseline })
    }

    pub(super) fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Whether a budget is for the whole process.
    pub(super) fn is_budgeted(&self) -> bool {
        self.options.memory().is_some()
            && self.options.device_type().is_none_or(|own| own == DeviceType::Cpu)
    }

    /// A trainer for any `course`, whose process also holds that and, if `json`, its report.
    pub(super) fn into_trainer(
        self,
        course: Option<&Course>,
        json: bool,
        cluster: &Cluster,
    ) -> Result<(Trainer, Option<Adapted>), CliError> {
        let held = course.map_or(Ok(0), |course| course.held_bytes(json))?;
        let exclusive = course.is_some_and(|own| own.parts().all(|part| part.data.exclusive));
        let Self { flags, model, options, output, seed, baseline, .. } = self;
        let (tuning, output) = (flags.tuning(), model.outputs()[output].clone());
        let (adapted, model) = match flags.lora {
            Some(_) => Adapted::new(model, &tuning, seed).map(|(own, model)| (Some(own), model))?,
            None => (None, model),
        };
        let builder =
            tuning.builder(loss(flags.loss), options, flags.new_head.is_some())?.output(output);
        let builder = builder.cluster(cluster).beside(
            baseline
                .saturating_add(held)
                .saturating_add(adapted.as_ref().map_or(0, Adapted::held_bytes)),
        );
        Ok((builder.exclusive_classes(exclusive).build(model)?, adapted))
    }

    fn data(
        &self,
        arguments: &[String],
        target: Option<&Path>,
        batch: usize,
    ) -> Result<Data, CliError> {
        let specs = self.model.inputs();
        let given = match arguments {
            [] => inputs::synthetic(specs, &self.dims(batch), 1)?,
            _ => inputs::from_files(arguments, specs, &[])?,
        };
        let mut data = Data::new(given, specs, &self.options)?;
        let (loss, batch) =
            (self.flags.loss, if arguments.is_empty() { data.rows } else { batch.min(data.rows) });
        if loss != LossName::Model && (loss != LossName::NextToken || target.is_some()) {
            let scored = Scored::new(&self.model, self.output, &data, batch)?;
            let target = match target {
                Some(path) if loss == LossName::NextToken => {
                    scored.read(path, LossName::CrossEntropy, data.rows)?
                }
                Some(path) => scored.read(path, loss, data.rows)?,
                None => scored.synthetic(loss, batch)?,
            };
            data.exclusive = loss == LossName::CrossEntropy
                && self.model.has_new_sigmoid()
                && scored.is_exclusive(&target)?;
            data.target = Some(target);
        }
        data.columns().try_for_each(|column| column.data.check_conversion())?;
        Ok(data)
    }

    /// The sizes of the synthetic data's named axes. `--batch` wins over `--dim`.
    fn dims(&self, batch: usize) -> Vec<(String, usize)> {
        let rows = self.model.inputs().iter().filter_map(|spec| {
            match spec.dims()?.get(self.options.row_axis(spec.name().as_str())?)? {
                Dim::Named(name) => Some((name.clone(), batch)),
                _ => None,
            }
        });
        let given = self.args.dims.iter().cloned();
        if self.flags.batch.is_some() {
            given.chain(rows).collect()
        } else {
            rows.chain(given).collect()
        }
    }

    /// Refuses a batch that the model's inputs cannot take.
    fn check_batches(&self, part: &Subset<'_>, batch: usize) -> Result<(), CliError> {
        for rows in part.batch_sizes(batch) {
            for (spec, input) in self.model.inputs().iter().zip(&part.data.inputs) {
                let declared = spec.dims().zip(input.axis).and_then(|(dims, axis)| dims.get(axis));
                let taken = if let Some(Dim::Fixed(fixed)) = declared { *fixed } else { rows };
                if !spec.accepts(&input.info(taken)?) {
                    let given = input.data.info().clone();
                    let refusal =
                        serigraph::onnx::OnnxError::Input { expected: spec.clone(), given };
                    return Err(Error::from(refusal).into());
                }
                if !rows.is_multiple_of(taken) {
                    return Err(TrainingError::FixedRows { spec: spec.clone(), rows }.into());
                }
            }
        }
        Ok(())
    }

    /// Opens and checks the data. What the flags leave out is made up, if it is only `for_plan`.
    pub(super) fn course(&self, for_plan: bool) -> Result<Course, CliError> {
        let (flags, arguments) = (self.flags, &self.args.inputs);
        let fraction = super::fraction(flags);
        let has_files = !flags.validate.is_empty() && fraction.is_none();
        let targets = [
            ("--target", &flags.target, true),
            ("--validate-target", &flags.validate_target, has_files),
        ];
        if arguments.is_empty() && (!for_plan || flags.target.is_some()) {
            return Err(TrainingError::NoData.into());
        }
        for (flag, path, has_inputs) in targets {
            let needless = |when| Err(TrainingError::Needless { flag, when }.into());
            match (path, flags.loss) {
                (Some(_), LossName::Model) => {
                    return needless("with a loss that the model computes");
                }
                (Some(_), _) if !has_inputs => {
                    return needless("where a fraction of the rows is held out");
                }
                (None, LossName::Model | LossName::NextToken) => {}
                (None, _) if has_inputs && !for_plan => {
                    return Err(TrainingError::NoTarget(flag).into());
                }
                _ => {}
            }
        }

        let mut batch = flags.batch.map_or(DEFAULT_BATCH, |batch| batch.get());
        let data = self.data(arguments, flags.target.as_deref(), batch)?;
        let mut rows = data.rows;
        if arguments.is_empty() {
            // `--dim` or the model itself may have chosen the rows.
            if flags.batch.is_none() && (rows > 1 || !self.dims(0).is_empty()) {
                batch = rows;
            }
            rows = batch;
        } else if let Some(fraction) = fraction {
            let held = (fraction * rows as f64).round() as usize;
            if !(1..rows).contains(&held) {
                return Err(TrainingError::Fraction { fraction, rows }.into());
            }
            rows -= held;
            if let Some(target) = &data.target
                && let Some(class) = class_only_held_out(target, rows)?
            {
                return Err(TrainingError::SortedClasses { fraction, class }.into());
            }
        }
        let other =
            has_files.then(|| self.data(&flags.validate, flags.validate_target.as_deref(), batch));
        let course = Course {
            schedule: Schedule::new(
                [rows, batch],
                flags.epochs.unwrap_or(1),
                self.seed,
                flags.shuffle,
            ),
            data,
            other: other.transpose()?,
            output: self.model.outputs()[self.output].to_string(),
        };
        course.parts().try_for_each(|part| self.check_batches(&part, batch))?;
        Ok(course)
    }
}

/// The data of a run, and the way through it.
pub(super) struct Course {
    pub(super) schedule: Schedule,
    pub(super) data: Data,
    /// Held-out data from files of its own.
    pub(super) other: Option<Data>,
    /// The output that the loss is on.
    pub(super) output: String,
}

impl Course {
    pub(super) fn held_out(&self) -> Option<Subset<'_>> {
        let part = match &self.other {
            Some(data) => Subset { data, rows: 0..data.rows },
            None => Subset { data: &self.data, rows: self.schedule.rows..self.data.rows },
        };
        Some(part).filter(|part| !part.rows.is_empty())
    }

    fn parts(&self) -> impl Iterator<Item = Subset<'_>> {
        std::iter::once(Subset { data: &self.data, rows: 0..self.schedule.rows })
            .chain(self.held_out())
    }

    fn columns(&self) -> impl Iterator<Item = &super::data::Column> {
        self.data.columns().chain(self.other.iter().flat_map(Data::columns))
    }

    pub(super) fn files(&self) -> impl Iterator<Item = PathBuf> {
        self.columns().filter_map(|column| column.data.path()).map(PathBuf::from)
    }

    /// What must be the same on every rank.
    pub(super) fn facts(&self) -> impl Iterator<Item = (String, String)> {
        let sets =
            [("", &self.data)].into_iter().chain(self.other.iter().map(|data| ("held-out ", data)));
        let shapes = sets.flat_map(|(kind, data)| {
            data.columns().map(move |own| {
                (format!("the {kind}data's `{}`", own.data.name), own.data.info().to_string())
            })
        });
        shapes.chain([("the number of rows to train on".into(), self.schedule.rows.to_string())])
    }

    /// The memory that the data takes, with its largest batch, and with `--json`'s lists if it has them.
    fn held_bytes(&self, json: bool) -> Result<u64, CliError> {
        let mut largest = 0;
        for part in self.parts() {
            largest = part.data.batch_bytes(part.batch_sizes(self.schedule.batch)[0])?.max(largest);
        }
        let lists = if json { self.schedule.steps().saturating_mul(BYTES_PER_STEP) } else { 0 };
        let held = self.columns().map(|column| column.data.held_bytes());
        Ok(held.chain([largest, lists]).fold(0, u64::saturating_add))
    }

    /// The plan for a full batch. If any batch of the run would not fit the memory, the refusal is
    /// for the one that needs the most.
    pub(super) fn outline(&self, trainer: &mut Trainer) -> Result<Outline, CliError> {
        let target = |data: &Data, rows| data.target.as_ref().map(|own| own.info(rows)).transpose();
        let full = self.schedule.batch.min(self.schedule.rows);
        let mut plan = trainer.plan(self.data.to_plan(full)?, target(&self.data, full)?.as_ref());
        // The last batch is both trained on and evaluated.
        let last = (self.schedule.rows - 1) % self.schedule.batch + 1;
        let mut others = vec![(&self.data, last, false)];
        others.extend((last < full).then_some((&self.data, last, true)));
        if let Some(part) = self.held_out() {
            let mut sizes = part.batch_sizes(self.schedule.batch).to_vec();
            sizes.dedup();
            others.extend(sizes.into_iter().map(|rows| (part.data, rows, false)));
        }
        let need = |error: &Error| match error {
            Error::Compile(CompileError::DeviceMemory(short)) => short.needed,
            _ => u64::MAX,
        };
        for (data, rows, learns) in others {
            let (inputs, target) = (data.to_plan(rows)?, target(data, rows)?);
            if let Err(error) = trainer.check_fit(inputs, target.as_ref(), learns)
                && !plan.as_ref().is_err_and(|known| need(known) >= need(&error))
            {
                plan = Err(error);
            }
        }
        let held_out = self.held_out().map_or(0, |it| it.rows.len());
        Ok(Outline::new(plan?, self.schedule, held_out, trainer.steps()))
    }
}
