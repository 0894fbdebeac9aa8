"""Extracts the visible text of an HTML document, such as a web page or an e-mail.

Prose and code also contain angle brackets (`a<b and c>d`, `List<Article>`, `<me@example.org>`), which an HTML parser
would drop. Every "<" that does not start markup is therefore escaped before it reaches the parser.
"""

import re
from collections import Counter
from collections.abc import Iterator
from html.parser import HTMLParser


def _parse_names(names: str) -> frozenset[str]:
    return frozenset(names.split())


_INLINE_ELEMENTS = _parse_names(
    "a abbr acronym b bdi bdo big cite code data del dfn em font i ins kbd mark nobr q rb ruby s samp small span "
    "strike strong sub sup time tt u var wbr"
)
_HIDDEN_ELEMENTS = _parse_names("head iframe noscript rp rt script style svg template xml")
_ELEMENTS = _INLINE_ELEMENTS.union(
    _HIDDEN_ELEMENTS,
    _parse_names("area base br col embed hr img link meta"),
    _parse_names(
        "address article aside audio blockquote body button canvas caption center colgroup dd details dialog div dl "
        "dt fieldset figcaption figure footer form h1 h2 h3 h4 h5 h6 header hgroup html input label legend li main "
        "map marquee menu nav object ol optgroup option p param picture pre section select source summary table tbody "
        "td textarea tfoot th thead title tr track ul video"
    ),
)
_RAW_TEXT_ENDS = {name: re.compile(rf"</{name}\b|\Z", re.IGNORECASE) for name in ("script", "style")}
_OFFICE_ELEMENT = re.compile(r"(?:[mopvwx]|st\d):\w+")  # the XML namespaces of Outlook and Word
_ATTRIBUTE = re.compile(r"=|\b(?:contenteditable|hidden|noshade|nowrap)\b", re.IGNORECASE)
_HTML_DOCTYPE = re.compile(r"\W{0,80}<!doctype\s++html", re.IGNORECASE)
_CSS_RULE = re.compile(r"[^<{}]{0,200}+\{[^<:{}]{0,200}+[:{]")
# `attributes` ends at a "<", even in a quoted value, which keeps the scan linear. The parser finds the end of the tag.
_TOKEN = re.compile(
    r"```(?s:.*?)```|(?<!\w)`[^`\n]*+`"
    r"|<(?P<declaration>!--|!doctype\s|!\[(?:if\s|endif\])|\?xml[:\s])"
    r"|<(?P<closing>/?)(?P<name>[a-z][\w:-]*+)(?=[\s/>])(?=(?P<attributes>[^<>]*+)(?P<end>>?))",
    re.IGNORECASE,
)
_CLOSING_TAG = re.compile(r"</([\w:-]++)\s*+>(?!`)")  # a tag before a backtick is in a code span


class _TextExtractor(HTMLParser):
    # With the defaults, an unclosed <iframe> or <title> would turn all later markup into text.
    CDATA_CONTENT_ELEMENTS = tuple(_RAW_TEXT_ENDS)  # type: ignore[misc]
    RCDATA_CONTENT_ELEMENTS = ()  # type: ignore[misc]

    def __init__(self, closed_names: set[str]) -> None:
        super().__init__()
        self.parts: list[str] = []
        self.visible_length = 0  # in characters, without the whitespace around each part
        self._hidden_names = (_HIDDEN_ELEMENTS & closed_names).union(_RAW_TEXT_ENDS)
        self._hidden_depths = Counter[str]()  # has only positive counts

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if tag in self._hidden_names:
            self._hidden_depths[tag] += 1
        self._separate_words(tag)

    def handle_endtag(self, tag: str) -> None:
        if tag in self._hidden_depths:
            self._hidden_depths -= Counter([tag])
        self._separate_words(tag)

    def handle_data(self, data: str) -> None:
        if not self._hidden_depths:
            self.parts.append(data)
            self.visible_length += len(data.strip())

    def handle_comment(self, data: str) -> None:
        self.parts.append(" ")

    def _separate_words(self, tag: str) -> None:
        # Office's smart tags, such as <st1:City>, are inline.
        if tag not in _INLINE_ELEMENTS and tag not in ("rp", "rt") and not (tag[:2] == "st" and ":" in tag):
            self.parts.append(" ")


class HtmlCandidate:
    """A text with angle brackets, which may be HTML."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._closed_names = {name.lower() for name in _CLOSING_TAG.findall(text)}
        self._last_comment_end = text.rfind("-->")

    def has_remaining_markup(self, stripped_text: str) -> bool:
        """Returns whether `stripped_text`, which is the text without its simple tags, still has certain markup."""
        has_simple_tags = len(stripped_text) < len(self._text)
        if has_simple_tags and "<!--" in self._text and "-->" in stripped_text:  # a comment that contains "<" or ">"
            return True
        return any(self._is_unambiguous_markup(token, has_simple_tags) for token in _TOKEN.finditer(stripped_text))

    def extract_text(self, min_length: int) -> str:
        """Returns the visible text with its entities still encoded. Stops after `min_length` visible characters."""
        extractor = _TextExtractor(self._closed_names)
        for segment in self._iter_escaped_segments():
            extractor.feed(segment)
            if extractor.visible_length >= min_length:
                break
        extractor.close()
        return "".join(extractor.parts)

    def _iter_escaped_segments(self) -> Iterator[str]:
        """Splits the text before each markup token, and escapes every "&" and every other "<"."""
        text = self._text
        prefix = ""
        start = position = 0
        while token := _TOKEN.search(text, position):
            position = token.end()
            if self._is_markup(token):
                yield prefix + _escape_text(text[start : token.start()])
                prefix = "<"
                start = token.start() + 1
                # A backtick in a script starts no code span.
                raw_text_end = None if token["closing"] else _RAW_TEXT_ENDS.get((token["name"] or "").lower())
                if raw_text_end and token["attributes"][-1:] != "/" and (end := raw_text_end.search(text, position)):
                    position = end.start()
        yield prefix + _escape_text(text[start:])

    def _is_markup(self, token: re.Match[str]) -> bool:
        """Classifies a token of a text that is known to be HTML."""
        if declaration := token["declaration"]:
            return declaration != "!--" or token.end() <= self._last_comment_end or self._is_conditional(token)
        if not token["name"] or not (token["end"] or "=" in token["attributes"]):
            return False
        name = token["name"].lower()
        is_closed = name in self._closed_names
        if _OFFICE_ELEMENT.fullmatch(name):
            return is_closed or name == "o:p" or "=" in token["attributes"] or token["attributes"].endswith("/")
        if name in _RAW_TEXT_ENDS and not is_closed:  # the end of a truncated document, or prose about the element
            follows_tag = token.string[max(0, token.start() - 80) : token.start()].rstrip().endswith(">")
            return follows_tag or bool(name == "style" and _CSS_RULE.match(token.string, token.end("end")))
        if name not in _ELEMENTS:
            return is_closed and ("-" in name or ":" in name)  # a custom element
        return not _is_code(token)

    def _is_unambiguous_markup(self, token: re.Match[str], has_simple_tags: bool) -> bool:
        """False for a token that prose could contain, such as the placeholder `<title>` or an XML declaration."""
        if declaration := token["declaration"]:
            if declaration == "!--":
                return self._last_comment_end >= 0 or self._is_conditional(token)
            if declaration.lower().startswith("!doctype"):
                return bool(_HTML_DOCTYPE.match(token.string))
            return declaration.lower().strip() != "?xml"
        if not (token["name"] and self._is_markup(token)):
            return False
        name = token["name"].lower()
        if name not in _ELEMENTS:
            return has_simple_tags or bool(_OFFICE_ELEMENT.fullmatch(name))
        if name in self._closed_names or name in _RAW_TEXT_ENDS:
            return True
        return bool(_ATTRIBUTE.search(token["attributes"])) and (has_simple_tags or name in ("br", "hr", "img"))

    @staticmethod
    def _is_conditional(comment: re.Match[str]) -> bool:
        return comment.string.startswith("[if ", comment.end())


def _is_code(tag: re.Match[str]) -> bool:
    """True for JSX (`<Header />`), a type parameter (`Map<P>`) and a comparison (`a<b and c>d`)."""
    name = tag["name"]
    if not (name.islower() or name.isupper()):
        return True
    if len(name) > 1 or tag["closing"] or not tag.string[tag.start() - 1 : tag.start()].isalnum():
        return False
    first_attribute = tag["attributes"].split(maxsplit=1)[:1]
    if first_attribute:
        return not _ATTRIBUTE.search(first_attribute[0])
    return name.isupper() and f"</{name}>" not in tag.string[tag.end() : tag.end() + 1000]


def _escape_text(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;")
