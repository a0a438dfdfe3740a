"""The maps between the element types of NumPy, ONNX, PopART and Paddle."""

from typing import Literal, TypeAlias

from . import _native
from .errors import InputError

__all__ = ["Vocabulary", "convert", "members"]

Vocabulary: TypeAlias = Literal["numpy", "onnx", "popart", "var", "phi", "popef"]
"""The last three are Paddle's `VarType::Type`, `phi::DataType` and `popef::DataType`."""


def members(vocabulary: Vocabulary) -> dict[str, int | None]:
    """The names of a vocabulary's types, with their numbers if it has any."""
    return dict(_native.dtype_members(vocabulary))


def convert(
    dtype: str | int, source: Vocabulary, target: Vocabulary | Literal["popart-text"]
) -> str:
    """The name in `target` of a type of `source`, which is given by its name or its number."""
    if isinstance(dtype, str):
        return _native.convert_dtype(dtype, source, target)
    names = {number: name for name, number in members(source).items()}
    if dtype not in names:
        raise InputError(f"{source} has no type numbered {dtype}; `members` lists them")
    return _native.convert_dtype(names[dtype], source, target)
