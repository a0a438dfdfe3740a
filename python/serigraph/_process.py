"""Tells the extension which thread handles signals, and when the process forks."""

import os
import threading

from . import _native


def _start_child() -> None:
    _native.after_fork_in_child()
    _native.set_main_thread(threading.get_ident())


def watch() -> None:
    _native.set_main_thread(threading.main_thread().ident or 0)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_native.before_fork,
            after_in_parent=_native.after_fork_in_parent,
            after_in_child=_start_child,
        )
