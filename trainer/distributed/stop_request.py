"""Graceful shutdown requests: SIGTERM, SIGINT, SIGUSR1, or the file `WINSUM_STOP_FILE` that the SLURM job creates."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from winsum.errors import StopRequestedError

if TYPE_CHECKING:
    from winsum.modeling.layers.seq2seq import Seq2SeqModel
    from winsum.trainer.distributed.context import DistributedContext

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class StopRequest:
    """The signal handler only sets a flag: launchers repeat signals, and all ranks must stop at the same step."""

    def __init__(self) -> None:
        self._signal_received = False
        self._stop_file = os.environ.get("WINSUM_STOP_FILE")
        self._previous_handlers: dict[int, Any] = {}

    def __bool__(self) -> bool:
        return self._signal_received or bool(self._stop_file and Path(self._stop_file).exists())

    def raise_if_requested(self) -> None:
        if self:
            raise StopRequestedError

    @contextlib.contextmanager
    def interrupt_evaluation(self, model: "Seq2SeqModel", distributed: "DistributedContext") -> Iterator[None]:
        """Polls before each batch of `model`. The block raises `StopRequestedError` on all ranks or on none."""
        with (
            distributed.propagate_stop(),
            model.encoder.register_forward_pre_hook(lambda *_: self.raise_if_requested()),
        ):
            yield

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers = {
                signal_number: signal.signal(signal_number, self._handle_signal) for signal_number in _STOP_SIGNALS
            }
        return self

    def __exit__(self, *_: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)

    def _handle_signal(self, *_: object) -> None:
        self._signal_received = True
