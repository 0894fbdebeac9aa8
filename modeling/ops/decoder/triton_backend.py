"""The decoder on Triton kernels. Weight and encoder-state gradients are a few matrix products after the step loop."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from winsum.modeling.ops import triton_common
from winsum.modeling.ops.decoder.attention_kernels import attention_backward_kernel
from winsum.modeling.ops.decoder.cell_kernels import cell_backward_kernel
from winsum.modeling.ops.decoder.triton_step import CELL_BLOCK, StepBuffers, TritonDecoderStep, get_window_block_size
from winsum.modeling.ops.decoder.types import (
    POINTER_SIZE,
    AttentionContext,
    DecoderOutput,
    DecoderWeights,
    EncoderOutput,
)
from winsum.modeling.settings import ModelSettings

_MAX_WINDOW_TILE_SIZE = 16 * 1024  # window positions times D; the tile must fit in registers

create_decoder_step = TritonDecoderStep


def find_unsupported_reason(first_argument: DecoderWeights | ModelSettings, *other_arguments: Any) -> str | None:
    if isinstance(first_argument, ModelSettings):  # the arguments of `arrange_pointer_keys`
        return _find_unsupported_reason(first_argument, *other_arguments)
    return _find_unsupported_reason(first_argument.settings, first_argument.layer_weights[0])


def _find_unsupported_reason(settings: ModelSettings, tensor: Tensor) -> str | None:
    supported_values = {
        "window": ("guided", "predicted"),
        "score": ("general",),
        "pointer": (True,),
        "decoder_layers": (1,),
    }
    for name, values in supported_values.items():
        if getattr(settings, name) not in values:
            return f"{name} is {getattr(settings, name)}"
    tile_size = get_window_block_size(settings.half_width) * triton.next_power_of_2(2 * settings.hidden_size)
    if tile_size > _MAX_WINDOW_TILE_SIZE:
        return f"half_width {settings.half_width} is too large at hidden_size {settings.hidden_size}"
    return triton_common.find_unsupported_tensor_reason(tensor)


def arrange_pointer_keys(settings: ModelSettings, pointer_keys: Tensor) -> Tensor:
    return pointer_keys.transpose(0, 1)  # the kernels read any row and position strides, in the compute dtype


def decode_sequence(
    weights: DecoderWeights,
    encoder_output: EncoderOutput,
    token_ids: Tensor,
    gate_inputs: Tensor,
    step_sizes: Sequence[int],
    return_alignments: bool = False,
) -> DecoderOutput:
    """Every row takes every step. Ragged inputs are padded, and the padding is removed from the outputs."""
    is_ragged = step_sizes[0] != step_sizes[-1]

    def pad_steps(tensor: Tensor) -> Tensor:
        if is_ragged:
            return pad_sequence(list(tensor.split(step_sizes)), batch_first=True)
        return tensor.contiguous().unflatten(0, (len(step_sizes), -1))

    def concatenate_steps(tensor: Tensor) -> Tensor:
        if is_ragged:
            return torch.cat([rows[:size] for rows, size in zip(tensor, step_sizes, strict=True)])
        return tensor.flatten(0, 1)

    step = TritonDecoderStep(weights)
    buffers = step.allocate_buffers(encoder_output.states, len(step_sizes) + 1, step_sizes[0])
    features, pointer_logits, coverage = _DecodeSequence.apply(
        step,
        encoder_output,
        buffers,
        pad_steps(token_ids),
        pad_steps(gate_inputs),
        encoder_output.final_state,
        encoder_output.states,
        encoder_output.pointer_keys,
        step.layer_weight,
        step.query_weight,
        step.query_bias,
        weights.position_vector,
        weights.coverage_weight,
    )
    alignments = [
        step.create_alignment(StepBuffers(*(buffer[index, :size] for buffer in buffers)))
        for index, size in enumerate(step_sizes if return_alignments else (), start=1)
    ]
    return DecoderOutput(
        concatenate_steps(features), concatenate_steps(pointer_logits), concatenate_steps(coverage), alignments
    )


class _DecodeSequence(torch.autograd.Function):
    """Index 0 of `buffers` is the initial state, and index t + 1 the outputs of step t. Backward overwrites the gates.

    The arguments after `final_state` are tensors of `step` and `encoder_output`, passed to receive their gradients.
    """

    @staticmethod
    def forward(
        ctx: Any,
        step: TritonDecoderStep,
        encoder_output: EncoderOutput,
        buffers: StepBuffers,
        token_ids: Tensor,
        gate_inputs: Tensor,
        final_state: Tensor,
        *_: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        steps = [StepBuffers(*tensors) for tensors in zip(*buffers, strict=True)]
        for tensor in (steps[0].features[:, step.size :], steps[0].coverage, steps[0].match_length, steps[0].generated):
            tensor.zero_()
        steps[0].features[:, : step.size] = final_state
        steps[0].cell.copy_(final_state)
        attention = AttentionContext(encoder_output, beam_count=1)
        for index, outputs in enumerate(steps[1:]):
            step.launch_kernels(attention, list(steps[index][:5]), token_ids[index], gate_inputs[index], outputs)
        ctx.step = step
        ctx.encoder_output = encoder_output
        ctx.buffers = buffers
        return buffers.features[1:], buffers.pointer_logits[1:], buffers.coverage[:-1]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Any, grad_features: Tensor, grad_logits: Tensor, grad_coverage: Tensor
    ) -> tuple[Tensor | None, ...]:
        step, encoder_output, buffers = ctx.step, ctx.encoder_output, ctx.buffers
        del ctx.step, ctx.encoder_output, ctx.buffers
        size = step.size
        step_count, row_count, source_length = grad_logits.shape
        # Aligned with `buffers`: index 0 is the gradient of the initial state.
        grad_features = torch.cat([torch.zeros_like(grad_features[:1]), grad_features])
        grad_coverage = torch.cat([grad_coverage, torch.zeros_like(grad_coverage[:1])])
        grad_logits = grad_logits.clone(memory_format=torch.contiguous_format)
        queries = buffers.queries[1:]
        grad_queries = torch.zeros_like(queries)
        grad_cell = torch.zeros_like(buffers.cell[0])
        grad_position_logits = grad_cell.new_empty(step_count, row_count)
        state_coefficients = queries.new_zeros(row_count, 2 * step_count, source_length)
        attention_arguments = step.collect_attention_arguments(encoder_output)
        for index in reversed(range(step_count)):
            outputs = StepBuffers(*(buffer[index + 1] for buffer in buffers))
            attention_backward_kernel[(row_count,)](
                outputs.queries,
                outputs.match_length,
                outputs.generated,
                outputs.pointer_logits,
                outputs.window,
                grad_features[index + 1],
                grad_logits[index],
                grad_coverage[index],
                grad_coverage[index + 1],
                grad_queries[index],
                grad_position_logits[index],
                state_coefficients,
                index,
                step_count,
                **attention_arguments,
            )
            grad_from_queries = grad_queries[index] @ step.query_weight
            cell_backward_kernel[row_count, triton.cdiv(size, CELL_BLOCK)](
                outputs.gates,
                buffers.cell[index],
                outputs.cell,
                grad_features[index + 1],
                grad_from_queries,
                grad_cell,
                size,
                CELL_BLOCK,
            )
            grad_features[index].addmm_(outputs.gates, step.layer_weight)

        grad_gates = buffers.gates[1:]
        state_vectors = torch.cat([grad_features[1:, :, size:], queries[..., :size]]).transpose(0, 1)
        pointer_queries = queries[..., size : size + POINTER_SIZE].transpose(0, 1)
        grad_keys = queries.new_empty(source_length, row_count, POINTER_SIZE).transpose(0, 1)
        torch.bmm(grad_logits.to(queries.dtype).permute(1, 2, 0), pointer_queries, out=grad_keys)
        grad_position_vector = grad_coverage_weight = None
        if step.weights.position_vector is not None:
            activations = queries[..., size + POINTER_SIZE : 2 * size + POINTER_SIZE].float().tanh()
            grad_position_vector = (grad_position_logits[..., None] * activations).sum((0, 1))[None]
        if step.weights.coverage_weight is not None:
            grad_coverage_weight = (grad_logits * buffers.coverage[:-1]).sum()[None]
        return (
            *[None] * 4,
            grad_gates,
            grad_features[0, :, :size] + grad_cell,
            _compute_states_grad(encoder_output, state_coefficients, state_vectors),
            grad_keys,
            grad_gates.flatten(0, 1).T @ buffers.features[:-1].flatten(0, 1),
            grad_queries.flatten(0, 1).T @ buffers.features[1:].flatten(0, 1)[:, :size],
            grad_queries.sum((0, 1)),
            grad_position_vector,
            grad_coverage_weight,
        )


def _compute_states_grad(encoder_output: EncoderOutput, coefficients: Tensor, vectors: Tensor) -> Tensor:
    """[S, B, D]: for each source, the sum over its rows of `coefficients` [R, 2T, S] times `vectors` [R, 2T, D]."""
    grad_states = torch.empty_like(encoder_output.states)
    batch_size = grad_states.shape[1]
    if len(coefficients) > batch_size:
        rows_by_source = encoder_output.source_index.argsort(stable=True)
        coefficients, vectors = (
            tensor[rows_by_source].reshape(batch_size, -1, tensor.shape[2]) for tensor in (coefficients, vectors)
        )
    torch.bmm(coefficients.mT, vectors, out=grad_states.transpose(0, 1))
    return grad_states
