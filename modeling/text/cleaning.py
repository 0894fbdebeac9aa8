"""Text cleaning, applied to every text in training and inference."""

import html
import html.entities
import itertools
import re
import unicodedata

import regex

from winsum.modeling.text.html_text import HtmlCandidate

MAX_TEXT_CHARACTERS = 1 << 17  # of a cleaned text: 8 for each token of the largest max_source_length
_MAX_RAW_CHARACTERS = 1 << 23  # before cleaning; embedded images and style sheets can precede the visible text

_INLINE_TAGS = "a|abbr|b|big|code|em|font|i|mark|s|small|span|strike|strong|sub|sup|u|wbr"
_BLOCK_TAGS = (
    "article|blockquote|body|br|center|dd|div|dl|dt|figcaption|figure|footer|h[1-6]|head|header|hr|html|img|li|meta"
    "|ol|p|pre|section|table|tbody|td|th|thead|title|tr|ul"
)
# Matches only known tags with name=value attributes, so "3 < 5", "a<b and c>d" and "<me@example.org>" are preserved.
_ATTRIBUTES = r"""(?:\s++[\w:-]++\s*+=\s*+(?:"[^"<>]*+"|'[^'<>]*+'|[^\s<>]++))*+\s*+/?>"""
TAG_PATTERN = re.compile(
    r"(?<!\w)`[^`\n]*+`|<!--[^<>]*+>"
    rf"|<(?P<closing>/?)(?P<name>(?P<inline>{_INLINE_TAGS})|{_BLOCK_TAGS})(?P<attributes>{_ATTRIBUTES})",
    re.IGNORECASE,
)
_CLOSING_TAG = re.compile(r"</(\w+)\s*+>")
_VOID_TAGS = ("br", "hr", "wbr")
_OPTIONALLY_CLOSED_TAGS = ("p", "li")
_ENTITY = re.compile(r"&(#\d{1,7};|#[xX][0-9a-fA-F]{1,6};|\w{2,31};)")
# Control characters (the tokenizer reserves some as markers), soft hyphens, zero-width spaces, lone surrogates, BOMs.
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\u200b\ud800-\udfff\ufeff]")
# NFC sorts each run of combining marks in quadratic time, so longer runs are normalized in parts.
_LONG_MARK_RUN = regex.compile(r"\p{M}{128}")


def clean_text(text: str) -> str:
    """Removes HTML markup and control characters, decodes entities, normalizes to NFC and collapses whitespace.

    Returns at most `MAX_TEXT_CHARACTERS` characters, and normalizes only the prefix of `text` that yields them.
    """
    if "<" in text:
        text = _remove_markup(text[:_MAX_RAW_CHARACTERS])
    prefix_length = MAX_TEXT_CHARACTERS * 5 // 4
    cleaned_text = _normalize_text(text[:prefix_length])
    while len(cleaned_text) < MAX_TEXT_CHARACTERS and prefix_length < min(len(text), _MAX_RAW_CHARACTERS):
        prefix_length *= 4
        cleaned_text = _normalize_text(text[:prefix_length])
    return cleaned_text[:MAX_TEXT_CHARACTERS].rstrip()


def _remove_markup(text: str) -> str:
    """Removes simple tags such as `<br />` by substitution, and parses `text` as HTML if other markup remains."""
    closed_tags = set(_CLOSING_TAG.findall(text))
    stripped = TAG_PATTERN.sub(lambda tag: get_tag_replacement(tag) if _is_markup(tag, closed_tags) else tag[0], text)
    if ("<" in stripped or "-->" in stripped) and (candidate := HtmlCandidate(text)).has_remaining_markup(stripped):
        return candidate.extract_text(2 * MAX_TEXT_CHARACTERS)  # entities and whitespace shrink afterwards
    return stripped


def _normalize_text(text: str) -> str:
    if "&" in text:
        text = _ENTITY.sub(_decode_entity, text)
    if not (text.isascii() and text.isprintable()):
        text = _convert_to_nfc(_INVISIBLE.sub("", text).replace("▁", " "))
    elif "  " not in text:
        return text.strip()
    return "\n".join(filter(None, (" ".join(line.split()) for line in text.splitlines())))


def _convert_to_nfc(text: str) -> str:
    if unicodedata.is_normalized("NFC", text):
        return text
    boundaries = [0, *(run.end() for run in _LONG_MARK_RUN.finditer(text)), len(text)]
    return "".join(unicodedata.normalize("NFC", text[start:end]) for start, end in itertools.pairwise(boundaries))


def get_tag_replacement(tag: re.Match[str]) -> str:
    """An inline tag may occur inside a word, so only block tags and comments are replaced by a space."""
    return "" if tag["inline"] else " "


def _is_markup(tag: re.Match[str], closed_tags: set[str]) -> bool:
    """False for code spans, JSX (`<Header />`), generics (`List<Article>`) and placeholders such as `<title>`."""
    name = tag["name"]
    if name is None:
        return tag[0][0] == "<"
    if name.lower() in _VOID_TAGS:
        return True
    if not (name.islower() or name.isupper()):
        return False
    is_type_parameter = name == "P" and tag.string[tag.start() - 1 : tag.start()].isalnum()
    return bool(tag["closing"] or "=" in tag["attributes"] or name in closed_tags) or (
        name.lower() in _OPTIONALLY_CLOSED_TAGS and not is_type_parameter
    )


def _decode_entity(entity: re.Match[str]) -> str:
    name = entity[1]
    return html.unescape(entity[0]) if name[0] == "#" else html.entities.html5.get(name, entity[0])
