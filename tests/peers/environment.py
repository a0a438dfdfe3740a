"""The virtual environment that the project's Python runs in. Needs only the standard library.

`python3 environment.py GROUP ARGUMENT...` installs a group of packages, then runs the
environment's Python with the arguments.
"""

import argparse
import os
import subprocess
import sys
import venv
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

FOLDER = Path(__file__).resolve().parent
REPOSITORY = FOLDER.parent.parent
CACHE = FOLDER / ".cache"

COMPARE = ["huggingface_hub", "numpy", "onnx", "onnxruntime", "sympy", "tokenizers"]
GROUPS = {
    "classical": [*COMPARE, "lightgbm", "onnxmltools", "scikit-learn", "skl2onnx", "xgboost-cpu"],
    "compare": COMPARE,
    "genai": [*COMPARE, "onnx-ir", "onnxruntime-genai", "requests", "torch", "transformers"],
    "lint": [*COMPARE, "mypy", "ruff"],
    "nvrtc": ["nvidia-cuda-nvrtc"],
    "openvino": ["openvino"],
    "optimum": ["huggingface_hub", "optimum", "optimum-onnx", "tokenizers", "transformers"],
    "paddle": ["packaging", "paddle2onnx", "paddlepaddle", "setuptools"],
    "peft": [*COMPARE, "peft", "torch", "transformers"],
    "sentences": [*COMPARE, "onnxscript", "sentence-transformers"],
    "speech": [*COMPARE, "piper-tts", "scipy", "soundfile", "transformers"],
    "torch": [*COMPARE, "onnxscript", "scikit-learn", "timm", "torch", "transformers"],
}
VARIABLES = {
    "HF_HUB_CACHE": str(CACHE / "hub"),
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}


def install(group: str) -> Path:
    """Gives the Python that has a group of packages at the pinned versions, installing them."""
    # These need older packages than the rest, so they have environments of their own.
    suffix = f"-{group}" if group in ("optimum", "paddle") else ""
    folder, constraints = CACHE / f"venv{suffix}", FOLDER / f"constraints{suffix}.txt"
    python = folder / "bin" / "python"
    if not python.exists():
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
    receipt = folder / f"{group}.installed"
    wanted = f"{GROUPS[group]}\n{constraints.read_text()}"
    if receipt.exists() and receipt.read_text() == wanted:
        return python
    print(f"Installing {', '.join(GROUPS[group])}", file=sys.stderr)
    pip = [str(python), "-m", "pip", "install", "--quiet", "--constraint", str(constraints)]
    if group == "openvino":
        # It runs with NumPy alone, which `compare` has. Its other dependency is its telemetry.
        pip.append("--no-deps")
    if group == "optimum":
        # It borrows PyTorch and its other dependencies from the main environment.
        install("genai")
        own, main = (next(each.glob("lib/*/site-packages")) for each in (folder, CACHE / "venv"))
        (own / "main.pth").write_text(f"{main}\n")
        pip.append("--no-deps")
    if subprocess.run([*pip, *GROUPS[group]]).returncode != 0:
        sys.exit(f"pip could not install the versions in {constraints}; they need Python 3.11+")
    receipt.write_text(wanted)
    return python


def enter(group: str, arguments: Sequence[str]) -> NoReturn:
    """Replaces this process with the environment's Python."""
    python = install(group)
    os.execve(python, [str(python), *arguments], os.environ | VARIABLES)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=GROUPS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    enter(options.group, options.arguments)
