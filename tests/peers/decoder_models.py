"""The folders of the decoders that are compared, as each exporter writes them."""

import shutil
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

import environment
import models

SOURCES = {
    "smollm-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
    "flan-t5": "google/flan-t5-small",
    "whisper-tiny": "openai/whisper-tiny",
}
TASKS = {
    "flan-t5": "text2text-generation-with-past",
    "whisper-tiny": "automatic-speech-recognition-with-past",
}


def snapshot(source: str) -> str:
    patterns = ["*.json", "*.txt", "*.model", "model.safetensors"]
    return snapshot_download(SOURCES[source], allow_patterns=patterns, ignore_patterns="*/*")


def folder(source: str, form: str) -> Path:
    """`form` is `optimum`, or a precision of onnxruntime-genai's builder: `int4` or `fp32`."""
    path = models.DOWNLOADS / f"{source}-{form}"
    if path.exists():
        return path
    # An interrupted run must not be taken for a finished one.
    unfinished = path.with_suffix(".partial")
    shutil.rmtree(unfinished, ignore_errors=True)
    command: list[str | Path]
    if form == "optimum":
        task = TASKS.get(source, "text-generation-with-past")
        command = [environment.install("optimum"), "-m", "optimum.exporters.onnx"]
        command += ["-m", snapshot(source), "--task", task, unfinished]
    else:
        command = [environment.install("genai"), "-m", "onnxruntime_genai.models.builder"]
        command += ["-i", snapshot(source), "-o", unfinished, "-p", form, "-e", "cpu"]
        command += ["-c", environment.CACHE / "builder", "--extra_options", "hf_token=false"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return unfinished.replace(path)
