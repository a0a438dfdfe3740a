"""Holds embedding, classifying and reranking to their peers' results, and times embedding."""

import json
import pydoc_data.topics
import shutil
import time
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

import check
import environment
import models
from bench import MIB, Settings, against, print_header, print_row
from generation import SENTENCES
from runtimes import Arguments, Runtime

SOURCES = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "classify": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
QUERY = "When does the boat go?"
PASSAGES, BATCH, MOST_TOKENS = 2000, 32, 256


def same(kind: str, ours: Runtime, scratch: Path) -> str:
    peer = Runtime(
        "PyTorch", [environment.install("sentences"), environment.FOLDER / "texts_peer.py"]
    )
    folder, file = models.DOWNLOADS / f"text-{kind}", scratch / "texts.txt"
    if not folder.exists():
        peer.call(["export", SOURCES[kind], kind, scratch / kind])
        shutil.move(scratch / kind, folder)
    file.write_text("\n".join([*SENTENCES, "  spaces  ", " ".join(SENTENCES * 3)]))
    expected = np.array(json.loads(peer.call(["expect", SOURCES[kind], kind, file])), np.float32)
    if kind == "embed":
        ours.call([kind, folder, "-i", file, "-o", scratch / "out.npy"])
        own = np.load(scratch / "out.npy")
    else:
        rows = json.loads(
            ours.call(
                [kind, folder, "-i", file, "--json", *(["--query", QUERY] * (kind == "rerank"))]
            )
        )
        own = np.array(
            [it["score"] for it in sorted(rows, key=lambda it: it.get("index", 0))], np.float32
        )
    return f"{check.verify({'values': own}, {'values': expected}):.1e}"


def passages() -> list[str]:
    """Runs of one to four paragraphs of Python's own reference manual."""
    text = "\n\n".join(pydoc_data.topics.topics.values())
    paragraphs = [" ".join(it.split()) for it in text.split("\n\n") if len(it.split()) > 8]
    return [
        " ".join(paragraphs[at % (len(paragraphs) - 4) :][: 1 + at % 4]) for at in range(PASSAGES)
    ]


def sorted_batches(model: Path, texts: list[str], threads: int) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options)
    tokenizer = Tokenizer.from_file(str(model.parents[1] / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MOST_TOKENS)
    rows = sorted((it.ids for it in tokenizer.encode_batch(texts)), key=len)
    for first in range(0, len(rows), BATCH):
        batch = rows[first : first + BATCH]
        ids = np.array([it + [0] * (len(batch[-1]) - len(it)) for it in batch])
        mask = (ids > 0).astype(np.int64)
        (vectors,) = session.run(
            None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        )
        np.einsum("rtw,rt->rw", vectors, mask.astype(np.float32))


def compare(ours: Runtime, peer: Runtime, settings: Settings, scratch: Path) -> bool:
    passed = check.report((kind, partial(same, kind, ours, scratch)) for kind in SOURCES)
    model, texts, file = models.MODELS["minilm"].file(), passages(), scratch / "passages.txt"
    file.write_text("\n".join(texts))
    command: Arguments = [
        "embed",
        model,
        "-i",
        file,
        "-o",
        scratch / "out.npy",
        "--context",
        str(MOST_TOKENS),
    ]
    print_header(
        ["Budget", "Our seconds", f"{peer.name}'s", "Ratio", "Target", "Our MiB"],
        [ours, peer],
        settings,
    )
    budgets = {"None": [], "64 MiB": ["--memory", "64MiB"]}
    times: dict[str, list[float]] = {name: [] for name in [*budgets, "peer"]}
    peaks = {}
    for _, name in product(range(settings.rounds), times):
        start = time.perf_counter()
        if name == "peer":
            sorted_batches(model, texts, settings.threads)
        else:
            peaks[name] = ours.call_with_peak(
                [*command, "--threads", str(settings.threads), *budgets[name]]
            )[1]
        times[name].append(time.perf_counter() - start)
    for name in budgets:
        own, theirs = median(times[name]), median(times["peer"])
        ratio = theirs / own
        print_row(
            [
                name,
                f"{own:.1f}",
                f"{theirs:.1f}",
                f"{ratio:.2f}",
                against(ratio, 1.2),
                f"{peaks[name] / MIB:.0f}",
            ]
        )
    return passed
