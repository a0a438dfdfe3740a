"""Embeds, classifies and reranks texts."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from . import _native
from ._options import SessionOptions, merged
from .errors import InputError

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._declared import Keywords
    from ._model import Array, Path

# Ctrl-C is heard between windows of so many texts.
_WINDOW = 256


class Classification(NamedTuple):
    """A text's likeliest label, and the score of each label."""

    label: str
    score: float
    scores: dict[str, float]


class Ranked(NamedTuple):
    """A text's position among those that were given, and its score."""

    position: int
    score: float


class _TextTask:
    _kind: ClassVar[str]

    context: int
    """The tokens at which a text is cut, with a warning."""

    def __init__(
        self,
        folder: Path,
        options: SessionOptions | None = None,
        *,
        context: int | None = None,
        device: str | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        """Opens a model's folder or an `hf:` reference. Any session option may be a keyword."""
        own = merged(options, device, keywords)
        self._native = _native.TextTask(self._kind, os.fspath(folder), own, context)
        self._width, self.context, self._labels = self._native.description

    def _run(self, texts: Iterable[str], other: str | None, pairs: Iterable[str] = ()) -> Array:
        import numpy as np

        if isinstance(texts, str):
            raise InputError("give a list of texts, even for one")
        rest, seconds, parts = iter(texts), iter(pairs), [self._native.run([], other, [])]
        while window := list(islice(rest, _WINDOW)):
            second = list(islice(seconds, _WINDOW))
            if wrong := [it for it in window + second if not isinstance(it, str)]:
                raise InputError(f"each text must be a str, and one is {wrong[0]!r:.60}")
            parts.append(self._native.run(window, other, second))
        if cut := sum(cut for _, cut in parts):
            warnings.warn(f"{cut} of the texts were cut at {self.context} tokens", stacklevel=3)
        return np.concatenate([values for values, _ in parts])


class Embedder(_TextTask):
    """Turns texts into vectors, as sentence-transformers does."""

    _kind = "embed"

    @property
    def width(self) -> int:
        """The length of an embedding."""
        return self._width

    def embed(self, texts: Iterable[str], *, prompt_name: str | None = None) -> Array:
        """A row for each text. `prompt_name` names one of the model's prompts, such as "query"."""
        return self._run(texts, prompt_name)


class Classifier(_TextTask):
    """Gives texts a score for each of a model's labels."""

    _kind = "classify"

    @property
    def labels(self) -> list[str]:
        """All that it knows."""
        return list(self._labels)

    def classify(
        self, texts: Iterable[str], pairs: Iterable[str] | None = None
    ) -> list[Classification]:
        """One for each text, or for each with its second text in `pairs`.

        Scores are chances, unless the model predicts a number.
        """
        if pairs is not None and not isinstance(texts, str):
            texts, pairs = list(texts), [pairs] if isinstance(pairs, str) else list(pairs)
            if len(texts) != len(pairs):
                raise InputError(f"there are {len(texts)} texts and {len(pairs)} second ones")
        return [
            Classification(
                self._labels[row.argmax()],
                float(row.max()),
                dict(zip(self._labels, row.tolist(), strict=True)),
            )
            for row in self._run(texts, None, pairs or ())
        ]


class Reranker(_TextTask):
    """Scores how well texts answer a query, with a cross-encoder."""

    _kind = "rerank"

    def rerank(self, query: str, texts: Iterable[str]) -> list[Ranked]:
        """All the texts, the best first."""
        scores = self._run(texts, query)[:, 0].tolist()
        return sorted(map(Ranked, range(len(scores)), scores), key=lambda it: -it.score)
