"""Makes arrays of what the extension cannot read as it is. It imports NumPy, so it comes late."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import InputError, UnsupportedError


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise UnsupportedError("NumPy has no bfloat16; install the package `ml_dtypes`") from None
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def _numbers(value: Any, dtype: str | None) -> NDArray[Any]:  # noqa: ANN401
    """Python's numbers as `dtype`. Only rounding to a float may change one."""
    given = np.asarray(value)
    if dtype is None or given.dtype.kind not in "biufV":
        return given
    with np.errstate(invalid="ignore"):
        array = given.astype(numpy_dtype(dtype))
    if array.dtype.kind in "biu" and not np.array_equal(array, given):
        raise ValueError(f"{dtype} cannot hold {given[array != given].flat[0]}")
    return array


def _shared(tensor: Any) -> NDArray[Any]:  # noqa: ANN401
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        # DLPack drops a negation that PyTorch has put off, and NumPy does not read its bfloat16.
        tensor = tensor.resolve_neg()
        if tensor.dtype == torch.bfloat16:
            return np.from_dlpack(tensor.view(torch.int16)).view(numpy_dtype("bfloat16"))
    return np.from_dlpack(tensor)


def dense(value: Any, what: str, dtype: str | None) -> NDArray[Any]:  # noqa: ANN401
    """`value` in row-major order and the host's byte order, copied only if it has to be."""
    try:
        if isinstance(value, np.ndarray | np.generic):
            array = np.asarray(value)
        elif isinstance(value, list | tuple | range | int | float):
            array = _numbers(value, dtype)
        elif hasattr(value, "__dlpack__"):
            array = _shared(value)
        else:
            array = np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{what} cannot be read as an array: {error}") from error
    return np.require(array, array.dtype.newbyteorder("="), ["C_CONTIGUOUS", "ALIGNED"])
