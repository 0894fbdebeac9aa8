"""Prepares the data of upcoming steps on a background thread or in worker processes."""

import contextlib
import gc
import itertools
import logging
import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

logger = logging.getLogger(__name__)


class ThreadPrefetcher[Data]:
    """Runs `load_step` on one worker thread. Requesting `step` also schedules `step + 1`."""

    def __init__(self, load_step: Callable[[int], Data]) -> None:
        self._load_step = load_step
        self._executor = ThreadPoolExecutor(1, "winsum-prefetch")
        self._futures_by_step: dict[int, Future[Data]] = {}

    def __call__(self, step: int) -> Data:
        future = self._futures_by_step.get(step) or self._executor.submit(self._load_step, step)
        self._futures_by_step = {step + 1: self._executor.submit(self._load_step, step + 1)}
        return future.result()

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)


class ProcessPrefetcher[Data]:
    """Runs `load_step` for consecutive steps in forked processes, for a device that is faster than one host thread.

    `load_step` must not call torch. Unlike DataLoader workers, these survive the stop signals that a scheduler sends
    to every process of a job. They exit when their pipe closes, which also bounds how far they run ahead.
    """

    def __init__(self, load_step: Callable[[int], Data], process_count: int) -> None:
        self._load_step = load_step
        self._process_count = process_count
        self._readers: list[Connection] = []
        self._processes: list[Any] = []
        self._first_step = self._next_step = -1
        self._has_lost_worker = False

    def __call__(self, step: int) -> Data:
        if step != self._next_step:
            self._start_workers(step)
        self._next_step = step + 1
        try:
            return self._readers[(step - self._first_step) % self._process_count].recv()
        except (EOFError, OSError):  # a worker exited; loading here raises its exception, if it had one
            if not self._has_lost_worker:
                logger.warning("a batch worker process ended at step %d; the trainer prepares its batches", step)
            self._has_lost_worker = True
            return self._load_step(step)

    def close(self) -> None:
        for process, reader in zip(self._processes, self._readers, strict=True):
            reader.close()
            process.kill()
            process.join()
        self._readers = []
        self._processes = []
        self._next_step = -1

    def _start_workers(self, first_step: int) -> None:
        self.close()
        self._first_step = first_step
        context = multiprocessing.get_context("fork")  # shares the corpus, and imports nothing again
        for index in range(self._process_count):
            reader, writer = context.Pipe()
            self._readers.append(reader)
            with writer:
                self._processes.append(context.Process(target=self._run_worker, args=(writer, first_step + index)))
                self._processes[-1].daemon = True
                self._processes[-1].start()

    def _run_worker(self, writer: Connection, first_step: int) -> None:
        gc.freeze()  # the inherited objects include CUDA tensors, which a forked process must not free
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            signal.signal(signal_number, signal.SIG_IGN)
        for reader in self._readers:
            reader.close()
        with contextlib.suppress(Exception):
            for step in itertools.count(first_step, self._process_count):
                writer.send(self._load_step(step))
        os._exit(0)  # skips the finalizers of the parent's CUDA and W&B objects
