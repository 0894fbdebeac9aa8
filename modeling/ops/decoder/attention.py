"""The pointer, and local and global attention (Luong et al. 2015, sections 3.2 and 3.1), for the torch backend."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

from winsum.modeling.ops.decoder.types import Alignment, AttentionContext, CopyState, DecoderWeights, EncoderOutput
from winsum.modeling.ops.decoder.window_kernel import WINDOW_KERNELS, compute_scores, locate_window
from winsum.modeling.ops.deferred_grad import BatchedMatmul, DeferredGradOp, RowGather
from winsum.modeling.runtime.precision import upcast_to_fp32
from winsum.modeling.runtime.shapes import take_first_rows
from winsum.modeling.runtime.torchscript import ScriptKernel


def _update_copy_cues(
    left_token_ids: Tensor, token_ids: Tensor, last_token_id: Tensor, left_match_length: Tensor, generated: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`match_length` and `generated` of a `CopyState` after `last_token_id`, and the copy cues [n, 4, S].

    The cues let the pointer continue a copied span, which it learns slowly from the keys alone. The `left_` arguments
    are shifted right by one position.
    """
    match_length = (left_token_ids == last_token_id).type_as(left_match_length) * (left_match_length + 1)
    generated = torch.max(generated, (token_ids == last_token_id).type_as(generated))
    cues = [match_length.clamp(0, 1), (match_length - 1).clamp(0, 1), (match_length - 2).clamp(0, 2), generated]
    return match_length, generated, torch.cat(cues, 1)


update_copy_cues = ScriptKernel(_update_copy_cues)


class BoundAttention(AttentionContext, ABC):
    """Attention over one encoder output."""

    def __init__(self, weights: DecoderWeights, encoder_output: EncoderOutput, beam_count: int) -> None:
        super().__init__(encoder_output, beam_count)
        states = encoder_output.states
        self.weights = weights
        self.settings = weights.settings
        self.dtype = states.dtype
        self.sigma = self.settings.half_width / 2
        position_dtype = encoder_output.gate_bias.dtype  # at least fp32: bf16 rounds position 257 to 256
        self.lengths = self.repeat_for_beams(encoder_output.lengths)[:, None, None].to(position_dtype)
        self.all_positions = torch.arange(states.shape[0], device=states.device).to(position_dtype)
        self.attention_mask = torch.where(self.all_positions < self.lengths, 0.0, -torch.inf).to(position_dtype)
        self.score_vector = None if weights.score_vector is None else weights.score_vector[0].to(position_dtype)
        self.left_token_ids = functional.pad(self.token_ids[:, None, :-1], (1, 0), value=-1)
        self.score_pointer_keys = (
            DeferredGradOp(BatchedMatmul, upcast_to_fp32(encoder_output.pointer_keys).mT)
            if self.settings.pointer
            else None
        )

    def __call__(
        self, hidden: Tensor, queries: Tensor, copy_state: CopyState, last_token_ids: Tensor
    ) -> tuple[Alignment, CopyState]:
        """Attends for the first n rows, from h_t [n, D], its projections `queries` and `last_token_ids` [n]."""
        row_count = hidden.shape[0]
        coverage, match_length, generated = copy_state
        query, pointer_query, position_features, cue_weights = _split_queries(
            queries.unsqueeze(1), self.weights.query_sizes
        )
        if self.settings.score == "dot":
            query = upcast_to_fp32(hidden).unsqueeze(1)
        pointer_logits = pointer_query  # [n, 1, 0] without a pointer
        if self.score_pointer_keys is not None:
            match_length, generated, cues = update_copy_cues(
                take_first_rows(self.left_token_ids, row_count),
                take_first_rows(self.token_ids, row_count)[:, None],
                last_token_ids[:, None, None],
                match_length.roll(1, 2),
                generated,
            )
            key_scores = self.ungroup_beams(self.score_pointer_keys(self.group_beams(pointer_query)))
            masked_scores = key_scores + take_first_rows(self.attention_mask, row_count)
            pointer_logits = torch.baddbmm(masked_scores, cue_weights, cues)
            if self.weights.coverage_weight is not None:  # See et al. 2017, eq. 10-11
                pointer_logits = torch.addcmul(pointer_logits, self.weights.coverage_weight, coverage)
                coverage = coverage + pointer_logits.softmax(-1)
        context, weights, positions, center = self.compute_context(query, pointer_logits, position_features)
        alignment = Alignment(
            context.squeeze(1).to(self.dtype),
            weights.squeeze(1),
            positions.squeeze(1),
            center.flatten(),
            pointer_logits,
        )
        return alignment, CopyState(coverage, match_length, generated)

    @abstractmethod
    def compute_context(
        self, query: Tensor, pointer_logits: Tensor, position_features: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The context, the attention weights, their positions and p_t. All arguments and results are [n, 1, ...]."""

    def predict_position_fraction(self, position_features: Tensor) -> Tensor:
        """sigmoid(v_p . tanh(W_p h_t)) (Luong et al. 2015, eq. 9)."""
        assert self.weights.position_vector is not None
        return torch.sigmoid(torch.tanh(position_features) @ self.weights.position_vector.T.to(position_features.dtype))

    def group_beams(self, tensor: Tensor) -> Tensor:
        """[B K, 1, d] -> [B, K, d]."""
        return tensor if self.beam_count == 1 else tensor.reshape(-1, self.beam_count, tensor.shape[-1])

    def ungroup_beams(self, tensor: Tensor) -> Tensor:
        """[B, K, d] -> [B K, 1, d]."""
        return tensor if self.beam_count == 1 else tensor.reshape(-1, 1, tensor.shape[-1])


class LocalAttention(BoundAttention):
    """Reads 2 `half_width` + 1 positions around the pointer's argmax (`guided`) or a predicted p_t (`predicted`)."""

    def __init__(self, weights: DecoderWeights, encoder_output: EncoderOutput, beam_count: int) -> None:
        super().__init__(weights, encoder_output, beam_count)
        states = encoder_output.states
        half_width = self.settings.half_width
        self.source_index = self.repeat_for_beams(encoder_output.source_index)[:, None, None]
        self.last_position = self.source_index.new_full((1,), states.shape[0] - 1)
        self.batch_size = self.source_index.new_full((1,), states.shape[1])
        self.offsets = torch.arange(-half_width, half_width + 1, device=states.device)
        self.gather_states = DeferredGradOp(RowGather, states.flatten(0, 1))
        self.gather_keys = (
            None if self.score_vector is None else DeferredGradOp(RowGather, encoder_output.keys.flatten(0, 1))
        )

    def compute_context(
        self, query: Tensor, pointer_logits: Tensor, position_features: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        row_count = query.shape[0]
        lengths = take_first_rows(self.lengths, row_count)
        layout = self.offsets, self.last_position, take_first_rows(self.source_index, row_count), self.batch_size
        if self.settings.window == "guided":
            peak = pointer_logits.argmax(-1, keepdim=True)
            positions, clamped, flat_index, attention_mask = locate_window(peak, *layout, lengths)
            center = torch.bmm((pointer_logits.gather(2, clamped) + attention_mask).softmax(-1), positions.mT)
        else:
            center = lengths * self.predict_position_fraction(position_features)  # eq. 9
            peak = torch.minimum(center.detach().nan_to_num(), lengths - 1).long()
            positions, _, flat_index, _ = locate_window(peak, *layout, lengths)
        states = self.gather_states(flat_index.flatten()).unflatten(0, (row_count, len(self.offsets)))
        keys = states
        if self.gather_keys is not None:
            keys = self.gather_keys(flat_index.flatten()).unflatten(0, states.shape[:2])
        scores = compute_scores(query, keys, self.score_vector)
        weights = WINDOW_KERNELS[self.settings.window](scores, positions, center, lengths, self.sigma)
        return torch.bmm(weights, states), weights, positions, center


class GlobalAttention(BoundAttention):
    """Reads every position. The `notebook` window also multiplies the scores by a Gaussian around a predicted p_t."""

    def __init__(self, weights: DecoderWeights, encoder_output: EncoderOutput, beam_count: int) -> None:
        super().__init__(weights, encoder_output, beam_count)
        states = encoder_output.states.transpose(0, 1).index_select(0, encoder_output.source_index)
        self.sum_weighted_states = DeferredGradOp(BatchedMatmul, states)
        if self.score_vector is None:
            self.score_states = DeferredGradOp(BatchedMatmul, states.mT)
        else:
            self.keys = upcast_to_fp32(encoder_output.keys.transpose(0, 1).index_select(0, encoder_output.source_index))

    def compute_context(
        self, query: Tensor, pointer_logits: Tensor, position_features: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        row_count = query.shape[0]
        half_width = self.settings.half_width
        positions = self.all_positions.expand(row_count, 1, -1)
        scores = self.ungroup_beams(self._score_all_positions(self.group_beams(query)))
        if self.settings.window == "notebook":
            lengths = take_first_rows(self.lengths, row_count)
            center_range = (lengths - 2 * half_width - 1).clamp(min=0)
            center = center_range * self.predict_position_fraction(position_features) + half_width
            weights = WINDOW_KERNELS["notebook"](scores, positions, center, lengths, self.sigma)
        else:
            weights = (scores + take_first_rows(self.attention_mask, row_count)).softmax(-1)  # eq. 7
            center = weights.detach() @ self.all_positions
        context = self.ungroup_beams(self.sum_weighted_states(self.group_beams(weights.to(self.dtype))))
        return context, weights, positions, center

    def _score_all_positions(self, query: Tensor) -> Tensor:
        if self.score_vector is None:
            return upcast_to_fp32(self.score_states(query.to(self.dtype)))
        return compute_scores(query, take_first_rows(self.keys, query.shape[0]), self.score_vector)


def _split_queries(queries: Tensor, sizes: list[int]) -> list[Tensor]:
    """`queries.split(sizes, 2)`, with the empty parts detached, so that they add no autograd nodes."""
    parts = iter(queries.split([size for size in sizes if size], 2) if any(sizes) else ())
    return [next(parts) if size else queries.detach()[..., :0] for size in sizes]
