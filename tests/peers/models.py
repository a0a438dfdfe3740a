"""The models that are compared: where each comes from, and the batches it is given."""

import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download

import environment
import inputs
from inputs import Batch, Tensors

DIGITS = environment.REPOSITORY / "tests" / "fixtures" / "digits"
DOWNLOADS = environment.CACHE / "models"
MINILM = "Xenova/all-MiniLM-L6-v2"
BERT_VOCABULARY = 30522
GPT2_VOCABULARY = 50257
PADDLE_VOCABULARY = 1000
IMAGES = partial(inputs.noise, "pixel_values", (3, 224, 224))


@dataclass(frozen=True)
class Model:
    name: str
    file: Callable[[], Path]
    """Gives the ONNX file, fetching or exporting it on first use."""
    inputs: Callable[[Batch], Tensors]
    checked: Sequence[Batch]
    timed: Sequence[Batch] = ()
    original: Callable[[], Path] | None = None
    """For a model of low precision: the float model, which both runtimes are judged against."""
    rows_mix: bool = False
    """Whether one row's result depends on the others, so that a split must be refused."""
    budget_mib: int = 0
    """The memory that it must run in, file to file, if it has such a target."""
    targets: Mapping[Batch, float] = field(default_factory=dict)
    """The least ratio of our speed to the fastest peer's, for the timed batches that have one."""


def downloaded(repository: str, file: str) -> Path:
    folder = DOWNLOADS / repository
    if not (folder / file).exists():
        hf_hub_download(repository, file, local_dir=folder)
    return folder / file


def made(name: str, group: str, script: str, *sources: Callable[[], Path]) -> Path:
    """The model that `script NAME SOURCE... FILE` writes, with a group of packages."""
    path = DOWNLOADS / f"{name}.onnx"
    if not path.exists():
        # An interrupted run must not be taken for a finished one.
        unfinished = path.with_suffix(".partial.onnx")
        path.parent.mkdir(parents=True, exist_ok=True)
        arguments = [name, *(str(source()) for source in sources), str(unfinished)]
        command = [environment.install(group), environment.FOLDER / script]
        subprocess.run([*command, *arguments], check=True, stdout=sys.stderr)
        unfinished.replace(path)
    return path


def padded(*sizes: tuple[int, int]) -> list[Batch]:
    return [Batch(rows, tokens, padded=True) for rows, tokens in sizes]


def from_torch(
    name: str, given: Callable[[Batch], Tensors], checked: list[Batch], timed: list[Batch]
) -> list[Model]:
    """A model as each of PyTorch's exporters writes it."""
    older = f"{name}-torchscript"
    return [
        Model(name, partial(made, name, "torch", "export.py"), given, checked, timed),
        Model(older, partial(made, older, "torch", "export.py"), given, checked),
    ]


def exported(name: str, given: Callable[[Batch], Tensors], checked: list[Batch]) -> Model:
    return Model(name, partial(made, name, "torch", "export.py"), given, checked)


def from_paddle(name: str, given: Callable[[Batch], Tensors], checked: list[Batch]) -> Model:
    return Model(name, partial(made, name, "paddle", "export_paddle.py"), given, checked)


def converted(source: Model, conversion: str, checked: Sequence[Batch]) -> Model:
    """A model after one of the `CONVERSIONS` in convert.py."""
    name = f"{source.name}-{conversion}"
    file = partial(made, name, "compare", "convert.py", source.file)
    return replace(source, name=name, file=file, checked=checked, timed=())


def all_models() -> list[Model]:
    digits = Model(
        "digits",
        file=lambda: DIGITS / "digits.onnx",
        inputs=partial(inputs.first_rows, DIGITS / "held_out.npz"),
        checked=[Batch(1), Batch(2), Batch(8), Batch(37), Batch(360)],
        timed=[Batch(1), Batch(360)],
    )
    minilm = Model(
        "minilm",
        file=partial(downloaded, MINILM, "onnx/model.onnx"),
        inputs=lambda batch: inputs.sentences(downloaded(MINILM, "tokenizer.json"), batch),
        checked=[
            Batch(1, 1),
            Batch(1, 8),
            Batch(4, 1),
            *padded((1, 128), (3, 17), (5, 33), (7, 61), (13, 5), (67, 19)),
            # Sizes equal to the head count (12), head width (32) and hidden width (384),
            # which catch an axis that was recognised by its length alone.
            *padded((12, 12), (32, 32), (3, 384), (384, 3)),
            *padded((32, 128), (2, 512)),
        ],
        timed=[Batch(1, 128), Batch(32, 128), Batch(1, 8)],
    )
    texts, long_texts = [Batch(1, 9), *padded((5, 37))], [Batch(1, 128), Batch(8, 128)]
    int8 = replace(
        minilm,
        name="minilm-int8",
        file=partial(downloaded, MINILM, "onnx/model_quantized.onnx"),
        checked=padded((5, 37)),
        timed=minilm.timed[:2],
        original=minilm.file,
        rows_mix=True,
    )
    few, one_or_eight = [Batch(1), Batch(3)], [Batch(1), Batch(8)]
    bert_tokens = partial(inputs.random_tokens, BERT_VOCABULARY)
    gpt2_tokens = partial(inputs.random_tokens, GPT2_VOCABULARY)
    spectrograms = partial(inputs.noise, "input_features", (80, 3000))
    resnet50 = from_torch("resnet50", IMAGES, [Batch(1), Batch(5)], [Batch(1), Batch(16)])
    return [
        digits,
        minilm,
        converted(minilm, "fused", texts),
        converted(minilm, "multihead", texts),
        converted(minilm, "extended", texts),
        replace(converted(minilm, "float16", padded((5, 37))), original=minilm.file),
        int8,
        converted(int8, "extended", int8.checked),
        *from_torch("resnet18", IMAGES, few, []),
        *resnet50,
        *(
            replace(converted(resnet50[0], form, few), original=resnet50[0].file)
            for form in ["qdq", "qoperator"]
        ),
        *(exported(name, IMAGES, few) for name in ["mobilenetv3", "efficientnet"]),
        # Its export gathers from the flattened batch, so it cannot be split by rows.
        exported("convnext", IMAGES, [Batch(1)]),
        *(exported(name, bert_tokens, texts) for name in ["mpnet", "flan-t5-encoder"]),
        exported("detr", partial(inputs.noise, "pixel_values", (3, 480, 640)), [Batch(1)]),
        exported("lstm", partial(inputs.noise, "steps", (500, 64)), [Batch(1)]),
        *from_torch("mobilenetv2", IMAGES, few, [Batch(1)]),
        *from_torch("vit-base", IMAGES, few, one_or_eight),
        *from_torch("distilgpt2", gpt2_tokens, [Batch(1, 1), Batch(1, 128), texts[1]], long_texts),
        *from_torch("distilbert", bert_tokens, texts, long_texts),
        *from_torch("whisper-encoder", spectrograms, few, [Batch(1)]),
        from_paddle("paddle-mobilenet", IMAGES, few),
        from_paddle("paddle-encoder", partial(inputs.random_tokens, PADDLE_VOCABULARY), texts),
    ]


BUDGETS_MIB = {"minilm": 32, "resnet50": 48, "vit-base": 64, "distilgpt2": 96}
TARGETS = {
    "digits": {Batch(1): 1.00},
    "minilm": {Batch(1, 128): 1.20, Batch(32, 128): 1.20, Batch(1, 8): 1.00},
    "minilm-int8": {Batch(1, 128): 1.10, Batch(32, 128): 1.10},
    "resnet50": {Batch(1): 1.20, Batch(16): 1.25},
    "mobilenetv2": {Batch(1): 1.10},
    "vit-base": {Batch(1): 1.20, Batch(8): 1.20},
    "distilgpt2": {Batch(1, 128): 1.20, Batch(8, 128): 1.20},
}
MODELS = {
    model.name: replace(
        model, budget_mib=BUDGETS_MIB.get(model.name, 0), targets=TARGETS.get(model.name, {})
    )
    for model in all_models()
}
DEFAULT_MODELS = ["digits", "minilm"]
