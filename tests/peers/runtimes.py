"""Runs each runtime as a child process. All of them take Serigraph's command line."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import environment
import inputs
from inputs import Tensors

Arguments = Sequence[str | Path]

CHECK_TIMEOUT_SECONDS = 300


class RunError(Exception):
    """A runtime could not be started, failed or hung."""


@dataclass(frozen=True)
class Measurement:
    median_ms: float
    peak_bytes: int


@dataclass(frozen=True)
class Runtime:
    name: str
    command: Arguments
    variables: Mapping[str, str] = field(default_factory=dict)

    def version(self) -> str:
        return self.call(["--version"]).split()[-1]

    def run(self, model: Path, input_file: Path, flags: Arguments = ()) -> Tensors:
        with tempfile.TemporaryDirectory() as folder:
            output_file = Path(folder) / "out.npz"
            arguments: Arguments = ["run", model, "-i", input_file, "-o", output_file, *flags]
            self.call(arguments, timeout=CHECK_TIMEOUT_SECONDS)
            return inputs.load(output_file)

    def plan(self, model: Path, input_file: Path, flags: Arguments) -> dict[str, Any]:
        arguments: Arguments = ["plan", model, "-i", input_file, "--json", *flags]
        return dict(json.loads(self.call(arguments, timeout=CHECK_TIMEOUT_SECONDS)))

    def bench(self, model: Path, input_file: Path, runs: int, flags: Arguments) -> Measurement:
        report, peak_bytes = self.call_with_peak(
            ["bench", model, "-i", input_file, "--runs", str(runs), "--json", *flags]
        )
        return Measurement(json.loads(report)["median_ms"], peak_bytes)

    @contextmanager
    def turns(
        self, model: Path, input_file: Path, flags: Arguments
    ) -> Iterator[Callable[[int], Measurement]]:
        """Keeps a peer loaded and warm, and gives a function that times a number of its runs."""
        command = [str(word) for word in [*self.command, "turns", model, "-i", input_file, *flags]]
        pipe = subprocess.PIPE
        with (
            tempfile.TemporaryFile("w+") as messages,
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=messages, bufsize=0) as child,
        ):

            def turn(runs: int) -> Measurement:
                assert child.stdin and child.stdout
                with suppress(BrokenPipeError):
                    child.stdin.write(b"%d\n" % runs)
                if not (line := child.stdout.readline()):
                    messages.seek(0)
                    raise RunError(f"`{shlex.join(command)}` failed:\n{messages.read().strip()}")
                report = json.loads(line)
                return Measurement(report["median_ms"], report["peak_bytes"])

            yield turn

    def call_with_peak(self, arguments: Arguments, text: str = "") -> tuple[str, int]:
        """Gives a command's standard output and its peak resident size in bytes."""
        # Linux starts a child's peak at its parent's size, so the parent has to be a tiny one.
        gnu_time = shutil.which("time")
        if gnu_time is None:
            raise RunError("measuring memory needs GNU time: install the package `time`")
        with tempfile.NamedTemporaryFile("r") as peak_kib:
            output = self.call(
                arguments, launcher=[gnu_time, "-f", "%M", "-o", peak_kib.name], text=text
            )
            return output, 1024 * int(peak_kib.read())

    def call(
        self,
        arguments: Arguments,
        launcher: Arguments = (),
        timeout: float | None = None,
        text: str = "",
    ) -> str:
        command = [str(word) for word in [*self.command, *arguments]]
        try:
            child = subprocess.run(
                [*launcher, *command],
                env={**os.environ, **self.variables},
                input=text,
                capture_output=True,
                text=True,
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            raise RunError(f"`{shlex.join(command)}` did not finish in {timeout} s") from None
        if child.returncode != 0:
            raise RunError(
                f"`{shlex.join(command)}` ended with status {child.returncode}:\n"
                f"{child.stderr.strip()}"
            )
        return child.stdout


def build_serigraph(with_mpi: bool = False) -> Path:
    """Builds the release binary and gives its path, wherever Cargo's settings put it."""
    build = ["cargo", "build", "--release", "--locked", "--package", "serigraph-cli"]
    build += ["--features", "mpi"] if with_mpi else []
    messages = subprocess.check_output(
        [*build, "--message-format", "json-render-diagnostics"], cwd=environment.REPOSITORY
    )
    executables = (json.loads(line).get("executable") for line in messages.splitlines())
    return Path(next(filter(None, executables)))


def cap_at_avx2(scratch: Path) -> None:
    """Hides all later instructions from the runtimes that start from now on, ours included."""
    library = scratch / "avx2_only.so"
    source = environment.FOLDER / "avx2_only.cpp"
    subprocess.run(["c++", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    os.environ["LD_PRELOAD"] = str(library)


def serigraph(binary: Path, scratch: Path) -> Runtime:
    if not binary.is_file():
        raise RunError(f"no binary at {binary}: correct --binary, or leave it out to build one")
    # Whatever the user's own cache holds must neither affect the comparison nor be added to.
    return Runtime("Serigraph", [binary.resolve()], {"XDG_CACHE_HOME": str(scratch)})


def onnx_runtime() -> Runtime:
    return Runtime("ONNX Runtime", [sys.executable, environment.FOLDER / "ort_cli.py"])


def openvino() -> Runtime:
    python = environment.install("openvino")
    return Runtime("OpenVINO", [python, environment.FOLDER / "openvino_cli.py"])


def pytorch() -> Runtime:
    return Runtime("PyTorch", [environment.install("torch"), environment.FOLDER / "torch_cli.py"])
