//! Each crate depends only on the layers below it, the foundation stays light, and a crate's
//! top-level modules form no circle.

mod circles;

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

/// Each crate, lowest first, and the crates of ours that it may use.
const LAYERS: [(&str, &str); 21] = [
    ("serigraph-core", ""),
    ("serigraph-options", "core"),
    ("serigraph-engine-options", "core options"),
    ("serigraph-graph", "core"),
    ("serigraph-sharding", "core options graph"),
    ("serigraph-device", "core options engine-options graph sharding"),
    ("serigraph-onnx", "core graph"),
    ("serigraph-train", "core options graph"),
    ("serigraph-cpu", "core options engine-options graph sharding device"),
    ("serigraph-cuda", "core options engine-options graph sharding device"),
    ("serigraph-compiler", "core options engine-options graph sharding device train"),
    (
        "serigraph-runtime",
        "core options engine-options graph sharding device onnx train cpu cuda compiler",
    ),
    (
        "serigraph-cluster",
        "core options engine-options graph sharding device onnx compiler runtime",
    ),
    (
        "serigraph-trainer",
        "core options graph sharding device onnx train cpu compiler runtime cluster",
    ),
    ("serigraph-report", "core options graph sharding device compiler runtime"),
    (
        "serigraph",
        "core options engine-options graph sharding device onnx train cpu cuda compiler runtime cluster trainer report",
    ),
    ("serigraph-io", "serigraph"),
    ("serigraph-tasks", "runtime cluster serigraph io"),
    ("serigraph-server", "runtime serigraph tasks"),
    ("serigraph-cli", "train runtime cluster serigraph io tasks server"),
    ("serigraph-python", "runtime serigraph io tasks cli"),
];

/// The five foundation crates, and the graph that two of them use.
const FOUNDATION: usize = 6;

/// All that they may use from outside: no kernels, protobuf, threads or command line.
const LIGHT: &str = "bitflags blake3 bytemuck fastrand foldhash half jsonc-parser libm memmap2 ndarray pastey rustix serde serde_json smallvec strsim tempfile thiserror toml tracing";

fn violations(package: &Value) -> Vec<String> {
    let name = package["name"].as_str().unwrap();
    let Some(layer) = LAYERS.iter().position(|(known, _)| *known == name) else {
        return vec![format!("{name} has no layer")];
    };
    let mut violations = Vec::new();
    for dependency in package["dependencies"].as_array().unwrap() {
        let used = dependency["name"].as_str().unwrap();
        let listed =
            |list: &str| list.split(' ').any(|item| item == used.trim_start_matches("serigraph-"));
        let allowed = match used.starts_with("serigraph") {
            true => listed(LAYERS[layer].1),
            false => layer >= FOUNDATION || dependency["kind"] == "dev" || listed(LIGHT),
        };
        if !allowed {
            violations.push(format!("{name} may not depend on {used}"));
        }
    }
    violations
}

#[test]
fn the_workspace_keeps_its_layers() {
    let mut cargo = Command::new(env!("CARGO"));
    let output =
        cargo.args(["metadata", "--format-version=1", "--no-deps", "--offline"]).output().unwrap();
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let packages = metadata["packages"].as_array().unwrap();
    let products: Vec<_> =
        packages.iter().filter(|package| package["name"] != env!("CARGO_PKG_NAME")).collect();
    assert_eq!(
        products.iter().flat_map(|package| violations(package)).collect::<Vec<_>>(),
        [""; 0]
    );
    assert_eq!(products.len(), LAYERS.len());
}

#[test]
fn an_upward_or_heavy_dependency_is_caught() {
    let dependencies = json!([
        { "name": "serigraph-core", "kind": null },
        { "name": "serigraph-device", "kind": "dev" },
        { "name": "prost", "kind": null },
        { "name": "proptest", "kind": "dev" },
    ]);
    assert_eq!(
        violations(&json!({ "name": "serigraph-sharding", "dependencies": dependencies })),
        [
            "serigraph-sharding may not depend on serigraph-device",
            "serigraph-sharding may not depend on prost"
        ]
    );
}

#[test]
fn no_crate_has_a_circle_of_modules() {
    let circles = LAYERS.iter().flat_map(|(name, _)| {
        let src = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../crates/{name}/src"));
        let found = circles::circles(&|path| fs::read_to_string(src.join(path)).ok());
        found.into_iter().map(move |circle| format!("{name}: {circle}"))
    });
    assert_eq!(circles.collect::<Vec<_>>(), [""; 0]);
}
