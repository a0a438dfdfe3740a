"""Variants whose sizes, branches or trips come from data, and loops that are too long to unroll."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from variants import ROWS, Array, Fed, Variant, array, between, floats, grid, node, rng, rows, text

STEPS = 11


def selections() -> Iterator[Variant]:
    for x in [floats(9, 10) > 0.5, between(-1, 2, 70), np.zeros((2, 40), "float32")]:
        yield node(13, "NonZero", Fed(x))
    for axis, keep in product([0, -1], [0.0, 9.0]):
        yield node(11, "Compress", Fed(floats(70, 70)), Fed(floats(66) > keep), axis=axis)
    for settings in grid(axis=[0, 1], sorted=[0, 1]):
        yield node(
            11, "Unique", Fed(between(-1, 1, 30, 3).astype("float32")), outputs=4, **settings
        )
    corners = rng.random((2, 50, 4), "float32")
    for centered, most, least in product([0, 1], [0, 4, 99], [0.5, 9.0]):
        limits = [array([most]), array([0.3], "float32"), array([least], "float32")]
        scores = Fed(floats(2, 3, 50))
        yield node(
            11, "NonMaxSuppression", Fed(corners), scores, *limits, center_point_box=centered
        )
    modes = ["half_pixel", "output_half_pixel"]
    for settings, count in product(grid(coordinate_transformation_mode=modes), [0, 5]):
        starts = rng.random((count, 2), "float32") * 20 - 4
        boxes = np.hstack([starts, starts + rng.random((count, 2), "float32") * 15])
        operands = [rows(2, 9, 8), Fed(boxes), Fed(between(0, ROWS, count))]
        yield node(
            16,
            "RoiAlign",
            *operands,
            output_height=2,
            output_width=3,
            spatial_scale=0.5,
            **settings,
        )


def sizes_from_data() -> Iterator[Variant]:
    for x in [floats(100), -abs(floats(100))]:
        yield text(
            18,
            """Sizes (float[N] x)
                => (float[A] first, float[B] window, float[C] steps, float[D] top) {
                zero = Constant <value_float = 0.0> ()
                three = Constant <value_ints = [3]> ()
                origin = Constant <value_ints = [0]> ()
                positive = Greater(x, zero)
                ones = Cast <to = 7> (positive)
                count = ReduceSum(ones)
                first = Slice(x, origin, count)
                end = Add(count, three)
                window = Slice(x, count, end)
                most = ReduceMax <keepdims = 0> (x)
                least = ReduceMin <keepdims = 0> (x)
                half = Constant <value_float = 0.5> ()
                steps = Range(least, most, half)
                top, places = TopK(x, count)
            }""",
            x,
        )
        yield text(
            18,
            """Nested (float[N] x) => (float[A] y) {
                zero = Constant <value_float = 0.0> ()
                peak = ReduceMax <keepdims = 0> (x)
                any = Greater(peak, zero)
                y = If(any) <
                    then_branch = kept () => (float[A] joined) {
                        positive = Greater(x, zero)
                        some = Compress(x, positive)
                        rounded = Round(some)
                        distinct = Unique(rounded)
                        joined = Concat <axis = 0> (some, distinct)
                    },
                    else_branch = all () => (float[N] negated) { negated = Neg(x) }
                >
            }""",
            x,
        )


def loops() -> Iterator[Variant]:
    for trips, limit in product([0, 1, 30], [5.0, 1e9]):
        yield text(
            18,
            """Growing (int64 trips, float limit, float[40, 2] x)
                => (float[A, 2] y, float[B, 2] joined, float[C, 1, 2] each) {
                go = Constant <value = bool {1}> ()
                one = Constant <value_ints = [1]> ()
                none = SequenceEmpty()
                seeded = SequenceInsert(none, x)
                y, list, each = Loop(trips, go, x, seeded) <
                    body = trip (int64 i, bool on, float[A, 2] old, seq(float) parts)
                        => (bool more, float[B, 2] new, seq(float) longer, float[1, 2] row) {
                        start = Reshape(i, one)
                        end = Add(start, one)
                        row = Slice(x, start, end)
                        new = Concat <axis = 0> (old, row)
                        longer = SequenceInsert(parts, row)
                        number = Cast <to = 1> (i)
                        more = Less(number, limit)
                    }
                >
                joined = ConcatFromSequence <axis = 0> (list)
            }""",
            array(trips),
            array(limit, "float32"),
            floats(40, 2),
        )
    for axis, backwards in product([0, 1], [0, 1]):
        yield text(
            18,
            f"""Running (float[A] start, float[B, C] x) => (float[A] last, float[D, E] all) {{
                last, all = Scan <
                    num_scan_inputs = 1, scan_input_axes = [{axis}],
                    scan_input_directions = [{backwards}],
                    scan_output_axes = [-1], scan_output_directions = [{backwards}],
                    body = step (float[A] old, float[A] now) => (float[A] new, float[A] shown) {{
                        sum = Add(old, now)
                        new = Tanh(sum)
                        shown = Mul(new, now)
                    }}
                > (start, x)
            }}""",
            floats(STEPS),
            floats(STEPS, STEPS),
        )
    yield text(
        18,
        """Mapped (float[N, 2] x, int64[80] picks) => (float[A, 2] y, float[B, 2] picked) {
            parts = SplitToSequence(x)
            mapped = SequenceMap(parts, x) <
                body = each (float[1, 2] part, float[N, 2] whole) => (float[N, 2] sum) {
                    sum = Add(part, whole)
                }
            >
            position = ReduceMax <keepdims = 0> (picks)
            picked = SequenceAt(mapped, position)
            fewer = SequenceErase(mapped, position)
            y = ConcatFromSequence <axis = 0> (fewer)
        }""",
        floats(STEPS, 2),
        between(0, 5, 80),
    )


def long_recurrent_layers() -> Iterator[Variant]:
    layers = [("RNN", 1, 2), ("GRU", 3, 2), ("LSTM", 4, 3)]
    for (operator, gates, outputs), settings in product(layers, [{}, {"clip": 0.7}]):
        weights = [floats(2, gates * 5, 4), floats(2, gates * 5, 5) / 2, floats(2, gates * 10)]
        lens = Fed(array([STEPS, 0, 4], "int32"))
        operands: list[Fed | Array] = [
            Fed(floats(STEPS, ROWS, 4)),
            *weights,
            lens,
            Fed(floats(2, ROWS, 5)),
        ]
        yield node(
            14,
            operator,
            *operands,
            outputs=outputs,
            splits=False,
            hidden_size=5,
            direction="bidirectional",
            **settings,
        )


def variants() -> Iterator[Variant]:
    for family in [selections, sizes_from_data, loops, long_recurrent_layers]:
        yield from family()
