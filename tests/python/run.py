"""Builds the wheel from a source distribution, and tests it in fresh environments.

Other arguments go to pytest, or name the programs to time.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
REPOSITORY, PEERS = FOLDER.parent.parent, FOLDER.parent / "peers"

TOOLS = ["ml_dtypes", "mypy", "onnx", "onnx-ir", "onnxruntime", "pytest", "skl2onnx"]
PROGRAMS = ["fastembed", "magika", "openai", "piper-tts", "rapidocr", "tritonclient[http]"]
VARIABLES = {
    "HF_HUB_CACHE": str(PEERS / ".cache" / "hub"),
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}


def environment(folder: Path, *packages: str | Path) -> Path:
    """The Python of a new environment that has `packages`, at the pinned versions."""
    venv.create(folder, symlinks=True, with_pip=True)
    python, pins = folder / "bin" / "python", PEERS / "constraints.txt"
    subprocess.run(
        [python, "-m", "pip", "install", "--quiet", "--constraint", pins, *packages], check=True
    )
    return python


def build(scratch: Path, is_quick: bool) -> Path:
    python = environment(scratch / "build", "maturin")
    subprocess.run([python, "-m", "maturin", "sdist", "--out", scratch], cwd=REPOSITORY, check=True)
    (source,) = scratch.glob("*.tar.gz")
    settings = ["--config-settings", "build-args=--profile=quick"] if is_quick else []
    subprocess.run(
        [python, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", *settings, source],
        cwd=scratch,
        check=True,
    )
    (wheel,) = scratch.glob("serigraph-*-cp310-abi3-*.whl")
    return wheel


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheel", type=Path, help="take this one, and build none")
    parser.add_argument("--quick", action="store_true", help="build it with little optimisation")
    parser.add_argument(
        "--torch", action="store_true", help="install Silero VAD too, with 6 GB of PyTorch"
    )
    parser.add_argument(
        "--bench", action="store_true", help="time it beside ONNX Runtime, and not test it"
    )
    options, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        wheel = options.wheel or build(scratch, options.quick)
        bare = environment(scratch / "bare", wheel)
        silero = ["silero-vad"] if options.torch else []
        python = environment(scratch / "full", wheel, *TOOLS, *PROGRAMS, *silero)
        tests = ["-m", "pytest", "-p", "no:cacheprovider", str(FOLDER)]
        command = [str(FOLDER / "bench.py")] if options.bench else tests
        variables = os.environ | VARIABLES | {"BARE_PYTHON": str(bare)}
        return subprocess.run([python, *command, *others], cwd=scratch, env=variables).returncode


if __name__ == "__main__":
    sys.exit(main())
