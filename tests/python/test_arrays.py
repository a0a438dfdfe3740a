"""What goes in and what comes out."""

import gc
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import serigraph
from conftest import RELU, parse

X = np.arange(-4, 4, dtype=np.float32).reshape(4, 2)


class Exported:
    def __dlpack__(self, **keywords):
        return X.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return X.__dlpack_device__()


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


FORMS = {
    "strided": np.repeat(X, 3, axis=1)[:, ::3],
    "reversed": X[::-1].copy()[::-1],
    "fortran": np.asfortranarray(X),
    "read-only": np.frombuffer(X.tobytes(), X.dtype).reshape(X.shape),
    "byte-swapped": X.astype(X.dtype.newbyteorder()),
    "misaligned": misaligned(X),
    "list": X.tolist(),
    "list of integers": X.astype(int).tolist(),
    "list of arrays": list(X),
    "buffer": memoryview(X),
    "dlpack": Exported(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same(form):
    y = serigraph.Session(RELU).run({"x": FORMS[form]})["y"]
    np.testing.assert_array_equal(y, np.maximum(X, 0), strict=True)


TYPES = {
    "bool": bool,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float": np.float32,
    "double": np.float64,
}
TYPES |= {f"{sign}int{bits}": f"{sign}int{bits}" for sign in ["", "u"] for bits in [8, 16, 32, 64]}


@pytest.mark.parametrize("name", TYPES)
def test_every_type_comes_back(name):
    session = serigraph.Session(
        parse(f"g ({name}[N, 2] x) => ({name}[2, N] y) {{ y = Transpose(x) }}")
    )
    x = np.array([[0, 1], [1, 1], [1, 0]]).astype(TYPES[name])
    for given, expected in [(x, x), (x.tolist(), x), (np.asfortranarray(x), x), (x[:0], x[:0])]:
        np.testing.assert_array_equal(session.run(given)["y"], expected.T, strict=True)


def test_pytorchs_tensors_keep_their_values():
    torch = pytest.importorskip("torch")
    negated = torch.tensor([[1 - 2j, 1 + 3j]]).conj().imag
    assert serigraph.Session(RELU).run(negated)["y"].tolist() == [[2, 0]]
    session = serigraph.Session(parse("g (bfloat16[2] x) => (bfloat16[2] y) { y = Neg(x) }"))
    assert session.run(torch.tensor([1.5, -2]).bfloat16())["y"].tolist() == [-1.5, 2]


def test_a_scalar_stays_one():
    session = serigraph.Session(parse("g (int64 x) => (int64 y) { y = Neg(x) }"))
    for given in [3, 3.0, np.int64(3), np.array(3), np.array(3, ">i8")]:
        np.testing.assert_array_equal(session.run(given)["y"], np.array(-3), strict=True)


@pytest.mark.parametrize("value", [[1.5], [256], [-1], [float("nan")], [2**70]])
def test_a_list_loses_no_number(value):
    session = serigraph.Session(parse("g (uint8[1] x) => (uint8[1] y) { y = Identity(x) }"))
    with pytest.raises(serigraph.InputError, match="input `x`"):
        session.run(value)


@pytest.mark.parametrize(
    "value",
    [
        X.astype(np.float64),
        X.astype(complex),
        X[0],
        X.T,
        "text",
        [[1], [1, 2]],
        [["a", "b"]],
        object(),
        {},
        None,
    ],
)
def test_a_wrong_input_is_named(value):
    with pytest.raises(serigraph.InputError, match="input `x`"):
        serigraph.Session(RELU).run({"x": value})


def test_numpy_copies_nothing_that_is_contiguous():
    session, x = serigraph.Session(RELU), np.ones((1 << 20, 2), np.float32)
    x.flags.writeable = False
    tracemalloc.start()
    y = session.run(x)["y"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 8
    assert not y.flags.owndata and y.flags.writeable and y.flags.c_contiguous


def test_the_process_holds_only_the_input_and_the_output(child):
    code = """
        import numpy as np, serigraph
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
        session, x = serigraph.Session("relu.onnx"), np.ones((1 << 24, 2), np.float32)
        before = peak()
        session.run(x)
        print((peak() - before) / x.nbytes)
    """
    assert float(child(code)) < 1.3


def test_an_output_outlives_its_session_and_later_runs():
    session, x = serigraph.Session(RELU), np.ones((1 << 18, 2), np.float32)
    first = session.run(x)["y"][5:]
    session.run(x * 2)
    del session
    gc.collect()
    assert (first == 1).all()
