"""The main stage: maximum likelihood training on the summaries, with augmented sources."""

import functools
from typing import Any

import numpy as np

from winsum.data_tools.batching.augmentation import TokenAugmenter
from winsum.data_tools.batching.counter_rng import CounterRng
from winsum.modeling.layers.loss import TrainingLoss
from winsum.modeling.text.token_ids import END_ID
from winsum.trainer.engine.executor import LikelihoodObjective
from winsum.trainer.stages.stage import Stage, TrainingPairs

_LENGTH_CONDITION_PROBABILITY = 0.4  # the unconditioned examples train the default length
_MAX_LENGTH_REGRESSION_ROWS = 20_000


class MainStage(Stage):
    uses_dropout = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        optimizer = self.settings.optimizer
        self.objective = LikelihoodObjective(
            TrainingLoss(optimizer.label_smoothing, optimizer.feedback), self.static_shapes
        )
        self._augmenter = TokenAugmenter(self.corpus.tokenizer, optimizer.word_dropout, optimizer.subword_dropout)
        # Linear regression of log summary length on log source length. Its residual is the length condition.
        pair_count = len(self.corpus.sources)
        row_indices = np.arange(0, pair_count, 1 + pair_count // _MAX_LENGTH_REGRESSION_ROWS)
        source_log_lengths, summary_log_lengths = self._compute_log_lengths(row_indices)
        self._length_coefficients = np.linalg.lstsq(np.vander(source_log_lengths, 2), summary_log_lengths)[0]

    @functools.cached_property
    def _token_ids_by_frequency(self) -> np.ndarray:
        """In descending order of frequency in the summaries."""
        counts = self.corpus.count_summary_tokens()
        counts[END_ID] = len(self.corpus.sources)
        return np.argsort(-counts, kind="stable")

    def create_pairs(self, example_indices: np.ndarray, rng: CounterRng, padded_width: int) -> TrainingPairs:
        pairs = self.read_corpus_pairs(example_indices)
        source_log_lengths, summary_log_lengths = self._compute_log_lengths(example_indices)
        residuals = summary_log_lengths - np.polyval(self._length_coefficients, source_log_lengths)
        is_conditioned = rng.sample_uniform(0) < _LENGTH_CONDITION_PROBABILITY
        length_condition = np.stack([is_conditioned, is_conditioned * residuals], 1)
        sample_size = self.settings.optimizer.sampled_softmax
        vocab_sample = None
        if 0 < sample_size < len(self.corpus.tokenizer):
            vocab_sample = rng.sample_vocab(self._token_ids_by_frequency, sample_size)
        sources, targets = self._augmenter(pairs.sources, pairs.targets, rng, padded_width)
        return TrainingPairs(sources, targets, pairs.weights, length_condition, vocab_sample)

    def _compute_log_lengths(self, example_indices: np.ndarray) -> list[np.ndarray]:
        """Returns the log token counts of the sources and of the summaries, each [examples]."""
        return [
            np.log(rows.offsets[example_indices + 1] - rows.offsets[example_indices])
            for rows in (self.corpus.sources, self.corpus.summaries)
        ]
