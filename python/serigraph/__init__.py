"""Runs and fine-tunes ONNX models in the memory that you give it.

    session = serigraph.Session("model.onnx", memory="64MiB")
    outputs = session.run({"image": images})

A program that was written for ONNX Runtime runs on `serigraph.onnxruntime`.
"""

from . import _native, _process, dtypes, errors, sharding
from ._devices import Device, devices
from ._generator import Generation, Generator, TextStream
from ._model import Metadata, TensorSpec, download
from ._native import Cancel, Executor
from ._options import OptionInfo, SessionOptions
from ._reports import Plan, Profile
from ._session import Session
from ._texts import Classification, Classifier, Embedder, Ranked, Reranker
from ._trainer import Optimizer, Outcome, Trainer
from ._transcriber import Segment, Transcriber, Transcript
from ._tuning import ClassScore, Epoch, Evaluation, Score, Tuned, evaluate, tune
from .errors import (
    BudgetError,
    CancelledError,
    DeviceError,
    DownloadError,
    Error,
    FileError,
    InputError,
    InternalError,
    MissingFileError,
    ModelError,
    NotAModelError,
    OptionsError,
    TrainingError,
    UnsupportedError,
)

__version__: str = _native.VERSION

__all__ = [
    "BudgetError",
    "Cancel",
    "CancelledError",
    "ClassScore",
    "Classification",
    "Classifier",
    "Device",
    "DeviceError",
    "DownloadError",
    "Embedder",
    "Epoch",
    "Error",
    "Evaluation",
    "Executor",
    "FileError",
    "Generation",
    "Generator",
    "InputError",
    "InternalError",
    "Metadata",
    "MissingFileError",
    "ModelError",
    "NotAModelError",
    "Optimizer",
    "OptionInfo",
    "OptionsError",
    "Outcome",
    "Plan",
    "Profile",
    "Ranked",
    "Reranker",
    "Score",
    "Segment",
    "Session",
    "SessionOptions",
    "TensorSpec",
    "TextStream",
    "Trainer",
    "TrainingError",
    "Transcriber",
    "Transcript",
    "Tuned",
    "UnsupportedError",
    "devices",
    "download",
    "dtypes",
    "errors",
    "evaluate",
    "sharding",
    "tune",
]

_process.watch()
