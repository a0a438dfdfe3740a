"""One model on one group of devices."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from . import _native
from ._ahead import ahead
from ._json import parse
from ._model import Metadata, TensorSpec, by_name, labelled, located, sizes_of, specs, with_suffix
from ._options import SessionOptions, merged
from ._reports import Plan, Profile
from .errors import InputError

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._declared import Keywords
    from ._model import Inputs, Path, Source


class Session:
    """One model on one group of devices. It compiles for each new set of input shapes.

    Any number of threads may run it at once, on one copy of its weights.
    """

    inputs: list[TensorSpec]
    """The inputs that a run must be given."""
    optional_inputs: list[TensorSpec]
    """The inputs that a run may be given. Each has a default in the model."""
    outputs: list[TensorSpec]
    """What a run gives."""
    metadata: Metadata
    """What the model says about itself."""

    def __init__(
        self,
        model: Source,
        options: SessionOptions | None = None,
        *,
        device: str | None = None,
        executor: _native.Executor | None = None,
        largest: Mapping[str, int] | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        """Opens an ONNX file, an executable, an `hf:` reference or the bytes of a model.

        Any session option may be a keyword, such as `memory="64MiB"` or `threads=4`, and wins over
        `options`. `device` is short for `device_type`. Sessions with one `executor` share its
        threads and its budget. `largest` has the most that named axes will be, and the session is
        refused at once if that would not fit.
        """
        own, model, sizes = (
            merged(options, device, keywords),
            located(model),
            sizes_of(largest or {}),
        )
        self._native = _native.Session(model, own, executor, list(sizes.items()), False)
        described = parse(self._native.description)
        self.inputs = specs(described["inputs"])
        self.optional_inputs = specs(described["optional_inputs"])
        self._names: list[str] = described["outputs"]
        declared = {spec.name: spec for spec in specs(described["declared_outputs"])}
        self.outputs = [declared.get(name, TensorSpec(name, None, None)) for name in self._names]
        self.metadata = Metadata(**described["metadata"])
        self._labels, self._depths = described["labels"], described["stream_depths"]
        self._model = model if isinstance(model, bytes) else os.path.abspath(model)  # noqa: PTH100
        self._largest = sizes
        self._unpicklable = "shares an executor" if executor else ""

    @property
    def options(self) -> SessionOptions:
        """A copy of the options that it was built with."""
        return SessionOptions._of(self._native.options())

    def run(
        self,
        inputs: Inputs = None,
        *,
        cancel: _native.Cancel | None = None,
        profile: Profile | None = None,
    ) -> dict[str, Any]:
        """Runs the model on a dict of inputs, or on its only input, and gives its outputs by name.

        An input is an array, a DLPack tensor or a nested list. A contiguous array is read in place,
        so nothing may write to it meanwhile. An output is a new array, or for a classifier's map a
        list of dicts.
        """
        values = inputs if type(inputs) is dict else by_name(inputs, self.inputs)
        arrays = self._native.run(values, None, cancel, profile._native if profile else None)
        outputs: dict[str, Any] = dict(zip(self._names, arrays, strict=True))
        for name, labels in self._labels.items():
            outputs[name] = labelled(outputs[name], labels)
        return outputs

    def stream(
        self, items: Iterable[Inputs], *, cancel: _native.Cancel | None = None
    ) -> Iterator[dict[str, Any]]:
        """Runs each of `items`, whose shapes may differ, and yields their outputs in order.

        Another thread takes the next item while one runs, as the buffering options say.
        """
        from ._arrays import dense

        reads, runs = self._depths
        dtypes = {spec.name: spec.dtype for spec in [*self.inputs, *self.optional_inputs]}

        def kept(item: Inputs) -> dict[str, Any]:
            # The producer may fill the same array again while this one runs.
            values = by_name(item, self.inputs).items()
            return {
                name: dense(value, f"input `{name}`", dtypes.get(name)).copy()
                for name, value in values
                if value is not None
            }

        read = ahead(map(kept, items), reads) if reads else items
        return ahead((self.run(item, cancel=cancel) for item in read), runs)

    def plan(self, inputs: Inputs = None, /, **dims: int) -> Plan:
        """Tells how a run would go, and why, without taking its memory.

        Give sample inputs, or the sizes of named axes, as in `plan(batch_size=1000)`. Any other
        open axis counts as 1.
        """
        title = "model" if isinstance(self._model, bytes) else os.path.basename(self._model)  # noqa: PTH119
        return Plan(*self._native.plan(*self._outline(inputs, dims, 1), title))

    def prepare(self, inputs: Inputs = None, /, **dims: int) -> None:
        """Compiles for sample inputs, or for the sizes of named axes, so that no run has to."""
        self._native.prepare(*self._outline(inputs, dims, None))

    def export(self, path: Path, inputs: Inputs = None, /, **dims: int) -> None:
        """Compiles as `prepare` does, and writes an executable, whose name ends in `.serigraph`."""
        usual = None if self.options.compile_engine else 1
        self._native.export(*self._outline(inputs, dims, usual), with_suffix(path, ".serigraph"))

    def replace_weights(self, weights: Mapping[str, Any]) -> None:
        """Gives weights new values, under `constant_weights=False` or `updatable_named_buffers`."""
        self._native.replace_weights(dict(weights))
        self._unpicklable = "has replaced weights"

    @property
    def random_state(self) -> tuple[int, int]:
        """What random operators draw from next. It needs `enable_load_and_offload_rng_state`."""
        return self._native.random_state()

    @random_state.setter
    def random_state(self, state: tuple[int, int]) -> None:
        self._native.set_random_state(*state)

    def _outline(
        self, inputs: Inputs, dims: Mapping[str, int], usual: int | None
    ) -> tuple[dict[str, Any], list[tuple[str, str, list[int]]]]:
        """The inputs that were given, and shapes for the others, whose open axes are `usual`."""
        values, shapes = by_name(inputs, self.inputs), []
        named = {axis for spec in self.inputs for axis in spec.shape or () if isinstance(axis, str)}
        for axis in sizes_of(dims):
            if axis not in named:
                known = ", ".join(sorted(named)) or "none"
                raise InputError(
                    f"no input has an axis called `{axis}`; the named axes are: {known}"
                )
        batches = [count] if (count := self.options.batches_per_step) > 1 else []
        for name, dtype, shape in self.inputs:
            if name in values:
                continue
            sizes = [
                axis if isinstance(axis, int) else dims.get(axis or "", usual)
                for axis in shape or ()
            ]
            known_sizes = [size for size in sizes if size is not None]
            if shape is None or len(known_sizes) < len(sizes):
                raise InputError(
                    f"input `{name}` has the open shape {shape}; "
                    "give a sample of it, or the sizes of its named axes"
                )
            shapes.append((name, dtype or "", batches + known_sizes))
        return values, shapes

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the same model again."""
        if self._unpicklable:
            raise TypeError(
                f"a session that {self._unpicklable} cannot be pickled; open one in each process"
            )
        return functools.partial(Session, largest=self._largest), (self._model, self.options)

    def __repr__(self) -> str:
        return f"Session(inputs={self.inputs}, outputs={self.outputs})"
