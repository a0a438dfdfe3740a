"""The exceptions. Each message names the cause and the fix."""


class Error(Exception):
    """Any refusal or failure of Serigraph's."""


class InputError(Error, ValueError):
    """The arrays, names or calls that were given do not suit the model."""


class OptionsError(Error, ValueError):
    """The options are invalid, or ask for what cannot be done."""


class ModelError(Error):
    """A model, an executable or a checkpoint is damaged, or uses what Serigraph lacks."""


class NotAModelError(ModelError):
    """The file is no ONNX model."""


class UnsupportedError(ModelError):
    """The model has operators or an opset that Serigraph lacks."""


class FileError(Error, OSError):
    """A file could not be read or written, or changed while it was open."""


class MissingFileError(FileError, FileNotFoundError):
    """The model's file does not exist."""


class DownloadError(Error, OSError):
    """An `hf:` reference could not be fetched."""


class BudgetError(Error, MemoryError):
    """The work does not fit the memory budget, or the machine."""


class DeviceError(Error):
    """A device is missing, or failed."""


class TrainingError(Error):
    """Training cannot start, or has diverged."""


class CancelledError(Error):
    """The run was cancelled."""


class InternalError(Error):
    """A bug in Serigraph, such as a panic."""
