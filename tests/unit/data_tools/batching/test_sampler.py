"""Length-bucketed batch sampling."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from winsum.data_tools.batching.sampler import BucketBatchSampler
from winsum.modeling.runtime.shapes import round_up


@given(st.lists(st.integers(1, 300), min_size=1, max_size=200), st.integers(1, 20), st.none() | st.integers(1, 2000))
def test_epoch_covers_each_example_once_within_batch_limits(lengths, batch_size, batch_tokens):
    lengths = np.array(lengths)
    sampler = BucketBatchSampler(lengths, lengths % 13, 3, batch_size, batch_tokens)
    batches = [sampler[step] for step in range(len(sampler), 2 * len(sampler))]
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    for batch in batches:
        padded_token_count = len(batch) * round_up(int(lengths[batch].max()))
        assert len(batch) == 1 or (padded_token_count <= batch_tokens if batch_tokens else len(batch) <= batch_size)


def test_long_summaries_are_batched_separately():
    source_lengths = np.random.default_rng(0).integers(1, 100, 1000)
    summary_lengths = np.array([3] * 900 + [20] * 100)
    sampler = BucketBatchSampler(source_lengths, summary_lengths, 0, 8)
    lengths_by_batch = {frozenset(summary_lengths[sampler[step]]) for step in range(len(sampler))}
    assert lengths_by_batch == {frozenset([3]), frozenset([20])}


def test_batch_depends_only_on_seed_and_step():
    lengths = np.random.default_rng(0).integers(1, 100, 500)
    sampler = BucketBatchSampler(lengths, lengths, 1, 16)
    batches = [sampler[step].tolist() for step in range(100)]
    for step in (99, 40, 0):
        assert BucketBatchSampler(lengths, lengths, 1, 16)[step].tolist() == batches[step]
    assert BucketBatchSampler(lengths, lengths, 2, 16)[0].tolist() != batches[0] != batches[len(sampler)]
