"""Where a model comes from, and what it declares."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from . import _native
from .errors import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

Path: TypeAlias = "str | os.PathLike[str]"
Source: TypeAlias = "Path | bytes"
Array: TypeAlias = "NDArray[Any]"
Inputs: TypeAlias = "Mapping[str, Any] | Any"


class TensorSpec(NamedTuple):
    """An input or an output, as the model declares it.

    `dtype` is a NumPy name. Each axis of `shape` is a size, a name or None. Either is None where
    the model leaves it open.
    """

    name: str
    dtype: str | None
    shape: tuple[int | str | None, ...] | None


class Metadata(NamedTuple):
    """What a model file says about itself. `custom` has its author's own keys."""

    producer_name: str
    producer_version: str
    domain: str
    model_version: int
    doc_string: str
    graph_name: str
    graph_doc_string: str
    ir_version: int
    opsets: dict[str, int]
    custom: dict[str, str]


def download(reference: str) -> str:
    """Fetches "hf:OWNER/REPO[@REVISION][/PATH]" into Hugging Face's cache, and gives its path."""
    return os.fspath(_native.download(reference.removeprefix("hf:")))


def located(model: Source) -> Source:
    if isinstance(model, str) and model.startswith("hf:"):
        return download(model)
    if not isinstance(model, str | bytes | os.PathLike):
        raise TypeError(
            f"a model is a path, an `hf:` reference or bytes, not {type(model).__name__}"
        )
    return model


def with_suffix(path: Path, suffix: str) -> Path:
    """`path`, if it has the suffix. That keeps a slip from replacing a file of another kind."""
    if not os.fspath(path).lower().endswith(suffix):
        raise InputError(f"the name of this file must end in {suffix}, unlike `{os.fspath(path)}`")
    return path


def sizes_of(dims: Mapping[str, int]) -> dict[str, int]:
    for axis, size in dims.items():
        if not (hasattr(size, "__index__") and 0 <= size < 2**63):
            raise InputError(f"axis `{axis}` cannot have the size {size!r}; give a whole number")
    return dict(dims)


def specs(described: Sequence[Any]) -> list[TensorSpec]:
    return [
        TensorSpec(name, dtype, None if shape is None else tuple(shape))
        for name, dtype, shape in described
    ]


def by_name(inputs: Inputs, declared: Sequence[TensorSpec]) -> dict[str, Any]:
    """A model of one input may be given that alone."""
    if isinstance(inputs, Mapping):
        return dict(inputs)
    if inputs is None:
        return {}
    if len(declared) != 1:
        names = ", ".join(f"`{spec.name}`" for spec in declared) or "none"
        raise InputError(f"give the inputs as a dict by their names, which are: {names}")
    return {declared[0].name: inputs}


def labelled(array: Array, labels: dict[str, list[Any]]) -> Array | list[dict[Any, float]]:
    """The strings, or the map for each row, that an output's numbers stand for."""
    import numpy as np

    if "keys" in labels:
        keys = labels["keys"]
        return [dict(zip(keys, row, strict=True)) for row in array.reshape(-1, len(keys)).tolist()]
    return np.array(labels["strings"], object)[array.ravel()].reshape(array.shape)
