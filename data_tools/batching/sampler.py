"""Length-bucketed batch sampling. A batch is a pure function of the lengths, the seed and the step."""

import numpy as np

from winsum.modeling.runtime.shapes import round_up

_LONG_SUMMARY_QUANTILE = 0.85
_MIN_BATCHES_TO_SEPARATE_LONG_SUMMARIES = 100


class BucketBatchSampler:
    """Samples global batches of similar source length. Ranks and gradient accumulation only slice them.

    The decoder runs for as many steps as the longest summary of a batch, so long summaries are batched separately.
    """

    def __init__(
        self,
        source_lengths: np.ndarray,
        summary_lengths: np.ndarray,
        seed: int,
        batch_size: int,
        batch_tokens: int | None = None,
    ) -> None:
        """Both length arrays are [N]. `batch_tokens`, a budget of padded source tokens, overrides `batch_size`."""
        self.seed = seed
        widths = np.array([round_up(length) for length in range(source_lengths.max() + 1)], np.int32)[source_lengths]
        self._padded_widths = widths
        estimated_batch_count = widths.sum() / batch_tokens if batch_tokens else len(widths) / batch_size
        is_long = summary_lengths > np.quantile(summary_lengths, _LONG_SUMMARY_QUANTILE)
        is_long &= estimated_batch_count >= _MIN_BATCHES_TO_SEPARATE_LONG_SUMMARIES
        sort_keys = -widths - is_long * widths.max()
        self._sort_keys = (sort_keys - sort_keys.min()).astype(np.uint16)  # NumPy's stable sort is a radix sort for it
        # The sorted keys are the same in every epoch, so the batch boundaries are computed once.
        sorted_widths = widths[np.argsort(self._sort_keys)]
        self._batch_offsets = [0]
        for end in (int(is_long.sum()), len(widths)):
            while (start := self._batch_offsets[-1]) < end:
                example_count = max(1, batch_tokens // int(sorted_widths[start])) if batch_tokens else batch_size
                self._batch_offsets.append(min(start + example_count, end))
        self._epoch = -1
        # 1 / (mean target tokens per batch). Normalizing by each batch's token count would downweight long summaries.
        self.token_weight = len(self) / float(summary_lengths.sum() + len(summary_lengths))

    def __len__(self) -> int:
        """Returns the number of steps per epoch."""
        return len(self._batch_offsets) - 1

    def get_padded_width(self, example_indices: np.ndarray) -> int:
        """Returns the padded source length of a global batch, whose first example is the widest."""
        return int(self._padded_widths[example_indices[0]])

    def __getitem__(self, step: int) -> np.ndarray:
        """Returns the example indices [B] of the 0-based `step`."""
        epoch, step_in_epoch = divmod(step, len(self))
        if epoch != self._epoch:
            generator = np.random.default_rng([self.seed, epoch])
            permutation = generator.permutation(len(self._sort_keys))
            self._example_order = permutation[np.argsort(self._sort_keys[permutation], kind="stable")]
            self._batch_order = generator.permutation(len(self))
            self._epoch = epoch
        batch_index = self._batch_order[step_in_epoch]
        return self._example_order[self._batch_offsets[batch_index] : self._batch_offsets[batch_index + 1]]
