"""The decoder's equations, one row and one step at a time, without dropout."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from winsum.modeling.ops.bilstm.reference import compute_lstm_cell
from winsum.modeling.ops.decoder.types import DecoderOutput, DecoderWeights, EncoderOutput


def decode_sequence(
    weights: DecoderWeights,
    encoder_output: EncoderOutput,
    token_ids: Tensor,
    gate_inputs: Tensor,
    step_sizes: Sequence[int],
    return_alignments: bool = False,
) -> DecoderOutput:
    offsets = np.cumsum([0, *step_sizes])
    outputs: dict[int, tuple[Tensor, ...]] = {}
    for row in range(step_sizes[0]):
        indices = [int(offset) + row for offset, size in zip(offsets, step_sizes, strict=False) if row < size]
        steps = _decode_row(weights, encoder_output, row, token_ids[indices].tolist(), gate_inputs[indices])
        outputs.update(zip(indices, steps, strict=True))
    features, pointer_logits, coverage = map(torch.stack, zip(*map(outputs.get, sorted(outputs)), strict=True))
    settings = weights.settings
    return DecoderOutput(
        features,
        pointer_logits if settings.pointer else pointer_logits[:, :0],
        coverage if settings.coverage else coverage[:, :0],
        [],
    )


def _decode_row(
    weights: DecoderWeights, encoder_output: EncoderOutput, row: int, token_ids: list[int], gate_inputs: Tensor
) -> Iterator[tuple[Tensor, ...]]:
    length = int(encoder_output.lengths[row])
    padding = (0, len(encoder_output.states) - length)
    states = encoder_output.states[:length, encoder_output.source_index[row]]
    keys = encoder_output.keys[:length, encoder_output.source_index[row]]
    hidden = [encoder_output.final_state[row]] * len(weights.layer_weights)
    cells = list(hidden)
    context = torch.zeros_like(hidden[0])
    coverage = states.new_zeros(length)
    for step, first_layer_bias in enumerate(gate_inputs):
        layer_input = context
        for layer, bias in enumerate([first_layer_bias, *weights.layer_biases[1:]]):
            gates = weights.layer_weights[layer] @ torch.cat([layer_input, hidden[layer]]) + bias
            hidden[layer], cells[layer] = compute_lstm_cell(gates, cells[layer], candidate_scale=0.5)
            layer_input = hidden[layer]
        queries = hidden[-1][:0] if weights.query_weight is None else weights.query_weight @ hidden[-1]
        if weights.query_bias is not None:
            queries = queries + weights.query_bias
        query, pointer_query, position_features, cue_weights = queries.split(weights.query_sizes)
        pointer_logits = encoder_output.pointer_keys[row, :length] @ pointer_query
        if weights.settings.pointer:
            cues = _compute_copy_cues(encoder_output.token_ids[row, :length].tolist(), token_ids[: step + 1])
            pointer_logits = pointer_logits + states.new_tensor(cues) @ cue_weights
        if weights.coverage_weight is not None:  # See et al. 2017, eq. 11
            pointer_logits = pointer_logits + weights.coverage_weight * coverage
        if weights.score_vector is not None:  # Bahdanau et al. 2015
            scores = (keys + query).tanh() @ weights.score_vector[0]
        else:  # Luong et al. 2015, section 3.1
            scores = states @ (hidden[-1] if weights.settings.score == "dot" else query)
        context = _compute_attention_weights(weights, scores, pointer_logits.softmax(0), position_features) @ states
        yield (
            torch.cat([hidden[-1], context]),
            functional.pad(pointer_logits, padding, value=-torch.inf),
            functional.pad(coverage, padding),
        )
        coverage = coverage + pointer_logits.softmax(0)


def _compute_copy_cues(source: list[int], summary: list[int]) -> list[list[int]]:
    """[S, 4]: three features of the match length at each position, and whether its token is in `summary`."""
    cues = []
    for position, token_id in enumerate(source):
        match_length = max(
            size
            for size in range(min(position, len(summary)) + 1)
            if source[position - size : position] == summary[len(summary) - size :]
        )
        cues.append([match_length >= 1, match_length >= 2, min(max(match_length - 2, 0), 2), token_id in summary])
    return cues


def _compute_attention_weights(
    weights: DecoderWeights, scores: Tensor, pointer: Tensor, position_features: Tensor
) -> Tensor:
    """Luong et al. 2015, eq. 7 (global), 9 and 10 (local)."""
    window = weights.settings.window
    half_width = weights.settings.half_width
    length = len(scores)
    positions = torch.arange(length).to(scores)
    if window == "global":
        return scores.softmax(0)
    if weights.position_vector is None:  # guided
        attention_mask = (positions - pointer.argmax()).abs() <= half_width
        center = (pointer * positions)[attention_mask].sum() / pointer[attention_mask].sum()
    else:
        fraction = (weights.position_vector[0] @ position_features.tanh()).sigmoid()
        center = (
            length * fraction if window == "predicted" else max(length - 2 * half_width - 1, 0) * fraction + half_width
        )
        attention_mask = (positions - min(int(center.detach()), length - 1)).abs() <= half_width
    gaussian = (-((positions - center) ** 2) / (2 * (half_width / 2) ** 2)).exp()
    if window == "notebook":
        return (scores * gaussian).softmax(0)
    attention_weights = scores.masked_fill(~attention_mask, -torch.inf).softmax(0) * gaussian
    return attention_weights / attention_weights.sum() if window == "guided" else attention_weights
