"""Exceptions that end a command without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

FULL_INSTALL_HINT = "install it, or winsum with its dependencies (pip install . in its clone)"


class InputError(ValueError):
    """An invalid file, setting or directory. The message is one line and names the cause."""


class StopRequestedError(Exception):
    """A signal or a stop file interrupted the job. Its progress is saved, and rerunning the command resumes it."""


@contextmanager
def require_dependency(feature: str, install_hint: str) -> Iterator[None]:
    """Converts a `ModuleNotFoundError` in the block to an `InputError` that names `feature` and the missing module."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"{feature} needs {error.name}, which is not installed; {install_hint}") from None
