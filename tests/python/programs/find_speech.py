"""Silero VAD finds the speech in a recording."""

import sys
from pathlib import Path

import numpy as np
import torch
from silero_vad import get_speech_timestamps, load_silero_vad

audio = torch.from_numpy(np.load(Path(sys.argv[1]) / "recording.npy"))
model = load_silero_vad(onnx=True)
spans = [[span["start"], span["end"]] for span in get_speech_timestamps(audio, model)]
np.savez(sys.argv[2], spans=spans, chances=model.audio_forward(audio[: 10 * 16000], 16000))
