"""Process-wide configuration for commands. The Python API leaves the caller's process unchanged."""

import atexit
import ctypes
import io
import os
import platform
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

# mallopt parameters, from glibc's malloc.h
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


class _TerminationSignal(BaseException):
    """Unwinds the stack like `KeyboardInterrupt`."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def is_main_rank() -> bool:
    """Reads the launcher's RANK variable, so it works before torch is imported."""
    return os.environ.get("RANK", "0") == "0"


def ensure_utf8() -> None:
    """Re-executes the command in UTF-8 mode under an ASCII locale, which corrupts non-ASCII arguments and output."""
    if sys.getfilesystemencoding() == "ascii":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@contextmanager
def unwind_on_termination() -> Iterator[None]:
    """On SIGTERM or SIGHUP, unwinds the stack to delete temporary copies of user data, then re-raises the signal."""

    def raise_termination(signal_number: int, _frame: object) -> None:
        if not isinstance(sys.exception(), _TerminationSignal):  # a second signal must not interrupt the cleanup
            raise _TerminationSignal(signal_number)

    # A rank blocked in a collective cannot run Python signal handlers, so a handler would prevent its termination.
    is_single_process = os.environ.get("WORLD_SIZE", "1") == "1"
    handled_signals = [
        signal_number
        for signal_number in (signal.SIGTERM, signal.SIGHUP)
        if is_single_process and signal.getsignal(signal_number) == signal.SIG_DFL
    ]
    for signal_number in handled_signals:
        signal.signal(signal_number, raise_termination)
    try:
        yield
    except _TerminationSignal as termination:
        signal.signal(termination.signal_number, signal.SIG_DFL)
        signal.raise_signal(termination.signal_number)
    finally:
        for signal_number in handled_signals:
            signal.signal(signal_number, signal.SIG_DFL)


def register_distributed_shutdown() -> Callable[[int], None]:
    """Returns a function to call with the exit status. It is a no-op unless a process group is initialized."""
    final_exit_hook = ExitStack()
    atexit.register(final_exit_hook.close)  # registered before the libraries' hooks, so it runs after them

    def shut_down_distributed(exit_status: int) -> None:
        dist = sys.modules.get("torch.distributed")
        if not (dist and dist.is_initialized()):
            return
        # After a failure the other ranks are blocked in a collective. NCCL's teardown, which exit hooks and destructors
        # also trigger, would wait for them, and the launcher terminates them only after this rank has exited.
        if exit_status not in (0, os.EX_TEMPFAIL):  # EX_TEMPFAIL means that all ranks saved and stopped together
            _exit_immediately(exit_status)
        dist.destroy_process_group()
        # Gloo's threads outlive the process group, and abort if one frees a tensor during interpreter finalization.
        final_exit_hook.callback(_exit_immediately, exit_status)

    return shut_down_distributed


def _exit_immediately(exit_status: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(exit_status)


def configure_process() -> None:
    """Configures OpenMP, warnings and malloc. Must run before torch is imported."""
    # Idle OpenMP threads busy-wait for milliseconds by default. That takes a core from concurrent micro-batches, and
    # slows training several times over when other processes compete for the cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    _configure_malloc()


def _configure_malloc() -> None:
    """Prevents glibc from releasing each step's buffers to the kernel, which causes page faults in the next step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 28)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 29)
        libc.mallopt(_M_ARENA_MAX, 1)  # per-thread arenas are trimmed regardless of M_TRIM_THRESHOLD
