"""Writes the cases that the `conformance` example runs into a folder.

They are ONNX's node cases whose inputs and outputs are all plain tensors, and then our variants.
Each gets `NAME.onnx` and `NAME.bin`, the bytes of its inputs and then its outputs. `cases.json`
describes them.
"""

import argparse
import json
import warnings
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import data_sizes
import domains
import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from variants import Array, variants

PLAIN = {"bool", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
LEAST_ATOL = 1e-5

Case = dict[str, object]


def is_plain(value: onnx.ValueInfoProto) -> bool:
    wire = value.type.tensor_type.elem_type
    return wire != 0 and onnx.helper.tensor_dtype_to_np_dtype(wire).name in PLAIN


def as_array(value: object) -> Array:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value)


def random_law(model: onnx.ModelProto, inputs: list[Array]) -> str | None:
    """What a case's outputs are drawn from, where no runtime could repeat the stored ones."""
    operators = {node.op_type for node in model.graph.node}
    if operators & {"Bernoulli", "RandomUniformLike"}:
        return "bernoulli"
    if operators == {"Dropout"} and len(inputs) == 3 and inputs[1] > 0 and inputs[2]:
        return "dropout"
    return None


def write(stem: Path, model: onnx.ModelProto, inputs: list[Array], outputs: list[Array]) -> Case:
    stem.with_name(f"{stem.name}.onnx").write_bytes(model.SerializeToString())
    stem.with_name(f"{stem.name}.bin").write_bytes(b"".join(x.tobytes() for x in inputs + outputs))
    return {
        "name": stem.name,
        "inputs": [{"dtype": x.dtype.name, "shape": x.shape} for x in inputs],
        "outputs": [{"dtype": y.dtype.name, "shape": y.shape} for y in outputs],
    }


def node_cases(folder: Path) -> Iterator[Case]:
    for case in collect_testcases():
        model = case.model
        assert model is not None and case.data_sets is not None
        if all(is_plain(value) for value in [*model.graph.input, *model.graph.output]):
            ((given, expected),) = case.data_sets
            inputs, outputs = [as_array(x) for x in given], [as_array(y) for y in expected]
            yield write(folder / case.name, model, inputs, outputs) | {
                "suite": f"node cases of onnx {onnx.__version__}",
                "rtol": case.rtol,
                "atol": max(case.atol, LEAST_ATOL),
                "law": random_law(model, inputs),
            }


def variant_cases(folder: Path) -> Iterator[Case]:
    for number, variant in enumerate(chain(variants(), data_sizes.variants(), domains.variants())):
        model = variant.model
        name = f"variant_{number}_{model.graph.name}_opset_{model.opset_import[0].version}"
        yield write(folder / name, model, variant.inputs, variant.expected()) | {
            "suite": "variants",
            "rtol": 1e-4,
            "atol": LEAST_ATOL,
            "splits": variant.splits,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder: Path = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    # Some cases overflow or divide by zero on purpose.
    warnings.simplefilter("ignore")
    cases = [*node_cases(folder), *variant_cases(folder)]
    (folder / "cases.json").write_text(json.dumps(cases))
    print(f"Wrote {len(cases)} cases")


if __name__ == "__main__":
    main()
