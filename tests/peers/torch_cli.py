"""PyTorch behind `serigraph train`, for the architectures that are compared.

It trains PyTorch's usual modules, holding exactly the float weights of the ONNX file.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import torch

import peer

Weights = dict[str, torch.Tensor]


def take(weights: Weights, name: str, turned: bool = False) -> torch.nn.Parameter:
    """Fails on a weight that the file shares, since a second module would get its own copy."""
    values = weights.pop(name)
    return torch.nn.Parameter(values.T.contiguous() if turned else values)


def resnet18(graph: onnx.GraphProto, weights: Weights) -> torch.nn.Module:
    """The exporter has folded each batch normalisation into the convolution before it."""
    import timm

    model = timm.create_model("resnet18")
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.BatchNorm2d):
            model.set_submodule(name, torch.nn.Identity())
    layers = [m for m in model.modules() if isinstance(m, torch.nn.Conv2d | torch.nn.Linear)]
    nodes = [node for node in graph.node if node.op_type in ("Conv", "Gemm")]
    for layer, node in zip(layers, nodes, strict=True):
        layer.weight, layer.bias = (take(weights, name) for name in node.input[1:])
    return model


class Classifier(torch.nn.Module):  # type: ignore[misc]
    """An encoder with the head that `--new-head` gives it."""

    def __init__(self, encoder: torch.nn.Module, head: torch.nn.Module) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> torch.Tensor:
        tokens = self.encoder(input_ids=ids, attention_mask=mask, token_type_ids=types)[0]
        return self.head((tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def minilm(graph: onnx.GraphProto, weights: Weights) -> torch.nn.Module:
    import transformers

    config = transformers.BertConfig(
        hidden_size=384,
        intermediate_size=1536,
        num_hidden_layers=6,
        num_attention_heads=12,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        pad_token_id=None,
        attn_implementation="sdpa",
    )
    encoder = transformers.BertModel(config, add_pooling_layer=False)
    # The exporter transposes a linear layer's weight and drops its name, but names the node.
    products = {node.name: node.input[1] for node in graph.node if node.op_type == "MatMul"}
    for name, _ in list(encoder.named_parameters()):
        path, _, own = name.rpartition(".")
        node = "/".join(["", *path.split("."), "MatMul"]).replace("layer/", "layer.")
        stored = name if name in weights else products[node]
        setattr(encoder.get_submodule(path), own, take(weights, stored, turned=stored != name))
    (bias,), (matrix,) = ([name for name, x in weights.items() if x.ndim == n] for n in (1, 2))
    head = torch.nn.Linear(config.hidden_size, len(weights[bias]))
    turned = weights[matrix].shape != head.weight.shape
    head.weight, head.bias = take(weights, matrix, turned), take(weights, bias)
    return Classifier(encoder, head)


ARCHITECTURES: dict[str, Callable[[onnx.GraphProto, Weights], torch.nn.Module]] = {
    "minilm": minilm,
    "resnet18": resnet18,
}


def load(architecture: str, path: str) -> torch.nn.Module:
    graph = onnx.load(path).graph
    weights = {
        tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor))
        for tensor in graph.initializer
        if tensor.data_type == onnx.TensorProto.FLOAT and np.prod(tensor.dims) > 1
    }
    count = sum(values.numel() for values in weights.values())
    model = ARCHITECTURES[architecture](graph, weights)
    if weights or count != sum(parameter.numel() for parameter in model.parameters()):
        raise SystemExit(f"{path} does not hold the parameters of {architecture}")
    return model


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--version", action="version", version=torch.__version__)
    parser.add_argument("job", choices=["train"])
    parser.add_argument("model")
    parser.add_argument("--architecture", choices=ARCHITECTURES, required=True)
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("-i", dest="input", required=True)
    parser.add_argument("--target", required=True)
    parser.add_argument("--loss", choices=["cross-entropy"])
    parser.add_argument("--optimizer", choices=["adamw"])
    for number in ("--lr", "--weight-decay"):
        parser.add_argument(number, type=float, required=True)
    for count in ("--batch", "--epochs", "--threads"):
        parser.add_argument(count, type=int, required=True)
    parser.add_argument("-o", dest="output", help="a .npy of the trained model's first batch")
    parser.add_argument("--json", action="store_true", help="it always prints JSON")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    model = load(arguments.architecture, arguments.model)
    data = [torch.from_numpy(array) for array in np.load(arguments.input).values()]
    data.append(torch.from_numpy(np.load(arguments.target)))
    if arguments.channels_last:
        model = model.to(memory_format=torch.channels_last)
        data[0] = data[0].contiguous(memory_format=torch.channels_last)
    batches = list(zip(*(tensor.split(arguments.batch) for tensor in data), strict=True))
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=arguments.lr, weight_decay=arguments.weight_decay, fused=True
    )
    # This starts the peak again from the present size, so that reading the file does not count.
    Path("/proc/self/clear_refs").write_text("5")
    loaded_bytes, losses, step_ms = peer.peak_bytes(), [], []
    for *inputs, target in batches * arguments.epochs:
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(*inputs), target)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        step_ms.append(1000 * (time.perf_counter() - start))
    growth = peer.peak_bytes() - loaded_bytes
    if arguments.output:
        with torch.no_grad():
            np.save(arguments.output, model(*batches[0][:-1]).numpy())
    print(json.dumps({"losses": losses, "step_ms": step_ms, "growth_bytes": growth}))


if __name__ == "__main__":
    main()
