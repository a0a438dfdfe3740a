"""Fine-tunes a model's folder on a table of text, and scores one."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Literal, NamedTuple

from . import _native
from ._json import parse
from ._options import SessionOptions, merged
from ._trainer import Optimizer, _patterns

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._declared import Keywords
    from ._model import Path


class Score(NamedTuple):
    """The mean loss of some rows, and the share of right answers where a loss has any."""

    loss: float
    accuracy: float | None


class Epoch(NamedTuple):
    """One pass over the table."""

    number: int
    training: Score
    held_out: Score | None


class Tuned(NamedTuple):
    """How a run ended."""

    saved_epoch: int
    held_out: Score | None
    """That of the epoch which was saved."""
    epochs: list[Epoch]
    plan: str
    """The report that `serigraph train` starts with."""


class ClassScore(NamedTuple):
    """How well a classifier finds one label."""

    label: str
    rows: int
    precision: float
    recall: float
    f1: float


class Evaluation(NamedTuple):
    """How well a model does on a table."""

    task: str
    rows: int
    loss: float
    accuracy: float | None
    perplexity: float | None
    classes: list[ClassScore]


def _source(
    folder: Path, data: Path, columns: list[str | None], context: int | None
) -> dict[str, object]:
    named = dict(zip(["column", "pair_column", "label_column"], columns, strict=True))
    return {"folder": os.fspath(folder), "data": os.fspath(data), "context": context, **named}


def tune(
    folder: Path,
    data: Path,
    output: Path,
    options: SessionOptions | None = None,
    *,
    task: Literal["classify", "multi-label", "regress", "embed", "generate"] | None = None,
    column: str | None = None,
    pair_column: str | None = None,
    label_column: str | None = None,
    context: int | None = None,
    validate: float | Path | None = None,
    epochs: int | None = None,
    batch: int | None = None,
    seed: int | None = None,
    optimizer: Optimizer | None = None,
    learning_rate: float | None = None,
    warmup: int | None = None,
    schedule: Literal["constant", "linear", "cosine"] | None = None,
    lora: int | None = None,
    lora_alpha: float | None = None,
    freeze: str | Iterable[str] = (),
    train_only: str | Iterable[str] = (),
    keep: Literal["best", "last"] = "best",
    patience: int | None = None,
    checkpoint: Path | None = None,
    checkpoint_every: int | None = None,
    resume: Path | None = None,
    on_step: Callable[[int, int, float], object] = lambda *_: None,
    device: str | None = None,
    **keywords: Unpack[Keywords],
) -> Tuned:
    """Fine-tunes the model of `folder` on the table `data`, and writes the folder `output`.

    The keywords are the flags of `serigraph train`, with the same defaults, or any session option.
    An `optimizer` brings its own rate. `on_step` hears each step's number, the count of all and the
    loss, and ends the run by raising.
    """
    if optimizer is not None and learning_rate is None:
        learning_rate = optimizer.learning_rate
    settings: dict[str, object] = {
        "task": task,
        "validate": validate,
        "epochs": epochs,
        "batch": batch,
        "seed": seed,
        "optimizer": optimizer or Optimizer("adamw", 0),
        "learning_rate": learning_rate,
        "warmup": warmup,
        "schedule": schedule,
        "lora": lora,
        "lora_alpha": lora_alpha,
        "freeze": _patterns(freeze),
        "train_only": _patterns(train_only),
        "keep": keep,
        "patience": patience,
        "checkpoint": checkpoint,
        "checkpoint_every": checkpoint_every,
        "resume": resume,
    }
    source = _source(folder, data, [column, pair_column, label_column], context)
    found = _native.tune(
        source, os.fspath(output), merged(options, device, keywords), settings, on_step
    )
    saved, score, passes, plan = parse(found)
    each = [Epoch(number, Score(*own), held and Score(*held)) for number, own, held in passes]
    return Tuned(saved, score and Score(*score), each, plan)


def evaluate(
    folder: Path,
    data: Path,
    options: SessionOptions | None = None,
    *,
    column: str | None = None,
    pair_column: str | None = None,
    label_column: str | None = None,
    context: int | None = None,
    device: str | None = None,
    **keywords: Unpack[Keywords],
) -> Evaluation:
    """Scores the model of `folder` on the table `data`, which is one that `tune` would take."""
    source = _source(folder, data, [column, pair_column, label_column], context)
    found = parse(_native.evaluate(source, merged(options, device, keywords)))
    return Evaluation(**found | {"classes": [ClassScore(**it) for it in found["classes"]]})
