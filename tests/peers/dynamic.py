"""Checks the models of dynamic_models.py, and times them on shapes that never repeat."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import onnx
import onnxruntime

import bench
import check
import inputs
from dynamic_models import Model
from inputs import Tensors
from runtimes import Arguments, Runtime

BUDGET = ["--memory", "128MiB"]
LEAST_RATIO = 1.0
LEAST_RATIO_UNDER_A_BUDGET = 0.9


def judge_inside(
    model: Model, anchor: str, ours: Runtime, input_file: Path, expected: Tensors, flags: Arguments
) -> str:
    """Compares the tensor `anchor`, and of the outputs only their sizes."""
    for name, output in ours.run(model.file(), input_file, flags).items():
        if not np.isfinite(output).all() or abs(output.size / expected[name].size - 1) > 0.1:
            raise check.MismatchError(f"{name} is not finite, or has the shape {output.shape}")
    opened = onnx.load(model.file())
    opened.graph.output.add(name=anchor)
    session = onnxruntime.InferenceSession(opened.SerializeToString())
    (theirs,) = session.run([anchor], inputs.load(input_file))
    own = ours.run(model.file(), input_file, [*flags, "--anchor", anchor])
    return f"{check.verify(own, {anchor: theirs}):.1e} at {anchor}"


def judge(
    model: Model, ours: Runtime, input_file: Path, expected: Tensors, flags: Arguments
) -> str:
    if model.judged_at:
        return judge_inside(model, model.judged_at, ours, input_file, expected, flags)
    return f"{check.verify(ours.run(model.file(), input_file, flags), expected):.1e}"


def compare(models: Sequence[Model], ours: Runtime, peer: Runtime, scratch: Path) -> bool:
    def judged() -> Iterator[tuple[str, Callable[[], str]]]:
        input_file = scratch / "in.npz"
        for model in models:
            for size in model.checked:
                inputs.save(input_file, model.inputs(size))
                expected = peer.run(model.file(), input_file)
                for flags in ([], ["--threads", "1", "--memory", model.budget]):
                    case = f"{model.name:<22} {size:<7} {' '.join(flags) or 'defaults':<28}"
                    yield case, partial(judge, model, ours, input_file, expected, flags)

    return check.report(judged())


def against(ratio: float, least: float) -> list[str]:
    return [f"{ratio:.2f}", bench.against(ratio, least)]


def time_shapes(
    models: Sequence[Model], ours: Runtime, peer: Runtime, settings: bench.Settings, scratch: Path
) -> None:
    header = [
        "Model",
        "Shapes",
        "ms",
        "Peer's ms",
        "Ratio",
        "Target",
        "By round",
        "ms in 128 MiB",
        "Ratio",
        "Target",
        "MiB",
    ]
    bench.print_header(header, [ours, peer], settings)
    for model in (model for model in models if model.timed):
        files = [scratch / f"{size}.npz" for size in model.timed]
        for size, file in zip(model.timed, files, strict=True):
            inputs.save(file, model.inputs(size))
        shared: Arguments = [
            "bench",
            model.file(),
            "--json",
            "--threads",
            str(settings.threads),
            "-i",
            files[0],
        ]
        takers: list[tuple[Runtime, Arguments]] = [(ours, []), (peer, []), (ours, BUDGET)]
        turns: list[list[dict[str, float]]] = [[] for _ in takers]
        for number in range(settings.rounds):
            for at in sorted(range(len(takers)), reverse=number % 2 == 1):
                runtime, flags = takers[at]
                turns[at].append(json.loads(runtime.call([*shared, *flags, "--each", *files[1:]])))
        own, peers, budgeted = ([turn["mean_ms"] for turn in each] for each in turns)
        ratios = [theirs / mine for mine, theirs in zip(own, peers, strict=True)]
        bench.print_row(
            [
                model.name,
                str(len(files) - 1),
                f"{median(own):.2f}",
                f"{median(peers):.2f}",
                *against(median(peers) / median(own), LEAST_RATIO),
                f"{min(ratios):.2f} to {max(ratios):.2f}",
                f"{median(budgeted):.2f}",
                *against(median(peers) / median(budgeted), LEAST_RATIO_UNDER_A_BUDGET),
                f"{max(turn['measured_peak_bytes'] for turn in turns[2]) / bench.MIB:.0f}",
            ]
        )
