"""Compares each of ONNX Runtime's own operators, alone in a model, with ONNX Runtime."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

import check
import inputs
from runtimes import Runtime

Array = NDArray[Any]
Attributes = dict[str, Any]

ROWS, TOKENS, PAST, HEADS, DEPTH = 2, 5, 3, 3, 4
WIDTH = HEADS * DEPTH
RANDOM = np.random.default_rng(0)


@dataclass(frozen=True)
class Case:
    operator: str
    operands: Sequence[Array | None]
    attributes: Attributes = field(default_factory=dict)
    outputs: str = "y"
    """A letter for each output, or `_` for one that is left out."""

    def __str__(self) -> str:
        shapes = ("_" if x is None else "×".join(map(str, x.shape)) or "1" for x in self.operands)
        return f"{self.operator}({', '.join(shapes)}) {self.attributes} → {self.outputs}"

    def given(self) -> inputs.Tensors:
        return {f"x{i}": x for i, x in enumerate(self.operands) if x is not None}

    def model(self) -> onnx.ModelProto:
        node = helper.make_node(
            self.operator,
            ["" if x is None else f"x{i}" for i, x in enumerate(self.operands)],
            [letter.strip("_") for letter in self.outputs],
            domain="" if self.operator == "SimplifiedLayerNormalization" else "com.microsoft",
            **self.attributes,
        )
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.given().items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph([node], "case", declared, outputs)
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def floats(*shape: int) -> Array:
    return np.asarray(RANDOM.standard_normal(shape, dtype=np.float32))


def scales(*shape: int) -> Array:
    return np.asarray(RANDOM.uniform(0.005, 0.02, shape), np.float32)


def integers(end: int, *shape: int, dtype: type = np.int32) -> Array:
    return np.asarray(RANDOM.integers(end, size=shape), dtype)


def signed(*shape: int) -> Array:
    # Seven bits, since ONNX Runtime's AVX2 kernel saturates on larger weights.
    return np.asarray(RANDOM.integers(-64, 64, shape), np.int8)


def unsigned(*shape: int) -> Array:
    return integers(256, *shape, dtype=np.uint8)


def masks(keys: int) -> list[Array | None]:
    flags = [integers(2, ROWS, keys), integers(2, ROWS, TOKENS, keys)]
    for mask in flags:
        mask[..., 0] = 1
    return [None, np.array([keys, 2], np.int32), *flags]


def attention() -> Iterator[Case]:
    x, heads = floats(ROWS, TOKENS, WIDTH), {"num_heads": HEADS}
    projection = [floats(WIDTH, 3 * WIDTH) / 3, floats(3 * WIDTH)]
    for mask, causal in product(masks(TOKENS), [0, 1]):
        yield Case("Attention", [x, *projection, mask], heads | {"unidirectional": causal})
    for mask in [np.array([5, 4, 2, 1], np.int32), np.ones((ROWS, 1), np.int32)]:
        yield Case("Attention", [x, *projection, mask], heads | {"mask_filter_value": -2.0})
    bias = floats(1, HEADS, TOKENS, TOKENS)
    yield Case("Attention", [x, *projection, masks(TOKENS)[2], None, bias], heads | {"scale": 0.2})
    uneven = heads | {"qkv_hidden_sizes": [6, 6, 24]}
    yield Case("Attention", [x, *projection], uneven)
    past, causal_heads = floats(2, ROWS, HEADS, PAST, DEPTH), heads | {"unidirectional": 1}
    yield Case("Attention", [x, *projection, masks(PAST + TOKENS)[2], past], causal_heads, "yp")

    for columns in [(), (3 * WIDTH,)]:
        quantized = [unsigned(*x.shape), signed(WIDTH, 3 * WIDTH), floats(3 * WIDTH), scales()]
        rest = [scales(*columns), masks(TOKENS)[2], unsigned(), signed(*columns)]
        yield Case("QAttention", [*quantized, *rest], heads)

    k, v = floats(ROWS, 7, WIDTH), floats(ROWS, 7, 2 * WIDTH)
    for mask in masks(7):
        yield Case("MultiHeadAttention", [x, k, v, floats(4 * WIDTH), mask], heads)
    yield Case("MultiHeadAttention", [x, k, v, None, None, floats(ROWS, 1, TOKENS, 7)], heads)
    yield Case("MultiHeadAttention", [x, past[0], past[1], floats(3 * WIDTH)], heads)
    own = [x, floats(*x.shape), floats(*x.shape)]
    yield Case("MultiHeadAttention", own, causal_heads)
    yield Case("MultiHeadAttention", [*own, None, None, None, *past], causal_heads, "ykv")


def norms() -> Iterator[Case]:
    x, gain, shift, bias = floats(ROWS, TOKENS, WIDTH), floats(WIDTH), floats(WIDTH), floats(WIDTH)
    yield Case("SimplifiedLayerNormalization", [x, gain], {"epsilon": 0.1})
    for skip in [floats(*x.shape), floats(TOKENS, WIDTH)]:
        yield Case("SkipLayerNormalization", [x, skip, gain])
        yield Case("SkipLayerNormalization", [x, skip, gain, shift, bias], {"epsilon": 0.1}, "y__s")
        yield Case("SkipSimplifiedLayerNormalization", [x, skip, gain, bias], outputs="y__s")

    ids, segments = integers(9, ROWS, TOKENS), integers(2, ROWS, TOKENS)
    words, places, kinds = floats(9, WIDTH), floats(8, WIDTH), floats(2, WIDTH)
    mask = (np.arange(TOKENS) < [[TOKENS], [2]]).astype(np.int32)
    full = [ids, segments, words, places, kinds, gain, shift, mask]
    yield Case("EmbedLayerNormalization", full, {"epsilon": 0.1}, "yms")
    yield Case("EmbedLayerNormalization", [ids, None, words, places, None, gain, shift], {}, "ym")
    for rows in [1, ROWS]:
        yield Case("EmbedLayerNormalization", [*full, integers(8, rows, TOKENS)], outputs="ym")
    tables = [unsigned(*table.shape) for table in full[2:7]]
    parameters = [*(scales() for _ in tables), *(unsigned() for _ in tables)]
    yield Case("QEmbedLayerNormalization", [ids, segments, *tables, mask, *parameters], {}, "ym")


def products() -> Iterator[Case]:
    flags = ["transA", "transB", "transBatchA", "transBatchB"]
    for values in product([0, 1], repeat=4):
        attributes: Attributes = {"alpha": 0.5, **dict(zip(flags, values, strict=True))}
        yield Case("FusedMatMul", [floats(3, 3, 3, 3), floats(3, 3, 3, 3)], attributes)
    yield Case("FusedMatMul", [floats(2, 3, 4), floats(4)], {"transB": 1})

    conv = [floats(ROWS, 2, 5, 5), floats(3, 2, 3, 3), floats(3)]
    gemm = [floats(3, 4), floats(5, 4), floats(5)]
    plain: dict[str, list[float]] = {"Relu": [], "Tanh": [], "Sigmoid": []}
    for name, numbers in (plain | {"LeakyRelu": [0.3], "HardSigmoid": [0.3, 0.4]}).items():
        listed = {"activation_params": numbers} if numbers else {}
        yield Case("FusedConv", conv, {"activation": name, "strides": [2, 1], **listed})
        named = dict(zip(["activation_alpha", "activation_beta"], numbers, strict=False))
        yield Case("FusedGemm", gemm, {"activation": name, "transB": 1, **named})
    clip = {"activation": "Clip", "activation_params": [-1.0, 2.0]}
    yield Case("FusedConv", [*conv, floats(ROWS, 3, 3, 3)], clip)

    for columns, weights in product([(), (5,)], [signed, unsigned]):
        b = [weights(8, 5), scales(*columns), weights(*columns)]
        yield Case("DynamicQuantizeMatMul", [floats(ROWS, 3, 8), *b, floats(5)])
        operands = [unsigned(ROWS, 3, 8), b[0], scales(), b[1], unsigned(), b[2], floats(5)]
        yield Case("MatMulIntegerToFloat", operands)
    yield Case("MatMulIntegerToFloat", [unsigned(3, 8), signed(8, 5), scales(), scales()])

    for bits in [2, 4, 8]:
        sizes = {"K": 40, "N": 5, "block_size": 16, "bits": bits}
        packed = [floats(ROWS, 3, 40), unsigned(5, 3, 2 * bits), scales(5, 3)]
        yield Case("MatMulNBits", packed, sizes)
        yield Case("MatMulNBits", [*packed, unsigned(5, -(-3 * bits // 8)), None, floats(5)], sizes)
    yield Case(
        "MatMulNBits",
        [*packed[:1], unsigned(5, 3, 8), packed[2], floats(5, 3)],
        sizes | {"bits": 4},
    )


def decoding() -> Iterator[Case]:
    width, heads = 16, {"num_heads": 4, "kv_num_heads": 2}
    tables = [floats(PAST + TOKENS, width // 2) for _ in range(2)]
    variations: list[Attributes] = [
        {"rotary_interleaved": 1, "scale": 0.1},
        {"local_window_size": 3, "softcap": 1.5},
    ]
    for (rows, tokens, past), more in product(
        [(ROWS, 1, PAST), (1, TOKENS, PAST), (ROWS, TOKENS, 0)], [{}, *variations]
    ):
        q, k, v = (floats(rows, tokens, count * width) for count in (4, 2, 2))
        lengths = [np.full(rows, past + tokens - 1, np.int32), np.array(past + tokens, np.int32)]
        rest = [floats(rows, 2, past, width), floats(rows, 2, past, width), *lengths, *tables]
        attributes = heads | more | {"do_rotary": 1}
        yield Case(
            "GroupQueryAttention",
            [np.concatenate([q, k, v], 2), None, None, *rest],
            attributes,
            "ykv",
        )
        bias = floats(rows, 4, tokens, past + tokens) if more is variations[0] else None
        yield Case(
            "GroupQueryAttention", [q, k, v, *rest, None, bias, floats(4)], attributes, "ykv"
        )

    # Each leaves the cache of 6 full, since its other rows may hold anything.
    sliding = heads | {"local_window_size": 4, "sliding_window_cache": 1}
    for tokens, total in [(1, 6), (2, 9), (5, 12), (9, 9), (8, 21)]:
        lengths = [np.array([total - 1], np.int32), np.array(total, np.int32)]
        rest = [floats(1, 2, 6, width), floats(1, 2, 6, width), *lengths]
        packed = floats(1, tokens, 8 * width)
        yield Case("GroupQueryAttention", [packed, None, None, *rest], sliding, "ykv")

    positions = integers(PAST + TOKENS, ROWS, TOKENS, dtype=np.int64)
    yield Case("RotaryEmbedding", [floats(ROWS, TOKENS, 3 * width), positions, *tables])
    yield Case(
        "RotaryEmbedding",
        [floats(ROWS, 3, TOKENS, width), np.array([2]), *tables],
        {"interleaved": 1},
    )
    part = {"num_heads": 2, "rotary_embedding_dim": width}
    yield Case("RotaryEmbedding", [floats(ROWS, TOKENS, 4 * width), positions, *tables], part)
    for bits in [4, 8]:
        table = [unsigned(9, 8 * bits), integers(9, ROWS, TOKENS, dtype=np.int64), scales(9, 4)]
        yield Case("GatherBlockQuantized", table, {"bits": bits, "block_size": 16})
        yield Case(
            "GatherBlockQuantized",
            [*table, unsigned(9, bits // 2)],
            {"bits": bits, "block_size": 16},
        )


def elementwise() -> Iterator[Case]:
    x, bias = 2 * floats(ROWS, TOKENS, WIDTH), floats(WIDTH)
    yield from (Case(operator, [x]) for operator in ["Gelu", "FastGelu", "QuickGelu"])
    yield from (Case(operator, [x, bias]) for operator in ["BiasGelu", "FastGelu"])
    yield Case("QuickGelu", [x], {"alpha": 1.0})
    yield Case("QuantizeLinear", [x, scales(), unsigned()])
    yield Case("DequantizeLinear", [signed(3, 4), scales(4), signed(4)], {"axis": 1})


def cases() -> list[Case]:
    return [*attention(), *norms(), *products(), *decoding(), *elementwise()]


def compare(ours: Runtime, peer: Runtime, scratch: Path) -> bool:
    def judge(case: Case) -> str:
        files = scratch / "case.onnx", scratch / "in.npz"
        onnx.save(case.model(), files[0])
        inputs.save(files[1], case.given())
        expected = peer.run(*files)
        return f"{check.verify(ours.run(*files), expected):.1e}"

    return check.report((str(case), partial(judge, case)) for case in cases())
