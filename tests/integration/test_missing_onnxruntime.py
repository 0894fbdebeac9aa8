"""On Python 3.15, which has no onnxruntime build, every use of an export fails with a one-line error."""

import importlib.util
import subprocess
import sys

import pytest

from tests.support.paths import FIXTURE_DIRECTORY

EXPORTED_MODEL = FIXTURE_DIRECTORY / "artifacts-1/export/model"
TORCH_MODEL = FIXTURE_DIRECTORY / "model-3-checkpoint-3/model"


@pytest.mark.skipif(
    sys.version_info < (3, 15) or bool(importlib.util.find_spec("onnxruntime")),
    reason="requires Python 3.15 without onnxruntime",
)
@pytest.mark.parametrize(
    "arguments",
    [
        ["export", f"--model={TORCH_MODEL}", "--output=exported"],
        ["summarize", f"--model={EXPORTED_MODEL}", "It is delicious."],
        ["serve", f"--model={EXPORTED_MODEL}", "--port=0"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_command_reports_the_required_python_version(arguments, tmp_path):
    command = [sys.executable, "-m", "winsum", *arguments]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
    (line,) = process.stderr.splitlines()
    assert "need Python 3.14" in line and process.returncode == 2
    assert not list(tmp_path.iterdir())
