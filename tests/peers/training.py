"""Fine-tunes beside PyTorch: the losses, the ways of splitting a step, its speed and its memory."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

import check
import inputs
import runtimes
from bench import MIB, Settings, against, print_header, print_row
from inputs import Batch
from models import MODELS
from runtimes import Arguments, RunError, Runtime

PARTS = ["losses", "splits", "speed", "memory"]
STEPS = 10
TOLERANCE = 1e-3
"""Of each loss beside PyTorch's, and of the trained model's output."""
SPLIT_TOLERANCE = 1e-4
SPLIT_STEPS = 3
TIMED_ROWS = 32
WARM_UP_STEPS = 1
TIMED_STEPS = 3
LEAST_BUDGETED_SPEED = 0.7


@dataclass(frozen=True)
class Task:
    name: str
    """Of the model, and of its architecture in torch_cli.py."""
    classes: int
    checked: Batch
    """The batch of each step whose loss is compared."""
    learning_rate: float
    least_speed: float
    budget_mib: int
    has_head: bool = True
    has_images: bool = False


TASKS = {
    task.name: task
    for task in [
        Task("minilm", 4, Batch(8, 128, padded=True), 2e-5, 1.25, 256, has_head=False),
        # At 2e-5, PyTorch's own two memory formats part by 6e-3 within ten steps.
        Task("resnet18", 1000, Batch(8), 1e-6, 1.0, 256, has_images=True),
    ]
}


@dataclass(frozen=True)
class Run:
    losses: list[float]
    step_ms: list[float]
    peak_bytes: int
    growth_bytes: int | None
    """PyTorch's, from its size with the model and the data loaded."""

    def median_ms(self) -> float:
        return median(self.step_ms[WARM_UP_STEPS:])


@dataclass(frozen=True)
class Job:
    """A model and some batches, which either side can train on."""

    task: Task
    ours: Runtime
    model: Path
    flags: Arguments
    scratch: Path

    @staticmethod
    def prepare(
        task: Task, batch: Batch, steps: int, ours: Runtime, threads: int, scratch: Path
    ) -> "Job":
        model, rows = MODELS[task.name], replace(batch, rows=batch.rows * steps)
        data, targets = model.inputs(rows), rows.generator().integers(task.classes, size=rows.rows)
        inputs.save(scratch / "data.npz", data)
        inputs.save(scratch / "first.npz", {name: x[: batch.rows] for name, x in data.items()})
        np.save(scratch / "targets.npy", targets)
        flags: Arguments = [
            *("-i", scratch / "data.npz", "--target", scratch / "targets.npy"),
            *("--loss", "cross-entropy", "--optimizer", "adamw"),
            *("--lr", str(task.learning_rate), "--weight-decay", "0.01"),
            *("--batch", str(batch.rows), "--threads", str(threads), "--json"),
        ]
        file = model.file()
        if not task.has_head:
            # Both sides then start from the same new weights.
            head: Arguments = ["--new-head", str(task.classes), "--epochs", "0"]
            ours.call(["train", file, *flags, *head, "-o", scratch / "headed.onnx"])
            file = scratch / "headed.onnx"
        return Job(task, ours, file, flags, scratch)

    def train(self, runtime: Runtime, flags: Arguments) -> Run:
        arguments: Arguments = ["train", self.model, *self.flags, "--epochs", "1", *flags]
        output, peak_bytes = runtime.call_with_peak(arguments)
        report = json.loads(output)
        return Run(report["losses"], report["step_ms"], peak_bytes, report.get("growth_bytes"))

    def by_us(self, *flags: str) -> Run:
        return self.train(self.ours, [*flags, "-o", self.scratch / "trained.onnx"])

    def by_torch(self, *flags: str | Path) -> Run:
        return self.train(runtimes.pytorch(), ["--architecture", self.task.name, *flags])

    def within_budget(self) -> Run:
        return self.by_us("--memory", f"{self.task.budget_mib}MiB")


def furthest(ours: Run, theirs: Run) -> float:
    """The largest difference between two runs' losses, which is NaN if either has one."""
    return float(np.max([abs(a - b) for a, b in zip(ours.losses, theirs.losses, strict=True)]))


def judge(job: Job, what: str, error: float, limit: float) -> bool:
    verdict = "" if error <= limit else " MISSED"
    print_row([job.task.name, what, f"{error:.1e}{verdict}", f"{limit:.0e}"])
    return error <= limit


def losses(job: Job) -> bool:
    ours, theirs = job.by_us(), job.by_torch("-o", job.scratch / "expected.npy")
    expected = np.load(job.scratch / "expected.npy")

    def output_error(file: Path) -> float:
        first, *_ = runtimes.onnx_runtime().run(file, job.scratch / "first.npz").values()
        return check.relative_error(first, expected)

    trained, untrained = output_error(job.scratch / "trained.onnx"), output_error(job.model)
    span = f"{len(ours.losses)} losses, {ours.losses[0]:.4f} to {ours.losses[-1]:.4f}"
    output = f"The trained file in ONNX Runtime (untrained: {untrained:.1e})"
    verdicts = [
        judge(job, span, furthest(ours, theirs), TOLERANCE),
        judge(job, output, trained, TOLERANCE),
    ]
    return all(verdicts)


def ways_to_split(rows: int) -> Mapping[str, Sequence[str]]:
    mean = "accumulationAndReplicationReductionType=Mean"
    accumulated = ["enableGradientAccumulation=true", "accumulationFactor=4", mean]
    return {
        "Micro-batches of one row": ["microBatchSize=1"],
        "Micro-batches with a remainder": [f"microBatchSize={check.uneven_size(rows)}"],
        "Accumulation": accumulated,
        "Two replicas": ["enableReplicatedGraphs=true", "replicatedGraphCount=2", mean],
        "Two pipelined stages": [
            *("deviceCount=2", "virtualGraphMode=Auto", "enablePipelining=true"),
            *accumulated,
        ],
        "Recomputation": ["autoRecomputation=Standard"],
    }


def splits(job: Job) -> bool:
    def with_options(*options: str) -> Run:
        return job.by_us(*(word for option in options for word in ("--set", option)))

    rows = job.task.checked.rows
    unsplit, verdicts = with_options(f"microBatchSize={rows}"), []
    ways: dict[str, Callable[[], Run]] = {
        **{way: partial(with_options, *options) for way, options in ways_to_split(rows).items()},
        f"Within {job.task.budget_mib} MiB": job.within_budget,
    }
    for way, run in ways.items():
        try:
            verdicts.append(judge(job, way, furthest(run(), unsplit), SPLIT_TOLERANCE))
        except RunError as error:
            print(error)
            verdicts.append(judge(job, way, np.nan, SPLIT_TOLERANCE))
    return all(verdicts)


def take_turns(takers: Sequence[Callable[[], Run]], rounds: int) -> list[list[Run]]:
    """The order is reversed each round, so that a busy spell slows all of them alike."""
    turns: list[list[Run]] = [[] for _ in takers]
    order = list(zip(takers, turns, strict=True))
    for _ in range(rounds):
        for taker, own in order:
            own.append(taker())
        order.reverse()
    return turns


def timing_cells(ours: Sequence[Run], others: Sequence[Run], least: float) -> list[str]:
    own, theirs = ([run.median_ms() for run in runs] for runs in (ours, others))
    ratio, by_round = median(theirs) / median(own), np.divide(theirs, own)
    times = [f"{median(own):.0f}", f"{median(theirs):.0f}", f"{ratio:.2f}"]
    return [*times, against(ratio, least), f"{min(by_round):.2f} to {max(by_round):.2f}"]


def speed(job: Job, rounds: int) -> bool:
    formats = [[], ["--channels-last"]] if job.task.has_images else [[]]
    if len(formats) > 1:
        formats.sort(key=lambda flags: job.by_torch(*flags).median_ms())
    ours, theirs = take_turns([job.by_us, partial(job.by_torch, *formats[0])], rounds)
    peak = max(run.peak_bytes for run in ours)
    sizes = [f"{size / MIB:.0f}" for size in (peak, max(run.growth_bytes or 0 for run in theirs))]
    layout = "channels last" if formats[0] else "contiguous"
    print_row([job.task.name, *timing_cells(ours, theirs, job.task.least_speed), *sizes, layout])
    return True


def memory(job: Job, rounds: int) -> bool:
    within, free = take_turns([job.within_budget, job.by_us], rounds)
    peak, free_peak = (max(run.peak_bytes for run in runs) / MIB for runs in (within, free))
    holds, growth = peak <= job.task.budget_mib, (job.by_torch().growth_bytes or 0) / MIB
    sizes = [str(job.task.budget_mib), f"{peak:.1f}" + ("" if holds else " MISSED")]
    sizes += [f"{free_peak:.0f}", f"{growth:.0f}"]
    print_row([job.task.name, *timing_cells(within, free, LEAST_BUDGETED_SPEED), *sizes])
    return holds


def compare(
    tasks: Sequence[Task], parts: Sequence[str], ours: Runtime, settings: Settings, scratch: Path
) -> bool:
    """Whether all results agreed and every budget held. A missed speed is only marked."""
    for task in tasks:
        MODELS[task.name].file()  # First, so that no export cuts into a table.
    timed_steps = WARM_UP_STEPS + (settings.runs or TIMED_STEPS)
    ratio = ["Ratio", "Target", "By round"]
    tables: dict[str, tuple[Callable[[Job], bool], int, list[str]]] = {
        "losses": (losses, STEPS, ["Beside PyTorch", "Off by", "Limit"]),
        "splits": (splits, SPLIT_STEPS, ["Beside the unsplit losses", "Off by", "Limit"]),
        "speed": (
            partial(speed, rounds=settings.rounds),
            timed_steps,
            ["Serigraph ms", "PyTorch ms", *ratio, "Peak MiB", "PyTorch grows MiB", "Its format"],
        ),
        "memory": (
            partial(memory, rounds=settings.rounds),
            timed_steps,
            ["Budgeted ms", "Free ms", *ratio, "Budget MiB", "Peak", "Free peak", "PyTorch grows"],
        ),
    }
    verdicts = []
    for part in parts:
        run, steps, header = tables[part]
        peers = [] if part == "splits" else [runtimes.pytorch()]
        print_header(["Model", *header], [ours, *peers], settings)
        for task in tasks:
            is_timed = part in ("speed", "memory")
            batch = Batch(TIMED_ROWS, task.checked.tokens) if is_timed else task.checked
            verdicts.append(run(Job.prepare(task, batch, steps, ours, settings.threads, scratch)))
    return all(verdicts)
