"""Reads what the extension describes. `json` is imported late, to keep `import serigraph` quick."""

from typing import Any


def parse(text: str) -> Any:  # noqa: ANN401
    import json

    return json.loads(text)
