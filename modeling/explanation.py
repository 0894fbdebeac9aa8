"""Attention weights, window positions and copy probabilities for each word of a generated summary."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from winsum.modeling.batch import Batch
from winsum.modeling.layers.seq2seq import Seq2SeqModel, TeacherForcingOutput
from winsum.modeling.results import GenerationOutput
from winsum.modeling.serialization.weights import TorchBundle
from winsum.modeling.settings import LENGTH_CONDITIONS, ModelSettings
from winsum.modeling.summarizer import Summarizer
from winsum.modeling.text.token_ids import FORM_COUNT
from winsum.modeling.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class WordExplanation:
    """One summary word. Lists and indices refer to `Explanation.source_words`; weights are means over its tokens."""

    text: str  # with its leading space
    attention: list[float]  # sums to less than 1 for the `predicted` window
    pointer: list[float] | None  # pi_t; None without a pointer
    position: float  # p_t at the word's first token, in source tokens; the mean attended position for `global`
    center_index: int  # the source word at `position`
    window: list[int] | None  # the source words in the window of any of its tokens; None for `global`
    copy_probability: float  # the posterior P(copied | word)


@dataclass(frozen=True)
class Explanation:
    text: str  # the input, before cleaning
    summary: str
    source_words: list[str]  # after truncation, each with its leading space
    words: list[WordExplanation]
    truncated: bool  # the text exceeded max_source_length
    confidence: float | None = None
    flags: Sequence[str] = ()


class _WordSpan(NamedTuple):
    text: str
    tokens: slice


def explain_summaries(bundle: TorchBundle, texts: Sequence[str], **overrides: Any) -> list[Explanation]:
    """Summarizes `texts`, then teacher-forces each summary. `overrides` are fields of `SearchSettings`."""
    summarizer = Summarizer(bundle)
    settings = summarizer.resolve_search_settings(overrides)
    was_training = bundle.model.training
    bundle.model.eval()
    try:
        outputs = summarizer.generate_outputs(texts, settings, normalized=False)
        return [
            _explain_output(bundle, text, output, settings.length) for text, output in zip(texts, outputs, strict=True)
        ]
    finally:
        bundle.model.train(was_training)


def _explain_output(bundle: TorchBundle, text: str, output: GenerationOutput, length: str) -> Explanation:
    tokenizer = bundle.tokenizer
    source_ids = output.source_ids.tolist()
    source_spans = _find_word_spans(tokenizer, source_ids, tokenizer.detokenize_words(source_ids))
    summary_words, _ = bundle.lexicon.restore_source_casing(
        tokenizer.detokenize_words(output.summary_ids), tokenizer.clean_text(text)
    )
    summary_spans = _find_word_spans(tokenizer, output.summary_ids, summary_words)
    words = []
    if source_spans and summary_spans:
        words = _explain_words(bundle.model, output, source_spans, summary_spans, length)
    result = output.result
    source_words = [span.text for span in source_spans]
    return Explanation(text, output.summary, source_words, words, result.cut, result.confidence, result.flags)


@torch.inference_mode()
def _explain_words(
    model: Seq2SeqModel,
    output: GenerationOutput,
    source_spans: list[_WordSpan],
    summary_spans: list[_WordSpan],
    length: str,
) -> list[WordExplanation]:
    """Teacher-forces the summary, and aggregates each step's weights by word. `length` is the search setting."""
    source_length = len(output.source_ids)
    batch = Batch.from_rows(
        [output.source_ids], [np.array(output.summary_ids)], length_condition=np.array([LENGTH_CONDITIONS[length]])
    ).to(model.device)
    decoded = model.teacher_force(batch, return_alignments=True)
    copy_probabilities = _compute_copy_probabilities(decoded, batch.target_ids)
    token_counts = [span.tokens.stop - span.tokens.start for span in source_spans]
    word_of_token = np.repeat(np.arange(len(source_spans)), token_counts)

    def sum_by_word(positions: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Positions outside the source have weight 0, so clipping them changes no sum."""
        return np.bincount(word_of_token[positions.astype(int).clip(0, source_length - 1)], weights, len(source_spans))

    words = []
    for text, tokens in summary_spans:
        alignments = decoded.alignments[tokens]
        positions = [_to_numpy(alignment.positions[0]) for alignment in alignments]
        weights = [_to_numpy(alignment.weights[0]) for alignment in alignments]
        centers = np.nan_to_num([alignment.center.item() for alignment in alignments])
        pointer = None
        if model.settings.pointer:
            pointer_weights = _to_numpy(decoded.logits.pointer[tokens].softmax(-1).mean(0))
            pointer = sum_by_word(np.arange(len(pointer_weights)), pointer_weights).tolist()
        window_mask = _compute_window_mask(model.settings, positions, centers, source_length)
        words.append(
            WordExplanation(
                text=text,
                attention=np.mean(list(map(sum_by_word, positions, weights)), 0).tolist(),
                pointer=pointer,
                position=float(centers[0]),
                center_index=int(word_of_token[np.clip(round(centers[0]), 0, source_length - 1)]),
                window=None if window_mask is None else np.unique(word_of_token[window_mask]).tolist(),
                copy_probability=float(copy_probabilities[tokens].mean()),
            )
        )
    return words


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Replaces NaN with 0, so that the report of a diverged model still renders."""
    return tensor.float().nan_to_num().cpu().numpy()


def _compute_copy_probabilities(decoded: TeacherForcingOutput, target_ids: torch.Tensor) -> np.ndarray:
    """Returns the copy term's fraction of the probability of each of `target_ids` [M]."""
    compute_log_probs = decoded.generator.compute_log_probs
    total_log_probs = compute_log_probs(decoded.logits, decoded.source_token_ids, target_ids)[0]
    # No target matches a source id of -1, which leaves only the vocabulary term.
    vocab_log_probs = compute_log_probs(decoded.logits, torch.full_like(decoded.source_token_ids, -1), target_ids)[0]
    return _to_numpy(1 - (vocab_log_probs - total_log_probs).exp()).clip(0, 1)


def _compute_window_mask(
    settings: ModelSettings, positions: list[np.ndarray], centers: np.ndarray, source_length: int
) -> np.ndarray | None:
    """Returns a mask [source_length] of the tokens in the window of any of the steps, or None for `global`."""
    if settings.window == "global":
        return None
    source_positions = np.arange(source_length)
    if settings.window == "notebook":  # attends to every position, so its window is taken as center +- 2 sigma
        return (np.abs(source_positions - centers[:, None]) <= settings.half_width).any(0)
    return np.isin(source_positions, positions)


def _find_word_spans(tokenizer: Tokenizer, packed_ids: list[int], words: list[str]) -> list[_WordSpan]:
    """Pairs each of `words`, which are detokenized from `packed_ids`, with its token range."""
    starts = [
        index
        for index, packed_id in enumerate(packed_ids)
        if index == 0 or tokenizer.is_word_start[packed_id // FORM_COUNT]
    ]
    ranges = itertools.pairwise([*starts, len(packed_ids)])
    return [_WordSpan(word, slice(*bounds)) for word, bounds in zip(words, ranges, strict=True)]
