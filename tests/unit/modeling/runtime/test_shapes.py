from hypothesis import given
from hypothesis import strategies as st

from winsum.modeling.runtime.shapes import split_padded_batch


@given(st.lists(st.integers(1, 300), min_size=1, max_size=60), st.integers(0, 3000))
def test_each_split_saves_more_than_min_saved_positions(lengths, min_saved_positions):
    sequences = [range(length) for length in sorted(lengths, reverse=True)]
    rows = list(range(len(lengths)))
    batches = split_padded_batch(sequences, rows, min_saved_positions)
    assert [row for batch in batches for row in batch] == rows
    saved_positions = max(lengths) * len(rows) - sum(len(sequences[batch[0]]) * len(batch) for batch in batches)
    assert saved_positions > min_saved_positions * (len(batches) - 1) or batches == [rows]


def test_long_sequence_is_split_from_short_sequences():
    assert split_padded_batch([range(200), *[range(20)] * 3], [0, 1, 2, 3], 500) == [[0], [1, 2, 3]]
