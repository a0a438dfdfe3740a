"""The command line behind run.py, inside the virtual environment."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import bench
import budget
import check
import decoders
import dynamic
import dynamic_models
import fusions
import generation
import operators
import padding
import published
import ranks
import runtimes
import serving
import start
import texts
import training
import transcription
import tuning
from models import DEFAULT_MODELS, MODELS, TARGETS


def positive(text: str) -> int:
    number = int(text)
    if number < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="run.py", description="Compares Serigraph with ONNX Runtime, OpenVINO and PyTorch."
    )
    parser.add_argument(
        "job",
        nargs="?",
        choices=[
            "check",
            "bench",
            "published",
            "operators",
            "dynamic",
            "shapes",
            "budget",
            "start",
            "ranks",
            "fusions",
            "train",
            "generate",
            "decoders",
            "transcribe",
            "texts",
            "padding",
            "serve",
            "tune",
            "fetch",
        ],
        help="check: compare results; bench: compare speed and peak memory; "
        "published: compare the speed of models that nobody tuned for; "
        "operators: compare the speed of each operator on large tensors; "
        "dynamic: compare results of models whose sizes come from data, and of classical ones; "
        "shapes: time shapes that never repeat; "
        "budget: run inside a memory budget; start: time the first result; "
        "ranks: two MPI ranks beside one, on MiniLM; "
        "fusions: compare ONNX Runtime's own operators, one at a time; "
        "train: fine-tune beside PyTorch; "
        "generate: generate beside onnxruntime-genai; "
        "decoders: compare tokens with PyTorch's, and logits with ONNX Runtime's; "
        "transcribe: transcribe beside ONNX Runtime; "
        "texts: embed, classify and rerank beside sentence-transformers and ONNX Runtime; "
        "padding: skip the padding of batches, beside ONNX Runtime; "
        "serve: load the server; "
        "tune: fine-tune from tables of text beside PyTorch; "
        "fetch: get the models and print their paths (default: check, then bench)",
    )
    parser.add_argument(
        "-m",
        "--model",
        action="append",
        choices=[
            *(MODELS | dynamic_models.MODELS | published.CASES),
            *generation.MODELS,
            "targets",
            "all",
        ],
        help="may be repeated; targets: those that have a speed target "
        f"(default: {' and '.join(DEFAULT_MODELS)}; to train, {' and '.join(training.TASKS)})",
    )
    parser.add_argument(
        "--part",
        action="append",
        choices=[*training.PARTS, *tuning.PARTS],
        help="of train or tune; may be repeated (default: all)",
    )
    parser.add_argument(
        "--operator",
        action="append",
        default=[],
        help="of operators; may be repeated (default: all)",
    )
    parser.add_argument(
        "--binary", type=Path, help="the serigraph to run (default: build the release binary)"
    )
    timing = parser.add_argument_group("bench, budget, start and train")
    timing.add_argument(
        "--threads",
        type=positive,
        default=len(os.sched_getaffinity(0)),
        help="threads for each runtime (default: all usable cores)",
    )
    timing.add_argument(
        "--rounds", type=positive, default=5, help="turns that each runtime takes (default: 5)"
    )
    timing.add_argument(
        "--runs",
        type=positive,
        help="timed runs in a turn (default: about 0.4 s of them, or 3 steps)",
    )
    timing.add_argument(
        "--avx2", action="store_true", help="make every runtime see AVX2 and nothing later"
    )
    arguments = parser.parse_args()
    if arguments.avx2 and arguments.job == "operators":
        parser.error("operators times its peer in this process, which --avx2 cannot cap")
    if arguments.job == "train" and not {*(arguments.model or [])} <= {*training.TASKS, "all"}:
        parser.error(f"train takes the models {' and '.join(training.TASKS)}")
    if not {*(arguments.part or [])} <= {*(tuning if arguments.job == "tune" else training).PARTS}:
        parser.error("that part is another job's; README.md lists each job's")
    is_dynamic = arguments.job in ("dynamic", "shapes")
    known = {*dynamic_models.MODELS, "all"} if is_dynamic else {*MODELS, "targets", "all"}
    if arguments.job == "published":
        known = {*published.CASES, "all"}
    if arguments.job == "generate":
        known = {*generation.MODELS}
    if unknown := {*(arguments.model or [])} - known:
        parser.error(f"this job does not take {', '.join(unknown)}; README.md lists its models")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    names = arguments.model or ([*training.TASKS] if arguments.job == "train" else DEFAULT_MODELS)
    names = [*names, *(TARGETS if "targets" in names else [])]
    models = [model for name, model in MODELS.items() if name in names or "all" in names]
    if arguments.job == "fetch":
        for model in models:
            print(model.file())
        return 0

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        binary = arguments.binary or runtimes.build_serigraph(with_mpi=arguments.job == "ranks")
        ours = runtimes.serigraph(binary, scratch)
        peer = runtimes.onnx_runtime()
        if arguments.avx2:
            runtimes.cap_at_avx2(scratch)
        if arguments.job == "fusions":
            return 0 if fusions.compare(ours, peer, scratch) else 1
        settings = bench.Settings(arguments.threads, arguments.rounds, arguments.runs)
        if arguments.job == "operators":
            return 0 if operators.compare(arguments.operator, ours, peer, settings, scratch) else 1
        if arguments.job == "generate":
            generation.compare(arguments.model or generation.MODELS, ours, settings)
            return 0
        if arguments.job == "decoders":
            return 0 if decoders.compare(ours, peer, scratch) else 1
        if arguments.job == "transcribe":
            return 0 if transcription.compare(ours, peer, settings) else 1
        if arguments.job == "texts":
            return 0 if texts.compare(ours, peer, settings, scratch) else 1
        if arguments.job == "padding":
            padding.compare(ours, peer, settings, scratch)
            return 0
        if arguments.job == "serve":
            serving.compare(ours, settings, scratch)
            return 0
        if arguments.job == "tune":
            tuning.compare(arguments.part or tuning.PARTS, ours, settings, scratch)
            return 0
        asked = arguments.model or ["all"]
        if arguments.job == "published":
            cases = [case for case in published.CASES.values() if {case.name, "all"} & {*asked}]
            published.compare(cases, ours, peer, settings, scratch)
            return 0
        if arguments.job in ("dynamic", "shapes"):
            chosen = [
                model for model in dynamic_models.MODELS.values() if {model.name, "all"} & {*asked}
            ]
            if arguments.job == "dynamic":
                return 0 if dynamic.compare(chosen, ours, peer, scratch) else 1
            dynamic.time_shapes(chosen, ours, peer, settings, scratch)
            return 0
        if arguments.job == "budget":
            return 0 if budget.compare(models, ours, settings, scratch) else 1
        if arguments.job == "ranks":
            ranks.compare(ours, settings, scratch)
            return 0
        if arguments.job == "train":
            tasks = [training.TASKS[model.name] for model in models if model.name in training.TASKS]
            parts = arguments.part or training.PARTS
            return 0 if training.compare(tasks, parts, ours, settings, scratch) else 1
        if arguments.job == "start":
            start.compare(models, ours, peer, settings, scratch)
            return 0
        if arguments.job != "bench" and not check.compare(models, ours, peer, scratch):
            return 1
        if arguments.job != "check":
            bench.compare(models, ours, [peer, runtimes.openvino()], settings, scratch)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (
        runtimes.RunError,
        check.MismatchError,
        subprocess.CalledProcessError,
        OSError,
    ) as error:
        sys.exit(f"error: {error}")
