"""A failed rank must exit immediately, because the launcher terminates the other ranks only after that."""

import os
import subprocess

from tests.support.processes import start_ranks

# Rank 0 simulates a rank blocked in an NCCL collective. NCCL's teardown would wait for that rank and Gloo's does not,
# so an atexit barrier simulates the wait.
FAILING_RANK_SCRIPT = """
import atexit, sys, torch.distributed as dist
from winsum.errors import InputError
from winsum.launch.arguments import run_entry_point
from winsum.trainer.distributed.context import DistributedContext

def main(_):
    distributed = DistributedContext()
    atexit.register(dist.barrier)
    distributed.all_gather(None)
    if distributed.is_main:
        sys.stdin.read()
    print("buffered output")
    raise {1: RuntimeError("out of memory"), 2: InputError("no such file")}[distributed.rank]

run_entry_point(main)
"""

# The daemon thread simulates a Gloo thread, which may acquire the GIL during interpreter shutdown.
EXITING_RANK_SCRIPT = """
import atexit, os, sys, threading, torch
from winsum.launch.arguments import run_entry_point
from winsum.trainer.distributed.context import DistributedContext

def multiply_forever(matrix):
    while True:
        matrix @ matrix

def main(_):
    DistributedContext().all_gather(None)
    atexit.register(print, "exit hook ran")
    threading.Thread(target=multiply_forever, args=[torch.ones(64, 64)], daemon=True).start()
    sys.exit(int(os.environ["STATUS"]))

run_entry_point(main)
"""


def test_failed_rank_reports_error_and_exits_without_waiting():
    processes = start_ranks(FAILING_RANK_SCRIPT, [{}] * 3, preload=False, stdin=subprocess.PIPE)
    blocked_process, crashed_process, input_error_process = processes
    try:
        for process, expected_status, expected_error in (
            (crashed_process, 1, "RuntimeError: out of memory\n"),
            (input_error_process, 2, "winsum: error: no such file\n"),
        ):
            stdout, stderr = process.communicate(timeout=90)
            assert process.returncode == expected_status, stderr
            assert stderr.endswith(expected_error)
            assert stdout.endswith("buffered output\n")
            assert ("Traceback" in stderr) == (process is crashed_process)
        assert blocked_process.poll() is None
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_normal_exit_runs_exit_hooks_and_preserves_status():
    statuses = (0, os.EX_TEMPFAIL)
    processes = start_ranks(EXITING_RANK_SCRIPT, [{"STATUS": str(status)} for status in statuses], preload=False)
    for process, expected_status in zip(processes, statuses, strict=True):
        assert process.communicate(timeout=90)[0].endswith("exit hook ran\n")
        assert process.returncode == expected_status
