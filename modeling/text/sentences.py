"""Sentence boundaries in a truncated summary, whose last period may belong to an abbreviation."""

import regex

from winsum.modeling.text.words import HONORIFICS, SENTENCE_TERMINATORS, find_occurrences, lowercase_preserving_offsets

_MAX_ABBREVIATION_LENGTH = 7  # for abbreviations that are recognized only by the word that follows
# Abbreviations that often precede an uppercase letter, so that Unicode's sentence rules (UAX #29) break after them.
# CLDR's lists need the text's language, which is unknown. Omits those that are common words or have no vowel.
_ABBREVIATIONS_BY_LANGUAGE = {
    "English": "approx apr aug ave capt col corp dec dept esp feb gen gov hon inc incl lieut messrs nov oct pres "
    "prof rev sen sep sept supt univ vol viz",
    "German": "abb abs allg bspw ca dipl ehem evtl exkl geb inkl ing insb sog tel",
    "Romance": "aprox av avda dott dra dña env lic mlle mme pág sig sra srta ud uds",
    "Dutch, Polish, Turkish": "bijv mevr ul doç",
    "Russian, Ukrainian": "ул ок ім вул проф акад напр тыс доц обл",
    "Hindi, Bengali": "डॉ प्रो पं रु ডা ড মো",
}
_ABBREVIATIONS = {*HONORIFICS, *" ".join(_ABBREVIATIONS_BY_LANGUAGE.values()).split()}
_TERMINATORS = regex.escape(SENTENCE_TERMINATORS)
# Terminators, then closing brackets and quotes. A period directly before a letter or digit is inside a token.
_SENTENCE_END = regex.compile(
    rf"(?V1)(?P<terminator>[{_TERMINATORS}]++)(?!(?<=[.．])[\p{{LC}}\p{{N}}])"
    r"""(?:[\p{Pe}”’]|["'“‘»«](?!\w)| »(?!\w))*+"""
)
_PRECEDING_WORD = regex.compile(r"(?r)(?<![\w'’])[\p{L}\p{M}]+|(?<![\w.,])\d+")
_CONSONANTS = regex.compile(r"(?V1)[[A-ZБ-Щ]--[AEIOUYЕИЙОУ]]?[[b-zб-щ]--[eiouyеийоу]]+")  # bzw, Nr, Ltd, млн
_ORDINAL_PREFIX = regex.compile(r"(?ri)(?:^|\n|\b(?:am|im|vom|zum|zur|de[mnrs]|die|das) ) *")  # list items, German
_INITIAL = regex.compile(r"(?!I)\p{LC}")
_CONTINUATION = regex.compile(r"[,;:]| [\p{Ll}\p{N}\p{Sc}]")


def find_last_sentence_end(summary: str, source: str) -> int:
    """Returns the offset after the last complete sentence of `summary`, or 0. `source` is the summarized text."""
    for match in reversed(list(_SENTENCE_END.finditer(summary))):
        word = _PRECEDING_WORD.match(summary, 0, match.start()) if match[0] == "." else None
        if not (word and _is_abbreviation(word[0], summary[: word.start()], summary[match.end() :], source)):
            return match.end()
    return 0


def _is_abbreviation(word: str, prefix: str, suffix: str, source: str) -> bool:
    """Classifies `word` in the summary `f"{prefix}{word}.{suffix}"`. An ordinal such as "3." counts too."""
    if suffix.startswith("\n"):
        return False
    if word.isdecimal():
        if len(word) > 2:
            return False
        if _ORDINAL_PREFIX.match(prefix):
            return True
    elif word.lower() in _ABBREVIATIONS:
        return True
    elif not prefix.rstrip(" ")[-1:].isdecimal() and (_INITIAL.fullmatch(word) or _CONSONANTS.fullmatch(word)):
        return True  # after a number it is a unit, as in "5 kg."
    if (
        suffix[1:2].isupper()
        or len(word) > _MAX_ABBREVIATION_LENGTH
        or ((prefix + word).islower() and source.islower())
    ):
        return False
    # Otherwise check `source`: an abbreviation always has its period, and the sentence continues after it.
    offsets = find_occurrences(lowercase_preserving_offsets(word), source, lowercase_preserving_offsets(source))
    ends = [offset + len(word) for offset in offsets]
    if not ends:
        return bool(_CONTINUATION.match(suffix)) and not (prefix + word).islower()
    return all(source.startswith(".", end) and _CONTINUATION.match(source, end + 1) for end in ends)
