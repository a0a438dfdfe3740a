//! `serigraph bench`.

use std::io::Write;

use serde_json::json;
use serigraph::{Cluster, Request, Session, Tensor};

use super::profiling::Profiling;
use super::{Opened, timed};
use crate::args::BenchArgs;
use crate::error::CliError;
use crate::inputs::{self, Supplied};
use crate::ranks::{self, Peaks};

/// Untimed runs go on for this long, so that memory is touched and threads have settled.
const WARM_UP_MS: f64 = 200.0;

type Tensors = Vec<(String, Tensor)>;

fn in_memory(inputs: &[Supplied]) -> Result<Tensors, CliError> {
    inputs.iter().map(|input| Ok((input.name.clone(), input.to_tensor()?))).collect()
}

fn request<'a>(session: &'a Session, tensors: &'a Tensors) -> Request<'a> {
    session.request(tensors.iter().map(|(name, tensor)| (name, tensor)))
}

pub(crate) fn bench(
    args: &BenchArgs,
    cluster: &Cluster,
    out: &mut impl Write,
) -> Result<(), CliError> {
    let opened = Opened::seeded(&args.model, args.seed, cluster)?;
    let mut profiling = Profiling::new(&args.profile, &opened.sources(), cluster)?;
    let (plan, compile_ms) = opened.prepare()?;
    let (session, tensors) = (&opened.session, in_memory(&opened.inputs)?);
    let mut warm = 0.0;
    while ranks::follow(cluster, warm < WARM_UP_MS)? {
        warm += timed(|| request(session, &tensors).run())?.1;
    }
    let runs = if args.each.is_empty() { args.runs.get() } else { args.each.len() };
    let times = (0..runs).map(|run| {
        let file = args
            .each
            .get(run..=run)
            .map(|file| inputs::from_files(file, session.inputs(), session.optional_inputs()));
        let own = file.transpose()?.map(|supplied| in_memory(&supplied)).transpose()?;
        Ok(timed(|| profiling.watch(request(session, own.as_ref().unwrap_or(&tensors))).run())?.1)
    });
    let mut times = times.collect::<Result<Vec<f64>, CliError>>()?;
    let peaks = Peaks::measure(cluster)?;
    profiling.save_trace()?;

    times.sort_by(f64::total_cmp);
    let [min, median, p90, p95, p99, max] =
        [0.0, 50.0, 90.0, 95.0, 99.0, 100.0].map(|percent| percentile(&times, percent));
    let mean = times.iter().sum::<f64>() / runs as f64;
    let all_rows = plan.rows.max(plan.ranks.iter().map(|rank| rank.rows).sum());
    let rows = plan.batches as f64 * all_rows as f64 * 1e3 / median;
    let gflops =
        plan.flops as f64 * (all_rows.max(1) as f64 / plan.rows.max(1) as f64) / 1e6 / median;
    // The plan is of one segment, or of the inputs that warmed up.
    let has_rates = plan.segments.is_none() && args.each.is_empty();
    if args.json {
        let mut report = json!({
            "median_ms": median,
            "p90_ms": p90,
            "p95_ms": p95,
            "p99_ms": p99,
            "mean_ms": mean,
            "min_ms": min,
            "max_ms": max,
            "compile_ms": compile_ms,
            "runs": runs,
            "batches": plan.batches,
            "rows": all_rows,
            "ranks": cluster.ranks(),
            "micro_batch": plan.micro_batch,
            "rows_per_second": has_rates.then_some(rows),
            "gflops_per_second": has_rates.then_some(gflops),
            "peak_bytes": plan.peak_bytes,
            "measured_peak_bytes": peaks.most(),
        });
        if let Some(profile) = profiling.json() {
            report["profile"] = profile;
        }
        return Ok(writeln!(out, "{report:#}")?);
    }
    writeln!(out, "{plan}")?;
    writeln!(
        out,
        "time     {compile_ms:.1} ms to compile; median {median:.3} ms of {runs} runs, from {min:.3} to {max:.3}"
    )?;
    writeln!(out, "latency  p90 {p90:.3} ms, p95 {p95:.3}, p99 {p99:.3}, mean {mean:.3}")?;
    if has_rates {
        writeln!(out, "speed    {rows:.1} rows/s, {gflops:.1} GFLOP/s")?;
    }
    peaks.lines(", with the inputs and outputs").try_for_each(|line| writeln!(out, "{line}"))?;
    Ok(profiling.show(out)?)
}

/// It lies on the line between the two nearest ranks.
fn percentile(sorted: &[f64], percent: f64) -> f64 {
    let rank = (sorted.len() - 1) as f64 * percent / 100.0;
    let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
    below + (above - below) * rank.fract()
}

#[cfg(test)]
mod tests {
    use super::percentile;

    #[test]
    fn percentiles_lie_between_ranks() {
        let of = |sorted| [0.0, 50.0, 75.0, 100.0].map(|percent| percentile(sorted, percent));
        assert_eq!(of(&[7.0]), [7.0; 4]);
        assert_eq!(of(&[1.0, 2.0, 10.0]), [1.0, 2.0, 6.0, 10.0]);
        assert_eq!(of(&[1.0, 2.0, 4.0, 8.0]), [1.0, 3.0, 5.0, 8.0]);
    }
}
