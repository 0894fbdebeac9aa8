"""A counter-based random number generator. Values depend on (seed, step, example), not on the rank or the batch."""

import numpy as np

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's increment


def _mix_bits(state: np.ndarray) -> np.ndarray:
    """The SplitMix64 finalizer."""
    state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> 31)


class CounterRng:
    """The random numbers of one training step, with one key for each of `example_indices` [B]."""

    def __init__(self, seed: int, step: int, example_indices: np.ndarray) -> None:
        self._step_seed = np.random.SeedSequence([seed, step]).generate_state(1, np.uint64)
        self._example_keys = _mix_bits(self._step_seed + example_indices.astype(np.uint64) * _GOLDEN_GAMMA)

    def sample_vocab(self, ids_by_frequency: np.ndarray, sample_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the token ids [sample_size] and importance weights [sample_size] of this step's sampled softmax.

        `ids_by_frequency` [V] is in descending order. Its first `sample_size // 2` ids are always included.
        """
        head_ids, tail_ids = np.split(ids_by_frequency, [sample_size // 2])
        generator = np.random.default_rng(self._step_seed)
        sampled_ids = generator.choice(tail_ids, sample_size - len(head_ids), replace=False)
        weights = np.repeat([1, len(tail_ids) / len(sampled_ids)], [len(head_ids), len(sampled_ids)])
        return np.concatenate([head_ids, sampled_ids]), weights

    def sample_uniform(
        self, stream: int, rows: np.ndarray | slice = slice(None), counters: np.ndarray | int = 0
    ) -> np.ndarray:
        """Returns one value in [0, 1) per entry of `rows`, which index the batch.

        `stream` selects an independent sequence, and `counters` (broadcast with `rows`) the index within it.
        """
        offsets = np.atleast_1d(np.asarray(counters, np.uint64)) + np.uint64(stream << 32)
        return (_mix_bits(self._example_keys[rows] + offsets * _GOLDEN_GAMMA) >> 11) * 2.0**-53
