"""ONNX Runtime's options of a session and of a run."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Any

from .. import _native
from ._settings import no_effect, usual_options

if TYPE_CHECKING:
    from .._options import SessionOptions as OwnOptions

_OURS = "serigraph."
DATA_FOLDER = "session.model_external_initializers_file_folder_path"
SAVED_FORMAT = "session.save_model_format"


class GraphOptimizationLevel(enum.IntEnum):
    """Serigraph always optimises."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Serigraph's planner shares the work among threads."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """Serigraph's planner orders the steps."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Settings:
    """Attributes with defaults. Those not `_OBEYED` are logged as having no effect."""

    _OBEYED: tuple[str, ...] = ()
    _entries: dict[str, str]

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    def __init__(self) -> None:
        vars(self)["_entries"] = {}

    def __setattr__(self, name: str, value: object) -> None:
        # A subclass may have attributes of its own, but a misspelt setting is an error.
        is_known = hasattr(type(self), name)
        if not is_known and type(self).__module__ == __name__:
            raise AttributeError(
                f"{type(self).__name__} has no attribute `{name}`", name=name, obj=self
            )
        if is_known and name not in self._OBEYED:
            no_effect(f"`{type(self).__name__}.{name}`")
        super().__setattr__(name, value)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} has no entry `{key}`")
        return self._entries[key]


class SessionOptions(_Settings):
    """The options of an `InferenceSession`.

    Serigraph's own are entries: `add_session_config_entry("serigraph.memory", "64MiB")`.
    """

    _OBEYED = (
        "enable_profiling",
        "intra_op_num_threads",
        "optimized_model_filepath",
        "profile_file_prefix",
    )
    _sizes: dict[str, int]
    _initializers: dict[str, Any]

    enable_profiling: bool = False
    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    def __init__(self) -> None:
        super().__init__()
        vars(self).update(_sizes={}, _initializers={})

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Sets the option of Serigraph's that follows "serigraph.". Most others do nothing."""
        if not key.startswith(_OURS) and key not in (DATA_FOLDER, SAVED_FORMAT):
            no_effect(f"the session's entry `{key}`")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """The value that was added under `key`."""
        return self._entry(key)

    def add_free_dimension_override_by_name(self, dim_name: str, dim_value: int) -> None:
        """Fixes the size of a named axis."""
        self._sizes[dim_name] = dim_value

    def add_free_dimension_override_by_denotation(self, denotation: str, dim_value: int) -> None:
        """Has no effect, since every shape is compiled for its own sizes."""
        no_effect("`add_free_dimension_override_by_denotation`")

    def add_initializer(self, name: str, ort_value: object) -> None:
        """Gives one of the model's weights another value."""
        self._initializers[name] = ort_value

    def add_external_initializers(self, *_: object) -> None:
        """Is refused, since Serigraph reads external data from its files."""
        raise NotImplementedError(
            "Serigraph reads external data from beside the model; give its path"
        )

    def register_custom_ops_library(self, path: str) -> None:
        """Has no effect. A model that needs a custom operator is refused by its name."""
        no_effect("`register_custom_ops_library`")

    def _own(self) -> OwnOptions:
        options = usual_options()
        if self.intra_op_num_threads > 0:
            options.threads = self.intra_op_num_threads
        for key, value in self._entries.items():
            if key.startswith(_OURS):
                options.set(key.removeprefix(_OURS), value)
        if self._initializers:
            options.updatable_named_buffers = [
                *options.updatable_named_buffers,
                *self._initializers,
            ]
        return options


class RunOptions(_Settings):
    """The options of a run."""

    _OBEYED = ("terminate",)
    _cancel: _native.Cancel

    only_execute_path_to_fetches: bool = False

    def __init__(self) -> None:
        super().__init__()
        vars(self)["_cancel"] = _native.Cancel()

    @property
    def terminate(self) -> bool:
        """While it is true, the runs that have these options end with `Fail`."""
        return self._cancel.is_set()

    @terminate.setter
    def terminate(self, terminates: bool) -> None:
        if terminates:
            self._cancel.set()
        else:
            self._cancel.clear()

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Has no effect."""
        no_effect(f"the run's entry `{key}`")
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """The value that was added under `key`."""
        return self._entry(key)
