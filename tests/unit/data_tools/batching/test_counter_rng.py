"""Statistical properties of the counter-based random number generator."""

import numpy as np
import pytest

from winsum.data_tools.batching.counter_rng import CounterRng


def test_samples_are_uniform_and_uncorrelated():
    rng = CounterRng(0, 0, np.arange(20000))
    samples = np.stack([rng.sample_uniform(stream, counters=counter) for stream in range(2) for counter in range(2)])
    assert np.histogram(samples, 10, (0, 1))[0] / samples.size == pytest.approx(0.1, abs=0.005)
    assert np.corrcoef(samples) == pytest.approx(np.eye(4), abs=0.03)
