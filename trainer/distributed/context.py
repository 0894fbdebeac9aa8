"""The process group of a job, initialized through Accelerate, and per-process thread settings."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from winsum.errors import InputError, StopRequestedError
from winsum.modeling.runtime.cpu import count_usable_cores
from winsum.modeling.runtime.precision import select_device
from winsum.trainer.distributed.devices import DeviceReport, get_requested_device, probe_device, validate_device_reports
from winsum.trainer.distributed.launcher import get_launched_world_size
from winsum.trainer.distributed.preflight import run_preflight

logger = logging.getLogger(__name__)

# Timeouts of collectives. They detect a hung rank or a lost node; a crashed rank is detected at once.
TRAINING_TIMEOUT = timedelta(minutes=10)  # exceeds the graph check's timeout and the compilation of kernels
LONG_TIMEOUT = timedelta(hours=2)  # for writes to a slow file system, and for the evaluation of a large test split
_MAX_DEFAULT_THREAD_COUNT = 8  # matrix multiplications of this size do not scale further


class _PeerStoppedError(StopRequestedError):
    """Sent in place of an `all_gather` item by a rank that a stop request interrupted."""


class DistributedContext:
    """Every method except `get_shard` and `log_on_main` is a collective: all ranks must call it."""

    def __init__(self, timeout: timedelta = LONG_TIMEOUT, require_allocated_gpus: bool = False) -> None:
        """`timeout` applies to every collective outside `extend_timeout`.

        With `require_allocated_gpus`, all ranks raise `InputError` if one was allocated a GPU that it cannot use.
        """
        expected_world_size = get_launched_world_size()
        if expected_world_size == 1 and (task_count := int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
            raise InputError(
                f"srun started {task_count} tasks without a process group (WORLD_SIZE is 1); "
                "use launch/slurm/train.sbatch"
            )
        self._accelerator = _initialize_process_group(probe_device(require_allocated_gpus), min(timeout, LONG_TIMEOUT))
        self.world_size = 1
        self.rank = 0
        self.device = select_device(get_requested_device())
        if self._accelerator:
            self.world_size = self._accelerator.num_processes
            self.rank = self._accelerator.process_index
            self.device = self._accelerator.device
        self.is_main = self.rank == 0
        if self.world_size != expected_world_size:
            raise InputError(
                f"WORLD_SIZE is {expected_world_size}, but the process group has {self.world_size} ranks; "
                "check the Accelerate config"
            )
        if self.world_size == 1 and (requested_count := _get_requested_process_count()) > 1:
            raise InputError(
                f"accelerate launch started one process with --num_processes {requested_count}; add --multi_gpu"
            )
        # Flags and objects use a CPU group, so that exchanging them never synchronizes a GPU.
        self._control_groups: dict[timedelta, Any] = {}
        self._set_timeout(timeout)

    def _set_timeout(self, timeout: timedelta) -> None:
        """A group's timeout is fixed, so each value has its own group."""
        if self.world_size > 1 and timeout not in self._control_groups:
            self._control_groups[timeout] = dist.new_group(backend="gloo", timeout=timeout)
        self._timeout = timeout
        self._control_group = self._control_groups.get(timeout)

    @contextlib.contextmanager
    def extend_timeout(self, timeout: timedelta = LONG_TIMEOUT) -> Iterator[None]:
        """For a block in which ranks work alone. All ranks enter it together, and leave it together."""
        previous_timeout = self._timeout
        self.all_gather(None)
        self._set_timeout(max(timeout, previous_timeout))
        try:
            yield
            self.all_gather(None)
        finally:
            self._set_timeout(previous_timeout)

    @contextlib.contextmanager
    def propagate_stop(self) -> Iterator[None]:
        """If the block raises `StopRequestedError` on one rank, the others raise it in their next `all_gather`.

        The block must not call `reduce_any`, and may raise the error inside `extend_timeout` only in `run_on_main`.
        """
        try:
            yield
            self.all_gather(None)
        except _PeerStoppedError:
            raise
        except StopRequestedError:
            self.all_gather(_PeerStoppedError())
            raise

    def all_reduce_sum_(self, tensor: torch.Tensor) -> None:
        if self.world_size > 1:
            dist.all_reduce(tensor)

    def broadcast_from_main_(self, tensors: Sequence[torch.Tensor]) -> None:
        if self.world_size > 1:
            for tensor in tensors:
                dist.broadcast(tensor.detach(), 0)

    def get_shard[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        """Returns this rank's strided shard of `items`."""
        return items[self.rank :: self.world_size]

    def log_on_main(self, message: str) -> None:
        if self.is_main:
            logger.info(message)

    def all_gather[Item](self, item: Item) -> list[Item]:
        if self.world_size == 1:
            return [item]
        items: list[Any] = [None] * self.world_size
        dist.all_gather_object(items, item, self._control_group)
        if any(isinstance(gathered, _PeerStoppedError) for gathered in items):
            raise _PeerStoppedError
        return items

    def map_sharded[Item](
        self, function: Callable[[Sequence[Any]], Sequence[Item]], items: Sequence[Any]
    ) -> list[Item]:
        """Calls `function` on each rank's shard of `items`, and returns all results in the order of `items`."""
        results: list[Any] = [None] * len(items)
        for rank, shard_results in enumerate(self.all_gather(function(self.get_shard(items)))):
            results[rank :: self.world_size] = shard_results
        return results

    def reduce_any(self, *flags: bool) -> list[bool]:
        """Returns the logical OR of each flag over all ranks."""
        if self.world_size == 1:
            return list(flags)
        counts = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(counts, group=self._control_group)
        return (counts > 0).tolist()

    def run_on_main[Item](self, function: Callable[[], Item], timeout: timedelta = LONG_TIMEOUT) -> Item:
        """Runs `function` on the main rank, and broadcasts its result or its exception. The others wait `timeout`."""
        outcome: tuple[Any, Exception | None] = (None, None)
        with self.extend_timeout(timeout):
            if self.is_main:
                try:
                    outcome = (function(), None)
                except (InputError, OSError, StopRequestedError) as error:
                    outcome = (None, error)
            result, exception = self.all_gather(outcome)[0]
        if exception:
            raise exception
        return result


def _initialize_process_group(device_report: DeviceReport, timeout: timedelta) -> Any:
    """Returns the Accelerator, or None for a single process, which starts one second faster without one."""
    if get_launched_world_size() > 1 and not dist.is_initialized():
        with run_preflight(device_report, timeout):
            return _create_accelerator(device_report.device_type, timeout)
    validate_device_reports([device_report])
    has_launcher = get_launched_world_size() > 1 or "LOCAL_RANK" in os.environ
    return _create_accelerator(device_report.device_type, timeout) if has_launcher else None


def _create_accelerator(device_type: str, timeout: timedelta) -> Any:
    from accelerate import Accelerator, InitProcessGroupKwargs
    from accelerate.utils import patch_environment

    # winsum casts weights and initializes DeepSpeed itself: Accelerate's plugin would make the master weights 16-bit.
    with patch_environment(accelerate_use_deepspeed="false"):
        return Accelerator(
            cpu=device_type != "cuda",  # with cpu=False, CPU ranks silently train as independent replicas
            mixed_precision="no",
            kwargs_handlers=[
                InitProcessGroupKwargs(backend=None, timeout=timeout),
            ],
        )


@contextlib.contextmanager
def preserve_global_state() -> Iterator[None]:
    """On exit, restores Accelerate's singletons, the environment, and torch's thread count and RNG state."""
    from accelerate.state import AcceleratorState, GradientState, PartialState

    # All Accelerators of a process share these dicts, which reject different settings. No public API resets them.
    shared_states = [state_type._shared_state for state_type in (AcceleratorState, GradientState, PartialState)]
    saved_states = [dict(state) for state in shared_states]
    saved_environment = dict(os.environ)
    saved_thread_count = torch.get_num_threads()
    for state in shared_states:
        state.clear()
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        for state, saved_state in zip(shared_states, saved_states, strict=True):
            state.clear()
            state.update(saved_state)
        for name in os.environ.keys() - saved_environment.keys():
            del os.environ[name]
        os.environ.update(saved_environment)
        torch.set_num_threads(saved_thread_count)


def _is_launched_by_accelerate() -> bool:
    return "ACCELERATE_MIXED_PRECISION" in os.environ


def _get_requested_process_count() -> int:
    """Parses the parent's command line, since `accelerate launch --cpu --num_processes 2` silently runs one process."""
    command_line = " ".join(psutil.Process(os.getppid()).cmdline()) if _is_launched_by_accelerate() else ""
    command_line = command_line.replace("=", " ").replace("--num-processes", "--num_processes")
    _, _, remainder = command_line.partition("--num_processes ")
    return int(remainder.split()[0]) if remainder else 1


def set_thread_count(thread_count: int | None) -> None:
    torch.set_num_threads(thread_count or _get_default_thread_count())


def _get_default_thread_count() -> int:
    """Honours OMP_NUM_THREADS, except the value 1 under a launcher, which sets that by default."""
    omp_num_threads = os.environ.get("OMP_NUM_THREADS")
    has_launcher = _is_launched_by_accelerate() or "LOCAL_RANK" in os.environ
    if omp_num_threads and (omp_num_threads != "1" or not has_launcher):
        return torch.get_num_threads()
    usable_core_count = count_usable_cores()
    core_count = min(usable_core_count, psutil.cpu_count(logical=False) or usable_core_count)
    return max(1, min(core_count // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), _MAX_DEFAULT_THREAD_COUNT))
