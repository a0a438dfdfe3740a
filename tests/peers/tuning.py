"""Fine-tunes from tables of text, beside PyTorch with `transformers` and `peft`."""

import csv
import json
from pathlib import Path
from statistics import median
from typing import Any

import decoder_models
import docstrings
import environment
import models
import texts
from bench import MIB, Settings, against, print_header, print_row
from runtimes import Arguments, Runtime

PARTS = ["classifier", "lora"]
TRAINING_ROWS = 1000
RATES = [2e-4, 1e-4, 5e-5, 2e-5]
LORA_ROWS, LORA_TOKENS, LORA_STEPS, LORA_RATE = 4, 256, 4, 5e-4


def train(ours: Runtime, arguments: Arguments) -> tuple[dict[str, Any], float]:
    report, peak = ours.call_with_peak(["train", *arguments, "--json"])
    return json.loads(report), peak / MIB


def classifier(ours: Runtime, peer: Runtime, settings: Settings, scratch: Path) -> None:
    rows, tables = docstrings.labelled(), [scratch / "train.csv", scratch / "test.csv"]
    for table, own in zip(tables, [rows[:TRAINING_ROWS], rows[TRAINING_ROWS:]], strict=True):
        with table.open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *own])
    model, threads = models.MODELS["minilm"].file(), str(settings.threads)
    models.downloaded(models.MINILM, "tokenizer.json")
    print_header(["Classifier", "Accuracy", "Rows a second", "Peak MiB"], [ours, peer], settings)
    for name, flags in [("Serigraph", []), ("Serigraph in 128 MiB", ["--memory", "128MiB"])]:
        folder = scratch / "tuned"
        report, peak = train(
            ours,
            [
                model,
                "--data",
                tables[0],
                "-o",
                folder,
                "--threads",
                threads,
                "--context",
                "256",
                *flags,
            ],
        )
        found = json.loads(ours.call(["evaluate", folder, "--data", tables[1], "--json"]))
        plan = report["plan"]["schedule"]
        speed = 1e3 * plan["rows"] * plan["epochs"] / sum(report["step_ms"])
        print_row([name, f"{found['accuracy']:.1%}", f"{speed:.1f}", f"{peak:.0f}"])
    for rate in RATES[: settings.runs or None]:
        text, size = peer.call_with_peak(
            ["classify", texts.SOURCES["embed"], *tables, str(rate), threads]
        )
        accuracy, speed = json.loads(text)
        print_row([f"PyTorch at {rate}", f"{accuracy:.1%}", f"{speed:.1f}", f"{size / MIB:.0f}"])


def lora(ours: Runtime, peer: Runtime, settings: Settings, scratch: Path) -> None:
    source, threads = "smollm-135m", str(settings.threads)
    floats, codes = (decoder_models.folder(source, form) for form in ["optimum", "int4"])
    # Each conversation is cut at the context, and every step takes all of them.
    table, answers = scratch / "chats.jsonl", texts.passages()
    asked = {"role": "user", "content": "Explain."}
    chats = [
        [asked, {"role": "assistant", "content": " ".join(answers[40 * at :][:12])}]
        for at in range(LORA_ROWS)
    ]
    table.write_text("\n".join(json.dumps({"messages": it}) for it in chats))
    flags: Arguments = [
        "--data",
        table,
        "--lora",
        "8",
        "--context",
        str(LORA_TOKENS),
        "--threads",
        threads,
    ]
    ours.call(["train", floats, *flags, "--epochs", "0", "-o", scratch / "start"])
    flags = [*flags, "--lr", str(LORA_RATE), "--epochs", str(LORA_STEPS), "-o", scratch / "tuned"]
    recipe = [str(it) for it in (LORA_TOKENS, LORA_STEPS, LORA_RATE, threads)]
    header = ["LoRA", "Seconds a step", "Ratio", "Target", "Losses differ by", "Peak MiB"]
    print_header(header, [ours, peer], settings)
    text, size = peer.call_with_peak(
        ["lora", decoder_models.snapshot(source), table, scratch / "start" / "adapter", *recipe]
    )
    losses, times = json.loads(text)
    print_row(["PyTorch", f"{median(times):.2f}", "", "", "", f"{size / MIB:.0f}"])
    runs: list[tuple[str, Arguments, float]] = [
        ("Floats", [floats], 1.3),
        ("Four bits in 256 MiB", [codes, "--memory", "256MiB"], 0.8),
    ]
    for name, own, target in runs:
        report, peak = train(ours, [*own, *flags])
        seconds = median(report["step_ms"]) / 1e3
        error, ratio = (
            max(abs(a - b) for a, b in zip(report["losses"], losses, strict=True)),
            median(times) / seconds,
        )
        print_row(
            [
                name,
                f"{seconds:.2f}",
                f"{ratio:.2f}",
                against(ratio, target),
                f"{error:.0e}",
                f"{peak:.0f}",
            ]
        )


def compare(parts: list[str], ours: Runtime, settings: Settings, scratch: Path) -> None:
    peer = Runtime("PyTorch", [environment.install("peft"), environment.FOLDER / "tuning_peer.py"])
    for part in parts:
        (classifier if part == "classifier" else lora)(ours, peer, settings, scratch)
