"""What is set for the whole process, by calls and by the environment."""

import functools
import logging
import os

from .. import _native
from .._options import SessionOptions

VERSION = "1.32.0"
"""The release of ONNX Runtime that this follows. Programs compare it with their needs."""

log = logging.getLogger("serigraph")

_SEVERITIES = [logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL]
_seed: int | None = None


def no_effect(setting: str) -> None:
    log.debug("%s has no effect in Serigraph", setting)


def usual_options() -> SessionOptions:
    """The options under those that a program gives."""
    file = os.environ.get("SERIGRAPH_OPTIONS")
    options = SessionOptions.from_file(file) if file else SessionOptions()
    if _seed is not None:
        options.set("paddleSettings.randomSeed", _seed)
    return options


@functools.cache
def _executor(memory: str | None) -> _native.Executor:
    return _native.Executor(memory=memory)


def shared_executor() -> _native.Executor:
    """The threads and the budget of every session that has no budget of its own."""
    return _executor(os.environ.get("SERIGRAPH_MEMORY") or None)


def set_seed(seed: int) -> None:
    """Seeds the random operators of the sessions that are made from now on."""
    global _seed
    _seed = seed % 2**64


def set_default_logger_severity(severity: int) -> None:
    """Sets the level of the logger "serigraph", from 0 for everything to 4 for almost nothing."""
    if severity not in range(len(_SEVERITIES)):
        raise RuntimeError(f"there is no severity {severity}; give 0 to 4")
    log.setLevel(_SEVERITIES[severity])


def set_default_logger_verbosity(verbosity: int) -> None:
    """Has no effect."""
    no_effect("`set_default_logger_verbosity`")


def disable_telemetry_events() -> None:
    """Has no effect, since Serigraph sends nothing anywhere."""
    no_effect("`disable_telemetry_events`")


def enable_telemetry_events() -> None:
    """Has no effect, since Serigraph sends nothing anywhere."""
    no_effect("`enable_telemetry_events`")


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Has no effect, since Serigraph loads NVIDIA's libraries when it needs them."""
    no_effect("`preload_dlls`")


def set_global_thread_pool_sizes(intra_op_num_threads: int, inter_op_num_threads: int) -> None:
    """Has no effect, since the sessions share one pool anyway."""
    no_effect("`set_global_thread_pool_sizes`")


def get_version_string() -> str:
    """The same as `__version__`."""
    return VERSION


def get_build_info() -> str:
    """Says that this is Serigraph."""
    return f"Serigraph {_native.VERSION}, in place of ONNX Runtime {VERSION}"
