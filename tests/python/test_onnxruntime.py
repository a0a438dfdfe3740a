"""`serigraph.onnxruntime`, held against the real package."""

import json
import logging
import os
import queue
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
import skl2onnx
from sklearn.linear_model import LogisticRegression

import serigraph
import serigraph.onnxruntime as ours
from conftest import LOOP, RELU, parse

X = np.array([[-1, 2]], np.float32)
LAUNCHER = ["-m", "serigraph.onnxruntime"]


def described():
    model = onnx.load_from_string(
        parse("""
        g (float[N, 2] x, int64[?] k, float[2] w) => (float[N, 2] y, int64[?] z, float[N, 2] y)
        <float[2] w = {3, 4}> { y = Mul(x, w) z = Neg(k) }""")
    )
    model.producer_name, model.domain, model.model_version = "tests", "com.example", 7
    model.doc_string, model.graph.doc_string = "A model.", "A graph."
    onnx.helper.set_model_props(model, {"character": "a\nß\n中"})
    return model.SerializeToString()


def classifier(labels):
    fitted = LogisticRegression().fit([[0, 0], [1, 1], [2, 0]], labels)
    return skl2onnx.to_onnx(fitted, X).SerializeToString()


MODEL, FEED = described(), {"x": X, "k": np.array([5])}
SEQUENCE = parse(
    "g (float[1, 2] x) => (seq(float[1, 2]) y) { n = Neg(x) y = SequenceConstruct(x, n) }"
)


def signature(session):
    lists = [session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()]
    return [[(arg.name, arg.type, arg.shape) for arg in own] for own in lists]


def metadata(session):
    names = (
        "custom_metadata_map description domain graph_description graph_name producer_name version"
    )
    return [getattr(session.get_modelmeta(), name) for name in names.split()]


def fixed(ort):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("N", 4)
    return ort.InferenceSession(RELU, options)


def with_initializer(ort):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.float32([7, 8]))
    options.add_initializer("w", value)
    model = parse("g (float[1, 2] x) => (float[1, 2] y) <float[2] w = {3, 4}> { y = Mul(x, w) }")
    return ort.InferenceSession(model, options).run(None, {"x": X})


def terminated(ort):
    options = ort.RunOptions()
    options.terminate = True
    return ort.InferenceSession(RELU).run(None, {"x": X}, options)


def bound(ort):
    session, out = ort.InferenceSession(MODEL), np.zeros((1, 2), np.float32)
    binding = ort.IOBinding(session)
    binding.bind_input("x", "cpu", 0, np.float32, X.shape, X.ctypes.data)
    binding.bind_ortvalue_input("k", ort.OrtValue.ortvalue_from_numpy(FEED["k"]))
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, out.shape, out.ctypes.data)
    session.run_with_iobinding(binding)
    z = binding.get_outputs()[0]
    return [out, *binding.copy_outputs_to_cpu(), z.shape(), z.data_type(), z.element_type()]


def asynchronous(ort):
    options, results = ort.SessionOptions(), queue.SimpleQueue()
    options.intra_op_num_threads = 2
    session, feed = ort.InferenceSession(RELU, options), {"x": X}
    session.run_async(["y"], feed, lambda *given: results.put(list(given)), "data")
    return results.get(timeout=30)


def defaults(options):
    values = {name: getattr(options, name) for name in dir(options) if name[0] != "_"}
    return {
        name: getattr(value, "name", value) for name, value in values.items() if not callable(value)
    }


def providers(session):
    return [
        session.get_providers(),
        session.get_provider_options(),
        session._providers,
        session._model_path,
    ]


def state(ort):
    return ort.capi.onnxruntime_pybind11_state


def undeclared(rows):
    model = onnx.load_from_string(
        parse(f"g (float[{rows}, 3] x) => (y, int64[A] z) {{ y = Transpose(x) z = Shape(x) }}")
    )
    if rows == "N":
        model.graph.output.pop()
    return model.SerializeToString()


def with_allocator(ort):
    memory = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    return ort.create_and_register_allocator(memory, ort.OrtArenaCfg(0, -1, -1, -1))


SCALAR = parse("g (float[1, 2] x, float s) => (float[1, 2] y) { y = Mul(x, s) }")

CASES = {
    "scalar in a shape": lambda ort: [
        ort.InferenceSession(SCALAR).run(None, {"x": X, "s": s}) for s in [X[0, :1], [3]]
    ],
    "undeclared outputs": lambda ort: [
        signature(ort.InferenceSession(undeclared(it))) for it in ["N", 2]
    ],
    "names of a dict": lambda ort: ort.InferenceSession(RELU, {}).run({"y": 0}.keys(), {"x": X}),
    "malformed providers": lambda ort: providers(
        ort.InferenceSession(RELU, None, ["CPUExecutionProvider"], [])
    ),
    "all providers": lambda ort: ort.get_all_providers(),
    "allocator": with_allocator,
    "signature": lambda ort: signature(ort.InferenceSession(MODEL)),
    "metadata": lambda ort: metadata(ort.InferenceSession(MODEL)),
    "all outputs": lambda ort: ort.InferenceSession(MODEL).run(None, FEED),
    "no names": lambda ort: ort.InferenceSession(MODEL).run([], FEED),
    "some outputs": lambda ort: ort.InferenceSession(MODEL).run(("z", "y", "z"), FEED),
    "lists": lambda ort: ort.InferenceSession(MODEL).run(None, {"x": [[1, 2]], "k": [3]}),
    "overridden": lambda ort: ort.InferenceSession(MODEL).run(None, FEED | {"w": X[0]}),
    "missing input": lambda ort: ort.InferenceSession(MODEL).run(None, {"x": X}),
    "unknown input": lambda ort: ort.InferenceSession(MODEL).run(None, FEED | {"q": X}),
    "unknown output": lambda ort: ort.InferenceSession(MODEL).run(["q"], FEED),
    "wrong type": lambda ort: ort.InferenceSession(RELU).run(None, {"x": X.astype(float)}),
    "wrong shape": lambda ort: ort.InferenceSession(RELU).run(None, {"x": X.T}),
    "no file": lambda ort: ort.InferenceSession("missing.onnx"),
    "no model": lambda ort: ort.InferenceSession(b"junk"),
    "no path": lambda ort: ort.InferenceSession(3),
    "string labels": lambda ort: ort.InferenceSession(classifier(["a", "b", "c"])).run(
        None, {"X": X}
    ),
    "integer labels": lambda ort: ort.InferenceSession(classifier([4, 5, 9])).run(None, {"X": X}),
    "label types": lambda ort: signature(ort.InferenceSession(classifier(["a", "b", "c"]))),
    "sequence": lambda ort: ort.InferenceSession(SEQUENCE).run(None, {"x": X}),
    "fixed axis": lambda ort: signature(fixed(ort)),
    "fixed axis missed": lambda ort: fixed(ort).run(None, {"x": X}),
    "initializer": with_initializer,
    "terminated": terminated,
    "binding": bound,
    "asynchronous": asynchronous,
    "session's defaults": lambda ort: defaults(ort.SessionOptions()),
    "run's defaults": lambda ort: defaults(ort.RunOptions()),
    "misspelt option": lambda ort: setattr(ort.SessionOptions(), "threads", 1),
    "unknown entry": lambda ort: ort.SessionOptions().get_session_config_entry("a"),
    "levels": lambda ort: {
        name: int(it) for name, it in ort.GraphOptimizationLevel.__members__.items()
    },
    "providers": lambda ort: providers(
        ort.InferenceSession(RELU, None, ["CPUExecutionProvider"], [{}])
    ),
    "uneven providers": lambda ort: ort.InferenceSession(
        RELU, None, ["CPUExecutionProvider"], [], enable_fallback=0
    ),
    "exceptions": lambda ort: [
        state(ort).InvalidArgument.__name__,
        state(ort).InvalidProtobuf.__name__,
    ],
    "version": lambda ort: ort.__version__,
}


def outcome(case, ort):
    try:
        return case(ort)
    except Exception as error:
        return f"raised {type(error).__name__}"


def assert_same(found, expected):
    if isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, strict=True)
    elif isinstance(expected, list | dict):
        assert type(found) is type(expected) and len(found) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same(found[key], expected[key])
    else:
        assert found == (
            pytest.approx(expected, rel=1e-5) if isinstance(expected, float) else expected
        )


REFUSED = {
    "missing input",
    "unknown input",
    "unknown output",
    "wrong type",
    "wrong shape",
    "no file",
    "no model",
    "no path",
}
REFUSED |= {
    "fixed axis missed",
    "terminated",
    "misspelt option",
    "unknown entry",
    "uneven providers",
}


@pytest.mark.filterwarnings("ignore:the session runs on the CPU")
@pytest.mark.parametrize("name", CASES)
def test_it_does_what_onnx_runtime_does(name):
    expected = outcome(CASES[name], onnxruntime)
    assert str(expected).startswith("raised") == (name in REFUSED), expected
    assert_same(outcome(CASES[name], ours), expected)


def test_a_provider_that_is_lacking_gets_a_warning():
    with pytest.warns(UserWarning, match="'CoreMLExecutionProvider' is not in available"):
        session = ours.InferenceSession(RELU, providers=[("CoreMLExecutionProvider", {"a": 1})])
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert session.run(None, {"x": X})[0].tolist() == [[0, 2]]


def test_the_cuda_provider_asks_for_the_gpu(monkeypatch):
    if ours.get_device() == "GPU":
        pytest.skip("it needs a GPU that fails")
    monkeypatch.setattr(ours._providers, "_has_gpu", lambda: True)
    with pytest.raises(state(ours).EPFail, match=r"(?i)cuda|nvidia"):
        ours.InferenceSession(RELU, providers=["CUDAExecutionProvider"], enable_fallback=0)
    with pytest.warns(UserWarning, match="runs on the CPU"):
        session = ours.InferenceSession(RELU, providers=ours.get_available_providers())
    assert session.get_providers() == ["CPUExecutionProvider"]


@pytest.mark.parametrize("more_bytes", [0, 1 << 20])
def test_the_model_file_may_be_overwritten(tmp_path, digits, images, more_bytes):
    path, model = tmp_path / "model.onnx", onnx.load(digits)
    model.doc_string = " " * more_bytes
    onnx.save(model, path)
    session = ours.InferenceSession(path)
    path.write_bytes(RELU)
    expected = onnxruntime.InferenceSession(digits).run(None, {"image": images})
    np.testing.assert_allclose(session.run(None, {"image": images}), expected, atol=1e-4)
    assert session._model_path == str(path)


def test_external_data_is_found_and_saved(tmp_path, digits, images):
    onnx.save(onnx.load(digits), tmp_path / "a.onnx", save_as_external_data=True)
    options = ours.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "b.onnx")
    found = ours.InferenceSession(tmp_path / "a.onnx", options).run(None, {"image": images})
    expected = onnxruntime.InferenceSession(tmp_path / "b.onnx").run(None, {"image": images})
    np.testing.assert_allclose(found, expected, atol=1e-4)

    options.optimized_model_filepath = str(tmp_path / "b.ort")
    with pytest.raises(state(ours).NotImplemented, match="ort format"):
        ours.InferenceSession(tmp_path / "a.onnx", options)
    options = ours.SessionOptions()
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(tmp_path)
    )
    session = ours.InferenceSession((tmp_path / "a.onnx").read_bytes(), options)
    np.testing.assert_array_equal(session.run(None, {"image": images}), found)


def test_small_models_hold_no_descriptors(child):
    code = """
        import resource, serigraph.onnxruntime as ort
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        print(len([ort.InferenceSession("relu.onnx") for _ in range(100)]))
    """
    assert child(code) == "100"


def test_terminate_stops_a_run_in_progress():
    options = ours.RunOptions()
    threading.Timer(0.2, setattr, [options, "terminate", True]).start()
    with pytest.raises(state(ours).Fail):
        ours.InferenceSession(LOOP).run(
            None, {"trips": 10**12, "x": np.eye(64, dtype="f")}, options
        )


def test_a_setting_with_no_effect_is_in_the_debug_log(caplog):
    options = ours.SessionOptions()
    with caplog.at_level(logging.DEBUG, "serigraph"):
        options.intra_op_num_threads, options.enable_mem_pattern = 1, False
        options.add_session_config_entry("session.use_env_allocators", "1")
    first, second = caplog.messages
    assert "enable_mem_pattern" in first and "session.use_env_allocators" in second
    assert (options.intra_op_num_threads, options.enable_mem_pattern) == (1, False)


@pytest.mark.parametrize("way", ["entry", "variable", "file"])
def test_a_budget_reaches_the_session(way, monkeypatch, tmp_path):
    options = ours.SessionOptions()
    if way == "entry":
        options.add_session_config_entry("serigraph.memory", "1KiB")
    elif way == "variable":
        monkeypatch.setenv("SERIGRAPH_MEMORY", "1KiB")
    else:
        (tmp_path / "options.toml").write_bytes(b'\xef\xbb\xbfmemory = "1KiB"\r\n')
        monkeypatch.setenv("SERIGRAPH_OPTIONS", str(tmp_path / "options.toml"))
    with pytest.raises(state(ours).Fail, match="memory"):
        ours.InferenceSession(RELU, options).run(None, {"x": X})


def test_profiling_writes_a_trace(tmp_path):
    options = ours.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "run")
    session = ours.InferenceSession(RELU, options)
    session.run(None, {"x": X})
    with open(session.end_profiling()) as trace:  # noqa: PTH123
        assert json.load(trace)["traceEvents"]


WHOSE = """
    import importlib.metadata, multiprocessing, sys
    {install}
    sys.path.insert(0, "vendored")
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

    def whose():
        return onnxruntime.InferenceSession.__module__.split(".")[0]

    if __name__ == "__main__":
        print(whose(), InvalidArgument.__module__.split(".")[0])
        print(importlib.metadata.version("onnxruntime"))
        for method in ["fork", "spawn", "forkserver"]:
            with multiprocessing.get_context(method).Pool(1) as pool:
                print(pool.apply(whose))
"""


@pytest.mark.parametrize("has_real", [True, False])
@pytest.mark.parametrize("way", ["script", "install"])
def test_the_import_gives_serigraph_in_children_too(child, way, has_real, tmp_path):
    (tmp_path / "vendored").mkdir()
    (tmp_path / "vendored" / "onnxruntime.py").write_text("raise SystemExit('another runtime')")
    python = {} if has_real else {"python": os.environ["BARE_PYTHON"]}
    install = "if __name__ == '__main__': import serigraph.onnxruntime as ours; ours.install()"
    code = WHOSE.format(install=install if way == "install" else "")
    printed = child(code, *(LAUNCHER if way == "script" else []), **python)
    assert printed.split() == ["serigraph", "serigraph", ours.__version__, *["serigraph"] * 3]


def test_a_module_gets_its_arguments_and_its_own_children_get_serigraph(child, tmp_path):
    (tmp_path / "tool.py").write_text(
        "import subprocess, sys\n"
        "print(__name__, sys.argv[1:], flush=True)\n"
        "subprocess.run([sys.executable, '-c', 'import onnxruntime as o; print(o.__name__)'])\n"
    )
    printed = child("", *LAUNCHER, "-m", "tool", "--flag")
    assert printed.splitlines() == ["__main__ ['--flag', 'script.py']", "serigraph.onnxruntime"]


def test_a_scripts_main_module_outlasts_its_last_line(child):
    code = """
        import pickle, sys, threading
        class Own:
            pass
        def later():
            print(type(pickle.loads(pickle.dumps(Own()))), sys.argv)
        threading.Timer(0.2, later).start()
    """
    assert child(code, *LAUNCHER) == "<class '__main__.Own'> ['script.py']"


def test_installing_too_late_is_an_error():
    with pytest.raises(serigraph.Error, match="already imported"):
        ours.install()


def test_the_real_packages_tools_stay_reachable(child, digits):
    code = f"""
        import sys, numpy as np, onnxruntime
        from onnxruntime import quantization, transformers
        from onnxruntime.quantization.matmul_nbits_quantizer import quantize_matmul_4bits

        class Reader(quantization.CalibrationDataReader):
            feeds = iter([{{"image": np.ones((2, 1, 8, 8), np.float32)}}])
            def get_next(self):
                return next(self.feeds, None)

        quantization.quantize_static({str(digits)!r}, "small.onnx", Reader())
        session = onnxruntime.InferenceSession("small.onnx")
        print(session.run(None, {{"image": np.ones((2, 1, 8, 8), np.float32)}})[0].shape)
        print(quantization.__name__, hasattr(onnxruntime, "ModelCompiler"))
    """
    assert child(code, *LAUNCHER).splitlines()[-2:] == ["(2, 10)", "onnxruntime.quantization False"]
