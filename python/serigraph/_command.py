"""The `serigraph` command."""

import signal
import sys

from . import _native

# The interpreter's heap counts in such steps, so that a budget which a refusal named works.
_STEP_BYTES = 4 << 20


def _heap_bytes() -> int:
    try:
        with open("/proc/self/status", "rb") as status:  # noqa: PTH123 (pathlib is slow to import)
            sizes = [int(line.split()[1]) << 10 for line in status if line.startswith(b"RssAnon:")]
    except OSError:
        sizes = []
    return (sum(sizes) // _STEP_BYTES + 1) * _STEP_BYTES


def main() -> int:
    """Runs the command line, and gives its exit status."""
    # Python's own handler would wait for the command to end.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.command(["serigraph", *sys.argv[1:]], _heap_bytes())
