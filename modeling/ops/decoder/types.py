"""The inputs, state and outputs of the decoder operators."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from winsum.modeling.settings import ModelSettings

POINTER_SIZE = 64
COPY_CUE_COUNT = 4


class DecoderWeights(NamedTuple):
    """fp32 weights, which a backend casts to `dtype`."""

    settings: ModelSettings
    dtype: torch.dtype
    training: bool  # enables dropout between layers
    layer_weights: list[Tensor]  # [4D, 2D] on [layer input; hidden state]. The first layer's input is the context.
    layer_biases: list[Tensor]  # [4D]. The first is not read: it is part of `gate_inputs`.
    query_sizes: list[int]  # of the attention query, the pointer query, the position features and the cue weights
    query_weight: Tensor | None  # [sum(query_sizes), D]
    query_bias: Tensor | None  # [sum(query_sizes)]
    score_vector: Tensor | None  # [1, H] v_a of the additive score
    position_vector: Tensor | None  # [1, query_sizes[2]] v_p
    coverage_weight: Tensor | None  # [1]


class EncoderOutput(NamedTuple):
    """`states` and `keys` are addressed through `source_index`, so that `select_rows` copies neither."""

    states: Tensor  # [S, B, D]
    keys: Tensor  # [S, B, H] W_1 m_s for the additive score, else `states`
    source_index: Tensor  # [R] indices into B
    lengths: Tensor  # [R]
    token_ids: Tensor  # [R, S]
    pointer_keys: Tensor  # [R, S, POINTER_SIZE], or [R, S, 0] without a pointer
    final_state: Tensor  # [R, D]
    document_vector: Tensor  # [R, E], or [R, 0] without a document encoder
    gate_bias: Tensor  # [R, 4D] fp32 conditioning bias of the first decoder layer
    output_bias: Tensor  # [R, output size] fp32 conditioning bias of the generator

    def select_rows(self, rows: Tensor) -> "EncoderOutput":
        return EncoderOutput(self.states, self.keys, *(tensor.index_select(0, rows) for tensor in self[2:]))

    def repeat_rows(self, count: int) -> "EncoderOutput":
        """Repeats each row `count` times consecutively. Unlike `select_rows`, its gradient needs no atomics."""
        return EncoderOutput(self.states, self.keys, *(tensor.repeat_interleave(count, 0) for tensor in self[2:]))


class Alignment(NamedTuple):
    """The attention of one step."""

    context: Tensor  # [n, D]
    weights: Tensor  # [n, W]
    positions: Tensor  # [n, W] source positions of `weights`; a position outside the source has weight 0
    center: Tensor  # [n] p_t
    pointer_logits: Tensor  # [n, 1, S]


class CopyState(NamedTuple):
    """Relates each source position to the summary so far. Each tensor is [n, 1, S], or [n, 1, 0] if disabled."""

    coverage: Tensor  # sum of the previous pointer distributions (See et al. 2017, eq. 10)
    match_length: Tensor  # length of the summary suffix that equals the tokens before this position
    generated: Tensor  # 1 if the summary contains this position's token


class DecoderState(NamedTuple):
    context: Tensor  # [n, D]
    copy_state: CopyState
    hidden: tuple[Tensor, ...]  # [n, D] for each layer
    cells: tuple[Tensor, ...]  # [n, D] in fp32, for each layer

    @classmethod
    def from_encoder_output(cls, encoder_output: EncoderOutput, settings: ModelSettings) -> "DecoderState":
        """The state before the first step."""
        hidden = encoder_output.final_state
        cell = hidden.to(encoder_output.gate_bias.dtype)
        coverage, match_length = (
            cell.new_zeros(cell.shape[0], 1, encoder_output.states.shape[0] if enabled else 0)
            for enabled in (settings.coverage, settings.pointer)
        )
        copy_state = CopyState(coverage, match_length, generated=match_length)
        layer_count = settings.decoder_layers
        return cls(torch.zeros_like(hidden), copy_state, (hidden,) * layer_count, (cell,) * layer_count)

    @classmethod
    def from_tensors(cls, tensors: list[Tensor]) -> "DecoderState":
        context, coverage, match_length, generated, *layer_states = tensors
        layer_count = len(layer_states) // 2
        copy_state = CopyState(coverage, match_length, generated)
        return cls(context, copy_state, tuple(layer_states[:layer_count]), tuple(layer_states[layer_count:]))

    def to_tensors(self) -> list[Tensor]:
        return [self.context, *self.copy_state, *self.hidden, *self.cells]

    def select_rows(self, rows: Tensor) -> "DecoderState":
        return DecoderState.from_tensors([tensor.index_select(0, rows) for tensor in self.to_tensors()])

    def take_first_rows(self, row_count: int) -> "DecoderState":
        if row_count == len(self.context):
            return self
        return DecoderState.from_tensors([tensor[:row_count] for tensor in self.to_tensors()])


class DecoderOutput(NamedTuple):
    features: Tensor  # [N, 2D] [top hidden state; context]
    pointer_logits: Tensor  # [N, S], -inf at padding; [N, 0] without a pointer
    coverage: Tensor  # [N, S] before each step; [N, 0] without coverage
    alignments: list[Alignment]  # one per step, if requested


class AttentionContext:
    """An encoder output in which `beam_count` consecutive decoder rows share each source."""

    def __init__(self, encoder_output: EncoderOutput, beam_count: int) -> None:
        self.encoder_output = encoder_output
        self.beam_count = beam_count
        self.token_ids = self.repeat_for_beams(encoder_output.token_ids)

    def repeat_for_beams(self, tensor: Tensor) -> Tensor:
        """[B, ...] -> [B K, ...]."""
        if self.beam_count == 1:
            return tensor
        return tensor[:, None].expand(-1, self.beam_count, *tensor.shape[1:]).flatten(0, 1)


class DecoderStep[Context: AttentionContext](Protocol):
    def bind_attention(self, encoder_output: EncoderOutput, beam_count: int = 1) -> Context: ...

    def __call__(
        self, attention: Context, state: DecoderState, token_ids: Tensor, gate_inputs: Tensor
    ) -> tuple[DecoderState, Alignment]:
        """One step for the first n rows, after `token_ids` [n] with their `gate_inputs` [n, 4D]."""
