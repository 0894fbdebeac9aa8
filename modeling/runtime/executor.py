"""Runs two torch tasks concurrently on a CPU, each with half of the threads.

Small operators spend much of their time at OpenMP barriers or on one thread. Two concurrent tasks finish sooner than
two sequential ones with all threads, and degrade less when another process preempts a thread.
"""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from winsum.modeling.runtime.cpu import count_usable_cores
from winsum.modeling.runtime.thread_pool import get_thread_pool, map_in_threads

WORKER_COUNT = 2
_WORKER_NAME = "winsum-worker"


def can_run_concurrently(device: torch.device) -> bool:
    is_worker = threading.current_thread().name.startswith(_WORKER_NAME)
    return device.type == "cpu" and torch.get_num_threads() > 1 and not is_worker


def run_fork_safe[Result](function: Callable[[], Result]) -> Result:
    """Runs `function` on a pool thread.

    An OpenMP team belongs to the thread that started it. If that thread forks, the child deadlocks waiting for the
    team. So the calling thread must never start one.
    """
    if (thread_count := torch.get_num_threads()) == 1:
        return function()
    return get_thread_pool("winsum", None, _set_thread_count, thread_count).submit(function).result()


def map_concurrently[Result](function: Callable[..., Result], *iterables: Sequence[Any]) -> list[Result]:
    """`map` on the CPU workers. Grad mode and inference mode are thread-local, and do not apply to the calls."""
    return list(_start_workers(torch.get_num_threads(), os.getpid()).map(function, *iterables))


def map_on_workers[Result](
    function: Callable[[Any], Result], items: Sequence[Any], device: torch.device
) -> list[Result]:
    """`map`, concurrently where that is faster. As with `run_fork_safe`, the calling thread starts no OpenMP team."""
    if can_run_concurrently(device):
        return map_concurrently(function, items)
    if device.type != "cuda":
        return list(map(function, items))

    def call_on_device(item: Any) -> Result:
        with torch.cuda.device(device):  # a new thread starts on GPU 0, and would open a context there
            return function(item)

    return map_in_threads(call_on_device, items, WORKER_COUNT)


def run_on_worker[Result](function: Callable[[], Result], device: torch.device) -> Result:
    """For a sequence of small operators, each of which would end at a barrier of the full OpenMP team."""
    return map_on_workers(lambda _: function(), [None], device)[0]


def _set_thread_count(thread_count: int) -> None:
    torch.get_num_threads()  # triggers torch's lazy per-thread initialization, which would overwrite the count
    torch.set_num_threads(thread_count)


@functools.cache
def _start_workers(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """Cached by `process_id`, because a forked child inherits no threads."""
    pool = ThreadPoolExecutor(WORKER_COUNT, _WORKER_NAME)
    all_started = threading.Barrier(WORKER_COUNT)

    def configure_worker(worker_index: int) -> None:
        _set_thread_count(max(1, min(thread_count, count_usable_cores()) // WORKER_COUNT))
        # Without an affinity mask, Linux often schedules both workers on one core for the whole task.
        if hasattr(os, "sched_getaffinity") and len(cores := sorted(os.sched_getaffinity(0))) > 1:
            os.sched_setaffinity(0, cores[worker_index::WORKER_COUNT])
        all_started.wait()

    list(pool.map(configure_worker, range(WORKER_COUNT)))
    torch.set_num_threads(thread_count)  # restores the default for threads that start later
    return pool
