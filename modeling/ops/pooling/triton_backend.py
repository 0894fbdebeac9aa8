"""Masked max pooling as one Triton kernel per pass."""

from typing import Any

import torch
import triton
from torch import Tensor

from winsum.modeling.ops import triton_common
from winsum.modeling.ops.pooling.kernels import max_pool_backward_kernel, max_pool_forward_kernel

_CONFIG = {"BLOCK_S": 32, "BLOCK_D": 128}


def find_unsupported_reason(states: Tensor, lengths: Tensor) -> str | None:
    return triton_common.find_unsupported_tensor_reason(states)


def max_pool_states(states: Tensor, lengths: Tensor) -> Tensor:
    return _MaxPool.apply(states.contiguous(), lengths)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, lengths: Tensor) -> Tensor:
        _, batch_size, size = ctx.shape = states.shape
        ctx.grid = batch_size, triton.cdiv(size, _CONFIG["BLOCK_D"])
        output = torch.empty_like(states[0])
        argmax = torch.empty_like(output, dtype=torch.int32)
        max_pool_forward_kernel[ctx.grid](states, lengths, output, argmax, batch_size, size, **_CONFIG)
        ctx.save_for_backward(argmax)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        grad_states = grad_output.new_empty(ctx.shape)
        max_pool_backward_kernel[ctx.grid](
            grad_output.contiguous(), *ctx.saved_tensors, grad_states, *ctx.shape, **_CONFIG
        )
        return grad_states, None
