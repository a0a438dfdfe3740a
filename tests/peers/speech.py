"""`speak VOICE FOLDER` has Piper say the sentences. `hear MODEL WAV THREADS` drives Whisper's files
through ONNX Runtime, with none of the rules that would slow it."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import soundfile
from piper import PiperVoice, SynthesisConfig
from scipy.signal import resample_poly
from tokenizers import Tokenizer
from transformers import WhisperFeatureExtractor


def speak(voice_file: str, folder: Path) -> None:
    voice, steady = PiperVoice.load(voice_file), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    rate = voice.config.sample_rate
    for name in ("short", "long"):
        parts = voice.synthesize((folder / f"{name}.txt").read_text(), steady)
        sound = np.concatenate(
            [np.pad(0.8 * part.audio_float_array, (0, rate // 3)) for part in parts]
        )
        for suffix, own in {"wav": 16000, "flac": 8000, "mp3": 44100, "ogg": 48000}.items():
            channels = np.stack([resample_poly(sound, own, rate)] * (1 + (own > 16000)), axis=1)
            with soundfile.SoundFile(
                folder / f"{name}.{suffix}", "w", own, channels.shape[1]
            ) as file:
                for piece in np.array_split(channels, 100):
                    file.write(piece)


def hear(folder: Path, file: str, threads: int) -> None:
    start, options = time.perf_counter(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Otherwise the three pools take each other's cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    names = ["encoder_model", "decoder_model", "decoder_with_past_model"]
    encoder, first, later = (
        onnxruntime.InferenceSession(folder / f"{it}.onnx", options) for it in names
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    extractor, times = (
        WhisperFeatureExtractor.from_pretrained(folder),
        [time.perf_counter() - start],
    )
    ids = tokenizer.get_vocab()
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>"]
    for _ in range(3):
        start = time.perf_counter()
        features = extractor(soundfile.read(file)[0], sampling_rate=16000, return_tensors="np")
        (states,) = encoder.run(None, {"input_features": features["input_features"]})
        given: dict[str, Any] = {"encoder_hidden_states": states}
        given["input_ids"] = np.array([[*(ids[it] for it in prompt), 1 + ids["<|notimestamps|>"]]])
        session, tokens = first, list[int]()
        while len(tokens) < 224 and ids["<|endoftext|>"] not in tokens[-1:]:
            logits, *presents = session.run(
                None, {it.name: given[it.name] for it in session.get_inputs()}
            )
            pasts = (
                it.name.replace("present", "past_key_values") for it in session.get_outputs()[1:]
            )
            tokens.append(int(logits[0, -1].argmax()))
            given |= dict(zip(pasts, presents, strict=True))
            given |= {
                "input_ids": np.array([tokens[-1:]]),
                "cache_position": np.array([3 + len(tokens)]),
            }
            session = later
        times.append(time.perf_counter() - start)
    text = tokenizer.decode([it for it in tokens if it < ids["<|endoftext|>"]])
    print(
        json.dumps({"text": text, "cold": times[0] + times[1], "warm": (times[2] + times[3]) / 2})
    )


if __name__ == "__main__":
    if sys.argv[1] == "speak":
        speak(sys.argv[2], Path(sys.argv[3]))
    else:
        hear(Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
