"""Times `paddingMask` on padded batches of real texts, beside ONNX Runtime."""

import json
from pathlib import Path
from statistics import median

import numpy as np
from tokenizers import Tokenizer

import check
import docstrings
import inputs
import models
from bench import Settings, against, print_header, print_row
from runtimes import Runtime

ROWS, BATCHES, MOST_TOKENS = 32, 6, 256
OPTION = ["--set", "paddingMask=attention_mask"]


def batch(tokenizer: Tokenizer, texts: list[str], length: int | None) -> inputs.Tensors:
    tokenizer.enable_padding(length=length)
    rows = tokenizer.encode_batch(texts)
    ids, mask = np.array([it.ids for it in rows]), np.array([it.attention_mask for it in rows])
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}


def compare(ours: Runtime, peer: Runtime, settings: Settings, scratch: Path) -> None:
    model, texts = models.MODELS["minilm"].file(), [text for text, _ in docstrings.labelled()]
    tokenizer = Tokenizer.from_file(str(models.downloaded(models.MINILM, "tokenizer.json")))
    tokenizer.enable_truncation(MOST_TOKENS)
    header = ["Padded to", "Padding", "Our ms", f"{peer.name}'s", "Ratio", "Target", "Error"]
    print_header(header, [ours, peer], settings)
    threads = ["--threads", str(settings.threads)]
    for name, length, target in [("the longest", None, 3), ("256", MOST_TOKENS, 6)]:
        batches = [batch(tokenizer, texts[at * ROWS :][:ROWS], length) for at in range(BATCHES + 1)]
        warm, *files = (scratch / f"{at}.npz" for at in range(len(batches)))
        for file, own in zip([warm, *files], batches, strict=True):
            inputs.save(file, own)
        kept = batches[0]["attention_mask"][..., None].astype(np.float32)
        expected = {name: kept * own for name, own in peer.run(model, warm).items()}
        error = check.verify(ours.run(model, warm, OPTION), expected)
        times: dict[str, list[float]] = {ours.name: [], peer.name: []}
        for runtime, flags in [(ours, OPTION), (peer, [])] * settings.rounds:
            report = runtime.call(
                ["bench", model, "-i", warm, "--json", *threads, *flags, "--each", *files]
            )
            times[runtime.name].append(json.loads(report)["mean_ms"])
        own_ms, their_ms = (median(each) for each in times.values())
        masks = [it["attention_mask"] for it in batches[1:]]
        padding = 1 - sum(it.sum() for it in masks) / sum(it.size for it in masks)
        ratio = their_ms / own_ms
        print_row(
            [
                name,
                f"{padding:.0%}",
                f"{own_ms:.0f}",
                f"{their_ms:.0f}",
                f"{ratio:.2f}",
                against(ratio, target),
                f"{error:.0e}",
            ]
        )
