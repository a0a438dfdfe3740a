"""Holds decoders to PyTorch's tokens, and their plain runs to ONNX Runtime's logits."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from tokenizers import Tokenizer

import check
import decoder_models
import environment
import inputs
from generation import SENTENCES
from runtimes import Runtime

FLOAT_MODELS = ["smollm-135m-fp32", "smollm-135m-optimum", "distilgpt2-optimum", "flan-t5-optimum"]
NARROW_MODEL = "smollm-135m-int4"
PROMPT = "Translate to German: " + " ".join(SENTENCES[:3] + SENTENCES[5:9])
NEW_TOKENS = "96"
# SmolLM2-135M's layers, and the heads and width of its cache.
LAYERS, HEADS, WIDTH = 30, 3, 64


def folder(name: str) -> Path:
    return decoder_models.folder(*name.rsplit("-", 1))


def same_tokens(name: str, ours: Runtime) -> str:
    torch = Runtime(
        "PyTorch", [environment.install("genai"), environment.FOLDER / "torch_tokens.py"]
    )
    expected = json.loads(
        torch.call([decoder_models.snapshot(name.rsplit("-", 1)[0]), NEW_TOKENS, PROMPT])
    )
    flags = ["--prompt", PROMPT, "--max-tokens", NEW_TOKENS, "--temperature", "0", "--json"]
    answer = json.loads(ours.call(["generate", folder(name), *flags]))
    if answer["token_ids"] != expected:
        raise check.MismatchError(f"{answer['token_ids']}, not {expected}")
    return f"{len(expected)} tokens, {answer['guessed_tokens']} guessed"


def step(name: str, tokens: int, past: int) -> inputs.Tensors:
    ids = Tokenizer.from_file(str(folder(name) / "tokenizer.json")).encode(PROMPT).ids[:tokens]
    given = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, past + tokens), np.int64)}
    if name.endswith("optimum"):
        given["position_ids"] = np.arange(past, past + tokens)[None]
    random = partial(np.random.default_rng(0).standard_normal, (1, HEADS, past, WIDTH), np.float32)
    names = (f"past_key_values.{layer}.{it}" for layer in range(LAYERS) for it in ("key", "value"))
    return given | {name: np.asarray(random()) for name in names}


def close_logits(ours: Runtime, peer: Runtime, scratch: Path) -> str:
    """The exact logits are the peer's, once no product may round its activations."""
    file, exact_file = folder(NARROW_MODEL) / "model.onnx", scratch / "exact.onnx"
    model = onnx.load(file)
    for attribute in (it for node in model.graph.node for it in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    onnx.save(model, exact_file)
    inputs.save(scratch / "in.npz", step(NARROW_MODEL, 64, 0))
    exact, unrounded, theirs, own = (
        runtime.run(path, scratch / "in.npz")["logits"]
        for path in (exact_file, file)
        for runtime in (peer, ours)
    )
    errors = [
        float(np.linalg.norm(it - exact) / np.linalg.norm(exact)) for it in (own, theirs, unrounded)
    ]
    summary = "ours are {:.2%} off, the peer's {:.2%}, and ours unrounded {:.1e}".format(*errors)
    # Both round alike, so chance decides which of them is closer.
    if errors[0] > 1.1 * errors[1] or errors[2] > 1e-4:
        raise check.MismatchError(summary)
    return summary


def same_step(name: str, ours: Runtime, peer: Runtime, scratch: Path) -> str:
    inputs.save(scratch / "in.npz", step(name, 2, 100))
    own, theirs = (it.run(folder(name) / "model.onnx", scratch / "in.npz") for it in (ours, peer))
    return f"{check.verify(own, theirs):.1e}"


def compare(ours: Runtime, peer: Runtime, scratch: Path) -> bool:
    checks = [(f"{name}, greedy", partial(same_tokens, name, ours)) for name in FLOAT_MODELS]
    checks += [
        (f"{name}, a plain run", partial(same_step, name, ours, peer, scratch))
        for name in FLOAT_MODELS[:2]
    ]
    return check.report([*checks, ("four-bit logits", partial(close_logits, ours, peer, scratch))])
