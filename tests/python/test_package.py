"""What installing gives: the command, the stubs, the docstrings, and the manual's examples."""

import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import serigraph
import serigraph.onnxruntime
from conftest import DIGITS

REPOSITORY = Path(__file__).resolve().parents[2]


def command(*arguments):
    program = Path(os.environ["BARE_PYTHON"]).with_name("serigraph")
    return subprocess.run([program, *arguments], capture_output=True, text=True)


def test_it_needs_only_numpy_and_never_takes_onnx_runtimes_name(child):
    code = """
        import importlib.metadata, importlib.util, serigraph
        print(importlib.metadata.requires("serigraph"), importlib.util.find_spec("onnxruntime"))
        print(serigraph.Session("relu.onnx").run([[-1, 2]])["y"].tolist(), serigraph.__file__)
    """
    printed = child(code, python=os.environ["BARE_PYTHON"])
    assert (
        printed.startswith("['numpy>=1.23'] None\n[[0.0, 2.0]]") and str(REPOSITORY) not in printed
    )


def test_the_command_runs_and_keeps_its_exit_statuses(digits, images, tmp_path):
    assert (
        command(
            "run", digits, "-i", DIGITS / "held_out.npz", "-o", tmp_path / "out.npz", "--no-cache"
        ).returncode
        == 0
    )
    expected = serigraph.Session(digits).run(images)["logits"]
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["logits"], expected)
    assert [command(*own).returncode for own in [["run", "missing.onnx"], ["--unheard"]]] == [1, 2]
    assert command("--version").stdout == f"serigraph {serigraph.__version__}\n"


def test_the_commands_least_budget_covers_the_interpreter(digits):
    run = ["bench", digits, "--no-cache", "--json", "--memory"]
    budget = int(re.search(r"would do is (\d+) bytes", command(*run, "1MiB").stderr)[1])
    assert json.loads(command(*run, str(budget)).stdout)["measured_peak_bytes"] <= budget


@pytest.mark.parametrize(
    "module", [serigraph, serigraph.dtypes, serigraph.sharding, serigraph.onnxruntime]
)
def test_everything_public_has_a_docstring(module):
    for name in module.__all__:
        item = getattr(module, name)
        members = vars(item).items() if inspect.isclass(item) else []
        for own in [item, *(member for key, member in members if key[0] != "_")]:
            if inspect.isclass(own) or inspect.isroutine(own) or isinstance(own, property):
                assert inspect.getdoc(own), f"{name}: {own}"


def test_the_stubs_match_the_extension():
    subprocess.run([sys.executable, "-m", "mypy.stubtest", "serigraph._native"], check=True)


def test_a_type_checker_knows_the_options(tmp_path):
    lines = [
        "import serigraph",
        "options = serigraph.SessionOptions(threads=2, virtualGraphMode='Auto')",
        "options.batchSerializationSettings.factor = 2",
        "serigraph.Session('model.onnx', options, memory='1GiB').run({'x': [1]})",
        "serigraph.Session('model.onnx', threads='many')",
        "options.thread = 2",
    ]
    (tmp_path / "use.py").write_text("\n".join(lines))
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "use.py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert re.findall(r"use.py:(\d+): error", checked.stdout) == ["5", "6"], checked.stdout


@pytest.mark.parametrize(
    "page", ["README.md", "docs/guides/python.md", "docs/guides/from-onnx-runtime.md"]
)
def test_the_manuals_examples_run(page, child, tmp_path):
    shutil.copytree(DIGITS, tmp_path / "tests" / "fixtures" / "digits")
    examples = re.findall(r"```python\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)
    assert examples
    child("\n".join(examples))
