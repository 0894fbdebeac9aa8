"""Data augmentation: word dropout, subword dropout, and span masking for denoising pretraining."""

from collections.abc import Sequence

import numpy as np

from winsum.data_tools.batching.counter_rng import CounterRng
from winsum.modeling.text.casing import CASE_COUNT, UPPER
from winsum.modeling.text.token_ids import FORM_COUNT, UNKNOWN_ID, RaggedIds
from winsum.modeling.text.tokenizer import Tokenizer

MASK_PACKED_ID = UNKNOWN_ID * FORM_COUNT  # the tokenizer never emits UNKNOWN_ID, so it can serve as the mask token
_MAX_MASKED_SOURCE_LENGTH = 40
# `CounterRng` streams. The training stage uses stream 0.
_WORD_DROPOUT_STREAM = 1
_SUBWORD_DROPOUT_STREAM = 2


class TokenAugmenter:
    """Word dropout removes source words. Subword dropout splits tokens in two, which trains copying of rare words."""

    def __init__(self, tokenizer: Tokenizer, word_dropout: float, subword_dropout: float) -> None:
        self.word_dropout = word_dropout
        self.subword_dropout = subword_dropout
        self._is_word_start = tokenizer.is_word_start
        self._token_splits = tokenizer.compute_token_splits()

    def __call__(
        self, sources: Sequence[np.ndarray], targets: Sequence[np.ndarray], rng: CounterRng, max_source_length: int
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Returns the augmented rows of packed ids. Each source has from 1 to `max_source_length` tokens."""
        source_ids = RaggedIds.from_rows(sources)
        target_ids = RaggedIds.from_rows(targets)
        if self.word_dropout:
            source_ids = self._drop_words(source_ids, rng)
        if self.subword_dropout:
            # The token id is the counter, so all its occurrences in a source and its target are split or none is.
            # The target therefore stays copyable.
            token_ids = source_ids.packed_ids // FORM_COUNT
            samples = rng.sample_uniform(_SUBWORD_DROPOUT_STREAM, source_ids.row_indices, token_ids)
            source_mask = samples < self.subword_dropout
            split_keys = self._compute_row_token_keys(source_ids)[source_mask]
            target_ids = self._split_tokens(target_ids, np.isin(self._compute_row_token_keys(target_ids), split_keys))
            source_ids = self._split_tokens(source_ids, source_mask)
        return [row[:max_source_length] for row in source_ids.get_rows()], target_ids.get_rows()

    def _drop_words(self, sources: RaggedIds, rng: CounterRng) -> RaggedIds:
        """A row that would lose all of its words is left unchanged."""
        row_starts = sources.offsets[:-1]
        row_indices = sources.row_indices
        is_word_start = self._is_word_start[sources.packed_ids // FORM_COUNT]
        is_word_start[row_starts] = True
        word_indices = is_word_start.cumsum()
        word_indices_in_row = word_indices - word_indices[row_starts][row_indices]
        keep_mask = rng.sample_uniform(_WORD_DROPOUT_STREAM, row_indices, word_indices_in_row) >= self.word_dropout
        return sources.repeat_tokens(keep_mask | ~np.logical_or.reduceat(keep_mask, row_starts)[row_indices])

    def _compute_row_token_keys(self, rows: RaggedIds) -> np.ndarray:
        """Returns [N] integers that are equal if both the row index and the token id are."""
        return rows.row_indices * len(self._token_splits) + rows.packed_ids // FORM_COUNT

    def _split_tokens(self, rows: RaggedIds, split_mask: np.ndarray) -> RaggedIds:
        """Replaces each token in `split_mask` [N] by two. The first keeps the surface form, the second only UPPER."""
        splits = self._token_splits[rows.packed_ids // FORM_COUNT]
        forms = rows.packed_ids % FORM_COUNT
        split_mask = split_mask & (splits[:, 0] > 0)
        split_rows = rows.repeat_tokens(1 + split_mask)
        second_indices = np.cumsum(1 + split_mask)[split_mask] - 1
        second_forms = UPPER * (forms % CASE_COUNT == UPPER)
        split_rows.packed_ids[second_indices - 1] = (splits[:, 0] * FORM_COUNT + forms)[split_mask]
        split_rows.packed_ids[second_indices] = (splits[:, 1] * FORM_COUNT + second_forms)[split_mask]
        return split_rows


def mask_span(
    source: np.ndarray, length_sample: float, start_sample: float, context_sample: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns an excerpt of `source` [S] with `MASK_PACKED_ID` in place of a span of at most 8 tokens, and that span.

    The samples are in [0, 1). They set the span's length, its start index and the length of its left context.
    """
    span_length = min(3 + int(6 * length_sample), max(1, len(source) // 3))
    start = int(start_sample * (len(source) - span_length + 1))
    left_context = source[max(0, start - 8 - int(24 * context_sample)) : start]
    right_context = source[start + span_length :][: _MAX_MASKED_SOURCE_LENGTH - 1 - len(left_context)]
    return np.concatenate([left_context, [MASK_PACKED_ID], right_context]), source[start : start + span_length]
