"""Finds what a model does not declare of its outputs, by compiling it for sample shapes."""

from collections.abc import Sequence

from .. import _native, errors
from .._model import TensorSpec


def _is_open(spec: TensorSpec) -> bool:
    return spec.shape is None or not all(isinstance(axis, int) for axis in spec.shape)


def completed(
    session: _native.Session,
    inputs: Sequence[TensorSpec],
    names: Sequence[str],
    outputs: list[TensorSpec],
) -> list[TensorSpec]:
    """`outputs`, with what two samples tell. `names` are those that the session gives."""
    is_static = not any(map(_is_open, inputs))
    lacking = {
        spec.name
        for spec in outputs
        if spec.name in names
        and (spec.dtype is None or spec.shape is None or (is_static and _is_open(spec)))
    }
    if not lacking or any(spec.shape is None for spec in inputs):
        return outputs
    axes = dict.fromkeys(
        axis for spec in inputs for axis in spec.shape or () if not isinstance(axis, int)
    )
    sizes = {axis: (8 * number, 24 * number) for number, axis in enumerate(axes, 2)}

    def sample(which: int) -> dict[str, tuple[str, list[int]]]:
        shapes = [
            (
                name,
                dtype or "",
                [axis if isinstance(axis, int) else sizes[axis][which] for axis in shape or ()],
            )
            for name, dtype, shape in inputs
        ]
        return dict(zip(names, session.output_infos(shapes), strict=True))

    try:
        first, second = sample(0), sample(1)
    except errors.Error:
        # The model takes no such sizes, or needs its inputs' values.
        return outputs
    named = {pair: axis for axis, pair in sizes.items()}

    def found(spec: TensorSpec) -> TensorSpec:
        (dtype, small), (_, large) = first[spec.name], second[spec.name]
        pairs = zip(small, large, strict=False)
        shape = tuple(a if a == b else named.get((a, b)) for a, b in pairs)
        return TensorSpec(
            spec.name, spec.dtype or dtype, shape if len(small) == len(large) else None
        )

    return [found(spec) if spec.name in lacking else spec for spec in outputs]
