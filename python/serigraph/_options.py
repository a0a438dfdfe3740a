"""Session options as attributes. The extension has their one declaration."""

from __future__ import annotations

import enum
import functools
import os
from collections.abc import Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _native
from ._json import parse
from .errors import OptionsError

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._declared import Attributes, Keywords
    from ._model import Path
else:
    Attributes = object


class OptionInfo(NamedTuple):
    """One option, as `serigraph options --json` lists it."""

    key: str
    type: str
    default: Any
    value: Any
    help: str
    set: bool
    effect: str
    reason: str | None


def _folded(key: str) -> str:
    """What both spellings of a key have in common."""
    return key.replace("_", "").lower()


@functools.cache
def _members() -> dict[str, list[str]]:
    """The names within each group, by its folded key and a dot."""
    members: dict[str, dict[str, None]] = {}
    for option in parse(_native.Options.declared()):
        prefix = ""
        for name in option["key"].split("."):
            members.setdefault(_folded(prefix), {})[name] = None
            prefix += f"{name}."
    return {prefix: list(names) for prefix, names in members.items()}


@functools.cache
def _floats() -> set[str]:
    """The options whose infinities JSON has as text, by their folded keys and a dot."""
    declared = parse(_native.Options.declared())
    return {_folded(it["key"]) + "." for it in declared if it["type"].startswith("a number")}


def _plain(value: Any) -> Any:  # noqa: ANN401
    """`value` in JSON's types."""
    if isinstance(value, _Group):
        return value._value("")
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


class _Table(MutableMapping[str, Any]):
    """An option that is a map. Changing it changes the options."""

    def __init__(self, group: _Group, name: str) -> None:
        self._group, self._name = group, name

    def __getitem__(self, key: str) -> Any:  # noqa: ANN401
        return self._group._value(self._name)[key]

    def __setitem__(self, key: str, value: object) -> None:
        setattr(self._group, self._name, {**self, key: value})

    def __delitem__(self, key: str) -> None:
        entries = dict(self)
        del entries[key]
        setattr(self._group, self._name, entries)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._group._value(self._name)))

    def __len__(self) -> int:
        return len(self._group._value(self._name))

    def __repr__(self) -> str:
        return repr(dict(self))


class _Group:
    """The options under one key. Changing it changes the whole."""

    # Every group of one set of options has the same cell.
    _cell: list[_native.Options]
    _prefix: str

    def __init__(self, cell: list[_native.Options], prefix: str) -> None:
        vars(self).update(_cell=cell, _prefix=prefix)

    def _value(self, name: str) -> Any:  # noqa: ANN401
        text = self._cell[0].get((self._prefix + name).removesuffix("."))
        if text is None:
            raise AttributeError(f"there is no option `{self._prefix}{name}`", name=name, obj=self)
        return parse(text)

    def _set(self, name: str, value: object) -> None:
        import json

        key, value = self._prefix + name, _plain(value)
        try:
            # Text goes as it would on the command line, unless that would take it for more.
            is_bare = isinstance(value, str) and not value.lstrip().startswith(tuple("[{'\""))
            text = (
                value if is_bare else "" if value is None else json.dumps(value, ensure_ascii=False)
            )
        except TypeError as error:
            raise OptionsError(f"`{key}` cannot be {value!r}: {error}") from None
        self._cell[0] = self._cell[0].with_value(key, text)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:  # noqa: ANN401
            if name in _Group.__annotations__ or name.startswith("__"):
                raise AttributeError(name)
            value, prefix = self._value(name), f"{self._prefix}{name}."
            if _folded(prefix) in _members():
                return _Group(self._cell, prefix)
            if isinstance(value, dict):
                return _Table(self, name)
            if value in ("inf", "-inf") and _folded(prefix) in _floats():
                return float(value)
            # A list could be changed to no effect.
            return tuple(value) if isinstance(value, list) else value

        def __setattr__(self, name: str, value: object) -> None:
            self._set(name, value)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_members()[_folded(self._prefix)]]

    def __repr__(self) -> str:
        return repr(self._value(""))


class SessionOptions(_Group, Attributes):
    """The options of a session or a trainer.

    Each is a keyword and an attribute, in PopART's spelling or in snake_case:

        options = SessionOptions(threads=4, micro_batch_size=8)
        options.batchSerializationSettings.factor = 2
        options.engineOptions["target.syncMethod"] = "polling"

    An enum is given by its name. `describe` lists them all.
    """

    def __init__(self, *, device: str | None = None, **options: Unpack[Keywords]) -> None:
        super().__init__([_native.Options()], "")
        self._update(device, options)

    def _update(self, device: str | None, options: Mapping[str, object]) -> None:
        for key, value in {**options, **({"deviceType": device} if device else {})}.items():
            self.set(key, value)

    @staticmethod
    def _of(native: _native.Options) -> SessionOptions:
        options = SessionOptions()
        options._cell[0] = native
        return options

    @staticmethod
    def from_file(path: Path) -> SessionOptions:
        """Reads TOML, or JSON if the name ends in `.json` or `.jsonc`."""
        return SessionOptions._of(_native.Options.from_file(path))

    @staticmethod
    def from_toml(text: str) -> SessionOptions:
        """Reads the text of a TOML file."""
        return SessionOptions._of(_native.Options.from_toml(text))

    @staticmethod
    def from_json(text: str) -> SessionOptions:
        """Reads the text of a JSON file."""
        return SessionOptions._of(_native.Options.from_json(text))

    def set(self, key: str, value: object) -> None:
        """Sets the option of a dotted key. Text is read as by `--set`, and None unsets it."""
        self._set(key, value)

    def is_set(self, key: str) -> bool:
        """Whether this option, or any in this group, was set."""
        return self._cell[0].is_set(key)

    def validate(self) -> None:
        """Raises `OptionsError` if the options break a rule between them."""
        self._cell[0].validate()

    @property
    def fingerprint(self) -> str:
        """The hash of every option that can change a compiled program."""
        return self._cell[0].fingerprint()

    def engine_flags(self) -> dict[str, str]:
        """The engine flags that follow from the options and the environment."""
        return dict(parse(self._cell[0].derive())["flags"])

    def describe(self) -> list[OptionInfo]:
        """Every option, with its help, its value and its effect on the chosen device."""
        return [OptionInfo(**option) for option in parse(self._cell[0].derive())["effects"]]

    def to_toml(self) -> str:
        """The options that are set."""
        return self._cell[0].to_toml()

    def to_json(self) -> str:
        """The options that are set."""
        return self._cell[0].to_json()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SessionOptions) and self.to_json() == other.to_json()

    def __reduce__(self) -> tuple[Any, ...]:
        return SessionOptions.from_json, (self.to_json(),)

    def __repr__(self) -> str:
        values = parse(self.to_json()).items()
        return f"SessionOptions({', '.join(f'{key}={value!r}' for key, value in values)})"


def merged(
    options: SessionOptions | None, device: str | None, keywords: Mapping[str, object]
) -> _native.Options:
    """`keywords` over `options`, which stay as they are."""
    if not isinstance(options, SessionOptions | None):
        raise TypeError(f"`options` must be SessionOptions, not {type(options).__name__}")
    own = SessionOptions() if options is None else SessionOptions._of(options._cell[0])
    own._update(device, keywords)
    return own._cell[0]
