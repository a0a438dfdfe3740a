//! Takes a trainer back to a checkpoint, unless that is of something else.

use std::collections::BTreeMap;
use std::path::Path;

use serigraph_core::TensorId;
use serigraph_runtime::{Error, words};

use super::choice::Choice;
use super::state::{Basis, Checkpoint};
use super::{CheckpointFault, Trainer};

impl Trainer {
    /// Goes back to a checkpoint of this model and kind of optimizer, and returns its notes. It may
    /// have been written with other replicas, devices or memory. The tensors that it trained go on
    /// training, even those that are otherwise left alone.
    ///
    /// It is refused if the model's nodes, or the weights that do not train, are not those that it
    /// was written with. A trainer sees only batches, so what tells one data set from another
    /// belongs in the notes.
    pub fn resume(&mut self, path: impl AsRef<Path>) -> Result<BTreeMap<String, String>, Error> {
        self.go_back(path.as_ref(), true)
    }

    /// As [`resume`](Self::resume), but the nodes and the weights that do not train may differ.
    pub fn resume_anyway(
        &mut self,
        path: impl AsRef<Path>,
    ) -> Result<BTreeMap<String, String>, Error> {
        self.go_back(path.as_ref(), false)
    }

    /// What the checkpoint changes, and a run of `choice` could not go on with, in words.
    fn misfit(&self, checkpoint: &Checkpoint, choice: &Choice) -> Option<String> {
        let progress = checkpoint.progress();
        let statistic = progress.statistics.misfit(self.recipe.statistics(), self.model.weights());
        let statistic = statistic
            .map(|name| format!("it has `{}`, which is not updated here", words::name(name)));
        statistic.or_else(|| progress.basis.as_ref()?.lost_tie(&choice.ties))
    }

    /// How this model differs from the checkpoint's, in what that does not hold.
    fn other_backbone(
        &self,
        checkpoint: &Checkpoint,
        choice: &Choice,
    ) -> Result<Option<String>, Error> {
        let progress = checkpoint.progress();
        let Some(then) = &progress.basis else { return Ok(None) };
        let names = choice.weights.iter().map(TensorId::as_str);
        let held = names.filter(|name| checkpoint.weight(name).is_some());
        let changing = held.chain(progress.statistics.names()).collect();
        Ok(then
            .difference(&self.model.reading(|| Basis::new(&self.model, &changing, &choice.ties))?))
    }

    fn go_back(&mut self, path: &Path, strict: bool) -> Result<BTreeMap<String, String>, Error> {
        let checkpoint = Checkpoint::open(path)?;
        let choice = self.recipe.catalog.choose(&self.model, Some(&checkpoint));
        let refuse = |fault| Err(Error::Checkpoint { path: path.into(), fault });
        match self.plans.all().first().filter(|_| choice == self.recipe.choice) {
            Some(known) => {
                checkpoint.check(&known.schedule.batch.homes.variables, &self.optimizer)?
            }
            None => {
                checkpoint.check_among(&choice.weights, self.model.weights(), &self.optimizer)?
            }
        }
        if let Some(difference) = self.misfit(&checkpoint, &choice) {
            return refuse(CheckpointFault::OtherModel { difference });
        }
        if strict && let Some(difference) = self.other_backbone(&checkpoint, &choice)? {
            return refuse(CheckpointFault::OtherBackbone { difference });
        }
        let mut progress = checkpoint.progress().clone();
        (progress.scaler, progress.basis) = (progress.scaler.resumed(&self.config.options)?, None);
        // Under other options, such as another budget, the earlier plan has no claim to be kept.
        if progress.options != self.progress.options {
            (progress.options, progress.rows) = (self.progress.options.clone(), 0);
        }
        let modes = self.recipe.normalizers.iter_mut();
        let modes = modes.flat_map(|own| [&mut own.training, &mut own.inference]);
        modes.chain([&mut self.model]).for_each(|model| checkpoint.pass_privacy_to(model));
        (self.recipe.choice, self.progress, self.checkpoint) = (choice, progress, Some(checkpoint));
        (self.local, self.current) = Default::default();
        self.plans.retain(|_| false);
        Ok(self.progress.notes.clone())
    }
}
