//! Deriving engine flags from session options.

use std::collections::BTreeMap;
use std::ops::Range;

use serde_json::Value;
use serigraph_core::Target;
use serigraph_options::SessionOptions;

use crate::runtime::{
    DETERMINISTIC_WORKERS, ENABLE_PREFETCH, FIRST_REPLICA, REPLICA_COUNT, RuntimeFlags,
};
use crate::{EngineOptionsError, Flag, FlagSource, SyncMethod};

/// What an engine is built with: its flags, its target and the number of replicas.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EngineOptions {
    flags: BTreeMap<String, Flag>,
    runtime: RuntimeFlags,
    target: Target,
    global_replication_factor: u32,
}

fn put(flags: &mut BTreeMap<String, Flag>, key: &str, value: impl ToString, source: FlagSource) {
    flags.insert(key.into(), Flag { key: key.into(), value: value.to_string(), source });
}

impl EngineOptions {
    /// Derives the flags. It fails only for a bad value of a flag that the runtime reads, and does
    /// not [validate](SessionOptions::validate) the options.
    pub fn derive(options: &SessionOptions, target: &Target) -> Result<Self, EngineOptionsError> {
        use FlagSource::Derived;

        let mut all = BTreeMap::new();
        let flags = &mut all;
        put(flags, "debug.retainDebugInformation", false, FlagSource::Default);

        let prefetch = Derived("enablePrefetchDatastreams");
        put(flags, ENABLE_PREFETCH, options.enable_prefetch_datastreams(), prefetch);
        if options.enable_prefetch_datastreams() {
            put(flags, "exchange.streamBufferOverlap", "hostRearrangeOnly", prefetch);
        }

        if options.enable_distributed_replicated_graphs() {
            let (offset, count) =
                (options.global_replica_offset(), options.replicated_graph_count());
            let distributed = Derived("enableDistributedReplicatedGraphs");
            put(flags, "target.syncReplicasIndependently", true, distributed);
            put(flags, FIRST_REPLICA, offset, Derived("globalReplicaOffset"));
            put(flags, REPLICA_COUNT, count, Derived("replicatedGraphCount"));
        }

        let rounding = Derived("enableStochasticRounding");
        put(flags, DETERMINISTIC_WORKERS, options.enable_stochastic_rounding(), rounding);

        for (key, value) in options.engine_options() {
            put(flags, key, value, FlagSource::EngineOptions);
        }

        let replicas = options.effective_replication_factor();
        Ok(Self {
            runtime: RuntimeFlags::read(flags)?,
            flags: all,
            target: target.clone(),
            global_replication_factor: replicas.try_into().expect("the options bound their counts"),
        })
    }

    /// Lays the value of `POPLAR_ENGINE_OPTIONS`, which the caller reads, over the flags.
    ///
    /// It is a JSON object of strings. Booleans and numbers are taken as their text, and a blank
    /// value changes nothing.
    pub fn with_overrides(mut self, json: &str) -> Result<Self, EngineOptionsError> {
        let refuse = |cause| EngineOptionsError::BadOverrides { cause };
        let json = json.trim_start_matches('\u{feff}');
        if json.trim().is_empty() {
            return Ok(self);
        }
        let overrides: BTreeMap<String, Value> =
            serde_json::from_str(json).map_err(|error| refuse(error.to_string()))?;
        for (key, value) in overrides {
            let text = match value {
                Value::String(text) => text,
                Value::Bool(_) | Value::Number(_) => value.to_string(),
                _ => return Err(refuse(format!("the value of {key:?} is not a string"))),
            };
            put(&mut self.flags, &key, text, FlagSource::Override);
        }
        Ok(Self { runtime: RuntimeFlags::read(&self.flags)?, ..self })
    }

    /// The machine that the engine is for.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// The replicas over all processes.
    pub fn global_replication_factor(&self) -> u32 {
        self.global_replication_factor
    }

    /// Every flag, in the order of their keys.
    pub fn flags(&self) -> impl ExactSizeIterator<Item = &Flag> {
        self.flags.values()
    }

    /// One flag, if it is set.
    pub fn flag(&self, key: &str) -> Option<&Flag> {
        self.flags.get(key)
    }

    /// The flags that the user gave and the runtime does not read, for a warning.
    pub fn unread_user_flags(&self) -> impl Iterator<Item = &Flag> {
        self.flags().filter(|flag| {
            matches!(flag.source, FlagSource::EngineOptions | FlagSource::Override)
                && !flag.is_read()
        })
    }

    /// The flags as `POPLAR_ENGINE_OPTIONS` takes them: a JSON object of strings, on one line.
    pub fn to_json(&self) -> String {
        self.flags().map(|flag| (flag.key(), flag.value())).collect::<Value>().to_string()
    }

    /// `target.deterministicWorkers` is `true` or `portable`: the plan of micro-batches must not
    /// depend on the number of threads.
    pub fn deterministic_workers(&self) -> bool {
        self.runtime.deterministic_workers
    }

    /// `target.syncMethod`: how idle worker threads wait.
    pub fn sync_method(&self) -> SyncMethod {
        self.runtime.sync_method
    }

    /// `opt.maxCompilationThreads`: the most threads that pack weights or compile kernels.
    /// 0 or unset is `None`.
    pub fn max_compilation_threads(&self) -> Option<usize> {
        Some(self.runtime.max_compilation_threads).filter(|&threads| threads > 0)
    }

    /// `exchange.enablePrefetch`: an accelerator's transfers overlap its arithmetic.
    pub fn prefetch(&self) -> bool {
        self.runtime.prefetch
    }

    /// This process's replicas, if `target.firstRuntimeReplica` or `target.numberRuntimeReplica` is
    /// set. Left out, the first is 0 and the number is the global replication factor.
    pub fn runtime_replicas(&self) -> Option<Range<u32>> {
        let RuntimeFlags { first_replica, replica_count, .. } = self.runtime;
        let first = first_replica.or(replica_count.map(|_| 0))?;
        Some(first..first.saturating_add(replica_count.unwrap_or(self.global_replication_factor)))
    }

    /// Which process this is, and how many there are, if each has as many replicas as this one.
    pub fn rank(&self) -> (usize, usize) {
        let Some(own) = self.runtime_replicas().filter(|own| !own.is_empty()) else {
            return (0, 1);
        };
        let ranks = (self.global_replication_factor as usize / own.len()).max(1);
        ((own.start as usize / own.len()).min(ranks - 1), ranks)
    }
}
