"""Verifies that an ONNX export generates the same outputs as its torch model."""

from collections.abc import Sequence

import numpy as np

from winsum.errors import InputError
from winsum.modeling.results import GenerationOutput
from winsum.modeling.serialization.weights import TorchBundle
from winsum.modeling.summarizer import Summarizer

_MIN_AGREEMENT = 0.97  # below 1, because rounding differences can reorder hypotheses with almost equal scores
_SCORE_TOLERANCE = 1e-3


def generate_random_texts(bundle: TorchBundle, count: int = 100) -> list[str]:
    """Returns `count` sequences of random lexicon words, with lengths from 3 to above max_source_length."""
    generator = np.random.default_rng(0)
    words = bundle.lexicon.words or [text for text in bundle.tokenizer.get_token_texts() if text.isalpha()]
    lengths = np.geomspace(3, bundle.max_source_length + 3, count).astype(int)
    return [" ".join(generator.choice(words[:2000], length)) for length in lengths]


def verify_export(bundle: TorchBundle, exported: Summarizer, texts: Sequence[str]) -> float:
    """Returns the fraction of outputs that match the torch model's, or raises InputError if it is too low.

    All `texts` are decoded with the saved search settings, and every fourth with other settings as well.
    """
    reference = Summarizer(bundle)
    saved_settings = bundle.search_settings
    other_settings = saved_settings.apply_overrides(
        {"beam_size": 1 if saved_settings.beam_size > 1 else 3, "n_best": 1, "no_repeat": 1, "batch_size": 7}
    )
    matches: list[bool] = []
    for settings, selected_texts in ((saved_settings, texts), (other_settings, texts[::4])):
        expected = reference.generate_outputs(selected_texts, settings, normalized=False)
        actual = exported.generate_outputs(selected_texts, settings, normalized=False)
        matches += [_compare_outputs(*pair) for pair in zip(expected, actual, strict=True)]
    agreement = float(np.mean(matches))
    if agreement < _MIN_AGREEMENT:
        raise InputError(
            f"the export matches the torch model on {agreement:.0%} of {len(matches)} outputs "
            f"(minimum {_MIN_AGREEMENT:.0%}) and was discarded"
        )
    return agreement


def _compare_outputs(expected: GenerationOutput, actual: GenerationOutput) -> bool:
    """Returns whether the summaries are equal and their scores are within _SCORE_TOLERANCE."""
    expected_scores = [expected.result.candidates[0].score, expected.mean_log_prob or 0]
    actual_scores = [actual.result.candidates[0].score, actual.mean_log_prob or 0]
    return expected.summary == actual.summary and np.allclose(expected_scores, actual_scores, atol=_SCORE_TOLERANCE)
