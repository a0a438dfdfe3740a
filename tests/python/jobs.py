"""Runs programs that were written for ONNX Runtime: on it, and unchanged on Serigraph."""

import importlib.util
import random
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

FOLDER = Path(__file__).resolve().parent
SENTENCES = (FOLDER.parent / "peers" / "sentences.txt").read_text().splitlines()
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PROGRAMS = {
    "Magika": "identify_files",
    "RapidOCR": "read_pages",
    "Silero VAD": "find_speech",
    "Piper": "speak",
    "fastembed": "embed",
}
TOLERANCE = 1e-4

Results = dict[str, NDArray[Any]]


def can_run(name: str) -> bool:
    """Silero's package needs PyTorch, which is installed only on request."""
    return name != "Silero VAD" or importlib.util.find_spec("torch") is not None


def command(name: str, on_serigraph: bool, folder: Path) -> list[str]:
    launcher = ["-m", "serigraph.onnxruntime"] if on_serigraph else []
    program = FOLDER / "programs" / f"{PROGRAMS[name]}.py"
    return [sys.executable, *launcher, str(program), str(folder), str(folder / "results.npz")]


def results(folder: Path) -> Results:
    """Takes those of the last program."""
    with np.load(folder / "results.npz") as archive:
        found = dict(archive)
    (folder / "results.npz").unlink()
    return found


def run(name: str, on_serigraph: bool, folder: Path) -> Results:
    subprocess.run(command(name, on_serigraph, folder), check=True)
    return results(folder)


def compare(ours: Results, theirs: Results) -> None:
    """Floats must be within a relative error, and all else equal."""
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        assert expected.size > 0 and ours[key].shape == expected.shape, key
        if expected.dtype.kind == "f":
            error = np.linalg.norm(ours[key] - expected) / np.linalg.norm(expected)
            assert error <= TOLERANCE, f"{key} differ by {error:.1e}"
        else:
            np.testing.assert_array_equal(ours[key], expected, key)


def _render(lines: list[str], path: Path) -> None:
    page, font = Image.new("RGB", (1240, 80 + 56 * len(lines)), "white"), ImageFont.load_default(28)
    for number, line in enumerate(lines):
        ImageDraw.Draw(page).text((40, 40 + 56 * number), line[:80], "black", font)
    page.save(path)


def _record(folder: Path, repeats: int) -> None:
    """Piper's speech at 16 kHz, with pauses."""
    spoken = run("Piper", False, folder)["audio"]
    sampled = np.interp(np.arange(0, len(spoken), 22050 / 16000), np.arange(len(spoken)), spoken)
    np.save(folder / "recording.npy", np.tile(np.pad(sampled, 16000), repeats).astype(np.float32))


def prepare(folder: Path, scale: int) -> None:
    """Fills `folder` with the programs' models and inputs. Each job grows with `scale`."""
    rng = random.Random(0)
    (folder / "files").mkdir()
    library = Path(sysconfig.get_path("stdlib"))
    own = (path for path in library.glob("*/*") if path.parent.name != "site-packages")
    files = sorted(path for path in own if path.is_file() and path.stat().st_size < 1 << 20)
    for number, path in enumerate(rng.sample(files, min(len(files), 50 * scale))):
        shutil.copyfile(path, folder / "files" / str(number))
    for number in range((scale + 1) // 2):
        _render(rng.sample(SENTENCES, min(12, 4 * scale)), folder / f"page-{number}.png")
    (folder / "spoken.txt").write_text("\n".join(rng.sample(SENTENCES, 2 * scale)))
    passages = (" ".join(rng.sample(SENTENCES, rng.randint(1, 6))) for _ in range(50 * scale))
    (folder / "passages.txt").write_text("\n".join(passages))
    for suffix in ["", ".json"]:
        shutil.copyfile(
            hf_hub_download("rhasspy/piper-voices", VOICE + suffix), folder / f"voice.onnx{suffix}"
        )
    (folder / "minilm").mkdir()
    for name in [
        "onnx/model.onnx",
        "config.json",
        "special_tokens_map.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ]:
        shutil.copyfile(
            hf_hub_download("Xenova/all-MiniLM-L6-v2", name), folder / "minilm" / Path(name).name
        )
    if can_run("Silero VAD"):
        _record(folder, scale)
