"""Plans and profiles."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from . import _native
from ._json import parse
from ._model import with_suffix

if TYPE_CHECKING:
    from ._model import Path


class Plan:
    """How a run or a training step would go, and why. Print it, or leave it last in a notebook."""

    def __init__(self, text: str, json: str, html: str | None = None) -> None:
        self._text, self._json, self._html = text, json, html

    @property
    def peak_bytes(self) -> int:
        """The most memory that it would take."""
        return int(self.to_dict()["peak_bytes"])

    def to_dict(self) -> dict[str, Any]:
        """All of it, with the keys of `serigraph plan --json`."""
        return dict(parse(self._json))

    def to_html(self) -> str:
        """A page that needs no other file. That of a run has charts."""
        import html

        return (
            self._html
            or f'<!doctype html><meta charset="utf-8"><pre>{html.escape(self._text)}</pre>'
        )

    def _repr_html_(self) -> str:
        import html

        # In a frame, its styles stay out of the notebook.
        page, style = html.escape(self.to_html()), "width: 100%; height: 40em; border: 0"
        return f'<iframe title="Plan" sandbox style="{style}" srcdoc="{page}"></iframe>'

    def __repr__(self) -> str:
        return self._text.rstrip()


class Profile:
    """The time of each step, over all the runs that were given it. Print it for a table."""

    def __init__(self) -> None:
        self._native = _native.Profile()

    def to_dict(self) -> dict[str, Any]:
        """All of it, with the keys of `serigraph bench --profile --json`."""
        return dict(parse(self._native.to_json()))

    def save_trace(self, path: Path) -> None:
        """Writes the timeline to a `.json` file that Perfetto opens."""
        import pathlib

        pathlib.Path(with_suffix(path, ".json")).write_bytes(self._native.to_trace())

    def __repr__(self) -> str:
        return self._native.to_text().rstrip()
