"""Times each operator alone, on large tensors, beside ONNX Runtime."""

import re
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean, median

import onnx
import onnxruntime

import bench
import check
import environment
import inputs
import ort_cli
import peer
from operator_cases import FAMILIES, Case
from runtimes import RunError, Runtime

LEAST_RATIO = 0.5
TURN_MS = 40
TABLE = environment.REPOSITORY / "docs" / "reference" / "operators.md"
STATE = onnxruntime.capi.onnxruntime_pybind11_state
REFUSALS = (STATE.Fail, STATE.InvalidArgument, STATE.InvalidGraph, STATE.NotImplemented)


def supported() -> set[str]:
    """The operators that the manual lists."""
    rows = TABLE.read_text().partition("| Family | Operators |\n|-|-|\n")[2].partition("\n\n")[0]
    return {name for row in rows.splitlines() for name in re.findall(r"\w+", row.split("|")[2])}


def times(case: Case, ours: Runtime, settings: bench.Settings, scratch: Path) -> list[float]:
    """Our milliseconds and the peer's, once the results are seen to agree."""
    model, input_file = scratch / "case.onnx", scratch / "in.npz"
    onnx.save(case.model(), model)
    inputs.save(input_file, case.given())
    flags, turns = ["--threads", str(settings.threads)], []
    for number in range(settings.rounds):
        names, run = ort_cli.load(str(model), case.given(), settings.threads)
        expected = dict(zip(names, run(), strict=True))
        runs = settings.runs or max(round(TURN_MS / peer.milliseconds(run)), bench.FEWEST_RUNS)
        theirs = median(peer.milliseconds(run) for _ in range(runs))
        del run  # Its threads would go on spinning.
        time.sleep(0.01)
        if number == 0 and case.is_compared:
            check.verify(ours.run(model, input_file, flags), expected)
        turns.append([ours.bench(model, input_file, runs, flags).median_ms, theirs])
    return [median(own) for own in zip(*turns, strict=True)]


def compare(
    names: Sequence[str], ours: Runtime, theirs: Runtime, settings: bench.Settings, scratch: Path
) -> bool:
    """Tells whether all the results were right. With no `names`, it takes every operator."""
    header = ["Operator", f"{ours.name} ms", f"{theirs.name} ms", "Ratio", "Target"]
    bench.print_header(header, [ours, theirs], settings)
    onnxruntime.set_default_logger_severity(4)
    ratios, timed, are_right = [], set(), True
    for case in (case for family in FAMILIES for case in family()):
        if names and case.operator not in names:
            continue
        try:
            own, other = times(case, ours, settings, scratch)
        except REFUSALS:
            bench.print_row([str(case), "", "Refused", "", ""])
        except (check.MismatchError, RunError) as error:
            bench.print_row([str(case), f"FAILED: {error}", "", "", ""])
            are_right = False
        else:
            ratios.append(other / own)
            timed.add(case.operator)
            figures = [f"{own:.3g}", f"{other:.3g}", f"{ratios[-1]:.2f}"]
            bench.print_row([str(case), *figures, bench.against(ratios[-1], LEAST_RATIO)])
    if ratios:
        missed = sum(ratio < LEAST_RATIO for ratio in ratios)
        print(f"\nGeometric mean of {len(ratios)}: {geometric_mean(ratios):.2f}. Missed: {missed}.")
    if not names:
        print(f"Not timed: {', '.join(sorted(supported() - timed))}.")
    return are_right
