"""Letter case as markers around lowercased text, so that "Great", "GREAT" and "great" map to one token."""

import re

LOWER, TITLE, UPPER = range(3)
CASE_COUNT = 3
TITLE_MARKER = "\x01"  # applies to the next letter
UPPER_START_MARKER = "\x02"
UPPER_END_MARKER = "\x03"
CASE_MARKERS = TITLE_MARKER + UPPER_START_MARKER + UPPER_END_MARKER

# Uppercase letters that round-trip through lower() and upper(). Others (İ, ẞ) stay unchanged, which is lossless too.
_UPPERCASE = "".join(c for c in map(chr, range(0x2000)) if c.isupper() and c.lower() != c and c.lower().upper() == c)
_UPPERCASE_RUN = re.compile(f"([{_UPPERCASE}][{_UPPERCASE}]*)")
_UPPER_SPAN = re.compile(f"{UPPER_START_MARKER}([^{UPPER_END_MARKER}]*){UPPER_END_MARKER}")
_TITLE_SPAN = re.compile(f"{TITLE_MARKER}+( ?[^{TITLE_MARKER}]?)")


def insert_case_markers(text: str) -> str:
    """Lowercases `text` reversibly. A marker precedes the word's leading space, which is part of its first token."""
    parts = _UPPERCASE_RUN.split(text)
    for index in range(1, len(parts), 2):
        is_single_letter = len(parts[index]) == 1
        run = parts[index].lower()
        if parts[index - 1].endswith(" "):
            parts[index - 1] = parts[index - 1][:-1]
            run = " " + run
        parts[index] = TITLE_MARKER + run if is_single_letter else UPPER_START_MARKER + run + UPPER_END_MARKER
    return "".join(parts)


def split_by_case(word: str) -> list[tuple[str, int]]:
    """Returns (lowercased part, case) pairs. Only mixed-case words such as "iPhone" have more than one."""
    lowercased = word.lower()
    if word == lowercased:
        return [(word, LOWER)]
    if word[0] in _UPPERCASE and word[1:] == lowercased[1:]:
        return [(lowercased, TITLE)]
    if word == lowercased.upper() and len(word) == len(lowercased):
        return [(lowercased, UPPER)]
    prefix, *segments = _UPPERCASE_RUN.split(word)
    parts = [(prefix, LOWER)]
    for run, suffix in zip(segments[::2], segments[1::2], strict=True):
        parts += [(run.lower() + suffix, TITLE)] if len(run) == 1 else [(run.lower(), UPPER), (suffix, LOWER)]
    return [part for part in parts if part[0]]


def apply_case_markers(marked_text: str) -> str:
    """The inverse of `insert_case_markers`."""
    return _TITLE_SPAN.sub(_uppercase_match, _UPPER_SPAN.sub(_uppercase_match, marked_text))


def _uppercase_match(match: re.Match[str]) -> str:
    return match[1].upper()
