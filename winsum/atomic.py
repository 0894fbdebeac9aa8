"""Atomic writes: after a crash or a full disk, a path holds either its old content or its complete new content."""

import contextlib
import functools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

# Modes of new files, before the umask.
PRIVATE_FILE_MODE = 0o600  # for any file that can contain the user's texts
SHARED_FILE_MODE = 0o666


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def open_atomically(
    path: Path, temporary_directory: Path | None = None, mode: int = PRIVATE_FILE_MODE
) -> Iterator[IO[bytes]]:
    """Yields a temporary file that replaces `path` if the block succeeds.

    `temporary_directory` defaults to the parent of `path` and must be on the same file system. `mode` applies
    to a new file; a replaced file keeps its mode.
    """
    temporary_path = (temporary_directory or path.parent) / f".{path.name}.partial"
    temporary_path.unlink(missing_ok=True)  # a killed process can leave one, with another mode
    try:
        with open(temporary_path, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, temporary_path)
            yield file
        _fsync_path(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes, mode: int = PRIVATE_FILE_MODE) -> None:
    with open_atomically(path, mode=mode) as file:
        file.write(content)


@contextlib.contextmanager
def create_directory_atomically(path: Path, mode: int = 0o777) -> Iterator[Path]:
    """Yields a temporary directory that is renamed to `path` if the block succeeds. Supports one writer at a time."""
    temporary_path = path.with_name(f".{path.name}.partial")
    shutil.rmtree(temporary_path, ignore_errors=True)
    temporary_path.mkdir(mode, parents=True)
    try:
        yield temporary_path
        for written_path in (*temporary_path.iterdir(), temporary_path):
            _fsync_path(written_path)
        temporary_path.rename(path)
        _fsync_path(path.parent)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)
