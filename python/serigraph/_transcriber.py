"""Writes down speech."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, NamedTuple

from . import _native
from ._json import parse
from ._options import SessionOptions, merged
from .errors import InputError

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._declared import Keywords
    from ._model import Array, Path


class Segment(NamedTuple):
    """A stretch of speech, with its times in seconds."""

    start: float
    end: float
    text: str


class Transcript(NamedTuple):
    """All that was said. `srt` and `vtt` are its subtitles, and `duration` is in seconds."""

    text: str
    segments: list[Segment]
    language: str | None
    duration: float
    srt: str
    vtt: str


class Transcriber:
    """A Whisper model, which writes down speech of any length in flat memory."""

    languages: list[str]
    """The codes of the languages that it knows."""

    def __init__(
        self,
        folder: Path,
        options: SessionOptions | None = None,
        *,
        device: str | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        """Opens a model's folder or an `hf:` reference. Any session option may be a keyword."""
        self._native = _native.Transcriber(os.fspath(folder), merged(options, device, keywords))
        self.languages = self._native.languages

    def transcribe(
        self,
        audio: Path | Array,
        *,
        rate: int | None = None,
        language: str | None = None,
        cancel: _native.Cancel | None = None,
    ) -> Transcript:
        """Transcribes a WAV, FLAC, MP3 or Ogg file, or one channel of samples at `rate`.

        Samples are floats from -1 to 1. Without a `language`, that of the first speech is taken.
        """
        sound: str | tuple[Array, int]
        if isinstance(audio, str | os.PathLike):
            sound = os.fspath(audio)
        else:
            from ._arrays import dense

            samples = dense(audio, "the sound", "float32")
            if rate is None or not 0 < rate < 1 << 32:
                raise InputError("samples need their `rate`, such as rate=16000")
            if samples.ndim != 1 or samples.dtype.kind != "f":
                raise InputError(
                    f"the sound is {samples.dtype} of shape {samples.shape}; give one channel of"
                    " floats from -1 to 1"
                )
            sound = (samples.astype("float32", copy=False), rate)
        text, segments, *rest = parse(self._native.transcribe(sound, language, cancel))
        return Transcript(text, [Segment(*segment) for segment in segments], *rest)
