"""Makes `import onnxruntime` give this package."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Any

from ..errors import Error
from ._settings import VERSION

if TYPE_CHECKING:
    from importlib.metadata import Distribution, DistributionFinder

OURS = "serigraph.onnxruntime"
STAND_IN = os.path.join(os.path.dirname(__file__), "_stand_in")  # noqa: PTH118, PTH120

# Every module through which the real package runs a model, and ours that stands for it.
_ALIASES = {
    "": "",
    ".capi": ".capi",
    ".capi._pybind_state": ".capi.onnxruntime_pybind11_state",
    ".capi.onnxruntime_pybind11_state": ".capi.onnxruntime_pybind11_state",
    ".capi.onnxruntime_inference_collection": "",
}


class _Metadata:
    """Answers `importlib.metadata` where the real distribution is missing, as packages ask it."""

    @staticmethod
    def find_spec(*_: object) -> None:
        return None

    @staticmethod
    def find_distributions(context: DistributionFinder.Context | None = None) -> list[Distribution]:
        from importlib.metadata import Distribution

        class StandIn(Distribution):
            def read_text(self, filename: str) -> str | None:
                return (
                    f"Name: onnxruntime\nVersion: {VERSION}\n" if filename == "METADATA" else None
                )

            def locate_file(self, path: Any) -> Any:  # noqa: ANN401
                return os.path.join(STAND_IN, path)  # noqa: PTH118

        return [StandIn()] if context and context.name == "onnxruntime" else []


def real_folders() -> list[str]:
    """Where the real package lies, if it is installed."""
    spec = PathFinder.find_spec("onnxruntime", [entry for entry in sys.path if entry != STAND_IN])
    return list(spec.submodule_search_locations or []) if spec else []


class _Installing:
    """Installs Serigraph in the process that unpickles it, before that imports the program."""

    def __init__(self, path: list[str]) -> None:
        self._path = path

    def __reduce__(self) -> tuple[Any, ...]:
        # Until the child has its parent's path, it may find none of our modules.
        code = f"import sys; sys.path[:] = path; import {OURS}; {OURS}.install()"
        return exec, (code, {"path": self._path})


def _reach_children() -> None:
    """A child that is not forked gets its parent's `sys.path`, and what `multiprocessing` sends."""
    from multiprocessing import spawn

    if STAND_IN not in sys.path:
        sys.path.insert(min(1, len(sys.path)), STAND_IN)
    prepare = spawn.get_preparation_data

    def prepare_and_install(name: str) -> dict[str, Any]:
        data = prepare(name)
        return {**data, OURS: _Installing(data["sys_path"])}

    spawn.get_preparation_data = prepare_and_install


def install() -> None:
    """Makes `import onnxruntime` give Serigraph, here and in `multiprocessing`'s children.

    Where the real package is installed, its tools, such as `onnxruntime.quantization`, can still be
    imported. It is an error if that package has been imported already.
    """
    ours, present = sys.modules[OURS], sys.modules.get("onnxruntime")
    if present is ours:
        return
    if present and not (getattr(present, "__file__", None) or "").startswith(STAND_IN):
        raise Error(
            "the real `onnxruntime` is already imported, and whatever imported it would keep it; "
            "call `serigraph.onnxruntime.install()` before other imports"
        )
    for theirs, own in _ALIASES.items():
        sys.modules[f"onnxruntime{theirs}"] = importlib.import_module(OURS + own)
    for folder in real_folders():
        ours.__path__.append(folder)
        ours.capi.__path__.append(os.path.join(folder, "capi"))  # noqa: PTH118
    sys.meta_path.append(_Metadata)
    _reach_children()


def neighbour(package: str, name: str) -> object:
    """The real package's module of that name, for an attribute that we lack."""
    module = f"{package}.{name}"
    is_installed = sys.modules.get("onnxruntime") is sys.modules[OURS]
    if is_installed and name.isidentifier() and not name.startswith("__"):
        if module in sys.modules:
            return sys.modules[module]
        if importlib.util.find_spec(module):
            return importlib.import_module(module)
    raise AttributeError(f"`{package}` is Serigraph's here, and has no attribute `{name}`")
