"""Ancestral sampling of summaries."""

import torch
from torch import Tensor
from torch.nn import functional

from winsum.modeling.batch import PAD_PACKED_ID
from winsum.modeling.layers.step_decoder import StepDecoder
from winsum.modeling.ops.decoder.types import EncoderOutput
from winsum.modeling.runtime.rng import sample_uniform
from winsum.modeling.runtime.shapes import round_up
from winsum.modeling.text.token_ids import END_ID, FIRST_TEXT_TOKEN_ID, FORM_COUNT, START_ID

BLOCK_SIZE = 64


def sample_categorical(weights: Tensor) -> Tensor:
    """[n, V] -> [n] indices in proportion to `weights`. Sampling a block, then an index in it, shortens the cumsum."""
    vocab_size = weights.shape[1]
    if padding := -vocab_size % BLOCK_SIZE:
        weights = functional.pad(weights, (0, padding))
    blocks = weights.unflatten(1, (-1, BLOCK_SIZE))
    block_index = _sample_inverse_cdf(blocks.sum(-1))
    rows = torch.arange(len(block_index), device=block_index.device)
    indices = block_index * BLOCK_SIZE + _sample_inverse_cdf(blocks[rows, block_index])
    return indices.clamp(max=vocab_size - 1)  # the rounding of a parallel cumsum can select the padding


def _sample_inverse_cdf(weights: Tensor) -> Tensor:
    cumulative = weights.float().cumsum(-1)
    threshold = (1 - sample_uniform((len(weights), 1), weights.device)) * cumulative[:, -1:]
    return (cumulative < threshold).sum(-1)


def sample_summaries(
    decoder: StepDecoder,
    encoder_output: EncoderOutput,
    sample_count: int,
    max_length: int,
    min_probability: float,
    static_shapes: bool = False,
) -> tuple[Tensor, Tensor]:
    """`sample_count` consecutive summaries per source, as packed ids [R, max_length], and their log-probabilities [R].

    Rows are padded after the end token. Tokens below `min_probability` are never sampled. With `static_shapes`, all
    rows take all steps and the host never synchronizes; otherwise finished rows are dropped.
    """
    encoder_output = encoder_output.repeat_rows(sample_count)
    rows = torch.arange(len(encoder_output.lengths), device=encoder_output.lengths.device)
    samples = rows.new_full((len(rows), max_length), PAD_PACKED_ID)
    token_probs = torch.ones_like(samples, dtype=torch.float32)
    packed_ids = torch.full_like(rows, START_ID * FORM_COUNT)
    is_active = torch.ones_like(rows, dtype=torch.bool)
    state = decoder.create_initial_state(encoder_output)
    attention = decoder.bind_attention(encoder_output)
    for step in range(max_length):
        state, probabilities, form_logits = decoder(attention, state, packed_ids)
        token_ids = sample_categorical(torch.threshold(probabilities, min_probability, 0))
        is_text = token_ids >= FIRST_TEXT_TOKEN_ID
        token_ids = torch.where(is_text, token_ids, END_ID)  # all-zero weights give index 0
        packed_ids = torch.where(
            is_text, decoder.generator.pack_with_best_form(form_logits, token_ids), END_ID * FORM_COUNT
        )
        samples[:, step].index_copy_(0, rows, packed_ids * is_active)
        token_probs[:, step].index_copy_(0, rows, probabilities.gather(1, token_ids[:, None])[:, 0].float())
        is_active = is_active & is_text
        if static_shapes:
            continue
        if not (active_count := int(is_active.sum())):
            break
        if round_up(active_count, 2) < len(rows):
            retained_indices = (~is_active).argsort(stable=True)[: round_up(active_count, 2)]
            rows = rows[retained_indices]
            is_active = is_active[retained_indices]
            packed_ids = packed_ids[retained_indices]
            state = state.select_rows(retained_indices)
            encoder_output = encoder_output.select_rows(retained_indices)
            attention = decoder.bind_attention(encoder_output)
    return samples, (token_probs.clamp(min=1e-30).log() * (samples != PAD_PACKED_ID)).sum(1)
