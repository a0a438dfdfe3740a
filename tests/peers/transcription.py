"""Transcribes Piper's speech in each format, and times that beside ONNX Runtime."""

import json
import re
import time
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path
from statistics import median

import check
import decoder_models
import environment
import models
from bench import MIB, Settings, against, print_header, print_row
from dynamic_models import PIPER
from generation import SENTENCES
from runtimes import Arguments, Runtime

SHORT = " ".join(SENTENCES[:3] + SENTENCES[5:7] + SENTENCES[8:9])
TEXTS = {"short": SHORT, "long": " ".join(it for it in SENTENCES if it.isascii())}
# The part of the words that must come out as they went in. Whisper-tiny mishears some.
LEAST_HEARD = 0.85
REPEATS = 4


def sounds(speech: Runtime) -> Path:
    folder = models.DOWNLOADS / "speech"
    if not (folder / "long.ogg").exists():
        folder.mkdir(exist_ok=True)
        for name, text in TEXTS.items():
            (folder / f"{name}.txt").write_text(text)
        models.downloaded(PIPER[0], f"{PIPER[1]}.json")
        speech.call(["speak", models.downloaded(*PIPER), folder])
    return folder


def heard(text: str, spoken: str) -> float:
    own, true = (re.findall(r"[a-z']+", it.lower()) for it in (text, spoken))
    return SequenceMatcher(a=own, b=true, autojunk=False).ratio()


def compare(ours: Runtime, peer: Runtime, settings: Settings) -> bool:
    speech = Runtime(peer.name, [environment.install("speech"), environment.FOLDER / "speech.py"])
    model, folder = decoder_models.folder("whisper-tiny", "optimum"), sounds(speech)
    command: Arguments = ["transcribe", model, "--json", "--threads", str(settings.threads)]

    def judge(file: Path) -> str:
        report, peak = ours.call_with_peak([*command, file])
        (own,) = json.loads(report)
        part = heard(own["text"], TEXTS[file.stem])
        if (
            part < LEAST_HEARD
            or own["language"] != "en"
            or own["segments"][-1]["end"] < own["duration"] - 2
        ):
            raise check.MismatchError(report)
        return f"{part:.0%} of the words of {own['duration']:.0f} s, in {peak / MIB:.0f} MiB"

    def seconds(count: int) -> float:
        start = time.perf_counter()
        ours.call([*command, *[folder / "short.wav"] * count])
        return time.perf_counter() - start

    passed = check.report((it.name, partial(judge, it)) for it in sorted(folder.glob("*.[!t]*")))
    rounds = []
    for _ in range(settings.rounds):
        one, more = seconds(1), seconds(1 + REPEATS)
        theirs = json.loads(
            speech.call(["hear", model, folder / "short.wav", str(settings.threads)])
        )
        rounds.append(((more - one) / REPEATS, theirs["warm"], one, theirs["cold"]))
    print_header(
        ["short.wav", "Our seconds", f"{peer.name}'s", "Ratio", "Target"], [ours, peer], settings
    )
    times = [*map(median, zip(*rounds, strict=True))]
    for name, (own, other) in [("Once loaded", times[:2]), ("With loading", times[2:])]:
        print_row(
            [name, f"{own:.3f}", f"{other:.3f}", f"{other / own:.2f}", against(other / own, 1.25)]
        )
    print(f"\nThe peer heard {heard(theirs['text'], SHORT):.0%} of the words.")
    return passed
