"""Options, sharding plans, devices and the maps of types."""

import copy
import json
import pickle
import subprocess
import sys

import pytest

import declare
import serigraph
from conftest import RELU
from serigraph import SessionOptions, dtypes
from serigraph.sharding import AxisSplit, ShardingPlan, ShardTensorInfo


def test_keywords_attributes_and_files_agree_with_the_command_line():
    options = SessionOptions(enableReplicatedGraphs=True, replicated_graph_count=2)
    options.batchSerializationSettings.factor = 4
    options.weight_tensor_location_settings.location.storage = "OffChip"
    options.engineOptions["target.syncMethod"] = "polling"
    options.outlineThreshold = float("-inf")
    sets = [
        "enableReplicatedGraphs=true",
        "replicatedGraphCount=2",
        "batchSerializationSettings.factor=4",
        "weightTensorLocationSettings.location.storage=OffChip",
        "engineOptions.target.syncMethod=polling",
        "outlineThreshold=-inf",
    ]
    command = [
        sys.executable,
        "-m",
        "serigraph",
        "options",
        "--json",
        *(f"--set={it}" for it in sets),
    ]
    expected = json.loads(subprocess.check_output(command))
    assert options.fingerprint == expected["fingerprint"] != SessionOptions().fingerprint
    assert options.engine_flags() == expected["engine_flags"]
    assert [option._asdict() for option in options.describe()] == expected["effects"]
    assert options.outline_threshold == float("-inf")
    assert (
        options
        == SessionOptions.from_toml(options.to_toml())
        == pickle.loads(pickle.dumps(options))
    )


def test_every_option_takes_what_it_gives():
    options = SessionOptions()
    for option in options.describe():
        *groups, name = option.key.split(".")
        group = options
        for own in groups:
            group = getattr(group, own)
        assert name in dir(group)
        value = getattr(group, name)
        setattr(group, name, value)
        assert getattr(group, name) == value, option.key


@pytest.mark.parametrize(
    "text", ["[a]", "'a'", '"a', " a ", "a,b", "é\N{GRINNING FACE}\\", "true", "{"]
)
def test_text_stays_text(text):
    options = SessionOptions(log_dir=text, row_axes={text: 1}, updatable_named_buffers=[text])
    assert (options.log_dir, dict(options.row_axes)) == (text, {text: 1})
    assert options.updatable_named_buffers == (text,)


def test_a_slip_is_an_error_and_changes_nothing():
    options = SessionOptions(threads=2)
    for name, value in [
        ("thread", 3),
        ("threads", 0),
        ("threads", object()),
        ("virtualGraphMode", "On"),
    ]:
        with pytest.raises(serigraph.OptionsError, match=name):
            setattr(options, name, value)
    assert not hasattr(options, "thread") and options == SessionOptions(threads=2)
    options.threads = None
    assert not options.is_set("threads")
    with pytest.raises(serigraph.OptionsError, match="accumulationFactor"):
        SessionOptions(accumulation_factor=2).validate()


def test_a_session_and_a_copy_leave_options_alone():
    options = SessionOptions(threads=2)
    copy.copy(options).threads = 3
    assert serigraph.Session(RELU, options, threads=1).options.threads == 1
    assert options.threads == 2


def test_the_stubs_of_the_options_are_current():
    assert declare.STUBS.read_text() == declare.stubs(), "run tests/python/declare.py"


def test_a_sharding_plan():
    plan = ShardingPlan("StaticShard")
    plan.insert_info(
        "x", ShardTensorInfo.split("x", "float32", (10, 8), 0, AxisSplit.by_size(10, 4))
    )
    graph = {name: ("int64", (3, size)) for name, size in [("y", 9), ("a", 3), ("b", 3), ("c", 3)]}
    plan.insert_ids("y", ["a", "b", "c"], graph)
    assert (plan.info("x").shard_range(2), plan.info("x").shard_shape(2)) == ((8, 10), (2, 8))
    assert (plan.info("y").axis, plan.ids("y"), plan.total_shards) == (1, ["a", "b", "c"], 3)
    assert not plan.can_loop() and plan.remove("x").name == "x" and plan.can_loop()
    with pytest.raises(serigraph.InputError):
        plan.insert_info("z", ShardTensorInfo.uncut("z", "bool", (), 2))


def test_the_maps_of_types():
    assert (
        dtypes.convert("float16", "numpy", "onnx")
        == dtypes.convert(10, "onnx", "popart")
        == "FLOAT16"
    )
    assert dtypes.convert("FP32", "var", "popart-text") == "FLOAT"
    assert dtypes.members("onnx")["INT64"] == 7
    for refused in [("STRING", "onnx", "numpy"), (99, "onnx", "numpy"), ("bool", "numpy", "phi")]:
        with pytest.raises(serigraph.InputError):
            dtypes.convert(*refused)


def test_the_cpu_is_a_device():
    assert "cpu" in [device.type for device in serigraph.devices()]
