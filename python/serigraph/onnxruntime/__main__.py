"""Runs a program with Serigraph in place of `onnxruntime`."""

import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from ._install import STAND_IN, install

USAGE = "usage: python -m serigraph.onnxruntime (SCRIPT.py | -m MODULE) [ARGUMENT ...]"


def _enter(arguments: list[str]) -> ModuleType:
    """Gives the program's `__main__`, which stays for its threads and its exit handlers."""
    install()
    # Any Python that the program starts gets Serigraph too.
    paths = filter(None, [STAND_IN, os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"], sys.argv[:] = os.pathsep.join(paths), arguments
    sys.modules["__main__"] = ModuleType("__main__")
    return sys.modules["__main__"]


def main() -> int:
    match sys.argv[1:]:
        case ["-h" | "--help"]:
            print(USAGE, __doc__, sep="\n\n")
        case ["-m", module, *arguments]:
            _enter(["-m", *arguments])
            # This is what `python -m` calls. The public function would put the old `__main__` back.
            runpy._run_module_as_main(module)  # type: ignore[attr-defined]
        case [script, *arguments] if Path(script).is_file():
            if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
                sys.path[0] = str(Path(script).resolve().parent)
            program, path = _enter([script, *arguments]), str(Path(script).absolute())
            program.__file__, program.__loader__ = path, SourceFileLoader("__main__", path)
            exec(compile(Path(path).read_bytes(), path, "exec"), vars(program))
        case [script, *_] if not script.startswith("-"):
            print(f"error: there is no script `{script}`", file=sys.stderr)
            return 2
        case _:
            print(USAGE, file=sys.stderr)
            return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
