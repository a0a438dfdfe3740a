"""What a child process finds as `onnxruntime`, since `install` put this folder on its path."""

import serigraph.onnxruntime

serigraph.onnxruntime.install()
