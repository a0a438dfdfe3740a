//! A plan in detail: the reason for each choice, memory by kind and over time, and estimated time.
//!
//! It is worked out only when asked for, since a [`Plan`] is made for every new shape.
//!
//! This crate is a part of `serigraph`. Only [`Report`], which that re-exports, is stable.

mod charts;
mod choices;
mod estimate;
mod ipus;
mod json;
mod memory;
mod nodes;
mod page;
mod rates;
mod tensors;
mod text;

use serigraph_graph::{Graph, Weights};
use serigraph_runtime::config::Config;
use serigraph_runtime::plans::{Planned, Reserved};
use serigraph_runtime::{Error, Plan, Segments};

use self::choices::Choice;
use self::estimate::Estimate;
use self::ipus::IpuAdvice;
use self::memory::{Pool, Usage};
use self::tensors::Tensors;

/// A [`Plan`] in detail: the reason for each choice, memory by kind, and the estimated time. It
/// displays as text for people.
#[derive(Clone, Debug)]
pub struct Report {
    plan: Plan,
    choices: Vec<Choice>,
    /// The first and the last node of each stage.
    bounds: Vec<[String; 2]>,
    pools: Vec<Pool>,
    /// For each device of a replica.
    usage: Vec<Usage>,
    tensors: Tensors,
    estimate: Estimate,
    ipus: Option<IpuAdvice>,
}

impl Report {
    /// The plan that it is about.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }
}

/// `report`, as that of the largest of these `segments`.
pub fn among(mut report: Report, segments: Option<Segments>) -> Report {
    report.plan.segments = segments;
    report
}

/// The report on an imported graph.
pub fn explain(
    imported: &Graph,
    weights: &Weights,
    config: &Config,
    beside: Reserved,
) -> Result<Report, Error> {
    let ipus = beside.run.is_none().then(|| IpuAdvice::new(imported, weights, config)).flatten();
    // Whoever is refused for memory wants the answer most.
    let advise = |_: &_| ipus.iter().for_each(|ipus| tracing::info!("{}", ipus.verdict()));
    let Planned { graph, schedule, lanes, plan } =
        Planned::new(imported, weights, config, beside, &()).inspect_err(advise)?;
    let (estimate, route) = (Estimate::new(&schedule, lanes, config), &schedule.routes[0]);
    Ok(Report {
        choices: choices::explain(&graph, &plan, &schedule, config),
        bounds: route.split.stages.iter().map(|stage| nodes::bounds(&stage.graph)).collect(),
        pools: memory::pools(&schedule, config),
        usage: memory::usage(&schedule, &estimate),
        tensors: Tensors::new(route),
        ipus,
        estimate,
        plan,
    })
}
