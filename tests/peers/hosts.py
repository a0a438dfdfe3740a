"""Runs and trains on two ranks in two network namespaces, over TCP, and then cuts their link.

It needs root, iproute2 and Open MPI: `python3 tests/peers/hosts.py SERIGRAPH`, with a binary that
has the feature `mpi`. The namespaces reach only each other.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

DIGITS = Path(__file__).resolve().parent.parent / "fixtures" / "digits"
SUBNET = "192.0.2"
"""Reserved for documentation, so it is no real network's."""
SPACES = [f"serigraph-{os.getpid()}-{number}" for number in (1, 2)]
LINK_TIMEOUT = 3
PATIENCE = 90

AGENT = f"""shift; mkdir -p "$TMPDIR/second"; export TMPDIR="$TMPDIR/second"
exec ip netns exec {SPACES[1]} unshare --uts sh -c "hostname second; $*"
"""
"""What stands in for SSH."""


def ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True)


@contextmanager
def two_hosts() -> Iterator[None]:
    try:
        for space in SPACES:
            ip("netns", "add", space)
        peer = ["peer", "name", "link0", "netns", SPACES[1]]
        ip("link", "add", "link0", "netns", SPACES[0], "type", "veth", *peer)
        for number, space in enumerate(SPACES, 1):
            ip("-n", space, "address", "add", f"{SUBNET}.{number}/24", "dev", "link0")
            ip("-n", space, "link", "set", "lo", "up")
            ip("-n", space, "link", "set", "link0", "up")
        yield
    finally:
        for space in SPACES:
            for pid in processes(space):
                subprocess.run(["kill", "-9", pid], check=False)
            subprocess.run(["ip", "netns", "delete", space], check=False)


def processes(space: str) -> list[str]:
    command = ["ip", "netns", "pids", space]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.split()


def ranks_alive() -> bool:
    names = [Path("/proc", pid, "comm") for space in SPACES for pid in processes(space)]
    listing = subprocess.run(["cat", *names, os.devnull], capture_output=True, check=False)
    return b"serigraph" in listing.stdout


def on_both(folder: Path, command: Sequence[str]) -> list[str]:
    (folder / "agent").write_text(AGENT)
    settings = {
        "plm_rsh_agent": f"sh {folder / 'agent'}",
        "pml": "ob1",
        "btl": "self,tcp",
        "btl_tcp_if_include": "link0",
        "oob_tcp_if_include": "link0",
    }
    words = ["env", f"TMPDIR={folder}", "ip", "netns", "exec", SPACES[0]]
    words += ["mpirun", "--allow-run-as-root", "--bind-to", "none", "-n", "2"]
    words += ["--host", f"{SUBNET}.1,{SUBNET}.2", "-x", f"SERIGRAPH_LINK_TIMEOUT={LINK_TIMEOUT}"]
    words += [word for setting in settings.items() for word in ("--mca", *setting)]
    return [*words, *command]


def output(command: Sequence[str]) -> str:
    return subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True, timeout=PATIENCE
    ).stdout


def require(holds: bool, what: str) -> None:
    if not holds:
        sys.exit(f"failed: {what}")
    print(f"ok: {what}")


def check_results(folder: Path, run: list[str], train: list[str]) -> None:
    alone, shared = folder / "alone.safetensors", folder / "shared.safetensors"
    output([*run, "-i", str(DIGITS / "held_out.npz"), "-o", str(alone)])
    output(on_both(folder, [*run, "-i", str(DIGITS / "held_out.npz"), "-o", str(shared)]))
    require(alone.read_bytes() == shared.read_bytes(), "a run gives one process's outputs")
    job = [*train, "--epochs", "2", "--json", "-o", str(folder / "trained.onnx")]
    one, two = (json.loads(output(it))["losses"] for it in (job, on_both(folder, job)))
    near = all(abs(a - b) < 1e-4 for a, b in zip(one, two, strict=True))
    require(near, "training gives one process's losses")


def check_lost_link(folder: Path, name: str, job: list[str]) -> None:
    result, log = folder / name, folder / "log"
    with two_hosts(), log.open("w") as stream:
        mpirun = subprocess.Popen(
            on_both(folder, [*job, "-o", str(result)]), stdout=stream, stderr=stream
        )
        time.sleep(3 * LINK_TIMEOUT)
        require(mpirun.poll() is None, "a busy job outlives the time-out")
        ip("-n", SPACES[1], "link", "set", "link0", "down")
        cut = time.monotonic()
        while ranks_alive() and time.monotonic() - cut < PATIENCE:
            time.sleep(0.2)
        require(not ranks_alive(), f"both ranks end, {time.monotonic() - cut:.0f} s after the cut")
        require("has gone silent" in log.read_text(), "the error names the lost rank")
        require(not result.exists(), f"no {name} is left")
    mpirun.wait()


def main() -> None:
    binary, model = str(Path(sys.argv[1]).resolve()), str(DIGITS / "digits.onnx")
    common = [model, "--threads", "1", "--no-cache"]
    run = [binary, "run", *common, "--set", "microBatchSize=4"]
    train = [binary, "train", *common, "-i", str(DIGITS / "held_out.npz")]
    train += ["--target", str(DIGITS / "held_out_labels.npy")]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with two_hosts():
            check_results(folder, run, train)
        check_lost_link(folder, "lost.safetensors", [*run, "--dim", "rows=50000000"])
        check_lost_link(folder, "lost.onnx", [*train, "--epochs", "100000"])


if __name__ == "__main__":
    main()
