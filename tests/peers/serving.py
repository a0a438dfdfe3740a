"""Loads `serigraph serve` on loopback: its start, its throughput, its delay and its memory."""

import asyncio
import json
import os
import random
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import docstrings
import models
from bench import MIB, Settings, print_header, print_row
from runtimes import Arguments, RunError, Runtime

CLIENTS, REQUESTS = 32, 100_000
BUDGET = ["--memory", "96MiB"]


@dataclass(frozen=True)
class Server:
    port: int
    pid: int
    ready_ms: float

    def mib(self, key: str) -> float:
        found = re.search(rf"{key}:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())
        return 1024 * int(found[1] if found else 0) / MIB


@contextmanager
def served(ours: Runtime, arguments: Arguments) -> Iterator[Server]:
    command, start = [*ours.command, "serve", *arguments, "--port", "0"], time.perf_counter()
    variables = {**os.environ, **ours.variables}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as child:
        try:
            address = next((it for it in child.stdout or [] if it.startswith("serving")), None)
            if address is None:
                raise RunError("the server did not start")
            yield Server(
                int(address.split(":")[-1]), child.pid, 1e3 * (time.perf_counter() - start)
            )
        finally:
            child.terminate()


def request(body: bytes) -> bytes:
    head = b"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    return head % len(body) + body


def embedding(text: str | list[str]) -> bytes:
    return request(json.dumps({"input": text, "encoding_format": "base64"}).encode())


async def client(port: int, requests: Iterator[tuple[bytes, int]], times: list[float]) -> None:
    """Each request has the status that it should get, or 0 to leave before its answer."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for sent, status in requests:
        start = time.perf_counter()
        writer.write(sent)
        if status == 0:
            writer.close()
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            continue
        head = await reader.readuntil(b"\r\n\r\n")
        length = re.search(rb"content-length: (\d+)", head)
        body = await reader.readexactly(int(length[1]) if length else 0)
        if int(head[9:12]) != status:
            raise RunError(f"a request got {head[9:12]!r}, not {status}: {body[:200]!r}")
        times.append(1e3 * (time.perf_counter() - start))
    writer.close()


def load(server: Server, requests: Iterator[tuple[bytes, int]], clients: int) -> list[float]:
    """The milliseconds that each answer took."""
    times: list[float] = []

    async def together() -> None:
        await asyncio.gather(*(client(server.port, requests, times) for _ in range(clients)))

    asyncio.run(together())
    return times


def mixed(texts: list[str], count: int, draws: random.Random) -> Iterator[tuple[bytes, int]]:
    for _ in range(count):
        text, kind = draws.choice(texts), draws.random()
        own = embedding(text if kind > 0.97 else " ".join(text.split()[: draws.randint(1, 6)]))
        if kind < 0.1:
            yield request(own[own.index(b"{") : -draws.randint(1, 9)]), 400
        elif kind < 0.2:
            yield own[: draws.choice([20, -3, len(own)])], 0
        else:
            yield own, 200


def compare(ours: Runtime, settings: Settings, scratch: Path) -> None:
    model, texts = models.MODELS["minilm"].file(), [text for text, _ in docstrings.labelled()]
    models.downloaded(models.MINILM, "tokenizer.json")
    flags: Arguments = [model, "--threads", str(settings.threads), "--context", "256"]
    (scratch / "texts.txt").write_text("\n".join(texts))
    print_header(["Figure", "Measured", "Target"], [ours], settings)
    ready, shares, added = [], [], []
    for _ in range(settings.rounds):
        start = time.perf_counter()
        ours.call(["embed", *flags, "-i", scratch / "texts.txt", "-o", scratch / "out.npy"])
        alone = time.perf_counter() - start
        with served(ours, flags) as server:
            start = time.perf_counter()
            load(server, ((embedding(it), 200) for it in texts), CLIENTS)
            shares.append(alone / (time.perf_counter() - start))
            lone = median(load(server, iter([(embedding("hello"), 200)] * 500), 1))
        ready.append(server.ready_ms)
        dims = ["--dim", "batch_size=1", "--dim", "sequence_length=3", "--runs", "500", "--json"]
        added.append(lone - json.loads(ours.call(["bench", *flags[:3], *dims]))["median_ms"])
    print_row(["Ready, in ms", f"{median(ready):.0f}", "300"])
    print_row([f"Throughput of {CLIENTS} clients, over `embed`'s", f"{median(shares):.2f}", "0.85"])
    print_row(["Added to a lone request, in ms", f"{median(added):.2f}", "1"])
    with served(ours, [*flags, *BUDGET]) as server:
        resident, draws = [], random.Random(0)
        for _ in range(10):
            load(server, mixed(texts, (settings.runs or REQUESTS) // 10, draws), CLIENTS)
            resident.append(f"{server.mib('VmRSS'):.0f}")
        print_row(["MiB after each tenth of the mixed requests", " ".join(resident), "flat"])
        print_row(["Peak MiB", f"{server.mib('VmHWM'):.0f}", "96"])
