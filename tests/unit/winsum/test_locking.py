import errno
import fcntl
import os
import signal
import socket
import time

import pytest

from winsum import locking
from winsum.errors import InputError
from winsum.locking import ExclusiveLock, LockHeldError

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")

LEASE_SECONDS = 1.0


def disable_flock(monkeypatch, error_number=errno.ENOSYS):
    def raise_unsupported(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    monkeypatch.setattr(locking, "_LEASE_SECONDS", LEASE_SECONDS)
    monkeypatch.setattr(locking, "_HEARTBEAT_SECONDS", 0.05)


def fork_holder_on_other_node(path):
    """Returns the id of a process that holds the lock. It exits with 3 once it has lost the lock."""
    read_descriptor, write_descriptor = os.pipe()
    if not (process_id := os.fork()):
        try:
            socket.gethostname = lambda: "other-node"
            with ExclusiveLock(path) as lock:
                os.write(write_descriptor, b"1")
                for _ in range(600):
                    time.sleep(0.05)
                    lock.raise_if_lost()
        except InputError:
            os._exit(3)
        finally:
            os._exit(1)
    os.close(write_descriptor)
    with open(read_descriptor, "rb") as pipe:
        assert pipe.read(1)
    return process_id


@pytest.mark.parametrize(
    ("error_number", "blocking"), [(None, False), (errno.ENOSYS, False), (errno.ENOLCK, True)], ids=str
)
def test_lock_of_other_node_blocks_until_its_holder_is_killed(monkeypatch, tmp_path, error_number, blocking):
    if error_number:
        disable_flock(monkeypatch, error_number)
    path = tmp_path / ".lock"
    holder_id = fork_holder_on_other_node(path)
    try:
        with pytest.raises(LockHeldError):
            ExclusiveLock(path, blocking=False).acquire()
    finally:
        os.kill(holder_id, signal.SIGKILL)
        os.waitpid(holder_id, 0)
    with ExclusiveLock(path, blocking), pytest.raises(LockHeldError):
        ExclusiveLock(path, blocking=False).acquire()
    assert [entry.name for entry in tmp_path.iterdir()] == [".lock"]


def test_suspended_holder_detects_that_it_lost_its_lease(monkeypatch, tmp_path):
    disable_flock(monkeypatch)
    holder_id = fork_holder_on_other_node(tmp_path / ".lock")
    os.kill(holder_id, signal.SIGSTOP)
    try:
        os.waitpid(holder_id, os.WUNTRACED)
        lock = ExclusiveLock(tmp_path / ".lock", blocking=False)
        lock.acquire()
    finally:
        os.kill(holder_id, signal.SIGCONT)
    assert os.waitstatus_to_exitcode(os.waitpid(holder_id, 0)[1]) == 3
    assert (tmp_path / ".lock.lease").exists()
    lock.release()
