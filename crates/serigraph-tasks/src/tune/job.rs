//! From a model's folder and a table of text to a fine-tuned folder.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use serigraph::graph::Weights;
use serigraph::{Error, Loss, Model, Trainer};
use serigraph_cluster::Ranks;
use serigraph_io::texts::MOST_ROW_BYTES;

use super::conversations::Learner;
use super::examples::Stored;
use super::labels::{Head, Labels};
use super::saving::Output;
use super::table::{Reader, Rows};
use super::{
    Adapted, Checkpoints, Goal, HeldOut, Note, Notes, Outline, Progress, Run, Schedule, Tuned,
    Tuning, TuningError, mix,
};
use crate::encode::model::{FILES, stated_limit};
use crate::encode::padded::{self, MASK};
use crate::encode::pooling::Pooling;
use crate::folder::{Config, Folder};
use crate::survey::{Purpose, Survey};
use crate::text::{Template, Tokenizer};
use crate::{Loader, TaskError};

const EPOCHS: u32 = 3;

/// A row is cut at so many tokens, unless the model's limit is lower.
const USUAL_TOKENS: usize = 512;
const LANGUAGE_TOKENS: usize = 1024;

/// A table of at least so many rows holds out this part of them, up to a limit.
const FEWEST_ROWS: usize = 20;
const HELD_PART: usize = 10;
const MOST_HELD: usize = 2000;

/// What reading a row holds for each of its bytes.
const READING_BYTES: u64 = 4;

/// A model and a table that has been read for it.
pub(super) struct Job<'a> {
    loader: &'a Loader,
    tuning: &'a Tuning,
    folder: Folder,
    /// The model's file, and then the tables.
    sources: Vec<PathBuf>,
    adapted: Adapted,
    pub(super) data: Stored,
    context: usize,
}

/// What the outputs of a classifier with this `config` mean, and their names.
pub(super) fn own_labels(config: &Config, count: usize) -> Result<(Goal, Vec<String>), TaskError> {
    let goal = match config.get::<String>(&["/problem_type"])?.as_deref() {
        Some("regression") => Goal::Regress,
        Some("multi_label_classification") => Goal::MultiLabel,
        _ if count == 1 => Goal::MultiLabel,
        _ => Goal::Classify,
    };
    Ok((goal, crate::encode::labels(config, count)?))
}

/// The goal for a model of this `purpose`, unless the labels are to tell.
fn goal(
    asked: Option<Goal>,
    purpose: Purpose,
    rows: &Rows,
    folder: &Folder,
) -> Result<Option<Goal>, TaskError> {
    let unsuited = |cause: &str| Err(folder.unsuited("be tuned so", cause));
    let usual = match purpose {
        Purpose::Generate if !rows.has_labels() => Some(Goal::Generate),
        Purpose::Embed if !rows.has_labels() && rows.has_pairs() => Some(Goal::Embed),
        _ => None,
    };
    match (asked.or(usual), purpose) {
        (_, Purpose::Other | Purpose::Transcribe) => unsuited(
            "it is no encoder, classifier or language model of text with a `tokenizer.json`; export it for feature extraction, or for generating with its past",
        ),
        (Some(Goal::Generate), Purpose::Generate) => Ok(Some(Goal::Generate)),
        (Some(Goal::Generate), _) => unsuited("it is no language model; give one"),
        (_, Purpose::Generate) => unsuited(
            "it is a language model, and the table has labels or pairs; give an encoder, or learn the texts alone with --task generate",
        ),
        (Some(Goal::Embed), Purpose::Classify) => unsuited("it is a classifier; give an embedder"),
        (Some(Goal::Embed), _) if !rows.has_pairs() => {
            Err(rows.refusal("it has no column `text_pair`; name that of the second texts with --pair-column"))
        }
        (Some(Goal::Embed), _) => Ok(Some(Goal::Embed)),
        (goal, _) if rows.has_labels() => Ok(goal),
        _ => Err(rows.refusal(
            "it has no column `label`; name that of the labels with --label-column, or give an embedder pairs in `text` and `text_pair`",
        )),
    }
}

impl Loader {
    fn reader(
        &self,
        folder: &Folder,
        config: &Config,
        goal: Option<Goal>,
    ) -> Result<Reader, TaskError> {
        let mut tokenizer = Tokenizer::open(&folder.require("tokenizer.json")?)?;
        let needed = self.beside.unwrap_or(0)
            + tokenizer.bytes[1].max(tokenizer.bytes[0] + READING_BYTES * MOST_ROW_BYTES as u64);
        if let Some(limit) = self.limit().filter(|&limit| limit < needed) {
            return Err(TaskError::Budget { needed, limit });
        }
        let generates = goal == Some(Goal::Generate);
        let template = generates.then(|| Template::of(folder)).transpose()?.flatten();
        if !generates {
            tokenizer.spell_no_specials();
        }
        let most =
            stated_limit(config)?.or(config.get(&["/model/context_length"])?).unwrap_or(usize::MAX);
        let usual = config.get(&["/max_seq_length"])?.unwrap_or(if generates {
            LANGUAGE_TOKENS
        } else {
            USUAL_TOKENS
        });
        let context = self.context.unwrap_or(usual).min(most).min(1 << 20);
        if self.context > Some(context) {
            tracing::warn!(
                "rows are cut at the model's own limit of {context} tokens, whatever --context says"
            );
        }
        if context < 4 {
            return Err(TaskError::Setting {
                name: "context",
                value: context as f32,
                range: "4 or more",
            });
        }
        let end = config.tokens(&["/eos_token_id", "/model/eos_token_id"])?.first().copied();
        let prompt = config.get::<String>(&["/default_prompt_name"])?;
        let prompt = prompt.map(|name| config.get(&[&format!("/prompts/{name}")])).transpose()?;
        Ok(Reader {
            tokenizer,
            goal,
            learner: Learner { template, end, context },
            prompt: prompt.flatten().unwrap_or_default(),
            is_lowercase: folder.config(&FILES[..1])?.get(&["/do_lower_case"])?.unwrap_or(false),
            labels: Labels::default(),
        })
    }

    /// Fine-tunes the model of `folder` on the table `data`, and writes the folder `output`, which the other
    /// tasks open. `report` hears of its progress, and can break it off.
    ///
    /// ```no_run
    /// # use {serigraph_tasks::{Classifier, Loader, Tuning}, std::ops::ControlFlow};
    /// let (tuning, quiet) = (Tuning::default(), |_: serigraph_tasks::Progress| ControlFlow::Continue(()));
    /// let tuned = Loader::default().tune("all-MiniLM-L6-v2", "tickets.csv", "router", &tuning, quiet)?;
    /// println!("saved epoch {}: {:?}", tuned.saved_epoch, tuned.held_out);
    /// let classifier = Classifier::open("router")?;
    /// # Ok::<(), serigraph_tasks::TaskError>(())
    /// ```
    pub fn tune(
        &self,
        folder: impl AsRef<Path>,
        data: impl AsRef<Path>,
        output: impl AsRef<Path>,
        tuning: &Tuning,
        mut report: impl FnMut(Progress<'_>) -> ControlFlow<()>,
    ) -> Result<Tuned, TaskError> {
        let (folder, output, writes) = (folder.as_ref(), output.as_ref(), self.cluster.rank() == 0);
        let survey = self.survey(folder)?;
        let was_there = output.exists();
        if writes {
            Output::check(output, &survey.file)?;
        }
        let outcome = Job::new(self, folder, survey, data.as_ref(), tuning)
            .and_then(|(job, model)| job.run(model, output, &mut report));
        if outcome.is_err() && writes && !was_there {
            // This only takes away an empty one.
            let _ = std::fs::remove_dir(output);
        }
        outcome
    }

    /// Tells what [`tune`](Self::tune) would do. It reads all the table.
    pub fn outline(
        &self,
        folder: impl AsRef<Path>,
        data: impl AsRef<Path>,
        tuning: &Tuning,
    ) -> Result<Outline, TaskError> {
        let (mut job, model) =
            Job::new(self, folder.as_ref(), self.survey(folder.as_ref())?, data.as_ref(), tuning)?;
        Ok(job.planned(model)?.1)
    }
}

impl<'a> Job<'a> {
    /// With it comes the model as it trains.
    pub(super) fn new(
        loader: &'a Loader,
        path: &Path,
        survey: Survey,
        data: &Path,
        tuning: &'a Tuning,
    ) -> Result<(Self, Model), TaskError> {
        let (folder, rows) = (loader.folder(path)?, Rows::open(data, &tuning.columns)?);
        let config = folder
            .config(&[&FILES[..], &["generation_config.json", "genai_config.json"]].concat())?;
        let (goal, seed) =
            (goal(tuning.goal, survey.purpose, &rows, &folder)?, tuning.seed_in(&loader.options));
        let _ = tuning.whole_optimizer()?;
        let unsuited = |cause: String| Err(folder.unsuited("be tuned", cause));
        let inputs = || survey.contents.inputs.iter().map(|it| it.name.as_str());
        if let Some(name) = inputs().find(|name| !padded::is_known(name)) {
            return unsuited(format!(
                "its input `{name}` is not one of an encoder or of a decoder alone"
            ));
        }
        if goal == Some(Goal::Embed) && tuning.batch.is_some_and(|it| it.get() < 2) {
            let cause =
                "an embedder learns from the other pairs of its batch; give --batch 2 or more";
            return Err(TuningError::Setting(cause.into()).into());
        }
        if goal != Some(Goal::Generate) && inputs().all(|name| name != MASK) {
            return unsuited(format!("it has no input `{MASK}`; export it with one"));
        }
        if tuning.lora.is_none()
            && survey.contents.operators.keys().any(|it| it.ends_with("MatMulNBits"))
        {
            return unsuited(
                "its weights have a few bits each, and cannot train; add --lora 8".into(),
            );
        }

        let (mut reader, mut sources) =
            (loader.reader(&folder, &config, goal)?, vec![survey.file.clone(), data.into()]);
        let (has_pairs, store) = (rows.has_pairs(), reader.read(rows)?);
        let (other, held_out) = match &tuning.held_out {
            None => (
                None,
                if store.rows < FEWEST_ROWS { 0 } else { (store.rows / HELD_PART).min(MOST_HELD) },
            ),
            Some(HeldOut::Share(share)) => {
                let held = (share * store.rows as f64).ceil() as usize;
                if !(0.0..1.0).contains(share) || held >= store.rows {
                    let cause = format!(
                        "--validate {share} leaves none of the {} rows to train on; give a fraction from 0 to below 1, or a table",
                        store.rows
                    );
                    return Err(TuningError::Setting(cause).into());
                }
                (None, held)
            }
            Some(HeldOut::Table(path)) => {
                let rows = Rows::open(path, &tuning.columns)?;
                if rows.has_pairs() != has_pairs {
                    return Err(rows.refusal(
                        "only one of the two tables has pairs; give both the same columns",
                    ));
                }
                sources.push(path.clone());
                reader.labels.close();
                reader
                    .read(rows)
                    .map(|other| (other.rows, other))
                    .map(|(rows, other)| (Some(other), rows))?
            }
        };
        let Reader { labels, learner: Learner { context, .. }, tokenizer, .. } = reader;
        drop(tokenizer);
        serigraph_runtime::host::trim_heap();

        let mut base = Model::open(&survey.file)?;
        let named = |names: &[&'static str]| {
            names
                .iter()
                .copied()
                .find(|name| survey.contents.outputs.iter().any(|it| it.name == *name))
        };
        let tokens = named(&["token_embeddings", "last_hidden_state"]);
        let head = match goal {
            Some(goal @ (Goal::Embed | Goal::Generate)) => Head {
                goal,
                names: Vec::new(),
                is_new: false,
                outputs: Vec::new(),
                mean: 0.0,
                deviation: 1.0,
            },
            _ => {
                let logits = survey.contents.outputs.iter().find(|it| it.name == "logits");
                let count = logits.and_then(|it| match it.dims.as_deref()? {
                    [_, serigraph::Dim::Fixed(count)] => Some(*count),
                    _ => None,
                });
                let own = count.map(|count| own_labels(&config, count)).transpose()?;
                labels
                    .head(goal, own)
                    .map_err(|cause| TuningError::Table { path: data.into(), cause })?
            }
        };
        if head.is_new {
            // An embedder's last product is no classifier's head.
            let logits = named(&["logits"]);
            base = base.with_head(logits.or(tokens), head.names.len(), seed, logits.is_some())?;
        }
        let (adapted, mut model) = Adapted::new(base, tuning, seed)?;
        if head.goal == Goal::Embed && named(&["sentence_embedding"]).is_none() {
            let Some(pooling) = Pooling::of(&folder)?.in_graph() else {
                return unsuited("its pooling is not the mean, the first or the last token alone; export it with its `sentence_embedding`".into());
            };
            let output = tokens.map_or_else(|| model.outputs()[0].to_string(), String::from);
            model = model.with_pooling(&output, pooling)?;
        }
        let (specs, is_packed) = (model.inputs().to_vec(), inputs().any(|name| name == MASK));
        let padding = config.get(&["/pad_token_id"]).ok().flatten().unwrap_or(0);
        let data = Stored { store, other, held_out, head, specs, padding, is_packed };
        Ok((Self { loader, tuning, folder, sources, adapted, data, context }, model))
    }

    pub(super) fn batch(&self) -> usize {
        let usual = match self.data.head.goal {
            Goal::Embed => 32,
            Goal::Generate => 4,
            _ => 16,
        };
        self.tuning.batch.map_or(usual, usize::from)
    }

    fn trainer(&self, model: Model, batch: usize) -> Result<Trainer, Error> {
        let (loss, output) = match self.data.head.goal {
            Goal::Classify => (Loss::CrossEntropy, "logits"),
            Goal::MultiLabel => (Loss::BinaryCrossEntropy, "logits"),
            Goal::Regress => (Loss::MeanSquaredError, "logits"),
            Goal::Embed => (Loss::InBatchNegatives, "sentence_embedding"),
            Goal::Generate => (Loss::NextToken, "logits"),
        };
        let mut options = self.loader.options.clone();
        options.set_padding_mask(if self.data.is_packed { MASK } else { "" });
        let builder = self
            .tuning
            .builder(loss, options, self.data.head.is_new)?
            .cluster(&self.loader.cluster);
        let named = model.outputs().iter().find(|it| it.as_str() == output).cloned();
        let held = self.loader.beside.unwrap_or(0)
            + self.data.batch_bytes(batch)
            + self.adapted.held_bytes();
        named.into_iter().fold(builder, |it, name| it.output(name)).beside(held).build(model)
    }

    /// A trainer that skips padding, if the model allows that, and what it is to do.
    pub(super) fn planned(&mut self, model: Model) -> Result<(Trainer, Outline), TaskError> {
        let (tuning, rows) = (self.tuning, self.data.training_rows());
        let (seed, largest) =
            (tuning.seed_in(&self.loader.options), self.batch().min(rows.max(self.data.held_out)));
        tuning.check_patience(self.data.held_out)?;
        let epochs = tuning.epochs.unwrap_or(EPOCHS);
        let mut schedule =
            Schedule::new([rows, self.batch()], epochs, seed, tuning.shuffle.or(Some(seed)));
        let mut trainer = self.trainer(model, largest)?;
        schedule.settle(tuning, &mut trainer)?;
        match self.data.plan(&mut trainer, largest) {
            Err(TaskError::Session(Error::Padding(cause))) if self.data.is_packed => {
                tracing::info!("padding is computed, since {cause}");
                self.data.is_packed = false;
                let model = trainer.model().reparsed()?;
                drop(trainer);
                self.planned(model)
            }
            plan => {
                let goal = Some((self.data.head.goal, self.data.head.names.clone()));
                Ok((
                    trainer,
                    Outline {
                        plan: plan?,
                        first_step: 0,
                        schedule,
                        held_out: self.data.held_out,
                        goal,
                    },
                ))
            }
        }
    }

    /// A hash of the table, as the model reads it.
    fn hash(&self) -> u64 {
        let Stored { head, store, .. } = &self.data;
        let names = head.names.iter().flat_map(|it| it.bytes().chain([0])).map(u64::from);
        names.chain([self.data.training_rows() as u64]).fold(store.hash, |hash, x| mix(hash ^ x))
    }

    fn run(
        mut self,
        model: Model,
        output: &Path,
        report: &mut dyn FnMut(Progress<'_>) -> ControlFlow<()>,
    ) -> Result<Tuned, TaskError> {
        let (tuning, cluster, hash) = (self.tuning, &self.loader.cluster, self.hash());
        let other = self.data.other.as_ref().map_or(0, |it| it.hash);
        Ranks::of(cluster)
            .confirm([("the hash of the tables".into(), format!("{hash:016x} {other:016x}"))])?;
        let files = Output::new(output, &self.folder, self.data.head.goal)?;
        let mut checkpoints =
            Checkpoints::new(tuning, &output.join("model.onnx"), &self.sources, cluster)?;
        checkpoints.hold_out(other);
        let (mut trainer, mut outline) = self.planned(model)?;
        let notes = vec![
            Note::of_course("loss", "--task", self.data.head.goal.name().into()),
            Note::of_course(
                "lora",
                "--lora",
                tuning.lora.map_or("not given".into(), |it| it.to_string()),
            ),
            Note::of_data("table", "the table".into(), &self.sources[1], hash),
        ];
        let schedule = Some(outline.schedule).filter(|it| it.epochs > 0);
        checkpoints
            .resume(&mut trainer, schedule, |schedule| Notes::new(schedule, tuning, notes))?;
        outline.first_step = trainer.steps();
        let run = Run {
            trainer: &mut trainer,
            examples: &mut self.data,
            outline: &outline,
            tuning,
            checkpoints,
            report,
        };
        let tuned = schedule
            .map_or(Ok(Tuned { epochs: 0, saved_epoch: 0, held_out: None }), |_| run.all())?;
        if cluster.rank() == 0 {
            let (trained, plan): (Weights, Value) = (
                trainer.changed_weights()?,
                serde_json::from_str(&outline.to_json()).unwrap_or_default(),
            );
            drop(trainer);
            let record = json!({
                "serigraph": env!("CARGO_PKG_VERSION"),
                "task": plan["task"],
                "schedule": plan["schedule"],
                "saved_epoch": tuned.saved_epoch,
                "held_out": tuned.held_out.map(|it| json!({"loss": it.loss, "accuracy": it.accuracy})),
            });
            files.write(&self.adapted, trained, &self.data.head, self.context, record)?;
        }
        Ok(tuned)
    }
}
