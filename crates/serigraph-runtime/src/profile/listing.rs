//! A profile's totals, for a terminal and for scripts.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::{Value, json};

use super::record::WHOLE_STAGE;
use super::{Profile, StepTime};
use crate::words::{counted, duration, name};

/// The steps that the text lists, and the nodes of each.
const LISTED_STEPS: usize = 30;
const LISTED_NODES: usize = 3;

impl StepTime {
    fn gflops(&self) -> Option<f64> {
        let nanoseconds = self.time.as_nanos() as f64;
        (self.flops > 0 && nanoseconds > 0.0).then(|| self.flops as f64 / nanoseconds)
    }

    pub(super) fn nodes_in_words(&self) -> String {
        let listed = Vec::from_iter(self.nodes.iter().take(LISTED_NODES).map(|node| name(node)));
        match self.nodes.len() - listed.len() {
            0 => listed.join(", "),
            more => format!("{} and {more} more", listed.join(", ")),
        }
    }
}

fn sum<'a>(kind: &str, steps: impl IntoIterator<Item = &'a StepTime>) -> StepTime {
    let mut total = StepTime::none(0, kind.into(), Vec::new());
    steps.into_iter().for_each(|step| total.add(step.calls, step.time, step.flops));
    total
}

impl Profile {
    /// The totals of each kind of kernel, the longest first.
    fn kinds(&self) -> Vec<StepTime> {
        let mut by_kind: BTreeMap<&str, Vec<_>> = BTreeMap::new();
        self.steps().into_iter().for_each(|step| by_kind.entry(&step.kind).or_default().push(step));
        let mut kinds = Vec::from_iter(by_kind.into_iter().map(|(kind, steps)| sum(kind, steps)));
        kinds.sort_by_key(|kind| std::cmp::Reverse(kind.time));
        kinds
    }

    fn per_run(&self, total: f64) -> f64 {
        total / self.runs.max(1) as f64
    }

    /// Every step and every kind of kernel, as an indented JSON object. Figures are for one run.
    pub fn to_json(&self) -> String {
        let figures = |step: &StepTime| {
            json!({
                "kind": step.kind,
                "ms": self.per_run(step.time.as_secs_f64() * 1e3),
                "calls": self.per_run(step.calls as f64),
                "flops": self.per_run(step.flops as f64),
                "gflops_per_second": step.gflops(),
            })
        };
        let steps = self.steps().into_iter().map(|step| {
            let mut entry = figures(step);
            (entry["stage"], entry["nodes"]) = (json!(step.stage), json!(step.nodes));
            entry
        });
        let profile = json!({
            "runs": self.runs,
            "lanes": self.lanes,
            "mean_ms": self.per_run(self.elapsed.as_secs_f64() * 1e3),
            "kinds": Value::from_iter(self.kinds().iter().map(figures)),
            "steps": Value::from_iter(steps),
        });
        format!("{profile:#}")
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (steps, kinds) = (self.steps(), self.kinds());
        let all = sum("", &kinds).time.as_secs_f64();
        let share = |part: f64, whole: f64| 100.0 * part / whole.max(f64::MIN_POSITIVE);
        let elapsed = self.elapsed.as_secs_f64();
        writeln!(
            f,
            "profile  {} of {}, on {}; steps fill {:.1}% of that. Figures are for one run{}",
            counted(self.runs, "run", "runs"),
            duration(self.per_run(elapsed)),
            counted(self.lanes, "lane", "lanes"),
            share(all, elapsed * self.lanes as f64),
            if self.lanes > 1 { ", with the lanes' times added up" } else { "" },
        )?;
        if kinds.iter().any(|total| total.kind == WHOLE_STAGE) {
            writeln!(
                f,
                "         this backend does not time its steps, so each stage is one line"
            )?;
        }
        let width = kinds.iter().map(|total| total.kind.len()).max().unwrap_or(0);
        let mut line = |[time, share, speed, calls, kind, rest]: [&str; 6]| {
            let line =
                format!("{time:>9} {share:>6} {speed:>8} {calls:>6}  {kind:<width$}  {rest}");
            writeln!(f, "{}", line.trim_end())
        };
        let figures = |step: &StepTime, rest: String| {
            let seconds = step.time.as_secs_f64();
            [
                duration(self.per_run(seconds)),
                format!("{:.1}%", share(seconds, all)),
                step.gflops().map_or("-".into(), |speed| format!("{speed:.1}")),
                format!("{:.0}", self.per_run(step.calls as f64)),
                step.kind.clone(),
                rest,
            ]
        };
        let staged = steps.iter().any(|step| step.stage > 0);
        let (listed, rest) = steps.split_at(steps.len().min(LISTED_STEPS));
        let listed = listed.iter().map(|step| {
            let stage = if staged { format!("[stage {}] ", step.stage) } else { String::new() };
            figures(step, stage + &step.nodes_in_words())
        });
        let others = counted(rest.len(), "other step", "other steps");
        let others = (!rest.is_empty()).then(|| figures(&sum("", rest.iter().copied()), others));
        let totals = kinds.iter().map(|total| figures(total, String::new()));
        for (last, rows) in
            [("", Vec::from_iter(totals)), ("nodes", listed.chain(others).collect())]
        {
            line([""; 6])?;
            line(["time", "share", "GFLOP/s", "calls", "kind", last])?;
            rows.iter().try_for_each(|row| line(row.each_ref().map(String::as_str)))?;
        }
        Ok(())
    }
}
