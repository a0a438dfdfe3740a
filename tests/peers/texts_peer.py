"""`export SOURCE KIND FOLDER` writes a model's folder, and `expect SOURCE KIND FILE` prints what
sentence-transformers or transformers gives for the lines of FILE."""

import json
import shutil
import sys
from pathlib import Path

import sentence_transformers
import torch
import transformers
from huggingface_hub import snapshot_download

QUERY = "When does the boat go?"


def export(snapshot: str, kind: str, folder: Path) -> None:
    head = (
        transformers.AutoModel
        if kind == "embed"
        else transformers.AutoModelForSequenceClassification
    )
    model, tokenizer = (
        head.from_pretrained(snapshot),
        transformers.AutoTokenizer.from_pretrained(snapshot),
    )
    shutil.copytree(snapshot, folder, ignore=shutil.ignore_patterns("model.safetensors"))
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    given = dict(tokenizer(["a b c", "d e f"], return_tensors="pt"))
    torch.onnx.export(
        model.eval(),
        (),
        folder / "model.onnx",
        kwargs=given,
        input_names=[*given],
        output_names=["last_hidden_state" if kind == "embed" else "logits"],
        dynamic_shapes={name: {0: "rows", 1: "tokens"} for name in given},
    )


def expect(snapshot: str, kind: str, texts: list[str]) -> list[object]:
    if kind == "embed":
        return list(sentence_transformers.SentenceTransformer(snapshot).encode(texts).tolist())
    if kind == "rerank":
        return list(
            sentence_transformers.CrossEncoder(snapshot)
            .predict([(QUERY, it) for it in texts])
            .tolist()
        )
    return [
        it["score"]
        for it in transformers.pipeline("text-classification", snapshot)(texts, truncation=True)
    ]


if __name__ == "__main__":
    job, source, kind, path = sys.argv[1:]
    snapshot = snapshot_download(
        source, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="onnx/*"
    )
    if job == "export":
        export(snapshot, kind, Path(path))
    else:
        print(json.dumps(expect(snapshot, kind, Path(path).read_text().splitlines())))
