"""Closing the brackets and quotation marks that a summary leaves open."""

import unicodedata

import regex

_CLOSING_QUOTES = {'"': '"', "“": "”", "”": "”", "„": "“", "‘": "’", "‚": "‘", "«": "»", "»": "«", "‹": "›", "›": "‹"}
_QUOTE_CLASSES = ('"“”„', "‘’‚", "«»", "‹›")  # any mark closes another of its class: conventions vary by language
_DELIMITER = regex.compile(r"""[\p{Ps}\p{Pe}"“”‘’«»‹›]""")
_EMOTICON = regex.compile(r"(?<=[:;=]['-]?)[(\[{]+(?!\w)")
_APOSTROPHE = regex.compile(r"(?<=\w)[‘’](?=\w)|‘(?=\d\d|(?:em|n|til|cause)\b)")
# An opening mark directly precedes its content. French puts a space after a guillemet.
_OPENING = regex.compile(r"""(?V1)[\p{Ps}--[„‚]](?!\s)|(?<![\p{LC}\p{N}.,!?)%])(?:["“”„‘‚»›](?![\s,])|[«‹])""")
_DANGLING_SEPARATORS = " ,;，、"


def close_brackets(summary: str) -> str:
    """Appends the closing marks that `summary` lacks, and removes an opening mark that has nothing after it.

    Emoticons, apostrophes, inch marks and unmatched closing marks, as in "1)", are left unchanged.
    """
    open_offsets: list[int] = []
    for match in _DELIMITER.finditer(summary):
        offset = match.start()
        if _EMOTICON.match(summary, offset) or _APOSTROPHE.match(summary, offset):
            continue
        closed_offsets = [start for start in open_offsets if _is_pair(summary[start], match[0])]
        if closed_offsets:
            del open_offsets[open_offsets.index(closed_offsets[-1]) :]
        elif _OPENING.match(summary, offset):
            open_offsets.append(offset)
    if not open_offsets:
        return summary
    summary = summary.rstrip(_DANGLING_SEPARATORS)
    while open_offsets and 0 < open_offsets[-1] == len(summary) - 1:
        summary = summary[: open_offsets.pop()].rstrip(_DANGLING_SEPARATORS)
    return summary + "".join(_get_closing_mark(summary[offset : offset + 2]) for offset in reversed(open_offsets))


def _is_pair(opening: str, closing: str) -> bool:
    """Any closing bracket closes any opening bracket, as in the interval "[0, 1)"."""
    if opening not in _CLOSING_QUOTES:
        return unicodedata.category(closing) == "Pe"
    if opening == closing and opening in "“„‘‚«‹":  # a nested quotation
        return False
    return any(opening in marks and closing in marks for marks in _QUOTE_CLASSES)


def _get_closing_mark(text: str) -> str:
    """`text` starts with an opening mark. Unicode encodes a closing bracket one or two code points after its pair."""
    if text[0] in _CLOSING_QUOTES:
        return " " * text.endswith(" ") + _CLOSING_QUOTES[text[0]]
    successors = (chr(ord(text[0]) + distance) for distance in (1, 2))
    return next((character for character in successors if unicodedata.category(character) == "Pe"), "")
