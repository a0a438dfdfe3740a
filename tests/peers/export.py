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
    exporter = export_torchscript if name.endswith("-torchscript") else export
    exporter(RECIPES[name.removesuffix("-torchscript")], Path(file))
