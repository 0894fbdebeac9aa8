"""Defaults that depend on the corpus, the GPU count and the batch size."""

from typing import Any

from winsum.data_tools.corpus.prepared import Corpus
from winsum.trainer.settings import OptimizerSettings, RunSettings

# Sentence-length summaries have more target tokens per example, depend on every source word, and tend to repeat.
_SENTENCE_DEFAULTS: dict[str, Any] = {"dropout": 0.2, "word_dropout": 0.0, "batch_size": 32, "coverage": 0.5}
_MAX_BATCH_SIZE_PER_GPU = 512
_MIN_STEPS_PER_EPOCH = 200
# Minimum pair count -> (hidden_size, embedding_size), in descending order.
_GPU_MODEL_SIZES = {2_000_000: (512, 256), 200_000: (256, 256)}
_MAX_LEARNING_RATE_SCALE = 4


def apply_data_defaults(settings: RunSettings, corpus: Corpus, gpu_count: int = 0) -> RunSettings:
    defaults = dict(_SENTENCE_DEFAULTS) if corpus.lexicon.has_sentence_summaries else {}
    pair_count = len(corpus.sources)
    if gpu_count:
        power_of_two_limit = 1 << max(0, (pair_count // _MIN_STEPS_PER_EPOCH).bit_length() - 1)
        max_batch_size = min(_MAX_BATCH_SIZE_PER_GPU * gpu_count, power_of_two_limit)
        defaults["batch_size"] = max(_get_base_batch_size(corpus), max_batch_size)
        if sizes := next((sizes for min_pairs, sizes in _GPU_MODEL_SIZES.items() if pair_count >= min_pairs), None):
            defaults["hidden_size"], defaults["embedding_size"] = sizes
    fixed_names = set()
    if settings.start.init_from:
        fixed_names |= {"coverage", "dropout", "hidden_size", "embedding_size"}
    if settings.start.vectors:
        fixed_names.add("embedding_size")
    if not settings.model.pointer:
        fixed_names.add("coverage")
    settings = settings.with_defaults({name: value for name, value in defaults.items() if name not in fixed_names})
    # Scale learning_rate and warmup_steps by sqrt(batch_size / base_batch_size), the reduction in gradient noise.
    scale = min(compute_batch_scale(settings, corpus) ** 0.5, _MAX_LEARNING_RATE_SCALE)
    base = OptimizerSettings()
    return settings.with_defaults(
        {"learning_rate": round(base.learning_rate * scale, 5), "warmup_steps": round(base.warmup_steps * scale)}
    )


def compute_batch_scale(settings: RunSettings, corpus: Corpus) -> float:
    """Returns batch_size / base_batch_size, at least 1, with batch_size capped at the corpus size."""
    optimizer = settings.optimizer
    pair_count = len(corpus.sources)
    batch_size: float = optimizer.batch_size
    if optimizer.batch_tokens:
        batch_size = optimizer.batch_tokens * pair_count / len(corpus.sources.packed_ids)
    return max(1.0, min(batch_size, pair_count) / _get_base_batch_size(corpus))


def _get_base_batch_size(corpus: Corpus) -> int:
    return _SENTENCE_DEFAULTS["batch_size"] if corpus.lexicon.has_sentence_summaries else OptimizerSettings.batch_size
