"""ONNX Runtime's session, on one of Serigraph's."""

from __future__ import annotations

import os
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _native, errors
from .._json import parse
from .._model import Metadata, TensorSpec, labelled, specs
from .._reports import Profile
from ._errors import translated
from ._options import DATA_FOLDER, SAVED_FORMAT, RunOptions, SessionOptions
from ._providers import CPU, CUDA, ProviderOptions, Providers, usable
from ._settings import no_effect, shared_executor
from ._shapes import completed
from ._values import IOBinding, OrtValue, type_name

if TYPE_CHECKING:
    from .._model import Source
    from .._options import SessionOptions as OwnOptions


class NodeArg(NamedTuple):
    """An input or an output. Each axis of its shape is a size, a name or None."""

    name: str
    type: str
    shape: list[int | str | None]


class ModelMetadata(NamedTuple):
    """What a model file says about itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def _use_gpu(options: OwnOptions, given: Mapping[str, str]) -> None:
    options.device_type = "cuda"
    for key, value in given.items():
        if key == "device_id" and value != "0":
            raise errors.OptionsError(
                f"`device_id` is {value}; choose a GPU by CUDA_VISIBLE_DEVICES"
            )
        if key == "gpu_mem_limit":
            options.memory = value
        elif key != "device_id":
            no_effect(f"the provider's option `{key}`")


class InferenceSession:
    """Runs a model, which is a path or bytes."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: object,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model is a path or bytes, not {type(path_or_bytes).__name__}")
        if sess_options and not isinstance(sess_options, SessionOptions):
            raise TypeError(f"`sess_options` must be SessionOptions, not {type(sess_options)}")
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._sess_options = sess_options or SessionOptions()
        self._enable_fallback = kwargs.pop("enable_fallback", True) not in (0, "0")
        for name in kwargs:
            no_effect(f"the argument `{name}`")
        self._profile = Profile() if self._sess_options.enable_profiling else None
        self._profiling_start_time_ns = time.time_ns()
        self._sizes = dict(self._sess_options._sizes)
        self._open(usable(providers, provider_options, self._enable_fallback))

    def _build(self, providers: dict[str, dict[str, str]]) -> _native.Session:
        theirs = self._sess_options
        model: Source | tuple[bytes, str] = self._model_path or self._model_bytes or b""
        if isinstance(model, bytes) and DATA_FOLDER in theirs._entries:
            model = model, theirs._entries[DATA_FOLDER]
        options, copy = theirs._own(), os.fspath(theirs.optimized_model_filepath)
        if copy and (copy.endswith(".ort") or theirs._entries.get(SAVED_FORMAT) == "ORT"):
            raise errors.UnsupportedError("Serigraph cannot write the .ort format; save as .onnx")
        if next(iter(providers)) == CUDA:
            _use_gpu(options, providers[CUDA])
        for key in providers[CPU]:
            no_effect(f"the provider's option `{key}`")
        executor = None if options.is_set("memory") else shared_executor()
        # ONNX Runtime reads the file at once, so a program may write another model over it.
        session = _native.Session(model, options._cell[0], executor, [], True)
        session.replace_weights(theirs._initializers)
        if copy:
            _native.resave(model, copy)
        return session

    def _open(self, providers: dict[str, dict[str, str]]) -> None:
        try:
            self._sess = self._build(providers)
        except errors.Error as error:
            is_gpu = isinstance(error, errors.DeviceError) and next(iter(providers)) == CUDA
            if not (is_gpu and self._enable_fallback):
                raise translated(error) from None
            warnings.warn(f"{CUDA} failed, so the session runs on the CPU: {error}", stacklevel=3)
            return self._open({CPU: providers[CPU]})
        self._providers, self._provider_options = list(providers), providers
        self._described = described = parse(self._sess.description)
        self._labels: dict[str, Any] = described["labels"]
        self._output_names: list[str] = [output[0] for output in described["declared_outputs"]]
        # Serigraph gives the tensors of a sequence `y` as the outputs `y.0`, `y.1` and so on.
        own: list[str] = described["outputs"]
        declared = set(self._output_names)
        self._sequences: dict[str, list[str]] = {name: [] for name in declared - set(own)}
        for name in own:
            if name not in declared:
                self._sequences.get(name.rpartition(".")[0], []).append(name)
        self._inputs = [self._fixed(spec) for spec in specs(described["inputs"])]
        self._scalars = [spec.name for spec in self._inputs if spec.shape == ()]
        self._is_plain = not (self._labels or self._sequences or self._sizes)
        self._outputs: list[TensorSpec] | None = None
        return None

    def _fixed(self, spec: TensorSpec) -> TensorSpec:
        axes = (
            self._sizes.get(axis, axis) if isinstance(axis, str) else axis
            for axis in spec.shape or ()
        )
        return spec._replace(shape=None if spec.shape is None else tuple(axes))

    def _node_arg(self, spec: TensorSpec) -> NodeArg:
        if keys := self._labels.get(spec.name, {}).get("keys"):
            key = "string" if isinstance(keys[0], str) else "int64"
            return NodeArg(spec.name, f"seq(map({key},tensor(float)))", [])
        kind = type_name(spec.dtype)
        return NodeArg(
            spec.name,
            f"seq({kind})" if spec.name in self._sequences else kind,
            list(spec.shape or ()),
        )

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a run must be given."""
        return list(map(self._node_arg, self._inputs))

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, as the model declares them, or else as they can be inferred."""
        if self._outputs is None:
            declared = [self._fixed(spec) for spec in specs(self._described["declared_outputs"])]
            self._outputs = completed(
                self._sess, self._inputs, self._described["outputs"], declared
            )
        return list(map(self._node_arg, self._outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that a run may be given."""
        return list(map(self._node_arg, specs(self._described["optional_inputs"])))

    def get_modelmeta(self) -> ModelMetadata:
        """What the model says about itself."""
        own = Metadata(**self._described["metadata"])
        return ModelMetadata(
            own.producer_name,
            own.graph_name,
            own.domain,
            own.doc_string,
            own.graph_doc_string,
            own.model_version,
            dict(own.custom),
        )

    def get_session_options(self) -> SessionOptions:
        """The options that it was given."""
        return self._sess_options

    def get_providers(self) -> list[str]:
        """Its providers. It runs on the first."""
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The options of each of its providers."""
        return self._provider_options

    def set_providers(
        self, providers: Providers = None, provider_options: ProviderOptions = None
    ) -> None:
        """Opens the model again, for other providers."""
        self._open(usable(providers, provider_options, self._enable_fallback))

    def enable_fallback(self) -> None:
        """Lets `set_providers` take the CPU, with a warning, where a GPU fails to open."""
        self._enable_fallback = True

    def disable_fallback(self) -> None:
        """Makes that an error."""
        self._enable_fallback = False

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Runs the model, and gives the outputs of these names, or else all of them."""
        feed = input_feed if type(input_feed) is dict else dict(input_feed)
        names = output_names or self._output_names
        if type(names) is not list and not isinstance(names, str):
            names = list(names)
        # ONNX Runtime takes a scalar in any shape.
        for name in self._scalars:
            if (
                getattr(value := feed.get(name), "ndim", 0)
                and value is not None
                and value.size == 1
            ):
                feed = {**feed, name: value.reshape(())}
            elif isinstance(value, list) and len(value) == 1:
                feed = {**feed, name: value[0]}
        cancel = run_options._cancel if run_options else None
        profile = self._profile._native if self._profile else None
        try:
            if self._is_plain:
                return self._sess.run(feed, names, cancel, profile)
            self._check_sizes(feed)
            own = [part for name in names for part in self._sequences.get(name, [name])]
            arrays = dict(zip(own, self._sess.run(feed, own, cancel, profile), strict=True))
            return [self._as_declared(name, arrays) for name in names]
        except errors.Error as error:
            if missing := [arg.name for arg in self.get_inputs() if arg.name not in feed]:
                raise ValueError(
                    f"Required inputs ({missing}) are missing from input feed ({list(feed)})."
                ) from None
            raise translated(error) from None

    def _as_declared(self, name: str, arrays: Mapping[str, Any]) -> object:
        if name in self._sequences:
            return [arrays[part] for part in self._sequences[name]]
        return labelled(arrays[name], self._labels[name]) if name in self._labels else arrays[name]

    def _check_sizes(self, feed: Mapping[str, Any]) -> None:
        from .._arrays import dense

        for name, _, axes in self._described["inputs"] if self._sizes else ():
            shape = dense(feed.get(name, 0), f"input `{name}`", None).shape
            for axis, size in zip(axes or (), shape, strict=False):
                if self._sizes.get(axis, size) != size:
                    raise errors.InputError(
                        f"input `{name}` has {size} on the axis `{axis}`, "
                        f"which was fixed at {self._sizes[axis]}"
                    )

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on another thread, and then calls `callback(outputs, user_data, error)`."""
        feed = dict(input_feed)

        def run() -> None:
            try:
                outputs, message = self.run(output_names, feed, run_options), ""
            except (errors.Error, ValueError) as error:
                outputs, message = [], str(error)
            callback(outputs, user_data, message)

        threading.Thread(target=run).start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`, with each output as an `OrtValue`."""
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        """A binding with no inputs or outputs yet."""
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Runs the model on what is bound."""
        if not iobinding._places:
            raise RuntimeError("no output is bound; call `bind_output` first")
        iobinding._take(self.run(list(iobinding._places), iobinding._inputs, run_options))

    def get_profiling_start_time_ns(self) -> int:
        """When the session was made."""
        return self._profiling_start_time_ns

    def end_profiling(self) -> str:
        """Under `enable_profiling`, writes Serigraph's trace, and gives its file's name."""
        profile, self._profile = self._profile, None
        if profile is None:
            return ""
        name = f"{self._sess_options.profile_file_prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}.json"
        profile.save_trace(name)
        return name
