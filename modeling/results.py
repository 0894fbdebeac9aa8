"""Post-processing: converts a text's hypotheses to the public `Result`. Imports no torch."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from winsum.modeling.search import confidence
from winsum.modeling.search.beam_search import Hypothesis
from winsum.modeling.serialization.bundle import ModelBundle
from winsum.modeling.settings import SearchSettings
from winsum.modeling.text.brackets import close_brackets
from winsum.modeling.text.fields import extract_main_text
from winsum.modeling.text.sentences import find_last_sentence_end
from winsum.modeling.text.token_ids import FORM_COUNT
from winsum.modeling.text.tokenizer import Tokenizer
from winsum.modeling.text.words import KATAKANA_NAME_PATTERN, find_last_word_end, find_word_ends

_EXTRACTIVE_UNKNOWN_FRACTION = 2 / 3  # the fraction of unknown words from which the extractive fallback applies


class Candidate(NamedTuple):
    text: str
    score: float  # -inf if the model did not generate `text`: the source is blank or unreadable


class Result(NamedTuple):
    candidates: list[Candidate]  # best first
    cut: bool  # the text was truncated to max_source_length
    confidence: float | None  # of the first candidate; None if the model is not calibrated
    flags: list[str]


class SearchOutput(NamedTuple):
    """The output of beam search for one text."""

    hypotheses: list[Hypothesis]  # from `rank_hypotheses`
    word_count: int  # in the source
    unknown_word_count: int  # source words that are not in the lexicon
    mean_log_prob: float | None = None  # per token of the best hypothesis, without guidance; None if not computed


class GenerationOutput(NamedTuple):
    """A `Result` with the packed ids and the score from which it was built."""

    result: Result
    source_ids: np.ndarray
    summary_ids: list[int]
    mean_log_prob: float | None  # None if the summary is empty or extractive, or the confidence was not requested

    @property
    def summary(self) -> str:
        return self.result.candidates[0].text


def rank_hypotheses(bundle: ModelBundle, hypotheses: list[Hypothesis], source_ids: np.ndarray) -> list[Hypothesis]:
    """Trims truncated hypotheses, then sorts by descending score, with empty hypotheses last."""
    if any(hypothesis.truncated for hypothesis in hypotheses):
        source = "".join(bundle.tokenizer.detokenize_words(source_ids.tolist()))
        hypotheses = [_trim_to_boundary(bundle, hypothesis, source) for hypothesis in hypotheses]
    return sorted(hypotheses, key=lambda hypothesis: (not hypothesis.packed_ids, -hypothesis.score))


def _trim_to_boundary(bundle: ModelBundle, hypothesis: Hypothesis, source: str) -> Hypothesis:
    """Trims to the last complete sentence if the model's summaries are sentences, else to the last complete word."""
    if not hypothesis.truncated:
        return hypothesis
    summary, boundaries = _decode_with_boundaries(bundle.tokenizer, hypothesis.packed_ids)
    end = find_last_sentence_end(summary, source) if bundle.lexicon.has_sentence_summaries else 0
    if not end:
        end = len(summary) if hypothesis.ends_at_word_boundary else max(boundaries.keys() - {len(summary)}, default=0)
        end = find_last_word_end(summary[:end], source)
    token_count = max(count for offset, count in boundaries.items() if offset <= end)
    return hypothesis._replace(packed_ids=hypothesis.packed_ids[:token_count])


def _decode_with_boundaries(tokenizer: Tokenizer, packed_ids: list[int]) -> tuple[str, dict[int, int]]:
    """Returns the text, and the token count before each word boundary by the boundary's offset in the text."""
    words = tokenizer.detokenize_words(packed_ids)
    is_word_start = tokenizer.is_word_start[np.array(packed_ids, int) // FORM_COUNT]
    token_counts = [0, *(np.flatnonzero(is_word_start[1:]) + 1).tolist(), len(packed_ids)]
    offsets = itertools.accumulate(map(len, words), initial=0)
    return "".join(words), dict(zip(offsets, token_counts, strict=False))


def build_output(
    bundle: ModelBundle,
    settings: SearchSettings,
    text: str,
    source_ids: np.ndarray,
    source_truncated: bool,
    search_output: SearchOutput,
    compute_confidence: bool,
) -> GenerationOutput:
    """Detokenizes the `n_best` hypotheses and adds flags and confidence. `text` is cleaned; `source_ids` encodes it."""
    lexicon = bundle.lexicon
    unknown_fraction = search_output.unknown_word_count / max(1, search_output.word_count)
    is_short = not source_truncated and search_output.word_count < lexicon.min_source_words
    is_out_of_vocabulary = unknown_fraction > lexicon.max_unknown_fraction
    # The model hallucinates if the source is mostly unknown words or is no longer than a summary.
    is_extractive = (
        (is_short and search_output.word_count <= lexicon.median_summary_words)
        or (is_out_of_vocabulary and unknown_fraction >= _EXTRACTIVE_UNKNOWN_FRACTION)
        or not search_output.hypotheses
    )
    hypotheses = [_extract_lead_words(bundle, text, settings.max_length)] if is_extractive else search_output.hypotheses
    candidates, has_unsupported_name = _detokenize_candidates(bundle, hypotheses, text, settings.n_best)
    summary = candidates[0].text
    flag_values = {
        confidence.NAME_NOT_IN_TEXT: has_unsupported_name,
        confidence.UNFAMILIAR_TEXT: bool(text) and (is_short or is_out_of_vocabulary),
        confidence.TEXT_TRUNCATED: source_truncated,
        confidence.SUMMARY_TRUNCATED: hypotheses[0].truncated,
        confidence.EMPTY: not summary,
    }
    flags = [flag for flag, is_set in flag_values.items() if is_set]
    mean_log_prob = None if is_extractive or not summary else search_output.mean_log_prob
    calibrated_confidence = None
    if bundle.calibration and compute_confidence:
        calibrated_confidence = 0.0 if mean_log_prob is None else bundle.calibration(mean_log_prob)
    result = Result(candidates, source_truncated, calibrated_confidence, flags)
    return GenerationOutput(result, source_ids, hypotheses[0].packed_ids, mean_log_prob)


def _detokenize_candidates(
    bundle: ModelBundle, hypotheses: list[Hypothesis], text: str, n_best: int
) -> tuple[list[Candidate], bool]:
    """Returns the first `n_best` distinct summaries, and whether the first has a name or number absent from `text`."""
    tokenizer = bundle.tokenizer
    scores: dict[str, float] = {}
    unsupported_name_flags = []
    for hypothesis in hypotheses:
        words = tokenizer.regroup_words(tokenizer.detokenize_words(hypothesis.packed_ids))
        words, has_unsupported_name = bundle.lexicon.restore_source_casing(words, text)
        summary = close_brackets(tokenizer.join_words(words).strip())
        unsupported_name_flags.append(has_unsupported_name or _has_unsupported_katakana(summary, text))
        if not bundle.lexicon.has_line_breaks:
            summary = summary.replace("\n", " ")  # a copied span can include the newline of a hard-wrapped source
        scores.setdefault(summary, hypothesis.score)
        if len(scores) == n_best:
            break
    return [Candidate(summary, score) for summary, score in scores.items()], unsupported_name_flags[0]


def _has_unsupported_katakana(summary: str, text: str) -> bool:
    names = set(KATAKANA_NAME_PATTERN.findall(summary))
    return bool(names) and not names.issubset(KATAKANA_NAME_PATTERN.findall(text))


def _extract_lead_words(bundle: ModelBundle, text: str, max_length: int) -> Hypothesis:
    """The extractive fallback: the first 2 * median_summary_words words and punctuation marks of `text`."""
    tokenizer = bundle.tokenizer
    source_ids = tokenizer.encode_cleaned([extract_main_text(text, bundle.fields)], bundle.max_source_length).packed_ids
    source, boundaries = _decode_with_boundaries(tokenizer, source_ids.tolist())
    lead_length = list(boundaries.values())[: 2 * bundle.lexicon.median_summary_words + 1][-1]
    word_ends = [boundaries[offset] for offset in find_word_ends(source) if offset in boundaries]
    # If the first word is longer than the lead, it is quoted whole.
    full_length = max((end for end in word_ends if end <= lead_length), default=min(word_ends, default=lead_length))
    # An unknown character takes several byte tokens, so `max_length` applies only if it is below the saved value.
    length = full_length
    if max_length < bundle.search_settings.max_length:
        length = max((end for end in word_ends if end <= min(max_length, full_length)), default=0)
    return Hypothesis(-math.inf, source_ids[:length].tolist(), truncated=length < full_length)
