"""A case on large tensors for each operator that computes or moves them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

import inputs

Array = NDArray[Any]

ML, MICROSOFT = "ai.onnx.ml", "com.microsoft"
SIDE = 1024
MATRIX, IMAGE, TOKENS = (SIDE, SIDE), (1, 64, 128, 128), (4, 256, 768)
RANDOM = np.random.default_rng(0)


@dataclass(frozen=True)
class Weight:
    """An operand that the model holds."""

    array: Array


Operand = Array | Weight | None


@dataclass(frozen=True)
class Case:
    operator: str
    operands: Sequence[Operand]
    attributes: dict[str, Any] = field(default_factory=dict)
    note: str = ""
    outputs: int = 1
    domain: str = ""
    opset: int = 23
    is_compared: bool = True
    """Whether two right results are alike. Draws are not, nor 8-bit results near a tie."""

    def __str__(self) -> str:
        given = next(iter(self.given().values()))
        parts = [self.operator, "" if given.dtype == np.float32 else str(given.dtype), self.note]
        return " ".join(filter(None, parts))

    def given(self) -> inputs.Tensors:
        return {f"x{i}": x for i, x in enumerate(self.operands) if isinstance(x, np.ndarray)}

    def model(self) -> onnx.ModelProto:
        names = ["" if x is None else f"x{i}" for i, x in enumerate(self.operands)]
        results = [f"y{i}" for i in range(self.outputs)]
        node = helper.make_node(
            self.operator, names, results, domain=self.domain, **self.attributes
        )
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.given().items()
        ]
        held = [
            numpy_helper.from_array(x.array, name)
            for name, x in zip(names, self.operands, strict=True)
            if isinstance(x, Weight)
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in results]
        versions = {"": self.opset, ML: 3, MICROSOFT: 1}
        opsets = [helper.make_opsetid(*version) for version in versions.items()]
        graph = helper.make_graph([node], "case", declared, outputs, held)
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def floats(*shape: int, dtype: type = np.float32) -> Array:
    return np.asarray(RANDOM.standard_normal(shape), dtype)


def between(low: float, high: float, *shape: int, dtype: type = np.float32) -> Array:
    return np.asarray(RANDOM.uniform(low, high, shape), dtype)


def integers(end: int, *shape: int, dtype: type = np.int64) -> Array:
    return np.asarray(RANDOM.integers(end, size=shape), dtype)


def flags(*shape: int) -> Array:
    return integers(2, *shape, dtype=np.bool_)


def weights(*shape: int) -> Weight:
    return Weight(floats(*shape) / 8)


def fixed(values: object, dtype: type = np.int64) -> Weight:
    return Weight(np.array(values, dtype))


def grid(scale: float = 0.05, zero: int = 128, dtype: type = np.uint8) -> list[Weight]:
    return [fixed(scale, np.float32), fixed(zero, dtype)]


def codes(*shape: int) -> Array:
    return integers(256, *shape, dtype=np.uint8)


def small_codes(*shape: int) -> Weight:
    """Weights that ONNX Runtime multiplies exactly on every processor."""
    return Weight(np.asarray(RANDOM.normal(0, 18, shape).clip(-64, 64), np.int8))


def each(names: str, *operands: Operand, **settings: Any) -> Iterator[Case]:  # noqa: ANN401
    return (Case(name, operands, **settings) for name in names.split())


def elementwise() -> Iterator[Case]:
    x, y, positive = floats(*MATRIX), floats(*MATRIX), between(1, 3, *MATRIX)
    yield from each("Abs Ceil Floor Neg Round Sign IsInf IsNaN Identity Dropout", x)
    yield from each("Asinh Atan Cos Cosh Erf Exp Sin Sinh Tan Tanh", x)
    yield from each("Celu Elu Gelu HardSigmoid HardSwish LeakyRelu Mish Relu Selu Shrink", x)
    yield from each("Sigmoid Softplus Softsign ThresholdedRelu", x)
    yield from each("Swish", x, opset=24)
    yield from each("Acos Asin Atanh", between(-0.99, 0.99, *MATRIX))
    yield from each("Acosh Log Reciprocal Sqrt", positive)
    yield from each("Add Sub Mul Max Min Mean Sum PRelu CastLike", x, y)
    yield from each("Equal Greater GreaterOrEqual Less LessOrEqual", x, y)
    yield from each("Div Pow", positive, between(1, 2, *MATRIX))
    yield Case("Pow", [positive, fixed(0.75, np.float32)], note="by a number")
    yield Case("Mod", [x, positive], {"fmod": 1})
    yield Case("Add", [x, floats(SIDE, 1)], note="by row")
    yield Case("Add", [floats(SIDE * 256, 3), floats(3)], note="narrow")
    yield Case("Clip", [x, fixed(-1, np.float32), fixed(1, np.float32)])
    yield Case("Where", [flags(*MATRIX), x, y])
    yield from each("And Or Xor", flags(*MATRIX), flags(*MATRIX))
    yield Case("Not", [flags(*MATRIX)])
    for to in ["FLOAT16", "DOUBLE", "INT32", "INT64", "UINT8", "BOOL"]:
        yield Case("Cast", [positive], {"to": getattr(TensorProto, to)}, f"to {to.lower()}")
    for dtype in [np.uint8, np.int32, np.int64, np.float16, np.float64]:
        yield Case("Cast", [positive.astype(dtype)], {"to": TensorProto.FLOAT})
    for dtype in [np.int32, np.int64]:
        a, b = integers(1000, *MATRIX, dtype=dtype), integers(9, *MATRIX, dtype=dtype) + 1
        yield from each("Add Mul Div Mod Max Equal Less BitwiseAnd BitwiseOr BitwiseXor", a, b)
        yield from each("Abs Sign BitwiseNot", a)
        yield Case("Where", [flags(*MATRIX), a, b])
        yield Case("Pow", [b, b])
    shifts = integers(8, *MATRIX, dtype=np.uint32)
    yield Case("BitShift", [shifts + 99, shifts], {"direction": "LEFT"})
    wide = positive.astype(np.float64)
    yield from each("Exp Log Sqrt Sin Tanh Sigmoid Floor", wide)
    yield from each("Add Div Pow", wide, wide)
    yield Case("Add", [x.astype(np.float16), y.astype(np.float16)])


def moves() -> Iterator[Case]:
    x, image, row = floats(*MATRIX), floats(*IMAGE), floats(1, SIDE)
    yield from each("Flatten Squeeze", image)
    yield from each("Transpose Trilu EyeLike", x)
    yield Case("Transpose", [image], {"perm": [0, 2, 3, 1]}, "channels last")
    yield Case("Transpose", [floats(8, 128, 12, 64)], {"perm": [0, 2, 1, 3]}, "heads")
    yield from (Case("Transpose", [other]) for other in [codes(*MATRIX), integers(9, *MATRIX)])
    yield Case("Reshape", [x, fixed([-1])])
    yield Case("Unsqueeze", [x, fixed([0])])
    yield Case("Expand", [row, fixed(MATRIX)])
    yield Case("Tile", [floats(256, 256), fixed([4, 4])])
    yield Case("Concat", [x, x + 1], {"axis": 1})
    yield Case("Concat", [floats(SIDE * 256, 1), floats(SIDE * 256, 1)], {"axis": 1}, "narrow")
    yield Case("Split", [x], {"axis": 1, "num_outputs": 2}, outputs=2)
    yield Case("Slice", [x, fixed([1]), fixed([SIDE]), fixed([1]), fixed([2])])
    for mode in ["constant", "reflect", "edge", "wrap"]:
        yield Case("Pad", [image, fixed([0, 0, 2, 2] * 2)], {"mode": mode}, mode)
    yield Case("CenterCropPad", [x, fixed([900, 1100])])
    yield from each("DepthToSpace SpaceToDepth", image, attributes={"blocksize": 2})
    yield Case("ReverseSequence", [floats(128, 32, 256), integers(128, 32) + 1])
    yield Case("Gather", [weights(8192, 384), integers(8192, 4096)], note="rows")
    yield Case("Gather", [x, integers(SIDE, SIDE)], {"axis": 1}, "columns")
    yield Case("GatherElements", [x, integers(SIDE, *MATRIX)], {"axis": 1})
    yield Case("GatherND", [x, integers(SIDE, 256 * SIDE, 2)])
    yield Case("OneHot", [integers(SIDE, SIDE), fixed(SIDE), fixed([0, 1], np.float32)])
    places = np.argsort(floats(*MATRIX), axis=1)
    yield Case("ScatterElements", [x, places, x + 1], {"axis": 1})
    yield Case("ScatterElements", [x, places, x + 1], {"axis": 1, "reduction": "add"}, "add")
    yield Case("Scatter", [x, places, x + 1], {"axis": 1}, opset=10)
    yield Case("ScatterND", [x, places[0, :512, np.newaxis], x[:512] + 1])
    cache = [floats(4, 8, 512, 64), floats(4, 8, 16, 64), integers(400, 4)]
    yield Case("TensorScatter", cache, opset=24)
    yield from (Case("TopK", [x, fixed([k])], note=f"of {k}", outputs=2) for k in [5, SIDE])
    yield Case("TopK", [floats(SIDE * 256), fixed([SIDE * 256])], note="one line", outputs=2)
    yield Case("NonZero", [flags(*MATRIX)])
    yield Case("Compress", [x, flags(SIDE)], {"axis": 0})
    yield Case("Unique", [integers(5000, 256 * SIDE)], outputs=4)
    corners = between(0, 100, 1, 4000, 2)
    boxes = [np.concatenate([corners, corners + 10], axis=2), between(0, 1, 1, 4, 4000)]
    yield Case("NonMaxSuppression", [*boxes, fixed([200]), fixed([0.5], np.float32)])


def reductions() -> Iterator[Case]:
    x, image, tokens = between(0.99, 1.01, *MATRIX), floats(*IMAGE), floats(*TOKENS)
    names = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
    for axis, note in enumerate(["down", "across"]):
        yield from (Case(f"Reduce{name}", [x, fixed([axis])], note=note) for name in names)
        yield from each("ArgMax ArgMin Softmax LogSoftmax", x, attributes={"axis": axis}, note=note)
        yield Case("CumSum", [x, fixed(axis)], note=note)
        yield Case("CumProd", [x, fixed(axis)], note=note, opset=26)
        for other in [integers(99, *MATRIX), x.astype(np.float64)]:
            yield from each("ReduceSum ReduceMax", other, fixed([axis]), note=note)
    yield from each("ReduceSum ReduceMax", x, note="all")
    yield from each("ReduceSum", floats(256 * SIDE, 4), fixed([1]), note="narrow")
    yield from each("Softmax", floats(256 * SIDE, 4), note="narrow")
    yield Case("CumSum", [integers(9, *MATRIX), fixed(1)])
    yield from each("Softmax", x.astype(np.float64))
    yield from each("Hardmax LpNormalization", x)
    gains, width = [weights(64), weights(64)], [weights(768), weights(768)]
    yield Case("BatchNormalization", [image, *gains, weights(64), Weight(between(1, 2, 64))])
    yield Case("InstanceNormalization", [image, *gains])
    yield Case("GroupNormalization", [image, *gains], {"num_groups": 8})
    yield Case("LayerNormalization", [tokens, *width])
    yield from each("RMSNormalization SimplifiedLayerNormalization", tokens, width[0])
    yield Case("MeanVarianceNormalization", [image])
    yield Case("LRN", [image], {"size": 5})
    yield from each("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", x, integers(SIDE, SIDE))


def products() -> Iterator[Case]:
    for rows in [1, 4, 512]:
        yield Case("MatMul", [floats(rows, SIDE), weights(*MATRIX)], note=f"of {rows} rows")
    yield Case("MatMul", [floats(*MATRIX), floats(SIDE, 1)], note="by a column")
    yield Case("MatMul", [floats(4096, 4, 4), floats(4096, 4, 4)], note="small")
    for dtype in [np.float32, np.float64, np.int32, np.int64]:
        yield Case("MatMul", [between(0, 9, 384, 384, dtype=dtype) for _ in range(2)])
    yield Case("Gemm", [floats(256, SIDE), weights(*MATRIX), weights(SIDE)], {"transB": 1})
    heads = [floats(2, 8, 512, 64) for _ in range(3)]
    yield Case("Einsum", heads[:2], {"equation": "bhid,bhjd->bhij"})
    yield Case("Det", [floats(2048, 8, 8) / 8 + np.eye(8, dtype=np.float32)])
    yield Case("Attention", heads)
    yield Case("Attention", heads, {"is_causal": 1}, "causal")
    yield Case("Attention", [*heads, flags(512, 512)], note="masked")
    yield Case("RotaryEmbedding", [heads[0], floats(2, 512, 32), floats(2, 512, 32)])
    for name, gates in [("RNN", 1), ("GRU", 3), ("LSTM", 4)]:
        layer = [Weight(floats(1, gates * 256, depth) / 32) for depth in (128, 256)]
        for rows in [1, 16]:
            note = f"of {rows} rows"
            yield Case(name, [floats(128, rows, 128), *layer], {"hidden_size": 256}, note)


def images() -> Iterator[Case]:
    x, small, padded = floats(*IMAGE), floats(1, 64, 56, 56), {"pads": [1] * 4}
    yield Case("Conv", [small, weights(64, 64, 3, 3), weights(64)], padded)
    yield Case("Conv", [x, weights(64, 64, 1, 1)], note="pointwise")
    yield Case("Conv", [floats(1, 3, 256, 256), weights(16, 3, 3, 3)], padded, "of 3 channels")
    yield Case("Conv", [x, weights(1, 64, 3, 3)], padded, "to 1 channel")
    yield Case("Conv", [small, weights(64, 4, 3, 3)], padded | {"group": 16}, "grouped")
    yield Case("Conv", [floats(1, 128, 4096), weights(128, 128, 5)], {"dilations": [3]}, "1-D")
    yield Case("Conv", [floats(1, 16, 16, 32, 32), weights(32, 16, 3, 3, 3)], note="3-D")
    for size in [3, 9]:
        depthwise = {"group": 64, "pads": [size // 2] * 4}
        yield Case("Conv", [x, weights(64, 1, size, size)], depthwise, f"depthwise {size}×{size}")
    doubling = {"strides": [2, 2], **padded}
    yield Case("ConvTranspose", [small, weights(64, 32, 4, 4)], doubling)
    yield Case(
        "ConvTranspose", [small, weights(64, 1, 4, 4)], doubling | {"group": 64}, "depthwise"
    )
    spectra: list[Operand] = [floats(1, 1026, 128), weights(1026, 1, SIDE)]
    yield Case("ConvTranspose", spectra, {"strides": [256]}, "as an inverse STFT")
    yield Case("Col2Im", [floats(1, 16 * 9, 62 * 62), fixed([64, 64]), fixed([3, 3])])
    offsets = floats(1, 18, 56, 56)
    yield Case("DeformConv", [small, weights(64, 64, 3, 3), offsets], padded)
    window = {"kernel_shape": [3, 3], **doubling}
    yield from each("AveragePool LpPool MaxPool", x, attributes=window)
    yield Case("MaxPool", [x], window, "with indices", outputs=2)
    yield Case("MaxPool", [codes(*IMAGE)], window)
    yield from each("GlobalAveragePool GlobalLpPool GlobalMaxPool", x, opset=21)
    places = np.arange(small.size).reshape(small.shape) * 4
    yield Case("MaxUnpool", [small, places], {"kernel_shape": [2, 2], "strides": [2, 2]})
    twice = fixed([1, 1, 2, 2], np.float32)
    for mode in ["nearest", "linear", "cubic"]:
        yield Case("Resize", [small, None, twice], {"mode": mode}, mode)
    photograph, sizes = [floats(1, 3, 720, 1280), None, None], fixed([1, 3, 224, 224])
    yield Case("Resize", [*photograph, sizes], {"mode": "linear"}, "smaller")
    yield Case("Resize", [*photograph, sizes], {"mode": "linear", "antialias": 1}, "antialiased")
    yield Case("Upsample", [small, twice], opset=9)
    yield Case("AffineGrid", [floats(4, 2, 3), fixed([4, 3, 256, 256])])
    yield Case("GridSample", [x, between(-1, 1, 1, 128, 128, 2)])
    corners = between(0, 24, 100, 2)
    regions = np.concatenate([corners, corners + 30], axis=1)
    aligned = {"output_height": 7, "output_width": 7, "sampling_ratio": 2}
    yield Case("RoiAlign", [small, regions, integers(1, 100)], aligned, opset=21)
    numbered = np.concatenate([np.zeros((100, 1), np.float32), regions], axis=1)
    yield Case("MaxRoiPool", [small, numbered], {"pooled_shape": [7, 7]}, opset=21)


def signals_and_draws() -> Iterator[Case]:
    for rows, points in [(256, 512), (1, 16384), (256, 400)]:
        yield Case("DFT", [floats(rows, points, 1)], note=f"of {points}")
    yield Case("STFT", [floats(1, 160_000, 1), fixed(160), weights(512)])
    x = between(0, 1, *MATRIX)
    yield from each("Bernoulli RandomNormalLike RandomUniformLike", x, is_compared=False, opset=21)
    yield Case("Multinomial", [x], {"sample_size": 4}, is_compared=False, opset=21)


def quantised() -> Iterator[Case]:
    x, bytes_, image = floats(*MATRIX), codes(*MATRIX), codes(1, 64, 56, 56)
    rounded: dict[str, Any] = {"is_compared": False}
    yield Case("QuantizeLinear", [x, *grid()])
    by_row = [Weight(between(0.01, 0.1, SIDE)), Weight(codes(SIDE))]
    yield Case("QuantizeLinear", [x, *by_row], {"axis": 0}, "by row")
    yield Case("DequantizeLinear", [bytes_, *grid()])
    yield Case("DynamicQuantizeLinear", [x], outputs=3)
    left, right, signed = codes(256, SIDE), small_codes(*MATRIX), grid(0.001, 0, np.int8)
    yield Case("MatMulInteger", [left, right, grid()[1]])
    yield Case("QLinearMatMul", [left, *grid(), right, *signed, *grid()], **rounded)
    filters, padded = small_codes(64, 64, 3, 3), {"pads": [1] * 4}
    yield Case("ConvInteger", [image, filters, grid()[1]], padded)
    yield Case("QLinearConv", [image, *grid(), filters, *signed, *grid()], padded, **rounded)

    ours: dict[str, Any] = {"domain": MICROSOFT, **rounded}
    one: list[Operand] = [bytes_, *grid()]
    other: list[Operand] = [codes(*MATRIX), *grid(0.03)]
    yield from each("QLinearAdd QLinearMul", *one, *other, *grid(0.1), **ours)
    yield from each("QLinearLeakyRelu QLinearSigmoid", *one, *grid(0.01), **ours)
    yield Case("QLinearSoftmax", [*one, *grid(1 / 256, 0)], {"opset": 13}, **ours)
    yield Case("QLinearWhere", [flags(*MATRIX), *one, *other, *grid()], **ours)
    yield Case("QLinearConcat", [*grid(), *one, *other], {"axis": 1}, **ours)
    pooled: list[Operand] = [codes(*IMAGE), *grid(), *grid()]
    yield Case("QLinearGlobalAveragePool", pooled, **ours)
    yield Case("QLinearAveragePool", pooled, {"kernel_shape": [2, 2], "strides": [2, 2]}, **ours)
    yield Case("QGemm", [left, *grid(), right, *signed], **ours)
    yield Case("DynamicQuantizeMatMul", [x[:256], right, signed[0]], **ours)
    yield Case("MatMulIntegerToFloat", [left, right, grid()[0], signed[0]], **ours)
    sizes = {"K": SIDE, "N": SIDE, "block_size": 32, "bits": 4}
    packed = [Weight(codes(SIDE, 32, 16)), Weight(between(0.01, 0.02, SIDE, 32))]
    yield Case("MatMulNBits", [x[:256], *packed], sizes, domain=MICROSOFT)


def fusions() -> Iterator[Case]:
    x, y, width = floats(*TOKENS), floats(*TOKENS), weights(768)
    yield from each("BiasGelu FastGelu", x, width, domain=MICROSOFT)
    yield from each("QuickGelu", x, domain=MICROSOFT)
    skips = "SkipLayerNormalization SkipSimplifiedLayerNormalization"
    yield from each(skips, x, y, width, domain=MICROSOFT)
    yield Case("MultiHeadAttention", [x, y, x + y], {"num_heads": 12}, domain=MICROSOFT)
    tables = [weights(8192, 768), weights(512, 768), None, width, width]
    embedding = [integers(8192, 4, 256, dtype=np.int32), None, *tables]
    yield Case("EmbedLayerNormalization", embedding, outputs=2, domain=MICROSOFT)
    rectified, matrix = {"activation": "Relu"}, weights(768, 768)
    yield Case("FusedMatMul", [x, matrix], {"alpha": 0.5}, domain=MICROSOFT)
    yield Case("FusedGemm", [x[0], matrix, width], rectified, domain=MICROSOFT)
    filtered: list[Operand] = [floats(1, 64, 56, 56), weights(64, 64, 3, 3)]
    yield Case("FusedConv", filtered, rectified, domain=MICROSOFT)


def classical() -> Iterator[Case]:
    x, ids = floats(16 * SIDE, 64), integers(100, 16 * SIDE, 8)

    def numbers(count: int) -> list[float]:
        return [float(number) for number in floats(count)]

    def case(operator: str, *operands: Operand, outputs: int = 1, **attributes: Any) -> Case:  # noqa: ANN401
        return Case(operator, operands, attributes, outputs=outputs, domain=ML)

    yield case("ArrayFeatureExtractor", x, Weight(integers(64, 32)))
    yield case("Binarizer", x)
    yield case("FeatureVectorizer", x, x + 1, inputdimensions=[64, 64])
    yield case("Imputer", x, imputed_value_floats=numbers(64), replaced_value_float=np.nan)
    yield case("LabelEncoder", ids, keys_int64s=range(100), values_floats=numbers(100))
    yield case("Normalizer", x, norm="L2")
    yield case("OneHotEncoder", ids[:, :1].copy(), cats_int64s=range(100))
    yield case("Scaler", x, offset=numbers(64), scale=numbers(64))
    linear = {"coefficients": numbers(640), "intercepts": numbers(10)}
    yield case("LinearRegressor", x, outputs=1, targets=10, **linear)
    yield case("LinearClassifier", x, outputs=2, classlabels_ints=range(10), **linear)
    kernel = {"kernel_type": "RBF", "kernel_params": [0.01, 0.0, 3.0], "rho": [0.1]}
    vectors = {"support_vectors": numbers(64 * 200), "coefficients": numbers(200), **kernel}
    yield case("SVMRegressor", x, outputs=1, n_supports=200, **vectors)
    classes = {"classlabels_ints": [0, 1], "vectors_per_class": [100, 100], **vectors}
    yield case("SVMClassifier", x, outputs=2, **classes)


FAMILIES: list[Callable[[], Iterator[Case]]] = [
    elementwise,
    moves,
    reductions,
    products,
    images,
    signals_and_draws,
    quantised,
    fusions,
    classical,
]
