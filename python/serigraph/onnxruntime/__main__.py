"""Runs a program with Serigraph in place of `onnxruntime`."""

import os
import runpy
import sys
from pathlib import Path

from ._install import STAND_IN, install

USAGE = "usage: python -m serigraph.onnxruntime (SCRIPT.py | -m MODULE) [ARGUMENT ...]"


def _enter(arguments: list[str]) -> None:
    install()
    # Any Python that the program starts gets Serigraph too.
    paths = filter(None, [STAND_IN, os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"], sys.argv[:] = os.pathsep.join(paths), arguments


def main() -> int:
    match sys.argv[1:]:
        case ["-h" | "--help"]:
            print(USAGE, __doc__, sep="\n\n")
        case ["-m", module, *arguments]:
            _enter(["-m", *arguments])
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *arguments] if Path(script).exists():
            if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
                sys.path[0] = str(Path(script).resolve().parent)
            _enter([script, *arguments])
            runpy.run_path(str(Path(script).absolute()), run_name="__main__")
        case [script, *_] if not script.startswith("-"):
            print(f"error: there is no script `{script}`", file=sys.stderr)
            return 2
        case _:
            print(USAGE, file=sys.stderr)
            return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
