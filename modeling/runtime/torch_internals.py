"""Every call of a private torch API. `tests/unit/modeling/runtime/test_torch_internals.py` checks each one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def cpu_supports_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def cpu_supports_int8() -> bool:
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()


def cpu_supports_vnni() -> bool:
    return torch.cpu._is_vnni_supported()


def onednn_supports_dtype(dtype: torch.dtype) -> bool:
    return torch.backends.mkldnn.is_available() and (
        dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


def pack_onednn_weight(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, 64)


def run_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias`, for a dense or a packed `weight`."""
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def pack_int8_weight(weight: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_prepack(weight, None)


def run_int8_linear(
    inputs: Tensor, packed_weight: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`(inputs - 128) / 127 @ (weight * scales).T + bias`, for uint8 `inputs`."""
    zero_points = torch.zeros(len(scales), dtype=torch.int64)
    return torch.ops.onednn.qlinear_pointwise(
        inputs, 1 / 127, 128, packed_weight, scales, zero_points, bias, 1.0, 0, dtype, "none", [], ""
    )


def run_fused_lstm(
    inputs: Tensor, hidden: Tensor, cell: Tensor, weights: list[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """The functional form of `nn.LSTM`, for one layer and one direction."""
    return torch.lstm(inputs, (hidden, cell), weights, True, 1, 0.0, torch.is_grad_enabled(), False, False)


def call_script_function(function: Any, arguments: Sequence[Any], optimize: bool) -> Any:
    with torch.jit.optimized_execution(optimize):
        return function(*arguments)


def clear_cublas_workspaces() -> None:
    """Around a capture, puts cuBLAS's workspace in the graph's pool, where evicting another graph cannot free it."""
    torch._C._cuda_clearCublasWorkspaces()


def foreach_norm(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tuple(tensors)))


def foreach_copy_(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(tuple(destinations), tuple(sources))


def foreach_div_(tensors: Sequence[Tensor], divisors: Tensor) -> None:
    torch._foreach_div_(tuple(tensors), divisors.unbind())


def foreach_lerp_(tensors: Sequence[Tensor], ends: Sequence[Tensor], weight: float) -> None:
    torch._foreach_lerp_(tuple(tensors), tuple(ends), weight)


def step_fused_adam(optimizer: Any, grad_divisor: Tensor | None, skip: Tensor) -> None:
    """Steps on the gradients divided by `grad_divisor`, unless `skip` is true. Neither causes a device sync."""
    optimizer.grad_scale = grad_divisor
    optimizer.found_inf = skip.float()
    optimizer.step()
