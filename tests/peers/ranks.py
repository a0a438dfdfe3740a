"""Measures two MPI ranks of one thread each beside one such process, on MiniLM."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

import inputs
from bench import Settings, against, print_header, print_row
from inputs import Batch
from models import MODELS
from runtimes import Arguments, RunError, Runtime

BATCH = Batch(32, 128)
LEAST_INFERENCE_SPEED_UP = 1.8
LEAST_TRAINING_SPEED_UP = 1.6
CLASSES = 4
RUNS = 3
"""The timed runs of a turn, or its steps after the first."""
TOLERANCE = 1e-4

Turn = Callable[[Runtime], float]


def on_two_ranks(ours: Runtime) -> Runtime:
    """Over shared memory, with nothing on the network but loopback."""
    mpirun = ["mpirun", "-n", "2", "--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
    mpirun += ["--mca", "plm", "isolated", "--mca", "oob_tcp_if_include", "lo"]
    mpirun += ["--allow-run-as-root"] if os.geteuid() == 0 else []
    return replace(ours, command=[*mpirun, *ours.command])


def inference(both: Sequence[Runtime], scratch: Path) -> Turn:
    model, data = MODELS["minilm"].file(), scratch / "batch.npz"
    inputs.save(data, MODELS["minilm"].inputs(BATCH))
    one, two = (runtime.run(model, data, ["--threads", "1"]) for runtime in both)
    if not all(np.allclose(one[name], two[name], rtol=0, atol=TOLERANCE) for name in one):
        raise RunError("two ranks give other outputs than one process")
    job: Arguments = ["bench", model, "-i", data, "--runs", str(RUNS), "--threads", "1", "--json"]
    return lambda runtime: float(json.loads(runtime.call(job))["median_ms"])


def training(scratch: Path) -> Turn:
    rows = replace(BATCH, rows=BATCH.rows * (1 + RUNS))
    inputs.save(scratch / "data.npz", MODELS["minilm"].inputs(rows))
    np.save(scratch / "targets.npy", rows.generator().integers(CLASSES, size=rows.rows))
    job: Arguments = [
        *("train", MODELS["minilm"].file(), "--new-head", str(CLASSES)),
        *("-i", scratch / "data.npz", "--target", scratch / "targets.npy"),
        *("--loss", "cross-entropy", "--optimizer", "adamw", "--lr", "2e-5"),
        *("--batch", str(BATCH.rows), "--epochs", "1", "--threads", "1"),
        *("-o", scratch / "trained.onnx", "--json"),
    ]
    losses: list[list[float]] = []

    def turn(runtime: Runtime) -> float:
        report = json.loads(runtime.call(job))
        losses.append(report["losses"])
        if not np.allclose(losses[0], losses[-1], rtol=0, atol=TOLERANCE):
            raise RunError(f"the losses {losses[-1]} differ from the first turn's {losses[0]}")
        return float(median(report["step_ms"][1:]))

    return turn


def measure(name: str, turn: Turn, both: Sequence[Runtime], rounds: int, least: float) -> None:
    """The turns alternate, so that a busy spell slows both alike."""
    times: list[list[float]] = [[], []]
    for number in range(rounds):
        for side in (number % 2, 1 - number % 2):
            times[side].append(turn(both[side]))
    one, two = map(median, times)
    by_round = [alone / shared for alone, shared in zip(*times, strict=True)]
    speed_up = [f"{one / two:.2f}", against(one / two, least)]
    spread = f"{min(by_round):.2f} to {max(by_round):.2f}"
    print_row([name, str(BATCH), f"{one:.4g}", f"{two:.4g}", *speed_up, spread])


def compare(ours: Runtime, settings: Settings, scratch: Path) -> None:
    both = [ours, on_two_ranks(ours)]
    jobs = [
        ("Inference", inference(both, scratch), LEAST_INFERENCE_SPEED_UP),
        ("An AdamW step", training(scratch), LEAST_TRAINING_SPEED_UP),
    ]
    header = ["MiniLM", "Rows×tokens", "One rank ms", "Two ranks ms", "Ratio", "Target", "By round"]
    print_header(header, [ours], replace(settings, threads=1))
    for name, turn, least in jobs:
        measure(name, turn, both, settings.rounds, least)
    print("\nTimes are medians. Those of two ranks include all that passes between them.")
