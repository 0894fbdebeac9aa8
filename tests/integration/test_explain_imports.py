import sys

from tests.support.paths import REPOSITORY_ROOT
from tests.support.processes import run_process


def test_explain_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "winsum", "explain", "--help"]
    process = run_process(command, preload=False, cwd=REPOSITORY_ROOT)
    assert process.returncode == 0, process.stderr
    assert "--beam-size" in process.stdout and "torch" not in process.stderr
