"""A new model's search settings, derived from its training summaries."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from winsum.data_tools.corpus.prepared import Corpus
from winsum.modeling.search.constraint_tables import ConstraintTables
from winsum.modeling.search.prefix_table import HashedWords, salt_hash
from winsum.modeling.search.repetition import WordHistory
from winsum.modeling.search.state import map_arrays
from winsum.modeling.settings import SearchSettings
from winsum.modeling.text.token_ids import FORM_COUNT, PAD_ID, pad_rows
from winsum.modeling.text.words import REPEAT_WINDOW

_MAX_SAMPLE_ROWS = 1000
_MAX_SAMPLE_TOKENS = 1 << 15  # of summaries; the measurement takes quadratic time in their length
_MAX_BLOCKED_FRACTION = 0.05  # of the training summaries
_WINDOW_FRACTION_PER_WORD = 0.01
_MAX_WINDOW_FRACTION = 0.2
_MAX_NO_REPEAT = 12


def create_default_search(corpus: Corpus) -> SearchSettings:
    has_sentences = corpus.lexicon.has_sentence_summaries
    row_count = len(corpus.summaries)
    stride = math.ceil(max(row_count / _MAX_SAMPLE_ROWS, len(corpus.summaries.packed_ids) / _MAX_SAMPLE_TOKENS))
    rows = range(0, row_count, stride)
    tables = ConstraintTables.from_tokenizer(corpus.tokenizer, corpus.lexicon)
    no_repeat = select_no_repeat(
        tables, corpus.sources.get_rows(rows), corpus.summaries.get_rows(rows), 3 if has_sentences else 2
    )
    return SearchSettings(
        beam_size=4,
        max_length=corpus.max_summary_length,
        length_penalty=1.0 if has_sentences else 1.2,
        no_repeat=no_repeat,
    )


def select_no_repeat(
    tables: ConstraintTables, sources: Sequence[np.ndarray], summaries: Sequence[np.ndarray], min_no_repeat: int
) -> int:
    """Returns the least value from `min_no_repeat` that blocks few of `summaries`, or 0 if there is none.

    Every positive value also blocks words within `REPEAT_WINDOW`. Long summaries break that rule more often by chance,
    so it is measured separately, against a limit that grows with their length.
    """
    values = range(min_no_repeat, _MAX_NO_REPEAT + 1)
    max_length = max(map(len, summaries))  # no n-gram of this size recurs
    *fractions, window_fraction = _measure_blocked_fractions(tables, sources, summaries, [*values, max_length + 1])
    is_word = tables.starts_word & tables.is_alphanumeric
    mean_word_count = is_word[np.concatenate(summaries) // FORM_COUNT].sum() / len(summaries)
    window_limit = np.clip(_WINDOW_FRACTION_PER_WORD * mean_word_count, _MAX_BLOCKED_FRACTION, _MAX_WINDOW_FRACTION)
    is_acceptable = np.array(fractions) - window_fraction <= _MAX_BLOCKED_FRACTION
    return values[is_acceptable.argmax()] if window_fraction <= window_limit and is_acceptable.any() else 0


def _measure_blocked_fractions(
    tables: ConstraintTables, sources: Sequence[np.ndarray], summaries: Sequence[np.ndarray], values: Sequence[int]
) -> list[float]:
    """Returns the fraction of `summaries` that the search's `WordHistory` blocks, for each `no_repeat` in `values`."""
    word_hashes, first_token_ids = _pad_words(tables, summaries)
    source_prefixes = tables.index_source_words(sources, 0).prefixes
    in_source = source_prefixes.lookup_keys(salt_hash(word_hashes, np.arange(len(sources))[:, None]))
    may_repeat = in_source.is_marked | tables.is_unspaced[first_token_ids]
    is_blockable = tables.is_alphanumeric[first_token_ids] & ~tables.is_digit[first_token_ids]
    row_count, word_count = word_hashes.shape
    columns = (
        torch.from_numpy(array).split(1, 1) for array in (word_hashes, first_token_ids, may_repeat, is_blockable)
    )
    tensor_tables = map_arrays(torch.from_numpy, tables)
    history = WordHistory.from_tensor(torch.zeros(row_count, 2 * word_count + REPEAT_WINDOW + 1, dtype=torch.int64))
    is_blocked = torch.zeros(row_count, len(values), dtype=torch.bool)
    for word_hash, first_token_id, word_may_repeat, word_is_blockable in zip(*columns, strict=True):
        blocked_by_value = [history.find_blocked_words(word_hash, torch.tensor([value])) for value in values]
        is_blocked |= torch.cat(blocked_by_value, 1) & word_is_blockable
        history = history.append_word(word_hash, first_token_id, word_may_repeat, tensor_tables)
    return is_blocked.double().mean(0).tolist()


def _pad_words(tables: ConstraintTables, summaries: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Returns each word's hash and its first token ID other than a lone space, both [rows, max words]."""
    hash_rows = []
    first_token_rows = []
    for packed_ids in summaries:
        token_ids = np.append(packed_ids.astype(np.int64) // FORM_COUNT, PAD_ID)
        is_word_start = np.append(True, tables.starts_word[token_ids[1:]])
        starts = np.flatnonzero(is_word_start)
        hash_rows.append(HashedWords.from_tokens(token_ids, is_word_start).word_hashes)
        first_token_rows.append(token_ids[starts + tables.is_space[token_ids[starts]]])
    width = max(map(len, hash_rows))
    return pad_rows(hash_rows, width), pad_rows(first_token_rows, width)
