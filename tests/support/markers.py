"""Marks that skip tests on interpreters without an optional dependency."""

import importlib.util

import pytest

# pytest.importorskip would import onnxruntime with its telemetry enabled.
requires_onnxruntime = pytest.mark.skipif(not importlib.util.find_spec("onnxruntime"), reason="requires onnxruntime")
