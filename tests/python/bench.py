"""Times whole programs, a call and the import, beside ONNX Runtime. It needs GNU `time`."""

import re
import subprocess
import sys
import tempfile
import time
import timeit
from itertools import product
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime

import jobs
import serigraph
import serigraph.onnxruntime

ROUNDS, SCALE = 5, 10


def whole_job(name: str, on_serigraph: bool, folder: Path) -> tuple[float, float]:
    """The seconds and the peak MiB of one process."""
    peak, start = folder / "peak", time.perf_counter()
    command = ["time", "-f", "%M", "-o", str(peak), *jobs.command(name, on_serigraph, folder)]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start, int(peak.read_text()) / 1024


def programs(names: list[str], folder: Path) -> None:
    print("| Program | Serigraph s | ONNX Runtime s | Ratio | Serigraph MiB | ONNX Runtime MiB |")
    print("|-|-:|-:|-:|-:|-:|")
    for name in filter(jobs.can_run, names):
        turns: dict[bool, list[tuple[float, float]]] = {True: [], False: []}
        for number in range(ROUNDS):
            found = {}
            for on_serigraph in [number % 2 == 0, number % 2 == 1]:
                turns[on_serigraph].append(whole_job(name, on_serigraph, folder))
                found[on_serigraph] = jobs.results(folder)
            jobs.compare(found[True], found[False])
        ours, theirs = ([seconds for seconds, _ in turns[side]] for side in (True, False))
        ratios = [other / own for own, other in zip(ours, theirs, strict=True)]
        ratio = (
            f"{median(theirs) / median(ours):.2f} ({min(ratios):.2f}\N{EN DASH}{max(ratios):.2f})"
        )
        peaks = " | ".join(f"{max(peak for _, peak in turns[side]):.0f}" for side in (True, False))
        print(
            f"| {name} | {median(ours):.2f} | {median(theirs):.2f} | {ratio} | {peaks} |",
            flush=True,
        )


def calls() -> None:
    text = '<ir_version: 10, opset_import: ["": 21]> g (float[4] x) => (float[4] y) { y = Relu(x) }'
    model, feed = onnx.parser.parse_model(text).SerializeToString(), {"x": np.ones(4, np.float32)}
    theirs, ours = (
        onnxruntime.InferenceSession(model),
        serigraph.onnxruntime.InferenceSession(model),
    )
    own = serigraph.Session(model)
    runs = {
        "ONNX Runtime": lambda: theirs.run(None, feed),
        "serigraph.onnxruntime": lambda: ours.run(None, feed),
        "serigraph": lambda: own.run(feed),
    }
    turns = [[timeit.timeit(run, number=10_000) * 100 for run in runs.values()] for _ in range(15)]
    for name, times in zip(runs, zip(*turns, strict=True), strict=True):
        print(f"A call of one node in {name}: {median(times):.2f} µs")


def token_ms(session: Any, past: int) -> float:  # noqa: ANN401
    """The mean time of a token in a program's own loop over SmolLM2-135M, after the first few."""
    names, times = [spec.name for spec in session.get_inputs()], []
    pasts = {name: np.ones((1, 3, past, 64), np.float32) for name in names if "past" in name}
    for length in range(past, past + 48):
        start, mask = time.perf_counter(), np.ones((1, length + 1), np.int64)
        new = {"input_ids": [[5]], "attention_mask": mask, "position_ids": [[length]]}
        given = {name: np.asarray(value) for name, value in new.items() if name in names}
        pasts = dict(zip(pasts, session.run(None, given | pasts)[1:], strict=True))
        times.append(time.perf_counter() - start)
    return 1000 * mean(times[4:])


def decoding() -> None:
    """It takes the models that `tests/peers/run.py decoders` has made."""
    models = Path(__file__).parents[1] / "peers" / ".cache" / "models"
    for file, past in product(sorted(models.glob("smollm-135m-*/model.onnx")), [64, 1024]):
        sessions = [it.InferenceSession(file) for it in (serigraph.onnxruntime, onnxruntime)]
        turns = [[token_ms(session, past) for session in sessions] for _ in range(3)]
        ours, theirs = map(median, zip(*turns, strict=True))
        print(f"A token of {file.parent.name} after {past}: {ours:.1f} ms, beside {theirs:.1f}")


def imports() -> None:
    for module in ["serigraph", "serigraph.onnxruntime", "onnxruntime"]:
        code = f"import time, numpy; t = time.time(); import {module}; print(time.time() - t)"
        times = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(11)]
        print(f"Importing {module} after NumPy: {median(times) * 1000:.1f} ms")


if __name__ == "__main__":
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{''.join(processor[:1])}; {serigraph.devices()[0].target['capabilities']}.")
    print(f"Serigraph {serigraph.__version__}, ONNX Runtime {onnxruntime.__version__}.\n")
    with tempfile.TemporaryDirectory() as scratch:
        jobs.prepare(Path(scratch), SCALE)
        programs(sys.argv[1:] or list(jobs.PROGRAMS), Path(scratch))
    print()
    calls()
    decoding()
    imports()
