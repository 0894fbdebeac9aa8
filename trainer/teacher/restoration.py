"""Restores the characters that a teacher's vocabulary lacks by aligning its summary with the source text."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Set

from winsum.trainer.teacher.schema import UNKNOWN_CHARACTERS, Reply

UNKNOWN_MARKER = "\ufffd"  # replaces the unknown token in a decoded completion
_MIN_DISTINCTIVE_LENGTH = 3  # a shorter remainder, such as "So" of "São", can be an unrelated word


def restore_characters(summary: str, text: str, unknown_characters: Set[str]) -> Reply:
    """Replaces each word of `summary` that lost `unknown_characters` by its spelling in `text`.

    The teacher either emits UNKNOWN_MARKER or omits the character. Words are matched by their remaining characters,
    then by their neighbours. Returns an UNKNOWN_CHARACTERS error if a word has no unique match.
    """
    if not unknown_characters and UNKNOWN_MARKER not in summary:
        return Reply(summary)
    removed_characters = UNKNOWN_MARKER + "".join(unknown_characters)
    word_pattern = re.compile(rf"([\w{re.escape(removed_characters)}]+)")
    deletions = dict.fromkeys(map(ord, removed_characters))
    text_words = word_pattern.findall(text)
    parts = word_pattern.split(summary)  # separators at even indices, words at odd indices
    text_keys, summary_keys = (
        [word.translate(deletions).casefold() for word in words] for words in (text_words, parts[1::2])
    )
    indices_by_key = defaultdict(list)
    for text_index, key in enumerate(text_keys):
        indices_by_key[key].append(text_index)
    for index, (word, key) in enumerate(zip(parts[1::2], summary_keys, strict=True)):
        has_marker = UNKNOWN_MARKER in word
        scores: dict[str, int] = {}  # candidate spelling -> number of matching neighbours
        for text_index in indices_by_key[key]:
            dropped_characters = unknown_characters & set(text_words[text_index])
            needs_restoration = (
                bool(dropped_characters) if has_marker else any(map(_is_significant, dropped_characters))
            )
            if needs_restoration or not has_marker:
                spelling = text_words[text_index] if needs_restoration else word
                score = sum(
                    0 <= index + offset < len(summary_keys)
                    and 0 <= text_index + offset < len(text_keys)
                    and summary_keys[index + offset] == text_keys[text_index + offset]
                    for offset in (-1, 1)
                )
                scores[spelling] = max(score, scores.get(spelling, 0))
        if not has_marker and scores.keys() <= {word}:
            continue
        best_spellings = [spelling for spelling, score in scores.items() if score == max(scores.values())]
        is_distinctive = len(key) >= _MIN_DISTINCTIVE_LENGTH or (has_marker and key)
        if len(best_spellings) != 1 or not (is_distinctive or scores[best_spellings[0]]):
            return Reply("", UNKNOWN_CHARACTERS)
        parts[2 * index + 1] = best_spellings[0]
    return Reply("".join(parts))


def _is_significant(character: str) -> bool:
    """False for emoji and punctuation, which a summary can omit without changing a word or an amount."""
    category = unicodedata.category(character)
    return (category[0] in "LMN" and character != "\ufe0f") or category == "Sc"
