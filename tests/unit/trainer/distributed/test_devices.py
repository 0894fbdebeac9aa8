import pytest
import torch

from winsum.errors import InputError
from winsum.trainer.distributed import devices
from winsum.trainer.distributed.devices import DeviceReport, probe_device, validate_device_reports

SLURM_ALLOCATION = {"SLURM_JOB_ID": "1", "SLURM_GPUS_ON_NODE": "4"}


@pytest.fixture(autouse=True)
def machine_with_gpu_device_file(monkeypatch, tmp_path):
    for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", *SLURM_ALLOCATION):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(devices, "_DEVICE_FILE_DIRECTORY", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", raise_cuda_error)


def raise_cuda_error(*_, **__):
    raise RuntimeError("CUDA error: the driver is too old\nmore details")


@pytest.mark.parametrize(
    ("environment", "allocation"),
    [
        (SLURM_ALLOCATION, "SLURM_GPUS_ON_NODE=4"),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, "CUDA_VISIBLE_DEVICES=0,1"),
        ({"CUDA_VISIBLE_DEVICES": "MIG-1f"}, "CUDA_VISIBLE_DEVICES=MIG-1f"),
        ({"NVIDIA_VISIBLE_DEVICES": "GPU-1f"}, "NVIDIA_VISIBLE_DEVICES=GPU-1f"),
        ({"ACCELERATE_TORCH_DEVICE": "cuda:1"}, "ACCELERATE_TORCH_DEVICE=cuda:1"),
        ({"LOCAL_RANK": "0"}, "nvidia0"),
        ({}, None),
        ({"NVIDIA_VISIBLE_DEVICES": "all"}, None),
        ({"SLURM_JOB_ID": "1", "LOCAL_RANK": "0"}, None),
        ({"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, None),
        (SLURM_ALLOCATION | {"CUDA_VISIBLE_DEVICES": ""}, None),
        (SLURM_ALLOCATION | {"CUDA_VISIBLE_DEVICES": "-1,-1"}, None),
        (SLURM_ALLOCATION | {"CUDA_VISIBLE_DEVICES": "0", "ACCELERATE_TORCH_DEVICE": "cpu"}, None),
        (SLURM_ALLOCATION | {"ACCELERATE_USE_CPU": "True"}, None),
    ],
)
def test_missing_cuda_is_a_failure_only_if_gpus_are_allocated_and_not_hidden(monkeypatch, environment, allocation):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    report = probe_device(require_allocated_gpus=True)
    assert report.device_type == "cpu"
    if allocation:
        assert allocation in report.failure and report.failure.endswith("the driver is too old")
    else:
        assert report.failure is None
    assert probe_device(require_allocated_gpus=False).failure is None


def test_gpu_that_cannot_run_a_kernel_is_a_failure(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch, "ones", raise_cuda_error)
    assert probe_device(require_allocated_gpus=True).failure.startswith("cuda:3 cannot run a kernel: CUDA error")


def test_ranks_with_different_device_types_are_rejected():
    validate_device_reports([DeviceReport("a", "cuda"), DeviceReport("b", "cuda")])
    with pytest.raises(InputError, match="rank 0 on a has a cuda device, but rank 1 on b has a cpu device"):
        validate_device_reports([DeviceReport("a", "cuda"), DeviceReport("b", "cpu")])
