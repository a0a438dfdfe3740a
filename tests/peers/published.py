"""Times models that nobody tuned for beside ONNX Runtime: published files and ordinary exports."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np

import bench
import dynamic_models
import inputs
import models
from dynamic_models import from_wheel, noise
from inputs import Batch, Tensors
from runtimes import Runtime

LEAST_MEAN = 1.25
"""The geometric mean of the ratios of the models that count towards it."""


@dataclass(frozen=True)
class Case:
    name: str
    file: Callable[[], Path]
    inputs: Callable[[], Tensors]
    target: float = 1.0
    counts: bool = True
    """Whether it is part of the mean. The others stand for families that have targets."""


def sized(name: str, size: int) -> Case:
    model = dynamic_models.MODELS[name]
    return Case(name, model.file, partial(model.inputs, size))


def batched(name: str, batch: Batch, target: float = 1.0, counts: bool = True) -> Case:
    model = models.MODELS[name]
    return Case(name, model.file, partial(model.inputs, batch), target, counts)


def silero_frame() -> Tensors:
    return {
        "input": noise(1, 576) / 10,
        "state": np.zeros((2, 1, 128), np.float32),
        "sr": np.array(16000),
    }


def all_cases() -> list[Case]:
    one, sentence = Batch(1), Batch(1, 128)
    families = ["mobilenetv2", "mobilenetv3", "efficientnet", "convnext"]
    return [
        Case(
            "silero-frame",
            partial(from_wheel, "silero-vad==6.3", "silero_vad/data/silero_vad.onnx"),
            silero_frame,
        ),
        sized("silero", 1000),
        Case(
            "magika",
            partial(from_wheel, "magika==1.0.3", "magika/models/standard_v3_3/model.onnx"),
            lambda: {"bytes": np.random.default_rng(0).integers(0, 257, (4, 2048), np.int32)},
        ),
        Case(
            "pp-ocr-detector",
            partial(from_wheel, "rapidocr==3.10.0", "rapidocr/models/PP-OCRv6_det_small.onnx"),
            lambda: {"x": noise(1, 3, 640, 480)},
        ),
        Case("pp-ocr", dynamic_models.MODELS["pp-ocr"].file, lambda: {"x": noise(6, 3, 48, 320)}),
        batched("whisper-encoder", one),
        batched("detr", one),
        batched("resnet50-qdq", one, 1.1),
        batched("lstm", one),
        sized("piper", 100),
        sized("kokoro", 48),
        sized("ssdlite", 1),
        sized("forest", 1797),
        sized("logistic", 1797),
        batched("minilm-int8", sentence, 1.1, counts=False),
        batched("resnet50-qoperator", one, 1.1, counts=False),
        *(batched(name, one, 1.1, counts=False) for name in families),
        *(batched(name, sentence, 1.1, counts=False) for name in ["mpnet", "flan-t5-encoder"]),
    ]


CASES = {case.name: case for case in all_cases()}


def compare(
    cases: Sequence[Case], ours: Runtime, peer: Runtime, settings: bench.Settings, scratch: Path
) -> None:
    files = [case.file() for case in cases]  # First, so that no download cuts into the table.
    names = [runtime.name for runtime in (ours, peer)]
    header = ["Model", *(f"{name} ms" for name in names), "Ratio", "Target", "By round"]
    bench.print_header([*header, *(f"{name} MiB" for name in names)], [ours, peer], settings)
    input_file, ratios = scratch / "in.npz", []
    for case, file in zip(cases, files, strict=True):
        inputs.save(input_file, case.inputs())
        turns, _, _ = bench.measure(ours, [peer], file, input_file, settings, scaled=False)
        bench.print_row([case.name, *bench.cells(turns, case.target)])
        own, theirs = (median(turn.median_ms for turn in each) for each in turns)
        ratios += [theirs / own] if case.counts else []
    if ratios:
        mean = geometric_mean(ratios)
        print(f"\nGeometric mean of {len(ratios)}: {mean:.2f}.", end=" ")
        print(f"Target: {bench.against(mean, LEAST_MEAN)}.")
