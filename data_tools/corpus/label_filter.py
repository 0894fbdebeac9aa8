"""Rejects degenerate pseudo-labels."""

import re
from collections import Counter

from winsum.data_tools.corpus import schema
from winsum.modeling.text.words import extract_words

_SPECIAL_TOKEN_PATTERN = re.compile(r"<(?:unk|pad|/s|extra_id_\d+|\|[\w ]+\|)>|\ufffd")
_MAX_TRIGRAM_COUNT = 2
_MAX_VERBATIM_WORDS = 12  # a summary of at most this many words may be as long as its text
_MAX_LENGTH_RATIO = 0.9


def get_rejection_reason(text: str, summary: str) -> str | None:
    """Returns one of `schema.REJECTED_*`, or None if `summary` is acceptable as a label for `text`."""
    words = extract_words(summary)
    if not words:
        return schema.REJECTED_NO_WORDS
    if any(token not in text for token in _SPECIAL_TOKEN_PATTERN.findall(summary)):
        return schema.REJECTED_SPECIAL_TOKEN
    if max(Counter(zip(words, words[1:], words[2:], strict=False)).values(), default=0) > _MAX_TRIGRAM_COUNT:
        return schema.REJECTED_REPETITION
    if len(words) > _MAX_VERBATIM_WORDS and len(summary) >= _MAX_LENGTH_RATIO * len(text):
        return schema.REJECTED_TOO_LONG
    return None
