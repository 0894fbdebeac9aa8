"""Word statistics of the training set: the words that a summary may use without copying, and which are names."""

import math
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from winsum.modeling.text.words import (
    KATAKANA_NAME_PATTERN,
    NAME_PATTERN,
    SENTENCE_TERMINATORS,
    WORD_PATTERN,
    PairWords,
    extract_words,
    find_occurrences,
    has_digit,
    lowercase_preserving_offsets,
)

_MIN_ROW_COUNT = 3
_FUNCTION_WORD_CANDIDATES = 30
_MAX_FUNCTION_WORD_LENGTH = 3
_MAX_ACRONYM_LENGTH = 3  # applies to acronyms that are also common words: US, IT
_MAX_SAMPLE_ROWS = 2000
# A name is listed only if at least this fraction of the summaries that contain it have a text that does not.
# Below it, those rows are treated as label noise.
_MIN_UNSUPPORTED_FRACTION = 0.25
_CLOSING_PUNCTUATION = ".,;:!?)”’"


@dataclass(frozen=True)
class Lexicon:
    """`serialization/schemas.py` defines the stored form, `lexicon.json`."""

    words: list[str] = field(default_factory=list)  # lowercase, by descending row count
    names: list[str] = field(default_factory=list)  # names and numbers that summaries use without source support
    preserves_case: bool = True  # false if summaries change the case of names, as uppercase headlines do
    has_sentence_summaries: bool = False  # most summaries end with a sentence terminator
    has_line_breaks: bool = True  # at least one summary contains a newline
    median_summary_words: int = 1
    min_source_words: int = 0  # a shorter text is out of distribution
    max_unknown_fraction: float = 1.0  # a text with a larger fraction of unlisted words is out of distribution

    @classmethod
    def from_pairs(
        cls, pairs: Sequence[tuple[str, str]], pair_words: Sequence[PairWords], private_words: Container[str] = ()
    ) -> "Lexicon":
        """`pairs` are cleaned (text, summary) pairs with distinct texts; `pair_words` is from `extract_pair_words`.

        The lowercase `private_words` are not listed.
        """
        # Each counter counts rows, not occurrences.
        row_counts = Counter[str]()
        cased_counts = Counter[str]()  # only the lowercase keys are read
        name_counts = Counter[str]()
        summary_counts = Counter[str]()
        unsupported_counts = Counter[str]()  # the word is in the summary but not in the text
        case_preserved_counts = Counter[bool]()
        name_spellings: dict[str, str] = {}
        summary_names: set[str] = set()
        for (text, summary), unique_words in zip(pairs, pair_words, strict=True):
            text_words, summary_words = map(set, unique_words)
            lowercased_text_words = set(map(str.lower, text_words))
            lowercased_summary_words = set(map(str.lower, summary_words))
            text_names = _extract_names(text) & text_words
            row_counts.update(lowercased_text_words | lowercased_summary_words)
            cased_counts.update(text_words | summary_words)
            name_counts.update({name.lower() for name in text_names})
            summary_names |= _extract_names(summary)
            summary_counts.update(lowercased_summary_words)
            unsupported_counts.update(lowercased_summary_words - lowercased_text_words)
            case_preserved_counts.update(
                name in summary_words
                for name in text_names
                if name.lower() in lowercased_summary_words and name.istitle()
            )
            name_spellings.update({name.lower(): name for name in sorted(text_names)})
        # Summaries reveal names that are always line-initial in the texts, such as chat speakers. Title case also
        # capitalizes common words, so a word that ever occurs in lowercase is excluded.
        for name in sorted(summary_names):
            if not cased_counts[name.lower()]:
                name_counts[name.lower()] += 1
                name_spellings.setdefault(name.lower(), name)
        frequent_words = sorted(
            (word for word, count in row_counts.items() if count >= _MIN_ROW_COUNT and word not in private_words),
            key=lambda word: (-row_counts[word], word),
        )
        entities = {
            word
            for word in frequent_words
            if has_digit(word)
            or KATAKANA_NAME_PATTERN.match(word)
            or (name_counts[word] > cased_counts[word] and word[1:2].isalpha())
        }
        known_words = {
            word
            for word in frequent_words
            if word not in entities
            or unsupported_counts[word] >= max(_MIN_ROW_COUNT, _MIN_UNSUPPORTED_FRACTION * summary_counts[word])
        }
        sample = pairs[:: math.ceil(len(pairs) / _MAX_SAMPLE_ROWS)]
        sources = [extract_words(text) for text, _ in sample]
        unknown_fractions = [np.mean([word not in known_words for word in source or [""]]) for source in sources]
        unknown_p99 = np.quantile(unknown_fractions, 0.99)
        is_sentence = [summary.rstrip("\"'”’)")[-1:] in SENTENCE_TERMINATORS for _, summary in sample]
        return cls(
            words=[word for word in frequent_words if word not in entities],
            names=[
                name_spellings.get(word, word) for word in frequent_words if word in entities and word in known_words
            ],
            preserves_case=case_preserved_counts[False] <= 3 * case_preserved_counts[True],
            has_sentence_summaries=bool(np.mean(is_sentence) > 0.7),
            has_line_breaks=any("\n" in summary for _, summary in pairs),
            median_summary_words=max(1, round(np.median([len(extract_words(summary)) for _, summary in sample]))),
            min_source_words=math.ceil(np.quantile(list(map(len, sources)), 0.01) / 2),
            max_unknown_fraction=round(float(unknown_p99 + (1 - unknown_p99) / 4), 3),
        )

    def merge_words(self, parent: "Lexicon") -> "Lexicon":
        """Returns a copy that also lists the words and names of `parent`, for a fine-tuned model."""
        known_words = self._word_set | self._name_spellings.keys()
        return replace(
            self,
            words=self.words + [word for word in parent.words if word not in known_words],
            names=self.names + [name for name in parent.names if name.lower() not in known_words],
        )

    @cached_property
    def _word_set(self) -> set[str]:
        return set(self.words)

    @cached_property
    def _name_spellings(self) -> dict[str, str]:
        return {name.lower(): name for name in self.names}

    @property
    def function_words(self) -> list[str]:
        """Short, frequent words such as "the", "of" and "as", which may recur within `REPEAT_WINDOW`."""
        candidates = [word for word in self.words if word.isalpha()][:_FUNCTION_WORD_CANDIDATES]
        return [word for word in candidates if len(word) <= _MAX_FUNCTION_WORD_LENGTH]

    def restore_source_casing(self, words: list[str], text: str) -> tuple[list[str], bool]:
        """Copies the case and spacing of names and identifiers from `text` to a summary's `words`.

        Returns the corrected words, and whether any of them is a name or number that `text` does not contain.
        """
        lowercased_text = lowercase_preserving_offsets(text)
        keys = [lowercase_preserving_offsets(word.lstrip(" ")) for word in words]
        restored_words: list[str] = []
        has_unsupported_name = False
        for index, (spaced_word, key) in enumerate(zip(words, keys, strict=True)):
            word = spaced_word.lstrip(" ")
            if key[:1].isalnum() and key != "a" and f" {word} " not in text:
                offsets = list(find_occurrences(key, text, lowercased_text))
                if has_digit(key):  # compare segmented words, so that "5" does not match inside "3.5"
                    has_unsupported_name |= key not in WORD_PATTERN.findall(lowercased_text)
                has_unsupported_name |= not offsets and key in self._name_spellings
                word = self._select_spelling(word, key, text, offsets) if self.preserves_case else word
            has_space = spaced_word[:1] == " "
            if index and not (key[:1].isalnum() and keys[index - 1][-1:].isalnum()):
                has_space = _infer_leading_space(keys[max(0, index - 2) : index + 1], text, lowercased_text, has_space)
            restored_words.append(" " * has_space + word)
        return restored_words, has_unsupported_name

    def _select_spelling(self, word: str, key: str, text: str, offsets: list[int]) -> str:
        """Selects the case of `word`, whose lowercase form `key` occurs in `text` at `offsets`."""
        spellings = [text[offset : offset + len(key)] for offset in offsets]
        if word in spellings:
            return word
        if word not in (key, key.upper(), key.capitalize()):  # the word's tokens have inconsistent cases
            word = key if word[0].islower() else key.capitalize()
        if not spellings:
            return self._name_spellings.get(key, word)
        if key in spellings:
            return word if key.replace("'", "").replace("’", "").isalpha() else key
        if self.words and key not in self._word_set:
            return spellings[0]
        # A common word may be capitalized only because it starts a sentence or is uppercased for emphasis.
        names = (name for name, offset in zip(spellings, offsets, strict=True) if NAME_PATTERN.match(text, offset))
        return next((name for name in names if not name.isupper() or len(name) <= _MAX_ACRONYM_LENGTH), word)


def _infer_leading_space(words: list[str], text: str, lowercased_text: str, default: bool) -> bool:
    """Returns whether `text` has a space before the last of `words` (M&Ms, C++, --force), or `default` if ambiguous."""
    *_, previous, current = words
    if current[:1] in _CLOSING_PUNCTUATION:
        return default
    occurs_joined, occurs_spaced = (
        any(True for _ in find_occurrences(previous + separator + current, text, lowercased_text))
        for separator in ("", " ")
    )
    # A missing space after punctuation is treated as a typo, except in a dotted name such as setup.py.
    if occurs_joined and previous[-1:] in _CLOSING_PUNCTUATION:
        occurs_joined = (
            previous == "." and current.isalnum() and previous + current in text and "".join(words) in lowercased_text
        )
    return default if occurs_joined == occurs_spaced else occurs_spaced


def _extract_names(text: str) -> set[str]:
    return {word[0] for match in NAME_PATTERN.finditer(text) if (word := WORD_PATTERN.match(text, match.start()))}
