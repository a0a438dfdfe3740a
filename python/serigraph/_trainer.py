"""Fine-tuning, a batch at a time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from . import _native
from ._json import parse
from ._model import TensorSpec, by_name, located, specs, with_suffix
from ._options import SessionOptions, merged
from ._reports import Plan

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._declared import Keywords
    from ._model import Array, Inputs, Path, Source


class Optimizer(NamedTuple):
    """How gradients become updates. What is None keeps the default of `serigraph train`."""

    name: Literal["adamw", "sgd", "lamb"]
    learning_rate: float
    momentum: float | None = None
    betas: tuple[float, float] | None = None
    epsilon: float | None = None
    weight_decay: float | None = None
    clip_norm: float | None = None


class Outcome(NamedTuple):
    """What a step or an evaluation found."""

    loss: float
    """The batch's mean loss, before any update."""
    accuracy: float | None
    """The share of targets that were right, under a cross-entropy."""
    terms: int
    """How many losses the mean is of, which is the weight of this batch among others."""
    gradient_norm: float | None
    """The length of the whole gradient, before any clipping. An evaluation has none."""
    skipped: bool
    """Whether automatic loss scaling left the update out."""


def _patterns(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


class Trainer:
    """Fine-tunes a model that was exported for inference, and writes it back as ONNX."""

    inputs: list[TensorSpec]
    """The inputs that a step must be given."""

    def __init__(
        self,
        model: Source,
        optimizer: Optimizer,
        options: SessionOptions | None = None,
        *,
        loss: Literal[
            "cross-entropy",
            "binary-cross-entropy",
            "mse",
            "l1",
            "model",
            "next-token",
            "in-batch-negatives",
        ] = "cross-entropy",
        output: str | None = None,
        new_head: int | None = None,
        untie: bool = False,
        freeze: str | Iterable[str] = (),
        train_only: str | Iterable[str] = (),
        also_train: str | Iterable[str] = (),
        exclusive_classes: bool = False,
        seed: int | None = None,
        dropout: bool = True,
        device: str | None = None,
        executor: _native.Executor | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        """Opens a model, with options as `Session` takes them.

        The loss is on `output`, or else on the first. `new_head` gives the model a last layer of so
        many classes, and `untie` lets tied copies of a weight train apart. `freeze`, `train_only`
        and `also_train` are names, globs or parts of names. `exclusive_classes` says that a
        sigmoid's target holds classes, not labels. `seed` is for the head, dropout and rounding.
        """
        if not isinstance(optimizer, Optimizer):
            raise TypeError('`optimizer` must be an Optimizer, such as Optimizer("adamw", 1e-4)')
        settings = {
            "optimizer": optimizer,
            "loss": loss,
            "output": output,
            "new_head": new_head,
            "untie": untie,
            "freeze": _patterns(freeze),
            "train_only": _patterns(train_only),
            "also_train": _patterns(also_train),
            "exclusive_classes": exclusive_classes,
            "seed": seed,
            "dropout": dropout,
        }
        own = merged(options, device, keywords)
        self._native = _native.Trainer(located(model), own, executor, settings)
        self._learning_rate = optimizer.learning_rate
        self.inputs = specs(parse(self._native.inputs))

    def step(self, inputs: Inputs, target: Any = None) -> Outcome:  # noqa: ANN401
        """Makes one update from a batch. One that is refused, or that diverges, makes none."""
        return Outcome(*self._native.step(by_name(inputs, self.inputs), target))

    def evaluate(self, inputs: Inputs, target: Any = None) -> Outcome:  # noqa: ANN401
        """The loss of a batch, with no dropout and no update."""
        return Outcome(*self._native.evaluate(by_name(inputs, self.inputs), target))

    def plan(self, inputs: Inputs, target: Any = None) -> Plan:  # noqa: ANN401
        """Tells how a step on such a batch would run, without taking its memory."""
        return Plan(*self._native.plan(by_name(inputs, self.inputs), target))

    @property
    def steps(self) -> int:
        """How many steps it has taken, with those before a resumed checkpoint."""
        return self._native.steps()

    @property
    def learning_rate(self) -> float:
        """The rate of the steps that follow. Setting it compiles nothing again."""
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._native.set_learning_rate(rate)
        self._learning_rate = rate

    def weight(self, name: str) -> Array:
        """A copy of a weight as it is now."""
        return self._native.weight(name)

    def save(self, path: Path) -> None:
        """Writes the model with its new weights, to an `.onnx` file, whole or not at all."""
        self._native.save(with_suffix(path, ".onnx"))

    def checkpoint(self, path: Path, notes: Mapping[str, str] | None = None) -> None:
        """Writes what `resume` needs, with your own `notes`, to a `.safetensors` file."""
        self._native.checkpoint(with_suffix(path, ".safetensors"), dict(notes or {}))

    def resume(self, path: Path, *, anyway: bool = False) -> dict[str, str]:
        """Goes on from a checkpoint, and gives its notes. `anyway` accepts a changed model."""
        return self._native.resume(path, anyway)
