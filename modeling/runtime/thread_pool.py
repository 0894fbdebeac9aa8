"""Cached thread pools. Imports no torch."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def get_thread_pool(
    name: str, worker_count: int | None, initializer: Callable[..., None] | None = None, *initializer_args: Any
) -> ThreadPoolExecutor:
    """One pool for each combination of arguments and each process, because a forked child inherits no threads."""
    return _create_thread_pool(os.getpid(), worker_count, name, initializer, initializer_args)


@functools.cache
def _create_thread_pool(process_id: int, *arguments: Any) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(*arguments)


def map_in_threads[Result](function: Callable[[Any], Result], items: Sequence[Any], worker_count: int) -> list[Result]:
    """`map` on `worker_count` threads. One item or one worker runs on the calling thread."""
    if min(len(items), worker_count) <= 1:
        return list(map(function, items))
    return list(get_thread_pool("winsum", worker_count).map(function, items))
