"""Export to ONNX, and inference in ONNX Runtime without torch."""

import importlib.util
import os
import sys

from winsum.errors import InputError

if sys.version_info >= (3, 15) and not importlib.util.find_spec("onnxruntime"):
    raise InputError("`winsum export` and exported models need Python 3.14: onnxruntime has no build for Python 3.15")

# ONNX Runtime sends telemetry to Microsoft unless ORT_DISABLE_TELEMETRY is set at its first import.
if "ORT_DISABLE_TELEMETRY" not in os.environ:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime  # noqa: F401
    finally:
        del os.environ["ORT_DISABLE_TELEMETRY"]
