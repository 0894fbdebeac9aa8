"""Multi-field inputs as one text: a `name: value` line per short field, then the main text.

The main text is last so that truncation removes none of the other fields.
"""

import datetime
from collections.abc import Sequence
from typing import Any

from winsum.modeling.text.cleaning import clean_text


def join_fields(names: Sequence[str], values: Sequence[str]) -> str:
    """Joins `values`, the last of which is the main text. Returns "" if all of them are blank."""
    if not any(value.strip() for value in values):
        return ""
    lines = (" ".join(clean_text(f"{name}: {value}").split()) for name, value in zip(names[:-1], values, strict=False))
    return "\n".join([*lines, values[-1]])


def extract_main_text(text: str, names: Sequence[str]) -> str:
    """Returns the last field of a `join_fields` result, or all of `text` if `names` is empty."""
    return text.split("\n", max(0, len(names) - 1))[-1]


def format_cell(cell: Any) -> str:
    """Formats a scalar as text, omitting a midnight time and a trailing ".0"."""
    if cell is None or cell != cell:  # pandas represents a missing value as NaN
        return ""
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
