"""Exports a PyTorch model to one ONNX file: `export.py NAME FILE`.

A name that ends in `-torchscript` goes through PyTorch's older exporter.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import timm
import torch
import transformers

ROWS = torch.export.Dim("rows")


@dataclass(frozen=True)
class Input:
    example: torch.Tensor
    dynamic_axes: dict[int, torch.export.Dim]


@dataclass(frozen=True)
class Recipe:
    load: Callable[[], torch.nn.Module]
    inputs: dict[str, Input]
    """By name in the ONNX file."""
    by_keyword: bool = True
    """Whether the module's parameters have the same names."""
    output: str = "logits"
    is_traced: bool = False
    """Whether it needs the older exporter. The newer unrolls an LSTM, and refuses T5."""


class Positional(torch.nn.Module):  # type: ignore[misc]
    """A recipe's module as the TorchScript exporter wants it: tensors in, one tensor out."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.inner = recipe.load()

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        if not self.recipe.by_keyword:
            return self.inner(*tensors)
        return self.inner(**dict(zip(self.recipe.inputs, tensors, strict=True)))[0]


def text(longest: int) -> dict[str, Input]:
    axes = {0: ROWS, 1: torch.export.Dim("tokens", max=longest)}
    # The example has padding, or a trace could leave the mask out.
    mask = (torch.arange(16) < torch.tensor([[16], [9]])).long()
    return {"input_ids": Input(torch.ones_like(mask), axes), "attention_mask": Input(mask, axes)}


def untrained(architecture: str) -> torch.nn.Module:
    """Seeded weights, and the batch-norm statistics that they give on noise."""
    torch.manual_seed(0)
    model = timm.create_model(architecture)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.uniform_(module.weight, 0.5, 1.5)
            torch.nn.init.uniform_(module.bias, 0.0, 1.0)
    with torch.no_grad():
        model.train()(torch.randn(8, 3, 224, 224))
    return model


class Tagger(torch.nn.Module):  # type: ignore[misc]
    """Two bidirectional LSTM layers, with seeded weights."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.LSTM(64, 128, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, steps: torch.Tensor) -> torch.Tensor:
        return self.layers(steps)[0]


# Examples have two rows because the exporter takes an axis of length one to be fixed.
IMAGES = {"pixel_values": Input(torch.zeros(2, 3, 224, 224), {0: ROWS})}

RECIPES = {
    "resnet18": Recipe(
        partial(timm.create_model, "hf_hub:timm/resnet18.a1_in1k", pretrained=True),
        IMAGES,
        by_keyword=False,
    ),
    "resnet50": Recipe(
        partial(timm.create_model, "hf_hub:timm/resnet50.a1_in1k", pretrained=True),
        IMAGES,
        by_keyword=False,
    ),
    "mobilenetv2": Recipe(partial(untrained, "mobilenetv2_100"), IMAGES, by_keyword=False),
    "mobilenetv3": Recipe(partial(untrained, "mobilenetv3_large_100"), IMAGES, by_keyword=False),
    "efficientnet": Recipe(partial(untrained, "efficientnet_b0"), IMAGES, by_keyword=False),
    "convnext": Recipe(partial(untrained, "convnext_atto"), IMAGES, by_keyword=False),
    "lstm": Recipe(
        Tagger, {"steps": Input(torch.zeros(1, 500, 64), {})}, by_keyword=False, is_traced=True
    ),
    "detr": Recipe(
        partial(
            transformers.AutoModelForObjectDetection.from_pretrained, "facebook/detr-resnet-50"
        ),
        {"pixel_values": Input(torch.zeros(1, 3, 480, 640), {})},
    ),
    "mpnet": Recipe(
        partial(transformers.AutoModel.from_pretrained, "sentence-transformers/all-mpnet-base-v2"),
        text(512),
        output="last_hidden_state",
    ),
    "flan-t5-encoder": Recipe(
        partial(transformers.T5EncoderModel.from_pretrained, "google/flan-t5-small"),
        text(512),
        is_traced=True,
        output="last_hidden_state",
    ),
    "vit-base": Recipe(
        partial(
            transformers.AutoModelForImageClassification.from_pretrained,
            "google/vit-base-patch16-224",
        ),
        IMAGES,
    ),
    "distilgpt2": Recipe(
        partial(
            transformers.AutoModelForCausalLM.from_pretrained,
            "distilbert/distilgpt2",
            use_cache=False,
        ),
        text(1024),
    ),
    "distilbert": Recipe(
        partial(transformers.AutoModel.from_pretrained, "distilbert/distilbert-base-uncased"),
        text(512),
        output="last_hidden_state",
    ),
    "whisper-encoder": Recipe(
        lambda: transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder,
        {"input_features": Input(torch.zeros(2, 80, 3000), {0: ROWS})},
        output="last_hidden_state",
    ),
}


def export(recipe: Recipe, path: Path) -> None:
    examples = {name: value.example for name, value in recipe.inputs.items()}
    program = torch.onnx.export(
        recipe.load().eval(),
        args=() if recipe.by_keyword else tuple(examples.values()),
        kwargs=examples if recipe.by_keyword else {},
        input_names=list(examples),
        output_names=[recipe.output],
        dynamic_shapes=tuple(value.dynamic_axes for value in recipe.inputs.values()),
        dynamo=True,
        verbose=False,
    )
    program.save(path, external_data=False)


def export_torchscript(recipe: Recipe, path: Path) -> None:
    torch.onnx.export(
        Positional(recipe).eval(),
        tuple(value.example for value in recipe.inputs.values()),
        path,
        input_names=list(recipe.inputs),
        output_names=[recipe.output],
        dynamic_axes={
            name: {axis: dim.__name__ for axis, dim in value.dynamic_axes.items()}
            for name, value in recipe.inputs.items()
        },
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    name, file = sys.argv[1:]
    recipe = RECIPES[name.removesuffix("-torchscript")]
    is_traced = recipe.is_traced or name.endswith("-torchscript")
    (export_torchscript if is_traced else export)(recipe, Path(file))
