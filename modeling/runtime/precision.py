"""Selection of the device and the compute dtype."""

import torch
from torch import Tensor

from winsum.errors import InputError
from winsum.modeling.runtime import torch_internals

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def select_device(name: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise InputError(f"unknown device '{name}'; use cpu, cuda or cuda:N") from None
    count_devices = getattr(getattr(torch, device.type, None), "device_count", None)
    device_count = count_devices() if count_devices else 0
    if device.type != "cpu" and (device.index or 0) >= device_count:
        raise InputError(f"device '{name}' is not on this machine, which has {device_count} {device.type} devices")
    return device


def select_precision(precision: str, device: torch.device) -> str:
    """Resolves "auto" to a 16-bit format if `device` has native matrix multiplication for it."""
    if precision in DTYPES:
        return precision
    if precision != "auto":
        raise InputError(f"unknown precision '{precision}'; use auto, {', '.join(DTYPES)}")
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and torch_internals.cpu_supports_bf16() else "fp32"


def supports_int8(device: torch.device) -> bool:
    return device.type == "cpu" and torch_internals.cpu_supports_int8()


def upcast_to_fp32(tensor: Tensor) -> Tensor:
    """Leaves float64 unchanged, so that the model can be checked in double precision."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()
