"""Variants of classical models, of ONNX Runtime's 8-bit operators, and of GGUF's formats."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from variants import ROWS, Array, Fed, Variant, array, between, floats, grid, node, rng, rows

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]


def listed(*shape: int) -> list[float]:
    return [float(x) for x in floats(*shape).ravel()]


def features() -> Iterator[Variant]:
    x, holes = rows(4), Fed(np.where(floats(ROWS, 4) > 0, np.nan, 2).astype("float32"))
    counts = Fed(between(0, 5, ROWS, 2))
    yield node(1, "ai.onnx.ml.Scaler", x, offset=listed(4), scale=listed(4))
    yield node(1, "ai.onnx.ml.Scaler", counts, offset=[0.5], scale=[3.0])
    yield node(1, "ai.onnx.ml.Binarizer", x, threshold=0.25)
    yield node(1, "ai.onnx.ml.ArrayFeatureExtractor", x, array([3, 0]))
    yield node(1, "ai.onnx.ml.ArrayFeatureExtractor", floats(5), counts)
    yield node(1, "ai.onnx.ml.FeatureVectorizer", x, rows(2), inputdimensions=[3, 4])
    yield node(
        1, "ai.onnx.ml.Imputer", holes, imputed_value_floats=listed(4), replaced_value_float=np.nan
    )
    yield node(1, "ai.onnx.ml.Imputer", counts, imputed_value_int64s=[9], replaced_value_int64=2)
    yield node(1, "ai.onnx.ml.OneHotEncoder", counts, cats_int64s=[3, 1, 0])
    yield node(1, "ai.onnx.ml.OneHotEncoder", counts, cats_int64s=[4, 3, 2, 1, 0], zeros=0)
    yield node(
        2,
        "ai.onnx.ml.LabelEncoder",
        counts,
        keys_int64s=list(range(2, 99)),
        values_floats=listed(97),
        default_float=7.0,
    )
    yield node(4, "ai.onnx.ml.LabelEncoder", holes, keys_floats=[np.nan, 1.0], values_int64s=[5, 6])
    for keys in [[900, -7, 3, 2**40, 0, 1], [3, -1, 1], [2]]:
        values = list(range(len(keys)))
        yield node(2, "ai.onnx.ml.LabelEncoder", counts, keys_int64s=keys, values_int64s=values)
    for norm in ["MAX", "L1", "L2"]:
        yield node(
            1, "ai.onnx.ml.Normalizer", Fed(x.array * array([[1], [0], [-1]], "float32")), norm=norm
        )


def linear_models() -> Iterator[Variant]:
    x = Fed(floats(20, 30))
    for transform, targets in product(TRANSFORMS, [1, 3]):
        line: dict[str, Any] = {
            "coefficients": listed(targets, 30),
            "intercepts": listed(targets),
            "post_transform": transform,
        }
        yield node(1, "ai.onnx.ml.LinearRegressor", x, targets=targets, **line)
        if targets > 1 or transform in ("NONE", "LOGISTIC"):
            yield node(
                1,
                "ai.onnx.ml.LinearClassifier",
                x,
                outputs=2,
                classlabels_ints=[7, 5, 6][: max(2, targets)],
                **line,
            )


def support_vectors() -> Iterator[Variant]:
    x = Fed(floats(20, 4))
    for kernel in ["LINEAR", "POLY", "RBF", "SIGMOID"]:
        shared: dict[str, Any] = {
            "kernel_type": kernel,
            "kernel_params": [0.2, 0.5, 3.0],
            "support_vectors": listed(9, 4),
        }
        yield node(
            1,
            "ai.onnx.ml.SVMRegressor",
            x,
            n_supports=9,
            coefficients=listed(9),
            rho=[0.3],
            **shared,
        )
        for counts, has_chances in product([[4, 5], [2, 1, 3, 3]], [False, True]):
            pairs = len(counts) * (len(counts) - 1) // 2
            chances: dict[str, Any] = (
                {"prob_a": [-0.1] * pairs, "prob_b": listed(pairs)} if has_chances else {}
            )
            yield node(
                1,
                "ai.onnx.ml.SVMClassifier",
                x,
                outputs=2,
                vectors_per_class=counts,
                classlabels_ints=list(range(len(counts))),
                coefficients=listed(len(counts) - 1, 9),
                rho=listed(pairs),
                **chances,
                **shared,
            )


def forest(prefix: str, targets: list[int], weights: Array) -> dict[str, Any]:
    """Five trees of seven nodes, each of whose leaves votes for all the `targets`."""
    modes = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
    nodes, votes = list(product(range(5), range(7))), list(product(range(5), range(3, 7), targets))
    return {
        "nodes_treeids": [tree for tree, _ in nodes],
        "nodes_nodeids": [own for _, own in nodes],
        "nodes_truenodeids": [2 * own + 1 if own < 3 else 0 for _, own in nodes],
        "nodes_falsenodeids": [2 * own + 2 if own < 3 else 0 for _, own in nodes],
        "nodes_modes": [str(rng.choice(modes)) if own < 3 else "LEAF" for _, own in nodes],
        "nodes_featureids": between(0, 4, len(nodes)).tolist(),
        "nodes_values": between(-1, 2, len(nodes), dtype="float32").tolist(),
        "nodes_missing_value_tracks_true": between(0, 2, len(nodes)).tolist(),
        f"{prefix}_treeids": [vote[0] for vote in votes],
        f"{prefix}_nodeids": [vote[1] for vote in votes],
        f"{prefix}_ids": [vote[2] for vote in votes],
        f"{prefix}_weights": weights[: len(votes)].tolist(),
    }


def trees() -> Iterator[Variant]:
    x = Fed(np.where(floats(40, 4) > 1, np.nan, between(-2, 3, 40, 4)).astype("float32"))
    margins, chances = floats(60), rng.random(60, "float32") / 5
    for settings, count in product(
        grid(aggregate_function=["SUM", "AVERAGE", "MIN", "MAX"]), [1, 3]
    ):
        votes = forest("target", list(range(count)), margins)
        yield node(
            3,
            "ai.onnx.ml.TreeEnsembleRegressor",
            x,
            n_targets=count,
            base_values=listed(count),
            **votes,
            **settings,
        )
    yield node(
        3,
        "ai.onnx.ml.TreeEnsembleRegressor",
        x,
        n_targets=1,
        post_transform="PROBIT",
        **forest("target", [0], chances),
    )
    classify = "ai.onnx.ml.TreeEnsembleClassifier"
    for transform in TRANSFORMS:
        votes = forest("class", [0, 1, 2], margins)
        yield node(
            3,
            classify,
            x,
            outputs=2,
            classlabels_int64s=[4, 2, 9],
            base_values=listed(3),
            post_transform=transform,
            **votes,
        )
    for weights, transform in [(chances, "NONE"), (margins, "NONE"), (margins, "LOGISTIC")]:
        yield node(
            3,
            classify,
            x,
            outputs=2,
            classlabels_int64s=[0, 1],
            post_transform=transform,
            **forest("class", [0], weights),
        )


def eight_bits() -> Iterator[Variant]:
    for dtype, low in [("uint8", 0), ("int8", -128)]:

        def scaled(scale: float, dtype: str = dtype, low: int = low) -> list[Array]:
            return [array(scale, "float32"), between(low + 100, low + 150, dtype=dtype)]

        x, y = (Fed(between(low, low + 256, ROWS, 4, 5, 6, dtype=dtype)) for _ in range(2))
        a: list[Fed | Array] = [x, *scaled(0.0213)]
        b: list[Fed | Array] = [y, *scaled(0.0171)]
        for operator in ["Add", "Mul"]:
            yield node(1, f"com.microsoft.QLinear{operator}", *a, *b, *scaled(0.0537))
        yield node(1, "com.microsoft.QLinearConcat", *scaled(0.0251), *a, *b, axis=1)
        yield node(
            1, "com.microsoft.QLinearWhere", Fed(floats(ROWS, 4, 5, 6) > 0), *a, *b, *scaled(0.0251)
        )
        yield node(1, "com.microsoft.QLinearLeakyRelu", *a, *scaled(0.0151), alpha=0.2)
        yield node(1, "com.microsoft.QLinearSigmoid", *a, *scaled(0.0113))
        yield node(
            1,
            "com.microsoft.QLinearSoftmax",
            *a,
            array(1 / 256, "float32"),
            array(low, dtype),
            axis=-1,
            opset=13,
        )
        for last in [0, 1]:
            yield node(
                1,
                "com.microsoft.QLinearGlobalAveragePool",
                *a,
                *scaled(0.010713),
                channels_last=last,
            )
            yield node(
                1,
                "com.microsoft.QLinearAveragePool",
                *a,
                *scaled(0.010713),
                channels_last=last,
                kernel_shape=[2, 3],
                pads=[1, 0, 0, 1],
            )
        left: list[Fed | Array] = [
            Fed(between(low, low + 256, ROWS, 7, dtype=dtype)),
            *scaled(0.0213),
        ]
        right = [between(-60, 60, 5, 7, dtype="int8"), abs(floats(5)) / 50, np.zeros(5, "int8")]
        bias = between(-999, 999, 5, dtype="int32")
        for result in [[], scaled(0.0537)]:
            yield node(1, "com.microsoft.QGemm", *left, *right, bias, *result, transB=1, alpha=0.5)
    for steps, shape in product([2, 12], [(2,), (2, 12)]):
        matrices = [between(-60, 60, 2, depth, 12, dtype="int8") for depth in (4, 3)]
        scales = [abs(floats(*shape)) / 99, np.zeros(shape, "int8")]
        operands = [
            Fed(floats(steps, 1, 4)),
            *matrices,
            floats(2, 24),
            *[None] * 4,
            *scales,
            *scales,
        ]
        yield node(
            1,
            "com.microsoft.DynamicQuantizeLSTM",
            *operands,
            outputs=3,
            splits=False,
            hidden_size=3,
            direction="bidirectional",
        )


def packed() -> Iterator[Variant]:
    sizes = {
        "q2_0": (64, 18),
        "q4_1": (32, 20),
        "q5_0": (32, 22),
        "q8_0": (32, 34),
        "q8_1": (32, 36),
        "q2_k": (256, 84),
        "q3_k": (256, 110),
    }
    sizes |= {
        "q4_k": (256, 144),
        "q5_k": (256, 176),
        "q6_k": (256, 210),
        "iq4_xs": (256, 136),
        "tq2_0": (256, 66),
    }
    for name, (elements, size) in sizes.items():
        x = Fed(between(0, 256, 4 * size, dtype="uint8"))
        variant = node(
            29,
            "DequantizePacked",
            x,
            format=f"gguf:{name}",
            shape=[2, 2 * elements],
            output_dtype=1,
        )
        yield replace(variant, by_reference=True)


def variants() -> Iterator[Variant]:
    for family in [features, linear_models, support_vectors, trees, eight_bits, packed]:
        yield from family()
