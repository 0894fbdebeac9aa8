"""`format_literal` reproduces the strings that existing cache keys were computed from."""

import datetime

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from winsum.data_tools.hashing import Verbatim, format_literal
from winsum.data_tools.settings import ReadSettings

STRINGS = st.text() | st.text("'\"\\\n\r\t\x00\x7f\xa0\u2028\U000e0001 xé好")
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.binary() | STRINGS
VALUES = st.recursive(
    SCALARS, lambda items: st.lists(items) | st.lists(items).map(tuple) | st.dictionaries(STRINGS, items), max_leaves=8
)


@given(STRINGS | VALUES)
@example([("it's",), "\"\\'\x00\ud800", datetime.date(2024, 1, 2)])
def test_format_literal_matches_python_literal_syntax(value):
    assert format_literal(value) == repr(value)


def test_verbatim_text_is_not_quoted():
    assert format_literal([Verbatim("Prompt(a='b')"), "c"]) == "[Prompt(a='b'), 'c']"


def test_winsum_object_is_rejected():
    with pytest.raises(TypeError, match="ReadSettings"):
        format_literal([ReadSettings()])
