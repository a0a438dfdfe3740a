"""ONNX Runtime's exceptions, and which of them stands for each of ours."""

from .. import errors


class EPFail(errors.Error):
    """A provider failed."""


class EngineError(errors.Error):
    """Never raised, but programs may catch it."""


class Fail(errors.Error):
    """A model could not be opened or run."""


class InvalidArgument(errors.Error):
    """An input, an output's name or an option does not suit the model."""


class InvalidGraph(errors.Error):
    """The model is damaged."""


class InvalidProtobuf(errors.Error):
    """The file is no ONNX model."""


class ModelLoaded(errors.Error):
    """Never raised, but programs may catch it."""


class NoModel(errors.Error):
    """Never raised, but programs may catch it."""


class NoSuchFile(errors.Error):
    """The model's file does not exist."""


class NotImplemented(errors.Error):
    """Serigraph lacks what the model or the call needs."""


class RuntimeException(errors.Error):
    """A bug in Serigraph."""


# The first that matches is taken, with its status code and name.
_COUNTERPARTS: list[tuple[type[errors.Error], type[errors.Error], str]] = [
    (errors.InputError, InvalidArgument, "2 : INVALID_ARGUMENT"),
    (errors.OptionsError, InvalidArgument, "2 : INVALID_ARGUMENT"),
    (errors.MissingFileError, NoSuchFile, "3 : NO_SUCHFILE"),
    (errors.InternalError, RuntimeException, "6 : RUNTIME_EXCEPTION"),
    (errors.NotAModelError, InvalidProtobuf, "7 : INVALID_PROTOBUF"),
    (errors.UnsupportedError, NotImplemented, "9 : NOT_IMPLEMENTED"),
    (errors.DeviceError, EPFail, "11 : EP_FAIL"),
    (errors.Error, Fail, "1 : FAIL"),
]


def translated(error: errors.Error) -> errors.Error:
    _, theirs, status = next(row for row in _COUNTERPARTS if isinstance(error, row[0]))
    return theirs(f"[Serigraph] : {status} : {error}")
