"""Takes items from an iterator before they are asked for."""

import os
import threading
from collections.abc import Iterator
from typing import TypeVar

from .errors import Error

T = TypeVar("T")


def ahead(items: Iterator[T], depth: int) -> Iterator[T]:
    """The same items, of which a thread makes up to `depth` early. An error keeps its place."""
    if depth == 0:
        yield from items
        return
    import queue

    made: queue.SimpleQueue[list[T] | BaseException] = queue.SimpleQueue()
    room, closed = threading.Semaphore(depth), threading.Event()

    def make() -> None:
        try:
            while room.acquire() and not closed.is_set():
                made.put([next(items)])
        except BaseException as error:
            made.put(error)

    # It may be waiting for an item that never comes, which must not keep the process alive.
    threading.Thread(target=make, name="serigraph-stream", daemon=True).start()
    process = os.getpid()
    try:
        while not isinstance(entry := made.get(), StopIteration):
            if isinstance(entry, BaseException):
                raise entry
            room.release()
            yield entry.pop()
            if os.getpid() != process:
                raise Error("a stream cannot go on in a forked child; start a new one there")
    finally:
        if os.getpid() == process:
            closed.set()
            room.release()
