"""A preloaded process must behave like a process from `subprocess.Popen`."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support.processes import find_free_port, run_command, run_process, start_process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fork server requires Linux")

DESCRIBE_PROCESS = """
import atexit, json, os, sys, tempfile
atexit.register(print, "exit hook", file=sys.stderr)
python_path = [entry for entry in sys.path if "site-packages" not in entry]
print(json.dumps([__name__, sys.argv, python_path, os.getcwd(), tempfile.gettempdir(), sys.stdin.read()]))
print(os.getppid(), os.getpgrp(), os.environ["TMPDIR"])
sys.exit(3)
"""


@pytest.mark.parametrize("program", [["-c", DESCRIBE_PROCESS], ["-m", "program"], ["program.py"]], ids=["c", "m", "py"])
def test_preloaded_process_matches_normal_process(tmp_path, program):
    (tmp_path / "program.py").write_text(DESCRIBE_PROCESS)
    options = {"cwd": tmp_path, "env": os.environ | {"TMPDIR": str(tmp_path)}, "input": "café"}
    actual, expected = (
        run_process([sys.executable, *program, "a b", tmp_path], preload=preload, **options)
        for preload in (True, False)
    )
    assert (actual.returncode, actual.stdout, actual.stderr) == (3, expected.stdout, "exit hook\n")


def test_preloading_is_disabled_by_argument_or_startup_variable():
    command = [sys.executable, "-c", "import sys; print('torch' in sys.modules, 'winsum' in sys.modules)"]
    assert run_command(command) == "True False\n"
    assert run_command(command, preload=False) == run_command(command, OMP_NUM_THREADS="2") == "False False\n"


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_terminates_preloaded_process(signal_number):
    source = """import signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
print(flush=True)
time.sleep(60)"""
    with start_process([sys.executable, "-c", source], stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal_number)
        assert process.wait(30) == -signal_number


def test_launcher_ranks_are_preloaded(tmp_path):
    (script := tmp_path / "rank.py").write_text(
        "import json, os, sys\njson.dump('torch' in sys.modules, open(os.environ['RANK'], 'w'))"
    )
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    run_command([*launcher, f"--main_process_port={find_free_port()}", script], cwd=tmp_path)
    assert [json.loads((tmp_path / rank).read_text()) for rank in "01"] == [True, True]
