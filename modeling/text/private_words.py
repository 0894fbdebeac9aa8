"""The words of the training texts that must stay out of the vocabulary and the lexicon, which ship with the model.

The model can still copy such a word from its input, as subword or byte tokens.
"""

import itertools
from collections import Counter
from collections.abc import Sequence

import regex

from winsum.modeling.text.words import PairWords, extract_unique_words, has_digit

MIN_COMMON_WORD_TEXTS = 20
_ADDRESS_RADIUS = 2  # this many space-separated chunks on each side of a number may be a street or a town

# A chunk of an email address, a URL, a host name, a path or a handle.
_has_address_syntax = regex.compile(r"[@/\\]|\w[.:=]\w").search
_is_character_or_symbol = regex.compile(r"\X|['’][sS]|[^\p{L}\p{N}]+").fullmatch


def find_private_words(texts: Sequence[str], pair_words: Sequence[PairWords]) -> set[str]:
    """Returns the lowercased words of `texts` that no summary contains and that are not common words.

    A common word has no digit, and occurs in lowercase and outside addresses in `MIN_COMMON_WORD_TEXTS` texts. Numbers,
    addresses and names are therefore private at any frequency. Characters, punctuation and field labels are public.
    `texts` are cleaned; `pair_words` is from `extract_pair_words`, with an empty summary for an unlabelled text.
    """
    text_words, summary_words = zip(*pair_words, strict=True)
    text_counts = Counter(itertools.chain.from_iterable(text_words))
    private_words = set(map(str.lower, text_counts))
    private_words -= set(map(str.lower, set().union(*summary_words)))
    private_words -= set(filter(_is_character_or_symbol, private_words))
    private_words -= _find_field_labels(texts, text_counts)
    candidates = {word for word in private_words if text_counts[word] >= MIN_COMMON_WORD_TEXTS and not has_digit(word)}
    prose_counts = Counter[str]()
    seen_numbers: set[str] = set()
    for text, words in zip(texts, text_words, strict=True):
        if candidates.isdisjoint(words):
            continue
        # By line, so that a numeric field does not hide the first words of the next field.
        prose = " ".join(_remove_addresses(line, seen_numbers) for line in text.split("\n"))
        for word in candidates & extract_unique_words(prose):
            prose_counts[word] += 1
            if prose_counts[word] == MIN_COMMON_WORD_TEXTS:
                candidates.remove(word)
                private_words.remove(word)
    return private_words


def _find_field_labels(texts: Sequence[str], text_counts: Counter[str]) -> set[str]:
    """Returns the lowercased words that precede a colon in most texts, such as "Subject"."""
    min_count = max(MIN_COMMON_WORD_TEXTS, len(texts) / 2)
    candidates = [word for word, count in text_counts.items() if count >= min_count and not word.islower()]
    return {
        word.lower()
        for word in filter(str.isalpha, candidates)
        if sum(f"{word}:" in text for text in texts) >= min_count
    }


def _remove_addresses(text: str, seen_numbers: set[str]) -> str:
    """Removes chunks with address syntax, and those near one of `seen_numbers`, to which it adds the text's numbers.

    The words of a recurring address thus count once, and a unit that follows many different numbers counts for each.
    """
    chunks = text.split()
    for index, chunk in [(index, chunk) for index, chunk in enumerate(chunks) if not chunk.isalpha()]:
        if chunk in seen_numbers:
            for neighbor in range(max(0, index - _ADDRESS_RADIUS), min(len(chunks), index + _ADDRESS_RADIUS + 1)):
                chunks[neighbor] = ""
        elif _has_address_syntax(chunk):
            chunks[index] = ""
        if has_digit(chunk):
            seen_numbers.add(chunk)
    return " ".join(chunks)
