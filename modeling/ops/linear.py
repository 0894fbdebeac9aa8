"""Linear layers on oneDNN, BLAS or int8 kernels."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from winsum.modeling.ops.deferred_grad import DeferredGradOp
from winsum.modeling.ops.int8 import Int8Linear, is_int8_faster
from winsum.modeling.runtime import torch_internals
from winsum.modeling.runtime.shapes import round_up


def apply_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight.T` in the dtype of `inputs`, for a weight that is used once."""
    return DeferredGradOp(_Linear, weight.to(inputs.dtype))(inputs.flatten(0, -2)).unflatten(0, inputs.shape[:-1])


def prepare_linear(
    weight: Tensor, bias: Tensor | None, dtype: torch.dtype, prepack: bool, int8: bool = False
) -> Callable[[Tensor], Tensor]:
    """Casts `weight` once for many calls of `inputs @ weight.T + bias`. `int8` requires inputs within [-1, 1]."""
    if int8 and is_int8_faster(weight):
        return Int8Linear(weight, bias)
    if bias is None:
        return DeferredGradOp(_Linear, weight.to(dtype), prepack=prepack)
    return DeferredGradOp(_Affine, torch.cat([weight, bias[:, None]], 1).to(dtype), prepack=prepack)


def _can_use_onednn(weight: Tensor) -> bool:
    """On AMD processors oneDNN multiplies fp32 twice as fast as the default BLAS. It also takes prepacked weights."""
    is_eager = type(weight) is Tensor and not torch.compiler.is_exporting()
    return weight.is_cpu and is_eager and torch_internals.onednn_supports_dtype(weight.dtype)


def _run_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.is_mkldnn or (weight.dtype == torch.float32 and _can_use_onednn(weight)):
        return torch_internals.run_onednn_linear(inputs, weight, bias)
    return functional.linear(inputs, weight, bias)


def _concatenate_steps(steps: list[Tensor]) -> Tensor:
    """Concatenates the steps' rows, and pads them with zeros to a bucket size."""
    if len(steps) == 1:
        return steps[0]
    row_count = sum(map(len, steps))
    padding = round_up(row_count, 8, 32) - row_count
    return torch.cat([*steps, steps[0].new_zeros(padding, steps[0].shape[1])] if padding else steps)


class _Linear:
    """[n, in] -> [n, out], for `weight` [out, in]."""

    def __init__(self, weight: Tensor, prepack: bool = False) -> None:
        self.weight = weight
        should_pack = prepack and _can_use_onednn(weight)
        self.packed_weight = torch_internals.pack_onednn_weight(weight) if should_pack else weight

    def forward(self, inputs: Tensor) -> Tensor:
        return _run_linear(inputs, self.packed_weight)

    def compute_input_grad(self, grad_output: Tensor) -> Tensor:
        return _run_linear(grad_output, self.weight.T)

    def compute_shared_grad(self, inputs: list[Tensor], grad_outputs: list[Tensor]) -> Tensor:
        return _run_linear(_concatenate_steps(grad_outputs).T, _concatenate_steps(inputs).T)


class _Affine(_Linear):
    """`_Linear` plus a bias, which is the last column of `weight_and_bias` [out, in + 1]."""

    def __init__(self, weight_and_bias: Tensor, prepack: bool = False) -> None:
        super().__init__(weight_and_bias[:, :-1].contiguous(), prepack)
        self.bias = weight_and_bias[:, -1].contiguous()

    def forward(self, inputs: Tensor) -> Tensor:
        return _run_linear(inputs, self.packed_weight, self.bias)

    def compute_shared_grad(self, inputs: list[Tensor], grad_outputs: list[Tensor]) -> Tensor:
        all_grads = _concatenate_steps(grad_outputs)
        return torch.cat([super().compute_shared_grad(inputs, [all_grads]), all_grads.sum(0)[:, None]], 1)
