"""The names that programs import from ONNX Runtime's extension module."""

import functools
import importlib.util
from importlib.machinery import PathFinder
from types import ModuleType
from typing import TYPE_CHECKING

from .._errors import (
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoaded,
    NoModel,
    NoSuchFile,
    NotImplemented,
    RuntimeException,
)
from .._install import real_folders
from .._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from .._providers import get_all_providers, get_available_providers, get_device
from .._session import ModelMetadata, NodeArg
from .._settings import set_default_logger_severity, set_seed

__all__ = [
    "EPFail",
    "EngineError",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoaded",
    "ModelMetadata",
    "NoModel",
    "NoSuchFile",
    "NodeArg",
    "NotImplemented",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
    "set_seed",
]


@functools.cache
def _real() -> ModuleType | None:
    folders = [f"{folder}/capi" for folder in real_folders()]
    spec = PathFinder.find_spec("onnxruntime_pybind11_state", folders)
    if not (spec and spec.loader):
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # The real package's quantiser packs weights with these, which run no model.
        if name.startswith("quantize_") and (real := _real()):
            return getattr(real, name)
        raise AttributeError(f"`onnxruntime` is Serigraph's here, and has no attribute `{name}`")
