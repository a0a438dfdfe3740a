"""Where ONNX Runtime keeps its exceptions."""

from typing import TYPE_CHECKING

from .._install import neighbour
from . import onnxruntime_pybind11_state

__all__ = ["onnxruntime_pybind11_state"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        return neighbour("onnxruntime.capi", name)
