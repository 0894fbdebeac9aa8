"""Denoising pretraining: reconstructing a masked span of each text."""

import numpy as np

from winsum.data_tools.batching.augmentation import mask_span
from winsum.data_tools.batching.counter_rng import CounterRng
from winsum.trainer.stages.stage import Stage, TrainingPairs


class DenoiseStage(Stage):
    def create_pairs(self, example_indices: np.ndarray, rng: CounterRng, padded_width: int) -> TrainingPairs:
        """Replaces each example by an unlabelled text with probability unlabelled count / total text count."""
        labelled = self.corpus.sources
        unlabelled = self.corpus.unlabelled
        text_samples, *span_samples = (rng.sample_uniform(0, counters=counter) for counter in range(4))
        sampled_indices = (text_samples * (len(labelled) + len(unlabelled))).astype(int)
        texts = (
            unlabelled.get_rows([sampled_index])[0]
            if sampled_index < len(unlabelled)
            else labelled.get_rows([example_index])[0]
            for example_index, sampled_index in zip(example_indices, sampled_indices, strict=True)
        )
        masked_texts, spans = zip(*map(mask_span, texts, *span_samples), strict=True)
        return TrainingPairs(list(masked_texts), list(spans), np.ones(len(example_indices)))
