"""The BiLSTM on cuDNN or oneDNN.

Packed sequences would bypass the fused LSTM kernels and have no static shape. Instead, each row is reversed within its
length for the backward direction, so that both directions reach the padding last.
"""

from typing import Any

import torch
from torch import Tensor

from winsum.modeling.ops.bilstm import LstmWeights
from winsum.modeling.runtime import torch_internals

# oneDNN's workspace is about 1 MB per position. Longer chunks fragment the heap and miss the cache.
_CPU_CHUNK_LENGTH = 128
_MIN_CUDNN_VERSION_FOR_BF16 = 91300  # older versions silently run a bf16 LSTM as a loop over positions


def run_bilstm(inputs: Tensor, lengths: Tensor, forward: LstmWeights, backward: LstmWeights) -> tuple[Tensor, Tensor]:
    source_length, batch_size, _ = inputs.shape
    position = torch.arange(source_length, device=lengths.device)[:, None]
    row = torch.arange(batch_size, device=lengths.device)
    reverse_index = (torch.where(position < lengths, lengths - 1 - position, position) * batch_size + row).flatten()
    reversed_inputs = _ReverseRows.apply(inputs, reverse_index)
    return _ConcatenateDirections.apply(_run_lstm(inputs, forward), _run_lstm(reversed_inputs, backward), reverse_index)


def _run_lstm(inputs: Tensor, weights: LstmWeights) -> Tensor:
    """[S, B, in] -> [S, B, H]."""
    is_cuda_bf16 = inputs.is_cuda and inputs.dtype == torch.bfloat16
    if is_cuda_bf16 and (torch.backends.cudnn.version() or 0) < _MIN_CUDNN_VERSION_FOR_BF16:
        return _run_lstm(inputs.float(), weights).to(inputs.dtype)
    cast_weights = [weight.to(inputs.dtype) for weight in (*weights, torch.zeros_like(weights.bias))]
    if inputs.is_cuda:  # cuDNN reads the weights from one buffer, and otherwise warns and repacks them
        parts = torch.cat([weight.flatten() for weight in cast_weights]).split(
            [weight.numel() for weight in cast_weights]
        )
        cast_weights = [part.view_as(weight) for part, weight in zip(parts, cast_weights, strict=True)]
    hidden = cell = inputs.new_zeros(1, inputs.shape[1], weights.recurrent_weight.shape[1])
    outputs = []
    for chunk in inputs.split(_CPU_CHUNK_LENGTH if inputs.is_cpu else len(inputs)):
        output, hidden, cell = torch_internals.run_fused_lstm(chunk, hidden, cell, cast_weights)
        outputs.append(output)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _reverse_rows(tensor: Tensor, reverse_index: Tensor) -> Tensor:
    return tensor.flatten(0, 1).index_select(0, reverse_index).view(tensor.shape)


class _ReverseRows(torch.autograd.Function):
    """The permutation is its own inverse, so the gradient is a gather, which is faster than autograd's scatter."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, reverse_index: Tensor) -> Tensor:
        ctx.reverse_index = reverse_index
        return _reverse_rows(tensor, reverse_index)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return _reverse_rows(grad_output, ctx.reverse_index), None


class _ConcatenateDirections(torch.autograd.Function):
    """Returns the states and the final states. Autograd's backward would copy the gradient four times."""

    @staticmethod
    def forward(ctx: Any, forward: Tensor, backward: Tensor, reverse_index: Tensor) -> tuple[Tensor, Tensor]:
        ctx.reverse_index = reverse_index
        ctx.final_index = reverse_index[: forward.shape[1]]
        final_states = [states.flatten(0, 1).index_select(0, ctx.final_index) for states in (forward, backward)]
        return torch.cat([forward, _reverse_rows(backward, reverse_index)], -1), torch.cat(final_states, -1)

    @staticmethod
    def backward(ctx: Any, grad_states: Tensor, grad_final_states: Tensor) -> tuple[Tensor, Tensor, None]:
        grad_forward, grad_backward = grad_states.chunk(2, -1)
        grad_forward = grad_forward.clone(memory_format=torch.contiguous_format)
        grad_backward = _reverse_rows(grad_backward, ctx.reverse_index)
        for grad, grad_final in zip((grad_forward, grad_backward), grad_final_states.chunk(2, -1), strict=True):
            flat_grad = grad.flatten(0, 1)
            flat_grad.index_copy_(0, ctx.final_index, flat_grad.index_select(0, ctx.final_index) + grad_final)
        return grad_forward, grad_backward, None
