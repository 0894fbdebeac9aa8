"""Word segmentation. Copying, repetition blocking and the lexicon constraint all operate on these words."""

import sys
from collections.abc import Iterable, Iterator

import regex

# Scripts written without spaces, as the body of a character class of the `regex` module.
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
REPEAT_WINDOW = 3  # a word that recurs within this many words counts as a repetition
SENTENCE_TERMINATORS = "".join(regex.findall(r"[\p{Sentence_Terminal}\n།]", "".join(map(chr, range(0xFFFF)))))
HONORIFICS = ("mr", "mrs", "ms", "dr", "st")  # a period after these does not reset REPEAT_WINDOW

# Word_Break properties are those of Unicode's text segmentation (UAX #29). ASCII has explicit rules instead.
_UNSPACED_LETTER = rf"[[{UNSPACED_SCRIPTS}ーｰﾞﾟ]&&[\p{{L}}\p{{M}}\p{{Nl}}\p{{No}}]]"
_LETTER = rf"[[\p{{L}}\p{{N}}\p{{M}}]--{_UNSPACED_LETTER}]"
_LETTERS = rf"{_LETTER}[{_LETTER}\p{{Join_Control}}]*"
_POSSESSIVE = rf"['’][sS](?!{_LETTER})"
_NUMBER_SEPARATOR = r"[.,:/：／－٫[[\p{WB=MidNum}\p{WB=MidNumLet}]--\p{ASCII}]]"
_LETTER_SEPARATOR = r"[[\p{WB=MidLetter}\p{WB=Format}׳]--[:：︓﹕]]"
_JOINER = rf"_+|(?<=\d){_NUMBER_SEPARATOR}(?=\d)|(?<=\d)-|-(?=\d)|(?!{_POSSESSIVE})['’]|{_LETTER_SEPARATOR}"
_KATAKANA_CONTINUATION = r"[\p{WB=Katakana}\p{M}ﾞﾟ]"
_WORD = rf"{_LETTERS}(?:(?:{_JOINER}){_LETTERS})*|{_POSSESSIVE}|\p{{Katakana}}{_KATAKANA_CONTINUATION}*"
# Flag emoji have a separate branch because \X takes quadratic time on a run of regional indicators.
SYMBOL = r"\.+|!+|\?+|-+|=+|\*+|\p{Regional_Indicator}{1,2}|(?! )\X"
# 3.50, AB-12, don't, read_file and a run of Katakana are one match each; so are 's, a run of periods, and any other
# grapheme. `split_words` groups the graphemes of the other unspaced scripts into words.
WORD_PATTERN = regex.compile(rf"(?V1){_WORD}|{SYMBOL}")
_DICTIONARY_LETTER = rf"[{_UNSPACED_LETTER}--\p{{Katakana}}]"
_EXTENDER = r"[\p{M}\p{Join_Control}]"
_WORD_OR_UNSPACED_RUN = regex.compile(
    rf"(?V1)({_WORD})|({_DICTIONARY_LETTER}[{_DICTIONARY_LETTER}{_EXTENDER}]*+)|({SYMBOL})"
)
# No match spans a boundary of `split_words`, which can lie inside a grapheme of an unspaced script.
SUBWORD_PATTERN = regex.compile(rf"(?V1){_WORD}|{_DICTIONARY_LETTER}{_EXTENDER}*+|{SYMBOL}")
# Also spans digit groups that spaces separate, as in "12 500", to which cleaning normalizes no-break spaces.
_INDIVISIBLE_SPAN = regex.compile(rf"(?V1)\d{{1,3}}(?: \d{{3}})+(?:[.,]\d+)?(?!\d)|{_WORD}|{SYMBOL}")
# Katakana has no letter case to distinguish a name from a loanword, so both are treated as names.
KATAKANA_NAME_PATTERN = regex.compile(rf"\p{{Katakana}}{_KATAKANA_CONTINUATION}+")
# An uppercase letter that is not sentence-initial, which suggests a proper name.
NAME_PATTERN = regex.compile(r"(?V1)\b(?:\p{Lu}(?<=[\p{Ll},] [\p{P}--[,.]]?.)|\p{Lu}*+\p{Ll}++\p{Lu})")
is_unspaced = regex.compile(rf"[[{UNSPACED_SCRIPTS}]--[\p{{M}}\p{{GCB=SpacingMark}}]]", regex.V1).match
has_digit = regex.compile(r"\d").search
_is_word_character = regex.compile(rf"(?V1){_LETTER}|_").match

PairWords = tuple[tuple[str, ...], ...]  # (unique words of the text, unique words of the summary)


def split_words(text: str) -> list[str]:
    """Returns the words and symbols of `text`, without spaces. ICU's dictionaries segment the unspaced scripts."""
    if text.isascii():
        return WORD_PATTERN.findall(text)
    words: list[str] = []
    for word, unspaced_run, symbol in _WORD_OR_UNSPACED_RUN.findall(text):
        if unspaced_run:
            from icu4py.breakers import WordBreaker  # not among the requirements of a format 3 export

            words += WordBreaker(unspaced_run, "und")
        else:
            words.append(word or symbol)
    return words


def extract_unique_words(cleaned_text: str) -> set[str]:
    chunks = set(cleaned_text.split(" "))
    # Fast path: an alphabetic ASCII chunk is exactly one word, so it can skip `split_words`.
    alphabetic_words = set(filter(str.isalpha, chunks)) if cleaned_text.isascii() else set()
    return alphabetic_words.union(split_words(" ".join(chunks - alphabetic_words)))


def extract_pair_words(pairs: Iterable[tuple[str, str]]) -> list[PairWords]:
    """Returns the unique words of each (text, summary) pair, interned to save memory."""
    return [tuple(tuple(map(sys.intern, extract_unique_words(text))) for text in pair) for pair in pairs]


def extract_words(text: str) -> list[str]:
    """Returns the lowercased words of `text` in order, without punctuation."""
    return [word for word in split_words(text.lower()) if word[0].isalnum()]


def find_word_ends(text: str) -> list[int]:
    """Returns the offsets at which truncating `text` splits no `WORD_PATTERN` match and no number."""
    return [match.end() for match in _INDIVISIBLE_SPAN.finditer(text)]


def find_last_word_end(truncated_text: str, source: str) -> int:
    """Returns the length of `truncated_text`, less its last word if that is only the start of a word in `source`."""
    ends = [0, *find_word_ends(truncated_text)]
    # A trailing separator is a match of its own, so the last two matches are tested together first.
    for start in ends[-3:-1]:
        suffix = truncated_text[start:].lstrip(" ")
        if suffix.isascii() and not suffix[:1].isdecimal():
            continue  # the search tracks these words itself
        lengths = {len(word) for word in _INDIVISIBLE_SPAN.findall(source) if word.startswith(suffix)}
        if lengths and len(suffix) not in lengths:
            return start
    return len(truncated_text)


def find_occurrences(word: str, text: str, lowercased_text: str) -> Iterator[int]:
    """Yields the offsets in `text` of case-insensitive matches of the lowercase `word` at word boundaries.

    `lowercased_text` must be `lowercase_preserving_offsets(text)`.
    """
    start = lowercased_text.find(word)
    while start >= 0:
        is_inside_word = (start and _is_word_character(word) and _is_word_character(text, start - 1)) or (
            _is_word_character(word[-1]) and _is_word_character(text, start + len(word))
        )
        if not is_inside_word:
            yield start
        start = lowercased_text.find(word, start + len(word))


def lowercase_preserving_offsets(text: str) -> str:
    """Like `str.lower`, except for "İ", whose lowercase form has two code points."""
    return text.replace("İ", "I").lower()
