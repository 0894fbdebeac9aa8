import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from winsum.modeling.search.prefix_table import HashedWords, PrefixHashTable, extend_hash


@given(st.lists(st.integers(0, 9), min_size=1, max_size=40))
def test_vectorized_hash_matches_incremental_hash(token_ids):
    token_ids = np.array([0, *token_ids])
    words = HashedWords.from_tokens(token_ids, is_word_start=token_ids < 4)
    incremental_hashes = itertools.accumulate(
        token_ids[:, None],
        lambda prefix_hash, token_id: extend_hash(prefix_hash * (token_id >= 4), token_id),
        initial=0,
    )
    assert words.prefix_hashes.tolist() == [prefix_hash.item() for prefix_hash in list(incremental_hashes)[1:]]
    word_ends = np.flatnonzero(words.is_word_end)
    word_end_of_token = word_ends[np.searchsorted(word_ends, range(len(token_ids)))]
    assert words.word_hashes[words.word_index].tolist() == words.prefix_hashes[word_end_of_token].tolist()


@given(
    st.lists(st.lists(st.integers(4, 6), max_size=3), min_size=1, max_size=30), st.lists(st.integers(4, 7), max_size=4)
)
def test_lookup_matches_linear_scan(words, query):
    """Token 0 starts each word, and only the end of the first word is marked."""
    token_ids = np.array([token_id for word in words for token_id in (0, *word)])
    marked = np.arange(len(token_ids)) == len(words[0])
    table = PrefixHashTable.from_words(HashedWords.from_tokens(token_ids, token_ids == 0), marked)
    query_ids = np.array([0, *query])
    match = table.lookup_keys(HashedWords.from_tokens(query_ids, query_ids == 0).word_hashes)
    completions = {tuple(word) for word in words if word[: len(query)] == query}
    assert match.exists == bool(completions)
    assert match.is_word == (query in words)
    assert (match.unique_word_hash != 0) == (len(completions) == 1)
    assert match.next_token_id == max((word[len(query)] for word in completions if len(word) > len(query)), default=0)
    assert match.is_marked == (words[0] == query)
