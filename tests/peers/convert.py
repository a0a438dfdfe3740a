"""Puts a model through ONNX Runtime's own tools: `convert.py NAME SOURCE FILE`.

The last word of NAME chooses the conversion.
"""

import sys
from collections.abc import Callable

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.transformers import float16, optimizer
from onnxruntime.transformers.fusion_options import FusionOptions


def fused(source: str, file: str) -> None:
    optimizer.optimize_model(source, opt_level=0).save_model_to_file(file)


def multihead(source: str, file: str) -> None:
    options = FusionOptions("bert")
    options.use_multi_head_attention = True
    options.enable_gelu_approximation = True
    optimizer.optimize_model(source, opt_level=0, optimization_options=options).save_model_to_file(
        file
    )


def extended(source: str, file: str) -> None:
    """What a session saves at the highest level that is not tied to one processor."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = file
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def halved(source: str, file: str) -> None:
    onnx.save(float16.convert_float_to_float16(onnx.load(source), keep_io_types=True), file)


class Noise(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self) -> None:
        self.images = iter(
            np.random.default_rng(0).standard_normal((4, 1, 3, 224, 224), np.float32)
        )

    def get_next(self) -> dict[str, object] | None:
        return next(({"pixel_values": image} for image in self.images), None)


def qoperator(source: str, file: str) -> None:
    """A model of images, with ONNX Runtime's own 8-bit operators."""
    form, unsigned = quantization.QuantFormat.QOperator, quantization.QuantType.QUInt8
    quantization.quantize_static(
        source, file, Noise(), quant_format=form, activation_type=unsigned, reduce_range=True
    )


def qdq(source: str, file: str) -> None:
    """A model of images, whose float operators lie between quantising and dequantising."""
    quantization.quantize_static(
        source,
        file,
        Noise(),
        quant_format=quantization.QuantFormat.QDQ,
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
        reduce_range=True,
    )


CONVERSIONS: dict[str, Callable[[str, str], None]] = {
    "fused": fused,
    "multihead": multihead,
    "extended": extended,
    "float16": halved,
    "qoperator": qoperator,
    "qdq": qdq,
}

if __name__ == "__main__":
    name, source, file = sys.argv[1:]
    CONVERSIONS[name.rpartition("-")[2]](source, file)
