"""The devices of this machine."""

from typing import Any, NamedTuple

from . import _native
from ._json import parse


class Device(NamedTuple):
    """A device, as `serigraph devices --json` lists it. `type` is a value of `deviceType`."""

    id: int
    type: str
    name: str | None
    pci_address: str | None
    target: dict[str, Any]


def devices() -> list[Device]:
    """The CPU, and any GPUs and IPUs."""
    return [Device(**device) for device in parse(_native.devices())]
