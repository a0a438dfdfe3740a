//! A report for scripts. `docs/reference/plans.md` lists the keys.

use serde_json::{Map, Value, json};

use super::Report;
use super::ipus::CAVEAT;
use super::tensors::Listed;

fn object<Key: AsRef<str>>(entries: impl Iterator<Item = (Key, Value)>) -> Map<String, Value> {
    entries.map(|(key, value)| (key.as_ref().replace(' ', "_"), value)).collect()
}

fn listed(tensors: &[Listed]) -> Value {
    Value::from_iter(tensors.iter().map(|tensor| {
        json!({
            "name": tensor.name,
            "kind": tensor.kind,
            "bytes": tensor.bytes,
            "device": tensor.device,
            "dtype": tensor.info.as_ref().map(|info| info.dtype().to_string()),
            "shape": tensor.info.as_ref().map(|info| info.shape()),
        })
    }))
}

impl Report {
    /// The report as an indented JSON object.
    pub fn to_json(&self) -> String {
        let plan = &self.plan;
        let stages = plan.stages.iter().zip(&self.estimate.stages).zip(&self.bounds);
        let stages = stages.map(|((stage, time), [first, last])| {
            json!({
                "device": stage.device,
                "bytes": stage.bytes,
                "flops": stage.flops,
                "steps": stage.steps,
                "first_node": first,
                "last_node": last,
                "estimated_ms": time.total() * 1e3,
            })
        });
        let pools = self.pools.iter().map(|pool| {
            json!({
                "name": pool.name,
                "bytes": pool.total(),
                "limit_bytes": pool.limit,
                "kinds": object(pool.kinds.iter().map(|(kind, bytes)| (kind, json!(bytes)))),
            })
        });
        let ipus = self.ipus.as_ref().map(|ipus| {
            let fit = ipus.fewest.as_ref().ok();
            json!({
                "count": fit.map(|fit| fit.bytes.len()),
                "bytes": fit.map(|fit| &fit.bytes),
                "cuts": fit.map(|fit| &fit.cuts),
                "options": fit.map(|fit| &fit.options),
                "note": format!("{}. {CAVEAT}", ipus.verdict()),
            })
        });
        let reasons = self.choices.iter().map(|choice| (choice.key, json!(choice.reason)));
        let parts = self.estimate.parts().map(|(part, seconds)| (part, json!(seconds * 1e3)));
        let report = json!({
            "device": plan.device,
            "backend": plan.backend,
            "batches": plan.batches,
            "rows": plan.rows,
            "micro_batch": plan.micro_batch,
            "micro_batches": plan.micro_batches,
            "serialized": plan.serialized,
            "joins": Value::from_iter(plan.joins.iter().map(ToString::to_string)),
            "replicas": plan.replicas,
            "ranks": serigraph_runtime::plan::ranks_to_json(&plan.ranks),
            "segments": plan.segments.as_ref().map(serigraph_runtime::plan::segments_to_json),
            "pipelined": plan.pipelined,
            "workers": plan.workers,
            "stages": Value::from_iter(stages),
            "reasons": object(reasons),
            "steps": plan.steps,
            "flops": plan.flops,
            "peak_bytes": plan.peak_bytes,
            "memory": Value::from_iter(pools),
            "arena_bytes": plan.arena_bytes,
            "arena_lower_bound_bytes": plan.arena_lower_bound_bytes,
            "resident_weight_bytes": plan.resident_weight_bytes,
            "off_chip_weight_bytes": plan.off_chip_weight_bytes,
            "streamed_bytes": plan.streamed_bytes,
            "spilled_bytes": plan.spilled_bytes,
            "weights": listed(&self.tensors.weights),
            "largest_activations": listed(&self.tensors.activations),
            "estimated_ms": self.estimate.total() * 1e3,
            "estimated_ms_by_part": object(parts),
            "ipus": ipus,
        });
        format!("{report:#}")
    }
}
