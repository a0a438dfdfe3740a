"""`Session` and `Trainer`."""

import html
import json
import pickle
import re
import threading

import numpy as np
import onnxruntime
import pytest

import serigraph
from conftest import RELU, parse

SCALED = parse("g (float[N] x) => (float[N] y) <float[1] w = {2}> { y = Mul(x, w) }")


def test_it_agrees_with_onnx_runtime_in_a_budget(digits, images):
    (expected,) = onnxruntime.InferenceSession(digits).run(None, {"image": images})
    session = serigraph.Session(digits, memory="8MiB", threads=2)
    np.testing.assert_allclose(session.run({"image": images})["logits"], expected, atol=1e-4)
    assert session.plan(images).peak_bytes <= 8 << 20


def test_it_describes_its_model():
    session = serigraph.Session(RELU)
    assert session.inputs == [serigraph.TensorSpec("x", "float32", ("N", 2))]
    assert session.outputs == [serigraph.TensorSpec("y", "float32", ("N", 2))]
    assert (session.metadata.graph_name, session.metadata.opsets) == ("g", {"ai.onnx": 21})


@pytest.mark.parametrize(
    ("model", "keywords", "error"),
    [
        ("missing.onnx", {}, FileNotFoundError),
        (b"<html>", {}, serigraph.NotAModelError),
        (parse("g (float x) => (float y) { y = Unheard(x) }"), {}, serigraph.UnsupportedError),
        (RELU, {"thread": 2}, serigraph.OptionsError),
        (RELU, {"device": "abacus"}, serigraph.OptionsError),
        (RELU, {"memory": 1, "largest": {"N": 9}}, serigraph.BudgetError),
        ("hf:no-owner", {}, serigraph.DownloadError),
        (3, {}, TypeError),
    ],
)
def test_a_refusal_has_its_type(model, keywords, error):
    with pytest.raises(error):
        serigraph.Session(model, **keywords)


def test_a_plan_is_text_data_and_a_page(tmp_path):
    path = tmp_path / '"><script>.onnx'
    path.write_bytes(RELU)
    plan = serigraph.Session(path).plan(N=1000)
    assert "1000 rows" in str(plan) and plan.to_dict()["rows"] == 1000
    (page,) = re.fullmatch(
        r'<iframe [^<>]* srcdoc="([^"<>]*)"></iframe>', plan._repr_html_()
    ).groups()
    assert html.unescape(page) == plan.to_html() and "<script>" not in plan.to_html()
    with pytest.raises(serigraph.InputError, match="the named axes are: N"):
        serigraph.Session(path).plan(rows=3)


def test_an_export_opens_with_its_options(digits, images, tmp_path):
    session, path = serigraph.Session(digits, micro_batch_size=2), tmp_path / "digits.serigraph"
    session.export(path, images[:4])
    loaded = serigraph.Session(path)
    assert loaded.options.micro_batch_size == 2 and loaded.outputs == session.outputs
    assert (loaded.run(images[:4])["logits"] == session.run(images[:4])["logits"]).all()
    with pytest.raises(serigraph.InputError, match="open shape"):
        session.export(path)
    with pytest.raises(serigraph.InputError, match="must end in"):
        session.export(tmp_path / "digits.onnx", images[:4])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"enable_prefetch_datastreams": False},
        {"default_buffering_depth": 4, "rearrange_anchors_on_host": False},
    ],
)
def test_a_stream_keeps_its_order_and_the_values_of_a_reused_buffer(options):
    def items():
        buffer = np.zeros(3, np.float32)
        for number in range(20):
            buffer[:] = number
            yield buffer[: 1 + number % 3]
        raise KeyError("the producer's own")

    found = []
    with pytest.raises(KeyError, match="producer's own"):
        for outputs in serigraph.Session(SCALED, **options).stream(items()):
            found.append(outputs["y"].tolist())
    assert found == [[2 * number] * (1 + number % 3) for number in range(20)]


def test_a_stream_reads_ahead_but_waits_for_no_later_item():
    asked, answered = threading.Event(), threading.Event()

    def items():
        yield [1]
        asked.set()
        assert answered.wait(30)
        yield [2]

    stream = serigraph.Session(SCALED).stream(items())
    assert next(stream)["y"] == 2 and asked.wait(30)
    answered.set()
    assert [outputs["y"] for outputs in stream] == [4]


def test_a_profile_adds_up_runs(digits, images, tmp_path):
    session, profile = serigraph.Session(digits), serigraph.Profile()
    for _ in range(3):
        session.run(images[:1], profile=profile)
    assert profile.to_dict()["runs"] == 3 and "Conv" in str(profile)
    profile.save_trace(tmp_path / "trace.json")
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_replaced_weights_are_used_and_never_dropped_by_pickling():
    session = serigraph.Session(SCALED, constant_weights=False)
    assert pickle.loads(pickle.dumps(session)).run([1])["y"] == 2
    session.replace_weights({"w": np.array([5], np.float32)})
    assert session.run([1])["y"] == 5
    with pytest.raises(TypeError, match="replaced weights"):
        pickle.dumps(session)


def test_a_random_state_repeats_draws():
    model = parse("g (float[9] x) => (float[9] y) { y = RandomUniformLike(x) }")
    session = serigraph.Session(model, enable_load_and_offload_rng_state=True)
    state, first, second = session.random_state, *(session.run([0] * 9)["y"] for _ in range(2))
    session.random_state = state
    assert (session.run([0] * 9)["y"] == first).all() and (first != second).any()


def test_sessions_share_an_executors_budget(digits):
    executor = serigraph.Executor(threads=2, memory="1KiB")
    with pytest.raises(serigraph.BudgetError):
        serigraph.Session(digits, executor=executor).plan()


def test_a_reference_is_found_on_the_hub():
    session = serigraph.Session("hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx", memory="64MiB")
    outputs = session.run({spec.name: [[1, 1, 1]] for spec in session.inputs})
    assert outputs["last_hidden_state"].shape == (1, 3, 384)


def test_a_trainer_learns_resumes_and_saves(digits, images, tmp_path):
    def trainer():
        return serigraph.Trainer(
            digits, serigraph.Optimizer("adamw", 1e-2), new_head=2, train_only="head.*"
        )

    x = images[:64]
    odd = serigraph.Session(digits).run(x)["logits"].argmax(1) % 2
    first = trainer()
    assert first.plan(x, odd).peak_bytes > 0
    losses = [first.step(x, odd).loss for _ in range(30)]
    assert losses[-1] < losses[0] / 2
    first.checkpoint(tmp_path / "run.safetensors", {"epoch": "1"})
    second = trainer()
    assert second.resume(tmp_path / "run.safetensors") == {"epoch": "1"} and second.steps == 30
    assert second.step(x, odd.tolist()) == first.step({"image": x}, odd)

    first.learning_rate, before = 0, first.weight("head.weight")
    first.step(x, odd)
    assert (first.weight("head.weight") == before).all()
    first.save(tmp_path / "odd.onnx")
    (logits,) = onnxruntime.InferenceSession(tmp_path / "odd.onnx").run(None, {"image": x})
    assert first.evaluate(x, odd).accuracy == (logits.argmax(1) == odd).mean()
    with pytest.raises(serigraph.InputError, match="must end in"):
        first.checkpoint(tmp_path / "odd.onnx")
    with pytest.raises(serigraph.InputError, match="class 7"):
        first.step(x, odd * 7)
