"""Compares our results with a peer's, for every batch of a model and several ways to run it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import inputs
from inputs import Tensors
from models import Model
from runtimes import RunError, Runtime

TOLERANCE = 1e-4
LOW_PRECISION_RATIO = 1.25
"""How many times the peer's error against the float model ours may be."""


class MismatchError(Exception):
    """Our outputs are not the peer's."""


def uneven_size(rows: int) -> int:
    """A micro-batch size that leaves a remainder, if any does."""
    return next((size for size in range(2, rows) if rows % size), 1)


def flag_sets(rows: int) -> Iterator[list[str]]:
    """The ways to run a batch that must all give the same answer."""
    yield []
    yield ["--threads", "1"]
    yield ["--set", "constantWeights=false"]
    if rows > 1:
        yield ["--set", f"microBatchSize={uneven_size(rows)}"]
        yield ["--set", f"microBatchSize={rows}"]


def relative_error(ours: NDArray[Any], theirs: NDArray[Any]) -> float:
    """‖ours − theirs‖ / ‖theirs‖, which is NaN if either holds a NaN."""
    if theirs.dtype.kind == "U":
        return float(np.mean(ours != theirs))
    expected = theirs.astype(np.float64)
    difference = np.linalg.norm(ours - expected)
    return float(difference / np.linalg.norm(expected)) if difference else 0.0


def signature(outputs: Tensors) -> str:
    return ", ".join(
        f"{name}: {'string' if tensor.dtype.kind == 'U' else tensor.dtype}{list(tensor.shape)}"
        for name, tensor in sorted(outputs.items())
    )


def require_signature(ours: Tensors, theirs: Tensors) -> None:
    if signature(ours) != signature(theirs):
        raise MismatchError(f"got ({signature(ours)}), expected ({signature(theirs)})")


def verify(ours: Tensors, theirs: Tensors) -> float:
    """Gives the largest relative error among the outputs, or raises if they do not match."""
    require_signature(ours, theirs)
    errors = {name: relative_error(ours[name], theirs[name]) for name in theirs}
    for name, error in errors.items():
        if np.isnan(error) or error > TOLERANCE:
            raise MismatchError(f"{name} is off by {error:.1e}; the limit is {TOLERANCE:.0e}")
    return max(errors.values())


def verify_low_precision(ours: Tensors, theirs: Tensors, exact: Tensors) -> str:
    """Raises unless we are about as near as the peer to the float model's outputs."""
    require_signature(ours, theirs)
    findings = []
    for name in exact:
        own, peers = (relative_error(outputs[name], exact[name]) for outputs in (ours, theirs))
        findings.append(f"{name} is {own:.2e} from the float model; the peer is {peers:.2e}")
        if np.isnan(own) or own > LOW_PRECISION_RATIO * peers:
            raise MismatchError(findings[-1])
    return "; ".join(findings)


def verify_split(model: Model, ours: Runtime, input_file: Path, rows: int) -> str:
    """Raises unless the rows split as asked, and are joined only where they mix."""
    size = uneven_size(rows)
    plan = ours.plan(model.file(), input_file, ["--set", f"microBatchSize={size}"])
    if plan["micro_batch"] != size:
        raise MismatchError(f"asked for micro-batches of {size}, and got {plan['micro_batch']}")
    if bool(plan["joins"]) != model.rows_mix:
        raise MismatchError(f"the plan joins the rows at {plan['joins']}")
    return f"{len(plan['joins'])} joins"


def row_by_row(runtime: Runtime, model_file: Path, batch: Tensors, row_file: Path) -> Tensors:
    """The outputs of each row on its own, put together."""
    results = []
    for row in range(len(next(iter(batch.values())))):
        inputs.save(row_file, {name: tensor[row : row + 1] for name, tensor in batch.items()})
        results.append(runtime.run(model_file, row_file))
    return {name: np.concatenate([result[name] for result in results]) for name in results[0]}


def cases(
    model: Model, rows: int, ours: Runtime, peer: Runtime, input_file: Path
) -> Iterator[tuple[str, Callable[[], str]]]:
    """Each case of one batch, and the function that judges it."""
    expected = peer.run(model.file(), input_file)
    exact = peer.run(model.original(), input_file) if model.original else None

    def judge(expected: Tensors, flags: list[str]) -> str:
        outputs = ours.run(model.file(), input_file, flags)
        if exact is None:
            return f"{verify(outputs, expected):.1e}"
        return verify_low_precision(outputs, expected, exact)

    for flags in flag_sets(rows):
        yield " ".join(flags) or "defaults", partial(judge, expected, flags)
    if rows > 1:
        yield "split by rows", partial(verify_split, model, ours, input_file, rows)
    if rows > 1 and model.rows_mix:
        batch = inputs.load(input_file)
        apart = row_by_row(peer, model.file(), batch, input_file.with_name("row.npz"))
        flags = ["--set", "independentRows=true", "--set", f"microBatchSize={uneven_size(rows)}"]
        yield "row by row", partial(judge, apart, flags)


def report(judged: Iterable[tuple[str, Callable[[], str]]]) -> bool:
    """Prints a line for each case, and says whether all of them passed."""
    passed = failed = 0
    for case, judge in judged:
        try:
            finding = judge()
        except (MismatchError, RunError) as cause:
            failed += 1
            print(f"FAIL {case} {cause}", flush=True)
        else:
            passed += 1
            print(f"ok   {case} {finding}", flush=True)
    print(f"{passed} passed, {failed} failed", flush=True)
    return failed == 0


def compare(models: Sequence[Model], ours: Runtime, peer: Runtime, scratch: Path) -> bool:
    def judged() -> Iterator[tuple[str, Callable[[], str]]]:
        input_file = scratch / "in.npz"
        for model in models:
            for batch in model.checked:
                inputs.save(input_file, model.inputs(batch))
                for way, judge in cases(model, batch.rows, ours, peer, input_file):
                    yield f"{model.name:<27} {batch!s:<7} {way:<28}", judge

    return report(judged())
