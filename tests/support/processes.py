"""Subprocesses for tests. With `preload=True`, Python commands start from the fork server.

Pass `preload=False` to test which modules a command imports, or the side effects of importing them.
"""

import os
import socket
import subprocess
import sys

from tests.support.fork_server import PreloadedPopen
from tests.support.paths import REPOSITORY_ROOT

DEFAULT_TIMEOUT_SECONDS = 400


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_process(command, *, preload=True, **popen_kwargs):
    """Equivalent to `subprocess.Popen`."""
    return (PreloadedPopen if preload else subprocess.Popen)(command, **popen_kwargs)


def start_ranks(script, variables_by_rank, *arguments, **popen_kwargs):
    """Runs the Python source `script` in one process for each dict of environment variables, without a launcher."""
    environment = os.environ | {
        "WORLD_SIZE": str(len(variables_by_rank)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
    }
    environment.pop("PYTHONUNBUFFERED", None)
    return [
        start_process(
            [sys.executable, "-c", script, *arguments],
            env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)} | variables,
            cwd=REPOSITORY_ROOT,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            **popen_kwargs,
        )
        for rank, variables in enumerate(variables_by_rank)
    ]


def run_process(command, *, preload=True, input=None, timeout=DEFAULT_TIMEOUT_SECONDS, **popen_kwargs):
    """Equivalent to `subprocess.run`, but captures stdout and stderr as text by default."""
    defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    if input is not None:
        defaults["stdin"] = subprocess.PIPE
    with start_process(command, preload=preload, **defaults | popen_kwargs) as process:
        try:
            stdout, stderr = process.communicate(input, timeout)
        except BaseException:
            process.kill()
            raise
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def run_command(command, expected_status=0, *, preload=True, cwd=None, **environment):
    """Runs `command` with additional environment variables, asserts its exit status, and returns stdout + stderr."""
    result = run_process(command, preload=preload, cwd=cwd, env=os.environ | environment)
    output = result.stdout + result.stderr
    assert result.returncode == expected_status, f"exit status {result.returncode}:\n{output}"
    return output
