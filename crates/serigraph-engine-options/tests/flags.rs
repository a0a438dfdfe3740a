//! Where flags come from, and what the runtime makes of them.

use std::collections::BTreeMap;

use proptest::collection::btree_map;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serigraph_core::{Capabilities, Target};
use serigraph_engine_options::FlagSource::{self, Derived};
use serigraph_engine_options::{EngineOptions, EngineOptionsError, Flag, SyncMethod};
use serigraph_options::SessionOptions;

fn on_cpu(options: &SessionOptions) -> Result<EngineOptions, EngineOptionsError> {
    EngineOptions::derive(options, &Target::cpu(2, Capabilities::empty()))
}

fn derive(toml: &str) -> EngineOptions {
    on_cpu(&SessionOptions::from_toml(toml).unwrap()).unwrap()
}

fn with_flag(key: &str, value: &str) -> Result<EngineOptions, EngineOptionsError> {
    on_cpu(SessionOptions::default().set_engine_options([(key.into(), value.into())]))
}

#[test]
fn each_flag_names_its_source_and_whether_it_is_read() {
    let engine = derive(
        "enableDistributedReplicatedGraphs = true
         globalReplicationFactor = 4
         globalReplicaOffset = 3
         engineOptions = { debug.allowOutOfMemory = true, target.syncMethod = 'hybrid' }",
    );
    let engine = engine.with_overrides(r#"{"autoReport.all": true}"#).unwrap();
    let flags: Vec<_> =
        engine.flags().map(|f| (f.key(), f.value(), f.source(), f.is_read())).collect();
    let prefetch = Derived("enablePrefetchDatastreams");
    let distributed = Derived("enableDistributedReplicatedGraphs");
    assert_eq!(
        flags,
        [
            ("autoReport.all", "true", FlagSource::Override, false),
            ("debug.allowOutOfMemory", "true", FlagSource::EngineOptions, false),
            ("debug.retainDebugInformation", "false", FlagSource::Default, false),
            ("exchange.enablePrefetch", "true", prefetch, true),
            ("exchange.streamBufferOverlap", "hostRearrangeOnly", prefetch, false),
            ("target.deterministicWorkers", "false", Derived("enableStochasticRounding"), true),
            ("target.firstRuntimeReplica", "3", Derived("globalReplicaOffset"), true),
            ("target.numberRuntimeReplica", "1", Derived("replicatedGraphCount"), true),
            ("target.syncMethod", "hybrid", FlagSource::EngineOptions, true),
            ("target.syncReplicasIndependently", "true", distributed, false),
        ]
    );
    let unread: Vec<_> = engine.unread_user_flags().map(Flag::key).collect();
    assert_eq!(unread, ["autoReport.all", "debug.allowOutOfMemory"]);
    assert_eq!((engine.runtime_replicas(), engine.global_replication_factor()), (Some(3..4), 4));
    assert_eq!((engine.rank(), derive("").rank()), ((3, 4), (0, 1)));
}

#[test]
fn the_replica_count_is_passed_on_even_with_replication_off() {
    let engine = derive("enableDistributedReplicatedGraphs = true\nreplicatedGraphCount = 2");
    assert_eq!(engine.runtime_replicas(), Some(0..2));
    let largest = derive("enableReplicatedGraphs = true\nreplicatedGraphCount = 4294967295");
    assert_eq!(largest.global_replication_factor(), u32::MAX);
}

#[test]
fn accessors_follow_the_flags() {
    let plain = derive("");
    assert!(plain.prefetch() && !plain.deterministic_workers());
    assert_eq!(plain.sync_method(), SyncMethod::Default);
    assert_eq!((plain.max_compilation_threads(), plain.runtime_replicas()), (None, None));

    let unbuffered = derive("enablePrefetchDatastreams = false");
    assert!(!unbuffered.prefetch() && unbuffered.flag("exchange.streamBufferOverlap").is_none());

    let workers = |v| with_flag("target.deterministicWorkers", v).unwrap().deterministic_workers();
    assert_eq!(["true", "True", "portable", "false"].map(workers), [true, true, true, false]);
    let method = |v| with_flag("target.syncMethod", v).unwrap().sync_method();
    assert_eq!(
        ["default", "polling", "hybrid"].map(method),
        [SyncMethod::Default, SyncMethod::Polling, SyncMethod::Hybrid]
    );
    let threads = |v| with_flag("opt.maxCompilationThreads", v).unwrap().max_compilation_threads();
    assert_eq!(["0", "3"].map(threads), [None, Some(3)]);
}

#[test]
fn only_flags_that_are_read_are_checked() {
    assert_eq!(
        with_flag("target.syncMethod", "spin").unwrap_err().to_string(),
        "engineOptions sets `target.syncMethod` to \"spin\"; it takes default, polling or hybrid"
    );
    assert!(with_flag("target.deterministicWorkers", "1").is_err());
    assert!(with_flag("opt.maxCompilationThreads", "-1").is_err());
    assert!(with_flag("exchange.enablePrefetch", "maybe").is_err());

    let past_the_end =
        r#"{"target.firstRuntimeReplica": 4294967295, "target.numberRuntimeReplica": 1}"#;
    assert_eq!(derive("").with_overrides(past_the_end).unwrap().rank(), (0, 1));
    assert!(with_flag("target.firstRuntimeReplica", "first").is_err());
}

#[test]
fn overrides_win_and_are_checked() {
    let engine = with_flag("target.syncMethod", "hybrid").unwrap();
    let overridden = |json| engine.clone().with_overrides(json);
    let polling = overridden("\u{feff}{\"target.syncMethod\": \"polling\"}\r\n").unwrap();
    assert_eq!(polling.sync_method(), SyncMethod::Polling);
    assert_eq!(overridden(" "), Ok(engine.clone()));
    for json in
        ["[]", "{a: 1}", r#"{"a": null}"#, r#"{"a": {"b": "c"}}"#, r#"{"target.syncMethod": 1}"#]
    {
        assert!(overridden(json).unwrap_err().to_string().starts_with("POPLAR_ENGINE_OPTIONS "));
    }
}

#[test]
fn the_json_is_one_object_of_strings() {
    assert_eq!(
        derive("enablePrefetchDatastreams = false").to_json(),
        r#"{"debug.retainDebugInformation":"false","exchange.enablePrefetch":"false","target.deterministicWorkers":"false"}"#
    );
}

fn values(engine: &EngineOptions) -> BTreeMap<String, String> {
    engine.flags().map(|flag| (flag.key().into(), flag.value().into())).collect()
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn user_entries_win_and_change_nothing_else(
        [prefetch, distributed, rounding] in any::<[bool; 3]>(),
        entries in btree_map(
            r"exchange\.streamBufferOverlap|debug\.retainDebugInformation|target\.syncReplicasIndependently|.{0,4}",
            ".{0,4}",
            0..5,
        ),
    ) {
        let mut options = SessionOptions::default();
        options.set_enable_prefetch_datastreams(prefetch).set_enable_stochastic_rounding(rounding);
        let base = on_cpu(options.set_enable_distributed_replicated_graphs(distributed)).unwrap();
        let engine = on_cpu(options.set_engine_options(entries.clone())).unwrap();

        let mut expected = values(&base);
        expected.extend(entries);
        prop_assert_eq!(&values(&engine), &expected);
        prop_assert_eq!(engine.deterministic_workers(), rounding);
        prop_assert_eq!(values(&base.with_overrides(&engine.to_json()).unwrap()), expected);
    }
}
