"""Writes the type stubs of the options from their declarations, which the installed package has.

python tests/python/declare.py
"""

import json
import re
from pathlib import Path
from typing import Any

from serigraph import _native

STUBS = Path(__file__).parents[2] / "python" / "serigraph" / "_declared.pyi"
HEAD = """\
# Written by tests/python/declare.py, from the declarations in the crate `serigraph-options`.

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, Literal, TypedDict
"""

# By how the words for an option's values start.
TYPES = {
    "true or false": "bool",
    "a whole number": "int",
    "a number": "float",
    "a size": "int | str",
    "a list": "Sequence[Any]",
    "a set": "Sequence[Any]",
    "a table": "MutableMapping[str, Any]",
    "": "str",
}

Tree = dict[str, Any]


def annotation(option: dict[str, Any]) -> str:
    words = option["type"]
    kind = next(kind for start, kind in TYPES.items() if words.startswith(start))
    if words.startswith("one of "):
        kind = f"Literal{json.dumps(words.removeprefix('one of ').split(', '))}"
    return kind + (" | None" if option["default"] is None else "")


def spellings(key: str) -> list[str]:
    """The last name of a dotted key, in snake_case and in PopART's spelling."""
    prefix, dot, name = key.rpartition(".")
    snake = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
    known = (own for own in (snake, name) if _native.Options().get(prefix + dot + own) is not None)
    return list(dict.fromkeys(known))


def classes(title: str, tree: Tree, prefix: str) -> list[str]:
    """The class of a group, after those of its own groups."""
    inner, attributes, keywords = [], [], []
    for name, member in tree.items():
        if isinstance(member, dict):
            kind = f"{'' if not prefix else title}{name[0].upper()}{name[1:]}"
            inner += classes(kind, member, f"{prefix}{name}.")
            given, help_lines = f"{kind} | Mapping[str, Any]", []
        else:
            (option,) = member
            kind, help_lines = annotation(option), [f'    """{option["help"]}"""']
            given = kind.replace("MutableMapping", "Mapping")
        first, *others = spellings(prefix + name)
        attributes += [
            f"    {first}: {kind}",
            *help_lines,
            *(f"    {own}: {kind}" for own in others),
        ]
        keywords += [f"    {own}: {given}" for own in [first, *others]]
    own = [[f"class {title}:", *attributes]]
    own += [] if prefix else [["class Keywords(TypedDict, total=False):", *keywords]]
    return inner + ["\n".join(lines) + "\n" for lines in own]


def stubs() -> str:
    tree: Tree = {}
    for option in json.loads(_native.Options.declared()):
        *groups, name = option["key"].split(".")
        members = tree
        for group in groups:
            members = members.setdefault(group, {})
        members[name] = [option]
    return "\n".join([HEAD, *classes("Attributes", tree, "")])


if __name__ == "__main__":
    STUBS.write_text(stubs())
