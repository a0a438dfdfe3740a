"""Generates text with a language model."""

from __future__ import annotations

import operator
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypedDict

from . import _native
from ._json import parse
from ._options import SessionOptions, merged
from .errors import Error, InputError, OptionsError

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from ._declared import Keywords
    from ._model import Path

Prompt: TypeAlias = str | Sequence[Mapping[str, str]] | Sequence[int]
_Piece: TypeAlias = tuple[str, str | None] | Error


class Settings(TypedDict, total=False):
    """How tokens are chosen, and when that ends. What is left out is the model's own."""

    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    seed: int | None
    stop: str | Sequence[str]
    ignore_eos: bool
    speculation: bool
    logprobs: bool
    raw: bool


_USUAL = Settings(seed=None, stop=(), ignore_eos=False, speculation=True, logprobs=False, raw=False)


class Generation(NamedTuple):
    """A whole answer. `finish_reason` is "end", "stop", "length" or "context"."""

    text: str
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: str
    prompt_tokens: int
    cached_tokens: int
    guessed_tokens: int
    first_token_ms: float
    prompt_tokens_per_second: float
    tokens_per_second: float


def _plain(prompt: Any) -> str | list[Any]:  # noqa: ANN401
    if isinstance(prompt, str):
        prompt.encode()
        return prompt
    items: list[Any] = [prompt] if isinstance(prompt, bytes | bytearray) else list(prompt)
    if all(hasattr(it, "__index__") and 0 <= it < 1 << 32 for it in items):
        return items
    turns = [(it.get("role"), it.get("content")) for it in items if isinstance(it, Mapping)]
    if len(turns) < len(items) or not all(isinstance(it, str) for turn in turns for it in turn):
        raise InputError(
            "a prompt is a text, a list of token ids, or a list of dicts whose `role` and"
            " `content` are texts"
        )
    return turns


class Generator:
    """A language model with its tokenizer, its chat template and its cache.

    Answers that are open at the same time, on any threads, advance together.
    """

    model: str
    """The file of the decoder that it chose."""
    context: int
    """The most tokens of a prompt and its answer, within the model's limit and the budget."""
    can_chat: bool
    """Whether the model has a chat template."""
    settings: Settings
    """What an answer goes by unless it is told otherwise. They start as the model's own."""

    def __init__(
        self,
        folder: Path,
        options: SessionOptions | None = None,
        *,
        context: int | None = None,
        device: str | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        """Opens a model's folder, an `.onnx` file within one, or an `hf:` reference.

        Any session option may be a keyword. `memory` covers the tokenizer and the cache too.
        """
        own = merged(options, device, keywords)
        self._native = _native.Generator(os.fspath(folder), own, context)
        described = parse(self._native.description)
        self.model, self.context = described["model"], described["context"]
        self.can_chat, self.settings = described["can_chat"], _USUAL | described["settings"]
        self._pieces: dict[int, deque[_Piece]] = {}
        # The collector may close a stream on the thread that holds it.
        self._lock = threading.RLock()

    def generate(self, prompt: Prompt, **settings: Unpack[Settings]) -> Generation:
        """Answers a text, a list of messages or a list of token ids."""
        return self.generate_many([prompt], **settings)[0]

    def generate_many(
        self, prompts: Iterable[Prompt], **settings: Unpack[Settings]
    ) -> list[Generation]:
        """Answers several prompts together, which is faster than one by one."""
        if isinstance(prompts, str):
            raise InputError("`generate_many` takes a list of prompts; for one, call `generate`")
        with ExitStack() as stack:
            streams = [stack.enter_context(self.stream(it, **settings)) for it in prompts]
            return [stream.result() for stream in streams]

    def stream(self, prompt: Prompt, **settings: Unpack[Settings]) -> TextStream:
        """Starts an answer, whose text comes in pieces as it is generated."""
        if unknown := settings.keys() - self.settings.keys():
            raise OptionsError(
                f"there is no setting `{min(unknown)}`; they are: {', '.join(self.settings)}"
            )
        own: dict[str, Any] = {**self.settings, **settings}
        # To ask how tokens are drawn is to ask for drawing.
        if settings.keys() & {"top_k", "top_p", "min_p"} and "temperature" not in settings:
            own["temperature"] = own["temperature"] or 1.0
        own["stop"] = [own["stop"]] if isinstance(own["stop"], str) else list(own["stop"] or ())
        for name in ("max_tokens", "seed", "top_k"):
            value = own[name]
            if (value is None and name == "top_k") or not 0 <= operator.index(value or 0) < 1 << 64:
                raise OptionsError(f"`{name}` is {value}, and must be a whole number, 0 or more")
        with self._lock:
            sequence = self._native.start(_plain(prompt), own)
            self._pieces[sequence] = deque()
        return TextStream(self, sequence)

    def tokenize(self, prompt: Prompt, *, raw: bool = False) -> list[int]:
        """The tokens that the model is given for `prompt`."""
        return self._native.tokenize(_plain(prompt), raw)

    def _next(self, sequence: int) -> _Piece | None:
        while (pieces := self._pieces.get(sequence)) is not None:
            with self._lock:
                if pieces:
                    return pieces.popleft()
                try:
                    # A Ctrl-C between a step and its delivery would lose others' text.
                    self._native.step(self._pieces)
                except Error as error:
                    for each in self._pieces.values():
                        each.append(error)
        return None

    def _close(self, sequence: int) -> None:
        with self._lock:
            if self._pieces.pop(sequence, None) is not None:
                self._native.cancel(sequence)


class TextStream(Iterator[str]):
    """The pieces of an answer. Closing it, or dropping it, ends the answer."""

    def __init__(self, generator: Generator, sequence: int) -> None:
        """`Generator.stream` makes it."""
        self._generator, self._sequence = generator, sequence
        self._result: Generation | None = None

    def __next__(self) -> str:
        """The next piece, which is whole characters."""
        while (piece := self._generator._next(self._sequence)) is not None:
            if isinstance(piece, Error):
                self.close()
                raise piece
            text, answer = piece
            if answer is not None:
                self._result = Generation(**parse(answer))
                self.close()
            if text:
                return text
        raise StopIteration

    def result(self) -> Generation:
        """Generates the rest, and gives the whole answer."""
        deque(self, maxlen=0)
        if self._result is None:
            raise InputError("the answer was closed before its end")
        return self._result

    def close(self) -> None:
        """Ends the answer, and frees its place for another."""
        self._generator._close(self._sequence)

    def __enter__(self) -> Self:
        """It is closed when the block ends."""
        return self

    def __exit__(self, *_: object) -> None:
        """Closes it."""
        self.close()

    def __del__(self) -> None:
        """Closes it."""
        self.close()
