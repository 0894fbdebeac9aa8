"""The batch step of both sbatch scripts: sets the rank count, forwards stop signals and requeues. Imports no torch.

sbatch reads #SBATCH directives only from the submitted file, so each script must repeat those that this module needs:

- `--ntasks-per-node=1`: one `node` task launches all ranks of a node.
- `--signal=B:USR1@180`: SIGUSR1 reaches this process 180 s before the time limit, in time to save a checkpoint.
  The script must `exec` Python for that.
- `--requeue` and `--open-mode=append`: the job can be requeued, and keeps its log.
"""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from pathlib import Path

from winsum.errors import InputError
from winsum.launch.arguments import parse_arguments, run_entry_point
from winsum.launch.train import EXIT_STOPPED_EARLY
from winsum.trainer import layout
from winsum.trainer.settings import GROUPS, RunSettings

logger = logging.getLogger("winsum.launch.slurm.job")  # __name__ is "__main__" under `python -m`

_CORES_PER_CPU_RANK = 8
_MIN_CORES_PER_GPU = 2  # one launches kernels while another prepares batches
_MAX_DEFAULT_WARNING_LEAD = timedelta(seconds=180 + 60)  # SLURM may send the scripts' --signal up to 60 s early
_NODE_EXIT_TIMEOUT_SECONDS = 60  # after the first node exits: lets W&B finish, and keeps a failed job from hanging


def main(argv: Sequence[str]) -> None:
    if "SLURM_JOB_ID" not in os.environ:
        raise InputError("SLURM_JOB_ID is not set; submit this job script with sbatch")
    job_id = os.environ["SLURM_JOB_ID"]
    if task_id := os.environ.get("SLURM_ARRAY_TASK_ID"):
        job_id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task_id}"  # one task's SLURM_JOB_ID is also the array's id
        argv = _build_array_task_flags(argv, task_id)
        if os.environ.get("WANDB_RUN_ID"):
            os.environ["WANDB_RUN_ID"] += f"-{task_id}"
    output_directory = _parse_output_directory(argv)
    initial_save_time = _get_last_save_time(output_directory)
    # The working directory is on a filesystem that all nodes share.
    with tempfile.TemporaryDirectory(
        prefix=f".winsum-{job_id}-", dir=Path.cwd(), ignore_cleanup_errors=True
    ) as control_directory:
        stop_file = Path(control_directory, "stop")
        warning_file = Path(control_directory, "warning")
        status_file = Path(control_directory, "status")

        def request_stop(signal_number: int, _frame: object) -> None:
            # The ranks poll a file, because a forwarded SIGUSR1 would terminate the intermediate launchers.
            stop_file.touch()
            if signal_number == signal.SIGUSR1:
                warning_file.touch()

        signal.signal(signal.SIGUSR1, request_stop)
        signal.signal(signal.SIGTERM, request_stop)
        os.environ.update(WINSUM_STOP_FILE=str(stop_file), WINSUM_STATUS_FILE=str(status_file))
        with _reserve_port() as port:
            launcher_status = _run_nodes(job_id, port, argv)
        exit_status = int(status_file.read_text()) if status_file.exists() else launcher_status
        saved_on_warning = warning_file.exists() and exit_status == EXIT_STOPPED_EARLY
    is_stalled = initial_save_time is not None and _get_last_save_time(output_directory) == initial_save_time
    if exit_status and _should_requeue(job_id, saved_on_warning, is_stalled):
        logger.info("Requeueing job %s.", job_id)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # `scontrol requeue` sends SIGTERM
        _run_slurm_command("scontrol", "requeue", job_id)
    sys.exit(exit_status)


def _build_array_task_flags(argv: Sequence[str], task_id: str) -> list[str]:
    """Replaces {task} with `task_id`, and appends task-`task_id` to --output-dir, as all tasks get the same `argv`."""
    flags = [argument.replace("{task}", task_id) for argument in argv]
    return [*flags, f"--output-dir={_parse_output_directory(flags) / f'task-{task_id}'}"]


def _parse_output_directory(flags: Sequence[str]) -> Path:
    return RunSettings.from_values(parse_arguments("train", None, GROUPS, flags)).output_directory


def _get_last_save_time(output_directory: Path) -> int | None:
    """Returns the latest modification time of a checkpoint, or None if there is no checkpoint."""
    paths = (output_directory / layout.CHECKPOINT_DIRECTORY).glob("[!.]*")
    return max((path.stat().st_mtime_ns for path in paths), default=None)


def _run_nodes(job_id: str, port: int, flags: Sequence[str]) -> int:
    node_count = os.environ["SLURM_JOB_NUM_NODES"]
    core_count = _get_cores_per_node()
    rank_count = _get_ranks_per_node(core_count)
    gpu_count = get_node_gpu_count()
    logger.info(
        "Job %s. Nodes: %s; cores per node: %d; ranks per node: %d; port: %d",
        *(job_id, node_count, core_count, rank_count, port),
    )
    if core_count < _MIN_CORES_PER_GPU * gpu_count:
        logger.warning(
            "too few cores (%d) to keep %d GPUs busy; pass --cpus-per-task=%d to sbatch",
            *(core_count, gpu_count, 4 * gpu_count),
        )
    srun_command = [
        "srun",
        f"--ntasks={node_count}",
        "--ntasks-per-node=1",
        f"--cpus-per-task={core_count}",  # some SLURM versions do not pass it from sbatch to srun
        "--export=ALL",
        "--kill-on-bad-exit=0",
        f"--wait={_NODE_EXIT_TIMEOUT_SECONDS}",
    ]
    node_command = [sys.executable, "-m", "winsum.launch.slurm.node", str(rank_count), str(port), *flags]
    os.environ.pop("SLURM_CPUS_PER_GPU", None)  # srun rejects it in combination with --cpus-per-task
    # PYTHONSAFEPATH prevents files in the working directory from shadowing modules.
    return subprocess.call([*srun_command, *node_command], env=os.environ | {"PYTHONSAFEPATH": "1"})


def get_node_gpu_count() -> int:
    return int(os.environ.get("SLURM_GPUS_ON_NODE", 0))


def _get_cores_per_node() -> int:
    """Returns the minimum over the nodes, from a list such as "16(x2),24"."""
    core_counts = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ["SLURM_JOB_CPUS_PER_NODE"]
    return min(int(entry.partition("(")[0]) for entry in core_counts.split(","))


def _get_ranks_per_node(core_count: int) -> int:
    if requested_count := os.environ.get("WINSUM_RANKS_PER_NODE"):
        if not requested_count.isdecimal() or int(requested_count) < 1:
            raise InputError(f"WINSUM_RANKS_PER_NODE must be a positive integer, not '{requested_count}'")
        return int(requested_count)
    return get_node_gpu_count() or max(1, core_count // _CORES_PER_CPU_RANK)


@contextlib.contextmanager
def _reserve_port() -> Iterator[int]:
    """Keeps a port bound, so that another job on the first node cannot obtain it while the launcher starts."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("", 0))
        bound_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # lets the launcher listen on the port
        yield bound_socket.getsockname()[1]


def _should_requeue(job_id: str, saved_on_warning: bool, is_stalled: bool) -> bool:
    """True after a time-limit warning or preemption. A job that is not RUNNING was cancelled or already requeued.

    `is_stalled` means that the job resumed, but saved nothing new. An interrupted evaluation restarts, so one that
    exceeds the time limit would otherwise be requeued forever.
    """
    fields = "State,PreemptTime,StartTime,EndTime"
    output = _run_slurm_command(
        "squeue", "--noheader", "--all", "--states=all", f"--jobs={job_id}", f"--Format={fields}"
    )
    state, preempt_time, start_time, end_time = output.split()[:4]
    if state != "RUNNING":
        return False
    if preempt_time[0].isdigit():
        return True
    if saved_on_warning and is_stalled and _is_at_time_limit(start_time, end_time):
        logger.error("not requeueing job %s: an evaluation did not finish within one time limit; raise --time", job_id)
        return False
    return saved_on_warning


def _is_at_time_limit(start_time: str, end_time: str) -> bool:
    """Distinguishes SLURM's warning from an early `scancel --signal`. Without a limit, `end_time` may be a word."""
    if not end_time[0].isdigit():
        return False
    start, end = datetime.fromisoformat(start_time), datetime.fromisoformat(end_time)
    return end - datetime.now() < max((end - start) / 2, _MAX_DEFAULT_WARNING_LEAD)


def _run_slurm_command(*command: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"SLURM_TIME_FORMAT": "standard"})
    if result.returncode:
        raise InputError(f"{' '.join(command)} failed: {result.stderr.strip()}")
    return result.stdout


if __name__ == "__main__":
    run_entry_point(main)
