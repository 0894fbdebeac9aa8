"""Selects a rank's device before the process group exists, and detects GPUs that were allocated but do not work."""

import os
import socket
from collections.abc import Sequence
from pathlib import Path

import msgspec
import torch

from winsum.errors import InputError

_DEVICE_FILE_DIRECTORY = Path("/dev")
_CPU_HINT = "set ACCELERATE_TORCH_DEVICE=cpu to use the CPU"


class DeviceReport(msgspec.Struct):
    host_name: str
    device_type: str
    failure: str | None = None


def get_requested_device() -> str | None:
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1"):  # set by `accelerate launch --cpu`
        return "cpu"
    return os.environ.get("ACCELERATE_TORCH_DEVICE") or None


def probe_device(require_allocated_gpus: bool) -> DeviceReport:
    """With `require_allocated_gpus`, reports a failure if the rank's GPU cannot run a kernel or CUDA is unavailable."""
    host_name = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    requested_device = get_requested_device()
    if requested_device and not requested_device.startswith("cuda"):
        return DeviceReport(host_name, requested_device.partition(":")[0])
    if torch.cuda.is_available():
        return DeviceReport(host_name, "cuda", _run_test_kernel(requested_device) if require_allocated_gpus else None)
    allocation = f"ACCELERATE_TORCH_DEVICE={requested_device}" if requested_device else _find_gpu_allocation()
    if allocation and require_allocated_gpus:
        return DeviceReport(host_name, "cpu", f"GPUs were allocated ({allocation}), but {_explain_missing_cuda()}")
    return DeviceReport(host_name, "cpu")


def validate_device_reports(reports: Sequence[DeviceReport]) -> None:
    """`reports` has one entry per rank, so every rank raises the same error."""
    for rank, report in enumerate(reports):
        if report.failure:
            raise InputError(f"rank {rank} on {report.host_name}: {report.failure}; fix that, or {_CPU_HINT}")
    for rank, report in enumerate(reports):
        if report.device_type != reports[0].device_type:
            raise InputError(
                f"rank 0 on {reports[0].host_name} has a {reports[0].device_type} device, but rank {rank} on "
                f"{report.host_name} has a {report.device_type} device; give every rank a GPU, or {_CPU_HINT}"
            )


def _find_gpu_allocation() -> str | None:
    """Returns the evidence that this process was given GPUs. An empty or negative CUDA_VISIBLE_DEVICES hides them."""
    environment = os.environ
    if (visible_devices := environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        first_device = visible_devices.split(",")[0].strip()
        is_allocated = first_device.isdecimal() or first_device.startswith(("GPU-", "MIG-"))
        return f"CUDA_VISIBLE_DEVICES={visible_devices}" if is_allocated else None
    if "SLURM_JOB_ID" in environment:
        gpu_count = environment.get("SLURM_GPUS_ON_NODE", "0")
        return f"SLURM_GPUS_ON_NODE={gpu_count}" if gpu_count != "0" else None
    # CUDA images set NVIDIA_VISIBLE_DEVICES=all even without a GPU, whereas Kubernetes lists the allocated UUIDs.
    if (container_devices := environment.get("NVIDIA_VISIBLE_DEVICES", "")).startswith(("GPU-", "MIG-")):
        return f"NVIDIA_VISIBLE_DEVICES={container_devices}"
    if "LOCAL_RANK" in environment:  # a multi-process launch on a machine with GPUs
        return next(map(str, _DEVICE_FILE_DIRECTORY.glob("nvidia[0-9]*")), None)
    return None


def _explain_missing_cuda() -> str:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        return f"CUDA is unavailable in torch {torch.__version__}: {_get_first_line(error)}"
    return "CUDA finds no device"


def _run_test_kernel(requested_device: str | None) -> str | None:
    """Returns the failure, such as a busy GPU or a torch build without kernels for it. Selects as Accelerate does."""
    device = requested_device or f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        return f"{device} cannot run a kernel: {_get_first_line(error)}"
    return None


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
