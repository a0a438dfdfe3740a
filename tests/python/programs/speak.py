"""Piper speaks some sentences, without its noise, so that two runs can be compared."""

import sys
from pathlib import Path

import numpy as np
from piper import PiperVoice, SynthesisConfig

folder = Path(sys.argv[1])
voice, quiet = (
    PiperVoice.load(folder / "voice.onnx"),
    SynthesisConfig(noise_scale=0, noise_w_scale=0),
)
lines = (folder / "spoken.txt").read_text().splitlines()
chunks = [chunk.audio_float_array for line in lines for chunk in voice.synthesize(line, quiet)]
np.savez(sys.argv[2], lengths=[len(chunk) for chunk in chunks], audio=np.concatenate(chunks))
