//! Takes a batch's shapes through import, loss and planning.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serigraph_compiler::{
    CompileError, Cut, Forward, Homes, Method, StepSchedule, Task, Topology, mixes_rows,
};
use serigraph_core::TensorId;
use serigraph_graph::passes::without_past;
use serigraph_onnx::{Dim, Dropout, Given, Model};
use serigraph_runtime::config::Config;
use serigraph_runtime::executor::Claim;
use serigraph_runtime::plans::{PendingPlan, Remembered};
use serigraph_runtime::{Error, bins, drawing, words};
use serigraph_sharding::RowsMix;
use serigraph_train::{Aim, Classes, LOSS, Loss, Objective, Optimizer, TrainError, work_type};

use super::batch::{Batch, Packing};
use super::recipe::Recipe;
use super::tied;

/// How batches of given shapes are trained on, or evaluated.
pub(super) struct Planned {
    pub(super) learns: bool,
    /// The inputs whose values decided a shape, by position.
    shape_inputs: Vec<usize>,
    claim: Option<Arc<Claim>>,
    pub(super) schedule: StepSchedule,
    /// Whether it is of bins, and its loss has a term for each token.
    pub(super) by_token: bool,
    /// Whether its statistics are a part for each row, which are put side by side and not averaged.
    pub(super) collects: bool,
    pub(super) classes: Option<Classes>,
    /// The output's axis of classes, if a softmax stands in for its sigmoid.
    pub(super) softmax_axis: Option<i64>,
    /// Whether the second total of its micro-batches divides the first.
    pub(super) divides: bool,
    /// How many losses are averaged, if no target is ignored.
    pub(super) count: usize,
    /// Whether each micro-batch was imported as a batch of its own.
    pub(super) is_apart: bool,
    pub(super) mix: Option<RowsMix>,
    /// The parts into which the user's own factors cut the batch.
    pub(super) factor: usize,
}

impl Remembered for Planned {
    /// Whether it learns.
    type Variant = bool;

    fn shape_inputs(&self) -> &[usize] {
        &self.shape_inputs
    }

    fn claim(&self) -> Option<&Arc<Claim>> {
        self.claim.as_ref()
    }
}

/// All that a plan depends on, but for its batch.
pub(super) struct Planner<'a> {
    pub(super) model: &'a Model,
    pub(super) config: &'a Config,
    pub(super) recipe: &'a Recipe,
    pub(super) optimizer: &'a Optimizer,
    /// The replicas that exist, if any do, and where they keep things.
    pub(super) settled: Option<(Topology, &'a Homes)>,
    pub(super) making: &'a PendingPlan<'a, Planned>,
    pub(super) resumed: Option<Method>,
    pub(super) learns: bool,
}

/// What the imports for one plan have read.
#[derive(Default)]
struct Shaping {
    inputs: BTreeSet<usize>,
    weights: Vec<TensorId>,
    nodes: usize,
}

impl Planner<'_> {
    /// The model with its loss, for `rows` of the batch's rows.
    fn objective(
        &self,
        batch: &Batch<'_>,
        rows: usize,
        shaping: &mut Shaping,
    ) -> Result<Objective, Error> {
        let Self { model, config, recipe, .. } = self;
        let given = batch.resized(rows)?;
        let given = batch
            .packing
            .as_ref()
            .map_or(Ok(given.clone()), |it| bins::padded(&given, &it.roles))?;
        let (inputs, target) = given.split_at(batch.inputs);
        let dropout = if self.learns { recipe.dropout } else { Dropout::Off };
        let mut imported = recipe.mode(model, self.learns).import_with(inputs, dropout)?;
        imported.graph = tied::join(imported.graph, &recipe.choice.ties, model.weights())?;
        shaping.inputs.extend(imported.shape_inputs);
        shaping.weights.extend(imported.shape_weights);
        shaping.nodes = shaping.nodes.max(imported.graph.nodes().len());
        // Any weight of one element that does not train becomes a constant.
        let running = recipe.statistics().iter().map(|own| &own.weight);
        let mut compiler = config.compiler(0, 0);
        Arc::make_mut(&mut compiler.config)
            .vary_only(recipe.choice.weights.iter().chain(running).cloned());
        self.making.before_planning(imported.graph.nodes().len())?;
        let graph = compiler.optimize(&imported.graph, model.weights())?;
        drawing::draw_forward(&imported.graph, &graph, &config.options)?;
        drop(imported.graph);
        let graph = without_past(graph).map_err(CompileError::from)?;
        let updated = recipe.statistics().iter().filter(|_| self.learns);
        let statistics = &Vec::from_iter(updated.map(|own| own.next.clone()));
        let aim = Aim {
            loss: recipe.loss,
            output: &recipe.output,
            exclusive: recipe.exclusive,
            statistics,
        };
        let mut objective = Objective::new(&graph, aim, target.first().map(Given::info))?;
        drop(graph);
        if let Some(Packing { bins, roles, .. }) = &batch.packing {
            objective.graph = bins::pack(&objective.graph, bins.shape, roles, true)?;
        }
        Ok(objective)
    }

    /// The rows that the model declares, if the batch has another number.
    fn declared_rows(&self, batch: &Batch<'_>) -> Option<usize> {
        self.model.inputs().iter().zip(&batch.columns).find_map(|(spec, column)| {
            match spec.dims()?.get(column.axis?)? {
                &Dim::Fixed(rows) if rows != batch.rows => Some(rows),
                _ => None,
            }
        })
    }

    fn forward(
        &self,
        batch: &Batch<'_>,
        shaping: &mut Shaping,
    ) -> Result<(Forward, Option<RowsMix>), Error> {
        let (options, rows) = (&self.config.options, batch.rows);
        let fixed = |size: usize, shaping: &mut Shaping| {
            let asked = options.micro_batch_size().unwrap_or(size);
            if !rows.is_multiple_of(size) || asked != size {
                return Err(Error::FixedRows { size, rows });
            }
            Ok((Forward::Fixed(size, self.objective(batch, size, shaping)?), None))
        };
        if let Some(size) = self.declared_rows(batch).filter(|_| batch.packing.is_none()) {
            return fixed(size, shaping);
        }
        let whole = self.objective(batch, rows, shaping)?;
        let Some(mix) = mixes_rows(&whole, rows, &self.config.planner) else {
            return Ok((Forward::Whole(whole), None));
        };
        if batch.packing.is_some() {
            return Err(Error::Padding(words::printable(&mix.to_string())));
        }
        if mix.node == LOSS && self.recipe.loss != Loss::Model {
            return Err(TrainError::RowsElsewhere { output: self.recipe.output.clone() }.into());
        }
        if options.independent_rows() {
            drop(whole);
            return fixed(1, shaping);
        }
        let asked = self.recipe.replica_factor;
        if asked < options.effective_replication_factor() {
            let refusal = CompileError::RowsMixOverRanks {
                ranks: self.config.engine.rank().1,
                mix,
                curable: true,
            };
            return Err(Error::from(refusal).in_terms_of(self.model));
        }
        let sizes = Cut::new(rows, asked, asked, rows, &self.config.planner).sizes();
        let mut objectives = BTreeMap::from_iter((sizes == [rows]).then_some((rows, whole)));
        for size in sizes.into_iter().filter(|&size| size < rows) {
            objectives.insert(size, self.objective(batch, size, shaping)?);
        }
        Ok((Forward::Mixing(objectives), Some(mix)))
    }

    pub(super) fn plan(&self, batch: &Batch<'_>) -> Result<Planned, Error> {
        let Self { model, config, recipe, learns, .. } = *self;
        let (options, mut shaping) = (&config.options, Shaping::default());
        let (forward, mix) = self.forward(batch, &mut shaping)?;
        let (size, objective) = forward.any(batch.rows);
        let homes = match self.settled {
            Some((_, homes)) => homes.clone(),
            None => {
                let variables = recipe.variables(objective, &shaping.weights, options)?;
                Homes { variables, ..Homes::default() }
            }
        };
        let halved = homes.variables.iter().filter(|variable| {
            model
                .weights()
                .get(variable.name.as_str())
                .is_some_and(|own| *own.info() != variable.info)
        });
        let task = Task {
            forward: &forward,
            rows: batch.rows,
            learns,
            state_types: &self.optimizer.state_types(options, work_type(&homes.variables)),
            homes: &homes,
            settled: self.settled.map(|(topology, _)| topology),
            processes: self.config.engine.rank().1,
            replica_factor: recipe.replica_factor,
            halved: &Vec::from_iter(halved.map(|variable| variable.name.clone())),
            tracked: &recipe.tracked,
            resumed: self.resumed,
        };
        let schedule = config.compiler(shaping.nodes, self.making.others).plan_step(task)?;
        if learns {
            drawing::draw_backward(&schedule, options)?;
        }
        let replicas = schedule.topology.replicas;
        let mut claim =
            config.budget.limit.and(Claim::new(&schedule, self.making.others, shaping.nodes));
        if let Some(claim) = &mut claim {
            (claim.lanes, claim.needs.once) =
                (claim.lanes * replicas, claim.needs.once * replicas as u64);
            self.making.before_loading(claim)?;
        }
        let factor = options.accumulation_factor().saturating_mul(recipe.replica_factor);
        let units =
            if let Forward::Fixed(size, _) = forward { batch.rows / size } else { batch.rows };
        Ok(Planned {
            learns,
            shape_inputs: shaping.inputs.into_iter().collect(),
            claim: claim.map(Arc::new),
            schedule,
            by_token: batch.packing.is_some()
                && objective.graph.shape(objective.terms()[0])[1] == 1,
            collects: recipe.loss == Loss::InBatchNegatives && !learns,
            classes: objective.classes,
            softmax_axis: objective.softmax_axis,
            divides: objective.divides,
            count: match recipe.loss {
                Loss::Model => batch.rows,
                _ => (objective.count as u128 * batch.rows as u128).div_ceil(size as u128) as usize,
            },
            is_apart: !matches!(forward, Forward::Whole(_)),
            mix,
            factor: factor.min(units),
        })
    }
}
