"""One decoder step in four launches: a matrix product, the LSTM cell, a matrix product and the attention kernel."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn import functional

from winsum.modeling.ops.decoder.attention_kernels import attention_forward_kernel
from winsum.modeling.ops.decoder.cell_kernels import cell_forward_kernel
from winsum.modeling.ops.decoder.types import (
    POINTER_SIZE,
    Alignment,
    AttentionContext,
    CopyState,
    DecoderState,
    DecoderWeights,
    EncoderOutput,
)

CELL_BLOCK = 256
ATTENTION_CONFIG = {"BLOCK_S": 128, "num_warps": 4}
_QUERY_ALIGNMENT = 16


class StepBuffers(NamedTuple):
    """The outputs of a step. Leading dimensions are [n] for one step, or [T, R] for a sequence."""

    features: Tensor  # [..., 2D] [hidden; context]
    cell: Tensor  # [..., D]
    coverage: Tensor  # [..., S], or [..., 0] without coverage
    match_length: Tensor  # [..., S]
    generated: Tensor  # [..., S]
    gates: Tensor  # [..., 4D] activations
    queries: Tensor  # [..., padded query size]
    pointer_logits: Tensor  # [..., S]
    window: Tensor  # [..., 3], see `attention_forward_kernel`
    attention_weights: Tensor  # [..., padded W]


def get_window_block_size(half_width: int) -> int:
    return triton.next_power_of_2(2 * half_width + 1)


class TritonDecoderStep:
    def __init__(self, weights: DecoderWeights, int8: bool = False) -> None:
        assert weights.query_weight is not None and weights.query_bias is not None
        self.weights = weights
        self.size = 2 * weights.settings.hidden_size
        self.half_width = weights.settings.half_width
        # Reorders the columns from [context; hidden] to the order of `features`.
        self.layer_weight = weights.layer_weights[0].to(weights.dtype).roll(self.size, 1)
        padding = -len(weights.query_weight) % _QUERY_ALIGNMENT
        self.query_weight = functional.pad(weights.query_weight.to(weights.dtype), (0, 0, 0, padding))
        self.query_bias = functional.pad(weights.query_bias.to(weights.dtype), (0, padding))

    def bind_attention(self, encoder_output: EncoderOutput, beam_count: int = 1) -> AttentionContext:
        return AttentionContext(encoder_output, beam_count)

    def __call__(
        self, attention: AttentionContext, state: DecoderState, token_ids: Tensor, gate_inputs: Tensor
    ) -> tuple[DecoderState, Alignment]:
        outputs = self.allocate_buffers(attention.encoder_output.states, len(token_ids))
        features = torch.cat([state.hidden[0], state.context], 1)
        previous_state = [tensor.contiguous() for tensor in (features, state.cells[0], *state.copy_state)]
        self.launch_kernels(attention, previous_state, token_ids.contiguous(), gate_inputs.contiguous(), outputs)
        alignment = self.create_alignment(outputs)
        copy_state = CopyState(outputs.coverage[:, None], outputs.match_length[:, None], outputs.generated[:, None])
        hidden = outputs.features[:, : self.size]
        return DecoderState(alignment.context, copy_state, (hidden,), (outputs.cell,)), alignment

    def allocate_buffers(self, states: Tensor, *leading_shape: int) -> StepBuffers:
        def allocate_buffer(size: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return states.new_empty(*leading_shape, size, dtype=dtype)

        source_length = len(states)
        return StepBuffers(
            features=allocate_buffer(2 * self.size, states.dtype),
            cell=allocate_buffer(self.size),
            coverage=allocate_buffer(source_length if self.weights.settings.coverage else 0),
            match_length=allocate_buffer(source_length),
            generated=allocate_buffer(source_length),
            gates=allocate_buffer(4 * self.size, states.dtype),
            queries=allocate_buffer(len(self.query_weight), states.dtype),
            pointer_logits=allocate_buffer(source_length),
            window=allocate_buffer(3),
            attention_weights=allocate_buffer(get_window_block_size(self.half_width)),
        )

    def launch_kernels(
        self,
        attention: AttentionContext,
        previous_state: list[Tensor],
        token_ids: Tensor,
        gate_inputs: Tensor,
        outputs: StepBuffers,
    ) -> None:
        """`previous_state` holds the first five fields of the previous step's `StepBuffers`."""
        features, cell, *copy_state = previous_state
        row_count = len(token_ids)
        torch.mm(features, self.layer_weight.T, out=outputs.gates)
        cell_forward_kernel[row_count, triton.cdiv(self.size, CELL_BLOCK)](
            outputs.gates, gate_inputs, cell, outputs.cell, outputs.features, self.size, CELL_BLOCK
        )
        torch.addmm(self.query_bias, outputs.features[:, : self.size], self.query_weight.T, out=outputs.queries)
        attention_forward_kernel[(row_count,)](
            outputs.queries,
            token_ids,
            *copy_state,
            outputs.coverage,
            outputs.match_length,
            outputs.generated,
            outputs.pointer_logits,
            outputs.window,
            outputs.attention_weights,
            outputs.features,
            attention.encoder_output.token_ids,
            attention.beam_count,
            **self.collect_attention_arguments(attention.encoder_output),
        )

    def collect_attention_arguments(self, encoder_output: EncoderOutput) -> dict[str, Any]:
        """The arguments that the forward and the backward attention kernel share."""
        block_size = triton.next_power_of_2(self.size)
        window_block_size = get_window_block_size(self.half_width)
        return {
            "states_ptr": encoder_output.states,
            "keys_ptr": encoder_output.pointer_keys,
            "source_index_ptr": encoder_output.source_index,
            "lengths_ptr": encoder_output.lengths,
            "position_vector_ptr": self.weights.position_vector,
            "coverage_weight_ptr": self.weights.coverage_weight,
            "source_length": encoder_output.states.shape[0],
            "batch_size": encoder_output.states.shape[1],
            "key_row_stride": encoder_output.pointer_keys.stride(0) // POINTER_SIZE,
            "key_position_stride": encoder_output.pointer_keys.stride(1) // POINTER_SIZE,
            "D": self.size,
            "P": POINTER_SIZE,
            "QUERY_SIZE": len(self.query_weight),
            "CUE_OFFSET": sum(self.weights.query_sizes[:3]),
            "HALF_WIDTH": self.half_width,
            "BLOCK_D": block_size,
            "BLOCK_W": window_block_size,
            "BLOCK_S": ATTENTION_CONFIG["BLOCK_S"],
            "num_warps": max(ATTENTION_CONFIG["num_warps"], block_size * window_block_size // 2048),
        }

    def create_alignment(self, outputs: StepBuffers) -> Alignment:
        offsets = torch.arange(-self.half_width, self.half_width + 1, device=outputs.window.device)
        return Alignment(
            context=outputs.features[:, self.size :],
            weights=outputs.attention_weights[:, : len(offsets)],
            positions=outputs.window[:, :1] + offsets,
            center=outputs.window[:, 1],
            pointer_logits=outputs.pointer_logits[:, None],
        )
