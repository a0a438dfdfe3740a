"""Models and child processes that several tests use."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

DIGITS = Path(__file__).resolve().parents[1] / "fixtures" / "digits"


def parse(graph):
    header = '<ir_version: 10, opset_import: ["": 21]>'
    return onnx.parser.parse_model(header + graph).SerializeToString()


RELU = parse("g (float[N, 2] x) => (float[N, 2] y) { y = Relu(x) }")

# It takes as many trips as it is told.
LOOP = parse("""
g (int64 trips, float[64, 64] x) => (float[64, 64] y) {
  y = Loop(trips, , x) <body = b (int64 i, bool go, float[64, 64] a) => (bool on, float[64, 64] c) {
    on = Identity(go)
    square = MatMul(a, a)
    c = Tanh(square)
  }>
}""")


@pytest.fixture(scope="session")
def digits():
    return DIGITS / "digits.onnx"


@pytest.fixture(scope="session")
def images():
    return np.load(DIGITS / "held_out.npz")["image"]


@pytest.fixture
def child(tmp_path):
    """Runs a script in a folder that has the two models, and gives what it printed."""
    (tmp_path / "relu.onnx").write_bytes(RELU)
    (tmp_path / "loop.onnx").write_bytes(LOOP)

    def run(code, *launcher, python=sys.executable, env=None):
        (tmp_path / "script.py").write_text(textwrap.dedent(code))
        done = subprocess.run(
            [python, *launcher, "script.py"],
            cwd=tmp_path,
            env=env,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        assert "Traceback" not in done.stderr and "FATAL" not in done.stderr, done.stderr
        return done.stdout.strip()

    return run
