"""Small models for what ONNX's node cases leave out: older opsets, rarer attributes, control flow
and the splitting of rows. ONNX Runtime gives their expected outputs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

Array = np.ndarray[Any, Any]
ROWS = 3
rng = np.random.default_rng(0)


@dataclass
class Fed:
    """An operand that is an input of the model. Any other is a weight."""

    array: Array


@dataclass
class Variant:
    model: onnx.ModelProto
    inputs: list[Array]
    splits: bool
    """Whether it must also run one row at a time."""
    by_reference: bool = False
    """Whether ONNX's own evaluator gives its outputs, since ONNX Runtime lacks its operator."""

    def expected(self) -> list[Array]:
        names = [value.name for value in self.model.graph.input]
        feeds = dict(zip(names, self.inputs, strict=True))
        if self.by_reference:
            return [np.asarray(y) for y in ReferenceEvaluator(self.model).run(None, feeds)]
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(self.model.SerializeToString(), options)
        return list(session.run(None, feeds))


def floats(*shape: int) -> Array:
    return rng.standard_normal(shape).astype(np.float32)


def rows(*shape: int) -> Fed:
    return Fed(floats(ROWS, *shape))


def between(low: int, high: int, *shape: int, dtype: str = "int64") -> Array:
    return rng.integers(low, high, shape).astype(dtype)


def array(values: object, dtype: str = "int64") -> Array:
    return np.array(values, dtype)


def node(
    opset: int,
    operator: str,
    /,
    *operands: Fed | Array | None,
    outputs: int = 1,
    splits: bool = True,
    **attributes: Any,  # noqa: ANN401
) -> Variant:
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    named = list(zip(names, operands, strict=True))
    fed = {name: x.array for name, x in named if isinstance(x, Fed)}
    results = [f"y{i}" for i in range(outputs)]
    domain, _, operator = operator.rpartition(".")
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, domain=domain, **attributes)],
        operator,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in fed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(x, name) for name, x in named if isinstance(x, np.ndarray)],
    )
    opsets = [helper.make_opsetid(*each) for each in {"": 21, domain: opset}.items()]
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    return Variant(model, list(fed.values()), splits)


def text(opset: int, source: str, *inputs: Array, splits: bool = True) -> Variant:
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
    return Variant(onnx.parser.parse_model(header + source), list(inputs), splits)


def grid(**choices: Sequence[object]) -> Iterator[dict[str, Any]]:
    """Every choice of one value for each attribute."""
    for values in product(*choices.values()):
        yield dict(zip(choices, values, strict=True))


def moved_attributes() -> Iterator[Variant]:
    """Operators whose attributes became inputs, or whose meaning changed."""
    x = rows(4, 5)
    for opset, operator, axis in product([7, 11, 13], ["Softmax", "LogSoftmax", "Hardmax"], [1, 2]):
        yield node(opset, operator, x, axis=axis)
    for opset, operator in product([11, 13], ["Softmax", "LogSoftmax", "Hardmax"]):
        yield node(opset, operator, x)
    for name in ["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]:
        yield node(7, f"Reduce{name}", x, axes=[1], keepdims=0)
        yield node(11, f"Reduce{name}", x, axes=[-1, 1])
        yield node(18, f"Reduce{name}", x, array([2]))
    yield node(11, "ReduceL2", Fed(between(-9, 9, ROWS, 4, dtype="int32")), axes=[1])
    yield node(7, "ArgMax", x, axis=2)
    yield node(
        12, "ArgMin", Fed(between(0, 2, ROWS, 6, dtype="int32")), axis=1, select_last_index=1
    )
    yield node(7, "Clip", x, min=-0.5)
    yield node(7, "Slice", x, starts=[1, -3], ends=[3, 99], axes=[1, 2])
    yield node(7, "Split", x, outputs=2, axis=2, split=[2, 3])
    yield node(7, "TopK", x, outputs=2, k=2, axis=1)
    yield node(10, "TopK", x, array([3]), outputs=2)
    yield node(7, "Tile", x, array([1, 2, 3]))
    yield node(9, "Scatter", x, Fed(between(0, 4, ROWS, 1, 5)), rows(1, 5), axis=1)
    yield node(9, "OneHot", Fed(between(0, 5, ROWS, 2)), array([4]), array([2, 7], "float32"))
    yield node(7, "DepthToSpace", rows(8, 2, 3), blocksize=2)
    yield node(7, "SpaceToDepth", rows(2, 4, 6), blocksize=2)
    for mode in ["constant", "reflect", "edge"]:
        yield node(7, "Pad", x, mode=mode, pads=[0, 1, 2, 0, 3, 1], value=1.5)
        yield node(11, "Pad", x, array([0, -1, 2, 0, 1, -1]), mode=mode)
    yield node(19, "Pad", x, array([2, 3]), None, array([-1]), mode="wrap")
    yield node(10, "ReverseSequence", x, Fed(array([4, 1, 2])), batch_axis=0, time_axis=1)
    yield node(14, "Trilu", x, array(-1), upper=0)
    yield node(10, "Mod", Fed(between(-9, 9, ROWS, 8)), array([4, -4] * 4))


def functions_of_one_number() -> Iterator[Variant]:
    wide = Fed(np.tile(array([0, 1e-4, -0.3, 0.9, -1, 1, 1.5, -7, 60, 1e20], "float32"), (ROWS, 1)))
    for operator in ["Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh"]:
        yield node(9, operator, wide)
    for operator in ["Elu", "HardSigmoid", "Selu", "Shrink", "Softplus", "Softsign"]:
        yield node(9, operator, wide)
    yield node(7, "PRelu", rows(2, 4), floats(2, 1))


def normalisations() -> Iterator[Variant]:
    x = rows(6, 2, 3)
    yield node(7, "InstanceNormalization", x, floats(6), floats(6))
    yield node(7, "BatchNormalization", x, floats(6), floats(6), floats(6), floats(6) ** 2)
    yield node(21, "GroupNormalization", x, floats(6), floats(6), num_groups=2)
    yield node(7, "LRN", x, size=3, alpha=0.5, bias=2.0)
    yield node(7, "LpNormalization", x, axis=1, p=1)
    yield node(9, "MeanVarianceNormalization", x, axes=[2, 3])
    yield node(23, "RMSNormalization", x, floats(2, 3), axis=2)
    labels = Fed(between(0, 6, ROWS, 2, 3))
    yield node(12, "SoftmaxCrossEntropyLoss", x, labels, floats(6), reduction="none")
    yield node(12, "NegativeLogLikelihoodLoss", x, labels, reduction="none", ignore_index=2)


def windows() -> Iterator[Variant]:
    x = rows(4, 7, 6)
    for settings in grid(ceil_mode=[0, 1], pads=[[0] * 4, [1, 0, 2, 1]], strides=[[2, 3]]):
        settings["kernel_shape"] = [3, 2]
        for order in [0, 1]:
            yield node(10, "MaxPool", x, outputs=2, storage_order=order, **settings)
            yield node(19, "AveragePool", x, count_include_pad=order, **settings)
        yield node(18, "LpPool", x, p=3, **settings)
    yield node(
        12, "MaxPool", rows(2, 4, 5, 6), outputs=2, kernel_shape=[2] * 3, dilations=[1, 2, 2]
    )
    yield node(7, "GlobalLpPool", x, p=3)
    yield node(7, "GlobalMaxPool", x)
    for opset, settings in product([7, 11], grid(group=[1, 2], strides=[[1, 1], [3, 2]])):
        w = floats(4, 3, 3, 2)
        bias = floats(3 * settings["group"])
        yield node(opset, "ConvTranspose", x, w, bias, pads=[4, 0, 1, 3], **settings)
        yield node(opset, "ConvTranspose", x, w, dilations=[2, 3], **settings)
        for mode in ["SAME_UPPER", "SAME_LOWER", "VALID"]:
            yield node(opset, "ConvTranspose", x, w, auto_pad=mode, **settings)
    w = floats(4, 2, 3, 3)
    yield node(11, "ConvTranspose", x, w, strides=[2, 2], output_shape=[14, 11])
    yield node(11, "ConvTranspose", x, w, strides=[2, 2], pads=[1] * 4, output_padding=[1, 0])
    yield node(18, "Col2Im", rows(8, 6), array([5, 4]), array([2, 2]), strides=[2, 1])
    offsets, mask = rows(2 * 4 * 2, 4, 5), rows(2 * 4, 4, 5)
    settings = {"group": 2, "offset_group": 2, "strides": [2, 1], "pads": [1, 0, 0, 0]}
    yield node(19, "DeformConv", x, floats(6, 2, 2, 2), offsets, floats(6), mask, **settings)


def resizing() -> Iterator[Variant]:
    x, none = rows(2, 5, 6), array([], "float32")
    pairs = [(2.0, 3.0), (1.5, 2.4), (0.6, 0.5)]
    for mode, factors in product(["nearest", "linear"], pairs):
        scales = array([1, 1, *factors], "float32")
        yield node(10, "Resize", x, scales, mode=mode)
        if min(factors) > 1:
            yield node(7, "Upsample", x, mode=mode, scales=scales.tolist())
            yield node(9, "Upsample", x, scales, mode=mode)
    transformations = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    for settings in [
        *grid(coordinate_transformation_mode=transformations, mode=["linear", "cubic"]),
        *grid(
            coordinate_transformation_mode=[*transformations, "tf_half_pixel_for_nn"],
            nearest_mode=["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"],
        ),
    ]:
        yield node(11, "Resize", x, none, array([1, 1, 2, 0.5], "float32"), **settings)
        yield node(11, "Resize", x, none, none, array([ROWS, 2, 8, 1]), **settings)
    for settings in grid(mode=["linear", "cubic"], antialias=[1], exclude_outside=[1]):
        yield node(18, "Resize", x, None, None, array([3, 4]), axes=[2, 3], **settings)


def sampling() -> Iterator[Variant]:
    x, edges = rows(2, 5, 6), ["zeros", "border", "reflection"]
    for settings in grid(padding_mode=edges, align_corners=[0, 1]):
        for mode in ["bilinear", "nearest", "bicubic"]:
            yield node(16, "GridSample", x, rows(3, 4, 2), mode=mode, **settings)
        yield node(20, "GridSample", rows(2, 3, 4, 2), rows(2, 2, 3, 3), **settings)
    yield node(20, "AffineGrid", rows(2, 3), array([ROWS, 1, 4, 5]))
    boxes = array([[0, 0, 9, 7], [3.2, 1.4, 4, 2], [-4, 5, 15, 14], [2, 2, 8, 9]], "float32")
    images, size = array([2, 0, 1, 1]), {"output_height": 2, "output_width": 3}
    for settings in grid(mode=["avg"], sampling_ratio=[1, 2], spatial_scale=[0.5]):
        for opset in [10, 16]:
            yield node(opset, "RoiAlign", x, boxes, images, splits=False, **size, **settings)
    boxes = np.column_stack([images, boxes]).astype(np.float32)
    yield node(7, "MaxRoiPool", x, boxes, splits=False, pooled_shape=[2, 3], spatial_scale=0.5)
    # So many boxes are read from a table, and some lie partly or wholly outside.
    step = array([0, 1, 1, 2, 2], "float32")
    many = np.concatenate([boxes + step * shift for shift in range(-9, 19)])
    yield node(7, "MaxRoiPool", x, many, splits=False, pooled_shape=[2, 3], spatial_scale=0.5)


def quantisation() -> Iterator[Variant]:
    scale, scales = array(0.02, "float32"), array([0.01, 0.02, 0.03, 0.04], "float32")
    zero, zeros = array(120, "uint8"), array([0, -3, 5, 9], "int8")
    yield node(10, "QuantizeLinear", rows(4, 5), scale, zero)
    yield node(13, "QuantizeLinear", rows(4, 5), scales, zeros)
    yield node(13, "DequantizeLinear", Fed(between(-99, 99, ROWS, 4, dtype="int8")), scales, zeros)
    yield node(10, "DequantizeLinear", Fed(between(-9999, 9999, ROWS, 4, dtype="int32")), scale)

    # Unsigned weights, with which no processor's kernel saturates. The sums pass float32's range
    # of exact integers.
    a, b = (
        Fed(between(200, 256, ROWS, 2, 700, dtype="uint8")),
        between(200, 256, 700, 4, dtype="uint8"),
    )
    zeros = array([0, 3, 5, 9], "uint8")
    yield node(10, "MatMulInteger", a, b)
    yield node(10, "MatMulInteger", a, b, zero, zeros)
    yield node(10, "QLinearMatMul", a, scale, zero, b, scales, zeros, array(150, "float32"), zero)
    x = Fed(between(200, 256, ROWS, 80, 4, 4, dtype="uint8"))
    for group in [1, 2]:
        w = between(200, 256, 4, 80 // group, 3, 3, dtype="uint8")
        yield node(10, "ConvInteger", x, w, array(1, "uint8"), group=group, pads=[1] * 4)
        operands = [scale, zero, w, scales, zeros, array(150, "float32"), zero]
        yield node(
            10, "QLinearConv", x, *operands, between(0, 99999, 4, dtype="int32"), group=group
        )
    wide = Fed(between(0, 256, ROWS, 1, 18, 17, dtype="uint8"))
    yield node(10, "ConvInteger", wide, between(0, 256, 2, 1, 17, 17, dtype="uint8"))


def recurrent_layers() -> Iterator[Variant]:
    steps, size, hidden = 4, 2, 5
    kinds: list[tuple[str, int, dict[str, Any]]] = [
        ("RNN", 1, {}),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1, "clip": 0.7}),
        ("LSTM", 4, {}),
        ("LSTM", 4, {"input_forget": 1, "clip": 0.7}),
    ]
    directions = ["forward", "reverse", "bidirectional"]
    for (operator, gates, settings), direction in product(kinds, directions):
        count, width = 1 + (direction == "bidirectional"), gates * hidden
        weights = [
            floats(count, width, size),
            floats(count, width, hidden),
            floats(count, 2 * width),
        ]
        rest = [array([4, 1, 3], "int32"), floats(count, ROWS, hidden)]
        if operator == "LSTM":
            rest += [floats(count, ROWS, hidden), floats(count, 3 * hidden)]
        settings = settings | {"direction": direction, "hidden_size": hidden}
        x, outputs = Fed(floats(steps, ROWS, size)), 2 + (operator == "LSTM")
        yield node(7, operator, x, *weights, *rest, outputs=outputs, splits=False, **settings)
    settings = {
        "activations": ["HardSigmoid", "LeakyRelu", "ScaledTanh"],
        "activation_alpha": [0.3, 0.1, 1.5],
        "activation_beta": [0.4, 0.5],
    }
    weights = [floats(1, 4 * hidden, size), floats(1, 4 * hidden, hidden)]
    yield node(14, "LSTM", x, *weights, splits=False, hidden_size=hidden, **settings)
    yield text(
        14,
        """BatchFirst (float[3, 4, 1] x) => (float[3, 4, 2, 1] y) <
            float[2, 3, 1] w = {1, -2, 0.5, 2, 1, -1}, float[2, 3, 1] r = {1, 2, 3, -1, 0.5, 1}
        > {
            steps = Transpose <perm = [1, 0, 2]> (x)
            all = GRU <hidden_size = 1, direction = "bidirectional"> (steps, w, r)
            y = Transpose <perm = [2, 0, 1, 3]> (all)
        }""",
        floats(ROWS, 4, 1),
    )


def products() -> Iterator[Variant]:
    equations: list[tuple[str, list[Fed | Array]]] = [
        ("bhqd,bhkd->bhqk", [rows(2, 4, 5), rows(2, 6, 5)]),
        ("bnd,dhe->bhne", [rows(4, 5), floats(5, 2, 6)]),
        ("b...i,...ij->b...j", [rows(4, 1, 5), floats(1, 2, 5, 6)]),
        ("bi,ij,jk,bk->b", [rows(4), floats(4, 5), floats(5, 2), rows(2)]),
        ("biji,jk->bki", [rows(2, 4, 2), floats(4, 5)]),
        ("aj,xc", [rows(4), floats(2, 5)]),
        ("bij,bik->bk", [rows(4, 2), rows(4, 5)]),
    ]
    for equation, operands in equations:
        yield node(12, "Einsum", *operands, equation=equation)
    yield node(11, "Det", rows(5, 5))
    yield node(7, "Gemm", rows(4), floats(5, 4), floats(5), transB=1, alpha=0.5, beta=2.0)
    for settings in grid(inverse=[0, 1], axis=[1, 2]):
        yield node(17, "DFT", rows(4, 6, 2), array(5), **settings)
    yield node(17, "STFT", rows(20, 1), array(3), floats(8))
    mask = Fed(rng.random((ROWS, 1, 5, 5)) < np.linspace(1, 0.5, 5))
    for settings in grid(q_num_heads=[4], kv_num_heads=[2], is_causal=[0, 1], softcap=[0.0, 2.0]):
        yield node(23, "Attention", rows(5, 8), rows(5, 4), rows(5, 6), mask, **settings)
    positions = Fed(between(0, 9, ROWS, 5))
    yield node(23, "RotaryEmbedding", rows(2, 5, 4), floats(9, 2), floats(9, 2), positions)


def control_flow() -> Iterator[Variant]:
    x = floats(ROWS, 4)
    for size in [2, 9]:
        yield text(
            13,
            f"""If (float[3, 4] x) => (float[3, 4] y) <
                int64 one = {{1}}, int64 size = {{{size}}}
            > {{
                shape = Shape(x)
                columns = Gather(shape, one)
                narrow = Less(columns, size)
                y = If (narrow) <
                    then_branch = a () => (float[3, 4] z) <float w = {{2}}> {{ z = Mul(x, w) }},
                    else_branch = b () => (float[3, 4] z) <float w = {{5}}> {{ z = Add(x, w) }}
                >
            }}""",
            x,
        )
    for count, condition in [("six", "yes"), ("two", "yes"), ("", "yes")]:
        yield text(
            13,
            f"""Loop (float[3, 4] x) => (float[3, n] last, float[3, m, 1] all) <
                int64 two = {{2}}, int64 six = {{6}}, bool yes = {{1}}
            > {{
                last, sums = Loop ({count or '""'}, {condition}, x) <
                    body = body (int64 i, bool go, float[3, k] old) =>
                        (bool more, float[3, l] new, float[3, 1] sum) {{
                        more = Less(i, two)
                        step = Cast <to = 1> (i)
                        shifted = Add(x, step)
                        new = Concat <axis = 1> (old, shifted)
                        sum = ReduceMean <axes = [1]> (new)
                    }}
                >
                all = Transpose <perm = [1, 0, 2]> (sums)
            }}""",
            x,
        )
    yield text(
        11,
        """Scan (float[3] start, float[3, 4] x) => (float[3] last, float[3, 4] all) {
            last, all = Scan (start, x, x) <
                num_scan_inputs = 2, scan_input_axes = [1, -1], scan_input_directions = [0, 1],
                scan_output_axes = [1], scan_output_directions = [1],
                body = body (float[3] old, float[3] a, float[3] b) => (float[3] new, float[3] out) {
                    product = Mul(old, a)
                    new = Add(product, b)
                    out = Neg(new)
                }
            >
        }""",
        floats(ROWS),
        x,
    )
    yield text(
        17,
        """Sequences (float[3, 4] x) => (float[3, 4] y, float[3] z, int64 length) <
            int64 one = {1}, int64 back = {-2}
        > {
            columns = SplitToSequence <axis = 1, keepdims = 0> (x)
            z = SequenceAt(columns, back)
            fewer = SequenceErase(columns)
            length = SequenceLength(fewer)
            again = SequenceInsert(fewer, z, one)
            scaled = SequenceMap (again, z) <
                body = body (float[3] a, float[3] b) => (float[3] c) { c = Mul(a, b) }
            >
            y = ConcatFromSequence <axis = -1, new_axis = 1> (scaled)
        }""",
        x,
    )
    yield text(
        18,
        """Functions (float[3, 4] x) => (float[3, 4] y) <float top = {0.5}> {
            a = local.Outer <slope = 0.3> (x, top)
            b = local.Outer (a)
            y = Add(a, b)
        }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Outer <slope: float = 2.0> (x, top) => (y) {
            a = local.Inner <alpha: float = @slope> (x)
            y = Clip(a, "", top)
        }
        <domain: "local", opset_import: ["" : 18]>
        Inner <alpha> (x) => (y) { y = LeakyRelu <alpha: float = @alpha> (x) }""",
        x,
    )
    for stride in [4, 3]:
        yield text(
            13,
            f"""FlattenedGather (float[3, 4] x) => (float[3, 2] y) <
                int64 zero = {{0}}, int64 one = {{1}}, int64 three = {{3}}, int64[1] last = {{1}},
                int64[1] all = {{-1}}, int64 stride = {{{stride}}}
            > {{
                rows = Range(zero, three, one)
                column = Unsqueeze(rows, last)
                starts = Mul(column, stride)
                keys = Range(one, three, one)
                index = Add(keys, starts)
                flat = Reshape(x, all)
                y = Gather(flat, index)
            }}""",
            x,
            splits=stride == 4,
        )
        yield text(
            13,
            f"""GatherAtArgMax (float[3, 4] x) => (float[3] y) <
                int64 zero = {{0}}, int64 one = {{1}}, int64 three = {{3}}, int64[1] all = {{-1}},
                int64 stride = {{{stride}}}
            > {{
                rows = Range(zero, three, one)
                starts = Mul(rows, stride)
                best = ArgMax <axis = 1, keepdims = 0> (x)
                index = Add(best, starts)
                flat = Reshape(x, all)
                y = Gather(flat, index)
            }}""",
            x,
            splits=stride == 4,
        )


def magnified_rounding() -> Iterator[Variant]:
    """Normalisations that a rounded mean or a 16-bit square would ruin, on every backend."""
    flat = np.repeat(array([[777.0], [4321.7], [-0.1]], "float32"), 200, axis=1)
    yield node(17, "LayerNormalization", Fed(flat), floats(200))
    yield text(
        13,
        """RMS (float16[3, 4] x) => (float16[3, 4] y) {
            squares = Mul(x, x)
            mean = ReduceMean <axes = [1]> (squares)
            single = Constant <value_float = 0.001> ()
            epsilon = Cast <to = 10> (single)
            padded = Add(mean, epsilon)
            root = Sqrt(padded)
            y = Div(x, root)
        }""",
        array([[1000, -1000, 1000, 1000], [0, 0, 0, 2000], [0, 0, 0, 0]], "float16"),
    )


def variants() -> Iterator[Variant]:
    for family in [
        moved_attributes,
        functions_of_one_number,
        normalisations,
        windows,
        resizing,
        sampling,
        quantisation,
        recurrent_layers,
        products,
        control_flow,
        magnified_rounding,
    ]:
        yield from family()
