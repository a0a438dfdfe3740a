//! A report for a terminal.

use std::fmt;

use serigraph_options::ByteSize;
use serigraph_runtime::words::{counted, duration, flops, name};

use super::Report;
use super::ipus::CAVEAT;

/// The weights and the other tensors that are listed.
const LISTED: usize = 3;

/// Writes a topic's lines, with its name before the first.
fn section(
    f: &mut fmt::Formatter<'_>,
    topic: &str,
    lines: impl IntoIterator<Item = String>,
) -> fmt::Result {
    let topics = std::iter::once(topic).chain(std::iter::repeat(""));
    topics.zip(lines).try_for_each(|(topic, line)| writeln!(f, "{topic:<9} {line}"))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (plan, size) = (&self.plan, ByteSize::new);
        section(f, "device", [format!("{}, backend {}", plan.device, plan.backend)])?;
        section(f, "ranks", serigraph_runtime::plan::ranks_in_words(&plan.ranks))?;
        section(
            f,
            "segments",
            plan.segments.iter().flat_map(serigraph_runtime::plan::segments_in_words),
        )?;
        for choice in &self.choices {
            section(f, choice.topic, [format!("{}: {}", choice.made, choice.reason)])?;
        }
        let stages = plan.stages.iter().zip(&self.estimate.stages).zip(&self.bounds);
        for (number, ((stage, time), [first, last])) in stages.enumerate() {
            let work = format!(
                "device {}, {}, {} in all, about {} a micro-batch",
                stage.device,
                counted(stage.steps, "step", "steps"),
                flops(stage.flops),
                duration(time.total())
            );
            let nodes = format!("from `{}` to `{}`", name(first), name(last));
            let nodes = (plan.stages.len() > 1).then_some(nodes);
            section(f, &format!("stage {number}"), [work].into_iter().chain(nodes))?;
        }

        let pools = self.pools.iter().map(|pool| {
            let kinds = pool.kinds.iter().map(|(kind, bytes)| format!("{kind} {}", size(*bytes)));
            format!("{}: {}", pool.name, Vec::from_iter(kinds).join(", "))
        });
        let arena = format!(
            "the largest arena is {}, of which {} is live at once",
            size(plan.arena_bytes as u64),
            size(plan.arena_lower_bound_bytes as u64)
        );
        let peak = format!("peak {}{}", size(plan.peak_bytes), self.limit_in_words());
        section(f, "memory", [peak].into_iter().chain(pools).chain([arena]))?;
        let largest = [&self.tensors.weights, &self.tensors.activations];
        let largest = largest.into_iter().flat_map(|list| list.iter().take(LISTED));
        let line = |tensor: &super::tensors::Listed| {
            format!("{:>10}  {:<14}  {}", size(tensor.bytes), tensor.kind, name(&tensor.name))
        };
        section(f, "largest", largest.map(line))?;

        let parts = self.estimate.parts().filter(|part| part.1 > 0.0);
        let parts = parts.map(|(part, seconds)| format!("{part} {}", duration(seconds)));
        let total = format!("about {}, as an estimate", duration(self.estimate.total()));
        section(f, "time", [total, Vec::from_iter(parts).join(", ")])?;
        let Some(ipus) = &self.ipus else { return Ok(()) };
        let lines = [ipus.verdict()].into_iter().chain(ipus.cuts_in_words()).chain([CAVEAT.into()]);
        section(f, "IPUs", lines)?;
        let options = ipus.fewest.iter().flat_map(|fit| fit.options.lines());
        section(f, "options", options.map(Into::into))
    }
}

impl Report {
    /// What follows the peak, where there is a limit.
    pub(super) fn limit_in_words(&self) -> String {
        let limit = self.pools.first().and_then(|pool| pool.limit);
        limit.map(|limit| format!(" of {}", ByteSize::new(limit))).unwrap_or_default()
    }
}
