"""Checks all of the CUDA backend that needs no GPU. Needs Rust, and a C++ compiler as `c++`."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent
REPOSITORY = TESTS.parent
BUILT_INS = REPOSITORY / "crates" / "serigraph-cuda" / "src" / "simulator" / "hardware.hpp"


def last_line_of(*arguments: str | Path) -> str:
    output = subprocess.check_output([sys.executable, *arguments], text=True)
    return output.splitlines()[-1]


def run_ignored(name: str, variables: Mapping[str, str], *flags: str) -> None:
    """Runs the tests with `name` in theirs, which a plain `cargo test` reports as ignored."""
    command = ["cargo", "test", "--workspace", "--test", "cuda", "--test", "stack", "--test", "cli"]
    command += ["--", "--ignored", name, *flags]
    subprocess.run(command, cwd=REPOSITORY, env={**os.environ, **variables}, check=True)


def build_stand_in(folder: Path) -> None:
    library = folder / "libcuda.so"
    defines = [f'-DSCRATCH="{folder}"', f'-DHOST_BUILT_INS="{BUILT_INS}"']
    flags = ["-std=c++17", "-O1", "-Wall", "-Werror", "-shared", "-fPIC", *defines]
    subprocess.run(["c++", *flags, TESTS / "gpu" / "stand_in.cpp", "-o", library], check=True)
    for name in ["libnvrtc.so", "libcublasLt.so"]:
        (folder / name).symlink_to(library)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        build_stand_in(Path(folder))
        # The tests would otherwise share the stand-in's memory.
        run_ignored("cuda::on_a_driver", {"LD_LIBRARY_PATH": folder}, "--test-threads=1")
    find_nvrtc = "import nvidia; print(nvidia.__path__[0] + '/cu13/lib')"
    variables = {
        "LD_LIBRARY_PATH": last_line_of(
            TESTS / "peers" / "environment.py", "nvrtc", "-c", find_nvrtc
        ),
        "SERIGRAPH_MINILM": last_line_of(TESTS / "peers" / "run.py", "fetch", "--model", "minilm"),
    }
    run_ignored("the_kernels", variables)


if __name__ == "__main__":
    main()
