"""Escaping of CSV cells that a spreadsheet would evaluate as formulas, even in quotes, and its inverse."""

import re

_SIGNS = r"+\-@＋－＠"
_FORMULA_START = re.compile(rf"\s*+(?:[=＝]|(?P<sign>[{_SIGNS}]))")
_SIGNED_NUMBER = re.compile(r"[+-][$€£¥]?[.,]?\d[\d.,]*+(?:[eE][+-]?\d++|%)?")
_PHONE_NUMBER = re.compile(r"\+(?:[ ().\-/]{0,3}\d){7,17}")
# A function call, a DDE link, a reference to a sheet, a workbook or a cell, or a comparison.
_ACTIVE_SYNTAX = re.compile(r"[^\W\d][\d.]{0,8}\s*+[(（]|[|\[=＝]|![\w$']|\b[a-z]{1,3}\$?\d++\b", re.IGNORECASE)
# Two operands without an operator, a list item that starts with a word, or only punctuation.
_PROSE = re.compile(rf"\w[,.:;!?]?\s++\w|^\s*+[{_SIGNS}]\s++[^\W\d]|^\W*+$")
# Matches more than `escape_formula` escapes, because files from winsum 0.1 have an apostrophe before every sign.
_ESCAPED_CELL = re.compile(rf"'++(?:\s*+[=＝{_SIGNS}]|[\t\r])")


class _UnescapedCell(str):
    """A cell that had an escape in its input file, and gets the escape back in a CSV output."""

    __slots__ = ()


def escape_formula(text: str) -> str:
    """Prepends an apostrophe if a spreadsheet could evaluate `text`, or if `unescape_formulas` would change it."""
    is_ambiguous = text[:1] == "'" and _ESCAPED_CELL.match(text)
    return "'" + text if is_ambiguous or type(text) is _UnescapedCell or _is_formula(text) else text


def unescape_formulas(cells: list[str]) -> list[str]:
    """The inverse of `escape_formula`, for the cells of one row."""
    return [_UnescapedCell(cell[1:]) if cell[:1] == "'" and _ESCAPED_CELL.match(cell) else cell for cell in cells]


def _is_formula(text: str) -> bool:
    if not (start := _FORMULA_START.match(text)):
        return False
    if not start["sign"] or _ACTIVE_SYNTAX.search(text):
        return True
    value = text.strip()
    return not (_SIGNED_NUMBER.fullmatch(value) or _PHONE_NUMBER.fullmatch(value) or _PROSE.search(value))
