"""The BiLSTM as one input projection and Triton kernels for the recurrence."""

from collections.abc import Iterable
from typing import Any

import torch
import triton
from torch import Tensor
from torch.nn import functional

from winsum.modeling.ops import triton_common
from winsum.modeling.ops.bilstm import LstmWeights, persistent_kernels, stepwise_kernels

PERSISTENT_FORWARD_CONFIG = {"BLOCK_ROWS": 16, "TRANSPOSED": False, "num_warps": 8, "num_stages": 1}
PERSISTENT_BACKWARD_CONFIG = {"BLOCK_ROWS": 16, "TRANSPOSED": False, "num_warps": 8, "num_stages": 1}
STEP_FORWARD_CONFIG = {"BLOCK_ROWS": 64, "BLOCK_UNITS": 32, "BLOCK_K": 64, "num_warps": 8, "num_stages": 3}
STEP_BACKWARD_CONFIG = {"BLOCK_ROWS": 64, "BLOCK_UNITS": 32, "BLOCK_K": 128, "num_warps": 4, "num_stages": 3}
# fp32 products run on FMA units with their operands in registers, which limits the tile size.
FP32_STEP_CONFIG = {"BLOCK_ROWS": 32, "BLOCK_UNITS": 32, "BLOCK_K": 16, "num_warps": 8, "num_stages": 2}
_MAX_PERSISTENT_SIZES = {2: 128, 4: 16}  # hidden size, by bytes per element
_ACTIVATION_TILE_BYTES = 24 * 1024  # of shared memory, besides the weight
_STEPWISE_SIZE_MULTIPLE = 64


def find_unsupported_reason(inputs: Tensor, *_: object) -> str | None:
    return triton_common.find_unsupported_tensor_reason(inputs)


def run_bilstm(inputs: Tensor, lengths: Tensor, forward: LstmWeights, backward: LstmWeights) -> tuple[Tensor, Tensor]:
    hidden_size = forward.recurrent_weight.shape[1]
    padded_size = max(16, triton.next_power_of_2(hidden_size))
    weight_bytes = 4 * padded_size**2 * inputs.element_size()
    is_persistent = padded_size <= _MAX_PERSISTENT_SIZES[inputs.element_size()] and (
        weight_bytes + _ACTIVATION_TILE_BYTES <= triton_common.get_shared_memory_bytes(inputs.device)
    )
    if not is_persistent:
        padded_size = triton.cdiv(hidden_size, _STEPWISE_SIZE_MULTIPLE) * _STEPWISE_SIZE_MULTIPLE
    input_weight, recurrent_weight, bias = (
        torch.cat(pair).to(inputs.dtype).view(8, hidden_size, -1) for pair in zip(forward, backward, strict=True)
    )
    if padding := padded_size - hidden_size:  # a unit with zero weights has a zero state
        input_weight = functional.pad(input_weight, (0, 0, 0, padding))
        recurrent_weight = functional.pad(recurrent_weight, (0, padding, 0, padding))
        bias = functional.pad(bias, (0, 0, 0, padding))
    states, final_state = _BiLSTM.apply(
        inputs, lengths, input_weight.flatten(0, 1), recurrent_weight, bias.flatten(), is_persistent
    )
    if padding:
        states, final_state = (
            tensor.unflatten(-1, (2, padded_size))[..., :hidden_size].flatten(-2) for tensor in (states, final_state)
        )
    return states, final_state


def _launch_recurrence(
    kernel: Any, config: dict[str, Any], tensors: list[Tensor], states: Tensor, steps: Iterable[int] | None = None
) -> None:
    """Launches a persistent `kernel` once, or a stepwise `kernel` for each of `steps`."""
    source_length, batch_size, state_size = states.shape
    constants = {"H": state_size // 2, "APPROXIMATE": triton_common.can_approximate_tanh(states.dtype)}
    if steps is None:
        grid = triton.cdiv(batch_size, config["BLOCK_ROWS"]), 2
        kernel[grid](*tensors, source_length, batch_size, **constants, **config)
        return
    config = FP32_STEP_CONFIG if states.dtype == torch.float32 else config
    step_grid = triton.cdiv(batch_size, config["BLOCK_ROWS"]), state_size // 2 // config["BLOCK_UNITS"], 2
    for step in steps:
        kernel[step_grid](*tensors, step, source_length, batch_size, **constants, **config)


class _BiLSTM(torch.autograd.Function):
    """`input_weight` is [8H, in], `recurrent_weight` [8, H, H], `bias` [8H]. Backward overwrites its saved gates."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        lengths: Tensor,
        input_weight: Tensor,
        recurrent_weight: Tensor,
        bias: Tensor,
        is_persistent: bool,
    ) -> tuple[Tensor, Tensor]:
        source_length, batch_size, _ = inputs.shape
        gates = torch.addmm(bias, inputs.flatten(0, 1), input_weight.T)
        states = inputs.new_empty(source_length, batch_size, 2 * recurrent_weight.shape[2])
        final_state = torch.empty_like(states[0])
        # The persistent kernel carries the cell in fp32 registers, and saves it only for the backward pass.
        cells = torch.empty_like(states, dtype=states.dtype if is_persistent else torch.float32)
        tensors = [gates, recurrent_weight, lengths, states, cells, final_state]
        if is_persistent:
            _launch_recurrence(persistent_kernels.bilstm_forward_kernel, PERSISTENT_FORWARD_CONFIG, tensors, states)
        else:
            kernel = stepwise_kernels.bilstm_step_forward_kernel
            _launch_recurrence(kernel, STEP_FORWARD_CONFIG, tensors, states, range(source_length))
        ctx.is_persistent = is_persistent
        ctx.save_for_backward(inputs, lengths, input_weight, recurrent_weight, gates, states, cells)
        return states, final_state

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_states: Tensor, grad_final_state: Tensor) -> tuple[Tensor | None, ...]:
        inputs, lengths, input_weight, recurrent_weight, gates, states, cells = ctx.saved_tensors
        source_length, batch_size, _ = inputs.shape
        tensors = [gates, recurrent_weight, lengths, cells, grad_states.contiguous(), grad_final_state.contiguous()]
        if ctx.is_persistent:
            _launch_recurrence(persistent_kernels.bilstm_backward_kernel, PERSISTENT_BACKWARD_CONFIG, tensors, states)
        else:
            kernel = stepwise_kernels.bilstm_step_backward_kernel
            tensors.append(torch.zeros_like(cells[0]))
            _launch_recurrence(kernel, STEP_BACKWARD_CONFIG, tensors, states, reversed(range(source_length)))
        grad_gates = gates
        grad_forward, grad_backward = grad_gates.chunk(2, 1)
        forward_states, backward_states = states.flatten(0, 1).chunk(2, 1)
        shifted_count = (source_length - 1) * batch_size
        grad_recurrent_weight = torch.empty_like(recurrent_weight)
        forward_output, backward_output = grad_recurrent_weight.flatten(0, 1).chunk(2)
        torch.mm(grad_forward[batch_size:].T, forward_states[:shifted_count], out=forward_output)
        torch.mm(grad_backward[:shifted_count].T, backward_states[batch_size:], out=backward_output)
        grad_inputs = (grad_gates @ input_weight).view_as(inputs)
        return grad_inputs, None, grad_gates.T @ inputs.flatten(0, 1), grad_recurrent_weight, grad_gates.sum(0), None
