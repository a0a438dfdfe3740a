"""The settings of ONNX Runtime's allocators. Serigraph plans its memory instead."""

import enum

from ._settings import no_effect


class OrtAllocatorType(enum.IntEnum):
    """Has no effect."""

    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(enum.IntEnum):
    """Has no effect."""

    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtMemoryInfo:
    """Has no effect."""

    def __init__(
        self, name: str, allocator: OrtAllocatorType, device_id: int, memory: OrtMemType
    ) -> None:
        no_effect("`OrtMemoryInfo`")


class OrtArenaCfg:
    """Has no effect. The variable `SERIGRAPH_MEMORY` sets a budget."""

    def __init__(self, *settings: object) -> None:
        no_effect("`OrtArenaCfg`")


def create_and_register_allocator(memory: OrtMemoryInfo, arena: OrtArenaCfg | None) -> None:
    """Has no effect."""
    no_effect("`create_and_register_allocator`")
