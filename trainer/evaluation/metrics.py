"""ROUGE, BLEU, the distinct-output rate and significance tests, for any writing system."""

import functools
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import regex
import sacrebleu
from nltk.stem.porter import PorterStemmer
from rouge_score.rouge_scorer import RougeScorer

from winsum.modeling.text.words import SENTENCE_TERMINATORS, UNSPACED_SCRIPTS

ROUGE_TYPES = ("rouge1", "rouge2", "rougeL")
ALL_ROUGE_TYPES = (*ROUGE_TYPES, "rougeLsum")
MIN_BOOTSTRAP_ROWS = 30  # with fewer rows, the bootstrap underestimates the variance
_RESAMPLE_COUNT = 1000
_SCRIPT_DETECTION_ROWS = 1000
_SENTENCE_BOUNDARY = regex.compile(rf"(?V1)(?<=[.!?]) |(?<=[[{SENTENCE_TERMINATORS}]--\p{{ASCII}}])(?!(?<=\d．)\d)")
# In scripts without spaces, each character with its combining marks is one word, as is usual for Chinese and Japanese.
_WORD = regex.compile(
    rf"(?V1)[[{UNSPACED_SCRIPTS}]&&[\p{{L}}\p{{N}}]]\p{{M}}*"
    rf"|[[\p{{L}}\p{{N}}]--[{UNSPACED_SCRIPTS}]][[\p{{L}}\p{{N}}\p{{M}}\p{{Join_Control}}]--[{UNSPACED_SCRIPTS}]]*"
)
_UNSPACED_CHARACTER = regex.compile(rf"[{UNSPACED_SCRIPTS}]")
# Spelling variants that case folding leaves distinct: joiners, the Arabic elongation mark, the Arabic forms of Persian
# yeh and kaf, and Arabic-Indic and Persian digits.
_SPELLING_VARIANTS = str.maketrans("İيىك٠١٢٣٤٥٦٧٨٩۰۱۲۳۴۵۶۷۸۹", "iییک" + 2 * "0123456789", "\u200c\u200d\u0640")
_STEMMER = PorterStemmer()


@functools.lru_cache(maxsize=1 << 16)
def _stem_word(word: str) -> str:
    return _STEMMER.stem(word) if len(word) > 3 and word.isascii() else word


def tokenize_words(text: str) -> list[str]:
    """Returns case-folded, stemmed words. Matches rouge-score's tokenizer on ASCII, but keeps non-ASCII letters."""
    return [_stem_word(word) for word in _WORD.findall(_fold_case(text))]


def _fold_case(text: str) -> str:
    if text.isascii():
        return text.lower()
    # "İ".lower() is "i" and a combining dot.
    return unicodedata.normalize("NFC", text.translate(_SPELLING_VARIANTS).casefold().replace("i\u0307", "i"))


def _resolve_dotless_i(texts: list[str]) -> list[str]:
    """Lowercases "I" to the Turkish dotless i in each word that one of `texts` spells with that letter."""
    dotless_words = {
        _fold_case(word.replace("I", "ı"))
        for text in texts
        if "ı" in text
        for word in _WORD.findall(text)
        if "ı" in word
    }

    def replace_word(match: regex.Match[str]) -> str:
        word = match[0].replace("I", "ı")
        return word if _fold_case(word) in dotless_words else match[0]

    return [_WORD.sub(replace_word, text) for text in texts] if dotless_words else texts


class _RougeTokenizer:
    """The tokenizer interface of `RougeScorer`."""

    tokenize = staticmethod(tokenize_words)


def compute_rouge(
    predictions: Sequence[str], references: Sequence[Sequence[str]], rouge_types: Sequence[str] = ROUGE_TYPES
) -> np.ndarray:
    """Returns F1 [rows, rouge_types] in percent, the maximum over each row's references.

    ROUGE-L takes quadratic time in the text length.
    """
    scorer = RougeScorer(list(rouge_types), tokenizer=_RougeTokenizer)
    rows = [_resolve_dotless_i([prediction, *row]) for prediction, row in zip(predictions, references, strict=True)]
    if "rougeLsum" in rouge_types:  # rougeLsum expects one sentence per line
        rows = [[_SENTENCE_BOUNDARY.sub("\n", text) for text in row] for row in rows]
    scores = (scorer.score_multi(row_references, prediction) for prediction, *row_references in rows)
    f1_scores = np.array([[score[rouge_type].fmeasure for rouge_type in rouge_types] for score in scores])
    return 100 * f1_scores.reshape(-1, len(rouge_types))


def compute_bleu(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Returns case-insensitive corpus BLEU. Rows may have different numbers of references."""
    reference_streams: Any = [
        [row[index] if index < len(row) else None for row in references] for index in range(max(map(len, references)))
    ]
    tokenizer_name = _select_bleu_tokenizer("".join(row[0] for row in references[:_SCRIPT_DETECTION_ROWS]))
    scorer = sacrebleu.BLEU(lowercase=True, tokenize=tokenizer_name, force=True)
    return scorer.corpus_score(list(predictions), reference_streams).score


def _select_bleu_tokenizer(text: str) -> str:
    """Returns "char" if over 25% of `text` is in a script without spaces, "13a" if half is ASCII, or else "intl"."""
    if 4 * len(_UNSPACED_CHARACTER.findall(text)) > len(text):
        return "char"
    return "13a" if 2 * len(text.encode("ascii", "ignore")) >= len(text) else "intl"


def compute_mean_metrics(predictions: Sequence[str], row_scores: np.ndarray) -> dict[str, float]:
    """Returns mean ROUGE, the fraction of distinct predictions and the mean word count.

    `row_scores` is [rows, n], for the first n of `ALL_ROUGE_TYPES`.
    """
    return dict(zip(ALL_ROUGE_TYPES, row_scores.mean(0).tolist(), strict=False)) | {
        "distinct": len({prediction.lower() for prediction in predictions}) / len(predictions),
        "words": compute_mean_word_count(predictions),
    }


def compute_scores(
    predictions: Sequence[str], references: Sequence[Sequence[str]], row_scores: np.ndarray | None = None
) -> dict[str, Any]:
    """Returns the mean metrics, BLEU and, from `MIN_BOOTSTRAP_ROWS` rows, 95% confidence intervals of ROUGE.

    `row_scores` [rows, ALL_ROUGE_TYPES] is computed if it is None.
    """
    if row_scores is None:
        row_scores = compute_rouge(predictions, references, ALL_ROUGE_TYPES)
    intervals = {}
    if len(row_scores) >= MIN_BOOTSTRAP_ROWS:
        intervals = dict(zip(ALL_ROUGE_TYPES, _compute_bootstrap_intervals(row_scores), strict=True))
    return {
        **compute_mean_metrics(predictions, row_scores),
        "intervals": intervals,
        "bleu": compute_bleu(predictions, references),
    }


def _compute_bootstrap_intervals(values: np.ndarray) -> list[list[float]]:
    """Returns the 95% confidence interval of each column mean of `values` [rows, columns], with a fixed seed."""
    rng = np.random.default_rng(0)
    resampled_means = [values[rng.integers(len(values), size=len(values))].mean(0) for _ in range(_RESAMPLE_COUNT)]
    return np.percentile(resampled_means, [2.5, 97.5], axis=0).T.tolist()


def run_paired_test(first_scores: np.ndarray, second_scores: np.ndarray) -> dict[str, dict[str, Any]]:
    """Runs a two-sided paired permutation test on two systems' scores, each [rows, ALL_ROUGE_TYPES].

    Returns, per ROUGE type, the mean of second minus first ("lead"), its confidence interval and the p-value.
    """
    differences = second_scores - first_scores
    rng = np.random.default_rng(0)
    permuted_sums = np.array([rng.choice([-1.0, 1.0], len(differences)) @ differences for _ in range(_RESAMPLE_COUNT)])
    extreme_counts = (np.abs(permuted_sums) >= np.abs(differences.sum(0)) - 1e-9).sum(0)
    p_values = (1 + extreme_counts) / (1 + _RESAMPLE_COUNT)
    has_enough_rows = len(differences) >= MIN_BOOTSTRAP_ROWS
    intervals = _compute_bootstrap_intervals(differences) if has_enough_rows else [None] * len(ALL_ROUGE_TYPES)
    results = zip(ALL_ROUGE_TYPES, differences.mean(0).tolist(), intervals, p_values.tolist(), strict=True)
    return {
        rouge_type: {"lead": difference, "interval": interval, "p": p_value}
        for rouge_type, difference, interval, p_value in results
    }


def compute_mean_word_count(texts: Sequence[str]) -> float:
    return sum(len(_WORD.findall(text)) for text in texts) / len(texts)


def take_first_words(text: str, word_count: int) -> str:
    for index, match in enumerate(_WORD.finditer(text), 1):
        if index == word_count:
            return text[: match.end()]
    return text
