//! What ranks that train together confirm to each other.

use serigraph_cluster::{digest, tensor_facts};
use serigraph_compiler::Homes;
use serigraph_runtime::Error;

use super::Trainer;
use super::batch::Batch;
use super::planning::Planned;

impl Trainer {
    fn confirm<const N: usize>(
        &self,
        facts: impl FnOnce() -> [(&'static str, String); N],
    ) -> Result<(), Error> {
        let facts = std::iter::once_with(facts).flatten();
        self.ranks.confirm(facts.map(|(name, value)| (name.into(), value)))
    }

    pub(super) fn confirm_recipe(&self) -> Result<(), Error> {
        let recipe = &self.recipe;
        self.confirm(|| {
            let names = &recipe.choice.weights;
            let weights = format!("{} that hash to {}", names.len(), digest(names));
            [
                ("the loss", format!("{:?} on `{}`", recipe.loss, recipe.output)),
                ("dropout", format!("{:?}", recipe.dropout)),
                ("the set of weights that train", weights),
                (
                    "the count of replicas that the options ask for",
                    recipe.replica_factor.to_string(),
                ),
            ]
        })
    }

    /// The learning rate may change from step to step, and a checkpoint may be resumed between two.
    pub(super) fn confirm_step(&self, batch: &Batch<'_>, learns: bool) -> Result<(), Error> {
        let general = std::iter::once_with(|| {
            let resumed = self.checkpoint.as_ref().map_or("none", |own| own.checksum());
            [
                ("the call", if learns { "a step" } else { "an evaluation" }.into()),
                ("the optimizer", self.optimizer.to_string()),
                ("the count of steps so far", self.progress.steps.to_string()),
                ("the seed", self.progress.seed.to_string()),
                ("the checksum of the checkpoint to resume", resumed.into()),
            ]
        });
        let tensors = batch.columns.iter().map(|own| (own.name.as_str(), own.given.info()));
        let general = general.flatten().map(|(name, value)| (name.into(), value));
        self.ranks.confirm(general.chain(tensor_facts("input", tensors)))
    }

    /// The ranks plan for the same threads and memory, so only their kernels could part them.
    pub(super) fn confirm_plan(&self, planned: &Planned) -> Result<(), Error> {
        let schedule = &planned.schedule;
        self.confirm(|| {
            let Homes { variables, frozen_off_chip } = &schedule.batch.homes;
            [
                ("the plan's `replicatedGraphCount`", schedule.topology.replicas.to_string()),
                ("the plan's `microBatchSize`", schedule.batch.method.micro_batch.to_string()),
                (
                    "the plan's `autoRecomputation`",
                    schedule.batch.method.recomputation.name().into(),
                ),
                (
                    "the hash of the plan's tensor locations",
                    digest(&format!("{variables:?}{frozen_off_chip:?}")),
                ),
            ]
        })
    }
}
