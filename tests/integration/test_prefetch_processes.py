import os
import signal
import sys

import psutil
import pytest

from tests.support.processes import run_command
from winsum.data_tools.batching.prefetch import ProcessPrefetcher

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def load_step(step):
    if step == 99:
        raise ValueError("step 99 is invalid")
    return step, os.getpid(), bytes(1 << 20)  # larger than a pipe's buffer, so a worker stays one step ahead


@pytest.fixture
def prefetcher():
    prefetcher = ProcessPrefetcher(load_step, process_count=3)
    yield prefetcher
    prefetcher.close()


def test_steps_arrive_in_order_from_all_workers_until_closed(prefetcher):
    steps = [*range(5, 12), 2, 3]
    results = list(map(prefetcher, steps))
    assert [step for step, _, _ in results] == steps
    process_ids = {process_id for _, process_id, _ in results[:7]}
    assert len(process_ids - {os.getpid()}) == 3
    prefetcher.close()
    assert not any(psutil.pid_exists(process_id) for _, process_id, _ in results)


def test_workers_survive_sigterm_and_a_killed_worker_loses_no_step(prefetcher):
    process_ids = [prefetcher(step)[1] for step in range(3)]
    os.kill(process_ids[0], signal.SIGTERM)
    os.kill(process_ids[1], signal.SIGKILL)
    results = [prefetcher(step)[:2] for step in range(3, 9)]
    assert results[3:] == [(6, process_ids[0]), (7, os.getpid()), (8, process_ids[2])]


def test_worker_exception_reaches_caller(prefetcher):
    assert prefetcher(98)[0] == 98
    with pytest.raises(ValueError, match="step 99"):
        prefetcher(99)


def test_workers_exit_when_parent_is_killed():
    program = (
        "import os; from winsum.data_tools.batching.prefetch import ProcessPrefetcher\n"
        "print(ProcessPrefetcher(lambda step: step, 3)(7), flush=True); os.kill(os.getpid(), 9)"
    )
    # A surviving worker would hold the output pipe open until the timeout.
    assert run_command([sys.executable, "-c", program], -signal.SIGKILL, preload=False).strip() == "7"
