import pytest
from hypothesis import given
from hypothesis import strategies as st

from winsum.modeling.text.brackets import close_brackets


@pytest.mark.parametrize(
    ("summary", "expected"),
    [
        ("Good tea (but pricey,", "Good tea (but pricey)"),
        ('He said "go [now', 'He said "go [now]"'),
        ("Good tea (", "Good tea"),
        ('Good tea, "', "Good tea"),
        ("The “best tea", "The “best tea”"),
        ("‘It’s good", "‘It’s good’"),
        ("Der „gute Tee", "Der „gute Tee“"),
        ("Le « bon thé", "Le « bon thé »"),
        ("新作「もち（限定", "新作「もち（限定）」"),
        ("评《红楼梦", "评《红楼梦》"),
        ('评——"好茶"述评（上', '评——"好茶"述评（上）'),
        ("所谓“好茶", "所谓“好茶”"),
    ],
)
def test_open_marks_are_closed(summary, expected):
    assert close_brackets(summary) == expected


@pytest.mark.parametrize(
    "summary",
    ["Stale :(", "Stale :-( again", 'A 12" pizza', "1) tea", "In [0, 1)", "Fix ( in parser", 'Escape "("', "‘90s tea"],
)
def test_other_uses_are_unchanged(summary):
    assert close_brackets(summary) == summary


@given(st.lists(st.sampled_from(["tea", "茶", "(a", "[b", "「c", "“d", "{e"]), min_size=1).map(" ".join))
def test_closed_summary_is_balanced(summary):
    closed = close_brackets(summary)
    assert closed.startswith(summary) and close_brackets(closed) == closed
    assert all(closed.count(opening) == closed.count(closing) for opening, closing in ["()", "[]", "「」", "“”", "{}"])
