"""Generating beside onnxruntime-genai: speed, memory, and the time to the first token."""

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from tokenizers import Tokenizer

import decoder_models
import environment
from bench import MIB, Settings, against, print_header, print_row
from runtimes import Arguments, Runtime

MODELS = ["smollm-135m-int4", "smollm-360m-int4", "smollm-135m-fp32"]
SENTENCES = (environment.FOLDER / "sentences.txt").read_text().splitlines()
NEW_TOKENS = 128
# Two tasks that copy. A small model may give up on either after a line or two.
REPEAT = "Repeat this text exactly: " + " ".join(SENTENCES[:3] + SENTENCES[5:9])
PASSAGE = " ".join(SENTENCES[:3] + SENTENCES[5:])
AGAIN = f"{PASSAGE}\n\nHere is the same text again:\n\n{SENTENCES[0]}"
OTHERS = ["Write a story about a lighthouse keeper.", "Explain how a bicycle's gears work."]
# Each row's target for four-bit weights, and for others.
TARGETS = {
    "Generating": (1.5, 1.0),
    "Generating after 2,048 tokens": (1.8, None),
    "A prompt of 512 tokens": (1.8, None),
    "Four sequences, over our one": (2.5, None),
    "Guessing on a repeat in a chat, over none": (1.5, None),
    "Guessing on a text that begins again, over none": (1.5, None),
    "Guessing on other tasks, over none": (0.97, None),
    "Starts a second, to the first token": (2.0, None),
}


def bandwidth() -> float:
    """The bytes a second that a product of a large matrix and a vector reads."""
    matrix, vector, times = np.ones((16384, 8192), np.float32), np.ones(8192, np.float32), []
    for _ in range(8):
        start = time.perf_counter()
        matrix @ vector
        times.append(time.perf_counter() - start)
    return matrix.nbytes / min(times)


class Trial:
    """One model, and the figures of each round."""

    def __init__(self, folder: Path, threads: int) -> None:
        self.command: Arguments = ["generate", folder, "--json", "--threads", str(threads)]
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.figures: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def text(self, tokens: int, first: int) -> str:
        """Texts with different `first` sentences have no start in common."""
        ids = self.tokenizer.encode(" ".join(SENTENCES[first:] + SENTENCES * 20)).ids
        return str(self.tokenizer.decode(ids[:tokens]))

    def answers(self, runtime: Runtime, lines: Sequence[str], flags: Arguments) -> list[Any]:
        output = runtime.call([*self.command, *flags], text="\n".join(lines))
        return [json.loads(line) for line in output.splitlines()]

    def beside(self, both: Sequence[Runtime]) -> None:
        """The last prompt of a process is timed, so that both have warmed up."""
        plain: Arguments = ["--raw", "--ignore-eos", "--no-speculation", "--max-tokens"]
        for name, tokens, new, key in [
            ("Generating", 16, NEW_TOKENS, "tokens_per_second"),
            ("Generating after 2,048 tokens", 2048, 32, "tokens_per_second"),
            ("A prompt of 512 tokens", 512, 2, "prompt_tokens_per_second"),
        ]:
            lines = [self.text(min(tokens, 512), 1), self.text(tokens, 0)]
            own, theirs = (self.answers(it, lines, [*plain, str(new)])[-1][key] for it in both)
            self.figures[name].append((own, theirs))
        start = time.perf_counter()
        self.answers(both[0], [self.text(16, 0)], [*plain, "1"])
        own = time.perf_counter() - start
        first = self.answers(both[1], [self.text(16, 0)], [*plain, "1"])[0]
        theirs = (first["load_ms"] + first["first_token_ms"]) / 1000
        self.figures["Starts a second, to the first token"].append((1 / own, 1 / theirs))

    def alone(self, ours: Runtime) -> None:
        """Each process is new, so these rates include the compiling of their programs."""

        def rate(prompts: Sequence[str], flags: Arguments) -> float:
            given = [word for prompt in prompts for word in ("--prompt", prompt)]
            return float(
                sum(it["tokens_per_second"] for it in self.answers(ours, [], [*given, *flags]))
            )

        long: Arguments = ["--ignore-eos", "--no-speculation", "--max-tokens", "256"]
        four = rate(SENTENCES[:4], long), rate(SENTENCES[:1], long)
        self.figures["Four sequences, over our one"].append(four)
        for name, prompts, own in [
            ("on a repeat in a chat", [REPEAT], []),
            ("on a text that begins again", [AGAIN], ["--raw"]),
            ("on other tasks", OTHERS, []),
        ]:
            for prompt in prompts:
                flags: Arguments = ["--max-tokens", str(NEW_TOKENS), *own]
                pair = rate([prompt], flags), rate([prompt], [*flags, "--no-speculation"])
                self.figures[f"Guessing {name}, over none"].append(pair)

    def peak(self, runtime: Runtime, flags: Arguments = ()) -> int:
        plain: Arguments = ["--raw", "--ignore-eos", "--max-tokens", str(NEW_TOKENS), *flags]
        return runtime.call_with_peak([*self.command, *plain], text=self.text(512, 0))[1]


def compare(names: Sequence[str], ours: Runtime, settings: Settings) -> None:
    folders = [decoder_models.folder(*name.rsplit("-", 1)) for name in names]
    python = environment.install("genai")
    peer = Runtime("onnxruntime-genai", [python, environment.FOLDER / "genai_cli.py"])
    header = ["Model", "Tokens a second", "Ours", "Beside", "Ratio", "Target", "Rounds"]
    print_header(header, [ours, peer], settings)
    notes = []
    for name, folder in zip(names, folders, strict=True):
        trial, is_narrow = Trial(folder, settings.threads), name.endswith("int4")
        # This fills the cache of programs and packed weights.
        Trial(folder, settings.threads).alone(ours) if is_narrow else trial.peak(ours)
        for _ in range(settings.rounds):
            trial.beside([ours, peer])
            if is_narrow:
                trial.alone(ours)
        for row, pairs in trial.figures.items():
            ratios = [own / theirs for own, theirs in pairs]
            rates = [f"{median(side):.4g}" for side in zip(*pairs, strict=True)]
            target = against(median(ratios), TARGETS[row][not is_narrow])
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print_row([name, row, *rates, f"{median(ratios):.2f}", target, spread])
        size = sum(file.stat().st_size for file in folder.glob("model.onnx*"))
        rate, most = median(own for own, _ in trial.figures["Generating"]), bandwidth()
        peaks = [trial.peak(ours), trial.peak(peer), trial.peak(ours, ["--memory", "128MiB"])]
        own, theirs, tight = (round(peak / MIB) for peak in peaks)
        notes += [
            f"{name} reads its files at {size * rate / most:.0%} of {most / 1e9:.0f} GB/s.",
            f"At 640 tokens it peaks at {own} MiB, or {tight} in 128, and the peer at {theirs}.",
        ]
    print("", *notes, sep="\n")
