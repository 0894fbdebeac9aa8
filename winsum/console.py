"""Console output: results go to stdout, and the `winsum` logger writes status messages and warnings to stderr.

Importing this module configures that logger only. An application can change its level or replace its handler.
"""

import contextlib
import logging
import sys


class ConsoleHandler(logging.Handler):
    """Writes to the current `sys.stderr`, which notebooks and test runners replace after import."""

    def format(self, record: logging.LogRecord) -> str:
        message = super().format(record)
        return f"winsum: {record.levelname.lower()}: {message}" if record.levelno >= logging.WARNING else message

    def emit(self, record: logging.LogRecord) -> None:
        write_stderr(self.format(record))


def write_stdout(text: str) -> None:
    """Writes `text` and a newline to stdout, and flushes."""
    if sys.stdout is not None:
        sys.stdout.write(f"{text}\n")
        sys.stdout.flush()


def write_stderr(text: str) -> None:
    """Writes `text` and a newline above any tqdm progress bar. Ignores `OSError`, such as from a closed terminal."""
    if sys.stderr is None:
        return
    # Importing tqdm is slow, and no progress bar can exist before its import. nolock=True avoids creating tqdm's
    # multiprocessing lock.
    progress_bar_type = getattr(sys.modules.get("tqdm"), "tqdm", None)
    with (
        contextlib.suppress(OSError),
        progress_bar_type.external_write_mode(sys.stderr, nolock=True)
        if progress_bar_type
        else contextlib.nullcontext(),
    ):
        sys.stderr.write(f"{text}\n")
        sys.stderr.flush()


def _configure_logger() -> None:
    logger = logging.getLogger("winsum")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        logger.addHandler(ConsoleHandler())
        logger.propagate = False  # a handler on the root logger would duplicate each message


_configure_logger()
