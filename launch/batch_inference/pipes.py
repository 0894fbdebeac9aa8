"""Reading interactive pipes, whose writer may wait for a response before it sends the next row."""

import io
import queue
import select
import threading
from collections.abc import Iterator
from typing import Any

_IDLE_TIMEOUT_SECONDS = 0.002  # a longer gap between two items ends a burst
_PROBE_TIMEOUT_SECONDS = 0.1
_MAX_QUEUE_SIZE = 64
_END_OF_INPUT = object()


def iter_bursts[Item](items: Iterator[Item]) -> Iterator[Iterator[Item]]:
    """Splits `items` wherever the next item takes longer than _IDLE_TIMEOUT_SECONDS to arrive.

    The caller must exhaust each burst before it requests the next one.
    """
    item_queue: queue.Queue[Any] = queue.Queue(_MAX_QUEUE_SIZE)
    current_item: Any = None

    def fill_queue() -> None:
        try:
            for item in items:
                item_queue.put(item)
            item_queue.put(_END_OF_INPUT)
        except Exception as error:
            item_queue.put(error)

    def iter_burst() -> Iterator[Item]:
        nonlocal current_item
        while current_item is not _END_OF_INPUT:
            if isinstance(current_item, Exception):
                raise current_item
            yield current_item
            try:
                current_item = item_queue.get(timeout=_IDLE_TIMEOUT_SECONDS)
            except queue.Empty:
                return

    threading.Thread(target=fill_queue, daemon=True).start()
    while current_item is not _END_OF_INPUT:
        current_item = item_queue.get()
        yield iter_burst()


def is_interactive(pipe: io.BufferedReader) -> bool:
    """Returns whether `pipe` has sent exactly one line, and no data or EOF follows within _PROBE_TIMEOUT_SECONDS."""
    return pipe.peek().count(b"\n") == 1 and not select.select([pipe], [], [], _PROBE_TIMEOUT_SECONDS)[0]
