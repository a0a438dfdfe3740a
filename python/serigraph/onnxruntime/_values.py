"""Tensors that are bound to a session ahead of a run. All of them lie in the host's memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .. import dtypes
from ._errors import InvalidArgument

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import DTypeLike

    from .._model import Array


def type_name(dtype: str | None) -> str:
    """As in "tensor(float)"."""
    names = {"float32": "float", "float64": "double", "object": "string", None: "undefined"}
    return f"tensor({names.get(dtype, dtype)})"


def _dtype(element_type: DTypeLike | int) -> np.dtype[Any]:
    """Of a NumPy type, or of ONNX's number for one."""
    import numpy as np

    from .._arrays import numpy_dtype

    if isinstance(element_type, int):
        return numpy_dtype(dtypes.convert(element_type, "onnx", "numpy"))
    return np.dtype(element_type)


def _at(
    address: int, device_type: str, element_type: DTypeLike | int, shape: Sequence[int]
) -> Array:
    """The caller's memory as an array. The caller keeps it alive."""
    import ctypes

    import numpy as np

    if device_type != "cpu":
        raise NotImplementedError(
            f"Serigraph binds only the host's memory, not that of `{device_type}`; "
            "call `run`, or turn off IO binding"
        )
    dtype = _dtype(element_type)
    size = math.prod(shape) * dtype.itemsize
    if size and not address:
        raise InvalidArgument("the buffer's address is null")
    memory = memoryview((ctypes.c_byte * size).from_address(address))
    return np.frombuffer(memory, dtype).reshape(shape)


class OrtValue:
    """An array, which `run` takes as an input."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """Shares the array's memory. One that is meant for another device is a copy."""
        return cls(numpy_obj if device_type == "cpu" else numpy_obj.copy())

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: DTypeLike | int,
        device_type: str = "cpu",
        device_id: int = 0,
    ) -> OrtValue:
        """A new array of zeros."""
        import numpy as np

        return cls(np.zeros(shape, _dtype(element_type)))

    def numpy(self) -> Array:
        """The array."""
        return self._array

    def shape(self) -> list[int]:
        """Its sizes."""
        return list(self._array.shape)

    def data_type(self) -> str:
        """Its type, such as "tensor(float)"."""
        return type_name(self._array.dtype.name)

    def element_type(self) -> int:
        """ONNX's number for its type."""
        return dtypes.members("onnx")[dtypes.convert(self._array.dtype.name, "numpy", "onnx")] or 0

    def data_ptr(self) -> int:
        """The address of its first element."""
        return int(self._array.ctypes.data)

    def device_name(self) -> str:
        """Always "cpu"."""
        return "cpu"

    def has_value(self) -> bool:
        """Always true."""
        return True

    def is_tensor(self) -> bool:
        """Always true."""
        return True

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Overwrites it with values of the same type and shape."""
        array = data.numpy() if isinstance(data, OrtValue) else data
        own, given = (f"{each.dtype}{list(each.shape)}" for each in (self._array, array))
        if own != given:
            raise InvalidArgument(f"the value is {own}, so it cannot hold {given}")
        self._array[...] = array

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return self._array.astype(dtype or self._array.dtype, copy=bool(copy))


class IOBinding:
    """The inputs and the outputs of `run_with_iobinding`."""

    def __init__(self, session: object) -> None:
        self._inputs: dict[str, object] = {}
        self._places: dict[str, OrtValue | None] = {}
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        """Binds an array, which is read at each run."""
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Binds a value, which is read at each run."""
        self._inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Binds the host's memory at an address."""
        self._inputs[name] = _at(buffer_ptr, device_type, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Asks for an output: in a new array, or in the host's memory at an address."""
        if buffer_ptr is None:
            self._places[name] = None
        elif element_type is None or shape is None:
            raise ValueError("a buffer needs its `element_type` and its `shape`")
        else:
            self._places[name] = OrtValue(_at(buffer_ptr, device_type, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Asks for an output in a value of its type and shape."""
        self._places[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """The outputs of the last run, in the order in which they were bound."""
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Array]:
        """Copies of those outputs."""
        return [value.numpy().copy() for value in self._results]

    def clear_binding_inputs(self) -> None:
        """Forgets the inputs."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Forgets the outputs."""
        self._places.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Has nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """Has nothing to wait for."""

    def _take(self, arrays: Sequence[Array]) -> None:
        self._results.clear()
        for place, array in zip(self._places.values(), arrays, strict=True):
            if place:
                place.update_inplace(array)
            self._results.append(place or OrtValue(array))
