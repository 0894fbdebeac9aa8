"""Resolving `--output` to a file, pipe or file descriptor, and protecting the files that it must not overwrite."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from winsum.atomic import open_atomically
from winsum.errors import InputError
from winsum.modeling.serialization.model_directory import EXPORTED_FILES, TOKENIZER_FILE, TRAINED_FILES
from winsum.trainer import layout

_RUN_FILES = (
    layout.CONFIG_FILE,
    layout.CHECKPOINT_DIRECTORY,
    layout.METRICS_FILE,
    layout.REPORT_FILE,
    layout.REPORT_PAGE_FILE,
    layout.WANDB_STATE_FILE,
    layout.TEACHER_DIRECTORY,
)
_MAX_SYMLINK_DEPTH = 40  # Linux's MAXSYMLINKS


@dataclass(frozen=True)
class Destination:
    path: Path
    descriptor: int | None  # set if `path` refers to an open file descriptor of this process, as /dev/stdout does

    @classmethod
    def from_name(cls, name: str) -> "Destination":
        """Raises InputError if `name` is a directory, a read-only file, or a file of a model or a training run."""
        path = Path(name).expanduser()
        if path.is_dir() or name.endswith("/"):
            raise InputError(f"--output {path} is a directory; expected a file")
        destination = cls(path, _resolve_descriptor(path))
        if destination.is_file:
            if any(map(_is_model_or_run_file, (path.absolute(), path.resolve()))):
                raise InputError(f"--output {path} is a file of a model or a training run; choose another name")
            if path.exists() and not path.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH):
                raise InputError(f"--output {path} is read-only; choose another name")
        return destination

    @property
    def is_file(self) -> bool:
        """False for pipes, devices and open file descriptors, which are written directly and never replaced."""
        return self.descriptor is None and (self.path.is_file() or not self.path.exists())

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Holds an exclusive lock for the output file. Raises InputError if another job holds it."""
        if not self.is_file:
            yield
            return
        from winsum.locking import ExclusiveLock, LockHeldError

        resolved_path = self.path.resolve()
        resolved_path.parent.mkdir(parents=True, exist_ok=True)
        lock_path = resolved_path.with_name(f".{resolved_path.name}.lock")
        lock = ExclusiveLock(lock_path, blocking=False)
        try:
            lock.acquire()
        except LockHeldError:
            raise InputError(f"another job is writing {self.path}; wait for it or choose another --output") from None
        try:
            yield
        finally:
            lock_path.unlink(missing_ok=True)
            lock.release()

    @contextmanager
    def open_stream(self, temporary_directory: Path | None = None) -> Iterator[IO[bytes]]:
        """A regular file is replaced atomically. An open file descriptor is written at its current offset."""
        if self.is_file:
            with open_atomically(self.path.resolve(), temporary_directory) as file:
                yield file
        else:
            with open(self.path if self.descriptor is None else os.dup(self.descriptor), "wb") as file:
                yield file


def _resolve_descriptor(path: Path) -> int | None:
    """Returns N if `path`, or a symlink that it resolves through, is /dev/fd/N."""
    descriptor_directory = Path("/dev/fd").resolve()
    for _ in range(_MAX_SYMLINK_DEPTH):
        if path.parent.resolve() == descriptor_directory and path.name.isdecimal():
            return int(path.name)
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    raise InputError(f"--output {path} is a symlink loop")


def _is_model_or_run_file(path: Path) -> bool:
    if any(map(path.match, TRAINED_FILES + EXPORTED_FILES)) and (path.parent / TOKENIZER_FILE).exists():
        return True
    return any(
        ancestor.name in _RUN_FILES and (ancestor.parent / layout.CONFIG_FILE).exists()
        for ancestor in (path, *path.parents)
    )
