"""Exclusive locks between processes on any node. A lock does not outlive a killed holder."""

import errno
import logging
from pathlib import Path
from typing import Self

import filelock

from winsum.errors import InputError

logger = logging.getLogger(__name__)

_FLOCK_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_LEASE_SUFFIX = ".lease"
_LEASE_SECONDS = 30.0  # all processes that share a lock must use the same value
_HEARTBEAT_SECONDS = 1.0


class LockHeldError(Exception):
    """A running process holds the lock."""


class ExclusiveLock:
    """Uses `flock`, which the kernel releases when the holding process exits.

    Some network file systems lack it, such as Lustre without its `flock` mount option. There the lock is a lease file
    that the holder touches periodically, and that another node takes over once it is unchanged for `_LEASE_SECONDS`.
    """

    def __init__(self, path: Path, blocking: bool = True) -> None:
        self._blocking = blocking
        self._flock = filelock.FileLock(path, blocking=blocking, fallback_to_soft=False)
        self._lease_path = path.with_name(path.name + _LEASE_SUFFIX)
        self._lease = filelock.SoftFileLease(
            self._lease_path, lease_duration=_LEASE_SECONDS, heartbeat_interval=_HEARTBEAT_SECONDS
        )

    def acquire(self) -> None:
        """Unless `blocking`, raises `LockHeldError` if the holder is running."""
        try:
            self._flock.acquire()
        except filelock.Timeout:
            raise LockHeldError from None
        except OSError as error:
            if error.errno not in _FLOCK_UNSUPPORTED_ERRNOS:
                raise
            self._acquire_lease()

    def release(self) -> None:
        self._flock.release()
        self._lease.release()

    def raise_if_lost(self) -> None:
        """A holder that is suspended for longer than `_LEASE_SECONDS` can lose its lease, and must not write again."""
        if (compromise := self._lease.compromise) and compromise.reason != "refresh-failed":
            raise InputError(
                f"this job lost its lock {self._lease_path} ({compromise.reason}); another job may hold it"
            )

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _acquire_lease(self) -> None:
        if self._blocking:
            self._lease.acquire()
            return
        if first_heartbeat := self._read_heartbeat():
            logger.info(
                "Checking for up to %d s whether the holder of %s is running.", _LEASE_SECONDS, self._lease_path
            )
        try:
            self._lease.acquire(
                timeout=2 * _LEASE_SECONDS, cancel_check=lambda: self._read_heartbeat() not in (first_heartbeat, None)
            )
        except filelock.Timeout:
            raise LockHeldError from None

    def _read_heartbeat(self) -> int | None:
        """Returns the lease file's modification time, or None if it does not exist."""
        try:
            with self._lease_path.open("rb"):  # makes an NFS client refresh its cached attributes
                return self._lease_path.stat().st_mtime_ns
        except FileNotFoundError:
            return None
