"""Rates of errors that ROUGE does not measure.

Reference summaries have nonzero rates too, so each rate is reported with that of the references.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from winsum.modeling.text.lexicon import Lexicon
from winsum.modeling.text.words import (
    REPEAT_WINDOW,
    WORD_PATTERN,
    extract_unique_words,
    extract_words,
    has_digit,
    is_unspaced,
)

OPENING_WORD_COUNT = 5
_MIN_REPEATED_WORD_LENGTH = 4
_TOP_OPENING_COUNT = 3


def has_repeated_word(summary: str) -> bool:
    """Returns whether a word of at least four characters recurs within `REPEAT_WINDOW` words."""
    words = extract_words(summary)
    return any(
        len(word) >= _MIN_REPEATED_WORD_LENGTH and word in words[index + 1 : index + 1 + REPEAT_WINDOW]
        for index, word in enumerate(words)
    )


def count_openings(summaries: Sequence[str]) -> Counter[str]:
    """Counts the summaries by opening: their first `OPENING_WORD_COUNT` words, lowercased and without punctuation."""
    prefixes = (extract_words(summary)[:OPENING_WORD_COUNT] for summary in summaries)
    return Counter(("" if all(map(is_unspaced, words)) else " ").join(words) for words in prefixes if words)


def _find_novel_words(summary: str, text: str) -> set[str]:
    """Dictionary segmentation depends on the context, so a word of an unspaced script may match any substring."""
    words = {word.lower() for word in extract_unique_words(summary) if word[0].isalnum()}
    words -= {word.lower() for word in extract_unique_words(text)}
    return {word for word in words if not (is_unspaced(word) and word in text)}


def compute_error_rates(
    summaries: Sequence[str], texts: Sequence[str], lexicon: Lexicon | None = None
) -> dict[str, float]:
    """Returns the fraction of `summaries` with each error. "invented_words" is omitted without a `lexicon`."""
    novel_words = [_find_novel_words(summary, text) for summary, text in zip(summaries, texts, strict=True)]
    rates: dict[str, Any] = {
        "repeats": np.mean(list(map(has_repeated_word, summaries))),
        "commonest_opening": max(count_openings(summaries).values(), default=0) / len(summaries),
        "invented_numbers": np.mean([any(map(has_digit, words)) for words in novel_words]),
    }
    if lexicon and lexicon.words:
        known_words = {*lexicon.words, *map(str.lower, lexicon.names)}
        # A format 3 lexicon lists the graphemes of unspaced scripts, which are the matches of WORD_PATTERN.
        unknown_parts = (WORD_PATTERN.findall(" ".join(words - known_words)) for words in novel_words)
        rates["invented_words"] = np.mean([not known_words.issuperset(parts) for parts in unknown_parts])
    return {name: float(rate) for name, rate in rates.items()}


def find_frequent_openings(summaries: Sequence[str], references: Sequence[str]) -> list[dict[str, Any]]:
    """Returns the `_TOP_OPENING_COUNT` most frequent openings and every overused one, by descending frequency.

    An opening is overused if at least 1% of `summaries` have it, and more than twice as many as of `references`.
    """
    reference_counts = count_openings(references)
    row_count = len(summaries)
    openings = []
    for index, (opening, count) in enumerate(count_openings(summaries).most_common()):
        is_overused = count > 2 * max(1, reference_counts[opening]) and count >= row_count / 100
        if is_overused or index < _TOP_OPENING_COUNT:
            openings.append(
                {
                    "opening": opening,
                    "share": count / row_count,
                    "references": reference_counts[opening] / row_count,
                    "overused": is_overused,
                }
            )
    return openings
