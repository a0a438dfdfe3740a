"""Serigraph's `run`, `bench` and `--version` spellings, for a runtime that Python drives.

It imports nothing that it can do without, because its peak memory is measured.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
Load = Callable[[str, Arrays, int], tuple[list[str], Callable[[], Iterable[NDArray[Any]]]]]
"""From a model's path, its inputs and a thread count: the outputs' names, and one run."""

WARM_UP_RUNS = 2
SETTLE_SECONDS = 0.1
"""A runtime's threads spin for a while after a run, which would slow the next one's turn."""


def milliseconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return 1000 * (time.perf_counter() - start)


def peak_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def plain(output: NDArray[Any] | list[dict[object, float]]) -> NDArray[Any]:
    """An output as Serigraph saves it: maps as a matrix, and strings of one width."""
    if isinstance(output, list):
        return np.array([list(row.values()) for row in output], np.float32)
    return output.astype(str) if output.dtype == object else output


def main(version: str, load: Load) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--version", action="version", version=version)
    parser.add_argument(
        "job",
        choices=["run", "bench", "turns"],
        help="turns: bench once for each line of standard input, which holds a number of runs",
    )
    parser.add_argument("model")
    parser.add_argument("-i", dest="input", required=True)
    parser.add_argument("-o", dest="output")
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--each", nargs="+", default=[])
    parser.add_argument("--json", action="store_true", help="bench always prints JSON")
    arguments = parser.parse_args()

    inputs = dict(np.load(arguments.input))
    start = time.perf_counter()
    names, run = load(arguments.model, inputs, arguments.threads)
    load_ms = 1000 * (time.perf_counter() - start)
    if arguments.job == "run":
        np.savez(
            arguments.output, allow_pickle=False, **dict(zip(names, map(plain, run()), strict=True))
        )
        return
    warm_ups = [milliseconds(run) for _ in range(WARM_UP_RUNS)]
    if arguments.each:
        times = []
        for file in arguments.each:
            inputs.update(np.load(file))
            times.append(milliseconds(run))
        print(json.dumps({"mean_ms": statistics.mean(times), "measured_peak_bytes": peak_bytes()}))
        return
    for runs in map(int, sys.stdin) if arguments.job == "turns" else [arguments.runs]:
        report = {
            "median_ms": statistics.median(
                [milliseconds(run) for _ in range(runs)] or warm_ups[1:]
            ),
            "first_ms": load_ms + warm_ups[0],
            "peak_bytes": peak_bytes(),
        }
        time.sleep(SETTLE_SECONDS)
        print(json.dumps(report), flush=True)
